import io
import uuid
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
from pyarrow.parquet import write_table

from lakehouse_tests.support.project import NOTES


def parquet(**columns):
    file = io.BytesIO()
    write_table(pa.table(columns), file)
    return file.getvalue()


def test_every_primitive_type(make_project):
    moment, identifier = datetime(2024, 6, 12, 10, 0, 0, 250_000), uuid.UUID(int=7)
    cases = {
        "id": ("int", pa.array([1], pa.int8()), "1"),
        "unsigned": ("decimal(20,0)", pa.array([2**64 - 1], pa.uint64()), str(2**64 - 1)),
        "count": ("bigint", pa.array([2**32 - 1], pa.uint32()), str(2**32 - 1)),
        "price": ("decimal(10,3)", pa.array([Decimal("1.25")]), "1.250"),
        "weight": ("float", pa.array([0.5], pa.float32()), "0.5"),
        "sold": ("boolean", pa.array(["true"]), "true"),
        "day": ("date", pa.array([date(2024, 6, 12)]), "2024-06-12"),
        "opens": ("time", pa.array([time(9, 5, 0, 250_000)], pa.time32("ms")), "09:05:00.25"),
        "closes": ("time", pa.array([time(17, 0)], pa.time64("us")), "17:00:00"),
        **{
            unit: ("timestamp", pa.array([moment], pa.timestamp(unit)), "2024-06-12 10:00:00.25")
            for unit in ("ms", "us", "ns")
        },
        "zoned": ("timestamptz", pa.array([moment.replace(tzinfo=UTC)]), "2024-06-12 10:00:00.25"),
        "token": ("uuid", pa.array([identifier.bytes], pa.uuid()), str(identifier)),
        "code": ("fixed(2)", pa.array([b"Hi"], pa.binary(2)), "Hi"),
        "blob": ("binary", pa.array([b"Hi"]), "Hi"),
        "nothing": ("int", pa.array([None]), None),
    }
    columns = {name: kind for name, (kind, _, _) in cases.items()}
    project = make_project({"key": ["id"], "columns": columns, "source": {"timestamp_column": "dms_timestamp"}})
    given = {name.upper(): values for name, (_, values, _) in cases.items()}
    project.merge({"LOAD00000001.parquet": parquet(DMS_TIMESTAMP=["2024-06-12 10:00:00.000000"], **given)})
    assert not project.held()
    assert project.sql(f"SELECT {', '.join(f'string({name})' for name in cases)} FROM products") == [
        tuple(expected for _, _, expected in cases.values())
    ]


def test_a_value_that_does_not_fit_is_quarantined_with_its_row_number(make_project):
    project = make_project(NOTES)
    project.merge({"a.parquet": parquet(Op=["I", "I", "I", "D"], id=[1.0, 2.5, 3.0, 3.0], note=["a", "b", "c", None])})
    assert project.rows() == [(1, "a")]
    assert [row[:3] for row in project.quarantine()] == [("a.parquet", 2, '{"Op":"I","id":2.5,"note":"b"}')]
