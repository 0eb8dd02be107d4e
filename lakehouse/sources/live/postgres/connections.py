"""Connect to PostgreSQL, so that it writes each value in one way, and COPY rows out of it. Spark's tasks run this."""

import io
import queue
from collections.abc import Generator, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import psycopg2
import pyarrow as pa
from psycopg2.extras import LogicalReplicationConnection
from pyarrow import csv

from lakehouse.errors import LakehouseError, SourceUnavailableError
from lakehouse.sources.live.copying import Copied, Copier

SETTINGS = {
    "DateStyle": "ISO, MDY",
    "IntervalStyle": "postgres",
    "TimeZone": "UTC",
    "bytea_output": "hex",
    "extra_float_digits": "3",
    "search_path": "pg_catalog",
    "standard_conforming_strings": "on",
    "row_security": "off",  # a policy then gives an error, and not fewer rows
    "default_transaction_read_only": "off",
    **dict.fromkeys(("statement_timeout", "lock_timeout", "transaction_timeout"), "0"),
    **dict.fromkeys(("idle_session_timeout", "idle_in_transaction_session_timeout"), "0"),
    # With a timeout the server asks for replies, and psycopg2's may confirm changes that we have yet to store.
    "wal_sender_timeout": "0",
    **{"tcp_keepalives_idle": "30", "tcp_keepalives_interval": "10", "tcp_keepalives_count": "6"},
}
DEFAULTS = {"application_name": "lakehouse", "keepalives_idle": 30, "keepalives_interval": 10, "keepalives_count": 6}
REFUSALS = ("authentication failed", "no password", "pg_hba.conf", "does not exist", "certificate", "support SSL")
BEGIN, IN_SNAPSHOT = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY", "SET TRANSACTION SNAPSHOT %s"
CHUNK_BYTES = 2 * 2**20


@dataclass(frozen=True)
class Address:
    shown: str
    parameters: Mapping[str, Any] = field(repr=False)

    def connect(self, replicates: bool = False) -> Any:
        """Return a connection in autocommit mode."""
        factory = LogicalReplicationConnection if replicates else None
        with self.errors():
            connection = psycopg2.connect(
                connection_factory=factory, **{**DEFAULTS, **self.parameters, "client_encoding": "UTF8"}
            )
            if not replicates:
                connection.autocommit = True
            pairs = ", ".join(f"('{name}', '{value}')" for name, value in SETTINGS.items())
            connection.cursor().execute(
                f"SELECT pg_catalog.set_config(name, value, false) FROM (VALUES {pairs}) AS wanted(name, value) "
                "WHERE pg_catalog.current_setting(name, true) IS NOT NULL"
            )
        return connection

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Raise the driver's errors as ours. Its messages never hold the password."""
        try:
            yield
        except psycopg2.Error as error:
            text = error.diag.message_primary or " ".join(str(error).split())
            if not error.pgcode and any(words in text for words in REFUSALS):
                cure = "Check the user, the password, the database and `sslmode` in its `url`."
                raise LakehouseError(f"Cannot connect to {self.shown}: {text}. {cure}") from None
            is_passing = (error.pgcode or "08").startswith(("08", "53300", "57P"))
            raise (SourceUnavailableError if is_passing else LakehouseError)(
                f"Cannot read {self.shown}: {text}"
            ) from None


def quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


@dataclass(frozen=True)
class PostgresCopier(Copier):
    address: Address
    snapshot: str
    columns: Mapping[str, str]

    @contextmanager
    def opened(self, part: str) -> Iterator[Copied]:
        # The first field keeps a value from being taken for a byte-order mark, or a row of nulls for a blank line.
        query = f"COPY (SELECT {', '.join(['0', *map(quoted, self.columns)])} FROM {part}) TO STDOUT (FORMAT csv)"
        with self.address.errors(), closing(self.address.connect()) as connection:
            cursor = connection.cursor()
            cursor.execute(f"{BEGIN}; {IN_SNAPSHOT}", [self.snapshot])
            with closing(_chunks(cursor, query)) as chunks:
                yield Copied(batch for chunk in chunks for batch in self._parsed(chunk))

    def _parsed(self, rows: bytes) -> list[pa.RecordBatch]:
        names = list(self.columns.values())
        table = csv.read_csv(
            pa.BufferReader(rows),
            csv.ReadOptions(use_threads=False, block_size=len(rows) + 1, column_names=["_cdc_zero", *names]),
            csv.ParseOptions(newlines_in_values=True),
            csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
                include_columns=names,
            ),
        )
        return list(table.to_batches())


class _Chunks(io.RawIOBase):
    """Passes on what is written to it, as whole rows of CSV."""

    def __init__(self) -> None:
        self.ready, self._rest, self.is_unwanted = queue.Queue[bytes](2), b"", False

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        self._rest += data
        if self._rest.endswith(b"\n") and self._rest.count(b'"') % 2 == 0:
            self.put(self._rest)
            self._rest = b""
        return len(data)

    def put(self, chunk: bytes) -> None:
        while not self.is_unwanted:
            with suppress(queue.Full):
                return self.ready.put(chunk, timeout=0.1)


def _chunks(cursor: Any, query: str) -> Generator[bytes]:
    """psycopg2 pushes each row to a file, so a thread takes them while we parse those before."""
    sink = _Chunks()

    def copy() -> None:
        try:
            with io.BufferedWriter(sink, CHUNK_BYTES) as file:
                cursor.copy_expert(query, file)
        finally:
            sink.put(b"")

    with ThreadPoolExecutor(1) as pool:
        copying = pool.submit(copy)
        try:
            yield from iter(sink.ready.get, b"")
            copying.result()
        finally:
            sink.is_unwanted = True
            if not copying.done():
                cursor.connection.cancel()
