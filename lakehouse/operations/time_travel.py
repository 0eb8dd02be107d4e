"""List a table's snapshots and a database's cuts, and find the snapshots that a user's references stand for."""

from __future__ import annotations

from datetime import datetime
from typing import TYPE_CHECKING, NamedTuple

from lakehouse.config import Config, Database, Table
from lakehouse.derived import past
from lakehouse.errors import ConfigError, LakehouseError
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.model import Batches, Progress
from lakehouse.replicate import cuts
from lakehouse.replicate.state import ledgers, thinned
from lakehouse.replicate.state.table_progress import Counts
from lakehouse.replicate.state.thinned import UnthinnedTable
from lakehouse.sources import catalogued
from lakehouse.sources.lookup import Sources

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

EMPTY = "empty"
CUT = "cut:"


def snapshots(lake: Lake, table: Table) -> list[dict[str, object]]:
    """Return a record of each snapshot that is kept, with its counts, its tags and the files that it took."""
    stored = lake.table(table.name)
    entries = ledgers.load(lake, table).entries
    on_main = {snapshot.id for snapshot in thinned.load(lake, stored).lineage()}
    refs = stored.refs("tag") | stored.refs("branch")

    def describe(snapshot: Snapshot) -> dict[str, object]:
        commit = snapshot.commit
        action = commit.action or ("compaction" if snapshot.keeps_rows else f"outside {snapshot.operation}")
        new = (commit.progress or Progress()).live - (commit.previous or Progress()).live
        merged = entries.in_batches(new if action in ("merge", "load", "extend", "append") else Batches())
        counts = Counts.of(snapshot)._asdict() if commit.action else dict.fromkeys(Counts._fields)
        return {
            "snapshot_id": snapshot.id,
            "committed_at": f"{snapshot.committed_at:%F %T.%f}"[:-3],
            "action": action,
            **counts,
            "on_main": snapshot.id in on_main,
            "refs": [name for name, target in refs.items() if target == snapshot.id],
            "files": [file for file, _ in sorted({(entry.file, entry.batch) for entry in merged})],
        }

    return list(map(describe, stored.snapshots.values()))


def database_with_cuts(config: Config, name: str) -> Database | None:
    """Return the database that a command means by this name, unless the name is a table's."""
    database = config.database_named(name)
    return database if database and database.cuts_table else None


def cuts_of(lake: Lake, database: str) -> DataFrame:
    """Return one row for each of the database's cuts, oldest first."""
    cuts.resolve(lake, database, "latest")  # it says what to do if there is none
    return lake.spark.sql(
        f"SELECT cut, recorded_at, count(*) AS tables, last_transaction "
        f"FROM {lake.id(cuts.table_name(lake.config, database))} GROUP BY ALL ORDER BY cut"
    )


def resolve(stored: StoredTable, reference: str) -> Snapshot:
    """Return the snapshot that a tag, an id or a time (UTC unless it says otherwise) stands for."""
    if reference in stored.refs("tag"):
        snapshot = stored.snapshots.get(stored.refs("tag")[reference])
    elif _is_number(reference):
        snapshot = stored.snapshots.get(int(reference))
    elif moment := as_time(reference):
        snapshot = stored.current_at(moment)
    else:
        raise ConfigError(
            f"`{reference}` is not a tag of {stored.name}, a snapshot id or a time such as 2024-06-12T10:00. "
            f"See `lakehouse history {stored.name}`."
        )
    if snapshot is None:
        raise ConfigError(
            f"{stored.name} has no snapshot for {reference}, or it has expired. See `lakehouse history {stored.name}`."
        )
    return snapshot


def as_time(reference: str) -> datetime | None:
    """Return the time that a reference spells, if any. It is UTC unless it says otherwise."""
    return None if _is_number(reference) else cuts.parse_time(reference)


def _is_number(reference: str) -> bool:
    """Some snapshot ids can be read as times, and a date can be written as a number."""
    return reference.isdigit() and len(reference) != len("20240612")


