"""A project that is copied or moved, or that loses its catalog, harms no file and can go on."""

import json
import os
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

from lakehouse import cli
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.catalogs.metadata import Metadata
from lakehouse.iceberg.catalogs.properties import catalog_properties
from lakehouse_tests.support.project import FIRST, LOAD, NOTES, SECOND, Project

ROWS = [(1, "one"), (2, "newer"), (3, "three")]


def synced(root, **top):
    project = Project(root, NOTES, **top)
    project.sync({LOAD: "I,1,one\nI,2,two\nI,3,three\n"})
    project.sync({FIRST: "U,2,newer\n"})
    return project


def contents(project):
    return {path: path.read_bytes() for path in Path(project.config.warehouse).glob("*/*/*/**/*") if path.is_file()}


def identities(project):
    tables = map(project.lake.table, project.lake.tables_in(project.config.namespace))
    return {table.name: (table.iceberg.metadata.table_uuid, list(table.snapshots)) for table in tables}


def test_a_copy_spares_the_original_and_can_become_a_project_of_its_own(jvm, tmp_path):
    original = synced(tmp_path / "prod")
    assert original.lake.table("products").total("position-deletes")
    shutil.copytree(original.root, tmp_path / "staging")
    copy, before = Project(tmp_path / "staging", NOTES), contents(original)
    copy.land({SECOND: "U,1,tested\n"})
    erase = ["erase", "products", "--key", 3, "--yes"]
    for command in (
        ["sync"],
        erase,
        ["compact"],
        ["tag", "products", "x"],
        ["doctor"],
        ["sql", "DELETE FROM products"],
    ):
        assert "lakehouse register" in copy.run(*command, status=1).output

    copy.run("register", "--yes")
    assert identities(copy) == identities(original)
    assert copy.rows() == ROWS
    assert len(copy.lake.table("products").iceberg.scan().to_arrow()) == 3
    first = next(iter(copy.lake.table("products").snapshots))
    assert copy.sql(f"SELECT note FROM products VERSION AS OF {first} WHERE id = 2") == [("two",)]
    copy.sync()
    copy.run(*erase)
    assert copy.rows() == [(1, "tested"), (2, "newer")]
    assert not any(b"three" in content for content in contents(copy).values())
    assert contents(original) == before and original.rows() == ROWS


def test_a_moved_project_goes_on_even_if_registering_is_interrupted(jvm, tmp_path):
    synced(tmp_path / "old").root.rename(tmp_path / "new place")
    project = Project(tmp_path / "new place", NOTES)
    assert "lakehouse register" in project.run("doctor", status=1).output
    unregister = Metadata.unregister

    def killed(*arguments):
        unregister(*arguments)
        raise LakehouseError("killed")

    with mock.patch.object(Metadata, "unregister", killed):
        project.run("register", "--yes", status=1)
    assert "lakehouse register" in project.sync(status=1).output
    project.run("register", "--yes")
    project.sync({SECOND: "D,1,\n"})
    assert project.rows() == ROWS[1:] and not (tmp_path / "old").exists()
    assert "0 tables registered" in project.run("register").output


def test_a_lost_catalog_is_no_fresh_start_but_a_dropped_table_is(jvm, tmp_path):
    project = synced(tmp_path)
    project.sql("DROP TABLE products")
    project.sync()
    project.run("erase", "products", "--key", 3, "--yes")
    project.path(FIRST).unlink()
    known, before = identities(project), contents(project)
    for file in tmp_path.glob("warehouse/catalog.db*"):
        file.unlink()
    for command in ("doctor", "sync", "sync"):
        assert "the catalog does not know" in project.run(command, status=1).output
    Project(tmp_path, NOTES).sql("CREATE NAMESPACE lakehouse")  # as a deployment does
    assert "the catalog does not know" in project.sync(status=1).output
    assert contents(project) == before

    project.run("register", "--yes")
    project = Project(tmp_path, NOTES)
    assert identities(project) == known
    project.sync({SECOND: "I,4,four\n"})
    assert project.rows() == [(1, "one"), (2, "newer"), (4, "four")]


