"""The project's own Dagster instance: commands record their work in it, and `lakehouse dev` looks after it."""

import logging
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import dagster as dg
import psutil
from filelock import FileLock

from lakehouse.config import Config
from lakehouse.defs import forgetting
from lakehouse.defs.events import AssetEvents, Events, is_idle
from lakehouse.defs.failed_runs import Failures, collecting_failures
from lakehouse.defs.naming import named
from lakehouse.iceberg.lake import Lake
from lakehouse.operations.alerts import Alerter
from lakehouse.operations.operation import checks_after, is_unchecked
from lakehouse.pipeline.results import TableResult
from lakehouse.sources import catalogued
from lakehouse.sources.lookup import Sources

logger = logging.getLogger(__name__)
JOB, LOCATION = "lakehouse_command", "lakehouse.definitions"
# A table is some twenty events, so a sync of more tables than this records only those that had something to do.
MAX_IDLE_RECORDED = 20
RELOAD_TIMEOUT_SECONDS, STOP_TIMEOUT_SECONDS = 120, 30
QUIET = {"loggers": {"console": {"config": {"log_level": "CRITICAL"}}}}
# As Dagster's manual spells it. Its default captures output through helper processes, which a Ctrl-C would reach too.
NO_LOG_CAPTURE = {
    "compute_logs": {"module": "dagster.core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}
}


def record(lake: Lake, results: Sequence[TableResult]) -> None:
    """Record what a command has done as one run, with the events that the assets' own runs have."""
    config, is_operation = lake.config, any(map(is_unchecked, results))
    if len(results) > MAX_IDLE_RECORDED and not is_operation:
        results = [result for result in results if not is_idle(result)]

    @dg.op(name=named(config, f"{JOB}_op"), out=dg.Out(dg.Nothing))
    def op(context: dg.OpExecutionContext) -> Events:
        def body(failures: Failures) -> Events:
            events = AssetEvents(context.instance, lake)
            if is_operation:
                yield from forgetting.forget(context.instance, lake, events)
            for result in results:
                failures.add_result(result)
                yield from events.of_result(result, is_operation)
            for result in checks_after(Sources(lake), results):
                yield from events.of_checks(result)
            yield from events.of_reports_still_current()

        yield from collecting_failures(config, body)

    @dg.job(name=named(config, JOB), description="What a `lakehouse` command did.")
    def job() -> None:
        op()

    if results:
        with open_instance(config) as instance:
            run = job.execute_in_process(QUIET, instance, raise_on_error=False)
        if not run.success and all(result.succeeded for result in results):
            logger.warning("Dagster's pages could not be updated. Its run %s says why.", run.run_id)


def home(config: Config) -> Path:
    return Path(os.environ.get("DAGSTER_HOME") or config.state_folder / "dagster")


def open_instance(config: Config) -> dg.DagsterInstance:
    folder = home(config)
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):  # two processes cannot both create its databases
        if "DAGSTER_HOME" not in os.environ and not (folder / "dagster.yaml").exists():
            shutil.copy(Path(__file__).with_name("dagster.yaml"), folder)
        return dg.DagsterInstance.local_temp(str(folder), overrides=NO_LOG_CAPTURE)  # lasting, whatever its name says


def stop(dagster: subprocess.Popen[bytes]) -> None:
    """Stop Dagster, and then the runs that outlive it. Call it while Spark is up, or they would say that Spark died."""
    members = psutil.Process(dagster.pid).children(recursive=True) if dagster.poll() is None else []
    dagster.terminate()
    dagster.wait()
    for member in members:
        with suppress(psutil.NoSuchProcess):
            member.send_signal(signal.SIGINT)
    deadline = time.monotonic() + STOP_TIMEOUT_SECONDS
    while any(map(_is_alive, members)) and time.monotonic() < deadline:
        time.sleep(0.1)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE  # in a container, nobody may collect an orphan
    return False


class DeadRuns:
    """Deletes the runs that were killed along with Dagster. Each would hold its pool, and keep its sensor waiting."""

    def __init__(self, config: Config, instance: dg.DagsterInstance) -> None:
        self._config, self._instance = config, instance
        self._seen: set[str] = set()

    def clear(self) -> None:
        """Delete those that were dead at the last call too. Dagster itself fails a run whose process it sees end."""
        started = dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED, dg.DagsterRunStatus.CANCELING])
        dead = [record.dagster_run for record in self._instance.get_run_records(started) if self._is_dead(record)]
        for run in dead:
            if run.run_id in self._seen:
                logger.warning("The process of a run of %s is gone, so that run is deleted.", run.job_name)
                alerter = Alerter(self._config, run.job_name, run.run_id)
                alerter.observe(f"The job {run.job_name}", "Its process is gone.")
                alerter.deliver()
                self._instance.delete_run(run.run_id)
        self._seen = {run.run_id for run in dead}

    def _is_dead(self, record: dg.RunRecord) -> bool:
        after = record.create_timestamp.timestamp() - 1
        starts = dg.RunStatusChangeRecordsFilter(dg.DagsterEventType.RUN_START, after_timestamp=after)
        for start in self._instance.fetch_run_status_changes(starts, 1000, ascending=True).records:
            if start.run_id == record.dagster_run.run_id and (pid := start.event_log_entry.get_dagster_event().pid):
                return not psutil.pid_exists(pid)
        return False


class Reloader:
    """Gives a database's new tables their assets. Make it before Dagster starts, so that it misses none."""

    def __init__(self, config: Config, port: int) -> None:
        self._lake = Lake(config)
        self._port = port
        self._loaded = self._tables()
        self._last_seen = self._loaded

    def reload_if_due(self) -> None:
        """Reload once the tables have changed and then stayed the same, so that a first sync causes few reloads."""
        from dagster_graphql import DagsterGraphQLClient, DagsterGraphQLClientError  # slow to import

        before, self._last_seen = self._last_seen, self._tables()
        if self._last_seen is None or self._last_seen != before or self._last_seen == self._loaded:
            return
        try:
            socket.create_connection(("127.0.0.1", self._port), timeout=5).close()
        except OSError:  # it is still starting
            return
        self._loaded = self._last_seen  # whatever the answer: a reload that outlasts our patience still goes on
        try:
            client = DagsterGraphQLClient("127.0.0.1", self._port, timeout=RELOAD_TIMEOUT_SECONDS)
            client.reload_repository_location(LOCATION)
        except (DagsterGraphQLClientError, OSError):
            logger.warning("Dagster has yet to reload. If a new table's assets stay away, press Reload definitions.")

    def _tables(self) -> set[str] | None:
        """Return None while the catalog cannot be read. The sensor's ticks say why."""
        try:
            return {name for one in self._lake.config.databases.values() for name in catalogued.names(self._lake, one)}
        except Exception as error:
            logger.debug("The catalog could not be read: %s", error)
            return None
