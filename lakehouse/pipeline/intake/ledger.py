"""Which files the raw log has taken, and which are held.

The raw log is the truth: each row names its file, digest and batch. The ledger is a quick way to it without Spark.
A batch's entries ride in its snapshot's summary, and move to the `<table>_files` index from time to time. If snapshots
expire before that, `recover` finds the entries again in the log's rows.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from lakehouse.column_types import spark_sql
from lakehouse.config import Table
from lakehouse.iceberg import sql, writes
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.pipeline.schema.columns import INDEX_COLUMNS
from lakehouse.sources.listing import COMMANDS_PREFIX, STREAMS_PREFIX, LandedFile
from lakehouse.state import Commit, Entry

MAX_ENTRIES_IN_SUMMARY = 50
MAX_UNINDEXED = 100


@dataclass(frozen=True)
class Ledger:
    log: StoredTable
    indexed: Sequence[Entry]
    unindexed: Sequence[Entry]
    is_complete: bool

    @property
    def entries(self) -> list[Entry]:
        return [*self.indexed, *self.unindexed]

    @cached_property
    def last_batch(self) -> int:
        return max((entry.batch for entry in self.entries), default=0)

    @cached_property
    def generation(self) -> int:
        return max((entry.generation for entry in self.entries), default=0)

    @cached_property
    def in_force(self) -> list[Entry]:
        generation = self.generation
        return [entry for entry in self.entries if entry.generation == generation and not entry.held_because]

    @cached_property
    def _taken_stamps(self) -> set[tuple[str, str]]:
        return {(entry.file, entry.stamp) for entry in self.in_force}

    @cached_property
    def taken(self) -> dict[str, list[Entry]]:
        """This generation's files. One has several entries once it has been touched or replayed."""
        taken: dict[str, list[Entry]] = {}
        for entry in self.in_force:
            taken.setdefault(entry.file, []).append(entry)
        return taken

    @cached_property
    def landed(self) -> dict[str, list[Entry]]:
        """Those of `taken` that landed, had content and were read."""
        return {
            path: entries
            for path, entries in self.taken.items()
            if not path.startswith((COMMANDS_PREFIX, STREAMS_PREFIX))
            and any(not (entry.is_outdated or entry.stamp.startswith("0:")) for entry in entries)
        }

    @cached_property
    def _reasons(self) -> dict[tuple[str, str], str]:
        return {(entry.file, entry.stamp): entry.held_because for entry in self.entries if entry.held_because}

    def has_content(self, path: str, digest: str) -> bool:
        return any(entry.digest == digest for entry in self.taken.get(path, ()))

    def pending(self, files: Iterable[LandedFile]) -> list[LandedFile]:
        return [file for file in self._untaken(files) if (file.path, file.stamp) not in self._reasons]

    def held(self, files: Iterable[LandedFile]) -> dict[str, str]:
        """The reason for each of these files that is held."""
        return {f.path: reason for f in self._untaken(files) if (reason := self._reasons.get((f.path, f.stamp)))}

    def _untaken(self, files: Iterable[LandedFile]) -> list[LandedFile]:
        taken = self._taken_stamps
        return [file for file in files if (file.path, file.stamp) not in taken]


def load(lake: Lake, table: Table) -> Ledger:
    """Return the ledger as far as metadata tells."""
    log = lake.table(table.raw_log)  # first: a commit is checked against it, so it must not be the newer of the two
    indexed = _read_index(lake, lake.table(table.file_index))
    covered = max((entry.batch for entry in indexed), default=0)
    recent: list[Entry] = []
    newest = None
    for snapshot in log.lineage():
        batch = snapshot.commit.batch
        if batch and snapshot.count("added-records") and newest is None:
            newest = batch
        if 0 < batch <= covered and snapshot.count("added-records"):
            break
        recent += entries_of(snapshot)
    if newest is None:  # its snapshots have expired, but the files' statistics still tell
        is_complete = not list(log.iceberg.scan(row_filter=f"_cdc_batch > {covered}").plan_files())
    else:
        is_complete = {entry.batch for entry in recent} >= set(range(covered + 1, newest + 1))
    known = set(indexed) if any(not entry.batch for entry in recent) else set()
    return Ledger(log, indexed, [entry for entry in reversed(recent) if entry not in known], is_complete)


def recover(lake: Lake, table: Table) -> Ledger:
    """Return the whole ledger, at the price of a Spark query in the rare case that metadata does not tell."""
    ledger = load(lake, table)
    if ledger.is_complete:
        return ledger
    covered = max((entry.batch for entry in ledger.indexed), default=0)
    rows = lake.read(table.raw_log, ledger.log.current_id).where(f"_cdc_batch > {covered}")
    found = rows.selectExpr("_cdc_file", "''", "_cdc_digest", "_cdc_batch", "_cdc_generation").distinct().collect()
    return Ledger(ledger.log, ledger.indexed, [*ledger.unindexed, *(Entry(*row) for row in found)], False)


def entries_of(snapshot: Snapshot) -> list[Entry]:
    return numbered(snapshot.commit.files, snapshot)


def numbered(entries: Sequence[Entry], snapshot: Snapshot) -> list[Entry]:
    """A commit without rows conflicts with nothing, so it cannot claim a batch number."""
    return list(entries) if snapshot.count("added-records") else [entry._replace(batch=0) for entry in entries]


def repair(lake: Lake, table: Table) -> Ledger:
    """Return the whole ledger, and write to the index what only the log's rows still told."""
    ledger = recover(lake, table)
    if ledger.is_complete:
        return ledger
    index(lake, ledger, table)
    return repair(lake, table)


def index(lake: Lake, ledger: Ledger, table: Table, more: Sequence[Entry] = ()) -> None:
    """Write the unindexed entries, and `more`, to the index. An entry that racing runs both write is harmless."""
    if entries := [*ledger.unindexed, *more]:
        rows = lake.spark.sql(sql.values({name: spark_sql(kind) for name, kind in INDEX_COLUMNS.items()}, entries))
        retrying(lake, table.file_index, lambda: writes.append(lake, table.file_index, rows, Commit(action="index")))


def _read_index(lake: Lake, index: StoredTable) -> list[Entry]:
    if index.current_id is None:
        return []
    snapshot_id, entries = lake.file_indexes.get(index.name, (None, []))
    if snapshot_id != index.current_id:
        entries = list(_entries_in(index))
        lake.file_indexes[index.name] = index.current_id, entries
    return entries


def _entries_in(index: StoredTable) -> Iterator[Entry]:
    """The index has no delete files, so its Parquet is read as it is, without the imports of PyIceberg's reader."""
    from pyarrow.parquet import ParquetFile

    for task in index.iceberg.scan().plan_files():
        with index.iceberg.io.new_input(task.file.file_path).open() as stream:
            rows = ParquetFile(stream).read()
        columns = [rows[name].to_pylist() for name in Entry._fields if name in rows.schema.names]  # format 1 had fewer
        yield from (Entry(*fields) for fields in zip(*columns, strict=True))
