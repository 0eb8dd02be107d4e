"""Fit work to its size: Arrow work runs in Spark's tasks or in place, and a small query runs as one task."""

from __future__ import annotations

import math
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import pyarrow as pa

from lakehouse.columns.column_types import spark_sql
from lakehouse.iceberg import casts, sql
from lakehouse.iceberg.arrow.worker import for_groups, pickled, rows_for_groups
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.spark import package
from lakehouse.iceberg.spark.settings import CORES

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

BYTES_IN_PLACE = 8 * 2**20
"""Less than this is read sooner than Spark starts a task."""
BYTES_PER_TASK = 256 * 2**20
OPENING_COST_BYTES = 64 * 1024
FEW_ROWS = 20_000
# For a few rows, planning in stages and compiling code take longer than the work.
ONE_TASK = {
    "spark.sql.adaptive.enabled": "false",
    "spark.sql.shuffle.partitions": "1",
    "spark.sql.codegen.wholeStage": "false",
    "spark.sql.codegen.factoryMode": "NO_CODEGEN",
}
T = TypeVar("T")
R = TypeVar("R")


def for_few_rows(lake: Lake, rows: int | None) -> AbstractContextManager[None]:
    """Run a block's queries in the way that is quickest for this many rows."""
    return lake.settings(ONE_TASK if rows is not None and rows <= FEW_ROWS else {})


def is_small(sizes: Iterable[int]) -> bool:
    """Whether `run` does the work on files of these sizes in place."""
    return sum(size + OPENING_COST_BYTES for size in sizes) <= BYTES_IN_PLACE


def run(lake: Lake, work: Callable[[list[T]], R], items: Sequence[T], sizes: Sequence[int]) -> list[R]:
    """Share the items out in runs of about equal size, and return the result of `work` for each run, in order.

    The work, the items and the results must be picklable, and need neither the configuration nor PyIceberg.
    """
    if is_small(sizes):
        return [work(list(items))] if items else []
    groups = grouped(items, sizes, BYTES_PER_TASK)
    numbers = lake.spark.range(0, len(groups), 1, len(groups))
    return [result for results in for_partitions(numbers, partial(for_groups, work, groups)) for result in results]


def handed_over(lake: Lake, rows: pa.Table) -> DataFrame:
    """Return rows from the driver as Spark's. Many are kept out of its plan, and their empty columns not sent."""
    if len(rows) <= FEW_ROWS:
        return sql.frame(lake.spark, rows.combine_chunks())
    empty = {field.name: field.type for field in rows.schema if rows[field.name].null_count == len(rows)}
    with lake.settings({"spark.sql.execution.arrow.localRelationThreshold": "0"}):
        frame = sql.frame(lake.spark, rows.drop_columns(list(empty)).combine_chunks())
    return frame.selectExpr("*", *casts.selected({}, empty))


def rows_from(lake: Lake, work: Callable[[T], pa.Table], groups: Sequence[Sequence[T]], schema: pa.Schema) -> DataFrame:
    """Return the rows that `work` gives for each item. Each group is a task."""
    return mapped(lake.spark.range(0, len(groups), 1, len(groups)), partial(rows_for_groups, work, groups), schema)


def mapped(rows: DataFrame, task: Callable[..., Any], schema: pa.Schema) -> DataFrame:
    """Return the batches that `task` makes of each partition's. The workers get this package first."""
    package.ship(rows.sparkSession)
    return rows.mapInArrow(task, ", ".join(f"{sql.name(field.name)} {spark_sql(field.type)}" for field in schema))


def for_partitions(rows: DataFrame, work: Callable[[Iterator[pa.Table]], R]) -> list[R]:
    """Return the result of `work` for the rows of each of Spark's partitions, in order."""
    results = mapped(rows, partial(pickled, work), pa.schema({"result": pa.binary()}))
    return [pickle.loads(result) for (result,) in results.collect()]


def grouped(items: Sequence[T], sizes: Sequence[int], task_bytes: int) -> list[list[T]]:
    """Return runs of consecutive items: one for each core, or more if they would be larger than `task_bytes`."""
    costs = [size + OPENING_COST_BYTES for size in sizes]
    total, before = sum(costs), 0
    count = max(1 if is_small(sizes) else CORES, math.ceil(total / task_bytes))
    groups: dict[int, list[T]] = {}
    for item, cost in zip(items, costs, strict=True):
        groups.setdefault((before + cost // 2) * count // total, []).append(item)
        before += cost
    return list(groups.values())
