"""The properties of Iceberg's catalog that a configuration stands for."""

from lakehouse.aws import clients
from lakehouse.config import Config
from lakehouse.config.base import with_environment
from lakehouse.iceberg.catalogs import sqlite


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
