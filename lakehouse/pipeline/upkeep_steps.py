"""A sync's part in upkeep: start what is due, and wait for it no longer than the budget."""

import logging
import time
from collections.abc import Collection, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from lakehouse.config import Report
from lakehouse.config.table import Upkeep
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.spark import failures
from lakehouse.pipeline.database_steps import DatabaseRun
from lakehouse.pipeline.results import TableResult
from lakehouse.pipeline.table_steps import Run
from lakehouse.sources.lookup import Sources
from lakehouse.upkeep import background, routine

logger = logging.getLogger(__name__)


class _Chore(NamedTuple):
    owner: routine.Owner
    result: TableResult
    step: str
    settings: Upkeep | None = None
    only_thins: bool = False

    def fail(self, error: Exception) -> None:
        if self.only_thins:  # the result has the failure that matters
            logger.warning("%s failed: %s", self.step, failures.describe(error))
        else:
            self.result.failed[self.step] = error
            self.result.done = [step for step in self.result.done if step != self.step]


class UpkeepRun:
    """One sync's upkeep. Its budget is the least of its tables'."""

    def __init__(self, sources: Sources, runs: Sequence[Run]) -> None:
        self._sources, self._lake, self._runs = sources, sources.lake, runs
        self._seconds_left = min((run.table.upkeep.budget_seconds for run in runs), default=Upkeep().budget_seconds)

    def let_finish(self) -> None:
        """Give earlier syncs' upkeep of the tables that are to be merged time to end, since a merge would undo it."""
        self._wait(
            background.under_way(self._lake, (run.table.name for run in self._runs if run.is_due(run.table.name)))
        )

    def keep_up(self, databases: Sequence[DatabaseRun], results: Sequence[TableResult]) -> None:
        """Start the upkeep that is due. What ends within the budget is in the results, and the rest is only logged."""
        deadline, started = time.monotonic() + self._seconds_left, list[tuple[_Chore, Future[dict[str, int]]]]()
        for chore in [*self._of_tables(), *self._of_reports(results), *self._of_databases(databases)]:
            work = partial(
                routine.keep_up,
                owner=chore.owner,
                settings=chore.settings,
                deadline=deadline,
                only_thins=chore.only_thins,
            )
            if future := background.start(self._lake, routine.name_of(chore.owner), work):
                started.append((chore, future))
        self._wait([future for _, future in started])
        for chore, future in started:
            if not future.done():
                future.add_done_callback(partial(_warn_of_failure, chore.step))
            elif isinstance(error := future.exception(), Exception):
                chore.fail(error)
            else:
                chore.result.files_rewritten += sum(future.result().values())

    def _of_tables(self) -> Iterator[_Chore]:
        for run in self._runs:
            step = run.table.upkeep_step
            if step in run.result.done or not run.wants(step):
                continue
            # A table that has failed is left as it is, but its raw log goes on growing.
            chore = _Chore(run.table, run.result, step, only_thins=not run.is_due(step))
            run.result.done += [] if chore.only_thins else [step]
            if not run.only_checks:
                with self._lake.remembering(run.tables):
                    yield from self._if_due(chore)

    def _of_reports(self, results: Sequence[TableResult]) -> Iterator[_Chore]:
        for result in results:
            for report in filter(None, map(self._lake.config.reports.get, result.refreshed)):
                if settings := settings_of(self._sources, report):
                    yield from self._if_due(_Chore(report, result, report.name, settings))

    def _of_databases(self, databases: Sequence[DatabaseRun]) -> Iterator[_Chore]:
        for run in databases:
            if result := run.result_for_upkeep:
                yield from self._if_due(_Chore(run.database, result, f"{result.name}_upkeep"))

    def _if_due(self, chore: _Chore) -> list[_Chore]:
        try:
            if not chore.only_thins:
                routine.leave_to_others(self._lake, chore.owner)
            return [chore] if routine.is_due(self._lake, chore.owner, chore.settings, chore.only_thins) else []
        except Exception as error:
            chore.fail(error)
            return []

    def _wait(self, under_way: Collection[Future[Any]]) -> None:
        began = time.monotonic()
        futures.wait(under_way, self._seconds_left)
        self._seconds_left = max(0, self._seconds_left - (time.monotonic() - began))


def settings_of(sources: Sources, report: Report) -> Upkeep | None:
    """Return the settings of the one table that the report reads, or else the defaults. None if they cannot be had."""
    owner = sources.lake.config.table_of(report)
    with suppress(LakehouseError):  # it is someone else's, or its own sync says what is wrong
        return sources.table(owner).upkeep if owner else Upkeep()
    return None if owner and sources.lake.find(owner, "table") else Upkeep()


def _warn_of_failure(step: str, future: Future[Any]) -> None:
    if error := future.exception():
        cure = "The next sync tries again. If merges keep getting in its way, raise `upkeep.budget_seconds`."
        logger.warning("%s failed beside the sync: %s %s", step, failures.describe(error), cure)
