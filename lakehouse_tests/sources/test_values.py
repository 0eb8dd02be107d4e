"""Each type's spellings: read exactly, or refused."""

from datetime import date
from decimal import Decimal

import pyarrow as pa
import pytest

from lakehouse.columns import column_types
from lakehouse.formats import rendering, values
from lakehouse.formats.shape import Settings
from lakehouse_tests.support.reading import read, shape_of

UUID = "123e4567-e89b-12d3-a456-426614174000"
REFUSED, NUMBER, DATE = "does not fit", "source.decimal_mark", "source.date_order"
CASES = {
    "int": {
        "7": "7",
        " -7.0 ": "-7",
        "(7)": "-7",
        "NULL": None,
        "2.5": REFUSED,
        "3000000000": REFUSED,
        "1,234": NUMBER,
        "1.000": NUMBER,
        "1,234,567": "1234567",
        "7d": REFUSED,
        "0x10": REFUSED,
        "--7": REFUSED,
        "-2147483648": "-2147483648",
        "1'200": "1200",
        "7-": "-7",
        "\uff17": REFUSED,
    },
    "bigint": {"9007199254740993": "9007199254740993", "1e2": "100", "1e-2": REFUSED, "9223372036854775808": REFUSED},
    "decimal(6,2)": {
        "0.1": "0.10",
        "1.230": "1.23",
        "1.235": REFUSED,
        "12,5": "12.50",
        "+1.25e+01": "12.50",
        "10000": REFUSED,
        "1250e-2": "12.50",
        "0" * 50 + "1." + "0" * 90: "1.00",
        "12.5" + "0" * 29: "12.50",
        "0." + "0" * 50 + "1": REFUSED,
        "1e999999999": REFUSED,
        "0e999": "0.00",
        "NaN": REFUSED,
    },
    "double": {
        "+3.23800011e+01": "32.3800011",
        "1.234": "1.234",
        "NaN": "NaN",
        "1e999": REFUSED,
        "1f": REFUSED,
        "1,234": NUMBER,
    },
    "float": {"0.5": "0.5", "1e50": REFUSED},
    "boolean": {
        "TRUE": "true",
        "no": "false",
        "Y": "true",
        "0": "false",
        "on": "true",
        "t": "true",
        "f": "false",
        "2": REFUSED,
    },
    "date": {
        "2024-06-12": "2024-06-12",
        "20240612": "2024-06-12",
        "2024-06-12 00:00:00": "2024-06-12",
        "2024-06-12 10:00:00": REFUSED,
        "03/04/2022": DATE,
        "04/04/2022": "2022-04-04",
        "2024": REFUSED,
        "2023-02-29": REFUSED,
        "1/2/24": REFUSED,
        "0001-01-01": "0001-01-01",
        "Wed, June 12th, 2024": "2024-06-12",
        "infinity": "9999-12-31",
        "-infinity": "0001-01-01",
        "0000-00-00": None,
        "2024-06-00": None,
        "0044-03-15 BC": REFUSED,
    },
    "timestamp": {
        "2024-06-12 10:00:00.123456": "2024-06-12 10:00:00.123456",
        "2024-06-12 10:00:00.1234567": "2024-06-12 10:00:00.123456",
        "10:00:00": REFUSED,
        "2024-06-12 10": REFUSED,
        "2024-06-12 24:00:00": REFUSED,
        "2024-06-12 10:00:00 BC": REFUSED,
        "infinity": "9999-12-31 23:59:59.999999",
        "0000-00-00 00:00:00": None,
        "2024-02-29 23:59:59.123456": "2024-02-29 23:59:59.123456",
        "2024-02-29 23:59:59.1234567": "2024-02-29 23:59:59.123456",
        "2023-02-29 23:59:59": REFUSED,
        "2024-06-12 12:30 AM": "2024-06-12 00:30:00",
        "2024-06-12 10:00:00-05": "2024-06-12 15:00:00",
        "2024-06-12T10:00+01:00": "2024-06-12 09:00:00",
    },
    "timestamptz": {
        "2024-06-12 12:00:00+02:00": "2024-06-12 10:00:00",
        "2024-06-12 10:00:00.123+00": "2024-06-12 10:00:00.123",
        "1900-01-01 05:53:28+05:53:28": "1900-01-01 00:00:00",
    },
    "time": {
        "9:05": "09:05:00",
        "1:05:00.25 PM": "13:05:00.25",
        "25:00": REFUSED,
        "25:00:00": "25:00:00",
        "-838:59:59.000000": "-838:59:59",
        "-00:00:00.50": "-00:00:00.5",
        "839:00:00": REFUSED,
        "24:00:00": "24:00:00",
        "10:00:00.000": "10:00:00",
        "10:00:00.1234567": "10:00:00.123456",
        "10:00:00+02": REFUSED,
    },
    "uuid": {UUID.upper(): UUID, "123": REFUSED},
    "binary": {"4869": "Hi", "\\x4869": "Hi", "486": REFUSED},
    "fixed(2)": {"0x4869": "Hi", "48": REFUSED},
    "decimal(2,2)": {"0.25": "0.25", ".5": "0.50", "1": REFUSED},
    "array<int>": {
        "[1, null]": "[1,null]",
        "{1,NULL}": "[1,null]",
        "{}": "[]",
        "[0:1]={1,2}": "[1,2]",
        "{1.5}": REFUSED,
        "{1": REFUSED,
        "7": REFUSED,
        "[" * 5000: REFUSED,
    },
    "array<string>": {
        r'{a b,"c,\"d","NULL",""}': r'["a b","c,\"d","NULL",""]',
        '[{"a": 1.10}, true]': r'["{\"a\":1.10}","true"]',
        '{"a}': REFUSED,
        r'["\ud800"]': REFUSED,
    },
    "array<array<date>>": {"{{2024-06-12},{infinity}}": '[["2024-06-12"],["9999-12-31"]]', "{2024-06-12}": REFUSED},
    "map<int,decimal(20,2)>": {'{"1": 12345678901234567.89}': '{"1":12345678901234567.89}', '{"x": 1}': REFUSED},
    "struct<a:int,b:boolean>": {'{"B": true}': '{"a":null,"b":true}', '{"c": 1}': REFUSED},
}


