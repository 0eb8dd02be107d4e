"""Read table metadata without Spark, through PyIceberg. All writes go through Spark."""

from functools import cached_property, lru_cache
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

KEPT_FILES = 64
NO_CATALOG_YET = 'relation "iceberg_tables" does not exist'  # Spark creates it on first use


class Metadata:
    def __init__(self, config: Config) -> None:
        self._config = config
        # Iceberg never changes a file, and a sync looks at each several times.
        self.at = lru_cache(KEPT_FILES)(self._parse)

    @cached_property
    def is_readable(self) -> bool:
        """Whether this catalog can be read without Spark."""
        if self._config.catalog.type == "jdbc":
            return catalog_properties(self._config)["uri"].startswith("jdbc:postgresql:")
        return self._config.catalog.type in ("sqlite", "glue", "rest")

    def load(self, namespace: str, name: str) -> IcebergTable | None:
        if self._config.catalog.type == "sqlite":
            location = sqlite.metadata_location(self._config, namespace, name)
            return self.at(location) if location else None
        try:
            return self._catalog.load_table((namespace, name))
        except (NoSuchTableError, NoSuchNamespaceError):
            return None
        except Exception as error:
            if NO_CATALOG_YET in str(error):
                return None
            raise

    def tables_in(self, prefix: str) -> list[str]:
        """Return the full names of the tables in each namespace that starts with `prefix`."""
        if self._config.catalog.type == "sqlite":
            return [name for name in sqlite.table_names(self._config) if name.startswith(prefix)]
        try:
            namespaces = [space for space in self._catalog.list_namespaces() if space[0].startswith(prefix)]
        except Exception as error:
            if NO_CATALOG_YET in str(error):
                return []
            raise
        return [".".join(table) for namespace in namespaces for table in self._catalog.list_tables(namespace)]

    def _parse(self, location: str) -> IcebergTable:
        return StaticTable.from_metadata(location, self._file_properties)

    @cached_property
    def _file_properties(self) -> dict[str, str]:
        """How PyIceberg reaches the warehouse's files."""
        config = self._config
        properties = {k: v for k, v in catalog_properties(config).items() if k.startswith(("s3.", "client."))}
        if config.uses_aws:
            properties["s3.region"] = clients.region(config)
        if config.aws.profile:  # PyArrow takes a profile only from the environment, which is not ours to change
            properties = clients.credentials(config) | properties
        # PyArrow's brings pandas along, which would double the time of a command that only reads local metadata.
        file_io = ARROW_FILE_IO if config.uses_aws or config.catalog.type != "sqlite" else FSSPEC_FILE_IO
        return properties | {PY_IO_IMPL: file_io}

    @cached_property
    def _catalog(self) -> Catalog:
        java = catalog_properties(self._config)
        properties = self._file_properties | {"warehouse": java["warehouse"]}
        if self._config.catalog.type == "jdbc":
            properties |= {"type": "sql", "uri": _postgres_uri(java), "pool_pre_ping": "true"}
            properties["init_catalog_tables"] = "false"
        else:
            properties = {key: value for key, value in java.items() if not key.endswith("-impl")} | properties
        try:
            return load_catalog(self._config.catalog.name, **properties)
        except ImportError as error:
            raise LakehouseError(f"The catalog needs {error.name}. Install this package's `postgres` extra.") from None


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
