"""The embedded catalog: one SQLite file in the layout of Iceberg's JDBC catalog."""

import os
import sqlite3
import tempfile
from contextlib import closing, suppress
from pathlib import Path

from lakehouse.config import Config

BUSY_SECONDS = 30
TABLES = """
PRAGMA journal_mode = WAL;
CREATE TABLE iceberg_tables (
    catalog_name VARCHAR(255) NOT NULL, table_namespace VARCHAR(255) NOT NULL, table_name VARCHAR(255) NOT NULL,
    metadata_location VARCHAR(1000), previous_metadata_location VARCHAR(1000), iceberg_type VARCHAR(5),
    PRIMARY KEY (catalog_name, table_namespace, table_name));
CREATE TABLE iceberg_namespace_properties (
    catalog_name VARCHAR(255) NOT NULL, namespace VARCHAR(255) NOT NULL,
    property_key VARCHAR(255), property_value VARCHAR(1000),
    PRIMARY KEY (catalog_name, namespace, property_key));
"""


def catalog_file(config: Config) -> Path:
    """The catalog's path. It is created whole and then linked into place, so racing first runs agree on one."""
    file = _path(config)
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            draft = Path(scratch, file.name)
            with closing(sqlite3.connect(draft)) as database:
                database.executescript(TABLES)
            with suppress(FileExistsError):
                os.link(draft, file)
    return file


def _path(config: Config) -> Path:
    folder = config.file.parent if config.warehouse.startswith("s3://") else Path(config.warehouse)
    return folder / "catalog.db"


def metadata_location(config: Config, namespace: str, table: str) -> str | None:
    query = (
        "SELECT metadata_location FROM iceberg_tables "
        "WHERE catalog_name = ? AND table_namespace = ? AND table_name = ? AND iceberg_type IS NOT 'VIEW'"
    )
    with closing(sqlite3.connect(catalog_file(config), timeout=BUSY_SECONDS)) as database:
        found = database.execute(query, (config.catalog.name, namespace, table)).fetchone()
    return str(found[0]) if found else None


def table_names(config: Config) -> list[str]:
    if not _path(config).exists():  # loading the definitions asks this, and must create nothing
        return []
    query = "SELECT table_namespace || '.' || table_name FROM iceberg_tables WHERE catalog_name = ?"
    with closing(sqlite3.connect(catalog_file(config), timeout=BUSY_SECONDS)) as database:
        return [name for (name,) in database.execute(query, (config.catalog.name,))]
