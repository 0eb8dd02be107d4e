"""Prove a table against its raw log or a fresh export, and mend what differs. Reports are compared the same way."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from lakehouse.config import Table
from lakehouse.errors import LakehouseError
from lakehouse.iceberg import casts, sql, writers
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.iceberg.spark.connect import materialize
from lakehouse.model import Batches, Commit
from lakehouse.replicate import logs
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order import key_counts, multiset, ordering, versions
from lakehouse.replicate.plan import is_redefined
from lakehouse.replicate.state import table_progress

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

MAX_BROADCAST_KEYS = 1_000_000
Against = Callable[[Log], "DataFrame"]
"""Gives the rows that the source holds now."""


class Comparison(NamedTuple):
    log: Log
    stored: StoredTable
    expected: DataFrame
    differences: DataFrame


def verify(lake: Lake, table: Table, against: Against | None = None, keys: DataFrame | None = None) -> Comparison:
    """Compare the current snapshot with the batches it stands for, or with what `against` gives."""
    stored, log = lake.table(table.name, "table"), logs.load(lake, table)
    done = table_progress.of(stored)
    if is_redefined(log, stored, done):
        raise LakehouseError(f"{table.name} has yet to follow its new definition. Run `lakehouse sync {table.name}`.")
    actual = lake.read(table.name, stored.current_id).where("true" if stored.current else "false")
    actual = actual if keys is None else actual.join(keys, log.key, "semi")
    if against:
        expected, columns = against(log), log.table_columns
        excused = {}
        if log.rules.soft_delete:
            actual = actual.where(f"NOT {sql.name(log.rules.soft_delete)}")
    else:
        expected, columns = versions.table_rows(log, log.rows(done.live), keys), list(log.table_types)
        excused = versions.unknown_flags(log) if log.key else {}
    found = differences_of(log, expected, actual, columns, excused, as_documents=bool(against))
    if not against and keys is None and _hashes_agree(log.limited_to(done.live), actual):
        return Comparison(log, stored, expected, found.limit(0))
    return Comparison(log, stored, expected, materialize(found))


def differences_of(
    log: Log,
    expected: DataFrame,
    actual: DataFrame,
    columns: Sequence[str],
    excused: Mapping[str, str] | None = None,
    as_documents: bool = False,
) -> DataFrame:
    """Return the `differences_between` two sets of the table's rows, whether or not it has a key."""
    types = {name: log.table_types[name] for name in columns}
    if log.key:
        return differences_between(expected, actual, log.key, types, excused=excused, as_documents=as_documents)
    return differences_between(_numbered(log, expected), _numbered(log, actual), ["_cdc_copy"], types)


def counts_of(differences: DataFrame) -> dict[str, int]:
    """Return how many there are of each kind."""
    return {row[0]: row[1] for row in sorted(differences.groupBy("_cdc_kind").count().collect())}


def listed(lake: Lake, differences: Mapping[str, DataFrame]) -> DataFrame:
    """Return those of several tables, which are by name, as one list."""
    rows = lake.spark.sql("SELECT '' AS `table`, '' AS kind, '' AS expected, '' AS actual WHERE false")
    for name, found in differences.items():
        rows = rows.union(found.selectExpr(sql.text(name), "_cdc_kind", "_cdc_expected", "_cdc_actual"))
    return rows


def repair(lake: Lake, table: Table, against: Against | None = None, keys: DataFrame | None = None) -> None:
    """Rewrite the rows that differ, in one commit. What the log or the export says nothing of stays as it is."""

    def attempt() -> None:
        log, stored, expected, differences = verify(lake, table, against, keys)
        if differences.isEmpty():
            return
        given = {name.lower() for name in expected.columns}
        values = {name: sql.name(name) if name.lower() in given else "NULL" for name in stored.columns}
        if log.rules.soft_delete and against:
            values[log.rules.soft_delete] = "false"
        if not log.key:
            rows = expected.selectExpr(*(f"{value} AS {sql.name(name)}" for name, value in values.items()))
            writers.replace(lake, stored, rows, Commit(action="repair"))
            return
        wrong = differences.selectExpr(*map(sql.name, log.key))
        flags = {name: flag for name, flag in versions.unknown_flags(log).items() if flag in expected.columns}
        kept = {name: flags.get(name) for name, value in values.items() if value == "NULL" or name in flags}
        rows, own = versions.with_kept_values(log, expected.join(wrong, log.key, "semi"), lake.read(table.name), kept)
        values |= own
        rows = rows.selectExpr(*(f"{value} AS {sql.name(name)}" for name, value in values.items()))
        writers.replace(lake, stored, rows, Commit(action="repair"), keys=wrong)

    retrying(lake, table.name, attempt)


def _hashes_agree(log: Log, actual: DataFrame) -> bool:
    """Whether the rows have the sum of hashes that the log's have. That spares sorting and joining their values."""
    whole, row_hash = replace(log, scope=None), f"{_hash(log.table_types)} AS _cdc_hash"
    if log.key and (versions.looks_back(whole) or ordering.has_moves(whole)):
        parts = [versions.table_rows(whole, log.rows()).selectExpr(row_hash)]
    else:  # each row is one change as it stands
        changes = versions.with_sync_time(log, log.rows()).selectExpr("*", row_hash)
        parts = _rows_in_parts(log, changes.drop(*filter(None, [log.rules.synced_at])), actual)
    rows = actual.selectExpr(row_hash, "-1 AS sign")
    for part in parts:
        rows = rows.union(part.selectExpr("_cdc_hash", "1"))
    terms = ("1", "shiftright(_cdc_hash, 32)", "_cdc_hash & 4294967295")  # in halves, so that no sum overflows
    return all(rows.selectExpr(*(f"try_sum(sign * ({term})) <=> 0" for term in terms)).collect()[0])


