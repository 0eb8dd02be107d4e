"""Kafka's records, as Spark's source gives them. system/test_kafka.py has a broker."""

import json
from datetime import UTC, datetime
from unittest import mock

import pytest

from lakehouse.errors import ConfigError, LakehouseError
from lakehouse.formats.file_names import delivery_of
from lakehouse.formats.kafka_records import Span
from lakehouse.pipeline import sync
from lakehouse.replicate.state import ledgers
from lakehouse.replicate.state.ledgers import Entries
from lakehouse.sources import kafka
from lakehouse.sources.lookup import Sources
from lakehouse_tests.support.project import NOTES, Project

TABLE = NOTES | {"source": {"format": "debezium"}}
COLUMNS = "partition int, offset long, key binary, value binary, topic string, timestamp timestamp"


def event(op, key, note=None, **source):
    """Return a record's key and value. A delete has no `before`, so only the key names its row."""
    value = {"op": op, "before": None, "after": None if op == "d" else {"id": key, "note": note}, "source": source}
    return json.dumps({"id": key}).encode(), json.dumps(value, indent=1).encode()


def take(project, records, topic="notes", day=1, is_first=False):
    rows = [(*record, topic, datetime(2024, 6, day, tzinfo=UTC)) for record in records]
    lake, table = project.lake, project.table
    source = kafka.KafkaSource(table, lake.spark.createDataFrame(rows, COLUMNS), is_first)
    result = sync.sync(Sources(lake, streams={table.database.id: source}), [table.name])[0]
    for error in result.errors:
        raise error
    taken = result.taken
    return taken.rows, taken.quarantined


@pytest.mark.system
def test_offsets_order_the_events_and_each_is_taken_once(make_project):
    project = make_project(TABLE)
    early = [(0, 8, *event("c", 1, "a")), (0, 9, *event("c", 4, "a"))]
    middle = [
        (0, 11, *event("u", 1, "c")),
        (0, 10, *event("u", 1, "b")),
        (1, 0, *event("c", 2, "a")),
        (1, 1, *event("d", 2)),
        (1, 2, event("d", 2)[0], None),
        (1, 5, None, b"not \xff an event"),
    ]
    assert take(project, middle) == (4, 1) and project.rows() == [(1, "c")]
    late = [(0, 10**10, *event("u", 4, "z")), (1, 6, *event("c", 3, "a"))]
    assert take(project, [*early, *middle, *late]) == (4, 0)
    assert project.rows() == [(1, "c"), (3, "a"), (4, "z")]
    before = project.commits()
    assert take(project, [*early, *middle, *late]) == (0, 0) and project.commits() == before
    assert [row[:2] for row in project.quarantine()] == [("_streams/kafka/notes+1@0", 4)]

    with pytest.raises(LakehouseError, match=r"offset 0 of notes\+1 has another record.*lakehouse reload"):
        take(project, [(1, 0, *event("c", 7, "new"))], day=2)
    with pytest.raises(ConfigError, match="several topics: notes, other"):
        take(project, early, topic="other")
    with pytest.raises(LakehouseError, match=r"offset 0 of notes\+2 cannot be taken.*schema registry"):
        take(project, [(2, 0, None, b"\0\0\0\0\x07\x02\x02a")])
    assert project.commits() == before
    project.run("reload", "products", "--yes")
    assert take(project, [(1, 0, *event("c", 7, "new"))], day=2) == (1, 0) and project.rows() == [(7, "new")]


@pytest.mark.system
def test_a_bad_record_costs_only_itself_and_missed_offsets_fail_a_check(make_project):
    project = make_project(TABLE)
    bad = [b"\0\x01junk", b"\x08\0\x12\x01a", b'[{"a":1}]', b"PAR1", b"\xff\xfe"]
    records = [
        record
        for key, junk in enumerate(bad)
        for record in ((key, 0, b"\0\0\0\x07", junk), (key, 1, *event("c", key, "é")), (key, 2, *event("d", 9)))
    ]
    assert take(project, records) == (10, 5) and project.rows() == [(key, "é") for key in range(5)]
    take(project, [(0, 3, *event("u", 0, "b"))], is_first=True)
    assert "changes_count" not in project.failed_checks()
    take(project, [(0, 90, *event("u", 0, "c"))], is_first=True)
    assert "offset 90, and the last one taken was 3" in project.failed_checks()["changes_count"]


@pytest.mark.system
def test_a_replayed_record_keeps_its_offset_s_place_also_when_the_ledger_is_recovered(make_project):
    project = make_project(TABLE | {"columns": {"id": "int", "note": "int"}})
    records = [
        (0, 9, *event("c", 1, "bad, and superseded")),
        (0, 10, *event("u", 1, 2)),
        (0, 11, *event("c", 2, 3)),
        (0, 12, *event("u", 2, "bad, and the latest")),
    ]
    assert take(project, records[:1]) == (0, 1) and take(project, records[1:]) == (2, 1)
    project.edit(columns={"id": "int", "note": "string"})
    project.run("replay")
    assert project.rows() == [(1, "2"), (2, "bad, and the latest")] and project.quarantine() == []

    from_rows = ledgers.Ledger(project.lake.table("products_raw_cdc"), Entries.of([]), [], is_complete=False)
    with mock.patch.object(ledgers, "load", return_value=from_rows):
        recovered = ledgers.recover(project.lake, project.table).entries
    spans = {Span(**row) for row in recovered.rows.select(Span._fields).to_pylist()}
    assert spans == {Span("notes+0", 9, 9, 1717200000000), Span("notes+0", 10, 12, 1717200000000)}


@pytest.mark.system
def test_a_new_snapshot_replaces_the_table(make_project):
    project = make_project(NOTES | {"source": {"format": "debezium", "on_reload": "replace"}})
    take(project, [(0, key, *event("c", key, "a", lsn=key, ts_ms=1000)) for key in range(3)])
    marks = enumerate(("first", "last"))
    take(project, [(0, 3 + key, *event("r", key, "b", lsn=9, ts_ms=9000, snapshot=mark)) for key, mark in marks])
    assert project.rows() == [(0, "b"), (1, "b")]


def test_deliveries_sort_as_offsets_do():
    orders = [Span("t+0", first, first, 0).heading.delivery.order for first in (0, 9, 10, 10**10, 2 * 10**10, 10**11)]
    assert orders == sorted(orders) and orders[2] == delivery_of("p/t+0+0000000010.json", "debezium").order


def test_only_untouched_records_are_read_as_events(tmp_path):
    records = [*kafka.COLUMNS, "timestampType"]
    events, rows = Project(tmp_path, TABLE).table, Project(tmp_path, NOTES).table
    assert kafka.are_records(events, records)
    assert not kafka.are_records(events, [*records, "id", "note"]) and not kafka.are_records(rows, ["offset", "id"])
    assert not kafka.are_records(Project(tmp_path, {"key": ["key"], "columns": {"key": "binary"}}).table, records)
    with pytest.raises(ConfigError, match=r"source\.format: debezium"):
        kafka.are_records(rows, records)
    with pytest.raises(ConfigError, match="lacks Kafka's `key`"):
        kafka.are_records(events, records[1:])
