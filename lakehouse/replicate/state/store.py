"""A database's state store: one Iceberg table, with all that a sync remembers besides the raw logs and the tables.

Its rows are the ledgers and the thinned snapshots of the database's tables, each in a partition of its own. Its
properties are the small records of `StoreState`.
Whatever concerns a table goes by its raw log's UUID, so a new raw log starts afresh.

Reading it takes no Spark. The raw log and the merge's snapshot stay the truth: a store that lags only costs a look.
"""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import pyarrow as pa

from lakehouse.config import Database, Table
from lakehouse.config.table import Partition
from lakehouse.iceberg import ddl, registry, scan, writers
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.model import Commit, Cutoff, Limit, Reason, StoreState

LEDGER_SCHEMA = pa.schema(
    {
        "file": pa.string(),
        "stamp": pa.string(),
        "digest": pa.string(),
        "batch": pa.int64(),
        "generation": pa.int64(),
        "held_because": pa.string(),
        "modified": pa.float64(),
        "is_outdated": pa.bool_(),
        "found_at": pa.string(),
        "seen_after": pa.int64(),
        "stream": pa.string(),
        "first_offset": pa.int64(),
        "last_offset": pa.int64(),
        "newest_ms": pa.int64(),
    }
)
COLUMNS = {
    "owner": pa.string(),  # a raw log's UUID, one of the two indexes below, or what its name starts with
    "table_name": pa.string(),
    **{column.name: column.type for column in LEDGER_SCHEMA},
    "tables": pa.list_(pa.string()),
    "other_tables": pa.list_(pa.string()),
    "tenure": pa.string(),
    "record": pa.string(),
}
HISTORY_SCHEMA = pa.schema((name, COLUMNS[name]) for name in ("first_offset", "batch", "record"))
"""That of the MySQL engine's schema history: a statement's position, a record's number, and the record."""
SNAPSHOTS_SCHEMA = pa.schema((name, COLUMNS[name]) for name in ("newest_ms", "tenure"))
TRANSACTION_FILES, EVENT_FILES = "transaction_files", "event_files"
"""The indexes of which tables have rows in each of DMS's CDC_TXN files, and in events whose path names no table."""
SHARED_FILES_SCHEMA = pa.schema(
    (name, COLUMNS[name]) for name in ("file", "stamp", "tables", "other_tables", "modified")
)
LOST = "state_lost"
"""The reason why a table is out of step once the store that its raw log was made with has gone."""


@dataclass
class _Memory:
    """What a `Lake` has read of one store."""

    lock: threading.RLock = field(default_factory=threading.RLock)
    is_loaded: bool = False
    table: StoredTable | None = None
    state: StoreState = field(default_factory=StoreState)
    rows: dict[str, tuple[list[str], pa.Table]] = field(default_factory=dict)
    """By owner, with the files that they were read from."""
    deferred: dict[str, list[pa.Table]] = field(default_factory=dict)
    covered: set[int | None] = field(default_factory=lambda: {None})
    """The raw logs' snapshots that `state` is known to be no older than."""


@dataclass
class _Memories:
    by_store: dict[str, _Memory] = field(default_factory=dict)
    pins: set[object] = field(default_factory=set)
    """One for each block of `loaded_once` that is under way."""


_memories: WeakKeyDictionary[object, _Memories] = WeakKeyDictionary()


def _memories_of(lake: Lake) -> _Memories:
    return _memories.setdefault(lake.metadata, _Memories())


@contextmanager
def loaded_once(lake: Lake) -> Iterator[None]:
    """Load each store once for the length of the block, and again only after a write or a `reload`."""
    memories = _memories_of(lake)
    for memory in list(memories.by_store.values()):
        memory.is_loaded = False
    memories.pins.add(pin := object())
    try:
        yield
    finally:
        memories.pins.remove(pin)


