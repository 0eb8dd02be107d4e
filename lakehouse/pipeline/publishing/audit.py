"""Audit before publishing: merge on a branch, and move main there only if the batch passes."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from lakehouse.config import Table
from lakehouse.errors import AuditError, ConfigError, LakehouseError
from lakehouse.iceberg import failures, narrowing, row_changes, sql, writes
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.pipeline.checks import integrity
from lakehouse.pipeline.merging.apply import apply
from lakehouse.pipeline.merging.counts import Counts
from lakehouse.pipeline.merging.plan import Plan, plan
from lakehouse.pipeline.order import versions

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

# Where a batch that failed waits to be looked at.
BRANCH = "audit"


def stage_and_publish(planned: Plan) -> Snapshot:
    lake, name = planned.log.lake, planned.base.name
    lake.can.require_refs(name, "`audit`, which keeps a failed batch on a branch,", "Remove it from the table.")
    with writes.scratch_branch(lake, name, planned.base.current_id) as branch:
        snapshot = apply(planned, branch)
        if broken := violations(planned, snapshot):
            writes.set_ref(lake, name, "branch", BRANCH, snapshot.id)
            raise AuditError(
                f"{name}: the batch was not published: {'; '.join(broken)}. "
                f"See `lakehouse audit show {name}`, then `approve` or `discard` it."
            )
        writes.publish(lake, name, branch)
    _close(planned)
    return snapshot


def violations(planned: Plan, snapshot: Snapshot) -> list[str]:
    log, lake, table = planned.log, planned.log.lake, planned.log.table
    stored = lake.table(table.name)
    scanned = [] if integrity.is_proven(stored, snapshot) else integrity.scan(lake, log.key, stored, snapshot)
    broken = [finding.description for finding in scanned if not finding.passed]
    if table.audit is None:
        return broken
    after = written = lake.read(table.name, snapshot.id)
    if snapshot.commit.action in ("merge", "extend"):
        written = _merged_rows(planned, stored, snapshot)
    elif snapshot.commit.action == "append":
        written = versions.table_rows(log, log.rows(planned.new))
    for name, rule in table.audit.rules.items():
        try:
            example = f"min(to_json(struct({sql.names(log.key or log.table_columns)})))"
            offenders = written.where(f"NOT ({rule})").selectExpr("count(*)", example)
        except Exception as error:
            raise ConfigError(f"{table.name}: correct the audit rule `{name}`: {failures.brief(error)}") from error
        with narrowing.for_few_rows(lake, snapshot.count("added-records")):
            count, shown = offenders.collect()[0]
        if count:
            broken.append(f"{count} rows break the rule `{name}` ({rule}), such as {shown}")
    limit = table.audit.max_delete_share
    if limit is not None and planned.base.total("records") and Counts.of(snapshot).deleted:
        before = lake.read(table.name, planned.base.current_id)
        total = integrity.row_count(planned.base) or before.count()
        if snapshot.commit.action == "merge":
            deleted = Counts.of(snapshot).deleted
        else:
            deleted = before.join(after, log.key, "anti").count() if log.key else total - after.count()
        if deleted > limit * total:
            broken.append(f"it deletes {deleted} of {total} rows, over max_delete_share of {limit}")
    return broken


def _merged_rows(planned: Plan, stored: StoredTable, snapshot: Snapshot) -> DataFrame:
    log, added = planned.log, row_changes.added_rows(planned.log.lake, stored, snapshot)
    if not snapshot.count("deleted-data-files"):
        return added
    return added.join(versions.keys_changed_by(log, planned.new), log.key, "semi")  # copy-on-write also copies others


def waiting(stored: StoredTable) -> Snapshot | None:
    """Return the failed batch, if one waits for a decision."""
    snapshot_id = stored.refs("branch").get(BRANCH)
    return stored.snapshots[snapshot_id] if snapshot_id else None


def plan_of(lake: Lake, table: Table, failed: Snapshot | None = None) -> tuple[Plan, Snapshot]:
    """Return the plan of a failed batch, by default the one that waits. Batches that came after are no part of it."""
    planned = plan(lake, table)
    failed = failed or waiting(planned.base)
    if failed is None or failed.commit.progress is None:
        raise LakehouseError(f"No batch of {table.name} is waiting for a decision.")
    if failed.commit.previous != planned.done or planned.is_redefined:
        raise LakehouseError(
            f"{table.name} has moved on since that batch failed. Run `lakehouse sync {table.name}` to audit it again."
        )
    return replace(planned, goal=failed.commit.progress), failed


def approve(lake: Lake, table: Table, failed: Snapshot) -> None:
    """Merge the batch again, on main as it is now, without the rules."""

    def attempt() -> None:
        planned = plan_of(lake, table, failed)[0]
        apply(planned)
        _close(planned)

    retrying(lake, table.name, attempt)


def discard(lake: Lake, table: Table, failed: Snapshot) -> None:
    """Pass over the batch, as if it had been rolled back. It stays in the raw log."""

    def attempt() -> None:
        planned = plan_of(lake, table, failed)[0]
        passed_over = replace(planned, goal=planned.done.passing_over(planned.goal).but(rules=planned.goal.rules))
        with writes.scratch_branch(lake, table.name, planned.base.current_id) as branch:
            writes.stamp(lake, table.name, passed_over.commit("discard"), branch)
            writes.publish(lake, table.name, branch)
        _close(planned)

    retrying(lake, table.name, attempt)


def _close(planned: Plan) -> None:
    if waiting(planned.base):
        writes.drop_ref(planned.log.lake, planned.base.name, "branch", BRANCH)
