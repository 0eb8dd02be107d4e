"""Commit files that Arrow has written, through PyIceberg, which spares a Spark job. Not every catalog allows that."""

from __future__ import annotations

import re
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain

import pyarrow as pa
from pyiceberg.manifest import (
    DataFile,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
    write_manifest,
    write_manifest_list,
)
from pyiceberg.table.snapshots import Operation, SnapshotSummaryCollector, Summary, update_snapshot_summaries
from pyiceberg.table.snapshots import Snapshot as IcebergSnapshot
from pyiceberg.table.update import AddSnapshotUpdate, AssertRefSnapshotId, SetSnapshotRefUpdate
from pyiceberg.types import IcebergType, ListType, MapType, NestedField, StructType

from lakehouse import column_types
from lakehouse.aws import clients
from lakehouse.errors import ConflictError
from lakehouse.iceberg import footers, statistics, writes
from lakehouse.iceberg.data_files import FIELD_ID, Destination, PartitionField, Writer, Written
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.state import Commit

# Only Spark's writer follows these table properties.
SPARKS_SETTINGS = re.compile(
    r"write\.(format|data|location|object-storage|folder-storage|target-file|parquet\.(bloom|page|row-group-limit))|encrypt"
)
RETENTION = {"max_ref_age_ms", "max_snapshot_age_ms", "min_snapshots_to_keep"}
PLAIN_ENCODED = "write.parquet.dict-encoding-enabled.column."


def destination(lake: Lake, stored: StoredTable) -> Destination | None:
    """Return where and how to write the table's files, or None if that takes Spark."""
    table, folder = stored.iceberg, stored.iceberg.location().removeprefix("file://")
    is_plain = (
        not any(map(SPARKS_SETTINGS.match, stored.properties))
        and stored.properties.get("write.parquet.compression-codec", "zstd") == "zstd"
        and table.sort_order().is_unsorted
        and len(stored.partitions) == len(table.spec().fields)
        and all(part.column in stored.columns for part in stored.partitions)
        and not any(pa.types.is_floating(stored.columns[part.column]) for part in stored.partitions)
        and all(field.optional for field in table.schema().fields)
        and all(kind == column_types.stored(kind) for kind in stored.columns.values())
    )
    is_reachable = folder.startswith("/") or (folder.startswith("s3://") and lake.config.uses_aws)
    if not (is_plain and is_reachable and lake.metadata.writer):
        return None
    return Destination(
        f"{folder}/data",
        pa.schema(map(_arrow_field, table.schema().fields)),
        [PartitionField(*part) for part in stored.partitions],
        [name.removeprefix(PLAIN_ENCODED) for name in stored.properties if name.startswith(PLAIN_ENCODED)],
        clients.address(lake.config, "s3") if folder.startswith("s3://") else None,
    )


def for_tasks(place: Destination) -> Destination:
    """A JVM of ours has the AWS profile in its environment, and a cluster has its own roles."""
    return replace(place, s3=place.s3._replace(profile=None)) if place.s3 else place


def append_rows(lake: Lake, base: StoredTable, rows: pa.Table, commit: Commit, claimed: str) -> Snapshot:
    """Add a few rows from the driver, unless the table has changed since `base` was read.

    `claimed` is SQL that is true for these rows and none of the table's, such as `number >= 7`. Where Spark must
    write, it is what makes two such commits conflict.
    """
    if place := destination(lake, base):
        return commit_files(lake, base, _written(place, rows), commit)
    return writes.replace(lake, base, lake.spark.createDataFrame(rows), commit, claimed)


def replace_rows(lake: Lake, base: StoredTable, rows: pa.Table, commit: Commit) -> Snapshot:
    """Replace all of the table's rows by a few from the driver, unless it has changed since `base` was read."""
    if (place := destination(lake, base)) and not base.total("delete-files") and len(base.iceberg.specs()) == 1:
        return commit_files(lake, base, _written(place, rows), commit, replaces=True)
    return writes.replace(lake, base, lake.spark.createDataFrame(rows), commit)