class Store:
    """Making one costs nothing, and any number of threads may share it. One that does not exist reads as empty."""

    def __init__(self, lake: Lake, database: Database) -> None:
        self.database, self.name = database, database.state_store
        self._lake, self._memories = lake, _memories_of(lake)
        self._memory = self._memories.by_store.get(self.name) or self._memories.by_store.setdefault(
            self.name, _Memory()
        )

    @property
    def table(self) -> StoredTable | None:
        return self._loaded()[0]

    @property
    def state(self) -> StoreState:
        return self._loaded()[1]

    def reload(self) -> "Store":
        """Have the store loaded again, to see what racing runs have written, and return it."""
        with self._memory.lock:
            self._memory.is_loaded = False
            self._lake.forget(self.name)
        return self

    def create(self) -> StoredTable:
        """Return the store's table, having made it, or brought it in line with the settings."""
        with self._memory.lock:
            table = self.table
            wanted = ddl.standard_properties(self._lake, "state")
            if table and wanted.items() <= table.properties.items() and COLUMNS.keys() <= table.columns.keys():
                return table
            self.reload()
            return ddl.ensure(self._lake, ddl.Wanted(self.name, "state", COLUMNS, [Partition("owner")]))

    def save(self, state: StoreState) -> None:
        """Store the given fields and members in one commit. All others stay as racing runs have left them."""
        with self._memory.lock:
            self.create()
            retrying(self._lake, self.name, lambda: self._lake.set_properties(self.name, state.written()))
            self.reload()

    def reasons(self, log: StoredTable) -> dict[str, Reason]:
        """Return what is recorded against the raw log's table, by name."""
        with self._memory.lock:
            if log.current_id not in self._memory.covered:  # a racing run stores a batch's reasons just before it
                self.reload()._memory.covered.add(log.current_id)
        lost = {} if self.is_that_of(log) else {LOST: self._lost(log)}
        return lost | self.state.reasons_by_log.get(log.uuid, {})

    def note_own(self, logged: Snapshot) -> None:
        """Learn that this run has made a raw log's snapshot, so that no other has stored reasons for it."""
        if logged.parent_id in self._memory.covered:
            self._memory.covered.add(logged.id)

    def set_reasons(self, log: StoredTable, reasons: Mapping[str, Reason | None]) -> None:
        """Store each of these, or remove it if it is None."""
        if not any(reason or name in self.reasons(log) for name, reason in reasons.items()):
            return
        known = self.reload().reasons(log)  # a racing run may have removed one that has to outlast this run
        if changed := {f"{log.uuid}.{name}": new for name, new in reasons.items() if new != known.get(name)}:
            self.save(StoreState(reason=changed))

    def is_that_of(self, log: StoredTable) -> bool:
        """Whether this is the store that the raw log was made with. If not, that one was dropped."""

        def is_named(table: StoredTable | None) -> bool:
            return table is not None and table.uuid == log.state.store

        return is_named(self.table) or is_named(self.reload().table)

    def _lost(self, log: StoredTable) -> Reason:
        erases = " Run each erase again, since rows that arrived after one are no longer reported." * log.state.erased
        text = (
            f"{self.name} was dropped. With it went what was known to be wrong with this table, and which files had "
            f"been renamed or passed over.{erases}"
        )
        return Reason(text=text)

    def rows(self, owner: str, schema: pa.Schema) -> pa.Table:
        """Return these columns of one owner's rows, in no order."""
        try:
            saved = self._saved_rows(owner, schema)
        except FileNotFoundError:  # upkeep or an erase has removed files of the version that was loaded
            saved = self.reload()._saved_rows(owner, schema)
        deferred = self._memory.deferred.get(owner)
        return pa.concat_tables([saved, *deferred]) if deferred else saved

    def has_rows(self, owner: str) -> bool:
        """Whether the owner has any rows. No data file is read."""
        return owner in self._memory.deferred or bool((table := self.table) and _files_of(table, owner))

    def append(self, owner: str, rows: pa.Table, table_name: str | None = None) -> None:
        """Add rows that have any of the store's columns. Rows that racing runs both add are harmless."""
        rows = rows.append_column("owner", pa.repeat(owner, len(rows)))
        rows = rows.append_column("table_name", pa.repeat(table_name, len(rows))) if table_name else rows
        lake, commit = self._lake, Commit(action="index")
        with self._memory.lock:
            retrying(lake, self.name, lambda: writers.append(lake, self.reload().create(), rows, commit))
            self.reload()

    def defer(self, owner: str, rows: pa.Table) -> None:
        """Keep rows that only save work until a sync appends them, since what only looks must not write."""
        with self._memory.lock:
            self._memory.deferred.setdefault(owner, []).append(rows)

    def append_deferred(self) -> None:
        """Append the rows that were deferred."""
        with self._memory.lock:
            for owner, parts in list(self._memory.deferred.items()):
                self.append(owner, pa.concat_tables(parts))
                del self._memory.deferred[owner]

    def _loaded(self) -> tuple[StoredTable | None, StoreState]:
        memory = self._memory
        with memory.lock:
            if not (memory.is_loaded and self._memories.pins):
                if self._memories.pins:  # what this thread remembers may be older than what another has written
                    self._lake.forget(self.name)
                table = self._lake.find(self.name, "state")
                if _version(table) != _version(memory.table):
                    memory.state = StoreState.read(table.properties) if table else StoreState()
                    memory.covered.update(last.log_snapshot for last in memory.state.last_sync.values() if last)
                memory.table, memory.is_loaded = table, True
            return memory.table, memory.state

    def _saved_rows(self, owner: str, schema: pa.Schema) -> pa.Table:
        if not (table := self.table):
            return schema.empty_table()
        paths, (read_from, rows) = _files_of(table, owner), self._memory.rows.get(owner, (None, None))
        if paths != read_from:
            parts = (scan.read_file(table, path, schema.names).cast(schema) for path in paths)  # it has no delete files
            rows = pa.concat_tables([schema.empty_table(), *parts]).combine_chunks()  # a scan pays for each chunk
            self._memory.rows[owner] = paths, rows
        return rows


def for_new_log(lake: Lake, table: Table) -> str:
    """Return the UUID of the store that a new raw log is to name, having made the store if it is the first."""
    store = Store(lake, table.database)
    if not store.table:  # a new one would hide the store of a catalog that was lost
        registry.require_registered(lake, lake.config.locate(table.raw_log)[0])
    return store.create().uuid


def limit_of(lake: Lake, table: Table, log: StoredTable, cutoff: Cutoff | None = None) -> Limit | None:
    """Return how far the table may be merged, by that cutoff or the stored one. None if it is not consistent."""
    if not table.database.consistent:
        return None
    limit = (cutoff or Store(lake, table.database).state.cutoff).limits.get(table.name)
    return limit if limit and limit.log == log.uuid else Limit(log=log.uuid)


def _version(table: StoredTable | None) -> tuple[str, str] | None:
    return (table.uuid, table.iceberg.metadata_location) if table else None


def _files_of(store: StoredTable, owner: str) -> list[str]:
    """Return the data files of one owner's partition, the oldest first."""
    io, snapshot, key = store.iceberg.io, store.iceberg.current_snapshot(), owner.encode()
    entries = [
        entry
        for manifest in (scan.manifests_of(io, snapshot) if snapshot else ())
        if all((part.lower_bound or b"") <= key <= (part.upper_bound or key) for part in manifest.partitions or ())
        for entry in scan.entries_of(io, manifest)
        if entry.data_file.partition[0] == owner
    ]
    return [entry.data_file.file_path for entry in sorted(entries, key=lambda entry: entry.sequence_number or 0)]
