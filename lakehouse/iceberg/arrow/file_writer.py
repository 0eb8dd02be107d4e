"""Write Arrow rows as a table's data files and position-delete files. They count for nothing until committed."""

import os
import uuid
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lakehouse.iceberg.arrow.bounds import KeyRanges, as_counts
from lakehouse.iceberg.arrow.file_reader import POSITION_DELETES, PlannedFile, Positions
from lakehouse.iceberg.arrow.file_store import FileStore

# A row group is the least that a reader can skip to, so small ones make a few keys quick to find.
ROW_GROUP_ROWS, ROW_GROUP_BYTES = 128 * 1024, 32 * 2**20
BUFFER_BYTES = 128 * 2**20
FILE_BYTES = 1024 * 2**20
"""Before compression."""
MAX_OPEN_FILES = 256
Values = tuple[Any, ...]
"""A partition's, as Iceberg stores them: dates and times are counts since 1970."""


class PartitionField(NamedTuple):
    column: str
    transform: str
    width: int | None


class WrittenFile(NamedTuple):
    url: str
    size: int
    partition: Values
    footer: pq.FileMetaData
    deletes_from: PlannedFile | None = None
    """For a position-delete file, its data file. It takes the place of that file's `own_deletes`."""


class Output(NamedTuple):
    """The files of one commit."""

    files: Sequence[WrittenFile] = ()
    keys: KeyRanges | None = None
    """The keys that they were written for. With None, any other write to the table is in conflict with them."""
    removed: Collection[str] = ()
    """The table's files that they take the place of."""
    tolerates_appends: bool = False
    """Whether they concern only the rows of those files, so that a rival is in their way only if it deletes any."""


@dataclass(frozen=True)
class Destination:
    store: FileStore
    folder: str
    schema: pa.Schema
    """With Iceberg's field ids."""
    partitions: Sequence[PartitionField]
    distinct_columns: Sequence[str] = ()
    """A dictionary of values that never repeat only slows writing and reading."""


class FileWriter:
    """Takes rows in any order, and keeps at most `BUFFER_BYTES` of them in memory.

    Rows that are scattered over more than `MAX_OPEN_FILES` partitions make many small files.
    """

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._open: dict[Values, _File] = {}
        self._written: list[WrittenFile] = []
        self.partitions: set[Values] = set()

    def write(self, rows: pa.Table, partition: Values | None = None) -> None:
        """Add rows that have the destination's columns. `partition` spares the search, if all are of one."""
        parts = _by_partition(rows, self._destination.partitions) if partition is None else [(partition, rows)]
        for values, part in parts:
            if values not in self._open:
                if len(self._open) >= MAX_OPEN_FILES:
                    self._written.append(self._open.pop(next(iter(self._open))).close())
                self._open[values] = _File(self._destination, values)
                self.partitions.add(values)
            self._open[values].add(part)
            if self._open[values].total_bytes >= FILE_BYTES:
                self._written.append(self._open.pop(values).close())
        if sum(file.waiting_bytes for file in self._open.values()) > BUFFER_BYTES:
            for file in self._open.values():
                file.flush()

    def close(self) -> list[WrittenFile]:
        while self._open:
            self._written.append(self._open.popitem()[1].close())
        return self._written

    def abandon(self) -> list[WrittenFile]:
        """Remove the unfinished files, and return those that were finished."""
        while self._open:
            self._open.popitem()[1].abandon()
        return self._written


def write_clustered(destination: Destination, tables: Iterable[pa.Table]) -> list[WrittenFile]:
    """Write rows that come all at once, or one partition after another, with one file open at a time."""
    writer, current = FileWriter(destination), None
    for rows in tables:
        for values, part in _by_partition(conformed(rows, destination.schema), destination.partitions):
            if values != current:
                writer.close()
            current = values
            for start in range(0, len(part), ROW_GROUP_ROWS):
                writer.write(part.slice(start, ROW_GROUP_ROWS), values)
    return writer.close()


