"""The library calls that need no Dagster."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from lakehouse.config import Config, load_config
from lakehouse.config.base import suggest
from lakehouse.derived import feed
from lakehouse.errors import ConfigError
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.spark.session import open_session
from lakehouse.operations import streaming, time_travel
from lakehouse.operations.alerts import Alerter
from lakehouse.pipeline import sync as steps
from lakehouse.pipeline.results import SyncResult
from lakehouse.sources.lookup import Sources

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession
    from pyspark.sql.streaming.query import StreamingQuery


def sync(
    config: str | Path | Config | None = None,
    tables: str | Sequence[str] | None = None,
    spark: SparkSession | None = None,
) -> SyncResult:
    """Take new files, merge them, check the tables and refresh the reports. Returns what happened to each table.

    One table's trouble stops no other, and is in its result. `tables` names tables or databases, by default all.
    `spark` is a session to work beside, which is left as it is. Raises ConfigError for a name that is unknown, and
    for a Spark that lacks something.
    """
    names, loaded = [tables] if isinstance(tables, str) else tables or (), _loaded(config)
    with Alerter(loaded, "lakehouse.sync", tables=names) as alerter, Lake(loaded, spark) as lake:
        if spark is not None:
            lake.adopt(open_session(loaded, spark))  # now, so that it is checked before anything is written
        results = list(alerter.watching(steps.sync(Sources(lake), names)))
    tables_only = {result.name: result for result in results if result.kind == "table"}
    return SyncResult(tables_only, {result.name: result for result in results if result.kind != "table"})


def changes(
    table: str,
    since: str | int,
    until: str | int | None = None,
    *,
    config: str | Path | Config | None = None,
    spark: SparkSession | None = None,
) -> DataFrame:
    """Return the net changes of a table or a report, with `_change_type`, in no order.

    `since` and `until` are each a snapshot id, a tag, a time, `cut:N`, `cut:latest` or `empty`. `until` is now by
    default. `spark` is a session to work beside. Raises ConfigError for a reference that is unknown or has expired.
    """
    sources = Sources(Lake(_loaded(config), spark).opening_older_formats())
    return feed.changes(sources.lake, *time_travel.span(sources, table, since, until))


def spark_session(config: str | Path | Config | None = None, *, kafka: bool = False) -> SparkSession:
    """Return a session on the project's catalog, in which tables go by their plain names.

    With `kafka` it has Spark's Kafka connector, which is downloaded once.
    """
    session = Lake(_loaded(config)).session_for_users()
    if kafka:
        streaming.add_kafka_connector(session)
    return session


def sql(query: str, cut: str | int | None = None, config: str | Path | Config | None = None) -> DataFrame:
    """Return a query's rows. With `cut`, each database's tables are read as they are in that cut.

    `cut` is "latest", a cut's number or a time. Raises ConfigError if there is no such cut.
    """
    if cut is None:
        return spark_session(config).sql(query)
    return time_travel.query_at_cut(Sources(Lake(_loaded(config))), query, cut)[0]


def stream_changes(
    changes: DataFrame,
    table: str,
    *,
    checkpoint: str,
    offset: str | None = None,
    trigger_seconds: float = 20,
    config: str | Path | Config | None = None,
) -> StreamingQuery:
    """Merge a streaming DataFrame into a table, and keep its reports fresh.

    `changes` is either Kafka's records of Debezium events, as Spark's source gives them, or it has the table's columns
    and, unless every row is an upsert, an `op` column. For the latter, `offset` names a column that rises with each
    change to a key. With Kafka's records or with `offset`, losing the checkpoint repeats nothing.
    """
    loaded = _loaded(config)
    if table not in loaded.tables:
        raise ConfigError(f"`{table}` is not a table in {loaded.file.name}. {suggest(table, loaded.tables)}")
    return streaming.stream_changes(loaded, loaded.tables[table], changes, checkpoint, offset, trigger_seconds)


def _loaded(config: str | Path | Config | None) -> Config:
    return config if isinstance(config, Config) else load_config(config)
