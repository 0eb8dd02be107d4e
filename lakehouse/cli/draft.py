"""Write the lakehouse.yaml that `init` drafts from landed files, with each guess marked."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter, ValidationError

from lakehouse.config import Database, Table
from lakehouse.config.base import ENVIRONMENT_REFERENCE, Name
from lakehouse.errors import ConfigError, LakehouseError
from lakehouse.sources.files.discovery.guessing import Guess
from lakehouse.sources.files.discovery.survey import FoundTable, Surveyed
from lakehouse.sources.schemas.reflection import is_database_url
from lakehouse.wording import counted

SHOWN_TABLES = 20
YAML_WORDS = ("null", "true", "false", "yes", "no", "on", "off")
WAREHOUSE_LINE = "warehouse: warehouse  # or s3://bucket/prefix"


def of_tables(tables: Sequence[FoundTable], folder: Path) -> str:
    """Return a configuration with an entry of `tables:` for each, for a file in this folder."""
    lines = [
        "# Inferred from samples of the files. Check each GUESS against the source, the keys above all.",
        WAREHOUSE_LINE,
        "",
        "tables:",
    ]
    return "\n".join([*lines, *(line for table in tables for line in _table(table, folder))])


def _table(table: FoundTable, folder: Path) -> Iterator[str]:
    guess = table.guess
    yield f"  {_scalar(table.name)}:"
    yield from _source(table, folder)
    yield f"    key: {_list(guess.key)}  # {'' if guess.is_key_stated else 'GUESS: '}{guess.key_reason}"
    if guess.sequence_by:
        yield f"    sequence_by: {_scalar(guess.sequence_by)}  # GUESS: DMS's own order"
    if guess.perhaps_renamed:
        pairs = ", ".join(f"{_scalar(old)}: {_scalar(new)}" for old, new in guess.perhaps_renamed.items())
        yield f"    # renamed: {{{pairs}}}  # GUESS: one went as the other came. If it was renamed, use this line"
    yield from _columns(guess)
    yield ""


def _source(table: FoundTable, folder: Path) -> Iterator[str]:
    guess = table.guess
    yield "    source:"
    if table.load_parts:
        yield f"      # GUESS: the subfolders {_list(table.load_parts)} are one parallel load, and not tables"
    yield f"      path: {_path(table.path, folder)}"
    if guess.is_debezium:
        yield "      format: debezium"
    if table.transactions_path:
        yield f"      transactions_path: {_path(table.transactions_path, folder)}"
        yield f"      table: {_scalar(table.source_table)}  # GUESS: from the folder names"
    if guess.timestamp_column:
        yield f"      timestamp_column: {_scalar(guess.timestamp_column)}  # GUESS: DMS's commit time"
    if guess.extra_columns:
        yield "      extra_columns:  # GUESS: added by DMS"
        yield from (f"        {_scalar(name)}: {_type(kind)}" for name, kind in guess.extra_columns.items())
    if guess.previous_key:
        yield f"      previous_key: {_list(guess.previous_key)}  # GUESS: the key's before-image"
    if guess.null_value:
        yield f"      null_value: {json.dumps(guess.null_value)}  # GUESS: it stands among numbers or dates"
    if guess.older_layouts:
        yield "      older_layouts:  # GUESS: some files have fewer columns"
        yield from (f"        - {_list(layout)}" for layout in guess.older_layouts)


def _columns(guess: Guess) -> Iterator[str]:
    if guess.is_named:
        yield "    columns:"
    else:
        yield "    columns:  # GUESS: the files have no header, so give these their real names"
    for name, kind in guess.columns.items():
        line = f"      {_scalar(name)}: {_type(kind)}"
        if name in guess.notes:
            yield f"{line}  # GUESS: {guess.notes[name]}"
        else:
            yield line if name in guess.stated else f"{line}  # GUESS"
    if guess.dropped:
        yield f"      # Not in the newest events: {', '.join(guess.dropped)}"


class DmsColumns(NamedTuple):
    """The settings for the columns that DMS adds."""

    timestamp_column: str | None = None
    extra_columns: tuple[tuple[str, str], ...] = ()
    sequence_by: str | None = None
    previous_key: tuple[str, ...] = ()


def entry(name: str, path: str, schema: str | None) -> Database:
    """Return the database that the command's options describe."""
    try:
        TypeAdapter(Name).validate_python(name)
        database = Database.model_validate({"path": path, "schema": schema})
    except ValidationError as error:  # its own text would quote the URL
        raise ConfigError(error.errors()[0]["msg"].removeprefix("Value error, ")) from None
    database._name = name
    return database


