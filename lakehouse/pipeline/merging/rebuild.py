"""Write a table afresh from its raw log, without a join: the first load, a reload or a truncate."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lakehouse.iceberg import sql, writes
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.pipeline.merging import versions
from lakehouse.pipeline.merging.step import Step
from lakehouse.sources.layout import Shape

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def rebuild(lake: Lake, step: Step, branch: str | None) -> Snapshot:
    """A plain full load, of inserts with distinct keys, is not even sorted by key."""
    shape, base = step.shape, step.base
    log = lake.read(shape.table.raw_log).where(step.goal.live.sql)
    changes, keys = _count_changes_and_keys(log, shape)
    # Unlike `!=`, these comparisons are answered from the files' statistics.
    is_plain = changes == keys and log.where("_cdc_op < 'I' OR _cdc_op > 'I' OR _cdc_unchanged IS NOT NULL").isEmpty()
    rows = log if is_plain else versions.winners(log, shape).where("NOT _cdc_delete")
    counts = {
        "superseded": changes - keys,
        "upserts": keys,
        "replaced": lake.read(base.name, base.current_id).count() if base.total("records") else 0,
    }
    return writes.replace(lake, base, _as_table_rows(rows, shape, base), step.facts("load") | counts, branch=branch)


def _count_changes_and_keys(log: DataFrame, shape: Shape) -> tuple[int, int]:
    """A truncate has no key, and is not counted. Serial ids are counted as bits, 64 to an entry of the hash table."""
    first, *more = shape.table.key
    key = sql.names(shape.table.key)
    if more or shape.columns[first] not in ("int", "bigint"):
        counted = log.selectExpr(f"count({key})", f"count(DISTINCT {key})")
    else:
        bits = log.selectExpr(f"shiftright({key}, 6) AS word", f"shiftleft(1L, int({key} & 63)) AS bit")
        words = bits.groupBy("word").agg(
            sql.column(log, "count(bit) AS changes"), sql.column(log, "bit_or(bit) AS bits")
        )
        counted = words.selectExpr("sum(changes)", "sum(bit_count(bits))")
    changes, keys = counted.collect()[0]
    return changes or 0, keys or 0


def _as_table_rows(rows: DataFrame, shape: Shape, stored: StoredTable) -> DataFrame:
    """An adopted table may have columns that the source lacks."""
    ours = {column.lower() for column in shape.table_columns}
    return rows.selectExpr(
        *(f"{sql.name(c) if c.lower() in ours else 'NULL'} AS {sql.name(c)}" for c in stored.columns)
    )
