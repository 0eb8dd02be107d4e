"""How a table stands: what waits, what is held, and how far it is behind. All of it without Spark."""

import time
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple

import pyarrow as pa

from lakehouse.config import Database, Table
from lakehouse.derived import report_inputs
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.model import PROOF, Batches
from lakehouse.pipeline import database_steps, news
from lakehouse.replicate import cuts, logs
from lakehouse.replicate.apply import audit
from lakehouse.replicate.checks import advisories
from lakehouse.replicate.checks.file_health import file_health
from lakehouse.replicate.ingest import quarantine
from lakehouse.replicate.logs import Log
from lakehouse.replicate.state import ledgers, table_progress
from lakehouse.replicate.state.store import Store, loaded_once
from lakehouse.sources.lookup import Sources
from lakehouse.sources.source import Source

# These have fields of their own in the summary.
SUMMARISED = ("no_held_files", "landing_not_emptied")
TROUBLES = (
    "error",
    "held_files",
    "quarantined_rows",
    "overdue",
    "failed_checks",
    "audit_waiting",
    "cut_held_back",
    "too_much_log_kept",
)
MICROSECONDS = 10**6
LAST_SECOND = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def of_cut(sources: Sources, database: Database) -> dict[str, object]:
    """Return the number of the database's latest cut, what keeps it from advancing, and how much log is kept for it."""
    cut, trouble, kept = None, None, dict[str, object]()
    try:
        cut = cuts.latest(sources.lake, database.name)
        cuts.require_no_rollback(Store(sources.lake, database))
        if database.consistent and not (finding := database_steps.check_cut(sources, database)).passed:
            trouble = finding.description
        for finding in sources.source_of(database).findings():
            kept |= {**finding.figures, "too_much_log_kept": None if finding.passed else finding.description}
    except LakehouseError as error:
        trouble = str(error)
    return {"cut": cut.number if cut else None, "cut_held_back": trouble, **kept}


def _behind_since(lake: Lake, follower: str, merged_at: datetime) -> datetime:
    """A report that the clock has outdated is late only since then, however long ago the table was merged."""
    report = lake.config.reports.get(follower)
    due = report_inputs.clock_due(report, lake.find(follower)) if report else None
    return due if due and merged_at < due <= datetime.now(UTC) else merged_at


def is_healthy(summary: Mapping[str, object]) -> bool:
    return not any(summary.get(trouble) for trouble in TROUBLES)


def of_table(sources: Sources, name: str, max_lag_seconds: float | None) -> dict[str, object]:
    """Return all that `status` shows of a table."""
    table = sources.table(name)
    with loaded_once(sources.lake):
        return _summary(sources.lake, table, sources.source_of(table.database), max_lag_seconds)


def _summary(lake: Lake, table: Table, source: Source, max_lag_seconds: float | None) -> dict[str, object]:
    waiting, is_set_up = source.backlog(table), logs.is_set_up(lake, table)
    stored = lake.find(table.name) if is_set_up else None
    merged = (table_progress.recorded_in(stored) or stored.current) if stored else None
    findings = (
        [*advisories.check_log(lake, table, waiting.findings), *advisories.check_merges(lake, table)]
        if is_set_up
        else []
    )
    reports = lake.config.reports_from(table.iceberg_tables)
    failed = {f.check: f.description for f in findings if not f.passed and f.check not in SUMMARISED}
    if stored and stored.state.checked == "failed":
        failed["last_scan"] = f"Its keys or its row count are wrong. Run `lakehouse verify {table.name}`."
    stale = list(dict.fromkeys([*news.behind(lake, table), *(one.name for one in report_inputs.stale(lake, reports))]))
    lagging = _lag(lake, table, source.lag_seconds(table, waiting))
    followers = [name for name in stale if name != table.name]  # a report, the history or a cut
    since = [_behind_since(lake, name, merged.committed_at) for name in followers] if merged else []
    followers_lag = time.time() - min(since).timestamp() if since else 0
    allowed = 60 * table.freshness_minutes if max_lag_seconds is None else max_lag_seconds
    return {
        "table": table.name,
        "snapshot_id": stored.current_id if stored else None,
        "merged_at": merged.committed_at.isoformat(timespec="seconds") if merged else None,
        **lagging._asdict(),
        "overdue": max(lagging.lag_seconds, followers_lag) > allowed,
        "pending_files": len(waiting.pending),
        "held_files": waiting.held,
        "quarantined_rows": quarantine.count(lake, table) if is_set_up else 0,
        "landing_emptied": waiting.is_emptied,
        "failed_checks": failed,
        "behind": stale,
        **(_of_proof(lake, table) if table.database.url else {}),
        "audit_waiting": bool(stored and audit.waiting(stored)),
        "file_health": file_health(stored, table.upkeep)._asdict() if stored else None,
    }


