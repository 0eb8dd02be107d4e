"""Group a CSV file's lines into records, and parse those into fields.

Python's `csv` says where each record ends, since Arrow gives no line numbers and lets an open quote swallow the rows
after it. Arrow then parses the fields. A batch of records has these columns:

    line   where the record starts
    raw    its text as it was written
    width  how many fields it has
    fault  what is wrong with its quotes
"""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from lakehouse.errors import UnreadableFileError
from lakehouse.formats import text
from lakehouse.formats.change_batches import OPS
from lakehouse.formats.shape import MAX_ROW_BYTES

BAD_QUOTES = "a quoted value is not closed, or text follows it. Correct the quotes"
FILLERS = ' \t\x1a"'  # 0x1A ends a file on DOS
SCHEMA = pa.schema({"line": pa.int64(), "raw": pa.string(), "width": pa.int32(), "fault": pa.string()})
csv.field_size_limit(max(csv.field_size_limit(), 4 * MAX_ROW_BYTES))


@dataclass(frozen=True)
class Dialect:
    """What stands between a file's fields."""

    delimiter: str = ","
    padded: bool = False
    """Spaces follow every delimiter, so they are layout and not part of the values."""

    @cached_property
    def separator(self) -> str:
        """The delimiter as Arrow gets it, which must be one byte."""
        return self.delimiter if self.delimiter.isascii() else ","


def split(lines: Sequence[bytes], dialect: Dialect, is_last: bool) -> Iterator[tuple[int, list[str], str | None]]:
    """Yield for each record the index after its last line, its cells, and its fault.

    A record with bad quotes is only its first line. One that may go on after these lines is left out.
    """
    start = tried_until = 0
    while start < len(lines):
        # Lines that failed to make one record stand alone, which keeps a file of bad quotes from taking square time.
        first, may_go_on = start, start >= tried_until
        reader = _reader(map(lines.__getitem__, range(first, len(lines) if may_go_on else first + 1)), dialect)
        try:
            for row in reader:
                start = first + reader.line_num
                yield start, row or [""], None
        except csv.Error:
            if may_go_on and not is_last and first + reader.line_num == len(lines):
                return
            tried_until = max(tried_until, first + reader.line_num - 1)
            start += 1
            yield start, cells(lines[start - 1].decode(), dialect), BAD_QUOTES


def cells(record: str, dialect: Dialect) -> list[str]:
    """Return one record's values, as far as its quotes allow."""
    return next(_reader(record.encode().splitlines(keepends=True), dialect, strict=False), None) or [""]


def from_blocks(blocks: Iterable[text.Block], dialect: Dialect) -> Iterator[pa.RecordBatch]:
    """Yield all records, blank ones too. Raises UnreadableFileError for one that is too long."""
    rest = text.Block(0, b"")  # the lines of a record that is still open at the end of a block
    for block, following in pairwise(chain(blocks, [None])):
        assert block
        whole = text.Block(rest.first_line, rest.data + block.data) if rest.data else block
        records, rest = _records(whole, dialect, is_last=following is None)
        if len(whole.data) > MAX_ROW_BYTES:
            if too_long := records.filter(pc.greater(pc.binary_length(records["raw"]), MAX_ROW_BYTES)):
                raise text.too_long(too_long["line"][0].as_py())
            if len(rest.data) > MAX_ROW_BYTES:
                raise text.too_long(rest.first_line)
        yield records


def from_texts(texts: Sequence[tuple[int, str]], dialect: Dialect) -> pa.RecordBatch:
    """Return the records that quarantine has kept, each as its line and its text."""
    rows = []
    for line, raw in texts:
        lines = raw.encode().splitlines(keepends=True) or [b""]
        end, found, fault = next(split(lines, dialect, is_last=True))
        if end < len(lines) or "\ufffd" in raw:  # it is several records, or has bytes that could not be decoded
            fault = "its text is damaged. Correct the line in its file"
        rows.append({"line": line, "raw": raw, "width": len(found), "fault": fault})
    return pa.RecordBatch.from_pylist(rows, SCHEMA)


def has_text(records: pa.RecordBatch, dialect: Dialect) -> pa.Array:
    """Return which records are more than delimiters, spaces and quotes."""
    trim = pc.ascii_ltrim if dialect.delimiter.isascii() else pc.utf8_ltrim
    return pc.binary_length(trim(records["raw"], dialect.delimiter + FILLERS)).cast(pa.bool_())


def refuse_swallowed_changes(records: pa.RecordBatch, dialect: Dialect, leading_fields: int) -> None:
    """Raise UnreadableFileError for a quoted value in which a line starts with an op and has this many fields.

    Two stray quotes make valid CSV, in which the rows between them are one value that no mask covers.
    """
    edge, padding = re.escape(dialect.delimiter), " *" if dialect.padded else ""
    field = rf"{edge}{padding}[^{edge}\s][^{edge}\r\n]*"  # so that `I, John, declare` is only text
    change = re.compile(rf'(?i)[\r\n][ \t"]*(?:{"|".join(OPS)})[ "]*{field * (leading_fields - 1)}')
    for row in records.filter(pc.match_substring_regex(records["raw"], r"[\r\n]")).to_pylist():
        if change.search(row["raw"]):
            raise UnreadableFileError(
                f"line {row['line']}: a quoted value runs over a line that starts like a change. Close the quote. "
                "If the value is right, add the file's name to `source.trust_quotes_in`"
            )


