"""The one reader of a table's Parquet files. It matches columns by field id, and gives today's names and types."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lakehouse.columns.column_types import widens
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.arrow.bounds import FIELD_ID, Bounds, field_id, from_footer
from lakehouse.iceberg.arrow.file_store import Opener

Positions = npt.NDArray[np.int64]
NO_POSITIONS: Positions = np.empty(0, np.int64)
PATH_ID, POSITION_ID = 2147483546, 2147483545
POSITION_DELETES = pa.schema(
    [
        pa.field("file_path", pa.string(), False, {FIELD_ID: str(PATH_ID)}),
        pa.field("pos", pa.int64(), False, {FIELD_ID: str(POSITION_ID)}),
    ]
)
# A text column that takes fewer bytes for each row has few distinct values, and is quicker to read as their numbers.
DICTIONARY_BYTES = 2.5


class PlannedFile(NamedTuple):
    """What a task needs to read a data file, with the delete files that apply to it. It imports no PyIceberg."""

    url: str
    """Exactly as its manifest spells it, which is how delete files name it."""
    spec_id: int
    partition: tuple[Any, ...]
    bounds: Bounds
    own_deletes: Sequence[str]
    """The position-delete files that are for this file alone."""
    shared_deletes: Sequence[str]
    """Those that are for its whole partition."""


def read(opener: Opener, url: str, schema: pa.Schema, positions: npt.ArrayLike | None = None) -> pa.Table:
    """Return a file's rows, or those at `positions` in that order. The schema's fields must have Iceberg's ids."""
    with opened(opener, url) as file:
        return file.read(schema) if positions is None else file.take(schema, np.asarray(positions, np.int64))


def deleted_positions(opener: Opener, file: PlannedFile, deletes: Sequence[str]) -> Positions:
    """Return the sorted positions that these delete files remove from a data file."""
    found = [NO_POSITIONS]
    for url in deletes:
        if url in file.own_deletes:
            rows = read(opener, url, POSITION_DELETES.remove(0))
        else:
            rows = read(opener, url, POSITION_DELETES).filter(pc.field("file_path") == file.url)
        found.append(rows["pos"].to_numpy())
    return found[1] if len(found) == 2 else np.unique(np.concatenate(found))  # Iceberg's delete files are sorted


@contextmanager
def opened(opener: Opener, url: str) -> Iterator[FileReader]:
    with opener(url) as stream:
        yield FileReader(stream, url)


class FileReader:
    """One open file. A column that it lacks is read as nulls."""

    def __init__(self, stream: IO[bytes], url: str) -> None:
        file = pq.ParquetFile(stream)
        self._stream, self._file, self._footer = stream, file, file.metadata
        self._fields = {field_id(field): field for field in file.schema_arrow}
        if None in self._fields:
            raise LakehouseError(f"{url} has no field ids. Compact its table, so that the file is written anew.")
        leaves = (self._footer.schema.column(place) for place in range(self._footer.num_columns))
        self._places = {leaf.name: place for place, leaf in enumerate(leaves) if leaf.path == leaf.name}
        self.groups = range(self._footer.num_row_groups)
        self.starts: Positions = np.cumsum([0, *(self._footer.row_group(group).num_rows for group in self.groups)])
        """The position of each row group's first row, and last the number of rows."""

    def read(self, schema: pa.Schema, groups: Sequence[int] | None = None) -> pa.Table:
        """Return the rows of some row groups, or of all."""
        return self._projected(self._read(schema, self.groups if groups is None else groups), schema)

    def take(self, schema: pa.Schema, positions: Positions) -> pa.Table:
        """Return the rows at these positions, in their order. Only the row groups that hold one are read."""
        order = np.argsort(positions, kind="stable")
        parts = np.split(positions[order], np.searchsorted(positions[order], self.starts[1:-1]))
        taken = [
            self._projected(self._read(schema, [group], is_sampled=True), schema, part - self.starts[group])
            for group, part in enumerate(parts)
            if len(part)
        ]
        rows = pa.concat_tables([schema.empty_table(), *taken])
        return rows if not schema or np.all(np.diff(order) > 0) else rows.take(np.argsort(order))

    def bounds(self, schema: pa.Schema, group: int) -> Bounds:
        """Return what the footer says of these columns in a row group."""
        found = {}
        for wanted in schema:
            stored = self._fields.get(number := field_id(wanted))
            if number and stored and (stored.type == wanted.type or widens(stored.type, wanted.type)):
                known = self._footer.row_group(group).column(self._places[stored.name]).statistics
                if known and known.has_min_max:
                    found[number] = from_footer(known.min_raw, wanted.type), from_footer(known.max_raw, wanted.type)
        return found

    def _read(self, schema: pa.Schema, groups: Sequence[int], is_sampled: bool = False) -> pa.Table:
        fields = {field.name: field for wanted in schema if (field := self._fields.get(field_id(wanted)))}
        coded = [name for name, field in fields.items() if is_sampled and self._is_repetitive(field, groups[0])]
        file = pq.ParquetFile(self._stream, metadata=self._footer, read_dictionary=coded) if coded else self._file
        return file.read_row_groups(groups, list(fields), use_threads=False)

    def _is_repetitive(self, field: pa.Field, group: int) -> bool:
        if not pa.types.is_string(field.type):
            return False
        chunk = self._footer.row_group(group).column(self._places[field.name])
        return bool(chunk.total_uncompressed_size < DICTIONARY_BYTES * chunk.num_values)

    def _projected(self, rows: pa.Table, schema: pa.Schema, offsets: Positions | None = None) -> pa.Table:
        columns = []
        for wanted in schema:
            if stored := self._fields.get(field_id(wanted)):
                values = rows[stored.name] if offsets is None else rows[stored.name].take(offsets)
                if values.type != wanted.type or pa.types.is_nested(wanted.type):
                    chunks = [_as_type(chunk, stored.type, wanted.type) for chunk in values.chunks]
                    values = pa.chunked_array(chunks, wanted.type)
                columns.append(values)
            else:
                columns.append(pa.nulls(len(rows if offsets is None else offsets), wanted.type))
        return pa.Table.from_arrays(columns, schema=schema)


def _as_type(values: pa.Array, stored: pa.DataType, wanted: pa.DataType) -> pa.Array:
    """Return a file's values in today's type. A struct's members go by their ids, at any depth."""
    if not pa.types.is_nested(wanted):
        return values.cast(wanted)
    values = pa.concat_arrays([values]) if values.offset else values
    nulls = values.is_null() if values.null_count else None
    if pa.types.is_struct(wanted):
        places = {field_id(member): place for place, member in enumerate(stored)}
        members = [
            pa.nulls(len(values), member.type)
            if (place := places.get(field_id(member))) is None
            else _as_type(values.field(place), stored.field(place).type, member.type)
            for member in wanted
        ]
        return pa.StructArray.from_arrays(members, fields=list(wanted), mask=nulls)
    offsets = values.offsets.cast(pa.int32())
    if pa.types.is_map(wanted):
        keys = _as_type(values.keys, stored.key_type, wanted.key_type)
        items = _as_type(values.items, stored.item_type, wanted.item_type)
        return pa.MapArray.from_arrays(offsets, keys, items, wanted, mask=nulls)
    elements = _as_type(values.values, stored.value_type, wanted.value_type)
    return pa.ListArray.from_arrays(offsets, elements, wanted, mask=nulls)
