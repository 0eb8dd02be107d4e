"""Open a Spark session: on `spark.remote`, on the project's warm server, or in a JVM of our own."""

import logging
import os
import socket
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import urlsplit

from lakehouse.config import Config
from lakehouse.config.base import with_environment
from lakehouse.errors import LakehouseError
from lakehouse.iceberg import sql
from lakehouse.iceberg.spark import finalizers, server
from lakehouse.iceberg.spark.settings import session_settings

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

CONNECT_PORT = 15002


def open_session(config: Config, parent: "SparkSession | None" = None, is_tuned: bool = True) -> "SparkSession":
    """Return a new session on the project's catalog: beside `parent`, or wherever the configuration says."""
    remote = os.environ.get("LAKEHOUSE_SPARK_REMOTE") or with_environment(config.spark.get("spark.remote", ""))
    if parent is not None:
        session = cast(Any, parent).cloneSession() if sql.is_remote(parent) else parent.newSession()
    elif remote := remote or server.address(config) or "":
        session = _connect(remote)
    else:
        session = own_session(config)
    configure(session, session_settings(config, is_tuned))
    return session


def configure(session: "SparkSession", settings: dict[str, str]) -> None:
    if sql.is_remote(session):
        finalizers.defer()
    for key, value in settings.items():
        # Static settings belong to whoever started the JVM.
        if key.startswith(("spark.sql.catalog.", "spark.sql.iceberg.")) or session.conf.isModifiable(key):
            session.conf.set(key, value)


def own_session(config: Config) -> "SparkSession":
    from lakehouse.iceberg.spark import jvm

    _quieten()
    return jvm.new_session(config)


def _quieten() -> None:
    """Stop PySpark from printing the errors that we handle. Called only where we start Spark or connect to it."""
    from pyspark.logger import PySparkLogger

    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):
        PySparkLogger.getLogger(name).setLevel(logging.CRITICAL)


def _connect(remote: str) -> "SparkSession":
    from pyspark.sql.connect.client.retries import DefaultPolicy
    from pyspark.sql.connect.session import SparkSession as RemoteSession

    url = urlsplit(remote)
    try:  # left alone, the client retries for ten minutes
        socket.create_connection((url.hostname, url.port or CONNECT_PORT), timeout=10).close()
    except OSError as error:
        raise LakehouseError(
            f"No Spark Connect server answers at {url.netloc} ({error}). Start it, or remove `spark.remote`."
        ) from None
    _quieten()
    session = RemoteSession.builder.remote(remote).create()
    session.client.set_retry_policies([DefaultPolicy(max_retries=5, max_backoff=2000)])
    finalizers.release_at_exit(session)
    return cast("SparkSession", session)
