"""The assets: one multi-asset for each database's sync, one for each joined report, and one for the shares."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import dagster as dg

from lakehouse.config import Config, Database, Report, Table
from lakehouse.defs import naming, specs
from lakehouse.defs.events import AssetEvents, Events, is_idle
from lakehouse.defs.failed_runs import Failures, collecting_failures
from lakehouse.defs.naming import asset_key, asset_name
from lakehouse.defs.resources import resource_keys, sources_of, spark_of
from lakehouse.job import tasks
from lakehouse.operations import shares

NEW_TABLES_SETTINGS = {
    "discover": dg.Field(bool, True, description="List the whole database, and sync each table that has no assets."),
    "tables": dg.Field([str], [], description="Tables without assets to sync in any case."),
}
Body = Callable[[dg.OpExecutionContext, AssetEvents, Failures], Events]


def sync_asset(config: Config, database: Database, tables: Mapping[str, Table]) -> dg.AssetsDefinition:
    """Return the raw logs, tables, reports and checks of a database. A run takes any part of them, in one sync."""
    new_tables, joined = naming.new_tables(database), joined_reports(config, database)

    def body(context: dg.OpExecutionContext, events: AssetEvents, failures: Failures) -> Events:
        spark, sources = spark_of(context, config), sources_of(context, config)
        only_checks = not context.selected_asset_keys
        keys = context.selected_asset_keys or {check.asset_key for check in context.selected_asset_check_keys}
        steps = {asset_name(config, key) for key in keys}
        for table in tables.values():  # a table brings its internal steps, which its group leaves out
            steps |= {table.raw_log, table.upkeep_step} if table.name in steps else set()
            steps |= {table.raw_log} if table.quarantine in steps else set()
        new = []
        if new_tables in steps:
            found = sources.names([database.name]) if context.op_config["discover"] else []
            new = [name for name in dict.fromkeys([*context.op_config["tables"], *found]) if name not in tables]
            steps |= {
                step for name in new if (one := database.identify(name)) for step in naming.asset_names(config, one)
            }
        # Only this sync has the changed rows in hand, and with a `runner` each further step would start a job.
        is_ours = context.job_name == naming.sync_job(config, database) and not only_checks
        selection = context.run.asset_selection
        ahead = [one.name for one in joined if is_ours and (not selection or asset_key(config, one.name) in selection)]
        reports = [*(name for name in config.reports if name in steps), *ahead]
        chosen = [name for name, table in tables.items() if steps.intersection(table.id.names)]
        cuts = [database.cuts_table] if database.cuts_table and database.cuts_table in steps else []
        names = [*chosen, *new, *cuts, *(name for name in reports if name in ahead or asset_key(config, name) in keys)]

        checked = set[str]()
        for result in spark.perform(sources, tasks.Sync(names, sorted({*steps, *ahead}), only_checks)):
            checked.update(result.checked, result.failed)
            if result.name in ahead:
                spark.joined_reports[result.name] = result
                continue
            failures.add_result(result)
            try:
                if only_checks:
                    yield from events.of_checks(result)
                elif result.name in names or not is_idle(result):  # a consistent database's sync takes every table
                    yield from events.of_result(result)
            except Exception as error:
                failures.add_error(result.name, error)
        if new_tables in steps and not failures.tables - tables.keys():
            yield events.materialized(new_tables, {"tables": dg.MetadataValue.json(new)})
        if failures.tables and not only_checks:  # Dagster will run no further step
            for result in spark.joined_reports.values():
                yield from events.of_result(result)
            for name in reports:
                if name not in checked:
                    yield from events.of_untouched_report(config.reports[name])
        yield from events.of_reports_still_current({*reports, *(asset_name(config, key) for key in selection or ())})

    return _multi_asset(
        config,
        naming.sync_op(config, database),
        specs.of_database(config, database, tables.values()),
        body,
        pool=naming.pool(config, database),
        config_schema=None if database.declared_table else NEW_TABLES_SETTINGS,
    )


def joined_reports(config: Config, database: Database) -> list[Report]:
    """Return the joined reports that read anything of the database, however indirectly."""
    read = {name for report in config.reports.values() for name in report.inputs}
    own = [name for name in read if database.identify(name) or name == database.cuts_table]
    return [report for report in config.reports_from(own) if not config.table_of(report)]


def report_asset(config: Config, report: Report) -> dg.AssetsDefinition:
    """Return the asset of a report that belongs to no one table's assets."""

    def body(context: dg.OpExecutionContext, events: AssetEvents, failures: Failures) -> Events:
        spark, only_checks = spark_of(context, config), not context.selected_asset_keys
        task = tasks.Sync([report.name], [report.name], only_checks)
        ahead = spark.joined_reports.get(report.name)
        for result in [ahead] if ahead and not only_checks else spark.perform(sources_of(context, config), task):
            failures.add_result(result)
            yield from events.of_checks(result) if only_checks else events.of_result(result)

    name = asset_key(config, report.name).to_python_identifier()
    return _multi_asset(config, name, specs.of_report(config, report), body)


