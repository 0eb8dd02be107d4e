"""Upsert into a table at one snapshot: find the rows of some keys, and write what replaces them."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.errors import LakehouseError
from lakehouse.iceberg.arrow.bounds import KeyRanges
from lakehouse.iceberg.arrow.file_reader import NO_POSITIONS, PlannedFile, Positions, deleted_positions, opened
from lakehouse.iceberg.arrow.file_writer import Destination, Output, conformed, write_clustered, write_deletes

DELETE = "_cdc_delete"
THREADS, SECONDS_ALONE = 4, 0.015
GROUPS_AT_A_TIME = 8
SIEVE_SLOTS_PER_KEY = 16
Mask = npt.NDArray[np.bool_]
T = TypeVar("T")
R = TypeVar("R")


class Found(NamedTuple):
    """The live rows of some keys. All but the last two have one element for each row."""

    rows: pa.Table
    matches: Positions
    """The index of the row's key among those asked for. A key that another writer has repeated matches twice."""
    files: Positions
    """The index of the row's file in the target."""
    positions: Positions
    deleted: Mapping[int, Positions]
    """What the `own_deletes` of those files hold already."""
    keys: KeyRanges

    def filter(self, mask: Mask) -> Found:
        rows = self.rows.filter(mask) if self.rows.num_columns else self.rows
        return Found(rows, self.matches[mask], self.files[mask], self.positions[mask], self.deleted, self.keys)


class Upserted(NamedTuple):
    """What `Target.upsert` wrote, and the old and new rows that it had in hand."""

    output: Output
    found: Found
    """The old rows of all the keys."""
    removed: Found
    """Those among them that were deleted or updated."""
    added: pa.Table
    """The new rows, in all of the table's columns: the updated ones, and then the inserted."""
    inserted: int


class _Hits(NamedTuple):
    rows: pa.Table
    matches: Positions
    positions: Positions
    deleted: Positions


