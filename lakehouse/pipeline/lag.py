"""How far a table is behind its landed files, and behind the source. No Spark."""

import time
from datetime import UTC, datetime
from typing import NamedTuple

import pyarrow as pa

from lakehouse.config import Table
from lakehouse.iceberg.lake import Lake
from lakehouse.pipeline.intake import ledger as ledgers
from lakehouse.pipeline.intake.backlog import Backlog
from lakehouse.pipeline.merging import progress
from lakehouse.pipeline.schema import log as logs
from lakehouse.pipeline.schema.log import Log
from lakehouse.sources.listing import Landing, waited_seconds
from lakehouse.state import Batches

MICROSECONDS = 10**6


class Lag(NamedTuple):
    lag_seconds: float
    """How long the oldest change has waited that has landed and is not in the table: pending, held or unmerged."""
    source_committed_at: str | None = None
    """When the source committed the table's newest change, if the files say."""
    source_lag_seconds: float | None = None
    """From the source's commit: until now for the oldest change that waits, or else until the last one was merged."""


def of(lake: Lake, table: Table, landing: Landing, waiting: Backlog) -> Lag:
    waited = waited_seconds([*waiting.pending, *(file for file in landing.files if file.path in waiting.held)])
    log, stored, now = logs.find(lake, table), lake.find(table.name, "table"), time.time()
    if not (log and stored and lake.find(table.file_index, "files")):
        return Lag(waited)
    done = progress.of(stored)
    unmerged = Batches.between(done.through + 1, ledgers.load(lake, table).last_batch) | done.waiting
    # A file that compaction has made of several batches would give the times of merged changes too.
    logged_at = (s.committed_at.timestamp() for s in log.stored.lineage() if s.commit.batch in unmerged)
    waited = max(waited, now - min(logged_at, default=now))
    merge, merged_times = progress.recorded_in(stored), _commit_times(log, done.live)
    if not (merge and merged_times):
        return Lag(round(waited, 1))
    newest = max(latest for _, latest in merged_times)
    if waited:
        earliest = min((first for first, _ in _commit_times(log, unmerged)), default=now)
        behind = max(waited, now - max(earliest, newest))
    else:
        behind = max(0, merge.committed_at.timestamp() - newest)
    return Lag(round(waited, 1), datetime.fromtimestamp(newest, UTC).isoformat(timespec="seconds"), round(behind, 1))


def _commit_times(log: Log, batches: Batches) -> list[tuple[float, float]]:
    """Return the first and the last in each of the batches' files, from Debezium's events or DMS's timestamp column."""
    column = log.table.source.timestamp_column or "_cdc_committed_at"
    if not pa.types.is_timestamp(log.stored.columns.get(column, pa.null())):
        return []
    bounds = filter(None, (file.bounds(column) for file in log.files_of(batches)))
    return [(first / MICROSECONDS, last / MICROSECONDS) for first, last in bounds]
