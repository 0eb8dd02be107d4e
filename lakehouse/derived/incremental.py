"""Refresh a grouped report from the rows that a merge changed, where that is provably equal and cheaper.

A report holds only its own columns, so the counts and sums behind them are kept beside it, as its totals. A refresh
that finds none reads the whole input to set them up.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.derived import grouped_query, input_rows
from lakehouse.derived import totals as totals_file
from lakehouse.derived.grouped_query import Grouped, Input, NotIncrementalError
from lakehouse.derived.report_inputs import same_rows
from lakehouse.derived.totals import IS_EXACT, KEPT, ROWS, SIGN, Saved, Totals, can_go_by_delta
from lakehouse.iceberg import tasks
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.iceberg.spark import failures
from lakehouse.model import Delta, fingerprint
from lakehouse.replicate.cuts import Snapshots

MAX_CHANGED_SHARE = 0.1
"""Of the rows that a full refresh reads. Handing Spark a changed row costs as much as scanning several."""
MAX_ONE_TASK_ROWS = 200_000
MAX_GROUPS = 20_000
MAX_RECOMPUTED_GROUPS = 1_000
TOTALS_VERSION = 1
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Incremental:
    rows: pa.Table
    """All of the report's rows. They replace what it holds."""
    totals: Saved
    how: str
    """For people: "from 12 changed rows", or "in full, because ..."."""

    def save_totals(self, report: StoredTable) -> None:
        totals_file.save(report, self.totals)


def refreshed_rows(
    lake: Lake,
    select_sql: str,
    stored_report: StoredTable | None,
    before: Snapshots | str,
    after: Snapshots,
    deltas: Mapping[str, Delta],
) -> Incremental | str:
    """Return the rows of a report on the snapshots `after`, or the reason why the caller must run its query.

    `select_sql` is the report's query with no snapshots pinned. It names each table as the keys of `after` do.
    `before` has the snapshots that `stored_report` was computed from, and the rows then have its columns. Or else it
    says why the totals must be set up afresh. `deltas` has what this sync's merges changed. The caller stores the
    rows and the totals.
    """
    try:
        return _Refresh(lake, select_sql, stored_report, after).run(before, deltas)
    except NotIncrementalError as reason:
        return str(reason)
    except Exception as error:
        if not (failures.is_from_spark(error) or isinstance(error, OSError | pa.ArrowException)):
            raise
        # The query may have raised on a row that has since gone. If the fault is in today's rows, it raises again.
        logger.debug("A report on %s cannot be refreshed from changed rows", ", ".join(after), exc_info=True)
        return f"working from its changed rows met an error ({type(error).__name__})"


