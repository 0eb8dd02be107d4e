"""Conditions on a MERGE's target that leave out rows which no source key can match.

Spark plans MERGE as a shuffle of the whole target. Conditions on the target alone are applied before that shuffle.
Iceberg also uses the ranges to skip files, and to ignore concurrent writes outside them.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import pyarrow as pa

from lakehouse.column_types import spark_sql
from lakehouse.iceberg import sql
from lakehouse.iceberg.snapshots import StoredTable

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

WORTH_HASHING_ROWS = 200_000
MAX_HASHED_KEYS = 1_000_000
MAX_WORDS = 2**17
RANGED_TYPES = (pa.types.is_integer, pa.types.is_decimal, pa.types.is_date, pa.types.is_string)


def range_aggregates(base: StoredTable, key: list[str]) -> list[str]:
    """What to compute over the source, with the caller's own figures, for `narrowed`."""
    return [
        f"CAST({bound}({sql.name(column)}) AS string) AS {bound}_{index}"
        for index, column in enumerate(key)
        if column in base.columns and any(is_type(base.columns[column]) for is_type in RANGED_TYPES)
        for bound in ("min", "max")
    ] + ["count(*) AS keys"]


@contextmanager
def narrowed(
    base: StoredTable, key: list[str], source: DataFrame, figures: Mapping[str, object]
) -> Iterator[tuple[DataFrame, list[str]]]:
    """The source to merge, and the conditions to merge it on."""
    found = [f"t.{sql.name(column)} = s.{sql.name(column)}" for column in key]
    for index, column in enumerate(key):
        if figures.get(f"min_{index}") is not None:
            bounds = figures[f"min_{index}"], figures[f"max_{index}"]
            kind = base.columns[column]
            bounds = _rounded_out(*(int(str(bound)) for bound in bounds)) if pa.types.is_integer(kind) else bounds
            low, high = (f"CAST({sql.text(bound)} AS {spark_sql(kind)})" for bound in bounds)
            found.append(f"t.{sql.name(column)} >= {low} AND t.{sql.name(column)} <= {high}")
    keys = int(str(figures["keys"]))
    if base.total("records") > WORTH_HASHING_ROWS and 0 < keys <= min(MAX_HASHED_KEYS, base.total("records") // 4):
        words = min(2 ** (keys // 4).bit_length(), MAX_WORDS)
        word, bits = _word_and_bits(key, "t.", words)
        # MERGE resolves no variables. Spark moves a constant column into the conditions, and never stores it.
        with _variable(source.sparkSession, _bloom_filter(key, source, words)) as variable:
            yield source.selectExpr("*", f"{variable} AS _cdc_keys"), [*found, f"({bits} & ~s._cdc_keys[{word}]) = 0"]
    else:
        yield source, found


def _rounded_out(low: int, high: int) -> tuple[int, int]:
    """Widen a range to round numbers. They are part of Spark's generated code, which later batches then reuse."""
    slack = (1 << max(0, (high - low).bit_length() - 5)) - 1
    return low & ~slack, high | slack


def _bloom_filter(key: list[str], source: DataFrame, words: int) -> list[int]:
    """Return a Bloom filter of the source's keys, as 64-bit words. Spark's own gives up on a guarded source."""
    word, bits = _word_and_bits(key, "", words)
    filled = [0] * words
    placed = source.selectExpr(f"{word} AS word", f"{bits} AS bits").toArrow()
    for index, value in zip(placed["word"].to_pylist(), placed["bits"].to_pylist(), strict=True):
        filled[index] |= value
    return filled


def _word_and_bits(key: list[str], prefix: str, words: int) -> tuple[str, str]:
    """Return SQL for a key's word in the filter, and for the three bits that it sets there."""
    digest = f"xxhash64({', '.join(prefix + sql.name(column) for column in key)})"
    bits = " | ".join(f"shiftleft(1L, CAST(shiftright({digest}, {shift}) & 63 AS int))" for shift in (40, 46, 52))
    return f"CAST({digest} & {words - 1} AS int)", f"({bits})"


@contextmanager
def _variable(spark: SparkSession, numbers: list[int]) -> Iterator[str]:
    """Hold the numbers in a session variable. In a literal they are boxed, and slow to plan and to probe."""
    variable = f"system.session.keys_{uuid.uuid4().hex}"
    spark.sql(f"DECLARE {variable} array<bigint>")
    try:
        spark.sql(f"SET VAR {variable} = (SELECT from_json('{json.dumps(numbers)}', 'array<bigint>'))")
        yield variable
    finally:
        spark.sql(f"DROP TEMPORARY VARIABLE {variable}")
