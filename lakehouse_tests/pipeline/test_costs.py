"""What a small and an idle sync cost, counted and not timed."""

from collections import Counter
from contextlib import contextmanager
from datetime import date, timedelta
from unittest import mock

import pytest

from lakehouse import sync
from lakehouse.iceberg.catalogs.metadata import Metadata
from lakehouse.replicate.apply import earlier_changes
from lakehouse.replicate.plan import plan
from lakehouse.upkeep import compaction, routine
from lakehouse_tests.support.debezium import TEN_MS, event
from lakehouse_tests.support.project import FIRST, LOAD, NOTES, PRODUCTS, SECOND, THIRD, THREE_ROWS, Project, change

CATEGORIES = PRODUCTS | {"partition_by": ["category"]}


@contextmanager
def counted(jvm, warehouse):
    costs, scheduler = Counter(), jvm.sparkContext._jsc.sc().dagScheduler()
    jobs, versions = scheduler.numTotalJobs(), set(warehouse.rglob("*.metadata.json"))
    with mock.patch.object(Metadata, "load", autospec=True, side_effect=Metadata.load) as loads:
        yield costs
    costs["jobs"], costs["loads"] = scheduler.numTotalJobs() - jobs, loads.call_count
    costs["commits"] = len(set(warehouse.rglob("*.metadata.json")) - versions)


def test_a_small_sync_and_an_idle_one(jvm, make_project):
    project = make_project(CATEGORIES, reports={})
    project.sync(THREE_ROWS)
    project.land({FIRST: change("U", 1, 11, 1) + change("U", 1, 12, 2) + "D,2,,,,\n"})
    with counted(jvm, project.root) as small:
        assert sync(project.config).succeeded
    with counted(jvm, project.root) as idle:
        assert sync(project.config).succeeded
    assert project.quantities() == {1: 12, 3: 30}
    assert small <= Counter(jobs=1, commits=3, loads=20), small  # the raw log, the table and the state
    assert idle <= Counter(jobs=0, commits=0, loads=1), idle


@pytest.mark.parametrize("format", ["dms", pytest.param("debezium", marks=pytest.mark.long)])
@pytest.mark.system
def test_a_small_sync_of_30_tables_runs_the_jobs_of_2_and_commits_each_table_once(jvm, make_project, format):
    names = [f"t{number}" for number in range(30)]
    defaults = {"source": {"settle_seconds": 0}}
    project = make_project(NOTES, databases={"shop": {"path": "shop", "schema": "schema.sql", "defaults": defaults}})
    (project.root / "schema.sql").write_text("".join(f"CREATE TABLE {n} (id int PRIMARY KEY, v int);" for n in names))

    def land(tables, wave, ops):
        for name in tables:
            path, text = f"{name}/{(LOAD, FIRST, SECOND)[wave]}", "".join(f"{op},{key},{wave}\n" for op, key in ops)
            if format == "debezium":
                path, kinds = (
                    f"db.public.{name}/db.public.{name}+0+{10 * wave:010}.json",
                    {"I": "c", "U": "u", "D": "d"},
                )
                text = "".join(
                    event(kinds[op], {"id": key, "v": wave}, connector="postgresql", lsn=at, ts_ms=TEN_MS + at)
                    for at, (op, key) in enumerate(ops, 10 * wave + 1)
                )
            (project.root / "shop" / path).parent.mkdir(parents=True, exist_ok=True)
            (project.root / "shop" / path).write_text(text)

    land(names, 0, [("I", 1), ("I", 2)])
    tables, costs = list(sync(project.config, "shop").tables), {}
    for wave, some, ops in ((1, 2, [("U", 1), ("U", 1)]), (2, 30, [("U", 1), ("I", 3), ("U", 3), ("D", 2)])):
        land(sorted(names)[:some], wave, ops)
        versions = {name: len(project.lake.table(name).iceberg.metadata.metadata_log) for name in tables}
        with counted(jvm, project.root) as costs[some]:
            result = sync(project.config, "shop")
        assert result.succeeded and not result.needs_attention
        commits = [len(project.lake.table(name).iceberg.metadata.metadata_log) - versions[name] for name in tables]
        assert commits == [1] * some + [0] * (30 - some)
        assert costs[some]["commits"] == 2 * some + 2  # each raw log and table, the cut and the state
    assert costs[30]["jobs"] == costs[2]["jobs"] == 1
    assert project.rows(tables[0]) == project.rows(tables[-1]) == [(1, 2), (3, 2)]


