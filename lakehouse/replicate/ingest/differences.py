"""The changes that take a table from what its raw log adds up to, to the rows that were just read from its source."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lakehouse.errors import ConfigError
from lakehouse.formats.read_tasks import Heading
from lakehouse.iceberg import sql, tasks
from lakehouse.iceberg.spark.connect import materialize
from lakehouse.model import Batches
from lakehouse.replicate.ingest import quarantine, raw_log
from lakehouse.replicate.ingest.reading import Changes
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order import multiset, versions
from lakehouse.replicate.state.ledgers import Ledger
from lakehouse.replicate.state.table_progress import Counts

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def between(log: Log, ledger: Ledger, read: Changes, heading: Heading) -> tuple[DataFrame | None, Counts]:
    """Return them as one delivery, with the bad rows that were read, or None if nothing differs. Also count them.

    They go by all that the source has sent, so a rollback or a discard is not undone. An erased key stays erased.
    """
    log = log.limited_to(Batches.between(max(1, ledger.generation), ledger.last_batch))
    source = log.rows().limit(0).selectExpr("*", "string(NULL) AS _cdc_fault")
    if read.rows is not None:
        source = raw_log.as_logged(log, read, read.rows)
    good, bad = source.where("_cdc_fault IS NULL AND _cdc_op = 'I'"), source.where(quarantine.IS_BAD)
    with tasks.for_few_rows(log.lake, log.stored.total("records") + sum(report.rows for report in read.reports)):
        changes = _by_key(log, good, bad) if log.key else _by_count(log, good)
        # A bad row keeps its own place, by which quarantine knows it.
        line = f"{sum(report.rows for report in read.reports) + 1} + monotonically_increasing_id() AS _cdc_line"
        changes = changes.selectExpr("*", line, *raw_log.delivered(heading))
        changes = materialize(changes.unionByName(bad, allowMissingColumns=True))
        counts = changes.groupBy(sql.column(changes, "IF(_cdc_fault IS NULL, _cdc_op, '')")).count().collect()
    ops = {row[0]: row[1] for row in counts}
    return changes if ops else None, Counts(*(ops.get(op, 0) for op in "IUD"))


def _by_key(log: Log, good: DataFrame, bad: DataFrame) -> DataFrame:
    key, name = list(map(sql.name, log.key)), log.table.name
    if not good.groupBy(*key).count().where("count > 1").isEmpty():
        raise ConfigError(f"{name}: the source has several rows with one ({', '.join(log.key)}). Correct `key`.")
    values = [sql.name(column) for column in log.table_columns if column not in log.key]
    held = versions.live_rows(log, versions.table_rows(log, log.rows()))
    held = held.selectExpr(*key, f"{multiset.identity(log)} AS _cdc_was")
    met = good.selectExpr(*key, *values, f"{multiset.identity(log)} AS _cdc_is").join(held, log.key, "full")
    met = met.where("NOT _cdc_is <=> _cdc_was").join(bad.selectExpr(*key), log.key, "anti")
    return met.selectExpr(*key, *values, "IF(_cdc_is IS NULL, 'D', IF(_cdc_was IS NULL, 'I', 'U')) AS _cdc_op")


def _by_count(log: Log, good: DataFrame) -> DataFrame:
    """A row that was deleted more often than it was inserted needs that many more inserts."""
    row = f"struct({sql.names(log.table_columns)}) AS _cdc_row"
    held = multiset.judged(log, log.rows()).selectExpr("_cdc_identity", row, "IF(_cdc_op = 'D', 1, -1) AS _cdc_lacks")
    both = held.union(good.selectExpr(multiset.identity(log), row, "1"))
    sums = (sql.column(both, one) for one in ("first(_cdc_row) AS _cdc_row", "sum(_cdc_lacks) AS _cdc_lacks"))
    lacking = both.groupBy("_cdc_identity").agg(*sums).where("_cdc_lacks != 0")
    each = lacking.selectExpr("*", "explode(sequence(1, abs(_cdc_lacks))) AS _cdc_copy")
    return each.selectExpr("_cdc_row.*", "IF(_cdc_lacks > 0, 'I', 'D') AS _cdc_op")
