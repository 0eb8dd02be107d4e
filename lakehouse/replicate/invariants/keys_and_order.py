"""What a merge can see of a wrong key or a wrong order. Each is stored as a reason before the merge commits."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from lakehouse.columns.log_columns import FILE_AND_LINE
from lakehouse.iceberg import casts, sql
from lakehouse.model import Batches, Reason
from lakehouse.replicate.logs import in_batches
from lakehouse.replicate.order import ordering
from lakehouse.replicate.order.log_order import IS_SNAPSHOT, PLACE
from lakehouse.replicate.plan import Plan

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, Row

IS_LOADED = f"(_cdc_op = 'I' AND (_cdc_load OR {IS_SNAPSHOT}))"
DELIVERY = f"struct({', '.join(f'_cdc_{n} AS `{n}`' for n in ('order', 'file', 'stream', 'epoch', 'series', 'kind'))})"


def judge_load_keys(plan: Plan, changes: DataFrame) -> None:
    """Store a reason if one full load or snapshot has a key twice, since all but one of those rows are lost."""
    log, name = plan.log, plan.log.table.name
    if not log.can.is_exact:  # a reading of the source has proved the key since
        changes = changes.where(f"_cdc_batch > {plan.ledger.mended_through}")
    values = (casts.comparable(sql.name(column), log.columns[column]) for column in log.table_columns)
    loaded = changes.where(IS_LOADED).selectExpr("*", f"xxhash64({', '.join(values)}) AS _cdc_hash")
    # An equal row in another file is a second delivery.
    repeats = "count(*) > 1 AND (min(_cdc_hash) != max(_cdc_hash) OR min(_cdc_file) = max(_cdc_file))"
    # Two snapshots without a position are told apart by their times.
    snapshot = sql.column(loaded, f"IF({IS_SNAPSHOT} AND {PLACE} IS NULL, _cdc_committed_at, NULL)")
    groups = loaded.groupBy("_cdc_position", snapshot, *map(sql.name, log.key)).agg(
        sql.column(loaded, f"{repeats} AS _cdc_repeats"), sql.column(loaded, f"max({FILE_AND_LINE}) AS _cdc_place")
    )
    count, shown = groups.where("_cdc_repeats").selectExpr("count(*)", "min(_cdc_place)").collect()[0]
    if count:
        text = (
            f"The full load has more than one row for {count} of its keys, such as in {shown}, and only the last of "
            f"each is kept. So ({', '.join(log.key)}) is not the table's key. Correct `key`, and the next sync "
            f"rebuilds the table. If the rows are copies, run `lakehouse dismiss {name}`."
        )
        reason = Reason(text=text, check="key_fits_load", generation=plan.ledger.generation, rules=log.fingerprint)
        log.set_reasons({"keys_repeated": reason})


def judge_filtered_updates(plan: Plan) -> None:
    """Store a reason if an update brings a row into `where` without all its values, which were never stored."""
    log = plan.log
    if not (log.key and log.definition.privacy.where and log.placeholders):
        return
    keys = log.rows(plan.goal.live if plan.starts_over else plan.new).selectExpr(*map(sql.name, log.key))
    changes = ordering.sequenced(log, log.rows(plan.goal.live), keys)
    changes = changes.selectExpr("*", f"lag(_cdc_op) OVER ({ordering.by_key(log)}) AS _cdc_before")
    entrants = changes.where("_cdc_op = 'U' AND _cdc_unchanged IS NOT NULL AND _cdc_before = 'D'")
    for path, line in entrants.select("_cdc_file", "_cdc_line").take(1):
        text = (
            f"The update in {path}, line {line}, brought its row into `where`, and left out a value that had not "
            "been stored, so that is null. Have the source log whole rows."
        )
        log.set_reasons({"entrant": Reason(text=text, through=plan.goal.through)})


def judge_losing_files(plan: Plan, winning_files: Collection[str] = ()) -> None:
    """Store a reason if every change of a new file loses, unless the file is merely late or delivered again."""
    log, name = plan.log, plan.log.table.name
    judged = (plan.goal.live if plan.is_redefined else plan.new) - Batches.between(1, plan.ledger.mended_through)
    files, winning = plan.ledger.taken.in_batches(judged).paths(), set(winning_files)
    has_suspects = not all(file.has_only("_cdc_load", True) for file in log.files_of(judged)) and set(files) - winning
    for loser, winners in _beaten_by(plan, judged).items() if has_suspects else ():
        if odd := [other.file for other in winners if not _may_be_later(other, loser)]:
            text = (
                f"Every change in {loser.file} lost to a row of another file, such as {min(odd)}, so none is in the "
                f"table. If that file is a full export, name it in `source.full_loads`. If the order is wrong, "
                "correct `sequence_by`. The next sync then rebuilds the table. If all is well, run "
                f"`lakehouse dismiss {name}`."
            )
            reason = Reason(text=text, check="changes_count", generation=plan.ledger.generation, rules=log.fingerprint)
            return log.set_reasons({"changes_lost": reason})


def _beaten_by(plan: Plan, judged: Batches) -> dict[Row, list[Row]]:
    """Return each file of these batches that has no winning change and is no copy, with the files that won instead."""
    log = plan.log
    rows = log.rows(plan.goal.live).where("_cdc_load = false")  # a full load's rows beat none of these
    keys = rows.where(in_batches(judged)).selectExpr(*map(sql.name, log.key))
    same_change = f"{sql.names(log.key)}, _cdc_op, _cdc_position, {ordering.sequence(log)}"
    has_own_place = f"(_cdc_position IS NOT NULL OR {ordering.sequence(log)} IS NOT NULL)"
    changes = ordering.sequenced(log, rows, keys).selectExpr(
        "*",
        f"first({DELIVERY}) OVER ({ordering.by_key(log, backwards=True)} ROWS UNBOUNDED PRECEDING) AS _cdc_winner",
        f"{has_own_place} AND min(_cdc_file) OVER (PARTITION BY {same_change}) != _cdc_file AS _cdc_is_copy",
    )
    files = changes.where(f"{in_batches(judged)} AND _cdc_op NOT IN ('T', 'E')").groupBy("_cdc_file")
    found = files.agg(
        sql.column(rows, f"first({DELIVERY}) AS loser"),
        sql.column(rows, "bool_or(_cdc_winner.file = _cdc_file) OR bool_and(_cdc_is_copy) AS is_fine"),
        sql.column(rows, "collect_set(IF(_cdc_is_copy, NULL, _cdc_winner)) AS winners"),
    )
    return {row.loser: row.winners for row in found.where("NOT is_fine").collect()}


def _may_be_later(winner: Row, loser: Row) -> bool:
    """Whether one writer made both deliveries, and the winner after the loser or in another Kafka partition."""
    if {winner.kind, loser.kind} & {"statement", "tombstone", "mend"}:
        return True
    # A later epoch has lower offsets if the topic was made again.
    is_later = winner.stream != loser.stream or winner.epoch > loser.epoch or winner[:2] > loser[:2]
    return bool(winner.series == loser.series and is_later)
