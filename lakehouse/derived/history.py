"""Every version of a row, from the raw log: on demand, or kept as the type 2 table `<table>_history`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.columns.column_types import spark_sql
from lakehouse.columns.log_columns import HISTORY_COLUMNS
from lakehouse.config import Table
from lakehouse.config.table import Partition
from lakehouse.errors import ConflictError
from lakehouse.iceberg import ddl, scan, sql, writers
from lakehouse.iceberg.arrow.file_writer import conformed
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.iceberg.writers import ArrowWriter
from lakehouse.model import Commit, Delta, Progress
from lakehouse.replicate import logs
from lakehouse.replicate.apply import plain_load
from lakehouse.replicate.logs import Log, in_batches
from lakehouse.replicate.order import ordering, typed_keys, versions
from lakehouse.replicate.order.ordering import Order
from lakehouse.replicate.schema import alter
from lakehouse.replicate.state import ledgers, table_progress

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def row_versions(lake: Lake, table: Table, key: Sequence[str]) -> DataFrame:
    """Return each change that the log holds for one key, in order, and what became of it."""
    log, done = logs.load(lake, table), table_progress.of(lake.table(table.name))
    changes = versions.versions(log, log.rows(), typed_keys.as_rows(log, typed_keys.literals(log, key)))
    live, window = in_batches(done.live), ordering.by_key(log)
    is_newest = f"count_if({live}) OVER ({window} ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING) = 1"
    return changes.selectExpr(
        f"row_number() OVER ({window}) AS _cdc_version",
        f"CASE WHEN _cdc_batch > {done.through} OR {in_batches(done.waiting)} THEN 'pending' "
        f"WHEN {in_batches(done.replaced)} THEN 'superseded' "
        f"WHEN NOT {live} THEN 'undone' WHEN {is_newest} THEN 'current' ELSE 'superseded' END AS _cdc_state",
        "_cdc_op",
        *map(sql.name, log.table_columns),
        *("_cdc_file", "_cdc_line"),
    ).orderBy("_cdc_version")


def refresh(lake: Lake, table: Table, delta: Delta | None = None) -> Snapshot | None:
    """Bring the type 2 table to the batches that the table stands for. Returns None if it is there.

    It is extended by the merge's `delta` where that is all it lacks. Else the changed keys' versions are written again.
    """

    def attempt() -> Snapshot | None:
        # In this order, or an older look at the log would drop a column that a racing run has just added.
        before = lake.find(table.history_table, "history")
        merged, log = lake.reloaded(table.name), logs.load(lake, table)
        goal = table_progress.of(merged)
        columns = {column: log.columns[column] for column in log.table_columns} | HISTORY_COLUMNS
        dropped = [name for name in (before.columns if before else ()) if name not in columns]
        properties = {"write.merge.mode": "merge-on-read", **alter.FEW_KEYS_AT_A_TIME}
        renamed = log.definition.renamed  # not the configuration's, which no sync may have applied yet
        partitions = None if before else [Partition("_cdc_is_current")]  # so that a refresh skips the closed versions
        wanted = ddl.Wanted(table.history_table, "history", columns, partitions, properties, renamed, dropped)
        stored = ddl.ensure(lake, wanted)
        if len(stored.columns) != len(columns):
            raise ConflictError("another run has just changed the columns")
        done, commit = table_progress.of(stored), Commit(action="history", progress=goal)
        if ddl.mistyped(stored, columns):
            return writers.replace(lake, stored, _intervals(log, goal, None), commit, retype=True)
        if done == goal:
            return writers.stamp(lake, stored, Commit(action="evolve")) if stored.has_newer_columns else None
        changed = (goal.live - done.live) | (done.live - goal.live)
        is_unrelated = not done.live or (done.rules, done.replaced) != (goal.rules, goal.replaced)
        changes = None if is_unrelated else _changes_in(delta, log, merged, done)
        if changes and isinstance(writer := writers.choose(lake, stored, changes, log.key), ArrowWriter):
            return _extend(log, writer, changes, commit)
        if not done.live and (copied := plain_load.start_history(log, merged, stored, commit)):
            return copied
        if is_unrelated or log.has_truncates(changed):
            return writers.replace(lake, stored, _intervals(log, goal, None), commit)
        keys = versions.keys_changed_by(log, changed)
        return writers.replace(lake, stored, _intervals(log, goal, keys), commit, keys)

    snapshot = retrying(lake, table.history_table, attempt)[0]
    table_progress.remember(lake, lake.table(table.history_table))
    return snapshot


def rewrite_keys(log: Log, keys: DataFrame) -> None:
    """Write the versions of these keys again, after their changes were altered in the log."""

    def attempt() -> None:
        if (stored := log.lake.find(log.table.history_table, "history")) and stored.current:
            rows = _intervals(log, table_progress.of(stored), keys)
            writers.replace(log.lake, stored, rows, Commit(action="erase"), keys)

    retrying(log.lake, log.table.history_table, attempt)


def is_fresh(lake: Lake, table: Table) -> bool:
    """Whether the history stands for the same batches as its table."""
    stored = lake.find(table.history_table, "history")
    return stored is not None and table_progress.of(stored) == table_progress.of(lake.table(table.name))


def _changes_in(delta: Delta | None, log: Log, merged: StoredTable, done: Progress) -> pa.Table | None:
    """Return the delta's changes, if they are just the versions that a history at `done` lacks."""
    changes = delta.changes if delta else None
    if not (delta and changes and set(log.table_columns) <= set(changes.column_names)):
        return None
    ends = [
        table_progress.at(merged, one) for one in map(merged.snapshots.get, (delta.before or 0, delta.after)) if one
    ]
    if ends != [done, table_progress.of(merged)] or not set(changes["_cdc_op"].unique().to_pylist()) <= {"I", "U", "D"}:
        return None
    if done.replaced:  # a reload reads files that were taken before, and their changes are no new versions
        taken = ledgers.recover(log.lake, log.table).entries.of_files(changes["_cdc_file"].unique().to_pylist())
        return None if taken.in_batches(done.replaced) else changes
    return changes


