"""Targets for Debezium's events: JSON lines, Kafka's records, Avro, Parquet, and the transaction topic."""

import io
import json
import pickle
from contextlib import suppress
from dataclasses import replace

import fastavro
import pyarrow as pa

from lakehouse.errors import UnreadableFileError
from lakehouse.formats.debezium import containers
from lakehouse.formats.debezium.transaction_topic import boundaries as read_boundaries
from lakehouse.formats.kafka_records import read as read_kafka
from lakehouse.formats.masks import Masks
from lakehouse.formats.read_tasks import REPORT, Heading, Reader
from lakehouse_tests.fuzz.intake import showing, small_blocks, take
from lakehouse_tests.fuzz.mutations import as_json, damaged, overwritten, with_odd_json
from lakehouse_tests.fuzz.samples import FIELDS, POSITIONS, TEXTS
from lakehouse_tests.support.bank import boundaries
from lakehouse_tests.support.debezium import AVRO_SCHEMA, INT, ROW, TEN_MS, event, parquet_file, table

KEYS = range(101, 105)
DOCUMENT = {"at": {"$date": TEN_MS}, "n": [{"$numberDecimal": "1.50"}, {"$numberLong": "7"}]}
DOCUMENT["b"] = {"$binary": {"base64": "SGk=", "subType": "00"}}


def any_events(chance):
    """Return the type of the column `v`, and events: envelopes, flattened rows or MongoDB's documents."""
    kind, field, value = chance.choice(FIELDS)
    if chance.random() < 0.3:
        value = with_odd_json(value, chance, 0.5)
    types = chance.choice(
        [None, {"id": INT, "v": field}, {"id": INT, "v": field | {"default": value, "optional": False}}]
    )
    source, form = chance.choice(POSITIONS) | {"ts_ms": TEN_MS}, chance.choice(["envelope"] * 4 + ["flat", "document"])

    def one(key):
        row, op = {"id": key, "v": value}, chance.choice("crud")
        if form == "flat":
            return row | {"__op": op} | {f"__source_{name}": given for name, given in source.items()}
        if form == "document":
            row = json.dumps(row | {"more": with_odd_json(DOCUMENT, chance, 0.02)})
        whole = json.loads(event(op, row, types, **source))
        whole.get("payload", whole)["transaction"] = {"id": "7:99", "total_order": key}
        return whole

    return kind, [one(key) for key in KEYS]


def any_damage(value, chance):
    """Return a JSON value as bytes, with damage to its structure or to its text."""
    if chance.random() < 0.7:
        return as_json(with_odd_json(value, chance, chance.choice([0.02, 0.1])), chance)
    return damaged(json.dumps(value).encode(), chance)


def json_file(chance):
    """Damage anywhere, in events or their keys, never crashes."""
    kind, events = any_events(chance)
    events += any_events(chance)[1][: chance.choice([0, 0, 2])]  # the column changes its type
    columns = chance.choice([{}, {"v": kind}, {"v": kind}, {"v": chance.choice(list(TEXTS))}])
    shape = table(columns, key=chance.choice([("id",), ("id",), ()]))
    shape = replace(shape, is_private=chance.random() < 0.2, declared=chance.choice([None, frozenset()]))
    keys = b"\n".join(any_damage({"id": key}, chance) for key in KEYS)
    with small_blocks(chance):
        content = b"\n".join(any_damage(one, chance) for one in events)
        return take(content, shape, "a.json", chance.choice([None, keys]))


def json_event(chance):
    """Damage to one event loses no other, and does not make that one vanish, unless it becomes a tombstone."""
    kind, events = any_events(chance)
    lines, place = [json.dumps(one).encode() for one in events], chance.randrange(len(events))
    lines[place] = any_damage(events[place], chance)
    content = b"\n".join(lines) + b"\n"
    if reading := take(content, table({"v": kind}), "a.json"):
        good, bad = {str(key) for (key,) in reading.rows("id")}, repr(reading.bad("_cdc_raw"))
        with showing(content):
            for key in set(KEYS) - {KEYS[place]}:
                assert str(key) in good or f": {key}" in bad, f"the event {key} is lost"
            assert reading.report.rows >= len(events) or _has_no_change(lines[place]), "the damaged event is lost"
    return reading


def kafka_records(chance):
    """A damaged record of Kafka's loses no other, and each keeps its number."""
    kind, events = any_events(chance)
    values, place = [json.dumps(one).encode() for one in events], chance.randrange(len(events))
    values[place] = any_damage(events[place], chance)
    keys = [any_damage({"id": key}, chance) for key in KEYS]
    records = pa.record_batch({"span": [0] * len(values), "key": keys, "value": values})
    with showing(values, keys):
        *batches, last = read_kafka(Reader(table({"v": kind}), Masks()), [records], [Heading("a")])
        if pickle.loads(last[REPORT][0].as_py())[0].report.held_because:
            return False
        expected = [number for number, value in enumerate(values, 1) if not _has_no_change(value)]
        found = [row for batch in batches for row in batch.select(["_cdc_line", "_cdc_op"]).to_pylist()]
        deletes = {row["_cdc_line"] for row in found if row["_cdc_op"] in ("D", None)}
        tombstones = {number for number, value in enumerate(values, 1) if value.strip() == b"null"}
        assert [row["_cdc_line"] for row in found] == sorted({*expected, *(deletes & tombstones)})
    return any(batch["_cdc_fault"].null_count for batch in batches)


def avro_file(chance):
    """A damaged Avro file is held, or has all its records."""
    file, codec = io.BytesIO(), chance.choice(["null", "null", "deflate", "snappy", "zstandard"])
    fastavro.writer(file, AVRO_SCHEMA, [{"after": ROW, "op": "c"}] * 6, codec, sync_interval=30, sync_marker=b"=" * 16)
    content = chance.choice([damaged, overwritten])(file.getvalue(), chance)
    is_cut_between_blocks = file.getvalue().startswith(content) and content.endswith(b"=" * 16)  # Avro has no footer
    if (reading := content and take(content, table(), "a.avro")) and not is_cut_between_blocks:
        _assert_records(content, 6)
    return reading


def parquet_events(chance):
    """A damaged Parquet file is held, or has all its records."""
    content = overwritten(parquet_file(through_avro=chance.random() < 0.5), chance)
    if reading := take(content, table(), "a.parquet"):
        _assert_records(content, 2)
    return reading


def transaction_topic(chance):
    """The transaction topic's file gives a boundary for each line, or is refused."""
    records = [chance.choice([one, {"schema": {}, "payload": one}]) for one in boundaries(7, 1, notes=2, tags=1)]
    content = b"\n".join(any_damage(one, chance) for one in records) + b"\n"
    with showing(content), suppress(UnreadableFileError):
        assert len(list(read_boundaries(io.BytesIO(content)))) >= len(records)
        return True
    return False


def _assert_records(content, count):
    with showing(content):
        assert len(list(containers.records(io.BytesIO(content)))) == count


def _has_no_change(line):
    """Whether Python's own parser finds it blank, a tombstone or a logical message."""
    try:
        value = json.loads(line.strip() or "null")
    except (ValueError, RecursionError):
        return False
    value = value.get("payload", value) if isinstance(value, dict) else value
    return value is None or (isinstance(value, dict) and value.get("op", value.get("__op")) in ("m", "M"))
