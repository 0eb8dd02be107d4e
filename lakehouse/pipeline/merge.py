"""Bring a table up to date with its raw log, planning again whenever another writer gets there first."""

from __future__ import annotations

from dataclasses import dataclass

from lakehouse.config import Backoff, Table
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.pipeline import audit, progress, schema, verify, versions
from lakehouse.pipeline import ledger as ledgers
from lakehouse.pipeline.apply import Step, apply
from lakehouse.pipeline.counts import Counts
from lakehouse.pipeline.progress import Batches, Progress


@dataclass(frozen=True)
class Merged:
    snapshot: Snapshot | None
    """None if there was nothing to do."""
    counts: Counts
    retries: int


def merge(lake: Lake, table: Table, policy: Backoff | None = None, restore_undone: bool = False) -> Merged:
    def attempt() -> tuple[Step, Snapshot] | None:
        step = plan(lake, table, restore_undone)
        if step.goal == step.done:
            return None
        return step, audit.stage_and_publish(lake, step) if table.audit else apply(lake, step)

    outcome, retries = retrying(lake, table.name, attempt, policy)
    stored = lake.table(table.name)
    progress.remember(lake, stored)
    if outcome is None:
        return Merged(None, Counts(), retries)
    step, snapshot = outcome
    if snapshot.parent_id != step.base.current_id and _raced_a_merge(lake, step, snapshot):
        keys = versions.keys_changed_by(lake.read(table.raw_log), step.shape, step.new)
        merge(lake, table, policy)  # the rival may have been further ahead than our snapshot now says
        verify.repair(lake, table, keys=keys)
    return Merged(snapshot, Counts.of(snapshot), retries)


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
    return Step(
        shape, base, ledger, done, goal, is_new or ledger.generation > done.through or bool(done.live - goal.live)
    )


def _raced_a_merge(lake: Lake, step: Step, snapshot: Snapshot) -> bool:
    """Iceberg lets two merges through if it sees no overlap, which under snapshot isolation includes equal inserts."""
    before = progress.recorded_in(lake.table(step.base.name), snapshot.parent_id)
    return before is not None and before.fact("progress") != str(step.done)
