"""Write to a table, in one commit, what takes it from one set of the raw log's batches to another.

Winners are always decided from the raw log, never from the table's rows. So a late file, a delete or a repeated run
cannot take a key backwards, and the table needs no bookkeeping columns.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyarrow as pa

from lakehouse.column_types import spark_sql
from lakehouse.iceberg import casts, narrowing, sql, writes
from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.pipeline.merging import keyless, surprises
from lakehouse.pipeline.merging.plan import Plan
from lakehouse.pipeline.merging.rebuild import rebuild
from lakehouse.pipeline.order import ordering, versions
from lakehouse.pipeline.schema.columns import in_batches
from lakehouse.sources.listing import file_order

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, Row

MAX_BROADCAST_KEYS = 1_000_000


def apply(plan: Plan, branch: str | None = None) -> Snapshot:
    log = plan.log
    if not log.key:
        return keyless.apply(plan, branch)
    surprises.check_entrants(plan)
    if plan.starts_over:
        return rebuild(plan, branch)
    sequence = ordering.sequence(log)
    batch = (
        log.rows(plan.new)
        .selectExpr(
            "count(*) AS changes",
            f"count({sequence}) AS sequenced",
            f"string(min({sequence})) AS first_sequence",
            "bool_or(_cdc_load) AS has_load",
            f"bool_or({surprises.IS_LOADED}) AS has_loaded_rows",
            "bool_or(_cdc_op = 'T') AS truncates",
        )
        .collect()[0]
    )
    if batch.truncates:
        return rebuild(plan, branch)
    if batch.has_loaded_rows:
        surprises.check_keys(plan, log.rows(plan.goal.live))
    return _merge(plan, _winners(plan, batch), batch.changes, branch)


def _winners(plan: Plan, batch: Row) -> DataFrame:
    """Return the last change to each of the batch's keys."""
    log = plan.log
    needs_all = batch.has_load or log.can.has_log_positions or versions.looks_back(log)
    rivals = log.rows(plan.goal.live).where("true" if needs_all else _could_win(plan, batch))
    if not needs_all and rivals.where(in_batches(plan.done.live)).isEmpty():  # it came in order
        changes = ordering.sequenced(log, rivals, inherits=0 < batch.sequenced < batch.changes)
        return versions.with_sync_time(log, ordering.last_of_each_key(log, changes))
    keys = versions.keys_changed_by(log, plan.new)
    return versions.winners(log, rivals, keys.hint("broadcast") if batch.changes <= MAX_BROADCAST_KEYS else keys)


def _could_win(plan: Plan, batch: Row) -> str:
    """Return SQL for the log rows that can matter against this batch. Iceberg skips the files that hold none."""
    log, sequence = plan.log, ordering.sequence(plan.log)
    kind = spark_sql(log.columns[log.rules.sequence_by] if log.rules.sequence_by else pa.string())
    # A change without a sequence value beats all that precede it in file order, but may lose to any that follow.
    if kind in ("binary", "float", "double") or (batch.sequenced < batch.changes and _is_late(plan)):
        return "_cdc_load = false"
    if not batch.sequenced:
        return in_batches(plan.new)
    first = f"CAST({sql.text(batch.first_sequence)} AS {kind})"
    return f"_cdc_load = false AND ({sequence} >= {first} OR {sequence} IS NULL)"


def _is_late(plan: Plan) -> bool:
    """Whether a new file comes before, or is, one that was merged already."""
    new, entries, full_loads = plan.new, plan.ledger.entries, plan.log.rules.full_loads
    first = min((file_order(path, full_loads) for path in entries.in_batches(new).paths()), default=None)
    if first is None:
        return True
    is_change, name, _ = first
    merged = entries.in_batches(plan.done.live)
    rivals = merged.named_from(name) if is_change else merged  # a change file follows a load, whatever its name
    return any(file_order(path, full_loads) >= first for path in rivals.paths())


def _merge(plan: Plan, winners: DataFrame, changes: int, branch: str | None) -> Snapshot:
    log, base = plan.log, plan.base
    flags = versions.unknown_flags(log)
    stored_types = {name.lower(): kind for name, kind in base.columns.items()}
    types = {column: stored_types[column.lower()] for column in log.table_types}
    source = winners.selectExpr(
        *(f"CAST({sql.name(column)} AS {spark_sql(kind)}) AS {sql.name(column)}" for column, kind in types.items()),
        *flags.values(),
        "_cdc_delete",
        "_cdc_file",
        f"{in_batches(plan.new)} AS _cdc_new",
        # One logged update has deleted this key and written another.
        f"{versions.IS_OLD_HALF if log.rules.previous_key else 'false'} AS _cdc_is_old_key",
    ).localCheckpoint(eager=False)
    figures = source.selectExpr(
        *narrowing.range_aggregates(base, log.key),
        "count_if(_cdc_new AND NOT _cdc_is_old_key) AS won",
        "count_if(NOT _cdc_delete) AS upserts",
        "count_if(NOT _cdc_new AND NOT _cdc_delete) AS standing",
        "collect_set(IF(_cdc_new, _cdc_file, NULL)) AS files",
    ).collect()[0]
    if changes > figures.won:
        surprises.check_losers(plan, figures.files)

    values = {column: f"s.{sql.name(column)}" for column in types}
    updates = values | {c: f"IF(s.{flag}, t.{sql.name(c)}, {values[c]})" for c, flag in flags.items()}
    # Where an earlier change still wins, the row is rewritten only if someone else has edited it. Comparing reads
    # every column of the target, so it is left out when there is no such key.
    differs = sql.any_of(
        f"NOT {casts.comparable(f't.{sql.name(c)}', types[c])} <=> {casts.comparable(value, types[c])}"
        for c, value in updates.items()
    )
    clauses = [
        "WHEN MATCHED AND s._cdc_delete THEN DELETE",
        f"WHEN MATCHED {f'AND (s._cdc_new OR {differs})' if figures.standing else ''} "
        f"THEN UPDATE SET {', '.join(f't.{sql.name(column)} = {value}' for column, value in updates.items())}",
        "WHEN NOT MATCHED AND NOT s._cdc_delete "
        f"THEN INSERT ({sql.names(values)}) VALUES ({', '.join(values.values())})",
    ]
    commit = plan.commit("merge", superseded=changes - figures.won, upserts=figures.upserts, standing=figures.standing)
    with narrowing.narrowed(base, log.key, source, figures.asDict()) as (source, on):
        return writes.merge(log.lake, base, source, on, clauses, commit, branch)
