"""The change feed: net row changes between two snapshots, as inserts, deletes and the two images of each update."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa
from pyiceberg.types import NestedField

from lakehouse.columns import column_types
from lakehouse.errors import ConfigError
from lakehouse.iceberg import casts, sql
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import StoredTable, arrow_type

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

CHANGE_TYPE = "_change_type"
SIGN, COPIES = "_cdc_sign", "_cdc_copies"


def changes(
    lake: Lake,
    stored: StoredTable,
    key: Sequence[str],
    before: int | None,
    after: int | None,
    views: Mapping[int, str] | None = None,
) -> DataFrame:
    """Return what turns the rows of `before` into those of `after`, in the columns of `after` and CHANGE_TYPE.

    A key that lost one row and gained one was updated. All else is deleted or inserted, once for each copy.
    None stands for the empty table before its first snapshot. `views` have the rows of thinned snapshots.
    """
    if CHANGE_TYPE in map(str.lower, stored.types_at(after)):
        raise ConfigError(f"{stored.name} has a column {CHANGE_TYPE}, which the feed adds. Rename it with `renamed`.")
    is_update = "false"
    if key:
        per_key = f"OVER (PARTITION BY {sql.names(key)})"
        is_update = f"sum(abs({COPIES})) {per_key} = 2 AND sum({COPIES}) {per_key} = 0"
    image = f"IF({COPIES} < 0, 'update_preimage', 'update_postimage')"
    kind = f"IF({is_update}, {image}, IF({COPIES} < 0, 'delete', 'insert'))"
    return (
        _net_changes(lake.spark.sql(_signed_rows(lake, stored, before, after, views or {})), stored.types_at(after))
        .selectExpr("*", f"{kind} AS {CHANGE_TYPE}")
        .selectExpr("*", f"explode(sequence(1, abs({COPIES}))) AS _cdc_copy")
        .drop(COPIES, "_cdc_copy")
    )


def in_order(rows: DataFrame, key: Sequence[str]) -> DataFrame:
    """Sort the changes by key, with what goes before what comes, so that they can be applied one by one."""
    comes = f"{CHANGE_TYPE} IN ('insert', 'update_postimage')"
    return rows.orderBy(*(sql.column(rows, one) for one in [*map(sql.name, key), comes]))


def _net_changes(signed: DataFrame, columns: Mapping[str, pa.DataType]) -> DataFrame:
    """Return each row of which the snapshots have different numbers. COPIES says how many more the later one has."""
    keys, values = [], []
    for index, (name, kind) in enumerate(columns.items()):
        column = sql.name(name)
        comparable = casts.comparable(column, kind)
        keys.append(column if comparable == column else f"{comparable} AS _cdc_compared_{index}")
        if comparable != column:
            values.append(f"first({column}) AS {column}")
    grouped = signed.groupBy(*(sql.column(signed, key) for key in keys))
    counted = grouped.agg(*(sql.column(signed, value) for value in [*values, f"sum({SIGN}) AS {COPIES}"]))
    return counted.where(f"{COPIES} != 0").selectExpr(*map(sql.name, columns), COPIES)


def _signed_rows(
    lake: Lake, stored: StoredTable, before: int | None, after: int | None, views: Mapping[int, str]
) -> str:
    """Return a query for rows whose signs add up to the later snapshot less the earlier, in the later one's columns.

    A data file that both snapshots have differs only in its deleted rows. So it gives those, with the opposite sign,
    and Spark never shuffles its live ones. A thinned snapshot has no files, but one of the `views`.
    """
    table, later = lake.id(stored.name), sql.names(stored.types_at(after))
    earlier = ", ".join(_converted(was, now) for was, now in _matched_fields(stored, before, after))
    compares_files = before and after and not views and _files_read_alike(stored, before, after)

    def side(values: str, snapshot: int | None, other: int | None, sign: int) -> str:
        rows = views.get(snapshot, f"{table} VERSION AS OF {snapshot}") if snapshot else f"{table} WHERE false"
        if not compares_files:
            return f"SELECT {values}, {sign} AS {SIGN} FROM {rows}"
        listed = f"{lake.id(stored.name, 'data_files')} VERSION AS OF {other}"
        files = f"SELECT DISTINCT file_path AS _cdc_shared FROM {listed}"
        return (
            f"SELECT /*+ BROADCAST(f) */ {values}, IF(_deleted, {-sign}, {sign}) AS {SIGN} FROM {rows} "
            f"LEFT JOIN ({files}) f ON _file = _cdc_shared WHERE _deleted = (_cdc_shared IS NOT NULL)"
        )

    return " UNION ALL ".join([side(later, after, before, 1), *([side(earlier, before, after, -1)] if before else [])])


def _matched_fields(
    stored: StoredTable, before: int | None, after: int | None
) -> list[tuple[NestedField | None, NestedField]]:
    """Return what each later column was, and is. It was itself under any name, or a namesake that has gone."""
    earlier, later = stored.schema_at(before).fields, stored.schema_at(after).fields
    by_id, kept = {field.field_id: field for field in earlier}, {field.field_id for field in later}
    gone = {field.name: field for field in earlier if field.field_id not in kept}
    return [(by_id.get(field.field_id) or gone.get(field.name), field) for field in later]


def _files_read_alike(stored: StoredTable, before: int, after: int) -> bool:
    """Whether a data file has the same values in both snapshots, and no column hides one of Iceberg's own."""
    if {"_file", "_deleted"} & {name.lower() for one in (before, after) for name in stored.types_at(one)}:
        return False
    # A column that the earlier snapshot lacks is null in its files only if it was added since, and not dropped before.
    is_forwards = stored.snapshots[before].sequence_number <= stored.snapshots[after].sequence_number
    return all(
        was.field_id == now.field_id and _keeps_values(was, now) if was else is_forwards and now.initial_default is None
        for was, now in _matched_fields(stored, before, after)
    )


def _keeps_values(was: NestedField, now: NestedField) -> bool:
    old, new = was.field_type, now.field_type
    return old == new or (old.is_primitive and column_types.widens(arrow_type(old), arrow_type(new)))


def _converted(was: NestedField | None, now: NestedField) -> str:
    """Return SQL for an earlier value in its column's later name and type."""
    value, kind = sql.name(was.name) if was else "NULL", arrow_type(now.field_type)
    if was and not _keeps_values(was, now):  # else a plain cast, since a float's text is not its value
        value = casts.converted(value, arrow_type(was.field_type), kind)
    return f"CAST({value} AS {column_types.spark_sql(kind)}) AS {sql.name(now.name)}"
