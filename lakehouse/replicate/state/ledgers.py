"""Which files the raw log has taken, and which are held.

The raw log is the truth: each row names its file, digest and batch. The ledger is a quick way to it without Spark.
A batch's entries ride in its snapshot's summary, and move to the state store from time to time. If snapshots expire
before that, or the store is dropped, `recover` finds the entries again in the log's rows.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import cached_property
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.expressions import GreaterThan, Reference
from pyiceberg.expressions.literals import literal

from lakehouse.columns.log_columns import DELIVERY_FIELDS
from lakehouse.config import Table
from lakehouse.formats.deliveries import Delivery
from lakehouse.formats.file_names import SOURCE_PREFIX
from lakehouse.formats.landed_files import LandedFile
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import remember
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.model import Batches, Entry, TableState
from lakehouse.replicate.expressions import InBatches
from lakehouse.replicate.state.store import LEDGER_SCHEMA, LOST, Store

MAX_ENTRIES_IN_SUMMARY = 50
MAX_UNINDEXED = 100
FILES_PER_LOOK_UP = 100_000
RECOVERED_STAMP = "~%012d"
"""The log's rows do not tell a file's stamp, only a second before which it was written."""

ROWS_AT_A_TIME = 10_000
CHANGED = (
    "its content changed after it was taken. If the source was reloaded, run `lakehouse reload --latest`; "
    "if rows were added, run `lakehouse replay`; if they were corrected, run `lakehouse reload`"
)
"""Why a file is held until it has been judged. Any other reason is that judgement, and beats this."""


@dataclass(frozen=True)
class Ledger:
    """A raw log's entries: those `indexed` in the state store, and those that only the log has so far."""

    log: StoredTable
    indexed: Entries
    unindexed: Sequence[Entry]
    is_complete: bool

    @cached_property
    def entries(self) -> Entries:
        return self.indexed + Entries.of(self.unindexed)

    @cached_property
    def last_batch(self) -> int:
        return int(self.entries.greatest("batch"))

    @cached_property
    def generation(self) -> int:
        return int(self.entries.greatest("generation"))

    @cached_property
    def taken(self) -> Entries:
        """The entries of this generation's files, but for those that are held."""
        return self._taken(self.entries)

    @cached_property
    def mended_through(self) -> int:
        """The last batch that a reading of the source has put right, or 0."""
        return int(self.taken.under(SOURCE_PREFIX).greatest("seen_after"))

    @cached_property
    def moves(self) -> dict[str, str]:
        """For each path to which a file was moved or copied, the path that its rows are logged under."""
        moved = self._taken(self.entries.where(self.entries["found_at"].is_valid()))
        return dict(zip(moved["found_at"].to_pylist(), moved["file"].to_pylist(), strict=True))

    def taken_among(self, paths: Collection[str]) -> dict[str, list[Entry]]:
        """Return these files' `taken` entries. One has several once it has been touched or replayed."""
        return self._taken(self.entries.of_files(paths)).by_file()

    def of_stream(self, stream: str) -> Entries:
        """Return the `taken` entries of one stream."""
        return self.taken.where(pc.equal(self.taken["stream"], stream))

    def with_lateness(self, delivery: Delivery) -> Delivery:
        """Return the delivery with whether a later one of its stream has been taken, if it has an offset."""
        if delivery.offset is None:
            return delivery
        return delivery._replace(is_late=delivery.offset < self._greatest_offsets.get(delivery.stream, 0))

    @cached_property
    def _greatest_offsets(self) -> dict[str, int]:
        of_streams = self.taken.where(self.taken["first_offset"].is_valid()).rows
        greatest = of_streams.group_by("stream", use_threads=False).aggregate([("first_offset", "max")])
        return dict(zip(greatest["stream"].to_pylist(), greatest["first_offset_max"].to_pylist(), strict=True))

    def recovered_since(self, time: float) -> Entries:
        """Return the `taken` entries that only the log's rows told, and whose files may be that new."""
        return self.taken.where(pc.greater(self.taken["stamp"], RECOVERED_STAMP % time))

    def has_digest(self, digest: str) -> bool:
        return bool(self.entries.where(pc.equal(self.entries["digest"], digest)))

    def untaken(self, files: Iterable[LandedFile]) -> list[LandedFile]:
        """Return those of these files that are pending or held."""
        return [file for file, _ in self._untaken(files)]

    def pending(self, files: Iterable[LandedFile]) -> list[LandedFile]:
        return [file for file, reason in self._untaken(files) if not reason]

    def held(self, files: Iterable[LandedFile]) -> dict[str, str]:
        """Return the reason for each of these files that is held."""
        return {file.path: reason for file, reason in self._untaken(files) if reason}

    def _taken(self, entries: Entries) -> Entries:
        return entries.where(pc.and_(pc.equal(entries["generation"], self.generation), pc.invert(_is_held(entries))))

    def _untaken(self, files: Iterable[LandedFile]) -> Iterator[tuple[LandedFile, str | None]]:
        """Yield each file that has not been taken as it is now, with the reason if it is held."""
        remaining = iter(files)
        while some := list(islice(remaining, FILES_PER_LOOK_UP)):
            paths = own_paths = [file.path for file in some]
            if self.moves:
                paths = [self.moves.get(path, path) for path in own_paths]
            known = self.entries.of_files([*paths, *own_paths] if self.moves else paths)
            entries = self._taken(known)
            taken = set(zip(entries["file"].to_pylist(), entries["stamp"].to_pylist(), strict=True))
            held = sorted(known.where(_is_held(known)), key=lambda entry: entry.held_because != CHANGED)
            reasons = {(entry.file, entry.stamp): entry.held_because for entry in held}
            for file, path in zip(some, paths, strict=True):
                own, first = (file.path, file.stamp), (path, file.stamp)
                if own not in taken and first not in taken:
                    yield file, reasons.get(first) or reasons.get(own)


