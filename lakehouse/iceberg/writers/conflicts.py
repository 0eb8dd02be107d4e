"""Whether files that were written for one snapshot may be committed on a later one, as Iceberg's RowDelta decides.

A compaction changes no row, so it matters only where it has rewritten a data file that the commit deletes from.
"""

from collections import defaultdict
from collections.abc import Iterator

from pyiceberg.manifest import DataFile, DataFileContent

from lakehouse.errors import ConflictError
from lakehouse.iceberg import scan
from lakehouse.iceberg.arrow.file_writer import Output
from lakehouse.iceberg.snapshots import Snapshot, StoredTable


def validate(base: StoredTable, now: StoredTable, head: int | None, output: Output) -> None:
    """Raise ConflictError if what was committed between `base` and the snapshot `head` is in the output's way."""
    touched = {file.deletes_from.url for file in output.files if file.deletes_from}
    lets_inserts_through = base.properties.get("write.merge.isolation-level") == "snapshot"
    for rival in _rivals(base, now, head):
        if output.tolerates_appends:
            deletes = (file for file in _added_by(now, rival) if file.content != DataFileContent.DATA)
            if any(scan.deletes_from(file) in (None, *output.removed) for file in deletes):
                raise ConflictError(f"rows were deleted from a file of {base.name} while it was copied")
            continue
        # One of our own has moved the progress, or has erased or mended rows, whichever keys it wrote.
        if not output.keys or rival.commit.action or rival.commit.progress:
            raise ConflictError(f"{base.name} changed while its files were written")
        key = {name: field for name, field in scan.fields_of(base).items() if field.field_id in output.keys.columns}
        for file in _added_by(now, rival):
            if file.content != DataFileContent.DATA:
                is_in_the_way = scan.deletes_from(file) in (None, *touched)
            else:
                bounds = scan.FileStatistics(file, key).by_id(key)
                is_in_the_way = not lets_inserts_through and output.keys.overlap(bounds)
            if is_in_the_way:
                raise ConflictError(f"snapshot {rival.id} of {base.name} may have written the same keys")


def replaced_deletes(base: StoredTable, now: StoredTable, head: int | None, output: Output) -> set[str]:
    """Return the files that a valid output has folded into its own. Its data files must still be there."""
    touched = [file.deletes_from for file in output.files if file.deletes_from]
    live, own_deletes = set(), defaultdict(set)
    for entry in scan.entries(now, head) if touched or output.removed else ():
        live.add(entry.data_file.file_path)
        own_deletes[scan.deletes_from(entry.data_file)].add(entry.data_file.file_path)
    for data in touched:
        # A compaction of delete files says the same in other files. But the shared ones were not folded in.
        if data.url not in live or (data.shared_deletes and own_deletes[data.url] != set(data.own_deletes)):
            raise ConflictError(f"a file of {base.name} was rewritten while rows were deleted from it")
    if not live.issuperset(output.removed):
        raise ConflictError(f"a file of {base.name} was rewritten while it was copied")
    return {url for data in touched for url in own_deletes[data.url]}.union(output.removed)


def _rivals(base: StoredTable, now: StoredTable, head: int | None) -> Iterator[Snapshot]:
    """Yield the snapshots since `base` that changed rows."""
    while head != base.current_id:
        if head not in now.snapshots:
            raise ConflictError(f"{base.name} was set back or replaced while its files were written")
        assert head is not None
        if not now.snapshots[head].keeps_rows:
            yield now.snapshots[head]
        head = now.snapshots[head].parent_id


def _added_by(now: StoredTable, rival: Snapshot) -> Iterator[DataFile]:
    snapshot = now.iceberg.snapshot_by_id(rival.id)
    assert snapshot
    for manifest in scan.manifests_of(now.iceberg.io, snapshot):
        if manifest.added_snapshot_id == rival.id:
            entries = scan.entries_of(now.iceberg.io, manifest)
            yield from (entry.data_file for entry in entries if entry.snapshot_id == rival.id)
