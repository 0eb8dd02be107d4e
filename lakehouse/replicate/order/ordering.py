"""The order of changes. For one key, the last change in this order wins:

1. Full-load rows come before the rows of any other file.
2. Then the sequence value. A change without one takes the greatest among its key's changes before it by rule 3.
3. Then the order of the source's log, where changes carry it (`log_order.py`), and last the order of their
   deliveries, and of the changes within one.

A mend from the source cuts through that order: see `mends.py`.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import pyarrow as pa

from lakehouse.columns.column_types import spark_sql
from lakehouse.iceberg import sql
from lakehouse.model import Batches
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order import log_order, mends
from lakehouse.replicate.order.log_order import FILE_ORDER

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

PLACE = ["_cdc_batch", "_cdc_file", "_cdc_line"]  # identifies a record of a file in the log
IS_DELETE = "_cdc_op IN ('D', 'T', 'E')"
IS_INSERT = "(_cdc_op = 'I' OR _cdc_op = 'U' AND _cdc_move IS NOT NULL)"  # an update may give a row a new key
IS_OF_A_KEY = "_cdc_op NOT IN ('T', 'B')"
LOGGED_OP = "coalesce(_cdc_erased_op, _cdc_op)"  # as the source gave it
MAY_BE_HALF = (
    f"_cdc_position IS NOT NULL AND _cdc_snapshot IS NULL AND {LOGGED_OP} IN ('D', 'I', 'E')"  # of a key change
)
HAS_OWN_POSITION = "length(_cdc_position) = 20"  # PostgreSQL's, or ours. Any other may be a whole transaction's.


@dataclass(frozen=True)
class Order:
    """All that it takes to order some changes: those of one table, or the narrow rows of many."""

    key: Sequence[str]
    sequence_by: str | None
    has_positions: bool
    fills_deletes: bool
    has_tombstones: bool
    inherits: bool
    """Whether some changes may have a sequence value and others none. If not, a sort is saved."""
    has_mends: bool

    @staticmethod
    def of(log: Log) -> Order:
        column, files = sequence_column(log), log.files_of(log.scope or Batches.between(1, sys.maxsize))
        fills_deletes = log.can.fills_deletes
        inherits = bool(column and log.may_have_values(column) and (fills_deletes or log.may_have_nulls(column)))
        has_tombstones = log.can.has_log_positions and any(file.may_have_nulls("_cdc_position") for file in files)
        has_positions = log.can.has_log_positions
        return Order(log.key, column, has_positions, fills_deletes, has_tombstones, inherits, log.may_have_mends)

    @property
    def sequence(self) -> str:
        """SQL for a change's own sequence value. A delete that is filled with zeros or defaults has none."""
        value = sql.name(self.sequence_by) if self.sequence_by else "CAST(NULL AS string)"
        return f"IF(_cdc_op = 'D', NULL, {value})" if self.fills_deletes and self.sequence_by else value

    def with_columns(self, changes: DataFrame) -> DataFrame:
        """Return changes to one key each, with the columns that `window` orders them by."""
        if self.has_mends:  # they have no place in the files' order, and must not disturb it
            of_files = replace(self, has_mends=False)
            placed = of_files.with_columns(changes.where(f"NOT {mends.IS_MEND}"))
            changes = placed.unionByName(changes.where(mends.IS_MEND), allowMissingColumns=True)
            return mends.with_eras(changes, f"PARTITION BY {sql.names(self.key)}", of_files.window(backwards=True))
        if self.has_positions:
            changes = log_order.placed(changes, list(self.key), self.has_tombstones)
        if not self.inherits:
            return changes.selectExpr("*", f"{self.sequence} AS _cdc_sequence")
        before = f"PARTITION BY {sql.names(self.key)}, _cdc_generation ORDER BY {', '.join(self._arrival)}"
        # A full load's time is its transfer time, which says nothing of the source's order.
        greatest = f"max(IF(_cdc_load, NULL, {self.sequence})) OVER ({before} ROWS UNBOUNDED PRECEDING)"
        return changes.selectExpr("*", f"coalesce({self.sequence}, IF(_cdc_load, NULL, {greatest})) AS _cdc_sequence")

    def window(self, backwards: bool = False) -> str:
        """Return the window that holds one key's changes in order. A null sequence comes first."""
        order = ("_cdc_generation", *mends.ORDER * self.has_mends, "NOT _cdc_load", "_cdc_sequence", *self._arrival)
        terms = (f"{term} {'DESC' if backwards else 'ASC'}" for term in order)
        return f"PARTITION BY {sql.names(self.key)} ORDER BY {', '.join(terms)}"

    def ranked(self, changes: DataFrame) -> DataFrame:
        """Return the changes with `_cdc_wins`, which is true for each key's last, and `_cdc_delete`."""
        wins = f"lead(true) OVER ({self.window()}) IS NULL"
        return changes.selectExpr("*", f"{wins} AS _cdc_wins", f"{IS_DELETE} AS _cdc_delete")

    @property
    def _arrival(self) -> tuple[str, ...]:
        return log_order.ORDER if self.has_positions else FILE_ORDER


