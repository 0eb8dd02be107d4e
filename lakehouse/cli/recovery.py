"""Commands that undo and redo: rollback, tag, audit, replay, reload and dismiss."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import TYPE_CHECKING

import click

from lakehouse.cli import output, overview
from lakehouse.cli.common import DONE, INPUT_SET_ASIDE, confirm, open_roster, tables_argument, yes_option
from lakehouse.cli.reporting import report, sync_and_report
from lakehouse.errors import ConfigError
from lakehouse.sources.capabilities import FORMATS

if TYPE_CHECKING:
    from lakehouse.pipeline.roster import Roster


@click.command()
@click.argument("table", metavar="TABLE|DATABASE")
@click.option("--to", "reference", required=True, metavar="SNAPSHOT|TIME|TAG|CUT", help="Times are UTC.")
@yes_option
def rollback(table: str, reference: str, yes: bool) -> None:
    """Restore a table, or a database to a cut. Reports follow. What is undone stays undone until `replay --undone`.

    Example: lakehouse rollback products --to 2024-06-12T10:00
    """
    from lakehouse.pipeline.recovery import timeline

    roster = open_roster()
    if table in overview.whole_databases(roster, [table]):
        sys.exit(_roll_back_database(roster, table, reference, yes))
    lake, declared = roster.lake, roster.table(table)
    stored = lake.table(table)
    target = timeline.resolve(stored, reference)
    undone = {s.id for s in stored.lineage() if not s.keeps_rows} - {s.id for s in stored.lineage(target.id)}
    lines = [
        f"This restores {table} to snapshot {target.id} of {target.committed_at:%F %T} UTC, "
        f"and undoes {len(undone)} commits."
    ]
    if declared.origin and lake.config.databases[database := declared.origin.database].consistent:
        lines.append(f"Its transactions stay in the other tables. To undo them whole, roll back {database}.")
    confirm(lines, yes)
    followed = timeline.rollback(lake, declared, str(target.id))[1]
    click.echo(f"{table}: rolled back to snapshot {target.id}")
    sys.exit(report(lake, [followed]))


def _roll_back_database(roster: Roster, database: str, reference: str, yes: bool) -> int:
    from lakehouse.pipeline.recovery import database_rollback

    planned = database_rollback.plan(roster, database, reference)
    cut = planned.cut
    lines = [f"This restores {planned.changed} tables to cut {cut.number} of {cut.recorded_at:%F %T} UTC."]
    if planned.newer:
        lines.append(f"These are not in that cut, and stay as they are: {', '.join(planned.newer)}.")
        if planned.database.consistent:
            lines.append("They keep their part of each transaction that is undone.")
    confirm(lines, yes)
    followed = database_rollback.rollback(roster.lake, planned)
    click.echo(f"{database}: rolled back to cut {cut.number}")
    return report(roster.lake, followed)


@click.command()
@click.argument("table")
@click.argument("name")
@click.option("--at", "reference", metavar="SNAPSHOT|TIME|TAG", help="Default: the current snapshot.")
@click.option("--drop", is_flag=True, help="Remove the tag.")
def tag(table: str, name: str, reference: str | None, drop: bool) -> None:
    """Name a snapshot, and keep it from expiring.

    Example: lakehouse tag products year_end
    """
    from lakehouse.iceberg import writes
    from lakehouse.pipeline.merging import progress
    from lakehouse.pipeline.recovery import timeline

    roster = open_roster()
    lake = roster.lake
    stored = lake.table(roster.table(table).name)
    if (name in stored.refs("tag")) != drop or name == "main":
        raise ConfigError(
            f"{table} has no tag `{name}`." if drop else f"`{name}` is in use. Drop it first, or choose another name."
        )
    if drop:
        return writes.drop_ref(lake, table, "tag", name)
    snapshot = timeline.resolve(stored, reference or str(stored.current_id))
    writes.set_ref(lake, table, "tag", name, snapshot.id)
    progress.remember_tagged(lake, lake.table(table))
    click.echo(f"{table}: snapshot {snapshot.id} is tagged {name}")


@click.command()
@click.argument("action", type=click.Choice(["show", "approve", "discard"]))
@click.argument("table")
@yes_option
def audit(action: str, table: str, yes: bool) -> None:
    """Inspect, approve or discard a batch that failed its audit.

    Example: lakehouse audit show reviews
    """
    from lakehouse.pipeline.merging.counts import Counts
    from lakehouse.pipeline.publishing import audit

    roster = open_roster()
    declared = roster.table(table)
    planned, failed = audit.plan_of(roster.lake, declared)
    lines = [
        "The batch: " + ", ".join(f"{count} {verb}" for verb, count in Counts.of(failed)._asdict().items()),
        *(output.printable(f"Failed: {broken}") for broken in audit.violations(planned, failed)),
        f"Look at it with: lakehouse sql \"SELECT * FROM {table} VERSION AS OF '{audit.BRANCH}'\"",
    ]
    if action == "show":
        return click.echo("\n".join(lines))
    confirm([*lines, "This publishes it." if action == "approve" else "This passes over all of it."], yes)
    decide = audit.approve if action == "approve" else audit.discard
    decide(roster.lake, declared, failed)
    sys.exit(sync_and_report(roster, [table]))


@click.command()
@tables_argument
@click.option("--undone", is_flag=True, help="Also bring back the changes that were rolled back or discarded.")
@yes_option
def replay(tables: tuple[str, ...], undone: bool, yes: bool) -> None:
    """Take held files and quarantined rows again, after a fix to the files or the configuration.

    Example: lakehouse replay products
    """
    from lakehouse.pipeline.publishing import merge
    from lakehouse.pipeline.recovery import replay

    roster = open_roster()
    chosen, still_bad = roster.select(tables), 0
    if undone:
        confirm([f"This brings back every undone change of {', '.join(table.name for table in chosen)}."], yes)
    for table in chosen:
        taken = replay.replay(roster.lake, table, roster.landing(table))
        still_bad += taken.quarantined
        click.echo(f"{table.name}: {taken.rows} rows replayed, {taken.quarantined} still in quarantine")
        if undone:
            merge.merge(roster.lake, table, restore_undone=True)
    sys.exit(sync_and_report(roster, tables) or (INPUT_SET_ASIDE if still_bad else DONE))


@click.command()
@click.argument("table")
@click.option("--latest", is_flag=True, help="Keep only the latest full load or snapshot, and the changes after it.")
@click.option("--force", is_flag=True, help="Go ahead even if the files that the table began with have gone.")
@yes_option
def reload(table: str, latest: bool, force: bool, yes: bool) -> None:
    """Rebuild a table from the files now present, and swap it in with one commit. History is kept.

    Example: lakehouse reload products
    """
    from lakehouse.pipeline.intake import backlog, ledger, reloads, snapshots

    roster = open_roster()
    lake, declared = roster.lake, roster.table(table)
    landing = roster.landing(declared)
    if latest and FORMATS[declared.source.format].has_log_positions:
        confirm([f"This deletes every row of {table} that its latest snapshot lacks."], yes)
        snapshots.replace_with_latest(lake, declared)
        sys.exit(sync_and_report(roster, [table]))
    outdated: Collection[object] = ()
    if backlog.is_set_up(lake, declared):
        taken = ledger.recover(lake, declared)
        if (gone := reloads.leftovers(lake, declared, taken, landing)) and not force:
            raise ConfigError(
                f"{len(gone)} files that {table} was built from have gone, such as {gone[0]}, so those that are left "
                "would give only a part of it. Have the source write a full load again, or pass --force."
            )
        outdated = reloads.outdated_files(declared, taken, landing.files, latest)
    count = len(landing.files) - len(outdated)
    plan = [f"This replaces every row of {table} with what the {count} files in {declared.source.path} give."]
    if outdated:
        plan.append(f"It passes over {len(outdated)} change files from before the full load.")
    confirm(plan, yes)
    quarantined = reloads.reload(lake, declared, landing, latest).quarantined
    sys.exit(sync_and_report(roster, [table]) or (INPUT_SET_ASIDE if quarantined else DONE))


@click.command()
@click.argument("table")
@yes_option
def dismiss(table: str, yes: bool) -> None:
    """Clear a table's warnings about its input, such as a suspected truncate, once you know that all is well.

    Example: lakehouse dismiss products
    """
    from lakehouse.iceberg.retry import remember
    from lakehouse.pipeline.checks.advisories import missing_columns
    from lakehouse.pipeline.intake import ledger, notices
    from lakehouse.pipeline.schema import log as logs
    from lakehouse.state import TableState

    roster = open_roster()
    log = logs.load(roster.lake, roster.table(table))
    generation = ledger.recover(roster.lake, log.table).generation
    posted = {kind: notice for kind in notices.KINDS if (notice := notices.current(log, kind, generation))}
    missing = missing_columns(log)
    texts = [*(notice.text for notice in posted.values()), *missing.values()]
    if texts:
        confirm([output.printable(f"This clears: {text}") for text in texts], yes)
        cleared: dict[str, object] = {"dismissed_columns": [*log.stored.state.dismissed_columns, *missing]}
        cleared.update(dict.fromkeys(posted))
        remember(roster.lake, log.stored.name, TableState.model_validate(cleared))
    click.echo(f"{table}: {len(texts)} cleared")


COMMANDS = [rollback, tag, audit, replay, reload, dismiss]
