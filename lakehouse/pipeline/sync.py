"""The sync. Commands, assets, jobs and streams all go through it."""

from collections.abc import Collection, Sequence

from lakehouse.pipeline import report_steps, table_steps
from lakehouse.pipeline.results import TableResult, added_up
from lakehouse.pipeline.scope import Scope, open_scope
from lakehouse.pipeline.table_steps import for_each
from lakehouse.pipeline.upkeep_steps import UpkeepRun
from lakehouse.sources.lookup import Sources


def sync(
    sources: Sources, names: Sequence[str] = (), only: Collection[str] | None = None, only_checks: bool = False
) -> list[TableResult]:
    """Sync the named tables, databases and reports, or all, and return a result for each.

    One table's trouble stops no other. `only` names the steps to run. With `only_checks`, nothing is written.
    """
    results: list[TableResult] = []
    while True:
        with open_scope(sources, names, only, only_checks) as scope:
            results = added_up(results, _round(sources, scope, only_checks))
        if not scope.goes_on:  # a live source's long load or backlog takes several rounds
            return results


def _round(sources: Sources, scope: Scope, only_checks: bool) -> list[TableResult]:
    runs, databases, upkeep = scope.runs, scope.databases, UpkeepRun(sources, scope.runs)
    for database in databases:
        database.begin()
    scope.skip_idle_tables()

    for_each(runs, table_steps.log, "Reading")
    for database in databases:
        database.acknowledge()
        database.find_cutoff()

    upkeep.let_finish()
    table_steps.merge(runs)
    scope.judge_cascades()
    for database in databases:
        database.record_cut()

    for_each(runs, table_steps.refresh_history, "Writing histories")
    reports = report_steps.refresh(sources.lake, scope.reports, runs, only_checks)

    for database in databases:
        database.finish()
    upkeep.keep_up(databases, [*scope.results, *reports])
    return [*scope.results, *reports]
