"""A live database's tables, from its catalog and the settings."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from threading import Lock

from cachetools import LRUCache, cached

from lakehouse.columns.column_names import column_names
from lakehouse.config import Database, Table
from lakehouse.errors import ConfigError, LakehouseError
from lakehouse.formats.capabilities import LIVE
from lakehouse.iceberg.lake import Lake
from lakehouse.model import fingerprint
from lakehouse.model.capture import Followed
from lakehouse.model.evolution import privacy_of
from lakehouse.replicate.state.store import Store
from lakehouse.sources import catalogued, settings_checks, table_settings
from lakehouse.sources.database_schema import DatabaseSchema
from lakehouse.sources.files.discovery.places import Place
from lakehouse.sources.live.server import Outline, Server
from lakehouse.sources.schemas import reflection


class LiveTables:
    """The wanted tables of the source, and those that were synced and have since been dropped there."""

    def __init__(self, lake: Lake, database: Database, server: Callable[[], Server]) -> None:
        """Raises the error that keeps the whole database from being read, unless its tables can be had without that."""
        self._lake, self._database = lake, database
        self.outage: LakehouseError | None = None
        """Why the server could not be asked. The tables are then as last synced, for work that needs only the lake."""
        logged = catalogued.logged(lake, database)
        try:
            with server().session():
                self._every = server().outlines()
            self._schema = _schema_of(server(), self._every)
        except LakehouseError as error:
            if not logged:
                raise
            self.outage, self._every, self._schema = error, {}, DatabaseSchema()
        self._followed = Store(lake, database).state.followed_as(is_live=True)
        self.outlines: dict[str, Outline] = {}
        """By the tables' names here."""
        self.found: dict[str, Table | LakehouseError] = {}
        """Each table, or the error that keeps it from being synced."""
        for outline in (one for one in self._every.values() if database.is_wanted(one.name)):
            name = database.table_name(outline.name)
            if (other := self.outlines.setdefault(name, outline)) is not outline:
                cure = "Rename one, or put one in a database of its own."
                self.found[name] = ConfigError(f"{other.name} and {outline.name} would both become {name}. {cure}")
        self._schema = replace(self._schema, renamed=renamed_columns(self._followed, self.outlines))
        places = {name: Place(outline.name, "", LIVE) for name, outline in self.outlines.items()}
        for table in logged:
            if table.name not in places and (place := catalogued.place_of(lake, table)):
                places[table.name] = Place(place.source_name, "", LIVE)
        self._source_names = {name: place.source_name for name, place in places.items()}
        known = [] if self.outage else [*self._every, *self._source_names.values()]
        if mistake := settings_checks.unmatched_table(database, known, []):
            raise ConfigError(mistake)
        for name, place in places.items():
            try:
                self.found.setdefault(name, self._table(name, place))
            except LakehouseError as error:
                self.found[name] = error

    def _table(self, name: str, place: Place) -> Table:
        database, outline, known = self._database, self.outlines.get(name), self._followed.get(name)
        if not outline:
            return table_settings.table_at(self._lake, database, place, DatabaseSchema(renamed=self._schema.renamed))
        if mistake := self._unmatched_columns.get(outline.name) or (None if known else self._unprotected(outline)):
            raise ConfigError(mistake)
        for root in (table for table in self._schema.tables.values() if table.full_name == outline.name):
            settings_checks.refuse_partitions(database, outline.name, self._schema.partitions_of(root))
        table = table_settings.table_at(self._lake, database, place, self._schema)
        here = names_here(table, outline.columns)
        if len({*here.values()} - {""}) < len(here):
            cure = "Rename one in the source, or exclude the table."
            raise ConfigError(f"{name}: two of its columns would have one name here, or one would have none. {cure}")
        if missing := [column for column in table.key if column not in here.values()]:
            raise ConfigError(f"{name}: its key names `{missing[0]}`, which the source lacks. Correct `key`.")
        if known:
            mistakes = unconfirmed_columns(table, known, outline)
        else:
            mistakes = unprotected_successor(self._lake, table, outline, self._followed, self.outlines)
        for mistake in mistakes:
            raise ConfigError(f"{name}: {mistake}")
        return table

    def _columns_of(self, source_name: str) -> Collection[str]:
        known = self._every.get(source_name) or self._followed.get(self._database.table_name(source_name))
        return set(known.columns) if known else set()

    @cached_property
    def _unmatched_columns(self) -> dict[str, str]:
        def columns_of(source_name: str) -> Iterator[Collection[str]]:
            yield self._columns_of(source_name)
            if known := self._followed.get(self._database.table_name(source_name)):
                yield [*known.columns, *known.gone]

        found = settings_checks.unmatched_columns(
            self._database, [*self._every, *self._source_names.values()], columns_of
        )
        return {table: text for tables, text in found for table in tables}

    def _unprotected(self, new: Outline) -> str | None:
        """Return what is wrong if a new table would store what the settings of another keep out."""
        database = self._database
        synced = [source_name for name, source_name in self._source_names.items() if self._followed.get(name)]
        return settings_checks.unprotected_copy(
            database, new.name, self._every, lambda: new.columns
        ) or settings_checks.unprotected_twin(database, new.name, synced, self._columns_of)