def shares_asset(config: Config) -> dg.AssetsDefinition:
    """Return the asset that makes Lake Formation follow `shares:`."""

    def body(context: dg.OpExecutionContext, events: AssetEvents, failures: Failures) -> Events:
        spark = spark_of(context, config)
        if context.selected_asset_keys:
            plan = shares.plan(spark.lake)
            shares.apply(spark.lake.config, plan)
            yield events.materialized(naming.SHARES, {"changes": dg.MetadataValue.json(plan.changes)})
        yield from check_shares(context, config, events)

    return _multi_asset(config, asset_key(config, naming.SHARES).to_python_identifier(), specs.of_shares(config), body)


def check_shares(context: dg.OpExecutionContext, config: Config, events: AssetEvents) -> Events:
    """Yield whether Lake Formation agrees with `shares:`, and alert if not."""
    spark = spark_of(context, config)
    drift = shares.drift(shares.plan(spark.lake))
    spark.alerter.observe_finding(naming.SHARES, drift)
    yield from events.of_findings(naming.SHARES, [drift])


def _multi_asset(
    config: Config, name: str, declared: Iterable[specs.Spec], body: Body, **options: Any
) -> dg.AssetsDefinition:
    """Declare assets and their checks as one step. Run without the assets, the checks are a full audit."""
    every = list(declared)

    @dg.multi_asset(
        name=name,
        specs=[one for one in every if isinstance(one, dg.AssetSpec)],
        check_specs=[one for one in every if isinstance(one, dg.AssetCheckSpec)],
        can_subset=True,
        required_resource_keys=resource_keys(config),
        **options,
    )
    def assets(context: dg.OpExecutionContext) -> Events:
        selected = context.selected_asset_keys, context.selected_asset_check_keys
        yield from _run(config, context, body, *selected)

    return assets


def plain_job(
    config: Config, name: str, op_name: str, about: str, body: Body, settings: Any = None, /, **options: Any
) -> dg.JobDefinition:
    """Return a job of one step that declares no asset, and so takes no pool, and may tell of any."""

    @dg.op(
        name=naming.named(config, op_name),
        config_schema=settings,
        required_resource_keys=resource_keys(config),
        out=dg.Out(dg.Nothing),
    )
    def op(context: dg.OpExecutionContext) -> Events:
        yield from _run(config, context, body)

    @dg.job(name=naming.named(config, name), description=about, executor_def=dg.in_process_executor, **options)
    def job() -> None:
        op()

    return job


def _run(config: Config, context: dg.OpExecutionContext, body: Body, *selected: Any) -> Events:
    def with_events(failures: Failures) -> Events:
        return body(context, AssetEvents(context.instance, spark_of(context, config).lake, *selected), failures)

    return collecting_failures(config, with_events)
