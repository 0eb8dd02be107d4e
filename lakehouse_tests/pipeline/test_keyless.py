"""A table without a key is changed in place, and always equals what a rebuild would give."""

import json
from collections import Counter

import pytest

from lakehouse.derived import reports
from lakehouse.iceberg import writers
from lakehouse.replicate.apply import keyless
from lakehouse.replicate.checks import verify
from lakehouse.replicate.order import versions
from lakehouse.replicate.plan import plan
from lakehouse_tests.support.project import FIRST, FOURTH, LOAD, SECOND, THIRD
from lakehouse_tests.support.races import before_first

VISITS = {"key": [], "columns": {"who": "int", "page": "string", "share": "double"}, "synced_at": "synced"}
EVENTS = {"key": [], "columns": {"note": "string", "tags": "map<string,array<int>>"}, "source": {"format": "debezium"}}
WRITERS = ["arrow", pytest.param("merge", marks=pytest.mark.system)]


def rows(project):
    return Counter(row[0] for row in project.sql("SELECT concat_ws(',', who, page, share) FROM products"))


def hashes_agree(project, query):
    planned = plan(project.lake, project.table)
    return verify._hashes_agree(planned.log.limited_to(planned.done.live), project.lake.spark.sql(query))


def is_as_rebuilt(project):
    log = plan(project.lake, project.table).log
    rebuilt = versions.table_rows(log, log.rows()).select(*log.table_types).collect()
    return sorted(repr(tuple(row)) for row in rebuilt) == sorted(map(repr, project.rows()))


@pytest.mark.parametrize("writer", WRITERS)
def test_a_batch_replaces_only_the_rows_that_a_delete_concerns(make_project, writer):
    project = make_project(VISITS | {"properties": {writers.WRITER: writer}})
    load = "I,1,a,0.5\nI,1,a,0.5\nI,1,a,NaN\nI,,,\nI,2,b,0.0\nI,2,b,-0.0\nI,3,c,1\n"
    assert project.merge({LOAD: load}).snapshot.commit.action == "load"
    merged = project.merge({FIRST: "D,1,a,0.5\nD,1,a,NaN\nD,,,\nD,2,b,-0.0\nD,9,early,1\nI,3,c,1\n"})
    assert (merged.snapshot.commit.action, merged.counts.growth) == ("merge", -3)
    assert rows(project) == {"1,a,0.5": 1, "2,b,0.0": 1, "3,c,1.0": 2}
    assert "1 delete or update matches no row" in project.failed_checks()["in_step"]
    assert project.merge({SECOND: "I,4,d,1\n"}).snapshot.commit.action == "append"
    assert project.merge({THIRD: "I,9,early,1\nI,9,early,1\n"}).snapshot.commit.action == "merge"
    assert rows(project) == {"1,a,0.5": 1, "2,b,0.0": 1, "3,c,1.0": 2, "4,d,1.0": 1, "9,early,1.0": 1}
    assert is_as_rebuilt(project) and project.failed_checks() == {}

    project.sql("UPDATE products SET page = 'edited' WHERE who = 4")
    assert project.merge({FOURTH: "D,4,d,1\n"}).snapshot.commit.action == "load"
    assert is_as_rebuilt(project)


@pytest.mark.system
@pytest.mark.parametrize("settings", [{"write_mode": "copy-on-write"}, {"properties": {writers.WRITER: "merge"}}])
def test_two_runs_that_race_apply_a_batch_once(make_project, settings):
    project = make_project(VISITS | settings)
    project.merge({LOAD: "I,1,a,1\nI,2,b,1\n"})
    project.ingest({FIRST: "D,7,none,1\nD,1,a,1\nI,3,c,1\n"})
    with before_first(keyless, "commit", project.merge):
        assert project.merge().retries == 1
    assert rows(project) == {"2,b,1.0": 1, "3,c,1.0": 1}


