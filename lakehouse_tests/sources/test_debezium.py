import base64
import json

import pytest

from lakehouse_tests.support.project import NOTES

DEBEZIUM = {"source": {"format": "debezium"}}


def event(op, row=None, types=None, /, **source):
    payload = {"before": row if op == "d" else None, "after": None if op == "d" else row, "source": source, "op": op}
    schema = {
        "fields": [{"field": "after", "fields": [{"field": name, **kind} for name, kind in (types or {}).items()]}]
    }
    return json.dumps({"schema": schema, "payload": payload} if types else payload) + "\n"


def unscaled(number):
    return base64.b64encode(number.to_bytes(number.bit_length() // 8 + 1, "big", signed=True)).decode()


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ({"lsn": 99}, {"lsn": 100}),
        ({"file": "bin.000009", "pos": 900, "row": 3}, {"file": "bin.000010", "pos": 4, "row": 0}),
        (
            {"commit_lsn": "0a:01", "change_lsn": "0a:01", "event_serial_no": 2},
            {"commit_lsn": "0a:01", "change_lsn": "0a:01", "event_serial_no": 10},
        ),
    ],
)
def test_the_source_s_own_order_beats_file_order(make_project, earlier, later):
    project = make_project(NOTES | DEBEZIUM)
    project.merge(
        {"a.json": event("u", {"id": 1, "note": "new"}, **later) + event("u", {"id": 1, "note": "old"}, **earlier)}
    )
    assert project.rows() == [(1, "new")]


def test_placeholders_truncates_tombstones_and_keyless_deletes(make_project):
    project = make_project(NOTES | DEBEZIUM)
    project.merge({"a.json": event("r", {"id": 1, "note": "long"}, lsn=1) + event("c", {"id": 2, "note": "b"}, lsn=2)})
    unchanged = event("u", {"id": 1, "note": "__debezium_unavailable_value"}, lsn=3)
    project.merge(
        {
            "b.json": unchanged
            + event("u", {"id": 2, "note": None}, lsn=4)
            + "null\n"
            + event("m")
            + event("d", lsn=5)
            + '{"op": \n'
        }
    )
    assert project.rows() == [(1, "long"), (2, None)]
    assert [row[1] for row in project.quarantine()] == [5, 6]
    project.merge({"d.json": event("t", lsn=10) + event("c", {"id": 3, "note": "after"}, lsn=11)})
    project.merge({"c.json": event("c", {"id": 4, "note": "late, and before the truncate"}, lsn=9)})
    assert project.rows() == [(3, "after")]


def test_a_bare_nan_is_a_number(make_project):
    project = make_project({"key": ["id"], "columns": {"id": "int", "weight": "double"}} | DEBEZIUM)
    project.ingest({"a.json": event("c", {"id": 1, "weight": float("nan")})})
    assert project.sql("SELECT isnan(weight) FROM products_raw_cdc") == [(True,)]


def test_encodings_with_and_without_a_schema(make_project):
    columns = {
        "id": "int",
        "price": "decimal(30,2)",
        "day": "date",
        "seen": "timestamp",
        "opens": "time",
        "blob": "binary",
    }
    project = make_project({"key": ["id"], "columns": columns} | DEBEZIUM)
    types = {
        "price": {"type": "bytes", "name": "org.apache.kafka.connect.data.Decimal", "parameters": {"scale": "1"}},
        "seen": {"type": "int64", "name": "io.debezium.time.MicroTimestamp"},
        "opens": {"type": "int64", "name": "io.debezium.time.MicroTime"},
        "size": {"type": "int32"},
    }
    events = [
        event(
            "c",
            {
                "id": 1,
                "price": unscaled(-(10**25) - 5),
                "day": 19886,
                "seen": -1,
                "opens": 1_000_000,
                "blob": "SGk=",
                "size": 3,
            },
            types,
        ),
        event("c", {"id": 2, "price": unscaled(5), "day": "2024-06-12", "seen": 1718186400250}),
        event("c", {"id": 3, "price": 12.5, "seen": "2024-06-12T12:00:00+02:00"}),
        event("c", {"id": 4, "price": {"scale": 1, "value": unscaled(15)}, "seen": 1718186400000001}),
        event("c", {"id": 5, "price": "1234"}),
        event("c", {"id": 6, "seen": 253402214400000}),
    ]
    project.merge({"a.json": "".join(events)})
    assert project.sql(
        "SELECT string(price), string(day), string(seen), opens, string(blob), size FROM products ORDER BY id"
    ) == [
        ("-1000000000000000000000000.50", "2024-06-12", "1969-12-31 23:59:59.999999", "00:00:01", "Hi", 3),
        ("0.05", "2024-06-12", "2024-06-12 10:00:00.25", None, None, None),
        ("12.50", None, "2024-06-12 10:00:00", None, None, None),
        ("1.50", None, "2024-06-12 10:00:00.000001", None, None, None),
    ]
    assert [reason.split("Set ")[1] for *_, reason in project.quarantine()] == [
        "`source.decimals`",
        "`source.time_unit`",
    ]
