"""MySQL or MariaDB as a `Server`. A position is a binlog's number and an offset in it. We create nothing there."""

import math
import re
from collections.abc import Collection, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import sqlalchemy

from lakehouse.columns.column_types import TIMESTAMP, parse
from lakehouse.errors import ConfigError, LakehouseError, SourceUnavailableError
from lakehouse.formats import pgoutput
from lakehouse.formats.server_text import MYSQL_JSON
from lakehouse.model import fingerprint
from lakehouse.replicate.state.store import Store
from lakehouse.sources.live.mysql import connections, statements
from lakehouse.sources.live.mysql.connections import AS_HEX, Address, MySQLCopier, quoted
from lakehouse.sources.live.mysql.engine import Engine
from lakehouse.sources.live.row_hashes import TRIMMED, Dialect
from lakehouse.sources.live.server import IS_REPLICA, MAX_PARTS, PART_BYTES, KeptLog, Outline, Parts, Server
from lakehouse.sources.schemas import reflection
from lakehouse.sources.schemas.source_tables import SourceTable

COLUMNS = """
    SELECT table_name, column_name, data_type, column_type, is_nullable, column_key = 'PRI'
    FROM information_schema.columns
    WHERE table_schema = database() AND (%(only)s IS NULL OR table_name = %(only)s) ORDER BY ordinal_position
"""
TABLES = """
    SELECT table_name, table_type, engine FROM information_schema.tables
    WHERE table_schema = database() AND table_type IN ('BASE TABLE', 'SYSTEM VERSIONED')
"""
CHARSETS = """
    SELECT concat(table_schema, '.', table_name, '.', column_name), character_set_name FROM information_schema.columns
    WHERE table_schema = database() AND data_type RLIKE 'char|text' AND character_set_name RLIKE '^(utf8|latin1$)'
"""
INNODB_TABLES = "SELECT name, table_id FROM information_schema.innodb_{}tables WHERE name LIKE %s"
PARTITIONS = """
    SELECT table_name, concat(max(create_time), ' ', sum(crc32(concat_ws(' ', partition_name, subpartition_name))))
    FROM information_schema.partitions WHERE table_schema = database() GROUP BY 1
"""
STATISTIC = "SELECT {} FROM information_schema.tables WHERE table_schema = database() AND table_name = %s"
INTEGERS = ("tinyint", "smallint", "mediumint", "int", "bigint")
UNREADABLE_TYPES = ("uuid", "inet4", "inet6")
"""Debezium misreads these, and an enum's label that has a backslash."""
MAX_HASHED_PARTS = 8
EVENTS_AT_A_TIME, BINLOG_HEADER_BYTES = 10_000, 4
# Each setting with the value that it needs. RDS, Aurora and Cloud SQL have them under the same names.
SETTINGS = {
    "binlog_format": "ROW",
    "binlog_row_image": "FULL",
    "binlog_row_value_options": "",
    "log_bin_compress": "OFF",
}
RIGHTS = {
    "REPLICATION SLAVE": "REPLICATION (SLAVE|REPLICA)",
    "REPLICATION CLIENT": "REPLICATION CLIENT|BINLOG MONITOR|SUPER",
}


class Details(NamedTuple):
    name: str
    types: Mapping[str, str]
    has_key: bool


