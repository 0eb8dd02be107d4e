"""Once a table has a whole load, an insert finds no live row, and an update or a delete finds one."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyarrow.compute as pc

from lakehouse.columns.log_columns import FILE_AND_LINE
from lakehouse.iceberg import casts, sql, tasks
from lakehouse.model import Batches, Reason
from lakehouse.replicate.ingest import quarantine
from lakehouse.replicate.invariants.keys_and_order import IS_LOADED
from lakehouse.replicate.logs import has_only_read_rows, in_batches
from lakehouse.replicate.order import multiset, ordering, versions
from lakehouse.replicate.order.mends import IS_MEND
from lakehouse.replicate.plan import Plan
from lakehouse.replicate.state.table_progress import was_edited
from lakehouse.wording import counted

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, Row

MISFITS, NEVER_LOADED = "changes", "never_loaded"
IS_WHOLE_LOAD = f"(_cdc_op = 'T' OR {IS_LOADED})"
IS_READ = "(_cdc_load OR _cdc_snapshot IS NOT NULL)"
OVERLAP_HOURS = 12
"""How long after a load the changes that were made during it may still arrive."""


def judge(plan: Plan, fits: bool) -> dict[str, Reason | None]:
    """Return what is wrong with the plan's changes. With `fits`, the writer has found each key as they expected."""
    log, may_have_load = plan.log, plan.log.limited_to(plan.sent).may_have_loads
    standing = {name: reason for name, reason in log.reasons.items() if name in (MISFITS, NEVER_LOADED)}
    # A database's table without a load must have begun empty, unless its rows were adopted or are known to be missing.
    is_given_up = NEVER_LOADED in standing and standing[NEVER_LOADED].is_dismissed
    began_empty = log.table.database.is_captured_whole and not is_given_up and not was_edited(plan.base)
    starts = [reason.since for reason in standing.values() if not reason.is_dismissed]
    if log.definition.has_upserts or not (may_have_load or began_empty) or not (starts or _is_suspect(plan, fits)):
        return {}
    is_pruned = log.stored.state.pruned_generation == plan.ledger.generation
    if is_pruned and (not plan.done.through or (starts and not log.limited_to(plan.new).may_have_loads)):
        return {}  # the earlier changes, which would tell, may have gone
    since = min([*starts, *(first for first, _ in plan.new.root)], default=plan.goal.through + 1)
    since = max(since, plan.ledger.mended_through + 1)
    with tasks.for_few_rows(log.lake, log.stored.total("records")):
        load = _last_load(plan) if may_have_load else None
        if not (load or began_empty):
            return {}
        text, count = (_misfits(plan, since, load), None) if log.key else _unmatched_deletes(plan)
    found = {MISFITS if load else NEVER_LOADED: Reason(text=text, since=since, count=count)} if text else {}
    return dict.fromkeys(standing) | found


def judge_adoption(plan: Plan) -> dict[str, Reason | None]:
    """Return what a first load does to an adopted table. An old one, without the changes since, takes rows back."""
    log, table = plan.log, plan.base
    adopted = None if plan.done.through else table.current
    if not (log.key and adopted and adopted.count("total-records") and log.limited_to(plan.new).may_have_loads):
        return {}
    had = {name: was for name, was in table.columns_at(adopted).items() if name in log.table_columns}
    loaded = versions.table_rows(log, log.rows(plan.new)).where(IS_READ)
    ours = loaded.selectExpr(*(casts.comparable(sql.name(name), log.columns[name]) for name in had))
    theirs = log.lake.read(table.name, adopted.id).selectExpr(
        *(
            casts.comparable(casts.converted(sql.name(a), b, log.columns[n]), log.columns[n])
            for n, (a, b) in had.items()
        )
    )
    count = ours.subtract(theirs).count()
    text = (
        f"A load has changed or added {counted(count, 'row')} of the adopted table. If it is older than the table, "
        "deleted rows and old values are back."
    )
    return {"adopted": Reason(text=text, through=plan.goal.through, count=count)} if count else {}


def _is_suspect(plan: Plan, fits: bool) -> bool:
    """Whether a new change may have found something else than it should have."""
    files = plan.log.files_of(plan.new)
    are_read = all(map(has_only_read_rows, files))
    return not (fits or are_read or (not plan.log.key and all(file.has_only("_cdc_op", "I") for file in files)))


def _last_load(plan: Plan) -> Row | None:
    """Return the batch and time of the latest whole load. Failing that, an incremental snapshot stands for one."""
    rows = plan.log.rows(plan.sent).where(f"_cdc_op = 'T' OR _cdc_op = 'I' AND {IS_READ}")
    loads = rows.groupBy(sql.column(rows, f"{IS_WHOLE_LOAD} AS is_whole")).agg(
        sql.column(rows, "max(_cdc_batch) AS batch"), sql.column(rows, "string(max(_cdc_committed_at)) AS time")
    )
    return max(loads.collect(), key=lambda load: load.is_whole, default=None)


