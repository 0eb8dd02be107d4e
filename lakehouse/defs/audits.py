"""The daily full audits. They are plain jobs, which take no table's pool, so the syncs go on meanwhile."""

from collections.abc import Callable

import dagster as dg

from lakehouse.config import Config, Database
from lakehouse.defs import checks, shares, verdicts
from lakehouse.defs.maintenance import synced_tables
from lakehouse.defs.naming import named
from lakehouse.defs.resources import resource_keys, roster_of, spark_of
from lakehouse.defs.steps import DAILY, Events, plain_failures
from lakehouse.defs.troubles import Troubles

Audit = Callable[[dg.OpExecutionContext, Troubles], Events]


def of_declared_tables(config: Config, reports: list[str]) -> dg.ScheduleDefinition:
    def audit(context: dg.OpExecutionContext, troubles: Troubles) -> Events:
        yield from _check(context, [*config.tables, *reports], troubles)
        if config.lake_formation:
            try:
                drift = shares.drift(spark_of(context).lake)
                yield from checks.evaluations(context.instance, config, shares.NAME, [drift])
            except Exception as error:
                troubles.add_error(shares.NAME, shares.NAME, error)

    return _schedule(config, "lakehouse_audit", audit)


def of_database(config: Config, database: Database) -> dg.ScheduleDefinition:
    def audit(context: dg.OpExecutionContext, troubles: Troubles) -> Events:
        yield from _check(context, synced_tables(roster_of(context), database.name), troubles)

    return _schedule(config, f"{database.name}_database_audit", audit)


def _check(context: dg.OpExecutionContext, tables: list[str], troubles: Troubles) -> Events:
    config, instance = spark_of(context).lake.config, context.instance
    for result in spark_of(context).run_steps(roster_of(context), tables, None, only_checks=True):
        troubles.add_result(result)
        for name, findings in result.checked.items():
            found = checks.evaluations(instance, config, name, findings)
            yield from verdicts.without_stale_passes(instance, context.run_id, found)


def _schedule(config: Config, plain_name: str, audit: Audit) -> dg.ScheduleDefinition:
    name = named(config, plain_name)

    @dg.op(name=f"{name}_checks", required_resource_keys=resource_keys(config), out=dg.Out(dg.Nothing))
    def check_in_full(context: dg.OpExecutionContext) -> Events:
        troubles = Troubles()
        with plain_failures():
            yield from audit(context, troubles)
        troubles.fail_if_any()
        yield dg.Output(None)

    @dg.job(
        name=name,
        description="Runs every check in full: scans each table's keys, and recomputes each report.",
        tags=DAILY,
        executor_def=dg.in_process_executor,
    )
    def job() -> None:
        check_in_full()

    return dg.ScheduleDefinition(
        name=f"{name}_schedule",
        job=job,
        cron_schedule="30 1 * * *",
        execution_timezone="UTC",
        default_status=dg.DefaultScheduleStatus.RUNNING,
    )
