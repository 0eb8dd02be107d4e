"""Rows that have names and types already: a Parquet file, a stream's DataFrame, or a database's answer."""

import json
from collections.abc import Iterable, Iterator
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow.parquet import ParquetFile

from lakehouse.columns.column_names import column_name
from lakehouse.columns.column_types import UNBOUNDED_DECIMAL
from lakehouse.errors import UnreadableFileError
from lakehouse.formats import change_batches, rendering, values
from lakehouse.formats.dms import limits
from lakehouse.formats.file_report import Digits, FileReport
from lakehouse.formats.landed_files import WatchedStream
from lakehouse.formats.rendering import plain
from lakehouse.formats.shape import MAX_ROW_BYTES, Shape

PASSED_THROUGH = ("_cdc_line", "_cdc_position")

# A file's stated sizes are those of its encoded values, so rows are decoded in small steps and then measured.
STEP_ROWS = 512
BUFFERS_BYTES = 64 * 2**20
MAX_BUFFER_BYTES = 2**20


class Places(NamedTuple):
    """Where a batch has the op and each of the shape's columns."""

    op: int | None
    columns: dict[str, int]
    wide_decimals: dict[str, int]
    """Those that may pass 38 digits, whether the shape has them or not."""


def read_batches(
    batches: Iterable[pa.RecordBatch], shape: Shape, report: FileReport, default_op: str = "I"
) -> Iterator[pa.RecordBatch]:
    """Yield the rows as changes, in batches of `batch_schema(shape)`. Raises UnreadableFileError.

    Rows without an op column get `default_op`. Without `_cdc_line`, they are numbered on from `report.rows`.
    """
    schema, places = None, Places(None, {}, {})
    for batch in batches:
        if schema is None or batch.schema != schema:
            schema, places = batch.schema, _places(batch.schema, shape, report)
        plain = pa.record_batch([rendering.plain(column) for column in batch.columns], names=batch.schema.names)
        for name, index in places.wide_decimals.items():
            report.columns[name].digits = _digits(plain[index], report.columns[name].digits)
        for part in change_batches.slices(plain, shape):
            yield _changes(part, places, shape, report, default_op)


def stated_type(field: pa.Field) -> pa.DataType | None:
    """Return the column type that a field states, or None if it has only nulls. Raises UnreadableFileError."""
    try:
        return None if pa.types.is_null(field.type) else values.stated_type(field.type)
    except ValueError:
        raise UnreadableFileError(
            f"its column `{field.name}` is {field.type}, which no column type holds. Export it as text"
        ) from None


def read_parquet(stream: IO[bytes], shape: Shape, report: FileReport) -> Iterator[pa.RecordBatch]:
    """Yield the changes in one of DMS's Parquet files. Raises UnreadableFileError."""
    rows = within_limit(parquet_batches(stream, shape.is_private))
    return read_batches(map(_without_our_names, rows), shape, report)


def parquet_batches(stream: IO[bytes], is_private: bool = False) -> Iterator[pa.RecordBatch]:
    """Yield a Parquet file's rows as they are, a few MiB at a time. Raises UnreadableFileError.

    The first batch is empty, so that even a file without rows shows its schema.
    """
    source = WatchedStream(stream)
    try:
        file = open_parquet(source)
        yield pa.record_batch([pa.nulls(0, field.type) for field in file.schema_arrow], names=file.schema_arrow.names)
        steps, size = [], 0
        for step in parquet_steps(file, STEP_ROWS, change_batches.BATCH_VALUE_BYTES):
            steps.append(step)
            size += step.get_total_buffer_size()
            if size >= change_batches.BATCH_VALUE_BYTES // 2:
                yield pa.concat_batches(steps)
                steps, size = [], 0
        if steps:
            yield pa.concat_batches(steps)
    except (pa.ArrowException, OSError, ValueError) as error:
        if source.error:
            raise source.error from None
        cause = "" if is_private else f" ({' '.join(str(error).split())})"
        raise UnreadableFileError(f"it is not whole Parquet{cause}. Deliver it again") from None


