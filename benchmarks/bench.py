"""What the parts of one run share."""

from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from benchmarks.data import Source
from benchmarks.results import OURS
from benchmarks.systems import BY_CATEGORY, Layout
from benchmarks.worker import Project, Worker


class Bench(ExitStack):
    """The run's options, and each system's process, so that its JVM is warmed only once."""

    folder: Path
    """That of the part under way."""

    def __init__(self, options: Namespace):
        super().__init__()
        self.options, self._workers = options, {}

    def worker(self, system: str = OURS) -> Worker:
        if system not in self._workers:
            self._workers[system] = self.enter_context(Worker(system))
        return self._workers[system]

    def close(self) -> None:
        super().close()
        self._workers.clear()

    def project(self, name: str, layout: Layout = BY_CATEGORY, system: str = OURS) -> Project:
        return Project(self.worker(system), self.folder / name, layout)

    def loaded(self, name: str, layout: Layout, *sources: Source) -> Project:
        project = self.project(name, layout)
        project.take(*(file for source in sources for file in source.load))
        return project

    def repeats(self, usual: int) -> int:
        return 1 if self.options.once else usual
