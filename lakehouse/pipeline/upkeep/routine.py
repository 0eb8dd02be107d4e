"""What follows every sync."""

from lakehouse.aws import optimizer
from lakehouse.config import Table
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.pipeline.checks.file_health import file_health
from lakehouse.pipeline.upkeep import compaction, expiry
from lakehouse.state import Role


def keep_up(lake: Lake, table: Table, force: bool = False) -> dict[str, int]:
    """Do what is due, or with `force` everything. Returns the data files rewritten, by table."""
    rewritten = {}
    if table.upkeep.optimizer == "glue":
        optimizer.enable(lake.config, table)
    for stored in stored_tables(lake, table):
        if not stored.current:
            continue
        ours = stored.name != table.name or table.upkeep.optimizer == "lakehouse"
        if ours and (force or file_health(stored, table).needs_rewrite):
            rewritten[stored.name] = compaction.rewrite(lake, table, stored, force)
        if force or expiry.is_due(stored, table):
            expiry.expire(lake, table, stored.name)
    return rewritten


def stored_tables(lake: Lake, table: Table) -> list[StoredTable]:
    """Return every table of ours that holds something of this one. A namesake that is not ours is left out."""
    roles: dict[str, Role] = {
        table.name: "table",
        table.raw_log: "raw_log",
        table.quarantine: "quarantine",
        table.file_index: "files",
        table.history_table: "history",
    }
    roles |= {report.name: "report" for report in lake.config.reports_on(table)}
    return [stored for name, role in roles.items() if (stored := lake.find(name, role))]
