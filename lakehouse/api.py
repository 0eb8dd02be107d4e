"""The library calls that need no Dagster."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from lakehouse.config import load_config
from lakehouse.iceberg.lake import Lake
from lakehouse.pipeline import streaming

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.streaming.query import StreamingQuery


def spark_session(config: str | Path | None = None) -> SparkSession:
    """A session on the project's catalog, in which tables go by their plain names."""
    return Lake(load_config(config)).spark


def stream_changes(
    changes: DataFrame,
    table: str,
    *,
    checkpoint: str,
    offset: str | None = None,
    trigger_seconds: float = streaming.TRIGGER_SECONDS,
    config: str | Path | None = None,
) -> StreamingQuery:
    """Merge a streaming DataFrame into a table, and keep its reports fresh.

    `changes` has the table's columns and, unless every row is an upsert, an `op` column. `offset` names a column that
    rises with each change to a key, such as Kafka's offset. With it, losing the checkpoint repeats nothing.
    """
    loaded = load_config(config)
    return streaming.stream_changes(loaded, loaded.table(table), changes, checkpoint, offset, trigger_seconds)
