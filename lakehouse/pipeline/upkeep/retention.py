"""Raw-log retention. Only changes that can never win again are dropped, so late files and `verify` stay right."""

from datetime import UTC, datetime, timedelta

from lakehouse.config import Table
from lakehouse.iceberg import sql, writes
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.pipeline import schema
from lakehouse.pipeline.merging import ordering, progress, versions


def drop_superseded(lake: Lake, table: Table) -> None:
    """Drop each old change that is followed by an old change which stands on its own."""
    if table.upkeep.raw_log_days is None:
        return
    days = max(table.upkeep.raw_log_days, table.upkeep.snapshot_days)  # a rollback may need anything younger
    is_old = f"_cdc_day < DATE '{datetime.now(UTC) - timedelta(days=days):%F}'"
    shape = schema.prepare(lake, table)
    sequenced = f"{ordering.sequence(table)} <=> _cdc_sequence"
    stands_alone = f"{sequenced} AND NOT {sql.any_of(versions.omissions(shape).values())}"

    def attempt() -> None:
        stored, done = lake.table(table.raw_log), progress.of(lake.table(table.name))
        old = lake.read(table.raw_log, stored.current_id).where(is_old)
        later = f"{ordering.by_key(table, backwards=True)} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"
        changes = ordering.sequenced(old.where(done.live.sql), table).selectExpr(
            "*",
            f"bool_or({stands_alone}) OVER ({later}) AS _cdc_followed",
            f"bool_or(_cdc_moved) OVER (PARTITION BY {sql.names(table.key)}) AS _cdc_linked",
        )
        superseded = changes.where("_cdc_followed AND NOT _cdc_linked AND _cdc_op IN ('I', 'U', 'D')").select(
            *ordering.PLACE
        )
        first_live = done.live.ranges[0][0] if done.live else 0
        replaced = old.where(f"_cdc_batch < {first_live} AND _cdc_op != 'E'").select(*ordering.PLACE)  # by a reload
        droppable = superseded.unionByName(replaced).localCheckpoint()
        if not droppable.isEmpty():
            writes.replace_keys(lake, stored, droppable, None, {"action": "retention"})

    retrying(lake, table.raw_log, attempt, lake.config.retry.maintenance)
