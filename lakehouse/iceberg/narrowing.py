"""Conditions on a MERGE's target that leave out rows which no source key can match.

Spark plans MERGE as a shuffle of the whole target. Conditions on the target alone are applied before that shuffle.
Iceberg also uses lists and ranges to skip files and row groups, and to ignore concurrent writes outside them.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.column_types import spark_sql
from lakehouse.iceberg import sql
from lakehouse.iceberg.data_files import ROW_GROUP_ROWS
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import StoredTable

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

MAX_KEYS = 1_000_000
"""A larger source is not narrowed down."""
SMALL_TABLE_ROWS = 200_000
FEW_KEYS = 20_000
FEW_FILES = 100
"""Each file that gets deletes costs a wait, so one task should not have more."""
MAX_LISTED = 200  # Iceberg does not compare a longer list with statistics
MAX_RANGES = 32
MAX_WORDS = 2**17
HASH = "_cdc_hash"
RANGED_TYPES = (pa.types.is_integer, pa.types.is_decimal, pa.types.is_date, pa.types.is_string)
# For a few rows, planning in stages and compiling code take longer than the work.
ONE_TASK = {"spark.sql.adaptive.enabled": "false", "spark.sql.shuffle.partitions": "1"}
INTERPRETED = {"spark.sql.codegen.wholeStage": "false", "spark.sql.codegen.factoryMode": "NO_CODEGEN"}
UNSHUFFLED_WRITE = {"spark.sql.iceberg.distribution-mode": "none"}


def key_columns(key: list[str]) -> list[str]:
    """Return what to select from the source, and collect, for `narrowed`."""
    return [*map(sql.name, key), f"xxhash64({sql.names(key)}) AS {HASH}"]


@contextmanager
def for_few_rows(lake: Lake, rows: int | None) -> Iterator[None]:
    """Run the block's queries in the way that is quickest for this many rows."""
    with lake.settings(ONE_TASK | INTERPRETED if rows is not None and rows <= FEW_KEYS else {}):
        yield


@contextmanager
def narrowed(
    lake: Lake, base: StoredTable, key: list[str], source: DataFrame, keys: pa.Table | None
) -> Iterator[tuple[DataFrame, list[str]]]:
    """Yield the source to merge, and the conditions to merge it on. `keys` has the source's key, or `key_columns`."""
    found = [f"t.{sql.name(column)} = s.{sql.name(column)}" for column in key]
    if keys is None or not len(keys):
        yield source, found
        return
    types = {name.lower(): kind for name, kind in base.columns.items()}
    ranged = [column for column in key if any(is_type(types[column.lower()]) for is_type in RANGED_TYPES)]
    found += [_among(f"t.{sql.name(column)}", types[column.lower()], keys[column]) for column in ranged]
    is_listed = ranged == key and len(key) == 1 and len(keys) <= MAX_LISTED
    is_small = base.total("records") <= SMALL_TABLE_ROWS
    with ExitStack() as scope:
        if not (is_small or is_listed) and len(keys) <= base.total("records") // 4:
            words = min(2 ** (len(keys) // 4).bit_length(), MAX_WORDS)
            word, bits = _word_and_bits(key, words)
            hashes = keys if HASH in keys.column_names else source.selectExpr(key_columns(key)[-1]).toArrow()
            # MERGE resolves no variables. Spark moves a constant column into the conditions, and never stores it.
            variable = scope.enter_context(_variable(source.sparkSession, _bloom_filter(hashes[HASH], words)))
            source = source.selectExpr("*", f"{variable} AS _cdc_keys")
            found.append(f"({bits} & ~s._cdc_keys[{word}]) = 0")
        writes_little = is_small or base.properties.get("write.merge.mode") == "merge-on-read"
        if len(keys) <= FEW_KEYS and writes_little and min(len(keys), base.total("data-files")) <= FEW_FILES:
            scope.enter_context(lake.settings(ONE_TASK | UNSHUFFLED_WRITE | (INTERPRETED if is_small else {})))
        yield source, found


def _among(column: str, kind: pa.DataType, values: pa.ChunkedArray) -> str:
    """Return SQL that is true for each of these values, and for as few others as Iceberg can make use of."""

    def literal(value: object) -> str:
        if isinstance(value, int):
            return f"{value}L" if kind == pa.int64() else str(value)
        return sql.text(value) if isinstance(value, str) else f"CAST({sql.text(value)} AS {spark_sql(kind)})"

    distinct = values.drop_null().unique()
    if pa.types.is_date(kind):  # Python has only the years 1 to 9999
        distinct = distinct.cast(pa.int32())

        def literal(value: object) -> str:
            return f"date_from_unix_date({value})"

    if len(distinct) <= MAX_LISTED:
        return f"{column} IN ({', '.join(map(literal, distinct.to_pylist())) or 'NULL'})"
    if pa.types.is_integer(kind):
        ranges = _clusters(np.sort(distinct.to_numpy()))
    else:
        ranges = [(pc.min(distinct).as_py(), pc.max(distinct).as_py())]
    return sql.any_of(f"{column} >= {literal(low)} AND {column} <= {literal(high)}" for low, high in ranges)


def _clusters(values: np.ndarray) -> list[tuple[int, int]]:
    """Return ranges that hold the sorted values, and leave out the gaps that are wide enough to skip a row group."""
    gaps = np.diff(values.astype(np.float64))
    widest = np.argsort(gaps)[-(MAX_RANGES - 1) :]
    splits = np.sort(widest[gaps[widest] > max(ROW_GROUP_ROWS, 20 * np.median(gaps))])
    return [_rounded_out(int(part[0]), int(part[-1])) for part in np.split(values, splits + 1)]


def _rounded_out(low: int, high: int) -> tuple[int, int]:
    """Widen a range to round numbers. They are part of Spark's generated code, which later batches then reuse."""
    slack = (1 << max(0, (high - low).bit_length() - 5)) - 1
    return low & ~slack, high | slack


def _bloom_filter(hashes: pa.ChunkedArray, words: int) -> list[int]:
    """Return a Bloom filter of the keys, as 64-bit words. Spark's own gives up on a guarded source."""
    digests, filled = hashes.to_numpy(), np.zeros(words, np.int64)
    for shift in (40, 46, 52):
        np.bitwise_or.at(filled, digests & (words - 1), np.left_shift(1, (digests >> shift) & 63))
    return list(filled.tolist())


def _word_and_bits(key: list[str], words: int) -> tuple[str, str]:
    """Return SQL for the word that a target row's key has in the filter, and for the three bits that it sets there."""
    digest = f"xxhash64({', '.join(f't.{sql.name(column)}' for column in key)})"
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
