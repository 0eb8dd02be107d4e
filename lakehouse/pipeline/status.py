"""How a table stands: what waits, what is held, and what is behind. All of it without Spark."""

from dataclasses import dataclass

from lakehouse.config import Table
from lakehouse.iceberg.lake import Lake
from lakehouse.pipeline import history, reports
from lakehouse.pipeline.intake import ledger as ledgers
from lakehouse.pipeline.intake import quarantine
from lakehouse.pipeline.merging import audit, progress
from lakehouse.pipeline.upkeep import health
from lakehouse.sources.listing import LandedFile, Landing, waited_seconds


@dataclass(frozen=True)
class Intake:
    pending: list[LandedFile]
    held: dict[str, str]
    is_emptied: bool
    """Files were taken from the folder, and now it has none."""


def is_set_up(lake: Lake, table: Table) -> bool:
    return lake.find(table.file_index) is not None  # it is created last


def intake(lake: Lake, table: Table, landing: Landing) -> Intake:
    files = landing.files
    if not is_set_up(lake, table):
        return Intake(files, {}, False)
    ledger = ledgers.load(lake, table)
    had_files = any(not entry.file.startswith(("_commands/", "_streams/")) for entry in ledger.in_force)
    return Intake(ledger.pending(files), ledger.held(files), had_files and not files)


def behind(lake: Lake, table: Table) -> list[str]:
    """The tables downstream of the raw log that a sync would bring up to date."""
    if not is_set_up(lake, table):
        return []
    stored, ledger = lake.table(table.name), ledgers.load(lake, table)
    failed = audit.waiting(stored)
    audited = progress.Progress.parse(failed.fact("progress") or "").through if failed else 0
    unmerged = not ledger.is_complete or ledger.last_batch > max(progress.of(stored).through, audited)
    return [
        *([table.name] if unmerged else []),
        *([table.history_table] if table.history and not history.is_fresh(lake, table) else []),
        *(r.name for r in lake.config.reports_on(table) if not reports.is_fresh(r, lake.find(r.name), stored)),
    ]


def summary(lake: Lake, table: Table, landing: Landing) -> dict[str, object]:
    found = intake(lake, table, landing)
    stored = lake.table(table.name) if is_set_up(lake, table) else None
    merged = stored and (progress.recorded_in(stored) or stored.current)
    return {
        "table": table.name,
        "snapshot_id": stored and stored.current_id,
        "merged_at": merged and merged.committed_at.isoformat(timespec="seconds"),
        "lag_seconds": waited_seconds(found.pending),
        "pending_files": len(found.pending),
        "held_files": found.held,
        "quarantined_rows": quarantine.count(lake, table) if stored else 0,
        "landing_emptied": found.is_emptied,
        "behind": behind(lake, table),
        "audit_waiting": bool(stored and audit.waiting(stored)),
        "file_health": stored and health.file_health(stored, table)._asdict(),
    }
