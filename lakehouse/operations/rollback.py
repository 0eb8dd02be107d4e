"""Take a table back to a snapshot, or a whole database back to a cut."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

from lakehouse.columns.column_types import widens
from lakehouse.config import Database, Table
from lakehouse.derived import past
from lakehouse.errors import ConfigError
from lakehouse.iceberg import refs, sql, writers
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.model import Batches, Commit, Cutoff, Progress
from lakehouse.operations import time_travel
from lakehouse.operations.operation import Done, Operation, as_one
from lakehouse.pipeline import after_commands
from lakehouse.pipeline.results import TableResult
from lakehouse.replicate import cuts, logs
from lakehouse.replicate.apply import audit
from lakehouse.replicate.apply.apply import apply
from lakehouse.replicate.apply.rebuild import rebuild
from lakehouse.replicate.cuts import Cut
from lakehouse.replicate.plan import Plan, is_redefined
from lakehouse.replicate.plan import plan as plan_merge
from lakehouse.replicate.state import ledgers, table_progress, thinned
from lakehouse.replicate.state.store import Store
from lakehouse.replicate.state.table_progress import Counts
from lakehouse.replicate.state.thinned import UnthinnedTable
from lakehouse.sources.lookup import Sources
from lakehouse.wording import counted, some_of


def plan(sources: Sources, name: str, reference: str) -> Operation:
    """Plan the rollback of a table or a database. Raises ConfigError unless each of its tables can be taken back."""
    lake = sources.lake
    to: int | Cut
    if database := time_travel.database_with_cuts(lake.config, name):
        _refuse_the_future(reference)
        to = cut = cuts.resolve(lake, name, reference)
        every = sources.select([name])
        tables = [table for table in every if table.name in cut.snapshots]
        newer = [table.name for table in every if table.name not in cut.snapshots and lake.find(table.name, "table")]
        targets = _targets(lake, tables, cut, _last_cutoff(lake, database))
        for table, target in targets:
            _require_known(lake, table, target)
        undone = [f"{table.name}: {_undone_by(lake, table, target)}" for table, target in targets]
        lines = [f"This restores {counted(len(undone), 'table')} to cut {cut.number} of {cut.recorded_at:%F %T} UTC."]
        lines += [f"It undoes, in {line}" for line in undone]
        if newer:
            lines.append(f"These are not in that cut, and stay as they are: {', '.join(newer)}.")
            if database.consistent:
                lines.append("They keep their part of each transaction that is undone.")
        said = [f"{name}: rolled back to cut {cut.number}", *(f"Undone in {line}" for line in undone)]
    else:
        table, stored = sources.table(name), thinned.load(lake, lake.table(name))
        if reference not in stored.refs("tag"):
            _refuse_the_future(reference)
        snapshot = time_travel.resolve(stored, reference)
        restored = f"snapshot {snapshot.id} of {snapshot.committed_at:%F %T} UTC"
        if stored.has_rows_of(snapshot.id):
            return Operation([f"{name} has the rows of {restored} already, so there is nothing to undo."], None)
        _require_known(lake, table, snapshot)
        tables, to, commits = [table], snapshot.id, _undone_by(lake, table, snapshot)
        lines = [f"This restores {name} to {restored}, and undoes {commits}."]
        if table.database.consistent:
            whole = table.database.name
            lines.append(f"Its transactions stay in the other tables. To undo them whole, roll back {whole}.")
        said = [f"{name}: rolled back to snapshot {snapshot.id}, which undid {commits}"]
    return Operation(lines, lambda: Done(said, roll_back(lake, tables, to)))


def roll_back(lake: Lake, tables: Sequence[Table], to: int | Cut) -> list[TableResult]:
    """Restore a table to a snapshot's id, or a database's tables to a cut, and let cuts, history and reports follow.

    If a database's rollback is interrupted, no sync records a cut until it has been run again.
    """
    database, restored = None, dict[str, Table]()
    if isinstance(to, Cut):
        database = lake.config.databases[to.database]
        cuts.mark_rollback(Store(lake, database), to.number)
    is_consistent = bool(database and database.consistent)
    while True:
        cutoff = _last_cutoff(lake, database)
        for table, target in _targets(lake, tables, to, cutoff):  # a sync may have run since the plan
            restore(lake, table, target, with_unmerged=is_consistent)
            if is_consistent and audit.waiting(lake.table(table.name)):  # its batch is undone too
                refs.drop_ref(lake, table.name, "branch", audit.BRANCH)
            restored[table.name] = table
        # A sync that had begun before the mark may have moved the cutoff, and merged into some of the tables.
        if not cutoff or cutoff == _last_cutoff(lake, database):
            results = after_commands.follow(lake, list(restored.values()), ends_rollback=database)
            return results if database else [as_one(results)]


def _last_cutoff(lake: Lake, database: Database | None) -> Cutoff | None:
    return Store(lake, database).reload().state.cutoff if database and database.consistent else None


def _targets(
    lake: Lake, tables: Sequence[Table], to: int | Cut, cutoff: Cutoff | None
) -> list[tuple[Table, Snapshot | None]]:
    """Return each table that is to be restored, with its snapshot. Of a cut's, those that have changed since.

    One that is behind the cutoff counts too: its half of a transaction must be undone with the other tables' halves.
    """
    targets: list[tuple[Table, Snapshot | None]] = []
    for table in tables:
        stored = thinned.load(lake, lake.table(table.name, "table"))
        if not isinstance(to, Cut):
            targets.append((table, time_travel.resolve(stored, str(to))))
            continue
        snapshot_id = to.snapshots[table.name]
        if not stored.has_rows_of(snapshot_id) or (cutoff and not cuts.is_at_cutoff(stored, cutoff)):
            if snapshot_id and snapshot_id not in stored.snapshots:
                raise ConfigError(cuts.gone(to, table.name))
            targets.append((table, stored.snapshots[snapshot_id] if snapshot_id else None))
    return targets


def restore(lake: Lake, table: Table, target: Snapshot | None, with_unmerged: bool = False) -> None:
    """Return the table alone to a snapshot's rows, and mark the batches since as undone.

    None stands for the time before its first snapshot. `with_unmerged` also undoes the changes that a merge would take
    now. No data file is written, unless the snapshot was thinned out, or the definition has been corrected since.
    """

    def attempt() -> Snapshot:
        planned = plan_merge(lake, table)
        undone = planned.goal if with_unmerged else planned.done
        if target is None:
            nothing = replace(planned, goal=Progress().passing_over(undone).but(rules=planned.log.fingerprint))
            if planned.done.live:
                return apply(nothing)
            return writers.replace(lake, planned.base, None, nothing.commit("load"))
        stored = thinned.load(lake, planned.base)
        if target.id not in stored.snapshots:
            raise ConfigError(f"Snapshot {target.id} of {table.name} has just expired or been erased.")
        past.require_known(planned.log, stored, target, as_defined_then=False)
        then = table_progress.at(stored, target) or _estimated(lake, table, target)
        goal = then.passing_over(undone).but(rules=planned.log.fingerprint)
        if planned.is_redefined or not _is_usable(planned, target, then):
            if stored.is_kept(target.id) or table_progress.was_edited(stored):
                return apply(replace(planned, goal=goal, restores=stored.nearest_kept(target.id)))
            from_log = replace(planned, goal=goal)  # an earlier snapshot may have rows that a reload then removed
            return apply(from_log) if from_log.starts_over else rebuild(from_log)
        if not stored.is_kept(target.id):
            return _write_again(replace(planned, goal=goal), stored, target)
        commit = Commit(action="rollback", progress=goal, previous=planned.done)
        # The rows and the record of what was undone reach main together, in the one commit that moves it.
        with refs.scratch_branch(lake, table.name, target.id) as branch:
            snapshot = writers.stamp(lake, planned.base, commit, branch)
            lake.call("set_current_snapshot", table.name, snapshot_id=snapshot.id)
        return snapshot

    retrying(lake, table.name, attempt)
    table_progress.remember(lake, lake.table(table.name))


def _require_known(lake: Lake, table: Table, target: Snapshot | None) -> None:
    """Refuse a thinned snapshot whose rows are unknown now, before a database's rollback is half done."""
    if target and target.id not in (stored := lake.table(table.name)).snapshots:
        past.require_known(logs.load(lake, table), thinned.load(lake, stored), target, as_defined_then=False)