class MySQL(Server):
    dialect = Dialect(
        quoted,
        {
            "flag": "{0} + 0",
            "decimal": TRIMMED,
            "float": "{0} + 0e0",
            "timestamp": TRIMMED,
            "binary": "lower(hex({0}))",
        },
        "convert({0} USING utf8mb4)",
        "cast(conv(left(sha2({0}, 256), 15), 16, 10) AS signed)",
    )
    shares_snapshots = False

    def __init__(self, url: str, store: Store, name: str) -> None:
        super().__init__(url, store, name)
        parsed = reflection.parse_url(url)
        if not parsed.database:
            raise ConfigError(
                f"The `url` of {self.database.name} must end with a database's name, as in mysql://host/shop"
            )
        self._schema = parsed.database
        self._address = Address(
            reflection.shown_url(parsed), sqlalchemy.create_engine(parsed).dialect.create_connect_args(parsed)[1]
        )
        self._connection: Any = None

    @contextmanager
    def session(self) -> Iterator[None]:
        if self._connection:
            yield
            return
        with self._address.connect() as self._connection:
            try:
                self._is_mariadb = connections.is_mariadb(self._connection)
                self._query("/*!80000 SET information_schema_stats_expiry = 0 */")
                yield
            finally:
                self._connection = None

    def lock(self, wait: bool) -> bool:
        while not (is_ours := bool(self._query("SELECT GET_LOCK(%s, %s)", [self.name, 60 * wait])[0][0])) and wait:
            pass
        return is_ours

    def outlines(self, only: Outline | None = None) -> dict[str, Outline]:
        columns: dict[str, list[Any]] = {}
        for table, *column in self._query(COLUMNS, {"only": only and only.details.name}):
            columns.setdefault(table, []).append(column)
        found = [
            self._outline(name, kind, engine, columns[name])
            for name, kind, engine in sorted(self._query(TABLES))
            if name in columns
        ]
        if not self.database.is_live:
            files, made = self._files(), dict(self._query(PARTITIONS))
            found = [_beside_files(one, files.get(one.details.name, []), made.get(one.details.name)) for one in found]
        return {outline.name: outline for outline in found}

    def adjust(self, table: SourceTable, outline: Outline) -> None:
        for column in table.columns:
            kind = outline.details.types.get(column.name)
            column.type = parse("binary") if kind in AS_HEX else column.type
            column.encoding = MYSQL_JSON if kind == "json" else None

    def may_have_changed(self, facts: Mapping[str, Any], outline: Outline) -> bool:
        return facts != outline.facts  # which are empty where we read the binlog, as that has each statement

    def size(self, outline: Outline) -> int:
        return sum(size or 0 for (size,) in self._query(STATISTIC.format("data_length"), [outline.details.name]))

    def content(self, outline: Outline, scans: bool) -> str:
        checksum = scans and self._query(f"CHECKSUM TABLE {quoted(outline.details.name)}")
        return fingerprint(
            str(self._query(STATISTIC.format("update_time, create_time"), [outline.details.name])), checksum
        )

    def obstacles(self, outlines: Collection[Outline], is_attached: bool) -> list[str]:
        found = list(self._wrong_settings())
        grants = " ".join(grant for (grant,) in self._query("SHOW GRANTS"))
        user = "@".join(map(quoted, self._query("SELECT current_user()")[0][0].rsplit("@", 1)))
        if lacking := [
            name for name, pattern in RIGHTS.items() if not re.search(rf"{pattern}|ALL PRIVILEGES ON \*", grants)
        ]:
            return [*found, f"The user may not replicate. Run: GRANT {', '.join(lacking)} ON *.* TO {user};"]
        needs_lock = not self._is_mariadb and not all(one.details.has_key for one in outlines)
        if needs_lock and not re.search("LOCK TABLES|ALL PRIVILEGES", grants):
            grant = f"GRANT LOCK TABLES ON {quoted(self._schema)}.* TO {user};"
            found.append(f"A table without a key is locked for a moment as its load starts. Run: {grant}")
        return found

    def why_behind(self) -> str | None:
        return IS_REPLICA if self._is_replica() else None

    def clock(self) -> int:
        return int(self._query("SELECT unix_timestamp(now(6)) * 1000000")[0][0])

    def identity(self) -> str:
        return str(self._query("SELECT @@server_id" if self._is_mariadb else "SELECT @@server_uuid")[0][0])

    def attach(self) -> int:
        before, position = self.outlines(), self._engine.start_history()
        if self.outlines() != before:  # the history may have a part of a migration
            raise SourceUnavailableError(f"{self.database.name} was altered just as it was first read. Sync again.")
        return position

    def why_lost(self, position: int) -> str | None:
        if not any(start <= position <= end for _, start, end in self._binlogs()):
            return "their binlog was purged. Keep binlogs for longer, on RDS with `binlog retention hours`"
        wrong = next(self._wrong_settings(), None)
        return wrong and f"the binlog may lack some. {wrong.rstrip('.')}"

    def position(self) -> int:
        with self._address.errors():
            return connections.binlog_end(self._connection)

    def follow(self, start: int, end: int) -> Generator[bytes]:
        found = statements.summary(self._events(start, end), self._schema, self.outlines())
        yield from (pgoutput.doubt(table, position) for table, position in found.doubted.items())
        if found.concerns_us:
            file = next(name for name, first, last in self._binlogs() if first <= start <= last)
            yield from self._engine.follow(file, start, end)

    def waiting_since(self, start: int, start_time: float) -> float | None:
        events = list(islice(self._events(start, self.position()), EVENTS_AT_A_TIME))
        has_news = len(events) == EVENTS_AT_A_TIME or any(statements.summary(events, self._schema, self.outlines()))
        return start_time if has_news else None

    def kept_log(self, position: int) -> KeptLog:
        return KeptLog(sum(max(0, end - max(start, position)) for _, start, end in self._binlogs()))

    def parts(self, outline: Outline, key: Sequence[str], is_followed: bool) -> Parts:
        """Parts go by the key, so that a row which moves between them is in the log."""
        table, count = quoted(outline.details.name), min(MAX_PARTS, math.ceil(self.size(outline) / PART_BYTES))
        if count < 2 or not (key and is_followed):
            return Parts([table])
        column = quoted(key[0])
        if outline.details.types[key[0]] not in INTEGERS:
            count = min(count, MAX_HASHED_PARTS)
            return Parts(
                [f"{table} WHERE coalesce(crc32({column}), 0) MOD {count} = {number}" for number in range(count)]
            )
        low, high = (int(end or 0) for end in self._query(f"SELECT min({column}), max({column}) FROM {table}")[0])
        bounds = sorted({low + (high - low) * number // count for number in range(1, count)})
        starts, ends = [f"{column} >= {bound}" for bound in bounds], [f"{column} < {bound}" for bound in bounds]
        return Parts([f"{table} WHERE {a} AND {b}" for a, b in zip(["true", *starts], [*ends, "true"], strict=True)])

    def row_hash(self, outline: Outline, columns: Mapping[str, pa.DataType]) -> str:
        """A time is text in the lake, and loses its zeros as a timestamp does."""
        times = {name: TIMESTAMP for name in columns if outline.details.types[name] == "time"}
        return self.dialect.row_hash({**columns, **times})

    @contextmanager
    def snapshot(self, patience: float = 0) -> Iterator[int]:
        """None can be shared, so each part has its own, and the log then overwrites the rows by key."""
        yield self.position() if self.database.is_live else 0

    def copier(
        self, outline: Outline, columns: Mapping[str, str], key: Sequence[str], is_followed: bool
    ) -> MySQLCopier:
        typed = [(name, here, outline.details.types.get(name, "")) for name, here in columns.items()]
        return MySQLCopier(self._address, typed, is_followed, is_exact=is_followed and not key)

    def _wrong_settings(self) -> Iterator[str]:
        names = "log_bin", "log_slave_updates", "log_replica_updates", *SETTINGS
        values = dict(self._query("SHOW GLOBAL VARIABLES WHERE variable_name IN %s", [names]))
        if values["log_bin"] != "ON":
            yield (
                "The binlog is off. Start the server with `log_bin`. On RDS, turn automated backups on. On Aurora, set "
                "`binlog_format` to ROW in the cluster's parameter group. On Cloud SQL, turn point-in-time recovery on."
            )
        for name, wanted in SETTINGS.items():
            if values.get(name, wanted).upper() != wanted:
                yield (
                    f"`{name}` is {values[name]}. Run: SET GLOBAL {name} = '{wanted}'; have applications reconnect, "
                    "and put it in the server's configuration, or on RDS, Aurora and Cloud SQL in its parameters."
                )
        if "OFF" in (values.get("log_slave_updates"), values.get("log_replica_updates")) and self._is_replica():
            yield "The server is a replica that does not log what it applies. Give the primary's URL."
        with suppress(LakehouseError), self._address.errors():  # the rights are judged by themselves
            for _, _, wanted, ignored, *_ in connections.binlog_status(self._connection):
                if self._schema in ignored.split(",") or (wanted and self._schema not in wanted.split(",")):
                    yield f"`binlog_do_db` or `binlog_ignore_db` keeps {self._schema} out of the binlog. Remove that."

    def _is_replica(self) -> bool:
        asked = "SHOW GLOBAL VARIABLES LIKE 'read_only'", "SHOW GLOBAL VARIABLES LIKE 'innodb_read_only'"
        return any(
            value == "ON"
            for one in (*asked, "SHOW GLOBAL STATUS LIKE 'Slave_running'")
            for _, value in self._query(one)
        )

    def _files(self) -> dict[str, list[str]]:
        """Return InnoDB's ids of each table's partitions, which a truncate or a rebuild changes. It takes PROCESS."""
        found: dict[str, list[str]] = {}
        try:
            rows = self._query(INNODB_TABLES.format("sys_" * self._is_mariadb), [f"{self._schema}/%"])
        except SourceUnavailableError:
            raise
        except LakehouseError:
            return found
        for name, number in sorted(rows):
            found.setdefault(name.partition("/")[2].partition("#")[0], []).append(str(number))
        return found

    def _events(self, start: int, end: int) -> Iterator[tuple[int, str, str]]:
        """Yield the position, type and text of each event of a stretch. A statement's text may be in any encoding."""
        binlogs = [binlog for binlog in self._binlogs() if start < min(end, binlog[2]) and binlog[1] < end]
        with self._address.errors(), self._address.connect(use_unicode=False) as connection:
            for file, first, last in binlogs:
                at = max(start - first, BINLOG_HEADER_BYTES)
                while first + at < min(end, last):
                    events, following = _page(connection, file, at)
                    at = following or last - first
                    for _, place, kind, _, _, text in (event for event in events if event[1] < min(at, end - first)):
                        yield first + place, kind.decode(), text.decode(errors="replace")

    def _outline(self, name: str, kind: str, engine: str, columns: Sequence[Sequence[Any]]) -> Outline:
        types = {column: "flag" if spelt == "bit(1)" else base for column, base, spelt, *_ in columns}
        has_key, why = any(column[-1] for column in columns), None
        if kind != "BASE TABLE":
            why = "it is system-versioned"
        elif engine != "InnoDB":
            why = f"it is a {engine} table, which has no snapshots. Make it InnoDB"
        return Outline(
            name=f"{self._schema}.{name}",
            id=f"{self._schema}.{name}",
            columns={column: spelt for column, _, spelt, *_ in columns},
            definition=fingerprint(columns),
            facts={},
            unlogged=[column for column, base, spelt, *_ in columns if base in UNREADABLE_TYPES or "\\" in spelt],
            why_unfollowed=why,
            details=Details(name, types, has_key),
        )

    @property
    def _engine(self) -> Engine:
        return Engine(self._address, self._is_mariadb, self.name, self.store, dict(self._query(CHARSETS)))

    def _binlogs(self) -> list[tuple[str, int, int]]:
        """Return each binlog that the server still has, with its first and its last position."""
        logs = self._query("SHOW BINARY LOGS")
        return [
            (name, connections.position_in(name, 0), connections.position_in(name, size)) for name, size, *_ in logs
        ]

    def _query(self, statement: str, parameters: Any = None) -> list[Any]:
        with self._address.errors():
            return connections.rows_of(self._connection, statement, parameters)


def _beside_files(outline: Outline, files: list[str], made: str | None) -> Outline:
    """Without the binlog's statements, any new column may have filled the rows. A table's time is second best."""
    facts = {"files": files, "made": None if files else made, "columns": sorted(outline.columns)}
    return replace(outline, files=files, facts=facts)


def _page(connection: Any, file: str, at: int) -> tuple[list[Any], int | None]:
    """Return events from this offset on, and where the next page starts. A compressed transaction's share an offset."""
    count = EVENTS_AT_A_TIME
    while True:
        events = connections.rows_of(connection, "SHOW BINLOG EVENTS IN %s FROM %s LIMIT %s", [file, at, count])
        if len(events) < count or events[-1][1] > at:
            return events, events[-1][1] if len(events) == count else None
        count *= 2