def _is_held(entries: Entries) -> pa.ChunkedArray:
    return pc.not_equal(entries["held_because"], "").fill_null(False)


def with_offsets(entry: Entry, delivery: Delivery) -> Entry:
    """Return the entry with the offsets that it stands for."""
    entry = entry._replace(stream=delivery.stream or None, first_offset=delivery.offset)
    if delivery.last_offset is None:
        return entry
    newest_ms = (delivery.written_at - datetime(1970, 1, 1)) // timedelta(milliseconds=1) if delivery.written_at else -1
    return entry._replace(last_offset=delivery.last_offset, newest_ms=newest_ms)


def load(lake: Lake, table: Table) -> Ledger:
    """Return the ledger as far as metadata tells."""
    log, store = lake.table(table.raw_log), Store(lake, table.database)
    # Either may have been loaded before a racing run added to both.
    if not (ledger := _of(log, store)).is_complete:
        ledger = _of(log, store.reload())
    if ledger.last_batch > (_newest_batch(log) or 0):  # no merge may count a batch that it has not read
        ledger = _of(lake.reloaded(table.raw_log), store)
    return ledger


def _newest_batch(log: StoredTable) -> int | None:
    """Return the log's last batch, unless its snapshot has expired."""
    return next((one.commit.batch for one in log.lineage() if one.commit.batch and one.count("added-records")), None)


def _of(log: StoredTable, store: Store) -> Ledger:
    indexed = Entries(store.rows(log.uuid, LEDGER_SCHEMA))
    covered = int(indexed.greatest("batch"))
    recent: list[Entry] = []
    for snapshot in log.lineage():
        if 0 < snapshot.commit.batch <= covered and snapshot.count("added-records"):
            break
        recent += entries_of(snapshot)
    if (newest := _newest_batch(log)) is None:  # its snapshots have expired, but the files' statistics still tell
        is_uncovered = GreaterThan(term=Reference("_cdc_batch"), value=literal(covered))
        is_complete = not list(log.iceberg.scan(is_uncovered).plan_files())
    else:
        is_complete = {entry.batch for entry in recent} >= set(range(covered + 1, newest + 1))
    known = (
        set(indexed.of_files([entry.file for entry in recent])) if any(not entry.batch for entry in recent) else set()
    )
    return Ledger(log, indexed, [entry for entry in reversed(recent) if entry not in known], is_complete)