def outcomes(parsed):
    """Return each value's text, or else its fault."""
    parsed.values.validate(full=True)
    return [parsed.faults.get(row, text) for row, text in enumerate(rendering.as_text(parsed.values).to_pylist())]


def assert_outcome(outcome, expected):
    assert expected in outcome if expected in (REFUSED, NUMBER, DATE) else outcome == expected


@pytest.mark.parametrize("spelling", CASES)
def test_spellings(spelling):
    kind, cases = column_types.parse(spelling), CASES[spelling]
    together = values.parse(pa.array([*cases, None] * 100), kind, Settings())
    assert together.values.type == column_types.stored(kind)
    alone = [outcomes(values.parse(pa.array([text]), kind, Settings()))[0] for text in cases]
    assert outcomes(together) == [*alone, None] * 100
    for outcome, expected in zip(alone, cases.values(), strict=True):
        assert_outcome(outcome, expected)


@pytest.mark.parametrize(
    ("kind", "text", "setting", "expected"),
    [
        ("double", "1,234", {"decimal_mark": ","}, 1.234),
        ("double", "1.234", {"decimal_mark": ","}, 1234.0),
        ("int", "1,234", {"decimal_mark": "."}, 1234),
        ("date", "03/04/2022", {"date_order": "mdy"}, date(2022, 3, 4)),
    ],
)
def test_a_setting_decides_an_ambiguous_form(kind, text, setting, expected):
    assert read(f'I,1,"{text}"\n', shape_of({"id": "int", "v": kind}, **setting)).rows("v") == [(expected,)]


