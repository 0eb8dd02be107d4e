"""A number for each key, which Arrow has no function for. Keys whose numbers differ are distinct."""

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from lakehouse.iceberg.arrow.bounds import as_counts

Hashes = npt.NDArray[np.uint64]
MAX_WORDS = 8
"""Of a longer text, only the last 64 bytes count."""
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def can_hash(kind: pa.DataType) -> bool:
    return kind in (pa.int32(), pa.int64(), pa.string(), pa.date32()) or pa.types.is_timestamp(kind)


def hashes_of(keys: pa.Table) -> Hashes:
    """Return the same number for equal rows. They must have no nulls."""
    hashes = np.zeros(len(keys), np.uint64)
    for column in (as_counts(column.combine_chunks()) for column in keys.columns):
        is_text = pa.types.is_string(column.type)
        hashes = _mixed(hashes, _of_texts(column) if is_text else column.to_numpy().astype(np.uint64))
    return hashes


def _of_texts(texts: pa.Array) -> Hashes:
    """Take each text eight bytes at a time, from its end."""
    _, offsets, data = texts.buffers()
    bounds = np.frombuffer(offsets, np.int32)[texts.offset : texts.offset + len(texts) + 1].astype(np.int64)
    padded = bytes(8) + (data.to_pybytes() if data else b"")
    ending_at: Hashes = np.ndarray((len(padded) - 7,), "<u8", padded, strides=(1,))
    ends, lengths = bounds[1:], np.diff(bounds)
    hashes = lengths.astype(np.uint64)
    for skipped in range(0, min(int(lengths.max(initial=0)), 8 * MAX_WORDS), 8):
        left = lengths - skipped
        words = ending_at[np.maximum(ends - skipped, 0)] >> (64 - 8 * left.clip(1, 8)).astype(np.uint64)
        hashes = np.where(left > 0, _mixed(hashes, words), hashes)
    return hashes


def _mixed(hashes: Hashes, words: Hashes) -> Hashes:
    product: Hashes = (hashes ^ words) * MULTIPLIER
    product ^= product >> np.uint64(32)
    return product
