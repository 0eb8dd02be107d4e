"""A database's `schema` setting, read from its dump or its URL, and what there is to ask of it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from lakehouse.aws import clients
from lakehouse.aws.sdk import aws_errors
from lakehouse.config import Config, Database
from lakehouse.config.base import shown_place, with_environment
from lakehouse.errors import ConfigError, UnreadableFileError
from lakehouse.formats.text import decoded
from lakehouse.sources.schemas.source_tables import SourceTable, find_table, root_of


@dataclass(frozen=True)
class DatabaseSchema:
    """The source's tables, as the setting `schema` describes them."""

    tables: Mapping[str, SourceTable] = field(default_factory=dict)
    """By their full names."""
    faults: Mapping[str, str] = field(default_factory=dict)
    """Why each of these tables could not be read from the dump."""
    renamed: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """The columns that the catalog has shown to be renamed, by their table's name here."""

    def table(self, source_name: str) -> SourceTable | None:
        """Return the one table that a name stands for, in any case. Either side may lack the schema."""
        return find_table(self.tables, source_name)

    def fault(self, source_name: str) -> str | None:
        return next((text for table, text in self.faults.items() if table.lower() == source_name.lower()), None)

    def besides(self, source_names: Iterable[str]) -> list[str]:
        """Return the tables that none of these names stands for."""
        named = {table.full_name for table in map(self.table, source_names) if table}
        return [name for name in self.tables if name not in named]

    @cached_property
    def roots(self) -> dict[str, str]:
        """The table that each of PostgreSQL's partitions belongs to, through any number of levels."""
        partitions = [table for table in self.tables.values() if table.partition_of]
        found = {table.full_name: root_of(self.tables, table).full_name for table in partitions}
        return {name: root for name, root in found.items() if name != root}

    def root_of(self, source_name: str) -> str | None:
        """Return the table that a partition belongs to, or None if it is no partition."""
        table = self.table(source_name) if self.roots else None
        return self.roots.get(table.full_name) if table else None

    def partitions_of(self, table: SourceTable) -> tuple[str, ...]:
        return tuple(name for name, root in self.roots.items() if root == table.full_name)

    @cached_property
    def children(self) -> dict[str, list[str]]:
        """The tables to which MySQL passes each one's deletes or updates on."""
        children: dict[str, list[str]] = {}
        for name, table in self.tables.items():
            for parent in dict.fromkeys(key.parent for key in table.foreign_keys if key.unlogged):
                children.setdefault(parent, []).append(name)
        return children


def read_database_schema(config: Config, database: Database, s3: Any = None) -> DatabaseSchema:
    """Return the database's schema, which is empty if it names none. Raises ConfigError if it cannot be read."""
    if not (place := with_environment(database.schema_place or "")):
        return DatabaseSchema()
    from lakehouse.sources.schemas import reflection

    if reflection.is_database_url(place):
        return DatabaseSchema(reflection.from_database(place))
    shown = shown_place(database.schema_place or "")
    try:
        if address := re.fullmatch(r"s3://([\w.-]+)/(.*)", place):
            with aws_errors(f"Reading {shown}"):
                found = (s3 or clients.client(config, "s3")).get_object(Bucket=address[1], Key=address[2])
                content = found["Body"].read()
        else:
            content = Path(place).read_bytes()
    except OSError as error:
        raise ConfigError(
            f"Cannot read {shown}, the schema of {database.name}: {error.strerror}. "
            "Give the path of a dump, or a URL such as postgresql://user:password@host:5432/database."
        ) from None
    return _parsed_dump(content, shown, database.defaults.get("source", {}).get("encoding"))


@lru_cache(maxsize=8)
def _parsed_dump(content: bytes, place: str, encoding: str | None) -> DatabaseSchema:
    """A process that syncs again and again need not parse hundreds of tables each time."""
    from lakehouse.sources.schemas import dump

    faults: dict[str, str] = {}
    try:
        return DatabaseSchema(dump.from_dump(decoded(content, encoding), place, faults), faults)
    except UnreadableFileError as error:
        raise ConfigError(f"Cannot read {place}: {error}.") from None
