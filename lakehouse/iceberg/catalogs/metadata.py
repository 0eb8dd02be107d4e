"""Read table metadata without Spark, through PyIceberg. All writes go through Spark."""

from functools import cache, lru_cache
from urllib.parse import parse_qsl, urlsplit

from pyiceberg.catalog import Catalog, load_catalog
from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError
from pyiceberg.io import ARROW_FILE_IO, FSSPEC_FILE_IO, PY_IO_IMPL
from pyiceberg.table import StaticTable
from pyiceberg.table import Table as IcebergTable

from lakehouse.aws import clients
from lakehouse.config import Config
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.catalogs import sqlite
from lakehouse.iceberg.catalogs.properties import catalog_properties

Properties = frozenset[tuple[str, str]]


def reads_without_spark(config: Config) -> bool:
    if config.catalog.type == "jdbc":
        return catalog_properties(config)["uri"].startswith("jdbc:postgresql:")
    return config.catalog.type in ("sqlite", "glue", "rest")


def file_properties(config: Config) -> dict[str, str]:
    """How PyIceberg reaches the warehouse's files."""
    properties = {key: value for key, value in catalog_properties(config).items() if key.startswith(("s3.", "client."))}
    if config.uses_aws:
        properties["s3.region"] = clients.region(config)
    # PyArrow's brings pandas along, which would double the time of a command that only reads local metadata.
    file_io = ARROW_FILE_IO if config.uses_aws or config.catalog.type != "sqlite" else FSSPEC_FILE_IO
    return properties | {PY_IO_IMPL: file_io}


def load_table(config: Config, name: str) -> IcebergTable | None:
    if config.catalog.type == "sqlite":
        location = sqlite.metadata_location(config, name)
        return from_metadata(config, location) if location else None
    java = catalog_properties(config)
    properties = file_properties(config) | {"warehouse": java["warehouse"]}
    if config.catalog.type == "jdbc":
        properties |= {"type": "sql", "uri": _postgres_uri(java), "pool_pre_ping": "true"}
        properties["init_catalog_tables"] = "false"
    else:
        properties = {key: value for key, value in java.items() if not key.endswith("-impl")} | properties
    try:
        return _catalog(config.catalog.name, frozenset(properties.items())).load_table((config.namespace, name))
    except (NoSuchTableError, NoSuchNamespaceError):
        return None
    except ImportError as error:
        raise LakehouseError(f"The catalog needs {error.name}. Install this package's `postgres` extra.") from None
    except Exception as error:
        if 'relation "iceberg_tables" does not exist' in str(error):  # Spark creates it on first use
            return None
        raise


def from_metadata(config: Config, location: str) -> IcebergTable:
    return _parsed(location, frozenset(file_properties(config).items()))


@lru_cache(maxsize=32)
def _parsed(location: str, properties: Properties) -> IcebergTable:
    """A metadata file never changes, and a sync looks at each several times."""
    return StaticTable.from_metadata(location, dict(properties))


@cache
def _catalog(name: str, properties: Properties) -> Catalog:
    return load_catalog(name, **dict(properties))


def _postgres_uri(java: dict[str, str]) -> str:
    from sqlalchemy import URL

    url = urlsplit(java["uri"].removeprefix("jdbc:"))
    options = dict(parse_qsl(url.query)) | {key[5:]: value for key, value in java.items() if key.startswith("jdbc.")}
    query = {key: value for key, value in options.items() if key in ("sslmode", "sslrootcert", "sslcert", "sslkey")}
    if "currentSchema" in options:
        query["options"] = f"-csearch_path={options['currentSchema']}"
    login = options.get("user"), options.get("password")
    uri = URL.create("postgresql+psycopg2", *login, url.hostname, url.port, url.path[1:], query)
    return uri.render_as_string(hide_password=False)
