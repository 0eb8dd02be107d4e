"""The first writer: Arrow writes data files and position deletes, here or in tasks, and the driver commits them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING

import pyarrow as pa
from pyiceberg.manifest import DataFileContent
from pyiceberg.table.snapshots import Operation, Summary
from pyiceberg.table.snapshots import Snapshot as IcebergSnapshot
from pyiceberg.table.update import AddSnapshotUpdate, SetPropertiesUpdate, SetSnapshotRefUpdate, TableUpdate

from lakehouse.config.table import Partition
from lakehouse.errors import ConflictError
from lakehouse.iceberg import scan, sql, tasks
from lakehouse.iceberg.arrow.copying import copy_together, copy_without
from lakehouse.iceberg.arrow.file_reader import NO_POSITIONS, PlannedFile, Positions
from lakehouse.iceberg.arrow.file_store import plain
from lakehouse.iceberg.arrow.file_writer import Destination, Output, PartitionField, WrittenFile, write_clustered
from lakehouse.iceberg.arrow.target import Target
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.iceberg.writers import conflicts, manifests
from lakehouse.iceberg.writers.interface import Rows, Writer
from lakehouse.iceberg.writers.retyping import Retyped
from lakehouse.model import Commit, TableState

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

RETENTION = {"max_ref_age_ms", "max_snapshot_age_ms", "min_snapshots_to_keep"}
PLAIN_ENCODED = "write.parquet.dict-encoding-enabled.column."


class ArrowWriter(Writer):
    """Tasks can do the writing themselves: they get its `destination` or a `target`, and it commits their output."""

    def append(self, rows: Rows, commit: Commit, claim: str | None = None) -> Snapshot:
        # Spark must make a claim by overwriting. If we did not, an incremental reader would get only some of them.
        operation = Operation.OVERWRITE if claim else Operation.APPEND
        return self._commit(Output(self._write(self.base, rows)), commit, operation)

    def upsert(
        self,
        rows: Rows,
        key: Sequence[str],
        commit: Commit,
        keep: Mapping[str, str] | None = None,
        unless_equal: str | None = None,
    ) -> Snapshot:
        return self.commit(self.target(key).upsert(_as_table(rows), keep, unless_equal).output, commit)

    def replace(self, rows: Rows, commit: Commit, keys: Rows | None = None, retyped: Retyped | None = None) -> Snapshot:
        if keys is not None:
            target = self.target((keys := _as_table(keys)).column_names)
            rows, found = _as_table(rows), target.find(keys)
            commit = commit.model_copy(update={"inserted": len(rows), "deleted": len(found.matches)})
            if takes_deletes(self.base):
                return self.commit(target.write(rows, found), commit)
            gone = [(target.files[number], found.positions[found.files == number]) for number in found.deleted]
            deletes = {url for file, _ in gone for url in file.own_deletes}
            # A raw log's later rows have new places, so they cannot have these keys.
            return self._copy(gone, rows, commit, deletes, tolerates_appends=self.base.role == "raw_log")
        output = Output(self._write(retyped.table if retyped else self.base, rows))
        return self._commit(output, commit, replaces=True, retyped=retyped)

    def apply_deletes(self, commit: Commit) -> Snapshot:
        """Write again each data file that has deleted rows, and drop all delete files."""
        planned = scan.plan_files(self.base, ())
        files = [(file, NO_POSITIONS) for file in planned if file.own_deletes or file.shared_deletes]
        return self._copy(files, pa.table({}), commit, self._delete_files, tolerates_appends=True)

    def compact(self) -> int:
        """Fold each partition of a small table into one file, in place. Returns how many data files went."""
        partitions = defaultdict[object, list[PlannedFile]](list)
        for file in scan.plan_files(self.base, ()):
            partitions[file.spec_id, file.partition].append(file)
        files = [
            file
            for some in partitions.values()
            for file in reversed(some)  # as a rule, the oldest first
            if len(some) > 1 or file.own_deletes or file.shared_deletes
        ]
        if removed := {*(file.url for file in files), *self._delete_files}:
            output = Output(copy_together(self.destination, files), removed=removed, tolerates_appends=True)
            self._commit(output, Commit(), Operation.REPLACE)
        return len(files)

    @property
    def _delete_files(self) -> set[str]:
        files = (entry.data_file for entry in scan.entries(self.base))
        return {file.file_path for file in files if file.content != DataFileContent.DATA}

    @property
    def destination(self) -> Destination:
        return destination(self.lake, self.base)

    def target(self, key: Sequence[str]) -> Target:
        """Return the table as a task needs it to find rows by this key, and to replace them."""
        names = {name.lower(): name for name in self.base.columns}
        return Target(self.destination, key, scan.plan_files(self.base, [names[name.lower()] for name in key]))

    def commit(self, output: Output, commit: Commit, state: TableState | None = None) -> Snapshot:
        """Make one snapshot of the files, which may be none. The same commit sets `state` in the table's properties."""
        return self._commit(output, commit, state=state)

    def discard(self, files: Iterable[WrittenFile]) -> None:
        """Remove files that no commit will refer to. One that stays is an orphan, which upkeep removes."""
        for file in files:
            with suppress(OSError):
                self.base.iceberg.io.delete(file.url)

    def _copy(
        self,
        files: Sequence[tuple[PlannedFile, Positions]],
        rows: Rows,
        commit: Commit,
        deletes: set[str],
        tolerates_appends: bool,
    ) -> Snapshot:
        """Put copies without those positions in place of the files, add the rows, and drop these delete files."""
        sizes = {entry.data_file.file_path: entry.data_file.file_size_in_bytes for entry in scan.entries(self.base)}
        urls = [file.url for file, _ in files]
        copies = tasks.run(self.lake, partial(copy_without, self.destination), files, [sizes[url] for url in urls])
        output = Output([*chain.from_iterable(copies), *self._write(self.base, rows)], removed={*urls, *deletes})
        return self._commit(output._replace(tolerates_appends=tolerates_appends), commit)

    def _write(self, table: StoredTable, rows: Rows) -> list[WrittenFile]:
        write = partial(write_clustered, destination(self.lake, table))
        if isinstance(rows, pa.Table):
            return write([rows])
        return [file for files in tasks.for_partitions(_clustered(self.lake, table, rows), write) for file in files]

    def _commit(
        self,
        output: Output,
        commit: Commit,
        operation: Operation = Operation.OVERWRITE,
        state: TableState | None = None,
        replaces: bool = False,
        retyped: Retyped | None = None,
    ) -> Snapshot:
        lake, base, branch = self.lake, self.base, self.branch or "main"
        is_shared = operation == Operation.APPEND and not commit.progress  # nothing else is in its way
        sent: list[int] = []

        def plan(summary: dict[str, str], now: StoredTable) -> list[TableUpdate]:
            if any(snapshot_id in now.snapshots for snapshot_id in sent):  # it landed, and yet reported failure
                return []
            try:
                parent, removed = self._validated(now, output, is_shared, replaces, retyped)
            except ConflictError:
                self.discard(() if sent else output.files)
                raise
            table, described = retyped.table if retyped else base, Summary(operation, **summary)
            snapshot = manifests.write_snapshot(table, now, parent, output.files, removed, described)
            if retyped:
                snapshot = snapshot.model_copy(update={"schema_id": table.iceberg.metadata.current_schema_id})
            updates = [*(retyped.updates if retyped else ()), *_moving(now, branch, snapshot)]
            if properties := (state.written() if state else {}) | ({} if self.branch else _progress(commit, snapshot)):
                updates.append(SetPropertiesUpdate(updates=properties))
            sent.append(snapshot.snapshot_id)
            return updates

        return lake.commit_with(base.name, commit, lambda summary: lake.update(base.name, partial(plan, summary), base))

    def _validated(
        self, now: StoredTable, output: Output, is_shared: bool, replaces: bool, retyped: Retyped | None
    ) -> tuple[IcebergSnapshot | None, set[str]]:
        """Return the snapshot to commit on, and the files to remove from it. Raises ConflictError."""
        base, parent = self.base, now.iceberg.snapshot_by_name(self.branch or "main")
        head = parent.snapshot_id if parent else None
        if (output.keys or is_shared or retyped) and _altered(now) != _altered(base):
            raise ConflictError(f"the columns or partitions of {base.name} changed while its files were written")
        if output.keys or not (is_shared or self.branch):
            conflicts.validate(base, now, head, output)
        if retyped:  # no earlier file fits the new snapshot, so it has no parent
            return None, set()
        if replaces:
            return parent, {entry.data_file.file_path for entry in scan.entries(now, head)}
        return parent, conflicts.replaced_deletes(base, now, head, output)


