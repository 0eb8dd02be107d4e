"""Bring a table up to date with its raw log, planning again whenever another writer gets there first."""

from dataclasses import dataclass

from lakehouse.config import Backoff, Table
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.pipeline.checks import verify
from lakehouse.pipeline.merging import audit, progress, versions
from lakehouse.pipeline.merging.apply import apply
from lakehouse.pipeline.merging.counts import Counts
from lakehouse.pipeline.merging.step import Step, plan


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


def _raced_a_merge(lake: Lake, step: Step, snapshot: Snapshot) -> bool:
    """Iceberg lets two merges through if it sees no overlap, which under snapshot isolation includes equal inserts."""
    before = progress.recorded_in(lake.table(step.base.name), snapshot.parent_id)
    return before is not None and before.fact("progress") != str(step.done)
