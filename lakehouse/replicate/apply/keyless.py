"""Change a table that has no key, without building it again.

How often a row is left depends only on the changes to equal rows. So a batch adds its rows, and where a delete has the
values of one, all rows with those values are replaced. Arrow finds their changes in the log, by the columns that it
compares as Spark does, and `order/multiset.py` decides what is left of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.columns.column_types import stored
from lakehouse.columns.log_columns import FILE_AND_LINE
from lakehouse.iceberg import scan, sql, tasks, writers
from lakehouse.iceberg.arrow import file_reader
from lakehouse.iceberg.arrow.file_writer import conformed
from lakehouse.iceberg.arrow.target import KeyIndex
from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.model import Batches, Reason
from lakehouse.replicate.apply import plain_load
from lakehouse.replicate.apply.upsert import are_few
from lakehouse.replicate.apply.upsert_tasks import MAX_DELTA_ROWS
from lakehouse.replicate.expressions import TRANSACTION, InBatches
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order import multiset, versions
from lakehouse.replicate.plan import Plan

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

MAX_FOUND_BYTES = 64 * 2**20
"""If the earlier changes to a batch's rows are more, the table is rebuilt."""


class Replacement(NamedTuple):
    rows: DataFrame | pa.Table
    stale: pa.Table | None = None
    """The values, in some columns, of the table's rows that go."""
    fits: bool = True
    """Whether every delete has found its row."""


def replacement(plan: Plan) -> Replacement | None:
    """Return what the plan's batches do to the table's rows, or None if it must be written afresh."""
    log, new = plan.log.limited_to(plan.goal.live), plan.log.limited_to(plan.new)
    if _judge_updates(plan) or plan.starts_over or not multiset.are_apart(plan.log, plan.done.live, plan.new):
        return None
    if not scan.is_readable(log.stored) or log.stored.total("delete-files"):
        return None
    changes, stale, earlier, files = new.rows(), None, [], log.files_of(plan.new)
    if multiset.may_have_deletes(log):
        columns = _searched_columns(plan)
        if not (columns and are_few(files) and _is_as_logged(plan)):
            return None
        stale = _deleted(plan, columns)
        for rows in _matching(log, plan.done.live, stale):
            earlier.append(rows)
            if sum(part.nbytes for part in earlier) > MAX_FOUND_BYTES:
                return None
    if (
        log.can.has_log_positions
        and earlier
        and multiset.has_repeats(log, log.rows(stored_rows=pa.concat_tables(earlier)))
    ):
        return None
    if log.can.truncates:
        earlier += _matching(log, plan.done.live, pa.table({"_cdc_op": ["T"]}))
    if earlier:
        changes = changes.unionByName(log.rows(stored_rows=pa.concat_tables(earlier)))
    shown = list(map(sql.name, log.table_types))
    if not are_few(files) or plain_load.is_load(plan):
        return Replacement(versions.table_rows(log, changes).selectExpr(*shown))
    judged = versions.with_sync_time(log, multiset.judged(log, changes))
    with tasks.for_few_rows(log.lake, sum(map(len, earlier)) + sum(file.rows for file in files)):
        found = judged.selectExpr(*shown, "_cdc_is_left", "_cdc_is_unmatched").toArrow()
    # The source's deletes are judged against all that it sent, which has what was undone here.
    fits = not (pc.any(found["_cdc_is_unmatched"]).as_py() or plan.sent - plan.goal.live)
    return Replacement(found.filter(found["_cdc_is_left"]).select(list(log.table_types)), stale or None, fits)


def commit(plan: Plan, branch: str | None, change: Replacement) -> Snapshot:
    """Write the replacement, as one snapshot."""
    lake, rows = plan.log.lake, change.rows
    if change.stale is None:
        return writers.append(lake, plan.base, rows, plan.commit("append"), branch=branch)
    assert isinstance(rows, pa.Table)
    return writers.replace(lake, plan.base, rows, plan.commit("merge", upserts=len(rows)), change.stale, branch=branch)


def changed_rows(plan: Plan, change: Replacement, columns: Sequence[str]) -> tuple[pa.Table, pa.Table] | None:
    """Return the rows of the commit's `Delta`, unless they are many or Arrow cannot read the table."""
    key = change.stale.column_names if change.stale else []
    writer = writers.choose(plan.log.lake, plan.base, change.rows, key, may_copy=True)
    if not (columns and isinstance(writer, writers.ArrowWriter) and isinstance(change.rows, pa.Table)):
        return None
    added = conformed(change.rows, scan.schema(plan.base, columns))
    removed = writer.target(key).find(change.stale, columns).rows if change.stale else added.slice(0, 0)
    return (removed, added) if len(removed) + len(added) <= MAX_DELTA_ROWS else None


