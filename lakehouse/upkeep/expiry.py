"""Expire a table's old snapshots, and remove the files that nothing refers to."""

import logging
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import pairwise

from lakehouse.config.table import Upkeep
from lakehouse.errors import ConflictError
from lakehouse.iceberg import maintenance
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import remember
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.model import TableState
from lakehouse.replicate.checks import integrity
from lakehouse.replicate.state import table_progress, thinned
from lakehouse.replicate.state.thinned import UnthinnedTable

logger = logging.getLogger(__name__)


def due_at(stored: StoredTable, settings: Upkeep) -> datetime | None:
    """Return when some snapshot is old enough to go, but no sooner than a day after the last expiry. None for never."""
    spared = {stored.current_id, *stored.refs("tag").values()}
    oldest = min((one.committed_at for one in stored.snapshots.values() if one.id not in spared), default=None)
    if not (oldest and stored.current) or stored.current.committed_at <= oldest:
        return None
    # Iceberg expires by when a snapshot was made, so this one stays as long as any that was made before it.
    replaced = (
        datetime.fromtimestamp(successor.timestamp_ms / 1000, UTC)
        for entry, successor in pairwise(stored.iceberg.history())
        if (snapshot := stored.snapshots.get(entry.snapshot_id)) and snapshot.committed_at <= oldest
    )
    due, tidied_at = max([oldest, *replaced]) + timedelta(days=settings.snapshot_days), stored.state.tidied_at
    return max(due, tidied_at + timedelta(days=1)) if tidied_at else due


def expire(lake: Lake, name: str, kept: timedelta, orphan_age: timedelta, held: Collection[int] = ()) -> None:
    """Expire the snapshots that have not been current within `kept`, but for those `held`, and remove old orphans."""
    logger.info("%s: expiring snapshots and removing orphans", name)
    now = datetime.now(UTC)
    maintenance.rewrite_manifests(lake, name)
    stored = with_records_saved(lake, name)
    if stored.allows_expiry:
        start = datetime.now(UTC) - kept
        maintenance.expire_snapshots(lake, name, _oldest_needed(thinned.load(lake, stored), start, held))
        thinned.forget_expired(lake, name)
        maintenance.remove_orphans(lake, name, now - orphan_age)
    remember(lake, name, TableState(tidied_at=now))


def with_records_saved(lake: Lake, name: str) -> StoredTable:
    """Copy what only the table's snapshots record to its properties. Returns the table that this was done for."""
    stored = lake.reloaded(name)
    table_progress.remember(lake, stored)
    if stored.refs("tag"):
        table_progress.remember_tagged(lake, thinned.load(lake, stored))
    if stored.role == "table":
        _remember_proof(lake, stored)
    return stored


def _remember_proof(lake: Lake, stored: StoredTable) -> None:
    """Spare the table a scan for want of the merges that prove it sound. A racing scan's verdict stands."""
    current, rows = stored.current, integrity.row_count(stored)
    if current and rows is not None and stored.state.checked != current.id and integrity.is_proven(stored, current):
        state = TableState(checked=current.id, checked_rows=rows)
        with suppress(ConflictError):
            lake.set_properties(
                stored.name, state.written(), {key: stored.properties.get(key) for key in state.written()}
            )
    table_progress.remember_edits(lake, stored)


def _oldest_needed(stored: UnthinnedTable, start: datetime, held: Collection[int]) -> datetime:
    """Return when the oldest snapshot was made that is needed to read one which is held or was current since `start`.

    Iceberg expires by when a snapshot was made. That of a quiet table is old, and was current a moment ago.
    """
    needed = {*stored.current_since(start), *held} & stored.snapshots.keys()
    sources = (
        stored.nearest_kept(one)
        for one in needed
        if stored.is_kept(one) or stored.snapshots[one].parent_id not in needed
    )
    return min([start, *(snapshot.committed_at for snapshot in sources)])
