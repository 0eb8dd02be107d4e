"""Which earlier changes must be ordered along with a plan's new ones. As a rule none, and statistics show that."""

from collections.abc import Sequence
from functools import reduce
from operator import or_
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.iceberg.scan import FileStatistics
from lakehouse.model import Batches
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order import log_order, mends, ordering, versions
from lakehouse.replicate.plan import Plan
from lakehouse.replicate.state.table_progress import was_edited

POSITION, TIME = "_cdc_position", "_cdc_committed_at"
MAX_COMPARED_ROWS = 1_000_000
Files = Sequence[FileStatistics]


class EarlierChanges(NamedTuple):
    """With none, each new change follows all earlier ones to its key, and the table has what it leaves out."""

    batches: Batches = Batches()
    has_loads: bool = True
    """Whether their full-load rows count too."""


def needed_by(plan: Plan) -> EarlierChanges:
    """Return the earlier changes that could beat a new one, or hold a value that it needs."""
    log, earlier = plan.log, plan.done.live
    if mends.may_meet(log, earlier, plan.new):
        return EarlierChanges(earlier)
    files, has_mends = log.files_of(plan.new), log.limited_to(earlier).may_have_mends
    before = [file for file in log.files_of(earlier) if not file.has_only("_cdc_load", True)]
    is_late = log_order.is_late(log, earlier, plan.new)
    if not is_late and _need_only_the_table(plan) and _are_in_order(log, before, files):
        return EarlierChanges()
    has_loads = not all(file.has_only("_cdc_load", False) for file in files)
    if log.can.has_log_positions or has_mends or has_loads or versions.looks_back(log):
        return EarlierChanges(earlier)
    column = log.rules.sequence_by or POSITION
    least = _least(column, files) if log.is_as_stored(column) else None
    # A change without a sequence value beats all that were delivered before it, but may lose to any that follow.
    if least is None or (is_late and any(file.may_have_nulls(column) for file in files)):
        return EarlierChanges(earlier, has_loads=False)
    reaching = [file for file in before if file.may_have_nulls(column) or not _is_below(file, column, least)]
    spans = (Batches.between(*(file.bounds("_cdc_batch") or (1, plan.goal.through))) for file in reaching)
    return EarlierChanges(earlier & reduce(or_, spans, Batches()), has_loads=False)


def _need_only_the_table(plan: Plan) -> bool:
    """Whether the new changes need nothing of earlier ones that the table's rows do not have."""
    log, new = plan.log, plan.log.limited_to(plan.new)
    if new.may_have_loads or log.rules.soft_delete or not all(map(log.is_as_stored, log.key)):
        return False
    return not (versions.omissions(new) and (ordering.has_moves(new) or was_edited(plan.base)))


def _are_in_order(log: Log, before: Files, files: Files) -> bool:
    """Whether each change in `files` sorts after all to its key in `before`, given that it was delivered later."""
    column = log.rules.sequence_by or POSITION
    is_sequenced = log.is_as_stored(column) and _are_above(column, before, files, or_equal=True)
    if not log.can.has_log_positions:
        return is_sequenced
    if any(file.may_have_nulls(POSITION) or not file.bounds(TIME) for file in files):
        return False
    overlapping = [
        file
        for file in before
        if not (_are_above(POSITION, [file], files) and _are_above(TIME, [file], files, or_equal=True))
    ]
    return (is_sequenced or not log.rules.sequence_by) and (
        not overlapping or _are_in_order_by_key(log, overlapping, files)
    )


def _are_in_order_by_key(log: Log, before: Files, files: Files) -> bool:
    """Kafka's partitions overlap in time, though no key's changes do. A move or a truncate ties keys together."""
    is_tied = ordering.has_moves(log) or any(file.may_have_nulls(name) for file in before for name in log.key)
    is_inexact = any(pa.types.is_floating(log.columns[name]) or log.columns[name].num_fields for name in log.key)
    if is_tied or is_inexact or sum(file.rows for file in (*before, *files)) > MAX_COMPARED_ROWS:
        return False
    key = [f"key_{place}" for place in range(len(log.key))]

    def ends(some: Files, end: str) -> pa.Table:
        rows = pa.concat_tables(log.read(some, [*log.key, POSITION, TIME]))
        return (
            rows.rename_columns([*key, "position", "time"]).group_by(key).aggregate([("position", end), ("time", end)])
        )

    met = ends(before, "max").join(ends(files, "min"), key, join_type="inner")
    is_later = (pc.field("position_max") >= pc.field("position_min")) | (pc.field("time_max") > pc.field("time_min"))
    return not len(met.filter(is_later))


def _are_above(column: str, before: Files, files: Files, or_equal: bool = False) -> bool:
    """Whether the statistics show that every value in `files` is above every value in `before`."""
    before = [file for file in before if file.may_have_values(column)]
    if not before or not any(file.may_have_values(column) for file in files):
        return True
    least = _least(column, files)
    return least is not None and all(_is_below(file, column, least, or_equal) for file in before)


def _is_below(file: FileStatistics, column: str, value: Any, or_equal: bool = False) -> bool:
    bounds = file.bounds(column)
    return bool(bounds and (bounds[1] <= value if or_equal else bounds[1] < value))


def _least(column: str, files: Files) -> Any:
    ranges = [file.bounds(column) for file in files if file.may_have_values(column)]
    return None if None in ranges else min((bounds[0] for bounds in ranges if bounds), default=None)