def names_here(table: Table, columns: Collection[str]) -> dict[str, str]:
    """Return the name in the table of each of the source's columns."""
    return {column: table.renamed.get(name, name) for column, name in column_names(columns).items()}


def renamed_columns(followed: Mapping[str, Followed], outlines: Mapping[str, Outline]) -> dict[str, dict[str, str]]:
    """Return `DatabaseSchema.renamed`. Both are by the tables' names here."""
    now = dict(followed)
    for name in followed.keys() & outlines:
        now[name] = followed[name].with_columns(outlines[name].id, outlines[name].columns)
    return {name: one.renamed for name, one in now.items() if one.renamed}


def source_key(table: Table, columns: Collection[str]) -> list[str]:
    """Return the table's key under the source's names."""
    there = {here: column for column, here in names_here(table, columns).items()}
    return [there.get(name, name) for name in table.key]


def why_unfollowed(table: Table, outline: Outline) -> str | None:
    """Return why the source's log cannot keep the table current, and the cure."""
    here, key = names_here(table, outline.columns), source_key(table, outline.columns)
    unread = privacy_of(table, here.values()).unread if outline.unlogged else set()
    if outline.why_unfollowed:
        return outline.why_unfollowed
    if lacking := [column for column in outline.unlogged if here[column] not in unread]:
        return f"the log lacks its column `{lacking[0]}`. Add that to `exclude_columns`"
    if outline.identity is not None and not set(key or outline.columns) <= set(outline.identity):
        return "the log's deletes lack its `key`. Remove that setting, or give it REPLICA IDENTITY FULL"
    return None


def unconfirmed_columns(table: Table, known: Followed, outline: Outline) -> Iterator[str]:
    """Yield what is wrong with each new column that may bring private values, or that the settings refuse."""
    before, now = names_here(table, known.columns), names_here(table, outline.columns)
    privacy = privacy_of(table, {*before.values(), *now.values()})
    private = {*privacy.exclude_columns, *privacy.mask}
    changed = [name for name, kind in outline.columns.items() if known.columns.get(name) != kind]
    present = {now[name]: kind for name, kind in outline.columns.items()}
    lost = [before[name] for name, kind in known.columns.items() if present.get(before[name]) != kind]
    for column in (now[name] for name in changed if now[name] not in {*private, *table.columns}):
        if gone := [name for name in lost if name in private and column not in before.values()]:
            yield (
                f"the private column `{gone[0]}` has gone or changed, and `{column}` is new. If it was renamed, add "
                f"`renamed: {{{gone[0]}: {column}}}`. If `{column}` may be stored, declare it in `columns`."
            )
        elif table.schema_changes == "refuse":
            yield f"`{column}` is new or has another type, and `schema_changes` is refuse. Declare it in `columns`."


def is_same_table(known: Followed, outline: Outline) -> bool:
    """Whether the two are one table, under whatever names."""
    return known.id == outline.id or bool(outline.files and known.facts.get("files") == outline.facts["files"])


def unprotected_successor(
    lake: Lake, table: Table, outline: Outline, followed: Mapping[str, Followed], present: Collection[str]
) -> Iterator[str]:
    """Yield what is wrong if a new table was a synced one, and its load would bring what that one keeps out."""
    database, here = table.database, names_here(table, outline.columns).values()
    for name, known in followed.items():
        is_alike = name not in present and known.columns == outline.columns
        old = database.identify(name) if name != table.name and (is_alike or is_same_table(known, outline)) else None
        if not old or settings_checks.has_own_settings(database, outline.name, old.source_name):
            continue
        if (log := lake.find(old.raw_log, "raw_log")) and (definition := log.state.definition):
            was, now = definition.privacy, privacy_of(table, here)
            private = {*was.exclude_columns, *was.mask} & set(here)
            if (was.where and not now.where) or not all(now.keeps_private(c, c in was.hashed) for c in private):
                yield settings_checks.unprotected(outline.name, f"was renamed from {old.source_name}")
            elif log.state.erased:
                yield (
                    f"it was renamed from {name}, and its load would bring back the rows that were erased there. Add "
                    f"it to `exclude`. Or add `{outline.name}: {{}}` under `tables`, sync, and erase them again."
                )


def _schema_key(server: Server, outlines: Mapping[str, Outline]) -> str:
    return fingerprint(server.url, {name: outline.definition for name, outline in outlines.items()})


@cached(LRUCache(8), key=_schema_key, lock=Lock())
def _schema_of(server: Server, outlines: Mapping[str, Outline]) -> DatabaseSchema:
    """Reflection takes many queries, so a process does it again only after a migration."""
    tables = reflection.from_database(server.url)
    for name, table in tables.items():
        for column in table.columns:  # what earlier rows got is read from the source, and never worked out
            column.default, column.has_default, column.is_generated = None, False, False
        if name in outlines:
            server.adjust(table, outlines[name])
    return DatabaseSchema(tables)
