"""Version 1 of PostgreSQL's `pgoutput` messages, as batches of text. Our MySQL engine writes the same messages.

Python only sorts the messages by table. NumPy then walks all of one table's at once, a column at a time.
"""

import json
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lakehouse.columns.column_types import TIMESTAMP

BEGIN, COMMIT, RELATION, TRUNCATE, INSERT, UPDATE, DELETE = b"BCRTIUD"
DOUBT = ord("?")
"""Not PostgreSQL's: a statement may have changed a table's rows without logging them."""
NEW_ROW, TEXT, UNCHANGED = b"Ntu"
BEGINS = np.dtype([("kind", "u1"), ("position", ">i8"), ("time", ">i8"), ("xid", ">u4")])
MICROS_TO_2000 = 946_684_800_000_000
COMMIT_POSITION = "_cdc_commit"
Numbers = NDArray[np.int64]
Flags = NDArray[np.bool_]


class Relation(NamedTuple):
    """A table's columns, as the changes that follow have them."""

    oid: bytes
    name: str
    columns: list[str]
    identity: set[str]
    """Those that a delete has, and an update if it changes any of them."""


def relation(message: bytes) -> Relation:
    schema, name, rest = message[5:].split(b"\0", 2)
    columns, identity, at = [], set(), 3
    for _ in range(int.from_bytes(rest[1:3])):
        end = rest.index(b"\0", at + 1)
        columns.append(rest[at + 1 : end].decode())
        if rest[at] & 1:
            identity.add(columns[-1])
        at = end + 9
    return Relation(message[1:5], f"{schema.decode()}.{name.decode()}", columns, identity)


def doubt(table: str, position: int) -> bytes:
    return bytes([DOUBT]) + position.to_bytes(8) + table.encode()


def position_of(begin: bytes) -> int:
    """Return where a transaction commits, or a doubt arose."""
    return int.from_bytes(begin[1:9])


def time_of(begin: bytes) -> float:
    return (int.from_bytes(begin[9:17], signed=True) + MICROS_TO_2000) / 1e6


def position_after(commit: bytes) -> int:
    return int.from_bytes(commit[10:18])


def truncated(message: bytes) -> list[bytes]:
    """Return the oids of the tables that it empties."""
    return [oid for (oid,) in struct.iter_unpack("4s", message[6:])]


def truncate(begin: bytes) -> pa.RecordBatch:
    return pa.record_batch({"_cdc_op": ["T"], **_commits(np.frombuffer(begin, BEGINS))})


def changes(
    messages: Sequence[bytes], begins: Sequence[bytes], names: Sequence[str | None], key: Sequence[str], first: int
) -> pa.RecordBatch:
    """Return one table's inserts, updates and deletes, with each value as text.

    An update that changes the key, or has none, becomes a delete and an insert.

    Args:
        begins: For each message, the one that began its transaction.
        names: The name here of each of the relation's columns, or None to leave it out.
        first: How many of the table's changes came before these.
    """
    data, count = b"".join([*messages, bytes(8)]), len(messages)
    sizes = np.fromiter(map(len, messages), np.int64, count)
    starts, octets = np.cumsum(sizes) - sizes, np.frombuffer(data, np.uint8)
    ops, has_old = octets[starts], octets[starts + 5] != NEW_ROW
    old, _, after_old = _rows(data, starts + 5, has_old, names)
    new, left_out, _ = _rows(data, after_old, ops != DELETE, names)
    for name in left_out:  # the old row has such a value if it is whole, or if that is its key
        new[name] = pc.if_else(left_out[name], old[name], new[name])
        left_out[name] &= new[name].is_null().to_numpy(zero_copy_only=False)

    is_split = (ops == UPDATE) & has_old
    if key:
        differs = [pc.not_equal(old[name], new[name]).fill_null(False).to_numpy(zero_copy_only=False) for name in key]
        is_split &= np.any(differs, axis=0)
    origin = np.repeat(np.arange(count), 1 + is_split)
    is_old = (ops == DELETE)[origin] | np.append(origin[:-1] == origin[1:], False)
    commits = np.frombuffer(b"".join(begins), BEGINS)[origin]
    op = np.where(is_old, 0, np.where((is_split | (ops == INSERT))[origin], 1, 2))
    columns = {"_cdc_op": pa.array(["D", "I", "U"]).take(op), **_commits(commits)}
    if key and is_split.any():  # a position of 20 characters, which only they share, pairs the two halves
        halves = zip(commits["position"].tolist(), (origin + first).tolist(), is_split[origin].tolist(), strict=True)
        columns["_cdc_position"] = pa.array(
            [f"{at:013X}{n % 16**7:07X}" if is_half else None for at, n, is_half in halves]
        )
    if left_out:
        columns["_cdc_unchanged"] = _listed(left_out).take(pa.array(origin, mask=is_old))
    rows = np.where(is_old, origin, origin + count)
    return pa.record_batch(columns | {name: pa.concat_arrays([old[name], new[name]]).take(rows) for name in new})


def _rows(
    data: bytes, at: Numbers, is_present: Flags, names: Sequence[str | None]
) -> tuple[dict[str, pa.Array], dict[str, Flags], Numbers]:
    """Return the values of the rows that start at these places, where each column is left out, and the rows' ends."""
    if not is_present.any():
        return dict.fromkeys(filter(None, names), pa.nulls(len(at), pa.string())), {}, at
    octets, lengths = np.frombuffer(data, np.uint8), np.ndarray(len(data) - 3, ">u4", data, strides=(1,))
    values, left_out, at = {}, {}, at + 3 * is_present
    for name in names:
        kinds = octets[at] * is_present
        is_text = kinds == TEXT
        start = at + is_present + 4 * is_text
        at = start + lengths[at + 1] * is_text
        if name:
            # Every other element of this array is a value, and the rest are what lies between two.
            offsets = np.column_stack([start, at]).astype(np.int32)
            spans = pa.Array.from_buffers(pa.binary(), 2 * len(at) - 1, [None, *map(pa.py_buffer, (offsets, data))])
            values[name] = spans.take(pa.array(np.arange(0, 2 * len(at), 2), mask=~is_text)).cast(pa.string())
            if (kinds == UNCHANGED).any():
                left_out[name] = kinds == UNCHANGED
    return values, left_out, at


def _commits(begins: NDArray[np.void]) -> dict[str, pa.Array]:
    times = begins["time"].astype(np.int64) + MICROS_TO_2000
    return {
        COMMIT_POSITION: pa.array(begins["position"].astype(np.int64)),
        "_cdc_committed_at": pa.array(times, TIMESTAMP),
    }


def _listed(left_out: Mapping[str, Flags]) -> pa.Array:
    """Return for each row the JSON array of the columns that it leaves out."""
    sets, rows = np.unique(np.column_stack(list(left_out.values())), axis=0, return_inverse=True)
    listed = ([name for name, is_in in zip(left_out, one, strict=True) if is_in] for one in sets)
    texts = [json.dumps(names, ensure_ascii=False, separators=(",", ":")) if names else None for names in listed]
    return pa.array(texts, pa.string()).take(rows)
