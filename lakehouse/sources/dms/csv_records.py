"""Group a CSV file's lines into records, and have Arrow parse them into fields.

A batch of records has these columns:

    line     where the record starts
    raw      its text as it was written
    regular  its first fields as RFC 4180 writes them, no more than the layout has
    width    how many fields it has
    fault    what is wrong with its bytes or its quotes
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from lakehouse.errors import UnreadableFileError
from lakehouse.sources import changes, line_ends, text
from lakehouse.sources.dms.csv_layout import Dialect
from lakehouse.sources.dms.csv_quotes import QUOTE, Quotes, Record, split_record
from lakehouse.sources.shape import MAX_ROW_BYTES

FILLERS = ' \t\r\x1a"'  # 0x1A ends a file on DOS
BAD_QUOTES = "a quoted value is not closed, or text follows it. Correct the quotes"
ANY_WIDTH = 2**30
SCHEMA = pa.schema(
    {"line": pa.int64(), "raw": pa.string(), "regular": pa.string(), "width": pa.int32(), "fault": pa.string()}
)


def from_blocks(blocks: Iterable[text.Block], dialect: Dialect, width: int) -> Iterator[pa.RecordBatch]:
    """Yield the records that are not blank. Raises UnreadableFileError for one that is too long."""
    rest = None  # the lines of a record that is still open at the end of a block
    for block in blocks:
        if rest:
            block = rest._replace(data=rest.data + block.data, faults=rest.faults | block.faults)
        records, rest = _records(block, dialect, width, is_last=False)
        yield records
    if rest:
        yield _records(rest, dialect, width, is_last=True)[0]


def from_texts(texts: Sequence[tuple[int, str]], dialect: Dialect, width: int, encoding: str | None) -> pa.RecordBatch:
    """Return the records that quarantine has kept, each as its line and its text."""
    rows = []
    for line, raw in texts:
        data = raw.encode() + b"\n"
        record = split_record(data, 0, len(data), b"\n", dialect)
        fault = None
        if text.REPLACEMENT in raw:
            fault = text.undecodable(encoding)
        elif record.quotes is not Quotes.IN_ORDER:
            fault = BAD_QUOTES
        regular = _regular(record, dialect, width)
        rows.append({"line": line, "raw": raw, "regular": regular, "width": len(record.fields), "fault": fault})
    return pa.RecordBatch.from_pylist(rows, SCHEMA)


def cut_to(width: int, records: pa.RecordBatch, dialect: Dialect) -> pa.RecordBatch:
    """Return records that were made with `ANY_WIDTH` as if they had been made with this width."""
    is_wider = pc.greater(records["width"], width)
    if not is_wider.true_count:
        return records
    plain = Dialect(dialect.separator)
    lines = (regular.encode() + b"\n" for regular in records["regular"].filter(is_wider).to_pylist())
    cut = [_regular(split_record(line, 0, len(line), b"\n", plain), plain, width) for line in lines]
    regular = pc.replace_with_mask(records["regular"], is_wider, pa.array(cut, pa.string()))
    return records.set_column(SCHEMA.get_field_index("regular"), "regular", regular)


def parse_fields(records: pa.RecordBatch, dialect: Dialect, width: int, null_value: str | None) -> list[pa.Array]:
    """Return `width` columns of text. A field that a record lacks is null."""
    widths = records["width"].to_numpy()
    separator, lines = dialect.separator, records["regular"]
    if widths.min() < width:
        lines = pc.binary_join_element_wise(lines, pc.binary_repeat(separator, width - np.clip(widths, 1, width)), "")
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
            null_values=[null_value or ""],
            strings_can_be_null=True,
            quoted_strings_can_be_null=False,
        ),
    )
    fields = list(table.combine_chunks().to_batches()[0].columns)
    for place in range(widths.min(), width):
        fields[place] = pc.if_else(widths > place, fields[place], None)
    return fields


def _records(
    block: text.Block, dialect: Dialect, width: int, is_last: bool
) -> tuple[pa.RecordBatch, text.Block | None]:
    """Return the block's whole records, and its lines from the start of one that goes on in the next block."""
    data = np.frombuffer(block.data, np.uint8)
    offsets = np.append(0, np.flatnonzero(data == ord(block.line_end)) + 1)
    widths, is_irregular = _measure(block, offsets, dialect)
    rewritten, count = _split_irregular(block, offsets, is_irregular | (widths > width), dialect, is_last)

    starts_record, is_rewritten = np.ones(count, bool), np.zeros(count, bool)
    faults = {}
    for row, record in rewritten.items():
        is_rewritten[row], widths[row] = True, len(record.fields)
        starts_record[row + 1 : offsets.searchsorted(record.end)] = False
        if record.quotes is not Quotes.IN_ORDER:
            faults[row] = BAD_QUOTES
    rows = np.flatnonzero(starts_record)
    for line, fault in block.faults.items():
        if 0 <= line - block.first_line < count:
            faults[rows[rows.searchsorted(line - block.first_line, "right") - 1]] = fault

    raw = regular = _texts(block, np.append(offsets[rows], offsets[count]))
    if rewritten:
        texts = pa.array([_regular(record, dialect, width) for record in rewritten.values()], pa.string())
        regular = pc.replace_with_mask(raw, is_rewritten[rows], texts)
    reasons = changes.spread(list(faults.values()), rows.searchsorted(list(faults)).tolist(), len(rows))
    records = pa.record_batch([rows + block.first_line, raw, regular, widths[rows], reasons], schema=SCHEMA)

    has_text = pc.not_equal(pc.utf8_ltrim(raw, dialect.delimiter + FILLERS), "")
    rest = block._replace(first_line=block.first_line + count, data=block.data[offsets[count] :])
    return records.filter(has_text) if has_text.false_count else records, rest if rest.data else None


