"""Everything that one lakehouse.yaml stands for, as Dagster definitions."""

import json
from contextlib import suppress
from pathlib import Path

import dagster as dg
from dagster.components import DefsStateConfig, DefsStateConfigArgs

from lakehouse.config import Config, Database
from lakehouse.defs import alerts, assets, forgetting, jobs, naming, schedules, sensors, specs
from lakehouse.defs.resources import LakehouseSpark, resources
from lakehouse.iceberg.lake import Lake
from lakehouse.sources import catalogued


def definitions(config: Config, spark: LakehouseSpark) -> dg.Definitions:
    """Return each database's definitions, and those that belong to the whole project."""
    tables = _TableNames(config).load_once()
    # A name that looks like a database's may be that of someone else's table, or of one that has yet to land.
    with_assets = set[str]().union(*tables.values())
    joined = [name for name, report in config.reports.items() if config.table_of(report) not in with_assets]
    own_assets = [assets.report_asset(config, config.reports[name]) for name in joined]
    own_assets += [assets.shares_asset(config)] if config.lake_formation else []

    declared = [database for database in config.all_databases if database.declared_table]
    audits = [schedules.audit(config, f"{name}_database_audit", [one]) for name, one in config.databases.items()]
    if declared or own_assets:
        audits.append(schedules.audit(config, "lakehouse_audit", declared, joined, bool(config.lake_formation)))
    return dg.Definitions.merge(
        dg.Definitions(
            assets=own_assets,
            jobs=jobs.operator_jobs(config),
            sensors=[
                forgetting.forget_sensor(config),
                *([sensors.reports_sensor(config, joined)] if joined else []),
                *([alerts.alert_sensor(config)] if config.automation.webhook else []),
            ],
            schedules=audits,
            resources=resources(config, spark),
        ),
        *(_of_database(config, database, tables[database.id]) for database in config.all_databases),
    )


def _of_database(config: Config, database: Database, names: list[str]) -> dg.Definitions:
    tables = {name: catalogued.outline(config, database, name) for name in names}
    synced = assets.sync_asset(config, database, tables)
    joined = [naming.asset_key(config, report.name) for report in assets.joined_reports(config, database)]
    job = dg.define_asset_job(
        naming.sync_job(config, database),
        dg.AssetSelection.assets(synced, *joined),
        description=f"Takes new changes into {database.name} and its reports.",
        executor_def=dg.in_process_executor,  # so that all steps share one JVM
    )
    days = schedules.Days(config, database, list(tables.values()))
    sync = dg.Definitions(
        assets=[
            *(dg.AssetsDefinition(specs=[one]) for one in specs.of_source(config, database, tables.values())),
            synced,
        ],
        sensors=[sensors.database_sensor(config, database, tables, synced, job, days)],
    )
    return dg.Definitions.merge(sync, schedules.compaction(config, database, days))


class _TableNames(dg.StateBackedComponent):
    """Each database's tables, as the catalog had them when the code location loaded.

    Dagster hands them on to each run, so that a run has the very assets that it was planned with.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._loaded: dict[str, list[str]] = {}

    def load_once(self) -> dict[str, list[str]]:
        """Return the names by the database's id. A database that was added since is asked for its own."""
        if self._config.databases:
            with suppress(KeyError, RuntimeError):  # outside a code location, as in a notebook, Dagster keeps no state
                dg.build_defs_for_component(self)
        return self._completed()

    @property
    def defs_state_config(self) -> DefsStateConfig:
        key = f"{naming.named(self._config, 'lakehouse')}[{self._config.namespace}]"
        return DefsStateConfig.from_args(DefsStateConfigArgs.legacy_code_server_snapshots(), key)

    def write_state_to_path(self, state_path: Path) -> None:
        state_path.write_text(json.dumps(self._completed()))

    def build_defs_from_state(self, context: dg.ComponentLoadContext, state_path: Path | None) -> dg.Definitions:
        self._loaded = json.loads(state_path.read_text()) if state_path else {}
        return dg.Definitions()

    def _completed(self) -> dict[str, list[str]]:
        lake = Lake(self._config)
        for database in self._config.all_databases:
            if database.id not in self._loaded:
                self._loaded[database.id] = catalogued.names(lake, database)
        return self._loaded
