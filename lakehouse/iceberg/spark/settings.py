"""The Spark settings that a configuration stands for."""

import os
import re
from pathlib import Path

from lakehouse.config import Config
from lakehouse.config.base import ENVIRONMENT_REFERENCE, with_environment
from lakehouse.iceberg.catalogs.properties import catalog_properties
from lakehouse.iceberg.spark import jars

CORES = max(2, os.cpu_count() or 1)
DRIVER_MEMORY = "2g"

# Results depend on these, so the configuration cannot override them.
REQUIRED = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.ansi.enabled": "true",
    "spark.sql.caseSensitive": "false",
    "spark.sql.variable.substitute": "false",
}
LOCAL = {
    # Iceberg sleeps for 10 ms whenever it loads a file's deletes. Spare slots let another task use the core meanwhile.
    # Of a larger machine, a container may have only a share, which Java knows.
    "spark.master": f"local[{CORES + 2}]" if CORES <= 4 else "local[*]",
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.hadoop.fs.file.impl": "com.globalmentor.apache.hadoop.fs.BareLocalFileSystem",
}
JAVA_OPTIONS = [
    "-Duser.timezone=UTC",
    "-Xss16m",
    "-XX:ReservedCodeCacheSize=512m",  # Spark compiles each new query, and a full cache stops the compiler
    "-XX:InitialRAMPercentage=100",  # start at the full heap, which spares a run the collections that grow it
    "-XX:+UseTransparentHugePages",
    # Four times the defaults, with which the optimizing compiler spends a core on Spark's planner for minutes.
    "-XX:Tier4InvocationThreshold=20000",
    "-XX:Tier4MinInvocationThreshold=2400",
    "-XX:Tier4CompileThreshold=60000",
]
TUNING = {
    # A small batch is slow by its number of files and not its bytes, so every core should write some.
    "spark.sql.adaptive.coalescePartitions.minPartitionSize": "8k",
    "spark.sql.constraintPropagation.enabled": "false",
    "spark.sql.ui.explainMode": "simple",
    "spark.sql.maxPlanStringLength": "4096",
}
LOCAL_TUNING = {
    # Enough to share a few uneven partitions out among the cores. Spark's 200 would slow each small batch.
    "spark.sql.shuffle.partitions": str(8 * CORES),
    # With one split for each core, the first is filled to 128 MB and the other cores wait for it.
    "spark.sql.iceberg.read.adaptive-split-size.parallelism": str(2 * CORES),
}


def redaction(config: Config) -> str:
    """Return the pattern of the settings that Spark must not show: the usual ones, and all from the environment."""
    secret_keys = [
        re.escape(key)
        for key, value in (config.spark | config.catalog.properties | {"uri": config.catalog.uri or ""}).items()
        if ENVIRONMENT_REFERENCE.search(value)
    ]
    return "|".join(["(?i)secret|password|token|access[.-]?key|credential", *secret_keys])


def launch_settings(config: Config) -> dict[str, str]:
    """What must be known before the JVM starts."""
    paths = [str(jar) for jar in jars.resolve(jars.coordinates(config))]
    log4j = Path(__file__).with_name("log4j2.properties").as_uri()
    own = {key: with_environment(value) for key, value in config.spark.items() if key != "spark.remote"}
    settings = {
        "spark.app.name": "lakehouse",
        "spark.driver.memory": DRIVER_MEMORY,
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.python.sql.dataFrameDebugging.enabled": "false",
        # One class loader for all sessions, so that they share generated code.
        "spark.sql.artifact.isolation.enabled": "false",
        "spark.sql.codegen.cache.maxEntries": "1000",
        "spark.sql.catalogImplementation": "in-memory",
        "spark.sql.warehouse.dir": str(config.state_folder / "spark-warehouse"),
        "spark.redaction.regex": redaction(config),
        **(LOCAL if config.spark_is_local else {}),
        **own,
    }
    # Java refuses to start with two collectors.
    collector = "" if re.search(r"-XX:\+Use\w+GC\b", " ".join(own.values())) else "-XX:+UseParallelGC"
    additions = {
        "spark.sql.extensions": (",", ["org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions"]),
        "spark.driver.extraClassPath": (os.pathsep, paths),
        "spark.jars": (",", [] if config.spark_is_local else paths),
        "spark.driver.defaultJavaOptions": (
            " ",
            [*JAVA_OPTIONS, collector, f"-Dlog4j2.configurationFile={log4j}"],
        ),
    }
    for key, (separator, values) in additions.items():
        if joined := separator.join(filter(None, [*values, own.get(key)])):
            settings[key] = joined
    return settings


def tuning(config: Config) -> dict[str, str]:
    """Return the settings that make our own queries quick."""
    return TUNING | (LOCAL_TUNING if config.spark_is_local else {})


def session_settings(config: Config, is_tuned: bool = True) -> dict[str, str]:
    """Return what a session needs, in a JVM and over Spark Connect alike. Users' own queries are not tuned."""
    prefix = f"spark.sql.catalog.{config.catalog.name}"
    return {
        **(tuning(config) if is_tuned else {}),
        prefix: "org.apache.iceberg.spark.SparkCatalog",
        **{f"{prefix}.{key}": value for key, value in catalog_properties(config).items()},
        "spark.sql.defaultCatalog": config.catalog.name,
        **{key: with_environment(value) for key, value in config.spark.items() if key.startswith("spark.sql.")},
        **REQUIRED,
    }
