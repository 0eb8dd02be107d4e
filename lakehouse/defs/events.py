"""A step's result, as Dagster's materializations and check results."""

from typing import Any

import dagster as dg

from lakehouse.config import Report, Table
from lakehouse.defs import checks, lineage, metadata
from lakehouse.defs.steps import Events, asset_key
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.pipeline.checks import integrity
from lakehouse.pipeline.derived import report_inputs
from lakehouse.pipeline.results import TableResult


def of_step(context: dg.AssetExecutionContext, lake: Lake, table: Table, result: TableResult, step: str) -> Events:
    if context.selected_asset_keys:
        yield from _materializations(lake, table, result, step)
    for name in _checked_by(table, step):
        yield from checks.results(context, name, result.checked.get(name, ()))


def of_result(context: dg.AssetExecutionContext, lake: Lake, result: TableResult) -> Events:
    """Yield the events of a joined report, or of a table of cuts."""
    name = result.name
    if context.selected_asset_keys and (name in result.refreshed or name in result.done):
        stored = lake.find(name)
        if stored and result.kind == "report":
            yield _of_report(lake, lake.config.reports[name], stored, result)
        elif stored:
            yield metadata.materialized(stored, stored.total("records"), cut_recorded=result.cut)
    yield from checks.results(context, name, result.checked.get(name, ()))


def of_undeclared_step(lake: Lake, table: Table, result: TableResult, step: str) -> Events:
    """Yield the same as plain events, for a table that had no assets when the definitions were loaded."""
    for made in _materializations(lake, table, result, step):
        yield dg.AssetMaterialization(made.asset_key, metadata=made.metadata)
    for name in _checked_by(table, step):
        yield from (checks.evaluation(name, finding) for finding in result.checked.get(name, ()))


def _checked_by(table: Table, step: str) -> list[str]:
    return [step, table.quarantine] if step == table.raw_log else [step]


def _materializations(lake: Lake, table: Table, result: TableResult, step: str) -> Events:
    if step == table.upkeep_step:
        yield dg.MaterializeResult(asset_key=asset_key(step), metadata={"files_rewritten": result.files_rewritten})
        return
    stored = lake.table(step)
    if step == table.raw_log and (taken := result.taken):
        yield metadata.materialized(
            stored,
            stored.total("records"),
            files_taken=taken.files,
            files_held=len(result.held),
            rows_inserted=taken.rows,
            lag_seconds=taken.lag_seconds,
            retries=taken.retries,
            **{f"values_{what}": count for what, count in taken.adjusted.items()},
        )
        bad = lake.table(table.quarantine)
        shown = metadata.preview(bad, metadata.first_rows(lake, bad)) if taken.quarantined else None
        yield metadata.materialized(bad, bad.total("records"), rows_inserted=taken.quarantined, preview=shown)
    elif step == table.name and (merged := result.merged):
        yield metadata.materialized(
            stored,
            integrity.row_count(stored),
            **{f"rows_{verb}": count for verb, count in merged.counts._asdict().items()},
            retries=merged.retries,
            **_late_lineage(lake, table, stored),
            preview=metadata.preview(stored, metadata.first_rows(lake, stored)) if merged.snapshot else None,
        )
    elif report := lake.config.reports.get(step):
        yield _of_report(lake, report, stored, result)
    else:
        yield metadata.materialized(stored, integrity.row_count(stored))


def _of_report(lake: Lake, report: Report, stored: StoredTable, result: TableResult) -> dg.MaterializeResult[None]:
    snapshots = report_inputs.recorded(report, stored) or {}
    shown: dict[str, Any] = {
        "refreshed": result.refreshed_how.get(report.name, "no, it was up to date"),
        "input_snapshot_ids": dg.MetadataValue.json({name: str(one or "") for name, one in snapshots.items()}),
        "source_snapshot_id": str(snapshots.get(report.table) or "") if report.table else None,
    }
    if result.refreshed.get(report.name):
        rows = metadata.first_rows(lake, stored, metadata.REPORT_ROWS)
        shown["preview"] = metadata.preview(stored, rows)
        if rows and report.measures:
            shown["chart"] = metadata.chart(rows, list(report.groups), next(iter(report.measures)))
        known = {name: lake.table(name).columns for name in report.inputs}
        sources = lineage.of_report(lake.config, report, stored.columns, known).items()
        shown["dagster/column_lineage"] = dg.TableColumnLineage(
            {column: [dg.TableColumnDep(asset_key(name), read) for name, read in found] for column, found in sources}
        )
    return metadata.materialized(stored, stored.total("records"), **shown)


def _late_lineage(lake: Lake, table: Table, stored: StoredTable) -> dict[str, dg.TableColumnLineage]:
    """Return the column lineage of a database's table, whose columns the definitions do not know."""
    if not table.origin:
        return {}
    logged = lake.table(table.raw_log).columns
    sources = {name: [dg.TableColumnDep(asset_key(table.raw_log), name)] for name in stored.columns if name in logged}
    return {"dagster/column_lineage": dg.TableColumnLineage(sources)}
