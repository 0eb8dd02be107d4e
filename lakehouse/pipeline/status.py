"""How a table stands: what waits, what is held, and what is behind. All of it without Spark."""

import hashlib
import time

from lakehouse.config import Table
from lakehouse.iceberg.lake import Lake
from lakehouse.pipeline.checks import advisories
from lakehouse.pipeline.checks.file_health import file_health
from lakehouse.pipeline.derived import history, reports
from lakehouse.pipeline.intake import backlog, notices, quarantine
from lakehouse.pipeline.intake import ledger as ledgers
from lakehouse.pipeline.merging import progress
from lakehouse.pipeline.merging.plan import is_redefined
from lakehouse.pipeline.publishing import audit
from lakehouse.pipeline.schema import log as logs
from lakehouse.sources.listing import Landing, waited_seconds

# These have fields of their own in the summary.
SUMMARISED = ("no_held_files", "landing_not_emptied")


def behind(lake: Lake, table: Table) -> list[str]:
    """Return the tables that a sync would bring up to date, even with no new file."""
    stored = lake.find(table.name, "table")
    if not (stored and backlog.is_set_up(lake, table)):
        return [table.name] if backlog.is_set_up(lake, table) and table.key else []
    ledger, log, done = ledgers.load(lake, table), logs.load(lake, table), progress.of(stored)
    failed = audit.waiting(stored)
    audited = failed.commit.progress.through if failed and failed.commit.progress else 0
    reloaded = notices.current(log, "source_reloaded", ledger.generation)
    is_reload_due = log.stored.state.snapshot_due or (reloaded and reloaded.due_at and reloaded.due_at <= time.time())
    is_unmerged = not ledger.is_complete or ledger.last_batch > max(done.through, audited)
    return [
        *([table.name] if is_unmerged or is_reload_due or is_redefined(log, stored, done) else []),
        *([table.history_table] if table.history and not history.is_fresh(lake, table) else []),
        *(r.name for r in lake.config.reports_on(table) if not reports.is_fresh(r, lake.find(r.name), stored)),
    ]


def waiting_work(lake: Lake, table: Table, landing: Landing) -> str | None:
    """Return a fingerprint of what a sync would do, or None. If only Spark reads the catalog, of the listing."""
    files, tables = landing.files, list[str]()
    if lake.metadata.is_readable:
        waiting = backlog.of(lake, table, landing)
        files, tables = waiting.pending, behind(lake, table)
        if tables and (stored := lake.find(table.name)):
            tables.append(str(stored.current_id))
        if (
            waiting.is_emptied
            and table.source.on_reload == "replace"
            and not logs.load(lake, table).stored.state.source_reloaded
        ):
            tables.append("emptied")
    work = sorted((file.path, file.stamp) for file in landing.settled(files, wait=False))
    return hashlib.sha256(repr((work, tables)).encode()).hexdigest()[:16] if work or tables else None


def summary(lake: Lake, table: Table, landing: Landing) -> dict[str, object]:
    waiting, is_set_up = backlog.of(lake, table, landing), backlog.is_set_up(lake, table)
    stored = lake.find(table.name) if is_set_up else None
    merged = (progress.recorded_in(stored) or stored.current) if stored else None
    findings = [*advisories.check_log(lake, table, waiting), *advisories.check_merges(lake, table)] if is_set_up else []
    return {
        "table": table.name,
        "snapshot_id": stored.current_id if stored else None,
        "merged_at": merged.committed_at.isoformat(timespec="seconds") if merged else None,
        "lag_seconds": waited_seconds(waiting.pending),
        "pending_files": len(waiting.pending),
        "held_files": waiting.held,
        "quarantined_rows": quarantine.count(lake, table) if is_set_up else 0,
        "landing_emptied": waiting.is_emptied,
        "failed_checks": {f.check: f.description for f in findings if not f.passed and f.check not in SUMMARISED},
        "behind": behind(lake, table),
        "audit_waiting": bool(stored and audit.waiting(stored)),
        "file_health": file_health(stored, table)._asdict() if stored else None,
    }
