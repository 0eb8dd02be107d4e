"""Commands that destroy values for good: erase and scrub."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

import click

from lakehouse.cli import output
from lakehouse.cli.common import confirm, key_option, open_roster, yes_option
from lakehouse.cli.reporting import report

if TYPE_CHECKING:
    from lakehouse.pipeline.recovery.purging import Losses

ELSEWHERE = "Previews in Dagster's run history, and old versions in a versioned bucket, may hold them too."


@click.command()
@click.argument("table")
@key_option
@click.option("--undo", is_flag=True, help="Let later changes to an erased key in again. Its values stay erased.")
@yes_option
def erase(table: str, key: tuple[str, ...], undo: bool, yes: bool) -> None:
    """Physically remove one key's values from the warehouse, for good.

    Example: lakehouse erase reviews --key R1002
    """
    from lakehouse.pipeline.recovery import erase

    roster = open_roster()
    lake, declared = roster.lake, roster.table(table)
    if undo:
        confirm(["Changes to this key will be taken again. `lakehouse reload` reads those that were ignored."], yes)
        return click.echo(f"{table}: {'no longer erased' if erase.undo(lake, declared, key) else 'was not erased'}")
    plan = erase.plan(lake, declared, roster.landing(declared), key)
    unread = [f"Has not been taken, and may hold the values: {path}" for path in plan.unread_files]
    if not plan.is_known:
        click.echo("\n".join(map(output.printable, [f"{table}: nothing is stored under this key", *unread])))
        return None
    earlier = f", {plan.earlier_changes} from its earlier keys," if plan.earlier_changes else ""
    lines = [
        f"This erases the row, its {plan.changes} logged changes{earlier} and {plan.quarantined} quarantined rows.",
        "Later changes to this key will be ignored, until `--undo`.",
        _lost(plan.losses),
        *(f"Still holds the values, and is yours to clean: {url}" for url in plan.landing_files),
        *unread,
        ELSEWHERE,
    ]
    confirm(list(map(output.printable, lines)), yes)
    followed = erase.erase(lake, declared, key)
    click.echo(f"{table}: erased")
    sys.exit(report(lake, [followed]))


@click.command()
@click.argument("table")
@yes_option
def scrub(table: str, yes: bool) -> None:
    """Apply a new `exclude_columns`, `mask` or `where` to what is stored already, for good.

    Example: lakehouse scrub customers
    """
    from lakehouse.pipeline.recovery import scrub

    roster = open_roster()
    declared = roster.table(table)
    plan = scrub.plan(roster.lake, declared)
    if not plan.has_work:
        return click.echo(f"{table}: nothing to scrub")
    lines = [
        *(f"This removes the column {name}." for name in plan.new.exclude_columns),
        *(
            f"This replaces each value of {name} with {'its hash' if how == 'hash' else 'null'}."
            for name, how in plan.new.mask.items()
        ),
        *([f"This removes the rows that `{plan.new.where}` leaves out."] if plan.new.where else []),
        f"Quarantine loses the text of its {plan.quarantined} rows, which can then be replayed only from their files.",
        _lost(plan.losses),
        f"The landed files still hold the values. {ELSEWHERE}",
    ]
    confirm(list(map(output.printable, lines)), yes)
    result = scrub.scrub(roster.lake, declared)
    click.echo(f"{table}: scrubbed")
    sys.exit(report(roster.lake, [result]))


def _lost(losses: Losses) -> str:
    lost = [*(f"{count} snapshots of {name}" for name, count in losses.snapshots.items()), *losses.refs]
    return f"Time travel is lost to: {', '.join(lost) or 'nothing'}."


COMMANDS = [erase, scrub]
