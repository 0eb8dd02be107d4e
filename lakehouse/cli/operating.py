"""An operator's commands, which undo, redo, prove or destroy what the sync has written."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from contextlib import redirect_stdout
from datetime import datetime
from functools import partial
from itertools import chain
from pathlib import Path

import click

from lakehouse.cli import output, overview
from lakehouse.cli.common import confirm, format_option, open_sources, tables_argument, yes_option
from lakehouse.cli.reporting import operate, report
from lakehouse.errors import DONE, FAILED, INPUT_SET_ASIDE, ConfigError
from lakehouse.wording import counted


@click.command()
@click.argument("table", metavar="TABLE|DATABASE")
@click.option("--to", "reference", required=True, metavar="SNAPSHOT|TIME|TAG|CUT", help="Times are UTC.")
@yes_option
def rollback(table: str, reference: str, yes: bool) -> None:
    """Restore a table, or a database to a cut. Reports follow. What is undone stays undone until `replay --undone`.

    Example: lakehouse rollback products --to 2024-06-12T10:00
    """
    from lakehouse.operations import rollback

    sources = open_sources()
    sys.exit(operate(sources, rollback.plan(sources, table, reference), yes))


@click.command()
@click.argument("table")
@click.argument("name")
@click.option("--at", "reference", metavar="SNAPSHOT|TIME|TAG", help="Default: the current snapshot.")
@click.option("--drop", is_flag=True, help="Remove the tag.")
def tag(table: str, name: str, reference: str | None, drop: bool) -> None:
    """Name a snapshot, and keep it from expiring.

    Example: lakehouse tag products year_end
    """
    from lakehouse.iceberg import refs
    from lakehouse.operations import time_travel
    from lakehouse.replicate.state import table_progress, thinned

    sources = open_sources()
    lake = sources.lake
    stored = thinned.load(lake, lake.table(sources.table(table).name))
    if (name in stored.refs("tag")) != drop or name == "main":
        raise ConfigError(
            f"{table} has no tag `{name}`." if drop else f"`{name}` is in use. Drop it first, or choose another name."
        )
    if drop:
        return refs.drop_ref(lake, table, "tag", name)
    snapshot = time_travel.resolve(stored, reference or str(stored.current_id))
    if (kept := stored.nearest_kept(snapshot.id)) != snapshot:
        raise ConfigError(
            f"Snapshot {snapshot.id} of {table} was thinned out, so it cannot be tagged. The last one before it that "
            f"is kept is {kept.id}, of {kept.committed_at:%F %T} UTC."
        )
    refs.set_ref(lake, table, "tag", name, snapshot.id)
    table_progress.remember_tagged(lake, thinned.load(lake, lake.table(table)))
    click.echo(f"{table}: snapshot {snapshot.id} is tagged {name}")


@click.command()
@click.argument("action", type=click.Choice(["show", "approve", "discard"]))
@click.argument("table")
@yes_option
def audit(action: str, table: str, yes: bool) -> None:
    """Inspect, approve or discard a batch that failed its audit.

    Example: lakehouse audit show reviews
    """
    from lakehouse.operations import mending

    sources = open_sources()
    if action == "show":
        return click.echo("\n".join(map(output.printable, mending.waiting_batch(sources, table)[1])))
    decide = mending.approve if action == "approve" else mending.discard
    sys.exit(operate(sources, decide(sources, table), yes))


@click.command()
@tables_argument
@click.option("--undone", is_flag=True, help="Also bring back the changes that were rolled back or discarded.")
@yes_option
def replay(tables: tuple[str, ...], undone: bool, yes: bool) -> None:
    """Take held files and quarantined rows again, after a fix to the files or the configuration.

    Example: lakehouse replay products
    """
    from lakehouse.operations import mending

    sources = open_sources()
    operation = mending.replay(sources, tables, undone)
    sys.exit(operate(sources, operation, yes or not undone, overview.whole_databases(sources, tables)))


@click.command()
@click.argument("table")
@click.option("--latest", is_flag=True, help="Keep only the latest full load or snapshot, and the changes after it.")
@click.option(
    "--force", is_flag=True, help="Go ahead even if the first files have gone, or old changes beat a new load."
)
@yes_option
def reload(table: str, latest: bool, force: bool, yes: bool) -> None:
    """Rebuild a table from the files now present, and swap it in with one commit. History is kept.

    Example: lakehouse reload products
    """
    from lakehouse.operations import mending

    sources = open_sources()
    sys.exit(operate(sources, mending.reload(sources, table, latest, force), yes))


@click.command()
@click.argument("tables", nargs=-1, required=True, metavar="TABLE...")
def resync(tables: tuple[str, ...]) -> None:
    """Read tables from their live source again, and log only the differences. A database's name stands for all.

    Example: lakehouse resync shop_public.orders
    """
    from lakehouse.operations import live

    sources = open_sources()
    sys.exit(operate(sources, live.resync(sources, tables), True, overview.whole_databases(sources, tables)))


@click.command()
@click.argument("database")
@yes_option
def detach(database: str, yes: bool) -> None:
    """Drop the replication slot and the publication that we made in a live source. The tables stay.

    Example: lakehouse detach shop
    """
    from lakehouse.operations import live

    sources = open_sources()
    sys.exit(operate(sources, live.detach(sources, database), yes))


@click.command()
@click.argument("table")
@yes_option
def dismiss(table: str, yes: bool) -> None:
    """Clear a table's warnings about its input, such as a suspected truncate, once you know that all is well.

    Example: lakehouse dismiss products
    """
    from lakehouse.operations import mending

    sources = open_sources()
    sys.exit(operate(sources, mending.dismiss(sources, table), yes))


@click.command()
@tables_argument
@click.option(
    "--against", metavar="PATH|URL", help="A fresh export, as a file, folder or s3:// prefix; or the database."
)
@click.option("--offline", is_flag=True, help="Compare the tables with their raw logs, even if they have a `url`.")
@click.option("--repair", is_flag=True, help="Mend the differences.")
@format_option
@yes_option
def verify(tables: tuple[str, ...], against: str | None, offline: bool, repair: bool, style: str, yes: bool) -> None:
    """List the rows that differ from a live source, the raw log or an export. Exits 1 if there are any.

    A database with a `url` is synced first, and may be written to meanwhile. Exit 3: something was not compared.

    Example: lakehouse verify products --against export/products
    """
    from lakehouse.operations import source_rows
    from lakehouse.operations.verification import Verification
    from lakehouse.replicate.checks import verify

    sources = open_sources()
    lake, chosen = sources.lake, sources.select(tables)
    if against and len(chosen) != 1:
        raise ConfigError("Name the one table that the export belongs to.")
    found = Verification(sources, chosen, partial(source_rows.read, place=against) if against else None, offline)

    def say(verdicts: Iterable[tuple[str, str]]) -> int:
        for name, verdict in verdicts:
            click.echo(output.printable(f"{name}: {verdict}"), err=True)
        return INPUT_SET_ASIDE if any(one.left_out for one in found.proofs.values()) else DONE

    databases = overview.whole_databases(sources, tables)
    found.prove()
    with redirect_stdout(sys.stderr):
        of_sync = report(lake, found.results, databases) if found.proofs else DONE
    failure = DONE if of_sync == INPUT_SET_ASIDE else of_sync  # another table's warning is no matter of this proof
    status = say(chain(found.verdicts.items(), found.compare_others()))
    if found.wrong or style != "table":
        output.print_frame(verify.listed(lake, found.differences), style)
    if not (found.wrong and repair):
        sys.exit(FAILED if found.wrong else failure or status)
    confirm(
        [f"This rewrites those rows of {', '.join(one.name for one in found.wrong)}, outside edits among them."], yes
    )
    found.repair()
    status = say(found.verdicts.items())
    sys.exit(report(lake, found.results) or failure or status)


@click.command()
@tables_argument
@click.option("--day", type=click.DateTime(["%Y-%m-%d"]), help="Only this past day, as the daily compaction does.")
def compact(tables: tuple[str, ...], day: datetime | None) -> None:
    """Do all upkeep now: rewrite files and manifests, expire snapshots, remove orphans.

    Example: lakehouse compact products
    """
    from lakehouse.pipeline import upkeep_steps
    from lakehouse.upkeep import routine

    sources = open_sources()
    lake, chosen = sources.lake, sources.select(tables)
    for table in chosen:
        if day:
            done = routine.compact_days(lake, table, day.date(), day.date())
        else:
            routine.leave_to_others(lake, table)
            done = routine.keep_up(lake, table, force=True)
        click.echo(f"{table.name}: {counted(sum(done.values()), 'file')} rewritten")
    if day:
        return
    for database in {table.database.id: table.database for table in chosen}.values():
        routine.keep_up(lake, database, force=True)
    for follower in lake.config.reports_from(name for table in chosen for name in table.iceberg_tables):
        if settings := upkeep_steps.settings_of(sources, follower):
            routine.keep_up(lake, follower, force=True, settings=settings)


@click.command()
@click.argument("table")
@click.option("--key", multiple=True, help="A key value. Give one for each key column in turn, for any number of rows.")
@click.option("--keys-from", type=click.Path(True, dir_okay=False, path_type=Path), help="A CSV file of keys.")
@click.option("--cascade", is_flag=True, help="Also the rows that point at these, by foreign keys.")
@click.option("--blank", multiple=True, metavar="[TABLE.]COLUMN", help="Null this column, and keep its table's rows.")
@click.option("--keep", multiple=True, metavar="TABLE", help="Leave this table's rows out of the cascade.")
@click.option("--undo", is_flag=True, help="Let later changes to erased keys in again. Their values stay erased.")
@yes_option
def erase(
    table: str,
    key: tuple[str, ...],
    keys_from: Path | None,
    cascade: bool,
    blank: tuple[str, ...],
    keep: tuple[str, ...],
    undo: bool,
    yes: bool,
) -> None:
    """Physically remove a person's values from the warehouse, for good.

    Example: lakehouse erase customers --key 7 --cascade --blank orders.address
    """
    from lakehouse.operations.privacy import erase, targets

    sources = open_sources()
    declared = sources.table(table)
    from_file = targets.parse_keys(declared, keys_from.read_bytes(), str(keys_from)) if keys_from else []
    keys = [*targets.grouped(declared, key), *from_file]
    asked = targets.Request(table, keys, cascade, blank, keep)
    sys.exit(operate(sources, (erase.undo if undo else erase.plan)(sources, asked), yes))


@click.command()
@click.argument("table")
@click.option("--lift", is_flag=True, help="Also give up the stored privacy settings that the configuration lacks.")
@yes_option
def scrub(table: str, lift: bool, yes: bool) -> None:
    """Apply a new `exclude_columns`, `mask` or `where` to what is stored already, for good.

    Example: lakehouse scrub customers
    """
    from lakehouse.operations.privacy import scrub

    sources = open_sources()
    sys.exit(operate(sources, scrub.plan(sources.lake, sources.table(table), lift), yes))


COMMANDS = [rollback, tag, audit, replay, reload, resync, detach, dismiss, verify, compact, erase, scrub]
