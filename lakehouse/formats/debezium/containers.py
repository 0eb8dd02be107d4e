"""Split a sink's file into records, whether it is JSON lines, Avro or Parquet. Its first bytes say which.

A record of Avro or Parquet gets a Kafka Connect schema, and values as Connect would give them.
"""

import base64
import bz2
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import IO, Any

import cramjam
import fastavro
import msgspec
import pyarrow as pa

from lakehouse.columns import column_types
from lakehouse.errors import UnreadableFileError
from lakehouse.formats import tabular, text
from lakehouse.formats.debezium import json_values
from lakehouse.formats.debezium.connect_schemas import from_arrow, from_avro
from lakehouse.formats.landed_files import WatchedStream
from lakehouse.formats.shape import MAX_ROW_BYTES

# A zero byte and the schema's number. UTF-32 starts with zeros too, but then comes a `{` or its mark.
IS_FRAMED = re.compile(rb"\0\0(?!\0[{n\r\n ]|\xfe\xff|\"\0|\0\0\0\0)...", re.DOTALL).match
FRAMED = (
    "it has Kafka's bytes as a schema registry frames them, which is not supported. "
    "Have the sink write JSON, Avro or Parquet files"
)
IS_ONE_DOCUMENT = re.compile(r'\{[ \t]*[\r\n]\s*"|\[\s*\{').match
HAS_NO_SEPARATOR = re.compile(r'(\}|^null)(\{"|null)').search
NEXT_VALUE = re.compile(r"\S").search
VALUES = json.JSONDecoder(parse_int=str, parse_float=str)

PARQUET_STEP_ROWS, PARQUET_STEP_BYTES = 1024, 4 * 2**20
AVRO_HEADER = {
    "type": "record",
    "name": "Header",
    "fields": [
        {"name": "magic", "type": {"type": "fixed", "name": "Magic", "size": 4}},
        {"name": "meta", "type": {"type": "map", "values": "bytes"}},
        {"name": "sync", "type": {"type": "fixed", "name": "Sync", "size": 16}},
    ],
}
TOO_LARGE = f"a block of it is over the limit of {MAX_ROW_BYTES // 2**20} MiB. Write smaller blocks, or shorten its row"


class Record(msgspec.Struct, gc=False):
    """Either a line of JSON, or the schema and payload of a record of Avro or Parquet."""

    number: int
    size: int
    """In bytes."""
    line: bytes | None = None
    schema: bytes = b"null"
    """As JSON, in Kafka Connect's form."""
    payload: Any = None

    def text(self) -> str:
        """Return the line that quarantine keeps, and that can be read again without the file."""
        if self.line is not None:
            return self.line.decode().rstrip("\r")
        return json_values.write_event(json_values.parse(self.schema), self.payload)


def records(stream: IO[bytes], encoding: str | None = None) -> Iterator[Record]:
    """Yield the file's records, numbered from 1. Raises UnreadableFileError."""
    stream.seek(0)
    head = stream.read(8)
    stream.seek(0)
    if head.startswith(b"Obj\x01"):
        return _binary_records(_avro_records, stream, "Avro")
    if head.startswith(b"PAR1"):
        return _binary_records(_parquet_records, stream, "Parquet")
    if IS_FRAMED(head):
        raise UnreadableFileError(FRAMED)
    return _json_records(stream, encoding)


def _json_records(stream: IO[bytes], encoding: str | None) -> Iterator[Record]:
    head = next(text.chunks(stream, encoding), "").strip()
    if IS_ONE_DOCUMENT(head):
        raise UnreadableFileError(
            "it is pretty-printed JSON or a JSON array, which is not supported. Write one event a line, as `jq -c` does"
        )
    if "\n" not in head and "\r" not in head and HAS_NO_SEPARATOR(head):
        yield from _unseparated(text.chunks(stream, encoding))
        return
    for number, line in enumerate(text.lines(stream, encoding), 1):
        is_encoded = line[:3] == b"eyJ" and len(line) % 4 == 0
        yield Record(number, len(line), _from_base64(line) if is_encoded else line)


def _from_base64(line: bytes) -> bytes:
    """Return the event that Aiven's default CSV has in base64, or else the line as it is."""
    try:
        return base64.b64decode(line, validate=True).decode().encode()
    except ValueError:
        return line


def _unseparated(chunks: Iterable[str]) -> Iterator[Record]:
    """Yield JSON values that follow each other without line ends, as Firehose writes them."""
    number, pending = 1, ""
    for chunk in chunks:
        pending, start = (pending + chunk).lstrip(), 0
        with suppress(ValueError, RecursionError):  # the next chunk may have the rest of the value
            while True:
                end = VALUES.raw_decode(pending, start)[1]
                line = pending[start:end].encode()
                yield Record(number, len(line), line)
                number, start = number + 1, found.start() if (found := NEXT_VALUE(pending, end)) else end
        pending = pending[start:]
        if len(pending) > MAX_ROW_BYTES:
            break
    if pending.strip():
        raise UnreadableFileError(
            f"its event {number} is not whole JSON of at most {MAX_ROW_BYTES // 2**20} MiB, "
            "and no line end shows where the next starts. Correct it"
        )


