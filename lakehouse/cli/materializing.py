"""Materialize assets for a command, and say what happened."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import click

from lakehouse.cli.common import BAD_USAGE, DONE, FAILED, INPUT_SET_ASIDE
from lakehouse.cli.output import printable

if TYPE_CHECKING:
    from lakehouse.config import Config, Table


def run_assets(config: Config, tables: Sequence[Table], only: Collection[str] | None = None) -> int:
    """Materialize, say what happened, and return the exit status."""
    from lakehouse.defs import local

    outcome = local.sync(config, tables, only)
    quarantined = 0
    for table in tables:
        log, merged = outcome.materialized.get(table.raw_log), outcome.materialized.get(table.name)
        bad = outcome.materialized.get(table.quarantine, {}).get("rows_inserted", 0)
        quarantined += bad
        if log and merged:
            counts = ", ".join(
                f"{merged[f'rows_{verb}']} {verb}" for verb in ("inserted", "updated", "deleted", "superseded")
            )
            trouble = f"; {bad} quarantined, {log['files_held']} files held" if bad or log["files_held"] else ""
            click.echo(f"{table.name}: {log['files_taken']} files taken; {counts}{trouble}")
    for check in outcome.failed_checks:
        click.echo(f"Check failed: {printable(check)}", err=True)
    for error in dict.fromkeys(outcome.errors):
        click.echo(f"Error: {error}", err=True)
    if not outcome.succeeded:
        return BAD_USAGE if outcome.is_misconfigured else FAILED
    held = any(facts.get("files_held") for facts in outcome.materialized.values())
    return INPUT_SET_ASIDE if quarantined or held else DONE


def refresh_downstream(config: Config, table: Table) -> int:
    """Let the reports and the history follow the table, without taking new files."""
    return run_assets(config, [table], [table.history_table, *(report.name for report in config.reports_on(table))])
