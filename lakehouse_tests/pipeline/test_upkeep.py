import os
import time
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from lakehouse.errors import ConfigError, ConflictError
from lakehouse.iceberg.writers import ArrowWriter
from lakehouse.upkeep import routine
from lakehouse_tests.support.project import (
    FIRST,
    LOAD,
    NOTES,
    PRODUCTS,
    SECOND,
    THIRD,
    THREE_ROWS,
    change,
    logged_days_ago,
)


def test_files_are_rewritten_once_they_pass_the_threshold(make_project):
    project = make_project(PRODUCTS | {"partition_by": ["category"], "upkeep": {"max_new_files": 1}})
    project.sync(THREE_ROWS)
    project.sync({FIRST: change("U", 1, 11, 1)})
    assert project.lake.table("products").total("delete-files") == 1
    project.sync({SECOND: change("U", 1, 12, 2)})
    stored = project.lake.table("products")
    assert (stored.total("data-files"), stored.total("delete-files")) == (2, 0)
    assert project.quantities() == {1: 12, 2: 20, 3: 30}


@pytest.mark.system
def test_expiry_spares_tags_and_orphan_removal_spares_young_files(make_project):
    project = make_project(PRODUCTS | {"partition_by": []})
    project.merge(THREE_ROWS)
    project.run("tag", "products", "opening")
    project.merge({FIRST: change("U", 1, 11, 1)})
    merged = project.snapshot()
    old, young = (
        Path(project.lake.table("products").iceberg.location(), "data", f"{n}.parquet") for n in ("old", "young")
    )
    old.touch(), young.touch()
    os.utime(old, (time.time() - 4 * 86400,) * 2)
    project.run("compact")
    assert merged in project.lake.table("products").snapshots and young.exists() and not old.exists()
    project.edit(upkeep={"snapshot_days": 0})
    project.run("compact")
    assert len(project.lake.table("products").snapshots) == 2
    assert len(project.rows("products VERSION AS OF 'opening'")) == 3
    assert project.merge({SECOND: change("U", 2, 21, 1)}).counts.updated == 1


def test_retention_keeps_what_late_files_and_verify_need(make_project):
    project = make_project(PRODUCTS | {"partition_by": [], "upkeep": {"raw_log_days": 30}})
    with logged_days_ago(40):
        project.merge(THREE_ROWS | {SECOND: change("U", 1, 11, 5) + change("U", 1, 12, 6) + change("D", 2, 20, 5)})
    project.merge({THIRD: change("U", 3, 31, 7)})
    project.run("compact")
    assert project.sql("SELECT quantity_available FROM products_raw_cdc ORDER BY 1") == [(12,), (20,), (30,), (31,)]
    project.merge({FIRST: change("U", 1, 0, 1) + change("U", 2, 0, 1)})
    assert project.quantities() == {1: 12, 3: 31}
    project.run("verify")


def test_upkeep_is_next_due_when_the_oldest_snapshot_has_been_replaced_for_long_enough(make_project):
    project = make_project(PRODUCTS | {"partition_by": [], "upkeep": {"snapshot_days": 2}})
    start = datetime.now(UTC)
    project.merge(THREE_ROWS)
    project.merge({FIRST: change("U", 1, 11, 1)})
    assert start < routine.next_due(project.lake, project.table) - timedelta(days=2) < datetime.now(UTC)
    project.merge({SECOND: change("U", 1, 12, 2)})
    project.edit(upkeep={"max_new_files": 1})
    assert routine.next_due(project.lake, project.table) <= datetime.now(UTC)


def test_today_is_never_compacted(project):
    today = datetime.now(UTC).date()
    with pytest.raises(ConfigError, match="not over yet"):
        routine.compact_days(project.lake, project.table, today, today)


@pytest.mark.parametrize(("rival", "rows"), [("I,3,c\n", [(1, "b"), (3, "c")]), ("D,1,\n", [])])
def test_a_small_compaction_lets_an_insert_through_and_loses_no_delete(make_project, rival, rows):
    project = make_project(NOTES)
    project.merge({LOAD: "I,1,a\n"})
    project.merge({FIRST: "U,1,b\n"})
    writer = ArrowWriter(project.lake, project.lake.table("products"))
    project.merge({SECOND: rival})
    with nullcontext() if rows else pytest.raises(ConflictError):
        assert writer.compact() == 2
    stored = project.lake.table("products")
    assert project.rows() == rows and stored.current.keeps_rows == bool(rows)
    assert stored.total("records") - stored.total("position-deletes") == len(rows)
