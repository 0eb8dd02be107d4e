"""Commands that undo and redo: rollback, tag, audit, replay, reload and erase."""

import sys

import click

from lakehouse.cli import output
from lakehouse.cli.common import DONE, INPUT_SET_ASIDE, confirm, key_option, open_lake, tables_argument, yes_option
from lakehouse.cli.materializing import refresh_downstream, run_assets
from lakehouse.errors import ConfigError


@click.command()
@click.argument("table")
@click.option("--to", "reference", required=True, metavar="SNAPSHOT|TIME|TAG", help="Times are UTC.")
@yes_option
def rollback(table: str, reference: str, yes: bool) -> None:
    """Restore a table and its reports. What is undone stays undone until `replay --undone`.

    Example: lakehouse rollback products --to 2024-06-12T10:00
    """
    from lakehouse.pipeline.recovery import timeline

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
    from lakehouse.pipeline.recovery import timeline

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
    from lakehouse.pipeline.merging import audit
    from lakehouse.pipeline.merging.counts import Counts
    from lakehouse.pipeline.merging.step import plan

    lake = open_lake()
    declared = lake.config.table(table)
    step, snapshot = audit.failed_step(plan(lake, declared))
    lines = [
        "The batch: " + ", ".join(f"{count} {verb}" for verb, count in Counts.of(snapshot)._asdict().items()),
        *(output.printable(f"Failed: {broken}") for broken in audit.violations(lake, step, snapshot)),
        f"Look at it with: lakehouse sql \"SELECT * FROM {table} VERSION AS OF '{audit.BRANCH}'\"",
    ]
    if action == "show":
        return click.echo("\n".join(lines))
    confirm([*lines, "This publishes it." if action == "approve" else "This passes over all of it."], yes)
    decide = audit.approve if action == "approve" else audit.discard
    retrying(lake, table, lambda: decide(lake, plan(lake, declared)))
    sys.exit(run_assets(lake.config, [declared]))


@click.command()
@tables_argument
@click.option("--undone", is_flag=True, help="Also bring back the changes that were rolled back or discarded.")
@yes_option
def replay(tables: tuple[str, ...], undone: bool, yes: bool) -> None:
    """Take held files and quarantined rows again, after a fix to the files or the configuration.

    Example: lakehouse replay products
    """
    from lakehouse.pipeline.merging import merge
    from lakehouse.pipeline.recovery import replay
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
    sys.exit(run_assets(lake.config, chosen) or (INPUT_SET_ASIDE if still_bad else DONE))


@click.command()
@click.argument("table")
@yes_option
def reload(table: str, yes: bool) -> None:
    """Rebuild a table from the files now present, and swap it in with one commit. History is kept.

    Example: lakehouse reload products
    """
    from lakehouse.pipeline.intake import ingest
    from lakehouse.sources.listing import Landing

    lake = open_lake()
    declared = lake.config.table(table)
    landing = Landing(lake.config, declared.source)
    confirm(
        [
            f"This replaces every row of {table} with what the {len(landing.files)} files "
            f"in {declared.source.path} give."
        ],
        yes,
    )
    taken = ingest.reload(lake, declared, landing)
    sys.exit(run_assets(lake.config, [declared]) or (INPUT_SET_ASIDE if taken.quarantined else DONE))


@click.command()
@click.argument("table")
@key_option
@yes_option
def erase(table: str, key: tuple[str, ...], yes: bool) -> None:
    """Physically remove one key's values from the warehouse, for good.

    Example: lakehouse erase reviews --key R1002
    """
    from lakehouse.pipeline.recovery import erase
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


COMMANDS = [rollback, tag, audit, replay, reload, erase]
