"""Upsert the winner of each key that a plan's batches change.

One query decides the winners of all the tables that the Arrow writer can take, and its tasks write their files. Any
other table goes to Iceberg's MERGE. The SQL that orders the changes is the same for both.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from lakehouse.columns.column_types import TIMESTAMP, stored
from lakehouse.columns.log_columns import LOG_COLUMNS
from lakehouse.errors import LakehouseError
from lakehouse.iceberg import scan, sql, tasks, writers
from lakehouse.iceberg.arrow.target import DELETE
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.scan import FileStatistics
from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.iceberg.spark.connect import materialize
from lakehouse.iceberg.spark.settings import CORES
from lakehouse.model import Commit
from lakehouse.replicate.apply import earlier_changes, upsert_tasks
from lakehouse.replicate.apply.upsert_tasks import (
    CHANGE,
    IS_SOFT,
    KEY,
    MOMENT,
    OLD_KEY,
    OTHER_KEY,
    RANK,
    TABLE,
    VALIDITY,
    VALUES,
    Figures,
    Job,
    WrittenUpsert,
    omits,
    value,
)
from lakehouse.replicate.expressions import InBatches, unknown
from lakehouse.replicate.invariants import judging, keys_and_order
from lakehouse.replicate.logs import Log, in_batches
from lakehouse.replicate.order import log_order, ordering, versions
from lakehouse.replicate.order.ordering import Order
from lakehouse.replicate.plan import Plan

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

MAX_CHANGES, MAX_CHANGED_BYTES, MAX_EARLIER_BYTES = 500_000, 32 * 2**20, 256 * 2**20
"""One task takes a table's changes whole, so a larger batch is left to MERGE."""
ROWS_IN_PLACE = 25_000_000
DELTA_BYTES = 256 * 2**20
"""Of all tables together."""
OUTCOME = (DELETE, "_cdc_new", "_cdc_is_old_key", "_cdc_changes", "_cdc_expected")


class Part(NamedTuple):
    """One table's part in the query."""

    job: Job
    order: Order
    rows: int
    size: int
    searched: int
    """The rows of the table, among which its keys are looked for."""


def part_of(plan: Plan, delta_columns: Sequence[str] = ()) -> Part | None:
    """Return the plan's part in the one query, or None if it is left to MERGE."""
    writer = writers.choose(plan.log.lake, plan.base, key=plan.log.key)
    if not isinstance(writer, writers.ArrowWriter):
        return None
    earlier = earlier_changes.needed_by(plan)
    log, rules = plan.log.limited_to(plan.new | earlier.batches), plan.log.rules
    new = {file.file.file_path: file for file in log.files_of(plan.new)}
    before = (f for f in log.files_of(earlier.batches) if earlier.has_loads or not f.has_only("_cdc_load", True))
    files = new | {file.file.file_path: file for file in before}
    rows, size = sum(file.rows for file in new.values()), _size(files.values())
    is_few = rows and are_few(new.values()) and size <= MAX_EARLIER_BYTES
    if not (is_few and all(map(writer.destination.store.reaches, files)) and _can_be_narrowed(log, plan)):
        return None
    omissions = versions.omissions(log)
    has_versions = log.table.history and not (earlier.batches or omissions or rules.soft_delete or log.may_have_loads)
    job = Job(
        target=writer.target(log.key),
        log_schema=scan.schema(log.stored, [*log.columns, *LOG_COLUMNS]),
        files=list(files),
        new_files=len(new),
        new=InBatches(plan.new.root, plan.new.parts),
        earlier=InBatches(earlier.batches.root, earlier.batches.parts),
        earlier_have_loads=earlier.has_loads,
        columns=log.table_columns,
        previous_key=rules.previous_key,
        sequence=ordering.sequence_column(log),
        omissions=omissions,
        soft_delete=rules.soft_delete,
        synced_at=rules.synced_at,
        delta_columns=delta_columns,
        clock=versions.clock(log) if has_versions else None,
    )
    return Part(job, Order.of(log), rows, size, plan.base.total("records"))


def are_few(files: Collection[FileStatistics]) -> bool:
    """Whether one task can take the changes in these files of the raw log."""
    return sum(file.rows for file in files) <= MAX_CHANGES and _size(files) <= MAX_CHANGED_BYTES


