"""Rows that have names and types already: a Parquet file, a stream's DataFrame, or a database's answer."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lakehouse.errors import UnreadableFileError
from lakehouse.sources import changes, values
from lakehouse.sources.reports import FileReport
from lakehouse.sources.shape import Shape

PASSED_THROUGH = ("_cdc_line", "_cdc_position")


class Places(NamedTuple):
    """Where a batch has the op and each of the shape's columns."""

    op: int | None
    columns: dict[str, int]


def read_batches(
    batches: Iterable[pa.RecordBatch], shape: Shape, report: FileReport, default_op: str = "I"
) -> Iterator[pa.RecordBatch]:
    """Yield the rows as changes, in batches of `batch_schema(shape)`. Raises UnreadableFileError.

    Rows without an op column get `default_op`. Without `_cdc_line`, they are numbered on from `report.rows`.
    """
    schema, places = None, Places(None, {})
    for batch in batches:
        if schema is None or batch.schema != schema:
            schema, places = batch.schema, _places(batch.schema, shape, report)
        plain = pa.record_batch([values.plain(column) for column in batch.columns], names=batch.schema.names)
        for part in changes.slices(plain, shape):
            yield _changes(part, places, shape, report, default_op)


def stated_type(field: pa.Field) -> pa.DataType | None:
    """Return the column type that a field states, or None if it has only nulls. Raises UnreadableFileError."""
    try:
        return None if pa.types.is_null(field.type) else values.stated_type(field.type)
    except ValueError:
        raise UnreadableFileError(
            f"its column `{field.name}` is {field.type}, which no column type holds. Export it as text"
        ) from None


def _places(schema: pa.Schema, shape: Shape, report: FileReport) -> Places:
    """Match the fields to columns, and note them in the report."""
    indexes = [index for index, name in enumerate(schema.names) if name not in PASSED_THROUGH]
    fields = [schema.field(index) for index in indexes]
    names = [field.name for field in fields]
    op_at = shape.op_position(names, starts_with_ops=False)
    slots = changes.match_names(shape, names, op_at)
    stated = [stated_type(field) for field in fields]
    changes.record_columns(report, {name: kind for name, kind in zip(slots, stated, strict=True) if name})
    columns = {name: index for name, index in zip(slots, indexes, strict=True) if name and name in shape.columns}
    return Places(None if op_at is None else indexes[op_at], columns)


def _changes(batch: pa.RecordBatch, places: Places, shape: Shape, report: FileReport, op: str) -> pa.RecordBatch:
    names = batch.schema.names
    given, fields = changes.take_unchanged(shape, {name: batch[index] for name, index in places.columns.items()})
    if "_cdc_position" in names:
        fields["_cdc_position"] = values.as_text(batch["_cdc_position"])
    lines = batch["_cdc_line"] if "_cdc_line" in names else pa.array(np.arange(len(batch)) + report.rows + 1)
    columns = {name: values.convert(array, shape.columns[name].type, shape.settings) for name, array in given.items()}
    return changes.assemble(
        shape,
        report,
        ops=pa.repeat(op, len(batch)) if places.op is None else values.as_text(batch[places.op]),
        lines=lines.cast(pa.int64()),
        columns=columns,
        raw=lambda rows: _as_json(batch.take(rows)),
        fields=fields,
    )


def _as_json(batch: pa.RecordBatch) -> Sequence[str]:
    """Return each row as a JSON object, without its nulls."""
    rows: list[list[str]] = [[] for _ in range(len(batch))]
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if name not in PASSED_THROUGH:
            for members, text in zip(rows, values.as_json(column), strict=True):
                if text is not None:
                    members.append(f"{json.dumps(name, ensure_ascii=False)}:{text}")
    return ["{" + ",".join(members) + "}" for members in rows]
