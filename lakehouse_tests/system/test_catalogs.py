"""One story on each catalog: a load, changes, racing writers, upkeep, rollback and erase."""

from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pyarrow as pa
import pytest
import requests
from pyarrow import parquet
from pyiceberg.catalog import load_catalog
from pyiceberg.io.pyarrow import PyArrowFileIO

from lakehouse.errors import ConfigError, LakehouseError
from lakehouse.iceberg import lake
from lakehouse.iceberg.lake import Lake
from lakehouse_tests.support.project import FOURTH, PRODUCTS, THIRD, Project, change
from lakehouse_tests.support.stories import Daemon, racing_writers
from lakehouse_tests.system import s3_tables, servers

pytestmark = pytest.mark.long
TABLE = PRODUCTS | {"partition_by": []}
AFTER_RACES = {1: 12, 2: 20, 3: 30, 10: 0, 11: 0, 12: 0, 13: 0}


@pytest.fixture(scope="module")
def nessie(tmp_path_factory, moto_server):
    with servers.nessie_server(tmp_path_factory.mktemp("nessie"), moto_server) as url:
        yield url


@contextmanager
def without_spark():
    with mock.patch.object(lake, "open_session", side_effect=AssertionError("Spark was asked for")):
        yield


def change_and_roll_back(project):
    """Load, race, merge, compact and roll back. The sensor and `status` see each step without Spark."""
    with without_spark():
        assert not Daemon(project).tick() and project.lake.tables_in(project.config.namespace) == []
    racing_writers(project, project.land)
    before = project.snapshot()
    project.land({THIRD: change("U", 2, 21, 3) + "D,3,,,,\n"})
    with without_spark():
        assert len(Daemon(project).tick()) == 1 and project.json("status")[0]["pending_files"] == 1
    project.sync()
    assert project.rows("inventory_report") == [("Toys", 6, 33)]
    project.run("rollback", "products", "--to", before, "--yes")
    assert project.quantities() == AFTER_RACES
    project.run("compact")
    project.sync({FOURTH: change("U", 1, 13, 4)})
    assert project.quantities() == AFTER_RACES | {1: 13}
    assert project.rows("inventory_report") == [("Food", 1, 30), ("Toys", 6, 33)]
    with without_spark():
        assert project.json("status")[0]["pending_files"] == 0
        assert f"{project.config.namespace}.products" in Lake(project.config).tables_in(project.config.namespace)


def erase(project):
    assert any(snapshot.keeps_rows for snapshot in project.lake.table("products").snapshots.values())
    assert "Item 3" in stored_names(project)
    project.run("erase", "products", "--key", 3, "--yes")
    assert project.quantities() == {1: 13, 2: 20, 10: 0, 11: 0, 12: 0, 13: 0}
    assert "Item 3" not in stored_names(project) and len(project.lake.table("products").snapshots) == 1


def stored_names(project):
    files = map(parquet.ParquetFile, Path(project.config.warehouse).rglob("*.parquet"))
    return {row.get("product_name") for file in files for row in file.read().to_pylist()}


def test_hive(make_project, tmp_path_factory):
    with servers.hive_metastore(tmp_path_factory.mktemp("hive")) as uri:
        project = make_project(TABLE, catalog={"type": "hive", "uri": f"thrift://127.0.0.1:1,{uri}"})
        change_and_roll_back(project)
        erase(project)
    with pytest.raises(LakehouseError, match="No Hive metastore answers"):
        project.lake.find("products")


def test_glue_with_dynamodb_locks(make_project, aws):
    project = make_project(TABLE, catalog={"type": "glue", "lock_table": aws.bucket}, **aws.settings)
    change_and_roll_back(project)
    erase(project)
    assert aws.client("dynamodb").scan(TableName=aws.bucket)["Count"] == 0  # it was made, and every lock released


