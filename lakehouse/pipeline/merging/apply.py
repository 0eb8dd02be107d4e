"""Write to a table, in one commit, what takes it from one set of the raw log's batches to another.

Winners are always decided from the raw log, never from the table's rows. So a late file, a delete or a repeated run
cannot take a key backwards, and the table needs no bookkeeping columns.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from lakehouse.config.types import spark_type
from lakehouse.iceberg import narrowing, sql, writes
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.pipeline.merging import ordering, versions
from lakehouse.pipeline.merging.rebuild import rebuild
from lakehouse.pipeline.merging.step import Step
from lakehouse.sources.listing import file_order

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, Row

MAX_BROADCAST_KEYS = 1_000_000


def apply(lake: Lake, step: Step, branch: str | None = None) -> Snapshot:
    if step.starts_over:
        return rebuild(lake, step, branch)
    log, sequence = lake.read(step.shape.table.raw_log), ordering.sequence(step.shape.table)
    batch = (
        log.where(step.new.sql)
        .selectExpr(
            "count(*) AS changes",
            f"count({sequence}) AS sequenced",
            f"string(min({sequence})) AS first_sequence",
            "bool_or(_cdc_load) AS has_load",
            "bool_or(_cdc_op = 'T') AS truncates",
        )
        .collect()[0]
    )
    if batch.truncates:
        return rebuild(lake, step, branch)
    return _merge(lake, step, _winners(log, step, batch), batch.changes, branch)


def _winners(log: DataFrame, step: Step, batch: Row) -> DataFrame:
    """The last change to each of the batch's keys."""
    table = step.shape.table
    rivals = log.where(f"{step.goal.live.sql} AND {_could_win(step, batch)}")
    if not versions.omissions(step.shape) and rivals.where(step.done.live.sql).isEmpty():  # it came in order
        changes = ordering.sequenced(rivals, table, inherits=0 < batch.sequenced < batch.changes)
        return ordering.last_of_each_key(changes, table)
    keys = versions.keys_changed_by(log, step.shape, step.new)
    return versions.winners(rivals, step.shape, keys.hint("broadcast") if batch.changes <= MAX_BROADCAST_KEYS else keys)


def _could_win(step: Step, batch: Row) -> str:
    """The log rows that can matter against this batch. Iceberg skips the files that hold none."""
    table = step.shape.table
    if batch.has_load or versions.omissions(step.shape):
        return "true"
    sequence = ordering.sequence(table)
    kind = spark_type(step.shape.columns[table.sequence_by]) if table.sequence_by else "string"
    # A change without a sequence value beats all that precede it in file order, but may lose to any that follow.
    if kind in ("binary", "float", "double") or (batch.sequenced < batch.changes and _is_late(step)):
        return "_cdc_load = false"
    if not batch.sequenced:
        return step.new.sql
    first = f"CAST({sql.text(batch.first_sequence)} AS {kind})"
    return f"_cdc_load = false AND ({sequence} >= {first} OR {sequence} IS NULL)"


def _is_late(step: Step) -> bool:
    """Whether a new file comes before, or is, one that was merged already."""
    new = step.new
    first = min((file_order(entry.file) for entry in step.ledger.entries if entry.batch in new), default=None)
    merged = (entry.file for entry in step.ledger.entries if entry.batch in step.done.live)
    return first is None or any(file_order(path) >= first for path in merged)


def _merge(lake: Lake, step: Step, winners: DataFrame, changes: int, branch: str | None) -> Snapshot:
    shape, base, key = step.shape, step.base, step.shape.table.key
    flags = {column: versions.unknown_flag(shape, column) for column in versions.omissions(shape)}
    stored_types = {name.lower(): spark_type(kind) for name, kind in base.columns.items()}
    source = winners.selectExpr(
        *(f"CAST({sql.name(c)} AS {stored_types[c.lower()]}) AS {sql.name(c)}" for c in shape.table_columns),
        *flags.values(),
        "_cdc_delete",
        f"{step.new.sql} AS _cdc_new",
        "_cdc_moved AND _cdc_op = 'D' AS _cdc_half",
    ).localCheckpoint(eager=False)
    figures = source.selectExpr(
        *narrowing.range_aggregates(base, key),
        "count_if(_cdc_new AND NOT _cdc_half) AS won",
        "count_if(NOT _cdc_delete) AS upserts",
        "count_if(NOT _cdc_new AND NOT _cdc_delete) AS standing",
    ).collect()[0]

    values = {sql.name(column): f"s.{sql.name(column)}" for column in shape.table_columns}
    updates = values | {sql.name(c): f"IF(s.{flag}, t.{sql.name(c)}, s.{sql.name(c)})" for c, flag in flags.items()}
    # Where an earlier change still wins, the row is rewritten only if someone else has edited it. Comparing reads
    # every column of the target, so it is left out when there is no such key.
    differs = sql.any_of(f"NOT t.{column} <=> {value}" for column, value in updates.items())
    clauses = [
        "WHEN MATCHED AND s._cdc_delete THEN DELETE",
        f"WHEN MATCHED {f'AND (s._cdc_new OR {differs})' if figures.standing else ''} "
        f"THEN UPDATE SET {', '.join(f't.{column} = {value}' for column, value in updates.items())}",
        "WHEN NOT MATCHED AND NOT s._cdc_delete "
        f"THEN INSERT ({', '.join(values)}) VALUES ({', '.join(values.values())})",
    ]
    counts = {"superseded": changes - figures.won, "upserts": figures.upserts, "standing": figures.standing}
    with narrowing.narrowed(base, key, source, figures.asDict()) as (source, on):
        return writes.merge(lake, base, source, on, clauses, step.facts("merge") | counts, branch)
