"""The run launcher of `lakehouse dev`. It keeps one process waiting that has done its imports, which take seconds.

Each run still has a process of its own, which reads the configuration anew.
"""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from importlib import import_module

import psutil
from dagster import DefaultRunLauncher
from dagster._core.launcher import LaunchRunContext
from dagster._grpc.types import ExecuteRunArgs

PID_TAG = "lakehouse/pid"
PRELOADED = (
    *("dagster._cli.api", "lakehouse.definitions", "pyiceberg.catalog.sql", "pyiceberg.io.pyarrow", "fsspec"),
    *("pyspark.sql.connect.session", "pyspark.sql.connect.functions", "sqlglot.dialects.spark", "sqlglot.optimizer"),
    *("dagster._core.storage.event_log.sqlite", "dagster._core.storage.runs.sqlite", "alembic.command"),
)


class WaitingProcessLauncher(DefaultRunLauncher):
    _waiting: subprocess.Popen[bytes] | None = None
    _handing_over = threading.Lock()

    @classmethod
    def from_config_value(cls, inst_data: object, config_value: object) -> "WaitingProcessLauncher":
        return cls(inst_data=inst_data)  # type: ignore[arg-type]

    def launch_run(self, context: LaunchRunContext) -> None:
        run, origin = context.dagster_run, context.job_code_origin
        if not origin or origin.executable_path != sys.executable:
            return super().launch_run(context)
        command = list(ExecuteRunArgs(origin, run.run_id, self._instance.get_ref()).get_command_args())
        with self._handing_over:
            process = self._waiting if self._waiting and self._waiting.poll() is None else _start()
            self._waiting = None
        self._instance.add_run_tags(run.run_id, {PID_TAG: _identity(process.pid)})
        assert process.stdin
        with process.stdin as pipe:
            pipe.write(json.dumps(command[command.index("execute_run") + 1 :]).encode())
        threading.Thread(target=self._see_to_its_end, args=(process, run.run_id), daemon=True).start()
        return None

    def terminate(self, run_id: str) -> bool:
        run = self._instance.get_run_by_id(run_id)
        if not run or run.is_finished or PID_TAG not in run.tags:
            return bool(super().terminate(run_id))  # type: ignore[no-untyped-call]
        self._instance.report_run_canceling(run)
        pid = int(run.tags[PID_TAG].partition("@")[0])
        if _identity(pid) == run.tags[PID_TAG]:
            os.kill(pid, signal.SIGINT)
        else:
            self._instance.report_run_canceled(run, "Its process is gone.")
        return True

    def _see_to_its_end(self, process: subprocess.Popen[bytes], run_id: str) -> None:
        status = process.wait()
        run = self._instance.get_run_by_id(run_id)
        if run and not run.is_finished:
            self._instance.report_run_failed(run, f"Its process ended with status {status}.")
        with self._handing_over:  # only now, so that its imports take no core from the run
            self._waiting = self._waiting or _start()


def _identity(pid: int) -> str:
    """Return the process's id with the time of its start, since the id alone is given out again."""
    try:
        return f"{pid}@{psutil.Process(pid).create_time():.0f}"
    except psutil.NoSuchProcess:
        return f"{pid}@"


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen([sys.executable, "-m", __name__], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)


def _wait_for_a_run() -> None:
    with suppress(KeyboardInterrupt):
        modules = [import_module(name) for name in PRELOADED]
        if arguments := sys.stdin.read():  # nothing comes if Dagster stops first
            modules[0].execute_run_command(json.loads(arguments))


if __name__ == "__main__":
    _wait_for_a_run()
