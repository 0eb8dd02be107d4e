"""Read a table or a report at a snapshot that thinning has removed.

A table's rows are those of the nearest snapshot before it that is kept, with the raw log's winners for the keys that
were merged between the two. A report's are its query's, on the snapshots that it had read.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

import pyarrow as pa

from lakehouse.config import Report, Table
from lakehouse.config.query import Query
from lakehouse.errors import ConfigError
from lakehouse.iceberg import sql
from lakehouse.iceberg.casts import selected
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import Snapshot, arrow_type
from lakehouse.model import Batches, Commit, Progress
from lakehouse.replicate import cuts, logs
from lakehouse.replicate.checks.integrity import STAMPS
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order import ordering, versions
from lakehouse.replicate.state import table_progress, thinned
from lakehouse.replicate.state.thinned import UnthinnedTable

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

TableNamed = Callable[[str], Table]


def pinned(lake: Lake, tables: TableNamed, query: Query, snapshots: cuts.Snapshots) -> str:
    """Return the query's text with each of these tables at its snapshot, thinned or not, for this thread's session."""
    views = {}
    for name, snapshot_id in snapshots.items():
        if snapshot_id and snapshot_id not in (stored := lake.table(name)).snapshots:
            views[name] = view(lake, tables, thinned.load(lake, stored), snapshot_id)
    return cuts.pinned(lake, query, snapshots, views)


def view(lake: Lake, tables: TableNamed, stored: UnthinnedTable, snapshot_id: int) -> str:
    """Return a name for a thinned snapshot's rows in this thread's session. Raises ConfigError if they are unknown."""
    if not (snapshot := stored.snapshots.get(snapshot_id)):
        raise ConfigError(f"Snapshot {snapshot_id} of {stored.name} has expired or was erased. Choose a later time.")
    if report := lake.config.reports.get(stored.name):
        rows = _report_rows(lake, tables, report, stored, snapshot)
    else:
        rows = table_rows(logs.load(lake, tables(stored.name)), stored, snapshot)
    rows.createTempView(name := f"past_{uuid.uuid4().hex}")
    return name


def require_known(log: Log, stored: UnthinnedTable, snapshot: Snapshot, as_defined_then: bool = True) -> None:
    """Raise ConfigError unless the raw log and a kept snapshot tell a table's rows at this snapshot."""
    writes = [one.commit for one in _writes(stored, snapshot)]
    if not all(commit.progress for commit in writes):
        raise _unknown(stored, snapshot, "it follows a repair or another engine's write")
    if (not log.key or any(one.action == "load" for one in writes)) and writes and table_progress.was_edited(stored):
        raise _unknown(stored, snapshot, "the table has rows or values that its raw log lacks")
    rules = {one.progress.rules or log.definition.first_fingerprint for one in writes[:1] if one.progress}
    if as_defined_then and rules - {log.fingerprint}:
        raise _unknown(stored, snapshot, "the table's key, types or rules have changed since")
    logged = {name.lower() for name in log.columns | log.table_types}
    if writes and log.key and any(name.lower() not in logged for name in stored.columns) and _has_rebirths(log, writes):
        raise _unknown(stored, snapshot, "a key was deleted and inserted again, which may have emptied its own columns")


def _has_rebirths(log: Log, writes: Sequence[Commit]) -> bool:
    """Whether these merges deleted a key that they left with a row."""
    log = log.limited_to((writes[0].progress or Progress()).live)
    deletes = ordering.per_key(log, log.rows(_merged_by(writes))).where(ordering.IS_DELETE)
    return not versions.table_rows(log, log.rows(), deletes.selectExpr(*map(sql.name, log.key))).isEmpty()


def _merged_by(writes: Sequence[Commit]) -> Batches:
    return (writes[0].progress or Progress()).live - (writes[-1].previous or Progress()).live