def _write_again(planned: Plan, stored: UnthinnedTable, target: Snapshot) -> Snapshot:
    """Replace the table's rows with those of a thinned snapshot."""
    lake, columns = planned.log.lake, stored.columns_at(target)
    rows = past.table_rows(planned.log, stored, target)
    rows = rows.selectExpr(*(f"{sql.name(then)} AS {sql.name(now)}" for now, (then, _) in columns.items()))
    replaced = lake.read(stored.name, stored.current_id).count()
    return writers.replace(lake, planned.base, rows, planned.commit("load", replaced=replaced))


def _is_usable(planned: Plan, target: Snapshot, then: Progress) -> bool:
    """Whether the snapshot's files have today's types, and its rows were made under today's definition."""
    types = planned.base.columns
    fits = all(kind == types[n] or widens(kind, types[n]) for n, (_, kind) in planned.base.columns_at(target).items())
    return fits and not (then.live and is_redefined(planned.log, planned.base, then))


def _estimated(lake: Lake, table: Table, target: Snapshot) -> Progress:
    """Return what the log had taken by then, for a snapshot whose own record was lost to another engine's expiry."""
    taken = lake.read(table.raw_log).where(f"_cdc_ingested_at <= TIMESTAMP_NTZ '{target.committed_at:%F %T.%f}'")
    first, last = taken.selectExpr("max(_cdc_generation)", "max(_cdc_batch)").collect()[0]
    return Progress(through=last or 0, live=Batches.between(first or 1, last or 0))


def _undone_by(lake: Lake, table: Table, target: Snapshot | None) -> str:
    """Return in words what a rollback to the snapshot would undo."""
    stored = thinned.load(lake, lake.table(table.name))
    kept = {snapshot.id for snapshot in stored.lineage(target.id)} if target else set()
    commits = [snapshot for snapshot in stored.lineage() if not snapshot.keeps_rows and snapshot.id not in kept]
    counts = Counts(*map(sum, zip(Counts(), *map(Counts.of, commits), strict=True)))
    then = (table_progress.at(stored, target) if target else None) or Progress()
    files = sorted(ledgers.load(lake, table).entries.in_batches(table_progress.of(stored).live - then.live).paths())
    return f"{counted(len(commits), 'commit')} ({counts})" + (f" from {some_of(files)}" if files else "")


def _refuse_the_future(reference: str) -> None:
    if (moment := time_travel.as_time(reference)) and moment > datetime.now(UTC):
        raise ConfigError(
            f"{reference} is in the future: it is now {datetime.now(UTC):%F %T} UTC. "
            "Give a past time, with its offset if it is not in UTC."
        )
