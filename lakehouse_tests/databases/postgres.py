"""What is particular to PostgreSQL."""

import json
import math
import shutil
import struct
import subprocess
from contextlib import closing
from pathlib import Path
from urllib.parse import quote

import psycopg2
from psycopg2 import extensions, extras

from lakehouse_tests.databases import values
from lakehouse_tests.databases.servers import POSTGRES_PASSWORD, POSTGRES_USER, postgres_server
from lakehouse_tests.databases.session import Session
from lakehouse_tests.databases.tables import Column
from lakehouse_tests.support.environment import until

REAL_OID, JSON_OIDS = 700, (114, 3802)
SAMPLE_COLUMNS = {
    "small": Column("smallint", values.signed(16)),
    "whole": Column("integer", values.signed(32), nullable=False),
    "big": Column("bigint", values.signed(64)),
    "price": Column("numeric(10,2)", values.decimal(10, 2), nullable=False),
    "wide": Column("numeric(38,10)", values.decimal(38, 10)),
    "unbounded": Column("numeric", values.decimal_of_any_scale),
    "single": Column("real", values.one_of(0.0, 0.1, -1.5, 3.4e38, 16_777_216.0)),
    "ratio": Column("double precision", values.sometimes(math.nan, values.sometimes(-math.inf, values.double))),
    "flag": Column("boolean", values.one_of(True, False)),
    "note": Column("text", values.text),
    "country": Column("char(3)", values.one_of("NZL", "UK")),
    "raw": Column("bytea", values.binary),
    "day": Column("date", values.sometimes("infinity", values.date)),
    "time_ms": Column("time(3)", values.time(3)),
    "time_us": Column("time", values.time(6)),
    "at_s": Column("timestamp(0)", values.timestamp(0), nullable=False),
    "at_ms": Column("timestamp(3)", values.sometimes("infinity", values.timestamp(3))),
    "at_us": Column("timestamp", values.sometimes("infinity", values.timestamp(6))),
    "at_zoned": Column("timestamptz", values.sometimes("infinity", values.zoned_timestamp)),
    "token": Column("uuid", values.identifier),
    "as_json": Column("json", values.document),
    "as_jsonb": Column("jsonb", values.document),
    "mood": Column("mood", values.one_of("sad", "so so", "happy")),
    "numbers": Column("integer[]", values.array(values.signed(32))),
    "words": Column("text[]", values.array(values.text)),
    "amounts": Column("numeric(6,2)[]", values.array(values.decimal(6, 2))),
    "tokens": Column("uuid[]", values.array(values.identifier)),
}
LARGE_COLUMNS = {
    "body": Column("text", values.large_text),
    "attachment": Column("bytea", values.large_binary),
    "details": Column("jsonb", lambda rng: json.dumps({"text": rng.randbytes(2_000).hex()})),
    "tags": Column("text[]", values.array(lambda rng: rng.randbytes(50).hex(), lengths=(2, 50))),
    "readings": Column("integer[]", values.array(lambda rng: rng.getrandbits(31), lengths=(2, 900))),
}


class Postgres:
    server = staticmethod(postgres_server)
    schema = "public"
    sample_columns, large_columns = SAMPLE_COLUMNS, LARGE_COLUMNS

    def __init__(self, port):
        port = int(port)
        self.address = f"postgresql://{POSTGRES_USER}:{quote(POSTGRES_PASSWORD, safe='')}@127.0.0.1:{port}"
        self.url = f"{self.address}/store"
        self.connector_settings = {
            "connector.class": "io.debezium.connector.postgresql.PostgresConnector",
            "plugin.name": "pgoutput",
            "database.hostname": "127.0.0.1",
            "database.port": port,
            "database.user": POSTGRES_USER,
            "database.password": POSTGRES_PASSWORD,
            "database.dbname": "store",
        }

    def connect(self, name="store"):
        connection = psycopg2.connect(f"{self.address}/{name}")
        connection.autocommit = True
        extras.register_uuid(conn_or_curs=connection)
        extensions.register_type(extensions.new_type((REAL_OID,), "REAL", _read_real), connection)
        extensions.register_type(extensions.new_type(JSON_OIDS, "JSON_TEXT", lambda text, _: text), connection)
        return Session(connection)

    def reset(self):
        with closing(self.connect("postgres")) as session:
            until(lambda: not session.run("SELECT 1 FROM pg_replication_slots WHERE active"))
            session.run("DROP DATABASE IF EXISTS store WITH (FORCE)")  # and its replication slot
            session.run("CREATE DATABASE store")
        with closing(self.connect()) as session:
            session.run("CREATE TYPE mood AS ENUM ('sad', 'so so', 'happy')")

    def drop_connections(self):
        with closing(self.connect()) as session:
            session.run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'lakehouse'")

    def dump_schema(self):
        # The server's own, because an older one on PATH would refuse it.
        pg_dump = Path(shutil.which("postgres")).resolve().with_name("pg_dump")
        return subprocess.check_output([pg_dump, "--schema-only", self.url], text=True)

    def create(self, session, table):
        session.run(table.definition)
        if not table.key:
            session.run(f"ALTER TABLE {table.name} REPLICA IDENTITY FULL")

    def change_type(self, name, column):
        return f"ALTER COLUMN {name} TYPE {column.type}"

    def where_one_equals(self, table):
        """The end of a statement that changes only one of several equal rows."""
        equal = " AND ".join(f"{name} IS NOT DISTINCT FROM %s" for name in table.columns)
        return f"WHERE ctid = (SELECT ctid FROM {table.name} WHERE {equal} LIMIT 1)"

    def holds_up_snapshot(self, session):
        """Whether a new replication slot is waiting for this session's transaction."""
        waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND pg_backend_pid() = ANY(pg_blocking_pids(pid))"
        return bool(session.run(waiting))

    def assert_overlap(self, payloads):
        """Assert that a change which the snapshot lacks has a position from before the snapshot."""
        snapshot = min(payload["source"]["lsn"] for payload in payloads if payload["op"] == "r")
        assert any(payload["op"] == "u" and payload["source"]["lsn"] < snapshot for payload in payloads)


def _read_real(text, _cursor):
    """The 32-bit number itself, which its shortest spelling only comes near."""
    return None if text is None else struct.unpack("f", struct.pack("f", float(text)))[0]
