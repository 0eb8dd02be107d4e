"""Sequences of commands that the state machine in `model/` seldom draws."""

import pytest

from lakehouse_tests.support.project import FIRST, LOAD, NOTES, SECOND, logged_days_ago

HISTORY = NOTES | {"history": True}


def current_versions(project, column="note"):
    return project.sql(f"SELECT id, {column} FROM products_history WHERE _cdc_is_current ORDER BY id")


def test_history_keeps_its_values_when_a_rollback_comes_between_a_rename_and_its_sync(make_project):
    project = make_project(HISTORY)
    project.sync({LOAD: "1,a\n2,b\n"})
    good = project.snapshot()
    project.sync({FIRST: "U,1,wrong\n"})
    project.edit(columns={"id": "int", "remark": "string"}, renamed={"note": "remark"})
    project.run("rollback", "products", "--to", good, "--yes")
    project.sync()
    assert current_versions(project, "remark") == [(1, "a"), (2, "b")]


def test_a_dropped_column_that_comes_back_under_a_new_name_has_its_values(make_project):
    project = make_project(HISTORY)
    project.sync({LOAD: "1,a\n"})
    project.edit(columns={"id": "int"})
    project.sync()
    project.run("dismiss", "products", "--yes")
    project.sync()
    project.edit(columns={"id": "int", "remark": "string"}, renamed={"note": "remark"})
    project.sync()
    assert project.rows() == current_versions(project, "remark") == [(1, "a")]


def test_a_reload_that_was_rolled_back_ends_no_version(make_project):
    project = make_project(HISTORY)
    project.merge({LOAD: "1,a\n2,b\n"})
    project.run("reload", "products", "--yes")
    good = project.snapshot()
    project.run("reload", "products", "--yes")
    project.run("rollback", "products", "--to", good, "--yes")
    project.sync({FIRST: "U,1,new\n"})
    project.sql("DROP TABLE products_history")
    project.sync()
    assert project.rows() == current_versions(project) == [(1, "new"), (2, "b")]


@pytest.mark.system
def test_replay_does_not_take_again_what_retention_dropped(make_project):
    project = make_project(NOTES | {"upkeep": {"raw_log_days": 1, "snapshot_days": 0}})
    with logged_days_ago(40):
        project.merge({FIRST: "U,1,old\nU,2,b\nU,x,bad\n"})
        project.merge({SECOND: "U,1,new\n"})
    project.run("compact")
    project.sql("UPDATE products SET note = 'outside' WHERE id = 1")
    project.run("replay", status=3)
    assert project.sql("SELECT note FROM products_raw_cdc ORDER BY 1") == [("b",), ("new",)]
    assert project.rows() == [(1, "outside"), (2, "b")]


def test_a_rollback_keeps_the_rows_that_only_an_adopted_table_has(make_project):
    project = make_project(NOTES)
    project.sql("CREATE TABLE products USING iceberg AS SELECT 1 AS id, 'its own' AS note")
    adopted = project.snapshot()
    project.merge({FIRST: "U,1,changed\nI,2,new\n"})
    project.edit(columns={"id": "string", "note": "string"})
    project.merge()
    project.run("rollback", "products", "--to", adopted, "--yes")
    assert project.rows() == [("1", "its own")]


@pytest.mark.system
def test_a_reload_does_not_bring_back_what_an_erased_row_had_under_an_earlier_key(make_project):
    project = make_project(NOTES | {"source": {"extra_columns": {"old_id": "int"}, "previous_key": ["old_id"]}})
    project.merge({LOAD: "I,1,private\nI,5,public\n", FIRST: "U,7,private too,1\n"})
    project.run("erase", "products", "--key", "7", "--yes")
    project.run("reload", "products", "--yes")
    assert project.rows() == [(5, "public")]
    assert project.sql("SELECT DISTINCT note FROM products_raw_cdc WHERE note IS NOT NULL") == [("public",)]