def commit_files(
    lake: Lake,
    base: StoredTable,
    files: Sequence[Written],
    commit: Commit,
    branch: str | None = None,
    replaces: bool = False,
) -> Snapshot:
    """Add the files in one snapshot. It is a conflict if anything but compaction has happened since `base`."""

    def write(summary: dict[str, str]) -> None:
        now = lake.reloaded(base.name)
        is_same = now.iceberg.metadata.table_uuid == base.iceberg.metadata.table_uuid
        if not (is_same and (branch or now.has_rows_of(base.current_id))):
            discard(base, files)
            raise ConflictError(f"{base.name} changed while its files were written")
        parent = now.iceberg.snapshot_by_name(branch or "main")
        snapshot = _snapshot(base, now, parent, footers.described(base, files), summary, replaces)
        name = branch or "main"
        ref = now.iceberg.metadata.refs.get(name)
        retention = ref.model_dump(include=RETENTION) if ref else {}
        moved = SetSnapshotRefUpdate.model_validate(
            {"ref-name": name, "type": "branch", "snapshot-id": snapshot.snapshot_id, **retention}
        )
        unmoved = AssertRefSnapshotId.model_validate(
            {"ref": name, "snapshot-id": parent.snapshot_id if parent else None}
        )
        lake.update(now, [AddSnapshotUpdate(snapshot=snapshot), moved], [unmoved])

    return lake.commit_with(base.name, commit, write)


def discard(stored: StoredTable, files: Iterable[Written]) -> None:
    """Remove files that no commit will refer to. One that stays is an orphan, which upkeep removes."""
    for file in files:
        with suppress(OSError):
            stored.iceberg.io.delete(file.url)


def _written(place: Destination, rows: pa.Table) -> list[Written]:
    writer = Writer(place)
    if len(rows):
        writer.write(rows.select(place.schema.names).cast(place.schema))
    return writer.close()


def _snapshot(
    base: StoredTable,
    now: StoredTable,
    parent: IcebergSnapshot | None,
    added: Sequence[DataFile],
    properties: dict[str, str],
    replaces: bool,
) -> IcebergSnapshot:
    """Write the manifests of the next snapshot, and return it.

    PyIceberg's own transactions copy the table's whole metadata a dozen times, which a week of snapshots makes slow.
    """
    metadata, io, schema, spec = now.iceberg.metadata, now.iceberg.io, base.iceberg.schema(), base.iceberg.spec()
    snapshot_id, sequence_number = metadata.new_snapshot_id(), metadata.next_sequence_number()
    locations, name = now.iceberg.location_provider(), uuid.uuid4()
    inherited = statistics.manifests_of(io, parent) if parent else []
    inherited = [manifest for manifest in inherited if manifest.has_added_files() or manifest.has_existing_files()]
    removed = list(_live_entries(now, inherited)) if replaces else []

    totals, manifests = SnapshotSummaryCollector(), list[ManifestFile]()
    if added or removed:
        output = io.new_output(locations.new_metadata_location(f"{name}-m0.avro"))
        with write_manifest(2, spec, schema, output, snapshot_id, "deflate") as writer:
            for file in added:
                writer.add(ManifestEntry.from_args(status=ManifestEntryStatus.ADDED, data_file=file))
                totals.add_file(file, schema, spec)
            for entry in removed:
                writer.delete(entry)
                totals.remove_file(entry.data_file, schema, spec)
        manifests.append(writer.to_manifest_file())

    parent_id = parent.snapshot_id if parent else None
    listing = locations.new_metadata_location(f"snap-{snapshot_id}-0-{name}.avro")
    with write_manifest_list(2, io.new_output(listing), snapshot_id, parent_id, sequence_number, "deflate") as lister:
        lister.add_manifests([*manifests, *([] if replaces else inherited)])
    # An overwrite, as the same commit by Spark is, so that no incremental reader gets some of them and not the rest.
    summary = Summary(Operation.OVERWRITE, **totals.build(), **properties)
    return IcebergSnapshot.model_validate(
        {
            "snapshot-id": snapshot_id,
            "parent-snapshot-id": parent_id,
            "sequence-number": sequence_number,
            "manifest-list": listing,
            "summary": update_snapshot_summaries(summary, parent.summary if parent else None),
            "schema-id": metadata.current_schema_id,
        }
    )


def _live_entries(stored: StoredTable, manifests: Iterable[ManifestFile]) -> Iterator[ManifestEntry]:
    return chain.from_iterable(statistics.entries_of(stored.iceberg.io, manifest) for manifest in manifests)


def _arrow_field(field: NestedField) -> pa.Field:
    return pa.field(field.name, _arrow_type(field.field_type), field.optional, {FIELD_ID: str(field.field_id)})


def _arrow_type(kind: IcebergType) -> pa.DataType:
    """Return the type with the ids of its inner fields. PyIceberg's own converter gives Arrow's large types."""
    if isinstance(kind, ListType):
        return pa.list_(_arrow_field(kind.element_field))
    if isinstance(kind, MapType):
        return pa.map_(_arrow_field(kind.key_field), _arrow_field(kind.value_field))
    if isinstance(kind, StructType):
        return pa.struct(map(_arrow_field, kind.fields))
    return column_types.parse(str(kind))
