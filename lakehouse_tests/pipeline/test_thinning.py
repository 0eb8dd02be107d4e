"""A busy table keeps few snapshots, and our commands still reach every moment."""

import random
import threading
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from unittest import mock

import pytest

import lakehouse
from lakehouse.derived import past
from lakehouse.errors import ConfigError
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.replicate import logs
from lakehouse.replicate.state import thinned
from lakehouse.upkeep import background, compaction, expiry, thinning
from lakehouse_tests.support.project import FIRST, LOAD, NOTES, SECOND, Project
from lakehouse_tests.support.shop import Shop

ITEMS, EVENTS = "shop_public.items", "shop_public.events"
FEW = {"max_snapshots": 10, "budget_seconds": 600}


def file(number):
    return f"20240612-10{number:02}00000.csv"


def rows_of(stored):
    return Counter(tuple(row.values()) for row in stored.iceberg.scan().to_arrow().to_pylist())


@pytest.mark.system
def test_every_moment_of_a_database_is_reached_after_its_snapshots_were_thinned(jvm, tmp_path):
    shape = {"columns": {"id": "int", "units": "int"}, "source": {"settle_seconds": 0}, "upkeep": FEW}
    reports = {"total": {"table": ITEMS, "measures": {"units": "sum(units)"}}}
    shop = Shop(
        tmp_path,
        {"reports": reports},
        defaults=shape,
        tables={"public.items": {"key": ["id"]}, "public.events": {"key": []}},
    )
    lake, seen = Lake(shop.config), []
    for number in range(11):
        changes = f"I,{number + 1},0\nU,0,{number}\n" + f"D,{number - 1},\n" * (number > 1)
        shop.land(f"public/items/{file(number) if number else LOAD}", content=changes if number else "I,0,0\nI,1,0\n")
        shop.land(f"public/events/{file(number) if number else LOAD}", content=f"I,1,{number % 2}\n")
        assert lakehouse.sync(shop.config).succeeded
        stored = {name: lake.table(name) for name in (ITEMS, EVENTS, "total")}
        seen.append((datetime.now(UTC), {name: (one.current_id, rows_of(one)) for name, one in stored.items()}))
        assert all(len(lake.table(name).snapshots) <= 10 for name in (*stored, "lakehouse_shop_public.items_raw_cdc"))
    moment, then = seen[4]
    assert not any(snapshot in lake.table(name).snapshots for name, (snapshot, _) in then.items())

    for name in (ITEMS, EVENTS):
        assert Counter(map(tuple, lakehouse.sql(f"SELECT * FROM {name}", 5, shop.config).collect())) == then[name][1]
    for name, since in ((ITEMS, moment.isoformat()), ("total", then["total"][0])):
        copy = then[name][1].copy()
        for *row, kind in lakehouse.changes(name, since, config=shop.config).collect():
            copy[tuple(row)] += 1 if kind in ("insert", "update_postimage") else -1
        assert copy == seen[-1][1][name][1]
    with pytest.raises(Exception, match="Cannot find a snapshot older than"):  # and no other engine gets a wrong one
        lake.spark.sql(f"SELECT * FROM {ITEMS} TIMESTAMP AS OF '{moment:%F %T.%f}'").collect()
    assert "thinned out" in Project.run(shop, "tag", ITEMS, "then", "--at", moment.isoformat(), status=2).output

    Project.run(shop, "rollback", "shop", "--to", 5, "--yes")
    assert {name: rows_of(lake.table(name)) for name in then} == {name: rows for name, (_, rows) in then.items()}
    Project.run(shop, "verify")


