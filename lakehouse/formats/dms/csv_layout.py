"""Work out how a CSV file is written from its first lines: its dialect, and the column of each field.

A header gives the columns. Without one, they are in that of the table's layouts which fits the rows best.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain, islice
from typing import NamedTuple, Self

import pyarrow as pa

from lakehouse.columns.column_names import simplified
from lakehouse.errors import UnreadableFileError
from lakehouse.formats import change_batches, file_names, text, values
from lakehouse.formats.change_batches import is_op
from lakehouse.formats.dms import csv_records
from lakehouse.formats.dms.csv_records import Dialect
from lakehouse.formats.file_report import FileReport
from lakehouse.formats.shape import MAX_ROW_BYTES, OP_NAMES, Shape
from lakehouse.wording import counted

SHARED_FIELDS = 3  # op, table and schema

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 200
MAX_TITLE_ROWS = 30

LOOKS_LIKE_TIME = re.compile(r"\s*(\d+[-/.]\d+[-/.]\d+.*)?\s*")
SHOWN_COLUMNS = 30


@dataclass(frozen=True)
class CsvLayout:
    """How one file is written. Quarantine stores this as JSON, so that a row can be read again without its file."""

    dialect: Dialect
    slots: tuple[str | None, ...]
    """The column of each field."""
    op_at: int | None
    min_width: int
    """Fields past this many may be absent."""
    header_line: int = 0
    """The rows start after this line."""
    shared: bool = False
    """Rows start with `op,table,schema`."""

    @property
    def columns(self) -> dict[str, int]:
        """The place of each column."""
        return {name: place for place, name in enumerate(self.slots) if name}

    @property
    def unnamed(self) -> list[int]:
        """The places that must be blank."""
        first = SHARED_FIELDS if self.shared else 0
        return [place for place in range(first, len(self.slots)) if not self.slots[place] and place != self.op_at]

    def to_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> Self:
        """Return a stored layout."""
        stored = json.loads(text)
        return cls(
            Dialect(**stored["dialect"]),
            tuple(stored["slots"]),
            stored["op_at"],
            stored["min_width"],
            stored["header_line"],
            stored["shared"],
        )


class Row(NamedTuple):
    """One record of a sample."""

    last_line: int
    cells: list[str]


class Sample(NamedTuple):
    """A file's first rows, as one dialect reads them."""

    dialect: Dialect
    rows: list[Row]


class Fit(NamedTuple):
    """How well a layout explains a sample. The greater is the better."""

    rows: int
    has_timestamp: bool
    exact_rows: int
    """Those with all of the optional columns, or none."""


def samples(block: text.Block, delimiter: str | None, limit: int = SAMPLE_ROWS, is_last: bool = True) -> list[Sample]:
    """Return the block's first rows that are not blank, under each delimiter that it may use, likeliest first."""
    lines = block.lines()
    head = b"".join(lines[:SAMPLE_ROWS])[:20_000].decode(errors="ignore")
    found: list[Sample] = []
    for candidate in delimiter or DELIMITERS:
        if found and candidate.encode() not in block.data:
            continue
        dialect = Dialect(candidate, _is_padded(head, candidate))
        records = csv_records.split(lines, dialect, is_last)
        rows = (Row(block.first_line - 1 + end, cells) for end, cells, _ in records if "".join(cells).strip(" \t\x1a"))
        sample = Sample(dialect, list(islice(rows, limit)))
        # By a delimiter that it does not have, any file would fit a table of one column.
        if not found or any(len(row.cells) > 1 for row in sample.rows):
            found.append(sample)
    return sorted(found, key=lambda sample: -usual_width(sample.rows))


def peek(blocks: Iterator[text.Block], delimiter: str | None) -> tuple[list[Sample], Iterator[text.Block]]:
    """Return the samples of a file's start, and all its blocks again. Raises UnreadableFileError."""
    head = text.Block(1, b"")
    for block in blocks:
        if len(head.data) > MAX_ROW_BYTES:
            raise text.too_long(1)
        head = text.Block(1, head.data + block.data)
        found = samples(head, delimiter, is_last=False)
        if all(sample.rows for sample in found):
            return found, chain([head], blocks)
    return samples(head, delimiter), iter([head])


def header_layout(sample: Sample, shape: Shape, is_load: bool) -> CsvLayout | None:
    """Return the layout that the sample's header gives, or None if it has none. Raises UnreadableFileError."""
    index = _header_index(sample.rows, shape)
    if index is None or not _is_header(sample.rows[index], sample.rows[:index], shape, is_load):
        return None
    (line, names), below = sample.rows[index], sample.rows[index + 1 :]
    op_at = shape.op_position(names, mostly_ops(below))
    slots = shape.match(names, op_at)
    optional = {None, shape.settings.timestamp_column, *shape.settings.extra_columns} - set(_declared_columns(shape))
    needed = [place for place, name in enumerate(slots) if place == op_at or name not in optional]
    if _end_blank(below, len(slots)):
        slots += (None,) * (usual_width(below) - len(slots))
    return CsvLayout(sample.dialect, slots, op_at, max(needed, default=0) + 1, line)


