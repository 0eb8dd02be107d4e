"""Sum up a table's Debezium events that lie beyond the cutoff, and say whether its snapshot is among them whole.

Only bookkeeping columns are read, so Spark is not needed.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyiceberg.expressions import GreaterThanOrEqual, Reference
from pyiceberg.expressions.literals import literal

from lakehouse.columns.log_columns import LOG_COLUMNS
from lakehouse.config import Database
from lakehouse.formats.file_names import SCHEMA_PREFIX, SOURCE_PREFIX, TOMBSTONES, kafka_place
from lakehouse.sources.files.transactions import waits
from lakehouse.sources.files.transactions.tails import Tail, columns_of
from lakehouse.sources.files.transactions.waits import Wait

READ = ("batch", "file", "line", "op", "load", "position", "snapshot", "committed_at", "ingested_at", "transaction")
SCHEMA = pa.schema({name: LOG_COLUMNS[name] for name in (f"_cdc_{name}" for name in (*READ, "transaction_order"))})
SNAPSHOT_MARKS = ("first", "true", "last")


class Piece(NamedTuple):
    """One batch's changes of one transaction."""

    batch: int
    transaction: str
    is_numbered: bool
    """False for a truncate outside any transaction."""
    committed_at: datetime | None
    ingested_at: datetime


class Loose(NamedTuple):
    """One batch's changes of one kind from one file, that name no transaction."""

    batch: int
    file: str
    kind: str
    """The snapshot's mark, `change`, or `free` for what cannot be half of anything, such as an erase."""
    snapshot_position: str | None
    committed_at: datetime | None
    ingested_at: datetime
    rows: int
    last_line: int

    @property
    def lacks_boundaries(self) -> bool:
        """Whether nothing tells which transaction or snapshot these are of."""
        return self.kind == "change" or (self.kind in SNAPSHOT_MARKS and not self.snapshot_position)


@dataclass
class Pieces:
    tail: Tail
    of_transactions: list[Piece] = field(default_factory=list)
    loose: list[Loose] = field(default_factory=list)
    counts: dict[str, int] = field(default_factory=dict)
    """How many of each transaction's events the table has logged. One that was delivered again counts once."""
    files_with_transactions: set[str] = field(default_factory=set)


def read(tail: Tail) -> Pieces:
    """Return the tail's events, summed up by transaction, or by file where they name none."""
    if not tail.batches:
        return Pieces(tail)
    # Loaded after the ledger, so that it has the rows of every batch which that knows.
    log = tail.lake.table(tail.table.raw_log)
    first, last = tail.batches.root[0][0], tail.batches.root[-1][1]
    marked, loose, files = [], list[Loose](), set[str]()
    for rows in columns_of(log, SCHEMA, GreaterThanOrEqual(term=Reference("_cdc_batch"), value=literal(first))):
        rows = rows.rename_columns([*READ, "order"])
        rows = rows.filter(pc.and_(pc.greater_equal(rows["batch"], first), pc.less_equal(rows["batch"], last)))
        rows = rows.filter(pc.invert(pc.starts_with(rows["file"], SOURCE_PREFIX)))
        named = rows.filter(rows["transaction"].is_valid())
        marked.append(named.select(["batch", "transaction", "order", "committed_at", "ingested_at"]))
        files.update(named["file"].unique().to_pylist())
        loose += map(Loose._make, _rows(_by_file(rows.filter(rows["transaction"].is_null()))))
    if not marked:
        return Pieces(tail)
    events = pa.concat_tables(marked)
    figures = [("order", "count"), ("committed_at", "max"), ("ingested_at", "min")]
    pieces = _rows(events.group_by(["batch", "transaction"]).aggregate(figures))
    counts = events.group_by("transaction").aggregate([("order", "count_distinct")])
    return Pieces(
        tail,
        [Piece(b, name, bool(count), *times) for b, name, count, *times in pieces if tail.batches.has(b, name)],
        [one for one in loose if tail.batches.has(one.batch, one.file)],
        dict(_rows(counts)),
        files,
    )