def _of_proof(lake: Lake, table: Table) -> dict[str, str | None]:
    proof = log.reasons.get(PROOF) if (log := logs.find(lake, table)) else None
    at = datetime.fromtimestamp(proof.equal_at, UTC) if proof and proof.equal_at else None
    return {"equal_to_source_at": at.isoformat(timespec="seconds") if at else None}


class CommitTimes(NamedTuple):
    """The range of the source's commit times in one file of the raw log, and its last batch."""

    first: float
    last: float
    batch: int


class Lag(NamedTuple):
    """How far a table is behind its landed files, and behind the source."""

    lag_seconds: float
    """How long the oldest change has waited that has landed and is not in the table: pending, held or unmerged."""
    source_committed_at: str | None = None
    """When the source committed the table's newest change, if the files say."""
    source_lag_seconds: float | None = None
    """From the source's commit: until now for the oldest change that waits, or else until the last one was merged."""


def _lag(lake: Lake, table: Table, waited: float) -> Lag:
    log, stored, now = logs.find(lake, table), lake.find(table.name, "table"), time.time()
    if not (log and stored):
        return Lag(waited)
    done = table_progress.of(stored)
    unmerged = Batches.between(done.through + 1, ledgers.load(lake, table).last_batch) | done.waiting
    logged_at = [s.committed_at.timestamp() for s in log.stored.lineage() if (s.commit.batch or 0) in unmerged]
    for file in log.files_of(unmerged):  # the snapshots of a long wait have been thinned out
        if (
            (numbers := file.bounds("_cdc_batch"))
            and numbers[0] in unmerged
            and (times := file.bounds("_cdc_ingested_at"))
        ):
            logged_at.append(times[0] / MICROSECONDS)
    waited = round(max(waited, now - min(logged_at, default=now)), 1)
    if not (merged := _commit_times(log, done.live)):
        return Lag(waited)
    newest = max(merged, key=lambda times: times.last)
    if waited:
        # A file that compaction has made of several batches has the times of merged changes too.
        earliest = min((times.first for times in _commit_times(log, unmerged)), default=now)
        behind: float | None = round(max(waited, now - max(earliest, newest.last)), 1)
    else:
        merged_at = _first_merged_at(stored, newest.batch)
        behind = None if merged_at is None else round(max(0, merged_at - newest.last), 1)
    return Lag(waited, datetime.fromtimestamp(newest.last, UTC).isoformat(timespec="seconds"), behind)


def _commit_times(log: Log, batches: Batches) -> list[CommitTimes]:
    """Return those of each of the batches' files, from Debezium's events or DMS's timestamp column."""
    column = log.table.source.timestamp_column or "_cdc_committed_at"
    if not pa.types.is_timestamp(log.stored.columns.get(column, pa.null())):
        return []
    bounds = ((file.bounds(column), file.bounds("_cdc_batch")) for file in log.files_of(batches))
    return [
        CommitTimes(times[0] / MICROSECONDS, times[1] / MICROSECONDS, numbers[1])
        for times, numbers in bounds
        if times and numbers and 0 <= times[1] / MICROSECONDS < LAST_SECOND
    ]


def _first_merged_at(stored: StoredTable, batch: int) -> float | None:
    """Return when the batch reached the table, unless that snapshot has expired. A later rebuild is no lag."""
    for snapshot in stored.lineage():
        before, after = snapshot.commit.previous, snapshot.commit.progress
        if after and before and before.through < batch <= after.through:
            return snapshot.committed_at.timestamp()
    return None
