"""The sync's later stages, for a command that has changed tables itself: a rollback, a repair, an erase or a scrub.

The steps are the sync's own. A command cannot call `sync` for them, which would take new changes and move the cutoff.
"""

from collections.abc import Collection, Sequence

from lakehouse.config import Database, Table
from lakehouse.iceberg.lake import Lake
from lakehouse.pipeline import database_steps, report_steps, table_steps
from lakehouse.pipeline.results import TableResult
from lakehouse.pipeline.table_steps import Run, for_each
from lakehouse.replicate import cuts
from lakehouse.replicate.state.store import Store
from lakehouse.sources import catalogued
from lakehouse.sources.lookup import Sources
from lakehouse.wording import some_of


def follow(lake: Lake, tables: Sequence[Table], ends_rollback: Database | None = None) -> list[TableResult]:
    """Let the cuts, the history and the reports follow tables that a command has changed. Theirs come first."""
    config = lake.config
    changed: dict[str, list[str]] = {ends_rollback.name: []} if ends_rollback else {}
    for table in tables:
        if table.database.cuts_table:
            changed.setdefault(table.database.name, []).append(table.name)
    recorded = [_cut_after(lake, config.databases[name], names, bool(ends_rollback)) for name, names in changed.items()]
    sources = Sources(lake)
    runs = [Run(lake, table, sources.source_of(table.database), TableResult(table.name)) for table in tables]
    for_each(runs, table_steps.refresh_history, "Writing histories")
    downstream = config.reports_from(name for table in tables for name in table.iceberg_tables)
    reports = report_steps.refresh(lake, downstream, runs)
    return [*(run.result for run in runs), *recorded, *reports]


def _cut_after(lake: Lake, database: Database, tables: Collection[str], ends_rollback: bool) -> TableResult:
    """Record the database's next cut. A sync gives the snapshots that it checked, and a command the present ones."""
    store, result = Store(lake, database), database_steps.cuts_result(database)
    cutoff, obstacle = None, None
    if database.consistent:
        cutoff, tables = store.state.cutoff, {*_tables_of(lake, database), *tables}
        if astray := off_the_cutoff(lake, database):
            obstacle = f"are not at its last transaction: {some_of(astray, 5)}. Run `lakehouse sync`"
    current = {name: stored.current_id for name in tables if (stored := lake.find(name, "table"))}
    database_steps.record_cut(lake, database, result, current, cutoff, obstacle, ends_rollback=ends_rollback)
    if ends_rollback:
        cuts.mark_rollback(store, None)
    return result


def off_the_cutoff(lake: Lake, database: Database) -> list[str]:
    """Return the tables of a consistent database that keep a cut from being recorded now."""
    cutoff = Store(lake, database).state.cutoff
    stored = filter(None, (lake.find(name, "table") for name in _tables_of(lake, database)))
    return [one.name for one in stored if cuts.holds_back(one, cutoff)]


def _tables_of(lake: Lake, database: Database) -> list[str]:
    if names := catalogued.names(lake, database):
        return names
    last = cuts.latest(lake, database.name)
    return sorted(last.snapshots) if last else []
