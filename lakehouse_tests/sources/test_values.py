"""Each type's spellings: read exactly, or refused."""

import pytest

from lakehouse.config import Table
from lakehouse.iceberg import sql
from lakehouse.sources.changes import typed
from lakehouse.sources.layout import Field, Fields, Shape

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
    },
    "bigint": {"9007199254740993": "9007199254740993", "1e2": "100", "1e-2": REFUSED, "9223372036854775808": REFUSED},
    "decimal(6,2)": {
        "0.1": "0.10",
        "1.230": "1.23",
        "1.235": REFUSED,
        "12,5": "12.50",
        "+1.25e+01": "12.50",
        "10000": REFUSED,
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
    "boolean": {"TRUE": "true", "no": "false", "Y": "true", "0": "false", "on": "true", "2": REFUSED},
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
    },
    "timestamp": {
        "2024-06-12 10:00:00.123456": "2024-06-12 10:00:00.123456",
        "2024-06-12 10:00:00.1234567": REFUSED,
        "10:00:00": REFUSED,
        "2024-02-29 23:59:59.123456": "2024-02-29 23:59:59.123456",
        "2024-02-29 23:59:59.1234567": REFUSED,
        "2023-02-29 23:59:59": REFUSED,
        "2024-06-12 12:30 AM": "2024-06-12 00:30:00",
        "2024-06-12 10:00:00-05": "2024-06-12 15:00:00",
        "2024-06-12T10:00+01:00": "2024-06-12 09:00:00",
    },
    "timestamptz": {"2024-06-12 12:00:00+02:00": "2024-06-12 10:00:00"},
    "time": {"9:05": "09:05:00", "1:05:00.25 PM": "13:05:00.25", "25:00:00": REFUSED},
    "uuid": {UUID.upper(): UUID, "123": REFUSED},
    "binary": {"4869": "Hi", "\\x4869": "Hi", "486": REFUSED},
    "fixed(2)": {"0x4869": "Hi", "48": REFUSED},
}


def read(project, kind, texts, careful=True, **source):
    table = Table.model_validate(
        {"source": {"path": "in", **source}, "key": ["id"], "columns": {"id": "int", "v": kind}}
    )
    rows = sql.values(
        {"_line": "int", "_raw": "string", "_fault": "string", "_cdc_load": "boolean"},
        [(n, text, None, False) for n, text in enumerate(texts)],
    )
    fields = Fields(project.lake.spark.sql(rows), {"id": Field("_line", "int"), "v": Field("_raw")}, {}, "'I'")
    changes = typed(fields, Shape(table, table.columns, []), careful)
    return changes.orderBy("id").selectExpr("string(v)", "_cdc_fault").collect()


@pytest.mark.parametrize("kind", CASES)
def test_spellings(project, kind):
    careful, plain = (read(project, kind, CASES[kind], careful) for careful in (True, False))
    for (text, expected), (value, fault), (plain_value, plain_fault) in zip(
        CASES[kind].items(), careful, plain, strict=True
    ):
        if expected in (REFUSED, NUMBER, DATE):
            assert expected in (fault or "") and plain_fault, text
        else:
            assert (value, fault) == (expected, None), text
            assert plain_fault or plain_value == expected, text  # the fast pass agrees, or stands back


@pytest.mark.parametrize(
    ("kind", "text", "setting", "expected"),
    [
        ("double", "1,234", {"decimal_mark": ","}, "1.234"),
        ("double", "1.234", {"decimal_mark": ","}, "1234.0"),
        ("int", "1,234", {"decimal_mark": "."}, "1234"),
        ("date", "03/04/2022", {"date_order": "mdy"}, "2022-03-04"),
    ],
)
def test_a_setting_decides_an_ambiguous_form(make_project, kind, text, setting, expected):
    project = make_project({"key": ["id"], "columns": {"id": "int", "v": kind}, "source": setting})
    project.ingest({"a.csv": f'I,1,"{text}"\n'})
    assert project.sql("SELECT string(v) FROM products_raw_cdc") == [(expected,)]
