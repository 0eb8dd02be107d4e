"""Cuts: one snapshot for each table of a database, numbered, and kept in an Iceberg table that users can query.

Here a cut is recorded, looked up without Spark, and read. That of a consistent database stands at its *cutoff*, the
last transaction that has wholly arrived, which gives each table a *limit* in its raw log.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.columns import column_types
from lakehouse.config import Config, Database
from lakehouse.config.base import suggest
from lakehouse.config.query import Query, Reference, parse
from lakehouse.errors import ConfigError, LakehouseError
from lakehouse.iceberg import ddl, scan, sql, writers
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.scan import FileStatistics
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.model import Batches, Commit, Cutoff, StoreState, TableState
from lakehouse.replicate.state import table_progress, thinned
from lakehouse.replicate.state.store import Store

Members = Callable[[], Collection[str]]
"""Lists the database's tables. An empty answer means that the catalog cannot tell."""
Snapshots = Mapping[str, int | None]
COLUMNS = {
    name: column_types.parse(kind)
    for name, kind in {
        "cut": "bigint",
        "recorded_at": "timestamp",
        "table_name": "string",
        "snapshot_id": "bigint",
        "last_transaction": "string",
    }.items()
}


@dataclass(frozen=True)
class Cut:
    database: str
    number: int
    recorded_at: datetime
    snapshots: Snapshots
    """By table. None for one that had no snapshot yet."""
    transaction: str | None = None
    """The last that the cutoff had reached, or empty before the first. None unless the database was consistent."""


# By the cuts table's location, with the snapshot that it was read from. Each report and each status asks for it.
_latest: dict[str, tuple[int, Cut | None]] = {}


def table_name(config: Config, database: str) -> str:
    """Return the name of the table that holds the cuts of an entry of `databases:`."""
    name = config.databases[database].cuts_table
    assert name
    return name


def latest(lake: Lake, database: str) -> Cut | None:
    """Return the database's latest cut, if it has any."""
    return _latest_in(lake.find(table_name(lake.config, database), "cuts"), database)


def resolve(lake: Lake, database_name: str, reference: str | int) -> Cut:
    """Return the cut that `latest`, a number or a time (UTC unless it says otherwise) stands for.

    Raises ConfigError if there is none. Its snapshots may have expired, or have been erased.
    """
    config, reference = lake.config, str(reference)
    if database_name not in config.databases:
        raise ConfigError(f"`{database_name}` is not a database. {suggest(database_name, config.databases)}")
    stored = lake.find(table_name(config, database_name), "cuts")
    if not (stored and (newest := _latest_in(stored, database_name))):
        raise ConfigError(f"{database_name} has no cut yet. Run `lakehouse sync {database_name}` first.")
    if reference == "latest":
        return newest
    number = int(reference) if reference.isdecimal() else number_at(stored, _moment(reference))
    if 0 < number <= newest.number and (cut := _numbered(stored, database_name, number)):
        return cut
    raise ConfigError(
        f"{database_name} has no cut for {reference}, or it has expired. The latest is {newest.number}. "
        f"See `lakehouse history {database_name}`."
    )


def parse_time(reference: str) -> datetime | None:
    """Return the time that a user has typed, if it is one. It is UTC unless it says otherwise."""
    try:
        moment = datetime.fromisoformat(reference)
    except ValueError:
        return None
    return moment.replace(tzinfo=moment.tzinfo or UTC)


def number_at(stored: StoredTable, moment: datetime) -> int:
    """Return the number of the cut that was the latest at that moment, or 0."""
    then = moment.astimezone(UTC).replace(tzinfo=None)
    micros = pa.scalar(then, COLUMNS["recorded_at"]).value
    begun = [file for file in scan.data_files(stored) if _range(file, "recorded_at")[0] <= micros]
    ended = [file for file in begun if _range(file, "recorded_at")[1] <= micros]
    rows = _rows(stored, [file for file in begun if file not in ended], pc.field("recorded_at") <= then)
    return int(max([*(_range(file, "cut")[1] for file in ended), *rows["cut"].unique().to_pylist()], default=0))


def snapshots_since(lake: Lake, database: str, table: str, start: datetime) -> set[int]:
    """Return the table's snapshot in each cut that has been the latest at some time since `start`."""
    if not (stored := lake.find(table_name(lake.config, database), "cuts")):
        return set()
    first = number_at(stored, start)
    files = [file for file in scan.data_files(stored) if _range(file, "cut")[1] >= first]
    rows = _rows(stored, files, (pc.field("cut") >= first) & (pc.field("table_name") == table))
    return set(rows["snapshot_id"].drop_null().unique().to_pylist())


