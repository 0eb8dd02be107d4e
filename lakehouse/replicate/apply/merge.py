"""Bring a table up to date with its raw log, planning again whenever another writer gets there first."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from lakehouse.config import Backoff, Table
from lakehouse.errors import ConfigError, ConflictError
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.model import Cutoff, Delta
from lakehouse.replicate import logs
from lakehouse.replicate.apply import audit, keyless, upsert
from lakehouse.replicate.apply.apply import apply, is_upsert
from lakehouse.replicate.apply.upsert_tasks import WrittenUpsert
from lakehouse.replicate.checks import verify
from lakehouse.replicate.invariants import judging
from lakehouse.replicate.order import versions
from lakehouse.replicate.plan import Plan, plan
from lakehouse.replicate.schema import alter
from lakehouse.replicate.state import table_progress
from lakehouse.replicate.state.table_progress import Counts

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Merged:
    snapshot: Snapshot | None
    """None if there was nothing to do."""
    counts: Counts
    retries: int


@dataclass
class Prepared:
    """A table's next commit, before it is made."""

    plan: Plan
    part: upsert.Part | None
    """Its part in the one query, if it has any."""
    delta_columns: Sequence[str] = ()
    written: WrittenUpsert | None = None
    delta: Delta | None = None
    """The rows that it changed, once it has been made."""


def prepare(
    lake: Lake,
    table: Table,
    cutoff: Cutoff | None = None,
    restore_undone: bool = False,
    delta_columns: Callable[[Iterable[str]], Sequence[str]] = lambda _: (),
) -> Prepared:
    """Plan the table's next commit. `delta_columns` picks those of its columns that the delta is to have."""
    log = logs.load(lake, table)
    if log.columns and (missing := [name for name in log.key if name not in log.columns]):
        raise ConfigError(
            f"{table.name}: its key names `{missing[0]}`, and its columns are {', '.join(log.columns)}. Correct `key`."
        )
    if alter.table_lags(log, lake.find(table.name, "table")):  # a run was killed between the two, or is there now
        alter.align_table(log)
    planned = plan(lake, table, restore_undone, cutoff)
    if alter.table_lags(planned.log, planned.base):
        raise ConflictError("another run has just changed the columns")
    if planned.is_redefined:
        logger.info("%s: building the table again from its raw log, under its new definition", table.name)
    if planned.is_redefined and table.audit:  # the audit judges new batches, and a branch cannot change a type
        apply(replace(planned, goal=planned.done.but(rules=planned.goal.rules)))
        planned = plan(lake, table, restore_undone, cutoff)
    is_due, columns = planned.has_work and is_upsert(planned), delta_columns(planned.base.columns)
    return Prepared(planned, upsert.part_of(planned, columns) if is_due else None, columns)


def write(lake: Lake, prepared: Sequence[Prepared]) -> None:
    """Write the files of all the tables that have a part in the one query."""
    if due := [(one, one.part) for one in prepared if one.part and not one.written]:
        for (one, _), written in zip(due, upsert.write(lake, [part for _, part in due]), strict=True):
            one.written = written


def merge(
    lake: Lake,
    table: Table,
    policy: Backoff | None = None,
    restore_undone: bool = False,
    cutoff: Cutoff | None = None,
    prepared: Prepared | None = None,
) -> Merged:
    """Merge what the raw log holds. A consistent table stops at `cutoff`, or else at the last one that was found.

    The first attempt goes by `prepared`, if that is given. Any other applies the settings, and is planned afresh.
    """
    first = [prepared]

    def attempt() -> tuple[Plan, Snapshot | None]:
        if not (step := first.pop() if first else None):
            alter.apply_settings(lake, table)
            step = prepare(lake, table, cutoff, restore_undone)
        if not step.plan.has_work:
            return step.plan, None
        write(lake, [step])
        rows: tuple[Any, ...] | None = step.written.rows if step.written else None
        if change := None if step.plan.log.key else keyless.replacement(step.plan):
            rows = keyless.changed_rows(step.plan, change, step.delta_columns)
        commit = audit.stage_and_publish if table.audit else apply
        snapshot = commit(step.plan, written=step.written or change)
        before = step.plan.base.current_id
        if rows and lake.table(table.name).has_rows_of(before, snapshot.parent_id):
            step.delta = Delta(before, snapshot.id, *rows)
        return step.plan, snapshot

    (planned, snapshot), retries = retrying(lake, table.name, attempt, policy)
    table_progress.remember(lake, lake.table(table.name))
    if snapshot and snapshot.commit.action == "merge" and _raced_a_merge(planned, snapshot):
        merge(lake, table, policy, cutoff=cutoff)  # the rival may have been further ahead than our snapshot now says
        verify.repair(lake, table, keys=versions.keys_changed_by(planned.log, planned.new))
    judging.judge_rows(planned)
    return Merged(snapshot, Counts.of(snapshot) if snapshot else Counts(), retries)


def _raced_a_merge(planned: Plan, snapshot: Snapshot) -> bool:
    """Iceberg lets two merges through if it sees no overlap, which under snapshot isolation includes equal inserts."""
    if snapshot.parent_id == planned.base.current_id:
        return False
    before = table_progress.recorded_in(planned.log.lake.table(planned.base.name), snapshot.parent_id)
    return before is not None and before.commit.progress != planned.done
