"""Look up a database's source, and a table by its name: the one way to a table that is to be synced or changed."""

import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from lakehouse.config import Database, Table
from lakehouse.config.base import suggest
from lakehouse.errors import ConfigError, LakehouseError
from lakehouse.iceberg.lake import Lake
from lakehouse.sources import catalogued
from lakehouse.sources.files.file_source import FileSource
from lakehouse.sources.files.listing import Landing
from lakehouse.sources.live.live_source import LiveSource
from lakehouse.sources.mended_files.source import MendedFiles
from lakehouse.sources.source import Source


def with_server(
    lake: Lake, database: Database, s3: Any = None, snapshot: ExitStack | None = None
) -> LiveSource | MendedFiles:
    """Return the source of a database that has a `url`. A `snapshot` is left holding one of it after a sync."""
    return LiveSource(lake, database, snapshot) if database.is_live else MendedFiles(lake, database, s3, snapshot)


class Sources:
    """The `Source` of each of a project's databases, as one run sees them. Make a new one for each run."""

    def __init__(self, lake: Lake, s3: Any = None, streams: Mapping[str, Source] | None = None) -> None:
        """`streams` stand in for the configured sources of the databases with these ids."""
        self.lake = lake
        self.s3 = s3
        self._streams = streams or {}
        self._sources: dict[str, Source] = {}
        self._lock = threading.Lock()

    def source_of(self, database: Database) -> Source:
        """Return where the database's changes come from. This is the place for a new kind of source."""
        return self._streams.get(database.id) or self._configured(database)

    def _configured(self, database: Database) -> Source:
        with self._lock:
            if database.id not in self._sources:
                self._sources[database.id] = (
                    with_server(self.lake, database, self.s3)
                    if database.url
                    else FileSource(self.lake, database, self.s3)
                )
            return self._sources[database.id]

    def names(self, chosen: Sequence[str] = ()) -> list[str]:
        """Return the names of the chosen tables and of the chosen databases' tables, or of all.

        Raises ConfigError for a name that stands for nothing.
        """
        config, names = self.lake.config, list[str]()
        for name in chosen:
            if database := config.database_named(name):
                names += self.names_in(database)
            else:
                self.database_of(name)
                names.append(name)
        for database in () if chosen else config.all_databases:
            names += self.names_in(database)
        return list(dict.fromkeys(names))

    def names_in(self, database: Database) -> list[str]:
        """Return the database's tables. If it cannot be listed, one name stands for them, and `table` says why."""
        try:
            return self.source_of(database).names()
        except LakehouseError:
            return [f"{database.name}.*" if database.name in self.lake.config.tables else database.name]

    def database_of(self, name: str) -> Database:
        """Return the database that has this table, or that cannot be listed and may have it.

        Raises ConfigError if there is none.
        """
        config = self.lake.config
        named = config.database_named(name)
        candidates = [named] if named else self._candidates(name)
        for database in candidates:
            try:
                if self.source_of(database).table(name):
                    return database
            except Exception:  # `table` meets it again, and it then stops no other table
                return database
        known = [database.name for database in config.all_databases]
        known += [table for database in candidates for table in self.names_in(database)]
        raise ConfigError(f"`{name}` is not a table in {config.file.name}. {suggest(name, dict.fromkeys(known))}")

    def table(self, name: str) -> Table:
        """Return the table. Raises the error that keeps it, or its whole database, from being read."""
        table = self.source_of(self.database_of(name)).table(name)
        assert table
        return table

    def select(self, chosen: Sequence[str] = ()) -> list[Table]:
        return [self.table(name) for name in self.names(chosen)]

    def landing(self, table: Table) -> Landing:
        """Return the table's landed files, for what only files can do, such as a replay. A live source has none."""
        source = self._configured(table.database)
        return (
            source.landing(table)
            if isinstance(source, FileSource)
            else Landing(self.lake.config, table.source, listed=[])
        )

    def _candidates(self, name: str) -> list[Database]:
        """Return the databases that a table of this name can be of. The one that has synced it comes first."""
        tables = self.lake.config.table_ids(name)
        with suppress(LakehouseError):  # listing the database meets it again, and reports it
            if len(tables) > 1:
                tables = sorted(tables, key=lambda table: not catalogued.place_of(self.lake, table))
        return [table.database for table in tables]
