"""The project's own Dagster instance, in which commands record their syncs as runs."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

import dagster as dg
import psutil
from dagster._core.instance.ref import InstanceRef
from filelock import FileLock

from lakehouse.config import Config
from lakehouse.defs import assets, resources
from lakehouse.iceberg.lake import Lake
from lakehouse.pipeline.results import TableResult

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
# Dagster captures a run's output through helper processes, which a Ctrl-C would reach too.
NO_LOG_CAPTURE = {
    "compute_logs": {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}
}


def record(lake: Lake, results: Sequence[TableResult]) -> None:
    """Record what a sync has done as one run of the same assets that the UI materializes."""
    config, by_name = lake.config, {result.name: result for result in results}
    every = [
        asset for name in by_name if name in config.tables for asset in assets.sync_assets(config, config.tables[name])
    ]
    ran = {step for result in results for step in (*result.done, *result.failed, *result.checked)}
    if selected := [asset for asset in every if any(".".join(key.path) in ran for key in asset.keys)]:
        with open_instance(config) as instance:
            dg.materialize(
                every,
                selection=selected,
                resources=resources.resources(config, resources.replaying(lake, by_name)),
                instance=instance,
                run_config=QUIET,
                raise_on_error=False,
            )


def home(config: Config) -> Path:
    return Path(os.environ.get("DAGSTER_HOME") or config.state_folder / "dagster")


def open_instance(config: Config) -> dg.DagsterInstance:
    folder = home(config)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):  # two processes cannot both create its databases
        if "DAGSTER_HOME" not in os.environ and not (folder / "dagster.yaml").exists():
            shutil.copy(Path(__file__).with_name("dagster.yaml"), folder)
        return dg.DagsterInstance.from_ref(InstanceRef.from_dir(str(folder), overrides=NO_LOG_CAPTURE))


def fail_dead_runs(instance: dg.DagsterInstance) -> None:
    """A killed run on this machine would hold its table's pool, and keep its sensor waiting."""
    for run in instance.get_runs(dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING])):
        starts = instance.all_logs(run.run_id, of_type=dg.DagsterEventType.RUN_START)
        pid = starts[0].get_dagster_event().pid if starts else None
        if pid and not psutil.pid_exists(pid):
            instance.report_run_failed(run, "Its process is gone.")