def parse_fields(records: pa.RecordBatch, dialect: Dialect, width: int, nulls: Sequence[str]) -> list[pa.Array]:
    """Return `width` columns of text. A field is null if the record lacks it, or if it is one of `nulls`, unquoted."""
    widths = records["width"].to_numpy()
    separator, lines = dialect.separator, records["raw"].fill_null("")
    is_irregular = (widths > width) | records["fault"].is_valid().to_numpy(zero_copy_only=False)
    is_irregular |= dialect != Dialect(separator)
    counts = np.minimum(widths, width)
    if is_irregular.any():
        rewritten = [_regular(raw, dialect, width) for raw in lines.filter(is_irregular).to_pylist()]
        counts[is_irregular] = list(map(len, rewritten))
        lines = pc.replace_with_mask(lines, is_irregular, pa.array(map(separator.join, rewritten), pa.string()))
    if counts.min() < width:
        lines = pc.binary_join_element_wise(lines, pc.binary_repeat(separator, width - counts), "")
    joined = pc.binary_join(pa.ListArray.from_arrays([0, len(lines)], lines), f"\n{separator}")[0].as_buffer()
    # An empty field goes first, so that Arrow can take no record for an empty line or a byte order mark.
    data = b"".join([separator.encode(), joined, b"\n"])
    names = [str(place) for place in range(width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=["empty", *names]),
        pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True),
        pyarrow.csv.ConvertOptions(
            check_utf8=False,
            include_columns=names,
            column_types=dict.fromkeys(names, pa.string()),
            null_values=nulls,
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    fields = list(table.combine_chunks().to_batches()[0].columns)
    for place in range(counts.min(), width):
        fields[place] = pc.if_else(counts > place, fields[place], None)
    return fields


def _records(block: text.Block, dialect: Dialect, is_last: bool) -> tuple[pa.RecordBatch, text.Block]:
    """Return the whole records in these lines, and the lines that are left."""
    data = block.data
    offsets = np.append(0, np.flatnonzero(text.line_ends(data)) + 1)

    def texts(edges: np.typing.NDArray[np.int64]) -> pa.Array:
        buffers = pa.py_buffer(offsets[edges].astype(np.int32)), pa.py_buffer(data)
        return pc.ascii_rtrim(pa.StringArray.from_buffers(len(edges) - 1, *buffers), "\r\n")

    # As a rule each line is a record. Then only those with a quote need Python, which is several times as slow.
    edges = np.arange(len(offsets))
    raw = texts(edges)
    widths: Any = _counts(dialect.delimiter, data, offsets) + 1
    faults = pa.nulls(len(raw), pa.string())
    quoted = np.flatnonzero(_counts('"', data, offsets)) if b'"' in data else edges[:0]
    lines = (data[start:end] for start, end in zip(offsets[quoted].tolist(), offsets[quoted + 1].tolist(), strict=True))
    try:
        counted = list(map(len, _reader(lines, dialect)))
    except csv.Error:
        counted = []
    if len(counted) == len(quoted):
        widths[quoted] = counted
    else:
        found = [(end, len(row), fault) for end, row, fault in split(block.lines(), dialect, is_last)]
        edges = np.array([0, *(end for end, _, _ in found)])
        raw, widths, faults = texts(edges), [width for _, width, _ in found], [fault for _, _, fault in found]
    records = pa.record_batch([edges[:-1] + block.first_line, raw, widths, faults], schema=SCHEMA)
    return records, text.Block(block.first_line + int(edges[-1]), data[offsets[edges[-1]] :])


def _counts(character: str, data: bytes, offsets: np.typing.NDArray[np.int64]) -> np.typing.NDArray[np.int32]:
    """Return how often the character is in each of the lines at these offsets. Arrow takes three times as long."""
    codes, (first, *others) = np.frombuffer(data, np.uint8), character.encode()
    places = np.flatnonzero(codes == first)
    for distance, code in enumerate(others, 1):
        places = places[codes[places + distance] == code]
    return np.diff(np.searchsorted(places, offsets)).astype(np.int32)


def _reader(lines: Iterable[bytes], dialect: Dialect, strict: bool = True) -> Any:
    decoded = map(bytes.decode, lines)
    return csv.reader(decoded, delimiter=dialect.delimiter, skipinitialspace=dialect.padded, strict=strict)


def _regular(record: str, dialect: Dialect, width: int) -> list[str]:
    """Return a record's first fields as Arrow reads them. Each keeps its quotes, because they tell text from null."""
    edge, padding = re.escape(dialect.delimiter), " *" if dialect.padded else ""
    pattern = rf'{edge}{padding}(?:("(?:[^"]++|"")*+")(?={edge}|\Z)|([^{edge}]*))'
    fields = []
    for match in islice(re.finditer(pattern, dialect.delimiter + record), width):
        field = match[1] or (match[2].rstrip(" ") if dialect.padded else match[2])
        if not match[1] and (field.startswith('"') or any(mark in field for mark in dialect.separator + "\r\n")):
            field = '"' + field.replace('"', '""') + '"'
        fields.append(field)
    return fields
