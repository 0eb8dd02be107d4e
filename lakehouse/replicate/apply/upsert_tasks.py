"""The two ends of the sync's one query, which run in Spark's tasks, or for little work in place.

`upsert.py` has what lies between them.
`narrow` turns each table's changes into rows that have the same columns for all tables, and only point at their
values. Spark orders those. `write` fetches the winners' values, and has the Arrow writer upsert them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.iceberg.arrow import file_reader
from lakehouse.iceberg.arrow.file_reader import Positions
from lakehouse.iceberg.arrow.file_writer import Output
from lakehouse.iceberg.arrow.target import DELETE, KeyIndex, Target, Upserted, as_mask, overlapping
from lakehouse.replicate.expressions import TRANSACTION, Clock, InBatches, Omission, unknown

TABLE, KEY, OLD_KEY, RANK = "_cdc_target", "_cdc_key", "_cdc_old_key", "_cdc_rank"
"""Numbers that stand for the table, the key, the before-image's key and the sequence value."""
CHANGE, VALUES = "_cdc_change", "_cdc_values"
"""Where the change lies in the log, and where its values do. A soft delete has those of an earlier change."""
IS_SOFT, MOMENT = "_cdc_is_soft", "_cdc_moment"
VALIDITY = ("_cdc_valid_from", "_cdc_valid_to", "_cdc_is_first")
POSITION_BITS = 40
OTHER_KEY = -1
MAX_DELTA_ROWS = 200_000


def value(place: int) -> str:
    """Return the name of what `VALUES` is for one of the columns that a change may leave out."""
    return f"_cdc_value_{place}"


def omits(place: int) -> str:
    return f"_cdc_omits_{place}"


class Figures(NamedTuple):
    """What a table's winners add up to."""

    upserts: int
    standing: int
    """Upserts by a change that an earlier batch brought."""
    superseded: int
    """New changes that lost."""
    files: list[str]
    """The new files that have a winner."""
    fits: bool
    """Whether the table had a row for just those keys that the changes expected."""

    @staticmethod
    def of(winners: pa.Table) -> Figures:
        """Sum up winners, each of which stands for `_cdc_rows` like it."""
        rows, is_new, is_upsert = (
            winners["_cdc_rows"].to_numpy(),
            as_mask(winners["_cdc_new"]),
            ~as_mask(winners[DELETE]),
        )
        won = rows[is_new & ~as_mask(winners["_cdc_is_old_key"])].sum()
        return Figures(
            upserts=int(rows[is_upsert].sum()),
            standing=int(rows[is_upsert & ~is_new].sum()),
            superseded=int(winners["_cdc_changes"].to_numpy().sum() - won),
            files=winners["_cdc_file"].filter(is_new).unique().to_pylist(),
            fits=bool(as_mask(winners["_cdc_fits"]).all()),
        )


class WrittenUpsert(NamedTuple):
    """The files of one table's upsert, which are yet to be committed."""

    output: Output
    figures: Figures
    inserted: int
    updated: int
    deleted: int
    rows: tuple[pa.Table, pa.Table, pa.Table | None] | None
    """Those of its `Delta`, unless they are too many."""