def _extend(log: Log, writer: ArrowWriter, changes: pa.Table, commit: Commit) -> Snapshot:
    """Add the changes' versions, and end each key's stored ones where its first change starts. This needs no Spark."""
    firsts = changes.filter(changes["_cdc_is_first"])
    target, starts = writer.target(log.key), firsts["_cdc_valid_from"].to_numpy()
    searched = _files_ending_after(writer.base, starts.min())
    target = replace(target, files=[file for file in target.files if file.url in searched])
    found = target.find(firsts, [*log.table_columns, "_cdc_valid_from", "_cdc_valid_to"])
    # A null becomes NaT, which compares false with any time.
    found = found.filter(~(found.rows["_cdc_valid_to"].to_numpy() <= starts[found.matches]))

    def as_stored(rows: pa.Table, since: pa.Array, until: pa.Array) -> pa.Table:
        columns = [*rows.select(log.table_columns).columns, since, until, until.is_null()]
        return conformed(pa.table(columns, [*log.table_columns, *HISTORY_COLUMNS]), target.destination.schema)

    until, new = pa.array(starts[found.matches]), changes.filter(pc.not_equal(changes["_cdc_op"], "D"))
    ended = as_stored(found.rows, pc.min_element_wise(found.rows["_cdc_valid_from"], until), until)
    rows = pa.concat_tables([ended, as_stored(new, new["_cdc_valid_from"], new["_cdc_valid_to"])])
    return writer.commit(target.write(rows, found), commit)


def _files_ending_after(stored: StoredTable, moment: np.datetime64) -> set[str]:
    """Return the history's data files that may hold a version which is current, or ends after that moment."""
    return {
        file.file.file_path
        for file in scan.data_files(stored)
        if file.may_have_nulls("_cdc_valid_to")
        or not (bounds := file.bounds("_cdc_valid_to"))
        or bounds[1] > moment.astype(np.int64)
    }


def _intervals(log: Log, goal: Progress, keys: DataFrame | None) -> DataFrame:
    """Return each version of these keys, or of all, with when it was valid."""
    changes = versions.versions(log, _counted_once(log, goal), keys)
    changes = versions.with_validity(Order.of(log), changes, versions.clock(log).as_sql())
    # A reload ends the versions of the generation before it.
    replaced = "greatest(_cdc_valid_from, least(_cdc_valid_to, _cdc_replaced_at))"
    end = f"IF(_cdc_replaced_at IS NULL, _cdc_valid_to, {replaced})"
    values = (f"CAST({sql.name(n)} AS {spark_sql(log.columns[n])}) AS {sql.name(n)}" for n in log.table_columns)
    return changes.where(f"NOT {ordering.IS_DELETE}").selectExpr(
        *values, "_cdc_valid_from", f"{end} AS _cdc_valid_to", f"{end} IS NULL AS _cdc_is_current"
    )


def _counted_once(log: Log, goal: Progress) -> DataFrame:
    """Return the changes that count or once did, each with when a reload replaced it."""
    if not goal.replaced:
        return log.rows(goal.live).selectExpr("*", "CAST(NULL AS timestamp_ntz) AS _cdc_replaced_at")
    rows = log.rows(goal.live | goal.replaced)
    starts = rows.groupBy("_cdc_generation").agg(sql.column(rows, "min(_cdc_ingested_at) AS _cdc_start"))
    ends = starts.selectExpr(
        "_cdc_generation", "lead(_cdc_start) OVER (PARTITION BY 0 ORDER BY _cdc_generation) AS _cdc_replaced_at"
    )
    # A reload reads files that were taken before. Their changes are the same versions, and not new ones.
    same_line = "OVER (PARTITION BY _cdc_file, _cdc_digest, _cdc_line)"
    once = rows.selectExpr(
        "* EXCEPT (_cdc_ingested_at)",
        f"min(_cdc_ingested_at) {same_line} AS _cdc_ingested_at",
        f"max(_cdc_generation) {same_line} AS _cdc_latest_read",
    ).where("_cdc_generation = _cdc_latest_read")
    # After a reload was rolled back, the generation before it counts again beside later changes.
    return once.join(ends.hint("broadcast"), "_cdc_generation").selectExpr(
        "* EXCEPT (_cdc_latest_read, _cdc_replaced_at)",
        f"IF({in_batches(goal.replaced)}, _cdc_replaced_at, NULL) AS _cdc_replaced_at",
    )
