"""Tell whether a text's lines end in LF or in CR, although its values may hold either."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice

from lakehouse.errors import UnreadableFileError
from lakehouse.sources.shape import MAX_ROW_BYTES

CR, LF = b"\r", b"\n"
BARE_CR = rb"\r[^\r\n]"  # not part of a CRLF
# Only a whole field is quoted, so the quotes of 12" pipe, and most of JSON's, hide no line end.
FIELD_EDGE = rb"[,;\t|\r\n]"
OPENED = rb'(?:\A(?:\xef\xbb\xbf)?|(?<=%b)) *+"[^"]*+(?:""[^"]*+)*+' % FIELD_EDGE
QUOTED = OPENED + rb'" *+(?:(?=%b)|\Z)' % FIELD_EDGE
QUOTED_OR_CUT_SHORT = OPENED + rb'(?:" *+(?=%b)|"? *+\Z)' % FIELD_EDGE
MIXED = "its lines seem to end in both CR and LF. Save it with one kind, and quote any value that has a line break"


def find(chunks: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Return LF or CR, and the same chunks again. Raises UnreadableFileError if the lines may end in either."""
    rest = iter(chunks)
    taken = list(islice(rest, 1))
    head = b"".join(taken)
    first_feed = _first_feed(head, QUOTED_OR_CUT_SHORT)
    if first_feed is None:  # an LF may yet end a long first row
        taken += _up_to(MAX_ROW_BYTES - len(head), rest)
        head = b"".join(taken)
        first_feed = _first_feed(head, QUOTED_OR_CUT_SHORT if len(head) > MAX_ROW_BYTES else QUOTED)

    line_end = LF
    if has_bare_cr(head[:first_feed]):
        if first_feed is None:
            line_end = CR
        elif head.count(CR) > 2 * head.count(LF):  # fewer are parts of values: DMS only promises to quote an LF
            raise UnreadableFileError(MIXED)
    return line_end, chain(taken, rest)


def has_bare_cr(data: bytes) -> bool:
    """Whether a CR outside quotes has more text after it, so that it may end a line."""
    return CR in data and _first_unquoted(BARE_CR, data, QUOTED) is not None


def _first_feed(head: bytes, quoted: bytes) -> int | None:
    return _first_unquoted(LF, head, quoted) if LF in head else None


def _first_unquoted(wanted: bytes, data: bytes, quoted: bytes) -> int | None:
    """Return the offset at which a pattern first matches outside quoted fields."""
    matches = re.finditer(b"%b|(?P<wanted>%b)" % (quoted, wanted), data)
    return next((match.start() for match in matches if match["wanted"]), None)


def _up_to(size: int, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Yield chunks until they have more than this many bytes."""
    while size >= 0 and (chunk := next(chunks, None)) is not None:
        size -= len(chunk)
        yield chunk
