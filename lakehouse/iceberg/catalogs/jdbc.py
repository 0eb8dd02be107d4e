"""Iceberg's JDBC catalog, on the embedded SQLite file or on PostgreSQL."""

from abc import abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

from pyiceberg.exceptions import CommitFailedException
from pyiceberg.table import Table as IcebergTable

from lakehouse.errors import LakehouseError
from lakehouse.iceberg.catalogs import sqlite
from lakehouse.iceberg.catalogs.directory import WritableDirectory

if TYPE_CHECKING:
    from sqlalchemy import Engine

NO_CATALOG_YET = 'relation "iceberg_tables" does not exist'  # Spark creates it on first use
ONE_TABLE = "table_namespace = :namespace AND table_name = :name"
BY_PREFIX = "substr(table_namespace, 1, length(:prefix)) = :prefix"


class Jdbc(WritableDirectory):
    def load(self, namespace: str, name: str) -> IcebergTable | None:
        location = self._find(ONE_TABLE, namespace=namespace, name=name).get(f"{namespace}.{name}")
        return self.access.table_at(location) if location else None

    def locations(self, prefix: str) -> dict[str, str]:
        return self._find(BY_PREFIX, prefix=prefix)

    def has_namespace(self, namespace: str) -> bool:
        query = (
            "SELECT 1 FROM iceberg_tables WHERE catalog_name = :catalog AND table_namespace = :namespace UNION ALL "
            "SELECT 1 FROM iceberg_namespace_properties WHERE catalog_name = :catalog AND namespace = :namespace"
        )
        return bool(self._rows(query, {"catalog": self.config.catalog.name, "namespace": namespace}))

    def swap(self, namespace: str, name: str, replaced: str, table: IcebergTable) -> None:
        statement = (
            "UPDATE iceberg_tables SET metadata_location = :new, previous_metadata_location = :old "
            f"WHERE catalog_name = :catalog AND {ONE_TABLE} AND metadata_location = :old"
        )
        values = {"catalog": self.config.catalog.name, "namespace": namespace, "name": name}
        if not self._change(statement, values | {"old": replaced, "new": table.metadata_location}):
            raise CommitFailedException(f"another commit to {namespace}.{name} came first")

    def remove(self, namespace: str, name: str) -> None:
        values = {"catalog": self.config.catalog.name, "namespace": namespace, "name": name}
        self._change(f"DELETE FROM iceberg_tables WHERE catalog_name = :catalog AND {ONE_TABLE}", values)

    def _find(self, condition: str, **values: str) -> dict[str, str]:
        query = f"SELECT * FROM iceberg_tables WHERE catalog_name = :catalog AND {condition}"
        return {
            f"{row['table_namespace']}.{row['table_name']}": row["metadata_location"]
            for row in self._rows(query, values | {"catalog": self.config.catalog.name})
            if row.get("iceberg_type") != "VIEW"  # a catalog from before views has no such column
        }

    @abstractmethod
    def _rows(self, query: str, values: dict[str, str]) -> list[dict[str, Any]]: ...

    @abstractmethod
    def _change(self, statement: str, values: dict[str, str]) -> int:
        """Commit a statement, and return how many rows it changed."""


class Sqlite(Jdbc):
    def _change(self, statement: str, values: dict[str, str]) -> int:
        return sqlite.change(self.config, statement, values)

    def _rows(self, query: str, values: dict[str, str]) -> list[dict[str, Any]]:
        return sqlite.rows(self.config, query, values)


class Postgres(Jdbc):
    def is_reachable(self) -> bool:
        return self.access.java["uri"].startswith("jdbc:postgresql:")

    def _change(self, statement: str, values: dict[str, str]) -> int:
        from sqlalchemy import text

        with self._engine.begin() as connection:
            return connection.execute(text(statement), values).rowcount

    def _rows(self, query: str, values: dict[str, str]) -> list[dict[str, Any]]:
        from sqlalchemy import exc, text

        try:
            with self._engine.connect() as connection:
                return [dict(row) for row in connection.execute(text(query), values).mappings()]
        except exc.ProgrammingError as error:
            if NO_CATALOG_YET in str(error):
                return []
            raise

    @cached_property
    def _engine(self) -> "Engine":
        from sqlalchemy import create_engine

        try:
            return create_engine(_postgres_uri(self.access.java), pool_pre_ping=True)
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
