"""A commit without Spark: write the table's next metadata file, and have the catalog swap the last one for it.

PyIceberg's catalogs would look the table up again, parse its metadata, and copy every snapshot, for each commit.
"""

from collections.abc import Sequence
from contextlib import suppress

from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.table import Table as IcebergTable
from pyiceberg.table.locations import load_location_provider
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.snapshots import MetadataLogEntry
from pyiceberg.table.sorting import SortOrder
from pyiceberg.table.update import (
    AddSnapshotUpdate,
    RemoveSnapshotsUpdate,
    SetPropertiesUpdate,
    SetSnapshotRefUpdate,
    TableUpdate,
    update_table_metadata,
)

from lakehouse.iceberg.catalogs.directory import WritableDirectory
from lakehouse.iceberg.catalogs.ownership import version_of

REMOVED_SHARE = 5
"""A full metadata log loses one file in this many at a time, since S3 removes them in one request."""


def commit(
    directory: WritableDirectory, namespace: str, name: str, base: IcebergTable, updates: Sequence[TableUpdate]
) -> IcebergTable:
    """Return the table after the updates. Raises CommitFailedException unless the catalog still has `base`."""
    metadata = _updated(base.metadata, updates)
    replaced = {"metadata-file": base.metadata_location, "timestamp-ms": base.metadata.last_updated_ms}
    log = [*base.metadata.metadata_log, MetadataLogEntry.model_validate(replaced)]
    most = max(1, int(metadata.properties.get("write.metadata.previous-versions-max", 100)))
    dropped = len(log) - most + most // REMOVED_SHARE if len(log) > most else 0
    metadata = metadata.model_copy(update={"metadata_log": log[dropped:]})

    places = load_location_provider(metadata.location, metadata.properties)
    location = places.new_table_metadata_file_location(version_of(base.metadata_location) + 1)
    table = directory.access.write(location, metadata)
    directory.swap(namespace, name, base.metadata_location, table)
    if dropped and metadata.properties.get("write.metadata.delete-after-commit.enabled") == "true":
        with suppress(OSError):
            directory.access.io.delete_all([entry.metadata_file for entry in log[:dropped]])
    return table


def _updated(base: TableMetadata, updates: Sequence[TableUpdate]) -> TableMetadata:
    """Return what PyIceberg makes of the updates. It copies all that it is shown, so it sees only what they need."""
    if any(isinstance(update, RemoveSnapshotsUpdate) for update in updates):
        return update_table_metadata(base, tuple(updates))
    named = {getattr(update, "snapshot_id", None) for update in updates}
    named |= {ref.snapshot_id for ref in base.refs.values()}
    shown = [snapshot for snapshot in base.snapshots if snapshot.snapshot_id in named]
    is_plain = all(isinstance(one, AddSnapshotUpdate | SetSnapshotRefUpdate | SetPropertiesUpdate) for one in updates)
    bare = {
        "schemas": [Schema(schema_id=base.current_schema_id)],
        "partition_specs": [PartitionSpec(spec_id=base.default_spec_id)],
        "sort_orders": [SortOrder(order_id=base.default_sort_order_id)],
    }
    hidden = bare if is_plain else {}
    part = base.model_copy(update={"snapshots": shown, "snapshot_log": [], "metadata_log": [], **hidden})
    new = update_table_metadata(part, tuple(updates))
    snapshots, log = base.snapshots + new.snapshots[len(shown) :], base.snapshot_log + new.snapshot_log
    unchanged = {name: getattr(base, name) for name in hidden}
    return new.model_copy(update={"snapshots": snapshots, "snapshot_log": log, **unchanged})
