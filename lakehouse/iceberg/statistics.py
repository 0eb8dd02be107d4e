"""What a table's manifests say of its data files, so that a question about their rows may need no Spark job."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from threading import Lock
from typing import Any

from cachetools import LRUCache, cached
from pyiceberg.conversions import from_bytes
from pyiceberg.io import FileIO
from pyiceberg.manifest import DataFile, ManifestContent, ManifestEntry, ManifestFile
from pyiceberg.table.snapshots import Snapshot as IcebergSnapshot
from pyiceberg.types import NestedField

from lakehouse.iceberg.snapshots import StoredTable

KEPT_ENTRIES = 20_000
KEPT_MANIFEST_LISTS = 64


@dataclass(frozen=True)
class FileStatistics:
    """Where the manifest does not say, each answer is the one that rules nothing out."""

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

    def has_only(self, column: str, value: object) -> bool:
        return not self.may_have_nulls(column) and self.bounds(column) == (value, value)

    def _nulls(self, column: str) -> int | None:
        if not (field := self.fields.get(column)):
            return None
        return (self.file.null_value_counts or {}).get(field.field_id)


def data_files(stored: StoredTable) -> Iterator[FileStatistics]:
    """Yield the data files of the table's current snapshot."""
    io, current = stored.iceberg.io, stored.iceberg.current_snapshot()
    fields = {field.name: field for field in stored.iceberg.schema().fields}
    for manifest in manifests_of(io, current) if current else ():
        if manifest.content == ManifestContent.DATA:
            yield from (FileStatistics(entry.data_file, fields) for entry in entries_of(io, manifest))


# Iceberg never changes a file, and each snapshot shares most of its manifests with the one before.
@cached(LRUCache(KEPT_MANIFEST_LISTS), key=lambda io, snapshot: snapshot.manifest_list, lock=Lock())
def manifests_of(io: FileIO, snapshot: IcebergSnapshot) -> list[ManifestFile]:
    return snapshot.manifests(io)


@cached(
    LRUCache(KEPT_ENTRIES, getsizeof=lambda entries: len(entries) + 1),
    key=lambda io, manifest: manifest.manifest_path,
    lock=Lock(),
)
def entries_of(io: FileIO, manifest: ManifestFile) -> list[ManifestEntry]:
    """Return the manifest's live files."""
    return manifest.fetch_manifest_entry(io)
