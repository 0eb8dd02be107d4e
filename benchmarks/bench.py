"""What the parts of one run share."""

import shutil
import tempfile
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from benchmarks.data import Source
from benchmarks.results import OURS
from benchmarks.systems import BY_CATEGORY, Layout
from benchmarks.worker import Project, Worker
from lakehouse_tests.system import servers

SMALL_ROWS, SMALL_CHANGES = 20_000, 50


class Bench(ExitStack):
    """The run's options, and each system's process, so that its JVM is warmed only once."""

    folder: Path
    """That of the part under way."""

    def __init__(self, options: Namespace):
        super().__init__()
        self.options, self._workers, self._rest_catalog = options, {}, None

    def worker(self, system: str = OURS) -> Worker:
        if system not in self._workers:
            self._workers[system] = self.enter_context(Worker(system))
        return self._workers[system]

    def rest_catalog(self) -> str:
        """Return the address of the one that DuckDB writes through."""
        if not self._rest_catalog:
            folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
            self._rest_catalog = self.enter_context(servers.rest_catalog(folder))
        return self._rest_catalog

    def close(self) -> None:
        """End the processes. Later work starts new ones."""
        super().close()
        self._workers, self._rest_catalog = {}, None

    def project(self, name: str, layout: Layout = BY_CATEGORY, system: str = OURS) -> Project:
        """Return a new project, in place of any of that name."""
        shutil.rmtree(self.folder / name, ignore_errors=True)
        if system == "duckdb":
            layout = layout._replace(project={"catalog": {"uri": self.rest_catalog()}})
        return Project(self.worker(system), self.folder / name, layout)

    def small_tables(self, names: Sequence[str], folder: str = "files") -> list[Source]:
        return [Source(self.folder / folder, min(SMALL_ROWS, self.options.rows // 10), name, 1) for name in names]

    def loaded(self, name: str, layout: Layout, *sources: Source) -> Project:
        project = self.project(name, layout)
        project.take(*(file for source in sources for file in source.load))
        return project

    def repeats(self, usual: int) -> int:
        return 1 if self.options.once else usual
