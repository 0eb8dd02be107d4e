"""Split one of DMS's CDC_TXN files by table, and read one table's part of it.

With PreserveTransactions, all tables share these files, and each row is `op,table,schema,values…`. A part is some
batches of records, as `csv_records` makes them, so each row keeps its line and its text.
"""

import csv as stdlib_csv
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.sources import changes, text
from lakehouse.sources.dms import csv, csv_headerless, csv_records, csv_sniff
from lakehouse.sources.dms.csv_layout import SHARED_FIELDS, Dialect
from lakehouse.sources.reports import FileReport
from lakehouse.sources.shape import Shape

# In place of a table's name, for the rows that are too broken to have one. They are every table's.
NO_TABLE = ""
NO_TABLE_FAULT = "it does not say which table it belongs to. Correct the row"


class Piece(NamedTuple):
    """Some of one table's rows."""

    table: str
    """`schema.table`, as the rows spell it."""
    dialect: Dialect
    records: pa.RecordBatch
    has_changes: bool
    """Whether any row starts with an op. If none does, the name may be a broken row's values."""


def split(stream: IO[bytes], delimiter: str | None = None, encoding: str | None = None) -> Iterator[Piece]:
    """Yield the file's rows, a block and a table at a time. Raises UnreadableFileError."""
    blocks = text.blocks(stream, encoding, delimiter)
    for block in blocks:
        likeliest = max(csv_sniff.samples(block, delimiter), key=lambda sample: csv_sniff.mostly_ops(sample.rows))
        if likeliest.rows:
            break
    else:
        return  # it has nothing but blank rows
    for records in csv_records.from_blocks(chain([block], blocks), likeliest.dialect, csv_records.ANY_WIDTH):
        if len(records):
            yield from _by_table(records, likeliest.dialect)


def read(
    batches: Iterable[pa.RecordBatch], dialect: Dialect, shape: Shape, report: FileReport
) -> Iterator[pa.RecordBatch]:
    """Yield the changes in one table's records. Raises UnreadableFileError."""
    rest, head, rows = iter(batches), [], list[csv_sniff.Row]()
    for records in rest:
        head.append(records)
        rows += first_rows(records, dialect, csv_sniff.SAMPLE_ROWS - len(rows))
        if len(rows) >= csv_sniff.SAMPLE_ROWS:
            break
    if head:
        # Rows without a table have no text, and are bad in any layout.
        sample = csv_sniff.Sample(dialect, rows or [csv_sniff.Row(0, ["I"])])
        layouts = csv_headerless.likeliest_layouts([sample], shape, report)
        width = max(len(layout.slots) for layout in layouts)
        cut = (csv_records.cut_to(width, records, dialect) for records in chain(head, rest))
        yield from csv.read_records(cut, layouts, shape, report)


def first_rows(records: pa.RecordBatch, dialect: Dialect, limit: int) -> list[csv_sniff.Row]:
    """Return the first records that have a text, in cells."""
    first = records.filter(records["raw"].is_valid()).slice(0, limit)
    texts = (row.replace("\r", " ").replace("\n", " ") for row in first["regular"].to_pylist())
    cells = stdlib_csv.reader(texts, delimiter=dialect.separator)
    return [csv_sniff.Row(line, row) for line, row in zip(first["line"].to_pylist(), cells, strict=True)]


def _by_table(records: pa.RecordBatch, dialect: Dialect) -> Iterator[Piece]:
    ops, tables, schemas = _leading_fields(records, dialect)
    is_change = pc.is_in(pc.utf8_upper(pc.utf8_trim_whitespace(ops)), pa.array(list(changes.OPS)))
    names = pc.binary_join_element_wise(schemas, tables, ".").fill_null(NO_TABLE)
    for name in names.unique().to_pylist():
        is_own = pc.equal(names, name)
        if name == NO_TABLE:
            yield Piece(name, dialect, _without_text(records.filter(is_own)), False)
        else:
            yield Piece(name, dialect, records.filter(is_own), is_change.filter(is_own).true_count > 0)


def _leading_fields(records: pa.RecordBatch, dialect: Dialect) -> list[pa.Array]:
    """Return each record's op, table and schema. The rest is cut off first, since tables differ in width."""
    separator = rf"\x{ord(dialect.separator):02x}"
    field = f'(?:"(?:[^"]|"")*"|[^{separator}]*)'
    leading = pc.extract_regex(records["regular"], f"^(?P<kept>{field}(?:{separator}{field}){{0,{SHARED_FIELDS - 1}}})")
    cut = pa.record_batch({"regular": leading.field("kept"), "width": records["width"]})
    return csv_records.parse_fields(cut, dialect, SHARED_FIELDS, None)


def _without_text(records: pa.RecordBatch) -> pa.RecordBatch:
    """Return the records as faults. One table's quarantine must not get what may be another's private values."""
    rows = [{"line": line, "regular": "", "width": 1, "fault": NO_TABLE_FAULT} for line in records["line"].to_pylist()]
    return pa.RecordBatch.from_pylist(rows, csv_records.SCHEMA)
