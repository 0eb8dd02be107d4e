"""The half of `iceberg/tasks.py` that runs in Spark's Python workers."""

import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import pyarrow as pa

T = TypeVar("T")
R = TypeVar("R")


def pickled(
    work: Callable[[Iterator[pa.Table]], object], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Yield one row, with the result of `work` for a partition's rows."""
    yield pa.record_batch({"result": [pickle.dumps(work(map(pa.table, batches)))]})


def for_groups(work: Callable[[T], R], groups: Sequence[T], numbers: Iterable[pa.Table]) -> list[R]:
    """Return the result of `work` for each group that a partition's rows give the number of."""
    return [work(groups[number]) for rows in numbers for number in rows.column(0).to_pylist()]


def rows_for_groups(
    work: Callable[[T], pa.Table], groups: Sequence[Sequence[T]], numbers: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    """Yield the rows that `work` gives for the items of the same groups."""
    for batch in numbers:
        for number in batch.column(0).to_pylist():
            yield from pa.concat_tables(map(work, groups[number])).combine_chunks().to_batches()