def query_at_cut(sources: Sources, text: str, reference: str | int) -> tuple[DataFrame, list[str]]:
    """Return a SELECT's rows with each database's tables at a cut, and the other tables that it reads."""
    lake = sources.lake
    query, snapshots, others = cuts.at_cut(lake, text, reference)
    lake.adopt(lake.session_for_users())
    return lake.spark.sql(past.pinned(lake, sources.table, query, snapshots)), others


class Span(NamedTuple):
    stored: UnthinnedTable
    key: list[str]
    """As the later snapshot names it."""
    before: int | None
    after: int | None
    views: dict[int, str]
    """For each of the two that was thinned out."""


def span(sources: Sources, name: str, since: str | int, until: str | int | None) -> Span:
    """Return the span between two references: each a tag, a snapshot id, a time, `cut:` and a cut, or `empty`."""
    lake = sources.lake
    table = None if name in lake.config.reports else sources.table(name)
    for source in [table] if table else _tables_behind(lake, name):
        log = lake.find(source.raw_log, "raw_log")
        if log and log.state.purging:
            raise LakehouseError(
                f"The changes of {name} could show values that are being removed. "
                f"Let `{log.state.purging[0]}` finish, or run it again."
            )
    stored = thinned.load(lake, lake.table(name))
    after = stored.current_id if until is None else _snapshot(lake, stored, table, str(until))
    try:
        before = _snapshot(lake, stored, table, str(since))
    except ConfigError as error:
        raise ConfigError(
            f"{error} An erase removes all earlier snapshots. To start over, empty your copy, "
            f"and take the changes since `{EMPTY}`."
        ) from None
    if after is None and before is not None and str(until).startswith(CUT):
        raise ConfigError(f"{name} is not in {until}, so that cannot say what it holds. Choose a later cut.")
    gone = (one for one in (before, after) if one and not stored.is_kept(one))
    views = {one: past.view(lake, sources.table, stored, one) for one in gone}
    return Span(stored, _key(lake, stored, table, after), before, after, views)


def _tables_behind(lake: Lake, report: str) -> list[Table]:
    """Return those of our tables whose values any snapshot of a report can hold."""
    config, reached, due = lake.config, {report}, [report]
    while due:
        name = due.pop()
        stored = lake.find(name, "report")
        earlier = (snapshot.commit.inputs or () for snapshot in stored.snapshots.values()) if stored else ()
        read = set(config.reports[name].inputs).union(*earlier) - reached
        reached |= read
        due += read & config.reports.keys()
    owners = {one for name in reached for one in config.table_ids(name)}
    return [catalogued.outline(config, one.database, one.name) for one in owners]


def _snapshot(lake: Lake, stored: StoredTable, table: Table | None, reference: str) -> int | None:
    if reference in stored.refs("tag"):
        return stored.refs("tag")[reference]
    if reference == EMPTY:
        return None
    if not reference.startswith(CUT):
        return resolve(stored, reference).id
    if not (table and table.database.cuts_table):
        raise ConfigError(f"Only a database's tables have cuts. Give a snapshot, a tag or a time of {stored.name}.")
    cut = cuts.resolve(lake, table.database.name, reference.removeprefix(CUT))
    snapshot_id = cut.snapshots.get(stored.name)  # a table that came later had no rows
    if snapshot_id and snapshot_id not in stored.snapshots:
        raise ConfigError(f"The snapshot of {stored.name} in cut {cut.number} has expired.")
    return snapshot_id


def _key(lake: Lake, stored: StoredTable, table: Table | None, snapshot_id: int | None) -> list[str]:
    """Return the key that the last sync applied, unless the snapshot is from before one of its columns."""
    log = lake.find(table.raw_log, "raw_log") if table else None
    if not (log and log.state.definition and snapshot_id):
        return []
    then = {now.lower(): name for now, (name, _) in stored.columns_at(stored.snapshots[snapshot_id]).items()}
    key = [column.lower() for column in log.state.definition.key]
    return [then[column] for column in key] if set(key) <= set(then) else []
