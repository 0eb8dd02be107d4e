"""Commands that prove, undo and repair: verify, rollback, tag, audit, replay, reload, erase and compact."""

from __future__ import annotations

import sys
from datetime import datetime
from typing import TYPE_CHECKING

import click

from lakehouse.cli import output
from lakehouse.cli.common import confirm, format_option, key_option, open_lake, tables_argument, yes_option
from lakehouse.cli.running import run_assets
from lakehouse.errors import ConfigError

if TYPE_CHECKING:
    from lakehouse.config import Config, Table


def refresh_downstream(config: Config, table: Table) -> int:
    """Let the reports and the history follow the table, without taking new files."""
    return run_assets(config, [table], [table.history_table, *(report.name for report in config.reports_on(table))])


@click.command()
@tables_argument
@click.option("--against", metavar="PATH", help="A fresh full export, as a file, folder or s3:// prefix.")
@click.option("--repair", is_flag=True, help="Mend the differences, in one commit.")
@format_option
@yes_option
def verify(tables: tuple[str, ...], against: str | None, repair: bool, style: str, yes: bool) -> None:
    """List the rows that differ from the raw log or from an export. Exits 1 if there are any.

    Example: lakehouse verify products --against export/products
    """
    from lakehouse.iceberg import sql
    from lakehouse.pipeline import verify

    lake = open_lake()
    chosen = lake.config.select(tables)
    if against and len(chosen) != 1:
        raise ConfigError("Name the one table that the export belongs to.")
    listed, wrong = None, []
    for table in chosen:
        found = verify.verify(lake, table, against).differences
        counts = [f"{count} {kind}" for kind, count in sorted(found.groupBy("_cdc_kind").count().collect())]
        click.echo(f"{table.name}: {', '.join(counts) or 'no differences'}", err=True)
        wrong += [table.name] if counts else []
        rows = found.selectExpr(
            f"{sql.text(table.name)} AS `table`",
            "_cdc_kind AS kind",
            "_cdc_expected AS expected",
            "_cdc_actual AS actual",
        )
        listed = listed.unionByName(rows) if listed else rows
    if listed and (wrong or style != "table"):
        output.print_frame(listed, style)
    if not (wrong and repair):
        sys.exit(1 if wrong else 0)
    confirm([f"This rewrites those rows of {', '.join(wrong)}, outside edits among them."], yes)
    for table in lake.config.select(wrong):
        verify.repair(lake, table, against)
        click.echo(f"{table.name}: repaired", err=True)
    sys.exit(max(refresh_downstream(lake.config, table) for table in lake.config.select(wrong)))


@click.command()
@click.argument("table")
@click.option("--to", "reference", required=True, metavar="SNAPSHOT|TIME|TAG", help="Times are UTC.")
@yes_option
def rollback(table: str, reference: str, yes: bool) -> None:
    """Restore a table and its reports. What is undone stays undone until `replay --undone`.

    Example: lakehouse rollback products --to 2024-06-12T10:00
    """
    from lakehouse.pipeline import timeline

    lake = open_lake()
    declared = lake.config.table(table)
    stored = lake.table(table)
    target = timeline.resolve(stored, reference)
    undone = {s.id for s in stored.lineage() if not s.keeps_rows} - {s.id for s in stored.lineage(target.id)}
    confirm(
        [
            f"This restores {table} to snapshot {target.id} of {target.committed_at:%F %T} UTC, "
            f"and undoes {len(undone)} commits."
        ],
        yes,
    )
    timeline.rollback(lake, declared, str(target.id))
    click.echo(f"{table}: rolled back to snapshot {target.id}")
    sys.exit(refresh_downstream(lake.config, declared))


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
    from lakehouse.pipeline import timeline

    lake = open_lake()
    stored = lake.table(lake.config.table(table).name)
    if (name in stored.refs("tag")) != drop or name == "main":
        raise ConfigError(
            f"{table} has no tag `{name}`." if drop else f"`{name}` is in use. Drop it first, or choose another name."
        )
    if drop:
        return writes.drop_ref(lake, table, "tag", name)
    snapshot = timeline.resolve(stored, reference or str(stored.current_id))
    writes.set_ref(lake, table, "tag", name, snapshot.id)
    click.echo(f"{table}: snapshot {snapshot.id} is tagged {name}")


