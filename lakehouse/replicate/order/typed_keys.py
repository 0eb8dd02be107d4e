"""A key that the user typed, as SQL."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from lakehouse.columns.column_types import parse, spell
from lakehouse.errors import ConfigError
from lakehouse.formats import rendering, values
from lakehouse.formats.shape import Settings
from lakehouse.iceberg import casts, sql
from lakehouse.replicate.logs import Log
from lakehouse.replicate.schema.shapes import masks_of

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def literals(log: Log, given: Sequence[str]) -> list[str]:
    """Return SQL for each value of the key. One that is masked is given as the source has it."""
    if not log.key:
        raise ConfigError(f"{log.table.name} has no key, so no row of it can be named.")
    if len(given) != len(log.key):
        raise ConfigError(f"The key of {log.table.name} is ({', '.join(log.key)}). Give --key once for each, in order.")
    masks, found = masks_of(log), []
    for column, text in zip(log.key, given, strict=True):
        kind = parse(log.definition.columns[column].type)
        parsed = values.parse(pa.array([text]), kind, Settings(decimal_mark="."))
        if parsed.faults or parsed.values.null_count:
            raise ConfigError(f"`{text}` is not a {spell(kind)}, as the key column {column} is.")
        value = rendering.as_text(parsed.values)[0].as_py()
        if column in masks.masked:
            kind, value = pa.string(), masks.hashed(value)
        elif pa.types.is_binary(parsed.values.type):
            value = parsed.values[0].as_py()
        found.append(f"X'{value.hex()}'" if isinstance(value, bytes) else casts.literal(value, kind))
    return found


def as_rows(log: Log, *keys: Sequence[str]) -> DataFrame:
    """Return a row for each list of `literals`."""
    rows = ", ".join(f"({', '.join(key)})" for key in keys)
    return log.lake.spark.sql(f"SELECT * FROM VALUES {rows} AS given({sql.names(log.key)})")
