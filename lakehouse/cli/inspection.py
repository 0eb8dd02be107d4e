"""Commands that read tables or describe them: sql, history, changes and dbt-sources."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lakehouse.cli import output
from lakehouse.cli.common import format_option, load, open_sources
from lakehouse.errors import ConfigError
from lakehouse.wording import counted

if TYPE_CHECKING:
    from lakehouse.aws.athena import Answer
    from lakehouse.config import Config
    from lakehouse.iceberg.lake import Lake

METADATA_TABLES = re.compile(
    r"snapshots|history|refs|partitions|metadata_log_entries|position_deletes|(branch|tag)_\w+"
    r"|(all_)?(entries|manifests|(data_|delete_)?files)"
)
ATHENA_LITERALS = ("boolean", "tinyint", "smallint", "integer", "bigint", "float", "real", "double", "decimal")
verbatim_option = click.option(
    "--verbatim", is_flag=True, help="In CSV, put no ' before text that a spreadsheet would run as a formula."
)
DBT_HEADER = "# Written by `lakehouse dbt-sources`, which replaces this file. Do not edit it.\n"


@click.command()
@click.argument("query")
@format_option
@click.option("--engine", type=click.Choice(["spark", "athena"]), default="spark")
@click.option("--workgroup", help="Athena's workgroup. Default: aws.athena_workgroup.")
@verbatim_option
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
        from lakehouse.operations import time_travel

        sources = open_sources()
        query = _with_namespace(sources.lake.config, query)
        rows, others = (
            time_travel.query_at_cut(sources, query, cut) if cut else (sources.lake.session_for_users().sql(query), [])
        )
        if others:
            click.echo(output.printable(f"In no cut, so read as they are now: {', '.join(others)}"), err=True)
        output.print_frame(rows, style, verbatim)


@click.command()
@click.argument("table")
@click.option("--key", multiple=True, help="A key value. Give it once for each key column, in order.")
@format_option
def history(table: str, key: tuple[str, ...], style: str) -> None:
    """List a table's snapshots and the files each took, every version of one row, or a database's cuts.

    Example: lakehouse history products --key 102
    """
    from lakehouse.derived import history
    from lakehouse.operations import time_travel

    sources = open_sources()
    if not key and time_travel.database_with_cuts(sources.lake.config, table):
        output.print_frame(time_travel.cuts_of(sources.lake, table), style)
    elif key:
        output.print_frame(history.row_versions(sources.lake, sources.table(table), key), style)
    else:
        output.print_records(time_travel.snapshots(sources.lake, sources.table(table)), style)


def _with_namespace(config: Config, query: str) -> str:
    """Put the namespace before each metadata table. Spark would take the `products` of `products.files` for one."""
    import sqlglot
    from sqlglot import TokenType

    from lakehouse.config.query import dialect

    try:
        tokens = sqlglot.tokenize(query, dialect("spark"))
    except sqlglot.errors.TokenError:  # Spark says better what is wrong
        return query
    tables = config.declared_names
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


@click.command()
@click.argument("table")
@click.option("--since", required=True, metavar="REF", help="A snapshot id, a tag, a time, cut:N or `empty`.")
@click.option("--until", metavar="REF", help="The same, or cut:latest. Default: now.")
@format_option
@verbatim_option
def changes(table: str, since: str, until: str | None, style: str, verbatim: bool) -> None:
    """Print the rows of a table or a report that were inserted, updated or deleted, net of all steps between.

    Example: lakehouse changes products --since 2024-06-12T10:00 --format json
    """
    from lakehouse.derived import feed
    from lakehouse.iceberg.lake import Lake
    from lakehouse.operations import time_travel
    from lakehouse.sources.lookup import Sources

    sources = Sources(Lake(load()).opening_older_formats())
    span = time_travel.span(sources, table, since, until)
    output.print_frame(feed.in_order(feed.changes(sources.lake, *span), span.key), style, verbatim)
    click.echo(f"To go on from here: --since {span.after or time_travel.EMPTY}", err=True)


@click.command("dbt-sources")
@click.argument("file", type=click.Path(dir_okay=False, allow_dash=True, path_type=Path), default="sources.yml")
@click.option(
    "--database", help="What dbt's adapter calls the catalog, if that is not its target's. Not for dbt-spark."
)
def dbt_sources(file: Path, database: str | None) -> None:
    """Write dbt's sources.yml: each table and report, with its Dagster asset key. With - as FILE, print it.

    Example: lakehouse dbt-sources analytics/models/sources.yml
    """
    import yaml

    is_printed = str(file) == "-"
    if not is_printed and file.exists() and not file.read_bytes().startswith(DBT_HEADER.strip().encode()):
        raise ConfigError(f"{file} was not written by this command. Give another file name: dbt reads any *.yml.")
    sources = open_sources()
    lake, described = sources.lake, dict[str, str | None]()
    for table in sources.select():
        described[table.name] = table.description
        if table.history:
            described[table.history_table] = None
    described |= {name: report.description for name, report in lake.config.reports.items()}
    by_namespace = defaultdict(list)
    for name, description in described.items():
        by_namespace[lake.config.locate(name)[0]].append(_source_table(lake, name, description))
    place = {"database": database} if database else {}
    spaces = [{"name": space, **place, "schema": space, "tables": tables} for space, tables in by_namespace.items()]
    text = DBT_HEADER + yaml.safe_dump({"version": 2, "sources": spaces}, sort_keys=False, allow_unicode=True)
    if is_printed:
        return click.echo(text, nl=False)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
    click.echo(f"Wrote {counted(len(described), 'table', 'tables and reports')} to {file}.")


def _source_table(lake: Lake, name: str, description: str | None) -> dict[str, Any]:
    from lakehouse.columns.column_types import spark_sql
    from lakehouse.defs.naming import asset_key

    entry: dict[str, Any] = {"name": lake.config.locate(name)[1]}
    if description:
        entry["description"] = _as_text(description)
    entry["config"] = {"meta": {"dagster": {"asset_key": list(asset_key(lake.config, name).path)}}}
    if stored := lake.find(name):
        entry["columns"] = [
            {"name": _as_text(column), "data_type": _as_text(spark_sql(kind))}
            for column, kind in stored.columns.items()
        ]
    return entry


def _as_text(text: str) -> str:
    """Keep dbt from running the text as a Jinja template."""
    return re.sub(r"\{(?=[{%#])", "{{ '{' }}", text)


COMMANDS = [sql, history, changes, dbt_sources]
