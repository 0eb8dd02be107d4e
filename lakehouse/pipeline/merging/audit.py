"""Audit before publishing: merge on a branch, and move main there only if the batch passes."""

from dataclasses import replace

from lakehouse.errors import AuditError, ConfigError, LakehouseError
from lakehouse.iceberg import failures, sql, writes
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.pipeline.checks import integrity
from lakehouse.pipeline.merging import versions
from lakehouse.pipeline.merging.apply import apply
from lakehouse.pipeline.merging.counts import Counts
from lakehouse.pipeline.merging.progress import Progress
from lakehouse.pipeline.merging.step import Step

# Where a batch that failed waits to be looked at.
BRANCH = "audit"


def stage_and_publish(lake: Lake, step: Step) -> Snapshot:
    table = step.shape.table
    with writes.scratch_branch(lake, table.name, step.base.current_id) as branch:
        snapshot = apply(lake, step, branch)
        if broken := violations(lake, step, snapshot):
            writes.set_ref(lake, table.name, "branch", BRANCH, snapshot.id)
            raise AuditError(
                f"{table.name}: the batch was not published: {'; '.join(broken)}. "
                f"See `lakehouse audit show {table.name}`, then `approve` or `discard` it."
            )
        writes.publish(lake, table.name, branch)
    _close(lake, step.base)
    return snapshot


def violations(lake: Lake, step: Step, snapshot: Snapshot) -> list[str]:
    table = step.shape.table
    stored = lake.table(table.name)
    broken = [finding.description for finding in integrity.scan(lake, table, stored, snapshot) if not finding.passed]
    if table.audit is None:
        return broken
    written = lake.read(table.name, snapshot.id)
    if snapshot.fact("action") == "merge":
        written = written.join(
            versions.keys_changed_by(lake.read(table.raw_log), step.shape, step.new), table.key, "semi"
        )
    for name, rule in table.audit.rules.items():
        try:
            offenders = written.where(f"NOT ({rule})").selectExpr(
                "count(*)", f"to_json(min(struct({sql.names(table.key)})))"
            )
        except Exception as error:
            raise ConfigError(f"{table.name}: correct the audit rule `{name}`: {failures.brief(error)}") from error
        count, example = offenders.collect()[0]
        if count:
            broken.append(f"{count} rows break the rule `{name}` ({rule}), such as {example}")
    if table.audit.max_delete_share is not None and step.base.total("records") and Counts.of(snapshot).deleted:
        before = lake.read(table.name, step.base.current_id)
        total, deleted = before.count(), before.join(lake.read(table.name, snapshot.id), table.key, "anti").count()
        if deleted > table.audit.max_delete_share * total:
            broken.append(
                f"it deletes {deleted} of {total} rows, over max_delete_share of {table.audit.max_delete_share}"
            )
    return broken


def waiting(stored: StoredTable) -> Snapshot | None:
    """The failed batch, if one waits for a decision."""
    snapshot_id = stored.refs("branch").get(BRANCH)
    return stored.snapshots[snapshot_id] if snapshot_id else None


def failed_step(step: Step) -> tuple[Step, Snapshot]:
    """The planned step, cut back to the batches that failed. Those that came after are not decided with them."""
    name = step.base.name
    snapshot = waiting(step.base)
    if snapshot is None:
        raise LakehouseError(f"No batch of {name} is waiting for a decision.")
    if snapshot.fact("previous") != str(step.done):
        raise LakehouseError(
            f"{name} has moved on since that batch failed. Run `lakehouse sync {name}` to audit it again."
        )
    goal = Progress.parse(snapshot.fact("progress") or "")
    return replace(step, goal=goal, starts_over=snapshot.fact("action") == "load"), snapshot


def approve(lake: Lake, step: Step) -> None:
    """Merge the batch again, on main as it is now, without the rules."""
    apply(lake, failed_step(step)[0])
    _close(lake, step.base)


def discard(lake: Lake, step: Step) -> None:
    """Pass over the batch, as if it had been rolled back. It stays in the raw log."""
    table = step.shape.table
    passed_over = replace(step, goal=Progress(failed_step(step)[0].goal.through, step.done.live))
    with writes.scratch_branch(lake, table.name, step.base.current_id) as branch:
        writes.stamp(lake, table.name, passed_over.facts("discard"), branch)
        writes.publish(lake, table.name, branch)
    _close(lake, step.base)


def _close(lake: Lake, base: StoredTable) -> None:
    if waiting(base):
        writes.drop_ref(lake, base.name, "branch", BRANCH)
