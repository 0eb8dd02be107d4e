"""How an erase or a scrub begins and ends: with every stored copy of what it removed from the tables."""

import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import msgspec

from lakehouse import meters
from lakehouse.aws.folder import Folder
from lakehouse.aws.sdk import AwsError
from lakehouse.config import Config, Database, Table
from lakehouse.derived import report_inputs
from lakehouse.errors import ForeignTableError, LakehouseError, OutdatedError
from lakehouse.iceberg import purge, registry, sql
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import remember
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.iceberg.spark import log_file
from lakehouse.iceberg.writers import statements
from lakehouse.model import Commit, TableState
from lakehouse.operations import alerts
from lakehouse.pipeline import after_commands, report_steps
from lakehouse.pipeline.results import TableResult
from lakehouse.replicate import cuts
from lakehouse.replicate.ingest.quarantine import REASON_REMOVED
from lakehouse.replicate.state import ledgers, table_progress
from lakehouse.replicate.state.store import Store
from lakehouse.upkeep.routine import stored_tables
from lakehouse.wording import counted

logger = logging.getLogger(__name__)
ELSEWHERE = (
    "Dagster's runs that showed a report on these rows, or failed on them, are deleted. "
    "Old versions in a versioned bucket may still hold the values."
)
HoldsValues = Callable[[Any], bool]
"""Whether an Arrow batch of a file that no snapshot refers to has anything that must go."""


def losses(lake: Lake, *tables: Table) -> str:
    """Return in words the time travel that a purge of these tables takes away."""
    lake.can.require_purging(tables[0].name)
    stored = purged_tables(lake, tables)
    snapshots = {one.name: len(one.snapshots) for one in stored if one.snapshots}
    lost = [f"{counted(count, 'snapshot')} of {name}" for name, count in snapshots.items()]
    lost += [f"{kind} {ref} of {one.name}" for one in stored for kind in ("tag", "branch") for ref in one.refs(kind)]
    return f"Time travel is lost to: {', '.join(lost) or 'nothing'}."


def purged_tables(lake: Lake, tables: Sequence[Table]) -> list[StoredTable]:
    """Return all that can hold the tables' values: themselves, their bookkeeping and the reports on them."""
    return [*(stored for table in tables for stored in stored_tables(lake, table)), *_reports(lake, tables)]


def begin(lake: Lake, tables: Sequence[Table], command: str) -> None:
    """Record the command, so that a check fails until it has finished."""
    for table in tables:
        lake.can.require_purging(table.name)
    for database in {table.database.id: table.database for table in tables if table.database.cuts_table}.values():
        _require_a_next_cut(lake, database)
    for stored in (*purged_tables(lake, tables), *stores(lake, tables)):
        if not stored.allows_expiry:
            raise LakehouseError(
                f"{stored.name} has gc.enabled=false, so its old files cannot be removed, and nothing was changed. "
                "Set that property to true for the length of this command."
            )
        if other := registry.lodger(lake, stored):
            raise LakehouseError(
                f"{other} lies in the folder of {stored.name}, and this would delete its files, so nothing was "
                "changed. Drop it, or copy it elsewhere first."
            )
    _require_none_dropped(lake, tables)
    for table in tables:
        unfinished = lake.table(table.raw_log).state.purging
        remember(lake, table.raw_log, TableState(purging=list(dict.fromkeys([*unfinished, command]))))


def purge_all(lake: Lake, tables: Sequence[tuple[Table, HoldsValues]]) -> list[TableResult]:
    """Let the reports follow, and leave each table one snapshot and no file beyond it."""
    for table, holds_values in meters.each_table(tables, "Rewriting the files"):
        _purge_table(lake, table, holds_values)
    for store in stores(lake, [table for table, _ in tables]):
        _purge_store(lake, store.name, [table.name for table, _ in tables])
    # After the tables, since a report reads their snapshots. One that cannot be computed must not keep old rows.
    purged = [table for table, _ in tables]
    results = after_commands.follow(lake, purged)
    for stored in _reports(lake, purged):
        _purge_report(lake, stored.name, results, lambda rows: any(holds(rows) for _, holds in tables))
    return results


def end(lake: Lake, tables: Sequence[Table], command: str) -> None:
    """Clear Spark's log and the waiting alerts, tell Dagster, and record that the command has finished."""
    log_file.empty(lake.config.state_folder)
    _leave_note(lake, tables)
    alerts.remove_details(lake.config)
    for table in tables:
        unfinished = [other for other in lake.table(table.raw_log).state.purging if other != command]
        remember(lake, table.raw_log, TableState(purging=unfinished))


def _purge_table(lake: Lake, table: Table, holds_values: HoldsValues) -> None:
    ledgers.index(lake, ledgers.recover(lake, table), table)
    for stored in stored_tables(lake, table):
        table_progress.remember(lake, stored)
        table_progress.remember_edits(lake, stored)
        purge.purge(lake, stored.name, holds_values)


def stores(lake: Lake, tables: Sequence[Table]) -> list[StoredTable]:
    """Return the state stores of the tables' databases."""
    found = (lake.find(name, "state") for name in sorted({table.database.state_store for table in tables}))
    return list(filter(None, found))


