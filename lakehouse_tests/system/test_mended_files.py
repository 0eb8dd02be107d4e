"""Files with a `url`: the tests write the files, and so decide what they leave out and when they land."""

import json
import time
from collections import Counter
from datetime import UTC, datetime
from threading import Timer

import pytest

from lakehouse.sources.mended_files import visit
from lakehouse_tests.databases.postgres import Postgres
from lakehouse_tests.support import bank
from lakehouse_tests.support.files import land
from lakehouse_tests.support.live import Live
from lakehouse_tests.support.stories import Daemon

NOTES = "CREATE TABLE notes (id int PRIMARY KEY, n int)", "INSERT INTO notes VALUES (1, 1), (2, 2), (3, 3)"
ROWS = [{"id": n, "n": n} for n in (1, 2, 3)]


@pytest.fixture
def project(database, jvm, tmp_path):
    database.reset()
    (tmp_path / "landing").mkdir()
    return WithFiles(tmp_path, database, path="landing", max_lag_seconds=0, defaults={"source": {"settle_seconds": 0}})


class WithFiles(Live):
    def __init__(self, *arguments, **settings):
        super().__init__(*arguments, **settings)
        self.offsets = Counter()

    def events(self, table, op, *rows, **more):
        """Return a file of Debezium's, with changes that were made just now."""
        topic, first, lines = f"shop.{self.database.schema}.{table}", self.offsets[table], []
        for place, row in enumerate(rows):
            source = {"schema": self.database.schema, "table": table, "ts_us": time.time_ns() // 1000}
            source["lsn"] = 100 + first + (op != "r") * place
            source["snapshot"] = op == "r" and {0: "first", len(rows) - 1: "last"}.get(place, "true")
            lines.append(json.dumps({"op": op, "before" if op == "d" else "after": row, "source": source, **more}))
        self.offsets[table] += len(rows)
        return {f"topics/{topic}/partition=0/{topic}+0+{first:010}.json": "\n".join(lines)}

    def csv(self, table, text, name=None):
        """Return a file of DMS's."""
        return {f"{self.database.schema}/{table}/{name or f'{datetime.now(UTC):%Y%m%d-%H%M%S%f}'[:-3]}.csv": text}

    def take(self, *files, status=0):
        for file in files:
            land(self.root / "landing", file)
        return self.sync(status=status).output

    def only_postgres(self):
        if not isinstance(self.database, Postgres):
            pytest.skip("only PostgreSQL has that")


def test_a_mend_beats_late_files_and_loses_to_later_changes(project, monkeypatch):
    project.edit(tables={"notes": {"history": True}})
    project.source(*NOTES)
    assert "read again" not in project.take(project.events("notes", "r", *ROWS))
    daemon = Daemon(project, name="shop").has_seen_all()
    assert not daemon.tick()
    late = project.events("notes", "u", {"id": 1, "n": 10}), project.events("notes", "c", {"id": 4, "n": 4})
    project.source("TRUNCATE notes", "INSERT INTO notes VALUES (1, 100), (3, 3)")
    assert daemon.tick()
    assert "as it was migrated: 0 inserted, 1 updated, 1 deleted" in project.take()
    assert not daemon.tick()

    with monkeypatch.context() as large:
        large.setattr(visit, "SCANNED_BYTES", -1)
        project.edit(max_lag_seconds=600)
        assert "waits to be read" in project.take(late[0], status=3)
        project.assert_equal("notes")
    assert "may be older than its last mend: 0 inserted, 0 updated, 1 deleted" in project.take(late[1])
    project.source("UPDATE notes SET n = 101 WHERE id = 1", "INSERT INTO notes VALUES (2, 2)")
    later = project.events("notes", "u", {"id": 1, "n": 101}), project.events("notes", "c", {"id": 2, "n": 2})
    assert "read again" not in project.take(*later)
    project.assert_equal("notes")
    versions = f"SELECT n FROM lakehouse_{project.name('notes')}_history WHERE id = 1 ORDER BY _cdc_valid_from"
    assert project.sql(versions) == [(1,), (10,), (100,), (101,)]
    project.run("verify", "--offline")


def test_a_proof_waits_for_the_files_of_dms_and_finds_what_they_lack(project):
    source = {"timestamp_column": "at", "header": True}
    project.edit(max_lag_seconds=60, tables={"notes": {"source": source}})
    project.source(*NOTES)
    project.take(
        project.csv("notes", "at,id,n\n" + "".join(f"2024-01-01 10:00:00,{n},{n}\n" for n in (1, 2, 3)), "LOAD1")
    )
    project.source("UPDATE notes SET n = 10 WHERE id = 1")
    change = project.csv("notes", f"Op,at,id,n\nU,{datetime.now(UTC):%F %T},1,10\n")
    Timer(5, land, [project.root / "landing", change]).start()
    assert "Equal to the source" in project.run("verify", "shop").output

    project.edit(max_lag_seconds=0)
    project.source("UPDATE notes SET n = 20 WHERE id = 2", "DELETE FROM notes WHERE id = 3")
    said = project.run("verify", "shop", "--repair", "--yes").output
    assert "1 different, 1 extra" in said and "0 inserted, 1 updated, 1 deleted" in said
    assert project.rows("notes", "id, n") == [(1, 10), (2, 20)]
    assert "it was built again" in project.run("reload", project.name("notes"), "--yes").output
    assert project.rows("notes", "id, n") == [(1, 10), (2, 20)]


def test_a_table_without_a_load_or_a_key_counts_a_row_once_that_its_mend_anticipated(project, monkeypatch):
    project.source("CREATE TABLE tally (n int)", "INSERT INTO tally VALUES (1), (1), (2), (3)")
    first, lagging = project.events("tally", "c", {"n": 2}), project.events("tally", "c", {"n": 3})
    assert "no full load: 3 inserted" in project.take(first)
    with monkeypatch.context() as large:
        large.setattr(visit, "SCANNED_BYTES", -1)
        project.edit(max_lag_seconds=600)
        project.source("INSERT INTO tally VALUES (1)")
        project.take(lagging, project.events("tally", "c", {"n": 1}), status=3)
        project.assert_equal("tally")
    assert "nothing differed" in project.take()


def test_a_mend_reads_nothing_that_the_connector_or_the_settings_keep_out(project):
    project.only_postgres()
    project.source(
        "CREATE TABLE people (id int PRIMARY KEY, email text, secret text, wait interval, n int)",
        "INSERT INTO people SELECT id, 'a@example.com', 'hidden', '1 s', 0 FROM generate_series(1, 3) id",
        "CREATE TABLE uncaptured (id int PRIMARY KEY)",
    )
    project.edit(tables={"people": {"mask": {"email": "null"}}})
    rows = [{"id": n, "email": "a@example.com", "wait": 10**6, "n": 0} for n in (1, 2, 3)]
    project.take(project.events("people", "r", *rows))
    project.run("erase", project.name("people"), "--key", 3, "--yes")
    project.source("INSERT INTO people VALUES (4, 'a@example.com', 'hidden', '1 s', 0)")
    late = project.events("people", "c", rows[0] | {"id": 4})
    project.source(
        "UPDATE people SET n = 1", *(f"ALTER TABLE people RENAME {one} TO {one}2" for one in ("email", "secret"))
    )
    project.take()
    project.take(late)
    assert project.rows("people", "id, email2, secret2, wait, n") == [(n, None, None, 10**6, 1) for n in (1, 2, 4)]
    said = project.run("verify", "shop", status=3).output
    assert "`secret2`, as no file has had it; `wait`, as files spell" in said and "uncaptured" not in said
    project.source("ALTER TABLE people RENAME TO persons")
    assert "whose privacy settings it lacks" in project.take(status=2)
    project.edit(defaults=project.settings["defaults"] | {"mask": {"email2": "null"}})
    assert "rows that were erased there" in project.take(status=2)


def test_a_new_snapshot_still_tells_of_the_rows_that_it_lacks(project):
    project.source(*NOTES)
    project.take(project.events("notes", "r", *ROWS))
    project.source("DELETE FROM notes WHERE id = 3")
    assert "lacks 1 of the table's rows" in project.take(project.events("notes", "r", *ROWS[:2]), status=3)


def test_a_mend_waits_for_approval_once_the_url_leads_elsewhere(project, monkeypatch):
    project.source(*NOTES)
    project.take(project.events("notes", "r", *ROWS))
    monkeypatch.setenv("SHOP_URL", project.database.url.replace("127.0.0.1", "localhost"))
    project.source("TRUNCATE notes")
    assert "another database" in project.take(status=3) and len(project.rows("notes")) == 3
    project.run("resync", "shop")
    assert not project.rows("notes")


def test_a_consistent_database_holds_a_mend_until_its_files_have_come_that_far(project):
    project.edit(consistent=True, max_lag_seconds=600)
    project.source(*NOTES)
    project.take(project.events("notes", "r", *ROWS))
    project.source("DELETE FROM notes WHERE id = 3")
    project.run("resync", "shop")
    assert len(project.rows("notes")) == 3
    project.source("UPDATE notes SET n = 10 WHERE id = 1")
    change = project.events("notes", "u", {"id": 1, "n": 10}, transaction={"id": "7:1", "total_order": 1})
    begin, end = (one | {"ts_ms": time.time_ns() // 10**6} for one in bank.boundaries(7, 0, notes=1))
    end["data_collections"][0]["data_collection"] = f"{project.database.schema}.notes"
    ends = "topics/shop.transaction/partition=0/shop.transaction+0+0000000000.json"
    project.take(change, {ends: "\n".join(map(json.dumps, (begin, end)))})
    project.assert_equal("notes")


def test_a_mend_does_not_unmask_what_the_connector_has_masked(project):
    real = {"name": "Ann Lee", "email": "ann@example.com", "phone": "5551234567", "token": "0123abcd4567ef89"}
    masked = {"name": "*****", "email": "9f86d081884c7d659a2f", "phone": "##########"}
    project.source(
        f"CREATE TABLE people (id int PRIMARY KEY, {', '.join(f'{name} varchar(20)' for name in real)})",
        *(f"INSERT INTO people VALUES ({n}, {', '.join(map(repr, real.values()))})" for n in (1, 2, 3)),
    )
    said = project.take(project.events("people", "c", {"id": 1} | real | masked), status=3)
    assert "seem to mask `name`, `email`, `phone`." in said
    assert "seem to mask" in project.run("resync", "shop", status=3).output
    assert project.rows("people", "id, phone") == [(1, masked["phone"])]
    project.source("ALTER TABLE people RENAME TO persons")
    project.take(status=3)
    assert not project.rows("persons")
    project.source("ALTER TABLE persons RENAME TO people")
    project.edit(tables={"people": {"mask": {"name": "null", "email": "null"}, "columns": {"phone": "string"}}})
    project.run("scrub", project.name("people"), "--yes")
    project.run("resync", project.name("people"))
    assert project.rows("people", "name, email") == [(None, None)] * 3
    assert project.rows("people", "id, phone") == [(n, real["phone"]) for n in (1, 2, 3)]
