"""A table's metadata at one moment: its snapshots, lineage, columns and recorded state."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from threading import Lock

import pyarrow as pa
from cachetools import LRUCache, cached
from pyiceberg.schema import Schema
from pyiceberg.table import Table as IcebergTable
from pyiceberg.table.snapshots import Snapshot as IcebergSnapshot
from pyiceberg.table.sorting import SortDirection
from pyiceberg.types import IcebergType, ListType, MapType, NestedField, StructType

from lakehouse.columns import column_types
from lakehouse.config.table import Partition
from lakehouse.iceberg.arrow.bounds import FIELD_ID
from lakehouse.model import FORMAT, Commit, Role, TableState

KEPT_SNAPSHOTS, KEPT_SCHEMAS = 30_000, 2_000


@dataclass(frozen=True)
class Snapshot:
    id: int
    parent_id: int | None
    sequence_number: int
    committed_at: datetime
    operation: str
    schema_id: int | None
    summary: Mapping[str, str]

    @cached_property
    def commit(self) -> Commit:
        return Commit.read(self.summary)

    def count(self, key: str) -> int:
        return int(self.summary.get(key, 0))

    @property
    def keeps_rows(self) -> bool:
        """Compaction moves rows between files and changes none."""
        return self.operation == "replace"


# Each version of a table shares most snapshots with the one before, and reading a summary takes long.
@cached(LRUCache(KEPT_SNAPSHOTS), key=lambda one: (one.manifest_list, one.parent_snapshot_id), lock=Lock())
def _snapshot(one: IcebergSnapshot) -> Snapshot:
    return Snapshot(
        one.snapshot_id,
        one.parent_snapshot_id,
        one.sequence_number or 0,
        datetime.fromtimestamp(one.timestamp_ms / 1000, UTC),
        one.summary.operation.value if one.summary else "",
        one.schema_id,
        one.summary.additional_properties if one.summary else {},
    )


@dataclass(frozen=True)
class StoredTable:
    """An Iceberg table as it was when it was loaded. It never changes."""

    name: str
    iceberg: IcebergTable

    @cached_property
    def snapshots(self) -> dict[int, Snapshot]:
        """All that have not expired, oldest first."""
        ordered = sorted(self.iceberg.metadata.snapshots, key=lambda one: one.sequence_number or 0)
        return {one.snapshot_id: _snapshot(one) for one in ordered}

    @property
    def uuid(self) -> str:
        return str(self.iceberg.metadata.table_uuid)

    @property
    def current_id(self) -> int | None:
        return self.iceberg.metadata.current_snapshot_id

    @property
    def current(self) -> Snapshot | None:
        return next(self.lineage(), None)

    @property
    def last_write(self) -> Snapshot | None:
        """The newest in its lineage that is no compaction."""
        return next((snapshot for snapshot in self.lineage() if not snapshot.keeps_rows), None)

    @property
    def has_newer_columns(self) -> bool:
        """Whether they have changed since the current snapshot. That is read with those it had, as by a report."""
        return bool(self.current and self.current.schema_id not in (None, self.iceberg.metadata.current_schema_id))

    def lineage(self, start: int | None = None) -> Iterator[Snapshot]:
        """Yield a snapshot, by default the current one, and then its ancestors as far as they have not expired.

        PyIceberg's `ancestors_of` searches the whole list for each parent, which a week of busy syncs makes slow.
        """
        at = start or self.current_id
        while at is not None and at in self.snapshots:
            yield self.snapshots[at]
            at = self.snapshots[at].parent_id

    def current_at(self, moment: datetime) -> Snapshot | None:
        """Return the snapshot that readers saw at that moment, unless it has expired."""
        found = self.iceberg.snapshot_as_of_timestamp(round(moment.timestamp() * 1000))
        return self.snapshots[found.snapshot_id] if found else None

    def has_rows_of(self, snapshot_id: int | None, head: int | None = None) -> bool:
        """Whether nothing but compaction happened from that snapshot to `head`, by default the current one."""
        for snapshot in self.lineage(head):
            if snapshot.id == snapshot_id or not snapshot.keeps_rows:
                return snapshot.id == snapshot_id
        return snapshot_id is None and self.current is None

    def total(self, what: str) -> int:
        return self.current.count(f"total-{what}") if self.current else 0

    def refs(self, kind: str) -> dict[str, int]:
        """Return the snapshot of each `tag`, or of each `branch` but main."""
        refs = self.iceberg.metadata.refs.items()
        return {name: ref.snapshot_id for name, ref in refs if ref.snapshot_ref_type == kind and name != "main"}

    @property
    def properties(self) -> Mapping[str, str]:
        return self.iceberg.metadata.properties

    @property
    def allows_expiry(self) -> bool:
        """Some catalogs, such as Nessie, forbid removing snapshots and files."""
        return self.properties.get("gc.enabled", "true").lower() != "false"

    @cached_property
    def state(self) -> TableState:
        return TableState.read(self.properties)

    @property
    def role(self) -> Role | None:
        """What the table is to us, or None if it is someone else's."""
        return self.state.role

    @property
    def is_outdated(self) -> bool:
        """Whether it is ours, and in an older storage format."""
        return 0 < TableState.format_of(self.properties) < FORMAT

    @cached_property
    def columns(self) -> dict[str, pa.DataType]:
        return self.types_at(None)

    def schema_at(self, snapshot_id: int | None) -> Schema:
        """Return the schema that a query on that snapshot has, or without one today's."""
        schema_id = self.snapshots[snapshot_id].schema_id if snapshot_id else None
        return self.iceberg.schema() if schema_id is None else self.iceberg.schemas()[schema_id]

    def types_at(self, snapshot_id: int | None) -> dict[str, pa.DataType]:
        """Return the columns of `schema_at`."""
        return dict(_converted(self.schema_at(snapshot_id))[2])

    def columns_at(self, snapshot: Snapshot) -> dict[str, tuple[str, pa.DataType]]:
        """Return the name and type that each of today's columns had in that snapshot, if it existed."""
        then = {field.field_id: field for field in self.iceberg.schemas()[snapshot.schema_id or 0].fields}
        found = {field.name: then.get(field.field_id) for field in self.iceberg.schema().fields}
        return {name: (field.name, arrow_type(field.field_type)) for name, field in found.items() if field}

    @property
    def partitions(self) -> list[Partition]:
        found = (self._transformed(field.source_id, field.transform) for field in self.iceberg.spec().fields)
        return [partition for partition in found if partition.transform != "void"]

    @property
    def sort_order(self) -> list[tuple[Partition, bool, str]]:
        """What the rows are sorted by, whether it descends, and where its nulls go, as SQL says it."""
        return [
            (self._transformed(by.source_id, by.transform), by.direction == SortDirection.DESC, str(by.null_order))
            for by in self.iceberg.sort_order().fields
        ]

    def _transformed(self, field_id: int, transform: object) -> Partition:
        name, _, width = str(transform).rstrip("]").partition("[")
        return Partition(self.iceberg.schema().find_column_name(field_id) or "", name, int(width) if width else None)


