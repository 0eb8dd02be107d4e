"""A table's files as its manifests list them, so that a question about its rows may need no Spark job.

`data_files` gives their statistics. `plan_files` and `schema` give what `iceberg/arrow/` needs to read them.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from threading import Lock
from typing import IO, Any, cast

import numpy as np
import pyarrow as pa
from cachetools import LRUCache, cached
from pyiceberg.conversions import from_bytes
from pyiceberg.io import FileIO
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat, ManifestContent, ManifestEntry, ManifestFile
from pyiceberg.table.snapshots import Snapshot as IcebergSnapshot
from pyiceberg.types import NestedField

from lakehouse.aws import clients
from lakehouse.config import Config
from lakehouse.iceberg.arrow import file_reader
from lakehouse.iceberg.arrow.bounds import Bounds
from lakehouse.iceberg.arrow.file_reader import PATH_ID, PlannedFile
from lakehouse.iceberg.arrow.file_store import FileStore, Opener
from lakehouse.iceberg.snapshots import StoredTable, arrow_fields

NAME_MAPPING = "schema.name-mapping.default"
"""Iceberg sets this on a table that has taken in files without field ids."""

KEPT_ENTRIES = 20_000
KEPT_MANIFEST_LISTS = 1024


def store(config: Config) -> FileStore:
    """Return how tasks reach files. That is with plain AWS credentials, whatever the catalog gives Spark."""
    return FileStore(clients.address(config, "s3") if config.uses_aws else None)


def opener(stored: StoredTable) -> Opener:
    """Return how the driver reaches a table's files, on any catalog."""
    return lambda url: cast(IO[bytes], stored.iceberg.io.new_input(url).open())


def schema(stored: StoredTable, columns: Iterable[str] | None = None) -> pa.Schema:
    """Return some of the table's columns, or all, with their field ids."""
    fields = arrow_fields(stored.iceberg.schema())
    return pa.schema([fields[name] for name in (fields if columns is None else columns)])


def fields_of(stored: StoredTable) -> dict[str, NestedField]:
    return {field.name: field for field in stored.iceberg.schema().fields}


def entries(stored: StoredTable, snapshot_id: int | None = None) -> list[ManifestEntry]:
    """Return the data files and delete files of a snapshot, by default the current one."""
    io, snapshot = stored.iceberg.io, stored.iceberg.snapshot_by_id(snapshot_id or stored.current_id or 0)
    manifests = manifests_of(io, snapshot) if snapshot else []
    return [entry for one in manifests for entry in entries_of(io, one)]


def is_readable(stored: StoredTable) -> bool:
    """Whether Arrow reads the table's rows as Spark does: Parquet with field ids, and no equality deletes."""
    files = (entry.data_file for entry in entries(stored))
    return (
        stored.iceberg.metadata.format_version <= 2
        and NAME_MAPPING not in stored.properties
        and not any(key.startswith("encrypt") for key in stored.properties)
        and all(f.file_format == FileFormat.PARQUET and f.content != DataFileContent.EQUALITY_DELETES for f in files)
    )


def plan_files(stored: StoredTable, bounded: Sequence[str]) -> list[PlannedFile]:
    """Return a readable table's data files, each with its position deletes and the bounds of some columns."""
    listed, fields = entries(stored), fields_of(stored)
    deletes = defaultdict[object, list[ManifestEntry]](list)
    for entry in listed:
        if entry.data_file.content == DataFileContent.POSITION_DELETES:
            deletes[deletes_from(entry.data_file) or _partition(entry.data_file)].append(entry)

    def described(data: ManifestEntry) -> PlannedFile:
        file, since = data.data_file, data.sequence_number or 0
        own, shared = (
            [one.data_file.file_path for one in deletes.get(scope, ()) if (one.sequence_number or 0) >= since]
            for scope in (file.file_path, _partition(file))
        )
        return PlannedFile(file.file_path, *_partition(file), FileStatistics(file, fields).by_id(bounded), own, shared)

    return [described(entry) for entry in listed if entry.data_file.content == DataFileContent.DATA]


def read_file(stored: StoredTable, url: str, columns: Iterable[str]) -> pa.Table:
    """Return all rows of one of the table's data files, deleted or not."""
    return file_reader.read(opener(stored), url, schema(stored, columns))


