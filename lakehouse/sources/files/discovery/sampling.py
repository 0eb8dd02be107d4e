"""Read the first rows or events of a file that no table has been declared for yet."""

import re
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any

from lakehouse.columns import column_types
from lakehouse.columns.column_names import simplified
from lakehouse.errors import UnreadableFileError
from lakehouse.formats import readers, rendering, tabular, text
from lakehouse.formats.change_batches import OPS, is_op
from lakehouse.formats.debezium import events
from lakehouse.formats.debezium.events import Event
from lakehouse.formats.dms import csv_layout
from lakehouse.formats.file_names import FULL_LOAD, is_parquet
from lakehouse.formats.file_report import FileReport
from lakehouse.formats.shape import OP_NAMES, Settings, Shape

MAX_ROWS = 5000

UNDECLARED = Shape("", {}, (), settings=Settings(format="debezium"))


@dataclass
class FileSample:
    """The first rows of one of DMS's files, as text."""

    is_load: bool
    names: list[str] | None
    rows: list[list[str | None]]
    ops: list[str] = field(default_factory=list)
    types: dict[str, str] = field(default_factory=dict)
    """For the columns whose type the file states."""


@dataclass
class EventSample:
    """The first events of one of Debezium's files."""

    report: FileReport
    """What the reader found, with no columns declared."""
    events: list[Event]
    """The first ones as they are, because their JSON types tell what no schema does."""

    @property
    def committed_at(self) -> int:
        return max(event.origin.committed_at() or 0 for event in self.events)


def has_events(path: str, stream: IO[bytes]) -> bool:
    """Whether the file is Debezium's, and not DMS's. Raises UnreadableFileError."""
    if stream.read(4) == b"Obj\x01":  # Avro
        return True
    if is_parquet(path):
        names = set(next(tabular.parquet_batches(stream)).schema.names)
        return {"op", "after"} <= names or bool(names & {"__op", "__deleted"})
    lines = (line.strip() for line in text.lines(stream, "latin-1"))  # any bytes will do
    return next((line for line in lines if line not in (b"", b"null")), b"{").startswith(b"{")


def sample_rows(path: str, stream: IO[bytes], encoding: str | None = None) -> FileSample:
    """Return the first rows of a CSV or Parquet file, as text. Raises UnreadableFileError."""
    is_load = bool(FULL_LOAD.search(path))
    found = _parquet(stream, is_load) if is_parquet(path) else _csv(stream, is_load, encoding)
    _take_ops(found)
    return found


def sample_events(path: str, stream: IO[bytes], is_last: bool) -> EventSample:
    """Read a file's first events. The last file is read whole, for the newest columns. Raises UnreadableFileError."""
    report = FileReport(path)
    for _ in readers.read(stream, UNDECLARED, report):
        if report.rows >= MAX_ROWS and not is_last:
            break
    of_rows = (event for event in events.readable_events(stream) if event.after or event.before)
    shallow = (event for event in of_rows if _is_shallow([event.after, event.before]))
    found = list(islice(shallow, MAX_ROWS))
    if not found and report.first_fault and events.OTHER_TOPIC not in report.first_fault:
        raise UnreadableFileError(report.first_fault)
    return EventSample(report, found)


def _csv(stream: IO[bytes], is_load: bool, encoding: str | None) -> FileSample:
    block = next(text.blocks(stream, encoding), None)
    found = csv_layout.samples(block, None, MAX_ROWS)[0].rows if block else []
    width = csv_layout.usual_width(found)
    rows = [row.cells for row in found if len(row.cells) == width]
    names = rows.pop(0) if rows and _is_header(rows) else None
    return FileSample(is_load, names, [[cell or None for cell in row] for row in rows])


def _is_header(rows: list[list[str]]) -> bool:
    """Whether the first row is distinct words, and is headed `Op` or stands above a column of numbers or dates."""
    first, rest = rows[0], rows[1:50]
    if is_op(first[0]) or len(set(first)) < len(first) or not all(re.fullmatch(r"[^\W\d][\w .$#-]*", c) for c in first):
        return False
    numeric = (all(re.fullmatch(r"[\d .:+-]+", row[index]) for row in rest) for index in range(len(first)))
    return simplified(first[0]) in OP_NAMES or (bool(rest) and any(numeric))


def _parquet(stream: IO[bytes], is_load: bool) -> FileSample:
    batches = tabular.parquet_batches(stream)
    empty = next(batches)
    batch = next(batches, empty).slice(0, MAX_ROWS)
    columns = [rendering.as_text(column).to_pylist() for column in batch.columns]
    found = FileSample(is_load, batch.schema.names, [list(row) for row in zip(*columns, strict=True)])
    for column in batch.schema:
        if kind := tabular.stated_type(column):
            found.types[column.name] = column_types.spell(kind)
    return found


def _take_ops(found: FileSample) -> None:
    """Move the ops out of the rows. Rows without one are inserts."""
    is_named_op = found.names is not None and simplified(found.names[0]) in OP_NAMES
    looks_like_ops = found.names is None and all(is_op(row[0] or "") for row in found.rows)
    if not (is_named_op or looks_like_ops):
        found.ops = ["I"] * len(found.rows)
        return
    if found.names:
        found.names.pop(0)
    found.ops = [OPS.get(str(row.pop(0)).strip().upper(), "I") for row in found.rows]


def _is_shallow(value: Any, levels: int = column_types.MAX_DEPTH) -> bool:
    """Whether the value is nested no deeper than a column's type can be."""
    if not isinstance(value, dict | list):
        return True
    members = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_shallow(member, levels - 1) for member in members)
