"""The rows of a table without a key: each distinct row, as often as it was inserted and not deleted.

An update counts only where it carries the whole old row, as a delete and an insert. Any other is appended.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from lakehouse.iceberg import casts, sql, tasks
from lakehouse.model import Batches
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order import log_order, mends, ordering
from lakehouse.replicate.order.log_order import (
    FAILOVER_SECONDS,
    FILE_ORDER,
    IS_BINLOG,
    IS_SNAPSHOT,
    OFFSET_ORDER,
)

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

PLACE = f"struct({', '.join(f'{term} AS t{index}' for index, term in enumerate(OFFSET_ORDER))})"
"""Orders the changes of one stream."""
RECORD = "_cdc_offset + _cdc_line"


def identity(log: Log, spelt: Mapping[str, str] | None = None) -> str:
    """Return SQL for a text that is the same for equal rows, and for no others. `spelt` has SQL for some columns."""
    own = {name: (spelt or {}).get(name, sql.name(name)) for name in log.table_columns}
    values = (f"{casts.comparable(own[name], log.columns[name])} AS c{place}" for place, name in enumerate(own))
    return f"sha2(to_json(struct({', '.join(values)}), {casts.JSON_OPTIONS}), 256)"


def rows_left(log: Log, rows: DataFrame) -> DataFrame:
    return judged(log, rows).where("_cdc_is_left")


def unmatched_deletes(log: Log, rows: DataFrame) -> DataFrame:
    """Return the deletes for which there are too few inserts of their row."""
    return judged(log, rows).where("_cdc_is_unmatched")


def judged(log: Log, rows: DataFrame) -> DataFrame:
    """Return the changes that count, with `_cdc_is_left` and `_cdc_is_unmatched`."""
    changes = rows.where("_cdc_op != 'B'").selectExpr("*", f"{identity(log)} AS _cdc_identity")
    changes = _with_mends(log, changes) if log.may_have_mends else _that_count(log, changes)
    if not may_have_deletes(log):
        return changes.selectExpr("*", "true AS _cdc_is_left", "false AS _cdc_is_unmatched")
    alike, in_order = "PARTITION BY _cdc_identity", f"ORDER BY {', '.join(FILE_ORDER)}"
    deletes, inserts = "count_if(_cdc_op = 'D')", "count_if(_cdc_op != 'D')"
    so_far = f"OVER ({alike} {in_order} ROWS UNBOUNDED PRECEDING)"
    return changes.selectExpr(
        "*",
        f"_cdc_op != 'D' AND {inserts} {so_far} > {deletes} OVER ({alike}) AS _cdc_is_left",
        f"_cdc_op = 'D' AND {deletes} {so_far} > {inserts} OVER ({alike}) AS _cdc_is_unmatched",
    )


def may_have_deletes(log: Log) -> bool:
    """Whether the statistics allow one. They tell only of a limited log."""
    return log.scope is None or any((file.bounds("_cdc_op") or "D")[0] <= "D" for file in log.files_of(log.scope))


def has_repeats(log: Log, rows: DataFrame) -> bool:
    """Whether two inserts have one row, position and time. Only then do other rows' changes bear on which count."""
    inserts = rows.where("_cdc_op = 'I' AND _cdc_position IS NOT NULL")
    alike = inserts.groupBy(sql.column(rows, identity(log)), "_cdc_position", "_cdc_committed_at").count()
    with tasks.for_few_rows(log.lake, 0):
        return not alike.where("count > 1").isEmpty()


def are_apart(log: Log, earlier: Batches, new: Batches) -> bool:
    """Whether each side's changes count as they would without the other's, but for deletes and truncates.

    They do not if a new change has the position of an earlier one, or was delivered before it.
    """
    files = log.files_of(new)
    if mends.may_meet(log, earlier, new):
        return False
    if not (log.can.has_log_positions and files):
        return True
    before, after = (log_order.with_offset_order(log.rows(batches)) for batches in (earlier, new))
    least = min((file.bounds("_cdc_position") or ("",))[0] for file in files)
    ends = (file.bounds("_cdc_position") for file in log.files_of(earlier) if file.may_have_values("_cdc_position"))
    if any(not bounds or bounds[1] >= least for bounds in ends):
        near = before.where(f"_cdc_position >= {sql.text(least)}")
        if not near.join(after.select("_cdc_position"), "_cdc_position", "semi").isEmpty():
            return False
    if not (log_order.is_late(log, earlier, new) or any(file.may_have_nulls("_cdc_position") for file in files)):
        return True
    firsts = after.groupBy(sql.column(after, "_cdc_stream AS _cdc_own")).agg(
        sql.column(after, f"min({PLACE}) AS _cdc_first"), sql.column(after, f"min({RECORD}) AS _cdc_record")
    )
    follows = f"_cdc_stream <=> _cdc_own AND ({PLACE} >= _cdc_first OR {RECORD} >= _cdc_record)"
    return before.join(firsts.hint("broadcast"), sql.column(before, follows), "semi").isEmpty()


def _that_count(log: Log, changes: DataFrame) -> DataFrame:
    if log.can.has_log_positions:
        changes = _since_truncate(log, _delivered_once(log_order.with_offset_order(changes)))
    elif log.may_have_truncates:
        place = "struct(_cdc_order, _cdc_line)"
        truncates = changes.where("_cdc_op = 'T'").selectExpr(f"{place} AS _cdc_t")
        changes = changes.join(truncates.hint("broadcast"), sql.column(changes, f"{place} < _cdc_t"), "anti")
    return changes.where("_cdc_op != 'T'")