def _binary_records(read: Callable[[Any], Iterator[Record]], stream: IO[bytes], name: str) -> Iterator[Record]:
    watched = WatchedStream(stream)
    try:
        yield from read(watched)
    except UnreadableFileError:
        raise
    except Exception as error:  # for damaged bytes the libraries raise nearly anything, OSError too
        if watched.error:
            raise watched.error from None
        # Only the error's class is named, because its message may quote the file.
        raise UnreadableFileError(f"it is not whole {name} ({type(error).__name__}). Deliver it again") from None


def _avro_records(stream: IO[bytes]) -> Iterator[Record]:
    """Yield the container's records. Raises UnreadableFileError, or nearly anything if the bytes are damaged."""
    header: Any = fastavro.schemaless_reader(stream, AVRO_HEADER)
    written = json.loads(header["meta"]["avro.schema"])
    schema = json.dumps(from_avro(written)).encode()
    # Python's own dates cannot hold `infinity`, so times stay the numbers that they are in JSON too.
    physical = fastavro.parse_schema(_without_logical_types(written), _ignore_default_error=True)
    number = 0
    for count, data in _avro_blocks(stream, header["meta"].get("avro.codec", b"null"), header["sync"]):
        block = io.BytesIO(data)
        for _ in range(count):
            number, start = number + 1, block.tell()
            payload = fastavro.schemaless_reader(block, physical)
            yield Record(number, block.tell() - start, schema=schema, payload=payload)
        if block.read(1):
            raise ValueError("a block has more records than it counts")


def _avro_blocks(stream: IO[bytes], codec: bytes, sync: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield each block's count of records and its bytes. fastavro would unpack one of any size."""
    start, end = stream.tell(), stream.seek(0, io.SEEK_END)
    stream.seek(start)
    while stream.tell() < end:
        count: Any = fastavro.schemaless_reader(stream, "long")
        size: Any = fastavro.schemaless_reader(stream, "long")
        if not 0 <= size <= end - stream.tell():
            raise ValueError("a block is cut off")
        if size > MAX_ROW_BYTES or len(data := _unpacked(stream.read(size), codec)) > MAX_ROW_BYTES:
            raise UnreadableFileError(TOO_LARGE)
        if stream.read(len(sync)) != sync or not 0 <= count <= len(data):
            raise ValueError("a block is damaged")
        yield count, data


def _unpacked(data: bytes, codec: bytes) -> bytes:
    """Return a block's bytes, or just more of them than the limit."""
    match codec:
        case b"null":
            return data
        case b"deflate":
            return zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, MAX_ROW_BYTES + 1)
        case b"bzip2":
            return bz2.BZ2Decompressor().decompress(data, MAX_ROW_BYTES + 1)
        case b"xz":
            return lzma.LZMADecompressor().decompress(data, MAX_ROW_BYTES + 1)
        case b"zstandard":
            return bytes(pa.CompressedInputStream(pa.BufferReader(data), "zstd").read(MAX_ROW_BYTES + 1))
        case b"snappy":
            if cramjam.snappy.decompress_raw_len(data[:-4]) > MAX_ROW_BYTES:
                raise UnreadableFileError(TOO_LARGE)
            return bytes(cramjam.snappy.decompress_raw(data[:-4]))  # a checksum follows
    raise UnreadableFileError("its codec is not one of Avro's. Set the sink's `avro.codec` to deflate")


def _without_logical_types(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_logical_types(member) for member in schema]
    if isinstance(schema, dict):
        return {key: _without_logical_types(value) for key, value in schema.items() if key != "logicalType"}
    return schema


def _parquet_records(stream: WatchedStream) -> Iterator[Record]:
    file = tabular.open_parquet(stream)
    row_type = pa.struct(list(file.schema_arrow))
    # Confluent's sink writes through Avro, whose schema alone keeps Debezium's names for the types.
    written = (file.metadata.metadata or {}).get(b"parquet.avro.schema")
    schema = json.dumps(from_avro(json.loads(written)) if written else from_arrow(row_type)).encode()
    number = 0
    for batch in tabular.within_limit(tabular.parquet_steps(file, PARQUET_STEP_ROWS, PARQUET_STEP_BYTES)):
        size = batch.nbytes // max(1, len(batch))
        for payload in batch.to_struct_array().cast(_with_counts(row_type)).to_pylist(maps_as_pydicts="strict"):
            number += 1
            yield Record(number, size, schema=schema, payload=payload)


def _with_counts(kind: pa.DataType) -> pa.DataType:
    """Return the type with numbers for its times. Python's own dates hold neither `infinity` nor nanoseconds."""
    if pa.types.is_nested(kind):
        return column_types.with_children(kind, _with_counts)
    if pa.types.is_temporal(kind):
        return pa.int32() if kind.bit_width == 32 else pa.int64()
    return kind
