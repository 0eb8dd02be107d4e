"""Write a table afresh from its raw log: the first load, a reload, a truncate, or a corrected definition."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyarrow as pa

from lakehouse.column_types import spark_sql, stored
from lakehouse.iceberg import casts, ddl, sql, writes
from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.pipeline.merging import surprises
from lakehouse.pipeline.merging.plan import Plan
from lakehouse.pipeline.order import key_counts, ordering, versions

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def rebuild(plan: Plan, branch: str | None = None) -> Snapshot:
    """Replace every row. A plain full load, of inserts with distinct keys, is not even sorted by key."""
    log, base, lake = plan.log, plan.base, plan.log.lake
    changes = log.rows(plan.goal.live)
    change_count, key_count = key_counts.changes_and_keys(log, changes)
    if change_count > key_count:
        surprises.check_keys(plan, changes)
        surprises.check_losers(plan)
    # Unlike `!=`, these comparisons are answered from the files' statistics.
    unplain = changes.where("_cdc_op < 'I' OR _cdc_op > 'I' OR _cdc_unchanged IS NOT NULL")
    if log.key and change_count == key_count and not log.rules.soft_delete and unplain.isEmpty():
        rows = versions.with_sync_time(log, changes)
    else:
        rows = versions.table_rows(log, changes)

    retyped = [*ddl.mistyped(base, log.table_types), *(name for name in log.former if name in log.table_types)]
    new_types = {name.lower(): stored(log.table_types[name]) for name in retyped}
    types = {name: new_types.get(name.lower(), kind) for name, kind in base.columns.items()}
    rows = _with_own_values(plan, changes, rows, types)
    replaced = lake.read(base.name, base.current_id).count() if base.total("records") else 0
    commit = plan.commit("load", superseded=change_count - key_count, upserts=key_count, replaced=replaced)
    if types != base.columns:
        return writes.redefine(lake, base, rows, commit)
    return writes.replace(lake, base, rows, commit, branch=branch)


def _with_own_values(plan: Plan, changes: DataFrame, rows: DataFrame, types: dict[str, pa.DataType]) -> DataFrame:
    """Return the rows in the table's columns, with what only the table holds, as an adopted one may.

    Its own columns always stay. Its own rows stay unless the source has been emptied or reloaded.
    """
    log, base = plan.log, plan.base
    ours = {name.lower(): name for name in log.table_types}

    def selected(values: dict[str, str]) -> list[str]:
        return [f"CAST({values.get(n, 'NULL')} AS {spark_sql(kind)}) AS {sql.name(n)}" for n, kind in types.items()]

    values = {name: sql.name(name) for name in types if name.lower() in ours}
    source = plan.restores or base.current
    if not (source and source.count("total-records") and log.key):
        return rows.selectExpr(*selected(values))
    as_retyped = {
        n: casts.converted(sql.name(old), kind, types[n]) for n, (old, kind) in base.columns_at(source).items()
    }
    present = log.lake.read(base.name, source.id).selectExpr(*selected(as_retyped))
    flags = {name: flag for name in types if (flag := versions.unknown_flags(log).get(ours.get(name.lower(), "")))}
    kept = [name for name in types if name.lower() not in ours or (name in flags and flags[name] in rows.columns)]
    if kept:
        own = present.selectExpr(
            *map(sql.name, log.key), *(f"{sql.name(n)} AS _cdc_own_{i}" for i, n in enumerate(kept))
        )
        rows = rows.join(own.dropDuplicates(log.key), log.key, "left")
        for index, name in enumerate(kept):
            values[name] = f"IF({flags.get(name, 'true')}, _cdc_own_{index}, {values.get(name, 'NULL')})"
    rows = rows.selectExpr(*selected(values))
    if plan.is_reload or (log.can.truncates and not changes.where("_cdc_op = 'T'").isEmpty()):
        return rows
    counted = plan.goal.live if plan.restores else plan.done.live | plan.goal.live
    logged_keys = ordering.per_key(log, log.rows(counted)).selectExpr(*map(sql.name, log.key))
    return rows.unionByName(present.join(logged_keys, log.key, "anti"))
