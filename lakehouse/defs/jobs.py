"""The job that rolls a table or a database back."""

import dagster as dg
from pydantic import Field

from lakehouse.defs.resources import SPARK, spark_of
from lakehouse.defs.steps import asset_key, plain_failures
from lakehouse.job import tasks
from lakehouse.pipeline.roster import Roster


class RollbackConfig(dg.Config):
    table: str = Field(description="A table, such as products or shop_public.orders, or a database.")
    to: str = Field(description="A snapshot id (in quotes), a tag, a database's cut, or a time in UTC.")


def rollback_job() -> dg.JobDefinition:
    @dg.op(name="lakehouse_roll_back", required_resource_keys={SPARK})
    def roll_back(context: dg.OpExecutionContext, config: RollbackConfig) -> None:
        roster = Roster(spark_of(context).lake)
        with plain_failures():
            results = list(spark_of(context).perform(roster, tasks.Rollback(config.table, config.to)))
            for name, snapshot in [(name, new) for result in results for name, new in result.refreshed.items() if new]:
                shown = {"snapshot_id": str(snapshot.id), "rolled_back_to": config.to}
                context.log_event(dg.AssetMaterialization(asset_key(name), metadata=shown))
            if errors := [error for result in results for error in result.errors]:
                raise errors[0]

    @dg.job(
        name="lakehouse_rollback",
        description="Restores a table to a snapshot, a time or a tag, or a database to a cut. Reports follow.",
        executor_def=dg.in_process_executor,
    )
    def rollback() -> None:
        roll_back()

    return rollback
