"""Catalogs as Python reads and writes them, without a JVM."""

import json
import re
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pyarrow as pa
import pytest
from pyiceberg.exceptions import CommitFailedException
from pyiceberg.schema import Schema
from pyiceberg.table.update import AddSchemaUpdate, SetCurrentSchemaUpdate, SetPropertiesUpdate
from pyiceberg.types import LongType, NestedField

from lakehouse.errors import ConfigError
from lakehouse.iceberg.catalogs import commits
from lakehouse.iceberg.catalogs.features import features_of
from lakehouse.iceberg.catalogs.metadata import Metadata
from lakehouse.iceberg.catalogs.properties import catalog_properties
from lakehouse_tests.support.catalogs import pyiceberg_catalog
from lakehouse_tests.support.project import Project

SCHEMA = Schema(NestedField(1, "id", LongType()))


def create(config, name):
    writer = pyiceberg_catalog(config)
    writer.create_namespace_if_not_exists(name.split(".")[0])
    return writer.create_table(name, SCHEMA, location=f"{config.warehouse}/{name}")


@pytest.mark.parametrize("kind", ["sqlite", "glue"])
def test_a_commit_is_seen_and_one_that_was_overtaken_fails(tmp_path, aws, kind):
    config = Project(tmp_path / "a b?c%20d", catalog={"type": kind}, **aws.warehouse).config
    space, metadata = aws.bucket, Metadata(config)
    assert metadata.locations(space) == {} and metadata.load(space, "t") is None
    table = create(config, f"{space}_x.t")
    create(config, f"x{space}.t")
    table.transaction().set_properties(n="1").commit_transaction()
    assert metadata.locations(space) == {f"{space}_x.t": table.metadata_location}
    assert metadata.load(f"{space}_x", "t").metadata is Metadata(config).at(table.metadata_location).metadata

    def commit(base, value):
        return commits.commit(metadata.writer, f"{space}_x", "t", base, [SetPropertiesUpdate(updates={"n": value})])

    base = metadata.load(f"{space}_x", "t")
    table.transaction().set_properties(n="2").commit_transaction()
    for _ in range(2):  # before it has seen the rival's commit, and after
        with pytest.raises(CommitFailedException):
            commit(base, "3")
        assert metadata.load(f"{space}_x", "t").properties["n"] == "2"
    committed = commit(metadata.load(f"{space}_x", "t"), "4")
    assert table.refresh().properties["n"] == "4" and table.metadata == committed.metadata


def test_old_metadata_files_go_ten_at_a_time(tmp_path, aws):
    config = Project(tmp_path, **aws.warehouse).config
    metadata, counts = Metadata(config), []
    create(config, "a.t")
    kept = {"write.metadata.delete-after-commit.enabled": "true", "write.metadata.previous-versions-max": "45"}
    for _ in range(48):
        table = commits.commit(metadata.writer, "a", "t", metadata.load("a", "t"), [SetPropertiesUpdate(updates=kept)])
        counts.append(len(table.metadata.metadata_log))
    assert counts[-4:] == [45, 36, 37, 38]
    stored = {f"s3://{aws.bucket}/{file['Key']}" for file in aws.s3.list_objects_v2(Bucket=aws.bucket)["Contents"]}
    assert stored == {table.metadata_location, *(entry.metadata_file for entry in table.metadata.metadata_log)}


def test_glue_is_told_the_columns_as_pyiceberg_tells_them(tmp_path, aws):
    config = Project(tmp_path, catalog={"type": "glue"}, **aws.warehouse).config
    kinds = [pa.bool_(), pa.int32(), pa.int64(), pa.float32(), pa.float64(), pa.date32(), pa.time64("us"), pa.uuid()]
    kinds += [pa.timestamp("us"), pa.timestamp("us", "UTC"), pa.binary(), pa.binary(3), pa.decimal128(9, 2)]
    kinds += [pa.list_(pa.struct({"a": pa.map_(pa.string(), pa.int64()), "b": pa.string()}))]
    theirs, metadata = create(config, f"{aws.bucket}.theirs"), Metadata(config)
    with theirs.update_schema() as update:
        update.union_by_name(pa.schema({f"c{place}": kind for place, kind in enumerate(kinds)})).delete_column("id")
    create(config, f"{aws.bucket}.ours")
    updates = [AddSchemaUpdate(schema=theirs.schema()), SetCurrentSchemaUpdate(schema_id=-1)]
    commits.commit(metadata.writer, aws.bucket, "ours", metadata.load(aws.bucket, "ours"), updates)
    one, other = aws.client("glue").get_tables(DatabaseName=aws.bucket)["TableList"]
    assert one["StorageDescriptor"]["Columns"] == other["StorageDescriptor"]["Columns"]
    assert len(one["StorageDescriptor"]["Columns"]) == len(kinds) + 1


