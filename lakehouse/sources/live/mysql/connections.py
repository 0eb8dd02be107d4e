"""Connect to MySQL or MariaDB, and read its rows as the texts that Engine.java writes too. Spark's tasks run this."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pymysql
from pymysql.cursors import SSCursor

from lakehouse.errors import LakehouseError, SourceUnavailableError
from lakehouse.sources.live.copying import Copied, Copier

SETTINGS = "SET time_zone = '+00:00', sql_mode = '', wait_timeout = 604800, net_write_timeout = 3600"
# Too many connections, a shutdown, a lock's timeout, a kill, and the client's own errors for a lost connection.
PASSING = {1040, 1053, 1205, 1317, 1927, 2003, 2006, 2013}
REFUSALS = {1044, 1045, 1049, 1130, 2026, 3159}
SHAPES = ("geometry", "point", "linestring", "polygon", "multipoint", "multilinestring", "multipolygon")
BYTES = ("binary", "varbinary", "blob", "tinyblob", "mediumblob", "longblob")
AS_HEX = (*SHAPES, *BYTES, "geomcollection", "geometrycollection", "vector", "bit")
CHUNK_BYTES, CHUNK_ROWS = 4 * 2**20, 20_000


@dataclass(frozen=True)
class Address:
    shown: str
    parameters: Mapping[str, Any] = field(repr=False)

    def connect(self, **options: Any) -> Any:
        """Return a connection in autocommit mode."""
        with self.errors():
            return pymysql.connect(
                **{**self.parameters, "charset": "utf8mb4", "autocommit": True, **options}, init_command=SETTINGS
            )

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Raise the driver's errors as ours. Its messages never hold the password."""
        try:
            yield
        except pymysql.Error as error:
            code, text = error.args[0], str(error.args[-1]) or "the connection is closed"
            if code in REFUSALS or "certificate" in text.lower():
                cure = "Check the user, the password, the database and `ssl_ca` in its `url`."
                raise LakehouseError(f"Cannot connect to {self.shown}: {text}. {cure}") from None
            is_passing = code in PASSING or isinstance(error, pymysql.InterfaceError)
            raise (SourceUnavailableError if is_passing else LakehouseError)(
                f"Cannot read {self.shown}: {text}"
            ) from None


def quoted(name: str) -> str:
    return "`" + name.replace("`", "``") + "`"


def rows_of(connection: Any, statement: str, parameters: Any = None) -> list[tuple[Any, ...]]:
    with connection.cursor() as cursor:
        cursor.execute(statement, parameters)
        return list(cursor.fetchall())


def is_mariadb(connection: Any) -> bool:
    return "mariadb" in connection.get_server_info().lower()


def position_in(file: str, offset: int | str) -> int:
    """Return a place in the binlog as one number."""
    return int(file.rpartition(".")[2]) << 32 | int(offset)


def binlog_status(connection: Any) -> list[tuple[Any, ...]]:
    version = tuple(map(int, connection.get_server_info().split(".")[:2]))
    is_renamed = not is_mariadb(connection) and version >= (8, 2)
    return rows_of(connection, "SHOW BINARY LOG STATUS" if is_renamed else "SHOW MASTER STATUS")


def binlog_end(connection: Any) -> int:
    """Return the position after the binlog's last transaction."""
    for file, offset, *_ in binlog_status(connection):
        return position_in(file, offset)
    raise LakehouseError("The source keeps no binlog. See `lakehouse doctor`.")


@dataclass(frozen=True)
class MySQLCopier(Copier):
    address: Address
    columns: Sequence[tuple[str, str, str]]
    """Each one's name there and here, and its type."""
    is_followed: bool
    is_exact: bool
    """Whether the log cannot overwrite its rows by key, so that they must be read at a known position."""

    @contextmanager
    def opened(self, part: str) -> Iterator[Copied]:
        address, selected = self.address, ", ".join(["0", *(_selected(name, kind) for name, _, kind in self.columns)])
        with address.errors(), closing(address.connect(conv={}, use_unicode=False)) as connection:
            with closing(address.connect()) as other:
                position = self._begin(connection, other, part)
            cursor = connection.cursor(SSCursor)
            cursor.execute(f"SELECT {selected} FROM {part}")
            yield Copied(self._batches(cursor), position, self.is_exact)

    def _begin(self, connection: Any, other: Any, table: str) -> int | None:
        if self.is_exact and not is_mariadb(other):  # its writers wait for the moment that the snapshot takes
            rows_of(other, "SET lock_wait_timeout = 1")
            rows_of(other, f"LOCK TABLES {table} READ")
        rows_of(connection, "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        rows_of(connection, "START TRANSACTION WITH CONSISTENT SNAPSHOT, READ ONLY")
        if self.is_exact and is_mariadb(other):
            status = {
                name.lower(): value for name, value in rows_of(connection, "SHOW STATUS LIKE 'binlog_snapshot_%'")
            }
            return position_in(status[b"binlog_snapshot_file"].decode(), int(status[b"binlog_snapshot_position"]))
        return binlog_end(other) if self.is_followed else None

    def _batches(self, cursor: Any) -> Iterator[pa.RecordBatch]:
        count = 16
        while rows := cursor.fetchmany(count):
            _, *columns = zip(*rows, strict=True)
            batch = pa.record_batch(
                {here: _texts(values, kind) for (_, here, kind), values in zip(self.columns, columns, strict=True)}
            )
            count = max(1, min(CHUNK_ROWS, 4 * count, count * CHUNK_BYTES // max(1, batch.nbytes)))
            yield batch


def _selected(name: str, kind: str) -> str:
    """A float would otherwise show only six digits."""
    return quoted(name) + {"float": " + 0e0", "double": " + 0e0", "flag": " + 0"}.get(kind, "")


def _texts(values: Sequence[bytes | None], kind: str) -> pa.Array:
    if kind in AS_HEX:
        return pa.array([None if value is None else value.hex() for value in values], pa.string())
    return pa.array(values, pa.binary()).cast(pa.string())
