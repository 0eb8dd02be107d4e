"""How an erase or a scrub begins and ends: with every stored copy of what it removed from the tables."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lakehouse.config import Table
from lakehouse.errors import LakehouseError
from lakehouse.iceberg import purge, sql
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import remember, retrying
from lakehouse.pipeline import sync
from lakehouse.pipeline.intake import ledger as ledgers
from lakehouse.pipeline.intake import reloads
from lakehouse.pipeline.merging import progress
from lakehouse.pipeline.results import TableResult
from lakehouse.pipeline.upkeep.routine import stored_tables
from lakehouse.state import TableState

REASON_REMOVED = "the reason was removed, because it may have quoted a value. Run `lakehouse replay` to see it again"


class Losses(NamedTuple):
    """The time travel that a purge takes away."""

    snapshots: dict[str, int]
    refs: list[str]


def losses(lake: Lake, table: Table) -> Losses:
    stored = stored_tables(lake, table)
    return Losses(
        {one.name: len(one.snapshots) for one in stored if one.snapshots and one.role != "files"},
        [f"{kind} {ref} of {one.name}" for one in stored for kind in ("tag", "branch") for ref in one.refs(kind)],
    )


def begin(lake: Lake, table: Table, command: str) -> None:
    """Record the command, so that a check fails until it has finished."""
    for stored in stored_tables(lake, table):
        if not stored.allows_expiry:
            raise LakehouseError(
                f"{stored.name} has gc.enabled=false, so its old files cannot be removed, and nothing was changed. "
                "Set that property to true for the length of this command."
            )
    unfinished = lake.table(table.raw_log).state.purging
    remember(lake, table.raw_log, TableState(purging=list(dict.fromkeys([*unfinished, command]))))


def finish(lake: Lake, table: Table, command: str, holds_values: Callable[[Any], bool]) -> TableResult:
    """Let the reports follow, and leave each table one snapshot and no file beyond it."""
    ledgers.index(lake, ledgers.recover(lake, table), table)
    blank_reasons = (
        f"UPDATE {lake.id(table.file_index)} SET held_because = {sql.text(REASON_REMOVED)} "
        f"WHERE held_because NOT IN ({sql.texts([reloads.CHANGED, REASON_REMOVED])})"
    )
    retrying(lake, table.file_index, lambda: lake.spark.sql(blank_reasons))
    for stored in stored_tables(lake, table):
        if stored.role != "report":
            progress.remember(lake, stored)
            purge.purge(lake, stored.name, holds_values)
    # After the table, since a report reads one of its snapshots. One that cannot be computed must not keep old rows.
    result = sync.follow(lake, table)
    for stored in stored_tables(lake, table):
        if stored.role == "report":
            if stored.name not in result.done:
                retrying(lake, stored.name, lambda: lake.spark.sql(f"DELETE FROM {lake.id(stored.name)}"))  # noqa: B023
            purge.purge(lake, stored.name, holds_values)
    unfinished = [other for other in lake.table(table.raw_log).state.purging if other != command]
    remember(lake, table.raw_log, TableState(purging=unfinished))
    return result
