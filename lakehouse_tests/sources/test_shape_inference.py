from dataclasses import replace
from datetime import datetime, timedelta
from decimal import Decimal

import pytest

from lakehouse.columns import column_types
from lakehouse.columns.column_types import MAX_COLUMNS
from lakehouse.formats.file_report import ColumnStats, FileReport
from lakehouse.formats.shape import Column, Shape
from lakehouse.formats.shape_inference import Inferred, infer_shape
from lakehouse_tests.support.debezium import (
    INT,
    TEN,
    TEN_MS,
    TEXT,
    decimal,
    event,
    events,
    read,
    sync,
    table,
    timed,
    unscaled,
)

UNBOUNDED = {"type": "struct", "name": "io.debezium.data.VariableScaleDecimal"}


def report(path="a", **stated):
    all_stats = {name: ColumnStats([column_types.parse(kind)] if kind else []) for name, kind in stated.items()}
    return FileReport(path, columns=all_stats)


def type_of(shape, name="v"):
    return column_types.spell(shape.columns[name].type)


def values(rows):
    return [row["v"] for row in rows]


def micros(moment):
    return (datetime.fromisoformat(moment) - datetime(1970, 1, 1)) // timedelta(microseconds=1)


def variable(number, scale):
    return {"scale": scale, "value": unscaled(number)}


@pytest.mark.parametrize("one_sync", [True, False])
@pytest.mark.parametrize(
    ("declared", "stated", "expected"),
    [
        (None, [None], "string"),
        (None, ["date"], "date"),
        ("int", ["bigint"], "bigint"),
        ("float", ["double"], "double"),
        ("decimal(9,2)", ["decimal(12,2)"], "decimal(12,2)"),
        ("decimal(9,2)", ["decimal(20,4)", "decimal(20,4)"], "decimal(9,2)"),
        ("decimal(9,2)", ["decimal(9,2)", "decimal(9,4)"], "decimal(11,4)"),
        ("int", ["string"], "int"),
        ("int", ["int", "string", "int"], "string"),
        ("string", ["array<int>"], "string"),
        ("array<int>", ["array<bigint>"], "array<bigint>"),
        ("struct<a:int>", ["struct<b:date,a:bigint>"], "struct<a:bigint,b:date>"),
    ],
)
def test_types_follow_the_files(declared, stated, expected, one_sync):
    shape = table({"v": declared} if declared else {})
    reports = [report(str(index), v=kind) for index, kind in enumerate(stated)]
    for taken in [reports] if one_sync else [[one] for one in reports]:
        shape = infer_shape(shape, taken).shape
    assert type_of(shape) == expected
    assert infer_shape(shape, reports).shape == shape


def test_a_column_that_becomes_text_is_never_coerced():
    shape = sync(table(), events([7], INT))[1].shape
    rows, _ = sync(shape, events(["0042"], TEXT), events([8], INT))
    assert values(rows) == ["0042", "8"]
    rows, _ = sync(table(), events([1], timed("Date", "int32")) + events(["soon"], TEXT))
    assert values(rows) == ["1970-01-02", "soon"]


@pytest.mark.parametrize(
    ("field", "kind"),
    [
        (timed("ZonedTimestamp", "string"), "timestamptz"),
        (timed("ZonedTime", "string"), "string"),
        (timed("MicroDuration"), "bigint"),
        (decimal(2, 5), "decimal(5,5)"),
        (decimal(3, -2), "decimal(5,0)"),
        (decimal(78, 0), "decimal(38,0)"),
        (UNBOUNDED, "decimal(38,18)"),
        ({"type": "map", "keys": TEXT, "values": {"type": "array", "items": INT}}, "map<string,array<int>>"),
        ({"type": "struct", "fields": [{"field": "at", **timed("NanoTime")}]}, "struct<at:time>"),
    ],
)
def test_a_new_column_has_its_schema_s_type(field, kind):
    assert type_of(sync(table(), events([None], field))[1].shape) == kind


@pytest.mark.parametrize("field", [UNBOUNDED, None])
def test_an_unbounded_number_s_column_holds_all_that_was_seen(field):
    shape = table()
    for number, scale, kind in [(10**9, 0, "decimal(38,18)"), (1, 25, "decimal(38,25)"), (1, 30, "string")]:
        rows, inferred = sync(shape, events([variable(number, scale)], field))
        shape = inferred.shape
        assert (type_of(shape), Decimal(rows[0]["v"])) == (kind, Decimal(number).scaleb(-scale))


