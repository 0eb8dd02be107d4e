"""Read chosen rows of Iceberg's Parquet files on the driver, with columns matched by field id."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from pyiceberg.io.pyarrow import schema_to_pyarrow
from pyiceberg.schema import Schema
from pyiceberg.types import NestedField

from lakehouse.column_types import widens
from lakehouse.iceberg.row_changes_files import THREADS, Files, NeedsSparkError, Selection

SIGN = "_cdc_sign"
MAX_BYTES = 64 * 2**20
FIELD_ID = b"PARQUET:field_id"
# A text column that takes fewer bytes for each row has few distinct values, and is quicker to read as their numbers.
DICTIONARY_BYTES = 2.5


class Column(NamedTuple):
    field: NestedField
    kind: pa.DataType
    may_be_absent: bool
    """Whether a file without it has nulls. That of an identity partition has its value in the manifest."""


class _Opened(NamedTuple):
    path: str
    footer: Any
    names: list[str | None]
    """What the file calls each wanted column."""
    as_dictionary: list[str]


def read(files: Files, selections: Sequence[Selection], columns: Sequence[Column]) -> pa.Table:
    """Return the selected rows, each with its sign. Only the row groups that hold one are read."""
    schema = pa.schema([*((column.field.name, column.kind) for column in columns), (SIGN, pa.int32())])
    by_path = defaultdict(list)
    for selection in selections:
        if len(selection.positions):
            by_path[selection.path].append(selection)
    sizes: list[int] = []

    def read_group(task: tuple[_Opened, int, Any, Any]) -> pa.Table:
        file, group, offsets, signs = task
        with files.open(file.path) as stream:
            reader = parquet.ParquetFile(stream, metadata=file.footer, read_dictionary=file.as_dictionary)
            rows = reader.read_row_group(group, list(filter(None, file.names)), use_threads=False)
        taken = [
            rows[name].take(offsets).cast(column.kind) if name else pa.nulls(len(offsets), column.kind)
            for name, column in zip(file.names, columns, strict=True)
        ]
        found = pa.table([*taken, signs], schema=schema)
        sizes.append(found.nbytes)
        if sum(sizes) > MAX_BYTES:
            raise NeedsSparkError(f"the changed rows take more than {MAX_BYTES // 2**20} MB")
        return found

    with ThreadPoolExecutor(THREADS) as pool:
        opened = pool.map(lambda path: _open(files, path, columns), by_path)
        tasks = [task for file in opened for task in _by_row_group(file, by_path[file.path])]
        return pa.concat_tables([schema.empty_table(), *pool.map(read_group, tasks)]).combine_chunks()


def _by_row_group(file: _Opened, selections: list[Selection]) -> Iterator[tuple[_Opened, int, Any, Any]]:
    positions = np.concatenate([one.positions for one in selections])
    signs = np.concatenate([np.full(len(one.positions), one.sign, np.int32) for one in selections])
    starts = np.cumsum([0, *(file.footer.row_group(i).num_rows for i in range(file.footer.num_row_groups))])
    groups = np.searchsorted(starts, positions, side="right") - 1
    for group in np.unique(groups):
        yield file, int(group), positions[groups == group] - starts[group], signs[groups == group]


def _open(files: Files, path: str, columns: Sequence[Column]) -> _Opened:
    with files.open(path) as stream:
        reader = parquet.ParquetFile(stream)
        footer, by_id = reader.metadata, {_id(field): field for field in reader.schema_arrow}
    if None in by_id:
        raise NeedsSparkError("a data file has no field ids")
    fields = [by_id.get(column.field.field_id) for column in columns]
    for field, column in zip(fields, columns, strict=True):
        if not (column.may_be_absent if field is None else _fits(field, column)):
            raise NeedsSparkError(f"a data file has the column {column.field.name} in another form")
    texts = {field.name for field in fields if field is not None and _is_text(field.type)}
    chunks = (footer.row_group(0).column(index) for index in range(footer.num_columns))
    as_dictionary = [
        chunk.path_in_schema
        for chunk in chunks
        if chunk.path_in_schema in texts and chunk.total_uncompressed_size < DICTIONARY_BYTES * chunk.num_values
    ]
    return _Opened(path, footer, [None if field is None else field.name for field in fields], as_dictionary)


def _fits(field: pa.Field, column: Column) -> bool:
    """Whether a cast gives the values that Iceberg reads."""
    if pa.types.is_nested(column.kind):
        return _outline(field) == _outline(schema_to_pyarrow(Schema(column.field)).field(0))
    return _plain(field.type) == column.kind or widens(field.type, column.kind)


def _outline(field: pa.Field) -> object:
    """Return what must agree in two nested columns: every id, every struct member's name, and every leaf's type."""
    kind = field.type
    if pa.types.is_struct(kind):
        return _id(field), [(member.name, _outline(member)) for member in kind]
    if pa.types.is_map(kind):
        return _id(field), _outline(kind.key_field), _outline(kind.item_field)
    return _id(field), _outline(kind.value_field) if pa.types.is_nested(kind) else _plain(kind)


def _plain(kind: pa.DataType) -> pa.DataType:
    if _is_text(kind):
        return pa.string()
    return pa.binary() if pa.types.is_large_binary(kind) else kind


def _is_text(kind: pa.DataType) -> bool:
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _id(field: pa.Field) -> int | None:
    found = (field.metadata or {}).get(FIELD_ID)
    return None if found is None else int(found)