def _rows_in_parts(log: Log, changes: DataFrame, actual: DataFrame) -> list[DataFrame]:
    """Return the rows that the changes add up to. Those of a load that nothing has changed since are not sorted.

    That takes a load without a repeated key. If the table has none, it could not equal a load that has.
    """
    files = log.files_of(log.scope or Batches())
    loaded = sum(file.rows for file in files if file.has_only("_cdc_load", True))
    has_moves = log.can.splits_moves and ordering.has_moves(log)
    is_plain = not (log.can.has_log_positions or log.may_have_truncates or log.may_have_mends or has_moves)
    is_due = is_plain and sum(file.rows for file in files) - loaded < min(loaded, MAX_BROADCAST_KEYS)
    if not is_due or (log.key and len(set(key_counts.changes_and_keys(log, actual))) > 1):
        return [versions.table_rows(log, changes)]
    key, values = log.key or ["_cdc_values"], {name: log.columns[name] for name in log.table_columns}
    changes = changes.selectExpr("*", f"{_hash(values)} AS _cdc_values")
    # Unlike `!=`, these comparisons are answered from the files' statistics.
    is_later = "_cdc_load IS NULL OR _cdc_load = false OR _cdc_op < 'I' OR _cdc_op > 'I'"
    later, load = changes.where(is_later), changes.where(f"NOT ({is_later})")
    keys = ordering.per_key(log, later).selectExpr(*map(sql.name, key)).hint("broadcast")
    return [load.join(keys, key, "anti"), versions.table_rows(log, later.unionByName(load.join(keys, key, "semi")))]


def _hash(columns: Mapping[str, pa.DataType]) -> str:
    """Return SQL for a row's hash. Spark's alone passes over nulls, the shape of a nested value, and a zero's sign."""
    parts = []
    for name, kind in columns.items():
        value = sql.name(name)
        parts.append(f"{value} IS NULL")
        parts.append(casts.as_text(casts.comparable(value, kind), kind) if pa.types.is_nested(kind) else value)
        parts += [f"{value} <=> 0 AND string({value}) = '0.0'"] if pa.types.is_floating(kind) else []
    return f"xxhash64({', '.join(parts)})"


def _numbered(log: Log, rows: DataFrame) -> DataFrame:
    """Give each row of a table without a key something to be matched by: its values, and which copy of them it is."""
    identity = multiset.identity(log)
    copy = f"{identity} || row_number() OVER (PARTITION BY {identity} ORDER BY 0)"
    return rows.selectExpr(*map(sql.name, log.table_types.keys() & set(rows.columns)), f"{copy} AS _cdc_copy")


def differences_between(
    expected: DataFrame,
    actual: DataFrame,
    key: Sequence[str],
    columns: Mapping[str, pa.DataType],
    tolerance: float = 0,
    excused: Mapping[str, str] | None = None,
    as_documents: bool = False,
) -> DataFrame:
    """Return each key that is `missing`, `extra`, `repeated` or `different`, with both rows as JSON.

    `tolerance` is relative, for floating-point columns. `excused` names, per column, a flag of `expected` that says
    its value is not known. With `as_documents`, two texts that are the same JSON object or array are equal, since a
    database may space one otherwise in its log than in a query.
    """
    shown = dict.fromkeys(name for name in [*key, *columns] if not name.startswith("_cdc_"))
    row = f"to_json(struct({sql.names(shown)}), map('ignoreNullFields', 'false'))"
    partition = f"PARTITION BY {sql.names(key)}" if key else "PARTITION BY 0"
    left = expected.selectExpr("*", "true AS _cdc_there", f"{row} AS _cdc_row").alias("e")
    right = actual.selectExpr("*", f"count(*) OVER ({partition}) AS _cdc_copies", f"{row} AS _cdc_row").alias("a")
    floats = {name for name, kind in expected.dtypes if kind in ("float", "double")} if tolerance else set()

    def same(column: str) -> str:
        e, a = f"e.{sql.name(column)}", f"a.{sql.name(column)}"
        close = [f"coalesce(abs({e} - {a}) <= {tolerance} * greatest(abs({e}), 1), false)"] if column in floats else []
        flag = [f"e.{excused[column]}"] if excused and column in excused else []
        if as_documents and pa.types.is_string(columns[column]):
            documents = (f"to_json(try_parse_json({side}))" for side in (e, a))
            close.append(f"coalesce(left({e}, 1) IN ('{{', '[') AND {' = '.join(documents)}, false)")
        equal = f"{casts.comparable(e, columns[column])} <=> {casts.comparable(a, columns[column])}"
        return sql.any_of([equal, *close, *flag])

    joined = left.join(
        right, sql.column(actual, sql.all_of(f"e.{sql.name(c)} <=> a.{sql.name(c)}" for c in key)), "full"
    )
    return joined.selectExpr(
        *(f"coalesce(e.{sql.name(c)}, a.{sql.name(c)}) AS {sql.name(c)}" for c in key),
        "CASE WHEN a._cdc_copies IS NULL THEN 'missing' WHEN e._cdc_there IS NULL THEN 'extra' "
        "WHEN a._cdc_copies > 1 THEN 'repeated' "
        f"WHEN NOT {sql.all_of(map(same, columns))} THEN 'different' END AS _cdc_kind",
        "e._cdc_row AS _cdc_expected",
        "a._cdc_row AS _cdc_actual",
    ).where("_cdc_kind IS NOT NULL")
