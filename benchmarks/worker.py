"""One system in a process of its own, so that its JVM stays warm and shares nothing with another's."""

import multiprocessing
import os
import shutil
import statistics
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks import data
from benchmarks.systems import SYSTEMS, Layout

RUNS = 3


class Sample(NamedTuple):
    workload: str
    system: str
    seconds: float
    bytes_written: int | None = None


def stored_files(folder: Path) -> dict[str, int]:
    return {f"{root}/{name}": os.stat(f"{root}/{name}").st_size for root, _, names in os.walk(folder) for name in names}


def timed(act: Callable[[], object]) -> float:
    start = time.perf_counter()
    act()
    return time.perf_counter() - start


def mean(workload: str, samples: Iterable[Sample]) -> Sample:
    """Unlike a median, this counts the batches after which upkeep ran."""
    _, systems, seconds, written = zip(*samples, strict=True)
    return Sample(workload, systems[0], statistics.mean(seconds), round(statistics.mean(written)))


def require_same_rows(tables: Iterable["Table"], names: Iterable[str] = ("products",)) -> None:
    checksums = {str(table.folder): [table.call("checksum", name) for name in names] for table in tables}
    if len({tuple(found) for found in checksums.values()}) != 1:
        raise SystemExit(f"The systems ended with different rows: {checksums}")


class Session:
    """One project, inside the worker."""

    def __init__(self, name: str, folder: Path, layout: Layout):
        shutil.rmtree(folder, ignore_errors=True)
        self.system = SYSTEMS[name](folder, layout)

    def take(self, files) -> tuple[float, int]:
        """Return the seconds and the bytes written."""
        self.system.land(files)
        time.sleep(max(0, max((f.stat().st_mtime for f in files), default=0) + 1 - time.time()))  # let them settle
        before = stored_files(self.system.storage)
        seconds = timed(lambda: self.system.take(files))
        return seconds, sum(size for path, size in stored_files(self.system.storage).items() if path not in before)

    def run(self, function, *arguments):
        """Return what a function makes of the system."""
        return function(self.system, *arguments)

    def checksum(self, table: str) -> str:
        return data.checksum(self.system.rows(table))

    def largest_task_bytes(self) -> int:
        """Return the most memory that any of Spark's living Python workers has had, where Linux tells."""
        workers = [child for child in psutil.Process().children(recursive=True) if "python" in child.name()]
        lines = (line for child in workers for line in Path(f"/proc/{child.pid}/status").read_text().splitlines())
        return max((int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM")), default=0)


def _serve(name: str, pipe) -> None:
    sessions = {}
    while True:
        folder, method, arguments = pipe.recv()
        if method == "open":
            sessions[folder] = Session(name, folder, *arguments)
        pipe.send(None if method == "open" else getattr(sessions[folder], method)(*arguments))


class Worker:
    def __init__(self, name: str):
        self.system = name
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(name, theirs))
        self.process.start()
        theirs.close()

    def new_table(self, folder: Path, layout: Layout) -> "Table":
        table = Table(self, folder / self.system)
        table.call("open", layout)
        return table

    def loaded(self, folder: Path, layout: Layout, *sources: data.Source) -> "Table":
        table = self.new_table(folder, layout)
        table.call("take", [file for source in sources for file in source.load])
        return table

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()


class Table(NamedTuple):
    """A worker's session, from outside."""

    worker: Worker
    folder: Path

    def call(self, method: str, *arguments):
        self.worker.pipe.send((self.folder, method, arguments))
        return self.worker.pipe.recv()

    def take(self, workload: str, *files: Path) -> Sample:
        return Sample(workload, self.worker.system, *self.call("take", files))
