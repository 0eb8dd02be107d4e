"""Drop the rows of our own tables that have served their time.

Of the raw log, only changes that can never win again go, so late files and `verify` stay right.
"""

from datetime import UTC, datetime, timedelta
from functools import reduce
from operator import and_, or_

from lakehouse.config import Table
from lakehouse.iceberg import sql, writers
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import remember, retrying
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.iceberg.spark.connect import materialize
from lakehouse.iceberg.writers import statements
from lakehouse.model import Batches, Commit, TableState
from lakehouse.replicate import logs
from lakehouse.replicate.cuts import number_at
from lakehouse.replicate.logs import in_batches
from lakehouse.replicate.order import ordering, versions
from lakehouse.replicate.plan import is_redefined
from lakehouse.replicate.state import ledgers, table_progress, thinned


def drop_superseded(lake: Lake, table: Table) -> None:
    """Drop each old change that is followed by an old change which stands on its own."""
    if table.upkeep.raw_log_days is None:
        return
    days = max(table.upkeep.raw_log_days, table.upkeep.snapshot_days)
    is_old = f"_cdc_day < DATE '{datetime.now(UTC) - timedelta(days=days):%F}'"
    place = [*ordering.PLACE, "_cdc_op"]

    def attempt() -> None:
        merged, log = lake.find(table.name, "table"), logs.load(lake, table)
        if not (merged and log.key):  # without a key, every insert and delete counts
            return
        if is_redefined(log, merged, table_progress.of(merged)):  # the winners are about to change
            return
        # A rollback can return to any snapshot, be it tagged or thinned, and needs its winners then.
        states = _states(thinned.load(lake, merged))
        always, ever = reduce(and_, states), reduce(or_, states)
        is_whole = f"NOT {sql.any_of(one.as_sql() for one in versions.omissions(log))}"
        if log.rules.soft_delete:
            is_whole += f" AND NOT {ordering.IS_DELETE}"
        stands_alone = f"{in_batches(always)} AND {ordering.sequence(log)} <=> _cdc_sequence AND {is_whole}"
        later = f"{ordering.by_key(log, backwards=True)} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING"
        changes = ordering.sequenced(log, log.rows(table_progress.of(merged).live).where(is_old)).selectExpr(
            "*",
            f"bool_or({stands_alone}) OVER ({later}) AS _cdc_followed",
            f"count(_cdc_move) OVER (PARTITION BY {sql.names(log.key)}) AS _cdc_moves",
        )
        superseded = changes.where(
            "_cdc_followed AND _cdc_moves = 0 AND _cdc_op IN ('I', 'U', 'D') AND _cdc_blanked IS NULL"
        )
        generation = ledgers.recover(lake, table).generation
        before_reload = Batches.between(1, min(generation - 1, table_progress.of(merged).through))
        is_ordinary = "_cdc_op NOT IN ('E', 'B') AND _cdc_blanked IS NULL"
        replaced = log.rows(before_reload - ever).where(f"{is_old} AND {is_ordinary}")
        droppable = materialize(superseded.select(*place).unionByName(replaced.select(*place)))
        if not droppable.isEmpty():
            remember(lake, table.raw_log, TableState(pruned_generation=generation))
            writers.replace(lake, log.stored, None, Commit(action="retention"), droppable)

    retrying(lake, table.raw_log, attempt, lake.config.retry.maintenance)


def drop_old_cuts(lake: Lake, cuts_table: str, kept: timedelta) -> None:
    """Drop the cuts that have not been the latest within `kept`."""
    if (number := number_at(lake.table(cuts_table), datetime.now(UTC) - kept)) > 1:
        statements.delete(lake, cuts_table, f"cut < {number}", lake.config.retry.maintenance)


def _states(merged: StoredTable) -> list[Batches]:
    """Return the batches that each of the table's snapshots stands for."""
    states = [table_progress.of(merged).live]
    for snapshot in merged.snapshots.values():
        if recorded := table_progress.at(merged, snapshot):
            states.append(recorded.live)
        else:  # it may stand for any of them, or for none
            states += [Batches(), Batches.between(1, table_progress.of(merged).through)]
    return states
