"""Notice a connector's own masks, which no catalog shows, before a mend replaces them with the source's values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from lakehouse.iceberg import sql, tasks
from lakehouse.replicate.ingest import raw_log
from lakehouse.replicate.ingest.reading import Changes
from lakehouse.replicate.logs import Log

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

MASK = r"^((?![0-9]+$)[0-9a-fA-F]{8,}|[^0-9#*]*[#*][^0-9]*)$"
"""A hash, which Debezium cuts to the column's length; its asterisks; or DMS's stand-ins for digits."""


def masked_by_connector(log: Log, read: Changes) -> list[str]:
    """Return the columns that have only masks in the raw log, and mostly other values in the rows that were read."""
    plain = (name for name in log.table_columns if name not in log.definition.privacy.mask)
    texts = [name for name in plain if pa.types.is_string(log.columns[name])]
    if not texts or read.rows is None:
        return []
    with tasks.for_few_rows(log.lake, log.stored.total("records") + sum(report.rows for report in read.reports)):
        logged = _masks_and_others(log.rows(), texts, "[^0-9]")  # a short hash may be all digits
        if not (suspects := [name for name, (masks, others) in logged.items() if masks and not others]):
            return []
        theirs = _masks_and_others(raw_log.as_logged(log, read, read.rows), suspects, ".")
    return [name for name, (masks, others) in theirs.items() if others > masks]


def _masks_and_others(rows: DataFrame, columns: Sequence[str], other: str) -> dict[str, tuple[int, int]]:
    """Count each column's masks, and its other values in which this pattern is found."""
    is_mask, is_other = (f"RLIKE {sql.text(pattern)}" for pattern in (MASK, other))
    counts = (
        f"array(count_if({name} {is_mask}), count_if({name} NOT {is_mask} AND {name} {is_other}))"
        for name in map(sql.name, columns)
    )
    return dict(zip(columns, map(tuple, rows.selectExpr(*counts).collect()[0]), strict=True))