@pytest.mark.system
def test_a_thinned_snapshot_keeps_what_only_the_table_holds_until_it_expires(make_project):
    project = make_project(NOTES | {"keep_when_null": ["note"], "upkeep": FEW})
    project.merge({LOAD: "I,1,a\nI,2,b\n"})
    project.sql("ALTER TABLE products ADD COLUMN own string")
    project.sql("INSERT INTO products VALUES (7, 'theirs', 'x'), (8, 'theirs', 'y')")
    seen = {}
    for number, change in enumerate(["U,7,", "U,1,c", "D,2,", *(f"I,{key},d" for key in range(10, 16))]):
        merged = project.merge({file(number): f"{change}\n"})
        seen[merged.snapshot.id] = project.rows()
    project.edit(columns={"id": "bigint", "text": "string"}, renamed={"note": "text"}, keep_when_null=["text"])
    project.sync()

    lake = project.lake
    stored, log = thinned.load(lake, lake.table("products")), logs.load(lake, project.table)
    third = stored.snapshots[list(seen)[2]]
    assert not stored.is_kept(third.id)
    rows = past.table_rows(log, stored, third)
    assert rows.dtypes == [("id", "int"), ("note", "string"), ("own", "string")]
    assert (
        sorted(map(tuple, rows.collect())) == seen[third.id] == [(1, "c", None), (7, "theirs", "x"), (8, "theirs", "y")]
    )

    expiry.expire(lake, "products", datetime.now(UTC) - third.committed_at, timedelta(days=9))
    project.run("rollback", "products", "--to", third.id, "--yes")
    assert project.rows() == seen[third.id]
    expiry.expire(lake, "products", timedelta(0), timedelta(days=9))
    assert not thinned.load(lake, lake.table("products")).tenures
    with pytest.raises(ConfigError, match="has expired"):
        lakehouse.changes("products", third.id, config=project.config)


def test_thinning_undoes_no_outside_write_and_keeps_one_that_was_rolled_back(make_project):
    project = make_project(NOTES | {"upkeep": FEW})
    loaded = project.merge({LOAD: "I,1,a\n"}).snapshot.id
    for number in range(8):
        project.sql(f"UPDATE products SET note = 'theirs {number}'")
    project.sync()
    project.sync()
    assert len(project.lake.table("products").snapshots) < 8 and project.rows() == [(1, "theirs 7")]

    undone = project.snapshot()
    project.run("rollback", "products", "--to", loaded, "--yes")
    assert set(thinning._survivors(project.lake.table("products"), 100)) > {loaded, undone}


def test_the_series_stays_dense_near_the_present_and_reaches_back_to_the_first():
    chance, start, kept = random.Random(0), datetime(2024, 1, 1, tzinfo=UTC), []
    for minute in range(0, 10_000, 100):
        times = (start + timedelta(minutes=minute + step + chance.random()) for step in range(100))
        kept += [Snapshot(0, None, 0, at, "append", 0, {}) for at in times]
        kept = [*thinning._series(kept[:-100], kept[-1], 30), *kept[-100:]]
    ages = [kept[-1].committed_at - one.committed_at for one in kept[:-99]]
    assert len(kept) <= 130 and kept[0].committed_at < start + timedelta(minutes=1)
    assert max(older / newer for older, newer in pairwise(ages)) < 2


def test_a_sync_waits_for_upkeep_no_longer_than_its_budget(make_project):
    project = make_project(NOTES | {"upkeep": {"max_new_files": 1, "budget_seconds": 0.2}})
    for number, name in enumerate([LOAD, FIRST, SECOND]):
        project.merge({name: f"I,{number},a\n"})
    may_go_on, compact = threading.Event(), compaction.compact

    def slowly(*arguments, **options):
        assert may_go_on.wait(60)
        return compact(*arguments, **options)

    with mock.patch.object(compaction, "compact", side_effect=slowly) as held:
        began = time.monotonic()
        project.sync()
        project.sync({file(9): "I,9,a\n"})
        assert time.monotonic() - began < 50 and held.call_count == 1 and len(project.rows()) == 4
        may_go_on.set()
        background.finish()
    assert min(project.lake.table(name).total("data-files") for name in ("products", "products_raw_cdc")) == 1
