"""Which reader takes which file. A new format is a function from a stream to batches, and a branch in `read`."""

import io
from collections.abc import Iterator, Sequence
from typing import IO

import pyarrow as pa

from lakehouse.formats import file_names, tabular
from lakehouse.formats.debezium import files as debezium
from lakehouse.formats.dms import csv
from lakehouse.formats.file_names import is_parquet
from lakehouse.formats.file_report import FileReport
from lakehouse.formats.shape import Shape


def is_small_csv(path: str, size: int, shape: Shape) -> bool:
    """Whether `csv.read_together` may take the file."""
    is_other = shape.settings.format == "debezium" or is_parquet(path) or file_names.TRANSACTIONS.search(path)
    return 0 < size <= csv.SMALL_FILE_BYTES and not is_other


def read(
    stream: IO[bytes], shape: Shape, report: FileReport, keys: IO[bytes] | None = None
) -> Iterator[pa.RecordBatch]:
    """Yield a file's rows, good and bad, in batches of `batch_schema(shape)`, and fill in the report on the way.

    Raises UnreadableFileError, at any point, if the file must be held. The stream's own errors pass through.
    `keys` is the file of Kafka keys that a sink wrote beside it, if any.
    """
    if not stream.seek(0, io.SEEK_END):
        return
    stream.seek(0)
    if shape.settings.format == "debezium":
        yield from debezium.read(stream, shape, report, keys)
    elif is_parquet(report.path):
        yield from tabular.read_parquet(stream, shape, report)
    else:
        yield from csv.read(stream, shape, report)


def read_quarantined(
    layout: str, records: Sequence[tuple[int, str]], shape: Shape, report: FileReport
) -> Iterator[pa.RecordBatch]:
    """Yield quarantined rows read again, without their file, from their `_cdc_layout` and each one's line and text."""
    if shape.settings.format == "debezium":
        yield from debezium.read_quarantined(records, shape, report)
    else:
        yield from csv.read_quarantined(layout, records, shape, report)
