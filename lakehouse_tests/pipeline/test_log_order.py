"""The order of Debezium's events, whose positions are not one rising line."""

import json
import random

import pytest

from lakehouse.model import Batches
from lakehouse.replicate import logs
from lakehouse.replicate.order import log_order
from lakehouse_tests.support.note_events import DEBEZIUM, PLACEHOLDER, event, sink_file
from lakehouse_tests.support.project import NOTES

# Each key has a story of its own, in four files.
STORIES = [
    event("r", 1, "old", 5000, 10, "first")
    + event("r", 2, "old", 5000, 10, "true")
    + event("r", 3, "old", 5000, 10, "true")
    + event("r", 4, "old", 5000, 10, "last"),
    event("u", 1, "open during the snapshot", 4800, 9)
    + event("d", 2, None, 4900, 9)
    + event("u", 3, "before the incremental snapshot", 6000, 20)
    + event("u", 4, "first", 6100, 21)
    + event("u", 4, "second", 6200, 22)
    + event("c", 5, "before the failover", 6300, 23)
    + event("c", 6, "large", 6400, 24),
    event("r", 3, "read", None, 30, "incremental")
    + event("u", 4, "first", 6100, 21)  # delivered again
    + event("r", 1, "old", 5000, 10, "first")  # and this
    + event("d", 6, None, 6500, 31)
    + event("c", 7, PLACEHOLDER, 6500, 31)
    + event("d", 6, None, 6500, 31)
    + event("c", 7, PLACEHOLDER, 6500, 31)
    + event("c", 6, "another row", 6600, 32),
    event("u", 5, "after the failover", 100, 600)
    + event("u", 5, "later still", 200, 599)  # its statement began first, and waited for the lock
    + event("u", 7, PLACEHOLDER, 300, 601),
]
FINAL = [
    (1, "open during the snapshot"),
    (3, "read"),
    (4, "second"),
    (5, "later still"),
    (6, "another row"),
    (7, "large"),
]


@pytest.mark.parametrize("waves", [[[0, 1, 2, 3]], [[3], [2], [1], [0]], [[0, 2], [3, 1]]])
@pytest.mark.system
def test_snapshots_redelivery_failover_and_key_changes_in_any_arrival_order(make_project, waves):
    project = make_project(DEBEZIUM)
    for wave in waves:
        project.merge({sink_file(10 * number): STORIES[number] for number in wave})
    assert project.rows() == FINAL


def test_the_source_s_own_order_beats_file_order_and_a_truncate_reaches_every_partition(make_project):
    project = make_project(DEBEZIUM)
    project.merge(
        {sink_file(0, 1): event("u", 1, "new", 100, 1) + event("u", 1, "old", 99, 1) + event("c", 2, "b", 101, 2)}
    )
    assert project.rows() == [(1, "new"), (2, "b")]
    project.merge({sink_file(0): event("t", None, None, 110, 3), sink_file(3, 1): event("c", 3, "after", 111, 4)})
    project.merge({sink_file(0, 2): event("c", 4, "late, and before the truncate", 109, 2)})
    assert project.rows() == [(3, "after")]


def test_a_truncate_removes_the_rows_that_the_rollback_of_a_reload_brought_back(make_project):
    project = make_project(DEBEZIUM | {"history": True})
    project.sync({sink_file(0): event("c", 1, "a", 100, 1)})
    before = project.snapshot()
    project.run("reload", "products", "--yes")
    project.run("rollback", "products", "--to", before, "--yes")
    project.sync({sink_file(1): event("t", None, None, 110, 2) + event("c", 2, "after", 111, 3)})
    current = project.sql("SELECT id, note FROM products_history WHERE _cdc_is_current")
    assert project.rows() == current == [(2, "after")]


def test_a_file_is_late_only_within_its_own_partition(make_project):
    project = make_project(DEBEZIUM)
    project.ingest({sink_file(0): event("c", 1, "a", 10, 1), sink_file(90, 1): event("c", 2, "a", 11, 1)})
    unpadded = "partition=1/shop.notes+1+{}.json".format
    arrivals = [(sink_file(1), False), (unpadded(100), False), (unpadded(99), True), (sink_file(2), False)]
    for number, (path, is_late) in enumerate(arrivals, 2):
        project.ingest({path: event("c", 10 + number, "a", 10 * number, number)})
        earlier, new = Batches.between(1, number - 1), Batches.between(number, number)
        assert log_order.is_late(logs.load(project.lake, project.table), earlier, new) == is_late, path


def test_a_delete_s_filled_in_sequence_value_does_not_count(make_project):
    project = make_project(DEBEZIUM | {"columns": NOTES["columns"] | {"version": "int"}, "sequence_by": "version"})
    deletes = event("d", 1, "", 30, 3, version=0) + event("d", 2, "", 31, 3, version=1)
    project.merge({"a.json": deletes, "b.json": "".join(event("c", key, "a", key, 1, version=7) for key in (1, 2, 3))})
    assert project.rows() == [(3, "a", 7)]


def test_a_sink_may_write_a_file_again_with_more_events_but_not_with_others(make_project):
    project, first = make_project(DEBEZIUM), event("c", 1, "a", 10, 1) + event("c", 2, "b", 20, 2)
    project.merge({sink_file(0): first})
    project.merge({sink_file(0): first + event("d", 1, None, 30, 3)})
    assert (project.rows(), len(project.rows("products_raw_cdc")), project.held()) == ([(2, "b")], 3, {})
    project.merge({sink_file(0): event("c", 9, "another topic's", 10, 1)})
    assert "line 1 differs" in project.held()[sink_file(0)] and project.rows() == [(2, "b")]


@pytest.mark.system
def test_a_table_without_a_key_equals_its_source_as_a_multiset(make_project):
    chance, rows, lines = random.Random(0), ["a", "a"], []

    def change(op, before, after, lsn, snapshot=None):
        images = {"before": before and {"note": before}, "after": after and {"note": after}}
        lines.append(
            json.dumps({"op": op, **images, "source": {"lsn": lsn, "ts_ms": lsn, "snapshot": snapshot}}) + "\n"
        )

    change("r", None, "a", 5, "first"), change("r", None, "a", 5, "last")
    for lsn in range(10, 50):
        before = rows.pop(chance.randrange(len(rows))) if rows and chance.random() < 0.5 else None
        after = chance.choice("abc") if not before or chance.random() < 0.5 else None
        for _ in range(1 if before else chance.choice([1, 1, 3])):  # COPY writes equal rows at one position
            change("u" if before and after else "d" if before else "c", before, after, lsn)
            rows += [after] if after else []
    lines[30:30] = lines[20:30]  # a restart
    project = make_project({"key": [], "columns": {"note": "string"}, "source": {"format": "debezium"}})
    for start in (15, 0, 30):
        project.merge({sink_file(start): "".join(lines[start : start + 15 if start < 30 else None])})
    assert project.rows() == sorted((row,) for row in rows)
    offset = len(lines)
    change("c", None, "z", 99)
    assert project.merge({sink_file(offset): lines[-1]}).snapshot.commit.action == "append"
    project.run("verify")
    change("u", None, "y", 100)
    assert "update without its old row" in project.failed_checks({sink_file(offset + 1): lines[-1]})["in_step"]