def of_database(database: Database, tables: Sequence[Surveyed], folder: Path) -> str:
    """Return a configuration with one entry of `databases:`, for a file in this folder."""
    lines = [WAREHOUSE_LINE, "", "databases:", f"  {_scalar(database.name)}:"]
    lines.append(f"    path: {_path(database.path, folder)}")
    if database.schema_:
        lines.append(f"    schema: {_schema(database, database.schema_, folder)}")
    common = _common_columns(tables)
    if any(common):
        lines.append("    defaults:  # GUESS: the columns that DMS adds")
        lines += _indented(6, _settings(common))
    entries = []
    for table in tables:
        settings = list(_settings(_own_columns(table, common)))
        if settings:
            entries.append(f"{_scalar(table.source_name)}:  # GUESS: the columns that DMS adds")
            entries += _indented(2, settings)
        if table.key is None and table.has_column_names:
            hint = f"  # key: {_list(table.likely_key)}" if settings else f"# {_key_line(table)}"
            entries.append(f"{hint}  # GUESS: check it, then use this line")
    if entries:
        is_used = any(not entry.startswith("#") for entry in entries)
        lines += ["    tables:" if is_used else "    # tables:", *_indented(6, entries)]
    return "\n".join([*lines, ""])


def url_to_write(name: str, url: str) -> tuple[str, list[str]]:
    """Return what stands for a URL in the file, and any variable that the user must then set."""
    if not _has_secret(url):
        return url, []
    variable = next((key for key, value in os.environ.items() if value == url), _variable(name))
    return f"${{env:{variable}}}", [] if os.environ.get(variable) == url else [variable]


def of_live(name: str, url: str) -> str:
    """Return a configuration with one database, which has only its URL."""
    shown = url if ENVIRONMENT_REFERENCE.fullmatch(url) else _scalar(url)
    return "\n".join([WAREHOUSE_LINE, "", "databases:", f"  {_scalar(name)}:", f"    url: {shown}", ""])


def live_tables(database: str, found: Mapping[str, Table | LakehouseError]) -> Iterator[str]:
    """Yield the lines that list a live database's tables, and all of those that cannot be synced."""
    yield f"{database} has {counted(len(found), 'table')}."
    tables = [table for table in found.values() if isinstance(table, Table)]
    for table in tables[:SHOWN_TABLES]:
        yield f"  {table.name}: " + (f"key ({', '.join(table.key)})" if table.key else "no key")
    if len(tables) > SHOWN_TABLES:
        yield f"  and {len(tables) - SHOWN_TABLES} more"
    yield from (f"! {error}" for error in found.values() if isinstance(error, LakehouseError))


def findings(database: Database, tables: Sequence[Surveyed]) -> Iterator[str]:
    """Yield the lines that say what was found, and what is left to do."""
    yield f"{database.name} has {counted(len(tables), 'table')}."
    known = [table for table in tables if table.key is not None]
    for table in known[:SHOWN_TABLES]:
        key = f"key ({', '.join(table.key)})" if table.key else "no key"
        yield f"  {database.table_name(table.source_name)}: {key}, from {table.key_source}"
    for source, count in Counter(table.key_source for table in known[SHOWN_TABLES:]).items():
        yield f"  and {count} more, with keys from {source}"

    if unknown := [table for table in tables if table.key is None and table.has_column_names]:
        yield "These have no known key, so they are logged but not published. Check each line, and add it to `tables`:"
        for table in unknown:
            reason = "a guess from its rows" if table.likely_key else "its rows repeat, so it may have none"
            yield f"  {_key_line(table)}  # {reason}"
    if unnamed := [table.source_name for table in tables if not table.has_column_names]:
        yield "These have files without a header, which are held until `schema` names a dump or a URL that has them:"
        yield f"  {', '.join(unnamed)}"

    if any(common := _common_columns(tables)):
        yield "DMS seems to add columns of its own, so these are under `defaults`:"
        yield from _indented(2, _settings(common))
    if database.schema_ and _has_secret(database.schema_):
        variable = _variable(database.name)
        yield f"The schema's URL was not written down, for its password. Put it in the variable {variable}."


