"""Commit a batch to the raw log, exactly once, with its bad rows in quarantine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from lakehouse.config.types import spark_type
from lakehouse.iceberg import sql, writes
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.pipeline import schema
from lakehouse.pipeline.intake import ledger as ledgers
from lakehouse.pipeline.intake import quarantine
from lakehouse.pipeline.intake.ledger import Entry, Ledger
from lakehouse.pipeline.intake.reading import Batch, file_columns
from lakehouse.sources.layout import Shape

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

LANDED_BYTES_PER_TASK = 32 * 2**20
# A batch is of one day, so its rows need neither a sort nor a search for their partition's writer.
ONE_PARTITION = {"fanout-enabled": "false", "use-table-distribution-and-ordering": "false"}


@dataclass(frozen=True)
class Taken:
    files: int = 0
    rows: int = 0
    quarantined: int = 0
    retries: int = 0
    lag_seconds: float = 0
    """How long the oldest of the files had been waiting."""

    def __add__(self, other: Taken) -> Taken:
        return Taken(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))


def commit(
    lake: Lake, ledger: Ledger, batch: Batch, entries: Sequence[Entry], landed_bytes: int = 0, reload: bool = False
) -> Taken:
    """Write the batch under the next number. If another run used that number first, this is a conflict."""
    table = batch.shape.table
    number = ledger.last_batch + 1
    generation = number if reload else ledger.generation
    entries = [entry._replace(generation=generation) for entry in entries]
    if not batch.parts:
        ledgers.index(lake, ledger, table, entries)
        return Taken(files=sum(not entry.held_because for entry in entries))
    shape = batch.shape
    if any(
        name not in ledger.log.columns or spark_type(kind) != spark_type(ledger.log.columns[name])
        for name, kind in shape.columns.items()
    ):
        shape = schema.prepare(lake, table, shape.columns)
    rows = _without_erased(lake, ledger, shape, batch.rows)
    if batch.bad_rows:  # first, so that a crash between the two commits repeats work and loses nothing
        quarantine.put(lake, shape, rows.where("_cdc_fault IS NOT NULL"), number)
        rows = rows.where("_cdc_fault IS NULL")
    entries = [entry if entry.held_because else entry._replace(batch=number) for entry in entries]
    # The batch's own values come after this boundary, so the code that Spark compiles for parsing serves every batch.
    rows = rows.coalesce(max(1, math.ceil(landed_bytes / LANDED_BYTES_PER_TASK)))
    rows = _as_log_rows(rows, shape, number, generation)
    snapshot = write_batch(lake, ledger, rows, number, ledgers.summary(entries))
    if not snapshot.fact("files") or len(ledger.unindexed) >= ledgers.MAX_UNINDEXED:
        ledgers.index(lake, ledger, table, ledgers.numbered(entries, snapshot))
    return Taken(sum(not entry.held_because for entry in entries), snapshot.count("added-records"), batch.bad_rows)


def write_batch(lake: Lake, ledger: Ledger, rows: DataFrame, number: int, facts: dict[str, str]) -> Snapshot:
    """Appends never conflict, so this replaces the rows of batch `number`, of which there must be none."""
    facts = {"action": "ingest", "batch": str(number), **facts}
    return writes.replace(lake, ledger.log, rows, facts, f"_cdc_batch >= {number}", options=ONE_PARTITION)


def marker(lake: Lake, shape: Shape, op: str, key: Sequence[str] = ()) -> tuple[DataFrame, Entry]:
    """A change that comes from a command and not from a file. It sorts as a full load does, before all others."""
    path = f"_commands/{datetime.now(UTC):%Y%m%d-%H%M%S%f}"
    keyed = [f"{value} AS {sql.name(name)}" for name, value in zip(shape.table.key, key, strict=False)]
    columns = [*file_columns(path, ""), f"'{op}' AS _cdc_op", "1L AS _cdc_line", *keyed]
    return lake.spark.sql(f"SELECT {', '.join(columns)}, CAST(NULL AS string) AS _cdc_fault"), Entry(path, "", "")


def _as_log_rows(rows: DataFrame, shape: Shape, number: int, generation: int) -> DataFrame:
    now = datetime.now(UTC)
    values = {name: sql.name(name) for name in rows.columns} | {
        "_cdc_batch": str(number),
        "_cdc_generation": str(generation),
        "_cdc_ingested_at": f"'{now:%F %T.%f}'",
        "_cdc_day": f"'{now:%F}'",
    }
    columns = {**shape.columns, **schema.LOG_COLUMNS}
    return rows.selectExpr(
        *(
            f"CAST({values.get(name, 'NULL')} AS {spark_type(kind)}) AS {sql.name(name)}"
            for name, kind in columns.items()
        )
    )


def _without_erased(lake: Lake, ledger: Ledger, shape: Shape, rows: DataFrame) -> DataFrame:
    """A change to an erased key is logged without its values."""
    if not ledger.log.fact("erased"):
        return rows
    key = [sql.name(column) for column in shape.table.key]
    erased = lake.read(ledger.log.name).where("_cdc_op = 'E'").selectExpr(*key, "true AS _cdc_erased").distinct()
    blanked = {*erasable(shape), "_cdc_raw"}
    values = {name: f"IF(_cdc_erased, NULL, {sql.name(name)})" for name in blanked}
    values |= {"_cdc_op": "IF(_cdc_erased, 'E', _cdc_op)", "_cdc_fault": "IF(_cdc_erased, NULL, _cdc_fault)"}
    joined = rows.join(erased.hint("broadcast"), shape.table.key, "left")
    return joined.selectExpr(*(f"{values.get(name, sql.name(name))} AS {sql.name(name)}" for name in rows.columns))


def erasable(shape: Shape) -> list[str]:
    """The log's columns that hold an erased row's values. A before-image is another row's key, and must stay."""
    kept = [*shape.table.key, *shape.table.source.previous_key]
    return [*(name for name in shape.columns if name not in kept), "_cdc_committed_at"]
