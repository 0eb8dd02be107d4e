"""A commit without Spark: write the table's next metadata file, and have the catalog swap the last one for it.

PyIceberg's catalogs would look the table up again, parse its metadata, and copy every snapshot, for each commit.
"""

import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pyiceberg.table import Table as IcebergTable
from pyiceberg.table.locations import load_location_provider
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.table.refs import MAIN_BRANCH, SnapshotRef
from pyiceberg.table.snapshots import MetadataLogEntry, SnapshotLogEntry
from pyiceberg.table.update import (
    AddSnapshotUpdate,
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
    """Return the metadata after the updates. A sync's are made here, since PyIceberg would copy all of it."""
    now, changed = round(time.time() * 1000), dict[str, Any]()
    for one in updates:
        if isinstance(one, AddSnapshotUpdate):
            now = one.snapshot.timestamp_ms
            changed |= {
                "snapshots": [*base.snapshots, one.snapshot],
                "last_sequence_number": one.snapshot.sequence_number,
            }
        elif isinstance(one, SetSnapshotRefUpdate) and "snapshots" in changed:
            changed["refs"] = base.refs | {one.ref_name: SnapshotRef.model_validate(one.model_dump(by_alias=True))}
            if one.ref_name == MAIN_BRANCH:
                entry = SnapshotLogEntry.model_validate({"snapshot-id": one.snapshot_id, "timestamp-ms": now})
                changed |= {"current_snapshot_id": one.snapshot_id, "snapshot_log": [*base.snapshot_log, entry]}
        elif isinstance(one, SetPropertiesUpdate):
            changed["properties"] = changed.get("properties", base.properties) | one.updates
        else:
            return update_table_metadata(base, tuple(updates))
    return base.model_copy(update=changed | {"last_updated_ms": now})