@pytest.mark.system
def test_a_lost_column_makes_more_rows_equal(make_project):
    project = make_project(VISITS)
    project.merge({LOAD: "I,1,a,1\n", FIRST: "D,1,a,2\n"})
    project.edit(columns={"who": "int", "page": "string"})
    project.merge()
    project.run("dismiss", "products", "--yes")
    project.merge({SECOND: "I,2,b\n"})
    assert project.sql("SELECT who FROM products") == [(2,)]


@pytest.mark.system
def test_events_give_what_a_rebuild_does_and_need_one_only_where_they_bear_on_earlier_ones(make_project):
    project = make_project(EVENTS)

    def event(op, note, lsn):
        row = note and {"note": note, "tags": {"x": [1, None]}}
        return json.dumps({"op": op, "before" if op == "d" else "after": row, "source": {"lsn": lsn, "ts_ms": lsn}})

    files = [
        (0, "load", "b", [("c", "b", 10), ("t", None, 11), ("c", "b", 12)]),
        (10, "merge", "ccc", [("d", "b", 13), *[("c", "c", 14)] * 3]),  # as COPY writes equal rows
        (30, "load", "cccccc", [("c", "c", 14)] * 3),
        (20, "load", "cccd", [("c", "d", 15)]),  # it shows that those were delivered again
        (40, "append", "cccde", [("c", "e", 16), ("c", "e", 16)]),
        (50, "load", "ccde", [("d", "c", 17)]),
    ]
    for offset, action, notes, events in files:
        merged = project.merge({f"t+0+{offset:010}.json": "".join(event(*one) + "\n" for one in events)})
        assert (merged.snapshot.commit.action, "".join(row[0] for row in project.rows())) == (action, notes)


def test_verify_tells_apart_what_a_plain_hash_would_not(make_project):
    columns = {"a": "int", "b": "int", "zero": "double", "lists": "array<array<int>>"}
    project = make_project({"key": [], "columns": columns, "source": {"format": "debezium"}})
    row = {"a": 1, "b": None, "zero": 0.0, "lists": [[1], [2]]}
    project.merge({"t+0+0000000000.json": json.dumps({"op": "c", "after": row, "source": {"lsn": 1, "ts_ms": 1}})})
    assert hashes_agree(project, "SELECT * FROM products")
    edits = ["b AS a, a AS b, zero, lists", "a, b, -zero AS zero, lists", "a, b, zero, array(flatten(lists)) AS lists"]
    for edit in edits:
        assert not hashes_agree(project, f"SELECT {edit} FROM products")


@pytest.mark.parametrize("key", [[], ["who"]], ids=["keyless", "keyed"])
def test_verify_needs_no_join_for_a_load_and_a_few_changes_and_sees_a_repeated_key(make_project, key):
    project = make_project(VISITS | {"key": key})
    project.merge({LOAD: "I,1,a,1\nI,2,b,1\nI,3,c,1\nI,3,c,1\nI,4,d,1\n"})
    project.merge({FIRST: "D,1,a,1\nI,5,e,1\n"})
    assert not hashes_agree(project, "SELECT * FROM products UNION ALL (SELECT * FROM products WHERE who = 3 LIMIT 1)")
    project.merge({SECOND: "D,3,c,1\n"})
    assert hashes_agree(project, "SELECT * FROM products")


@pytest.mark.system
def test_a_report_follows_from_the_changed_rows(make_project, monkeypatch):
    monkeypatch.setattr(reports, "SMALL_INPUT_ROWS", 0)
    report = {"table": "products", "group_by": ["page"], "measures": {"visits": "count(*)", "total": "sum(who)"}}
    project = make_project(VISITS, reports={"pages": report})
    project.sync({LOAD: "I,1,a,1\nI,1,a,1\nI,2,b,1\n"})
    assert "in full" not in project.sync({FIRST: "D,1,a,1\nD,2,b,1\nI,3,c,1\n"}).output
    assert project.rows("pages") == [("a", 1, 1), ("c", 1, 3)]