def destination(lake: Lake, stored: StoredTable) -> Destination:
    """Return where and how Arrow would write the table's files."""
    return Destination(
        scan.store(lake.config),
        plain(stored.properties.get("write.data.path", f"{stored.iceberg.location()}/data")),
        scan.schema(stored),
        [PartitionField(*part) for part in stored.partitions],
        [name.removeprefix(PLAIN_ENCODED) for name in stored.properties if name.startswith(PLAIN_ENCODED)],
    )


def takes_deletes(stored: StoredTable) -> bool:
    """Whether rows are to be removed by position deletes, and not by copying their files."""
    return stored.properties.get("write.merge.mode") == "merge-on-read"


def _as_table(rows: Rows) -> pa.Table:
    return rows if isinstance(rows, pa.Table) else rows.toArrow()


def _clustered(lake: Lake, table: StoredTable, rows: DataFrame) -> DataFrame:
    """Return the rows one partition after another, each in the table's sort order."""

    def value(by: Partition) -> str:
        return sql.transform(by) if by.transform == "identity" else f"{lake.namespace_id('system')}.{sql.transform(by)}"

    parts = [sql.column(rows, value(partition)) for partition in table.partitions]
    order = [
        sql.column(rows, value(by)).desc() if is_descending else sql.column(rows, value(by))
        for by, is_descending, _ in table.sort_order
        if by.column in table.columns
    ]
    rows = rows.repartition(*parts) if parts else rows
    return rows.sortWithinPartitions(*parts, *order) if parts or order else rows


def _moving(now: StoredTable, branch: str, snapshot: IcebergSnapshot) -> list[TableUpdate]:
    ref = now.iceberg.metadata.refs.get(branch)
    retention = ref.model_dump(include=RETENTION) if ref else {}
    moved = {"ref-name": branch, "type": "branch", "snapshot-id": snapshot.snapshot_id, **retention}
    return [AddSnapshotUpdate(snapshot=snapshot), SetSnapshotRefUpdate.model_validate(moved)]


def _progress(commit: Commit, snapshot: IcebergSnapshot) -> dict[str, str]:
    """Return the copy of the commit's progress that outlives its snapshot."""
    if not commit.progress:
        return {}
    number, sequence = snapshot.snapshot_id, snapshot.sequence_number or 0
    return TableState(progress=commit.progress, progress_snapshot=number, progress_sequence=sequence).written()


def _altered(stored: StoredTable) -> tuple[int, int, int]:
    metadata = stored.iceberg.metadata
    return metadata.current_schema_id, metadata.last_column_id, metadata.default_spec_id
