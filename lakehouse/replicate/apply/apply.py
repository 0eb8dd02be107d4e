"""Write to a table, in one commit, what takes it from one set of the raw log's batches to another.

Winners are always decided from the raw log, never from the table's rows. So a late file, a delete or a repeated run
cannot take a key backwards, and the table needs no bookkeeping columns.
"""

from lakehouse.iceberg import tasks
from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.replicate.apply import keyless, plain_load, upsert
from lakehouse.replicate.apply.keyless import Replacement
from lakehouse.replicate.apply.rebuild import rebuild
from lakehouse.replicate.apply.upsert_tasks import WrittenUpsert
from lakehouse.replicate.invariants import judging
from lakehouse.replicate.plan import Plan


def apply(plan: Plan, branch: str | None = None, written: WrittenUpsert | Replacement | None = None) -> Snapshot:
    """Carry out the plan. `written` has the one query's files, or a keyless table's rows, if they are ready."""
    if isinstance(written, WrittenUpsert):
        return upsert.commit(plan, branch, written)
    if is_upsert(plan):
        return upsert.commit(plan, branch)
    replacement = None if plan.log.key else written or keyless.replacement(plan)
    if not branch:  # what the audit refuses is no part of the table
        judging.judge_changes(plan, bool(replacement and replacement.fits))
    if loaded := plain_load.append(plan, branch):
        return loaded
    if replacement:
        return keyless.commit(plan, branch, replacement)
    if plan.log.key and not _replaces_all(plan):
        return upsert.commit(plan, branch)
    with tasks.for_few_rows(plan.log.lake, plan.log.stored.total("records") + plan.base.total("records")):
        return rebuild(plan, branch)


def is_upsert(plan: Plan) -> bool:
    """Whether the plan only changes the rows of some keys."""
    return bool(plan.log.key) and not (plain_load.is_load(plan) or _replaces_all(plan))


def _replaces_all(plan: Plan) -> bool:
    return plan.starts_over or plan.log.has_truncates(plan.new)
