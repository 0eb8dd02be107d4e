"""Keep tables quick to read and cheap to store. What is due is decided from metadata, without Spark."""

from __future__ import annotations

import logging
from datetime import UTC, date, datetime, timedelta
from typing import NamedTuple

from lakehouse.aws import optimizer
from lakehouse.config import Table
from lakehouse.config.types import spark_type
from lakehouse.errors import ConfigError
from lakehouse.iceberg import maintenance, sql
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.pipeline import ledger as ledgers
from lakehouse.pipeline import progress, retention

logger = logging.getLogger(__name__)
MIB = 2**20
SMALL_TABLE_BYTES = 8 * MIB
MIN_DELETED_ROWS = 10_000
# New files tolerated, as a multiple of those that the last rewrite left, and within these bounds.
NEW_FILES_FACTOR, MIN_NEW_FILES, MAX_NEW_FILES = 4, 24, 1000


class FileHealth(NamedTuple):
    data_files: int
    delete_files: int
    new_files: int
    """Data files or delete files, whichever is more, beyond those that the last rewrite left."""
    allowed_new_files: int
    deleted_share: float
    needs_rewrite: bool


def file_health(stored: StoredTable, table: Table) -> FileHealth:
    data_files, delete_files, deleted = (
        stored.total(what) for what in ("data-files", "delete-files", "position-deletes")
    )
    settled_data, settled_deletes, settled_deleted = _settled(stored)
    allowed = table.upkeep.max_new_files or min(max(NEW_FILES_FACTOR * settled_data, MIN_NEW_FILES), MAX_NEW_FILES)
    new_files = max(data_files - settled_data, delete_files - settled_deletes, 0)
    share = deleted / max(1, stored.total("records"))
    too_many_deletes = share > table.upkeep.max_deleted_share and deleted - settled_deleted >= MIN_DELETED_ROWS
    return FileHealth(
        data_files, delete_files, new_files, allowed, round(share, 4), new_files > allowed or too_many_deletes
    )


def keep_up(lake: Lake, table: Table, force: bool = False) -> dict[str, int]:
    """Do what is due, or with `force` everything. Returns the data files rewritten, by table."""
    rewritten = {}
    if table.upkeep.optimizer == "glue":
        optimizer.enable(lake.config, table)
    for name in [*table.iceberg_tables, *(report.name for report in lake.config.reports_on(table))]:
        stored = lake.find(name)
        if not (stored and stored.current):
            continue
        ours = name != table.name or table.upkeep.optimizer == "lakehouse"
        if ours and (force or file_health(stored, table).needs_rewrite):
            rewritten[name] = _rewrite(lake, table, stored, force)
        if force or _is_untidy(stored, table):
            _tidy(lake, table, name)
    return rewritten


def compact_days(lake: Lake, table: Table, first: date, last: date) -> dict[str, int]:
    """Rewrite the raw log's partitions of these days, and the table's files that hold rows dated in them."""
    if last >= datetime.now(UTC).date():
        raise ConfigError(
            f"{last} is not over yet in UTC, and compaction leaves today's writes alone. Pick a past day."
        )
    scopes = {table.raw_log: ("_cdc_day", "date")}
    if table.date_column and table.upkeep.optimizer == "lakehouse":
        scopes[table.name] = (table.date_column, spark_type(table.columns[table.date_column]))
    rewritten = {}
    for name, (column, kind) in scopes.items():
        stored = lake.find(name)
        if stored and stored.total("data-files"):
            start, end = (f"{kind.upper()} '{day}'" for day in (first, last + timedelta(days=1)))
            where = f"{sql.name(column)} >= {start} AND {sql.name(column)} < {end}"
            rewritten[name] = maintenance.rewrite_files(lake, name, maintenance.EVERY_FILE_WITH_DELETES, where)
    if rewritten.get(table.name):
        maintenance.rewrite_deletes(lake, table.name)
    return rewritten


def _rewrite(lake: Lake, table: Table, stored: StoredTable, force: bool) -> int:
    """Fold the small files together. Large ones are rewritten only once enough of their rows are deleted."""
    logger.info("%s: compacting %d files", stored.name, stored.total("data-files"))
    size = stored.total("files-size")
    thorough = force or size < SMALL_TABLE_BYTES
    typical = size // max(1, _settled(stored)[0])
    options: dict[str, object] = {"min-file-size-bytes": min(max(typical // 4, MIB // 64), 64 * MIB)}
    options["delete-ratio-threshold"] = table.upkeep.max_deleted_share
    rewritten = maintenance.rewrite_files(
        lake, stored.name, maintenance.EVERY_FILE_WITH_DELETES if thorough else options
    )
    after = lake.table(stored.name)
    dangling = after.total("delete-files") > after.total("data-files")
    if thorough or dangling or file_health(after, table).deleted_share > table.upkeep.max_deleted_share:
        maintenance.rewrite_deletes(lake, stored.name)
        after = lake.table(stored.name)
    settled = ",".join(str(after.total(what)) for what in ("data-files", "delete-files", "position-deletes"))
    retrying(lake, stored.name, lambda: lake.remember(stored.name, {"settled": f"{after.current_id},{settled}"}))
    return rewritten


def _settled(stored: StoredTable) -> tuple[int, ...]:
    """Data files, delete files and deleted rows, as the last rewrite or full load left them."""
    snapshot_id, *totals = map(int, (stored.fact("settled") or "0,0,0,0").split(","))
    for snapshot in stored.lineage():
        if snapshot.id == snapshot_id:
            break
        if snapshot.fact("action") == "load":
            return snapshot.count("total-data-files"), 0, 0
    return tuple(totals)


def _is_untidy(stored: StoredTable, table: Table) -> bool:
    """At most once a day, and only when some snapshot is old enough to go."""
    now = datetime.now(UTC)
    tidied = stored.fact("tidied-at")
    if tidied and now - datetime.fromisoformat(tidied) < timedelta(days=1):
        return False
    kept = {stored.current_id, *stored.refs("tag").values()}
    limit = now - timedelta(days=table.upkeep.snapshot_days)
    return any(snapshot.committed_at < limit and snapshot.id not in kept for snapshot in stored.snapshots.values())


def _tidy(lake: Lake, table: Table, name: str) -> None:
    logger.info("%s: expiring snapshots and removing orphans", name)
    now = datetime.now(UTC)
    # What the expiring snapshots record is kept elsewhere first.
    progress.remember(lake, lake.table(name))
    if name == table.raw_log:
        ledgers.index(lake, ledgers.recover(lake, table), table)
        retention.drop_superseded(lake, table)
    maintenance.rewrite_manifests(lake, name)
    maintenance.expire_snapshots(lake, name, now - timedelta(days=table.upkeep.snapshot_days))
    maintenance.remove_orphans(lake, name, now - timedelta(days=table.upkeep.orphan_days))
    retrying(lake, name, lambda: lake.remember(name, {"tidied-at": now.isoformat()}))
