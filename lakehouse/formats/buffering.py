"""Hold batches between a reader and what takes them: made ahead by threads, packed as bytes, or spooled."""

import io
import os
import tempfile
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import pyarrow as pa
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

T = TypeVar("T")
R = TypeVar("R")

IN_MEMORY_BYTES = 64 * 2**20
THREADS = min(4, os.cpu_count() or 1)
"""More would only wait for the steps that go in order."""
ITEMS_IN_PLACE = 4
NONCE_BYTES = 12


def prefetched(items: Iterator[T], count: int) -> Iterator[T]:
    """Yield the items, while another thread makes up to `count` more. None must not be one.

    A reader and a writer then keep two cores busy with one large file, since Arrow releases the GIL.
    """
    pool = ThreadPoolExecutor(1)
    try:
        coming = deque(pool.submit(next, items, None) for _ in range(count))
        while (item := coming.popleft().result()) is not None:
            coming.append(pool.submit(next, items, None))
            yield item
    finally:
        pool.shutdown(cancel_futures=True)


def in_parallel(function: Callable[[T], R], items: Iterator[T]) -> Iterator[R]:
    """Like `map`, with errors in the same order too. After the first few items, threads make and map them ahead."""
    for count, item in enumerate(items, 1):
        yield function(item)
        if count == ITEMS_IN_PLACE:
            with ThreadPoolExecutor(THREADS) as pool:
                for result in prefetched((pool.submit(function, later) for later in items), THREADS):
                    yield result.result()


class Slot(NamedTuple):
    """Where a batch is in a spool."""

    offset: int
    size: int


class Spool:
    """Keeps the tables' parts of shared files, or of a log, until each table's turn comes. Threads may share one.

    Nothing in it is masked yet. So what does not fit in memory goes to a file without a name, under a key that only
    this process has.
    """

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES)  # noqa: SIM115 (closed when the spool is dropped)
        self._lock, self._cipher = threading.Lock(), AESGCM(AESGCM.generate_key(256))
        weakref.finalize(self, self._file.close)

    def put(self, batch: pa.RecordBatch) -> Slot:
        data = packed(batch)
        with self._lock:
            offset = self._file.seek(0, io.SEEK_END)
            return Slot(offset, self._file.write(self._cipher.encrypt(offset.to_bytes(NONCE_BYTES), data, None)))

    def get(self, slot: Slot) -> pa.RecordBatch:
        with self._lock:
            self._file.seek(slot.offset)
            data = self._file.read(slot.size)
        return unpacked(self._cipher.decrypt(slot.offset.to_bytes(NONCE_BYTES), data, None))


def packed(batch: pa.RecordBatch) -> bytes:
    """Return the batch as compressed bytes."""
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, batch.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def unpacked(data: bytes) -> pa.RecordBatch:
    return pa.ipc.open_stream(data).read_next_batch()
