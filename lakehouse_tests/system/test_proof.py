"""Prove tables against a live source, and mend them."""

import json
import re
import subprocess
import threading
from contextlib import closing, contextmanager
from itertools import count

import pytest

from lakehouse.job import main as job
from lakehouse.sources.live import capture, comparison
from lakehouse_tests.databases.mysql import MySQL
from lakehouse_tests.databases.postgres import Postgres
from lakehouse_tests.defs.test_operating import operate
from lakehouse_tests.support.live import Live
from lakehouse_tests.support.meters import readings
from lakehouse_tests.support.stories import Daemon

ROWS = ", ".join(f"({n}, 'note {n}')" for n in range(1, 3001))
NOTES = ["CREATE TABLE notes (id int PRIMARY KEY, body text)", f"INSERT INTO notes VALUES {ROWS}"]
TALLY = ["CREATE TABLE tally (n int)", "INSERT INTO tally VALUES (1), (1), (2)"]
WRITES = count()
VALUES = {
    "bigint": "-5",
    "decimal(10,3)": "1.5",
    "decimal(9,0)": "100",
    "boolean": "true",
    "real": "0.1",
    "double precision": "100",
    "char(5)": "'é'",
    "text": "NULL",
    "date": "'2024-02-29'",
    "timestamp(6)": "'2024-02-29 10:00:00.25'",
    "time(3)": "'10:00:00'",
    "json": """'{"a": [1, "b"]}'""",
}
OWN_VALUES = {
    Postgres: {
        "numeric": "2.50",
        "timestamptz": "'2024-02-29 10:00:00+02'",
        "bytea": "'\\x00ff'",
        "uuid": "gen_random_uuid()",
        "text[]": "'{a,NULL,\"b c\"}'",
        "interval": "'1 mon'",
        "mood": "'sad'",
    },
    MySQL: {"datetime": "'2024-02-29 10:00:00'", "blob": "x'00ff'", "text CHARACTER SET latin1": "'é'"},
}


@pytest.fixture
def project(database, jvm, tmp_path):
    database.reset()
    project = Live(tmp_path, database)
    project.source(*NOTES, *TALLY, *["ALTER TABLE tally REPLICA IDENTITY FULL"] * isinstance(database, Postgres))
    return project


@pytest.fixture
def fetched(monkeypatch):
    """How many rows each reading of the source has given a proof."""
    counts, read = [], comparison.reading.read

    def counting(log, work, labels, *more, **named):
        changes = read(log, work, labels, *more, **named)
        counts.extend([] if more else [sum(report.rows for report in changes.reports)])
        return changes

    monkeypatch.setattr(comparison.reading, "read", counting)
    return counts


def unlogged(project, *statements):
    """Change the source behind the log's back."""
    if not isinstance(project.database, Postgres):
        return project.source("SET sql_log_bin = 0", *statements)
    (name,) = project.source("SELECT pubname FROM pg_publication")[0]
    publish = f"ALTER PUBLICATION {name} SET (publish = '{{}}')".format
    project.source(publish(""), *statements, publish("insert, update, delete, truncate"))


@contextmanager
def written_to(project):
    stopping = threading.Event()

    def write():
        with closing(project.database.connect()) as session:
            for n in WRITES:
                session.run(f"UPDATE notes SET body = 'v{n}' WHERE id IN (100, {101 + n % 500})")
                session.run(f"INSERT INTO notes VALUES ({-2 - n}, 'new')")
                session.run(f"DELETE FROM notes WHERE id = {1 - n} AND id < 0")
                session.run(f"INSERT INTO tally VALUES ({3 + n % 9})")
                session.run(f"DELETE FROM tally WHERE n = {3 + (n + 4) % 9}")
                if stopping.wait(0.02):
                    return

    writer = threading.Thread(target=write)
    writer.start()
    try:
        yield
    finally:
        stopping.set()
        writer.join()


def test_an_equal_table_moves_no_rows(project, fetched):
    values = VALUES | OWN_VALUES[Postgres if isinstance(project.database, Postgres) else MySQL]
    values = [*values.items(), *[("int", "NULL"), ("int", "1")] * 30]
    columns = ", ".join(f"c{number} {kind}" for number, (kind, _) in enumerate(values))
    project.source(f"CREATE TABLE kinds (id int PRIMARY KEY, {columns})")
    project.source(f"INSERT INTO kinds VALUES (1, {', '.join(value for _, value in values)})")
    with readings() as lines:
        assert project.run("verify", "shop").output.count("Equal to the source as of 20") == 3 and not fetched
    assert re.search(r"kinds: comparing, 100%, [\d,]+ rows a second", "\n".join(lines)), lines
    assert "Equal to the source: 3 of 3 tables" in project.run("status").output
    assert "equal_to_source_timestamp_seconds{" in project.run("status", "--format", "prometheus").output


def test_lag_is_no_difference_and_each_difference_is_found_and_mended(project, fetched):
    project.sync()
    with written_to(project):
        project.run("verify", "shop")
    changes = (
        "UPDATE notes SET body = NULL WHERE id = 1",
        "DELETE FROM notes WHERE id = 2",
        "INSERT INTO notes VALUES (0, '')",
    )
    unlogged(project, *changes, "INSERT INTO tally VALUES (1)")
    with written_to(project):
        found = project.json("verify", "shop", status=1)
    assert sorted((row["table"].rpartition(".")[2], row["kind"]) for row in found) == [
        *(("notes", kind) for kind in ("different", "extra", "missing")),
        ("tally", "missing"),
    ]
    assert "equals_source" in project.sync(status=3).output
    said = project.run("verify", "shop", "--repair", "--yes").output
    assert "as it differed from the source: 1 inserted, 1 updated, 1 deleted" in said
    assert max(fetched if isinstance(project.database, Postgres) else fetched[-2:]) < 1500
    project.sync()
    project.assert_equal("notes", "tally")
    project.run("verify", "--offline")


