"""Run the sync for a command, and say what happened."""

from __future__ import annotations

import os
import traceback
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Literal

import click

from lakehouse.cli import overview
from lakehouse.cli.common import confirm
from lakehouse.cli.output import printable
from lakehouse.errors import DONE, INPUT_SET_ASIDE, LakehouseError
from lakehouse.iceberg.spark import failures
from lakehouse.wording import counted

if TYPE_CHECKING:
    from lakehouse.iceberg.lake import Lake
    from lakehouse.operations.alerts import Alerter
    from lakehouse.operations.operation import Operation
    from lakehouse.pipeline.results import TableResult
    from lakehouse.sources.lookup import Sources

Databases = Mapping[str, Collection[str]]
ADJUSTED = {
    "cut": "cut to the microsecond",
    "infinite": "infinite, stored as the end or the start of time",
    "zero_date": "with a zero date, stored as null",
}


class Troubles:
    """Says each trouble once, however many tables and batches have it, and again only if it returns."""

    def __init__(self) -> None:
        self._said: dict[tuple[str, str], Sequence[str]] = {}

    def say(self, table: str, kind: Literal["Check failed", "Error"], texts: Sequence[str]) -> None:
        """`texts` are all of that kind that the table has now."""
        for text in dict.fromkeys(texts):
            if not any(text in said for said in self._said.values()):
                click.echo(f"{kind}: {text}", err=True)
        self._said[table, kind] = texts


def sync_and_report(
    sources: Sources, names: Sequence[str] = (), alerter: Alerter | None = None, earlier: Troubles | None = None
) -> int:
    """Sync, say what happened, and return the exit status. With a stream's `earlier` troubles, say only news."""
    from lakehouse.operations.alerts import Alerter
    from lakehouse.pipeline import sync

    alerter = alerter or Alerter(sources.lake.config, "lakehouse sync", tables=names)
    with alerter:
        databases = overview.whole_databases(sources, names)
        results = list(alerter.watching(sync.sync(sources, names)))
    return _say(sources.lake, results, databases, earlier)


def operate(sources: Sources, operation: Operation, yes: bool, databases: Databases | None = None) -> int:
    """Show the plan, ask, do it and say what happened. Returns the exit status."""
    if not operation.run:
        click.echo("\n".join(map(printable, operation.plan)))
        return DONE
    confirm(list(map(printable, operation.plan)), yes)
    done = operation.run()
    for line in done.lines:
        click.echo(printable(line))
    status = report(sources.lake, done.results, databases) if done.results or databases else DONE
    return status or (INPUT_SET_ASIDE if done.needs_attention else DONE)


def report(lake: Lake, results: Sequence[TableResult], databases: Databases | None = None) -> int:
    """Alert for what followed a command, say what happened, and return the exit status."""
    from lakehouse.operations.alerts import Alerter

    alerter = Alerter(lake.config, "the command line")
    for result in results:
        alerter.observe_result(result)
    alerter.deliver()
    return _say(lake, results, databases or {})


def _say(lake: Lake, results: Sequence[TableResult], databases: Databases, earlier: Troubles | None = None) -> int:
    """Say what happened, record it as a run if the project has a Dagster instance, and return the exit status.

    The tables of `databases` are summed up, and every other has a line of its own.
    """
    from lakehouse.pipeline.results import exit_status

    summed_up = {table for members in databases.values() for table in members}
    for result in results:
        if result.name not in summed_up and (_has_changes(result) or not earlier) and (line := _summary(result)):
            click.echo(line)
        for mend in result.taken.mends if result.taken else ():
            click.echo(printable(f"{result.name}: {mend}"))
        for name, how in result.refreshed_how.items():
            click.echo(printable(f"{name}: refreshed {how}"))
        if result.cut:
            click.echo(f"{next(step for step in result.done if step.endswith('.cuts'))}: cut {result.cut} recorded")
    troubles = earlier or Troubles()
    for result in results:
        failed = [(name, one) for name, findings in result.checked.items() for one in findings if not one.passed]
        checks = [printable(f"{name}, {one.check}: {one.description}") for name, one in failed]
        troubles.say(result.name, "Check failed", checks)
    for result in results:
        troubles.say(result.name, "Error", [_error_message(*failure) for failure in result.failed.items()])
    for database, members in databases.items():  # last, so that it is what stays on the screen
        for line in overview.of_sync(database, [result for result in results if result.name in members]):
            click.echo(printable(line))
    if "DAGSTER_HOME" in os.environ or (lake.config.state_folder / "dagster" / "dagster.yaml").exists():
        from lakehouse.defs import local

        local.record(lake, results)
    return exit_status(results)


def _has_changes(result: TableResult) -> bool:
    taken, merged = result.taken, result.merged
    return bool((taken and (taken.files or taken.rows or taken.quarantined)) or (merged and any(merged.counts)))


def _summary(result: TableResult) -> str | None:
    taken, merged = result.taken, result.merged
    if not (taken and merged):
        return None
    parts = [str(taken), str(merged.counts)]
    if taken.quarantined or result.held:
        parts.append(f"{taken.quarantined} quarantined, {counted(len(result.held), 'file')} held")
    parts += [f"{counted(count, 'value')} {ADJUSTED[what]}" for what, count in sorted(taken.adjusted.items())]
    return f"{result.name}: {'; '.join(parts)}"


def _error_message(step: str, error: Exception) -> str:
    if os.environ.get("LAKEHOUSE_DEBUG"):
        return f"{step}: {''.join(traceback.format_exception(error))}"
    return str(error) if isinstance(error, LakehouseError) else f"{step}: {failures.describe(error)}"
