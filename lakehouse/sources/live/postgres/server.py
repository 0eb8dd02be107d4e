"""PostgreSQL as a `Server`. A position is an LSN."""

import logging
import math
import select
import uuid
import zlib
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

import psycopg2
import tenacity

from lakehouse.columns.column_types import parse
from lakehouse.errors import LakehouseError
from lakehouse.formats import pgoutput
from lakehouse.model import fingerprint
from lakehouse.replicate.state.store import Store
from lakehouse.sources.live.postgres import catalog, requirements
from lakehouse.sources.live.postgres.catalog import Publication, Relation
from lakehouse.sources.live.postgres.connections import BEGIN, IN_SNAPSHOT, Address, PostgresCopier, quoted
from lakehouse.sources.live.row_hashes import Dialect
from lakehouse.sources.live.server import IS_REPLICA, MAX_PARTS, PART_BYTES, KeptLog, Outline, Parts, Server
from lakehouse.sources.schemas import reflection
from lakehouse.sources.schemas.source_tables import SourceTable

logger = logging.getLogger(__name__)
PEEKED_BYTES = 64 * 2**20
BUSY_SECONDS, NEVER_SECONDS = 60, 10**8
SLOT = """
    SELECT wal_status, confirmed_flush_lsn - '0/0', pg_current_wal_lsn() - restart_lsn, database = current_database(),
        pg_size_bytes(current_setting('max_slot_wal_keep_size'))
    FROM pg_replication_slots WHERE slot_name = %s
"""
OPEN_TRANSACTIONS = """
    SELECT pid::text FROM pg_stat_activity WHERE backend_xid IS NOT NULL AND xact_start < now() - interval '5 s'
"""


