"""Whether a file or a row group may hold any of some keys, going by its columns' least and greatest values.

Values are compared as Iceberg orders them: text by its bytes, and dates and times as counts since 1970.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa

FIELD_ID = b"PARQUET:field_id"
MAX_LISTED = 10_000
Bounds = Mapping[int, tuple[Any, Any]]
"""By field id. A column that is missing may have any value."""


def field_id(field: pa.Field) -> int | None:
    found = (field.metadata or {}).get(FIELD_ID)
    return None if found is None else int(found)


class KeyRanges(NamedTuple):
    columns: Mapping[int | None, tuple[Sequence[Any], Sequence[Any]]]
    """For each key column's field id, where the sorted ranges begin that hold its values, and where they end."""

    @staticmethod
    def of(keys: pa.Table) -> KeyRanges:
        """Return a range for each value. The columns must have field ids. No bounds say anything of a null."""
        listed = {field_id(f): _sorted(keys[f.name]) for f in keys.schema if not keys[f.name].null_count}
        return KeyRanges({column: (values, values) for column, values in listed.items()})

    def shortened(self) -> KeyRanges:
        """Return one range in place of each long list."""
        return KeyRanges(
            {
                column: (starts[:1], ends[-1:]) if len(starts) > MAX_LISTED else (starts, ends)
                for column, (starts, ends) in self.columns.items()
            }
        )

    def overlap(self, bounds: Bounds) -> bool:
        for column, (least, greatest) in bounds.items():
            if column in self.columns:
                starts, ends = self.columns[column]
                first = bisect_left(ends, least)
                if first == len(ends) or starts[first] > greatest:
                    return False
        return True


def from_footer(raw: Any, kind: pa.DataType) -> Any:
    """Return a bound that a Parquet footer has."""
    if pa.types.is_decimal(kind):
        unscaled = int.from_bytes(raw, "big", signed=True) if isinstance(raw, bytes) else raw
        return Decimal(f"{unscaled}e-{kind.scale}")
    return raw


def as_counts(values: pa.Array) -> pa.Array:
    """Return dates and times as Iceberg stores them, and other values as they are."""
    if pa.types.is_temporal(values.type):
        return values.cast(pa.int32() if pa.types.is_date32(values.type) else pa.int64())
    return values


def _sorted(values: pa.ChunkedArray) -> Any:
    distinct = as_counts(values.unique().sort())
    if pa.types.is_integer(distinct.type):
        return distinct.cast(pa.int64()).to_numpy()
    return list((distinct.cast(pa.binary()) if pa.types.is_string(distinct.type) else distinct).to_pylist())
