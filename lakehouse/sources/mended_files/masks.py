"""Notice a connector's own masks, which no catalog shows, before a mend replaces them with the source's values."""

from __future__ import annotations

from collections.abc import Collection, Iterable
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


def masked_by_connector(log: Log, of_files: Iterable[DataFrame], read: Changes) -> list[str]:
    """Return the columns that have mostly masks in any of these rows of files, and mostly not in those just read."""
    settled = {*log.definition.privacy.mask, *log.table.columns}
    texts = [name for name in log.table_columns if name not in settled and pa.types.is_string(log.columns[name])]
    if not texts or read.rows is None:
        return []
    with tasks.for_few_rows(log.lake, log.stored.total("records") + sum(report.rows for report in read.reports)):
        suspects = {name for rows in of_files for name, lead in _leads_of_masks(rows, texts).items() if lead > 0}
        theirs = _leads_of_masks(raw_log.as_logged(log, read, read.rows), suspects) if suspects else {}
    return [name for name in texts if theirs.get(name, 0) < 0]


def _leads_of_masks(rows: DataFrame, columns: Collection[str]) -> dict[str, int]:
    """Return how many more masks than other texts each of these columns has, if the rows have it."""
    names, is_mask = [name for name in rows.columns if name in columns], f"RLIKE {sql.text(MASK)}"
    leads = [f"2 * count_if({name} {is_mask}) - count_if(string({name}) != '')" for name in map(sql.name, names)]
    return dict(zip(names, rows.selectExpr(*leads).collect()[0], strict=True)) if names else {}
