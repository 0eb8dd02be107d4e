"""Refresh a grouped report from the rows that a merge changed, where that is provably equal and cheaper.

A report holds only its own columns, so the counts and sums behind them are kept beside it, as its totals. A refresh
that finds none reads the whole input to set them up.
"""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.derived import grouped_query
from lakehouse.derived import totals as totals_file
from lakehouse.derived.grouped_query import Grouped, NotIncrementalError
from lakehouse.derived.report_inputs import same_rows
from lakehouse.derived.totals import IS_EXACT, KEPT, ROWS, SIGN, Saved, Totals, can_go_by_delta
from lakehouse.iceberg import sql, tasks
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.iceberg.spark import failures
from lakehouse.model import Delta, fingerprint
from lakehouse.replicate.cuts import Snapshots

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

MAX_CHANGED_SHARE = 0.1
"""Of the rows that a full refresh reads. Handing Spark a changed row costs as much as scanning several."""
MAX_GROUPS = 20_000
MAX_RECOMPUTED_GROUPS = 1_000
TOTALS_VERSION = 1
# Types whose values come back the same from Arrow and from text.
PLAIN_TYPES = re.compile(r"boolean|(tiny|small|big)?int|float|double|decimal\(.*|string|date|timestamp(_ntz)?")
# Otherwise Spark makes the rows part of its plan, and works through them one by one as it optimizes that.
AS_ARROW_BATCHES = {"spark.sql.execution.arrow.localRelationThreshold": "0"}
logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Incremental:
    rows: pa.Table
    """All of the report's rows. They replace what it holds."""
    totals: Saved
    how: str
    """For people: "from 12 changed rows", or "in full, because ..."."""
    is_full: bool = False
    """Whether every input row was read after all, to set up the totals that later refreshes start from."""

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


def has_plain_types(rows: DataFrame) -> bool:
    """Whether Arrow holds the rows just as Spark does."""
    return all(PLAIN_TYPES.fullmatch(kind) for _, kind in rows.dtypes)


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

        is_joined = len(self.query.inputs) > 1
        scanned = sum(size for name, size in sizes.items() if is_joined and changes.keys() - {name})
        with ExitStack() as stack:
            with self.lake.settings(AS_ARROW_BATCHES):
                earlier = stack.enter_context(self._view(saved.totals))
                views = {name: stack.enter_context(self._view(rows)) for name, rows in changes.items()}
            sources = self._changed_sources(before, views)
            if saved.types is None:
                return self._by_group(totals, saved, earlier, sources)
            with tasks.for_few_rows(self.lake, handed + scanned):
                found = self._fetch(totals, totals.adjusted(earlier, sources, as_one_task=scanned <= tasks.FEW_ROWS))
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
        return self._result(totals, found, f"in full, because {reason}", is_full=True)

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
        if odd := [kind for kind in kinds if not PLAIN_TYPES.fullmatch(kind)]:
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
        # Arrow takes a name with a leading dot for a path.
        columns = {f"column_{place}": one for place, one in enumerate(read)}
        signed = pa.concat_tables(
            pa.table(
                {**{key: rows[one].cast(types[one]) for key, one in columns.items()}, SIGN: np.full(len(rows), sign)}
            )
            for rows, sign in ((delta.added, 1), (delta.removed, -1))
        )
        if not any(pa.types.is_nested(types[one]) for one in read):
            distinct = signed.group_by(list(columns), use_threads=False).aggregate([(SIGN, "sum")])
            net = distinct[f"{SIGN}_sum"].fill_null(0).to_numpy()
            copies = np.repeat(np.arange(len(net)), np.abs(net))
            signed = pa.table({**{key: distinct[key].take(copies) for key in columns}, SIGN: np.sign(net)[copies]})
        return signed.rename_columns([*read, SIGN]).combine_chunks()

    def _changed_sources(self, before: Snapshots, views: Mapping[str, str]) -> list[str]:
        """Return FROM clauses whose signed rows add up to the change in the query's own.

        The inputs move on one at a time, so each one's changes meet those before it as they are, and the rest as they
        were: for two, that is the first's changes with the second before, and the first after with the second's.
        """
        inputs = [one for one in self.query.inputs if one.table in views]
        hint = "/*+ BROADCAST(changes) */" if len(self.query.inputs) > 1 else ""
        return [
            self._source(
                {later.alias: self._pinned(later.table, before) for later in inputs[place + 1 :]}
                | {one.alias: f"(SELECT {hint} * FROM {views[one.table]} AS changes)"}
            )
            for place, one in enumerate(inputs)
        ]

    def _source(self, instead: Mapping[str, str] | None = None) -> str:
        """Return the FROM clause, with each input at its snapshot unless something stands in for it."""
        pinned = {one.alias: self._pinned(one.table, self.after) for one in self.query.inputs}
        return self.query.source(pinned | dict(instead or {}))

    def _pinned(self, table: str, snapshots: Snapshots) -> str:
        version = f"VERSION AS OF {snapshots[table]}" if snapshots[table] else "WHERE false"
        return f"(SELECT * FROM {self.lake.id(table)} {version})"

    def _fetch(self, totals: Totals, query: str) -> pa.Table:
        found = self.lake.spark.sql(f"{totals.with_results(query)} LIMIT {MAX_GROUPS + 1}").toArrow()
        if len(found) > MAX_GROUPS:
            raise self._refusal(f"it has more than {MAX_GROUPS:,} groups")
        return found

    def _result(self, totals: Totals, found: pa.Table, how: str, is_full: bool = False) -> Incremental:
        outputs = found.filter(found[KEPT]).columns[-len(self.query.outputs) :]
        if len(outputs) != len(self.names):
            raise NotIncrementalError("its columns have changed")
        types = None if totals.types is None else list(totals.types)
        saved = Saved(self.fingerprint, self.after, types, None, found.select(totals.names))
        return Incremental(pa.table(outputs, names=self.names), saved, how, is_full)

    def _refusal(self, reason: str) -> NotIncrementalError:
        if self.report:
            totals_file.save(self.report, Saved(self.fingerprint, {}, None, reason, pa.table({})))
        return NotIncrementalError(reason)

    def _view(self, rows: pa.Table) -> AbstractContextManager[str]:
        return sql.as_view(sql.frame(self.lake.spark, rows))


@lru_cache(maxsize=1024)
def _parsed(select_sql: str, tables: tuple[tuple[str, ...], ...]) -> Grouped:
    """Return the query's parts. Each of `tables` is a name, and then those of its columns."""

    def find_table(written: str) -> tuple[str, Collection[str]]:
        for name, *columns in tables:
            if name.lower() == written.lower():
                return name, columns
        raise NotIncrementalError(f"it reads {written}, which has no snapshot to start from")

    return grouped_query.parse(select_sql, find_table)


def _is_exact(found: pa.Table) -> bool:
    return bool(pc.all(found[IS_EXACT], min_count=0).as_py())