@click.command()
@click.argument("action", type=click.Choice(["show", "approve", "discard"]))
@click.argument("table")
@yes_option
def audit(action: str, table: str, yes: bool) -> None:
    """Inspect, approve or discard a batch that failed its audit.

    Example: lakehouse audit show reviews
    """
    from lakehouse.iceberg.retry import retrying
    from lakehouse.pipeline import audit, merge
    from lakehouse.pipeline.counts import Counts

    lake = open_lake()
    declared = lake.config.table(table)
    step, snapshot = audit.failed_step(merge.plan(lake, declared))
    plan = [
        "The batch: " + ", ".join(f"{count} {verb}" for verb, count in Counts.of(snapshot)._asdict().items()),
        *(output.printable(f"Failed: {broken}") for broken in audit.violations(lake, step, snapshot)),
        f"Look at it with: lakehouse sql \"SELECT * FROM {table} VERSION AS OF '{audit.BRANCH}'\"",
    ]
    if action == "show":
        return click.echo("\n".join(plan))
    confirm([*plan, "This publishes it." if action == "approve" else "This passes over all of it."], yes)
    decide = audit.approve if action == "approve" else audit.discard
    retrying(lake, table, lambda: decide(lake, merge.plan(lake, declared)))
    sys.exit(run_assets(lake.config, [declared]))


@click.command()
@tables_argument
@click.option("--undone", is_flag=True, help="Also bring back the changes that were rolled back or discarded.")
@yes_option
def replay(tables: tuple[str, ...], undone: bool, yes: bool) -> None:
    """Take held files and quarantined rows again, after a fix to the files or the configuration.

    Example: lakehouse replay products
    """
    from lakehouse.pipeline import merge, replay
    from lakehouse.sources.listing import Landing

    lake = open_lake()
    chosen, still_bad = lake.config.select(tables), 0
    if undone:
        confirm([f"This brings back every undone change of {', '.join(table.name for table in chosen)}."], yes)
    for table in chosen:
        taken = replay.replay(lake, table, Landing(lake.config, table.source))
        still_bad += taken.quarantined
        click.echo(f"{table.name}: {taken.rows} rows replayed, {taken.quarantined} still in quarantine")
        if undone:
            merge.merge(lake, table, restore_undone=True)
    sys.exit(run_assets(lake.config, chosen) or (3 if still_bad else 0))


@click.command()
@click.argument("table")
@yes_option
def reload(table: str, yes: bool) -> None:
    """Rebuild a table from the files now present, and swap it in with one commit. History is kept.

    Example: lakehouse reload products
    """
    from lakehouse.pipeline import ingest
    from lakehouse.sources.listing import Landing

    lake = open_lake()
    declared = lake.config.table(table)
    landing = Landing(lake.config, declared.source)
    confirm(
        [
            f"This replaces every row of {table} with what the {len(landing.files())} files "
            f"in {declared.source.path} give."
        ],
        yes,
    )
    taken = ingest.reload(lake, declared, landing)
    sys.exit(run_assets(lake.config, [declared]) or (3 if taken.quarantined else 0))


@click.command()
@click.argument("table")
@key_option
@yes_option
def erase(table: str, key: tuple[str, ...], yes: bool) -> None:
    """Physically remove one key's values from the warehouse, for good.

    Example: lakehouse erase reviews --key R1002
    """
    from lakehouse.pipeline import erase
    from lakehouse.sources.listing import Landing

    lake = open_lake()
    declared = lake.config.table(table)
    plan = erase.plan(lake, declared, Landing(lake.config, declared.source), key)
    lost = [*(f"{count} snapshots of {name}" for name, count in plan.lost_snapshots.items()), *plan.lost_refs]
    lines = [
        f"This erases the row, its {plan.changes} logged changes and {plan.quarantined} quarantined rows.",
        "Later changes to this key will be ignored.",
        f"Time travel is lost to: {', '.join(lost) or 'nothing'}.",
        *(f"Still holds the values, and is yours to clean: {url}" for url in plan.landing_files),
        *(f"Is held, and may hold the values: {path}" for path in plan.held_files),
        "Previews in Dagster's run history, and old versions in a versioned bucket, may hold them too.",
    ]
    confirm(list(map(output.printable, lines)), yes)
    erase.erase(lake, plan)
    click.echo(f"{table}: erased")


@click.command()
@tables_argument
@click.option("--day", type=click.DateTime(["%Y-%m-%d"]), help="Only this past day, as the daily compaction does.")
def compact(tables: tuple[str, ...], day: datetime | None) -> None:
    """Do all upkeep now: rewrite files and manifests, expire snapshots, remove orphans.

    Example: lakehouse compact products
    """
    from lakehouse.pipeline import upkeep

    lake = open_lake()
    for table in lake.config.select(tables):
        done = (
            upkeep.compact_days(lake, table, day.date(), day.date()) if day else upkeep.keep_up(lake, table, force=True)
        )
        click.echo(f"{table.name}: {sum(done.values())} files rewritten")


COMMANDS = [verify, rollback, tag, audit, replay, reload, erase, compact]
