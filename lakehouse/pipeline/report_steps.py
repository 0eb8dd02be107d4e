"""The sync's stage for reports: each is refreshed and checked after those that it reads."""

import logging
from collections.abc import Mapping, Sequence
from itertools import groupby

from lakehouse.config import Config, Report
from lakehouse.derived import report_inputs, reports
from lakehouse.iceberg.lake import Lake
from lakehouse.model import Delta
from lakehouse.pipeline.results import TableResult
from lakehouse.pipeline.table_steps import Run

logger = logging.getLogger(__name__)


def refresh(lake: Lake, wanted: Sequence[Report], runs: Sequence[Run], only_checks: bool = False) -> list[TableResult]:
    """Refresh and check the reports, but for those that read something which has failed.

    What happened to a report on one of the tables goes into that table's result. Returns a result for each other.
    """
    config, tables = lake.config, {run.table.name: run.result for run in runs}
    deltas = {run.table.name: run.delta for run in runs if run.delta}
    stopped = {name for run in runs for name in run.unsound_tables}

    def step(report: Report) -> TableResult:
        result = TableResult(report.name, kind="report")

        def work() -> None:
            if not only_checks:
                report_inputs.require_sound(lake, report, besides=tables)
            refresh_and_check(lake, report, result, deltas, only_checks)

        with lake.remembering({}):
            result.attempt(report.name, work)
        return result

    others = []
    for level in _levels(config, wanted):
        waiting = {report.name for report in config.reports_from(stopped)}
        for result in lake.in_threads(step, [report for report in level if report.name not in waiting]):
            if not result.succeeded:
                stopped.add(result.name)
            if isinstance(error := result.failed.get(result.name), report_inputs.NotSyncedError):
                logger.warning("%s", error)
            elif owner := tables.get(config.table_of(config.reports[result.name]) or ""):
                owner.add(result)
            else:
                others.append(result)
    return others


def refresh_and_check(
    lake: Lake, report: Report, result: TableResult, deltas: Mapping[str, Delta], only_checks: bool = False
) -> None:
    """Do one report's step. With `only_checks`, nothing is written, and the report is compared with its query."""
    if not only_checks:
        made = reports.refresh(lake, report, deltas)
        result.refreshed[report.name] = made.snapshot if made else None
        if made:
            result.refreshed_how[report.name] = made.how
    in_full = only_checks or reports.has_failed(lake.table(report.name))
    result.checked[report.name] = [reports.check(lake, report, recompute=in_full)]


def _levels(config: Config, wanted: Sequence[Report]) -> list[list[Report]]:
    """Return the reports in groups, of which each reads only those before it."""
    depths: dict[str, int] = {}
    for name, report in config.reports.items():
        depths[name] = 1 + max((depths.get(one, 0) for one in report.inputs), default=0)
    ordered = sorted(wanted, key=lambda report: depths[report.name])
    return [list(level) for _, level in groupby(ordered, key=lambda report: depths[report.name])]