def write(lake: Lake, parts: Sequence[Part]) -> list[WrittenUpsert | None]:
    """Decide the winners of all these tables in one query, and write their files. Nothing is committed."""
    kinds: dict[tuple[bool, bool, bool], dict[int, Part]] = {}
    for number, part in enumerate(parts):
        kind = part.order.has_positions, part.order.fills_deletes, bool(part.job.soft_delete)
        kinds.setdefault(kind, {})[number] = part
    # Each of the two ends would wait longer for a Python task to start than this much work takes.
    is_small = tasks.is_small(part.size for part in parts) and sum(part.searched for part in parts) <= ROWS_IN_PLACE
    with tasks.for_few_rows(lake, max(part.rows for part in parts)):
        ordered = (_ordered(lake, alike, is_small) for alike in kinds.values())
        rows = reduce(lambda some, more: some.unionByName(more, allowMissingColumns=True), ordered)
        work = partial(upsert_tasks.write, [part.job for part in parts], DELTA_BYTES // len(parts))
        done = [work([rows.toArrow()], lake.in_threads)] if is_small else tasks.for_partitions(rows, work)
        written = [one for some in done for one in some]
    if len(by_number := dict(written)) < len(written):
        raise LakehouseError("Spark gave one table's changes to two tasks. Unset the `spark` settings on partitioning.")
    return [by_number.get(number) for number in range(len(parts))]


def commit(plan: Plan, branch: str | None, written: WrittenUpsert | None = None) -> Snapshot:
    """Commit the files that the one query has written, or else MERGE the plan's winners."""
    if not written:
        return _merge(plan, branch)
    counts = {"inserted": written.inserted, "updated": written.updated, "deleted": written.deleted}
    summary = _judged(plan, branch, written.figures, **counts)
    return writers.ArrowWriter(plan.log.lake, plan.base, branch).commit(written.output, summary)


def _ordered(lake: Lake, parts: dict[int, Part], is_small: bool) -> DataFrame:
    """Return the winners among these tables' narrow rows, with each table's in one partition."""
    orders, jobs = [part.order for part in parts.values()], {number: part.job for number, part in parts.items()}
    order = replace(
        orders[0],
        key=[KEY, TABLE],  # Spark sorts soonest by a first column that tells rows apart
        sequence_by=RANK,
        has_tombstones=any(one.has_tombstones for one in orders),
        inherits=any(one.inherits for one in orders),
    )
    places = range(max(len(job.omissions) for job in jobs.values()))
    numbers, flags = [TABLE, KEY, OLD_KEY, RANK, CHANGE, VALUES, *map(value, places)], ["_cdc_new", *map(omits, places)]
    columns = {name: LOG_COLUMNS[name] for name in log_order.COLUMNS}
    columns |= dict.fromkeys(numbers, pa.int64()) | dict.fromkeys(flags, pa.bool_()) | {MOMENT: TIMESTAMP}

    schema = pa.schema(columns)
    narrow = partial(upsert_tasks.narrow, schema)
    if is_small:
        changes = tasks.handed_over(lake, pa.concat_tables(lake.in_threads(narrow, list(jobs.items()))))
    else:
        grouped = tasks.grouped(list(jobs.items()), [part.size for part in parts.values()], MAX_CHANGED_BYTES)
        changes = tasks.rows_from(lake, narrow, grouped, schema)
    has_moves = any(job.previous_key for job in jobs.values())
    changes = ordering.split_moves(changes, {KEY: OLD_KEY} if has_moves else {}, columns).where(f"{KEY} != {OTHER_KEY}")
    changes = changes.coalesce(1) if is_small else changes.repartition(min(len(jobs), max(CORES, len(grouped))), TABLE)
    changes = order.with_columns(changes)
    changes = versions.filled(order, changes, {value(place): omits(place) for place in places})
    soft_delete = IS_SOFT if any(job.soft_delete for job in jobs.values()) else None
    changes = _with_outcome(order, changes, [VALUES, *map(value, places)], soft_delete)
    pointers = [CHANGE, VALUES, *map(value, places), *map(unknown, places), *filter(None, [soft_delete])]
    shown = [TABLE, "_cdc_op", "_cdc_wins", *OUTCOME, *pointers]
    if any(job.clock for job in jobs.values()):  # a history needs the changes that lost too
        changes, shown = versions.with_validity(order, changes, MOMENT), [*shown, *VALIDITY]
    return changes.where(f"_cdc_wins OR {MOMENT} IS NOT NULL").selectExpr(*shown)


def _merge(plan: Plan, branch: str | None) -> Snapshot:
    earlier, lake = earlier_changes.needed_by(plan), plan.log.lake
    log, is_new = plan.log.limited_to(plan.new | earlier.batches), in_batches(plan.new)
    rows = log.rows().where("true" if earlier.has_loads else "_cdc_load = false")
    with tasks.for_few_rows(lake, plan.log.stored.total("records")):  # following key changes takes many queries
        keys = versions.keys_changed_by(log, plan.new) if earlier.batches else None
        changes = versions.versions(log, rows, keys).selectExpr("*", f"{is_new} AS _cdc_new")
    values = [name for name in log.table_columns if name not in log.key]
    winners = _with_outcome(Order.of(log), changes, values, log.rules.soft_delete).where("_cdc_wins")
    keep, key = versions.unknown_flags(log), list(map(sql.name, log.key))
    source = versions.with_sync_time(log, winners).selectExpr(
        *map(sql.name, log.table_types), *keep.values(), *OUTCOME, "_cdc_file", "NOT _cdc_new AS _cdc_stands"
    )
    source = materialize(source)

    found = versions.live_rows(log, lake.read(plan.base.name)).join(source.selectExpr(*key), log.key, "semi")
    met = source.join(found.selectExpr(*key, "1 AS _cdc_found").distinct(), log.key, "left")
    met = met.selectExpr(*OUTCOME, "_cdc_file", "_cdc_expected = coalesce(_cdc_found, 0) AS _cdc_fits")
    sums = (sql.column(met, one) for one in ("count(*) AS _cdc_rows", "sum(_cdc_changes) AS _cdc_changes"))
    figures = Figures.of(met.groupBy(*OUTCOME[:3], "_cdc_file", "_cdc_fits").agg(*sums).toArrow())
    # Where an earlier change still wins, the row is written only if it differs. Comparing reads every column.
    unless_equal = "_cdc_stands" if figures.standing else None
    return writers.upsert(lake, plan.base, source, log.key, _judged(plan, branch, figures), keep, unless_equal, branch)


def _with_outcome(order: Order, changes: DataFrame, values: Sequence[str], soft_delete: str | None) -> DataFrame:
    """Return the changes with `_cdc_wins`, and with what the columns of `OUTCOME` say of each key's new ones.

    `_cdc_expected` is how many rows the table must have had for the key, if no change is missing.
    """
    changes = order.ranked(versions.softened(order, changes, values, soft_delete))
    so_far = f"OVER ({order.window()} ROWS UNBOUNDED PRECEDING)"
    is_old_key = f"({versions.IS_OLD_HALF})"
    step = f"CASE WHEN _cdc_op IN ('D', 'S') THEN -1 WHEN {ordering.IS_INSERT} THEN 1 ELSE 0 END"
    is_live = f"NOT {DELETE}" + (f" AND NOT {sql.name(soft_delete)}" if soft_delete else "")
    return changes.selectExpr(
        "*",
        f"{is_old_key} AS _cdc_is_old_key",
        f"count_if(_cdc_new AND NOT {is_old_key}) {so_far} AS _cdc_changes",
        f"int({is_live}) - sum(IF(_cdc_new, {step}, 0)) {so_far} AS _cdc_expected",
    )


def _judged(plan: Plan, branch: str | None, figures: Figures, **counts: int) -> Commit:
    """Record what the winners show to be wrong, and return the summary of their commit."""
    if plan.log.limited_to(plan.new).may_have_loads:
        keys_and_order.judge_load_keys(plan, plan.log.rows(plan.goal.live))
    if figures.superseded:
        keys_and_order.judge_losing_files(plan, figures.files)
    if not branch:
        judging.judge_changes(plan, figures.fits)
    return plan.commit(
        "merge", superseded=figures.superseded, upserts=figures.upserts, standing=figures.standing, **counts
    )


def _can_be_narrowed(log: Log, plan: Plan) -> bool:
    """Whether the log's files hold the changes just as they are, and each key's can be ordered by themselves."""
    types, sequence = log.columns | LOG_COLUMNS, ordering.sequence_column(log)
    have = {name.lower(): kind for name, kind in plan.base.columns.items()}
    pairs = zip(log.key, log.rules.previous_key, strict=False)
    return (
        all(map(log.is_as_stored, types))
        and all(have.get(name.lower()) == stored(kind) for name, kind in log.table_types.items())
        and all(types[name] == types[old] for name, old in pairs)
        and not (sequence and (pa.types.is_floating(types[sequence]) or types[sequence].num_fields))
        and not (log.may_have_truncates or log.may_have_mends or (ordering.has_moves(log) and versions.omissions(log)))
        and scan.is_readable(log.stored)
        and not log.stored.total("delete-files")
    )


def _size(files: Collection[FileStatistics]) -> int:
    return sum(file.file.file_size_in_bytes for file in files)
