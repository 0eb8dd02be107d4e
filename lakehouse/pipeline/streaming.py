"""Structured Streaming through the same raw log, order and retrying merge as a sync."""

from __future__ import annotations

from collections.abc import Callable
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from lakehouse.config import Config, Table
from lakehouse.config.types import canonical_type
from lakehouse.errors import ConfigError
from lakehouse.iceberg import sql
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.spark import session
from lakehouse.iceberg.spark.settings import session_settings
from lakehouse.pipeline import history, reports, schema
from lakehouse.pipeline.checks import integrity
from lakehouse.pipeline.intake import ledger as ledgers
from lakehouse.pipeline.intake import raw_log, reading
from lakehouse.pipeline.intake.ledger import Entry
from lakehouse.pipeline.intake.raw_log import Taken
from lakehouse.pipeline.merging.merge import merge
from lakehouse.pipeline.upkeep import routine
from lakehouse.sources.changes import typed
from lakehouse.sources.layout import Field, Fields, Shape

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.streaming.query import StreamingQuery

TRIGGER_SECONDS = 20
POSITION_WIDTH = 64  # Kinesis sequence numbers have 56 digits


def every_trigger(
    spark: SparkSession, act: Callable[[], None], checkpoint: str, trigger_seconds: float
) -> StreamingQuery:
    """A stream that only wakes `act`. Spark's file source would keep a second record of files, beside the raw log's."""
    ticks = spark.readStream.format("rate-micro-batch").option("rowsPerBatch", 1).option("numPartitions", 1).load()
    return _start(ticks, lambda _rows, _number: act(), checkpoint, trigger_seconds)


def stream_changes(
    config: Config, table: Table, changes: DataFrame, checkpoint: str, offset: str | None, trigger_seconds: float
) -> StreamingQuery:
    if offset and offset not in changes.columns:
        raise ConfigError(f"The stream has no column `{offset}`. It has: {', '.join(changes.columns)}.")

    def on_batch(rows: DataFrame, number: int) -> None:
        spark = rows.sparkSession
        session.configure(spark, session_settings(config))
        lake = Lake(config, spark)
        take_rows(lake, table, rows, f"{_query_id(spark, checkpoint)}/{number}", offset)
        follow(lake, table)

    return _start(changes, on_batch, checkpoint, trigger_seconds)


def take_rows(lake: Lake, table: Table, rows: DataFrame, batch_id: str, offset: str | None) -> Taken:
    """Log one micro-batch as if it were a file that landed now. One that is in the log already changes nothing."""
    rows = rows.selectExpr("*", "monotonically_increasing_id() AS _cdc_arrival").localCheckpoint()

    def attempt() -> Taken:
        shape, ledger = schema.prepare(lake, table), ledgers.recover(lake, table)
        if any(entry.digest == batch_id for entry in ledger.entries):
            return Taken()
        path = f"_streams/{batch_id}/{datetime.now(UTC):%Y%m%d-%H%M%S%f}"
        shape, changes = _changes(shape, rows, path, batch_id, offset)
        if offset:  # after a lost checkpoint the source starts again, under other batch ids
            logged = lake.read(table.raw_log).where("_cdc_position IS NOT NULL")
            changes = changes.join(logged, [*table.key, "_cdc_position"], "anti")
        batch = reading.Batch(shape)
        reading.add_rows(batch, shape, changes, trusted=frozenset([path]))
        return raw_log.commit(lake, ledger, batch, [Entry(path, "", batch_id)]) if batch.parts else Taken()

    return retrying(lake, table.raw_log, attempt)[0]


def follow(lake: Lake, table: Table) -> None:
    """Everything downstream of the raw log."""
    merge(lake, table)
    if all(finding.passed for finding in integrity.check(lake, table)):
        for report in lake.config.reports_on(table):
            reports.refresh(lake, report)
        if table.history:
            history.refresh(lake, table)
    routine.keep_up(lake, table)


def _changes(shape: Shape, rows: DataFrame, path: str, batch_id: str, offset: str | None) -> tuple[Shape, DataFrame]:
    given = {
        name: kind for name, kind in rows.dtypes if name != "_cdc_arrival" and (name != offset or name in shape.columns)
    }
    names = list(given)
    op_at = shape.op_position(names, starts_with_ops=False)
    columns = {
        column: Field(f"_given.{sql.name(name)}", canonical_type(given[name]))
        for name, column in zip(names, shape.match(names, op_at), strict=True)
        if column
    }
    types = {column: field.type for column, field in columns.items()}
    shape = reading.allow_columns(shape, types)
    position = f"lpad(string({sql.name(offset)}), {POSITION_WIDTH}, '0')" if offset else "CAST(NULL AS string)"
    records = rows.selectExpr(
        f"struct({sql.names(names)}) AS _given",
        f"bigint(row_number() OVER (PARTITION BY 0 ORDER BY {position}, _cdc_arrival)) AS _line",
        f"to_json(struct({sql.names(names)})) AS _raw",
        f"{position} AS _position",
        *("CAST(NULL AS string) AS _fault", "CAST(NULL AS string) AS _cdc_layout"),
        *reading.file_columns(path, batch_id),
    )
    op = "'U'" if op_at is None else f"_given.{sql.name(names[op_at])}"
    return shape, typed(Fields(records, columns, types, op, position="_position"), shape, careful=True)


def _query_id(spark: SparkSession, checkpoint: str) -> str:
    """It lasts as long as the checkpoint, as batch numbers do."""
    return str(spark.read.schema("id string").json(f"{checkpoint}/metadata").collect()[0][0])


def _start(
    rows: DataFrame, on_batch: Callable[[DataFrame, int], None], checkpoint: str, seconds: float
) -> StreamingQuery:
    writer = rows.writeStream.foreachBatch(on_batch).option("checkpointLocation", checkpoint)
    return writer.trigger(processingTime=f"{round(seconds * 1000)} milliseconds").start()
