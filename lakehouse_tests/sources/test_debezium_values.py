"""Each way in which Debezium writes a value: decoded exactly, or refused."""

from datetime import date, datetime
from decimal import Decimal
from math import isnan

import pytest

from lakehouse_tests.support.debezium import (
    PLACEHOLDER,
    TEN,
    TEN_MS,
    TEXT,
    decimal,
    events,
    pick,
    read,
    sync,
    table,
    timed,
    unscaled,
)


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
