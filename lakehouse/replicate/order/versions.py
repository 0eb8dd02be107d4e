"""Each change as a whole row: a column that an update left unchanged gets the value it had before."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from lakehouse.iceberg import sql
from lakehouse.iceberg.spark.connect import materialize
from lakehouse.model import Batches
from lakehouse.replicate.expressions import Clock, Omission, unknown
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order import multiset, ordering
from lakehouse.replicate.order.log_order import FILE_ORDER
from lakehouse.replicate.order.mends import IS_MEND
from lakehouse.replicate.order.ordering import Order

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

IS_OLD_HALF = "_cdc_move IS NOT NULL AND _cdc_op IN ('D', 'S')"


def omissions(log: Log) -> list[Omission]:
    """Return each column that a change may leave out, with how it does."""
    listed, renamed = {column for _, column in log.placeholders} - set(log.key), log.definition.renamed

    def names(column: str) -> list[str]:
        return [column, *(old for old, new in renamed.items() if new == column)] if column in listed else []

    found = (Omission(column, column in log.rules.keep_when_null, names(column)) for column in log.table_columns)
    return [one for one in found if one.by_null or one.listed_as]


def clock(log: Log) -> Clock:
    """Return the columns that may say when a change was made, the best first."""
    own = (log.table.source.timestamp_column or "", log.rules.sequence_by or "")
    kinds = {name: log.columns[name] for name in own if name in log.columns}
    timed = [name for name, kind in kinds.items() if pa.types.is_timestamp(kind) or pa.types.is_date(kind)]
    return Clock(["_cdc_committed_at", *timed, "_cdc_written_at", "_cdc_ingested_at"])


def looks_back(log: Log) -> bool:
    """Whether a key's row can depend on changes before its last."""
    return bool(log.rules.soft_delete or omissions(log))


def unknown_flags(log: Log) -> dict[str, str]:
    """Return, for each such column, the flag that is true where the log holds no value, as for an adopted row."""
    return {one.column: unknown(index) for index, one in enumerate(omissions(log))}


def versions(log: Log, rows: DataFrame, keys: DataFrame | None = None) -> DataFrame:
    """Return the changes to `keys`, or to all keys, as whole rows, ready for `ordering.by_key`."""
    omitted, order = {one.column: one.as_sql() for one in omissions(log)}, Order.of(log)
    if not (omitted and ordering.has_moves(log)):
        return filled(order, ordering.sequenced(log, rows, keys), omitted)
    sources = None if keys is None else follow_moves(log, rows, keys, forwards=False)
    changes = filled(order, ordering.sequenced(log, rows, sources), omitted, follows_moves=True)
    return changes if keys is None else changes.join(keys, log.key, "semi")


def filled(order: Order, changes: DataFrame, omitted: Mapping[str, str], follows_moves: bool = False) -> DataFrame:
    """Return the changes with the last value in each column that they leave out, and with its `unknown_flags`."""
    if not omitted:
        return changes
    settings = {column: f"_cdc_setting_{index}" for index, column in enumerate(omitted)}
    changes = changes.selectExpr(
        "*",
        *(
            # A mend's delete may anticipate a key change, which must still find the values to take along.
            f"CASE WHEN {ordering.IS_DELETE} THEN IF({IS_MEND} AND _cdc_op = 'D', NULL, {_setting('NULL')}) "
            f"WHEN NOT {omitted[column]} THEN {_setting(sql.name(column))} "
            f"WHEN _cdc_move IS NOT NULL THEN {_setting('NULL', is_pending=True)} END AS {name}"
            for column, name in settings.items()
        ),
    )
    if follows_moves:
        changes = _carry_over_moves(order, changes, list(settings.values()))
    so_far = f"OVER ({order.window()} ROWS UNBOUNDED PRECEDING)"
    return changes.selectExpr(
        f"* EXCEPT ({sql.names([*settings, *settings.values()])})",
        *(f"(last({name}, true) {so_far}).value AS {sql.name(column)}" for column, name in settings.items()),
        *(f"last({name}, true) {so_far} IS NULL AS {unknown(i)}" for i, name in enumerate(settings.values())),
    )


def softened(order: Order, changes: DataFrame, values: Sequence[str], flag: str | None) -> DataFrame:
    """With a `flag`, turn each delete of a row that the log knows into an update that marks it and keeps its values."""
    if not flag:
        return changes
    row = f"IF({ordering.IS_DELETE}, NULL, struct({sql.names([*order.key, *values])}))"
    changes = changes.selectExpr(
        "*", f"last({row}, true) OVER ({order.window()} ROWS UNBOUNDED PRECEDING) AS _cdc_last"
    )
    return changes.selectExpr(
        f"* EXCEPT ({sql.names([*values, '_cdc_op', '_cdc_last'])})",
        *(f"_cdc_last.{sql.name(column)} AS {sql.name(column)}" for column in values),
        f"{ordering.IS_DELETE} AS {sql.name(flag)}",
        # A truncate on a snapshot's first line must still sort before that line's row.
        "IF(_cdc_op IN ('D', 'T') AND _cdc_last IS NOT NULL, 'S', _cdc_op) AS _cdc_op",
    )


