"""The command that describes the tables and reports to dbt."""

from __future__ import annotations

import re
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from lakehouse.cli.common import open_roster
from lakehouse.errors import ConfigError
from lakehouse.wording import counted

if TYPE_CHECKING:
    from lakehouse.iceberg.lake import Lake

HEADER = "# Written by `lakehouse dbt-sources`, which replaces this file. Do not edit it.\n"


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
    if not is_printed and file.exists() and not file.read_bytes().startswith(HEADER.strip().encode()):
        raise ConfigError(f"{file} was not written by this command. Give another file name: dbt reads any *.yml.")
    roster = open_roster()
    lake, described = roster.lake, dict[str, str | None]()
    for table in roster.select():
        described[table.name] = table.description
        if table.history:
            described[table.history_table] = None
    described |= {name: report.description for name, report in lake.config.reports.items()}
    by_namespace = defaultdict(list)
    for name, description in described.items():
        by_namespace[lake.locate(name)[0]].append(_source_table(lake, name, description))
    place = {"database": database} if database else {}
    sources = [{"name": space, **place, "schema": space, "tables": tables} for space, tables in by_namespace.items()]
    text = HEADER + yaml.safe_dump({"version": 2, "sources": sources}, sort_keys=False, allow_unicode=True)
    if is_printed:
        return click.echo(text, nl=False)
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
    click.echo(f"Wrote {counted(len(described), 'table', 'tables and reports')} to {file}.")


def _source_table(lake: Lake, name: str, description: str | None) -> dict[str, Any]:
    from lakehouse.column_types import spark_sql
    from lakehouse.defs.naming import asset_key

    entry: dict[str, Any] = {"name": lake.locate(name)[1]}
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


COMMANDS = [dbt_sources]
