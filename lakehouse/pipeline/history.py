"""Every version of a row, from the raw log: on demand, or kept as the type 2 table `<table>_history`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lakehouse.config import Table
from lakehouse.config.table import TIME_TYPES
from lakehouse.errors import ConfigError
from lakehouse.iceberg import ddl, sql, writes
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.pipeline import schema
from lakehouse.pipeline.merging import ordering, progress, versions
from lakehouse.sources import values
from lakehouse.sources.layout import Shape

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

VALIDITY = {"_cdc_valid_from": "timestamp", "_cdc_valid_to": "timestamp", "_cdc_is_current": "boolean"}


def key_literals(lake: Lake, shape: Shape, given: Sequence[str]) -> list[str]:
    """SQL for the values of a key that the user typed."""
    key = shape.table.key
    if len(given) != len(key):
        raise ConfigError(f"The key of {shape.table.name} is ({', '.join(key)}). Give --key once for each, in order.")
    literals = [
        values.parse(sql.text(text), shape.columns[c], careful=False) for c, text in zip(key, given, strict=True)
    ]
    absent = lake.spark.sql(f"SELECT {', '.join(f'{literal} IS NULL' for literal in literals)}").collect()[0]
    for column, text, is_null in zip(key, given, absent, strict=True):
        if is_null:
            raise ConfigError(f"`{text}` is not a {shape.columns[column]}, as the key column {column} is.")
    return literals


def one_key(lake: Lake, table: Table, literals: Sequence[str]) -> DataFrame:
    return lake.spark.sql(
        f"SELECT {', '.join(f'{v} AS {sql.name(c)}' for c, v in zip(table.key, literals, strict=True))}"
    )


def row_versions(lake: Lake, table: Table, key: Sequence[str]) -> DataFrame:
    """Each change that the log holds for one key, in order, and what became of it."""
    shape, done = schema.prepare(lake, table), progress.of(lake.table(table.name))
    changes = versions.versions(lake.read(table.raw_log), shape, one_key(lake, table, key_literals(lake, shape, key)))
    live = done.live.sql
    newest = f"count_if({live}) OVER ({ordering.by_key(table)} ROWS BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING) = 1"
    return changes.selectExpr(
        f"row_number() OVER ({ordering.by_key(table)}) AS _cdc_version",
        f"CASE WHEN _cdc_batch > {done.through} THEN 'pending' WHEN NOT {live} THEN 'undone' "
        f"WHEN {newest} THEN 'current' ELSE 'superseded' END AS _cdc_state",
        "_cdc_op",
        *map(sql.name, shape.table_columns),
        *("_cdc_file", "_cdc_line"),
    ).orderBy("_cdc_version")


def refresh(lake: Lake, table: Table) -> Snapshot | None:
    """Bring the type 2 table to the batches that the table stands for. None if it is there."""

    def attempt() -> Snapshot | None:
        shape = schema.prepare(lake, table)
        columns = {column: shape.columns[column] for column in shape.table_columns} | VALIDITY
        before = lake.find(table.history_table)
        dropped = [c for c in (before.columns if before else ()) if table.renamed.get(c, c) not in columns]
        properties = {"write.merge.mode": "merge-on-read"}
        stored = ddl.ensure(lake, ddl.Wanted(table.history_table, columns, None, properties, table.renamed, dropped))
        done, goal = progress.of(stored), progress.of(lake.table(table.name))
        if done == goal:
            return None
        log, facts = lake.read(table.raw_log), {"action": "history", "progress": goal}
        changed = (goal.live - done.live) | (done.live - goal.live)
        if not done.live or not log.where(f"{changed.sql} AND _cdc_op = 'T'").isEmpty():
            return writes.replace(lake, stored, _intervals(log.where(goal.live.sql), shape, None), facts)
        keys = versions.keys_changed_by(log, shape, changed)
        return writes.replace_keys(lake, stored, keys, _intervals(log.where(goal.live.sql), shape, keys), facts)

    snapshot = retrying(lake, table.history_table, attempt)[0]
    progress.remember(lake, lake.table(table.history_table))
    return snapshot


def is_fresh(lake: Lake, table: Table) -> bool:
    stored = lake.find(table.history_table)
    return stored is not None and progress.of(stored) == progress.of(lake.table(table.name))


def _intervals(log: DataFrame, shape: Shape, keys: DataFrame | None) -> DataFrame:
    table = shape.table
    own = [c for c in (table.source.timestamp_column, table.sequence_by) if c and shape.columns[c] in TIME_TYPES]
    flushed = "try_to_timestamp(regexp_extract(_cdc_file, '([0-9]{8}-[0-9]{6})[^/]*$'), 'yyyyMMdd-HHmmss')"
    clocks = ["_cdc_committed_at", *map(sql.name, own), flushed, "_cdc_ingested_at"]
    moment = f"coalesce({', '.join(f'CAST({clock} AS timestamp_ntz)' for clock in clocks)})"
    window = ordering.by_key(table)
    backwards = ordering.by_key(table, backwards=True)
    # No version starts after its successor, though a full load's time may say so.
    timed = versions.versions(log, shape, keys).selectExpr(
        "*", f"min({moment}) OVER ({backwards} ROWS UNBOUNDED PRECEDING) AS _cdc_valid_from"
    )
    closed = timed.selectExpr("*", f"lead(_cdc_valid_from) OVER ({window}) AS _cdc_valid_to")
    return closed.where(f"NOT {ordering.IS_DELETE}").selectExpr(
        *map(sql.name, shape.table_columns),
        "_cdc_valid_from",
        "_cdc_valid_to",
        "_cdc_valid_to IS NULL AS _cdc_is_current",
    )