def test_a_narrow_declaration_of_an_unbounded_number_stays():
    shape = table({"v": "decimal(9,2)"})
    for _ in range(2):
        rows, inferred = sync(shape, events([variable(1, 3)], UNBOUNDED))
        shape = inferred.shape
        assert "does not fit decimal(9,2)" in rows[0]["_cdc_fault"]


def test_changes_can_be_refused():
    shape = replace(table(), refuses_changes=True)
    inferred = infer_shape(shape, [report("a", id="bigint"), report("b", v=None), report("c", id=None)])
    assert inferred.shape == shape
    assert inferred.held == {
        "a": "it brings `id` as bigint, and `schema_changes` is refuse. Declare it in `columns`",
        "b": "it brings `v` as string, and `schema_changes` is refuse. Declare it in `columns`",
    }


def test_a_held_file_teaches_nothing():
    wide = report("wide", **dict.fromkeys(f"c{place}" for place in range(MAX_COLUMNS)))
    inferred = infer_shape(table(), [wide, replace(report("damaged", v="int"), held_because="damaged")])
    assert (inferred.shape, list(inferred.held)) == (table(), ["wide"])
    _, inferred = sync(table({"v": "decimal(9,2)"}), event("c", {"id": 1, "v": "1234", "new": 1}))
    assert list(inferred.shape.columns) == ["id", "v"]


@pytest.mark.parametrize(
    ("kind", "given", "settings", "encoding"),
    [
        ("timestamp", [micros("1975-05-20") * 1000, micros("1991-02-03") * 1000], {}, "nanoseconds"),
        ("timestamp", [micros("1970-01-20"), micros("1975-05-20"), micros("1991-02-03")], {}, "microseconds"),
        ("timestamp", [micros("1975-05-20")], {"time_unit": "microseconds"}, "microseconds"),
        ("timestamp", [TEN_MS], {"time_unit": "microseconds"}, "milliseconds"),
        ("timestamp", [TEN_MS * 1000], {"time_unit": "milliseconds"}, "microseconds"),
        ("time", [5_000_000, 32_400_000_000], {}, "microseconds"),
        ("time", [5_000_000], {}, "milliseconds"),
        ("decimal(12,2)", ["1234", "AQ=="], {}, "base64"),
        ("decimal(12,2)", ["1234", "1.5"], {}, "text"),
        ("decimal(12,2)", ["1234"], {"decimals": "text"}, "text"),
        ("binary", ["abcd", "ff"], {}, "hex"),
        ("binary", ["abcd"], {"binary": "base64-url-safe"}, "base64"),
    ],
)
def test_a_column_s_values_tell_its_encoding_together(kind, given, settings, encoding):
    rows, inferred = sync(table({"v": kind}, **settings), *(events([value]) for value in given))
    assert inferred.shape.columns["v"].encoding == encoding
    assert [row["_cdc_fault"] for row in rows] == [None] * len(given)


@pytest.mark.parametrize(
    ("kind", "given"),
    [
        ("timestamp", [micros("1975-05-20")]),
        ("timestamp", [TEN_MS, TEN_MS * 1000]),
        ("time", [100 * 3600 * 10**6]),
        ("decimal(9,2)", ["1234"]),
        ("binary", ["abcd"]),
    ],
)
def test_a_file_is_held_while_its_encoding_is_unclear(kind, given):
    _, inferred = sync(table({"v": kind}), events(given), events([None]))
    assert list(inferred.held) == ["0.json"]
    assert "`source.encodings: {v: " in inferred.held["0.json"]


def test_a_recorded_encoding_reads_unclear_values_and_holds_contrary_ones():
    shape = sync(table({"v": "timestamp"}), events([TEN_MS * 1000]))[1].shape
    rows, inferred = sync(shape, events([micros("1975-05-20")]), events([TEN_MS * 10**6]), events([TEN_MS] * 3))
    assert values(rows) == [datetime(1975, 5, 20)]
    assert "{v: nanoseconds}" in inferred.held["1.json"]
    assert "{v: milliseconds}" in inferred.held["2.json"]
    assert list(sync(shape, events([TEN_MS]))[1].warnings) == ["v"]
    assert values(sync(shape, events([TEN_MS], timed("Timestamp")))[0]) == [TEN]


