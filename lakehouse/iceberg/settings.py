"""The Spark settings that a configuration stands for."""

import os
import re
from pathlib import Path

from lakehouse.aws import clients
from lakehouse.config import Config
from lakehouse.config.base import ENVIRONMENT_REFERENCE, with_environment
from lakehouse.iceberg import jars, sqlite

ONE_TERABYTE = str(2**40)

# Results depend on these, so the configuration cannot override them.
REQUIRED = {
    "spark.sql.session.timeZone": "UTC",
    "spark.sql.ansi.enabled": "true",
    "spark.sql.caseSensitive": "false",
    "spark.sql.variable.substitute": "false",
    "spark.sql.legacy.javaCharsets": "true",
    "spark.sql.legacy.codingErrorAction": "true",  # undecodable bytes become U+FFFD, which the readers look for
    "spark.sql.legacy.parquet.nanosAsLong": "true",
    "spark.sql.mapKeyDedupPolicy": "LAST_WIN",
    "spark.sql.files.ignoreCorruptFiles": "false",
    "spark.sql.files.ignoreMissingFiles": "false",
    # Each landed file is one whole task, so a row's place in its task is its line number.
    "spark.sql.files.maxPartitionBytes": ONE_TERABYTE,
    "spark.sql.files.openCostInBytes": ONE_TERABYTE,
}
LOCAL = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.hadoop.fs.file.impl": "com.globalmentor.apache.hadoop.fs.BareLocalFileSystem",
}
JAVA_OPTIONS = [
    "-Duser.timezone=UTC",
    "-Xss16m",
    "-XX:+UseParallelGC",
    "-XX:InitialRAMPercentage=100",  # start at the full heap, which spares a run the collections that grow it
    "-XX:+UseTransparentHugePages",
    # Left alone, the optimizing compiler spends a core on Spark's planner for minutes. This keeps it to row loops.
    "-XX:Tier4InvocationThreshold=100000",
    "-XX:Tier4MinInvocationThreshold=12000",
    "-XX:Tier4CompileThreshold=300000",
    "-XX:Tier4BackEdgeThreshold=200000",
]
TUNING = {
    # A small batch is slow by its number of files and not its bytes, so every core should write some.
    "spark.sql.adaptive.coalescePartitions.minPartitionSize": "8k",
    "spark.sql.constraintPropagation.enabled": "false",
    "spark.sql.ui.explainMode": "simple",
    "spark.sql.maxPlanStringLength": "4096",
    "spark.sql.sources.parallelPartitionDiscovery.threshold": "256",
}


def is_local(config: Config) -> bool:
    return config.spark.get("spark.master", "local").startswith("local") and "spark.remote" not in config.spark


def launch_settings(config: Config) -> dict[str, str]:
    """What must be known before the JVM starts."""
    paths = [str(jar) for jar in jars.resolve(jars.coordinates(config))]
    log4j = Path(__file__).with_name("log4j2.properties").as_uri()
    own = {key: with_environment(value) for key, value in config.spark.items() if key != "spark.remote"}
    secret_keys = [
        re.escape(key)
        for key, value in (config.spark | config.catalog.properties | {"uri": config.catalog.uri or ""}).items()
        if ENVIRONMENT_REFERENCE.search(value)
    ]
    settings = {
        "spark.app.name": "lakehouse",
        "spark.driver.memory": "2g",
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.python.sql.dataFrameDebugging.enabled": "false",
        # One class loader for all sessions, so that they share generated code.
        "spark.sql.artifact.isolation.enabled": "false",
        "spark.sql.codegen.cache.maxEntries": "1000",
        "spark.sql.catalogImplementation": "in-memory",
        "spark.sql.warehouse.dir": str(config.state_folder / "spark-warehouse"),
        "spark.redaction.regex": "|".join(["(?i)secret|password|token|access[.-]?key|credential", *secret_keys]),
        **(LOCAL if is_local(config) else {}),
        **own,
    }
    additions = {
        "spark.sql.extensions": (",", ["org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions"]),
        "spark.driver.extraClassPath": (os.pathsep, paths),
        "spark.jars": (",", [] if is_local(config) else paths),
        "spark.driver.defaultJavaOptions": (
            " ",
            [*JAVA_OPTIONS, f"-Dlog4j2.configurationFile={log4j}"],
        ),
    }
    for key, (separator, values) in additions.items():
        if joined := separator.join(filter(None, [*values, own.get(key)])):
            settings[key] = joined
    return settings


def session_settings(config: Config) -> dict[str, str]:
    """What each session needs, in a JVM of our own and over Spark Connect alike."""
    prefix = f"spark.sql.catalog.{config.catalog.name}"
    local = {"spark.sql.shuffle.partitions": str(max(2, os.cpu_count() or 1))} if is_local(config) else {}
    return {
        **TUNING,
        **local,
        **(_s3a_settings(config) if config.uses_aws else {}),
        prefix: "org.apache.iceberg.spark.SparkCatalog",
        **{f"{prefix}.{key}": value for key, value in catalog_properties(config).items()},
        "spark.sql.defaultCatalog": config.catalog.name,
        **{key: with_environment(value) for key, value in config.spark.items() if key.startswith("spark.sql.")},
        **REQUIRED,
    }


def catalog_properties(config: Config) -> dict[str, str]:
    catalog = config.catalog
    properties = {"warehouse": config.warehouse, "cache-enabled": "false", "default-namespace": config.namespace}
    if catalog.type != "custom":
        properties["type"] = "jdbc" if catalog.type == "sqlite" else catalog.type
    if catalog.uri:
        properties["uri"] = catalog.uri
    if catalog.type in ("sqlite", "jdbc"):
        properties["jdbc.schema-version"] = "V1"
    if catalog.type == "sqlite":
        file = sqlite.catalog_file(config)
        properties["uri"] = f"jdbc:sqlite:{file.as_uri()}"
        properties["file-id"] = str(file.stat().st_ino)  # so that no connection is kept to a warehouse that was deleted
        properties |= {"jdbc.init-catalog-tables": "false", "jdbc.busy_timeout": str(sqlite.BUSY_SECONDS * 1000)}
    if catalog.lock_table:
        properties["lock-impl"] = "org.apache.iceberg.aws.dynamodb.DynamoDbLockManager"
        properties["lock.table"] = catalog.lock_table
    if config.uses_aws:
        properties["client.region"] = clients.region(config)
        endpoints = {service: clients.endpoint(config, service) for service in ("s3", "glue", "dynamodb")}
        properties |= {f"{service}.endpoint": url for service, url in endpoints.items() if url}
        if endpoints["s3"]:
            properties["s3.path-style-access"] = "true"
    if config.warehouse.startswith("s3://"):
        properties["io-impl"] = "org.apache.iceberg.aws.s3.S3FileIO"
    else:
        properties["io-impl"] = "org.apache.iceberg.hadoop.HadoopFileIO"
    return {key: with_environment(value) for key, value in (properties | catalog.properties).items()}


def _s3a_settings(config: Config) -> dict[str, str]:
    """Spark reads landed files through Hadoop's S3A, which has settings of its own."""
    settings = {
        "fs.s3a.aws.credentials.provider": "software.amazon.awssdk.auth.credentials.DefaultCredentialsProvider",
        "fs.s3a.endpoint.region": clients.region(config),
    }
    if url := clients.endpoint(config, "s3"):
        settings |= {"fs.s3a.endpoint": url, "fs.s3a.path.style.access": "true"}
    return settings
