"""What both Spark and Arrow must work out from a row of the raw log. Each is stated here, in the two side by side.

Tasks import this, so it needs no configuration.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.columns.column_types import TIMESTAMP
from lakehouse.iceberg import sql
from lakehouse.iceberg.arrow.target import Mask, as_mask

TRANSACTION = ("_cdc_transaction", "_cdc_file")
"""The first of these that has a value divides a batch. So a change without a transaction goes by its file."""


class InBatches(NamedTuple):
    """Whether a change is in a `Batches`, whose fields these are."""

    ranges: Sequence[tuple[int, int]]
    parts: Sequence[tuple[int, Sequence[str]]] = ()

    def as_sql(self) -> str:
        # The ranges stand by themselves, so that Iceberg can skip files by them.
        conditions = [sql.any_of(f"_cdc_batch >= {first} AND _cdc_batch <= {last}" for first, last in self.ranges)]
        at = f"coalesce({', '.join(TRANSACTION)})"
        for number, bounds in self.parts:
            spans = (
                f"{at} >= {sql.text(low)}" + ("" if high is None else f" AND {at} < {sql.text(high)}")
                for low, high in zip_longest(bounds[::2], bounds[1::2])
            )
            conditions.append(f"_cdc_batch != {number} OR {sql.any_of(spans)}")
        return sql.all_of(conditions)

    def evaluate(self, rows: pa.Table) -> Mask:
        batch, is_in = rows["_cdc_batch"].to_numpy(), np.zeros(len(rows), bool)
        for first, last in self.ranges:
            is_in |= (first <= batch) & (batch <= last)
        for number, bounds in self.parts:
            at = pc.coalesce(*rows.select(TRANSACTION).columns)
            passed = sum(as_mask(pc.greater_equal(at, bound)).astype(int) for bound in bounds)
            is_in &= (batch != number) | (passed % 2 == 1)
        return is_in


class Omission(NamedTuple):
    """Whether a change leaves one column out, which then keeps the value that it had."""

    column: str
    by_null: bool
    """Whether a null in an update does."""
    listed_as: Sequence[str]
    """The names under which `_cdc_unchanged` may list it."""

    def as_sql(self) -> str:
        ways = [f"_cdc_unchanged IS NOT NULL AND {lists_unchanged(self.listed_as)}"] if self.listed_as else []
        if self.by_null:
            ways.append(f"_cdc_op = 'U' AND {sql.name(self.column)} IS NULL")
        return sql.any_of(ways)

    def evaluate(self, rows: pa.Table) -> Mask:
        lists = rows["_cdc_unchanged"].drop_null().unique().to_pylist()
        listed = pa.array([one for one in lists if set(json.loads(one)) & set(self.listed_as)], pa.string())
        is_left_out = as_mask(pc.is_in(rows["_cdc_unchanged"], listed))
        if self.by_null:
            is_left_out |= as_mask(pc.and_(pc.equal(rows["_cdc_op"], "U"), rows[self.column].is_null()))
        return is_left_out


class Clock(NamedTuple):
    """When a change was made, in UTC: the first of these columns that has a value."""

    columns: Sequence[str]

    def as_sql(self) -> str:
        return f"coalesce({', '.join(f'CAST({sql.name(name)} AS timestamp_ntz)' for name in self.columns)})"

    def evaluate(self, rows: pa.Table) -> pa.ChunkedArray:
        return pc.coalesce(*(rows[name].cast(TIMESTAMP) for name in self.columns))


def lists_unchanged(names: Sequence[str]) -> str:
    """Return SQL for whether `_cdc_unchanged` lists any of these columns."""
    return f"arrays_overlap(from_json(_cdc_unchanged, 'array<string>'), array({sql.texts(names)}))"


def unknown(place: int) -> str:
    """Return the name of the flag that is true where the log holds no value for the `Omission` at this place."""
    return f"_cdc_unknown_{place}"