def test_odd_values_do_not_put_a_confirmed_encoding_in_doubt():
    shape = sync(table({"v": "timestamp"}), events([TEN_MS * 1000]))[1].shape
    _, odd = read(events([micros("1970-01-02 09:05")] * 3), shape)
    assert infer_shape(shape, [odd]).held
    confirmed = replace(shape, confirmed=frozenset("v"))
    assert infer_shape(confirmed, [odd]) == Inferred(confirmed)


@pytest.mark.parametrize("earlier", [[], ["AQ=="], ["1.5"]])
def test_decimals_in_both_base64_and_text_are_read_and_a_doubtful_one_is_a_bad_row(earlier):
    shape = sync(table({"v": "decimal(12,2)"}), events(earlier))[1].shape
    rows, inferred = sync(shape, events(["AQ==", "12.5", "AJxA", "1234"]))
    assert values(rows) == [Decimal("0.01"), Decimal("12.5"), 400, None]
    assert "could be base64 or text" in rows[3]["_cdc_fault"]
    assert sync(inferred.shape, events(["1234"]))[0][0]["_cdc_fault"]
    told = replace(inferred.shape, settings=replace(shape.settings, decimals="text"))
    assert values(sync(told, events(["1234", "AQ=="]))[0]) == [1234, Decimal("0.01")]


def test_a_word_among_decimals_in_text_is_not_base64():
    rows, _ = sync(table({"v": "decimal(12,2)"}), events(["12.5", "none", "NULL"]))
    assert [(row["v"], bool(row["_cdc_fault"])) for row in rows] == [(12.5, False), (None, True), (None, False)]


def with_column(field, value=None):
    return event("c", {"id": 2, "v": value}, {"id": INT, "v": field})


OLDER = event("c", {"id": 1}, {"id": INT})


@pytest.mark.parametrize(
    ("field", "text", "value"),
    [
        ({"type": "boolean", "default": False}, "false", False),
        ({**decimal(9, 2), "default": unscaled(150)}, "1.50", Decimal("1.5")),
        ({"type": "bytes", "default": "SGk="}, "4869", b"Hi"),
        ({**TEXT, "default": "none"}, "none", "none"),
    ],
)
def test_older_rows_get_an_added_column_s_default(field, text, value):
    newer = with_column({**field, "optional": False})
    assert values(sync(table(), OLDER + newer)[0]) == [value, None]
    assert sync(sync(table(), OLDER)[1].shape, newer)[1].shape.columns["v"].default == text
    assert values(sync(table(), newer, OLDER)[0]) == [None, value]


@pytest.mark.parametrize(
    ("field", "cause"),
    [
        ({**INT, "default": 5, "optional": True}, "may be null"),
        ({**INT, "default": 0, "optional": False}, "serial"),
        ({**TEXT, "default": "", "optional": False}, "computed"),
        ({**timed("MicroTimestamp"), "default": 0, "optional": False}, "computed"),
        ({**timed("ZonedTimestamp", "string"), "default": "1970-01-01T00:00:00.000000Z", "optional": False}, "now()"),
    ],
)
def test_a_default_that_older_rows_may_not_have_is_a_doubt(field, cause):
    rows, inferred = sync(table(), OLDER, with_column(field))
    assert values(rows) == [None, None]
    assert cause in inferred.shape.columns["v"].unknown_default


@pytest.mark.parametrize(("field", "default", "other"), [(INT, 0, 9), (TEXT, "", "x")])
def test_a_row_that_holds_the_default_shows_that_it_is_not_computed(field, default, other):
    added = {**field, "default": default, "optional": False}
    rows, inferred = sync(table(), OLDER, with_column(added, other), with_column(added, default))
    assert (values(rows), inferred.warnings) == ([default, other, default], {})


def test_a_database_s_columns_follow_whole_numbers_that_have_no_schema():
    int32, int64, text = map(column_types.parse, ("int", "bigint", "string"))
    columns = dict.fromkeys(("wider", "text", "declared"), Column(int32, int32))
    evident = {"wider": int64, "text": text, "declared": int64, "new": int32}
    report = FileReport("a.json", columns={name: ColumnStats(evident=kind) for name, kind in evident.items()})
    inferred = infer_shape(Shape("t", columns, [], declared=frozenset(["declared"])), [report])
    assert inferred.shape.types == {"wider": int64, "text": text, "declared": int32, "new": int64}
    assert list(inferred.warnings) == ["new"]
