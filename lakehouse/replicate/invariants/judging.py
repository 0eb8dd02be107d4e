"""Judge a table's invariants around each merge, and store why it is out of step."""

import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial

from lakehouse.config import Table
from lakehouse.iceberg import sql
from lakehouse.iceberg.lake import Lake
from lakehouse.model import Finding, Reason
from lakehouse.replicate import logs
from lakehouse.replicate.checks import advisories
from lakehouse.replicate.invariants import cascades, changes, column_values, keys_and_order
from lakehouse.replicate.logs import Log
from lakehouse.replicate.plan import Plan
from lakehouse.replicate.state import table_progress

LATE_FILE_SECONDS = 3600


def judge_changes(plan: Plan, fits: bool = False) -> None:
    """Judge a plan's changes. Call it before their commit, so that no kill leaves them merged and unjudged."""
    keys_and_order.judge_filtered_updates(plan)
    _store(plan, changes.judge(plan, fits) | changes.judge_adoption(plan))
    plan.log.set_reasons(column_values.to_count(plan))


def judge_rows(merged: Plan) -> None:
    """Judge the rows that the table has now. It needs no record of what was judged before."""
    lake, table = merged.log.lake, merged.log.table
    stored = lake.table(table.name)  # first, so that the log's definition is not behind it
    now = replace(
        merged, log=logs.load(lake, table), base=stored, done=table_progress.of(stored), goal=table_progress.of(stored)
    )
    _store(now, column_values.judge(now))
    now.log.set_reasons(_changed(now.log, column_values.judge_rewritten(now)))


def judge_cascades(lake: Lake, table: Table, parents: Mapping[str, Table], only_looks: bool) -> Finding:
    """Look for orphans, once the table and its parents have all been merged. Returns the table's `in_step`."""
    log = logs.load(lake, table)
    changed = _changed(log, cascades.judge(log, parents))
    if not only_looks:
        log.set_reasons(changed)
    return advisories.check_in_step(log, changed)


def _store(plan: Plan, found: Mapping[str, Reason | None]) -> None:
    """A reason waits for a file that is known to be missing, but only once: it may never come."""
    lacks_a_delivery = cache(partial(_lacks_a_delivery, plan))

    def when_due(name: str, reason: Reason) -> Reason:
        known = plan.log.reasons.get(name)
        if known and not known.is_dismissed and not (known.due_at and known.due_at > time.time()):
            return reason
        due_at = (known and known.due_at) or time.time() + LATE_FILE_SECONDS
        return reason.model_copy(update={"due_at": due_at}) if lacks_a_delivery() else reason

    plan.log.set_reasons(_changed(plan.log, {name: one and when_due(name, one) for name, one in found.items()}))


def _lacks_a_delivery(plan: Plan) -> bool:
    """Whether a stream's offsets have a gap. A delete's tombstone may have been left out."""
    if not plan.log.can.has_log_positions:
        return False
    rows = plan.log.rows(plan.sent).where(
        "_cdc_offset IS NOT NULL AND coalesce(_cdc_kind, '') NOT IN ('statement', 'mend')"
    )
    size = sql.column(rows, "max(_cdc_line) + count_if(_cdc_op = 'D')")
    deliveries = rows.groupBy("_cdc_stream", "_cdc_offset", "_cdc_file").agg(size).drop("_cdc_file").collect()
    ends: dict[str, int] = {}
    for stream, offset, records in sorted(deliveries):
        if offset > ends.get(stream, 0):
            return True
        ends[stream] = max(ends.get(stream, 0), offset + records + 1)  # it may start with a tombstone
    return False


def _changed(log: Log, found: Mapping[str, Reason | None]) -> dict[str, Reason | None]:
    """A reason that was dismissed stays so until it concerns more rows."""

    def is_known(name: str, reason: Reason | None) -> bool:
        known = log.reasons.get(name)
        return bool(known and known.is_dismissed and reason and reason.count and reason.count <= (known.count or 0))

    return {name: reason for name, reason in found.items() if not is_known(name, reason)}
