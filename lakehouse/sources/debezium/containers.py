"""Split a file into records, whether it is JSON lines, Avro or Parquet. Its first bytes say which."""

import io
import re
from collections.abc import Callable, Iterator
from typing import IO, Any

from lakehouse.errors import UnreadableFileError
from lakehouse.sources import changes, text
from lakehouse.sources.debezium import avro, parquet
from lakehouse.sources.debezium.records import Record
from lakehouse.sources.shape import MAX_ROW_BYTES

# A zero byte and the schema's number. UTF-32 starts with zeros too, but then comes a `{` or its mark.
IS_FRAMED = re.compile(rb"\0\0(?!\0[{n\r\n ]|\xfe\xff|\"\0|\0\0\0\0)...", re.DOTALL).match
FRAMED = (
    "it has Kafka's bytes as a schema registry frames them, which is not supported. "
    "Have the sink write JSON, Avro or Parquet files"
)
IS_ONE_DOCUMENT = re.compile(rb'\s*(\{[ \t]*[\r\n]\s*"|\[\s*\{)').match


def records(stream: IO[bytes], encoding: str | None = None) -> Iterator[Record]:
    """Yield the file's records, numbered from 1. Raises UnreadableFileError."""
    stream.seek(0)
    head = stream.read(8)
    stream.seek(0)
    if head.startswith(b"Obj\x01"):
        return _binary(avro.records, stream, "Avro")
    if head.startswith(b"PAR1"):
        return _binary(parquet.records, stream, "Parquet")
    if IS_FRAMED(head):
        raise UnreadableFileError(FRAMED)
    return _lines(stream, encoding)


def _lines(stream: IO[bytes], encoding: str | None) -> Iterator[Record]:
    for block in text.blocks(stream, encoding):
        if block.first_line == 1 and IS_ONE_DOCUMENT(block.data):
            raise UnreadableFileError(
                "it is pretty-printed JSON or a JSON array, which is not supported. "
                "Write one event a line, as `jq -c` does"
            )
        for number, line in enumerate(block.data.split(block.line_end)[:-1], block.first_line):
            yield Record(number, len(line), line, block.faults.get(number))


def _binary(read: Callable[[Any], Iterator[Record]], stream: IO[bytes], name: str) -> Iterator[Record]:
    watched = _Watched(stream)
    try:
        for record in read(watched):
            if record.size > MAX_ROW_BYTES:
                raise changes.record_too_long(record.number)
            yield record
    except UnreadableFileError:
        raise
    except Exception as error:  # for damaged bytes the libraries raise nearly anything, OSError too
        if watched.error:
            raise watched.error from None
        # Only the error's class is named, because its message may quote the file.
        raise UnreadableFileError(f"it is not whole {name} ({type(error).__name__}). Deliver it again") from None


class _Watched(io.RawIOBase):
    """A stream that remembers its own error, to tell a failed download from a damaged file."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.error: Exception | None = None
        self.size = stream.seek(0, io.SEEK_END)
        stream.seek(0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        # A damaged length must not reserve more memory than the file has bytes.
        return bytes(self._call(self.stream.read, self.size if size < 0 else min(size, self.size)))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_SET and not 0 <= offset <= self.size:
            raise ValueError("an offset outside the file")
        return int(self._call(self.stream.seek, offset, whence))

    def tell(self) -> int:
        return int(self._call(self.stream.tell))

    def _call(self, method: Callable[..., Any], *arguments: int) -> Any:
        try:
            return method(*arguments)
        except Exception as error:
            self.error = error
            raise
