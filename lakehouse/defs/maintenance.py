"""The daily compaction of past dates: a partitioned asset, and its schedule."""

from datetime import UTC, date, datetime

import dagster as dg

from lakehouse.config import Config, Table
from lakehouse.defs.steps import KINDS, Events, pool, step
from lakehouse.iceberg.lake import Lake
from lakehouse.pipeline.upkeep import compaction

RANGE_START, RANGE_END = "dagster/asset_partition_range_start", "dagster/asset_partition_range_end"


def compaction_asset(config: Config, table: Table) -> dg.AssetsDefinition:
    spec = dg.AssetSpec(
        f"{table.name}_compaction",
        deps=[table.name],
        description="One partition per past UTC day: that day's raw log, and the table's files dated in it, rewritten.",
        group_name=table.name,
        kinds=KINDS,
        partitions_def=dg.DailyPartitionsDefinition(start_date=str(config.automation.first_day), timezone="UTC"),
    )

    @step(config, [spec], pool=pool(table.name), backfill_policy=dg.BackfillPolicy.single_run())
    def compacted(context: dg.AssetExecutionContext, lake: Lake) -> Events:
        first, last = map(date.fromisoformat, context.partition_key_range)
        rewritten = compaction.compact_days(lake, lake.config.table(table.name), first, last)
        yield dg.MaterializeResult(asset_key=spec.key, metadata={"files_rewritten": sum(rewritten.values())})

    return compacted


def compaction_schedule(asset: dg.AssetsDefinition) -> dg.ScheduleDefinition:
    name, partitions = asset.key.to_python_identifier(), asset.partitions_def
    assert partitions

    @dg.schedule(
        name=f"{name}_schedule",
        job=dg.define_asset_job(f"{name}_job", [asset], executor_def=dg.in_process_executor),
        cron_schedule="30 0 * * *",
        execution_timezone="UTC",
        default_status=dg.DefaultScheduleStatus.RUNNING,
        description="Compacts yesterday, and in the same run every day that was missed.",
    )
    def daily(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        done = context.instance.get_materialized_partitions(asset.key)
        missed = [day for day in partitions.get_partition_keys(current_time=datetime.now(UTC)) if day not in done]
        if not missed:
            return dg.SkipReason("Every past day is compacted.")
        return dg.RunRequest(tags={RANGE_START: missed[0], RANGE_END: missed[-1]})

    return daily