def _with_mends(log: Log, changes: DataFrame) -> DataFrame:
    """A mend adds to what the log had, so any truncate that is logged later undoes it."""
    truncates = changes.where("_cdc_op = 'T'").selectExpr("_cdc_batch AS _cdc_t").hint("broadcast")
    standing = changes.where(mends.IS_MEND).join(truncates, sql.column(changes, "_cdc_batch < _cdc_t"), "anti")
    of_files = _that_count(log, changes.where(f"NOT {mends.IS_MEND}")).select(*map(sql.name, changes.columns))
    return mends.counted_once(of_files.unionByName(standing))


def _delivered_once(changes: DataFrame) -> DataFrame:
    """Drop each change that has the row, position and time of another, but for the equal rows of one statement.

    A snapshot, or PostgreSQL's COPY, writes many rows at one position. They stand side by side, in a run.
    """
    record = f"coalesce(string({RECORD}), _cdc_file || _cdc_line)"
    # Two statements of a transaction can share a binlog's position.
    change = f"_cdc_identity, _cdc_op, _cdc_position, _cdc_committed_at, IF({IS_BINLOG}, _cdc_transaction_order, NULL)"
    in_order = f"ORDER BY {', '.join(OFFSET_ORDER)}"
    partition, run = f"PARTITION BY _cdc_stream {in_order}", "PARTITION BY _cdc_stream, _cdc_run"

    def with_column(rows: DataFrame, name: str, value: str) -> DataFrame:
        return rows.selectExpr("*", f"{value} AS {name}")

    # A sink that writes a file again may also repeat its offsets in the next.
    written = f"row_number() OVER (PARTITION BY _cdc_stream, {record}, {change} {in_order})"
    changes = with_column(changes, "_cdc_written", written).where("_cdc_written = 1")
    changes = with_column(changes, "_cdc_starts", f"NOT _cdc_position <=> lag(_cdc_position) OVER ({partition})")
    changes = with_column(changes, "_cdc_run", f"count_if(_cdc_starts) OVER ({partition} ROWS UNBOUNDED PRECEDING)")
    # Two equal inserts that are alone at their position are far more often one insert, delivered twice.
    is_bulk = (
        f"{IS_SNAPSHOT} OR bool_and(_cdc_op = 'I') OVER ({run}) AND (count(*) OVER ({run}) > 2 "
        f"OR min(_cdc_identity) OVER ({run}) != max(_cdc_identity) OVER ({run}))"
    )
    changes = with_column(changes, "_cdc_nth", f"IF({is_bulk}, row_number() OVER ({run}, {change} {in_order}), 1)")
    # Kafka puts a record without a key in any partition, and perhaps in another when it is delivered again.
    starts = f"count_if(_cdc_snapshot = 'start') OVER ({partition} ROWS UNBOUNDED PRECEDING)"
    changes = with_column(changes, "_cdc_read", f"IF({IS_SNAPSHOT}, struct(_cdc_stream, {starts}), NULL)")
    copies = f"PARTITION BY {change}, _cdc_nth, _cdc_read"
    changes = with_column(changes, "_cdc_delivery", f"row_number() OVER ({copies} {in_order})")
    return changes.where("_cdc_delivery = 1 OR _cdc_position IS NULL")


def _since_truncate(log: Log, changes: DataFrame) -> DataFrame:
    """Keep what follows every truncate. Where position and commit time disagree, as in `log_order`, offsets decide."""
    truncate = (
        f"struct(_cdc_stream AS stream, {PLACE} AS place, _cdc_position AS position, _cdc_file AS file, "
        f"_cdc_committed_at AS time, {IS_SNAPSHOT} AS starts_snapshot, _cdc_table AS name, _cdc_epoch AS epoch)"
    )
    truncates = changes.where("_cdc_op = 'T'").selectExpr(f"{truncate} AS _cdc_t")
    by_position, by_time = "_cdc_position < _cdc_t.position", "_cdc_committed_at < _cdc_t.time"
    by_place = f"{PLACE} < _cdc_t.place"
    is_of_an_old_topic = f"_cdc_epoch != _cdc_t.epoch AND _cdc_file < _cdc_t.file AND {by_time}"
    disagree = f"_cdc_committed_at != _cdc_t.time AND ({by_position}) != ({by_time})"
    is_far = f"abs(timestampdiff(SECOND, _cdc_committed_at, _cdc_t.time)) > {FAILOVER_SECONDS}"
    is_earlier = (
        f"CASE WHEN _cdc_stream = _cdc_t.stream AND (_cdc_t.starts_snapshot OR {disagree}) "
        f"THEN {by_place} OR {is_of_an_old_topic} "
        f"WHEN {disagree} AND ({is_far} OR _cdc_t.starts_snapshot AND NOT {by_time}) THEN {by_time} "
        f"ELSE coalesce({by_position}, IF(_cdc_t.starts_snapshot, {by_time}, {by_place})) END"
    )
    is_removed = f"{ordering.reaches(log, '_cdc_t.name', 'array_compact(array(_cdc_table))')} AND {is_earlier}"
    return changes.join(truncates.hint("broadcast"), sql.column(changes, is_removed), "anti")
