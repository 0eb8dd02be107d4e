"""The sync: its steps, their order, and what stops what. Assets, commands and streams all go through these."""

from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from lakehouse.config import Config, Report, Table
from lakehouse.iceberg.lake import Lake
from lakehouse.pipeline.checks import advisories, athena_limits, integrity
from lakehouse.pipeline.derived import history, reports
from lakehouse.pipeline.intake import backlog, ingest
from lakehouse.pipeline.publishing.merge import merge
from lakehouse.pipeline.results import SyncResult, TableResult
from lakehouse.pipeline.roster import Roster
from lakehouse.pipeline.upkeep import routine
from lakehouse.sources.listing import Landing


@dataclass(frozen=True)
class Run:
    """One table's way through the steps."""

    lake: Lake
    table: Table
    landing: Landing
    result: TableResult
    only_checks: bool = False
    """Write nothing, and check in full: scan the table, and compute each report again."""


class Step(NamedTuple):
    name: str
    """That of the table which it writes, and of its asset."""
    after: str | None
    """The step that stops this one, by failing or by failing a blocking check."""
    run: Callable[[Run], None]


def steps(config: Config, table: Table) -> list[Step]:
    """Return the table's steps, in order."""
    if table.origin and not table.origin.knows_key:
        return [Step(table.raw_log, None, _log), Step(table.upkeep_step, table.raw_log, _keep_up)]
    return [
        Step(table.raw_log, None, _log),
        Step(table.name, table.raw_log, _merge),
        *(Step(report.name, table.name, partial(_report, report)) for report in config.reports_on(table)),
        *([Step(table.history_table, table.name, _history)] if table.history else []),
        Step(table.upkeep_step, table.name, _keep_up),  # last, so that no report waits for it
    ]


def _log(run: Run) -> None:
    lake, table, result = run.lake, run.table, run.result
    if not run.only_checks:
        result.taken = ingest.ingest(lake, table, run.landing)
    waiting = backlog.of(lake, table, run.landing)
    result.held = waiting.held
    result.checked[table.raw_log] = advisories.check_log(lake, table, waiting)
    result.checked[table.quarantine] = [advisories.check_quarantine(lake, table)]


def _merge(run: Run) -> None:
    lake, table, result = run.lake, run.table, run.result
    if not run.only_checks:
        result.merged = merge(lake, table)
    result.checked[table.name] = [
        *integrity.check(lake, table, full=run.only_checks),
        *advisories.check_merges(lake, table),
        advisories.check_files(lake, table),
        *([athena_limits.check(lake, table)] if lake.config.catalog.type == "glue" else []),
    ]


def _report(report: Report, run: Run) -> None:
    if not run.only_checks:
        run.result.refreshed[report.name] = reports.refresh(run.lake, report)
    is_small = run.lake.table(report.table).total("records") <= integrity.ALWAYS_SCANNED_ROWS
    recompute = run.only_checks or (is_small and run.result.refreshed[report.name] is not None)
    run.result.checked[report.name] = [reports.check(run.lake, report, recompute)]


def _history(run: Run) -> None:
    if not run.only_checks:
        run.result.refreshed[run.table.history_table] = history.refresh(run.lake, run.table)


def _keep_up(run: Run) -> None:
    if not run.only_checks:
        run.result.files_rewritten = sum(routine.keep_up(run.lake, run.table).values())


def sync_table(
    lake: Lake, table: Table, landing: Landing, only: Collection[str] | None = None, only_checks: bool = False
) -> TableResult:
    """Run the table's steps, or `only` those named. A step that is left out stops no other."""
    result, stopped = TableResult(table.name), set[str | None]()
    for step in steps(lake.config, table):
        if step.after in stopped:
            stopped.add(step.name)
        elif only is None or step.name in only:
            try:
                step.run(Run(lake, table, landing, result, only_checks))
            except Exception as error:
                result.failed[step.name] = error
            if step.name in result.failed or any(finding.blocks for finding in result.checked.get(step.name, ())):
                stopped.add(step.name)
            else:
                result.done.append(step.name)
    return result


def follow(lake: Lake, table: Table) -> TableResult:
    """Let the reports and the history follow the table, without taking or merging anything."""
    derived = [step.name for step in steps(lake.config, table) if step.after == table.name]
    return sync_table(lake, table, Landing(lake.config, table.source), set(derived) - {table.upkeep_step})


def sync(roster: Roster, names: Sequence[str] = ()) -> SyncResult:
    """Sync the named tables and databases, or all."""
    results = {result.name: result for result in each_result(roster, names)}
    return SyncResult({name: results[name] for name in roster.names(names)})


def each_result(
    roster: Roster, names: Sequence[str] = (), only: Collection[str] | None = None, only_checks: bool = False
) -> Iterator[TableResult]:
    """Sync several tables at a time, and yield each one's result as it finishes. One's trouble stops no other."""

    def one(name: str) -> TableResult:
        try:
            table = roster.table(name)
        except Exception as error:
            return TableResult(name, failed={name: error})
        return sync_table(roster.lake, table, roster.landing(table), only, only_checks)

    chosen = roster.names(names)
    if len(chosen) <= 1:
        yield from map(one, chosen)
        return
    pool = ThreadPoolExecutor(roster.lake.config.threads, thread_name_prefix="lakehouse")
    try:
        yield from (future.result() for future in as_completed([pool.submit(one, name) for name in chosen]))
    finally:
        pool.shutdown(cancel_futures=True)