def _by_file(rows: pa.Table) -> pa.Table:
    is_free = pc.or_kleene(rows["load"], pc.equal(rows["op"], "E"))
    kind = pc.coalesce(rows["snapshot"], pc.if_else(is_free.fill_null(False), "free", "change"))
    position = pc.if_else(pc.is_in(kind, pa.array(SNAPSHOT_MARKS)), rows["position"], None)
    rows = rows.append_column("kind", kind).append_column("snapshot_position", position)
    figures = [("committed_at", "max"), ("ingested_at", "min"), ("line", "count"), ("line", "max")]
    return rows.group_by(["batch", "file", "kind", "snapshot_position"]).aggregate(figures)


def _rows(table: pa.Table) -> list[tuple[Any, ...]]:
    return list(zip(*(column.to_pylist() for column in table.columns), strict=True))


def latest_snapshot(pieces: Pieces) -> list[Loose]:
    """Return the rows of the latest snapshot beyond the cutoff. All of one snapshot's rows have one position."""
    rows = [one for one in pieces.loose if one.snapshot_position]
    newest = max(rows, key=lambda one: (one.committed_at or one.ingested_at, one.snapshot_position), default=None)
    return [one for one in rows if newest and one.snapshot_position == newest.snapshot_position]


def missing_start(database: Database, pieces: Pieces, tables: Sequence[Pieces]) -> Wait | None:
    """Say what the start of one of the `tables` still lacks: its snapshot, or the first file of a partition."""
    tail, snapshot = pieces.tail, latest_snapshot(pieces)
    if snapshot and snapshot[0].snapshot_position == tail.limit.snapshot:  # a row that was replayed, or sent again
        snapshot = []
    if all(tail.is_merged(one.batch, one.file) for one in snapshot):
        snapshot = []
    rows: list[Loose | Piece] = [*snapshot] or [*pieces.loose, *pieces.of_transactions]
    if not rows or not (snapshot or tail.is_new):
        return None
    committed_at = min(one.committed_at or one.ingested_at for one in rows)
    what = None if waits.is_excused(database, committed_at) else _lacks(pieces, snapshot, tables)
    return Wait(what, max(one.ingested_at for one in rows), committed_at) if what else None


def _lacks(pieces: Pieces, snapshot: list[Loose], tables: Sequence[Pieces]) -> str | None:
    tail, offsets = pieces.tail, dict[str, list[int]]()
    own = (path for path in tail.ledger.taken.not_under(SCHEMA_PREFIX).paths() if not TOMBSTONES.search(path))
    for partition, offset in filter(None, map(kafka_place, own)):
        offsets.setdefault(partition, []).append(offset)
    if tail.is_new and not tail.ledger.generation:
        for partition in sorted(partition for partition, firsts in offsets.items() if min(firsts)):
            return f"the file at offset 0 of {partition}, which may hold the snapshot of {tail.table.name}"
    marks = {one.kind for one in snapshot}
    if snapshot and not {"first", "last"} <= marks and not _is_only_row(snapshot, pieces, tables):
        hint = ". A flattening transform must add `source.snapshot`" if marks == {"true"} else ""
        return f"the {'last' if 'last' not in marks else 'first'} row of the snapshot of {tail.table.name}{hint}"
    # After a delete, an offset may be that of a tombstone which the sink left out.
    lines = {one.file: one.last_line for one in sorted(pieces.loose, key=lambda one: one.last_line)}
    for file in sorted({one.file for one in snapshot} - pieces.files_with_transactions):
        if place := kafka_place(file):
            expected = place[1] + lines[file]
            if min((first for first in offsets.get(place[0], ()) if first > place[1]), default=0) > expected:
                return f"the file at offset {expected} of {place[0]}, in the snapshot of {tail.table.name}"
    return None


def _is_only_row(snapshot: list[Loose], pieces: Pieces, tables: Sequence[Pieces]) -> bool:
    """A table's only row is marked `last`, but `first` in the first table. Then the snapshot must have moved on."""
    places = {(one.file, one.last_line) for one in snapshot}  # a reload logs the same line again
    if len(places) > 1 or any(one.rows > 1 for one in snapshot) or snapshot[0].kind == "true":
        return False
    others = [other for other in tables if other is not pieces]
    positions = {one.snapshot_position for other in others for one in other.loose}
    positions |= {other.tail.limit.snapshot for other in others}
    has_moved_on = snapshot[0].snapshot_position in positions or any(one.of_transactions for one in tables)
    return snapshot[0].kind == "last" or has_moved_on
