"""Each change as a whole row: a column that an update left unchanged gets the value it had before."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lakehouse.config import Table
from lakehouse.iceberg import sql
from lakehouse.pipeline.merging import ordering
from lakehouse.pipeline.merging.progress import Batches
from lakehouse.sources.layout import Shape

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def omissions(shape: Shape) -> dict[str, str]:
    """For each column that a change may leave out, SQL that says whether it does."""
    table, found = shape.table, {}
    for column in shape.table_columns:
        ways = [f"_cdc_op = 'U' AND {sql.name(column)} IS NULL"] if column in table.keep_when_null else []
        if table.source.format == "debezium" and column not in table.key:
            names = sql.texts([column, *table.former_names(column)])
            listed = f"arrays_overlap(from_json(_cdc_unchanged, 'array<string>'), array({names}))"
            ways.append(f"_cdc_unchanged IS NOT NULL AND {listed}")
        if ways:
            found[column] = sql.any_of(ways)
    return found


def unknown_flag(shape: Shape, column: str) -> str:
    """The column that is true where the log holds no earlier value, as for a row of an adopted table."""
    return f"_cdc_unknown_{list(shape.columns).index(column)}"


def versions(log: DataFrame, shape: Shape, keys: DataFrame | None = None) -> DataFrame:
    """The changes to `keys`, or to all keys, ready for `ordering.by_key`."""
    table, omitted = shape.table, omissions(shape)
    if not omitted:
        return ordering.sequenced(log, table, keys)
    follows_moves = bool(table.source.previous_key)
    changes = ordering.sequenced(
        log, table, _follow_moves(log, table, keys, forwards=False) if keys and follows_moves else keys
    )
    said = {column: f"_cdc_said_{index}" for index, column in enumerate(omitted)}
    changes = changes.selectExpr(
        "*",
        *(
            f"CASE WHEN {ordering.IS_DELETE} THEN {_said('NULL')} "
            f"WHEN NOT {omitted[column]} THEN {_said(sql.name(column))} "
            f"WHEN _cdc_moved THEN {_said('NULL', pending=True)} END AS {name}"
            for column, name in said.items()
        ),
    )
    if follows_moves:
        changes = _carry_over_moves(changes, table, list(said.values()))
        changes = changes.join(keys, table.key, "semi") if keys else changes
    so_far = f"OVER ({ordering.by_key(table)} ROWS UNBOUNDED PRECEDING)"
    return changes.selectExpr(
        f"* EXCEPT ({sql.names([*said, *said.values()])})",
        *(f"(last({name}, true) {so_far}).value AS {sql.name(column)}" for column, name in said.items()),
        *(f"last({name}, true) {so_far} IS NULL AS {unknown_flag(shape, column)}" for column, name in said.items()),
    )


def winners(log: DataFrame, shape: Shape, keys: DataFrame | None = None) -> DataFrame:
    """One row for each key: its last change, with `_cdc_delete`."""
    return ordering.last_of_each_key(versions(log, shape, keys), shape.table)


def keys_changed_by(log: DataFrame, shape: Shape, batches: Batches) -> DataFrame:
    """The batches' keys, and those to which a row may have carried their values since."""
    table = shape.table
    keys = ordering.per_key(log.where(batches.sql), table).selectExpr(*map(sql.name, table.key))
    return _follow_moves(log, table, keys, forwards=True) if table.source.previous_key and omissions(shape) else keys


def _said(value: str, pending: bool = False) -> str:
    return f"named_struct('value', {value}, 'pending', {str(pending).lower()})"


def _follow_moves(log: DataFrame, table: Table, keys: DataFrame, forwards: bool) -> DataFrame:
    """Add every key that one of these rows has later, or had before."""
    moves = ordering.per_key(log, table).where("_cdc_moved").localCheckpoint()
    old, new = moves.where("_cdc_op = 'D'"), moves.where("_cdc_op != 'D'")
    start, end = (old, new) if forwards else (new, old)
    while True:
        followed = start.join(keys, table.key, "semi").select(*ordering.PLACE)
        reached = end.join(followed, ordering.PLACE, "semi").selectExpr(*map(sql.name, table.key))
        more = reached.join(keys, table.key, "anti").localCheckpoint()
        if more.isEmpty():
            return keys
        keys = keys.unionByName(more).localCheckpoint()


def _carry_over_moves(changes: DataFrame, table: Table, said: list[str]) -> DataFrame:
    """A row that changes its key takes its unchanged values along. Each round follows one link of a chain."""
    earlier = f"OVER ({ordering.by_key(table)} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"
    before = None
    while True:
        changes = changes.localCheckpoint()
        pending = changes.selectExpr(" + ".join(f"count_if({name}.pending)" for name in said)).collect()[0][0]
        if pending in (0, before):
            return changes
        before = pending
        left_behind = (
            changes.selectExpr("*", *(f"last({name}, true) {earlier} AS {name}_old" for name in said))
            .where("_cdc_moved AND _cdc_op = 'D'")
            .select(*ordering.PLACE, *(f"{name}_old" for name in said))
        )
        carried = {name: f"IF({name}.pending, coalesce({name}_old, {_said('NULL')}), {name})" for name in said}
        kept = (f"{carried.get(name, sql.name(name))} AS {sql.name(name)}" for name in changes.columns)
        changes = changes.join(left_behind, ordering.PLACE, "left").selectExpr(*kept)
