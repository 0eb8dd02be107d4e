"""Which of the raw log's batches a table stands for, and what each of its commits did to its rows.

Each merge records this in its own snapshot, so it is atomic with the rows and follows them through time. A copy in
the table's properties answers when those snapshots have expired.
"""

from __future__ import annotations

from typing import NamedTuple

from lakehouse.iceberg import retry
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.model import Progress, TableState

# No definition has this fingerprint, so the next merge builds such a table's rows again.
UNKNOWN_RULES = "unknown"


def recorded_in(stored: StoredTable, snapshot_id: int | None = None) -> Snapshot | None:
    """Return the nearest snapshot, from this one back, that records progress."""
    return next((snapshot for snapshot in stored.lineage(snapshot_id) if snapshot.commit.progress), None)


def of(stored: StoredTable) -> Progress:
    """Return what the table's current rows stand for."""
    if (snapshot := recorded_in(stored)) and snapshot.commit.progress:
        return snapshot.commit.progress
    state = stored.state
    if state.progress is None:
        return Progress()
    # The copy speaks for an ancestor that has expired, or lies beyond a gap. After Iceberg's own rollback, or a
    # REPLACE TABLE, it may be of no ancestor.
    oldest = min(stored.lineage(), key=lambda snapshot: snapshot.sequence_number, default=None)
    forks = {snapshot.parent_id for snapshot in stored.lineage(state.progress_snapshot or -1)}
    is_replaced = bool(forks) and (oldest is None or oldest.parent_id in (None, *forks))
    is_abandoned = is_replaced or state.progress_sequence > (oldest.sequence_number if oldest else 0)
    return state.progress.but(rules=UNKNOWN_RULES) if is_abandoned else state.progress


def at(stored: StoredTable, snapshot: Snapshot) -> Progress | None:
    """Return what a snapshot stands for, or None if every record of that has expired."""
    if recorded := recorded_in(stored, snapshot.id):
        return recorded.commit.progress
    if snapshot.id in stored.state.kept_progress:
        return stored.state.kept_progress[snapshot.id]
    if list(stored.lineage(snapshot.id))[-1].parent_id is None:  # it precedes the first merge
        return Progress()
    lineage = list(stored.lineage())
    if snapshot not in lineage:
        return None
    # The merge before it has expired, but the next one says what it found.
    later = (one.commit.previous for one in reversed(lineage[: lineage.index(snapshot)]))
    return next(filter(None, later), None) or of(stored)


def remember_tagged(lake: Lake, stored: StoredTable) -> None:
    """Copy what each tag stands for, where that is recorded only in an ancestor, which may expire."""
    tagged = [stored.snapshots[snapshot_id] for snapshot_id in stored.refs("tag").values()]
    kept = {one.id: found for one in tagged if not one.commit.progress and (found := at(stored, one))}
    if kept != stored.state.kept_progress:
        retry.remember(lake, stored.name, TableState(kept_progress=kept))


def remember(lake: Lake, stored: StoredTable) -> None:
    """Copy the progress to the table's properties, unless it is there."""
    snapshot = recorded_in(stored)
    if snapshot and stored.state.progress_snapshot != snapshot.id:
        copy = TableState(
            progress=snapshot.commit.progress, progress_snapshot=snapshot.id, progress_sequence=snapshot.sequence_number
        )
        retry.remember(lake, stored.name, copy)


class Counts(NamedTuple):
    """What a commit did to a table's rows."""

    inserted: int = 0
    updated: int = 0
    deleted: int = 0
    superseded: int = 0
    """Changes that lost to a later one for the same key."""

    @staticmethod
    def of(snapshot: Snapshot) -> Counts:
        commit = snapshot.commit
        if commit.action in ("load", "extend", "append"):
            return Counts(snapshot.count("added-records"), 0, commit.replaced, commit.superseded)
        inserted, updated, deleted = (
            getattr(commit, verb) or max(0, snapshot.count(f"spark.merge-into.num-target-rows-{verb}"))
            for verb in ("inserted", "updated", "deleted")
        )
        return Counts(inserted, updated, deleted, commit.superseded)

    def __str__(self) -> str:
        return ", ".join(f"{count} {verb}" for verb, count in self._asdict().items())

    @property
    def growth(self) -> int:
        return self.inserted - self.deleted


def was_edited(stored: StoredTable) -> bool:
    """Whether the table may hold values that are not the log's: from an outside write, or a repair from an export."""
    writes = (
        snapshot for snapshot in stored.lineage() if not snapshot.keeps_rows and not _is_first_and_empty(snapshot)
    )
    return stored.state.edited or any(snapshot.commit.action in (None, "repair") for snapshot in writes)


def remember_edits(lake: Lake, stored: StoredTable) -> None:
    """Keep `was_edited` true once the snapshots that show it have gone."""
    if stored.role == "table" and was_edited(stored) and not stored.state.edited:
        retry.remember(lake, stored.name, TableState(edited=True))


def _is_first_and_empty(snapshot: Snapshot) -> bool:
    """Iceberg makes such a snapshot for a branch of a new table."""
    return snapshot.parent_id is None and not snapshot.count("total-records")
