"""One system in a process of its own, so that its JVM stays warm and shares nothing with another's."""

import multiprocessing
import time
import traceback
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa

from benchmarks import data
from benchmarks.systems import REPORT, SYSTEMS, Layout

CPU_SAMPLE_SECONDS = 0.25


def _serve(system: str, pipe) -> None:
    projects = {}
    with suppress(EOFError):
        while True:
            folder, method, arguments = pipe.recv()
            try:
                if method == "open":
                    projects[folder] = SYSTEMS[system](folder, *arguments)
                pipe.send((None if method == "open" else getattr(projects[folder], method)(*arguments), None))
            except Exception:
                pipe.send((None, traceback.format_exc()))


class Worker:
    def __init__(self, system: str):
        self.system = system
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(system, theirs))
        self.process.start()
        theirs.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()

    def answer(self):
        value, failure = self.pipe.recv()
        if failure:
            raise RuntimeError(f"{self.system} failed:\n{failure}")
        return value

    def cpu_seconds(self) -> dict[int, float]:
        """Return the CPU time of the process, its JVM and Spark's Python workers, by their ids."""
        root, found = psutil.Process(self.process.pid), {}
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                found[process.pid] = sum(process.cpu_times()[:2])
        return found


class Project:
    """A system's tables in one folder, from outside its worker."""

    def __init__(self, worker: Worker, folder: Path, layout: Layout):
        self.worker, self.folder = worker, folder
        self.call("open", layout)

    def call(self, method: str, *arguments):
        self.worker.pipe.send((self.folder, method, arguments))
        return self.worker.answer()

    def seconds(self, method: str, *arguments) -> float:
        start = time.perf_counter()
        self.call(method, *arguments)
        seconds = time.perf_counter() - start
        self.call("finish")  # upkeep that outlasts its sync must not slow the next turn
        return seconds

    def cost(self, method: str, *arguments) -> tuple[float, float]:
        """Return the seconds and the CPU seconds. Those are sampled, since Spark's workers end without a trace."""
        before, after, start = self.worker.cpu_seconds(), {}, time.perf_counter()
        self.worker.pipe.send((self.folder, method, arguments))
        while not self.worker.pipe.poll(CPU_SAMPLE_SECONDS):
            after |= self.worker.cpu_seconds()
        seconds = time.perf_counter() - start
        self.worker.answer()
        self.call("finish")
        after |= self.worker.cpu_seconds()
        return seconds, sum(used - before.get(process, 0) for process, used in after.items())

    def take(self, *files: Path) -> float:
        """Land the files, and return the seconds in which they are then taken."""
        self.call("land", files)
        return self.seconds("take", files)


def require_rows(projects: Iterable[Project], table: str, expected: pa.Table) -> None:
    """Raise unless the table has these rows in each project."""
    checksum = data.checksum(expected, expected.schema)
    for project in projects:
        if (found := project.call("checksum", table, expected.schema)) != checksum:
            raise WrongRowsError(f"{table} in {project.folder.name} has the checksum {found}, and not {checksum}")


def require_rows_and_report(project: Project, source: data.Source) -> None:
    rows = source.rows()
    require_rows([project], source.table, rows)
    require_rows([project], "inventory_report", data.query(REPORT.format("products"), products=rows))


class WrongRowsError(Exception):
    pass
