"""Sum up a database of any size in a screenful, trouble first."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from textwrap import shorten
from typing import TYPE_CHECKING, Any

from lakehouse.wording import counted, tallied

if TYPE_CHECKING:
    from lakehouse.pipeline.results import TableResult
    from lakehouse.sources.lookup import Sources

SHOWN_TROUBLES = 10
SHOWN_TABLES = 5
MAX_NOTE_CHARACTERS = 400
# How a table stands, as `status --format json` gives it.
Status = Mapping[str, Any]


def whole_databases(sources: Sources, chosen: Sequence[str]) -> dict[str, list[str]]:
    """Return the tables of each database that was chosen as a whole. A table that is named is shown in full."""
    config = sources.lake.config
    named = filter(None, map(config.database_named, chosen)) if chosen else config.all_databases
    return {database.name: sources.names_in(database) for database in named if not database.declared_table}


def of_sync(database: str, results: Sequence[TableResult]) -> Iterator[str]:
    """Yield the lines that say what a sync did to a database."""
    failed = [result for result in results if not result.succeeded]
    doubtful = [result for result in results if result.succeeded and _sync_trouble(result)]
    changed = sorted((result for result in results if _rows_changed(result)), key=_rows_changed, reverse=True)
    yield _headline(database, len(results), {"failed": len(failed), "to look at": len(doubtful)})
    yield from _troubles(database, {result.name: _sync_trouble(result) for result in [*failed, *doubtful]})
    if results:
        yield f"  In all: {_work(results)}"
    for result in changed[:SHOWN_TABLES]:
        yield f"  {result.name}: {_work([result])}"
    if len(changed) > SHOWN_TABLES:
        yield f"  and {counted(len(changed) - SHOWN_TABLES, 'more table')} changed"


def of_status(database: str, tables: Sequence[Status]) -> Iterator[str]:
    """Yield the lines that say how a database stands."""
    failed = {table["table"]: table["error"] for table in tables if "error" in table}
    read = [table for table in tables if "error" not in table]
    doubtful = {table["table"]: " ".join(notes) for table in read if (notes := _status_troubles(table))}
    waiting = [t for t in read if t["pending_files"] or t["behind"] or (t["lag_seconds"] and not t["held_files"])]
    waiting.sort(key=lambda table: table["lag_seconds"], reverse=True)
    counts = {"failed": len(failed), "to look at": len(doubtful), "waiting for a sync": len(waiting)}
    held_back = tables[0].get("cut_held_back") if tables else None
    yield _headline(database, len(tables), counts | {"cut held back": int(bool(held_back))})
    for trouble in filter(None, [held_back, tables[0].get("too_much_log_kept") if tables else None]):
        yield f"! {shorten(trouble, MAX_NOTE_CHARACTERS, placeholder=' …')}"
    yield from _troubles(database, failed | doubtful)
    for table in waiting[:SHOWN_TABLES]:
        pending = f"{counted(table['pending_files'], 'file')} pending, the oldest for {table['lag_seconds']:.0f} s"
        yield f"  {table['table']}: {pending if table['pending_files'] else _behind(table)}"
    if len(waiting) > SHOWN_TABLES:
        yield f"  and {counted(len(waiting) - SHOWN_TABLES, 'more table is', 'more tables are')} waiting"
    if read:
        yield f"  Last merge: {max((table['merged_at'] for table in read if table['merged_at']), default='never')}"
    undoubted = (table for table in read if "equals_source" not in table["failed_checks"])
    if proven := [at for table in undoubted if (at := table.get("equal_to_source_at"))]:
        yield f"  Equal to the source: {len(proven)} of {counted(len(tables), 'table')}, as of {min(proven)} or later"
    if tables and tables[0].get("cut"):
        yield f"  Latest cut: {tables[0]['cut']}"
    if tables and "kept_log_bytes" in tables[0]:
        yield f"  Log that the source keeps for us: {tables[0]['kept_log_bytes'] / 1e6:,.0f} MB"


def _behind(table: Status) -> str:
    if not table["behind"]:
        return f"its source has had changes for {table['lag_seconds']:.0f} s"
    return "behind its raw log" if table["table"] in table["behind"] else f"ahead of {', '.join(table['behind'])}"


def notes_on(table: Status, with_behind: bool = True) -> list[str]:
    """Return what is wrong with a table, each with its cure."""
    notes = [f"{path} is held: {reason}." for path, reason in table["held_files"].items()]
    if with_behind:
        notes += [f"{name} is behind. Run `lakehouse sync`." for name in table["behind"]]
    notes += table["failed_checks"].values()
    if table["overdue"]:
        why = f"a change has waited for {table['lag_seconds']:.0f} s" if table["lag_seconds"] else _behind(table)
        notes.append(f"It is overdue: {why}. Run `lakehouse sync` to see why.")
    if table["audit_waiting"]:
        notes.append("A batch failed its audit. See `lakehouse audit show`.")
    if table["landing_emptied"]:
        notes.append("Its landing folder has been emptied. After a truncate, run `lakehouse reload`.")
    return notes


def _status_troubles(table: Status) -> list[str]:
    rows = table["quarantined_rows"]
    quarantined = [f"{counted(rows, 'row is', 'rows are')} in quarantine."] if rows else []
    return quarantined + notes_on(table, with_behind=False)


def _headline(database: str, tables: int, counts: Mapping[str, int]) -> str:
    if not tables:
        return f"{database}: no tables were found. Check its `path` or `url`, `include` and `exclude`."
    states = ", ".join(f"{count} {state}" for state, count in counts.items() if count)
    return f"{database}: {counted(tables, 'table')}, {states or 'all up to date'}"


def _troubles(database: str, troubles: Mapping[str, str]) -> Iterator[str]:
    for name, trouble in list(troubles.items())[:SHOWN_TROUBLES]:
        yield f"! {name}: {shorten(trouble, MAX_NOTE_CHARACTERS, placeholder=' …')}"
    if len(troubles) > SHOWN_TROUBLES:
        yield f"! and {len(troubles) - SHOWN_TROUBLES} more. See them all: lakehouse status {database} --format json"


def _sync_trouble(result: TableResult) -> str:
    """Name what went wrong. The errors and the failed checks themselves say more."""
    troubles = ["failed"] if result.failed else []
    if result.taken and result.taken.quarantined:
        troubles.append(f"{counted(result.taken.quarantined, 'row')} quarantined")
    if result.held:
        troubles.append(f"{counted(len(result.held), 'file')} held")
    if checks := [finding.check for finding in result.findings if not finding.passed]:
        troubles.append(f"did not pass {', '.join(checks)}")
    return "; ".join(troubles)


def _rows_changed(result: TableResult) -> int:
    return sum(result.merged.counts) if result.merged else 0


def _work(results: Sequence[TableResult]) -> str:
    from lakehouse.replicate.ingest.raw_log import Taken

    counts = Counter[str]()
    for result in results:
        counts.update(result.merged.counts._asdict() if result.merged else {})
    rows = tallied(counts)
    return f"{sum((result.taken for result in results if result.taken), Taken())}; {rows or 'nothing merged'}"