def open_parquet(stream: WatchedStream) -> ParquetFile:
    """Return the file, set to be read in little memory and with its checksums verified."""
    metadata = ParquetFile(stream).metadata
    return ParquetFile(
        stream,
        metadata=metadata,
        buffer_size=min(MAX_BUFFER_BYTES, BUFFERS_BYTES // max(1, metadata.num_columns)),
        pre_buffer=False,
        coerce_int96_timestamp_unit="us",  # nanoseconds reach only from 1677 to 2262
        arrow_extensions_enabled=True,
        page_checksum_verification=True,
    )


def parquet_steps(file: ParquetFile, max_rows: int, max_bytes: int) -> Iterator[pa.RecordBatch]:
    """Yield the file's rows in small batches. Raises Arrow's errors if it is damaged."""
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    row_bytes = max((group.total_byte_size // max(1, group.num_rows) for group in groups), default=0)
    step_rows, rows = max(1, min(max_rows, max_bytes // max(1, row_bytes))), 0
    for step in file.iter_batches(step_rows, use_threads=False):
        step.validate()
        rows += len(step)
        yield step
    if rows != file.metadata.num_rows:
        raise pa.ArrowInvalid(f"{rows} of its {file.metadata.num_rows} rows can be read")


def within_limit(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Yield a Parquet file's batches. Raises UnreadableFileError at a row that is over the limit."""
    count = 0
    for batch in batches:
        if batch.nbytes > MAX_ROW_BYTES:
            for row in range(len(batch)):
                if sum(plain(column).nbytes for column in batch.slice(row, 1).columns) > MAX_ROW_BYTES:
                    limit = f"the limit of {MAX_ROW_BYTES // 2**20} MiB"
                    raise UnreadableFileError(f"record {count + row + 1} is over {limit}. Shorten it")
        count += len(batch)
        yield batch


def _without_our_names(batch: pa.RecordBatch) -> pa.RecordBatch:
    """Return the batch with a file's own `_cdc_line` or `_cdc_position` as a column like any other, as in CSV."""
    names = batch.schema.names
    return batch.rename_columns([column_name(name) if name in PASSED_THROUGH else name for name in names])


def _places(schema: pa.Schema, shape: Shape, report: FileReport) -> Places:
    """Match the fields to columns, and note them in the report."""
    indexes = [index for index, name in enumerate(schema.names) if name not in PASSED_THROUGH]
    names = [schema.field(index).name for index in indexes]
    op_at = shape.op_position(names, starts_with_ops=False)
    slots = shape.match(names, op_at)
    report.source_names.update(zip(slots, names, strict=True))
    named = {name: index for name, index in zip(slots, indexes, strict=True) if name}
    stated = {name: stated_type(schema.field(index)) for name, index in named.items()}
    wide = {
        name: index
        for name, index in named.items()
        if pa.types.is_decimal(schema.field(index).type) and stated[name] == pa.string()
    }
    change_batches.record_columns(report, stated | dict.fromkeys(wide))  # for these, the values say what type will do
    columns = {name: index for name, index in named.items() if name in shape.columns}
    return Places(None if op_at is None else indexes[op_at], columns, wide)


def _digits(decimals: pa.Array, so_far: Digits | None) -> Digits:
    """Return the most digits that these numbers and the earlier ones have."""
    parts = pc.extract_regex(rendering.as_text(decimals), r"^-?0*(?P<whole>\d*)\.?(?P<fraction>\d*?)0*$")
    whole, scale = (pc.max(pc.binary_length(part)).as_py() or 0 for part in parts.flatten())
    if so_far:
        whole, scale = max(whole, so_far.whole), max(scale, so_far.scale)
    return Digits(whole, scale, min(max(decimals.type.scale, 0), UNBOUNDED_DECIMAL.scale))


def _changes(batch: pa.RecordBatch, places: Places, shape: Shape, report: FileReport, op: str) -> pa.RecordBatch:
    names = batch.schema.names
    given, fields = change_batches.take_unchanged(shape, {name: batch[index] for name, index in places.columns.items()})
    if "_cdc_position" in names:
        fields["_cdc_position"] = rendering.as_text(batch["_cdc_position"])
    lines = batch["_cdc_line"] if "_cdc_line" in names else pa.array(np.arange(len(batch)) + report.rows + 1)
    columns = {name: values.convert(array, shape.columns[name].type, shape.settings) for name, array in given.items()}
    limits.note(columns, report)
    return change_batches.assemble(
        shape,
        report,
        ops=pa.repeat(op, len(batch)) if places.op is None else rendering.as_text(batch[places.op]),
        lines=lines.cast(pa.int64()),
        columns=columns,
        raw=lambda rows: as_json(batch.take(rows)),
        fields=fields,
    )


def as_json(batch: pa.RecordBatch) -> list[str]:
    """Return each row as a JSON object, without its nulls."""
    rows: list[list[str]] = [[] for _ in range(len(batch))]
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if name not in PASSED_THROUGH:
            for members, text in zip(rows, rendering.as_json(column), strict=True):
                if text is not None:
                    members.append(f"{json.dumps(name, ensure_ascii=False)}:{text}")
    return ["{" + ",".join(members) + "}" for members in rows]