def test_private_and_filtered_rows_are_compared_as_they_are_stored(project, monkeypatch):
    monkeypatch.setenv("MASK", "a secret of some length")
    private = {"mask": {"body": "hash"}, "where": "id < 100", "soft_delete": "is_gone"}
    project.edit(mask_key="${env:MASK}", tables={"notes": private})
    project.sync()
    project.sync("DELETE FROM notes WHERE id = 3")
    project.run("erase", project.name("notes"), "--key", 4, "--yes")
    project.run("verify", "shop")
    unlogged(project, "UPDATE notes SET body = 'changed' WHERE id IN (4, 5, 500)")
    said = project.run("verify", "shop", status=1).output
    assert ": 1 different." in said and "changed" not in said


def test_the_audit_mends_what_the_log_left_out_but_for_a_rollback_or_most_of_a_table(project, monkeypatch):
    monkeypatch.setattr("lakehouse.sources.live.readings.APPROVED_ROWS", 100)
    project.sync()
    project.sync("DELETE FROM tally")
    project.run("rollback", "shop", "--to", 1, "--yes")
    unlogged(project, "DELETE FROM notes WHERE id = 1")

    def audit():
        run = Daemon(project, name="shop").run("shop_database_audit")
        checks = {(one.asset_key.path[-1], one.check_name): one for one in run.get_asset_check_evaluations()}
        return {key: one.description for key, one in checks.items() if not one.passed}

    assert audit().keys() == {("tally", "equals_source")} and len(project.rows("tally")) == 3
    project.assert_equal("notes")
    unlogged(project, "DELETE FROM notes WHERE id > 10")
    assert "has lost 2,990 rows" in audit()["notes", "in_step"] and len(project.rows("notes")) == 2999
    project.run("dismiss", project.name("tally"), "--yes")
    daemon, notes = Daemon(project, name="shop"), project.name("notes")
    assert (
        "FAILED" not in (said := operate(daemon, "verify", table=notes, apply=True)) and "Equal to the source" in said
    )
    project.assert_equal("notes")
    unlogged(project, "DELETE FROM notes WHERE id = 2")
    assert "FAILED" not in operate(daemon, "resync", table=notes, apply=True)
    project.assert_equal("notes")


def test_the_scheduled_job_syncs_and_proves(project, jvm):
    project.sync()
    project.source("DELETE FROM notes WHERE id = 1")
    unlogged(project, "DELETE FROM notes WHERE id = 2")
    assert job.run(["--config", str(project.file)], project.lake.spark) == 0
    project.assert_equal("notes")


def test_an_open_transaction_holds_no_sync_up_for_a_proof(project, monkeypatch):
    if not isinstance(project.database, Postgres):
        pytest.skip("its snapshots wait for nothing")
    monkeypatch.setattr(capture, "SNAPSHOT_SECONDS", 0.2)
    project.sync()
    project.source("DELETE FROM notes WHERE id = 1")
    with closing(project.database.connect()) as session, session.transaction():
        session.run("DELETE FROM tally")
        assert "has been open for over" in project.run("verify", status=3).output
        project.assert_equal("notes")


def test_a_table_that_fails_an_invariant_is_read_again_by_the_same_sync(project):
    project.source(
        "CREATE TABLE tags (id int PRIMARY KEY, note int, FOREIGN KEY (note) REFERENCES notes (id) ON DELETE CASCADE)",
        "INSERT INTO tags VALUES (1, 1), (2, 2)",
    )
    project.sync()
    project.sync("DELETE FROM notes WHERE id = 1")  # MariaDB logs no cascade
    project.assert_equal("tags")
    unlogged(project, "INSERT INTO notes VALUES (-1, 'a'), (-2, 'b')")
    said = project.sync("UPDATE notes SET body = 'z' WHERE id = -1").output
    assert "notes: read again, as it failed `in_step`: 1 inserted, 0 updated, 0 deleted" in said
    project.assert_equal("notes")


@pytest.mark.long
def test_a_hundred_proofs_pass_under_pgbench(project):
    if not isinstance(project.database, Postgres):
        pytest.skip("pgbench is PostgreSQL's")
    subprocess.run(["pgbench", "--initialize", project.database.url], check=True, capture_output=True)
    project.source("DROP TABLE notes, tally", "ALTER TABLE pgbench_history REPLICA IDENTITY FULL")
    load = ["pgbench", "--no-vacuum", "--client=4", "--rate=100", "--time=86400", project.database.url]
    with subprocess.Popen(load) as writers:
        try:
            for _ in range(100):
                assert project.run("verify", "shop").output.count("Equal to the source") == 4
            assert writers.poll() is None
        finally:
            writers.terminate()


@pytest.mark.long
def test_three_differences_are_found_among_ten_million_rows(project, fetched):
    if not isinstance(project.database, Postgres):
        pytest.skip("it fills the table with PostgreSQL's series")
    project.sync("INSERT INTO notes SELECT n, 'note ' || n FROM generate_series(3001, 10000000) n")
    changed = "UPDATE notes SET body = 'note 5' WHERE id = 5000000"
    unlogged(project, changed, "DELETE FROM notes WHERE id = 7777777", "INSERT INTO notes VALUES (0, '')")
    found = project.json("verify", "shop", status=1)
    assert sorted((row["kind"], json.loads(row["expected"] or row["actual"])["id"]) for row in found) == [
        ("different", 5_000_000),
        ("extra", 7_777_777),
        ("missing", 0),
    ]
    assert sum(fetched) < 100_000
