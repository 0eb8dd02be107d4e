"""Tell whether a text's lines end in LF or in CR, although its values may hold either."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain

from lakehouse.errors import UnreadableFileError
from lakehouse.sources.shape import MAX_ROW_BYTES

CR, LF = b"\r", b"\n"
BOTH = b"both"
BARE_CR = re.compile(rb"\r(?=[^\r\n])")  # not part of a CRLF, and one for a run of them
OPENED = rb'(?<![\w"])"[^"]*+(?:""[^"]*+)*+'  # a quote after a letter or digit, as in 12" pipe, opens nothing
QUOTED = re.compile(OPENED + rb'"')
QUOTED_OR_CUT_SHORT = re.compile(OPENED + rb'"?')
MIXED = "its lines seem to end in both CR and LF. Save it with one kind, and quote any value that has a line break"


def find(chunks: Iterable[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Return LF or CR, and the same chunks again. Raises UnreadableFileError if the lines may end in either.

    CR is only believed at the end of the text, or past the longest row that an LF could end.
    """
    rest, taken, head = iter(chunks), [], b""
    for chunk in rest:
        taken.append(chunk)
        head += chunk
        line_end = _outside_quotes(head, QUOTED_OR_CUT_SHORT)
        if line_end == LF or len(head) > MAX_ROW_BYTES:
            break
    else:
        line_end = _outside_quotes(head, QUOTED)
    if line_end == BOTH:
        raise UnreadableFileError(MIXED)
    return line_end or LF, chain(taken, rest)


def has_bare_cr(lines: bytes) -> bool:
    """Whether these whole lines have a CR that could end one, had they not been cut at LF."""
    return bool(BARE_CR.search(QUOTED.sub(b"x", lines)))


def _outside_quotes(head: bytes, quoted: re.Pattern[bytes]) -> bytes | None:
    """Return the line end that stands outside quotes, or BOTH if CR prevails but LF is there too."""
    if not BARE_CR.search(head):  # as in nearly every file
        return LF if LF in head else None
    unquoted = quoted.sub(b"x", head)
    returns, feeds = BARE_CR.subn(b"", unquoted)[1], unquoted.count(LF)
    if returns > 2 * feeds:  # fewer are taken for parts of values, since DMS only promises to quote an LF
        return BOTH if feeds else CR
    return LF if feeds else None
