"""A table's metadata at one moment: its snapshots, lineage, columns and properties."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

from pyiceberg.table import Table as IcebergTable

from lakehouse.config.types import Partition, canonical_type

# Our keys in snapshot summaries and table properties.
PREFIX = "lakehouse."


@dataclass(frozen=True)
class Snapshot:
    id: int
    parent_id: int | None
    committed_at: datetime
    operation: str
    schema_id: int | None
    summary: Mapping[str, str]

    def fact(self, key: str) -> str | None:
        """What we recorded with this commit. Other writers' snapshots have no facts."""
        return self.summary.get(PREFIX + key)

    def count(self, key: str) -> int:
        return int(self.summary.get(key, 0))

    @property
    def keeps_rows(self) -> bool:
        """Compaction moves rows between files and changes none."""
        return self.operation == "replace"


@dataclass(frozen=True)
class StoredTable:
    name: str
    iceberg: IcebergTable

    @cached_property
    def snapshots(self) -> dict[int, Snapshot]:
        """All that have not expired, oldest first."""
        return {
            s.snapshot_id: Snapshot(
                s.snapshot_id,
                s.parent_snapshot_id,
                datetime.fromtimestamp(s.timestamp_ms / 1000, UTC),
                s.summary.operation.value if s.summary else "",
                s.schema_id,
                s.summary.additional_properties if s.summary else {},
            )
            for s in sorted(self.iceberg.metadata.snapshots, key=lambda s: s.sequence_number or 0)
        }

    @property
    def current_id(self) -> int | None:
        return self.iceberg.metadata.current_snapshot_id

    @property
    def current(self) -> Snapshot | None:
        return next(self.lineage(), None)

    def lineage(self, start: int | None = None) -> Iterator[Snapshot]:
        """A snapshot, by default the current one, and then its ancestors as far as they have not expired."""
        at = start or self.current_id
        while at is not None and at in self.snapshots:
            yield self.snapshots[at]
            at = self.snapshots[at].parent_id

    def has_rows_of(self, snapshot_id: int | None) -> bool:
        """Whether nothing but compaction happened since that snapshot."""
        for snapshot in self.lineage():
            if snapshot.id == snapshot_id or not snapshot.keeps_rows:
                return snapshot.id == snapshot_id
        return snapshot_id is None and self.current is None

    def total(self, what: str) -> int:
        return self.current.count(f"total-{what}") if self.current else 0

    def refs(self, kind: str) -> dict[str, int]:
        """The snapshot of each `tag`, or of each `branch` but main."""
        refs = self.iceberg.metadata.refs.items()
        return {name: ref.snapshot_id for name, ref in refs if ref.snapshot_ref_type == kind and name != "main"}

    @property
    def properties(self) -> Mapping[str, str]:
        return self.iceberg.metadata.properties

    def fact(self, key: str) -> str | None:
        return self.properties.get(PREFIX + key)

    @cached_property
    def columns(self) -> dict[str, str]:
        columns = {}
        for field in self.iceberg.schema().fields:
            try:
                columns[field.name] = canonical_type(str(field.field_type))
            except ValueError:  # an adopted table may have nested columns
                columns[field.name] = str(field.field_type)
        return columns

    @property
    def partitions(self) -> list[Partition]:
        partitions = []
        for field in self.iceberg.spec().fields:
            transform, _, width = str(field.transform).rstrip("]").partition("[")
            if transform != "void":
                column = self.iceberg.schema().find_column_name(field.source_id) or ""
                partitions.append(Partition(column, transform, int(width) if width else None))
        return partitions
