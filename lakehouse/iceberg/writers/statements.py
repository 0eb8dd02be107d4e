"""Alter the rows that match a condition, by Iceberg's own UPDATE and DELETE. Each is run again after a conflict.

A `Writer` is handed rows that were planned on one snapshot, and records a `Commit` with them. These go by whatever rows
the table has by then, and record nothing, so they serve only edits that may be repeated and move no progress.
"""

from collections.abc import Mapping

from lakehouse.config import Backoff
from lakehouse.iceberg import sql
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying


def update(lake: Lake, table: str, values: Mapping[str, str], where: str = "true") -> None:
    """Set these columns. The values and `where` are SQL."""
    assigned = ", ".join(f"{sql.name(column)} = {value}" for column, value in values.items())
    retrying(lake, table, lambda: lake.spark.sql(f"UPDATE {lake.id(table)} SET {assigned} WHERE {where}"))


def delete(lake: Lake, table: str, where: str = "true", policy: Backoff | None = None) -> None:
    retrying(lake, table, lambda: lake.spark.sql(f"DELETE FROM {lake.id(table)} WHERE {where}"), policy)