def recover(lake: Lake, table: Table) -> Ledger:
    """Return the whole ledger, at the price of a Spark query in the rare case that metadata does not tell."""
    ledger = load(lake, table)
    if ledger.is_complete:
        return ledger
    covered = int(ledger.indexed.greatest("batch"))
    rows = lake.read(table.raw_log, ledger.log.current_id).where(f"_cdc_batch > {covered}")
    logged_at = "timestampdiff(SECOND, TIMESTAMP_NTZ '1970-01-01', _cdc_ingested_at) + 1"
    stamp = f"format_string('{RECOVERED_STAMP}', {logged_at})"
    found = rows.selectExpr("_cdc_file", stamp, "_cdc_digest", "_cdc_batch", "_cdc_generation", *DELIVERY_FIELDS)
    entries = (with_offsets(Entry(*row[:5]), Delivery(*row[5:])) for row in found.distinct().collect())
    return Ledger(ledger.log, ledger.indexed, [*ledger.unindexed, *entries], False)


def entries_of(snapshot: Snapshot) -> list[Entry]:
    return numbered(snapshot.commit.files, snapshot)


def numbered(entries: Sequence[Entry], snapshot: Snapshot) -> list[Entry]:
    """A commit without rows conflicts with nothing, so it cannot claim a batch number."""
    return list(entries) if snapshot.count("added-records") else [entry._replace(batch=0) for entry in entries]


def repair(lake: Lake, table: Table) -> Ledger:
    """Return the whole ledger, and write to the store what only the log's rows still told."""
    ledger, store = recover(lake, table), Store(lake, table.database)
    if not store.is_that_of(ledger.log):
        if ledger.last_batch:
            lost = store.reasons(ledger.log)[LOST]
            store.set_reasons(ledger.log, {LOST: lost.model_copy(update={"generation": ledger.generation})})
        remember(lake, table.raw_log, TableState(store=store.create().uuid))
        return repair(lake, table)
    if ledger.is_complete:
        return ledger
    index(lake, ledger, table)
    return repair(lake, table)


def index(lake: Lake, ledger: Ledger, table: Table, more: Sequence[Entry] = ()) -> None:
    """Write the unindexed entries, and `more`, to the store. An entry that racing runs both write is harmless."""
    if entries := [*ledger.unindexed, *more]:
        Store(lake, table.database).append(ledger.log.uuid, Entries.of(entries).rows, table.name)


@dataclass(frozen=True)
class Entries:
    """Many entries, kept in Arrow. Narrow them down first, and iterate last: only iterating makes Python objects.

    Each method that narrows scans them all, so ask about many paths at once, and not about each in a loop.
    """

    rows: pa.Table

    @staticmethod
    def of(entries: Sequence[Entry]) -> Entries:
        return Entries(pa.Table.from_pylist([entry._asdict() for entry in entries], LEDGER_SCHEMA))

    def __add__(self, other: Entries) -> Entries:
        return Entries(pa.concat_tables([self.rows, other.rows]))

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[Entry]:
        for batch in self.rows.to_batches(ROWS_AT_A_TIME):
            yield from map(Entry._make, zip(*(batch[name].to_pylist() for name in Entry._fields), strict=True))

    def __getitem__(self, field: str) -> pa.ChunkedArray:
        return self.rows[field]

    def where(self, is_kept: pa.ChunkedArray) -> Entries:
        # Filtering copies, and most filters keep everything.
        return self if pc.all(is_kept, skip_nulls=False).as_py() else Entries(self.rows.filter(is_kept))

    def of_files(self, paths: Collection[str]) -> Entries:
        return self.where(pc.is_in(self["file"], pa.array(list(paths), pa.string())))

    def under(self, prefix: str) -> Entries:
        return self.where(pc.starts_with(self["file"], prefix))

    def not_under(self, prefix: str) -> Entries:
        return self.where(pc.invert(pc.starts_with(self["file"], prefix)))

    def in_batches(self, batches: Batches) -> Entries:
        """Return the entries of each batch that is among these, whole or in part."""
        return self.where(pa.array(InBatches(batches.root).evaluate(pa.table({"_cdc_batch": self["batch"]}))))

    def greatest(self, field: str) -> float:
        """Return the greatest value of a numeric field, or 0."""
        return pc.max(self[field]).as_py() or 0

    def count_files(self) -> int:
        return len(self["file"].unique())

    def paths(self) -> Iterator[str]:
        """Yield each entry's file, so one with several entries comes several times."""
        for start in range(0, len(self), ROWS_AT_A_TIME):
            yield from self["file"].slice(start, ROWS_AT_A_TIME).to_pylist()

    def by_file(self) -> dict[str, list[Entry]]:
        """Return each file's entries, in no order."""
        files: dict[str, list[Entry]] = {}
        for entry in self:
            files.setdefault(entry.file, []).append(entry)
        return files
