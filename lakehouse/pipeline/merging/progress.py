"""Which of the raw log's batches a table stands for.

Each merge records this in its own snapshot, so it is atomic with the rows and follows them through time. A copy in
the table's properties answers when those snapshots have expired.
"""

from __future__ import annotations

import json
from dataclasses import dataclass

from lakehouse.iceberg import sql
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.pipeline.intake.ledger import Ledger


@dataclass(frozen=True)
class Batches:
    """A set of batch numbers, as sorted inclusive ranges."""

    ranges: tuple[tuple[int, int], ...] = ()

    @staticmethod
    def between(first: int, last: int) -> Batches:
        return Batches(((first, last),) if first <= last else ())

    def __bool__(self) -> bool:
        return bool(self.ranges)

    def __contains__(self, batch: int) -> bool:
        return any(first <= batch <= last for first, last in self.ranges)

    def __or__(self, other: Batches) -> Batches:
        joined: list[tuple[int, int]] = []
        for first, last in sorted(self.ranges + other.ranges):
            if joined and first <= joined[-1][1] + 1:
                first, last = joined[-1][0], max(last, joined.pop()[1])
            joined.append((first, last))
        return Batches(tuple(joined))

    def __sub__(self, other: Batches) -> Batches:
        left = self.ranges
        for low, high in other.ranges:
            pieces = (
                piece for first, last in left for piece in ((first, min(last, low - 1)), (max(first, high + 1), last))
            )
            left = tuple((first, last) for first, last in pieces if first <= last)
        return Batches(left)

    @property
    def sql(self) -> str:
        return sql.any_of(f"_cdc_batch >= {first} AND _cdc_batch <= {last}" for first, last in self.ranges)


@dataclass(frozen=True)
class Progress:
    through: int = 0
    """Every batch up to this one has been dealt with."""
    live: Batches = Batches()
    """Those among them that count: not rolled back, not discarded, not replaced by a reload."""

    def __str__(self) -> str:
        return json.dumps({"through": self.through, "live": self.live.ranges})

    @staticmethod
    def parse(text: str) -> Progress:
        recorded = json.loads(text)
        return Progress(recorded["through"], Batches(tuple(map(tuple, recorded["live"]))))

    def caught_up(self, ledger: Ledger) -> Progress:
        if ledger.generation > self.through:
            return Progress(ledger.last_batch, Batches.between(ledger.generation, ledger.last_batch))
        return Progress(ledger.last_batch, self.live | Batches.between(self.through + 1, ledger.last_batch))

    def undone(self, ledger: Ledger) -> Batches:
        return Batches.between(max(1, ledger.generation), self.through) - self.live


def recorded_in(stored: StoredTable, snapshot_id: int | None = None) -> Snapshot | None:
    """The nearest snapshot, from this one back, that records progress."""
    return next((snapshot for snapshot in stored.lineage(snapshot_id) if snapshot.fact("progress")), None)


def of(stored: StoredTable) -> Progress:
    text = (recorded_in(stored) or stored).fact("progress")
    return Progress.parse(text) if text else Progress()


def remember(lake: Lake, stored: StoredTable) -> None:
    """Copy the progress to the table's properties, unless it is there."""
    snapshot = recorded_in(stored)
    if snapshot and stored.fact("progress-snapshot") != str(snapshot.id):
        facts = {"progress": snapshot.fact("progress"), "progress-snapshot": snapshot.id}
        retrying(lake, stored.name, lambda: lake.remember(stored.name, facts))
