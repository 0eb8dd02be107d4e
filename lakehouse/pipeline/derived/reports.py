"""Reports: Iceberg tables that equal their query on one recorded snapshot of their table."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING

from lakehouse.config import Report
from lakehouse.config.report import simple_aggregate
from lakehouse.errors import ConfigError
from lakehouse.iceberg import ddl, failures, sql, writes
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.pipeline.checks import compare
from lakehouse.pipeline.checks.finding import Finding
from lakehouse.state import Commit, TableState

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

# Floating-point sums depend on the order in which Spark happens to add them.
TOLERANCE = 1e-9


def refresh(lake: Lake, report: Report) -> Snapshot | None:
    """Return the new snapshot, or None if the report was up to date."""

    def attempt() -> Snapshot | None:
        stored = lake.find(report.name)  # before the table, so that a racing run cannot take the report backwards
        table = lake.table(report.table)
        if is_fresh(report, stored, table):
            return None
        rows = query(lake, report, table.current_id)
        columns = rows.schema.simpleString()
        commit = Commit(action="report", source_snapshot=table.current_id, query=_fingerprint(report))
        ddl.check_role(stored, "report")
        if stored and stored.state.report == columns:
            return writes.replace(lake, stored, rows, commit)
        return writes.define(lake, report.name, "report", rows, commit, TableState(report=columns), exists=bool(stored))

    return retrying(lake, report.name, attempt)[0]


def is_fresh(report: Report, stored: StoredTable | None, table: StoredTable) -> bool:
    written = _last_write(stored)
    return bool(written and written.query == _fingerprint(report) and table.has_rows_of(written.source_snapshot))


def source_snapshot(stored: StoredTable | None) -> int | None:
    written = _last_write(stored)
    return written.source_snapshot if written else None


def query(lake: Lake, report: Report, snapshot_id: int | None) -> DataFrame:
    table = f"{lake.id(report.table)} VERSION AS OF {snapshot_id}" if snapshot_id else lake.id(report.table)
    where = sql.all_of([report.where or "true", "true" if snapshot_id else "false"])
    group = list(map(sql.name, report.group_by))
    group_by = f"GROUP BY {', '.join(group)}" if group else ""
    measures = [f"{measure} AS {sql.name(name)}" for name, measure in report.measures.items()]
    weights = [f"count({argument}) AS _cdc_weight_{i}" for i, argument in enumerate(_averaged(report).values())]
    try:
        rows = lake.spark.sql(
            f"SELECT {', '.join([*group, *measures, *weights])} FROM {table} WHERE {where} {group_by}"
        )
        rows.schema  # noqa: B018 (Spark Connect analyses on demand)
    except Exception as error:
        if not type(error).__name__.endswith(("AnalysisException", "ParseException")):
            raise
        raise ConfigError(f"Correct the report {report.name}: {failures.brief(error)}") from error
    return _with_opening_balances(lake, report, rows) if report.opening_balances else rows


def check(lake: Lake, report: Report, recompute: bool) -> Finding:
    stored = lake.table(report.name)
    table, written, source = lake.table(report.table), _last_write(stored), source_snapshot(stored)
    cure = f"Run `lakehouse sync {report.table}`."
    if not written or written.query != _fingerprint(report):
        return Finding("matches_table", False, f"The report was edited, or its definition has changed. {cure}")
    if source and source not in table.snapshots:
        return Finding("matches_table", False, f"Its snapshot {source} of {report.table} has expired. {cure}")
    if recompute:
        actual = lake.read(report.name, stored.current_id)
        found = compare.differences(
            query(lake, report, source),
            actual,
            report.group_by,
            {name: stored.columns[name] for name in report.measures},
            TOLERANCE,
        )
        if first := found.first():
            description = f"It has {first['_cdc_actual']} where its query gives {first['_cdc_expected']}."
            return Finding("matches_table", False, f"{description} Drop the report, then sync.")
    how = "equals" if recompute else "was computed by"
    return Finding("matches_table", True, f"It {how} its query on snapshot {source} of {report.table}.")


def _last_write(stored: StoredTable | None) -> Commit | None:
    lineage = stored.lineage() if stored else ()
    return next((s.commit for s in lineage if not s.keeps_rows), None)


def _fingerprint(report: Report) -> str:
    definition = report.model_dump_json(include={"table", "group_by", "measures", "where", "opening_balances"})
    return hashlib.sha256(definition.encode()).hexdigest()[:16]


def _averaged(report: Report) -> dict[str, str]:
    """Return the argument of each average that must be combined with an opening balance."""
    aggregates = {
        name: simple_aggregate(measure) for name, measure in report.measures.items() if report.opening_balances
    }
    return {name: found.argument for name, found in aggregates.items() if found and found.function == "avg"}


def _with_opening_balances(lake: Lake, report: Report, rows: DataFrame) -> DataFrame:
    """Counts and sums add up. Averages combine by weight, never as an average of averages."""
    weights = {name: f"_cdc_weight_{index}" for index, name in enumerate(_averaged(report))}
    balances = [
        balance | {weight: balance.get(report.weight_of(name) or "") for name, weight in weights.items()}
        for balance in report.opening_balances
    ]
    types = dict(rows.dtypes)
    given = lake.spark.sql(sql.values(dict.fromkeys(types, "string"), [[b.get(c) for c in types] for b in balances]))
    opening = given.selectExpr(*(f"CAST({sql.name(c)} AS {kind}) AS {sql.name(c)}" for c, kind in types.items()))
    combined = []
    for name, measure in report.measures.items():
        column, aggregate = sql.name(name), simple_aggregate(measure)
        assert aggregate
        if name in weights:
            total = f"try_divide(sum({column} * {weights[name]}), sum(IF({column} IS NULL, 0, {weights[name]})))"
        else:
            total = f"{aggregate.function.replace('count', 'sum')}({column})"
        combined.append(sql.column(rows, f"CAST({total} AS {types[name]}) AS {column}"))
    return rows.unionByName(opening).groupBy(*map(sql.name, report.group_by)).agg(*combined)