@dataclass(frozen=True)
class Target:
    """Column names match in any case, and a null key matches a null."""

    destination: Destination
    key: Sequence[str]
    files: Sequence[PlannedFile]

    def schema_of(self, columns: Iterable[str]) -> pa.Schema:
        fields = {field.name.lower(): field for field in self.destination.schema}
        return pa.schema([fields[name.lower()].with_name(name) for name in columns])

    def find(self, keys: pa.Table, columns: Sequence[str] = ()) -> Found:
        """Return the live rows of these keys, in the given columns. Bounds spare it most files and row groups."""
        return self._find(KeyIndex(conformed(keys, self.schema_of(self.key))), self.schema_of(columns))

    def _find(self, index: KeyIndex, schema: pa.Schema) -> Found:
        numbers = [n for n, file in enumerate(self.files) if len(index) and index.ranges.overlap(file.bounds)]
        searched = overlapping(partial(self._search, index, schema), [self.files[number] for number in numbers])
        hits = {number: found for number, found in zip(numbers, searched, strict=True) if found}
        return Found(
            pa.concat_tables([schema.empty_table(), *(found.rows for found in hits.values())]),
            _joined(found.matches for found in hits.values()),
            _joined(np.full(len(found.matches), number) for number, found in hits.items()),
            _joined(found.positions for found in hits.values()),
            {number: found.deleted for number, found in hits.items()},
            index.ranges.shortened(),
        )

    def write(self, rows: pa.Table, removed: Found) -> Output:
        """Write the files that add `rows` and delete `removed`. The rows must have keys that were looked for.

        Each data file that loses rows gets one delete file, which also holds its earlier ones, so they do not pile up.
        """
        order = np.argsort(removed.files, kind="stable")
        numbers, starts = np.unique(removed.files[order], return_index=True)
        parts = dict(zip(numbers.tolist(), np.split(removed.positions[order], starts)[1:], strict=True))
        deletes = overlapping(
            lambda n: write_deletes(self.destination, self.files[n], np.union1d(removed.deleted[n], parts[n])),
            list(parts),
        )
        if len(rows) > 1:  # narrow bounds for each row group
            rows = rows.take(_order(conformed(rows, self.schema_of(self.key))))
        return Output([*write_clustered(self.destination, [rows]), *deletes], removed.keys)

    def upsert(
        self,
        rows: pa.Table,
        keep: Mapping[str, str] | None = None,
        unless_equal: str | None = None,
        columns: Sequence[str] = (),
    ) -> Upserted:
        """Write the files for `Writer.upsert`, which says what the arguments mean. Old rows have at least `columns`."""
        schema, given = self.destination.schema, {name.lower() for name in rows.column_names}
        flags = {name.lower(): _flag(rows, flag) for name, flag in (keep or {}).items()}
        flags |= {name.lower(): np.ones(len(rows), bool) for name in schema.names if name.lower() not in given}
        kept = [name for name in schema.names if name.lower() in flags and flags[name.lower()].any()]
        is_deleted, is_compared = _flag(rows, DELETE), _flag(rows, unless_equal)
        wanted = [*columns, *(schema.names if (is_compared & ~is_deleted).any() else kept)]
        index = KeyIndex(conformed(rows, self.schema_of(self.key)))
        if len(index) < len(rows):
            raise LakehouseError(f"An upsert has two rows for one {', '.join(self.key)}, so nothing was written.")
        found, new = self._find(index, self.schema_of(dict.fromkeys(wanted))), conformed(rows, schema)

        is_update = ~is_deleted[found.matches]
        old = found.filter(is_update)
        updated = new.take(old.matches)
        for name in kept:
            both = pa.chunked_array([*updated[name].chunks, *old.rows[name].chunks], schema.field(name).type)
            chosen = both.take(np.arange(len(updated)) + len(updated) * flags[name.lower()][old.matches])
            updated = updated.set_column(schema.get_field_index(name), schema.field(name), chosen)
        is_same = is_compared[old.matches]
        for name in schema.names:
            if is_same.any():
                is_same[is_same] = _are_equal(old.rows[name].filter(is_same), updated[name].filter(is_same))

        is_removed, is_insert = np.ones(len(found.matches), bool), ~is_deleted
        is_removed[is_update], is_insert[found.matches] = ~is_same, False
        added, removed = pa.concat_tables([updated.filter(~is_same), new.filter(is_insert)]), found.filter(is_removed)
        return Upserted(self.write(added, removed), found, removed, added, int(is_insert.sum()))

    def _search(self, index: KeyIndex, schema: pa.Schema, data: PlannedFile) -> _Hits | None:
        opener, found = self.destination.store.open, []
        with opened(opener, data.url) as file:
            groups = [group for group in file.groups if index.ranges.overlap(file.bounds(index.schema, group))]
            for start in range(0, len(groups), GROUPS_AT_A_TIME):
                some = groups[start : start + GROUPS_AT_A_TIME]
                offsets, matches = index.look_up(file.read(index.schema, some))
                places = _joined(np.arange(file.starts[group], file.starts[group + 1]) for group in some)
                found.append((places[offsets], matches))
            positions, matches = _joined(one[0] for one in found), _joined(one[1] for one in found)
            if not len(positions):
                return None
            own, shared = (deleted_positions(opener, data, urls) for urls in (data.own_deletes, data.shared_deletes))
            is_live = ~np.isin(positions, np.concatenate([own, shared]))
            rows = file.take(schema, positions[is_live]) if schema else schema.empty_table()
            return _Hits(rows, matches[is_live], positions[is_live], own)