def _misfits(plan: Plan, since: int, load: Row | None) -> str | None:
    """Say which changes, from that batch on, did not find what they should have."""
    judged = plan.sent - Batches.between(1, since - 1)
    is_replaced, is_during_load = _beside(plan, load)
    inserts = ordering.IS_INSERT
    finds_row = "coalesce(_cdc_before.op IN ('I', 'U'), false)"
    # The load has seen such a change if it has a row that a change wrote, or lacks one that a change deleted.
    is_in_load = f"IF({finds_row}, _cdc_before.is_also_written, _cdc_is_deleted AND NOT _cdc_before.op <=> 'D')"
    misfits = _with_predecessors(plan, judged).where(
        f"{in_batches(judged)} AND _cdc_op IN ('I', 'U', 'D') AND NOT ({IS_READ} OR _cdc_is_copy OR _cdc_is_erased) "
        f"AND {inserts} = {finds_row} AND NOT {is_replaced} AND NOT ({is_during_load} AND {is_in_load})"
    )
    if plan.log.may_have_mends:  # a mend may have anticipated the change that follows it
        misfits = misfits.where("NOT _cdc_before.is_mend <=> true")
    if plan.log.definition.privacy.where:  # a row that comes into the filter is updated without having been there
        misfits = misfits.where(inserts)
    found = misfits.groupBy(sql.column(misfits, f"{inserts} AS is_insert")).agg(
        sql.column(misfits, "count(*) AS changes"), sql.column(misfits, f"min({FILE_AND_LINE}) AS place")
    )
    return " ".join(_described(kind, bool(load)) for kind in sorted(found.collect())) or None


def _described(kind: Row, has_load: bool) -> str:
    if kind.is_insert:
        what, cause = "insert found a live row", "the table was made again or swapped, or it has another key"
        plural = "inserts found a live row"
    else:
        what, plural = "update or delete found no row", "updates or deletes found no row"
        cause = "a key was updated, or the table was swapped" if has_load else "the table was renamed, or never loaded"
    return f"{counted(kind.changes, what, plural)}, such as in {kind.place}. Unless a file is yet to land, {cause}."


def _with_predecessors(plan: Plan, judged: Batches) -> DataFrame:
    """Return every change to the keys of these batches, with what the one before it left."""
    log = plan.log
    keys = ordering.per_key(log, log.rows(judged).where(f"NOT {IS_READ}")).selectExpr(*map(sql.name, log.key))
    if quarantine.count(log.lake, log.table):  # a bad row has its own check
        bad = log.lake.read(log.table.quarantine).selectExpr("key AS _cdc_bad")
        is_bad = f"{quarantine.key_text([sql.name(name) for name in log.key])} = _cdc_bad"
        keys = keys.join(bad, sql.column(keys, is_bad), "anti")
    in_order, one_key = ordering.by_key(log), f"PARTITION BY {sql.names(log.key)}"
    compared = [name for name in log.table_columns if name != log.table.source.timestamp_column]
    values = f"xxhash64({', '.join(casts.comparable(sql.name(name), log.columns[name]) for name in compared)})"
    # Delivered again, a change has its old position. Without positions it is known by its values.
    same = f"coalesce({'_cdc_position' if log.can.has_log_positions else 'NULL'}, string(_cdc_values))"
    changes = ordering.sequenced(log, log.rows(plan.sent), keys).selectExpr(
        "*", f"{values} AS _cdc_values", f"row_number() OVER ({in_order}) AS _cdc_nth"
    )
    changes = changes.selectExpr(
        "*",
        f"_cdc_nth > min(_cdc_nth) OVER ({one_key}, _cdc_op, {IS_READ}, {same}) AS _cdc_is_copy",
        f"{IS_READ} AND bool_or(NOT {IS_READ} AND _cdc_op != 'D') OVER ({one_key}, _cdc_values) AS _cdc_is_written",
        f"bool_or(_cdc_op = 'D') OVER ({one_key}) AS _cdc_is_deleted",
        f"bool_or(_cdc_op = 'E' OR _cdc_blanked IS NOT NULL) OVER ({one_key}) AS _cdc_is_erased",
    )
    before = f"struct(_cdc_op AS op, _cdc_is_written AS is_also_written, {IS_MEND} AS is_mend)"
    return changes.selectExpr("*", f"lag({before}) OVER ({one_key} ORDER BY _cdc_nth) AS _cdc_before")


def _beside(plan: Plan, load: Row | None) -> tuple[str, str]:
    """Return SQL for the changes that the load has replaced, and for those that may have been made during it."""
    if not load:
        return "false", "false"
    entries, time = plan.ledger.taken, f"CAST({sql.text(load.time)} AS timestamp_ntz)"
    landed_at = entries.in_batches(Batches.between(load.batch, load.batch)).greatest("modified")
    is_soon = pc.less_equal(entries["modified"], landed_at + 3600 * OVERLAP_HOURS).fill_null(True)
    is_during = (
        f"_cdc_batch <= {int(entries.where(is_soon).greatest('batch'))} "
        f"AND coalesce(_cdc_committed_at <= {time} + INTERVAL {OVERLAP_HOURS} HOURS, true)"
    )
    is_replaced = f"coalesce(_cdc_committed_at < {time}, _cdc_batch < {load.batch})"
    return is_replaced if plan.log.can.has_log_positions else "false", is_during


def _unmatched_deletes(plan: Plan) -> tuple[str | None, int]:
    log = plan.log
    deletes = multiset.unmatched_deletes(log, log.rows(plan.sent))
    count, place = deletes.selectExpr("count(*)", f"min({FILE_AND_LINE})").collect()[0]
    text = (
        f"{counted(count, 'delete or update matches', 'deletes or updates match')} no row, such as in {place}. The "
        "table has no key, so each must have all of its row's values, written as they were in its load or insert."
    )
    return text if count else None, count