def pinned(lake: Lake, query: Query, snapshots: Snapshots, views: Mapping[str, str] | None = None) -> str:
    """Return the query's text with each of these tables at its snapshot. None stands for a table with no rows.

    `views` stand in for some of the snapshots.
    """

    def at_snapshot(reference: Reference) -> str | None:
        name = lake.config.plain_name(reference.parts)
        if name not in snapshots or reference.has_version:
            return None
        alias = "" if reference.has_alias else f" AS {sql.name(reference.parts[-1])}"
        if views and name in views:
            return views[name] + alias
        if snapshots[name]:
            return f"{lake.id(name)} VERSION AS OF {snapshots[name]}"
        return f"(SELECT * FROM {lake.id(name)} WHERE false){alias}"

    return query.with_tables(at_snapshot)


def at_cut(lake: Lake, text: str, reference: str | int) -> tuple[Query, Snapshots, list[str]]:
    """Return a SELECT, the snapshots at a cut of the databases' tables that it reads, and its other tables."""
    try:
        query = parse(text)
    except ValueError as error:
        raise ConfigError(f"Cannot read a cut: {error}") from None
    config, cuts, others = lake.config, dict[str, Cut](), []
    snapshots: dict[str, int | None] = {}
    for name in sorted({config.plain_name(one.parts) for one in query.references if not one.has_version}):
        databases = [
            one.database.name for one in config.table_ids(name) if one.name == name and one.database.cuts_table
        ]
        if not (databases and (stored := lake.find(name, "table"))):
            others.append(name)
            continue
        holders = (one for one in databases if (last := latest(lake, one)) and name in last.snapshots)
        database = next(holders, databases[0])
        cut = cuts[database] = cuts.get(database) or resolve(lake, database, reference)
        if name not in cut.snapshots:
            raise ConfigError(f"{name} is not in cut {cut.number} of {database}. Choose a later cut.")
        if cut.snapshots[name] not in (None, *thinned.load(lake, stored).snapshots):
            raise ConfigError(gone(cut, name))
        snapshots[name] = cut.snapshots[name]
    if not cuts:
        raise ConfigError("Only a database's tables have cuts, and this query reads none of them. Leave the cut out.")
    if len(cuts) > 1 and str(reference).isdecimal():
        raise ConfigError(f"{' and '.join(cuts)} each number their own cuts. Give `latest` or a time.")
    return query, snapshots, others


def gone(cut: Cut, table: str) -> str:
    return (
        f"The snapshot of {table} in cut {cut.number} of {cut.database} has expired or was erased. "
        "Choose a later cut, or run `lakehouse sync` to record one."
    )


def record(
    lake: Lake,
    database: Database,
    choose: Callable[[Cut | None], Snapshots | None],
    transaction: str | None = None,
    ends_rollback: bool = False,
) -> Cut | None:
    """Record the snapshots that `choose` returns, given the latest cut. Returns None if there is nothing new.

    The commit claims the cut's number. If another run records a cut first, `choose` is asked again.
    """
    name = table_name(lake.config, database.name)

    def attempt() -> Cut | None:
        stored = lake.find(name)
        ddl.check_role(stored, "cuts")
        last = _latest_in(stored, database.name)
        snapshots = choose(last)
        is_new = snapshots and not (last and snapshots == last.snapshots)
        if not ends_rollback:
            store = Store(lake, database)
            require_no_rollback(store.reload() if is_new else store)
        if not (snapshots and is_new):
            return None
        if stored is None:
            began = TableState(created_on=datetime.now(UTC).date()).written()
            ddl.ensure(lake, ddl.Wanted(name, "cuts", COLUMNS, properties=began))
            return attempt()
        now = datetime.now(UTC)  # which rises with the number, whatever another machine's clock says
        number, at = (last.number + 1, max(now, last.recorded_at)) if last else (1, now)
        cells = [(number, at.replace(tzinfo=None), *pair, transaction) for pair in sorted(snapshots.items())]
        rows = pa.Table.from_pylist([dict(zip(COLUMNS, row, strict=True)) for row in cells], pa.schema(COLUMNS))
        writers.append(lake, stored, rows, Commit(action="cut", cut=number), f"cut >= {number}")
        return Cut(database.name, number, at, snapshots, transaction)

    return retrying(lake, name, attempt)[0]


def newest_snapshots(lake: Lake, checked: Snapshots, members: Members, last: Cut | None) -> Snapshots:
    """Return the last cut's snapshots, moved on to those that a sync has `checked`. No unmoved table is loaded."""
    before = last.snapshots if last else {}
    differing = _loaded(lake, list(_differing(before, checked)))
    moved = {stored.name: _newer(stored, checked[stored.name], before.get(stored.name)) for stored in differing}
    if not _differing(before, moved):
        return before
    names = members() or before
    snapshots = {name: before[name] for name in names if name in before} | moved
    for name in set(names) - set(snapshots):
        if (stored := lake.find(name, "table")) and stored.state.checked != "failed":
            snapshots[name] = stored.current_id
    return snapshots


