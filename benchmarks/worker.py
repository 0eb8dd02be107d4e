"""One system in a process of its own, so that its JVM stays warm and shares nothing with another's."""

import multiprocessing
import os
import shutil
import time
from pathlib import Path
from typing import NamedTuple

from benchmarks import data
from benchmarks.systems import SYSTEMS


def stored_files(folder: Path) -> dict[str, int]:
    return {f"{root}/{name}": os.stat(f"{root}/{name}").st_size for root, _, names in os.walk(folder) for name in names}


class Session:
    """One table, inside the worker."""

    def __init__(self, name: str, folder: Path, partitions):
        shutil.rmtree(folder, ignore_errors=True)
        self.system = SYSTEMS[name](folder, partitions)

    def take(self, files) -> tuple[float, int]:
        """Seconds and bytes written."""
        time.sleep(max(0, max(file.stat().st_mtime for file in files) + 1 - time.time()))  # let the files settle
        before, start = stored_files(self.system.storage), time.perf_counter()
        self.system.take(files)
        seconds = time.perf_counter() - start
        return seconds, sum(size for path, size in stored_files(self.system.storage).items() if path not in before)

    def query(self) -> tuple[float, int]:
        start = time.perf_counter()
        self.system.query()
        return time.perf_counter() - start, 0

    def compact(self) -> None:
        from lakehouse.pipeline.upkeep import routine

        routine.keep_up(self.system.lake, self.system.lake.config.table("products"), force=True)

    def checksum(self) -> str:
        return data.checksum(self.system.rows())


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

    def new_table(self, folder: Path, partitions) -> "Table":
        table = Table(self, folder / self.system)
        table.call("open", partitions)
        return table

    def loaded(self, folder: Path, partitions, source: data.Source) -> "Table":
        table = self.new_table(folder, partitions)
        table.call("take", source.load)
        return table

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()


class Table(NamedTuple):
    """A worker's session, from outside."""

    worker: Worker
    folder: Path

    def call(self, method: str, *arguments, limit: float | None = None):
        self.worker.pipe.send((self.folder, method, arguments))
        if not self.worker.pipe.poll(limit):
            raise TimeoutError
        return self.worker.pipe.recv()
