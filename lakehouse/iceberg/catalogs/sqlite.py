"""The embedded catalog: one SQLite file in the layout of Iceberg's JDBC catalog.

It is used through sqlite3, since importing SQLAlchemy would add 0.2 s to each command.
"""

import os
import sqlite3
import tempfile
import threading
import weakref
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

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

_thread = threading.local()


def catalog_file(config: Config) -> Path:
    """The catalog's path. It is created whole and then linked into place, so racing first runs agree on one."""
    file = path(config)
    if not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
            draft = Path(scratch, file.name)
            with closing(sqlite3.connect(draft)) as database:
                database.executescript(TABLES)
            with suppress(FileExistsError):
                os.link(draft, file)
    return file


def path(config: Config) -> Path:
    folder = config.file.parent if config.warehouse.startswith("s3://") else Path(config.warehouse)
    return folder / "catalog.db"


def rows(config: Config, query: str, values: dict[str, str]) -> list[dict[str, Any]]:
    """Return a query's rows. It creates no catalog."""
    try:
        cursor = _connection(config).execute(query, values)
    except FileNotFoundError:
        return []
    return [{column[0]: value for column, value in zip(cursor.description, row, strict=True)} for row in cursor]


def change(config: Config, statement: str, values: dict[str, str]) -> int:
    """Commit a statement, and return how many rows it changed."""
    with _connection(config) as connection:
        return connection.execute(statement, values).rowcount


def _connection(config: Config) -> sqlite3.Connection:
    """Return the connection that this thread keeps, as a new one costs ten queries."""
    file = path(config).stat()
    # An open file's inode is not given out again, so a warehouse that was deleted and made again has another.
    identity = (os.getpid(), file.st_dev, file.st_ino)
    if getattr(_thread, "identity", None) != identity:
        connection = sqlite3.connect(catalog_file(config), timeout=BUSY_SECONDS, check_same_thread=False)
        _thread.kept, _thread.identity = _Kept(connection), identity
    kept: _Kept = _thread.kept
    return kept.connection


class _Kept:
    """Closes a connection when its thread ends or turns to another catalog."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self.connection = connection
        weakref.finalize(self, connection.close)