def snapshots_at_cutoff(
    lake: Lake, checked: Snapshots, members: Members, cutoff: Cutoff, idle: Collection[str], last: Cut | None
) -> Snapshots | None:
    """Return the snapshots of a consistent database, or None unless each of its tables stands at the cutoff.

    The `idle` tables are known to stand there.
    """
    before = last.snapshots if last and last.transaction is not None else {}
    if checked == before:
        return before
    if (unseen := set(before) - set(checked)) and unseen & set(members()):  # a racing sync has found a new table
        return None
    differing = _differing(before, checked)
    snapshots = {name: before[name] for name in checked if name in idle and name not in differing}
    for stored in _loaded(lake, [name for name in checked if name not in snapshots]):
        if holds_back(stored, cutoff):
            return None
        snapshots[stored.name] = stored.current_id
    return snapshots


def _loaded(lake: Lake, names: Sequence[str]) -> list[StoredTable]:
    """Return those of the tables that exist. Each takes a request, so several are loaded at a time."""
    return list(filter(None, lake.in_threads(lambda name: lake.find(name, "table"), names)))


def holds_back(table: StoredTable, cutoff: Cutoff) -> bool:
    """Whether the table keeps its consistent database's cut from being recorded."""
    return not is_at_cutoff(table, cutoff) or table.state.checked == "failed"


def is_at_cutoff(table: StoredTable, cutoff: Cutoff) -> bool:
    """Whether the table stands exactly there. One that a racing sync has taken further must not be in its cut."""
    limit, done = cutoff.limits.get(table.name), table_progress.of(table)
    if limit is None:
        return True
    last_batch = max(done.through, limit.through)
    beyond = limit.beyond(last_batch) - Batches.between(1, limit.generation - 1)
    return not limit.is_unloaded and done.pending(last_batch) == beyond


def mark_rollback(store: Store, number: int | None) -> None:
    """Keep syncs from moving the cutoff or recording a cut while a rollback is half done. None lifts that."""
    store.save(StoreState(rolling_back=number))


def require_no_rollback(store: Store) -> None:
    """Raise LakehouseError, with the cure, if the database's rollback has begun and not finished."""
    if number := store.state.rolling_back:
        name = store.database.name
        raise LakehouseError(
            f"The rollback of {name} to cut {number} has not finished, so no cut is recorded. "
            f"If it is not running, run `lakehouse rollback {name} --to {number}` again."
        )


def _differing(before: Snapshots, now: Snapshots) -> Snapshots:
    return {name: now[name] for name in now if name not in before or before[name] != now[name]}


def _newer(stored: StoredTable, ours: int | None, theirs: int | None) -> int | None:
    """Return the later of two snapshots, since a racing sync may have recorded its cut first."""
    if not stored.has_rows_of(ours):
        for snapshot in stored.lineage():
            if ours and snapshot.id in (ours, theirs):
                return snapshot.id
    return stored.current_id


def _moment(reference: str) -> datetime:
    if moment := parse_time(reference):
        return moment
    raise ConfigError(f"`{reference}` is not a cut. Give `latest`, a cut's number, or a time such as 2024-06-12T10:00.")


def _latest_in(stored: StoredTable | None, database: str) -> Cut | None:
    if not (stored and stored.current):
        return None
    location = stored.iceberg.location()
    read_from, cut = _latest.get(location, (None, None))
    if read_from != stored.current.id:
        files = scan.data_files(stored)
        if added := (number := stored.current.commit.cut) and stored.current.count("added-data-files"):
            own = (file for file in files if _range(file, "cut")[1] == number)
            cut = _cut(database, _rows(stored, islice(own, added)))  # as a rule, no other manifest is read
        else:  # it has been compacted since
            cut = _numbered(stored, database, max((_range(file, "cut")[1] for file in files), default=0))
        _latest[location] = stored.current.id, cut
    return cut


def _numbered(stored: StoredTable, database: str, number: int) -> Cut | None:
    files = [file for file in scan.data_files(stored) if _range(file, "cut")[0] <= number <= _range(file, "cut")[1]]
    return _cut(database, _rows(stored, files, pc.field("cut") == number))


def _cut(database: str, rows: pa.Table) -> Cut | None:
    if not rows.num_rows:
        return None
    snapshots = dict(zip(rows["table_name"].to_pylist(), rows["snapshot_id"].to_pylist(), strict=True))
    number, at, transaction = (rows[column][0].as_py() for column in ("cut", "recorded_at", "last_transaction"))
    return Cut(database, number, at.replace(tzinfo=UTC), snapshots, transaction)


def _range(file: FileStatistics, column: str) -> tuple[int, int]:
    """Return the least and the greatest number in the file. A time is its microseconds."""
    bounds = file.bounds(column)
    assert bounds
    return bounds


def _rows(stored: StoredTable, files: Iterable[FileStatistics], where: pc.Expression | None = None) -> pa.Table:
    parts = (scan.read_file(stored, file.file.file_path, COLUMNS) for file in files)  # it has no delete files
    kept = [rows if where is None else rows.filter(where) for rows in parts]
    return pa.concat_tables(kept) if kept else pa.schema(COLUMNS).empty_table()
