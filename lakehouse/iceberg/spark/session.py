"""Open a Spark session: on `spark.remote`, on the project's warm server, or in a JVM of our own."""

import logging
import os
import socket
import threading
import warnings
from typing import TYPE_CHECKING, cast
from urllib.parse import urlsplit

from lakehouse.config import Config
from lakehouse.config.base import with_environment
from lakehouse.errors import LakehouseError
from lakehouse.iceberg import sql
from lakehouse.iceberg.spark import finalizers, server
from lakehouse.iceberg.spark.settings import launch_settings, session_settings

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

CONNECT_PORT = 15002
_local = threading.local()


def open_session(config: Config) -> "SparkSession":
    """One session per thread and configuration, because snapshot properties are set on the whole session."""
    remote = os.environ.get("LAKEHOUSE_SPARK_REMOTE") or with_environment(config.spark.get("spark.remote", ""))
    remote = remote or server.address(config) or ""
    settings = session_settings(config)
    sessions: dict[object, SparkSession] = vars(_local).setdefault("sessions", {})
    key = (remote, *sorted(settings.items()))
    if key not in sessions:
        warnings.filterwarnings("ignore", "PySpark does not yet fully support pandas")
        session = _connect(remote) if remote else own_session(config)
        configure(session, settings)
        sessions[key] = session
    return sessions[key]


def configure(session: "SparkSession", settings: dict[str, str]) -> None:
    if sql.is_remote(session):
        finalizers.defer()
    for key, value in settings.items():
        # Static settings belong to whoever started the JVM.
        if key.startswith(("fs.", "spark.sql.catalog.", "spark.sql.iceberg.")) or session.conf.isModifiable(key):
            session.conf.set(key, value)
    from pyspark.logger import PySparkLogger

    for name in ("SQLQueryContextLogger", "DataFrameQueryContextLogger"):  # they print errors that we handle
        PySparkLogger.getLogger(name).setLevel(logging.CRITICAL)


def own_session(config: Config) -> "SparkSession":
    from lakehouse.iceberg.spark import jvm

    return jvm.new_session({} if jvm.is_running() else launch_settings(config), config.state_folder / "spark.log")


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
    session = RemoteSession.builder.remote(remote).create()
    session.client.set_retry_policies([DefaultPolicy(max_retries=5, max_backoff=2000)])
    finalizers.release_at_exit(session)
    return cast("SparkSession", session)
