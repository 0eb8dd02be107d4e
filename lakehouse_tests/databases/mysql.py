"""What is particular to MySQL."""

import subprocess
from contextlib import closing, suppress
from datetime import date, datetime, time

import pymysql
from pymysql.constants import FIELD_TYPE

from lakehouse_tests.databases import values
from lakehouse_tests.databases.servers import mariadb_server, mysql_server
from lakehouse_tests.databases.session import Session
from lakehouse_tests.databases.tables import Column

ZERO_DATE = "0000-00-00"
SAMPLE_COLUMNS = {
    "tiny": Column("tinyint", values.signed(8)),
    "tiny_unsigned": Column("tinyint unsigned", values.unsigned(8)),
    "small_unsigned": Column("smallint unsigned", values.unsigned(16)),
    "medium": Column("mediumint", values.signed(24)),
    "whole": Column("int", values.signed(32), nullable=False),
    "whole_unsigned": Column("int unsigned", values.unsigned(32)),
    "big": Column("bigint", values.signed(64)),
    "big_unsigned": Column("bigint unsigned", values.unsigned(64)),
    "price": Column("decimal(10,2)", values.decimal(10, 2), nullable=False),
    "wide": Column("decimal(38,10)", values.decimal(38, 10)),
    # A query shows only six digits of a float, so these need no more.
    "single": Column("float", values.one_of(0.0, 0.125, -1.5, 65_536.0)),
    "ratio": Column("double", values.double),
    "flag": Column("boolean", values.one_of(True, False)),
    "note": Column("text", values.text),
    "western": Column("varchar(20) CHARACTER SET latin1", values.one_of("café", "5 €", "")),
    "country": Column("char(3)", values.one_of("NZL", "UK")),
    "raw": Column("varbinary(40)", values.binary),
    "day": Column("date", values.sometimes(ZERO_DATE, values.date)),
    "made": Column("year", values.one_of(1901, 2024, 2155)),
    "time_s": Column("time", values.time(0)),
    "time_us": Column("time(6)", values.time(6)),
    "at_s": Column("datetime", values.sometimes(ZERO_DATE, values.timestamp(0))),
    "at_ms": Column("datetime(3)", values.timestamp(3), nullable=False),
    "at_us": Column("datetime(6)", values.sometimes(ZERO_DATE, values.timestamp(6))),
    "at_zoned": Column("timestamp(6)", values.sometimes(ZERO_DATE, values.zoned_timestamp)),
    "token": Column("char(36)", lambda rng: str(values.identifier(rng))),
    "as_json": Column("json", values.document),
    "mood": Column("enum('sad','so so','happy')", values.one_of("sad", "so so", "happy")),
    "colours": Column("set('red','green')", values.one_of("", "red", "red,green")),
}
LARGE_COLUMNS = {"body": Column("longtext", values.large_text), "attachment": Column("blob", values.large_binary)}
READERS = {
    FIELD_TYPE.DATE: lambda text: None if text == ZERO_DATE else date.fromisoformat(text),
    FIELD_TYPE.DATETIME: lambda text: None if text.startswith(ZERO_DATE) else datetime.fromisoformat(text),
    FIELD_TYPE.TIMESTAMP: lambda text: None if text.startswith(ZERO_DATE) else datetime.fromisoformat(f"{text}Z"),
    FIELD_TYPE.TIME: time.fromisoformat,
}


class MySQL:
    server, connector = staticmethod(mysql_server), "io.debezium.connector.mysql.MySqlConnector"
    schema = "store"
    sample_columns, large_columns = SAMPLE_COLUMNS, LARGE_COLUMNS

    def __init__(self, port):
        self.port, self.url = (port := int(port)), f"mysql+pymysql://root@127.0.0.1:{port}/store"
        self.connector_settings = {
            "connector.class": self.connector,
            "database.hostname": "127.0.0.1",
            "database.port": port,
            "database.user": "root",
            "database.password": "",
            "database.server.id": 1000,
            "database.include.list": "store",
        }

    def connect(self, name="store"):
        connection = pymysql.connect(
            host="127.0.0.1",
            port=self.port,
            user="root",
            database=name,
            autocommit=True,
            conv=pymysql.converters.conversions | READERS,
            # As in PostgreSQL. Locks on the gaps between rows would make the workload's sessions wait for each other.
            init_command="SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
        )
        return Session(connection)

    def reset(self):
        with closing(self.connect(None)) as session:
            session.run("DROP DATABASE IF EXISTS store")
            session.run("CREATE DATABASE store")

    def drop_connections(self):
        with closing(self.connect()) as session:
            others = "SELECT id FROM information_schema.processlist WHERE id != connection_id() AND user = 'root'"
            for (number,) in session.run(others):
                with suppress(pymysql.OperationalError):
                    session.run(f"KILL {number}")

    def dump_schema(self):
        login = ["--host=127.0.0.1", f"--port={self.port}", "--user=root"]
        command = ["mysqldump", "--no-defaults", *login, "--no-data", "store"]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    def create(self, session, table):
        session.run(table.definition)

    def change_type(self, name, column):
        return f"MODIFY {name} {column.definition}"

    def where_one_equals(self, table):
        """The end of a statement that changes only one of several equal rows."""
        return f"WHERE {' AND '.join(f'{name} <=> %s' for name in table.columns)} LIMIT 1"

    def holds_up_snapshot(self, session):
        return False

    def assert_overlap(self, payloads):
        """There is nothing to see: MySQL logs a transaction only when it commits."""


class MariaDB(MySQL):
    server, connector = staticmethod(mariadb_server), "io.debezium.connector.mariadb.MariaDbConnector"
    # It takes no zone in a timestamp's text.
    sample_columns = SAMPLE_COLUMNS | {
        "at_zoned": Column("timestamp(6) NULL", lambda rng: values.zoned_timestamp(rng)[:-6])
    }
