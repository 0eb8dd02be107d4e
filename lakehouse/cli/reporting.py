"""Run the sync for a command, and say what happened."""

from __future__ import annotations

import os
import traceback
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from lakehouse.cli.common import BAD_USAGE, DONE, FAILED, INPUT_SET_ASIDE
from lakehouse.cli.output import printable
from lakehouse.errors import ConfigError, LakehouseError
from lakehouse.iceberg import failures

if TYPE_CHECKING:
    from lakehouse.iceberg.lake import Lake
    from lakehouse.pipeline.results import TableResult
    from lakehouse.pipeline.roster import Roster

ADJUSTED = {
    "cut": "cut to the microsecond",
    "infinite": "infinite, stored as the end or the start of time",
    "zero_date": "zero dates, stored as null",
}


def sync_and_report(roster: Roster, names: Sequence[str] = ()) -> int:
    """Sync, say what happened, and return the exit status."""
    from lakehouse.pipeline import sync

    return report(roster.lake, list(sync.sync(roster, names).tables.values()))


def report(lake: Lake, results: Sequence[TableResult]) -> int:
    """Say what happened, record it as a run if the project has a Dagster instance, and return the exit status."""
    for result in results:
        if line := _summary(result):
            click.echo(line)
    for result in results:
        for name, findings in result.checked.items():
            for finding in findings:
                if not finding.passed:
                    click.echo(printable(f"Check failed: {name}, {finding.check}: {finding.description}"), err=True)
    errors = {_message(step, error): error for result in results for step, error in result.failed.items()}
    for message in errors:
        click.echo(f"Error: {message}", err=True)
    if "DAGSTER_HOME" in os.environ or (lake.config.state_folder / "dagster" / "dagster.yaml").exists():
        from lakehouse.defs import local

        local.record(lake, results)
    if not all(result.succeeded for result in results):
        return BAD_USAGE if any(isinstance(error, ConfigError) for error in errors.values()) else FAILED
    return INPUT_SET_ASIDE if any(result.needs_attention for result in results) else DONE


def _summary(result: TableResult) -> str | None:
    taken, merged = result.taken, result.merged
    if not (taken and merged):
        return None
    parts = [f"{taken.files} files taken", ", ".join(f"{n} {verb}" for verb, n in merged.counts._asdict().items())]
    if taken.quarantined or result.held:
        parts.append(f"{taken.quarantined} quarantined, {len(result.held)} files held")
    parts += [f"{count} values {ADJUSTED[what]}" for what, count in sorted(taken.adjusted.items())]
    return f"{result.name}: {'; '.join(parts)}"


def _message(step: str, error: Exception) -> str:
    if os.environ.get("LAKEHOUSE_DEBUG"):
        return f"{step}: {''.join(traceback.format_exception(error))}"
    if isinstance(error, LakehouseError):
        return str(error)
    return f"{step}: {failures.brief(error) if failures.is_from_spark(error) else repr(error)}"
