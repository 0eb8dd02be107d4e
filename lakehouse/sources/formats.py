"""Which reader takes which file. A new format is a `Layout`, a function that sniffs it, and a line in `sniff`."""

from typing import IO, Annotated

from pydantic import Field, TypeAdapter

from lakehouse.sources.debezium.events import DebeziumLayout, sniff_debezium
from lakehouse.sources.dms.csv import CsvLayout
from lakehouse.sources.dms.csv_sniff import sniff_csv
from lakehouse.sources.dms.parquet import sniff_parquet
from lakehouse.sources.layout import Layout, Shape
from lakehouse.sources.listing import LandedFile

# Layouts whose records are text. Quarantine keeps them, so that its rows can be read again without the file.
TEXT_LAYOUT: TypeAdapter[CsvLayout | DebeziumLayout] = TypeAdapter(
    Annotated[CsvLayout | DebeziumLayout, Field(union_mode="left_to_right")]
)


def is_parquet(file: LandedFile) -> bool:
    return file.path.lower().endswith((".parquet", ".parq", ".pq"))


def sniff(file: LandedFile, stream: IO[bytes], shape: Shape) -> Layout | None:
    """The file's layout, or None if it is empty. Raises UnreadableFileError."""
    if not file.size:
        return None
    if shape.table.source.format == "debezium":
        return sniff_debezium(file, stream, shape)
    return sniff_parquet(file, stream, shape) if is_parquet(file) else sniff_csv(file, stream, shape)


def describe(layout: Layout) -> str | None:
    return TEXT_LAYOUT.dump_json(layout).decode() if isinstance(layout, CsvLayout | DebeziumLayout) else None


def restore(description: str) -> Layout:
    return TEXT_LAYOUT.validate_json(description)