def with_validity(order: Order, changes: DataFrame, moment: str) -> DataFrame:
    """Return the changes with when each was its key's latest, and with `_cdc_is_first` among them.

    `moment` is SQL for when it was made. No version starts after its successor, though a full load's time may say so.
    """
    later = order.window(backwards=True)
    return changes.selectExpr(
        "*",
        f"min({moment}) OVER ({later} ROWS UNBOUNDED PRECEDING) AS _cdc_valid_from",
        f"min({moment}) OVER ({later} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS _cdc_valid_to",
        f"lead(true) OVER ({later}) IS NULL AS _cdc_is_first",
    )


def winners(log: Log, rows: DataFrame, keys: DataFrame | None = None) -> DataFrame:
    """Return one row for each key: its last change, with `_cdc_delete` and every column of the table."""
    values = [column for column in log.table_columns if column not in log.key]
    changes = softened(Order.of(log), versions(log, rows, keys), values, log.rules.soft_delete)
    return with_sync_time(log, ordering.last_of_each_key(log, changes))


def live_rows(log: Log, rows: DataFrame) -> DataFrame:
    """Return those of the table's rows that are not marked as deleted."""
    return rows.where(f"NOT {sql.name(log.rules.soft_delete)} <=> true") if log.rules.soft_delete else rows


def table_rows(log: Log, rows: DataFrame, keys: DataFrame | None = None) -> DataFrame:
    """Return the rows that these changes add up to."""
    if not log.key:
        return with_sync_time(log, multiset.rows_left(log, rows))
    return winners(log, rows, keys).where("NOT _cdc_delete")


def with_sync_time(log: Log, rows: DataFrame) -> DataFrame:
    synced_at = log.rules.synced_at
    return rows.selectExpr("*", f"_cdc_ingested_at AS {sql.name(synced_at)}") if synced_at else rows


def with_kept_values(
    log: Log, rows: DataFrame, present: DataFrame, kept: Mapping[str, str | None]
) -> tuple[DataFrame, dict[str, str]]:
    """Join in what the table's `present` rows have in the `kept` columns. Also returns SQL for each such value.

    A column with one of the `unknown_flags` keeps its value only where that is true.
    """
    own = {name: f"_cdc_own_{index}" for index, name in enumerate(kept)}
    present = present.selectExpr(*map(sql.name, log.key), *(f"{sql.name(name)} AS {own[name]}" for name in kept))
    values = {name: f"IF({flag}, {own[name]}, {sql.name(name)})" if flag else own[name] for name, flag in kept.items()}
    return rows.join(present.dropDuplicates(log.key), log.key, "left"), values


def keys_changed_by(log: Log, batches: Batches) -> DataFrame:
    """Return the batches' keys, and those to which a row may have carried their values since."""
    keys = ordering.per_key(log, log.rows(batches)).selectExpr(*map(sql.name, log.key))
    return follow_moves(log, log.rows(), keys, forwards=True) if ordering.has_moves(log) and omissions(log) else keys


def follow_moves(log: Log, rows: DataFrame, keys: DataFrame, forwards: bool) -> DataFrame:
    """Return the keys with every key that one of their rows has later, or had before."""
    halves = ordering.per_key(log, rows).where("_cdc_move IS NOT NULL")
    halves = materialize(halves.selectExpr(*map(sql.name, log.key), "_cdc_move", "_cdc_op"))
    old, new = halves.where("_cdc_op = 'D'"), halves.where("_cdc_op != 'D'")
    start, end = (old, new) if forwards else (new, old)
    while True:
        followed = start.join(keys, log.key, "semi").select("_cdc_move")
        reached = end.join(followed, "_cdc_move", "semi").selectExpr(*map(sql.name, log.key))
        more = materialize(reached.join(keys, log.key, "anti"))
        if more.isEmpty():
            return keys
        keys = materialize(keys.unionByName(more))


def _setting(value: str, is_pending: bool = False) -> str:
    """Return SQL for what a change sets a column to. A pending value is still to be fetched from the row's old key."""
    return f"named_struct('value', {value}, 'pending', {str(is_pending).lower()})"


def _carry_over_moves(order: Order, changes: DataFrame, settings: list[str]) -> DataFrame:
    """Let a row that changes its key take its unchanged values along. Each round follows one link of a chain.

    With a join, Spark would square its estimate of their size in each round, and a long chain would never end.
    """
    earlier = f"OVER ({order.window()} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"
    alike = f"_cdc_generation, _cdc_move, IF(_cdc_move IS NULL, xxhash64({sql.names(order.key)}), 0)"
    of_move = f"OVER (PARTITION BY {alike} ORDER BY IF({IS_OLD_HALF}, 0, 1), {', '.join(FILE_ORDER)})"
    left_behind = (f"IF({IS_OLD_HALF}, last({name}, true) {earlier}, NULL) AS {name}_old" for name in settings)
    carried = {
        name: f"IF({name}.pending, coalesce(first({name}_old) {of_move}, {_setting('NULL')}), {name})"
        for name in settings
    }
    steps = (
        ["*", *left_behind],
        [f"{carried.get(name, sql.name(name))} AS {sql.name(name)}" for name in changes.columns],
    )
    before = None
    while True:
        changes = materialize(changes)
        pending = changes.selectExpr(" + ".join(f"count_if({name}.pending)" for name in settings)).collect()[0][0]
        if pending in (0, before):
            return changes
        before, changes = pending, changes.selectExpr(*steps[0]).selectExpr(*steps[1])