def _judge_updates(plan: Plan) -> bool:
    """Store a reason if an update lacks its old row. Returns whether the batches have a truncate or a snapshot."""
    log, batches = plan.log, plan.goal.live if plan.starts_over else plan.new
    first_update, has_snapshots = None, False
    files = log.files_of(batches)
    if any(file.may_have_values("_cdc_snapshot") or (file.bounds("_cdc_op") or "DU")[1] > "I" for file in files):
        first_update, has_snapshots = (
            log.rows(batches)
            .selectExpr(
                f"min(IF(_cdc_op = 'U', {FILE_AND_LINE}, NULL))", "bool_or(_cdc_op = 'T' OR _cdc_snapshot IS NOT NULL)"
            )
            .collect()[0]
        )
    if first_update:
        text = (
            f"The table has no key, and an update without its old row arrived in {first_update}. It was "
            "appended, so the row is there twice. Set `key`, or have the source log whole old rows."
        )
        log.set_reasons({"keyless_update": Reason(text=text)})
    elif plan.starts_over:
        log.set_reasons({"keyless_update": None})
    return bool(has_snapshots)


def _searched_columns(plan: Plan) -> list[str]:
    """Return the columns in which equal rows are equal for Arrow too, in the log's files and in the table's."""
    log = plan.log.limited_to(plan.goal.live)
    types = {name: stored(log.columns[name]) for name in log.table_columns if log.is_as_stored(name)}
    exact = (name for name, kind in types.items() if not (pa.types.is_floating(kind) or pa.types.is_nested(kind)))
    return [name for name in exact if plan.base.columns.get(name) == types[name]]


def _is_as_logged(plan: Plan) -> bool:
    """Whether the table's rows are what the log adds up to. Since its load, it may have been edited or lost a column.

    Without that column, more rows are equal.
    """
    base, hidden = plan.base, plan.log.columns.keys() - set(plan.log.table_columns)
    had = {number for number, schema in base.iceberg.schemas().items() if hidden & set(schema.column_names)}
    for snapshot in base.lineage():
        if snapshot.schema_id in had or (snapshot.commit.action in (None, "repair") and not snapshot.keeps_rows):
            return False
        is_scrub = snapshot.commit.progress in (None, snapshot.commit.previous)
        if snapshot.commit.action == "load" and not is_scrub:
            return True
    return not (had or base.state.edited)


def _deleted(plan: Plan, columns: Sequence[str]) -> pa.Table:
    """Return the values of each new change that a delete has too. An earlier one may have been waiting for its row."""
    log = plan.log
    read = [*columns, "_cdc_op", "_cdc_batch", *TRANSACTION]
    new = pa.concat_tables([scan.schema(log.stored, read).empty_table(), *log.read(log.files_of(plan.new), read)])
    new = new.filter(InBatches(plan.new.root, plan.new.parts).evaluate(new))
    is_delete = pc.equal(new["_cdc_op"], "D")
    added = new.filter(pc.invert(is_delete)).select(columns)
    as_deletes = added.add_column(0, "_cdc_op", pa.repeat("D", len(added)))
    earlier = _matching(log, plan.done.live, as_deletes)
    return pa.concat_tables(rows.select(columns) for rows in (new.filter(is_delete), *earlier))


def _matching(log: Log, batches: Batches, values: pa.Table) -> Iterator[pa.Table]:
    """Yield the stored rows of these batches that have one of the values. Bounds spare it most row groups."""
    if not len(values):
        return
    names, whole = values.column_names, scan.schema(log.stored)
    index = KeyIndex(pa.table(values.columns, schema=scan.schema(log.stored, names)))
    for file in (file for file in log.files_of(batches) if index.ranges.overlap(file.by_id(names))):
        with file_reader.opened(scan.opener(log.stored), file.file.file_path) as reader:
            for group in (group for group in reader.groups if index.ranges.overlap(reader.bounds(index.schema, group))):
                rows = reader.take(whole, reader.starts[group] + index.look_up(reader.read(index.schema, [group]))[0])
                if len(rows := rows.filter(InBatches(batches.root, batches.parts).evaluate(rows))):
                    yield rows
