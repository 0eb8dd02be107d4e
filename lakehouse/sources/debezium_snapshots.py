"""A Debezium snapshot that follows earlier changes. It says nothing of the rows that were deleted meanwhile.

To replace the table, a truncate is logged just before the snapshot's first row in each Kafka partition.
"""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterator
from datetime import datetime
from itertools import pairwise
from typing import TYPE_CHECKING

from lakehouse.columns.column_types import spark_sql
from lakehouse.columns.log_columns import DELIVERY_FIELDS, LOG_COLUMNS
from lakehouse.config import Table
from lakehouse.errors import LakehouseError
from lakehouse.iceberg import sql, tasks
from lakehouse.iceberg.lake import Lake
from lakehouse.model import RELOADED, SNAPSHOT_DUE, Reason
from lakehouse.replicate import logs
from lakehouse.replicate.ingest import quarantine, raw_log
from lakehouse.replicate.ingest.raw_log import Batch
from lakehouse.replicate.ingest.reading import Changes
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order import log_order, versions
from lakehouse.replicate.order.log_order import DELIVERY_ORDER, IS_BINLOG, IS_CLUSTER_TIME, IS_SNAPSHOT, PLACE
from lakehouse.replicate.order.mends import IS_MEND
from lakehouse.replicate.schema.shapes import shape_of
from lakehouse.replicate.state import ledgers
from lakehouse.replicate.state.ledgers import Ledger
from lakehouse.sources.source import Verdict, reload_reason

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, Row

logger = logging.getLogger(__name__)
# A filtered snapshot has the marks of a whole one. So one that lacks most of a table this large is left to a person.
MAX_UNASKED_DELETES = 100
RESTART_SECONDS = 10
"""No connector starts a snapshot again in less."""
# One snapshot's rows share a position, unless the connector leaves it blank, or is MongoDB's.
SHARED_POSITION = f"IF({IS_CLUSTER_TIME} OR {PLACE} IS NULL, NULL, _cdc_position)"


def follow(lake: Lake, table: Table, holds_files: Callable[[Ledger], bool]) -> Iterator[Batch]:
    """Compare the latest snapshot with what came before it, and replace the table or say why not."""
    if not table.knows_key:
        return
    ledger, log = ledgers.recover(lake, table), logs.load(lake, table)
    reason = log.reasons.get(RELOADED)
    if SNAPSHOT_DUE in log.reasons or (reason and reason.due_at and reason.due_at <= time.time()):
        with tasks.for_few_rows(lake, log.stored.total("records")):
            outcome = _judge(log, ledger, holds_files)
        if isinstance(outcome, Batch):
            yield outcome
        log.set_reasons({RELOADED: None if isinstance(outcome, Batch) else outcome, SNAPSHOT_DUE: None})


def replace_with_latest(lake: Lake, table: Table) -> None:
    """Let the latest snapshot replace all that came before it, whole or not."""

    def read() -> Iterator[Batch]:
        ledger, log = ledgers.repair(lake, table), logs.load(lake, table)
        if not (latest := _latest(_parts(log, ledger))):
            raise LakehouseError(f"{table.name} has taken no snapshot. Run `lakehouse sync`, or reload all files.")
        yield _truncating(log, ledger, latest)
        log.set_reasons({RELOADED: None})

    raw_log.take(lake, table, read)


def _judge(log: Log, ledger: Ledger, holds_files: Callable[[Ledger], bool]) -> Batch | Reason | None:
    """Return the truncates that replace the table, or the reason not to, or None if no row has gone."""
    table, parts = log.table, _parts(log, ledger)
    latest = _latest(parts)
    if not latest or not _follows_anything(latest, parts):
        return None
    if text := _misleading_offset(log, ledger, latest):
        return reload_reason(ledger, text)
    rows = log.rows().where(f"_cdc_generation = {ledger.generation}")
    stamps = f"{ledger.generation}L AS _cdc_generation", f"{ledger.last_batch + 1}L AS _cdc_batch"
    with_truncates = rows.unionByName(_truncates(log, latest).selectExpr("*", *stamps), allowMissingColumns=True)
    before, after = (versions.live_rows(log, versions.table_rows(log, changes)) for changes in (rows, with_truncates))
    kept = after.count()
    gone = before.count() - kept
    if gone <= 0:
        return None
    name = latest[0].first.file.rpartition("/")[2]
    text = f"A new snapshot began in {name}. It lacks {gone} of the table's rows, which were not deleted."
    verdict = Verdict()
    if table.source.on_reload == "replace" and not (log.key and gone > max(MAX_UNASKED_DELETES, kept)):
        verdict = _verdict(log, ledger, holds_files(ledger), latest, parts)
        if not verdict.waits_for:
            logger.info("%s: a new snapshot replaces the table", table.name)
            return _truncating(log, ledger, latest)
        text += f" Before the table is replaced, it waits for {verdict.waits_for}."
    text += (
        f" If the snapshot is whole, run `lakehouse reload {table.name} --latest`. "
        f"If it was filtered, run `lakehouse dismiss {table.name}`."
    )
    return reload_reason(ledger, text, verdict.due_at)


