import sqlite3
import sys
from contextlib import closing

import pytest

from lakehouse.columns.column_types import spell
from lakehouse.errors import ConfigError, LakehouseError
from lakehouse.sources.schemas.dump import from_dump
from lakehouse.sources.schemas.exports import database_rows
from lakehouse.sources.schemas.reflection import from_database
from lakehouse.sources.schemas.source_tables import ForeignKey, find_table
from lakehouse_tests.support.dumps import MYSQL_DUMP, ORACLE_SCRIPT, PG_DUMP, SQL_SERVER_SCRIPT

HEADS = {
    "postgres": "",
    "mysql": "-- MySQL dump\n",
    "sql server": "GO\n",
    "oracle": "CREATE TABLE other (a VARCHAR2(1));",
}


def columns(table):
    return {column.name: spell(column.type) for column in table.columns}


def column(database, definition):
    return find_table(from_dump(f"{HEADS[database]}CREATE TABLE t (c {definition});", "dump"), "t").columns[0]


def test_pg_dump():
    tables = from_dump(PG_DUMP, "dump")
    assert {name: table.key for name, table in tables.items()} == {
        "app.Order Lines": ("Id",),
        **dict.fromkeys(("app.events", "app.events_2024", "app.events_2025"), ("id", "day")),
        "app.log": (),
        "app.sublog": (),
        "app.codes": ("code",),
    }
    lines = tables["app.Order Lines"]
    assert columns(lines) == {
        "Id": "bigint",
        "key": "string",
        "exclude": "string",
        "prices": "array<decimal(9,3)>",
        "twice": "decimal(38,18)",
    }
    assert (lines.column("key").default, lines.column("key").not_null) == ("a;b", True)
    assert [column.name for column in lines.columns if column.is_generated] == ["twice"]
    assert [name for name, table in tables.items() if table.replica_identity_full] == ["app.log"]
    assert list(columns(tables["app.sublog"])) == ["line", "level"]
    assert tables["app.events_2024"].partition_of == tables["app.events_2025"].partition_of == "app.events"
    assert tables["app.codes"].foreign_keys == [ForeignKey(("line",), "app.Order Lines", ("Id",))]


def test_mysqldump():
    (items,) = from_dump(MYSQL_DUMP, "dump").values()
    assert (items.full_name, items.key, items.column("name").default) == ("items", ("id", "name"), "a'b")
    assert columns(items) == {"id": "bigint", "name": "string", "spot": "string"}
    assert items.foreign_keys == [ForeignKey(("id",), "items", ("id",))]
    assert list(from_dump(MYSQL_DUMP.replace("DROP", "USE `shop`;\nDROP"), "dump")) == ["shop.items"]


def test_sql_server_script():
    (orders,) = from_dump(SQL_SERVER_SCRIPT, "dump").values()
    assert (orders.full_name, orders.key, orders.column("paid").default) == ("dbo.Orders", ("OrderID",), "true")
    assert list(columns(orders).values()) == ["int", "string", "boolean", "string", "string"]
    assert orders.foreign_keys == [ForeignKey(("OrderID",), "dbo.Orders", ("OrderID",))]


def test_oracle_script():
    (staff,) = from_dump(ORACLE_SCRIPT, "dump").values()
    assert (staff.full_name, staff.key, staff.replica_identity_full) == ("HR.STAFF", ("ID",), True)
    assert columns(staff) == {"ID": "int", "NAME": "string", "HIRED": "timestamp"}
    assert [(c.not_null, c.default) for c in staff.columns] == [(True, None), (True, "x"), (False, None)]


@pytest.mark.parametrize(
    ("database", "declared", "kind", "unit"),
    [
        ("postgres", "numeric(5,-2)", "decimal(7,0)", None),
        ("postgres", "numeric(2,5)", "decimal(5,5)", None),
        ("postgres", "numeric(60,10)", "decimal(38,10)", None),
        ("postgres", "double precision", "double", None),
        ("postgres", "bit(1)", "boolean", None),
        ("postgres", "bit varying(5)", "binary", None),
        ("postgres", "interval day to second(3)", "bigint", None),
        ("postgres", "time(3) with time zone", "string", None),
        ("postgres", "time without time zone", "time", "microseconds"),
        ("postgres", "timestamp(0) without time zone", "timestamp", "milliseconds"),
        ("postgres", "timestamp(3) with time zone", "timestamptz", None),
        ("postgres", "character varying(10)[][]", "array<string>", None),
        ("postgres", "public.geometry(Point,4326)", "string", None),
        ("mysql", "tinyint(1)", "int", None),
        ("mysql", "bigint(20) unsigned zerofill", "decimal(20,0)", None),
        ("mysql", "decimal", "decimal(10,0)", None),
        ("mysql", "year", "int", None),
        ("mysql", "set('a','b')", "string", None),
        ("mysql", "time", "time", "microseconds"),
        ("mysql", "datetime", "timestamp", "milliseconds"),
        ("mysql", "datetime(4)", "timestamp", "microseconds"),
        ("mysql", "timestamp", "timestamptz", None),
        ("sql server", "datetime2", "timestamp", "nanoseconds"),
        ("sql server", "datetime", "timestamp", "milliseconds"),
        ("sql server", "timestamp", "binary", None),
        ("sql server", "float(24)", "float", None),
        ("sql server", "money", "decimal(19,4)", None),
        ("oracle", "NUMBER(*,0)", "decimal(38,0)", None),
        ("oracle", "NUMBER(10)", "bigint", None),
        ("oracle", "DATE", "timestamp", "milliseconds"),
        ("oracle", "TIMESTAMP (6) WITH LOCAL TIME ZONE", "timestamptz", None),
        ("oracle", "LONG RAW", "binary", None),
    ],
)
def test_types(database, declared, kind, unit):
    found = column(database, declared)
    assert (spell(found.type), found.encoding) == (kind, unit)


