"""The job that rolls a table back."""

import dagster as dg
from pydantic import Field

from lakehouse.defs.resources import SPARK, spark_of
from lakehouse.defs.steps import asset_key, plain_failures
from lakehouse.pipeline.recovery import timeline
from lakehouse.pipeline.roster import Roster


class RollbackConfig(dg.Config):
    table: str = Field(description="The table to roll back, such as products or shop_public.orders.")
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
