"""Name the connector's defaults that can lose a change or a value, as far as the files or the schema give them away."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from lakehouse.config import Database
from lakehouse.formats.file_names import is_parquet
from lakehouse.sources.files.discovery import contents, survey
from lakehouse.sources.files.listing import SIDECAR, LandedFile, Landing
from lakehouse.sources.schemas.source_tables import ORACLE, POSTGRES, SQL_SERVER, SourceTable, find_table
from lakehouse.wording import some_of

SHOWN_NAMES = 3
LARGE_TYPES = {
    *("text", "json", "jsonb", "xml", "bytea", "blob", "clob", "nclob", "ntext", "image"),
    *("mediumtext", "longtext", "mediumblob", "longblob"),
}

NO_BEFORE_IMAGE = (
    "DMS writes an update of a key without the old key, so the old row stays. "
    "Add a mapping rule for the key's before-image, and name its columns in `source.previous_key`"
)
NO_HEADER = "DMS writes no header, so a change of columns cannot be seen. Set the endpoint's `AddColumnName`"
CUT_VALUES = "DMS cuts a large value at `LobMaxSize`. Raise that, and set the task's `FailTasksOnLobTruncation`"
NULL_IF_UNCHANGED = (
    "DMS can write null for a large value that an update left alone. "
    "Set REPLICA IDENTITY FULL, or list the column in `keep_when_null`"
)
UNSIZED = "DMS rounds a `numeric` without a precision to 6 places, and cuts a `varchar` without a length. Give a size"
DMS_TRUNCATES = "DMS captures no TRUNCATE from this database. Use DELETE, or reload the table after one"
PARTIAL_UPDATES = "Oracle logs only the columns that an update changes. Add supplemental logging of all columns"
DMS_KEYLESS = "DMS writes an update without the old row, so a table without a key keeps both. Give it a `key`"
SKIPPED_TRUNCATES = "Debezium skips a TRUNCATE by default. See that the connector has `skipped.operations=none`"
NO_OLD_ROW = "PostgreSQL sends no update or delete of a table without a key. Set its REPLICA IDENTITY to FULL"
NULL_BECOMES_DEFAULT = (
    "A null can be written as the column's default. Confluent's Avro and Parquet writers always do that. "
    "Have the sink write JSON, and set `replace.null.with.default=false` on each converter and transform"
)
NO_TYPES = "The events have no schema, so a decimal's scale and a time's unit are unknown. Give the database a `schema`"
DROPPED_DELETES = (
    "These events are flattened without `__deleted`, which drops every delete. "
    "Set the transform's `delete.tombstone.handling.mode` to rewrite"
)
NO_DOCUMENT_KEYS = "A MongoDB delete names its document only in the Kafka key. Set the sink's `store.kafka.keys`"
GENERATED = "PostgreSQL before 18 leaves a generated column out of every change. Exclude it, and compute it in a report"
CASCADES = "MySQL before 9.6 logs nothing of what a foreign key cascades to. Have the application change these rows"
PARTITIONS = "No log has the rows of a partition that is dropped, detached or attached. Load the table again after that"


def risks(landing: Landing, database: Database, schema: Mapping[str, SourceTable]) -> list[str]:
    """Return a line for each risk, with its cure and the tables or columns that it concerns. It reads few files."""
    found: dict[str, list[str]] = {}
    for name, (file_format, files) in survey.guess_files(landing, schema).items():
        if not database.is_wanted(name):
            continue
        settings, table = database.settings_of(name), find_table(schema, name)
        of_format = _of_debezium if file_format == "debezium" else _of_dms
        for risk, column in (*of_format(landing, files, table, settings), *_of_any(schema, table)):
            if column not in settings.get("exclude_columns", ()):
                found.setdefault(risk, []).append(f"{name}.{column}" if column else name)
    return [
        f"{risk}. This concerns {some_of(list(dict.fromkeys(names)), SHOWN_NAMES)}." for risk, names in found.items()
    ]


def _of_any(schema: Mapping[str, SourceTable], table: SourceTable | None) -> Iterator[tuple[str, str]]:
    if table and any(key.unlogged for key in table.foreign_keys):
        yield CASCADES, ""
    if table and table.full_name in (other.partition_of for other in schema.values()):
        yield PARTITIONS, ""


def _of_dms(
    landing: Landing, files: Sequence[LandedFile], table: SourceTable | None, settings: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    """Yield each risk with the column that it concerns, if any."""
    source = settings.get("source", {})
    named = {
        name.lower()
        for file in contents.ends(files)[-1:]
        for name in contents.columns_in(landing, file, "dms", source.get("encoding"))
    }
    if files and not named and not any(is_parquet(file.path) for file in files):
        yield NO_HEADER, ""
    if not settings.get("key", table.key if table else True):
        yield DMS_KEYLESS, ""
    elif not source.get("previous_key") and not any(name.startswith("bi_") for name in named):
        yield NO_BEFORE_IMAGE, ""
    if not table:
        return
    if table.dialect in (POSTGRES, SQL_SERVER):
        yield DMS_TRUNCATES, ""
    if table.dialect == ORACLE and not table.replica_identity_full:
        yield PARTIAL_UPDATES, ""
    for column in table.columns:
        is_large = column.definition in LARGE_TYPES or column.definition.endswith("[]")
        if is_large or (table.dialect == SQL_SERVER and column.definition in ("varchar", "nvarchar", "varbinary")):
            yield CUT_VALUES, column.name
        if table.dialect == POSTGRES and column.definition in ("decimal", "varchar"):
            yield UNSIZED, column.name
        is_kept = table.replica_identity_full or column.name in settings.get("keep_when_null", ())
        if table.dialect == POSTGRES and is_large and not is_kept and column.name not in table.key:
            yield NULL_IF_UNCHANGED, column.name


def _of_debezium(
    landing: Landing, files: Sequence[LandedFile], table: SourceTable | None, settings: Mapping[str, Any]
) -> Iterator[tuple[str, str]]:
    newest = contents.ends(files)[-1:]
    event = contents.first_event(landing, newest)
    has_keys = any(SIDECAR.fullmatch(file.path) for file in files)
    if event and event.is_document:
        yield from [] if has_keys else [(NO_DOCUMENT_KEYS, "")]
        return
    yield SKIPPED_TRUNCATES, ""
    if event and not event.fields and not table:
        yield NO_TYPES, ""
    if not has_keys and any(contents.is_flattened_without_deletes(landing, file) for file in newest):
        yield DROPPED_DELETES, ""
    for name, field in event.fields.items() if event else ():
        if field.is_nullable and field.default is not None:
            yield NULL_BECOMES_DEFAULT, name
    if table and table.dialect == POSTGRES and not table.key and not table.replica_identity_full:
        yield NO_OLD_ROW, ""
    for column in table.columns if table else ():
        if column.has_default and not column.not_null:
            yield NULL_BECOMES_DEFAULT, column.name
        if column.is_generated and table and table.dialect == POSTGRES:
            yield GENERATED, column.name