@pytest.mark.parametrize(
    ("database", "definition", "default"),
    [
        ("postgres", "int DEFAULT '-1'::integer NOT NULL", "-1"),
        ("postgres", "numeric DEFAULT (-1.50)", "-1.50"),
        ("postgres", "int DEFAULT 1 + 2", None),
        ("postgres", "text DEFAULT ''::text", ""),
        ("postgres", "text DEFAULT 'a'::text || 'b'", None),
        ("postgres", "text DEFAULT NULL::text", None),
        ("postgres", "char(3) DEFAULT 'a'::bpchar", "a  "),
        ("postgres", "boolean DEFAULT false", "false"),
        ("postgres", "text[] DEFAULT '{}'::text[]", "{}"),
        ("postgres", r"bytea DEFAULT '\x01ff'::bytea", "01ff"),
        ("postgres", "date DEFAULT ('now'::text)::date", None),
        ("postgres", "int DEFAULT nextval('s'::regclass)", None),
        ("mysql", "bit(1) DEFAULT b'1'", "true"),
        ("mysql", "boolean DEFAULT TRUE", "1"),
        ("mysql", "text DEFAULT (_utf8mb4'x')", "x"),
        ("mysql", "datetime DEFAULT CURRENT_TIMESTAMP ON UPDATE CURRENT_TIMESTAMP", None),
        ("sql server", "nvarchar(9) DEFAULT (N'é')", "é"),
    ],
)
def test_only_constants_are_defaults(database, definition, default):
    assert column(database, definition).default == default


@pytest.mark.parametrize(
    "statement",
    [
        "CREATE TABLE s.bad (a int, b numeric(",
        "CREATE TABLE s.bad (a int b int);",
        "CREATE TABLE s.bad AS SELECT 1;",
        "CREATE TABLE s.bad (LIKE s.unknown);",
        "CREATE TABLE s.bad (a int, PRIMARY KEY (b));",
        "CREATE TABLE s.bad (a int); ALTER TABLE s.bad RENAME a TO b;",
    ],
)
def test_a_table_is_never_half_read(statement):
    text = f"CREATE TABLE s.good (a int);\n\n{statement}"
    with pytest.raises(ConfigError, match=r"dump.sql, line 3: the table s.bad cannot be read"):
        from_dump(text, "dump.sql")
    faults = {}
    assert (list(from_dump(text, "dump.sql", faults)), list(faults)) == (["s.good"], ["s.bad"])


@pytest.mark.parametrize(("text", "message"), [("PGDMP", "no CREATE TABLE"), ("\nSELECT 'a;", "line 2: a quote")])
def test_what_is_no_dump_is_refused(text, message):
    with pytest.raises(ConfigError, match=message):
        from_dump(text, "dump.sql")


def test_tables_are_found_in_any_case_with_or_without_a_schema():
    tables = from_dump("CREATE TABLE a.x (c int); CREATE TABLE b.x (c int); CREATE TABLE b.y (c int);", "dump")
    tables |= from_dump("CREATE TABLE z (c int);", "dump")
    found = {name: find_table(tables, name) for name in ("A.X", "Y", "shop.Z", "x", "a.y")}
    assert list(found.values()) == [tables["a.x"], tables["b.y"], tables["z"], None, None]


@pytest.fixture
def url(tmp_path):
    with closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.executescript("""
            CREATE TABLE people (id bigint PRIMARY KEY, mood text NOT NULL DEFAULT 'ok', owed numeric(8,2));
            CREATE TABLE "Order" ("select" bigint REFERENCES people (id), "100% x" double, image blob);
            INSERT INTO "Order" VALUES (1, 0.1 + 0.2, x'00ff'), (NULL, NULL, NULL);
        """)
    return f"sqlite:///{tmp_path}/shop.db"


def test_a_database_is_reflected(url):
    tables = from_database(url)
    assert columns(tables["people"]) == {"id": "bigint", "mood": "string", "owed": "decimal(8,2)"}
    assert (tables["people"].key, tables["people"].column("mood").default, tables["Order"].key) == (("id",), "ok", ())
    assert tables["Order"].foreign_keys == [ForeignKey(("select",), "people", ("id",))]


def test_rows_are_exported_without_loss(url):
    (batch,) = database_rows(url, "order")
    assert batch.to_pydict() == {"select": ["1", None], "100% x": [repr(0.1 + 0.2), None], "image": [r"\x00ff", None]}
    (empty,) = database_rows(url, "people")
    assert (empty.num_rows, empty.schema.names) == (0, ["id", "mood", "owed"])
    with pytest.raises(ConfigError, match=r"no table `nope`.*Order, people"):
        list(database_rows(url, "nope"))


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("postgresql://me:hunter2@/shop?host={folder}&password=hunter2", "Cannot read postgresql"),
        ("mysql://me:hunter2@/shop?unix_socket={folder}/none", "pip install pymysql"),
        ("postgresql://me:x@hunter2@/shop?host={folder}", "malformed"),
        ("nosuch://me:hunter2@/shop", "no known database"),
    ],
)
def test_errors_give_the_cure_and_not_the_password(address, message, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pymysql", None)
    with pytest.raises(LakehouseError, match=message) as caught:
        from_database(address.format(folder=tmp_path))
    assert "hunter2" not in str(caught.value)
