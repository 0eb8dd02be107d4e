"""Prove a table against its raw log or a fresh export, and mend what differs."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, NamedTuple

from lakehouse.config import Source, Table
from lakehouse.errors import LakehouseError
from lakehouse.iceberg import sql, writes
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.pipeline import schema
from lakehouse.pipeline.checks import compare
from lakehouse.pipeline.intake import reading
from lakehouse.pipeline.merging import progress, versions
from lakehouse.sources.layout import Shape
from lakehouse.sources.listing import Landing

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class Comparison(NamedTuple):
    stored: StoredTable
    expected: DataFrame
    differences: DataFrame


def verify(lake: Lake, table: Table, against: str | None = None, keys: DataFrame | None = None) -> Comparison:
    """Compare the current snapshot with the batches it stands for, or with the export at `against`."""
    shape, stored = schema.prepare(lake, table), lake.table(table.name)
    log = _export(lake, shape, against) if against else lake.read(table.raw_log).where(progress.of(stored).live.sql)
    expected = versions.winners(log, shape, keys).where("NOT _cdc_delete")
    actual = lake.read(table.name, stored.current_id).where("true" if stored.current else "false")
    actual = actual.join(keys, table.key, "semi") if keys else actual
    unknown = {column: versions.unknown_flag(shape, column) for column in versions.omissions(shape)}
    columns = [column for column in shape.table_columns if column not in table.key]
    found = compare.differences(expected, actual, table.key, columns, excused=unknown).localCheckpoint()
    return Comparison(stored, expected.selectExpr(*map(sql.name, shape.table_columns)), found)


def repair(lake: Lake, table: Table, against: str | None = None, keys: DataFrame | None = None) -> None:
    def attempt() -> None:
        stored, expected, differences = verify(lake, table, against, keys)
        if not differences.isEmpty():
            wrong = differences.selectExpr(*map(sql.name, table.key))
            writes.replace_keys(lake, stored, wrong, expected.join(wrong, table.key, "semi"), {"action": "repair"})

    retrying(lake, table.name, attempt)


def _export(lake: Lake, shape: Shape, path: str) -> DataFrame:
    """The export's rows as if they were the raw log. It proves nothing unless every one of them can be read."""
    folder, name = os.path.split(os.path.abspath(path)) if os.path.isfile(path) else (path, None)
    landing = Landing(lake.config, Source.model_validate({"path": folder}))
    sniffed = reading.sniff(landing, [file for file in landing.files if name in (None, file.path)], shape)
    batch = reading.read_carefully(lake, shape, sniffed)
    held = batch.held | {one.file.path: one.held_because for one in sniffed if one.held_because}
    if batch.bad_rows and (bad := batch.rows.where("_cdc_fault IS NOT NULL").first()):
        held[bad["_cdc_file"]] = f"line {bad['_cdc_line']}: {bad['_cdc_fault']}"
    if held:
        raise LakehouseError(f"Cannot use the export in {path}: {min(held)}: {held[min(held)]}.")
    if not batch.parts:
        raise LakehouseError(f"There are no rows in {path}. Give the folder or prefix of a full export.")
    rows = batch.rows.selectExpr("*", "0L AS _cdc_batch")
    erased = lake.read(shape.table.raw_log).where("_cdc_op = 'E'")
    return rows.join(erased, shape.table.key, "anti")