def likeliest_layouts(samples: Sequence[Sample], shape: Shape, report: FileReport) -> list[CsvLayout]:
    """Return the layouts that fit the file's first rows best and equally well. Raises UnreadableFileError."""
    if not shape.layouts:
        raise UnreadableFileError(
            "it has no header, so nothing says what its columns are. Give the database a `schema`, "
            "or have DMS write a header with `AddColumnName`"
        )
    fitted = [_best_for_sample(sample, shape, report) for sample in samples]
    fitting_rows, layouts = max(fitted, key=lambda pair: pair[0])
    if not fitting_rows:
        first = samples[0].rows[0]
        raise UnreadableFileError(
            f"line {first.last_line} has {counted(len(first.cells), 'field')}, "
            f"which the table's {counted(len(_declared_columns(shape)), 'column')} "
            "do not explain. Correct `columns`, or set `source.timestamp_column`, `source.extra_columns`, "
            "`source.older_layouts` or `source.delimiter`"
        )
    return layouts


def in_doubt(first: CsvLayout, second: CsvLayout) -> UnreadableFileError:
    """Return the error for a file that two layouts read differently."""
    return UnreadableFileError(
        f"it has no header, and fits two layouts equally: ({_describe(first, second)}) and "
        f"({_describe(second, first)}). Give it a header, or set `source.columns_since` to the name of the first "
        "file that is in the declared layout"
    )


def usual_width(rows: Sequence[Row]) -> int:
    """Return the commonest number of cells."""
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def mostly_ops(rows: Sequence[Row]) -> bool:
    """Whether most of the rows start with an op."""
    return sum(change_batches.is_op(row.cells[0]) for row in rows) * 2 > len(rows)


def _declared_columns(shape: Shape) -> Sequence[str]:
    return shape.layouts[0] if shape.layouts else shape.table_columns


def _end_blank(rows: Sequence[Row], width: int) -> bool:
    """Whether every row ends in surplus empty fields, as after a trailing delimiter."""
    return all(len(row.cells) > width and not "".join(row.cells[width:]).strip() for row in rows)


def _is_padded(head: str, delimiter: str) -> bool:
    """Whether a space starts nearly every field that is neither first, empty nor quoted."""
    if f"{delimiter} " not in head:
        return False
    followers = Counter(re.findall(re.escape(delimiter) + r'(?=([^\r\n"]))', re.sub(r'"[^"]*"', '"', head)))
    return delimiter != " " and followers[" "] > max(1, 0.9 * (followers.total() - followers[delimiter]))


def _header_index(rows: Sequence[Row], shape: Shape) -> int | None:
    """Return the first row that names most of the table's columns, if it comes before any change."""
    for index, (_, cells) in enumerate(rows[:MAX_TITLE_ROWS]):
        if change_batches.is_op(cells[0]) and len(cells) > 1:
            return None
        if not shape.columns and simplified(cells[0]) in OP_NAMES:
            return index
        known = len({shape.column_for(cell) for cell in cells} - {None})
        if known * 2 > min(len(_declared_columns(shape)), len(cells)) and known >= min(2, len(shape.columns)):
            return index
    return None


def _is_header(row: Row, above: Sequence[Row], shape: Shape, is_load: bool) -> bool:
    """Whether a row that names columns is the header, so that no data is lost with it. Raises UnreadableFileError."""
    if shape.settings.header is not None:
        return shape.settings.header
    data_above = [other for other in above if _may_be_data(other, shape)]
    # A title has one cell, and DMS writes none.
    if any(sum(map(bool, other.cells)) > 1 for other in data_above):
        return False
    if data_above and is_load and _may_be_data(row, shape):
        return False
    if not data_above and (all(map(shape.column_for, row.cells)) or not _may_be_data(row, shape)):
        is_full = (sum(map(bool, other.cells)) >= len(row.cells) > 2 for other in above)
        return not any(is_full)  # a row with a bad value is no title either
    raise UnreadableFileError(
        f"line {row.last_line} looks like a header, but it or a line above it may be a row. "
        "Remove what is not, or set `source.header` to true or false"
    )


def _may_be_data(row: Row, shape: Shape) -> bool:
    """Whether the table could have this row in a file without ops."""
    stamp, extra = shape.settings.timestamp_column, shape.settings.extra_columns
    for order in (*shape.layouts, *([stamp, *layout] for layout in shape.layouts if stamp)):
        if len(order) <= len(row.cells) <= len(order) + len(extra):
            cells = zip((*order, *extra), row.cells, strict=False)
            parsed = (values.parse(pa.array([cell]), shape.columns[name].type, shape.settings) for name, cell in cells)
            if not any(column.faults for column in parsed):
                return True
    return False


