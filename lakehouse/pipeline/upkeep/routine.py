"""What follows every sync."""

from lakehouse.aws import optimizer
from lakehouse.config import Table
from lakehouse.iceberg.lake import Lake
from lakehouse.pipeline.upkeep import compaction, expiry, health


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
        if ours and (force or health.file_health(stored, table).needs_rewrite):
            rewritten[name] = compaction.rewrite(lake, table, stored, force)
        if force or expiry.is_due(stored, table):
            expiry.expire(lake, table, name)
    return rewritten