@dataclass(frozen=True)
class Job:
    """One table's part in the query."""

    target: Target
    log_schema: pa.Schema
    files: Sequence[str]
    """The raw log's files that hold the new changes, or the earlier ones to their keys."""
    new_files: int
    """How many of them, from the first, hold new ones."""
    new: InBatches
    earlier: InBatches
    earlier_have_loads: bool
    columns: Sequence[str]
    previous_key: Sequence[str]
    sequence: str | None
    omissions: Sequence[Omission]
    soft_delete: str | None
    synced_at: str | None
    delta_columns: Sequence[str]
    clock: Clock | None
    """If set, the delta is to have every change with its `VALIDITY`, for a history."""

    def narrow(self, number: int, schema: pa.Schema) -> pa.Table:
        """Return a narrow row for each new change, and for each earlier one to its key."""
        key = list(self.target.key)
        own = [*key, *self.previous_key, *filter(None, [self.sequence]), "_cdc_unchanged", *TRANSACTION]
        own += [one.column for one in self.omissions if one.by_null]
        own += self.clock.columns if self.clock else ()
        read = self._schema([*own, *(name for name in schema.names if name in self.log_schema.names)])
        rows = pa.concat_tables([self._file(place, read) for place in range(self.new_files)])
        rows = rows.filter(self.new.evaluate(rows))
        keys = KeyIndex(pa.concat_tables([rows.select(key), self._old_keys(rows)]))
        earlier = self._fetch(self._find_earlier(keys), read)
        is_new = np.arange(len(rows) + len(earlier)) < len(rows)
        rows = pa.concat_tables([rows, earlier])

        columns = {name: rows[name] for name in schema.names if name in rows.column_names}
        columns |= {TABLE: np.full(len(rows), number), "_cdc_new": is_new, VALUES: rows[CHANGE]}
        columns |= {KEY: _numbered(keys, rows.select(key)), OLD_KEY: _numbered(keys, self._old_keys(rows))}
        if self.sequence:
            ranks = pc.rank(rows[self.sequence], tiebreaker="dense").cast(pa.int64())
            columns[RANK] = pc.if_else(rows[self.sequence].is_valid(), ranks, None)
        for place, omission in enumerate(self.omissions):
            columns |= {value(place): rows[CHANGE], omits(place): omission.evaluate(rows)}
        if self.clock:
            columns[MOMENT] = self.clock.evaluate(rows)
        return pa.table([columns.get(one.name, pa.nulls(len(rows), one.type)) for one in schema], schema=schema)

    def write(self, ordered: pa.Table, delta_bytes: int) -> WrittenUpsert:
        """Upsert the winners among the narrow rows."""
        winners, key = ordered.filter(ordered["_cdc_wins"]), list(self.target.key)
        rows = self._rows(winners, [*self.columns, "_cdc_file"])
        rows = rows.append_column("_cdc_stands", pc.invert(winners["_cdc_new"]))
        keep = {one.column: unknown(place) for place, one in enumerate(self.omissions)}
        for flag in (DELETE, *keep.values()):
            rows = rows.append_column(flag, winners[flag])
        wanted = [name for name in self.delta_columns if name not in key] if len(rows) <= MAX_DELTA_ROWS else []
        done = self.target.upsert(rows, keep, "_cdc_stands", [*wanted, *filter(None, [self.soft_delete])])

        found = done.found.filter(~as_mask(done.found.rows[self.soft_delete])) if self.soft_delete else done.found
        fits = np.bincount(found.matches, minlength=len(rows)) == winners["_cdc_expected"].to_numpy()
        about = {"_cdc_fits": fits, "_cdc_file": rows["_cdc_file"], "_cdc_rows": np.ones(len(rows), int)}
        figures = Figures.of(pa.table(dict(zip(winners.column_names, winners.columns, strict=True)) | about))
        updated = len(done.added) - done.inserted
        delta = self._delta(done, rows.select(key), wanted, ordered) if len(ordered) <= MAX_DELTA_ROWS else None
        if delta and sum(part.nbytes for part in delta if part is not None) > delta_bytes:
            delta = None
        return WrittenUpsert(done.output, figures, done.inserted, updated, len(done.removed.matches) - updated, delta)

    def _delta(
        self, done: Upserted, keys: pa.Table, columns: Sequence[str], ordered: pa.Table
    ) -> tuple[pa.Table, pa.Table, pa.Table | None]:
        schema = self.target.schema_of([*keys.column_names, *columns])
        old = [*keys.take(done.removed.matches).columns, *(done.removed.rows[name] for name in columns)]
        as_stored = {name.lower(): name for name in done.added.column_names}
        new = [done.added[as_stored[name.lower()]] for name in schema.names]
        changes = None
        if self.clock:
            changes = self._rows(ordered, [*self.columns, "_cdc_file"])
            for name in ("_cdc_op", *VALIDITY):
                changes = changes.append_column(name, ordered[name])
        return pa.table(old, names=schema.names).cast(schema), pa.table(new, schema=schema), changes

    def _rows(self, narrow: pa.Table, names: Sequence[str]) -> pa.Table:
        """Return the rows that narrow ones point at, with the columns that a sync adds."""
        pointers = {one.column: value(place) for place, one in enumerate(self.omissions)}
        pointers |= dict.fromkeys([*self.target.key, *self.previous_key, "_cdc_file", "_cdc_ingested_at"], CHANGE)
        used = [narrow[pointer].drop_null().to_numpy() for pointer in {VALUES, *pointers.values()}]
        wanted = pc.unique(pa.chunked_array(used)).sort().to_numpy()  # several times quicker than NumPy's
        logged = self._fetch(wanted, self._schema([*names, *pointers]))
        places = {one: pc.index_in(narrow[one], logged[CHANGE]) for one in {VALUES, *pointers.values()}}
        columns = {name: logged[name].take(places[pointers.get(name, VALUES)]) for name in (*names, *pointers)}
        for name, old in zip(self.target.key, self.previous_key, strict=False):
            columns[name] = pc.if_else(
                narrow["_cdc_is_old_key"], pc.coalesce(columns[old], columns[name]), columns[name]
            )
        added = {self.soft_delete: IS_SOFT in narrow.column_names and narrow[IS_SOFT]}
        added[self.synced_at] = columns["_cdc_ingested_at"]
        return pa.table({name: columns[name] for name in names} | {n: values for n, values in added.items() if n})

    def _find_earlier(self, keys: KeyIndex) -> Positions:
        """Return where the earlier changes to these keys lie."""
        key, found = list(self.target.key), [file_reader.NO_POSITIONS]
        schema = self._schema([*key, *self.previous_key, "_cdc_batch", "_cdc_load", *TRANSACTION])
        for place in range(len(self.files)) if self.earlier.ranges else ():
            rows = self._file(place, schema)
            is_earlier = self.earlier.evaluate(rows) & (self.earlier_have_loads | ~as_mask(rows["_cdc_load"]))
            numbers = np.maximum(_numbered(keys, rows.select(key)), _numbered(keys, self._old_keys(rows)))
            found.append(rows[CHANGE].to_numpy()[is_earlier & (numbers != OTHER_KEY)])
        return np.concatenate(found)

    def _old_keys(self, rows: pa.Table) -> pa.Table:
        pairs = zip(self.target.key, self.previous_key or self.target.key, strict=True)
        keys = rows.select(list(self.target.key))
        return pa.table([pc.coalesce(rows[old], rows[name]) for name, old in pairs], schema=keys.schema)

    def _fetch(self, places: Positions, schema: pa.Schema) -> pa.Table:
        """Return the log's rows that lie at these sorted places."""
        numbers = places >> POSITION_BITS
        parts = [
            self._file(int(n), schema, places[numbers == n] - (n << POSITION_BITS))
            for n in pc.unique(numbers).to_numpy()
        ]
        return pa.concat_tables([schema.append(pa.field(CHANGE, pa.int64())).empty_table(), *parts])

    def _file(self, number: int, schema: pa.Schema, positions: Positions | None = None) -> pa.Table:
        rows = file_reader.read(self.target.destination.store.open, self.files[number], schema, positions)
        places = (number << POSITION_BITS) + (np.arange(len(rows)) if positions is None else positions)
        return rows.append_column(CHANGE, pa.array(places, pa.int64()))

    def _schema(self, names: Iterable[str]) -> pa.Schema:
        return pa.schema([self.log_schema.field(name) for name in dict.fromkeys(names)])


def narrow(schema: pa.Schema, numbered: tuple[int, Job]) -> pa.Table:
    return numbered[1].narrow(numbered[0], schema)


def write(
    jobs: Sequence[Job], delta_bytes: int, ordered: Iterable[pa.Table], for_each: Callable[..., list[Any]] = overlapping
) -> list[tuple[int, WrittenUpsert]]:
    """Write the files of each table whose rows a partition has."""
    if not (parts := list(ordered)):
        return []
    rows = pa.concat_tables(parts).combine_chunks()
    numbers = rows[TABLE].unique().to_pylist()
    return for_each(lambda n: (n, jobs[n].write(rows.filter(pc.equal(rows[TABLE], n)), delta_bytes)), numbers)


def _numbered(keys: KeyIndex, rows: pa.Table) -> Positions:
    numbers = np.full(len(rows), OTHER_KEY)
    offsets, found = keys.look_up(rows)
    numbers[offsets] = found
    return numbers
