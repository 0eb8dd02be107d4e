"""Stream the rows of a live table, as text that the readers turn into the column types without loss."""

import json
from collections.abc import Iterator
from datetime import timedelta
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from lakehouse.errors import ConfigError
from lakehouse.sources.schemas import sql_types
from lakehouse.sources.schemas.reflection import Reflection, connect, dialect_of
from lakehouse.sources.schemas.source_tables import MYSQL, POSTGRES, find_table

if TYPE_CHECKING:
    from sqlalchemy import ColumnElement

BATCH_ROWS = 5000
SESSION_SETTINGS = {
    POSTGRES: [
        "SET TRANSACTION READ ONLY",
        "SET LOCAL TimeZone = 'UTC'",
        "SET LOCAL DateStyle = 'ISO'",
        "SET LOCAL bytea_output = 'hex'",
        "SET LOCAL extra_float_digits = 3",
        "SET LOCAL row_security = off",  # fail, rather than compare with some of the rows
    ],
    MYSQL: ["SET time_zone = '+00:00'"],
}
# Debezium counts an interval in microseconds, with this many seconds to a month.
MONTH_SECONDS = 365.25 / 12 * 86400


def database_rows(url: str, table_name: str) -> Iterator[pa.RecordBatch]:
    """Yield a table's rows, with a column of text under each of the source's names. Raises LakehouseError.

    The name is found as by `find_table`. An empty table gives one empty batch, so that its columns are known.
    """
    import sqlalchemy

    with connect(url) as connection:
        for setting in SESSION_SETTINGS.get(dialect_of(connection), []):
            connection.exec_driver_sql(setting)
        reflection = Reflection(connection)
        names = reflection.names()
        found = find_table(names, table_name)
        if found is None:
            raise ConfigError(
                f"The database has no table `{table_name}`, or more than one. Name it with its schema, in "
                f"`source.table`. Its tables are: {', '.join(sorted(names)[:30]) or 'none'}."
            )
        table = reflection.tables(only=found)[found.full_name]
        declared = {column.name: reflection.declared_types[table.full_name, column.name] for column in table.columns}
        query = sqlalchemy.select(*(_selected(name, kind) for name, kind in declared.items()))
        query = query.select_from(sqlalchemy.table(table.name, schema=table.schema))
        result = connection.execute(query, execution_options={"yield_per": BATCH_ROWS})
        rows = result.fetchmany(BATCH_ROWS)
        while True:
            columns = {
                name: pa.array([_text(row[index], kind) for row in rows], pa.string())
                for index, (name, kind) in enumerate(declared.items())
            }
            yield pa.record_batch(columns)
            if not (rows := result.fetchmany(BATCH_ROWS)):
                return


def _selected(name: str, declared: sql_types.SqlType) -> "ColumnElement[Any]":
    """Return the expression that fetches a column's exact value."""
    from sqlalchemy import ARRAY, Numeric, Text, case, cast, column, func, literal_column

    value: ColumnElement[Any] = column(name)
    if declared.dialect == MYSQL and sql_types.column_type(declared) == pa.float32():
        return value + literal_column("0e0")  # a FLOAT is sent with only six digits, and a DOUBLE with all
    if declared.dialect != POSTGRES:
        return value
    if declared.name == "money":
        return cast(cast(value, ARRAY(Numeric) if declared.is_array else Numeric), Text)
    if declared.is_array:
        return cast(value, Text)
    if declared.name == "interval":
        return _microseconds(value)
    if declared.name == "time" and "WITH" in declared.words:  # Debezium writes it in UTC
        return func.replace(cast(func.timezone("UTC", value), Text), "+00", "Z")
    # A cast would trim a char(n), and add a mask to an inet.
    return case((func.num_nulls(value) == 0, func.format("%s", value)))


def _microseconds(interval: "ColumnElement[Any]") -> "ColumnElement[Any]":
    from sqlalchemy import BigInteger, cast, extract

    months = extract("year", interval) * 12 + extract("month", interval)
    hours = extract("day", interval) * 24 + extract("hour", interval)
    minutes = cast(hours, BigInteger) * 60 + extract("minute", interval)
    seconds = cast(months, BigInteger) * round(MONTH_SECONDS) + minutes * 60
    return cast(seconds * 10**6 + extract("microseconds", interval), BigInteger)


def _text(value: Any, declared: sql_types.SqlType) -> str | None:
    """Return a driver's value as text. Where databases differ from Debezium, it is Debezium's."""
    if value is None:
        return None
    if declared.name in sql_types.BITS and not declared.is_array and isinstance(value, bytes | str):
        return _bits(value, declared)
    if declared.name == "hstore" and not declared.is_array:
        return _hstore(value)
    if isinstance(value, bytes | memoryview):
        return f"\\x{value.hex()}"
    if isinstance(value, timedelta):  # MySQL's TIME, which can be negative or pass 24 hours
        seconds, fraction = divmod(abs(value), timedelta(seconds=1))
        sign = "-" if value < timedelta() else ""
        return f"{sign}{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction.microseconds:06}"
    return f"{value:f}" if isinstance(value, Decimal) else str(value)


def _bits(value: bytes | str, declared: sql_types.SqlType) -> str:
    """One bit is a boolean, and more are bytes with the lowest first."""
    if isinstance(value, bytes):
        number, length = int.from_bytes(value, "big"), len(value)
    else:
        number, length = int(value or "0", 2), (len(value) + 7) // 8
    if sql_types.column_type(declared) == pa.bool_():
        return "true" if number else "false"
    return f"\\x{number.to_bytes(length, 'little').hex()}"


def _hstore(text: str) -> str:
    from psycopg2.extras import HstoreAdapter

    return json.dumps(HstoreAdapter.parse(text, None), separators=(",", ":"), ensure_ascii=False)
