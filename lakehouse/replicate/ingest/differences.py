"""The changes that take a table from what its raw log adds up to, to the rows that were just read from its source."""

from __future__ import annotations

import json
from collections.abc import Collection
from typing import TYPE_CHECKING

import pyarrow as pa

from lakehouse.errors import ConfigError
from lakehouse.formats.read_tasks import Heading
from lakehouse.iceberg import sql, tasks
from lakehouse.iceberg.spark.connect import materialize
from lakehouse.model import Batches
from lakehouse.replicate.ingest import quarantine, raw_log
from lakehouse.replicate.ingest.reading import Changes
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order import multiset, versions
from lakehouse.replicate.order.mends import IS_MEND
from lakehouse.replicate.state.ledgers import Ledger
from lakehouse.replicate.state.table_progress import Counts

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def between(
    log: Log, ledger: Ledger, read: Changes, heading: Heading, left_out: Collection[str]
) -> tuple[DataFrame | None, Counts]:
    """Return them as one delivery, with the bad rows that were read, or None if nothing differs. Also count them.

    They go by all that the source has sent, so a rollback or a discard is not undone. An erased key stays erased.
    The columns that are `left_out` of the reading keep their values.
    """
    log = log.limited_to(Batches.between(max(1, ledger.generation), ledger.last_batch))
    source = log.rows().limit(0).selectExpr("*", "string(NULL) AS _cdc_fault")
    if read.rows is not None:
        source = raw_log.as_logged(log, read, read.rows)
    good, bad = source.where("_cdc_fault IS NULL AND _cdc_op = 'I'"), source.where(quarantine.IS_BAD)
    with tasks.for_few_rows(log.lake, log.stored.total("records") + sum(report.rows for report in read.reports)):
        changes = _by_key(log, good, bad, left_out) if log.key else _by_count(log, good, left_out)
        # A bad row keeps its own place, by which quarantine knows it.
        line = f"{sum(report.rows for report in read.reports) + 1} + monotonically_increasing_id() AS _cdc_line"
        changes = changes.selectExpr("*", line, *raw_log.delivered(heading))
        changes = materialize(changes.unionByName(bad, allowMissingColumns=True))
        counts = changes.groupBy(sql.column(changes, "IF(_cdc_fault IS NULL, _cdc_op, '')")).count().collect()
    ops = {row[0]: row[1] for row in counts}
    return changes if ops else None, Counts(*(ops.get(op, 0) for op in "IUD"))


def as_documents(log: Log) -> dict[str, str]:
    """Return SQL for each JSON column in one spelling, where files may space it otherwise than a query."""
    plain = set(log.table_columns) - {*log.definition.privacy.mask, *log.key}
    names = (name for name in log.table.source_schema.json_columns if name in plain and not log.can.is_exact)
    texts = {name: sql.name(name) for name in names if pa.types.is_string(log.columns[name])}
    return {name: f"coalesce(to_json(try_parse_json({text})), {text})" for name, text in texts.items()}


def identity(log: Log) -> str:
    """Return SQL for a text that is the same for a row of the log and for that row as it is read from the source."""
    return multiset.identity(log, as_documents(log))


def _by_key(log: Log, good: DataFrame, bad: DataFrame, left_out: Collection[str]) -> DataFrame:
    key, name, row = list(map(sql.name, log.key)), log.table.name, identity(log.without(left_out))
    if not good.groupBy(*key).count().where("count > 1").isEmpty():
        raise ConfigError(f"{name}: the source has several rows with one ({', '.join(log.key)}). Correct `key`.")
    values = [sql.name(column) for column in log.table_columns if column not in log.key]
    held = versions.live_rows(log, versions.table_rows(log, log.rows())).selectExpr(*key, f"{row} AS _cdc_was")
    met = good.selectExpr(*key, *values, f"{row} AS _cdc_is").join(held, log.key, "full")
    met = met.where("NOT _cdc_is <=> _cdc_was").join(bad.selectExpr(*key), log.key, "anti")
    met = met.selectExpr(*key, *values, "IF(_cdc_is IS NULL, 'D', IF(_cdc_was IS NULL, 'I', 'U')) AS _cdc_op")
    kept = sql.text(json.dumps(sorted(left_out)) if left_out else None)
    return met.selectExpr("*", f"IF(_cdc_op = 'D', NULL, string({kept})) AS _cdc_unchanged")


def _by_count(log: Log, good: DataFrame, left_out: Collection[str]) -> DataFrame:
    """A row that was deleted more often than it was inserted needs that many more inserts."""
    columns, row = list(map(sql.name, log.table_columns)), f"{identity(log.without(left_out))} AS _cdc_row"
    judged = multiset.judged(log, log.rows())
    both = judged.where("_cdc_is_left").selectExpr(*columns, row, "'D' AS _cdc_op", f"{IS_MEND} AS _cdc_is_mend")
    both = both.union(good.selectExpr(*columns, row, "'I'", "true"))
    alike = "OVER (PARTITION BY _cdc_row ORDER BY _cdc_is_mend ROWS"  # a mend's row goes first, as it may lack values
    deletes, inserts = (f"count_if(_cdc_op = '{op}')" for op in "DI")
    so_far, of_all = f"{alike} UNBOUNDED PRECEDING)", f"{alike} BETWEEN UNBOUNDED PRECEDING AND UNBOUNDED FOLLOWING)"
    is_surplus = f"IF(_cdc_op = 'D', {deletes} {so_far} > {inserts} {of_all}, {inserts} {so_far} > {deletes} {of_all})"
    surplus = both.selectExpr(*columns, "_cdc_op", f"{is_surplus} AS _cdc_surplus").where("_cdc_surplus")
    return surplus.drop("_cdc_surplus").union(judged.where("_cdc_is_unmatched").selectExpr(*columns, "'I'"))
