"""Once a day: expire old snapshots, and remove what nothing refers to."""

import logging
from datetime import UTC, datetime, timedelta

from lakehouse.config import Table
from lakehouse.iceberg import maintenance
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.pipeline.intake import ledger as ledgers
from lakehouse.pipeline.merging import progress
from lakehouse.pipeline.upkeep import retention

logger = logging.getLogger(__name__)


def is_due(stored: StoredTable, table: Table) -> bool:
    """At most once a day, and only when some snapshot is old enough to go."""
    now = datetime.now(UTC)
    tidied = stored.fact("tidied-at")
    if tidied and now - datetime.fromisoformat(tidied) < timedelta(days=1):
        return False
    kept = {stored.current_id, *stored.refs("tag").values()}
    limit = now - timedelta(days=table.upkeep.snapshot_days)
    return any(snapshot.committed_at < limit and snapshot.id not in kept for snapshot in stored.snapshots.values())


def expire(lake: Lake, table: Table, name: str) -> None:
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
