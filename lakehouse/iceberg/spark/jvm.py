"""Start this process's one JVM. No other module touches it."""

import logging
import os
import threading
from pathlib import Path
from typing import Any

from pyspark import SparkConf, SparkContext
from pyspark.errors import PySparkRuntimeError
from pyspark.java_gateway import launch_gateway
from pyspark.sql import SparkSession

from lakehouse.errors import LakehouseError
from lakehouse.iceberg.spark.java import find_java

logger = logging.getLogger(__name__)
MAX_LOG_BYTES = 10 * 2**20
AT_LAUNCH = ("spark.driver.", "spark.jars", "spark.master", "spark.hadoop.fs.file.")
_starting = threading.Lock()


def is_running() -> bool:
    return SparkContext._active_spark_context is not None


def new_session(settings: dict[str, str], log: Path) -> SparkSession:
    """A session with settings of its own. The JVM watches our end of its input, so it never outlives us."""
    with _starting:
        if not is_running():
            _launch(settings, log)
        session = SparkSession(SparkContext.getOrCreate()).newSession()
    if "Iceberg" not in (session.conf.get("spark.sql.extensions", "") or ""):
        raise LakehouseError(
            "Spark was started without Iceberg. Call lakehouse.spark_session() before other Spark code."
        )
    return session


def _launch(settings: dict[str, str], log: Path) -> None:
    find_java()
    logger.info("Starting Spark")
    if settings.get("spark.driver.bindAddress") == "127.0.0.1":
        os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    # Launch settings show in the process list. The rest, which may hold secrets, are handed over in memory.
    at_launch = SparkConf(loadDefaults=False).setAll(
        [(key, value) for key, value in settings.items() if key.startswith(AT_LAUNCH)]
    )
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("w" if log.exists() and log.stat().st_size > MAX_LOG_BYTES else "a") as output:
        try:
            gateway = launch_gateway(at_launch, {"stdout": output, "stderr": output})
        except PySparkRuntimeError:
            raise LakehouseError(f"Spark did not start. Check the `spark` settings; its log is {log}.") from None
    context: Any = SparkContext(conf=SparkConf(loadDefaults=False).setAll(list(settings.items())), gateway=gateway)
    # Hadoop would put a checksum file beside each local file, which no other reader knows. No setting stops that.
    local_files = gateway.jvm.org.apache.hadoop.fs.FileSystem.getLocal(context._jsc.hadoopConfiguration())
    local_files.setWriteChecksum(False)
    local_files.setVerifyChecksum(False)
