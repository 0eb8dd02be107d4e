"""Plan a table's next commit: from the batches that it stands for, to those that it should."""

from __future__ import annotations

from dataclasses import dataclass

from lakehouse.config import Table
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.pipeline import schema
from lakehouse.pipeline.intake import ledger as ledgers
from lakehouse.pipeline.intake.ledger import Ledger
from lakehouse.pipeline.merging import progress
from lakehouse.pipeline.merging.progress import Batches, Progress
from lakehouse.sources.layout import Shape


@dataclass(frozen=True)
class Step:
    shape: Shape
    base: StoredTable
    ledger: Ledger
    done: Progress
    goal: Progress
    starts_over: bool
    """Whether the table's present rows have no part in the result."""

    @property
    def new(self) -> Batches:
        return self.goal.live - self.done.live

    def facts(self, action: str) -> dict[str, object]:
        return {"action": action, "progress": self.goal, "previous": self.done, "base": self.base.current_id or ""}


def plan(lake: Lake, table: Table, restore_undone: bool = False) -> Step:
    shape = schema.prepare(lake, table)
    base = lake.table(table.name)  # before the ledger, so that the goal is never behind the table
    ledger = ledgers.recover(lake, table)
    if set(ledger.log.columns) - {*shape.columns, *schema.LOG_COLUMNS}:  # a racing run has just added a column
        return plan(lake, table, restore_undone)
    done = progress.of(base)
    if ledger.last_batch < done.through:
        raise LakehouseError(
            f"{table.name} has merged {done.through} batches, but {table.raw_log} holds {ledger.last_batch}. "
            "Restore the raw log, or drop the table so that it is built again."
        )
    goal = done.caught_up(ledger)
    if restore_undone:
        goal = Progress(goal.through, Batches.between(max(1, ledger.generation), goal.through))
    is_new = not done.through and not base.total("records")
    starts_over = is_new or ledger.generation > done.through or bool(done.live - goal.live)
    return Step(shape, base, ledger, done, goal, starts_over)
