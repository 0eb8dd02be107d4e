"""A Debezium snapshot that follows earlier changes. It says nothing of the rows that were deleted meanwhile.

To replace the table, a truncate is logged just before the snapshot's first row in each Kafka partition.
"""

from __future__ import annotations

import logging
import re
import time
from itertools import pairwise
from typing import TYPE_CHECKING

from lakehouse.config import Table
from lakehouse.errors import LakehouseError
from lakehouse.iceberg import sql
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import remember, retrying
from lakehouse.pipeline.intake import ledger as ledgers
from lakehouse.pipeline.intake import notices, quarantine, raw_log
from lakehouse.pipeline.intake.ledger import Ledger
from lakehouse.pipeline.intake.reading import Batch
from lakehouse.pipeline.intake.reloads import Verdict
from lakehouse.pipeline.order import versions
from lakehouse.pipeline.order.log_order import IS_SNAPSHOT, KAFKA_PARTITION, SINK_NAME
from lakehouse.pipeline.schema import log as logs
from lakehouse.pipeline.schema.log import Log
from lakehouse.pipeline.schema.shapes import shape_of
from lakehouse.sources.listing import Landing
from lakehouse.state import Notice, TableState

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, Row

logger = logging.getLogger(__name__)
# A filtered snapshot has the marks of a whole one. So one that lacks most of a table this large is left to a person.
MAX_UNASKED_DELETES = 100


def follow(lake: Lake, table: Table, landing: Landing) -> None:
    """Compare the latest snapshot with what came before it, and replace the table or say why not."""

    def attempt() -> None:
        ledger, log = ledgers.recover(lake, table), logs.load(lake, table)
        notice = notices.current(log, "source_reloaded", ledger.generation)
        if log.stored.state.snapshot_due or (notice and notice.due_at and notice.due_at <= time.time()):
            remember(lake, table.raw_log, TableState(source_reloaded=_judge(log, ledger, landing), snapshot_due=False))

    if not table.origin or table.origin.knows_key:
        retrying(lake, table.raw_log, attempt)


def replace_with_latest(lake: Lake, table: Table) -> None:
    """Let the latest snapshot replace all that came before it, whole or not."""

    def attempt() -> None:
        ledger, log = ledgers.repair(lake, table), logs.load(lake, table)
        parts = _parts(log, ledger)
        if not (latest := _latest(parts)):
            raise LakehouseError(f"{table.name} has taken no snapshot. Run `lakehouse sync`, or reload all files.")
        _log_truncates(log, ledger, latest)
        notices.post(log, "source_reloaded", None)

    retrying(lake, table.raw_log, attempt)


def _judge(log: Log, ledger: Ledger, landing: Landing) -> Notice | None:
    table, parts = log.table, _parts(log, ledger)
    latest = _latest(parts)
    if not latest or not _follows_anything(latest, parts):
        return None
    rows = log.rows().where(f"_cdc_generation = {ledger.generation}")
    with_truncates = rows.unionByName(
        _truncates(log, latest).selectExpr("*", f"{ledger.generation}L AS _cdc_generation"), allowMissingColumns=True
    )
    before, after = (versions.table_rows(log, changes) for changes in (rows, with_truncates))
    if log.rules.soft_delete:
        before, after = (found.where(f"NOT {sql.name(log.rules.soft_delete)}") for found in (before, after))
    kept = after.count()
    gone = before.count() - kept
    if gone <= 0:
        return None
    name = min(part.first.name for part in latest)
    text = f"A new snapshot began in {name}. It lacks {gone} of the table's rows, which were not deleted."
    verdict = Verdict()
    if table.source.on_reload == "replace" and not (log.key and gone > max(MAX_UNASKED_DELETES, kept)):
        verdict = _verdict(log, ledger, landing, latest, parts)
        if not verdict.waits_for:
            logger.info("%s: a new snapshot replaces the table", table.name)
            _log_truncates(log, ledger, latest)
            return None
        text += f" Before the table is replaced, it waits for {verdict.waits_for}."
    text += (
        f" If the snapshot is whole, run `lakehouse reload {table.name} --latest`. "
        f"If it was filtered, run `lakehouse dismiss {table.name}`."
    )
    return Notice(text=text, generation=ledger.generation, due_at=verdict.due_at)