def write_deletes(destination: Destination, data: PlannedFile, positions: Positions) -> WrittenFile:
    """Write a position-delete file for one data file. The positions must be sorted."""
    paths = pa.DictionaryArray.from_arrays(np.zeros(len(positions), np.int32), [data.url])
    schema = POSITION_DELETES.set(0, POSITION_DELETES.field(0).with_type(paths.type))
    file = _File(replace(destination, schema=schema, distinct_columns=["pos"]), data.partition, "-deletes")
    file.add(pa.table([paths, positions], schema=schema))
    return file.close()._replace(deletes_from=data)


def conformed(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return the rows in the schema's columns and types. Names match in any case, and a missing column is null."""
    given = {name.lower(): name for name in rows.column_names}
    columns = [
        rows[name].cast(field.type) if (name := given.get(field.name.lower())) else pa.nulls(len(rows), field.type)
        for field in schema
    ]
    return pa.Table.from_arrays(columns, schema=schema)


class _File:
    def __init__(self, destination: Destination, partition: Values, suffix: str = "") -> None:
        self._destination, self._partition = destination, partition
        self._url = f"{destination.folder}/{uuid.uuid4()}{suffix}.parquet"
        self._draft = destination.store.draft(self._url)
        self._writer: pq.ParquetWriter | None = None
        self._waiting: list[pa.Table] = []
        self.waiting_bytes = self.total_bytes = 0

    def add(self, rows: pa.Table) -> None:
        self._waiting.append(rows)
        size = rows.nbytes
        self.waiting_bytes += size
        self.total_bytes += size
        if self.waiting_bytes >= ROW_GROUP_BYTES or sum(map(len, self._waiting)) >= ROW_GROUP_ROWS:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            rows = pa.concat_tables(self._waiting)
            self._writer = self._writer or self._start()
            self._writer.write_table(rows, row_group_size=len(rows))
            self._waiting, self.waiting_bytes = [], 0

    def close(self) -> WrittenFile:
        self.flush()
        assert self._writer
        self._writer.close()
        written = WrittenFile(self._url, os.path.getsize(self._draft), self._partition, self._writer.writer.metadata)
        self._destination.store.save(self._draft, self._url)
        return written

    def abandon(self) -> None:
        if self._writer:
            self._writer.close()
            os.remove(self._draft)

    def _start(self) -> pq.ParquetWriter:
        destination = self._destination
        return pq.ParquetWriter(
            self._draft,
            destination.schema,
            compression="zstd",
            compression_level=1,
            use_dictionary=[name for name in destination.schema.names if name not in destination.distinct_columns],
            dictionary_pagesize_limit=64 * 1024,
            write_batch_size=8192,
            data_page_version="1.0",  # Iceberg's vectorized reader refuses the booleans of version 2
            store_decimal_as_integer=True,
            store_schema=False,
        )


def _by_partition(rows: pa.Table, fields: Sequence[PartitionField]) -> Iterator[tuple[Values, pa.Table]]:
    """Yield each partition's rows, in the order in which they came."""
    if not (fields and len(rows)):
        yield from [((), rows)] if len(rows) else ()
        return
    values = [_transformed(rows[field.column].combine_chunks(), field) for field in fields]
    groups = np.zeros(len(rows), np.int64)
    for column in values:
        encoded = column.dictionary_encode(null_encoding="encode")
        groups = pa.array(groups * len(encoded.dictionary) + encoded.indices.to_numpy()).dictionary_encode().indices
        groups = groups.to_numpy().astype(np.int64)
    counts = np.bincount(groups)
    order = np.argsort(groups.astype(np.min_scalar_type(len(counts))), kind="stable")  # small numbers sort by radix
    clustered = rows.take(order) if len(counts) > 1 else rows
    for start, count in zip(counts.cumsum() - counts, counts, strict=True):
        yield tuple(column[order[start]].as_py() for column in values), clustered.slice(start, count)


def _transformed(values: pa.Array, field: PartitionField) -> pa.Array:
    if field.transform == "day" and pa.types.is_timestamp(values.type):
        # pyiceberg-core puts the last second of a day before 1970 into the next.
        values = pc.floor_temporal(values.cast(pa.timestamp("us")), unit="day").cast(pa.date32())
    elif field.transform != "identity":
        from pyiceberg_core import transform

        values = getattr(transform, field.transform)(values, *([field.width] if field.width else []))
    return as_counts(values)