def test_nessie(make_project, nessie):
    main = requests.get(f"{nessie}/api/v2/trees/main").json()["reference"]
    requests.post(f"{nessie}/api/v2/trees", params={"name": "a/b", "type": "branch"}, json=main).raise_for_status()
    catalog = {"type": "nessie", "uri": f"{nessie}/api/v2", "properties": {"ref": "a/b"}}
    project = make_project(TABLE, catalog=catalog)
    change_and_roll_back(project)
    assert project.lake.table("products").properties["write.metadata.delete-after-commit.enabled"] == "false"
    assert "gc.enabled=false" in project.run("erase", "products", "--key", 3, "--yes", status=1).output
    for name in project.lake.tables_in("lakehouse"):
        project.lake.set_properties(name, {"gc.enabled": "true"})
    erase(project)

    assert Project(project.root / "main", catalog=catalog | {"properties": {}}).lake.find("products") is None
    with pytest.raises(LakehouseError, match=r"Nessie answered 404.*'missing'"):
        Project(project.root / "missing", catalog=catalog | {"properties": {"ref": "missing"}}).lake.find("products")


def test_nessies_rest_endpoint_hides_snapshots_and_is_refused(nessie, aws, tmp_path):
    aws.s3.create_bucket(Bucket="nessie")
    catalog = load_catalog("lake", type="rest", uri=f"{nessie}/iceberg")
    catalog.create_namespace("rest")
    rows = pa.table({"id": [1]})
    table = catalog.create_table("rest.t", rows.schema)
    for _ in range(2):
        table.io = PyArrowFileIO({"s3.endpoint": aws.url, "s3.region": "us-east-1"})
        table.append(rows)
    assert len(catalog.load_table("rest.t").snapshots()) == 1

    section = {"type": "rest", "uri": f"{nessie}/iceberg", "properties": {"warehouse": "lake"}}
    with pytest.raises(ConfigError, match=r"only a table's latest snapshot.*`catalog.type: nessie`"):
        Project(tmp_path, catalog=section).lake.find("products")


def test_s3_tables_in_an_assumed_role(make_project, jvm, aws, tmp_path, monkeypatch, request, caplog):
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", aws.url)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", aws.url)
    jvm._jvm.System.setProperty("aws.endpointUrlSts", aws.url)
    request.addfinalizer(lambda: jvm._jvm.System.clearProperty("aws.endpointUrlSts"))
    with servers.rest_catalog(tmp_path, aws) as rest, s3_tables.serving(rest) as (url, signers):
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3TABLES", url)
        role = {"client.assume-role.arn": "arn:aws:iam::123456789012:role/lake"}
        catalog = {"type": "s3tables", "table_bucket": s3_tables.ARN, "properties": role}
        project = make_project(TABLE, catalog=catalog)
        change_and_roll_back(project)
        assert {(client, key[:4]) for client, key in signers} == {("python", "ASIA"), ("java", "ASIA")}

        stored = project.lake.table("products")
        assert stored.iceberg.io.properties["s3.access-key-id"].startswith("ASIA")
        assert not any(snapshot.keeps_rows for snapshot in stored.snapshots.values())
        assert not stored.refs("branch") and next(iter(stored.snapshots.values())).parent_id is None
        before = project.commits()
        assert "has a tag or a branch" in project.run("tag", "products", "x", status=2).output
        assert "in its own time" in project.run("erase", "products", "--key", 3, "--yes", status=2).output
        assert project.commits() == before

        # Its own upkeep leaves one snapshot, which records nothing of ours.
        for name in ("products", "products_raw_cdc"):
            project.lake.call("rewrite_data_files", name, options="map('rewrite-all', 'true')").collect()
            project.lake.call("expire_snapshots", name, older_than="TIMESTAMP '2999-01-01'").collect()
        project.sql("ALTER TABLE products CREATE TAG outside")
        output = project.sync({"20240613-0.csv": change("U", 2, 22, 5)}).output
        assert project.quantities() == AFTER_RACES | {1: 13, 2: 22}
        assert project.sql("SELECT count(*) FROM products_raw_cdc") == [(11,)]
        assert "DROP TAG or BRANCH: outside" in output + caplog.text

        project.edit(audit={"rules": {"counted": "quantity_available >= 0"}})
        assert "`audit`" in project.sync({"20240614-0.csv": change("U", 2, 23, 6)}, status=2).output
