"""Physically remove what a table no longer shows: deleted rows, old snapshots, old metadata and stray files."""

import os
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

from lakehouse.iceberg import ddl, maintenance, refs, scan, writers
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.model import Commit

MANIFEST_BYTES = 8 * 2**20
"""Iceberg's default."""


def purge(lake: Lake, table: str, holds_values: Callable[[Any], bool], last: Commit | None = None) -> None:
    """Leave one snapshot, whose files hold live rows alone, and no metadata file from before it.

    A data file that no snapshot refers to may belong to a write in flight, so it goes only if `holds_values`, given
    its rows as an Arrow batch, says so. `last` is what the snapshot is to record.
    """

    def stamp() -> None:
        retrying(lake, table, lambda: writers.stamp(lake, lake.table(table), last or Commit(action="purge")))

    started = datetime.now(UTC)
    stored = lake.table(table)
    for kind in ("tag", "branch"):
        for name in stored.refs(kind):
            refs.drop_ref(lake, table, kind, name)
    if stored.current:
        _merge_manifests(lake, table, False)  # a merged manifest would keep the entries of the files just deleted
        try:
            if stored.total("delete-files"):
                _apply_deletes(lake, table)
            stamp()
            if specs := _specs_with_deleted_entries(lake.table(table)):  # the Arrow writer's stamp leaves none
                maintenance.rewrite_manifests(lake, table, specs)
                _rewrite_lone_manifests(lake, lake.table(table))
                stamp()
        finally:
            _merge_manifests(lake, table, True)
    stored = lake.table(table)
    if stored.snapshots.keys() - {stored.current_id}:
        maintenance.expire_snapshots(lake, table, datetime.now(UTC) + timedelta(seconds=1), retain_last=1)
    _forget_metadata_files(lake, lake.table(table))
    _remove_strays(lake.table(table), started, holds_values)


def _apply_deletes(lake: Lake, table: str) -> None:
    """Write again each data file that has deleted rows, and drop the delete files."""

    def attempt() -> None:
        if isinstance(writer := writers.choose(lake, lake.table(table), may_copy=True), writers.ArrowWriter):
            writer.apply_deletes(Commit(action="purge"))

    retrying(lake, table, attempt)
    if lake.table(table).total("delete-files"):
        maintenance.rewrite_files(lake, table, maintenance.EVERY_FILE_WITH_DELETES)
        maintenance.rewrite_deletes(lake, table)


def _specs_with_deleted_entries(stored: StoredTable) -> list[int]:
    """The entry of a deleted file keeps each column's bounds."""
    current = stored.iceberg.current_snapshot()
    manifests = scan.manifests_of(stored.iceberg.io, current) if current else []
    return sorted({manifest.partition_spec_id for manifest in manifests if manifest.deleted_files_count != 0})


def _merge_manifests(lake: Lake, table: str, enabled: bool) -> None:
    retrying(lake, table, lambda: lake.set_properties(table, {"commit.manifest-merge.enabled": str(enabled).lower()}))


def _rewrite_lone_manifests(lake: Lake, stored: StoredTable) -> None:
    """Iceberg skips a lone manifest, even with entries of deleted files, unless it is over the target size."""
    setting, current = "commit.manifest.target-size-bytes", stored.iceberg.current_snapshot()

    def set_size(size: object) -> None:
        retrying(lake, stored.name, lambda: lake.set_properties(stored.name, {setting: str(size)}))

    for manifest in current.manifests(_arrow_io(stored)) if current else ():
        if manifest.deleted_files_count and (manifest.has_added_files() or manifest.has_existing_files()):
            set_size(manifest.manifest_length - 1)
            try:
                maintenance.rewrite_manifests(lake, stored.name, [manifest.partition_spec_id])
            finally:
                set_size(stored.properties.get(setting, MANIFEST_BYTES))


def _forget_metadata_files(lake: Lake, stored: StoredTable) -> None:
    """Shorten the metadata log to one earlier file, which by then is as clean as the current one."""
    setting = "write.metadata.previous-versions-max"
    for kept in ("1", stored.properties.get(setting, str(ddl.KEPT_METADATA_FILES))):
        retrying(lake, stored.name, partial(lake.set_properties, stored.name, {setting: kept}))


def files_of(stored: StoredTable) -> tuple[Any, list[Any]]:
    """Return Arrow's file system for the table, and every file in its folder."""
    from pyarrow import fs

    io = _arrow_io(stored)
    scheme, host, root = io.parse_location(stored.iceberg.location(), io.properties)
    files = io.fs_by_scheme(scheme, host)
    return files, [file for file in files.get_file_info(fs.FileSelector(root, recursive=True)) if file.is_file]


def _arrow_io(stored: StoredTable) -> Any:
    from pyiceberg.io.pyarrow import PyArrowFileIO

    return PyArrowFileIO(stored.iceberg.io.properties)


def _remove_strays(stored: StoredTable, started: datetime, holds_values: Callable[[Any], bool]) -> None:
    from pyarrow import ArrowException, parquet

    io = _arrow_io(stored)

    def path_of(location: str) -> str:
        return str(io.parse_location(location, io.properties)[2])

    versions = [stored.iceberg.metadata_location, *(old.metadata_file for old in stored.iceberg.metadata.metadata_log)]
    referenced = set(map(path_of, versions))
    for snapshot in stored.iceberg.snapshots():
        referenced.add(path_of(snapshot.manifest_list))
        for manifest in snapshot.manifests(io):
            referenced.add(path_of(manifest.manifest_path))
            referenced.update(path_of(entry.data_file.file_path) for entry in manifest.fetch_manifest_entry(io))

    def must_go(file: Any) -> bool:
        if file.extension != "parquet":
            return file.base_name.endswith((".avro", ".metadata.json")) and bool(file.mtime < started)
        try:
            with files.open_input_file(file.path) as stream:
                return any(map(holds_values, parquet.ParquetFile(stream).iter_batches()))
        except (ArrowException, OSError):  # half written
            return bool(file.mtime < started)

    files, listed = files_of(stored)
    for file in listed:
        if file.path not in referenced and must_go(file):
            files.delete_file(file.path)
    scheme, _, root = io.parse_location(stored.iceberg.location(), io.properties)
    if scheme == "file":  # a partition's folder is named after a value
        for folder, _, _ in os.walk(os.path.join(root, "data"), topdown=False):
            if all(name.endswith(".crc") for name in os.listdir(folder)):
                files.delete_dir(folder)
