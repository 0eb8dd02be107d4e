"""The rows that were removed and added between two snapshots of any Iceberg table.

The driver reads a few changed rows straight from their files. Where it cannot, Spark compares the whole snapshots.
Rows have the columns of the later snapshot. None stands for the empty table before the first one.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING

import pyarrow as pa
from pyiceberg.schema import Schema
from pyiceberg.transforms import IdentityTransform
from pyiceberg.types import NestedField

from lakehouse import column_types
from lakehouse.iceberg import casts, row_changes_parquet, sql
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.row_changes_files import Files, NeedsSparkError
from lakehouse.iceberg.row_changes_parquet import SIGN, Column
from lakehouse.iceberg.snapshots import Snapshot, StoredTable, arrow_type

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

COPIES = "_cdc_copies"


def net_changes(lake: Lake, stored: StoredTable, before: int | None, after: int | None) -> DataFrame:
    """Return each row of which the snapshots have different numbers. COPIES says how many more the later one has."""
    few = few_changes(stored, before, after)
    signed = _both_snapshots(lake, stored, before, after) if isinstance(few, str) else as_frame(lake, few)
    keys, values = [], []
    for index, (name, kind) in enumerate(columns_at(stored, after).items()):
        column = sql.name(name)
        comparable = casts.comparable(column, kind)
        keys.append(column if comparable == column else f"{comparable} AS _cdc_compared_{index}")
        if comparable != column:
            values.append(f"first({column}) AS {column}")
    grouped = signed.groupBy(*(sql.column(signed, key) for key in keys))
    counted = grouped.agg(*(sql.column(signed, value) for value in [*values, f"sum({SIGN}) AS {COPIES}"]))
    return counted.where(f"{COPIES} != 0").selectExpr(*map(sql.name, columns_at(stored, after)), COPIES)


def few_changes(
    stored: StoredTable, before: int | None, after: int | None, names: Collection[str] | None = None
) -> pa.Table | str:
    """Return the rows that came, with a SIGN of 1, and those that went, with -1. Or say why that takes Spark.

    A row that was only copied, or that came and went again, is there with both signs. `names` picks columns.
    """
    if expired := [one for one in (before, after) if one and one not in stored.snapshots]:
        return f"snapshot {expired[0]} has expired"
    try:
        columns = _columns(stored, after, names)
        earlier = _earlier_fields(stored, before, after)
        # Going back, a column that is new to the earlier snapshot was dropped, and old files still have its values.
        order = [stored.snapshots[one].sequence_number if one else 0 for one in (before, after)]
        for column in columns:
            was = earlier.get(column.field.name)
            if not (_reads_as(was, column.field) if was else order[0] <= order[1]):
                return f"the column {column.field.name} was dropped or replaced, or changed its type"
        files = Files(stored)
        return row_changes_parquet.read(files, files.changed(before, after), columns)
    except NeedsSparkError as reason:
        return str(reason)


def added_rows(lake: Lake, stored: StoredTable, snapshot: Snapshot) -> DataFrame:
    """Return the rows that one snapshot wrote. It may be on a branch, and `stored` must have been loaded after it."""
    files = Files(stored)
    try:
        rows = row_changes_parquet.read(files, files.added(snapshot.id), _columns(stored, snapshot.id))
        return as_frame(lake, rows).drop(SIGN)
    except NeedsSparkError:
        paths = sql.values({"path": "string"}, [[file.path] for file in files.written_by(snapshot.id)])
        return lake.spark.sql(
            f"SELECT * FROM {lake.id(stored.name)} VERSION AS OF {snapshot.id} WHERE _file IN ({paths})"
        )


def as_frame(lake: Lake, rows: pa.Table) -> DataFrame:
    """Hand Spark rows from the driver. A timestamp without a zone stays one."""
    spark = lake.spark  # first, so that `open_session` begins PySpark's import
    from pyspark.sql.pandas.types import from_arrow_schema

    return spark.createDataFrame(rows, from_arrow_schema(rows.schema, prefer_timestamp_ntz=True))


def columns_at(stored: StoredTable, snapshot_id: int | None) -> dict[str, pa.DataType]:
    """Return the columns that a query on that snapshot has."""
    return {field.name: arrow_type(field.field_type) for field in schema_at(stored, snapshot_id).fields}


def schema_at(stored: StoredTable, snapshot_id: int | None) -> Schema:
    schema_id = stored.snapshots[snapshot_id].schema_id if snapshot_id else None
    return stored.iceberg.schema() if schema_id is None else stored.iceberg.schemas()[schema_id]


def _columns(stored: StoredTable, snapshot_id: int | None, names: Collection[str] | None = None) -> list[Column]:
    if stored.iceberg.metadata.format_version > 2:
        raise NeedsSparkError("the table's format is newer than Iceberg v2")
    partitions = (field for spec in stored.iceberg.specs().values() for field in spec.fields)
    in_manifests = {field.source_id for field in partitions if isinstance(field.transform, IdentityTransform)}
    columns = [
        Column(field, arrow_type(field.field_type), field.field_id not in in_manifests)
        for field in schema_at(stored, snapshot_id).fields
        if names is None or field.name in names
    ]
    if odd := [column.field.name for column in columns if column_types.stored(column.kind) != column.kind]:
        raise NeedsSparkError(f"Spark gives the column {odd[0]} another type than its files have")
    return columns


def _earlier_fields(stored: StoredTable, before: int | None, after: int | None) -> Mapping[str, NestedField]:
    """Return what each later column was in the earlier snapshot: itself under any name, or a namesake that has gone."""
    if before is None:
        return {}
    earlier, later = schema_at(stored, before).fields, schema_at(stored, after).fields
    by_id, kept = {field.field_id: field for field in earlier}, {field.field_id for field in later}
    gone = {field.name: field for field in earlier if field.field_id not in kept}
    return {field.name: was for field in later if (was := by_id.get(field.field_id) or gone.get(field.name))}


def _reads_as(was: NestedField, now: NestedField) -> bool:
    """Whether a row that nobody rewrote has the same value in both."""
    old, new = arrow_type(was.field_type), arrow_type(now.field_type)
    is_widened = was.field_type.is_primitive and column_types.widens(old, new)
    return was.field_id == now.field_id and (was.field_type == now.field_type or is_widened)


def _both_snapshots(lake: Lake, stored: StoredTable, before: int | None, after: int | None) -> DataFrame:
    later = lake.read(stored.name, after).where("true" if after else "false").selectExpr("*", f"1 AS {SIGN}")
    if before is None:
        return later
    earlier, values = _earlier_fields(stored, before, after), []
    for name, kind in columns_at(stored, after).items():
        value = "NULL"
        if was := earlier.get(name):
            value, old = sql.name(was.name), arrow_type(was.field_type)
            if was.field_type.is_primitive and column_types.widens(old, kind):
                old = kind  # a plain cast, since a float's text is not its value
            value = casts.converted(value, old, kind)
        values.append(f"CAST({value} AS {column_types.spark_sql(kind)}) AS {sql.name(name)}")
    return later.union(lake.read(stored.name, before).selectExpr(*values, f"-1 AS {SIGN}"))
