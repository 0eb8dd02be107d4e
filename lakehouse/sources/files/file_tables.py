"""Find a database's tables among its files, each with its settings and its own files, or why it cannot be synced."""

import threading
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

from lakehouse.config import Database, Table
from lakehouse.errors import ConfigError, LakehouseError
from lakehouse.formats.debezium import schema_changes
from lakehouse.formats.debezium.events import key_columns
from lakehouse.formats.debezium.json_values import DOCUMENT_ID
from lakehouse.formats.file_names import is_full_load, is_parquet
from lakehouse.iceberg.lake import Lake
from lakehouse.replicate import logs
from lakehouse.replicate.state import ledgers
from lakehouse.replicate.state.store import TRANSACTION_FILES, Store
from lakehouse.sources import catalogued, settings_checks, table_settings
from lakehouse.sources.database_schema import DatabaseSchema, read_database_schema
from lakehouse.sources.files.discovery import contents
from lakehouse.sources.files.discovery.places import Place, schema_topics
from lakehouse.sources.files.grouping import Grouping, TableFiles
from lakehouse.sources.files.listing import LandedFile, Landing
from lakehouse.sources.schemas.source_tables import SourceTable
from lakehouse.sources.table_settings import Key

SHARED_FILES = "CDC_TXN"


class TableAndFiles(NamedTuple):
    table: Table
    files: list[LandedFile] | None = None
    """None for a declared table, which lists its own folder."""


