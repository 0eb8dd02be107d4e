"""Everything that one lakehouse.yaml stands for, as Dagster definitions."""

import dagster as dg

from lakehouse.config import Config, Table
from lakehouse.defs import alerts, assets, jobs, maintenance, sensors, shares
from lakehouse.defs.resources import resources


def sync_assets(config: Config, table: Table) -> list[dg.AssetsDefinition]:
    """What one sync of a table materializes."""
    return [
        assets.raw_log_assets(config, table),
        assets.table_asset(config, table),
        *(assets.report_asset(config, report) for report in config.reports_on(table)),
        *([assets.history_asset(config, table)] if table.history else []),
        maintenance.upkeep_asset(config, table),
    ]


def definitions(config: Config) -> dg.Definitions:
    all_assets, all_sensors, schedules = [], [], []
    for table in config.tables.values():
        synced, compaction = sync_assets(config, table), maintenance.compaction_asset(config, table)
        # In one process, so that all steps share one JVM.
        sync = dg.define_asset_job(
            f"{table.name}_sync",
            synced,
            description=f"Takes new files into {table.name} and its reports.",
            executor_def=dg.in_process_executor,
        )
        all_assets += [*synced, compaction]
        all_sensors.append(sensors.table_sensor(config, table, sync))
        schedules.append(maintenance.compaction_schedule(compaction))
    if config.lake_formation:
        all_assets.append(shares.shares_asset(config))
    if config.automation.webhook:
        all_sensors += alerts.alert_sensors(config.automation.webhook)
    return dg.Definitions(
        assets=all_assets,
        jobs=[jobs.rollback_job()],
        sensors=all_sensors,
        schedules=[*schedules, jobs.audit_schedule(all_assets)] if all_assets else [],
        resources=resources(config),
    )
