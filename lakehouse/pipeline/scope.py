"""Which tables, databases and reports one sync is about."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

from lakehouse.config import Config, Database, Report, Table
from lakehouse.errors import LakehouseError
from lakehouse.pipeline.database_steps import DatabaseRun
from lakehouse.pipeline.idle_tables import Locations
from lakehouse.pipeline.results import TableResult
from lakehouse.pipeline.table_steps import Run
from lakehouse.replicate.invariants import judging
from lakehouse.replicate.state import store
from lakehouse.replicate.upgrade import upgrade
from lakehouse.sources.lookup import Sources


def is_derived(config: Config, name: str) -> bool:
    """Whether this names a report or a table of cuts, which a sync takes besides tables and databases."""
    is_cuts = any(name == database.cuts_table for database in config.all_databases)
    return is_cuts or (name in config.reports and not config.database_named(name))


@contextmanager
def open_scope(
    sources: Sources, names: Sequence[str], only: Collection[str] | None, only_checks: bool
) -> Iterator["Scope"]:
    """Yield the scope of one round of a sync. Within the block, each state store is loaded once."""
    with store.loaded_once(sources.lake):
        scope = Scope(sources, names, only, only_checks)
        try:
            yield scope
        finally:
            scope.goes_on = sum(sources.source_of(run.database).end_round() for run in scope.databases) > 0


class Scope:
    """Upgrades what is outdated, and opens a run for each database, and within it one for each table."""

    def __init__(self, sources: Sources, names: Sequence[str], only: Collection[str] | None, only_checks: bool) -> None:
        self._sources, self._lake, self._config = sources, sources.lake, sources.lake.config
        self._names, self._only, self._only_checks = names, only, only_checks
        self._not_upgraded = {} if only_checks else upgrade(sources.lake, names)
        of_tables = [name for name in names if not is_derived(self._config, name)]
        chosen = sources.names(of_tables) if of_tables or not names else []
        self._results = {name: TableResult(name) for name in chosen}
        self._runs: dict[str, Run] = {}
        self._with_orphans: list[TableResult] = []
        self.goes_on = False
        """Once it has ended: whether a source needs another round."""
        members: dict[str, list[str]] = {}
        for name in chosen:
            members.setdefault(sources.database_of(name).id, []).append(name)
        self.databases = [
            self._open_database(database, members.get(database.id, []))
            for database in self._config.all_databases
            if database.id in members or database.cuts_table in names
        ]

    @property
    def runs(self) -> list[Run]:
        return [self._runs[name] for name in self._results if name in self._runs]

    @property
    def results(self) -> list[TableResult]:
        """Those of its tables, of other tables whose orphans it found, and of its tables of cuts."""
        return [*self._results.values(), *self._with_orphans, *(one for run in self.databases for one in run.results)]

    @property
    def reports(self) -> list[Report]:
        """Those that were asked for or read what is synced, but for any that read a table which cannot be opened."""
        config = self._config
        read = [*self._names, *(name for run in self.runs for name in run.table.iceberg_tables)]
        names = {*self._names, *(report.name for report in config.reports_from(read))}
        stopped = {report.name for report in config.reports_from(self._results.keys() - self._runs.keys())}
        return [
            report
            for name, report in config.reports.items()
            if (name in names or not self._names) and name not in stopped and self._is_wanted(name)
        ]

    def skip_idle_tables(self) -> None:
        """Finish the run of each table that is as its last sync left it."""
        locations = Locations(self._lake)
        for database in self.databases:
            database.idle.skip(locations)

    def judge_cascades(self) -> None:
        """Look for the orphans of what was merged, also in tables that are not otherwise synced."""
        merged = [run for run in self.runs if self._only_checks or (run.result.merged and run.result.merged.snapshot)]
        children = [(run.table.name, *run.table.source_schema.cascades_to) for run in merged]
        for name, table in self._existing(name for names in children for name in names).items():
            result = self._results.get(name) or TableResult(name)
            if not table.source_schema.cascades or result.failed:
                continue
            parents = self._existing(cascade.parent for cascade in table.source_schema.cascades)
            try:
                finding = judging.judge_cascades(self._lake, table, parents, self._only_checks)
                result.checked[name] = [*(f for f in result.checked.get(name, ()) if f.check != finding.check), finding]
            except Exception as error:
                result.failed[name] = error
            if name not in self._runs and (result.failed or result.needs_attention):
                self._with_orphans.append(result)

    def _open_database(self, database: Database, names: Sequence[str]) -> DatabaseRun:
        is_cut_wanted = database.cuts_table in self._names or any(map(self._is_wanted, names))
        # A transaction may span any of a consistent database's tables.
        is_whole = database.consistent and is_cut_wanted and not self._only_checks
        runs, unreadable = [], []
        others = self._sources.names_in(database) if is_whole else ()
        for name in dict.fromkeys(
            [*names, *(one for one in others if self._sources.database_of(one).id == database.id)]
        ):
            result = self._results.setdefault(name, TableResult(name))
            try:
                if database.id in self._not_upgraded:
                    raise self._not_upgraded[database.id]
                self._runs[name] = self._open_table(result, is_whole)
                runs.append(self._runs[name])
            except Exception as error:
                result.failed[name] = error
                unreadable.append(result)
        return DatabaseRun(self._sources, database, runs, unreadable, self._only_checks, is_cut_wanted)

    def _open_table(self, result: TableResult, wants_own_steps: bool) -> Run:
        table, only = self._sources.table(result.name), self._only
        if only is not None and wants_own_steps:
            only = {*only, *table.id.names}
        return Run(self._lake, table, self._sources.source_of(table.database), result, self._only_checks, only)

    def _existing(self, names: Iterable[str]) -> dict[str, Table]:
        tables = {}
        for name in dict.fromkeys(names):
            with suppress(LakehouseError):  # it is not replicated, or its own sync says what is wrong
                if name in self._runs or self._lake.find(name):
                    tables[name] = self._runs[name].table if name in self._runs else self._sources.table(name)
        return tables

    def _is_wanted(self, step: str) -> bool:
        return self._only is None or step in self._only
