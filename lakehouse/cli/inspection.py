"""Commands that look at tables: sql, status and history."""

from __future__ import annotations

import json
import re
from typing import TYPE_CHECKING, Any

import click

from lakehouse.cli import output
from lakehouse.cli.common import format_option, key_option, load, open_lake, tables_argument

if TYPE_CHECKING:
    from lakehouse.aws.athena import Answer
    from lakehouse.config import Config

METADATA_TABLES = "snapshots|history|refs|partitions|metadata_log_entries|position_deletes|(?:all_)?(?:entries|manifests|(?:data_|delete_)?files)"  # noqa: E501
ATHENA_LITERALS = ("boolean", "tinyint", "smallint", "integer", "bigint", "float", "real", "double", "decimal")


@click.command()
@click.argument("query")
@format_option
@click.option("--engine", type=click.Choice(["spark", "athena"]), default="spark")
@click.option("--workgroup", help="Athena's workgroup. Default: aws.athena_workgroup.")
@click.option(
    "--verbatim", is_flag=True, help="In CSV, put no ' before text that a spreadsheet would run as a formula."
)
def sql(query: str, style: str, engine: str, workgroup: str | None, verbatim: bool) -> None:
    """Run SQL. Tables go by their plain names, and times are UTC.

    Example: lakehouse sql "SELECT * FROM products TIMESTAMP AS OF '2024-06-12 10:00'"
    """
    if engine == "athena":
        from lakehouse.aws import athena

        _print_answer(athena.run(load(), query, workgroup), style, verbatim)
    else:
        lake = open_lake()
        output.print_frame(lake.spark.sql(_with_namespace(lake.config, query)), style, verbatim)


@click.command()
@tables_argument
@click.option("--format", "style", type=click.Choice(["table", "json"]), default="table")
@click.option("--json", "as_json", is_flag=True, help="The same as --format json.")
def status(tables: tuple[str, ...], style: str, as_json: bool) -> None:
    """Show freshness, pending and held files, quarantine and file health.

    Example: lakehouse status --format json
    """
    from lakehouse.pipeline import status
    from lakehouse.sources.listing import Landing

    lake = open_lake()
    found: list[dict[str, Any]] = [
        status.summary(lake, table, Landing(lake.config, table.source)) for table in lake.config.select(tables)
    ]
    if as_json or style == "json":
        return output.print_records(found, "json")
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
        notes = [f"{path} is held: {reason}." for path, reason in one["held_files"].items()]
        notes += [f"{name} is behind. Run `lakehouse sync`." for name in one["behind"]]
        notes += ["A batch failed its audit. See `lakehouse audit show`."] * one["audit_waiting"]
        notes += ["Its landing folder has been emptied. After a truncate, run `lakehouse reload`."] * one[
            "landing_emptied"
        ]
        for note in notes:
            click.echo(output.printable(f"{one['table']}: {note}"))


@click.command()
@click.argument("table")
@key_option
@format_option
def history(table: str, key: tuple[str, ...], style: str) -> None:
    """List a table's snapshots and the files each took, or every version of one row.

    Example: lakehouse history products --key 102
    """
    from lakehouse.pipeline import history
    from lakehouse.pipeline.recovery import timeline

    lake = open_lake()
    if key:
        output.print_frame(history.row_versions(lake, lake.config.table(table), key), style)
    else:
        output.print_records(timeline.snapshots(lake, lake.config.table(table)), style)


def _with_namespace(config: Config, query: str) -> str:
    """Spark would take the `products` of `products.snapshots` for a namespace."""
    tables = [*config.reports, *(name for table in config.tables.values() for name in table.iceberg_tables)]
    string = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
    metadata = rf"\b(FROM|JOIN|TABLE)\s+(?=(?:{'|'.join(tables)})\.(?:{METADATA_TABLES}|(?:branch|tag)_\w+)\b)"
    return re.sub(f"(?is){string}|{metadata}", lambda m: f"{m[0]}`{config.namespace}`." if m[1] else m[0], query)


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