def arrow_type(kind: IcebergType, with_ids: bool = False) -> pa.DataType:
    """Return the type in Arrow. PyIceberg's own converter imports pandas, and gives the large variants of the types."""

    def inner(field: NestedField) -> pa.Field | pa.DataType:
        return _arrow_field(field) if with_ids else arrow_type(field.field_type)

    if isinstance(kind, ListType):
        return pa.list_(inner(kind.element_field))
    if isinstance(kind, MapType):
        return pa.map_(inner(kind.key_field), inner(kind.value_field))
    if isinstance(kind, StructType):
        return pa.struct([inner(field) if with_ids else (field.name, inner(field)) for field in kind.fields])
    return column_types.parse(str(kind))


def _arrow_field(field: NestedField) -> pa.Field:
    """Return the field as a data file has it, with Iceberg's ids at every depth."""
    kind = arrow_type(field.field_type, with_ids=True)
    return pa.field(field.name, kind, field.optional, {FIELD_ID: str(field.field_id)})


# By identity, since hashing a schema takes as long. The versions of a table that this process commits share theirs.
@cached(LRUCache(KEPT_SCHEMAS), key=id, lock=Lock())
def _converted(schema: Schema) -> tuple[Schema, dict[str, pa.Field], dict[str, pa.DataType]]:
    fields = {field.name: _arrow_field(field) for field in schema.fields}
    return schema, fields, {field.name: arrow_type(field.field_type) for field in schema.fields}


def arrow_fields(schema: Schema) -> Mapping[str, pa.Field]:
    """Return the schema's columns as a data file has them."""
    return _converted(schema)[1]
