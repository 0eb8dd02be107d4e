"""Audit before publishing: merge on a branch, and move main there only if the batch passes."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from lakehouse.columns.log_columns import FILE_AND_LINE
from lakehouse.config import Table
from lakehouse.errors import AuditError, ConfigError, LakehouseError
from lakehouse.iceberg import refs, sql, tasks, writers
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.iceberg.spark import failures
from lakehouse.model import Finding
from lakehouse.replicate.apply.apply import apply
from lakehouse.replicate.apply.keyless import Replacement
from lakehouse.replicate.apply.upsert_tasks import WrittenUpsert
from lakehouse.replicate.checks import integrity
from lakehouse.replicate.invariants import judging
from lakehouse.replicate.order import ordering, versions
from lakehouse.replicate.plan import Plan, plan
from lakehouse.replicate.state.table_progress import Counts
from lakehouse.wording import counted, some_of

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

# Where a batch that failed waits to be looked at.
BRANCH = "audit"
SHOWN_ROWS = 5


def stage_and_publish(planned: Plan, written: WrittenUpsert | Replacement | None = None) -> Snapshot:
    """Apply the plan on a branch, and publish it. Raises AuditError, and leaves it on a branch, if it breaks a rule."""
    lake, name = planned.log.lake, planned.base.name
    lake.can.require_refs(name, "`audit`, which keeps a failed batch on a branch,", "Remove it from the table.")
    with refs.scratch_branch(lake, name, planned.base.current_id) as branch:
        snapshot = apply(planned, branch, written)
        if broken := violations(planned, snapshot):
            refs.set_ref(lake, name, "branch", BRANCH, snapshot.id)
            raise _refusal(name, broken)
        outcome = written.figures if isinstance(written, WrittenUpsert) else written
        judging.judge_changes(planned, bool(outcome and outcome.fits))
        refs.publish(lake, name, branch)
    _close(planned)
    return snapshot


def violations(planned: Plan, snapshot: Snapshot) -> list[str]:
    """Return what is wrong with the snapshot that carried out the plan: its keys, and the rules of `audit`."""
    log, lake, table = planned.log, planned.log.lake, planned.log.table
    stored = lake.table(table.name)
    scanned = [] if integrity.is_proven(stored, snapshot) else integrity.scan_keys(lake, log.key, stored, snapshot)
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
            offenders = written.where(f"NOT ({rule})")
            counted_offenders = offenders.selectExpr("count(*)")
        except Exception as error:
            raise ConfigError(f"{table.name}: correct the audit rule `{name}`: {failures.brief(error)}") from error
        with tasks.for_few_rows(lake, snapshot.count("added-records")):
            (count,) = counted_offenders.collect()[0]
        if count:
            broken.append(
                f"the rule `{name}` ({rule}) is broken by {counted(count, 'row')}: {_shown(planned, offenders, count)}"
            )
    limit = table.audit.max_delete_share
    if limit is not None and planned.base.total("records") and Counts.of(snapshot).deleted:
        before = lake.read(table.name, planned.base.current_id)
        total = integrity.row_count(planned.base) or before.count()
        if snapshot.commit.action == "merge" and log.key:
            deleted = Counts.of(snapshot).deleted
        else:
            deleted = before.join(after, log.key, "anti").count() if log.key else total - after.count()
        if deleted > limit * total:
            broken.append(
                f"it deletes {deleted} of {counted(total, 'row')}, over max_delete_share of {limit}, "
                f"with {some_of(files_of(planned))}"
            )
    return broken


def files_of(planned: Plan) -> list[str]:
    return sorted(planned.ledger.entries.in_batches(planned.new).paths())


def check(stored: StoredTable, failure: AuditError | None = None) -> Finding:
    """Return the finding for a merge that has just failed its audit, or else for whether a batch waits."""
    if failure:
        return Finding("audit_passes", False, str(failure).removeprefix(f"{stored.name}: "))
    trouble = f"A batch has failed its audit. {_how_to_decide(stored.name)}" if waiting(stored) else None
    return Finding.unless("audit_passes", trouble)


def standing_refusal(lake: Lake, table: Table) -> AuditError | None:
    """Return why the batch that waits was refused, if one does and the table has not moved on since."""
    with suppress(LakehouseError):
        if waiting(lake.table(table.name)) and (broken := violations(*plan_of(lake, table))):
            return _refusal(table.name, broken)
    return None


def _refusal(name: str, broken: list[str]) -> AuditError:
    return AuditError(f"{name}: the batch was not published: {'; '.join(broken)}. {_how_to_decide(name)}")


def _how_to_decide(name: str) -> str:
    return f"See `lakehouse audit show {name}`. Then `approve` or `discard` it."


def _shown(planned: Plan, offenders: DataFrame, count: int) -> str:
    """Name the first few rows by the place of their last change in the batch. No erase could reach a quoted value."""
    log, places = planned.log, []
    if log.key:
        first = offenders.selectExpr(*map(sql.name, log.key)).orderBy(*map(sql.name, log.key)).limit(SHOWN_ROWS)
        last = ordering.last_of_each_key(log, ordering.sequenced(log, log.rows(planned.new), first))
        places = sorted(row[0] for row in last.selectExpr(FILE_AND_LINE).collect())
    more = f"; and {count - len(places)} more" if count > len(places) else ""
    return "; ".join(places) + more if places else some_of(files_of(planned))


def _merged_rows(planned: Plan, stored: StoredTable, snapshot: Snapshot) -> DataFrame:
    log, lake = planned.log, planned.log.lake
    entries = f"{lake.id(stored.name, 'entries')} VERSION AS OF {snapshot.id}"
    written = f"SELECT data_file.file_path FROM {entries} WHERE status = 1 AND snapshot_id = {snapshot.id}"
    added = lake.spark.sql(
        f"SELECT * FROM {lake.id(stored.name)} VERSION AS OF {snapshot.id} WHERE _file IN ({written})"
    )
    if not (snapshot.count("deleted-data-files") and log.key):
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


def approve(lake: Lake, table: Table, failed: Snapshot) -> Snapshot:
    """Merge the batch again, on main as it is now, without the rules."""

    def attempt() -> Snapshot:
        planned = plan_of(lake, table, failed)[0]
        published = apply(planned)
        _close(planned)
        return published

    return retrying(lake, table.name, attempt)[0]


def discard(lake: Lake, table: Table, failed: Snapshot) -> None:
    """Pass over the batch, as if it had been rolled back. It stays in the raw log."""

    def attempt() -> None:
        planned = plan_of(lake, table, failed)[0]
        passed_over = replace(planned, goal=planned.done.passing_over(planned.goal).but(rules=planned.goal.rules))
        with refs.scratch_branch(lake, table.name, planned.base.current_id) as branch:
            writers.stamp(lake, planned.base, passed_over.commit("discard"), branch)
            refs.publish(lake, table.name, branch)
        _close(planned)

    retrying(lake, table.name, attempt)


def _close(planned: Plan) -> None:
    if waiting(planned.base):
        refs.drop_ref(planned.log.lake, planned.base.name, "branch", BRANCH)
