"""Rewrite a record that Arrow would misjudge: one with a line break, padding, or a quote out of place.

Arrow's parser gives no line numbers, and lets a quote that is never closed swallow the rows after it.
"""

from enum import Enum
from typing import NamedTuple

from lakehouse.sources.dms.csv_layout import Dialect

QUOTE = b'"'
CR, LF = b"\r\n"


class Quotes(Enum):
    IN_ORDER = "in order"
    OPEN = "a value is still open where the text ends"
    BROKEN = "text follows a closing quote"


class Record(NamedTuple):
    fields: list[bytes]
    """As RFC 4180 writes them, up to any quote that is at fault."""
    quotes: Quotes
    end: int
    """The offset after its last line, or else that of the quote at fault."""


def split_record(data: bytes, start: int, stop: int, line_end: bytes, dialect: Dialect) -> Record:
    """Return the record that starts at an offset of some whole lines, looking no further than `stop`."""
    delimiter = dialect.delimiter.encode()
    line_stop = data.index(line_end, start)
    if data.find(QUOTE, start, line_stop) < 0:
        texts = data[start:line_stop].rstrip(b"\r").split(delimiter)
        return Record([_unquoted_field(text, dialect) for text in texts], Quotes.IN_ORDER, line_stop + 1)
    fields: list[bytes] = []
    while True:
        while dialect.padded and data.startswith(b" ", start):
            start += 1
        if data.startswith(QUOTE, start):
            closing = _closing_quote(data, start, stop)
            if closing < 0:
                return Record(fields, Quotes.OPEN, start)
            if closing > line_stop:
                line_stop = data.index(line_end, closing)
            end = _field_end(data, delimiter, closing, line_stop)
            if data[closing + 1 : end].strip(b" \r"):
                return Record(fields, Quotes.BROKEN, closing)
            fields.append(data[start : closing + 1])
        else:
            end = _field_end(data, delimiter, start, line_stop)
            text = data[start:end]
            fields.append(_unquoted_field(text.rstrip(b"\r") if end == line_stop else text, dialect))
        if end == line_stop:
            return Record(fields, Quotes.IN_ORDER, end + 1)
        start = end + len(delimiter)


def _closing_quote(data: bytes, opening: int, stop: int) -> int:
    """Return the offset of the next quote that is not doubled, or -1."""
    quote = data.find(QUOTE, opening + 1, stop)
    while quote >= 0 and data.startswith(QUOTE, quote + 1):
        quote = data.find(QUOTE, quote + 2, stop)
    return quote


def _field_end(data: bytes, delimiter: bytes, start: int, line_stop: int) -> int:
    end = data.find(delimiter, start, line_stop)
    return line_stop if end < 0 else end


def _unquoted_field(text: bytes, dialect: Dialect) -> bytes:
    """Return the field without its padding. It gains quotes only if it must, because they tell text from null."""
    if dialect.padded:
        text = text.strip(b" ")
    if CR in text or LF in text or ord(dialect.separator) in text:
        return QUOTE + text.replace(QUOTE, 2 * QUOTE) + QUOTE
    return text
