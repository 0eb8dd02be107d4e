"""What Dagster knows of each step's assets before any run: descriptions, columns, lineage and checks."""

from collections.abc import Mapping
from datetime import timedelta

import dagster as dg
import pyarrow as pa
import sqlglot

from lakehouse.column_types import spell
from lakehouse.config import Config, Report, Table
from lakehouse.defs import checks, metadata
from lakehouse.defs.steps import KINDS, asset_key
from lakehouse.pipeline.schema.columns import HISTORY_COLUMNS, LOG_COLUMNS, QUARANTINE_COLUMNS
from lakehouse.pipeline.sync import Step

Specs = tuple[list[dg.AssetSpec], list[dg.AssetCheckSpec]]
Lineage = Mapping[str, list[tuple[str, str]]]
LOG_CHECKS = ["no_held_files", "landing_not_emptied", "source_not_reloaded", "columns_arrive", "purge_finished"]
TABLE_CHECKS = [
    *("keys_unique", "row_count", "snapshot_lineage"),
    *("key_fits_load", "changes_count", "values_known", "file_health"),
]


def of_step(config: Config, table: Table, step: Step) -> Specs:
    columns = {name: kind for name, kind in table.known_columns.items() if name not in table.exclude_columns}

    def spec(name: str, after: str | None, about: str, shown: Mapping[str, str], lineage: Lineage) -> dg.AssetSpec:
        freshness = dg.FreshnessPolicy.time_window(fail_window=timedelta(minutes=table.freshness_minutes))
        return dg.AssetSpec(
            asset_key(name),
            deps=[asset_key(after)] if after else [],
            description=about,
            group_name=group(table),
            kinds=KINDS,
            metadata=metadata.declared(config, name, shown, lineage),
            freshness_policy=freshness if step.after else None,
        )

    if step.name == table.raw_log:
        logged = columns | table.log_only_columns | _spelt(LOG_COLUMNS)
        log = spec(step.name, None, "One row per change, with its file, line and ingest day.", logged, {})
        about = "One row per change that could not be read."
        quarantine = spec(table.quarantine, step.name, about, _spelt(QUARANTINE_COLUMNS), {})
        names = [*LOG_CHECKS, *(["key_known"] if table.origin else [])]
        return [log, quarantine], [*checks.specs(step.name, *names), *checks.specs(table.quarantine, "is_empty")]
    if step.name == table.name:
        rows = f"One row per {', '.join(table.key)}" if table.key else "Each row"
        about = table.description or f"{rows}, as the source has it now."
        merged = spec(step.name, step.after, about, columns, {name: [(table.raw_log, name)] for name in columns})
        names = [*TABLE_CHECKS, *(["athena_compatible"] if config.catalog.type == "glue" else [])]
        return [merged], checks.specs(step.name, *names)
    if report := config.reports.get(step.name):
        per = f"per {', '.join(report.group_by)}" if report.group_by else "for the whole table"
        about = report.description or f"One row {per}, from one snapshot of {table.name}."
        shown = {name: columns.get(name, "string") for name in report.group_by} | report.measures
        aggregated = spec(step.name, step.after, about, shown, _lineage(table, report))
        return [aggregated], checks.specs(step.name, "matches_table")
    if step.name == table.history_table:
        about, lineage = (
            "One row per version of a row, with when it was valid.",
            {c: [(table.name, c)] for c in columns},
        )
        return [spec(step.name, step.after, about, columns | _spelt(HISTORY_COLUMNS), lineage)], []
    upkeep = dg.AssetSpec(
        asset_key(step.name),
        deps=[asset_key(step.after or table.name)],
        description="Rewrites files once too many pile up. Once a day, expires snapshots and removes orphans.",
        group_name=group(table),
        kinds=KINDS,
    )
    return [upkeep], []


def group(table: Table) -> str:
    return table.origin.database if table.origin else table.name


def _lineage(table: Table, report: Report) -> Lineage:
    lineage = {name: [(table.name, name)] for name in report.group_by}
    for name, measure in report.measures.items():
        try:
            read = {
                column.name.lower()
                for column in sqlglot.parse_one(measure, dialect="spark").find_all(sqlglot.exp.Column)
            }
        except sqlglot.errors.SqlglotError:  # Spark says what is wrong with it when the report is refreshed
            read = set()
        lineage[name] = [(table.name, column) for column in table.known_columns if column.lower() in read]
    return lineage


def _spelt(columns: Mapping[str, pa.DataType]) -> dict[str, str]:
    return {name: spell(kind) for name, kind in columns.items()}
