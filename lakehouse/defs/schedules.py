"""The daily runs: each database's compaction of past dates, as a partitioned asset, and the audits."""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from functools import partial

import dagster as dg

from lakehouse.config import Config, Database, Table
from lakehouse.defs import assets, naming, specs
from lakehouse.defs.events import AssetEvents, Events
from lakehouse.defs.failed_runs import Failures, collecting_failures
from lakehouse.defs.naming import DAILY, named
from lakehouse.defs.resources import resource_keys, sources_of, spark_of
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.lake import Lake
from lakehouse.job import tasks
from lakehouse.sources import catalogued
from lakehouse.sources.lookup import Sources

RANGE_START, RANGE_END = "dagster/asset_partition_range_start", "dagster/asset_partition_range_end"
ON = dg.DefaultScheduleStatus.RUNNING


class Days:
    """The partitions of a database's compaction.

    They start on the eve of its first day, since Dagster's dialog cannot launch an asset that has no partition.
    """

    def __init__(self, config: Config, database: Database, tables: Sequence[Table]) -> None:
        self._first = partial(_first_day, config, database, tables)
        first = self._first()
        start = max(first - timedelta(days=1), min(first, config.automation.first_day))
        self.partitions = dg.DailyPartitionsDefinition(start_date=str(start), timezone="UTC")
        self.spec = specs.of_compaction(config, database, [table.name for table in tables], self.partitions)

    def due(self, instance: dg.DagsterInstance, now: datetime) -> list[str]:
        """Return the past days that are still to be compacted."""
        first = str(self._first())  # the database may have begun after the definitions were loaded
        return self._missing(instance, [day for day in self.partitions.get_partition_keys(now) if day >= first])

    def pass_over_empty(self, instance: dg.DagsterInstance) -> None:
        """Report the days before the first as done, so that they do not show as missing."""
        first = datetime.combine(self._first(), time(), UTC)
        for day in self._missing(instance, self.partitions.get_partition_keys(min(first, datetime.now(UTC)))):
            done = dg.AssetMaterialization(self.spec.key, "Nothing had been synced yet.", {"files_rewritten": 0}, day)
            instance.report_runless_asset_event(done)

    def _missing(self, instance: dg.DagsterInstance, days: Sequence[str]) -> list[str]:
        statuses = (days and instance.get_status_by_partition(self.spec.key, days, self.partitions)) or {}
        return [day for day in days if statuses.get(day) != dg.AssetPartitionStatus.MATERIALIZED]


def compaction(config: Config, database: Database, days: Days) -> dg.Definitions:
    """Return one asset for all the database's tables, with a partition for each past day, and its schedule."""
    name, spec = named(config, f"{database.name}_compaction"), days.spec

    @dg.multi_asset(
        name=spec.key.to_python_identifier(),
        specs=[spec],
        required_resource_keys=resource_keys(config),
        pool=naming.pool(config, database),
        backfill_policy=dg.BackfillPolicy.single_run(),
    )
    def compacted(context: dg.AssetExecutionContext) -> Events:
        def body(failures: Failures) -> Events:
            sources, rewritten = sources_of(context, config), 0
            first, last = context.partition_key_range
            if names := _synced_tables(sources, [database]):
                task = tasks.Compact(names, date.fromisoformat(first), date.fromisoformat(last))
                for result in spark_of(context, config).perform(sources, task):
                    failures.add_result(result)
                    rewritten += result.files_rewritten
            if not failures.tables:
                for day in context.partition_keys:  # a file may hold rows of several days, so a range has one count
                    context.add_asset_metadata({"files_rewritten": rewritten if day == last else 0}, spec.key, day)
                yield dg.MaterializeResult(asset_key=spec.key, metadata={"days_in_this_run": f"{first} to {last}"})

        yield from collecting_failures(config, body)

    @dg.schedule(
        name=f"{name}_schedule",
        job=dg.define_asset_job(f"{name}_job", [compacted], tags=DAILY, executor_def=dg.in_process_executor),
        cron_schedule="30 0 * * *",
        execution_timezone="UTC",
        default_status=ON,
        description="Compacts yesterday, and in the same run every day that was missed.",
    )
    def daily(context: dg.ScheduleEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        if not (missed := days.due(context.instance, context.scheduled_execution_time)):
            return dg.SkipReason("Every past day is compacted.")
        return dg.RunRequest(tags={RANGE_START: missed[0], RANGE_END: missed[-1]})

    return dg.Definitions(assets=[compacted], schedules=[daily])


def audit(
    config: Config, name: str, databases: Sequence[Database], reports: Sequence[str] = (), with_shares: bool = False
) -> dg.ScheduleDefinition:
    """Return the schedule that runs every check of these in full. The syncs go on meanwhile."""

    def body(context: dg.OpExecutionContext, events: AssetEvents, failures: Failures) -> Events:
        if live := [one.name for one in databases if one.url]:
            for result in spark_of(context, config).perform(sources_of(context, config), tasks.Prove(live)):
                failures.add_result(result)
                yield from events.of_result(result, is_operation=True)
            yield from events.of_reports_still_current()
        sources = sources_of(context, config)
        if names := [*_synced_tables(sources, databases), *reports]:
            for result in spark_of(context, config).perform(sources, tasks.Sync(names, only_checks=True)):
                failures.add_result(result)
                yield from events.of_checks(result)
        if with_shares:
            yield from assets.check_shares(context, config, events)

    about = "Runs every check in full: proves a live source, scans each table's keys, and recomputes each report."
    job = assets.plain_job(config, name, f"{name}_checks", about, body, tags=DAILY)
    return dg.ScheduleDefinition(
        f"{job.name}_schedule", job=job, cron_schedule="30 1 * * *", execution_timezone="UTC", default_status=ON
    )


def _synced_tables(sources: Sources, databases: Sequence[Database]) -> list[str]:
    """Return the tables that the databases have now, whichever they had when the definitions were loaded."""
    lake = sources.lake
    ids = {database.id for database in databases}
    names_in = partial(catalogued.names, lake) if lake.metadata.is_readable else sources.names_in
    return [name for one in lake.config.all_databases if one.id in ids for name in names_in(one)]


def _first_day(config: Config, database: Database, tables: Sequence[Table]) -> date:
    """Return the day that is set, or else that on which the database began, so that none before it is missing."""
    lake = Lake(config).opening_older_formats()
    with suppress(LakehouseError):  # the definitions must load while the catalog is down
        if "first_day" not in config.automation.model_fields_set and lake.metadata.is_readable:
            oldest = filter(None, [database.cuts_table, *(table.raw_log for table in tables[:1])])
            first = next(filter(None, map(lake.find, oldest)), None)
            return (first.state.created_on if first else datetime.now(UTC).date()) or config.automation.first_day
    return config.automation.first_day
