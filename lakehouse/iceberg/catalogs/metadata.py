"""Read table metadata without Spark."""

from functools import cached_property

from pyiceberg.table import Table as IcebergTable

from lakehouse.config import Config
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.catalogs.access import Access
from lakehouse.iceberg.catalogs.directory import Directory, WritableDirectory
from lakehouse.iceberg.catalogs.glue import Glue
from lakehouse.iceberg.catalogs.hive import Hive
from lakehouse.iceberg.catalogs.jdbc import Postgres, Sqlite
from lakehouse.iceberg.catalogs.nessie import Nessie
from lakehouse.iceberg.catalogs.rest import Rest
from lakehouse.iceberg.catalogs.storage import Storage

DIRECTORIES: dict[str, type[Directory]] = {
    "sqlite": Sqlite,
    "jdbc": Postgres,
    "glue": Glue,
    "rest": Rest,
    "s3tables": Rest,
    "hive": Hive,
    "nessie": Nessie,
}
# Any other property may change how files are written or reached, in a way that only Spark would follow.
HARMLESS_PROPERTIES = ("uri", "clients", "jdbc.", "glue.id", "glue.skip-", "table-default.", "table-override.")


class Metadata:
    """The project's catalog, through the `Directory` of its type."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._access = Access(config)

    @cached_property
    def is_readable(self) -> bool:
        """Whether this catalog can be read without Spark."""
        return self._config.catalog.type in DIRECTORIES and self._directory.is_reachable()

    def load(self, namespace: str, name: str) -> IcebergTable | None:
        return self._directory.load(namespace, name)

    def at(self, location: str) -> IcebergTable:
        """Return the table that a metadata file describes. Its metadata is shared, and must not be changed."""
        return self._access.table_at(location)

    def tables_in(self, prefix: str) -> list[str]:
        """Return the full names of the tables in each namespace that starts with `prefix`."""
        return self._directory.names(prefix)

    def locations(self, prefix: str) -> dict[str, str] | None:
        """Return the same tables with their metadata files, or None if that would take a call for each table."""
        return self._directory.locations(prefix) if self.is_readable else None

    def has_namespace(self, namespace: str) -> bool | None:
        """Whether it exists, or None if only Spark can say."""
        return self._directory.has_namespace(namespace) if self.is_readable else None

    def unregister(self, namespace: str, name: str) -> None:
        """Take a table out of the catalog, and leave its files. Unlike Spark, this need not read them."""
        if not (directory := self._writable):
            raise LakehouseError(f"Remove {namespace}.{name} from the catalog, but not its files, and try again.")
        directory.remove(namespace, name)

    def storage(self) -> Storage:
        return Storage(self._access.file_properties())

    @cached_property
    def writer(self) -> WritableDirectory | None:
        """A catalog for committing files that were written with plain AWS credentials, where that is as safe as Spark.

        A commit can land and still raise, as when boto3 repeats a request. Look for it before deleting its files.
        """
        config = self._config
        is_plain = all(key.startswith(HARMLESS_PROPERTIES) for key in config.catalog.properties)
        is_overridden = any(key.startswith(f"spark.sql.catalog.{config.catalog.name}") for key in config.spark)
        return self._writable if self.is_readable and is_plain and not is_overridden else None

    @property
    def _writable(self) -> WritableDirectory | None:
        directory = self._directory
        return directory if isinstance(directory, WritableDirectory) and directory.is_writable() else None

    @cached_property
    def _directory(self) -> Directory:
        return DIRECTORIES[self._config.catalog.type](self._config, self._access)