def test_a_catalog_from_a_backup_is_brought_up_to_date(jvm, tmp_path):
    project = Project(tmp_path, NOTES)
    project.sync({LOAD: "I,1,one\n"})
    with closing(sqlite3.connect(tmp_path / "warehouse/catalog.db")) as live, closing(sqlite3.connect("")) as backup:
        live.backup(backup)
        project.sync({FIRST: "I,2,two\n"})
        backup.backup(live)
    project.path(FIRST).unlink()
    assert "lakehouse register" in project.sync({SECOND: "I,3,three\n"}, status=1).output
    project.run("register", "--yes")
    project.sync()
    assert project.rows() == [(1, "one"), (2, "two"), (3, "three")]


def test_an_adopted_table_may_lie_elsewhere_and_a_copy_leaves_it_alone(jvm, tmp_path):
    project = Project(tmp_path / "prod", NOTES)
    project.sql(f"CREATE TABLE products USING iceberg LOCATION '{tmp_path}/theirs' AS SELECT 7 AS id, 'old' AS note")
    project.sync({FIRST: "I,1,one\n"})
    shutil.copytree(project.root, tmp_path / "staging")
    copy = Project(tmp_path / "staging", NOTES)
    assert f"lies in {tmp_path}/theirs" in copy.run("register", "--yes", status=1).output
    copy.sync({SECOND: "D,7,\n"}, status=1)
    assert project.rows() == [(1, "one"), (7, "old")]


def test_a_copy_that_shares_a_warehouse_on_s3_is_refused(jvm, tmp_path, aws):
    original = Project(tmp_path / "prod", NOTES, **aws.warehouse)
    original.sync({LOAD: "I,1,one\n"})
    shutil.copytree(original.root, tmp_path / "staging")
    copy = Project(tmp_path / "staging", NOTES, **aws.warehouse)
    assert "prod/catalog.db" in copy.run("erase", "products", "--key", 1, "--yes", status=1).output
    shutil.rmtree(original.root)  # which makes it a move
    copy.sync({FIRST: "I,2,two\n"})
    assert copy.rows() == [(1, "one"), (2, "two")]


@pytest.mark.system
def test_files_that_a_rename_or_a_drop_leaves_are_neither_deleted_nor_overlooked(jvm, tmp_path):
    project = Project(tmp_path, NOTES | {"history": True})
    project.sync({LOAD: "I,1,one\nI,2,two\n"})
    project.sql("ALTER TABLE products RENAME TO lakehouse.kept")
    project.sync({FIRST: "U,1,newer\n"})
    for file in tmp_path.glob("warehouse/lakehouse/products/*/*"):
        os.utime(file, (0, 0))
    project.run("compact")
    erase = ["erase", "products", "--key", 2, "--yes"]
    assert "lakehouse.kept lies in the folder" in project.run(*erase, status=1).output
    assert project.rows("kept") == [(1, "one"), (2, "two")]

    project.edit(history=False)
    for table in ("kept", "products_history"):
        project.sql(f"DROP TABLE {table}")
    history = tmp_path / "warehouse/lakehouse/products_history"
    assert f"Delete {history}" in project.run(*erase, status=1).output
    shutil.rmtree(history)
    project.run(*erase)
    assert not any(b"two" in content for path, content in contents(project).items() if path.suffix == ".parquet")


def test_a_clock_that_is_behind_commits_nothing(jvm, tmp_path):
    project = Project(tmp_path, NOTES)
    project.sync({LOAD: "I,1,one\n"})
    with mock.patch("time.time", return_value=time.time() + 600):
        for name in ("products", "products_raw_cdc"):  # as another machine, ten minutes ahead of this one
            project.lake.set_properties(name, {"n": "1"})
    before = project.commits()
    assert "clock is over a minute behind" in project.sync({FIRST: "I,2,two\n"}, status=1).output
    assert "clock is over a minute behind" in project.run("sql", "DELETE FROM products", status=1).output
    assert project.commits() == before and project.rows() == [(1, "one")]


