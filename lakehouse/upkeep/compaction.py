"""The one rewrite of a table's files. The daily compaction of past dates is a scope of it."""

import logging
import time
from collections.abc import Mapping
from datetime import date, timedelta
from typing import NamedTuple

from lakehouse.columns.column_types import spark_sql
from lakehouse.config.table import Upkeep
from lakehouse.iceberg import maintenance, scan, sql, writers
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.replicate.checks import file_health as health
from lakehouse.wording import counted

logger = logging.getLogger(__name__)
MIB = 2**20
SMALL_TABLE_BYTES = 8 * MIB
MAX_DELETE_FILES_PER_FILE = 4
PARTITIONS_PER_SLICE, BYTES_PER_SLICE = 32, 512 * MIB
MAX_PARTITIONS_WITH_DELETES = 256
"""With more, deletes that refer to nothing are left to the daily compaction."""


class Days(NamedTuple):
    """The rows whose date or timestamp `column` lies in these days."""

    column: str
    first: date
    last: date

    def condition(self, stored: StoredTable) -> str:
        kind = spark_sql(stored.columns[self.column]).upper()
        start, end = (f"{kind} '{day}'" for day in (self.first, self.last + timedelta(days=1)))
        return f"{sql.name(self.column)} >= {start} AND {sql.name(self.column)} < {end}"


def compact(
    lake: Lake, stored: StoredTable, settings: Upkeep, days: Days | None = None, deadline: float | None = None
) -> int:
    """Fold small files together and deletes into their data files, of some `days` or of all. Returns how many went.

    With a `deadline` on the monotonic clock, a large table is done a slice at a time, and its large files only once
    many of their rows are deleted. One slice is always done, and what the deadline cuts off is still due.
    """
    logger.info("%s: compacting %s", stored.name, counted(stored.total("data-files"), "file"))
    name, where, rewritten = stored.name, days.condition(stored) if days else None, 0
    partitions = len(_files_by_partition(stored)) if deadline is not None else 0
    is_sliced = deadline is not None and (
        stored.total("files-size") >= SMALL_TABLE_BYTES or partitions > PARTITIONS_PER_SLICE
    )
    settled = health.settled(stored).data_files  # none for a raw log that was never compacted, though it has a load
    typical = stored.total("files-size") // settled if settled else 2 * SMALL_TABLE_BYTES
    small_bytes = min(max(typical // 4, MIB // 64), 64 * MIB)
    while True:
        options = _next_slice(stored, settings, small_bytes) if is_sliced else maintenance.EVERY_FILE_WITH_DELETES
        count = None if is_sliced or days else _in_place(lake, name)
        count = maintenance.rewrite_files(lake, name, options, where) if count is None else count
        rewritten, stored = rewritten + count, lake.table(name)
        if not (is_sliced and count) or (count < options["max-files-to-rewrite"] and options["min-input-files"] == 2):
            break
        if deadline is not None and time.monotonic() >= deadline:
            return rewritten
    if _has_dangling_deletes(stored, settings, partitions) if is_sliced else rewritten or not days:
        maintenance.rewrite_deletes(lake, name)
    if not days:
        health.record_settled(lake, lake.table(name))
    return rewritten


def _in_place(lake: Lake, name: str) -> int | None:
    """Let the Arrow writer compact a small table, for which Spark would run two jobs a partition. None if it cannot."""

    def attempt() -> int | None:
        stored = lake.reloaded(name)
        writer = writers.choose(lake, stored, may_copy=True)
        is_small = stored.total("files-size") < SMALL_TABLE_BYTES
        return writer.compact() if is_small and isinstance(writer, writers.ArrowWriter) else None

    return retrying(lake, name, attempt, lake.config.retry.maintenance)[0]


def _next_slice(stored: StoredTable, settings: Upkeep, small_bytes: int) -> Mapping[str, float]:
    """Return Iceberg's options for a rewrite of the partitions that have the most small files."""
    partitions = _files_by_partition(stored)
    counts = sorted((sum(size < small_bytes for size in sizes) for sizes in partitions), reverse=True)
    worst = [count for count in counts[:PARTITIONS_PER_SLICE] if count >= 2]
    # Each partition is a job, and a file that is rewritten for its deletes may be the largest.
    largest = max((size for sizes in partitions for size in sizes), default=1)
    return {
        "min-file-size-bytes": small_bytes,
        "delete-ratio-threshold": settings.max_deleted_share,
        "min-input-files": worst[-1] if len(worst) == PARTITIONS_PER_SLICE else 2,
        "max-files-to-rewrite": sum(worst) + max(2, min(PARTITIONS_PER_SLICE, BYTES_PER_SLICE // largest)),
    }


def _has_dangling_deletes(stored: StoredTable, settings: Upkeep, partitions: int) -> bool:
    """Whether enough deletes refer to files that are gone. No reader opens those, and each partition takes a job."""
    are_many = stored.total("delete-files") > MAX_DELETE_FILES_PER_FILE * stored.total("data-files")
    are_large = health.file_health(stored, settings).deleted_share > settings.max_deleted_share
    return (are_many or are_large) and partitions <= MAX_PARTITIONS_WITH_DELETES


def _files_by_partition(stored: StoredTable) -> list[list[int]]:
    """Return the sizes of each partition's data files."""
    sizes: dict[str, list[int]] = {}
    for found in scan.data_files(stored):
        sizes.setdefault(repr(found.file.partition), []).append(found.file.file_size_in_bytes)
    return list(sizes.values())
