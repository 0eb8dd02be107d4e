"""Take a whole database back to a cut."""

from dataclasses import dataclass

from lakehouse.config import Database, Table
from lakehouse.errors import ConfigError
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.pipeline import cuts, sync
from lakehouse.pipeline.cuts import pinning, recording
from lakehouse.pipeline.recovery import timeline
from lakehouse.pipeline.results import TableResult
from lakehouse.pipeline.roster import Roster


@dataclass(frozen=True)
class Rollback:
    """What a rollback would do, to be shown before it is done."""

    database: Database
    cut: cuts.Cut
    targets: list[tuple[Table, Snapshot | None]]
    """Each table that has changed since the cut, with its snapshot there."""
    newer: list[str]
    """The tables that the cut does not have. They stay as they are."""


def plan(roster: Roster, database: str, reference: str) -> Rollback:
    """Raises ConfigError unless every table can be taken back."""
    lake = roster.lake
    cut, targets, newer = cuts.resolve(lake, database, reference), [], []
    for table in roster.select([database]):
        if not (stored := lake.find(table.name, "table")):
            continue
        if table.name not in cut.snapshots:
            newer.append(table.name)
        elif not stored.has_rows_of(snapshot_id := cut.snapshots[table.name]):
            if snapshot_id and snapshot_id not in stored.snapshots:
                raise ConfigError(pinning.gone(cut, table.name))
            targets.append((table, stored.snapshots[snapshot_id] if snapshot_id else None))
    return Rollback(lake.config.databases[database], cut, targets, newer)


def rollback(lake: Lake, planned: Rollback) -> list[TableResult]:
    """Restore each table, record that as one new cut, and let history and reports follow.

    If it is interrupted, no sync records a cut until it has been run again.
    """
    database = planned.database
    recording.mark_rollback(lake, database.name, planned.cut.number)
    for table, target in planned.targets:
        timeline.restore(lake, table, target)
    return sync.follow_all(lake, [table for table, _ in planned.targets], ends_rollback=database)
