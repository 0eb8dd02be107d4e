"""Read what the source holds now, to prove a table against: a plain export, change files, or the database itself."""

from __future__ import annotations

import os
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING

import pyarrow as pa
from pydantic import ValidationError

from lakehouse.config import Source
from lakehouse.config.base import shown_place, with_environment
from lakehouse.errors import ConfigError, LakehouseError, UnreadableFileError
from lakehouse.formats.read_tasks import Heading, Reader
from lakehouse.formats.shape import Settings, Shape
from lakehouse.iceberg import sql
from lakehouse.iceberg.spark.connect import materialize
from lakehouse.replicate.ingest import quarantine, raw_log, reading
from lakehouse.replicate.ingest.reading import Changes, Work
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order import versions
from lakehouse.replicate.schema.shapes import shape_of
from lakehouse.sources.files import intake
from lakehouse.sources.files.discovery import sampling
from lakehouse.sources.files.listing import LandedFile, Landing

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

ROWS_PER_UPLOAD = 200_000


def read(log: Log, place: str) -> DataFrame:
    """Return the rows at `place`, in the table's columns. It proves nothing unless all can be read."""
    from lakehouse.sources.schemas import reflection  # slow to import

    written, place = shown_place(place), with_environment(place)
    is_database = reflection.is_database_url(place)
    shown = "the database" if is_database else f"the export in {written}"
    changes = _from_database(log, place) if is_database else _from_files(log, place)
    troubles = {
        **changes.held,
        **{r.path: r.first_fault.replace("Line", "line", 1) for r in changes.reports if r.first_fault},
    }
    if troubles:
        raise LakehouseError(f"Cannot use {shown}: {min(troubles)}: {troubles[min(troubles)]}.")
    if not changes.reports:
        raise LakehouseError(f"There are no rows in {written}. Give the folder or prefix of a full export.")
    named = {name for report in changes.reports for name in report.columns}
    if lacking := [name for name in log.table_columns if named and name not in named]:
        raise LakehouseError(
            f"Cannot use {shown}: it lacks the column `{lacking[0]}`. If the source has dropped it, drop it here too."
        )
    if extra := sorted(named - {*log.definition.columns, *changes.shape.log_only}):
        raise LakehouseError(f"Cannot use {shown}: it has the column `{extra[0]}`, which no change has brought yet.")
    if changes.rows is None:
        return log.rows().limit(0)
    _check_key(log, changes.rows, shown)
    rows = raw_log.as_logged(log, changes, changes.rows)
    rows = rows.where(f"NOT {quarantine.IS_BAD}").withColumn("_cdc_generation", sql.column(rows, "0L"))
    return versions.live_rows(log, versions.table_rows(log, rows)).selectExpr(*map(sql.name, log.table_columns))


def _check_key(log: Log, rows: DataFrame, shown: str) -> None:
    """Rows that share a key would be folded here as they were in the table, and the two would seem equal."""
    if not log.key or not rows.where("_cdc_op != 'I' OR _cdc_position IS NOT NULL").isEmpty():
        return
    repeated = rows.groupBy("_cdc_load", *map(sql.name, log.key)).agg(sql.column(rows, "count(*) AS _cdc_rows"))
    if found := repeated.where("_cdc_rows > 1").selectExpr(f"to_json(struct({sql.names(log.key)}))").take(1):
        raise LakehouseError(
            f"Cannot use {shown}: it has several rows with {found[0][0]}, and the table keeps one. "
            f"If the source has them too, ({', '.join(log.key)}) is not its key. Correct `key`."
        )


def _from_files(log: Log, path: str) -> Changes:
    is_file = os.path.isfile(path)
    folder, name = os.path.split(os.path.abspath(path)) if is_file else (path, None)
    try:
        source = Source.model_validate(
            {"path": folder, "format": "dms" if log.can.is_exact else log.table.source.format}
        )
    except ValidationError as error:  # its own text would show the place, with any password
        raise ConfigError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    landing = Landing(log.lake.config, source)
    files = [file for file in landing.files if name in (None, file.path)]
    shape = shape_of(log)
    if log.can.has_log_positions and not all(_has_events(landing, file) for file in files):
        source = log.table.source
        settings = Settings(encoding=source.encoding, date_order=source.date_order, decimal_mark=source.decimal_mark)
        shape = replace(shape, settings=settings, layouts=[log.table_columns])
    return intake.read_files(log, landing, files, {file.path for file in files}, shape=_as_it_is(shape))


def _has_events(landing: Landing, file: LandedFile) -> bool:
    try:
        with landing.open(file) as stream:
            return sampling.has_events(file.path, stream)
    except UnreadableFileError:  # reading it says why
        return True


def _from_database(log: Log, url: str) -> Changes:
    """Fetch the rows through the driver, a part at a time, since no executor may be able to reach the database."""
    from lakehouse.sources.schemas.exports import database_rows

    table, spark = log.table, log.lake.spark
    if log.can.is_exact:  # these rows would be spelt as Debezium spells them
        raise ConfigError(
            f"{table.name} is read from its source by `lakehouse resync {table.name}`, which mends what differs."
        )
    name = table.id.source_name or table.name
    parts: list[DataFrame] = []
    waiting: list[pa.RecordBatch] = []

    def upload() -> None:
        parts.append(materialize(spark.createDataFrame(pa.Table.from_batches(waiting))))
        waiting.clear()

    for batch in database_rows(url, name):
        waiting.append(batch)
        if sum(map(len, waiting)) >= ROWS_PER_UPLOAD:
            upload()
    if waiting:
        upload()
    rows = reduce(lambda one, other: one.union(other), parts)
    rows = rows.selectExpr("*", "monotonically_increasing_id() + 1 AS _cdc_line")
    shape = _as_it_is(replace(shape_of(log), settings=Settings(decimal_mark=".")))
    work = Work(partial(Reader.rows, heading=Heading(name), default_op="I"), rows)
    return reading.read(log, [work], [name], known=shape)


def _as_it_is(shape: Shape) -> Shape:
    """An export is compared in the table's types, and fills in no default."""
    columns = {name: replace(column, stated=None, default=None) for name, column in shape.columns.items()}
    return replace(shape, columns=columns, refuses_changes=False, required=frozenset(shape.key))
