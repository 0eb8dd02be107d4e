"""A MySQL or MariaDB database with only its URL. Its seeded workloads are in test_databases.py."""

import pytest

from lakehouse.sources.live.mysql import server
from lakehouse_tests.databases.mysql import MariaDB, MySQL
from lakehouse_tests.support.live import Live

pytestmark = pytest.mark.long
NOTES = ["CREATE TABLE notes (id int PRIMARY KEY, body text)", "INSERT INTO notes VALUES (1, 'a'), (2, 'b')"]


@pytest.fixture(scope="module", params=[MySQL, MariaDB])
def database(request):
    with request.param.server() as port:
        yield request.param(port)


@pytest.fixture
def project(database, jvm, tmp_path):
    database.reset()
    return Live(tmp_path, database)


def test_the_load_and_the_binlog_give_the_same_values(project):
    values = {
        "float": ("1.2345678", 1.2345677614212036),
        "boolean": ("2", 2),
        "bit(12)": ("b'100000001'", b"\x01\x01"),
        "bit(1)": ("1", True),
        "binary(3)": ("'a'", b"a\0\0"),
        "time(3)": ("'-100:00:01.5'", "-100:00:01.5"),
        "year": ("0", 0),
        "date NOT NULL": ("'0000-00-00'", None),
        "datetime DEFAULT '2020-01-01'": ("NULL", None),
        "timestamp NULL": ("'0000-00-00'", None),
        "enum('a,b','c')": ("'a,b'", "a,b"),
        "text CHARACTER SET latin1": ("_latin1 x'80e981'", "€é\x81"),
        "int unsigned zerofill": ("4294967295", 4294967295),
        "point": ("point(1, 2)", bytes.fromhex("000000000101000000000000000000f03f0000000000000040")),
        "json": (
            """'{"a": [1.5, 1e+300, 1.5e-7, 2e7, "x, y:\\\\n"]}'""",
            '{"a": [1.5, 1e+300, 1.5e-07, 20000000, "x, y:\\n"]}',
        ),
    }
    if isinstance(project.database, MariaDB):  # its JSON is text
        del values["json"]
    columns = ", ".join(f"c{number} {kind}" for number, kind in enumerate(values))
    row = ", ".join(given for given, _ in values.values())
    project.sync(f"CREATE TABLE odd ({columns})", f"INSERT INTO odd VALUES ({row})")
    project.sync(f"INSERT INTO odd VALUES ({row})")
    assert project.rows("odd") == 2 * [tuple(wanted for _, wanted in values.values())]
    project.sync(b"UPDATE odd SET c4 = _binary'\xff' LIMIT 1", "DELETE FROM odd")
    assert project.rows("odd") == []


def test_a_swapped_table_and_a_purged_binlog(project, monkeypatch):
    monkeypatch.setattr(server, "PART_BYTES", 4096)
    project.sync(
        *NOTES, "CREATE TABLE words (w varchar(9) PRIMARY KEY)", "INSERT INTO words VALUES ('a'), ('b'), ('c')"
    )
    project.assert_equal("notes", "words")
    swap = [
        "CREATE TABLE copy LIKE notes",
        "INSERT INTO copy VALUES (7, 'g')",
        "RENAME TABLE notes TO old, copy TO notes",
    ]
    project.sync("FLUSH BINARY LOGS", *swap, "DROP TABLE old", "UPDATE notes SET id = 8")
    project.assert_equal("notes")

    project.source("DELETE FROM words WHERE w = 'a'", "FLUSH BINARY LOGS")
    last = project.source("SHOW BINARY LOGS")[-1][0]
    project.source("DO sleep(1)", f"PURGE BINARY LOGS TO '{last}'")
    assert "lakehouse resync shop" in project.sync(status=1).output
    project.run("resync", "shop")
    project.assert_equal("notes", "words")
    monkeypatch.setattr(server, "EVENTS_AT_A_TIME", 4)
    project.sync(
        "UPDATE notes SET body = 'y'",
        "SET SESSION TRANSACTION ISOLATION LEVEL REPEATABLE READ",
        "SET binlog_format = STATEMENT",
        "/* app */ UPDATE words SET w = 'secret' WHERE w = 'b'",
    )
    project.assert_equal("notes", "words")
    assert not project.sql("SELECT 1 FROM lakehouse_shop.sync_state WHERE record LIKE '%secret%'")
    project.sync("XA START 'a'", "DELETE FROM notes", "XA END 'a'", "XA PREPARE 'a'", "XA ROLLBACK 'a'")
    project.assert_equal("notes")


def test_a_user_is_told_which_rights_to_ask_for(project, monkeypatch):
    user = "reader@'127.0.0.1'"
    project.source(*NOTES, f"CREATE USER {user} IDENTIFIED BY 'hunter2'", f"GRANT SELECT ON store.* TO {user}")
    monkeypatch.setenv("SHOP_URL", project.database.url.replace("root@", "reader:hunter2@"))
    said = project.sync(status=2).output
    project.source(said.partition("Run: ")[2].partition(";")[0])
    project.sync()
    project.sync("UPDATE notes SET body = 'z'")
    project.assert_equal("notes")
    assert "hunter2" not in said


def test_the_server_is_known_by_its_certificate(project, monkeypatch):
    if isinstance(project.database, MariaDB):
        pytest.skip("this server makes no certificate for itself")
    project.source(*NOTES)
    url = f"{project.database.url}?ssl_ca={project.source('SELECT @@datadir')[0][0]}ca.pem"
    monkeypatch.setenv("SHOP_URL", url)
    assert "`ssl_ca`" in project.sync(status=1).output  # it is not made out to this host
    monkeypatch.setenv("SHOP_URL", f"{url}&ssl_check_hostname=false")
    project.sync()
    project.sync("UPDATE notes SET body = 'z'")
    project.assert_equal("notes")