def table_rows(log: Log, stored: UnthinnedTable, snapshot: Snapshot) -> DataFrame:
    """Return a table's rows at a thinned snapshot, in the columns that it had then."""
    require_known(log, stored, snapshot)
    start, writes = stored.nearest_kept(snapshot.id), [one.commit for one in _writes(stored, snapshot)]
    fields = stored.schema_at(snapshot.id).fields
    types = {field.name: arrow_type(field.field_type) for field in fields}
    earlier, today = ({one.field_id: one.name for one in stored.schema_at(at).fields} for at in (start.id, None))
    kept = log.lake.read(stored.name, start.id).selectExpr(
        *selected({one.name: sql.name(earlier[one.field_id]) for one in fields if one.field_id in earlier}, types)
    )
    if not (then := writes[0].progress if writes else None):
        return kept

    log, shown = log.limited_to(then.live), {name.lower(): name for name in log.table_types}
    dropped = {name.lower(): name for name in log.columns if name not in log.table_columns}
    named = {
        one.name: shown.get(today[one.field_id].lower()) if one.field_id in today else dropped.get(one.name.lower())
        for one in fields
    }
    logged = {name: column for name, column in named.items() if column}
    values = {name: sql.name(column) for name, column in logged.items()}
    if not log.key or any(commit.action == "load" for commit in writes):
        return versions.table_rows(log, log.rows()).selectExpr(*selected(values, types))

    keys = versions.keys_changed_by(log, _merged_by(writes))
    # Only here do the columns go by their places, since one may have had another's name of today.
    places = {name: f"_cdc_place_{place}" for place, name in enumerate(types)}
    key = {column: places[name] for name, column in logged.items() if column in log.key}
    kept = kept.toDF(*places.values()).selectExpr("*", *(f"{key[name]} AS {sql.name(name)}" for name in log.key))
    flags = versions.unknown_flags(log)
    own = {name: flags.get(logged.get(name, "")) for name in types if name not in logged or logged[name] in flags}
    changed = versions.table_rows(log, log.rows(), keys)
    if own:  # what only the table holds stays through a merge
        changed = changed.join(kept.dropDuplicates(log.key), log.key, "left")
        values |= {n: f"IF({flag}, {places[n]}, {values[n]})" if flag else places[n] for n, flag in own.items()}
    unchanged = kept.join(keys, log.key, "anti").selectExpr(*selected(places, types))
    return unchanged.union(changed.selectExpr(*selected(values, types)))


def _report_rows(
    lake: Lake, tables: TableNamed, report: Report, stored: UnthinnedTable, snapshot: Snapshot
) -> DataFrame:
    if not (writes := _writes(stored, snapshot)):
        return lake.read(stored.name, stored.nearest_kept(snapshot.id).id)
    made = writes[0].commit
    if made.query != report.fingerprint or made.inputs is None:
        raise _unknown(stored, snapshot, "the report's query has changed since")
    if report.query.clock or not report.query.is_repeatable or _has_inexact_values(lake, report, stored, snapshot):
        raise _unknown(stored, snapshot, "its query may not give the same values twice")
    rows = lake.spark.sql(pinned(lake, tables, report.query, made.inputs))
    types = stored.types_at(snapshot.id)
    return rows.selectExpr(*selected({name: sql.name(name) for name in types}, types))


def _has_inexact_values(lake: Lake, report: Report, stored: UnthinnedTable, snapshot: Snapshot) -> bool:
    """Whether it may have added up floating-point numbers, whose sum depends on the order in which Spark meets them."""
    from lakehouse.derived import grouped_query  # an idle sync is spared its imports

    named = grouped_query.names_in(report.query.text)
    read = [kind for one in report.inputs for name, kind in lake.table(one).columns.items() if name.lower() in named]
    return all(any(map(pa.types.is_floating, kinds)) for kinds in (read, stored.types_at(snapshot.id).values()))


def _writes(stored: UnthinnedTable, snapshot: Snapshot) -> list[Snapshot]:
    """Return the thinned snapshots that changed rows, from this one back to the nearest that is kept."""
    gone = takewhile(lambda one: not stored.is_kept(one.id), stored.lineage(snapshot.id))
    return [one for one in gone if not one.keeps_rows and one.commit.action not in STAMPS]


def _unknown(stored: UnthinnedTable, snapshot: Snapshot, why: str) -> ConfigError:
    kept = stored.nearest_kept(snapshot.id)
    return ConfigError(
        f"Snapshot {snapshot.id} of {stored.name} was thinned out, and its rows cannot be worked out again, as {why}. "
        f"The last one before it that is kept is {kept.id}, of {kept.committed_at:%F %T} UTC. To keep more, raise "
        "`upkeep.max_snapshots`."
    )
