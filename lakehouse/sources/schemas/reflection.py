"""Connect to a live database, and read its tables by SQLAlchemy's reflection. Errors never show the password."""

import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from lakehouse.errors import ConfigError, SourceUnavailableError
from lakehouse.sources.schemas import sql_types
from lakehouse.sources.schemas.source_tables import (
    MYSQL,
    POSTGRES,
    SQL_SERVER,
    ForeignKey,
    SourceColumn,
    SourceTable,
    full_name,
    lift_foreign_keys,
)
from lakehouse.sources.schemas.sql_types import set_default
from lakehouse.sources.schemas.statements import tokenize

if TYPE_CHECKING:
    from sqlalchemy import URL, Connection, Inspector

SYSTEM_SCHEMAS = {"information_schema", "performance_schema", "mysql", "sys", "cdc"}
# Reflection leaves out replica identities, partitions, the sizes of domains and the types of extensions.
POSTGRES_TABLES = """
    SELECT n.nspname, c.relname, c.relreplident = 'f',
        (SELECT array_agg(a.attname::text ORDER BY array_position(i.indkey::int2[], a.attnum))
         FROM pg_index i JOIN pg_attribute a ON a.attrelid = i.indrelid
             AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])
         WHERE i.indrelid = c.oid AND i.indisreplident),
        (SELECT pn.nspname || '.' || p.relname
         FROM pg_inherits h JOIN pg_class p ON p.oid = h.inhparent JOIN pg_namespace pn ON pn.oid = p.relnamespace
         WHERE h.inhrelid = c.oid AND c.relispartition)
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.relkind IN ('r', 'p')
"""
POSTGRES_DOMAINS = """
    SELECT n.nspname || '.' || t.typname, format_type(t.typbasetype, t.typtypmod)
    FROM pg_type t JOIN pg_namespace n ON n.oid = t.typnamespace WHERE t.typtype = 'd' ORDER BY t.oid
"""
POSTGRES_ENUMS = """
    SELECT n.nspname || '.' || t.typname, array_agg(e.enumlabel::text ORDER BY e.enumsortorder)
    FROM pg_enum e JOIN pg_type t ON t.oid = e.enumtypid JOIN pg_namespace n ON n.oid = t.typnamespace GROUP BY 1
"""
POSTGRES_COLUMNS = """
    SELECT n.nspname || '.' || c.relname, a.attname, format_type(a.atttypid, a.atttypmod)
    FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') AND a.attnum > 0 AND NOT a.attisdropped
"""

# The drivers that we install, for URLs that name none.
DRIVERS = {
    "postgres": "postgresql+psycopg2",
    "postgresql": "postgresql+psycopg2",
    "mysql": "mysql+pymysql",
    "mariadb": "mariadb+pymysql",
}
DIALECTS = {"postgresql": POSTGRES, "mariadb": MYSQL, "mssql": SQL_SERVER}
CONNECT_SECONDS = 15


def is_database_url(text: str) -> bool:
    """Whether the text is a URL such as `postgresql://host/shop`, and neither a dump nor the path of one."""
    return bool(re.match(r"(?!s3a?:|file:)[a-z][\w+]*://", text))


def from_database(url: str) -> dict[str, SourceTable]:
    """Return a database's tables by their full names. Raises LakehouseError."""
    with connect(url) as connection:
        return Reflection(connection).tables()


@contextmanager
def connect(url: str) -> Iterator["Connection"]:
    """Open a connection. Raises ConfigError for a wrong URL or a missing driver, and else LakehouseError."""
    import sqlalchemy

    address = parse_url(url)
    shown = shown_url(address)
    try:
        engine = sqlalchemy.create_engine(address, poolclass=sqlalchemy.NullPool)
    except ImportError as error:
        raise ConfigError(f"{shown} needs a driver. Install it: pip install {error.name}") from None
    except sqlalchemy.exc.ArgumentError:
        raise ConfigError(f"{shown} names no known database. Start it with postgresql:// or mysql://") from None
    try:
        with engine.connect() as connection:
            yield connection
    except sqlalchemy.exc.SQLAlchemyError as error:
        reason = " ".join(str(getattr(error, "orig", None) or error).split())
        raise SourceUnavailableError(f"Cannot read {shown}: {_without_passwords(reason, address)}") from None


def dialect_of(connection: "Connection") -> str:
    """Return the dialect of a connection, under the name that dumps have for it."""
    return DIALECTS.get(connection.dialect.name, connection.dialect.name)


