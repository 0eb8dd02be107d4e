"""Work out a CSV file's layout from its first lines: the delimiter, a header, and which DMS columns it has."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import IO, NamedTuple

from lakehouse.config.table import MAX_COLUMNS
from lakehouse.errors import UnreadableFileError
from lakehouse.sources.dms.csv import CsvLayout
from lakehouse.sources.dms.csv_syntax import Dialect
from lakehouse.sources.layout import MAX_ROW_BYTES, Shape, is_op
from lakehouse.sources.listing import FULL_LOAD, TRANSACTIONS, LandedFile
from lakehouse.sources.text import TextForm, sniff_text

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 200
MAX_TITLE_ROWS = 30
LOOKS_LIKE_TIME = re.compile(r"\s*(\d+[-/.]\d+[-/.]\d+.*)?\s*")
csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW_BYTES))


class Row(NamedTuple):
    last_line: int
    cells: list[str]


class Sample(NamedTuple):
    dialect: Dialect
    rows: list[Row]


def samples(text: str, form: TextForm, delimiter: str | None, limit: int = SAMPLE_ROWS) -> list[Sample]:
    """The first rows under each delimiter that the file may use, likeliest first."""
    hint = re.match(r'(?i)"?sep=(.)"?\r?(?=[\r\n])', text)  # as Excel writes
    found = []
    for candidate in delimiter or (hint[1] if hint else DELIMITERS):
        unquoted = re.sub(r'"[^"]*"', "x", text[:20_000])
        followers = re.findall(re.escape(candidate) + r"(?=([^\r\n]))", unquoted)
        padded = followers.count(" ") > max(1, 0.9 * len([c for c in followers if c != candidate]))
        lines = (line.rstrip("\r\n").replace("\r", " ") + "\n" for line in io.StringIO(text, newline=form.line_end))
        reader = csv.reader(lines, delimiter=candidate, skipinitialspace=padded)
        rows = (Row(reader.line_num, cells) for cells in reader if "".join(cells).strip(" \t\x1a"))
        found.append(Sample(Dialect(candidate, padded), list(islice(rows, limit))))
    return sorted(found, key=lambda sample: -usual_width(sample.rows))


def usual_width(rows: Sequence[Row]) -> int:
    widths = Counter(len(row.cells) for row in rows)
    return max(widths, key=lambda width: (widths[width], width), default=0)


def mostly_ops(rows: Sequence[Row]) -> bool:
    return sum(is_op(row.cells[0]) for row in rows) * 2 > len(rows)


def sniff_csv(file: LandedFile, stream: IO[bytes], shape: Shape) -> CsvLayout | None:
    source = shape.table.source
    form, text = sniff_text(file, stream, source.encoding)
    candidates = samples(text, form, source.delimiter)
    if not all(sample.rows for sample in candidates):  # nothing but blank rows so far
        blank = next(sample for sample in candidates if not sample.rows)
        return _positional(file, form, blank, shape)[1] if text else None
    if usual_width(candidates[0].rows) > MAX_COLUMNS:
        raise UnreadableFileError(f"it has over {MAX_COLUMNS} columns, which is the limit")
    for sample in candidates:
        if named := _named(form, sample, shape):
            return named
    fitting, layout = max((_positional(file, form, sample, shape) for sample in candidates), key=lambda pair: pair[0])
    if not fitting:
        first = candidates[0].rows[0]
        raise UnreadableFileError(
            f"line {first.last_line} has {len(first.cells)} fields, "
            f"which the table's {len(shape.table.columns)} columns "
            "do not explain. Correct `columns`, or set `source.timestamp_column`, `source.extra_columns`, "
            "`source.older_layouts` or `source.delimiter`"
        )
    return layout


def _named(form: TextForm, sample: Sample, shape: Shape) -> CsvLayout | None:
    for index, (line, cells) in enumerate(sample.rows[:MAX_TITLE_ROWS]):
        if is_op(cells[0]) and len(cells) > 1:
            return None  # data has begun, and none of it may be skipped as a title
        known = {shape.column_for(cell) for cell in cells} - {None}
        if len(known) * 2 > min(len(shape.table.columns), len(cells)) and len(known) >= min(2, len(shape.columns)):
            if any(sum(map(bool, above.cells)) >= len(known) > 2 for above in sample.rows[:index]):
                return None
            op_at = shape.op_position(cells, mostly_ops(sample.rows[index + 1 :]))
            slots = shape.match(cells, op_at)
            needed = [
                i for i, slot in enumerate(slots) if i == op_at or (slot and slot not in shape.table.log_only_columns)
            ]
            spare = max(0, usual_width(sample.rows[index + 1 :]) - len(slots))
            trailing = (None,) * spare if _end_blank(sample.rows[index + 1 :], len(slots)) else ()
            return CsvLayout(form, sample.dialect, slots + trailing, op_at, max(needed) + 1, line)
    return None


def _end_blank(rows: Sequence[Row], width: int) -> bool:
    """Whether every row ends in surplus empty fields, as after a trailing delimiter."""
    return all(len(row.cells) > width and not "".join(row.cells[width:]).strip() for row in rows)


def _positional(file: LandedFile, form: TextForm, sample: Sample, shape: Shape) -> tuple[int, CsvLayout]:
    """The layout that fits the most rows, and how many it fits."""
    shared = bool(TRANSACTIONS.search(file.path))
    rows = sample.rows
    if shared:
        table = (shape.table.source.table or shape.table.name).rpartition(".")[2].lower()
        rows = [row for row in rows if len(row.cells) > 1 and row.cells[1].strip().lower() == table]
    hint_line = int(bool(rows) and rows[0].cells[0].lower().startswith("sep="))
    options = list(_arrangements(file, rows, shape, shared))
    committed = shape.table.source.timestamp_column

    def fit(option: tuple[tuple[str | None, ...], int | None, int]) -> tuple[int, bool, int]:
        slots, op_at, min_width = option
        timed = slots.index(committed) if committed and committed in slots else None
        widths = [
            len(cells)
            for _, cells in rows
            if min_width <= len(cells) <= len(slots)
            and (op_at is None or is_op(cells[op_at]) or (not cells[op_at] and FULL_LOAD.search(file.path)))
            and (timed is None or LOOKS_LIKE_TIME.fullmatch(cells[timed]))
        ]
        return len(widths), timed is not None, sum(width in (min_width, len(slots)) for width in widths)

    best = max(options, key=fit)
    if not fit(best)[0] and rows:  # perhaps each row ends in spare delimiters
        spare = [(s + (None,) * (usual_width(rows) - len(s)), o, m) for s, o, m in options if _end_blank(rows, len(s))]
        best = max([best, *spare], key=fit)
    layout = CsvLayout(form, sample.dialect, *best, header_line=hint_line, shared=shared)
    return fit(best)[0] or int(shared and not rows and mostly_ops(sample.rows)), layout


def _arrangements(
    file: LandedFile, rows: Sequence[Row], shape: Shape, shared: bool
) -> Iterator[tuple[tuple[str | None, ...], int | None, int]]:
    """Every way that DMS may lay this table out, likeliest first: the slots, the op's place and the least width."""
    source = shape.table.source
    committed = [name for name in [source.timestamp_column] if name and name not in shape.table.columns]
    for columns in shape.layouts:
        # Ops in the first field of a file without ops would silently shift every value by one.
        codes_as_data = FULL_LOAD.search(file.path) and {row.cells[0] for row in rows} - {"I"}
        may_lack_op = not shared and (not mostly_ops(rows) or codes_as_data)
        starts: list[list[None]] = [[None] * 3] if shared else [[None], []] if may_lack_op else [[None]]
        for start in starts:
            for stamp in [committed, []] if committed else [[]]:
                required = (*start, *stamp, *columns)
                yield (*required, *source.extra_columns), 0 if start else None, len(required)
