"""The jobs that are not one table's sync: the rollback, and the daily full audit."""

from collections.abc import Sequence

import dagster as dg
from pydantic import Field

from lakehouse.defs.resources import SPARK, spark_of
from lakehouse.defs.steps import asset_key, plain_failures
from lakehouse.pipeline.recovery import timeline
from lakehouse.pipeline.roster import Roster


class RollbackConfig(dg.Config):
    table: str = Field(description="The table to roll back.")
    to: str = Field(description="A snapshot id (in quotes), a tag, or a time in UTC.")


def rollback_job() -> dg.JobDefinition:
    @dg.op(name="lakehouse_roll_back", required_resource_keys={SPARK})
    def roll_back(context: dg.OpExecutionContext, config: RollbackConfig) -> None:
        roster = Roster(spark_of(context).lake)
        with plain_failures():
            restored, followed = timeline.rollback(roster.lake, roster.table(config.table), config.to)
            for name, snapshot in {config.table: restored, **followed.refreshed}.items():
                if snapshot:
                    shown = {"snapshot_id": str(snapshot.id), "rolled_back_to": config.to}
                    context.log_event(dg.AssetMaterialization(asset_key(name), metadata=shown))
            if followed.errors:
                raise followed.errors[0]

    @dg.job(
        name="lakehouse_rollback",
        description="Restores a table to a snapshot, a time or a tag. Its reports follow.",
        executor_def=dg.in_process_executor,
    )
    def rollback() -> None:
        roll_back()

    return rollback


def audit_schedule(assets: Sequence[dg.AssetsDefinition]) -> dg.ScheduleDefinition:
    checks = dg.AssetSelection.checks(*(key for asset in assets for key in asset.check_keys))
    description = "Runs every check in full: scans each table's keys, and recomputes each report."
    return dg.ScheduleDefinition(
        name="lakehouse_audit_schedule",
        job=dg.define_asset_job(
            "lakehouse_audit", checks, description=description, executor_def=dg.in_process_executor
        ),
        cron_schedule="30 1 * * *",
        execution_timezone="UTC",
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )
