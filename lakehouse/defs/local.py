"""Run the assets in this process, and keep the project's own Dagster instance."""

import os
import shutil
from collections.abc import Collection, Sequence
from contextlib import nullcontext
from functools import cache
from pathlib import Path

import dagster as dg
import psutil
from dagster._core.instance.ref import InstanceRef
from filelock import FileLock

from lakehouse.config import Config, Table
from lakehouse.defs.outcome import Outcome, outcome_of
from lakehouse.defs.project import sync_assets
from lakehouse.defs.resources import resources

QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
# Dagster captures a run's output through helper processes, which a Ctrl-C would reach too.
NO_LOG_CAPTURE = {
    "compute_logs": {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}
}


def sync(config: Config, tables: Sequence[Table], only: Collection[str] | None = None) -> Outcome:
    """Materialize the same assets as the UI. The run is recorded if the project has a Dagster instance."""
    assets = [asset for table in tables for asset in sync_assets(config, table)]
    selected = [asset for asset in assets if only is None or any(key.path[0] in only for key in asset.keys)]
    if not selected:
        return Outcome()
    is_recorded = (home(config) / "dagster.yaml").exists() or "DAGSTER_HOME" in os.environ
    with open_instance(config) if is_recorded else nullcontext(_instance_in_memory()) as instance:
        result = dg.materialize(
            assets,
            selection=selected,
            resources=resources(config),
            instance=instance,
            run_config=QUIET,
            raise_on_error=False,
        )
    return outcome_of(result)


@cache
def _instance_in_memory() -> dg.DagsterInstance:
    return dg.DagsterInstance.ephemeral()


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
