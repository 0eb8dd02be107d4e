"""Commands that say whether all is well: status and doctor."""

import sys
from collections.abc import Callable, Iterator, Sequence
from datetime import datetime

import click

from lakehouse import meters
from lakehouse.cli import output, overview
from lakehouse.cli.common import load, open_sources, tables_argument
from lakehouse.cli.overview import Status
from lakehouse.errors import FAILED, INPUT_SET_ASIDE, LakehouseError, failure_status


@click.command()
@tables_argument
@click.option("--format", "style", type=click.Choice(["table", "json", "prometheus"]), default="table")
@click.option("--json", "as_json", is_flag=True, help="The same as --format json.")
@click.option("--check", is_flag=True, help="Exit with 3 if anything is held, quarantined or overdue.")
@click.option(
    "--max-lag",
    type=click.FloatRange(0),
    metavar="SECONDS",
    help="The lag at which a table is overdue. Default: its freshness_minutes.",
)
def status(tables: tuple[str, ...], style: str, as_json: bool, check: bool, max_lag: float | None) -> None:
    """Show freshness, pending and held files, quarantine and file health. A database is summed up, trouble first.

    Example: lakehouse status --check --max-lag 900
    """
    from lakehouse.operations import status

    sources, errors = open_sources(), dict[str, LakehouseError]()
    names, databases = sources.names(tables), overview.whole_databases(sources, tables)
    found: dict[str, Status] = {}
    for name in meters.each_table(names, "Looking"):
        try:
            found[name] = status.of_table(sources, name, max_lag)
        except LakehouseError as error:
            found[name], errors[name] = {"table": name, "error": str(error)}, error

    for database, members in databases.items():
        cut = status.of_cut(sources, sources.lake.config.databases[database])
        found |= {name: {**found[name], **cut} for name in members}

    found = {name: {**one, "healthy": status.is_healthy(one)} for name, one in found.items()}

    summed_up = {name for members in databases.values() for name in members}
    if as_json or style == "json":
        output.print_records(list(found.values()), "json")
    elif style == "prometheus":
        empty = [{"table": name, "error": "no tables", "healthy": False} for name in databases if not databases[name]]
        click.echo("\n".join(_prometheus([*found.values(), *empty])))
    else:
        if in_full := [one for name, one in found.items() if name not in summed_up and name not in errors]:
            _print_statuses(in_full)
        for database, members in databases.items():
            for line in overview.of_status(database, [found[name] for name in members]):
                click.echo(output.printable(line))
    for message in dict.fromkeys(str(error) for name, error in errors.items() if name not in summed_up):
        click.echo(f"Error: {message}", err=True)
    if errors:
        sys.exit(failure_status(errors.values()))
    if check and not (all(one["healthy"] for one in found.values()) and all(databases.values())):
        sys.exit(INPUT_SET_ASIDE)


def _print_statuses(found: Sequence[Status]) -> None:
    names = [
        "table",
        "merged at",
        "lag (s)",
        "behind source (s)",
        "pending files",
        "held files",
        "quarantined",
        "data files",
        "delete files",
    ]
    rows = [
        [
            *(one["table"], one["merged_at"] or "never", one["lag_seconds"], _or_blank(one["source_lag_seconds"])),
            *(one["pending_files"], len(one["held_files"]), one["quarantined_rows"]),
            *((one["file_health"] or {}).get(kind, 0) for kind in ("data_files", "delete_files")),
        ]
        for one in found
    ]
    output.print_rows(names, rows, "table")
    for one in found:
        for note in overview.notes_on(one):
            click.echo(output.printable(f"{one['table']}: {note}"))


def _or_blank(seconds: float | None) -> float | str:
    return "" if seconds is None else seconds


@click.command()
def doctor() -> None:
    """Check Java, the jars, memory, the catalog, access to each path and the clock. Name risky connector defaults.

    Example: lakehouse doctor
    """
    from lakehouse.operations.doctor import examine

    are_fine = []
    for found in examine(load()):
        verdict = "risk" if found.is_risk else "ok" if found.is_fine else "FAILED"
        click.echo(output.printable(f"{verdict:6} {found.subject}: {found.text}"))
        are_fine.append(found.is_fine)
    if not all(are_fine):
        sys.exit(FAILED)


def _seconds(time: str | None) -> float | None:
    return datetime.fromisoformat(time).timestamp() if time else None


GAUGES: dict[str, tuple[str, Callable[[Status], float | None]]] = {
    "healthy": ("Whether `status --check` passes for the table.", lambda one: one["healthy"]),
    "lag_seconds": ("The wait of the oldest landed change that is not in the table.", lambda one: one["lag_seconds"]),
    "source_lag_seconds": ("The lag behind the source's commit time.", lambda one: one["source_lag_seconds"]),
    "merged_timestamp_seconds": ("When the table was last merged.", lambda one: _seconds(one["merged_at"])),
    "source_commit_timestamp_seconds": (
        "When the source committed the table's newest change.",
        lambda one: _seconds(one["source_committed_at"]),
    ),
    "equal_to_source_timestamp_seconds": (
        "When the table was last proven equal to its live source.",
        lambda one: _seconds(one.get("equal_to_source_at")),
    ),
    "pending_files": ("Landed files that no sync has looked at.", lambda one: one["pending_files"]),
    "held_files": ("Landed files that could not be taken.", lambda one: len(one["held_files"])),
    "quarantined_rows": ("Rows that could not be taken.", lambda one: one["quarantined_rows"]),
    "failed_checks": ("Checks that fail now.", lambda one: len(one["failed_checks"])),
    "audit_waiting": ("Whether a batch has failed its audit.", lambda one: one["audit_waiting"]),
    "data_files": ("The table's data files.", lambda one: (one["file_health"] or {}).get("data_files")),
    "delete_files": ("The table's delete files.", lambda one: (one["file_health"] or {}).get("delete_files")),
    "cut": ("The number of the latest cut of the table's database.", lambda one: one.get("cut")),
    "kept_log_bytes": (
        "How much of its log the table's live source keeps for us.",
        lambda one: one.get("kept_log_bytes"),
    ),
}


def _prometheus(tables: Sequence[Status]) -> Iterator[str]:
    """Yield the lines. A table that cannot be read has only `healthy`."""
    for name, (meaning, figure) in GAUGES.items():
        yield f"# HELP lakehouse_{name} {meaning}"
        yield f"# TYPE lakehouse_{name} gauge"
        for table in tables:
            if (name == "healthy" or "error" not in table) and (value := figure(table)) is not None:
                label = table["table"].replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
                yield f'lakehouse_{name}{{table="{label}"}} {value + 0}'


COMMANDS = [status, doctor]