def read_live(stored: StoredTable, columns: Sequence[str]) -> pa.Table:
    """Return some columns of a readable table's rows."""
    parts = [schema(stored, columns).empty_table()]
    for file in plan_files(stored, ()):
        rows = read_file(stored, file.url, columns)
        dead = file_reader.deleted_positions(opener(stored), file, [*file.own_deletes, *file.shared_deletes])
        parts.append(rows.take(np.delete(np.arange(len(rows)), dead)) if len(dead) else rows)
    return pa.concat_tables(parts)


def deletes_from(file: DataFile) -> str | None:
    """Return the data file of a position-delete file that has only one."""
    least, greatest = ((known or {}).get(PATH_ID) for known in (file.lower_bounds, file.upper_bounds))
    return least.decode() if least and least == greatest and file.content == DataFileContent.POSITION_DELETES else None


def _partition(file: DataFile) -> tuple[int, tuple[Any, ...]]:
    return file.spec_id, tuple(file.partition[place] for place in range(len(file.partition)))


@dataclass(frozen=True)
class FileStatistics:
    """Asks a manifest's record of a file by column name. Where it does not say, the answer rules nothing out."""

    file: DataFile
    fields: Mapping[str, NestedField]

    @property
    def rows(self) -> int:
        return self.file.record_count

    def may_have_nulls(self, column: str) -> bool:
        return self._nulls(column) != 0

    def may_have_values(self, column: str) -> bool:
        return self._nulls(column) != self.rows

    def bounds(self, column: str) -> tuple[Any, Any] | None:
        """Return two values between which the column's lie, if they are known."""
        if not (field := self.fields.get(column)):
            return None
        found = [(bounds or {}).get(field.field_id) for bounds in (self.file.lower_bounds, self.file.upper_bounds)]
        if found[0] is None or found[1] is None or str(field.field_type) in ("float", "double"):  # NaN is in no bounds
            return None
        return from_bytes(field.field_type, found[0]), from_bytes(field.field_type, found[1])  # type: ignore[arg-type]

    def by_id(self, columns: Iterable[str]) -> Bounds:
        """Return the `bounds` of these columns as a Parquet footer has them, with text as bytes."""
        known = ((self.fields[name].field_id, pair) for name in columns if (pair := self.bounds(name)))
        return {n: (low.encode(), high.encode()) if isinstance(low, str) else (low, high) for n, (low, high) in known}

    def has_only(self, column: str, value: object) -> bool:
        return not self.may_have_nulls(column) and self.bounds(column) == (value, value)

    def _nulls(self, column: str) -> int | None:
        if not (field := self.fields.get(column)):
            return None
        return (self.file.null_value_counts or {}).get(field.field_id)


def data_files(stored: StoredTable) -> Iterator[FileStatistics]:
    """Yield the data files of the table's current snapshot."""
    io, current, fields = stored.iceberg.io, stored.iceberg.current_snapshot(), fields_of(stored)
    for one in manifests_of(io, current) if current else ():
        if one.content == ManifestContent.DATA:
            yield from (FileStatistics(entry.data_file, fields) for entry in entries_of(io, one))


# Iceberg never changes a file, and each snapshot shares most of its manifests with the one before.
_lists = LRUCache[str, list[ManifestFile]](KEPT_MANIFEST_LISTS)
_entries = LRUCache[str, list[ManifestEntry]](KEPT_ENTRIES, getsizeof=lambda entries: len(entries) + 1)
_lock = Lock()


@cached(_lists, key=lambda io, snapshot: snapshot.manifest_list, lock=_lock)
def manifests_of(io: FileIO, snapshot: IcebergSnapshot) -> list[ManifestFile]:
    return snapshot.manifests(io)


@cached(_entries, key=lambda io, manifest: manifest.manifest_path, lock=_lock)
def entries_of(io: FileIO, manifest: ManifestFile) -> list[ManifestEntry]:
    """Return the manifest's live files."""
    return manifest.fetch_manifest_entry(io)


def remember_manifests(location: str, manifests: list[ManifestFile]) -> None:
    """Spare this process reading a manifest list that it has written."""
    with _lock:
        _lists[location] = manifests


def remember_entries(location: str, live: list[ManifestEntry]) -> None:
    """Spare this process reading a manifest that it has written, unless that is too large to keep."""
    with _lock, suppress(ValueError):
        _entries[location] = live