class Postgres(Server):
    dialect = Dialect(
        quoted,
        {
            "flag": "{0}::int",
            "decimal": "trim_scale({0}::numeric)",
            "float": "{0}::float8",
            "timestamp": "{0}::timestamp",
            "binary": "encode({0}, 'hex')",
            "nested": "to_json({0})",
        },
        "{0}",
        "('x' || left(encode(sha256(convert_to({0}, 'UTF8')), 'hex'), 15))::bit(60)::int8",
    )

    def __init__(self, url: str, store: Store, name: str) -> None:
        super().__init__(url, store, name)
        parsed = reflection.parse_url(url)
        parameters = parsed.translate_connect_args(username="user", database="dbname") | dict(parsed.query)
        self._address = Address(reflection.shown_url(parsed), parameters)
        self._connection: Any = None
        self._snapshot = ""

    @contextmanager
    def session(self) -> Iterator[None]:
        if self._connection:
            yield
            return
        with closing(self._address.connect()) as self._connection:
            try:
                self._version = self._connection.server_version // 10_000
                yield
            finally:
                self._connection = None

    def lock(self, wait: bool) -> bool:
        function = "pg_advisory_lock" if wait else "pg_try_advisory_lock"
        return self._query(f"SELECT {function}(%s)", [zlib.crc32(self.name.encode()) << 30])[0][0] is not False

    def outlines(self, only: Outline | None = None) -> dict[str, Outline]:
        return catalog.outlines(self._query, self._version, self._publication(), int(only.id) if only else None)

    def adjust(self, table: SourceTable, outline: Outline) -> None:
        for column in table.columns:
            if column.definition == "box[]":  # its elements are set apart by semicolons
                column.type = parse("string")
            elif column.type_in_dms:  # an interval or bits, as text
                column.type = parse(column.type_in_dms)
        root = outline.details.root
        if root.is_key_deferrable and not root.identity and outline.identity is None:
            table.key = ()  # two rows can share it in the middle of a statement

    def may_have_changed(self, facts: Mapping[str, Any], outline: Outline) -> bool:
        return catalog.may_have_changed(facts, outline, lambda oid: not self._one("SELECT pg_relation_size(%s)", oid))

    def size(self, outline: Outline) -> int:
        return int(
            self._one("SELECT coalesce(sum(pg_table_size(oid)), 0) FROM unnest(%s::oid[]) AS oid", _oids(outline))
        )

    def content(self, outline: Outline, scans: bool) -> str:
        counts = (
            "SELECT sum(n_tup_ins + n_tup_upd + n_tup_del)::text FROM pg_stat_all_tables WHERE relid = ANY (%s::oid[])"
        )
        rows = f"SELECT sum(hashtextextended(concat(ctid, xmin), 0))::text FROM {_whole(outline)}"
        return fingerprint(self._one(counts, _oids(outline)), outline.facts["files"], scans and self._query(rows))

    def obstacles(self, outlines: Collection[Outline], is_attached: bool) -> list[str]:
        new_slots = 1 if is_attached or self.is_taken() else 2
        return list(requirements.unmet(self._query, self._version, self._publication(), outlines, new_slots))

    def why_behind(self) -> str | None:
        return IS_REPLICA if self._one("SELECT pg_is_in_recovery()") else None

    def clock(self) -> int:
        return int(self._one("SELECT extract(epoch FROM clock_timestamp()) * 1000000"))

    def footprint(self) -> str:
        publication = " and a publication" if self._publication().is_ours else ""
        return f"a replication slot{publication} named {self.name}"

    def is_taken(self) -> bool:
        return bool(self._query(SLOT, [self.name]))

    def identity(self) -> str:
        """A promoted replica may have our slot, and lack transactions that we have taken. It has another timeline."""
        if not self.database.is_live:
            return str(self._one("SELECT system_identifier FROM pg_control_system()"))
        with self._address.errors(), closing(self._address.connect(replicates=True)) as connection:
            cursor = connection.cursor()
            cursor.execute("IDENTIFY_SYSTEM")
            return "{} {}".format(*cursor.fetchone())

    def publish(self, outlines: Collection[Outline]) -> bool:
        published = self._publication()
        if not published.is_ours:
            return False
        alter, details = f"ALTER PUBLICATION {quoted(published.name)}", [one.details for one in outlines]
        wanted = {str(one.root.oid): one.root for one in details if one.may_be_published}
        statements = [] if published.settings else [requirements.creation(published.name, self._version)]
        for (table,) in self._query(
            "SELECT oid::regclass::text FROM pg_class WHERE oid = ANY (%s::oid[])",
            [[*published.tables.keys() - wanted]],
        ):
            statements.append(f"{alter} DROP TABLE ONLY {table}")
        new = (table for oid, table in wanted.items() if oid not in published.tables and table.is_owned)
        statements += [f"{alter} ADD TABLE ONLY {table.sql}" for table in new]
        for statement in statements:  # each by itself, so that no table stays locked while another is waited for
            self._query(statement)
        return bool(statements)

    def attach(self) -> int:
        self._drop_slot()
        with self._address.errors(), closing(self._address.connect(replicates=True)) as connection:
            return self._create_slot(connection, f"{self.name} LOGICAL pgoutput NOEXPORT_SNAPSHOT")[0]

    def why_lost(self, position: int) -> str | None:
        published, slot = self._publication(), self._query(SLOT, [self.name])
        if not (slot and slot[0][3]):
            return f"the replication slot {self.name} is gone, as after a failover, a restore or an upgrade"
        if slot[0][0] == "lost":
            return f"the server has given up the log that the slot {self.name} kept. See `max_slot_wal_keep_size`"
        if slot[0][1] > position:
            return (
                f"the slot {self.name} is further than this warehouse, so another has read it, or this one was restored"
            )
        if self._one("SELECT pg_current_wal_lsn() - '0/0'") < position:
            return "the server's log ends before what we have taken, as after a restore"
        if not published.settings:
            return f"the publication {published.name} is gone"
        if statement := requirements.incomplete(published):
            return f"the publication leaves some out. First run: {statement}"
        return None

    def position(self) -> int:
        flushed, is_all = self._query(
            "SELECT f - '0/0', f >= pg_current_wal_insert_lsn() FROM pg_current_wal_flush_lsn() f"
        )[0]
        if is_all:
            return int(flushed)
        # A commit with `synchronous_commit = off` is not sent until a later one flushes the log.
        self._query("SET LOCAL synchronous_commit = local; SELECT pg_logical_emit_message(true, 'lakehouse', '')")
        return int(self._one("SELECT pg_current_wal_flush_lsn() - '0/0'"))

    def follow(self, start: int, end: int) -> Generator[bytes]:
        options = {"proto_version": "1", "publication_names": quoted(self._publication().name)}
        with self._address.errors(), closing(self._address.connect(replicates=True)) as connection:
            cursor, is_within = connection.cursor(), False
            _once_free(
                lambda: cursor.start_replication(
                    self.name, start_lsn=start, options=options, status_interval=NEVER_SECONDS
                )
            )
            read = cursor.read_message
            while True:
                if message := read():
                    payload = message.payload
                    if payload[0] == pgoutput.BEGIN:
                        if pgoutput.position_of(payload) >= end:
                            return
                        is_within = True
                    elif payload[0] == pgoutput.COMMIT:
                        is_within = False
                    yield payload
                elif not is_within and cursor.wal_end >= end:
                    return
                else:
                    select.select([cursor], [], [], 1)

    def waiting_since(self, start: int, start_time: float) -> float | None:
        end = int(self._one("SELECT pg_current_wal_flush_lsn() - '0/0'"))
        if end - start > PEEKED_BYTES:
            return start_time
        if end <= start:
            return None
        with closing(self.follow(start, end)) as messages:
            for message in messages:  # before version 15, other tables' transactions come too, empty
                if message[0] == pgoutput.BEGIN:
                    begin = message
                elif message[0] != pgoutput.COMMIT:
                    return pgoutput.time_of(begin)
        return None

    def acknowledge(self, position: int) -> None:
        advance = """
            SELECT pg_replication_slot_advance(slot_name, '0/0'::pg_lsn + %(at)s) FROM pg_replication_slots
            WHERE slot_name = %(slot)s AND confirmed_flush_lsn - '0/0' < %(at)s
        """
        with self._address.errors():
            _once_free(lambda: self._connection.cursor().execute(advance, {"slot": self.name, "at": position}))

    def kept_log(self, position: int) -> KeptLog:
        slot = self._query(SLOT, [self.name])
        return KeptLog(int(slot[0][2] or 0), slot[0][4] if slot[0][4] > 0 else None) if slot else KeptLog(0)

    def detach(self) -> None:
        self._drop_slot()
        if (published := self._publication()).is_ours:
            self._query(f"DROP PUBLICATION IF EXISTS {quoted(published.name)}")

    def parts(self, outline: Outline, key: Sequence[str], is_followed: bool) -> Parts:
        """Parts are ranges of pages. An update can move a row between them, and log none of its large values."""
        horizon = self._one("SELECT pg_snapshot_xmin(pg_current_snapshot())::text::numeric % 4294967296")
        rest = f"{_whole(outline)} WHERE age(xmin) BETWEEN 0 AND age('{horizon}'::xid)"
        step, leaves = max(PART_BYTES, self.size(outline) // MAX_PARTS), outline.details.leaves
        if (
            not leaves
            or self.size(outline) <= step
            or not all(leaf.is_readable and leaf.kind == "r" for leaf in leaves)
        ):
            return Parts([_whole(outline)])
        return Parts([part for leaf in leaves for part in self._ranges(leaf, step)], rest)

    @contextmanager
    def snapshot(self, patience: float = 0) -> Iterator[int]:
        with closing(self._address.connect()) as holder:
            with self._address.errors(), holder.cursor() as cursor:
                cursor.execute(BEGIN)
                position = self._enter_at_a_position(cursor, patience) if self.database.is_live else 0
                cursor.execute("SELECT pg_export_snapshot()")
                (self._snapshot,) = cursor.fetchone()
            yield position

    def copier(
        self, outline: Outline, columns: Mapping[str, str], key: Sequence[str], is_followed: bool
    ) -> PostgresCopier:
        return PostgresCopier(self._address, self._snapshot, columns)

    def _enter_at_a_position(self, cursor: Any, patience: float) -> int:
        """Only a slot gives a snapshot at a known position. The transaction takes it over, so that the slot is free."""
        slot = f"lakehouse_load_{uuid.uuid4().hex}"
        with closing(self._address.connect(replicates=True)) as connection:
            connection.cursor().execute(f"SET lock_timeout = {round(1000 * patience)}")
            try:
                position, name = self._create_slot(connection, f"{slot} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT")
            except psycopg2.errors.LockNotAvailable:
                raise TimeoutError(f"a transaction in the source has been open for over {patience:g} s") from None
            cursor.execute(IN_SNAPSHOT, [name])
            connection.cursor().execute(f"DROP_REPLICATION_SLOT {slot}")
        return position

    def _ranges(self, leaf: Relation, step: int) -> Iterator[str]:
        sizes = "SELECT pg_table_size(%(oid)s), pg_relation_size(%(oid)s) / current_setting('block_size')::int"
        size, pages = self._query(sizes, {"oid": leaf.oid})[0]
        starts = range(0, max(1, pages), math.ceil(max(1, pages) / math.ceil(max(1, size) / step)))
        for start in starts:
            below = f" AND ctid < '({start + starts.step},0)'" if start != starts[-1] else ""
            yield f"ONLY {leaf.sql} WHERE ctid >= '({start},0)'{below}"

    def _create_slot(self, connection: Any, slot: str) -> tuple[int, str]:
        if sessions := [pid for (pid,) in self._query(OPEN_TRANSACTIONS)]:
            logger.info(
                "%s: waiting for the source's open transactions, of pid %s", self.database.name, ", ".join(sessions)
            )
        cursor = connection.cursor()
        cursor.execute(f"CREATE_REPLICATION_SLOT {slot}")
        _, lsn, snapshot, _ = cursor.fetchone()
        high, low = lsn.split("/")
        return int(high, 16) << 32 | int(low, 16), snapshot

    def _drop_slot(self) -> None:
        drop = "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots WHERE slot_name = %s"
        if (slot := self._query(SLOT, [self.name])) and not slot[0][3]:
            raise LakehouseError(
                f"The slot {self.name} is another database's. Put the earlier `url` back, and detach that."
            )
        with self._address.errors():
            _once_free(lambda: self._connection.cursor().execute(drop, [self.name]))

    def _publication(self) -> Publication:
        given = self.database.publication
        return catalog.publication(self._query, self._version, given or self.name, is_ours=not given)

    def _query(self, statement: str, parameters: Any = None) -> list[tuple[Any, ...]]:
        with self._address.errors(), self._connection.cursor() as cursor:
            cursor.execute(statement, parameters)
            return list(cursor.fetchall()) if cursor.description else []

    def _one(self, statement: str, *parameters: Any) -> Any:
        return self._query(statement, parameters or None)[0][0]


def _once_free(use: Callable[[], object]) -> None:
    """The server takes a moment to see that the slot's last reader has left."""
    tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(psycopg2.errors.ObjectInUse),
        stop=tenacity.stop_after_delay(BUSY_SECONDS),
        wait=tenacity.wait_exponential(0.01, 1),
        reraise=True,
    )(use)


def _oids(outline: Outline) -> list[int]:
    return [leaf.oid for leaf in outline.details.leaves]


def _whole(outline: Outline) -> str:
    """A table that inherits from another is replicated by itself."""
    root = outline.details.root
    return str(root.sql if root.kind == "p" else f"ONLY {root.sql}")