class KeyIndex:
    """Looks up keys of several columns. Each column in turn refines a number for the key's columns so far."""

    def __init__(self, keys: pa.Table) -> None:
        self.schema, self.ranges = keys.schema, KeyRanges.of(keys)
        self._values = [column.unique() for column in keys.columns]
        self._prefixes: list[pa.Array] = []
        numbers = np.zeros(len(keys), np.int64)
        for column, values in zip(keys.columns, self._values, strict=True):
            encoded = pa.array(numbers * len(values) + pc.index_in(column, values).to_numpy()).dictionary_encode()
            self._prefixes.append(encoded.dictionary)
            numbers = encoded.indices.to_numpy().astype(np.int64)
        self._first = np.empty(len(self._prefixes[-1]), np.int64)
        self._first[numbers[::-1]] = np.arange(len(numbers))[::-1]
        self._integers = _IntegerIndex(self._values[0].to_numpy()) if _are_integers(self._values[0]) else None

    def __len__(self) -> int:
        """Return the number of distinct keys."""
        return len(self._first)

    def look_up(self, rows: pa.Table) -> tuple[Positions, Positions]:
        """Return the offset of each row that has one of the keys, and that key's index."""
        first = rows.column(0)
        if self._integers and _are_integers(first):
            offsets, numbers = self._integers.indices(first.to_numpy())
        else:
            offsets, numbers = _indices(first, self._values[0])
        for column, values, prefixes in zip(rows.columns[1:], self._values[1:], self._prefixes[1:], strict=True):
            kept, places = _indices(column.take(offsets), values)
            known, numbers = _indices(pa.chunked_array([numbers[kept] * len(values) + places]), prefixes)
            offsets = offsets[kept][known]
        return offsets, self._first[numbers]


class _IntegerIndex:
    """Does what `_indices` does, several times sooner: Arrow hashes every row, and its whole set for each call."""

    def __init__(self, among: Positions) -> None:
        self._order = np.argsort(among)
        self._sorted, self._low_bits = among[self._order], (1 << (SIEVE_SLOTS_PER_KEY * len(among)).bit_length()) - 1
        self._sieve = np.zeros(self._low_bits + 1, bool)
        self._sieve[among & self._low_bits] = True

    def indices(self, values: Positions) -> tuple[Positions, Positions]:
        likely = np.flatnonzero(self._sieve.take(values & self._low_bits))
        places = np.searchsorted(self._sorted, values[likely]).clip(max=len(self._sorted) - 1)
        is_found = self._sorted[places] == values[likely]
        return likely[is_found], self._order[places[is_found]]


def _are_integers(values: pa.Array | pa.ChunkedArray) -> bool:
    return values.type in (pa.int32(), pa.int64()) and not values.null_count


def _indices(values: pa.ChunkedArray, among: pa.Array) -> tuple[Positions, Positions]:
    """Return which of the values are among those, and where."""
    found = pc.index_in(values, among).combine_chunks()
    return np.flatnonzero(found.is_valid().to_numpy(False)), found.drop_null().to_numpy().astype(np.int64)


def _order(keys: pa.Table) -> pa.Array:
    """Return the indices that sort the keys. Arrow would take a name that begins with a dot for a path."""
    names = [str(place) for place in range(keys.num_columns)]
    return pc.sort_indices(keys.rename_columns(names), [(name, "ascending") for name in names])


def as_mask(flags: pa.ChunkedArray) -> Mask:
    """Return the flags with a null as false, as a WHERE takes it."""
    return np.array(flags.fill_null(False).to_numpy(), bool)


def _flag(rows: pa.Table, name: str | None) -> Mask:
    return as_mask(rows[name]) if name in rows.column_names else np.zeros(len(rows), bool)


def _are_equal(old: pa.ChunkedArray, new: pa.ChunkedArray) -> Mask:
    """Compare as SQL's `<=>` does. A nested value with a NaN, or a map in another order, counts as changed."""
    if pa.types.is_nested(old.type):
        return np.array([one.equals(other) for one, other in zip(old, new, strict=True)], bool)
    same = pc.or_(pc.equal(old, new).fill_null(False), pc.and_(old.is_null(), new.is_null()))
    if pa.types.is_floating(old.type):
        same = pc.or_(same, pc.and_(old.is_nan(), new.is_nan()).fill_null(False))
    return np.array(same.to_numpy(), bool)


def _joined(parts: Iterable[Positions]) -> Positions:
    return np.concatenate([NO_POSITIONS, *parts])


def overlapping(work: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Return the result of `work` for each item. They take turns until that has proved slow enough to repay threads."""
    if len(items) <= 1:
        return list(map(work, items))
    pool, started, until = ThreadPoolExecutor(THREADS), [], time.monotonic() + SECONDS_ALONE
    try:
        for item in items:
            started.append(pool.submit(work, item))
            wait(started[-1:], max(0, until - time.monotonic()))
        return [one.result() for one in started]
    finally:
        pool.shutdown(cancel_futures=True)
