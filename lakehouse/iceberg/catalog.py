"""Read table metadata without Spark, through PyIceberg. All writes go through Spark."""

from functools import cache
from urllib.parse import parse_qsl, urlsplit

from pyiceberg.catalog import Catalog, load_catalog

from lakehouse.aws import clients
from lakehouse.config import Config
from lakehouse.errors import LakehouseError
from lakehouse.iceberg import sqlite
from lakehouse.iceberg.settings import catalog_properties


def reads_without_spark(config: Config) -> bool:
    if config.catalog.type == "jdbc":
        return catalog_properties(config)["uri"].startswith("jdbc:postgresql:")
    return config.catalog.type in ("sqlite", "glue", "rest")


def file_properties(config: Config) -> dict[str, str]:
    """How PyIceberg reaches the warehouse's files."""
    properties = {key: value for key, value in catalog_properties(config).items() if key.startswith(("s3.", "client."))}
    if config.uses_aws:
        properties["s3.region"] = clients.region(config)
    return properties | {"py-io-impl": "pyiceberg.io.pyarrow.PyArrowFileIO"}


def open_catalog(config: Config) -> Catalog:
    java = catalog_properties(config)
    properties = file_properties(config) | {"warehouse": java["warehouse"]}
    match config.catalog.type:
        case "sqlite":
            uri = f"sqlite:///file:{sqlite.catalog_file(config).as_uri()[7:]}?uri=true&timeout={sqlite.BUSY_SECONDS}"
            properties |= {"type": "sql", "uri": uri.replace("%", "%25"), "init_catalog_tables": "false"}
            properties["file-id"] = java["file-id"]
        case "jdbc":
            properties |= {"type": "sql", "uri": _postgres_uri(java), "pool_pre_ping": "true"}
            properties["init_catalog_tables"] = "false"
        case _:
            properties = {key: value for key, value in java.items() if not key.endswith("-impl")} | properties
    try:
        return _load(config.catalog.name, tuple(sorted(properties.items())))
    except ImportError as error:
        raise LakehouseError(f"The catalog needs {error.name}. Install this package's `postgres` extra.") from None


@cache
def _load(name: str, properties: tuple[tuple[str, str], ...]) -> Catalog:
    return load_catalog(name, **dict(properties))


def _postgres_uri(java: dict[str, str]) -> str:
    from sqlalchemy import URL

    url = urlsplit(java["uri"].removeprefix("jdbc:"))
    options = dict(parse_qsl(url.query)) | {key[5:]: value for key, value in java.items() if key.startswith("jdbc.")}
    query = {key: value for key, value in options.items() if key in ("sslmode", "sslrootcert", "sslcert", "sslkey")}
    if "currentSchema" in options:
        query["options"] = f"-csearch_path={options['currentSchema']}"
    login = options.get("user"), options.get("password")
    return URL.create("postgresql+psycopg2", *login, url.hostname, url.port, url.path[1:], query).render_as_string(
        False
    )
