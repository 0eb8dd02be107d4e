"""Rows that could not be taken, each with its file, line, raw text and reason."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

from lakehouse.config import Table
from lakehouse.iceberg import sql, writes
from lakehouse.iceberg.lake import Lake
from lakehouse.sources.layout import Shape

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def count(lake: Lake, table: Table) -> int:
    return lake.table(table.quarantine).total("records")  # exact, because the table is copy-on-write


def key_text(values: Sequence[str]) -> str:
    """SQL for a key as quarantine records it: a JSON array, or null where it could not be read."""
    listed = ", ".join(f"string({value})" for value in values)
    return f"IF({sql.all_of(f'{value} IS NOT NULL' for value in values)}, to_json(array({listed})), NULL)"


def put(lake: Lake, shape: Shape, bad: DataFrame, batch: int) -> None:
    """Add the rows. One that is there already, from an attempt that did not finish, is replaced."""
    rows = bad.selectExpr(
        *("_cdc_file AS file", "_cdc_line AS line", "_cdc_raw AS raw", "_cdc_fault AS reason"),
        f"{key_text([sql.name(column) for column in shape.table.key])} AS key",
        "_cdc_layout AS layout",
        "localtimestamp() AS quarantined_at",
    )
    facts = {"action": "quarantine", "batch": batch}
    writes.replace_keys(lake, lake.table(shape.table.quarantine), rows.select("file", "line"), rows, facts)


def is_ahead(lake: Lake, table: Table, last_batch: int) -> bool:
    """Whether an attempt wrote to quarantine and did not reach the raw log."""
    current = lake.table(table.quarantine).current
    return bool(current and int(current.fact("batch") or 0) > last_batch)


def release(lake: Lake, table: Table, files: Collection[str] | None, still_bad: DataFrame | None) -> None:
    """Remove the rows of these files, or of all, that were read again and are bad no longer."""
    stored = lake.table(table.quarantine)
    if not stored.total("records") or (files is not None and not files):
        return
    rows = lake.read(table.quarantine, stored.current_id).select("file", "line")
    if files is not None:
        rows = rows.where(f"file IN ({sql.texts(files)})")
    if still_bad is not None:
        rows = rows.join(still_bad.selectExpr("_cdc_file AS file", "_cdc_line AS line"), ["file", "line"], "anti")
    if not rows.isEmpty():
        writes.replace_keys(lake, stored, rows, None, {"action": "release"})
