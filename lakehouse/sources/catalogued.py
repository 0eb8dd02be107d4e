"""What the catalog alone tells of a database's tables, with no listing of their files and no visit to the source.

A table that is to be synced comes from `Sources.table`, which does both. A sensor has no time for that, and gives the
same `table_settings.table_at` what the last sync found. Dagster's definitions must load whatever is wrong with a table,
and without reading each one's metadata, so they get an `outline`.
"""

from lakehouse.config import Config, Database, Source, Table, TableId
from lakehouse.iceberg.lake import Lake
from lakehouse.model import Definition
from lakehouse.sources import table_settings
from lakehouse.sources.database_schema import DatabaseSchema
from lakehouse.sources.files.discovery.places import Place


def names(lake: Lake, database: Database) -> list[str]:
    """Return the tables that are declared or have been synced. Of the latter, none if only Spark reads the catalog."""
    if database.declared_table:
        return [database.declared_table.name]

    def is_its_own(table: TableId) -> bool:
        # Where the name alone tells, that spares reading the table's metadata.
        is_plain = len(lake.config.table_ids(table.name)) == 1 and database.is_wanted(table.source_name)
        return is_plain or bool(place_of(lake, table))

    return [table.name for table in logged(lake, database) if is_its_own(table)] if lake.metadata.is_readable else []


def logged(lake: Lake, database: Database) -> list[TableId]:
    """Return the tables that have a raw log. Some may be no longer wanted, or of a database with a longer name."""
    listed = lake.tables_in(database.bookkeeping_prefix + database.name)
    found = [table for name in listed if (table := database.identify(name)) and table.raw_log == name]
    return sorted(found, key=lambda table: table.name)


def definition(lake: Lake, table: TableId) -> Definition | None:
    """Return what the last sync stored of the table, unless it found that in another database."""
    log = lake.opening_older_formats().find(table.raw_log, "raw_log")
    stored = log.state.definition if log else None
    return stored if stored and stored.found_at and stored.found_at.database == table.database.name else None


def last_place(lake: Lake, table: TableId) -> Place | None:
    """Return where the last sync found the table."""
    at = stored.found_at if (stored := definition(lake, table)) else None
    return Place(at.source_name, at.folder, at.format) if at else None


def place_of(lake: Lake, table: TableId) -> Place | None:
    """Return where the last sync found the table, if it is still wanted."""
    place = last_place(lake, table)
    return place if place and table.database.is_wanted(place.source_name) else None


def as_last_synced(lake: Lake, database: Database, name: str) -> Table | None:
    """Return a table to watch: with its settings and the key that it has so far, but without the source's schema."""
    if database.declared_table:
        return lake.config.tables[name]
    place = place_of(lake, table) if (table := database.identify(name)) else None
    return table_settings.table_at(lake, database, place, DatabaseSchema()) if place else None


def outline(config: Config, database: Database, name: str) -> Table:
    """Return as much of a table as its name and the configuration tell: enough to name its steps, not to run one."""
    if database.declared_table:
        return config.tables[name]
    table = database.identify(name) or TableId(database, name, name)
    settings = database.settings_of(table.source_name)
    in_definitions = ("history", "description", "freshness_minutes", "audit", "group", "owners")
    shown = {key: settings[key] for key in in_definitions if key in settings}
    source = Source.model_construct(path=database.path)
    return Table.found(table, {"source": source, "key": [], "columns": {}, **shown}, config.file.parent)
