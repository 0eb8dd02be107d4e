"""Give a table that was found in a database the settings that a declared table would have."""

from collections.abc import Callable, Mapping
from typing import Any

from pydantic import ValidationError

from lakehouse.columns.column_names import column_name, column_names, find_column
from lakehouse.columns.column_types import spell
from lakehouse.config import Database, Table, TableId
from lakehouse.config.database import overlaid
from lakehouse.config.table import Cascade, SourceSchema
from lakehouse.errors import ConfigError
from lakehouse.formats.capabilities import LIVE
from lakehouse.formats.debezium.json_values import DOCUMENT_ID
from lakehouse.iceberg.lake import Lake
from lakehouse.sources.database_schema import DatabaseSchema
from lakehouse.sources.files.discovery.places import Place
from lakehouse.sources.schemas.source_tables import ForeignKey, SourceTable

Key = list[str] | None


def table_at(
    lake: Lake,
    database: Database,
    place: Place,
    schema: DatabaseSchema,
    is_mixed: bool = False,
    key_in_changes: Callable[[Key], Key] = lambda so_far: so_far,
) -> Table:
    """Return the table, from the database's settings and schema. Raises ConfigError if they do not fit together.

    Where neither gives its key, `key_in_changes` is asked, with the key that the table has so far.
    `is_mixed` says that its files hold other tables' events too.
    """
    table_id, described = database.table_id(place.source_name), schema.table(place.source_name)
    source = {"path": f"{database.path}/{place.folder}".rstrip("/")}
    if not database.is_live:
        source["format"] = place.format
    if is_mixed:  # whose rows to take from the files that tables share
        source["table"] = ".".join(place.source_name.split(".")[-2:])
    elif place.format == "dms":
        source["table"] = place.source_name
    written = database.settings_of(schema.root_of(place.source_name) or place.source_name)
    settings = overlaid({"source": source, "mask_key": database.mask_key}, written)
    renamed = _renamed(settings)
    seen, said = _renamed({"renamed": schema.renamed.get(table_id.name, {})}), {*renamed, *renamed.values()}
    renamed |= {old: new for old, new in seen.items() if old != new and not {old, new} & said}
    own = column_names(column.name for column in (described.columns if described else ()))

    def here(column: str) -> str:
        if column == DOCUMENT_ID and place.format == "debezium" and not described:
            return column
        name = own.get(column) or find_column(column, own.values()) or column_name(column)
        return renamed.get(name, name)

    key = settings.get("key", described.key if described else None)
    if key is None:
        key = key_in_changes(_key_so_far(lake, table_id))
    settings |= {"key": [here(column) for column in key or ()], "renamed": renamed}
    settings["columns"] = {here(column): kind for column, kind in settings.get("columns", {}).items()}
    settings["keep_when_null"] = [here(column) for column in settings.get("keep_when_null", ())]
    added_by_dms = (settings["source"].get("timestamp_column"), *settings["source"].get("extra_columns", ()))
    if (sequence := settings.get("sequence_by")) and sequence not in added_by_dms:
        settings["sequence_by"] = here(sequence)
    if not key:  # the defaults may ask for what needs one
        settings |= {"history": False, "soft_delete": None, "keep_when_null": []}
    known = _source_schema(database, place, schema, described, here, renamed) if described else None
    try:
        table = Table.found(table_id, settings, lake.config.file.parent, place.folder, key is not None, known)
    except ValidationError as error:
        details = error.errors()[0]
        raise ConfigError(f"{table_id.name}: {details.get('ctx', {}).get('error') or details['msg']}") from None
    if database.is_live:  # no setting can choose this format
        table.source = table.source.model_copy(update={"path": "", "format": LIVE})
    return table


def _source_schema(
    database: Database,
    place: Place,
    schema: DatabaseSchema,
    table: SourceTable,
    here: Callable[[str], str],
    renamed: Mapping[str, str],
) -> SourceSchema:
    every, is_dms = {here(column.name): column for column in table.columns}, place.format == "dms"
    # DMS leaves a generated column out, and SQL Server's DDL does not give its type.
    logged = {name: c for name, c in every.items() if not c.is_generated or (not is_dms and c.definition != "text")}
    return SourceSchema(
        types={name: c.type_in_dms if is_dms and c.type_in_dms else spell(c.type) for name, c in logged.items()},
        encodings={name: column.encoding for name, column in logged.items() if column.encoding},
        defaults={name: c.default for name, c in logged.items() if c.not_null and c.default is not None},
        all_defaults={name: column.default for name, column in every.items() if column.has_default},
        not_null=tuple(name for name, column in every.items() if column.not_null),
        json_columns=tuple(name for name, column in every.items() if column.definition in ("json", "jsonb")),
        generated=tuple(name for name, column in every.items() if column.is_generated),
        definitions={name: column.definition for name, column in every.items()},
        source_names={name: column.name for name, column in every.items()},
        labels={name: column.labels for name, column in every.items() if column.labels},
        cascades=tuple(_cascade(database, place, key, renamed) for key in table.foreign_keys if key.unlogged),
        cascades_to=tuple(database.table_name(_beside(place, one)) for one in schema.children.get(table.full_name, ())),
        partitions=schema.partitions_of(table),
    )


def _cascade(database: Database, place: Place, reference: ForeignKey, renamed: Mapping[str, str]) -> Cascade:
    parent = _beside(place, reference.parent)
    there = _renamed(database.settings_of(parent))
    return Cascade(
        tuple(renamed.get(name, name) for name in map(column_name, reference.columns)),
        database.table_name(parent),
        tuple(there.get(name, name) for name in map(column_name, reference.parent_columns)),
        reference.unlogged,
    )


def _renamed(settings: Mapping[str, Any]) -> dict[str, str]:
    return {column_name(old): column_name(new) for old, new in settings.get("renamed", {}).items()}


def _beside(place: Place, name: str) -> str:
    """Return another table's name with the schema, which mysqldump leaves out."""
    schema = place.source_name.rpartition(".")[0]
    return name if "." in name or not schema else f"{schema}.{name}"


def _key_so_far(lake: Lake, table_id: TableId) -> Key:
    """A table that has been published keeps its key when the schema no longer has it."""
    log = lake.find(table_id.raw_log, "raw_log") if lake.find(table_id.name, "table") else None
    return log.state.definition.key if log and log.state.definition else None
