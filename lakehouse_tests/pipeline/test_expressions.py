import itertools
from datetime import UTC, date, datetime

import pyarrow as pa

from lakehouse.iceberg import sql
from lakehouse.replicate.expressions import Clock, InBatches, Omission

VALUES = {
    "_cdc_batch": [1, 2, 3, 5],
    "_cdc_transaction": [None, "b", "é"],
    "_cdc_file": ["a", "it's"],
    "_cdc_op": ["I", "U"],
    "_cdc_unchanged": [None, '["a.b"]', '["c", "was"]', '["a.bc"]'],
    "a.b": [None, date(1969, 12, 31)],
    "zoned": [None, datetime(2024, 6, 12, 23, 30, 0, 1, UTC)],
}
CONDITIONS = [
    InBatches([]),
    InBatches([(1, 2), (5, 9)]),
    InBatches([(1, 3)], [(1, ["b"]), (2, ["", "b", "it's", "é"]), (3, ["a", "c"])]),
    Omission("a.b", True, []),
    Omission("a.b", False, ["a.b", "was"]),
    Omission("a.b", True, ["a.b"]),
]


def test_spark_and_arrow_agree_on_each_expression(project):
    rows = pa.Table.from_pylist([dict(zip(VALUES, row, strict=True)) for row in itertools.product(*VALUES.values())])
    expressions = [*CONDITIONS, Clock(["a.b", "zoned"]), Clock(["zoned", "a.b"])]
    in_spark = sql.frame(project.lake.spark, rows).selectExpr(*(one.as_sql() for one in expressions)).collect()
    for expression, found in zip(expressions, zip(*in_spark, strict=True), strict=True):
        assert pa.array(expression.evaluate(rows)).to_pylist() == list(found), expression