class _Refresh:
    def __init__(self, lake: Lake, select_sql: str, report: StoredTable | None, after: Snapshots) -> None:
        self.lake, self.select_sql, self.report, self.after = lake, select_sql, report, dict(after)
        self.tables = {name: lake.table(name) for name in after}
        if gone := [name for name, one in after.items() if one and one not in self.tables[name].snapshots]:
            raise NotIncrementalError(f"its snapshot of {gone[0]} has expired")
        fields = {name: stored.schema_at(after[name]).fields for name, stored in self.tables.items()}
        self.query = _parsed(select_sql, tuple((name, *(one.name for one in fields[name])) for name in after))
        read = [
            (name, self.tables[name].uuid, str(field))
            for name, columns in self.query.columns.items()
            for field in fields[name]
            if field.name in columns
        ]
        self.fingerprint = fingerprint(TOTALS_VERSION, select_sql, self.query.understood, read, lake.config.spark)
        self.names = list(report.columns) if report else []

    def run(self, before: Snapshots | str, deltas: Mapping[str, Delta]) -> Incremental:
        if self.report and self.report.total("records") > MAX_GROUPS:
            raise NotIncrementalError(f"it has more than {MAX_GROUPS:,} groups")
        saved = totals_file.load(self.report) if self.report else None
        saved = saved if saved and saved.fingerprint == self.fingerprint else None
        if saved and saved.refusal:
            raise NotIncrementalError(saved.refusal)
        if isinstance(before, str):
            return self._in_full(self._confirmed_totals(), before)
        if saved is None:
            found = self._in_full(self._confirmed_totals(), "it had no totals to start from")
        elif saved.snapshots != before:
            found = self._in_full(Totals(self.query, saved.types), "its totals were from other snapshots")
        else:
            found = self._from_changes(saved, deltas)
        # Iceberg has no integers narrower than 32 bits.
        kinds = [
            (one.name, pa.int32() if one.type in (pa.int8(), pa.int16()) else one.type) for one in found.rows.schema
        ]
        if not self.report or kinds != list(self.report.columns.items()):
            raise NotIncrementalError("its columns have changed")
        return found

    def _from_changes(self, saved: Saved, deltas: Mapping[str, Delta]) -> Incremental:
        totals, before = Totals(self.query, saved.types), saved.snapshots
        changed = [
            name for name, stored in self.tables.items() if not same_rows(stored, before[name], self.after[name])
        ]
        if reason := next(filter(None, (self._lack(name, before[name], deltas.get(name)) for name in changed)), None):
            return self._in_full(totals, reason)
        changes = {name: rows for name in changed if len(rows := self._net_changes(name, deltas[name]))}
        sizes = {name: stored.total("records") for name, stored in self.tables.items()}
        for one in self.query.inputs:
            is_outweighed = sizes[one.table] < max(sizes.values())
            if one.table in changes and (one.is_optional or (is_outweighed and saved.types is None)):
                return self._in_full(totals, f"{one.table} changed, and its changes must be joined to all other rows")
        handed = sum(map(len, changes.values()))
        if handed > max(tasks.FEW_ROWS, MAX_CHANGED_SHARE * sum(sizes.values())):
            return self._in_full(totals, "so many rows were written that this is quicker")

        with input_rows.views(self.lake) as view:
            earlier = view(saved.totals)
            sources, scanned = self._changed_sources(before, changes, view)
            if saved.types is None:
                return self._by_group(totals, saved, earlier, sources)
            with tasks.for_few_rows(self.lake, handed + scanned):
                found = self._fetch(totals, totals.adjusted(earlier, sources, scanned <= MAX_ONE_TASK_ROWS))
        if not _is_exact(found):
            return self._in_full(Totals(self.query, None), "its numbers are too large to average exactly")
        added, removed = (sum(len(getattr(deltas[name], side)) for name in changed) for side in ("added", "removed"))
        how = f"from {added:,} added and {removed:,} removed {'row' if removed == 1 else 'rows'}"
        return self._result(totals, found, how)

    def _by_group(self, totals: Totals, saved: Saved, earlier: str, changes: Sequence[str]) -> Incremental:
        if not totals.keys:
            raise self._refusal("it has no groups, and not every measure is exact by delta")
        types = dict(self.lake.spark.table(earlier).dtypes)
        if any(types[name] in ("float", "double") for name in totals.keys):  # a filter may tell -0.0 from 0.0
            raise self._refusal("it groups by floating-point numbers, and not every measure is exact by delta")
        touched = self.lake.spark.sql(totals.touched(earlier, changes)).toArrow()
        rows, all_rows = (pc.sum(one[ROWS], min_count=0).as_py() for one in (touched, saved.totals))
        if len(touched) > MAX_RECOMPUTED_GROUPS or rows > all_rows / 2:
            return self._in_full(totals, "the changes touch most groups, and not every measure is exact by delta")
        values = {name: (types[name], set(touched[name].to_pylist())) for name in totals.keys}
        found = self._fetch(totals, totals.recomputed(earlier, self._source(), values))
        groups = "1 group" if len(found) == 1 else f"{len(found):,} groups"
        return self._result(totals, found, f"by recomputing {len(touched):,} of {groups}")

    def _in_full(self, totals: Totals, reason: str) -> Incremental:
        found = self._fetch(totals, totals.of_rows(self._source()))
        if not _is_exact(found):
            return self._in_full(Totals(self.query, None), reason)
        return self._result(totals, found, f"in full, because {reason}")

    def _confirmed_totals(self) -> Totals:
        """Return the totals to keep, once Spark agrees that the query was understood and that they give its types."""
        spark, source, measures = self.lake.spark, self._source(), self.query.measures
        written = spark.sql(self.select_sql)
        self.names = written.columns
        if not written.sameSemantics(spark.sql(self.query.understood)):
            raise self._refusal("its query cannot be taken apart without changing it")
        arguments = spark.sql(f"SELECT {', '.join([*(one.argument or '1' for one in measures), '1'])} {source}")
        types = [kind for _, kind in arguments.dtypes[:-1]]
        totals = Totals(self.query, types if can_go_by_delta(measures, types) else None)
        kinds = [kind for _, kind in spark.sql(totals.with_results(totals.of_rows(source))).dtypes]
        if odd := [kind for kind in kinds if not input_rows.are_plain([kind])]:
            raise self._refusal(f"it has values of the type {odd[0]}")
        if kinds[-len(written.columns) :] != [kind for _, kind in written.dtypes]:
            raise NotIncrementalError("a column of its input has changed its type")
        return totals

    def _lack(self, name: str, before: int | None, delta: Delta | None) -> str | None:
        """Return why the delta does not lead from the input's earlier snapshot to its later one, unless it does."""
        stored = self.tables[name]
        if not (delta and same_rows(stored, before, delta.before) and same_rows(stored, delta.after, self.after[name])):
            return f"the rows that changed in {name} were not at hand"
        missing = self.query.columns[name] - {*delta.added.column_names}.intersection(delta.removed.column_names)
        return f"the changed rows of {name} came without {min(missing)}" if missing else None

    def _net_changes(self, name: str, delta: Delta) -> pa.Table:
        """Return the changed rows with their SIGN. Two that the query cannot tell apart cancel out."""
        read, types = sorted(self.query.columns[name]), self.tables[name].types_at(delta.after)
        signed = pa.concat_tables(
            pa.table({**{one: rows[one].cast(types[one]) for one in read}, SIGN: np.full(len(rows), sign)})
            for rows, sign in ((delta.added, 1), (delta.removed, -1))
        )
        return signed if any(pa.types.is_nested(types[one]) for one in read) else _cancelled(signed)

    def _changed_sources(
        self, before: Snapshots, changes: Mapping[str, pa.Table], view: Callable[[pa.Table], str]
    ) -> tuple[list[str], int]:
        """Return FROM clauses whose signed rows add up to the change in the query's, and how many others they read.

        The inputs move on one at a time, so each one's changes meet those before it as they are, and the rest as they
        were: for two, that is the first's changes with the second before, and the first after with the second's.
        """
        changed = [one for one in self.query.inputs if one.table in changes]
        hint = "/*+ BROADCAST(changes) */" if len(self.query.inputs) > 1 else ""
        sources, scanned = [], 0
        for place, one in enumerate(changed):
            relations = {one.alias: f"(SELECT {hint} * FROM {view(changes[one.table])} AS changes)"}
            for other in (other for other in self.query.inputs if other != one):
                is_behind, rows = other in changed[place + 1 :], self._partners(one, changes[one.table], other)
                if rows is None:
                    relations[other.alias] = self._pinned(other.table, before if is_behind else self.after)
                else:
                    relations[other.alias] = view(_undone(rows, changes[other.table]) if is_behind else rows)
                scanned += self.tables[other.table].total("records") if rows is None else len(rows)
            sources.append(self.query.source(relations))
        return sources, scanned

    def _partners(self, one: Input, changes: pa.Table, other: Input) -> pa.Table | None:
        """Return the rows of `other` that the changes to `one` can be joined to, if they can be looked up."""
        for link in self.query.links:
            if (link.alias, link.other) == (one.alias, other.alias):
                stored, read = self.tables[other.table], sorted(self.query.columns[other.table])
                key = next(name for name in read if name.lower() == link.other_column)
                values = next(changes[name] for name in changes.column_names if name.lower() == link.column)
                return input_rows.matching(self.lake, stored, self.after[other.table], read, key, values)
        return None

    def _source(self) -> str:
        """Return the FROM clause, with each input at its snapshot."""
        return self.query.source({one.alias: self._pinned(one.table, self.after) for one in self.query.inputs})

    def _pinned(self, table: str, snapshots: Snapshots) -> str:
        version = f"VERSION AS OF {snapshots[table]}" if snapshots[table] else "WHERE false"
        return f"(SELECT * FROM {self.lake.id(table)} {version})"

    def _fetch(self, totals: Totals, query: str) -> pa.Table:
        found = self.lake.spark.sql(f"{totals.with_results(query)} LIMIT {MAX_GROUPS + 1}").toArrow()
        if len(found) > MAX_GROUPS:
            raise self._refusal(f"it has more than {MAX_GROUPS:,} groups")
        return found

    def _result(self, totals: Totals, found: pa.Table, how: str) -> Incremental:
        outputs = found.filter(found[KEPT]).columns[-len(self.query.outputs) :]
        if len(outputs) != len(self.names):
            raise NotIncrementalError("its columns have changed")
        types = None if totals.types is None else list(totals.types)
        saved = Saved(self.fingerprint, self.after, types, None, found.select(totals.names))
        return Incremental(pa.table(outputs, names=self.names), saved, how)

    def _refusal(self, reason: str) -> NotIncrementalError:
        if self.report:
            totals_file.save(self.report, Saved(self.fingerprint, {}, None, reason, pa.table({})))
        return NotIncrementalError(reason)


