"""Sort a database's files into the source's tables, by their paths, and where those cannot tell by their events."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from lakehouse.config import Database, TableId
from lakehouse.formats.file_names import base_name, sink_name
from lakehouse.iceberg.lake import Lake
from lakehouse.replicate.state.store import EVENT_FILES, Store
from lakehouse.sources import catalogued
from lakehouse.sources.database_schema import DatabaseSchema
from lakehouse.sources.files import shared_files
from lakehouse.sources.files.discovery import contents, places
from lakehouse.sources.files.discovery.places import Place
from lakehouse.sources.files.listing import SIDECAR, LandedFile, Landing
from lakehouse.sources.files.shared_files import SharedFiles, SharedIndex
from lakehouse.sources.schemas.source_tables import SourceTable


@dataclass
class TableFiles:
    """One table's files, under their paths in the database's folder."""

    place: Place
    files: list[LandedFile] = field(default_factory=list)
    is_mixed: bool = False
    """Whether they hold other tables' events too."""
    partitions: list[TableFiles] = field(default_factory=list)
    """A partitioned PostgreSQL table's changes come under its own name or its partitions'."""


class Grouping:
    """Make a new one for each listing."""

    def __init__(self, lake: Lake, database: Database, landing: Landing, schema: DatabaseSchema) -> None:
        self._lake, self._database, self._landing, self._schema = lake, database, landing, schema
        self._is_listed = False
        self._topics: dict[str, list[LandedFile]] = {}
        self.shared: SharedFiles | None = None
        """What reads DMS's transaction files, once `by_name` has found some."""

    @cached_property
    def logged(self) -> dict[str, TableId]:
        """The tables that have a raw log, by their names here."""
        return {table.name: table for table in catalogued.logged(self._lake, self._database)}

    def is_wanted(self, source_name: str) -> bool:
        return self._database.is_wanted(self._schema.root_of(source_name) or source_name)

    def by_name(self) -> dict[str, list[TableFiles]]:
        """List the whole database, and return each table that has or had files, by its name here.

        Those beyond the first are rivals for the name.
        """
        lake, database, schema = self._lake, self._database, self._schema
        tables, self._is_listed, self._topics = self._by_path(), True, {}
        listed = {database.table_name(table.place.source_name) for table in tables}
        # As after a truncate or an expiry.
        emptied = (catalogued.last_place(lake, table) for name, table in self.logged.items() if name not in listed)
        by_place = {table.place: table for table in (*tables, *map(TableFiles, filter(None, emptied)))}
        self.shared = shared_files.of_database(lake, database, self._landing, self.is_wanted)
        for place, files in self.shared.by_table(by_place).items() if self.shared else ():
            by_place.setdefault(place, TableFiles(place)).files += files
        by_name: dict[str, list[TableFiles]] = {}
        partitions: dict[str, list[TableFiles]] = {}
        for place, table in by_place.items():
            name = database.table_name(place.source_name)
            if root := schema.root_of(place.source_name):
                partitions.setdefault(root, []).append(table)
            if not root or name in self.logged:  # a partition that was once synced by itself must not go stale
                by_name.setdefault(name, []).append(table)
        for root, (first, *_) in partitions.items():
            by_name.setdefault(
                database.table_name(root), [TableFiles(first.place.beside(root)._replace(source_name=root))]
            )
        for table in (table for namesakes in by_name.values() for table in namesakes) if partitions else ():
            if described := schema.table(table.place.source_name):
                table.partitions = partitions.get(described.full_name, [])
        return by_name

    def in_folder(self, place: Place) -> TableFiles | None:
        """List a table's own folder. Returns None if it takes the whole database to tell which files are its."""
        described, partitioned = self._schema.table(place.source_name), self._schema.roots
        names = {*partitioned, *partitioned.values()}
        if not place.folder or (described.full_name in names if described else names):
            return None
        listed = list(self._landing.tree.files(f"{place.folder}/"))
        located = places.locate_all((file.path for file in listed), self._is_known)
        if set(located.values()) != {place}:  # its files have gone or moved, or another table's lie among them
            return None
        table = TableFiles(place, [file for file in listed if file.path in located])
        return None if self._is_misnamed(table) else table

    def of_topic(self, folder: str) -> list[LandedFile]:
        """Return the files of events of a topic that is no table's."""
        if folder not in self._topics:
            if self._is_listed:
                files = [file for file in self._landing.listed if _is_of_topic(file.path, folder)]
            else:
                files = list(self._landing.tree.files(f"{folder}/"))
            self._topics[folder] = [file for file in files if not SIDECAR.fullmatch(file.path)]
        return self._topics[folder]

    def _is_known(self, source_name: str) -> bool:
        return bool(self._schema.table(source_name))

    def _by_path(self) -> list[TableFiles]:
        """Return the tables that have files. A partition is still one of its own."""
        by_path = places.by_place(self._landing.listed, self._is_known)
        beside = {folder for place in by_path for folder in places.schema_topics(place)}
        of_tables = [place for place in sorted(by_path) if place.source_name or place.folder not in beside]
        tables = [table for place in of_tables for table in self._by_events(TableFiles(place, by_path[place]))]
        self._tell_databases_apart(tables)
        return tables

    @cached_property
    def _by_spelling(self) -> dict[str, list[SourceTable]]:
        """The schema's tables by what a topic makes of their names, without the schema."""
        found: dict[str, list[SourceTable]] = {}
        for table in self._schema.tables.values():
            found.setdefault(places.as_in_a_topic(table.name), []).append(table)
        return found

    def _by_events(self, table: TableFiles) -> Iterator[TableFiles]:
        """Yield the table, or the tables that its events name, if its path cannot spell them."""
        if not self._is_misnamed(table):
            yield from [table] if table.place.source_name else []
            return
        index = SharedIndex(Store(self._lake, self._database), EVENT_FILES)
        in_files = contents.tables_in(self._landing, table.files, index)
        names = sorted({name for found in in_files.values() for name in found})
        for name in names:
            files = [file for file, found in in_files.items() if name in found or not found]
            yield TableFiles(table.place._replace(source_name=name), files, is_mixed=len(names) > 1)
        if not names and table.place.source_name:
            yield table

    def _is_misnamed(self, table: TableFiles) -> bool:
        """Whether it takes the events to tell whose the files are."""
        name = table.place.source_name
        if table.place.format != "debezium":
            return False
        schema, _, bare = name.rpartition(".")
        alike = (f"{one.schema or schema}.{one.name}" for one in self._by_spelling.get(bare, ()))
        if any(one != name and places.as_in_a_topic(one) == name for one in alike):
            return True
        is_any_prefix = not name or places.is_under_a_prefix(table.files[0].path)
        if self._schema.table(name) or not (is_any_prefix or "_" in name):
            return False
        if not is_any_prefix and catalogued.last_place(self._lake, self._database.table_id(name)) == table.place:
            return False
        event = contents.first_event(self._landing, table.files)
        if not (named := event and event.origin.name()):
            return False
        return (is_any_prefix or named != name) and places.stands_for(table.place, table.files[0].path, named)

    def _tell_databases_apart(self, tables: Sequence[TableFiles]) -> None:
        """Put SQL Server's database before a name that two of them have. A table keeps the name that it first got."""
        name_of = self._database.table_name
        databases: dict[str, set[str | None]] = {}
        for table in tables:
            databases.setdefault(name_of(table.place.source_name), set()).add(places.database_of(table.place))
        for table in tables:
            if not (database := places.database_of(table.place)):
                continue
            short, long = self._database.table_id(table.place.source_name), f"{database}.{table.place.source_name}"
            holder = catalogued.last_place(self._lake, short)
            is_taken = places.database_of(holder) not in (None, database) if holder else len(databases[short.name]) > 1
            if is_taken or name_of(long) in self.logged:
                table.place = table.place._replace(source_name=long)


def _is_of_topic(path: str, folder: str) -> bool:
    """Whether the file lies in the topic's folder, or in its place and named after it."""
    if not path.startswith(folder):
        return False
    rest, topic = path.removeprefix(folder), base_name(folder)
    named = None if "/" in rest else sink_name(path, topic)
    return named.topic == topic if named else rest.startswith("/")