def _changes(log: Log, ledger: Ledger) -> DataFrame:
    """Return the rows that came from the table's own topic, with the columns of `OFFSET_ORDER`."""
    is_own = f"NOT _cdc_load AND NOT _cdc_snapshot <=> 'start' AND NOT _cdc_kind <=> 'statement' AND NOT {IS_MEND}"
    return log_order.with_offset_order(log.rows().where(f"_cdc_generation = {ledger.generation} AND {is_own}"))


def _parts(log: Log, ledger: Ledger) -> list[Row]:
    """Return a summary of each snapshot's rows in each file, and of each Kafka partition's other changes."""
    rows = _changes(log, ledger)
    parts = _summaries(rows.selectExpr("*", "0L AS _cdc_run"))
    return _summaries(_in_runs(log, rows)) if any(part.run is not None for part in parts) else parts


def _summaries(rows: DataFrame) -> list[Row]:
    """A snapshot's part has either the `shared` position or a `run`."""
    rows = rows.selectExpr(
        "*",
        f"IF({IS_SNAPSHOT}, {SHARED_POSITION}, NULL) AS _cdc_shared",
        f"IF({IS_SNAPSHOT} AND {SHARED_POSITION} IS NULL, _cdc_run, NULL) AS _cdc_own_run",
        f"IF({IS_SNAPSHOT}, _cdc_file, NULL) AS _cdc_snapshot_file",
    )
    first = "_cdc_offset_order AS name, _cdc_file AS file, _cdc_line AS line, _cdc_digest AS digest"
    figures = {
        "first": f"min(struct({first}, {', '.join(DELIVERY_FIELDS)}))",
        "last_line": "max(_cdc_line)",
        "rows": "count(*)",
        "position": "min(_cdc_position)",
        "time": "string(min(_cdc_committed_at))",
        "last_time": "string(max(_cdc_committed_at))",
        "marks": "collect_set(_cdc_snapshot)",
    }
    grouped = rows.groupBy("_cdc_stream", "_cdc_shared", "_cdc_own_run", "_cdc_snapshot_file")
    found = grouped.agg(*(sql.column(rows, f"{figure} AS {name}") for name, figure in figures.items()))
    return found.toDF("partition", "shared", "run", "is_snapshot", *figures).collect()


def _in_runs(log: Log, rows: DataFrame) -> DataFrame:
    """Number each Kafka partition's snapshots. One begins at a mark, after a change, or where keys are read again."""
    rows = log_order.clocked(rows, [])
    delivered = f"ORDER BY {', '.join(DELIVERY_ORDER)}"
    in_order = f"PARTITION BY _cdc_stream {delivered}"
    so_far = f"OVER ({in_order} ROWS UNBOUNDED PRECEDING)"

    def with_column(name: str, value: str) -> DataFrame:
        return rows.selectExpr("*", f"{value} AS {name}")

    if log.key:
        of_key = f"PARTITION BY {sql.names(log.key)}, {IS_SNAPSHOT}"
        rows = with_column("_cdc_copy", f"row_number() OVER ({of_key}, _cdc_committed_at {delivered})")
        rows = rows.where(f"_cdc_copy = 1 OR _cdc_committed_at IS NULL OR NOT {IS_SNAPSHOT}")
        rows = with_column("_cdc_nth", f"IF({IS_SNAPSHOT}, row_number() OVER ({of_key} {delivered}), 0)")
    else:
        rows = with_column("_cdc_nth", "0")
    rows = with_column("_cdc_mark_before", f"lag(IF({IS_SNAPSHOT}, _cdc_snapshot, NULL)) OVER ({in_order})")
    rows = with_column("_cdc_pause", f"timestampdiff(MILLISECOND, lag(_cdc_clock) OVER ({in_order}), _cdc_clock)")
    rows = with_column("_cdc_stretch", f"count_if(_cdc_pause > {RESTART_SECONDS * 1000}) {so_far}")
    rows = with_column("_cdc_reads", "max(_cdc_nth) OVER (PARTITION BY _cdc_stream, _cdc_stretch)")
    reads_before = f"max(_cdc_reads) OVER ({in_order} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"
    is_marked = "_cdc_snapshot = 'first' OR _cdc_mark_before = 'last' AND _cdc_pause > 0"
    begins = f"_cdc_mark_before IS NULL OR {is_marked} OR _cdc_reads > {reads_before}"
    rows = with_column("_cdc_begins", f"{IS_SNAPSHOT} AND ({begins})")
    return with_column("_cdc_run", f"count_if(_cdc_begins) {so_far}")


def _latest(parts: list[Row]) -> list[Row]:
    """Return the parts of the latest snapshot, in file order."""
    of_snapshots = sorted((part for part in parts if part.is_snapshot), key=lambda part: part.first)
    if not of_snapshots:
        return []
    newest = max(of_snapshots, key=lambda part: (part.time or "", part.position or ""))
    if not (of_snapshots[-1].shared or of_snapshots[-1].time):  # only its offsets say when it was taken
        newest = of_snapshots[-1]
    if newest.shared:
        return [part for part in of_snapshots if part.shared == newest.shared]
    runs = sorted((part for part in of_snapshots if not part.shared), key=lambda part: part.run)
    last_run = {part.partition: part.run for part in runs}
    latest = [part for part in of_snapshots if not part.shared and part.run == last_run[part.partition]]
    # A partition that has no row of the latest snapshot ends with an earlier one.
    until = max((part.last_time or "" for part in of_snapshots if part not in latest), default="")
    return [part for part in latest if not part.last_time or part.last_time > until] or latest


