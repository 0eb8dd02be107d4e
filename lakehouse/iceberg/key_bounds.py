"""Conditions that all of some keys meet. Iceberg skips files by these, and not by a join."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.columns.column_types import spark_sql
from lakehouse.iceberg import casts, sql

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

MAX_LISTED = 200  # Iceberg does not compare a longer list with statistics
RANGED_TYPES = (pa.types.is_integer, pa.types.is_decimal, pa.types.is_date, pa.types.is_string)


def key_bounds(rows: DataFrame, key: Mapping[str, pa.DataType], prefix: str = "") -> str:
    """Return SQL that is true for the keys of these rows, and for few others. `prefix` goes before each name."""
    ranged = [name for name, kind in key.items() if any(is_type(kind) for is_type in RANGED_TYPES)]
    if not ranged:
        return "true"
    keys = rows.selectExpr(*(f"try_cast({sql.name(name)} AS {spark_sql(key[name])})" for name in ranged))
    keys = keys.toDF(*(f"key_{place}" for place in range(len(ranged))))
    found = keys.limit(MAX_LISTED + 1).toArrow()
    if not (is_listed := len(found) <= MAX_LISTED):
        ends = (f"array(min({n}), max({n}), IF(bool_or({n} IS NULL), NULL, min({n})))" for n in keys.columns)
        found = [pc.list_flatten(column) for column in keys.selectExpr(*ends).toArrow().columns]
    columns = zip(ranged, found.columns if is_listed else found, strict=True)
    return sql.all_of(_among(prefix + sql.name(name), values, is_listed) for name, values in columns)


def _among(column: str, values: pa.ChunkedArray, is_listed: bool) -> str:
    """Return SQL that is true for these values, or unless they are listed, for all between them."""
    distinct, kind = values.drop_null().unique().sort(), values.type
    if pa.types.is_date(kind):  # Python has only the years 1 to 9999
        literals = [f"date_from_unix_date({days})" for days in distinct.cast(pa.int32()).to_pylist()]
    else:
        literals = [casts.literal(value, kind) for value in distinct.to_pylist()]
    conditions = [f"{column} IS NULL"] if values.null_count or not literals else []
    if literals and is_listed:
        conditions.append(f"{column} IN ({', '.join(literals)})")
    elif literals:
        conditions.append(f"{column} >= {literals[0]} AND {column} <= {literals[-1]}")
    return sql.any_of(conditions)