def test_a_warehouse_that_is_made_again_is_noticed(tmp_path):
    config = Project(tmp_path).config
    metadata = Metadata(config)
    for name in ("a.first", "a.second"):
        create(config, name)
        assert metadata.tables_in("a") == [name]
        shutil.rmtree(config.warehouse)
    assert metadata.tables_in("a") == [] and not (tmp_path / "warehouse").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"catalog": {"type": "glue", "lock_table": "locks"}},
        {"catalog": {"properties": {"s3.sse.type": "kms"}}},
        {"catalog": {"properties": {"io-impl": "org.example.Io"}}},
        {"catalog": {"type": "glue", "properties": {"client.assume-role.arn": "arn:aws:iam::1:role/r"}}},
        {"catalog": {"type": "rest", "uri": "http://127.0.0.1:1"}},
        {"catalog": {"type": "jdbc", "uri": "jdbc:mysql://127.0.0.1:1/x"}},
        {"spark": {"spark.sql.catalog.lake.s3.sse.type": "kms"}},
    ],
)
def test_only_spark_commits_where_python_might_do_it_differently(tmp_path, settings):
    assert Metadata(Project(tmp_path, **settings).config).writer is None


@pytest.fixture
def logins():
    """The address of a REST catalog that has no namespaces, and the Authorization header of each request to it."""
    seen = []

    class Empty(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(self.headers["Authorization"])
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"defaults": {}, "overrides": {}, "namespaces": []}).encode())

    with HTTPServer(("127.0.0.1", 0), Empty) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", seen
        server.shutdown()


SIGNED = {"rest.auth.type": "sigv4", "rest.signing-name": "glue", "rest.signing-region": "eu-west-1"}
ROLE = {"client.assume-role.arn": "arn:aws:iam::111122223333:role/lake", "client.assume-role.external-id": "ours"}


@pytest.mark.parametrize(
    ("properties", "login"),
    [
        (SIGNED, r"Credential=testing/\d+/eu-west-1/glue/"),
        ({"rest.sigv4-enabled": "true"}, r"Credential=testing/\d+/us-east-1/execute-api/"),
        (SIGNED | {"rest.access-key-id": "own", "rest.secret-access-key": "${env:SECRET}"}, "Credential=own/"),
        (SIGNED | ROLE, "Credential=ASIA"),
        (
            {"rest.auth.type": "basic", "rest.auth.basic.username": "a", "rest.auth.basic.password": "${env:SECRET}"},
            "Basic YTpi",
        ),
    ],
)
def test_python_logs_in_to_a_rest_catalog_as_spark_does(tmp_path, aws, logins, monkeypatch, properties, login):
    monkeypatch.setenv("SECRET", "b")
    catalog = {"type": "rest", "uri": logins[0], "properties": properties}
    assert Metadata(Project(tmp_path, catalog=catalog, **aws.settings).config).tables_in("") == []
    assert len(logins[1]) == 2 and all(re.search(login, header) for header in logins[1])


def test_glue_is_read_in_the_assumed_role(tmp_path, aws):
    """To moto, as to AWS, a role of another account sees that account's catalog."""
    own = Project(tmp_path, catalog={"type": "glue"}, **aws.settings).config
    create(own, f"{aws.bucket}.t")
    assumed = Project(tmp_path, catalog={"type": "glue", "properties": ROLE}, **aws.settings).config
    assert Metadata(own).tables_in(aws.bucket) and not Metadata(assumed).tables_in(aws.bucket)
    assert catalog_properties(assumed)["client.factory"].endswith("AssumeRoleAwsClientFactory")


def test_a_table_bucket_gives_its_regions_endpoint(tmp_path, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    catalog = {"type": "s3tables", "table_bucket": "arn:aws:s3tables:eu-west-1:111122223333:bucket/lake"}
    properties = catalog_properties(Project(tmp_path, catalog=catalog).config)
    assert properties["uri"] == "https://s3tables.eu-west-1.amazonaws.com/iceberg"
    assert (properties["warehouse"], properties["client.region"]) == (catalog["table_bucket"], "eu-west-1")


def test_s3_tables_is_known_when_it_is_set_up_by_hand(tmp_path):
    catalog = {"type": "rest", "uri": "http://127.0.0.1:1", "properties": {"rest.signing-name": "s3tables"}}
    assert features_of(Project(tmp_path, catalog=catalog).config).does_upkeep


@pytest.mark.parametrize(
    ("catalog", "words"),
    [
        ({"type": "s3tables"}, "needs `table_bucket`"),
        ({"type": "s3tables", "table_bucket": "lake"}, "arn:aws:s3tables:REGION"),
        ({"table_bucket": "arn:aws:s3tables:eu-west-1:111122223333:bucket/lake"}, "only an s3tables catalog"),
        ({"type": "nessie"}, "needs `uri`"),
    ],
)
def test_a_catalog_that_lacks_its_address_is_refused(tmp_path, catalog, words):
    with pytest.raises(ConfigError, match=words):
        _ = Project(tmp_path, catalog=catalog).config


def test_a_login_that_python_cannot_make_is_left_to_spark(tmp_path):
    sasl = {"spark.hadoop.hive.metastore.sasl.enabled": "true"}
    hive = Project(tmp_path, catalog={"type": "hive", "uri": "thrift://127.0.0.1:1"}, spark=sasl).config
    oauth = {"type": "nessie", "uri": "http://127.0.0.1:1", "properties": {"authentication.type": "OAUTH2"}}
    assert not Metadata(hive).is_readable and not Metadata(Project(tmp_path, catalog=oauth).config).is_readable