@lru_cache(maxsize=1024)
def _parsed(select_sql: str, tables: tuple[tuple[str, ...], ...]) -> Grouped:
    """Return the query's parts. Each of `tables` is a name, and then those of its columns."""

    def find_table(written: str) -> tuple[str, Collection[str]]:
        for name, *columns in tables:
            if name.lower() == written.lower():
                return name, columns
        raise NotIncrementalError(f"it reads {written}, which has no snapshot to start from")

    return grouped_query.parse(select_sql, find_table)


def _cancelled(signed: pa.Table) -> pa.Table:
    """Return the rows without each pair that differs only in its SIGN, which is the last column."""
    keys = [f"column_{place}" for place in range(signed.num_columns - 1)]  # Arrow takes some names for paths
    distinct = signed.rename_columns([*keys, SIGN]).group_by(keys, use_threads=False).aggregate([(SIGN, "sum")])
    net = distinct[f"{SIGN}_sum"].fill_null(0).to_numpy()
    copies = np.repeat(np.arange(len(net)), np.abs(net))
    return pa.table([*(distinct[key].take(copies) for key in keys), np.sign(net)[copies]], names=signed.column_names)


def _undone(rows: pa.Table, changes: pa.Table) -> pa.Table:
    """Return some keys' rows as they were before the changes. The removed rows of other keys come too."""
    now = pa.table([*rows.columns, np.full(len(rows), 1)], schema=changes.schema)
    earlier = _cancelled(pa.concat_tables([now, changes.set_column(rows.num_columns, SIGN, pc.negate(changes[SIGN]))]))
    return earlier.filter(pc.greater(earlier[SIGN], 0)).drop_columns(SIGN)


def _is_exact(found: pa.Table) -> bool:
    return bool(pc.all(found[IS_EXACT], min_count=0).as_py())
