"""A table's way from landed files to reports, as assets."""

import re
from datetime import timedelta

import dagster as dg

from lakehouse.config import Config, Report, Table
from lakehouse.defs import checks, metadata
from lakehouse.defs.resources import landing_of, spark_of
from lakehouse.defs.steps import KINDS, Events, pool, step
from lakehouse.iceberg.lake import Lake
from lakehouse.pipeline import history, reports, schema, status
from lakehouse.pipeline.checks import advisories, athena_limits, integrity
from lakehouse.pipeline.intake import ingest
from lakehouse.pipeline.intake.raw_log import Taken


def raw_log_assets(config: Config, table: Table) -> dg.AssetsDefinition:
    logged = table.columns | table.log_only_columns | schema.LOG_COLUMNS
    log = _spec(config, table, table.raw_log, "One row per change, with its file, line and ingest day.", logged, {})
    bad = _spec(
        config, table, table.quarantine, "One row per change that could not be read.", schema.QUARANTINE_COLUMNS, {}
    )
    check_specs = [
        *checks.specs(table.raw_log, "no_held_files", "landing_not_emptied"),
        *checks.specs(table.quarantine, "is_empty"),
    ]

    @step(config, [log, bad.replace_attributes(deps=[table.raw_log])], check_specs, pool=pool(table.name))
    def raw_log(context: dg.AssetExecutionContext, lake: Lake) -> Events:
        landing = landing_of(context, table)
        taken = ingest.ingest(lake, table, landing) if context.selected_asset_keys else Taken()
        intake = status.intake(lake, table, landing)
        stored, quarantine = lake.table(table.raw_log), lake.table(table.quarantine)
        yield metadata.materialized(
            stored,
            stored.total("records"),
            files_taken=taken.files,
            files_held=len(intake.held),
            rows_inserted=taken.rows,
            lag_seconds=taken.lag_seconds,
            retries=taken.retries,
        )
        shown = metadata.preview(quarantine, metadata.first_rows(lake, quarantine)) if taken.quarantined else None
        yield metadata.materialized(
            quarantine, quarantine.total("records"), rows_inserted=taken.quarantined, preview=shown
        )
        yield from checks.results(context, table.raw_log, advisories.check_intake(table, intake))
        yield from checks.results(context, table.quarantine, [advisories.check_quarantine(lake, table)])

    return raw_log


def table_asset(config: Config, table: Table) -> dg.AssetsDefinition:
    description = table.description or f"One row per {', '.join(table.key)}, as the source has it now."
    sources = {column: [(table.raw_log, column)] for column in table.columns}
    spec = _spec(config, table, table.name, description, table.columns, sources, upstream=table.raw_log)
    on_glue = config.catalog.type == "glue"
    names = ["keys_unique", "row_count", "snapshot_lineage", "file_health", *(["athena_compatible"] if on_glue else [])]

    @step(config, [spec], checks.specs(table.name, *names), pool=pool(table.name))
    def merged_table(context: dg.AssetExecutionContext, lake: Lake) -> Events:
        merged = spark_of(context).merge(table.name) if context.selected_asset_keys else None
        findings = [*integrity.check(lake, table, full=not merged), advisories.check_files(lake, table)]
        if merged:
            stored = lake.table(table.name)
            yield metadata.materialized(
                stored,
                integrity.row_count(stored),
                **{f"rows_{verb}": count for verb, count in merged.counts._asdict().items()},
                retries=merged.retries,
                preview=merged.snapshot and metadata.preview(stored, metadata.first_rows(lake, stored)),
            )
        yield from checks.results(
            context, table.name, [*findings, *([athena_limits.check(lake, table)] if on_glue else [])]
        )

    return merged_table


def report_asset(config: Config, report: Report) -> dg.AssetsDefinition:
    table = config.table(report.table)
    per = f"per {', '.join(report.group_by)}" if report.group_by else "for the whole table"
    columns = {column: table.columns.get(column, "string") for column in report.group_by} | report.measures
    sources = {column: [(table.name, column)] for column in report.group_by} | {
        name: [(table.name, column) for column in table.columns if column in re.findall(r"\w+", measure)]
        for name, measure in report.measures.items()
    }
    description = report.description or f"One row {per}, from one snapshot of {table.name}."
    spec = _spec(config, table, report.name, description, columns, sources, upstream=table.name)

    @step(config, [spec], checks.specs(report.name, "matches_table"))
    def report_table(context: dg.AssetExecutionContext, lake: Lake) -> Events:
        auditing = not context.selected_asset_keys
        refreshed = not auditing and reports.refresh(lake, report)
        stored = lake.table(report.name)
        rows = metadata.first_rows(lake, stored, metadata.REPORT_ROWS) if refreshed else None
        yield metadata.materialized(
            stored,
            stored.total("records"),
            source_snapshot_id=str(reports.source_snapshot(stored) or ""),
            preview=None if rows is None else metadata.preview(stored, rows),
            chart=metadata.chart(rows, report.group_by, next(iter(report.measures))) if rows else None,
        )
        is_small = lake.table(table.name).total("records") <= integrity.ALWAYS_SCANNED_ROWS
        recompute = auditing or (bool(refreshed) and is_small)
        yield from checks.results(context, report.name, [reports.check(lake, report, recompute)])

    return report_table


def history_asset(config: Config, table: Table) -> dg.AssetsDefinition:
    description = "One row per version of a row, with when it was valid."
    sources = {column: [(table.name, column)] for column in table.columns}
    spec = _spec(config, table, table.history_table, description, table.columns | history.VALIDITY, sources, table.name)

    @step(config, [spec], pool=pool(table.name))
    def history_table(context: dg.AssetExecutionContext, lake: Lake) -> Events:
        history.refresh(lake, table)
        stored = lake.table(table.history_table)
        yield metadata.materialized(stored, integrity.row_count(stored))

    return history_table


def _spec(
    config: Config,
    table: Table,
    name: str,
    description: str,
    columns: dict[str, str],
    sources: dict[str, list[tuple[str, str]]],
    upstream: str | None = None,
) -> dg.AssetSpec:
    window = timedelta(minutes=table.freshness_minutes)
    return dg.AssetSpec(
        name,
        deps=[upstream] if upstream else [],
        description=description,
        group_name=table.name,
        kinds=KINDS,
        metadata=metadata.declared(config, name, columns, sources),
        freshness_policy=dg.FreshnessPolicy.time_window(fail_window=window) if upstream else None,
    )
