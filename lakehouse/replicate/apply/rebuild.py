"""Write a table afresh from its raw log: the first load, a reload, a truncate, or a corrected definition."""

from __future__ import annotations

from itertools import takewhile
from typing import TYPE_CHECKING

import pyarrow as pa

from lakehouse.columns.column_types import stored
from lakehouse.iceberg import casts, ddl, sql, writers
from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.model import Reason
from lakehouse.replicate.invariants import keys_and_order
from lakehouse.replicate.logs import in_batches
from lakehouse.replicate.order import key_counts, ordering, versions
from lakehouse.replicate.plan import Plan
from lakehouse.wording import counted

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def rebuild(plan: Plan, branch: str | None = None) -> Snapshot:
    """Replace every row. A plain full load, of inserts with distinct keys, is not even sorted by key."""
    log, base, lake = plan.log, plan.base, plan.log.lake
    changes = log.rows(plan.goal.live)
    change_count, key_count = key_counts.changes_and_keys(log, changes)
    if change_count > key_count:
        keys_and_order.judge_load_keys(plan, changes)
        keys_and_order.judge_losing_files(plan)
    # Unlike `!=`, these comparisons are answered from the files' statistics.
    unplain = changes.where("_cdc_op < 'I' OR _cdc_op > 'I' OR _cdc_unchanged IS NOT NULL")
    if log.key and change_count == key_count and not log.rules.soft_delete and unplain.isEmpty():
        rows = versions.with_sync_time(log, changes)
    else:
        rows = versions.table_rows(log if log.key else log.limited_to(plan.goal.live), changes)

    retyped = [*ddl.mistyped(base, log.table_types), *(name for name in log.former if name in log.table_types)]
    new_types = {name.lower(): stored(log.table_types[name]) for name in retyped}
    types = {name: new_types.get(name.lower(), kind) for name, kind in base.columns.items()}
    rows = _with_own_values(plan, changes, rows, types)
    replaced = lake.read(base.name, base.current_id).count() if base.total("records") else 0
    commit = plan.commit("load", superseded=change_count - key_count, upserts=key_count, replaced=replaced)
    return writers.replace(lake, base, rows, commit, retype=types != base.columns, branch=branch)


def _with_own_values(plan: Plan, changes: DataFrame, rows: DataFrame, types: dict[str, pa.DataType]) -> DataFrame:
    """Return the rows in the table's columns, with what only the table holds, as an adopted one may.

    Its own columns always stay. Its own rows stay unless the source has been emptied or reloaded.
    """
    log, base = plan.log, plan.base
    ours = {name.lower(): name for name in log.table_types}
    values = {name: sql.name(name) for name in types if name.lower() in ours}
    source = plan.restores or base.current
    if not (source and source.count("total-records") and log.key):
        return rows.selectExpr(*casts.selected(values, types))
    as_retyped = {
        n: casts.converted(sql.name(old), kind, types[n]) for n, (old, kind) in base.columns_at(source).items()
    }
    present = log.lake.read(base.name, source.id).selectExpr(*casts.selected(as_retyped, types))
    flags = {name: flag for name in types if (flag := versions.unknown_flags(log).get(ours.get(name.lower(), "")))}
    kept = [name for name in types if name.lower() not in ours or (name in flags and flags[name] in rows.columns)]
    if kept:
        rows, own = versions.with_kept_values(log, rows, present, {name: flags.get(name) for name in kept})
        values |= own
    rows = rows.selectExpr(*casts.selected(values, types))
    if plan.is_reload:
        return rows
    merged = plan.goal.live if plan.restores else plan.done.live | plan.goal.live
    logged_keys = ordering.per_key(log, log.rows(merged)).selectExpr(*map(sql.name, log.key))
    own_rows = present.join(logged_keys, log.key, "anti")
    return rows if _truncate_removes(plan, changes, source, own_rows) else rows.unionByName(own_rows)


def _truncate_removes(plan: Plan, changes: DataFrame, source: Snapshot, own_rows: DataFrame) -> bool:
    """Whether a truncate removed the rows that only the table holds. If one may have, the table is out of step.

    The schema change topic can reach back to before those rows, and nothing says which partition they are in.
    """
    log, truncates = plan.log, changes.where("_cdc_op = 'T'")
    if not log.can.truncates or truncates.isEmpty():
        return False
    oldest_first = list(plan.base.lineage(source.id))[::-1]
    adopted = [one for one in takewhile(lambda one: not one.commit.progress, oldest_first) if not one.keeps_rows]
    first, last = oldest_first[0], (adopted or oldest_first[:1])[-1]
    # Once the first snapshot has expired, the rows may be of any age.
    began = int(first.committed_at.timestamp() * 1e6) if first.sequence_number <= 1 else 0
    written = int(last.committed_at.timestamp() * 1e6)
    names = changes.selectExpr("collect_set(_cdc_table) AS _cdc_tables")
    found = truncates.crossJoin(names).selectExpr(
        f"{ordering.reaches(log, '_cdc_table', 'array_remove(_cdc_tables, _cdc_table)')} AS is_whole",
        "_cdc_kind <=> 'statement' AS is_statement",
        "timestampdiff(MICROSECOND, TIMESTAMP_NTZ '1970-01-01', _cdc_committed_at) AS at",
        f"{in_batches(plan.new)} AS is_new",
    )
    if not found.where(f"is_whole AND (NOT is_statement OR at > {written})").isEmpty():
        return True
    possible = found.where(f"is_new AND (NOT is_statement OR at IS NULL OR at >= {began})").collect()
    if possible and (count := own_rows.count()):
        text = (
            f"A truncate may have removed some of the {counted(count, 'row')} that only the adopted table holds. "
            "They are kept, since it was of one partition, or may be older than they are."
        )
        at = max(written, *(one.at or 0 for one in possible))
        log.set_reasons({"truncated": Reason(text=text, unlogged_at=at)})
    return False