def test_later_files_of_a_load_are_appended_unless_a_key_comes_again(make_project):
    project = make_project(CATEGORIES)
    actions = [
        project.merge({f"LOAD0000000{number}.csv": text}).snapshot.commit.action
        for number, text in enumerate([change("I", 5, 1), change("I", 2, 1) + "I,x,,,,\n", change("I", 5, 2)], 1)
    ]
    assert actions == ["load", "extend", "merge"]
    assert project.quantities() == {2: 1, 5: 2}
    assert "key_fits_load" in project.failed_checks()


def test_a_load_of_keys_in_no_order_is_copied_without_a_query_unless_one_comes_twice(jvm, tmp_path):
    costs = {}
    for keys in ("abc", "bac", "bab"):
        project = Project(tmp_path / keys, {"key": ["id"], "columns": {"id": "string", "n": "int"}, "history": True})
        with counted(jvm, project.root) as costs[keys]:
            project.sync({LOAD: "".join(f"I,{key},{n}\n" for n, key in enumerate(keys))}, status=3 * (keys == "bab"))
        assert project.rows() == sorted({key: n for n, key in enumerate(keys)}.items())
        assert project.sql("SELECT id, n FROM products_history WHERE _cdc_is_current ORDER BY 1") == project.rows()
    assert costs["abc"]["jobs"] == costs["bac"]["jobs"] < costs["bab"]["jobs"]


@pytest.mark.parametrize("late", [False, True])
def test_only_a_late_batch_is_compared_with_the_log(make_project, late):
    project = make_project(CATEGORIES | {"history": True, "keep_when_null": ["product_name"]})
    project.sync(THREE_ROWS | {SECOND: change("U", 1, 11, 5) + "D,2,,,,\n"})
    text = change("U", 1, 12, 4 if late else 5).replace("Item 1", "") + change("I", 2, 21, 4 if late else 6)
    project.ingest({FIRST if late else THIRD: text})
    assert bool(earlier_changes.needed_by(plan(project.lake, project.table)).batches) == late
    project.sync(status=3 if late else 0)  # then it inserts a live key
    assert project.quantities() == ({1: 11, 3: 30} if late else {1: 12, 2: 21, 3: 30})
    assert project.sql("SELECT product_name FROM products WHERE product_id = 1") == [("Item 1",)]


def test_upkeep_stops_at_its_budget_and_goes_on_next_time(make_project, monkeypatch):
    monkeypatch.setattr(compaction, "PARTITIONS_PER_SLICE", 2)
    upkeep = {"budget_seconds": 0, "max_new_files": 1}
    project = make_project(PRODUCTS | {"partition_by": ["day(last_update_time)"], "upkeep": upkeep})
    days = [date(2024, 1, 1) + timedelta(day) for day in range(6)]
    for name, first in ((LOAD, 0), (FIRST, 10)):
        project.merge({name: "".join(change("I", first + n, 1, day=day) for n, day in enumerate(days))})
    rounds = [routine.keep_up(project.lake, project.table).get("products", 0) for _ in range(8)]
    assert max(rounds) < sum(rounds) == 12 and rounds[-1] == 0  # the log's upkeep may have had the first rounds
    assert project.lake.table("products").total("data-files") == 6 and len(project.rows()) == 12


@pytest.mark.parametrize("edit", ["DELETE FROM products", "UPDATE products SET note = 'theirs'"])
def test_after_an_outside_write_a_left_out_value_comes_from_the_log(make_project, edit):
    project = make_project(NOTES | {"keep_when_null": ["note"]})
    project.sync({LOAD: "I,1,logged\n"})
    project.sql(edit)
    project.sync({FIRST: "U,1,\n"})
    assert project.rows() == [(1, "logged")] and project.lake.table("products").state.edited


def test_the_audit_of_a_later_load_file_judges_only_that_file(make_project):
    project = make_project(NOTES | {"audit": {"rules": {"polite": "note != 'rude'"}}})
    project.sync({LOAD: "I,1,rude\n"}, status=1)
    project.run("audit", "approve", "products", "--yes")
    project.sync({"LOAD00000002.csv": "I,2,kind\n"})
    project.sync({"LOAD00000003.csv": "I,3,rude\n"}, status=1)
    assert project.rows() == [(1, "rude"), (2, "kind")]
