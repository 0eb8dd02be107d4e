"""Rewrite files: those that have piled up, or those of past days."""

import logging
from datetime import UTC, date, datetime, timedelta

from lakehouse.column_types import spark_sql
from lakehouse.config import Table
from lakehouse.errors import ConfigError
from lakehouse.iceberg import maintenance, sql
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.pipeline.checks import file_health as health

logger = logging.getLogger(__name__)
MIB = 2**20
SMALL_TABLE_BYTES = 8 * MIB
MAX_DELETE_FILES_PER_FILE = 4


def compact_days(lake: Lake, table: Table, first: date, last: date) -> dict[str, int]:
    """Rewrite the raw log's partitions of these days, and the table's files that hold rows dated in them."""
    if last >= datetime.now(UTC).date():
        raise ConfigError(
            f"{last} is not over yet in UTC, and compaction leaves today's writes alone. Pick a past day."
        )
    scopes: list[tuple[StoredTable | None, str | None]] = [(lake.find(table.raw_log, "raw_log"), "_cdc_day")]
    if table.upkeep.optimizer == "lakehouse":
        scopes.append((lake.find(table.name, "table"), table.date_column))
    rewritten = {}
    for stored, column in scopes:
        if stored and column and column in stored.columns and stored.total("data-files"):
            name, kind = stored.name, spark_sql(stored.columns[column])
            start, end = (f"{kind.upper()} '{day}'" for day in (first, last + timedelta(days=1)))
            where = f"{sql.name(column)} >= {start} AND {sql.name(column)} < {end}"
            rewritten[name] = maintenance.rewrite_files(lake, name, maintenance.EVERY_FILE_WITH_DELETES, where)
    if rewritten.get(table.name):
        maintenance.rewrite_deletes(lake, table.name)
    return rewritten


def rewrite(lake: Lake, table: Table, stored: StoredTable, force: bool) -> int:
    """Fold the small files together. Large ones are rewritten only once enough of their rows are deleted."""
    logger.info("%s: compacting %d files", stored.name, stored.total("data-files"))
    size = stored.total("files-size")
    thorough = force or size < SMALL_TABLE_BYTES
    typical = size // max(1, health.settled(stored).data_files)
    options: dict[str, object] = {"min-file-size-bytes": min(max(typical // 4, MIB // 64), 64 * MIB)}
    options["delete-ratio-threshold"] = table.upkeep.max_deleted_share
    rewritten = maintenance.rewrite_files(
        lake, stored.name, maintenance.EVERY_FILE_WITH_DELETES if thorough else options
    )
    after = lake.table(stored.name)
    # Readers never open the deletes of a file that is gone, and dropping them takes a job for each partition.
    dangling = after.total("delete-files") > MAX_DELETE_FILES_PER_FILE * after.total("data-files")
    if thorough or dangling or health.file_health(after, table).deleted_share > table.upkeep.max_deleted_share:
        maintenance.rewrite_deletes(lake, stored.name)
        after = lake.table(stored.name)
    health.record_settled(lake, after)
    return rewritten
