import base64
import gzip
import io
import json
import random
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, date, datetime
from decimal import Decimal
from math import isnan

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lakehouse import column_types
from lakehouse.errors import UnreadableFileError
from lakehouse.sources.debezium import files
from lakehouse.sources.learning import learn
from lakehouse.sources.reports import FileReport, batch_schema
from lakehouse.sources.shape import MAX_ROW_BYTES, Column, Settings, Shape

PLACEHOLDER = "__debezium_unavailable_value"
TEN = datetime(2024, 6, 12, 10)
TEN_MS = 1718186400000
INT, TEXT = {"type": "int32"}, {"type": "string"}


def event(op, row=None, types=None, /, **source):
    payload = {"before": row if op == "d" else None, "after": None if op == "d" else row, "source": source, "op": op}
    schema = {
        "fields": [{"field": "after", "fields": [{"field": name, **kind} for name, kind in (types or {}).items()]}]
    }
    return json.dumps({"schema": schema, "payload": payload} if types else payload) + "\n"


def unscaled(number):
    return base64.b64encode(number.to_bytes(number.bit_length() // 8 + 1, "big", signed=True)).decode()


def decimal(precision, scale):
    parameters = {"scale": str(scale), "connect.decimal.precision": str(precision)}
    return {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": parameters}


def timed(name, physical="int64"):
    return {"type": physical, "name": f"io.debezium.time.{name}"}


def table(columns=None, key=("id",), **settings):
    declared = dict.fromkeys(key, "int") | (columns or {})
    typed = {name: Column(column_types.parse(kind)) for name, kind in declared.items()}
    return Shape("notes", typed, key, settings=Settings("debezium", **settings))


def read(content, shape, keys=None, path="a.json"):
    """Read once, and return the rows and the report."""
    report = FileReport(path)
    stream = io.BytesIO(content.encode() if isinstance(content, str) else content)
    batches = list(files.read(stream, shape, report, keys and io.BytesIO(keys)))
    assert all(batch.schema == batch_schema(shape) for batch in batches)
    return [row for batch in batches for row in batch.to_pylist()], report


def sync(shape, *contents):
    """Read and learn until nothing changes, as a sync does. Return the rows that count, and what was learnt."""
    for _ in range(4):
        results = [read(content, shape, path=f"{index}.json") for index, content in enumerate(contents)]
        learnt = learn(shape, [report for _, report in results])
        if without_stated(learnt.shape) == without_stated(shape):
            return [row for rows, report in results if report.path not in learnt.held for row in rows], learnt
        shape = learnt.shape
    raise AssertionError("learning did not settle")


def without_stated(shape):
    return {name: replace(column, stated=None) for name, column in shape.columns.items()}


def events(given, field=None):
    return "".join(event("c", {"id": 1, "v": value}, field and {"v": field}) for value in given)


def pick(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


@pytest.mark.parametrize(
    ("kind", "field", "given", "expected"),
    [
        ("decimal(30,2)", decimal(30, 1), unscaled(-(10**25) - 5), Decimal("-1000000000000000000000000.5")),
        ("decimal(20,2)", decimal(65, 30), unscaled(125 * 10**29), Decimal("12.5")),
        ("decimal(9,2)", decimal(9, 2), 12.5, Decimal("12.5")),
        ("decimal(9,2)", TEXT, "1234", Decimal(1234)),
        ("decimal(9,2)", None, unscaled(5), Decimal("0.05")),
        ("decimal(9,2)", None, "12.5", Decimal("12.5")),
        ("decimal(9,3)", None, 1.234, Decimal("1.234")),
        ("decimal(9,2)", None, {"scale": 1, "value": unscaled(15)}, Decimal("1.5")),
        ("string", decimal(9, 2), unscaled(-5), "-0.05"),
        ("int", None, "42", 42),
        ("int", None, "7.00", 7),
        ("int", TEXT, "7.00", 7),
        ("int", None, "", None),
        ("double", None, "1,5", 1.5),
        ("double", {"type": "double"}, "-Infinity", float("-inf")),
        ("decimal(9,3)", None, "1.234", Decimal("1.234")),
        ("date", None, "19886", date(2024, 6, 12)),
        ("date", None, 20240612, date(2024, 6, 12)),
        ("date", timed("Date", "int32"), 2146033979, date.max),
        ("date", timed("Date", "int32"), -2147472691, date.min),
        ("timestamp", None, str(TEN_MS), TEN),
        ("timestamp", None, "20240612100000", TEN),
        ("timestamp", timed("MicroTimestamp"), 2**63 - 1, datetime.max),
        ("timestamp", timed("MicroTimestamp"), -(2**63), datetime.min),
        ("timestamp", timed("Timestamp"), 9223372036825200000, datetime.max),
        ("timestamp", timed("Timestamp"), -9223372036832400000, datetime.min),
        ("time", timed("MicroTime"), -500_000, "-00:00:00.5"),
        ("time", timed("MicroTime"), 3_020_399_000_000, "838:59:59"),
        ("time", None, -3_020_399_000_000, "-838:59:59"),
        ("time", None, 86_400_000, "24:00:00"),
        ("boolean", None, 1, True),
        ("date", None, 19886, date(2024, 6, 12)),
        ("date", None, "2024-06-12", date(2024, 6, 12)),
        ("date", timed("IsoDate", "string"), "2024-06-12Z", date(2024, 6, 12)),
        ("timestamp", timed("Date", "int32"), 19886, datetime(2024, 6, 12)),
        ("timestamp", timed("MicroTimestamp"), -1, datetime(1969, 12, 31, 23, 59, 59, 999999)),
        ("timestamp", None, TEN_MS + 250, TEN.replace(microsecond=250000)),
        ("timestamp", None, TEN_MS * 1000 + 1, TEN.replace(microsecond=1)),
        ("timestamp", None, "2024-06-12T12:00:00+02:00", TEN),
        ("timestamp", None, 253402214400000, datetime(9999, 12, 31)),
        ("timestamp", None, 253402214400000000, datetime(9999, 12, 31)),
        ("time", timed("MicroTime"), 1_000_000, "00:00:01"),
        ("time", timed("IsoTime", "string"), "10:15:30.5Z", "10:15:30.5"),
        ("time", None, 86_400_000_000, "24:00:00"),
        ("binary", None, "SGk=", b"Hi"),
        ("binary", None, "-_8=", b"\xfb\xff"),
        ("binary", TEXT, "deadbeef", b"\xde\xad\xbe\xef"),
        ("binary", None, "", b""),
        ("string", None, ["a", 1.10, {"b": None}], '["a",1.1,{"b":null}]'),
        ("string", timed("MicroTimestamp"), 5, "5"),
        ("array<string>", None, ["a,b", 'q"x', None, "NULL"], ["a,b", 'q"x', None, "NULL"]),
        ("array<timestamp>", None, [TEN_MS, None], [TEN, None]),
        ("array<decimal(9,2)>", {"type": "array", "items": decimal(5, 1)}, [unscaled(15)], [Decimal("1.5")]),
        ("map<string,date>", None, {"a": 1}, [("a", date(1970, 1, 2))]),
        ("map<int,binary>", None, [[1, "SGk="]], [(1, b"Hi")]),
        ("struct<a:int,b:date>", None, {"B": 1}, {"a": None, "b": date(1970, 1, 2)}),
    ],
)
def test_a_value_is_decoded(kind, field, given, expected):
    rows, _ = sync(table({"v": kind}), events([given, None], field))
    assert pick(rows, "v", "_cdc_fault") == [(expected, None), (None, None)]


@pytest.mark.parametrize(
    ("kind", "given"),
    [("int", "0042"), ("int", 2**31), ("bigint", 2**70), ("double", "1;5"), ("date", True), ("array<int>", ["01"])],
)
def test_a_value_that_would_change_makes_a_bad_row(kind, given):
    rows, report = read(events([given]), table({"v": kind}))
    assert f"does not fit {kind} exactly" in rows[0]["_cdc_fault"]
    assert (report.rows, report.bad_rows) == (1, 1)


@pytest.mark.parametrize(("kind", "given"), [("double", "1,234"), ("int", "1.000")])
def test_an_ambiguous_string_names_its_setting(kind, given):
    assert "source.decimal_mark" in read(events([given]), table({"v": kind}))[1].first_fault


def test_days_past_the_year_9999_are_not_taken_for_a_written_date():
    assert read(events([20240612], timed("Date", "int32")), table({"v": "date"}))[1].bad_rows == 1


def test_a_number_keeps_every_digit_and_a_bare_nan_is_one():
    line = '{"op":"c","after":{"id":1,"price":12345678901234567.89,"weight":NaN}}'
    (row,), _ = read(line, table({"price": "decimal(20,2)", "weight": "double"}))
    assert row["price"] == Decimal("12345678901234567.89")
    assert isnan(row["weight"])


def test_adjusted_values_are_counted():
    given = [9223372036825200000, -9223372036832400000, "infinity", "0000-00-00 00:00:00"]
    content = events(given, timed("MicroTimestamp")) + events([TEN_MS * 10**6 + 100], timed("NanoTimestamp"))
    rows, report = read(content, table({"v": "timestamp"}))
    assert [row["v"] for row in rows] == [datetime.max, datetime.min, datetime.max, None, TEN]
    assert report.adjusted == {"infinite": 3, "zero_date": 1, "cut": 1}
    rows, _ = read(events([2146030504, "-5877611-06-22Z"]), table({"v": "date"}))
    assert [row["v"] for row in rows] == [date.max, date.min]


@pytest.mark.parametrize(
    ("source", "position"),
    [
        ({"lsn": 99}, f"{99:020}"),
        ({"file": "db.1-bin.000009", "pos": 900, "row": 3}, f"{9:012}{900:020}{3:012}"),
        ({"commit_lsn": "0A:01", "change_lsn": "0a:02", "event_serial_no": 2}, f"0a:010a:02{2:012}"),
        ({"scn": "7", "commit_scn": "9"}, f"{9:024}{7:024}"),
        ({"ts_ms": 5000, "ord": 2}, f"{5:012}{2:012}"),
        ({"lsn": 99, "snapshot": "incremental"}, None),
        ({}, None),
    ],
)
def test_positions(source, position):
    assert pick(read(event("r", {"id": 1}, **source), table())[0], "_cdc_position") == [(position,)]


def test_commit_times_and_snapshot_marks():
    content = (
        event("r", {"id": 1}, snapshot="first_in_data_collection", ts_ms=0)
        + event("c", {"id": 2}, snapshot=True, ts_ms=TEN_MS)
        + event("r", {"id": 3}, snapshot="last", ts_ms=TEN_MS, ts_us=TEN_MS * 1000 + 7)
        + event("r", {"id": 4}, snapshot="incremental")
        + event("c", {"id": 5}, snapshot="false")
    )
    rows, report = read(content, table())
    assert [row["_cdc_snapshot"] for row in rows] == ["first", "true", "last", "incremental", None]
    assert [row["_cdc_committed_at"] for row in rows[:3]] == [None, TEN, TEN.replace(microsecond=7)]
    assert report.snapshot_rows == 3


def test_truncates_tombstones_messages_and_bad_lines():
    skipped = 'null\n\n{"schema": null, "payload": null}\n' + event("m")
    content = event("t") + skipped + event("d") + '{"op": \n' + event("x", {"id": 1}) + event("U", {"id": 1})
    rows, report = read(gzip.compress(content.encode()), table())
    assert [(row["_cdc_line"], row["_cdc_op"]) for row in rows if not row["_cdc_fault"]] == [(1, "T"), (9, "U")]
    assert [row["_cdc_line"] for row in rows if row["_cdc_fault"]] == [6, 7, 8]
    assert rows[2]["_cdc_raw"] == '{"op": '
    assert report.first_fault.startswith("Line 6: its key is empty")


@pytest.mark.parametrize(
    "given",
    [
        PLACEHOLDER,
        "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==",
        PLACEHOLDER.encode().hex(),
        [PLACEHOLDER],
        ["X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ=="],
        list(PLACEHOLDER.encode()),
        ["b68a35a7-17ad-35b3-af2a-ae46edb4545a"],
        {PLACEHOLDER: PLACEHOLDER},
        f'{{"{PLACEHOLDER}":"{PLACEHOLDER}"}}',
        {"x": -9.9999999e7, "y": -9.9999999e7, "wkb": "AQ==", "srid": None},
    ],
)
def test_every_placeholder_is_unchanged(given):
    rows, _ = read(events([given, "x"]), table({"v": "string"}))
    assert pick(rows, "v", "_cdc_unchanged") == [(None, '["v"]'), ("x", None)]


@pytest.mark.parametrize("setting", ["same", "hex:73616d65"])
def test_the_placeholder_is_a_setting(setting):
    rows, _ = read(events(["same", PLACEHOLDER]), table({"v": "string"}, unchanged_value=setting))
    assert pick(rows, "v", "_cdc_unchanged") == [(None, '["v"]'), (PLACEHOLDER, None)]


def test_only_its_key_can_make_a_delete_bad():
    rows, _ = read(event("d", {"id": 1, "v": ""}) + event("d", {"id": "x"}), table({"v": "uuid"}))
    assert [bool(row["_cdc_fault"]) for row in rows] == [False, True]


def test_an_update_without_a_key_is_a_delete_and_an_insert_or_one_bad_row():
    def update(before, after):
        return json.dumps({"op": "u", "before": before, "after": after}) + "\n"

    content = update({"v": 1}, {"v": 2}) + update(None, {"v": 3}) + update({"v": "x"}, {"v": 4})
    rows, report = read(content + update({"v": 4}, {"v": "x"}), table({"v": "int"}, key=()))
    assert pick(rows[:3], "_cdc_line", "_cdc_op", "v") == [(1, "D", 1), (1, "I", 2), (2, "U", 3)]
    assert [row["_cdc_line"] for row in rows[3:] if row["_cdc_fault"]] == [3, 4]
    assert report.rows == 5


def test_events_of_other_tables_are_skipped():
    sources = [{"schema": "public", "table": "Notes"}, {"db": "other", "table": "notes"}, {"table": "tags"}, {}]
    content = "".join(event("c", {"id": key}, **source) for key, source in enumerate(sources))
    assert pick(read(content, table(table="public.notes"))[0], "id") == [(0,), (3,)]


def test_the_report_has_each_layout_with_the_latest_last():
    wide, narrow = event("c", {"id": 1, "Tier Name": "a"}), event("u", {"id": 1})
    _, report = read(narrow + wide + narrow + event("d", {"id": 1, "x": 0}), table())
    assert report.layouts == [("id", "tier_name"), ("id",)]
    assert list(report.columns) == ["id", "tier_name", "x"]


def test_flattened_events():
    flat = [
        {"id": 1, "op": "mine", "source": {}, "__v": 7, "__op": "r", "__lsn": 5, "__source_ts_ms": TEN_MS},
        {"id": 1, "__deleted": "false", "__file": "bin.2", "__pos": 4, "__ts_ms": 1},
        {
            "schema": {"fields": [{"field": "day", **timed("Date", "int32")}]},
            "payload": {"id": 1, "day": 1, "__deleted": "true"},
        },
    ]
    rows, learnt = sync(table(), "\n".join(map(json.dumps, flat)))
    assert list(learnt.shape.columns) == ["id", "op", "source", "v", "day"]
    assert pick(rows, "_cdc_op", "_cdc_position", "_cdc_committed_at", "day") == [
        ("I", f"{5:020}", TEN, None),
        ("U", f"{2:012}{4:020}{0:012}", None, None),
        ("D", None, None, date(1970, 1, 2)),
    ]


def test_mongodb_documents_and_their_key_file():
    key = {"$oid": "5d505646cf6d4fe581014ab2"}
    document = {"_id": key, "id": {"$numberLong": "7"}, "at": {"$date": TEN_MS}, "n": [{"$numberDecimal": "1.50"}]}
    content = event("c", json.dumps(document)) + "".join(event(op, connector="mongodb") for op in "ud")
    keys = (json.dumps({"id": json.dumps(key)}) + "\n").encode() * 3
    shape = sync(table({"_id": "string", "at": "timestamptz"}, key=("_id",)), content)[1].shape
    rows, report = read(content, shape, keys)
    assert pick(rows[:1], "_id", "id", "at", "n") == [(key["$oid"], "7", TEN.replace(tzinfo=UTC), "[1.50]")]
    assert "without the full document is not supported" in rows[1]["_cdc_fault"]
    assert pick(rows[2:], "_cdc_op", "_id", "_cdc_fault") == [("D", key["$oid"], None)]
    assert report.layouts == []


def test_a_key_file_gives_a_delete_its_key():
    keys = b'{"id": 1}\n{"id": 1}\n{"schema": {}, "payload": {"id": 2}}\n'
    rows, _ = read(event("d") + "null\n" + event("d"), table(), keys)
    assert pick(rows, "_cdc_op", "id") == [("D", 1), ("D", 2)]
    assert files.key_columns(io.BytesIO(keys), "a.keys.json") == ["id"]
    assert files.key_columns(io.BytesIO(b"null\n"), "a.keys.json") == []


def record(name, **fields):
    return {"type": "record", "name": name, "fields": [{"name": key, "type": kind} for key, kind in fields.items()]}


AVRO_ROW = record(
    "Value",
    id="int",
    seen={"type": "long", "connect.name": "io.debezium.time.MicroTimestamp"},
    price=["null", {"type": "bytes", "logicalType": "decimal", "precision": 9, "scale": 2}],
    tags={"type": "map", "values": "bytes"},
)
AVRO_SCHEMA = record("Envelope", before=["null", AVRO_ROW], after=["null", "Value"], op="string")
ROW = {"id": 1, "seen": 5, "price": Decimal("-1.25"), "tags": {"a": b"\xff"}}


def avro_file(codec="deflate"):
    content = io.BytesIO()
    fastavro.writer(content, AVRO_SCHEMA, [{"after": ROW, "op": "c"}, {"before": ROW, "op": "d"}], codec=codec)
    return content.getvalue()


def parquet_file(through_avro=True):
    seen = pa.int64() if through_avro else pa.timestamp("us")
    tags = pa.map_(pa.string(), pa.binary())
    row = pa.struct({"id": pa.int32(), "seen": seen, "price": pa.decimal128(9, 2), "tags": tags})
    columns = {"before": pa.array([None, ROW], row), "after": pa.array([ROW, None], row), "op": ["c", "d"]}
    metadata = {"parquet.avro.schema": json.dumps(AVRO_SCHEMA)} if through_avro else None
    content = io.BytesIO()
    pq.write_table(pa.table(columns, metadata=metadata), content)
    return content.getvalue()


BINARY_FILES = pytest.mark.parametrize(
    "content",
    [avro_file(), avro_file("snappy"), parquet_file(), parquet_file(False)],
    ids=["avro", "snappy avro", "parquet", "plain parquet"],
)


@BINARY_FILES
def test_avro_and_parquet_are_read_and_replayed(content):
    expected = (datetime(1970, 1, 1, microsecond=5), Decimal("-1.25"), [("a", b"\xff")])
    rows, learnt = sync(table(), content)
    assert pick(rows, "_cdc_line", "_cdc_op") == [(1, "I"), (2, "D")]
    assert pick(rows, "seen", "price", "tags") == [expected] * 2

    bad = read(content, table({"price": "int"}))[0][0]
    (batch,) = files.read_quarantined(bad["_cdc_layout"], [(1, bad["_cdc_raw"])], learnt.shape, FileReport("a"))
    assert pick(batch.to_pylist(), "seen", "price", "tags") == [expected]


@BINARY_FILES
def test_a_damaged_file_is_held_but_a_failed_download_is_not(content):
    class Failing(io.BytesIO):
        def read(self, size=-1):
            if self.tell():
                raise ConnectionResetError
            return super().read(size)

    with pytest.raises(UnreadableFileError, match="not whole"):
        read(content[:-20], table())
    failing = Failing(content) if content.startswith(b"Obj") else Failing(b"PAR1" + bytes(2**17) + content)
    with pytest.raises(ConnectionResetError):
        list(files.read(failing, table(), FileReport("a")))


def test_one_parquet_row_over_the_limit_holds_the_file():
    content = io.BytesIO()
    rows = [{"after": {"id": 1, "v": "x" * size}, "op": "c"} for size in [1] * 50 + [MAX_ROW_BYTES]]
    pq.write_table(pa.Table.from_pylist(rows), content)
    with pytest.raises(UnreadableFileError, match="record 51 is over the limit of 16 MiB"):
        read(content.getvalue(), table())


def test_rows_quarantined_by_an_earlier_release_replay():
    layout = '{"form":{"encoding":null,"line_end":"\\n"}}'
    (batch,) = files.read_quarantined(layout, [(7, event("c", {"id": 1}).strip() + "\r")], table(), FileReport("a"))
    assert pick(batch.to_pylist(), "_cdc_line", "id", "_cdc_fault") == [(7, 1, None)]


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (b"\0\0\0\0\x07\x02\x04abc", "schema registry"),
        (json.dumps(json.loads(event("c", {"id": 1})), indent=2), "pretty-printed"),
        (f"[{event('c', {'id': 1})}]", "JSON array"),
        (event("c", {"Note": 1, "note": 2}), "twice"),
        (event("c", {"note": 1}) + event("c", {"Note": 1}) + event("c", {"Note": 1, "note": 2}), "twice"),
        (event("c", {f"c{place}": 1 for place in range(2001)}), "over 2000 columns"),
    ],
    ids=lambda value: value[:20],
)
def test_an_unsupported_file_is_named(content, name):
    with pytest.raises(UnreadableFileError, match=name):
        read(content, table())


@pytest.mark.parametrize(
    ("payload", "name"),
    [
        ({"specversion": "1.0", "source": "/debezium", "data": {}}, "CloudEvent"),
        ({"source": {}, "ddl": "DROP TABLE t"}, "schema change"),
        ({"ts_ms": 1}, "heartbeat"),
        ({"status": "END", "id": "1", "event_count": 1}, "transaction"),
        ({"id": 1}, "flattened"),
    ],
)
def test_an_unsupported_event_is_named(payload, name):
    assert name in read(json.dumps(payload), table())[1].first_fault


def test_a_private_table_s_faults_quote_nothing():
    rows, report = read(events(["secret", ["secret"]]) + "secret\n", replace(table({"v": "int"}), is_private=True))
    assert report.bad_rows == 3
    assert "secret" not in repr((rows, report))


def test_a_long_file_comes_in_batches():
    report = FileReport("a")
    sizes = [len(batch) for batch in files.read(io.BytesIO(events(range(20_000)).encode()), table(), report)]
    assert max(sizes) < sum(sizes) == report.rows == 20_000


ODD_VALUES = [None, True, 0, -1, 2**63, 10**40, 1.5, float("inf"), "", "x", "AQ==", "\ud800", "{}", '{"$date": []}']
ODD_VALUES += [[], [None], [[1, 2]], [[]], {}, {"a": 1}, {"scale": 9**9, "value": "AQ=="}, {"wkb": []}]
FUZZED_TYPES = ["int", "float", "decimal(9,2)", "date", "time", "timestamp", "binary", "uuid", "string", "boolean"]
FUZZED_TYPES += ["array<string>", "array<timestamp>", "map<int,binary>", "struct<a:decimal(9,2)>"]


def with_odd_values(value, chance):
    if chance.random() < 0.06:
        return chance.choice(ODD_VALUES)
    if isinstance(value, dict):
        return {name: with_odd_values(member, chance) for name, member in value.items()}
    return [with_odd_values(item, chance) for item in value] if isinstance(value, list) else value


def fuzzed_file(chance):
    fields = [INT, decimal(9, 2), decimal(65, 30), timed("MicroTime"), timed("Date"), {"type": "array", "items": INT}]
    types = {"id": INT, "v": {**chance.choice(fields), "default": chance.choice(ODD_VALUES)}}
    row = {"id": 1, "v": chance.choice(ODD_VALUES)}
    source = {"lsn": 1, "file": "a.1", "pos": 1, "ts_ms": 1, "snapshot": "true", "table": "notes"}
    whole = json.loads(event(chance.choice("cud"), row, chance.choice([types, None]), **source))
    shapes = [whole, whole, {**row, "__op": "u", "__lsn": 1}, json.loads(event("c", json.dumps(row)))]
    lines = "\n".join(json.dumps(with_odd_values(chance.choice(shapes), chance)) for _ in range(4)).encode()
    if chance.random() < 0.7:
        return lines
    damaged = bytearray(chance.choice([lines, gzip.compress(lines, mtime=0), avro_file(), parquet_file()]))
    for _ in range(chance.randint(1, 3)):
        damaged[chance.randrange(len(damaged))] = chance.randrange(256)
    return bytes(damaged)


def test_any_bytes_give_rows_or_bad_rows_or_a_held_file():
    for seed in range(400):
        chance = random.Random(seed)
        shape = table({"v": chance.choice(FUZZED_TYPES)}, key=chance.choice([("id",), ()]), table="notes")
        with suppress(UnreadableFileError):
            sync(shape, fuzzed_file(chance))


def test_an_event_that_is_delivered_again_does_not_bring_its_layout_back():
    narrow, wide = event("c", {"id": 1}, ts_ms=TEN_MS, lsn=1), event("c", {"id": 2, "tier": 1}, ts_ms=TEN_MS, lsn=2)
    late_delete = event("d", {"id": 1}, ts_ms=TEN_MS + 9000, lsn=3)
    report, older = read(narrow + wide + narrow, table())[1], read(narrow + late_delete, table())[1]
    assert report.layouts == [("id",), ("id", "tier")] and older.latest_at < report.latest_at
