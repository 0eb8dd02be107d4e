import shutil
import time
from datetime import UTC, datetime

import pytest

from lakehouse.defs import local
from lakehouse.iceberg import maintenance
from lakehouse_tests.support.project import FIRST, FOURTH, LOAD, PRODUCTS, SECOND, THIRD, THREE_ROWS, change
from lakehouse_tests.support.stories import Daemon


def now():
    time.sleep(0.01)
    return f"{datetime.now(UTC):%F %T.%f}"


def test_time_travel_and_history(project):
    project.merge(THREE_ROWS)
    loaded, then = project.snapshot(), now()
    project.run("tag", "products", "opening")
    project.merge({SECOND: change("U", 1, 12, 2)})
    project.merge({FIRST: change("U", 1, 11, 1)})
    for version in (f"VERSION AS OF {loaded}", f"TIMESTAMP AS OF '{then}'", "VERSION AS OF 'opening'"):
        assert project.json("sql", f"SELECT sum(quantity_available) AS n FROM products {version}") == [{"n": 60}]
    listed = [
        (s["action"], s["inserted"], s["updated"], s["refs"], s["files"]) for s in project.json("history", "products")
    ]
    assert listed == [("load", 3, 0, ["opening"], [LOAD]), ("merge", 0, 1, [], [SECOND]), ("merge", 0, 0, [], [FIRST])]
    versions = project.json("history", "products", "--key", "1")
    assert [(v["quantity_available"], v["_cdc_state"]) for v in versions] == [
        (10, "superseded"),
        (11, "superseded"),
        (12, "current"),
    ]
    assert "not a bigint" in project.run("history", "products", "--key", "1 OR true", status=2).output


@pytest.mark.parametrize("by", ["snapshot", "time", "tag"])
def test_rollback_writes_no_data_and_the_report_follows(project, by):
    project.merge(THREE_ROWS)
    project.run("tag", "products", "good")
    reference = {"snapshot": project.snapshot(), "time": now(), "tag": "good"}[by]
    project.merge({FIRST: change("U", 1, 11, 1) + "D,3,,,,\n"})
    files = set(project.root.glob("warehouse/lakehouse/products/data/**/*.parquet"))
    project.run("rollback", "products", "--to", reference, "--yes")
    assert project.rows("inventory_report") == [("Food", 1, 30), ("Toys", 2, 30)]
    assert set(project.root.glob("warehouse/lakehouse/products/data/**/*.parquet")) == files


def test_undone_changes_stay_undone_shadow_nothing_and_can_be_replayed(project):
    project.merge(THREE_ROWS)
    loaded = project.snapshot()
    project.merge({THIRD: change("U", 1, 13, 30) + "D,2,,,,\n"})
    config = {"ops": {"lakehouse_roll_back": {"config": {"table": "products", "to": str(loaded)}}}}
    assert Daemon(project).run("lakehouse_rollback", run_config=config).success
    assert project.rows("inventory_report") == [("Food", 1, 30), ("Toys", 2, 30)]
    project.sync({FOURTH: change("U", 1, 14, 5)})
    assert project.quantities() == {1: 14, 2: 20, 3: 30}
    project.run("verify")
    project.run("replay", "--undone", "--yes")
    assert project.quantities() == {1: 13, 3: 30}


@pytest.mark.long
def test_the_lake_holds_all_state(project):
    local.open_instance(project.config).dispose()
    project.sync(THREE_ROWS)
    loaded = project.snapshot()
    project.sync({FIRST: change("U", 2, 99, 1)})
    tables = [*project.table.iceberg_tables, "inventory_report"]

    def compact_from_outside():
        for name in tables:
            maintenance.rewrite_files(project.lake, name, {"rewrite-all": "true"})

    def expire_from_outside():
        compact_from_outside()
        for name in tables:
            maintenance.expire_snapshots(project.lake, name, datetime.now(UTC))
        assert [s.operation for s in project.lake.table("products_raw_cdc").snapshots.values()] == ["replace"]

    acts = [
        lambda: project.run("rollback", "products", "--to", loaded, "--yes"),
        compact_from_outside,
        expire_from_outside,
        lambda: shutil.rmtree(project.root / ".lakehouse"),
    ]
    for number, act in enumerate(acts, 1):
        project.sql("UPDATE products SET product_name = 'Edited' WHERE product_id = 3")
        act()
        before = project.snapshot(), project.snapshot("products_raw_cdc"), project.rows("inventory_report")
        project.sync()
        assert (project.snapshot(), project.snapshot("products_raw_cdc"), project.rows("inventory_report")) == before
        project.sync({f"20240613-{number}.csv": change("U", 1, 10 + number, 10 + number) + change("U", 1, 0, 1)})
        assert project.quantities() == {1: 10 + number, 2: 20, 3: 30}
    assert len(project.rows("products_raw_cdc")) == 12


def test_any_newly_arriving_change_beats_an_outside_write(project):
    project.sync(THREE_ROWS | {SECOND: change("U", 1, 12, 2)})
    project.run("sql", "UPDATE products SET quantity_available = 0")
    project.run("sql", "INSERT INTO products VALUES (4, 'Toys', 'Outside', 0, TIMESTAMP '2030-01-01 00:00:00')")
    project.sync({FIRST: change("U", 1, 11, 1) + change("U", 4, 40, 1)})
    assert project.quantities() == {1: 12, 2: 0, 3: 0, 4: 40}


def test_type_2_history_is_right_under_late_files_and_rollback(make_project):
    project = make_project(PRODUCTS | {"history": True})
    query = (
        "SELECT quantity_available, second(_cdc_valid_from), second(_cdc_valid_to), _cdc_is_current "
        "FROM products_history WHERE product_id = 1 ORDER BY 2"
    )
    project.sync(THREE_ROWS | {THIRD: change("D", 1, 12, 30) + change("I", 1, 14, 40)})
    before = project.snapshot()
    project.sync({FIRST: change("U", 1, 11, 10) + change("U", 1, 12, 20)})
    assert project.sql(query) == [(10, 0, 10, False), (11, 10, 20, False), (12, 20, 30, False), (14, 40, None, True)]
    project.run("rollback", "products", "--to", before, "--yes")
    assert project.sql(query) == [(10, 0, 30, False), (14, 40, None, True)]