def _parts(log: Log, ledger: Ledger) -> list[Row]:
    """Return a summary of each snapshot's rows in each file, and of each Kafka partition's other changes."""
    rows = log.rows().where(
        f"_cdc_generation = {ledger.generation} AND NOT _cdc_load AND NOT _cdc_snapshot <=> 'start'"
    )
    rows = rows.selectExpr(
        "*",
        f"{KAFKA_PARTITION} AS _cdc_partition",
        f"IF({IS_SNAPSHOT}, _cdc_position, NULL) AS _cdc_snapshot_at",
        f"IF({IS_SNAPSHOT}, _cdc_file, NULL) AS _cdc_snapshot_file",
    )
    first = "substring_index(_cdc_file, '/', -1) AS name, _cdc_file AS file, _cdc_line AS line, _cdc_digest AS digest"
    figures = {
        "first": f"min(struct({first}))",
        "last_line": "max(_cdc_line)",
        "rows": "count(*)",
        "position": "min(_cdc_position)",
        "time": "string(min(_cdc_committed_at))",
        "marks": "collect_set(_cdc_snapshot)",
    }
    grouped = rows.groupBy("_cdc_partition", "_cdc_snapshot_at", "_cdc_snapshot_file")
    return grouped.agg(*(sql.column(rows, f"{figure} AS {name}") for name, figure in figures.items())).collect()


def _latest(parts: list[Row]) -> list[Row]:
    """Return the parts of the latest snapshot, in file order. All of one snapshot's rows have one position."""
    of_snapshots = sorted((part for part in parts if part["_cdc_snapshot_at"]), key=lambda part: part.first)
    newest = max(of_snapshots, key=lambda part: (part.time or "", part.position), default=None)
    return [part for part in of_snapshots if newest and part.position == newest.position]


def _follows_anything(latest: list[Row], parts: list[Row]) -> bool:
    starts = {part["_cdc_partition"]: part.first for part in reversed(latest)}
    return any(
        part["_cdc_snapshot_at"] or part.first < starts[partition]
        if (partition := part["_cdc_partition"]) in starts
        else (part.position or "") < latest[0].position or (part.time or "") < (latest[0].time or "")
        for part in parts
        if part not in latest
    )


def _verdict(log: Log, ledger: Ledger, landing: Landing, latest: list[Row], parts: list[Row]) -> Verdict:
    """Say what the snapshot may still lack."""
    marks = {mark for part in latest for mark in part.marks}
    is_one_row = sum(part.rows for part in latest) == 1
    if "last" not in marks or not ("first" in marks or is_one_row):
        return Verdict(f"the snapshot's {'last' if 'last' not in marks else 'first'} row")
    if ledger.held(landing.files) or quarantine.count(log.lake, log.table):
        return Verdict("held files and quarantine to be cleared", time.time() + log.table.source.reload_quiet_seconds)
    for one, following in pairwise(latest):
        if one["_cdc_partition"] and one["_cdc_partition"] == following["_cdc_partition"]:
            expected = _offset(one) + one.last_line
            if _offset(following) > expected:
                return Verdict(f"the file that starts at offset {expected} of {one['_cdc_partition']}")
    # Only within one Kafka partition do marks and offsets prove that nothing is missing.
    is_proven = len({part["_cdc_partition"] for part in parts}) == 1 and (
        len(latest) == 1 or latest[0]["_cdc_partition"]
    )
    if is_proven and ("first" in marks or latest[0].first.line > 1):
        return Verdict()
    landed_at = ledger.in_force.of_files([part.first.file for part in latest]).greatest("modified")
    due_at = landed_at + log.table.source.reload_quiet_seconds
    if time.time() >= due_at:
        return Verdict()
    return Verdict(f"no more of the snapshot to land for {log.table.source.reload_quiet_seconds:g} s", due_at)


def _offset(part: Row) -> int:
    named = re.search(SINK_NAME, part.first.name)
    return int(named[2]) if named else 0


def _truncates(log: Log, latest: list[Row]) -> DataFrame:
    starts = {part["_cdc_partition"]: part.first for part in reversed(latest)}
    began = min((part.time for part in latest if part.time), default=None)
    places = sql.values(
        {"_cdc_file": "string", "_cdc_line": "bigint", "_cdc_digest": "string"},
        [(first.file, first.line, first.digest) for first in starts.values()],
    )
    return log.lake.spark.sql(places).selectExpr(
        "*",
        *("'T' AS _cdc_op", "'start' AS _cdc_snapshot", "false AS _cdc_load"),
        f"{sql.text(latest[0].position)} AS _cdc_position",
        f"CAST({sql.text(began)} AS timestamp_ntz) AS _cdc_committed_at",
    )


def _log_truncates(log: Log, ledger: Ledger, latest: list[Row]) -> None:
    raw_log.commit(log, ledger, Batch(shape_of(log), _truncates(log, latest)), [raw_log.command_entry()])
