"""How a table's landed files stand against its ledger. No Spark."""

from collections.abc import Mapping

from lakehouse.config import Table
from lakehouse.formats.file_names import SCHEMA_PREFIX, TOMBSTONES
from lakehouse.iceberg.lake import Lake
from lakehouse.model import RELOADED, Finding
from lakehouse.replicate import logs
from lakehouse.replicate.state import ledgers
from lakehouse.replicate.state.store import Store
from lakehouse.sources.files import reloads
from lakehouse.sources.files.listing import Landing
from lakehouse.sources.files.transactions import cutoff
from lakehouse.sources.source import Backlog
from lakehouse.wording import some_of

SHOWN_FILES = 10


def of(lake: Lake, table: Table, landing: Landing) -> Backlog:
    """Return the files that the raw log has yet to take, and the checks of them."""
    files = landing.files
    if not logs.is_set_up(lake, table):
        return Backlog(files)
    ledger = ledgers.load(lake, table)
    has_rows = any(not (file.path.startswith(SCHEMA_PREFIX) or TOMBSTONES.search(file.path)) for file in files)
    is_emptied = not has_rows and reloads.is_emptied(table, ledger, landing)
    held = ledger.held(untaken := landing.untaken(ledger))
    return Backlog(
        ledger.pending(untaken), held, [_check_held(table, held), _check_emptied(table, is_emptied)], is_emptied
    )


def waiting_work(lake: Lake, table: Table, landing: Landing) -> list[object]:
    """Return what these files of a table give a sync to do. If only Spark reads the catalog, that is all of them."""
    files, work = landing.files, list[object]()
    if lake.metadata.is_readable:
        waiting = of(lake, table, landing)
        files = waiting.pending
        if _has_news_of_transactions(lake, table):
            work.append("transactions")
        is_replaced = waiting.is_emptied and table.source.on_reload == "replace"
        if is_replaced and RELOADED not in logs.load(lake, table).reasons:
            work.append("emptied")
    return [*work, *sorted((file.path, file.stamp) for file in landing.settled(files, wait=False))]


def _has_news_of_transactions(lake: Lake, table: Table) -> bool:
    """Whether the table has changes beyond the cutoff, and the transaction topic may now let them through."""
    database = table.database
    if not database.consistent:
        return False
    limit = Store(lake, database).state.cutoff.limits.get(table.name)
    return bool(limit and limit.waiting) and cutoff.has_news(lake, database)


def _check_held(table: Table, held: Mapping[str, str]) -> Finding:
    if not held:
        return Finding("no_held_files", True, "No file is held.", {"held_files": 0})
    listed = " ".join(f"{path}: {reason}." for path, reason in sorted(held.items())[:SHOWN_FILES])
    text = f"{len(held)} held. {listed} After a fix, run `lakehouse replay {table.name}`."
    paths = some_of(sorted(held), SHOWN_FILES)
    unquoted = (
        f"{len(held)} held: {paths}. `lakehouse status` says why. After a fix, run `lakehouse replay {table.name}`."
    )
    return Finding("no_held_files", False, text, {"held_files": len(held)}, without_values=unquoted)


def _check_emptied(table: Table, is_emptied: bool) -> Finding:
    text = (
        f"{table.source.path} has been emptied, and no rows were deleted. If the source was truncated, "
        f"run `lakehouse reload {table.name}`."
    )
    return Finding.unless("landing_not_emptied", text if is_emptied else None)
