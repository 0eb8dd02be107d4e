"""How a table stands: what waits, what is held, and the checks that warn. All of it without Spark."""

from __future__ import annotations

from dataclasses import dataclass

from lakehouse.config import Table
from lakehouse.iceberg.lake import Lake
from lakehouse.pipeline import audit, history, progress, quarantine, reports, upkeep
from lakehouse.pipeline import ledger as ledgers
from lakehouse.pipeline.integrity import Finding
from lakehouse.sources.listing import LandedFile, Landing, waited_seconds

SHOWN_FILES = 10


@dataclass(frozen=True)
class Intake:
    pending: list[LandedFile]
    held: dict[str, str]
    is_emptied: bool
    """Files were taken from the folder, and now it has none."""


def is_set_up(lake: Lake, table: Table) -> bool:
    return lake.find(table.file_index) is not None  # it is created last


def intake(lake: Lake, table: Table, landing: Landing) -> Intake:
    files = landing.files()
    if not is_set_up(lake, table):
        return Intake(files, {}, False)
    ledger = ledgers.load(lake, table)
    had_files = any(not path.startswith(("_commands/", "_streams/")) for path in ledger.taken)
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
        "file_health": stored and upkeep.file_health(stored, table)._asdict(),
    }


def check_intake(table: Table, found: Intake) -> list[Finding]:
    listed = " ".join(f"{path}: {reason}." for path, reason in sorted(found.held.items())[:SHOWN_FILES])
    held = f"{len(found.held)} held. {listed} After a fix, run `lakehouse replay {table.name}`."
    emptied = (
        f"{table.source.path} has been emptied, and no rows were deleted. If the source was truncated, "
        f"run `lakehouse reload {table.name}`."
    )
    return [
        Finding(
            "no_held_files", not found.held, held if found.held else "No file is held.", {"held_files": len(found.held)}
        ),
        Finding("landing_not_emptied", not found.is_emptied, emptied if found.is_emptied else "No sign of a truncate."),
    ]


def check_quarantine(lake: Lake, table: Table) -> Finding:
    rows = quarantine.count(lake, table)
    if not rows:
        return Finding("is_empty", True, "No row is in quarantine.", {"rows": 0})
    first = lake.table(table.quarantine).iceberg.scan(selected_fields=("file", "line", "reason"), limit=1).to_arrow()
    example = "{file}, line {line}: {reason}".format(**first.to_pylist()[0])
    cure = f"See them all in {table.quarantine}. After a fix, run `lakehouse replay {table.name}`."
    return Finding("is_empty", False, f"{rows} rows are in quarantine, such as {example}. {cure}", {"rows": rows})


def check_files(lake: Lake, table: Table) -> Finding:
    """Upkeep acts at the limit, so only twice the limit means that it is not keeping up."""
    health = upkeep.file_health(lake.table(table.name), table)
    passed = health.new_files <= 2 * health.allowed_new_files and not (
        health.needs_rewrite and health.deleted_share > 2 * table.upkeep.max_deleted_share
    )
    description = f"{health.data_files} data files and {health.delete_files} delete files."
    cure = "" if passed else f" They slow readers down. Run `lakehouse compact {table.name}`."
    return Finding(
        "file_health", passed, description + cure, {k: v for k, v in health._asdict().items() if k != "needs_rewrite"}
    )