def test_a_point_is_ambiguous_between_semicolons():
    reading = read("I;1;1.234\nI;2;1.25\n", shape_of({"id": "int", "v": "double"}))
    assert reading.rows() == [(2, 1.25)] and NUMBER in reading.report.first_fault


def test_adjusted_values_are_counted():
    moments = ["2024-06-12 10:00:00.1234567", "2024-06-12 10:00:00.1234560", "2024-06-12T10:00:00.1234567Z"]
    moments += ["infinity", "-infinity", "infinity", "0000-00-00 00:00:00"]
    reading = read("".join(f"I,1,{moment}\n" for moment in moments), shape_of({"id": "int", "v": "timestamp"}))
    assert reading.report.adjusted == {"cut": 2, "infinite": 3, "zero_date": 1}


TEXT_MAP = pa.map_(pa.string(), pa.string())
CONVERSIONS = [
    (pa.array([1, 2**40]), "int", ["1", REFUSED]),
    (pa.array([1, 2]), "boolean", ["true", REFUSED]),
    (pa.array([20240612]), "date", [REFUSED]),
    (pa.array([1.0, 1.234]), "int", ["1", REFUSED]),
    (pa.array([1.0, 1e10, 0.00001]), "string", ["1.0", "1.0E10", "1.0E-5"]),
    (pa.array([0.1, 0.125]), "decimal(4,2)", ["0.10", REFUSED]),
    (
        pa.array([Decimal("12.5"), Decimal(0), 10**30], pa.decimal256(65, 30)),
        "decimal(20,2)",
        ["12.50", "0.00", REFUSED],
    ),
    (pa.array([Decimal(0)], pa.decimal256(65, 8)), "string", ["0.00000000"]),
    (
        pa.array([-1, 2000], pa.timestamp("ns")),
        "timestamp",
        ["1969-12-31 23:59:59.999999", "1970-01-01 00:00:00.000002"],
    ),
    (pa.array([2**63 - 1], pa.timestamp("us")), "timestamptz", ["9999-12-31 23:59:59.999999"]),
    (pa.array([0, 1], pa.timestamp("s", "Asia/Tokyo")), "date", ["1970-01-01", REFUSED]),
    (pa.array([date(2024, 6, 12)]), "timestamp", ["2024-06-12 00:00:00"]),
    (pa.array([b"Hi", b"\xff"]), "string", ["Hi", "FF"]),
    (pa.array([b"Hi", b"H"]), "fixed(2)", ["Hi", REFUSED]),
    (pa.array(["7", "x"]).dictionary_encode(), "int", ["7", REFUSED]),
    (
        pa.array([[1, None], None, [], [2**40]], pa.large_list(pa.int64())),
        "array<int>",
        ["[1,null]", None, "[]", REFUSED],
    ),
    (pa.array([[1]]), "int", [REFUSED]),
    (pa.array([{"B": 1}, {"c": 2}, None]), "struct<a:int,b:string>", ['{"a":null,"b":"1"}', REFUSED, None]),
    (pa.array([[("x", "1")], [("2", "3")], None], TEXT_MAP), "map<int,int>", [REFUSED, '{"2":3}', None]),
    (pa.array([{"a": [1.5], "b": "é"}, None]), "string", ['{"a":[1.5],"b":"é"}', None]),
]


@pytest.mark.parametrize(
    ("array", "spelling", "expected"), CONVERSIONS, ids=lambda case: str(getattr(case, "type", ""))
)
def test_typed_values_are_converted_exactly_or_refused(array, spelling, expected):
    kind = column_types.parse(spelling)
    sliced = pa.concat_arrays([array, array])[len(array) :]
    converted = values.convert(sliced, kind, Settings(decimal_mark=","))
    assert converted.values.type == column_types.stored(kind)
    for outcome, wanted in zip(outcomes(converted), expected, strict=True):
        assert_outcome(outcome, wanted)
