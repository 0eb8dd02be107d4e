"""Looking changes nothing, and every mistake has a way back."""

import time
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from unittest import mock

import pytest
from pyspark.sql import SparkSession

import lakehouse
from lakehouse.iceberg import maintenance
from lakehouse.iceberg.lake import Lake
from lakehouse.replicate.ingest import quarantine
from lakehouse.sources.files import intake
from lakehouse.upkeep import expiry
from lakehouse_tests.support.project import (
    FIRST,
    LOAD,
    NOTES,
    PRODUCTS,
    REPORT,
    SECOND,
    THIRD,
    THREE_ROWS,
    Project,
    change,
    logged_days_ago,
)
from lakehouse_tests.support.races import before_first

UNPARTITIONED = PRODUCTS | {"partition_by": []}


def test_an_older_configuration_changes_nothing_by_looking_and_a_column_comes_back_from_the_log(make_project):
    newer = NOTES["columns"] | {"size": "int"}
    project = make_project(NOTES | {"columns": newer})
    project.merge({LOAD: "1,a,7\n"})
    before = project.commits()
    project.edit(columns=NOTES["columns"])
    project.run("verify")
    assert project.json("history", "products", "--key", "1")[0]["size"] == 7
    project.run("erase", "products", "--key", "1", status=2)
    assert project.commits() == before
    project.merge()
    project.run("dismiss", "products", "--yes")
    project.merge()
    assert project.rows() == [(1, "a")]
    project.edit(columns=newer)
    project.merge()
    assert project.rows() == [(1, "a", 7)]


@pytest.mark.long
def test_a_wrong_type_is_corrected_in_one_commit_and_a_rollback_crosses_it(make_project):
    project = make_project(
        {"key": ["id"], "columns": {"id": "int", "weight": "int"}, "partition_by": ["weight"], "history": True}
    )
    project.sync({LOAD: "1,5\n2,6\n3,7.25\n"}, status=3)
    project.sql("INSERT INTO products VALUES (9, 1)")
    loaded, then, snapshots = (
        project.snapshot(),
        f"{datetime.now(UTC):%F %T.%f}",
        len(project.lake.table("products").snapshots),
    )
    project.edit(columns={"id": "int", "weight": "decimal(6,2)"})
    project.sync()
    assert len(project.lake.table("products").snapshots) == snapshots + 1
    project.run("replay")
    assert project.rows() == [(1, 5), (2, 6), (3, Decimal("7.25")), (9, 1)]
    assert project.columns()["weight"] == project.columns("products_history")["weight"] == "decimal(6,2)"
    assert project.rows(f"products VERSION AS OF {loaded}") == [(1, 5), (2, 6), (9, 1)]
    project.run("rollback", "products", "--to", then, "--yes")
    project.run("compact")
    assert project.rows() == [(1, 5), (2, 6), (9, 1)]


def test_expiry_keeps_the_snapshot_that_was_current_a_moment_ago(make_project):
    project = make_project(NOTES | {"upkeep": {"snapshot_days": 1}})
    project.merge({LOAD: "1,oldest\n"})
    project.merge({FIRST: "U,1,good\n"})
    quiet, replaced_at = project.snapshot(), time.time()
    project.merge({SECOND: "U,1,bad\n"})
    with mock.patch.object(
        expiry, "datetime", mock.Mock(now=lambda _: datetime.fromtimestamp(replaced_at + 86400, UTC))
    ):
        expiry.expire(project.lake, "products", timedelta(days=1), timedelta(days=9))
    assert next(iter(project.lake.table("products").snapshots)) == quiet


@pytest.mark.system
def test_retention_spares_what_a_tag_needs(make_project):
    project = make_project(NOTES | {"upkeep": {"raw_log_days": 1, "snapshot_days": 0}})
    with logged_days_ago(40):
        project.merge({LOAD: "1,tagged\n"})
        project.run("tag", "products", "good")
        project.merge({FIRST: "U,1,later\n"})
    project.run("compact")
    project.run("rollback", "products", "--to", "good", "--yes")
    project.run("verify")
    assert project.rows() == [(1, "tagged")]


def test_repair_leaves_an_adopted_table_s_own_columns(make_project):
    project = make_project(NOTES)
    project.sql("CREATE TABLE products USING iceberg AS SELECT 1 AS id, 'old' AS note, 'mine' AS remark")
    project.merge({FIRST: "U,1,new\n"})
    project.sql("UPDATE products SET note = 'wrong'")
    project.run("verify", "--repair", "--yes")
    assert project.rows() == [(1, "new", "mine")]


@pytest.mark.system
def test_a_namesake_of_the_history_table_is_never_touched(make_project):
    project = make_project(NOTES)
    project.sql("CREATE TABLE products_history USING iceberg AS SELECT 7 AS id, 'theirs' AS note")
    project.merge({LOAD: "7,private\n"})
    project.run("erase", "products", "--key", "7", "--yes")
    project.edit(history=True)
    assert "products_history exists, and is not a history table of ours" in project.sync(status=2).output
    assert project.rows("products_history") == [(7, "theirs")]