def _follows_anything(latest: list[Row], parts: list[Row]) -> bool:
    starts = {part.partition: part.first for part in reversed(latest)}
    return any(
        part.is_snapshot
        or (part.time or "") < (latest[0].time or "")
        or (
            part.first < starts[part.partition]
            if part.partition in starts
            else (part.position or "") < (latest[0].position or "")
        )
        for part in parts
        if part not in latest
    )


def _misleading_offset(log: Log, ledger: Ledger, latest: list[Row]) -> str | None:
    """Say so if a change beats the snapshot by its offset alone, though it is far older."""
    starts = {part.partition: part.first for part in reversed(latest) if part.partition and part.shared}
    follows = sql.any_of(
        f"_cdc_stream = {sql.text(partition)} AND _cdc_offset_order > {sql.text(first.name)} "
        f"AND (_cdc_epoch = {sql.text(first['_cdc_epoch'])} OR _cdc_file > {sql.text(first.file)})"
        for partition, first in starts.items()
    )
    began = f"CAST({sql.text(latest[0].time)} AS timestamp_ntz)"
    is_older = f"_cdc_position < {sql.text(latest[0].position)} AND _cdc_committed_at < {began} - INTERVAL 1 HOUR"
    suspects = _changes(log, ledger).where(f"_cdc_snapshot IS NULL AND NOT {IS_BINLOG} AND {is_older}")
    for (path,) in suspects.where(follows).select("_cdc_file").take(1) if starts else ():
        return (
            f"{path} follows the snapshot in {latest[0].first.file} by its offset, but has changes from over an hour "
            "before it, and those win. If the topic was made again, remove the old topic's files and run "
            f"`lakehouse reload {log.table.name}`. If the snapshot took that long, run "
            f"`lakehouse dismiss {log.table.name}`."
        )
    return None


def _verdict(log: Log, ledger: Ledger, holds_files: bool, latest: list[Row], parts: list[Row]) -> Verdict:
    """Say what the snapshot may still lack."""
    marks = {mark for part in latest for mark in part.marks}
    is_one_row = sum(part.rows for part in latest) == 1
    if "last" not in marks or not ("first" in marks or is_one_row):
        return Verdict(f"the snapshot's {'last' if 'last' not in marks else 'first'} row")
    if holds_files or quarantine.count(log.lake, log.table):
        return Verdict("held files and quarantine to be cleared", time.time() + log.table.source.reload_quiet_seconds)
    for one, following in pairwise(latest):
        if one.partition and one.partition == following.partition:
            expected = _offset(one) + one.last_line
            if _offset(following) > expected:
                return Verdict(f"the file that starts at offset {expected} of {one.partition}")
    # Only within one Kafka partition do marks and offsets prove that nothing is missing.
    is_proven = len({part.partition for part in parts}) == 1 and (len(latest) == 1 or latest[0].partition)
    if is_proven and ("first" in marks or latest[0].first.line > 1):
        return Verdict()
    landed_at = ledger.taken.of_files([part.first.file for part in latest]).greatest("modified")
    due_at = landed_at + log.table.source.reload_quiet_seconds
    if time.time() >= due_at:
        return Verdict()
    return Verdict(f"no more of the snapshot to land for {log.table.source.reload_quiet_seconds:g} s", due_at)


def _offset(part: Row) -> int:
    return part.first["_cdc_offset"] or 0


def _truncates(log: Log, latest: list[Row]) -> DataFrame:
    starts = {part.partition: part.first for part in reversed(latest)}
    began = min((part.time for part in latest if part.time), default=None)
    position = min((part.position for part in latest if part.position), default=None)
    # Without a position, only its time puts it before the snapshot's rows in the other Kafka partitions.
    head_start = 0 if latest[0].shared else 1
    places = sql.values(
        {name: spark_sql(LOG_COLUMNS[name]) for name in ("_cdc_file", "_cdc_line", "_cdc_digest", *DELIVERY_FIELDS)},
        [[v.isoformat() if isinstance(v, datetime) else v for v in first[1:]] for first in starts.values()],
    )
    return log.lake.spark.sql(places).selectExpr(
        "*",
        *("'T' AS _cdc_op", "'start' AS _cdc_snapshot", "false AS _cdc_load"),
        f"CAST({sql.text(position)} AS string) AS _cdc_position",
        f"timestampadd(MICROSECOND, {-head_start}, CAST({sql.text(began)} AS timestamp_ntz)) AS _cdc_committed_at",
    )


def _truncating(log: Log, ledger: Ledger, latest: list[Row]) -> Batch:
    return Batch(log, ledger, Changes(shape_of(log), _truncates(log, latest)), [raw_log.command_entry()])