def sequence_column(log: Log) -> str | None:
    """Return the column that gives the sequence value. A stream's offset is its position; DMS files have none."""
    return log.rules.sequence_by or (None if log.can.has_log_positions or log.can.is_exact else "_cdc_position")


def sequence(log: Log) -> str:
    """Return SQL for a change's own sequence value."""
    return Order.of(log).sequence


def by_key(log: Log, backwards: bool = False) -> str:
    """Return the window that holds one key's changes in order."""
    return Order.of(log).window(backwards)


def has_moves(log: Log) -> bool:
    """Whether a row can take values along to another key."""
    return bool(log.rules.previous_key) or any(op == "I" for op, _ in log.placeholders)


def per_key(log: Log, rows: DataFrame, every_move: bool = False) -> DataFrame:
    """Return log rows as changes to one key each.

    A key change is a delete and an upsert that share a `_cdc_move`. Where the source writes it as two changes, they
    are paired only if the upsert leaves a value out, or with `every_move`.
    """
    if log.rules.previous_key or not (log.can.splits_moves and (every_move or has_moves(log))):
        return split_moves(rows, dict(zip(log.key, log.rules.previous_key, strict=False)), log.columns)
    rows = rows.where(IS_OF_A_KEY)
    half = f"to_json(struct(_cdc_position, {LOGGED_OP} = 'D' AS _cdc_is_old, {sql.names(log.key)}))"
    rows, logged = (
        some.selectExpr("*", f"IF({MAY_BE_HALF}, {half}, NULL) AS _cdc_half") for some in (rows, log.rows())
    )
    logged = logged.where(MAY_BE_HALF)
    inserts = logged.where(f"{LOGGED_OP} != 'D'" if every_move else "_cdc_op = 'I' AND _cdc_unchanged IS NOT NULL")
    moves = _paired(log, logged.join(inserts.select("_cdc_position"), "_cdc_position", "semi"))
    return rows.join(moves, "_cdc_half", "left").drop("_cdc_half")


def split_moves(rows: DataFrame, previous_key: Mapping[str, str], types: Mapping[str, pa.DataType]) -> DataFrame:
    """Return the changes to one key each. An update whose before-image has another key also deletes that key."""
    pairs, rows = previous_key.items(), rows.where(IS_OF_A_KEY)
    if not pairs:
        return rows.selectExpr("*", "CAST(NULL AS string) AS _cdc_move")
    differs = sql.any_of(f"coalesce({sql.name(old)} != {sql.name(new)}, false)" for new, old in pairs)
    move = f"IF(_cdc_op != 'I' AND {differs}, to_json(struct({', '.join(PLACE)})), NULL)"
    rows = rows.selectExpr("*", f"{move} AS _cdc_move")
    old_key = [
        f"coalesce(CAST({sql.name(old)} AS {spark_sql(types[new])}), {sql.name(new)}) AS {sql.name(new)}"
        for new, old in pairs
    ]
    deletes = rows.where("_cdc_move IS NOT NULL").selectExpr(
        f"* EXCEPT (_cdc_op, _cdc_erased_op, {sql.names(previous_key)})",
        *("'D' AS _cdc_op", "nvl2(_cdc_erased_op, 'D', NULL) AS _cdc_erased_op", *old_key),
    )
    # A delete that names two keys moves nothing, and its own half must not pass for the old key's.
    own = rows.selectExpr("* EXCEPT (_cdc_move)", "IF(_cdc_op = 'D', NULL, _cdc_move) AS _cdc_move")
    return own.unionByName(deletes)


