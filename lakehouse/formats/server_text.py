"""Rows whose values are a database server's own texts. Its load and its log both come through here.

No value is lost to its column's type: one that does not fit, such as a decimal's NaN, makes the column text.
"""

import json
import re
from collections.abc import Iterable, Iterator
from decimal import Context, Decimal
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.columns.column_types import MAX_PRECISION
from lakehouse.columns.log_columns import CHANGE_FIELDS
from lakehouse.formats import change_batches, tabular, values
from lakehouse.formats.file_report import ColumnStats, FileReport
from lakehouse.formats.shape import Settings, Shape
from lakehouse.formats.values import Parsed

SETTINGS = Settings(decimal_mark=".")
ODD_ARRAY = r"^(\[-?\d+:|\{\{)"
"""It does not start at 1, or has several dimensions."""
MYSQL_JSON, DOUBLE_DIGITS = "mysql-json", 17
JSON_TOKEN = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[,:] ?|-?(?:\d+(?=[.eE])|\d{21,})(?:\.\d+)?(?:[eE][+-]?\d+)?')


def read(
    batches: Iterable[pa.RecordBatch], shape: Shape, report: FileReport, op: str = "I"
) -> Iterator[pa.RecordBatch]:
    """Yield the rows as changes. Their columns have the shape's names, or are `CHANGE_FIELDS`."""
    for part in (part for batch in batches for part in change_batches.slices(batch, shape)):
        names = part.schema.names
        fields = {name: part[name] for name in names if name in CHANGE_FIELDS}
        shown = [name for name in names if name in shape.columns]
        yield change_batches.assemble(
            shape,
            report,
            ops=fields.pop("_cdc_op") if "_cdc_op" in fields else pa.repeat(op, len(part)),
            lines=pa.array(np.arange(len(part)) + report.rows + 1),
            columns={name: _decoded(name, part[name], shape, report) for name in shown},
            raw=partial(_as_json, part.select(shown)),
            fields=fields,
        )


def _as_json(batch: pa.RecordBatch, rows: list[int]) -> list[str]:
    return tabular.as_json(batch.take(rows))


def _decoded(name: str, texts: pa.Array, shape: Shape, report: FileReport) -> Parsed:
    kind = shape.columns[name].type
    if shape.columns[name].encoding == MYSQL_JSON:
        texts = pa.array([text and JSON_TOKEN.sub(_respelt, text) for text in texts.to_pylist()], pa.string())
    if name in (shape.declared or ()):  # the user has chosen its type, so what does not fit is a bad row
        return values.parse(texts, kind, SETTINGS)
    if _can_be_cast(texts, kind):
        try:
            return Parsed(texts.cast(kind))
        except pa.ArrowInvalid:
            pass
    if pa.types.is_decimal(kind):
        texts = pc.replace_substring_regex(texts, r"^(-?)\$", r"\1")  # PostgreSQL's money
    parsed = values.parse(texts, kind, SETTINGS)
    if parsed.faults or (pa.types.is_list(kind) and pc.match_substring_regex(texts, ODD_ARRAY).true_count):
        report.columns[name] = ColumnStats(stated=[pa.string()])
    return parsed


def _respelt(token: re.Match[str]) -> str:
    """Return a string, a mark or a double of JSON in one spelling. MySQL's queries and binlog differ."""
    text = token[0]
    if text[0] == '"':
        return json.dumps(json.loads(text), ensure_ascii=False) if "\\" in text else text
    if text[0] in ",:":
        return f"{text[0]} "
    number, digits = float(text), len(Decimal(text).normalize(Context(999)).as_tuple().digits)
    if digits > DOUBLE_DIGITS and Decimal(text) != Decimal(number):  # a decimal
        return text
    return str(int(number)) if number.is_integer() and 1e7 <= abs(number) < 1e20 else repr(number)  # as in the binlog


def _can_be_cast(texts: pa.Array, kind: pa.DataType) -> bool:
    """A server writes no odd spelling, so Arrow's casts need no guard, but against a decimal's overflow."""
    if pa.types.is_decimal(kind):
        return bool((pc.max(pc.binary_length(texts)).as_py() or 0) + kind.scale <= MAX_PRECISION)
    return any(
        test(kind) for test in (pa.types.is_integer, pa.types.is_floating, pa.types.is_date, pa.types.is_timestamp)
    )