def test_a_batch_is_merged_again_after_iceberg_s_rollback_past_an_expired_merge(make_project):
    project = make_project(NOTES)
    project.merge({LOAD: "1,a\n"})
    maintenance.rewrite_files(project.lake, "products", {"rewrite-all": "true"})
    compacted = project.snapshot()
    maintenance.expire_snapshots(project.lake, "products", datetime.now(UTC))
    project.merge({FIRST: "U,1,b\n"})
    project.lake.call("rollback_to_snapshot", "products", snapshot_id=compacted)
    project.sync()
    assert project.rows() == [(1, "b")]


def test_upkeep_runs_without_expiry_and_beside_a_broken_report(make_project):
    table = UNPARTITIONED | {"properties": {"gc.enabled": "false"}, "upkeep": {"snapshot_days": 0, "max_new_files": 1}}
    project = make_project(table, reports={"inventory_report": REPORT | {"measures": {"n": "sum(nothing)"}}})
    for files in (THREE_ROWS, {FIRST: change("I", 4, 4)}, {SECOND: change("I", 5, 5)}):
        project.merge(files)
    result = lakehouse.sync(project.config).tables["products"]
    assert list(result.failed) == ["inventory_report"] and result.files_rewritten >= 3
    assert "gc.enabled=false" in project.run("erase", "products", "--key", "1", "--yes", status=1).output


def test_a_rewrite_of_manifests_that_loses_a_race_is_retried(make_project):
    project = make_project(NOTES)
    project.merge({LOAD: "1,a\n"})
    project.merge({FIRST: "I,2,b\n"})
    lost = RuntimeError("ValidationException: Deleted manifest m0.avro could not be found in the latest snapshot 1")
    with before_first(Lake, "call", mock.Mock(side_effect=lost)):
        maintenance.rewrite_manifests(project.lake, "products")
    assert len(project.rows("lakehouse.products.manifests")) == 1


def test_replay_clears_the_quarantine_that_a_killed_reload_left(make_project):
    project = make_project(NOTES)
    project.merge({LOAD: "1,a\n", FIRST: "U,1,b\nU,x,c\n"})
    project.path(FIRST).unlink()
    with mock.patch.object(quarantine, "release_stale", side_effect=KeyboardInterrupt):
        project.run("reload", "products", "--yes", status=1)
    assert len(project.quarantine()) == 1
    project.run("replay")
    assert (project.quarantine(), project.rows()) == ([], [(1, "a")])


def test_a_file_that_vanishes_in_mid_sync_is_simply_not_there(make_project):
    project = make_project(NOTES)
    with before_first(intake, "read_files", project.path(FIRST).unlink):
        project.sync({LOAD: "1,a\n", FIRST: "I,2,b\n", SECOND: "I,3,c\n"})
    assert project.rows() == [(1, "a"), (3, "c")]


@pytest.mark.parametrize(("decision", "rows"), [("approve", [(1, "bad")]), ("discard", [(1, "a")])])
def test_a_batch_that_arrives_while_the_prompt_is_open_is_not_decided(make_project, decision, rows):
    project = make_project(NOTES | {"audit": {"rules": {"good": "note != 'bad'"}}})
    project.merge({LOAD: "1,a\n"})
    project.sync({FIRST: "U,1,bad\n"}, status=1)

    def meanwhile(*_):
        project.land({THIRD: "I,2,bad\n"})
        assert not lakehouse.sync(project.config).succeeded

    with mock.patch("lakehouse.cli.reporting.confirm", meanwhile):
        assert THIRD in project.run("audit", decision, "products", "--yes", status=1).output
    assert project.rows() == rows


def test_a_sync_uses_the_object_and_the_spark_that_it_is_given_and_changes_neither(make_project, jvm):
    project = make_project(NOTES)
    project.document["tables"]["other"] = NOTES | {"source": {"path": "landing/products", "settle_seconds": 0}}
    project.edit()
    project.land({LOAD: "1,a\n"})
    config, theirs = project.config, SparkSession.newSession(jvm)
    definitions, settings = lakehouse.build_definitions(config), theirs.sql("SET").collect()
    project.file.write_text("not: valid")
    result = lakehouse.sync(config, spark=theirs)
    assert [table.merged.counts.inserted for table in result.tables.values()] == [1, 1]
    assert theirs.sql("SET").collect() == settings
    project.land({FIRST: "I,2,b\n"})
    assert definitions.resolve_job_def("products_sync").execute_in_process().success
    assert lakehouse.spark_session(config).table("products").count() == 2


def test_a_key_that_names_no_column_is_the_error(jvm, tmp_path):
    (tmp_path / "schema.sql").write_text("CREATE TABLE a (id int);")
    database = {"path": "landing", "schema": "schema.sql", "defaults": {"key": ["code"]}}
    project = Project(tmp_path, NOTES | {"source": {"path": "other"}}, databases={"shop": database})
    (tmp_path / "landing" / "a").mkdir(parents=True)
    (tmp_path / "landing" / "a" / LOAD).write_text("I,1\n")
    assert "its key names `code`, and its columns are id" in project.run("sync", "shop", status=2).output