def sequenced(log: Log, rows: DataFrame, keys: DataFrame | None = None, every_move: bool = False) -> DataFrame:
    """Return the changes to `keys`, or to all keys, with the columns that `by_key` orders them by."""
    changes = per_key(log, rows, every_move)
    if keys is not None:
        changes = changes.join(keys, log.key, "semi")
    has_truncates = log.can.truncates and log.may_have_truncates
    if has_truncates:  # a truncate is a delete of every key
        truncates = rows.where("_cdc_op = 'T'").drop(*log.key).selectExpr("*", "CAST(NULL AS string) AS _cdc_move")
        # It reaches earlier generations, which count again once a reload is rolled back, unless they have ended.
        has_ended = "_cdc_replaced_at IS NOT NULL" if "_cdc_replaced_at" in rows.columns else "false"  # in a history
        changed = changes.groupBy(*map(sql.name, log.key)).agg(
            sql.column(changes, "collect_set(_cdc_table) AS _cdc_tables"),
            sql.column(changes, "collect_set(_cdc_generation) AS _cdc_generations"),
            sql.column(changes, f"min(IF({has_ended}, NULL, _cdc_generation)) AS _cdc_since"),
        )
        is_met = "_cdc_since <= _cdc_generation OR array_contains(_cdc_generations, _cdc_generation)"
        deletes = changed.join(truncates.hint("broadcast"), sql.column(changes, is_met))
        deletes = deletes.where(reaches(log, "_cdc_table", "_cdc_tables"))
        changes = changes.unionByName(deletes.drop("_cdc_tables", "_cdc_generations", "_cdc_since"))
    changes = Order.of(log).with_columns(changes)
    if not has_truncates:
        return changes
    # A row can move between partitions, so only the name of its last upsert says where a truncate finds it.
    name = "IF(_cdc_op IN ('I', 'U'), array_compact(array(_cdc_table)), NULL)"
    last = f"coalesce(last({name}, true) OVER ({by_key(log)} ROWS UNBOUNDED PRECEDING), array())"
    is_kept = f"_cdc_op != 'T' OR {reaches(log, '_cdc_table', '_cdc_tables')}"
    return changes.selectExpr("*", f"{last} AS _cdc_tables").where(is_kept).drop("_cdc_tables")


def reaches(log: Log, truncated: str, seen: str) -> str:
    """Return SQL for whether a truncate of one name removes a row that came under an array of others.

    Partitions, or shards, make one table here, and each can be emptied by itself.
    """
    own = sql.text(log.table.id.source_name.lower())
    is_whole = f"{truncated} IS NULL OR lower({truncated}) = {own}"
    is_unnamed = "false" if log.table.source_schema.partitions else f"size({seen}) = 0"
    return f"({is_whole} OR array_contains({seen}, {truncated}) OR {is_unnamed})"


def last_of_each_key(log: Log, changes: DataFrame) -> DataFrame:
    """Return the winner among each key's `sequenced` changes."""
    return Order.of(log).ranked(changes).where("_cdc_wins")


def _paired(log: Log, halves: DataFrame) -> DataFrame:
    """Return the `_cdc_move` of each `_cdc_half` that is of a key change.

    Where a position may be shared, a delete and an insert are one row only if they came in one event, or if they alone
    have the same values. Those leave out timestamps, which an update often sets.
    """
    left_out = {*log.key, *(column for _, column in log.placeholders)}
    compared = [name for name, kind in log.columns.items() if name not in left_out and not pa.types.is_timestamp(kind)]
    values = f"IF(_cdc_erased_op IS NULL, sha2(to_json(struct({sql.names([*compared, '_cdc_position'])})), 256), NULL)"
    ties = f"IF({HAS_OWN_POSITION}, array(_cdc_position), array({values}, to_json(struct({', '.join(PLACE)}))))"
    halves = halves.selectExpr("*", f"explode({ties}) AS _cdc_tie").where("_cdc_tie IS NOT NULL")
    groups = halves.groupBy("_cdc_position", "_cdc_tie").agg(
        sql.column(halves, "sort_array(collect_set(_cdc_half)) AS halves"),
        sql.column(halves, f"count(DISTINCT {LOGGED_OP} = 'D') AS sides"),
    )
    moves = groups.where(f"{HAS_OWN_POSITION} OR size(halves) = 2 AND sides = 2").selectExpr(
        "explode(halves) AS _cdc_half", f"IF({HAS_OWN_POSITION}, _cdc_position, concat_ws('', halves)) AS move"
    )
    return moves.groupBy("_cdc_half").agg(sql.column(moves, "min(move) AS _cdc_move"))
