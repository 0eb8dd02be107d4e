"""Which tables a project has: those that it declares, and those that are found in its databases."""

import threading
from collections.abc import Sequence
from typing import Any

from lakehouse.config import Table
from lakehouse.config.base import suggest
from lakehouse.errors import ConfigError, LakehouseError
from lakehouse.iceberg.lake import Lake
from lakehouse.pipeline import databases
from lakehouse.pipeline.databases import Found
from lakehouse.sources.listing import Landing


class Roster:
    """A database is listed once, when one of its tables is first asked for. Make a new roster for each run."""

    def __init__(self, lake: Lake, s3: Any = None) -> None:
        self.lake = lake
        self._s3 = s3
        self._found: dict[str, dict[str, Found | LakehouseError]] = {}
        self._listing = threading.Lock()

    def names(self, chosen: Sequence[str] = ()) -> list[str]:
        """Return the names of the chosen tables and of the chosen databases' tables, or of all."""
        config, names = self.lake.config, list[str]()
        for name in chosen or [*config.tables, *config.databases]:
            if name in config.databases and name not in config.tables:
                names += self._of_database(name)
            else:
                self._entry(name)
                names.append(name)
        return list(dict.fromkeys(names))

    def table(self, name: str) -> Table:
        """Return the table. Raises the error that keeps a database's table, or the whole database, from being read."""
        entry = self._entry(name)
        if isinstance(entry, LakehouseError):
            raise entry
        return entry.table

    def select(self, chosen: Sequence[str] = ()) -> list[Table]:
        return [self.table(name) for name in self.names(chosen)]

    def landing(self, table: Table) -> Landing:
        entry = self._entry(table.name)
        return Landing(self.lake.config, table.source, self._s3, entry.files if isinstance(entry, Found) else None)

    def _entry(self, name: str) -> Found | LakehouseError:
        config = self.lake.config
        if name in config.tables:
            return Found(config.tables[name], None)
        known = [*config.tables, *config.databases]
        for database in config.databases:
            if name.startswith(database):
                found = self._of_database(database)
                if name in found or database in found:
                    return found.get(name) or found[database]
                known += found
        raise ConfigError(f"`{name}` is not a table in {config.file.name}. {suggest(name, known)}")

    def _of_database(self, name: str) -> dict[str, Found | LakehouseError]:
        with self._listing:
            if name not in self._found:
                try:
                    self._found[name] = databases.discover(self.lake, self.lake.config.databases[name], self._s3)
                except LakehouseError as error:
                    self._found[name] = {name: error}
            return self._found[name]
