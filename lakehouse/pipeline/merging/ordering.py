"""The order of changes. For one key, the last change in this order wins:

1. Full-load rows come before the rows of any other file.
2. Then the sequence value. A change without one takes the greatest among its key's changes before it in file order.
3. Then the file's base name, its path, and the row's place in the file.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from lakehouse.config import Table
from lakehouse.iceberg import sql

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

FILE_ORDER = ("substring_index(_cdc_file, '/', -1)", "_cdc_file", "_cdc_line")
PLACE = ["_cdc_batch", "_cdc_file", "_cdc_line"]  # identifies a row of the log
IS_DELETE = "_cdc_op IN ('D', 'T', 'E')"


def sequence(table: Table) -> str:
    """SQL for a change's own sequence value. Debezium and streams bring a position; DMS files have none."""
    return sql.name(table.sequence_by or "_cdc_position")


def by_key(table: Table, backwards: bool = False) -> str:
    """The window that holds one key's changes in order. A null sequence comes first."""
    terms = (f"{term} {'DESC' if backwards else 'ASC'}" for term in ("NOT _cdc_load", "_cdc_sequence", *FILE_ORDER))
    return f"PARTITION BY {sql.names(table.key)} ORDER BY {', '.join(terms)}"


def per_key(log: DataFrame, table: Table) -> DataFrame:
    """Log rows as changes to one key each. A key change is a delete and an upsert at the same position."""
    log = log.where("_cdc_op != 'T'")
    if not table.source.previous_key:
        return log.selectExpr("*", "false AS _cdc_moved")
    pairs = [(sql.name(new), sql.name(old)) for new, old in zip(table.key, table.source.previous_key, strict=True)]
    moved = f"_cdc_op IN ('U', 'E') AND {sql.any_of(f'coalesce({old} != {new}, false)' for new, old in pairs)}"
    log = log.selectExpr("*", f"{moved} AS _cdc_moved")
    old_keys = [
        f"coalesce(CAST({old} AS {dict(log.dtypes)[k]}), {new}) AS {new}"
        for k, (new, old) in zip(table.key, pairs, strict=True)
    ]
    deletes = log.where("_cdc_moved").selectExpr(
        f"* EXCEPT (_cdc_op, {sql.names(table.key)})", "'D' AS _cdc_op", *old_keys
    )
    return log.unionByName(deletes)


def sequenced(log: DataFrame, table: Table, keys: DataFrame | None = None, inherits: bool = True) -> DataFrame:
    """The changes to `keys`, or to all keys, each with the `_cdc_sequence` that `by_key` orders them by.

    Where all have a sequence value, or none has, nothing `inherits` one, which saves a sort.
    """
    changes = per_key(log, table)
    if keys is not None:
        changes = changes.join(keys, table.key, "semi")
    if table.source.format == "debezium":  # a truncate is a delete of every key
        truncates = log.where("_cdc_op = 'T'").drop(*table.key).selectExpr("*", "false AS _cdc_moved")
        changed = changes.selectExpr(*map(sql.name, table.key)).distinct()
        changes = changes.unionByName(changed.crossJoin(truncates.hint("broadcast")))
    before = f"PARTITION BY {sql.names(table.key)} ORDER BY {', '.join(FILE_ORDER)} ROWS UNBOUNDED PRECEDING"
    # A full load's time is its transfer time, which says nothing of the source's order.
    inherited = (
        f"IF(_cdc_load, NULL, max(IF(_cdc_load, NULL, {sequence(table)})) OVER ({before}))" if inherits else "NULL"
    )
    return changes.selectExpr("*", f"coalesce({sequence(table)}, {inherited}) AS _cdc_sequence")


def last_of_each_key(changes: DataFrame, table: Table) -> DataFrame:
    ranked = changes.selectExpr(
        "*", f"lead(true) OVER ({by_key(table)}) IS NULL AS _cdc_wins", f"{IS_DELETE} AS _cdc_delete"
    )
    return ranked.where("_cdc_wins")