def _measure(
    block: text.Block, offsets: NDArray[np.int64], dialect: Dialect
) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    """Return how many fields each line has, and whether it is anything but one whole record of RFC 4180."""
    data, starts, ends = np.frombuffer(block.data, np.uint8), offsets[:-1], offsets[1:] - 1
    if dialect.padded or dialect.delimiter != dialect.separator:
        return np.zeros(len(starts), np.int32), np.ones(len(starts), bool)
    is_delimiter, is_irregular = data == ord(dialect.delimiter), np.zeros(len(starts), bool)

    other_break = b"\r" if block.line_end == b"\n" else b"\n"  # text to us, but a line end to Arrow
    if other_break in block.data:
        is_irregular |= pc.match_substring(_texts(block, offsets), other_break).to_numpy(zero_copy_only=False)

    if QUOTE in block.data:
        quotes = np.flatnonzero(data == ord(QUOTE))
        quotes_before = quotes.searchsorted(offsets)
        counts = np.diff(quotes_before)
        is_opening = (np.arange(len(quotes)) - np.repeat(quotes_before[:-1], counts)) % 2 == 0  # within its line
        # A quote opens after the edge of a field, and closes before one. A doubled quote does both.
        neighbours = data[np.where(is_opening, quotes - 1, quotes + 1)]
        is_at_edge = np.isin(neighbours, list(dialect.delimiter.encode() + QUOTE + b"\r\n"))
        is_irregular[ends.searchsorted(quotes[~is_at_edge])] = True
        is_irregular |= counts % 2 == 1
        # A delimiter counts from each closing quote to the next quote. The odd quote of a line opens nothing.
        is_opening[quotes_before[1:][counts % 2 == 1] - 1] = False
        is_delimiter &= np.repeat(np.append(True, ~is_opening), np.diff(quotes, prepend=0, append=len(data)))
    return np.diff(np.flatnonzero(is_delimiter).searchsorted(offsets)).astype(np.int32) + 1, is_irregular


def _split_irregular(
    block: text.Block, offsets: NDArray[np.int64], is_irregular: NDArray[np.bool_], dialect: Dialect, is_last: bool
) -> tuple[dict[int, Record], int]:
    """Return the irregular records by the index of their first line, and how many lines belong to whole records."""
    records: dict[int, Record] = {}
    taken_until = tried_until = 0
    rows = np.flatnonzero(is_irregular)
    for row, start, end in zip(rows.tolist(), offsets[rows].tolist(), offsets[rows + 1].tolist(), strict=True):
        if start < taken_until:
            continue
        # Lines that failed to make one record stand alone, which keeps a file of bad quotes from taking square time.
        may_go_on = end > tried_until
        record = split_record(block.data, start, len(block.data) if may_go_on else end, block.line_end, dialect)
        is_unfinished = record.quotes is Quotes.OPEN and may_go_on and not is_last
        if (len(block.data) if is_unfinished else record.end) - start > MAX_ROW_BYTES + 1:
            raise text.too_long(block.first_line + row)
        if is_unfinished:
            return records, row
        if record.quotes is not Quotes.IN_ORDER:  # then it costs only its first line
            tried_until = max(tried_until, record.end)
            tried = block.data[start : block.data.index(block.line_end, record.end)]
            _refuse_joined_rows(tried, block.line_end, dialect)  # line by line, a closing quote passes for an opening
            record = split_record(block.data, start, end, block.line_end, dialect)._replace(end=end)
        _refuse_joined_rows(block.data[start : record.end], block.line_end, dialect)
        records[row], taken_until = record, record.end
    return records, len(is_irregular)


def _refuse_joined_rows(lines: bytes, line_end: bytes, dialect: Dialect) -> None:
    """Refuse a line end of the other kind. In a shared file, the change after it would go to the wrong table."""
    if line_end == line_ends.CR:
        line_ends.refuse_unquoted(line_ends.LF, lines, dialect.delimiter)
    elif line_ends.CR in lines:  # DMS may leave a value's CR unquoted, so only one before a change counts
        for line in line_ends.after_bare_crs(lines.lstrip(line_ends.CR), dialect.delimiter):
            first_field, delimiter, _ = line.decode().partition(dialect.delimiter)
            if delimiter and changes.is_op(first_field.replace('"', "")):
                raise UnreadableFileError(line_ends.MIXED)


def _regular(record: Record, dialect: Dialect, width: int) -> bytes:
    return dialect.separator.encode().join(record.fields[:width])


def _texts(block: text.Block, offsets: NDArray[np.int64]) -> pa.Array:
    """Return the block's text between each offset and the next, without the line end."""
    buffers = pa.py_buffer(offsets.astype(np.int32)), pa.py_buffer(block.data)
    return pc.ascii_rtrim(pa.StringArray.from_buffers(len(offsets) - 1, *buffers), block.line_end + b"\r")