def _describe(layout: CsvLayout, other: CsvLayout) -> str:
    """Return the layout's columns. Of very many, only those near its first difference from the other."""
    columns = list(layout.columns)
    if len(columns) <= SHOWN_COLUMNS:
        return ", ".join(columns)
    pairs = enumerate(zip(columns, other.columns, strict=False))
    differs_at = next((place for place, (own, others) in pairs if own != others), len(columns))
    return ", ".join(["…", *columns[max(0, differs_at - 2) :][:SHOWN_COLUMNS], "…"])


def _best_for_sample(sample: Sample, shape: Shape, report: FileReport) -> tuple[int, list[CsvLayout]]:
    """Return how many rows the best layouts fit under one delimiter, and those layouts."""
    is_shared = bool(file_names.TRANSACTIONS.search(report.path))
    options = {tuple(order): list(_arrangements(order, sample, shape, report, is_shared)) for order in shape.layouts}
    fits = _best_of_each(options, sample.rows, shape, report)
    if sample.rows and not any(fit.rows for fit, _ in fits.values()):
        options = {order: _with_spare_fields(layouts, sample.rows) for order, layouts in options.items()}
        fits = _best_of_each(options, sample.rows, shape, report)

    dated = [fits[order] for order in _orders_by_date(shape, report) if order in fits]
    ranked = dated if any(fit.rows or not sample.rows for fit, _ in dated) else list(fits.values())
    if not ranked:
        return 0, []
    ranked.sort(key=lambda pair: pair[0], reverse=True)
    best = ranked[0][0]
    tied = [layout for fit, layout in ranked if (fit.rows, fit.has_timestamp) == (best.rows, best.has_timestamp)]
    # A file that all tables share may have only rows that name no table.
    return (best.rows if sample.rows else 1), tied


def _orders_by_date(shape: Shape, report: FileReport) -> list[tuple[str, ...]]:
    """Return the column orders that `columns_since` allows for this file."""
    declared, *older = dict.fromkeys(map(tuple, shape.layouts))
    since = shape.settings.columns_since
    if not since:
        return [declared, *older]
    return older if file_names.is_before(report.path, report.is_load, since) else [declared]


def _arrangements(
    columns: Sequence[str], sample: Sample, shape: Shape, report: FileReport, is_shared: bool
) -> Iterator[CsvLayout]:
    """Yield every way that DMS may write these columns, likeliest first."""
    rows, stamp = sample.rows, shape.settings.timestamp_column
    # Ops in the first field of a file without ops would silently shift every value by one.
    has_codes_as_data = report.is_load and any(row.cells[0] != "I" for row in rows)
    leading_counts = [SHARED_FIELDS] if is_shared else [1]
    if not is_shared and (has_codes_as_data or not mostly_ops(rows)):
        leading_counts.append(0)
    stamps: list[tuple[str, ...]] = [(stamp,), ()] if stamp and stamp not in _declared_columns(shape) else [()]
    for leading in leading_counts:
        for stamped in stamps:
            required = (*[None] * leading, *stamped, *columns)
            slots = (*required, *shape.settings.extra_columns)
            yield CsvLayout(sample.dialect, slots, 0 if leading else None, len(required), shared=is_shared)


def _with_spare_fields(layouts: Sequence[CsvLayout], rows: Sequence[Row]) -> list[CsvLayout]:
    """Return the layouts that may fit if each row ends in spare delimiters."""
    return [
        replace(layout, slots=layout.slots + (None,) * (usual_width(rows) - len(layout.slots)))
        for layout in layouts
        if _end_blank(rows, len(layout.slots))
    ]


def _best_of_each(
    options: dict[tuple[str, ...], list[CsvLayout]], rows: Sequence[Row], shape: Shape, report: FileReport
) -> dict[tuple[str, ...], tuple[Fit, CsvLayout]]:
    """Return the arrangement that fits best, for each order of the columns."""
    return {
        order: max(((_fit(layout, rows, shape, report), layout) for layout in layouts), key=lambda pair: pair[0])
        for order, layouts in options.items()
        if layouts
    }


def _fit(layout: CsvLayout, rows: Sequence[Row], shape: Shape, report: FileReport) -> Fit:
    op_at, stamp_at = layout.op_at, layout.columns.get(shape.settings.timestamp_column or "")
    widths = [
        len(cells)
        for _, cells in rows
        if layout.min_width <= len(cells) <= len(layout.slots)
        and (op_at is None or is_op(cells[op_at]) or (report.is_load and not cells[op_at]))
        and (stamp_at is None or LOOKS_LIKE_TIME.fullmatch(cells[stamp_at]))
    ]
    exact_rows = sum(width in (layout.min_width, len(layout.slots)) for width in widths)
    return Fit(len(widths), stamp_at is not None, exact_rows)