class Reflection:
    """What one connection tells of its database."""

    def __init__(self, connection: "Connection") -> None:
        import sqlalchemy

        self._connection = connection
        self._dialect = dialect_of(connection)
        self._inspector: Inspector = sqlalchemy.inspect(connection)
        self._domains: dict[str, sql_types.SqlType] = {}
        self._spellings: dict[tuple[str, str], str] = {}
        self.declared_types: dict[tuple[str, str], sql_types.SqlType] = {}
        """By table and column, for the tables that have been read."""
        if self._dialect == POSTGRES:
            # Every name then comes with its schema.
            connection.exec_driver_sql("SET LOCAL search_path = pg_catalog")
            for name, labels in connection.exec_driver_sql(POSTGRES_ENUMS):
                self._domains[name.lower()] = sql_types.SqlType(POSTGRES, "enum", labels=tuple(labels))
            for name, spelling in connection.exec_driver_sql(POSTGRES_DOMAINS):
                self._domains[name.lower()] = self._read_type(spelling)
            self._spellings = {(row[0], row[1]): row[2] for row in connection.exec_driver_sql(POSTGRES_COLUMNS)}

    def names(self) -> dict[str, SourceTable]:
        """Return every table, with nothing but its name."""
        tables = [
            SourceTable(schema, name) for schema in self._schemas() for name in self._inspector.get_table_names(schema)
        ]
        return {table.full_name: table for table in tables}

    def tables(self, only: SourceTable | None = None) -> dict[str, SourceTable]:
        """Return every table, or just one."""
        from sqlalchemy.exc import SAWarning

        tables: list[SourceTable] = []
        with warnings.catch_warnings(action="ignore", category=SAWarning):  # of the types that it does not know
            for schema in [only.schema] if only else self._schemas():
                tables += self._tables_in(schema, [only.name] if only else None)
        by_name = {table.full_name: table for table in tables}
        if self._dialect == POSTGRES:
            for schema, name, is_full, identity, parent in self._connection.exec_driver_sql(POSTGRES_TABLES):
                if table := by_name.get(full_name(schema, name)):
                    table.replica_identity_full, table.partition_of = is_full, parent
                    table.key = tuple(identity or table.key)
        lift_foreign_keys(by_name)
        return by_name

    def _schemas(self) -> list[str | None]:
        if self._dialect == "sqlite":
            return [None]
        if self._dialect == MYSQL and self._inspector.default_schema_name:
            return [self._inspector.default_schema_name]  # MySQL's schemas are its databases
        own = SYSTEM_SCHEMAS if self._dialect != POSTGRES else {"information_schema"}
        return [schema for schema in self._inspector.get_schema_names() if schema.lower() not in own]

    def _tables_in(self, schema: str | None, names: list[str] | None) -> list[SourceTable]:
        keys = self._inspector.get_multi_pk_constraint(schema, names)
        references = self._inspector.get_multi_foreign_keys(schema, names)
        tables = []
        for place, columns in self._inspector.get_multi_columns(schema, names).items():
            table = SourceTable(*place, key=tuple(keys[place]["constrained_columns"]), dialect=self._dialect)
            table.columns = [self._column(table, column) for column in columns]
            for key in references[place]:
                parent = full_name(key["referred_schema"] or schema, key["referred_table"])
                actions = key.get("options", {}) if self._dialect == MYSQL else {}
                unlogged = tuple(on for on in ("delete", "update") if actions.get(f"on{on}") in ("CASCADE", "SET NULL"))
                table.foreign_keys.append(
                    ForeignKey(tuple(key["constrained_columns"]), parent, tuple(key["referred_columns"]), unlogged)
                )
            tables.append(table)
        return tables

    def _column(self, table: SourceTable, reflected: Mapping[str, Any]) -> SourceColumn:
        from sqlalchemy.exc import CompileError

        name = reflected["name"]
        spelling = self._spellings.get((table.full_name, name))
        if spelling is None:
            try:
                spelling = reflected["type"].compile(self._connection.dialect)
            except CompileError:  # a type that SQLAlchemy does not know
                spelling = "text"
        declared = self.declared_types[table.full_name, name] = self._read_type(spelling)
        column = SourceColumn(name, sql_types.column_type(declared))
        sql_types.give_type(column, declared)
        column.not_null = not reflected["nullable"] or name in table.key
        column.is_generated = "computed" in reflected
        if reflected["default"]:
            column.has_default = True
            with suppress(ValueError):  # then it is no constant
                expression = tokenize(reflected["default"], self._dialect).take_until({"ON"})
                set_default(column, expression, declared)
        return column

    def _read_type(self, spelling: str) -> sql_types.SqlType:
        return sql_types.read_type(tokenize(spelling, self._dialect), self._domains)


def shown_url(address: "URL") -> str:
    """Return a URL for a message: without its password, and without its query, which can hold one too."""
    return _without_passwords(address.set(drivername=address.get_backend_name(), query={}).render_as_string(), address)


def parse_url(url: str) -> "URL":
    """Return a database's URL, with our driver. Raises a ConfigError that does not quote it."""
    import sqlalchemy

    malformed = ConfigError(
        "The database URL is malformed. Write postgresql://user:password@host:5432/database, "
        "with %40 for an @ and %2F for a / in the password."
    )
    try:
        address = sqlalchemy.make_url(url)
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise malformed from None
    if address.drivername.startswith("sqlite"):
        if not Path(address.database or "").is_file():  # SQLite would create it
            raise ConfigError(f"{address.database} does not exist.")
    elif re.search(r"://[^:/]*:[^@]*@.*@", url) or re.search("[@=;]", f"{address.host}{address.database}"):
        raise malformed  # the password, or a part of it, would show as the host or the database
    address = address.set(drivername=DRIVERS.get(address.drivername, address.drivername))
    if address.drivername in DRIVERS.values() and "connect_timeout" not in address.query:
        address = address.update_query_dict({"connect_timeout": str(CONNECT_SECONDS)})
    return address


def _without_passwords(text: str, address: "URL") -> str:
    passwords = [address.password] if address.password else []
    for option, values in address.normalized_query.items():
        if re.search(r"(?i)pass|pwd|odbc_connect", option):
            passwords += values
    if address.username and not passwords and not re.fullmatch(r"\w+", address.username):
        passwords = [address.username]  # another sign stands in place of the colon
    for password in passwords:
        text = text.replace(password, "***").replace(quote(password, safe=""), "***")
    return text
