"""Files as text: unzipped, decoded, and cut into numbered lines."""

import codecs
import gzip
import io
import zlib
from collections.abc import Iterator
from itertools import chain, islice, pairwise
from typing import IO, NamedTuple

import numpy as np
import numpy.typing as npt

from lakehouse.errors import UnreadableFileError
from lakehouse.formats.shape import MAX_ROW_BYTES

BLOCK_BYTES = 2 * 2**20
GZIP_SIGNATURE = b"\x1f\x8b"
OTHER_SIGNATURES = {b"PK\x03\x04": "a zip archive or a spreadsheet", b"PAR1": "Parquet, but not named .parquet"}
# UTF-32's come first, since one of them starts like one of UTF-16's.
MARKS = {
    codecs.BOM_UTF32_LE: "UTF-32",
    codecs.BOM_UTF32_BE: "UTF-32",
    codecs.BOM_UTF16_LE: "UTF-16",
    codecs.BOM_UTF16_BE: "UTF-16",
    codecs.BOM_UTF8: "UTF-8-sig",
}


class Block(NamedTuple):
    """Some whole lines of a file."""

    first_line: int
    data: bytes
    """In UTF-8."""

    def lines(self) -> list[bytes]:
        """Return each line with its end."""
        return self.data.splitlines(keepends=True)


def line_ends(data: bytes) -> npt.NDArray[np.bool_]:
    """Return which bytes are the last of a line. That spares an object for each line, as `splitlines` makes."""
    codes = np.frombuffer(data, np.uint8)
    is_end: npt.NDArray[np.bool_] = codes == ord("\n")
    if b"\r" in data:
        is_end[:-1] |= (codes[:-1] == ord("\r")) & ~is_end[1:]
    is_end[-1:] = True
    return is_end


def chunks(stream: IO[bytes], encoding: str | None = None) -> Iterator[str]:
    """Yield a file's text, unzipped, about 2 MiB at a time. Raises UnreadableFileError.

    It is in the encoding of its byte-order mark, or else in `encoding`, or else in UTF-8.
    """
    head = next(_unzipped(stream, 4), b"")
    if kind := OTHER_SIGNATURES.get(head):
        raise UnreadableFileError(f"it is {kind}. Save it as CSV, or rename it")
    encoding = next((name for mark, name in MARKS.items() if head.startswith(mark)), encoding or "UTF-8")
    count = 0
    try:
        for chunk in codecs.iterdecode(_unzipped(stream, BLOCK_BYTES), encoding):
            count += 1
            yield chunk
    except UnicodeError as error:
        before = islice(codecs.iterdecode(_unzipped(stream, BLOCK_BYTES), encoding), count)
        line = 1 + sum(chunk.count("\n") for chunk in before)  # only now, as counting takes longer than decoding
        line += error.object.count(b"\n", 0, error.start) if isinstance(error, UnicodeDecodeError) else 0
        raise UnreadableFileError(
            f"line {line} is not valid {encoding.removesuffix('-sig')}. "
            "Set `source.encoding` to the file's encoding, or save it as UTF-8"
        ) from None


def decoded(content: bytes, encoding: str | None = None) -> str:
    """Return a whole file's text, as `chunks` reads it. Raises UnreadableFileError."""
    return "".join(chunks(io.BytesIO(content), encoding))


def lines(stream: IO[bytes], encoding: str | None = None) -> Iterator[bytes]:
    """Yield every line of a file, blank ones too, in UTF-8 and without its end. Raises UnreadableFileError."""
    return chain.from_iterable(block.data.splitlines() for block in blocks(stream, encoding))


def blocks(stream: IO[bytes], encoding: str | None = None) -> Iterator[Block]:
    """Yield a file's lines, which end in LF, CRLF or CR, about 2 MiB at a time. Raises UnreadableFileError."""
    number, pending = 1, b""
    for chunk, following in pairwise(chain(chunks(stream, encoding), [""])):
        data = pending + chunk.encode(errors="backslashreplace")  # only UTF-7 and the like can give half a character
        if number == 1:
            _refuse_binary(data[:4096])
        if len(data) > MAX_ROW_BYTES and len(data.splitlines()[0]) > MAX_ROW_BYTES:
            raise too_long(number)
        # A CR at the very end may be the first half of a CRLF.
        end = max(data.rfind(b"\n"), data.rfind(b"\r", 0, -1)) + 1 if following else len(data)
        data, pending = data[:end], data[end:]
        if data:
            yield Block(number, data)
        if following:
            number += int(np.count_nonzero(line_ends(data)))


def too_long(line: int) -> UnreadableFileError:
    """Return the error for a row that starts at this line and is over the limit."""
    return UnreadableFileError(
        f"line {line}: a row is over the limit of {MAX_ROW_BYTES // 2**20} MiB. Look for a quote that is never closed"
    )


def _unzipped(stream: IO[bytes], size: int) -> Iterator[bytes]:
    """Yield the file's bytes from its start."""
    stream.seek(0)
    is_zipped = stream.read(2) == GZIP_SIGNATURE
    stream.seek(0)
    source = gzip.GzipFile(fileobj=stream, mode="rb") if is_zipped else stream
    try:
        while chunk := source.read(size):
            yield chunk
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        if not is_zipped:
            raise
        cause = str(error).partition(" (")[0]  # the rest may quote the file
        raise UnreadableFileError(f"its gzip is damaged ({cause}). Deliver it again") from None


def _refuse_binary(head: bytes) -> None:
    if len(head) - len(head.translate(None, bytes(range(8)))) > len(head) / 100 + 1:
        raise UnreadableFileError("it is not text. Remove it, or set `source.encoding`")
