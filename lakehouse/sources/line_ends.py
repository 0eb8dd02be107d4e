"""Tell whether a text's lines end in LF or in CR, although its values may hold either."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, pairwise

from lakehouse.errors import UnreadableFileError
from lakehouse.sources.shape import MAX_ROW_BYTES

CR, LF = b"\r", b"\n"
BARE_CR = rb"\r(?=[^\r\n])"  # not part of a CRLF
DELIMITERS = ",;\t|"
MIXED = "its lines seem to end in both CR and LF. Save it with one kind, and quote any value that has a line break"


def find(chunks: Iterable[bytes], delimiter: str | None) -> tuple[bytes, Iterator[bytes]]:
    """Return LF or CR, and the same chunks again. Raises UnreadableFileError if the lines may end in either."""
    rest = iter(chunks)
    taken = list(islice(rest, 1))
    head, is_cut_short = b"".join(taken), True
    has_feed = _has_unquoted(LF, head, delimiter, is_cut_short)
    if not has_feed:  # an LF may yet end a long first row
        taken += _up_to(MAX_ROW_BYTES - len(head), rest)
        head = b"".join(taken)
        is_cut_short = len(head) > MAX_ROW_BYTES
        has_feed = _has_unquoted(LF, head, delimiter, is_cut_short)

    # A few CRs among LFs are parts of values, since DMS only promises to quote an LF.
    may_end_in_cr = not has_feed or (CR in head and head.count(CR) > 2 * head.count(LF))
    ends_in_cr = may_end_in_cr and _has_unquoted(BARE_CR, head, delimiter, is_cut_short)
    if ends_in_cr and has_feed:
        raise UnreadableFileError(MIXED)
    return CR if ends_in_cr else LF, chain(taken, rest)


def refuse_unquoted(line_break: bytes, records: bytes, delimiter: str) -> None:
    """Raise UnreadableFileError if these whole records have this break, LF or BARE_CR, outside quotes."""
    if _has_unquoted(line_break, records, delimiter, is_cut_short=False):
        raise UnreadableFileError(MIXED)


def after_bare_crs(record: bytes, delimiter: str) -> Iterator[bytes]:
    """Yield the further lines that a record would have, if its CRs outside quotes were line ends."""
    starts = _unquoted_ends(BARE_CR, record, delimiter, is_cut_short=False)
    for start, end in pairwise(chain(starts, [len(record)])):
        yield record[start:end]


def _has_unquoted(wanted: bytes, data: bytes, delimiter: str | None, is_cut_short: bool) -> bool:
    return next(_unquoted_ends(wanted, data, delimiter, is_cut_short), None) is not None


def _unquoted_ends(wanted: bytes, data: bytes, delimiter: str | None, is_cut_short: bool) -> Iterator[int]:
    """Yield the offset after each match of a pattern outside quoted fields. Data that is cut short may end in one."""
    if not re.search(wanted, data):
        return
    # Only a whole field is quoted, so the quote of 12" pipe, and most of JSON's, hide no line end.
    edges = [re.escape(edge.encode()) for edge in f"{delimiter or DELIMITERS}\r\n"]
    after_edge = b"|".join([rb"\A(?:\xef\xbb\xbf)?", *(b"(?<=%b)" % edge for edge in edges)])
    opened = rb'(?=[" \xef])(?:%b) {0,9}"[^"]*+(?:""[^"]*+)*+' % after_edge  # the look ahead is only for speed
    closed = rb'" *?(?=%b|\Z)' % b"|".join(edges)
    quoted = b"%b(?:%b)" % (opened, closed + rb"|\Z" if is_cut_short else closed)
    for match in re.finditer(b"%b|(?P<wanted>%b)" % (quoted, wanted), data):
        if match["wanted"]:
            yield match.end()


def _up_to(size: int, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield chunks until they have more than this many bytes."""
    while size >= 0 and (chunk := next(chunks, None)) is not None:
        size -= len(chunk)
        yield chunk