def test_on_glue_a_table_lies_where_its_database_says_and_belongs_to_one_warehouse(jvm, tmp_path, aws):
    glue, settings = aws.client("glue"), aws.warehouse | {"catalog": {"type": "glue"}}
    glue.create_database(DatabaseInput={"Name": aws.bucket, "LocationUri": f"s3://{aws.bucket}/elsewhere"})
    project = Project(tmp_path / "prod", NOTES, **settings)
    project.sync({LOAD: "I,1,one\n"})
    assert "/elsewhere/" in project.lake.table("products").iceberg.location()
    staging = Project(tmp_path / "staging", NOTES, **settings | {"warehouse": f"s3://{aws.bucket}/staging"})
    assert "outside this project's warehouse" in staging.sync({FIRST: "D,1,\n"}, status=1).output
    assert project.rows() == [(1, "one")]


@pytest.mark.long
def test_a_database_on_s3_is_copied_and_registered_in_another_kind_of_catalog(jvm, tmp_path, aws):
    def shop(name, **top):
        project = Project(tmp_path / name, NOTES, **aws.warehouse | top)
        (project.root / "schema.sql").write_text("CREATE TABLE days (id int PRIMARY KEY, day date, note text);")
        days = {"partition_by": ["day", "bucket(2, id)"]}
        entry = {"path": "../landing", "schema": "schema.sql", "tables": {"days": days}}
        project.document |= {"tables": {}, "databases": {f"shop{aws.bucket}": entry}}
        project.file.write_text(json.dumps(project.document))
        return project

    def land(name, text):
        (tmp_path / "landing/days").mkdir(parents=True, exist_ok=True)
        (tmp_path / "landing/days" / name).write_text(text)

    original = shop("prod")
    land(LOAD, "1,0001-01-01,one\n2,2024-06-12,two\n3,,three\n")
    original.run("sync")
    land(FIRST, "U,2,2024-06-12,newer\nD,3,,\n")
    original.run("sync")
    for found in aws.s3.list_objects_v2(Bucket=aws.bucket)["Contents"]:
        aws.s3.copy_object(Bucket=aws.bucket, Key=f"copy/{found['Key']}", CopySource=f"{aws.bucket}/{found['Key']}")
        aws.s3.delete_object(Bucket=aws.bucket, Key=found["Key"])

    copy = shop("staging", warehouse=f"s3://{aws.bucket}/copy/warehouse", catalog={"type": "glue"})
    assert "lakehouse register" in copy.run("sync", status=1).output
    copy.run("register", "--yes")
    land(SECOND, "I,4,2024-06-13,four\n")
    copy.run("sync")
    copy.run("compact")
    rows = copy.json("sql", "--cut", "latest", f"SELECT note FROM shop{aws.bucket}.days ORDER BY id")
    assert [row["note"] for row in rows] == ["one", "newer", "four"]


def test_a_rest_catalog_is_sent_no_local_folder(tmp_path):
    def sent(**properties):
        catalog = {"type": "rest", "uri": "http://127.0.0.1:1", "properties": properties}
        return catalog_properties(Project(tmp_path, catalog=catalog).config).get("warehouse")

    assert sent() is None and sent(warehouse="sales") == "sales"


def test_doctor_and_init_name_risky_defaults(tmp_path):
    (tmp_path / "landing/public/days").mkdir(parents=True)
    (tmp_path / "landing/public/days" / FIRST).write_text("I,1,one\n")
    (tmp_path / "schema.sql").write_text("CREATE TABLE public.days (id int PRIMARY KEY, note text);")
    given = ["--from", tmp_path / "landing", "--database", "shop", "--schema", tmp_path / "schema.sql"]
    for command in (["init", tmp_path, *given], ["--config", tmp_path, "doctor"]):
        result = CliRunner().invoke(cli.lakehouse, list(map(str, command)), catch_exceptions=False)
        assert result.exit_code == 0 and "`AddColumnName`" in result.output, result.output
