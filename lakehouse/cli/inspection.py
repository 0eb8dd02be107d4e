"""Commands that look at tables: sql, status and history."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

import click

from lakehouse.cli import output, overview
from lakehouse.cli.common import BAD_USAGE, FAILED, format_option, key_option, load, open_roster, tables_argument
from lakehouse.errors import ConfigError, LakehouseError

if TYPE_CHECKING:
    from lakehouse.aws.athena import Answer
    from lakehouse.config import Config

METADATA_TABLES = re.compile(
    r"snapshots|history|refs|partitions|metadata_log_entries|position_deletes|(branch|tag)_\w+"
    r"|(all_)?(entries|manifests|(data_|delete_)?files)"
)
ATHENA_LITERALS = ("boolean", "tinyint", "smallint", "integer", "bigint", "float", "real", "double", "decimal")


@click.command()
@click.argument("query")
@format_option
@click.option("--engine", type=click.Choice(["spark", "athena"]), default="spark")
@click.option("--workgroup", help="Athena's workgroup. Default: aws.athena_workgroup.")
@click.option(
    "--verbatim", is_flag=True, help="In CSV, put no ' before text that a spreadsheet would run as a formula."
)
@click.option("--cut", metavar="latest|N|TIME", help="Read each database's tables as they are in that cut.")
def sql(query: str, style: str, engine: str, workgroup: str | None, verbatim: bool, cut: str | None) -> None:
    """Run SQL. Tables go by their plain names, and times are UTC.

    Example: lakehouse sql "SELECT * FROM products TIMESTAMP AS OF '2024-06-12 10:00'"
    """
    if engine == "athena":
        if cut:
            raise ConfigError("--cut needs Spark. For Athena, look the snapshots up in the database's `cuts` table.")
        from lakehouse.aws import athena

        _print_answer(athena.run(load(), query, workgroup), style, verbatim)
    else:
        from lakehouse.iceberg.spark.session import open_session

        config = load()
        query = _with_namespace(config, query)
        if cut:
            query = _at_cut(config, query, cut)
        output.print_frame(open_session(config, is_tuned=False).sql(query), style, verbatim)


def _at_cut(config: Config, query: str, reference: str) -> str:
    from lakehouse.iceberg.lake import Lake
    from lakehouse.pipeline.cuts import pinning

    pinned, others = pinning.at_cut(Lake(config), query, reference)
    if others:
        click.echo(output.printable(f"In no cut, so read as they are now: {', '.join(others)}"), err=True)
    return pinned


@click.command()
@tables_argument
@click.option("--format", "style", type=click.Choice(["table", "json"]), default="table")
@click.option("--json", "as_json", is_flag=True, help="The same as --format json.")
def status(tables: tuple[str, ...], style: str, as_json: bool) -> None:
    """Show freshness, pending and held files, quarantine and file health. A database is summed up, trouble first.

    Example: lakehouse status --format json
    """
    from lakehouse.pipeline import status

    roster, errors = open_roster(), dict[str, LakehouseError]()
    names, databases = roster.names(tables), overview.whole_databases(roster, tables)
    found: dict[str, overview.Status] = {}
    for name in output.with_progress(names, len(names), "Looking") if databases else names:
        try:
            table = roster.table(name)
            found[name] = status.summary(roster.lake, table, roster.landing(table))
        except LakehouseError as error:
            found[name], errors[name] = {"table": name, "error": str(error)}, error

    for database, members in databases.items():
        cut = status.of_cut(roster, roster.lake.config.databases[database])
        found |= {name: {**found[name], **cut} for name in members}

    summed_up = {name for members in databases.values() for name in members}
    if as_json or style == "json":
        output.print_records(list(found.values()), "json")
    else:
        if in_full := [one for name, one in found.items() if name not in summed_up and name not in errors]:
            _print_statuses(in_full)
        for database, members in databases.items():
            for line in overview.of_status(database, [found[name] for name in members]):
                click.echo(output.printable(line))
    for message in dict.fromkeys(str(error) for name, error in errors.items() if name not in summed_up):
        click.echo(f"Error: {message}", err=True)
    if errors:
        sys.exit(BAD_USAGE if any(isinstance(error, ConfigError) for error in errors.values()) else FAILED)


def _print_statuses(found: Sequence[overview.Status]) -> None:
    names = [
        "table",
        "merged at",
        "lag (s)",
        "pending files",
        "held files",
        "quarantined",
        "data files",
        "delete files",
    ]
    rows = [
        [
            *(one["table"], one["merged_at"] or "never", one["lag_seconds"], one["pending_files"]),
            *(len(one["held_files"]), one["quarantined_rows"]),
            *((one["file_health"] or {}).get(kind, 0) for kind in ("data_files", "delete_files")),
        ]
        for one in found
    ]
    output.print_rows(names, rows, "table")
    for one in found:
        for note in overview.notes_on(one):
            click.echo(output.printable(f"{one['table']}: {note}"))


@click.command()
@click.argument("table")
@key_option
@format_option
def history(table: str, key: tuple[str, ...], style: str) -> None:
    """List a table's snapshots and the files each took, every version of one row, or a database's cuts.

    Example: lakehouse history products --key 102
    """
    from lakehouse.pipeline.derived import history
    from lakehouse.pipeline.recovery import timeline

    roster = open_roster()
    if not key and table in roster.lake.config.databases and table not in roster.lake.config.tables:
        output.print_frame(timeline.cuts_of(roster.lake, table), style)
    elif key:
        output.print_frame(history.row_versions(roster.lake, roster.table(table), key), style)
    else:
        output.print_records(timeline.snapshots(roster.lake, roster.table(table)), style)


def _with_namespace(config: Config, query: str) -> str:
    """Put the namespace before each metadata table. Spark would take the `products` of `products.files` for one."""
    import sqlglot
    from sqlglot import TokenType

    try:
        tokens = sqlglot.tokenize(query, "spark")
    except sqlglot.errors.TokenError:  # Spark says better what is wrong
        return query
    tables = {*config.reports, *(name for table in config.tables.values() for name in table.iceberg_tables)}
    for keyword, table, dot, suffix in reversed(list(zip(tokens, tokens[1:], tokens[2:], tokens[3:], strict=False))):
        is_named = (
            keyword.token_type in (TokenType.FROM, TokenType.JOIN, TokenType.TABLE) and table.text.lower() in tables
        )
        if is_named and dot.token_type == TokenType.DOT and METADATA_TABLES.fullmatch(suffix.text.lower()):
            query = f"{query[: keyword.end + 1]} `{config.namespace}`.{query[keyword.end + 1 :].lstrip()}"
    return query


def _print_answer(answer: Answer, style: str, verbatim: bool) -> None:
    if style != "json":
        return output.print_rows([name for name, _ in answer.columns], answer.rows, style, verbatim)

    def member(name: str, kind: str, value: str | None) -> str:
        bare = value is not None and kind in ATHENA_LITERALS and value.lstrip("-") not in ("NaN", "Infinity")
        return f"{json.dumps(name)}:{value if bare else json.dumps(value)}"

    members = (
        [member(*column, value) for column, value in zip(answer.columns, row, strict=False)] for row in answer.rows
    )
    output.print_json("{" + ",".join(row) + "}" for row in members)


COMMANDS = [sql, status, history]