def _purge_store(lake: Lake, store: str, tables: Sequence[str]) -> None:
    """Remove why these tables' files are held, since a reason may quote a value."""
    harmless = [ledgers.CHANGED, REASON_REMOVED]
    where = f"table_name IN ({sql.texts(tables)}) AND held_because NOT IN ({sql.texts(harmless)})"

    def has_reasons(rows: Any) -> bool:  # any other file may be of a table that is being synced
        pairs = zip(rows["table_name"].to_pylist(), rows["held_because"].to_pylist(), strict=True)
        return any(name in tables and reason not in (None, *harmless) for name, reason in pairs)

    statements.update(lake, store, {"held_because": sql.text(REASON_REMOVED)}, where)
    purge.purge(lake, store, has_reasons)


def _purge_report(lake: Lake, name: str, results: Sequence[TableResult], holds_values: HoldsValues) -> None:
    """Purge a report once those that it reads have been, so that it cannot have read their earlier snapshots."""
    again, report = TableResult(name), lake.config.reports.get(name)
    result = next((one for one in results if name in (*one.done, *one.failed, *one.checked)), results[0])
    if report and not result.stopped_at(name):
        again.attempt(name, partial(report_steps.refresh_and_check, lake, report, again, {}))
        result.failed |= again.failed
        result.checked |= again.checked
    if not again.done:
        statements.delete(lake, name)
    written = report_inputs.last_write(lake.table(name)) if again.done else None
    # The snapshot that is left must say what the rows were computed from.
    kept = written and Commit(action="report", **written.model_dump(include={"inputs", "query", "as_of"}))
    purge.purge(lake, name, holds_values, kept)


def _reports(lake: Lake, tables: Sequence[Table]) -> list[StoredTable]:
    """Return each report that reads a table, however indirectly, or that did so in a snapshot which it still has.

    Those that have left the configuration are among them. Each of the others comes after the reports that it reads.
    """
    config, read = lake.config, {}
    listed = {config.plain_name(name.split(".")) for name in lake.tables_in(config.namespace)}
    known = set(config.declared_names)
    for name in [*config.reports, *sorted(name for name in listed - known if "." not in name)]:
        try:
            stored = lake.find(name, "report")
        except (ForeignTableError, OutdatedError):
            if name in config.reports:
                raise
            continue  # another project shares the namespace, or it is left from a table that is no longer synced
        if stored:
            earlier = (snapshot.commit.inputs or () for snapshot in stored.snapshots.values())
            read[name] = stored, set(config.reports[name].inputs if name in config.reports else ()).union(*earlier)
    reached = {name for table in tables for name in (*table.iceberg_tables, table.history_table)}
    reached |= {report.name for report in config.reports_from(reached)}
    while more := {name for name, (_, inputs) in read.items() if inputs & reached} - reached:
        reached |= more
    return [stored for name, (stored, _) in read.items() if name in reached]


def _require_none_dropped(lake: Lake, tables: Sequence[Table]) -> None:
    """DROP TABLE leaves the files of a history or a report, where no purge reaches."""
    names = {name for table in tables for name in (*table.iceberg_tables, table.history_table)}
    names |= {report.name for report in _reports(lake, tables)}
    for namespace in {lake.config.namespace, *(lake.config.locate(table.history_table)[0] for table in tables)}:
        for stored in registry.dropped(lake, namespace):
            inputs = {name for snapshot in stored.snapshots.values() for name in snapshot.commit.inputs or ()}
            if stored.role in ("history", "report") and names & {stored.name, *inputs}:
                raise LakehouseError(
                    f"{stored.name} was dropped, and its files may hold these values. Nothing was changed. "
                    f"Delete {stored.iceberg.location()}, and try again."
                )


def _require_a_next_cut(lake: Lake, database: Database) -> None:
    """A purge takes the table's snapshot out of every cut so far, so it must be able to record another."""
    cuts.require_no_rollback(Store(lake, database))
    if (
        database.consistent
        and cuts.latest(lake, database.name)
        and (astray := after_commands.off_the_cutoff(lake, database))
    ):
        raise LakehouseError(
            f"{astray[0]} holds back the cut of {database.name}, so this would leave no cut to read, and nothing was "
            f"changed. Run `lakehouse sync {database.name}`, mend what it names, and try again."
        )


class Note(msgspec.Struct):
    """A file in the warehouse for each erase and scrub, from which every Dagster instance learns what to delete.

    The instance may be on another machine than the command, or be stopped. A note names tables, and no key.
    """

    at: float
    tables: list[str]
    """Each Iceberg table that lost its earlier snapshots, reports among them."""


def _leave_note(lake: Lake, tables: Sequence[Table]) -> None:
    note = Note(time.time(), [stored.name for stored in purged_tables(lake, tables)])
    try:
        _notes(lake.config).write(f"{time.time_ns()}.json", msgspec.json.encode(note))
    except (OSError, AwsError) as error:  # a catalog may open only its tables' own folders to us
        logger.warning("Dagster cannot be told of this, so delete its earlier runs of these tables: %s", error)


def note_names(config: Config) -> list[str]:
    """Return the notes' names, oldest first. There are none if the folder is not open to us."""
    try:
        return _notes(config).names()
    except AwsError as error:
        if error.code != "AccessDenied":
            raise
        return []


def read_note(config: Config, name: str) -> Note:
    return msgspec.json.decode(_notes(config).read(name) or b"", type=Note)


def _notes(config: Config) -> Folder:
    return Folder(config, f"{config.warehouse}/_purges/{config.namespace}")
