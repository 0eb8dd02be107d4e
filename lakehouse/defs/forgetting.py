"""After an erase or a scrub, delete the runs that may hold its values: a report's earlier rows, or an error's text.

Dagster can delete a run, but not its log files, nor an event that was reported outside one. So rows are only ever
shown in a run's events, and never printed.
"""

import time
from collections.abc import Collection, Iterator
from datetime import UTC, datetime
from typing import Any

import dagster as dg

from lakehouse.config import Config
from lakehouse.defs import assets, naming
from lakehouse.defs.events import AssetEvents, Events
from lakehouse.defs.failed_runs import Failures, failed_steps
from lakehouse.defs.naming import asset_key, named
from lakehouse.defs.resources import spark_of
from lakehouse.defs.sensors import waking
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.spark import log_file
from lakehouse.operations.privacy import purging

JOB = "lakehouse_forget"
PAGE, RETRY_SECONDS = 200, 300


def forget_sensor(config: Config) -> dg.SensorDefinition:
    """Return the sensor, with its job, for an erase that could not reach this instance."""

    def body(context: dg.OpExecutionContext, events: AssetEvents, failures: Failures) -> Events:
        return forget(context.instance, spark_of(context, config).lake, events)

    about = "Deletes the runs that may hold what an erase or a scrub has removed."
    job = assets.plain_job(config, JOB, f"{JOB}_op", about, body)

    @waking(config, f"{JOB}_sensor", job, "Follows each erase and scrub, wherever it was run.")
    def sensor(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        if pending := _pending(context.instance, spark_of(context, config).lake.config):
            return dg.RunRequest(f"{pending[-1]}-{time.time() // RETRY_SECONDS:.0f}")
        return dg.SkipReason("Nothing is new.")

    return sensor


def forget(instance: dg.DagsterInstance, lake: Lake, events: AssetEvents) -> Events:
    """Follow each note that this instance has not, and yield the present rows of the reports whose pages that empties.

    A note stays pending while one of its runs is still under way.
    """
    config = lake.config
    if not (pending := _pending(instance, config)):
        return
    log_file.empty(config.state_folder)
    lake.forget()
    notes = [purging.read_note(config, name) for name in pending]
    names = sorted({name for note in notes for name in note.tables})
    shown = {name: ids for name in names if (ids := set(_runs_with_earlier_rows(instance, lake, name)))}
    failed = _failed_runs(instance, config, names, max(note.at for note in notes))
    run_ids = set[str]().union(*shown.values(), failed, _runs_with_keys(instance, config))
    runs = list(filter(None, map(instance.get_run_by_id, run_ids)))
    if not all(run.is_finished for run in runs):
        return
    for run in runs:
        instance.delete_run(run.run_id)
    instance.wipe_assets([asset_key(config, name) for name in shown])
    instance.add_dynamic_partitions(_followed_set(config), pending)
    for name in shown:
        if name in config.reports:
            yield from events.of_report_as_it_is(config.reports[name])


def _followed_set(config: Config) -> str:
    """Name the set of notes that were followed. Dynamic partitions are the one public store that outlives runs."""
    return named(config, f"lakehouse_purges_{config.namespace}")


def _pending(instance: dg.DagsterInstance, config: Config) -> list[str]:
    return sorted(set(purging.note_names(config)) - set(instance.get_dynamic_partitions(_followed_set(config))))


def _runs_with_earlier_rows(instance: dg.DagsterInstance, lake: Lake, name: str) -> Iterator[str]:
    """Yield the runs that previewed a snapshot which the table no longer has."""
    key, stored = asset_key(lake.config, name), lake.find(name)
    kept = set(map(str, stored.snapshots if stored else ()))
    for entry in _materializations(instance, key):
        shown = entry.asset_materialization.metadata if entry.asset_materialization else {}
        if "preview" in shown and shown["snapshot_id"].value not in kept:
            yield entry.run_id


def _materializations(instance: dg.DagsterInstance, key: dg.AssetKey) -> Iterator[dg.EventLogEntry]:
    if last := instance.get_latest_materialization_event(key):  # a copy, which stays when its run is deleted
        yield last
    cursor, has_more = None, True
    while has_more:
        page = instance.fetch_materializations(key, PAGE, cursor)
        yield from (record.event_log_entry for record in page.records)
        cursor, has_more = page.cursor, page.has_more


def _failed_runs(instance: dg.DagsterInstance, config: Config, names: Collection[str], before: float) -> Iterator[str]:
    """Yield the failed runs of these assets or their checks, since Spark's errors quote values."""
    keys = {asset_key(config, name) for name in names}
    steps = {key.to_python_identifier() for key in keys}
    steps |= {naming.sync_op(config, one.database) for name in names for one in config.table_ids(name)}
    earlier = dg.RunsFilter(statuses=[dg.DagsterRunStatus.FAILURE], created_before=datetime.fromtimestamp(before, UTC))
    for run in (record.dagster_run for record in instance.get_run_records(earlier)):
        selected = {*(run.asset_selection or ()), *(check.asset_key for check in run.asset_check_selection or ())}
        failed = failed_steps(instance, run)
        is_whole_job = not selected and any(step.name in steps for step in failed)
        if is_whole_job or keys & selected.union(*(step.tables for step in failed)):
            yield run.run_id


def _runs_with_keys(instance: dg.DagsterInstance, config: Config) -> Iterator[str]:
    """Yield the erase job's runs from when it took the keys themselves."""
    for record in instance.get_run_records(dg.RunsFilter(job_name=named(config, "lakehouse_erase"))):
        given: Any = record.dagster_run.run_config
        if any("key" in op.get("config", {}) for op in given.get("ops", {}).values()):
            yield record.dagster_run.run_id