def _schema(database: Database, place: str, folder: Path) -> str:
    if _has_secret(place):
        return f"${{env:{_variable(database.name)}}}"
    return _scalar(place) if is_database_url(place) or "${" in place else _path(place, folder)


def _has_secret(place: str) -> bool:
    """Whether this is a URL with a password, or with options, among which drivers take one under many names."""
    written = ENVIRONMENT_REFERENCE.sub("", place)
    return is_database_url(place) and bool(re.search(r"://[^:]*:[^@].*@|[?;]", written))


def _variable(database: str) -> str:
    return f"{database.upper()}_URL"


def _common_columns(tables: Sequence[Surveyed]) -> DmsColumns:
    """Return what most tables say. DMS adds the same to all, but for before-images, which follow each table's key."""
    timestamps = Counter(table.timestamp_column for table in tables if table.timestamp_column)
    extra = {name: kind for table in tables for name, kind in table.extra_columns.items() if not name.startswith("bi_")}
    timestamp = timestamps.most_common(1)[0][0] if timestamps else None
    sequence = next((table.sequence_by for table in tables if table.sequence_by in extra), timestamp)
    return DmsColumns(timestamp, tuple(extra.items()), sequence)


def _own_columns(table: Surveyed, common: DmsColumns) -> DmsColumns:
    """Return what the table needs beside the defaults."""
    timestamp = table.timestamp_column if table.timestamp_column != common.timestamp_column else None
    extra = tuple(pair for pair in table.extra_columns.items() if pair[0] not in dict(common.extra_columns))
    sequence = timestamp if common.sequence_by == common.timestamp_column else None
    return DmsColumns(timestamp, extra, sequence, tuple(table.previous_key))


def _settings(columns: DmsColumns) -> Iterator[str]:
    if columns.timestamp_column or columns.extra_columns:
        yield "source:"
    if columns.timestamp_column:
        yield f"  timestamp_column: {_scalar(columns.timestamp_column)}"
    if columns.extra_columns:
        pairs = ", ".join(f"{_scalar(name)}: {_type(kind)}" for name, kind in columns.extra_columns)
        yield f"  extra_columns: {{{pairs}}}"
    if columns.previous_key:
        yield f"  previous_key: {_list(columns.previous_key)}"
    if columns.sequence_by:
        yield f"sequence_by: {_scalar(columns.sequence_by)}"


def _key_line(table: Surveyed) -> str:
    return f"{_scalar(table.source_name)}: {{key: {_list(table.likely_key)}}}"


def _indented(spaces: int, lines: Iterator[str] | Sequence[str]) -> list[str]:
    return [" " * spaces + line for line in lines]


def _path(path: str, folder: Path) -> str:
    near = not path.startswith("s3://") and Path(path).is_relative_to(folder.resolve().parent)
    return _scalar(os.path.relpath(path, folder.resolve()) if near else path)


def _type(spelling: str) -> str:
    """Return a type as YAML. One with a comma is quoted, so that it can be moved into {braces} too."""
    return spelling if re.fullmatch(r"[\w<>()]+", spelling) else _quoted(spelling)


def _scalar(text: str) -> str:
    is_plain = re.fullmatch(r"(?:[A-Za-z_]|\.*/)(?:[\w./:-]*\w)?", text) and text.lower() not in YAML_WORDS
    return text if is_plain else _quoted(text)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _list(items: Sequence[str]) -> str:
    return f"[{', '.join(map(_scalar, items))}]"