class FileTables:
    """One database's tables. It lists what is asked for, once: one table's folder if that is enough, or else all.

    Make a new one for each run. Threads may share it.
    """

    def __init__(self, lake: Lake, database: Database, s3: Any = None) -> None:
        self._lake, self._database, self._s3 = lake, database, s3
        self._landing = Landing.of_database(lake.config, database, s3)
        self._lock = threading.Lock()
        self._found: dict[str, TableAndFiles | LakehouseError] = {}
        self._is_listed, self._error = False, list[LakehouseError]()
        if declared := database.declared_table:
            self._found, self._is_listed = {declared.name: TableAndFiles(lake.config.tables[declared.name])}, True

    def names(self) -> list[str]:
        """Return its tables' names here. Raises the error that keeps the whole database from being read."""
        self._find(None)
        return sorted(self._found)

    def table(self, name: str) -> Table | None:
        """Return the table, or None if it has none of that name. Raises the error that keeps it from being synced."""
        self._find(name)
        found = self._found.get(name)
        if isinstance(found, LakehouseError):
            raise found
        return found.table if found else None

    def landing(self, table: Table) -> Landing:
        """Return the table's files."""
        self._find(table.name)
        found = self._found.get(table.name)
        landing = Landing(
            self._lake.config, table.source, self._s3, found.files if isinstance(found, TableAndFiles) else None
        )
        landing.shared = None if self._database.declared_table else self._grouping.shared
        return landing

    @cached_property
    def shares_files(self) -> bool:
        """Whether DMS's transaction files have been met before, or lie in the database's folder or directly under it.

        A table's own folder then does not show all its files.
        """
        lake, database = self._lake, self._database
        if database.declared_table:
            return False
        if not lake.metadata.is_readable or Store(lake, database).has_rows(TRANSACTION_FILES):
            return True
        tree, tables = self._landing.tree, set(catalogued.names(lake, database))
        others = [one for one in tree.subfolders("") if database.table_name(one.rstrip("/")) not in tables]
        return any(next(tree.files(folder + SHARED_FILES), None) for folder in ("", *others))

    @cached_property
    def _schema(self) -> DatabaseSchema:
        return read_database_schema(self._lake.config, self._database, self._s3)

    @cached_property
    def _grouping(self) -> Grouping:
        return Grouping(self._lake, self._database, self._landing, self._schema)

    def _find(self, name: str | None) -> None:
        """List as much as it takes to know this table, or all."""
        with self._lock:
            if name in self._found or self._is_listed:
                return
            if self._error:  # an unreachable source is not waited for again with each table
                raise self._error[0]
            try:
                if name and (alone := self._alone(name)):
                    self._found[name] = alone
                else:
                    self._found, self._is_listed = self._all(), True
            except LakehouseError as error:
                self._error.append(error)
                raise

    def _alone(self, name: str) -> TableAndFiles | LakehouseError | None:
        """Return a table that has been synced before from a listing of its own folder, if that is enough."""
        table = self._database.identify(name)
        try:
            place = catalogued.place_of(self._lake, table) if table and table.name == name else None
        except LakehouseError:  # listing the database meets it again, and reports it
            return None
        if not place or self.shares_files or self._schema.fault(place.source_name):
            return None
        try:
            if not (own := self._grouping.in_folder(place)):
                return None
            if self._unmatched_table([place.source_name]):
                others = (one.source_name for one in self._grouping.logged.values() if one.name != name)
                if self._unmatched_table([place.source_name, *others]):
                    return None  # the name may be that of a table that has not been synced
            return None if any(self._unmatched_columns([own])) else self._with_settings(own)
        except LakehouseError as error:
            return error

    def _all(self) -> dict[str, TableAndFiles | LakehouseError]:
        """Raises ConfigError if the files give no table, or a name in the settings matches none."""
        database, by_name = self._database, self._by_name()
        every = [one for namesakes in by_name.values() for one in namesakes]
        if not every and (file := next((file for file in self._landing.listed if file.size), None)):
            raise ConfigError(
                f"{database.path} has files, such as {file.path}, but none of them is a table's. As the `path` of "
                f"{database.name}, give the folder above DMS's schema/table folders, or above the sink's topics."
            )
        if mistake := self._unmatched_table([one.place.source_name for one in every]):
            raise ConfigError(mistake)
        mistakes = {table: text for tables, text in self._unmatched_columns(every) for table in tables}
        firsts = {name: namesakes[0] for name, namesakes in by_name.items()}
        found: dict[str, TableAndFiles | LakehouseError] = {}
        for name, namesakes in by_name.items():
            try:
                if own := self._wanted(name, namesakes):
                    if mistake := self._unprotected(name, own, firsts) or mistakes.get(own.place.source_name):
                        raise ConfigError(mistake)
                    found[name] = self._with_settings(own)
            except LakehouseError as error:
                found[name] = error
        return found

    def _by_name(self) -> dict[str, list[TableFiles]]:
        return self._grouping.by_name()

    def _unmatched_table(self, landed: Sequence[str]) -> str | None:
        return settings_checks.unmatched_table(
            self._database, landed, [*self._schema.besides(landed), *self._schema.faults]
        )

    def _unmatched_columns(self, tables: Sequence[TableFiles]) -> Iterator[tuple[list[str], str]]:
        database, landed = self._database, {one.place.source_name: one for one in tables}

        def columns_of(source_name: str) -> Iterator[Collection[str]]:
            settings, described = database.settings_of(source_name), self._schema.table(source_name)
            own = [column.name for column in described.columns] if described else []
            renamed, source = settings.get("renamed", {}), settings.get("source", {})
            yield [*own, *settings.get("columns", ()), *source.get("extra_columns", ())]
            yield [*renamed, *renamed.values()]
            if stored := catalogued.definition(self._lake, database.table_id(source_name)):
                yield [column for layout in (*stored.layouts, *stored.named) for column in layout]
            if source_name in landed:
                yield self._columns_of(landed[source_name])

        return settings_checks.unmatched_columns(database, [*landed, *self._schema.besides(landed)], columns_of)

    def _wanted(self, name: str, namesakes: Sequence[TableFiles]) -> TableFiles | None:
        """Return the wanted one of the tables that would get this name. Raises ConfigError if it cannot be synced."""
        database, schema, source_name = self._database, self._schema, namesakes[0].place.source_name
        described = schema.table(source_name)
        is_excluded = any(database.matches(pattern, source_name) for pattern in database.exclude)
        if described and not is_excluded:
            settings_checks.refuse_partitions(database, source_name, schema.partitions_of(described))
        wanted = [one for one in namesakes if self._grouping.is_wanted(one.place.source_name)]
        if len(wanted) > 1:
            raise ConfigError(
                f"{wanted[0].place.folder} and {wanted[1].place.folder} would both become {name}, since names are "
                "lower-cased. Rename one, or put one in a database of its own."
            )
        if wanted and (fault := schema.fault(wanted[0].place.source_name)):
            raise ConfigError(fault)
        if namesakes[0].files and not described and not is_excluded:  # `include` may name only its parent
            roots = {root for root in schema.roots.values() if wanted or database.is_wanted(root)}
            settings_checks.refuse_unknown_partition(database, source_name, sorted(roots))
        return wanted[0] if wanted else None

    def _unprotected(self, name: str, new: TableFiles, others: dict[str, TableFiles]) -> str | None:
        """Return what is wrong if a new table would store what the settings of another keep out."""
        database, source_name, logged = self._database, new.place.source_name, self._grouping.logged
        if name in logged:
            return None
        # A database's URL describes the copy that an online schema change makes, too.
        described = self._schema.table(source_name)
        if not described or described.name.startswith("_"):
            names = [one.place.source_name for one in others.values()]
            if mistake := settings_checks.unprotected_copy(
                database, source_name, names, partial(self._columns_of, new)
            ):
                return mistake
        synced = {one.place.source_name: one for name, one in others.items() if name in logged}
        return settings_checks.unprotected_twin(
            database, source_name, synced, lambda other: self._columns_of(synced.get(other, new))
        )

    def _landing_of(self, place: Place, files: list[LandedFile]) -> Landing:
        """Return files to look into, in their table's format and encoding, before its other settings are known."""
        encoding = self._database.settings_of(place.source_name).get("source", {}).get("encoding")
        return self._landing.part(files, format=place.format, encoding=encoding)

    def _columns_of(self, table: TableFiles) -> set[str]:
        """Return the columns that the schema, or the table's oldest and newest files, name."""
        place, described = table.place, self._schema.table(table.place.source_name)
        landing = self._landing_of(place, table.files)
        found = {column.name for column in described.columns} if described else set()
        for file in contents.ends(table.files):
            found |= contents.columns_in(landing, file, place.format, landing.encoding)
        return found

    def _with_settings(self, own: TableFiles) -> TableAndFiles:
        """Return the table with all its files: its own, its partitions', and the statements about it."""
        database, schema, place = self._database, self._schema, own.place
        described = schema.table(place.source_name)
        for part in [own, *own.partitions] if described and schema.partitions_of(described) else ():
            if described and (its := schema.table(part.place.source_name)):
                _require_same_layout(described, part, its)
        files = place.own_files(file for one in (own, *own.partitions) for file in one.files)
        key_in_events = partial(self._key_in_events, place, [] if own.is_mixed else files)
        table = table_settings.table_at(self._lake, database, place, schema, own.is_mixed, key_in_events)
        has_load = partial(self._has_load, table.source.full_loads)
        if own.partitions and not table.key and has_load(own) and any(map(has_load, own.partitions)):
            self._require_untaken_load(table, own)
            files = place.own_files(file for one in own.partitions for file in one.files)
        statements = [file for folder in sorted(schema_topics(place)) for file in self._grouping.of_topic(folder)]
        earlier_names = schema_changes.earlier_names(self._landing, statements, place.source_name)
        columns = partial(self._columns_of, own)
        if mistake := settings_checks.unprotected_rename(database, place.source_name, earlier_names, columns):
            raise ConfigError(mistake)
        return TableAndFiles(table, [*files, *schema_changes.files_of(self._landing, statements, place.source_name)])

    def _key_in_events(self, place: Place, files: list[LandedFile], so_far: Key) -> Key:
        if place.format != "debezium" or so_far == [DOCUMENT_ID]:
            return so_far
        landing = self._landing_of(place, files)
        key = _key_of_the_sink(landing) or so_far
        # MongoDB's key files call `_id` just `id`.
        event = contents.first_event(landing, landing.files) if key in (None, ["id"]) and so_far is None else None
        return [DOCUMENT_ID] if event and event.is_document else key

    def _has_load(self, full_loads: Sequence[str] | None, table: TableFiles) -> bool:
        if table.place.format == "dms":
            return any(is_full_load(file.path, full_loads) for file in table.files)
        event = contents.first_event(self._landing_of(table.place, table.files), table.files)
        return bool(event and event.origin.snapshot_mark(event.op))

    def _require_untaken_load(self, table: Table, parent: TableFiles) -> None:
        """Refuse a keyless table that is loaded twice, unless the files under its own name can be passed over."""
        paths = [file.path for file in parent.place.own_files(parent.files)]
        if parent.place.format == "dms":
            is_only_a_load = all(is_full_load(file.path, table.source.full_loads) for file in parent.files)
        else:
            landing = self._landing_of(parent.place, parent.files)
            newest = (e for file in contents.ends(parent.files)[-1:] for e in contents.events_in(landing, file))
            is_only_a_load = all(event.origin.snapshot_mark(event.op) for event in newest)
        is_taken = logs.is_set_up(self._lake, table) and ledgers.load(self._lake, table).taken_among(paths)
        if is_taken or not is_only_a_load:
            raise ConfigError(
                f"{table.name} has no key, and is loaded both in {table.folder} and under its partitions' names, "
                f"so each row would count twice. Give it a `key`, or move {table.folder} away and run "
                f"`lakehouse reload {table.name}`."
            )


def _require_same_layout(root: SourceTable, partition: TableFiles, described: SourceTable) -> None:
    """Refuse a partition whose files would be read wrongly as the parent's."""
    if partition.is_mixed:
        raise ConfigError(
            f"{described.full_name} shares its files with other tables, which is not supported for a partition. "
            "Have the sink write each topic to a folder of its own."
        )
    is_reordered = [column.name for column in described.columns] != [column.name for column in root.columns]
    if is_reordered and partition.place.format == "dms" and not all(is_parquet(f.path) for f in partition.files):
        raise ConfigError(
            f"{described.full_name} has its columns in another order than {root.full_name}, so their CSV files cannot "
            "be read as one table. Have DMS write Parquet."
        )


def _key_of_the_sink(landing: Landing) -> Key:
    for file in filter(None, map(landing.key_file, sorted(landing.files, reverse=True))):
        with landing.open(file) as stream:
            if key := key_columns(stream, file.path, landing.encoding):
                return key
    return None
