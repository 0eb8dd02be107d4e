"""A PostgreSQL database with only its URL."""

import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from urllib.parse import quote

import dagster as dg
import pytest
from click.testing import CliRunner

import lakehouse
from lakehouse.cli import lakehouse as command
from lakehouse.pipeline import news
from lakehouse.replicate.ingest import raw_log
from lakehouse.sources.live import capture
from lakehouse.sources.live.postgres import server as postgres_module
from lakehouse.sources.lookup import Sources
from lakehouse_tests.databases.postgres import Postgres
from lakehouse_tests.databases.servers import POSTGRES_PASSWORD
from lakehouse_tests.support.environment import until
from lakehouse_tests.support.live import Live
from lakehouse_tests.support.meters import readings
from lakehouse_tests.support.stories import Daemon

NOTES = "CREATE TABLE notes (id int PRIMARY KEY, body text); INSERT INTO notes VALUES (1, 'a'), (2, 'b')"
LARGE = "(SELECT string_agg(md5(g::text), '') FROM generate_series(1, 400) g)"
NOISE = "CREATE TABLE IF NOT EXISTS noise (n int); INSERT INTO noise SELECT generate_series(1, 30000)"


@pytest.fixture(scope="module")
def database():
    with Postgres.server() as port:
        yield Postgres(port)


@pytest.fixture
def live(database, jvm, tmp_path):
    def make(*statements, top=None, **settings):
        project = Live(tmp_path / "project", database, top, **settings)
        project.source(*statements)
        return project

    database.reset()
    return make


def unacknowledged(project):
    return project.source("SELECT pg_current_wal_lsn() - confirmed_flush_lsn FROM pg_replication_slots")[0][0]


def mends(project, table):
    return sorted(project.sql(f"SELECT _cdc_op, id FROM {project.log(table)} WHERE _cdc_kind = 'mend'"))


def test_from_a_url_to_a_query_and_back_to_nothing(live, database, tmp_path):
    project = live(NOTES, "CREATE TABLE loose (n int); INSERT INTO loose VALUES (1), (1)")
    project.file.unlink()
    said = CliRunner().invoke(command, ["init", str(project.root), "--from", database.url, "--database", "shop"]).output
    assert "shop_public.notes: key (id)" in said and "creates a replication slot and a publication" in said
    assert "public.loose is read again in each sync" in said and "${env:SHOP_URL}" in project.file.read_text()
    assert not project.source("SELECT 1 FROM pg_replication_slots") and not (project.root / "warehouse").exists()

    project.sync()
    project.sync(
        "UPDATE loose SET n = 2 WHERE ctid = '(0,1)'", "SET synchronous_commit = off; DELETE FROM notes WHERE id = 1"
    )
    project.assert_equal("notes", "loose")
    assert "ok     shop, its server" in project.run("doctor").output
    assert (
        'lakehouse_kept_log_bytes{table="shop_public.notes"}'
        in project.run("status", "--check", "--format", "prometheus").output
    )
    project.source("INSERT INTO notes VALUES (3, 'c')")
    time.sleep(0.2)
    project.run("status", "--check", "--max-lag", 0.1, status=3)

    project.run("detach", "shop", "--yes")
    assert "was detached" in project.sync(status=1).output
    assert not project.source("SELECT 1 FROM pg_replication_slots UNION SELECT 1 FROM pg_publication")
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not [
        path
        for path in files
        for text in (POSTGRES_PASSWORD, quote(POSTGRES_PASSWORD, safe=""))
        if text.encode() in path.read_bytes()
    ]


def test_the_load_and_the_log_give_each_value_as_the_server_writes_it(live):
    values = {
        "numeric(6,2)": "NaN",
        "numeric": "0.33333333333333333333333333333333333333333",
        "interval": "1 year 2 mons -3 days +04:05:06.7",
        "int4range": "[1,5)",
        "int[]": "{{1,2},{3,4}}",
        "text[]": "[0:1]={a,b}",
        "date": "0044-03-15 BC",
        "bit(5)": "00101",
        "timetz": "10:00:00+05:45",
        "code": '\ufeffa\r\n"b"',
        "mood": "so so",
    }
    columns = ", ".join(f"c{number} {kind}" for number, kind in enumerate(values))
    row = ", ".join(f"'{value}'" for value in values.values())
    project = live(
        "CREATE DOMAIN code AS text; ALTER DATABASE store SET DateStyle = 'German'",
        f"CREATE TABLE loaded (id int PRIMARY KEY, {columns}); CREATE TABLE logged (LIKE loaded INCLUDING ALL)",
        f"INSERT INTO loaded VALUES (1, {row}); INSERT INTO logged (id, c0, c1, c4) VALUES (0, 1.5, 2.25, '{{7}}')",
    )
    project.sync()
    project.sync(f"INSERT INTO logged VALUES (1, {row})")
    assert project.rows("loaded") == project.rows("logged")[1:] == [(1, *values.values())]
    assert project.rows("logged", "c0, c1, c4")[0] == ("1.50", "2.25", "{7}")


def test_migrations_that_the_log_lacks_are_read_from_the_source(live):
    project = live(
        NOTES,
        "CREATE TABLE events (id int, day int, m mood, PRIMARY KEY (id, day)) PARTITION BY LIST (day)",
        *(f"CREATE TABLE day{day} PARTITION OF events FOR VALUES IN ({day})" for day in (1, 2)),
        "INSERT INTO events VALUES (1, 1, 'sad'), (2, 2, 'happy'), (3, 2, 'sad')",
    )
    project.sync()
    project.sync(
        "CREATE TABLE day3 PARTITION OF events FOR VALUES IN (3); ALTER TABLE notes ADD extra int", "VACUUM FULL notes"
    )
    project.sync(
        "UPDATE events SET day = 3 WHERE id = 3; UPDATE notes SET extra = id", "CREATE TABLE later AS TABLE notes"
    )
    assert mends(project, "events") == mends(project, "notes") == []
    project.assert_equal("events", "notes", "later")

    project.sync("DROP TABLE day1; ALTER TABLE notes ALTER extra TYPE int USING least(extra, 1)")
    assert (mends(project, "events"), mends(project, "notes")) == ([("D", 1)], [("U", 2)])
    project.sync("ALTER TYPE mood RENAME VALUE 'sad' TO 'low'; ALTER TABLE notes RENAME body TO title")
    project.assert_equal("events", "notes")
    project.sync(
        "DELETE FROM notes WHERE id = 1; ALTER TABLE notes DROP CONSTRAINT notes_pkey, ADD n serial PRIMARY KEY"
    )
    project.sync("UPDATE notes SET id = 9")
    project.assert_equal("notes")
    project.run("verify")
    project.run("verify", "--offline")


def test_a_lost_slot_is_made_again_only_when_asked(live):
    project = live(NOTES)
    project.sync()
    project.source(
        "SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots",
        "UPDATE notes SET body = 'z' WHERE id = 2",
    )
    assert "lakehouse resync shop" in project.sync(status=1).output
    assert not project.source("SELECT 1 FROM pg_replication_slots")
    project.run("resync", "shop")
    assert mends(project, "notes") == [("U", 2)]

    advance = "SELECT pg_replication_slot_advance(slot_name, pg_current_wal_lsn()) FROM pg_replication_slots"
    assert "another has read it" in project.sync("DELETE FROM notes", advance, status=1).output
    project.run("resync", "shop")
    project.assert_equal("notes")


def test_the_log_is_let_go_while_tables_are_quiet_or_one_is_held(live):
    project = live(NOTES, NOISE, exclude=["noise"], defaults={"schema_changes": "refuse"})
    project.sync()
    project.sync(NOISE)
    assert unacknowledged(project) < 100_000
    refusal = project.sync("ALTER TABLE notes ADD extra int; UPDATE notes SET extra = 1", NOISE, status=2).output
    assert "`extra` is new" in refusal and unacknowledged(project) < 100_000
    project.edit(defaults={})
    project.sync()
    project.assert_equal("notes")


def test_a_killed_load_goes_on_where_it_stopped_and_holds_no_small_table_back(live, monkeypatch):
    monkeypatch.setattr(postgres_module, "PART_BYTES", 64 * 1024)
    monkeypatch.setattr(capture, "LARGE_BYTES", 100 * 1024)
    project = live(
        NOTES,
        "CREATE TABLE docs (id int PRIMARY KEY, n int, body text)",
        f"INSERT INTO docs SELECT g, g, CASE WHEN g > 4995 THEN {LARGE} END FROM generate_series(1, 5000) g",
        "DELETE FROM docs WHERE id < 50",
        connections=1,
    )
    commit = raw_log.commit

    def killed_at_the_second(batch):
        if batch.log.table.name == "shop_public.docs" and batch.ledger.last_batch:
            raise KeyboardInterrupt
        return commit(batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(raw_log, "commit", killed_at_the_second)
        lakehouse.sync(project.config)
    assert project.sql("SELECT table_name FROM lakehouse_shop.cuts") == [("shop_public.notes",)]
    assert project.rows("docs") == [] and len(project.rows("notes")) == 2

    # Into the room on the first page move rows that were not yet loaded, without their large values.
    project.source(
        "VACUUM docs", "UPDATE docs SET n = 0 WHERE id > 4800", "UPDATE docs SET id = -id WHERE id IN (60, 5000)"
    )
    assert project.source("SELECT 1 FROM docs WHERE id > 4800 AND ctid < '(1,0)'")
    with readings() as lines:
        project.sync("DELETE FROM docs WHERE id IN (70, 4000)")
    assert re.search(r"docs: reading, \d+%, [\d,]+ rows a second, about \d+ s left", "\n".join(lines)), lines
    project.assert_equal("docs")
    assert project.sql(f"SELECT count(*) FROM {project.log('docs')} WHERE id = 100") == [(1,)]


def test_private_values_stay_out_and_an_erased_row_never_returns(live, monkeypatch):
    monkeypatch.setenv("MASK", "secret")
    private = {"mask": {"email": "hash"}, "exclude_columns": ["card"], "history": True, "where": "id != 3"}
    project = live(
        "CREATE TABLE people (id int PRIMARY KEY, email text, card text, name text, bio text)",
        f"INSERT INTO people SELECT g, 'mail' || g, 'card' || g, 'name' || g, {LARGE} FROM generate_series(1, 4) g",
        mask_key="${env:MASK}",
        tables={"people": private},
    )
    project.sync()
    project.sync("UPDATE people SET id = 5 WHERE id = 1", "UPDATE people SET name = 'new' WHERE id = 2")
    assert project.rows("people", "id, length(email), name, length(bio)") == [
        (2, 64, "new", 12800),
        (4, 64, "name4", 12800),
        (5, 64, "name1", 12800),
    ]
    assert project.sql("SELECT count(*) FROM lakehouse_shop_public.people_history WHERE id = 2") == [(2,)]
    project.run("erase", "shop_public.people", "--key", 5, "--yes")
    project.run("resync", "shop_public.people")
    logged = repr(project.sql(f"SELECT * FROM {project.log('people')}"))
    assert (
        not [text for text in ("mail2", "card2", "name1", "name3") if text in logged] and mends(project, "people") == []
    )
    hashes = project.rows("people", "id, email")
    project.sync("ALTER TABLE people RENAME email TO address")
    assert project.rows("people", "id, address") == hashes
    assert not project.sql("SELECT id FROM lakehouse_shop_public.people_history WHERE address IS NULL")
    replaced = "ALTER TABLE people DROP address, ADD contact text"
    assert "the private column `address`" in project.sync(replaced, status=2).output


def test_a_rollback_stands_through_a_resync_and_two_syncs_take_turns(live):
    project = live(NOTES, "CREATE TABLE tally (n int); ALTER TABLE tally REPLICA IDENTITY FULL")
    project.sync()
    project.source("INSERT INTO tally VALUES (1), (1), (2); DELETE FROM notes WHERE id = 1")
    with ThreadPoolExecutor(2) as pool:
        assert all(result.succeeded for result in pool.map(lakehouse.sync, [project.config, project.config]))
    project.assert_equal("notes", "tally")
    project.run("rollback", "shop", "--to", 1, "--yes")
    project.run("resync", "shop")
    assert (len(project.rows("notes")), project.rows("tally")) == (2, [])
    project.run("reload", "shop_public.notes", "--yes")
    project.assert_equal("notes")


def test_a_user_who_may_only_read_is_told_what_to_ask_for(live, database, monkeypatch):
    project = live(NOTES, "DROP ROLE IF EXISTS reader; CREATE ROLE reader LOGIN PASSWORD 'hunter2'")
    monkeypatch.setenv("SHOP_URL", f"postgresql://reader:hunter3@{database.url.rpartition('@')[2]}")
    refusal = project.sync(status=1).output
    assert "Check the user, the password" in refusal and "hunter" not in refusal
    monkeypatch.setenv("SHOP_URL", os.environ["SHOP_URL"].replace("hunter3", "hunter2") + "?sslmode=require")
    assert "`sslmode`" in project.sync(status=1).output

    monkeypatch.setenv("SHOP_URL", os.environ["SHOP_URL"].partition("?")[0])
    said = project.run("doctor", status=1).output
    statements = [part.partition(";")[0] for part in said.replace("run: ", "Run: ").split("Run: ")[1:]]
    assert "GRANT rds_replication" in said and len(statements) == 3
    project.source(*statements, "GRANT SELECT ON notes TO reader")
    project.sync()
    project.sync("UPDATE notes SET body = 'z'")
    project.assert_equal("notes")
    assert mends(project, "notes") == []
    project.run("detach", "shop", "--yes")
    assert project.source("SELECT 1 FROM pg_publication") and not project.source("SELECT 1 FROM pg_replication_slots")


def test_a_dropped_connection_is_tried_again(live, monkeypatch):
    project = live(NOTES)
    project.sync()
    follow, drops = postgres_module.Postgres.follow, [1]

    def dropping(server, start, end):
        if drops and drops.pop():
            project.database.drop_connections()
            time.sleep(0.1)
        return follow(server, start, end)

    monkeypatch.setattr(postgres_module.Postgres, "follow", dropping)
    project.sync("UPDATE notes SET body = 'z'")
    project.assert_equal("notes")
    assert not drops


def test_a_table_that_loses_its_key_leaves_the_publication(live):
    project = live(
        NOTES, "CREATE TABLE swaps (id int PRIMARY KEY DEFERRABLE, twice int GENERATED ALWAYS AS (2 * id) STORED)"
    )
    project.sync("INSERT INTO swaps VALUES (1), (2)")
    project.sync("ALTER TABLE notes DROP CONSTRAINT notes_pkey; UPDATE swaps SET id = id + 1")
    project.sync("UPDATE notes SET id = 1")  # which the server would refuse of a published table
    project.assert_equal("notes", "swaps")


def test_a_long_backlog_is_taken_in_rounds_that_end_between_transactions(live, monkeypatch):
    monkeypatch.setattr(capture, "ROUND_BYTES", 1000)
    project = live(NOTES)
    project.sync()
    project.sync(*(f"INSERT INTO notes SELECT g, 'x' FROM generate_series({n}00, {n}99) g" for n in (1, 2, 3)))
    cuts = project.sql("SELECT snapshot_id FROM lakehouse_shop.cuts ORDER BY cut")
    assert [project.lake.read("shop_public.notes", snapshot).count() for (snapshot,) in cuts] == [2, 102, 202, 302]


def test_dagster_sees_news_without_spark_and_starts_the_lineage_at_the_source(live):
    project = live(NOTES, NOISE, exclude=["noise"])

    def work():
        return set(news.look(Sources(project.lake), project.lake.config.databases["shop"], {}).work)

    assert work() == {"shop_public.notes"}
    project.sync()
    project.source(NOISE)
    assert work() == set()
    with closing(project.database.connect()) as session, session.transaction():
        session.run("UPDATE notes SET body = 'z'")
        assert work() == set()

    daemon = Daemon(project, name="shop")
    log = daemon.definitions.resolve_asset_graph().get(dg.AssetKey(project.log("notes").split(".")))
    assert log.parent_keys == {dg.AssetKey(["shop", "source", "shop_public", "notes"])}
    (request,) = daemon.tick()
    run = daemon.run("shop_sync", run_config=request.run_config, asset_selection=request.asset_selection)
    passed = {check.check_name for check in run.get_asset_check_evaluations() if check.passed}
    assert run.success and passed >= {"log_kept", "is_current"} and not daemon.tick()
    project.assert_equal("notes")


def test_a_table_that_is_not_synced_does_not_freeze_one_that_is(live, monkeypatch):
    monkeypatch.setattr(capture, "ROUND_BYTES", 100)
    project = live(NOTES, "CREATE TABLE other (LIKE notes INCLUDING ALL)", consistent=False)
    project.sync()
    project.source("INSERT INTO other SELECT generate_series(1, 50)", "DELETE FROM notes WHERE id = 1")
    project.run("sync", "shop_public.notes")
    project.assert_equal("notes")
    project.sync()
    project.assert_equal("notes", "other")


def test_a_transaction_that_a_snapshot_waits_for_is_whole_in_its_cut(live):
    project = live(NOTES, "CREATE TABLE loose (n int)")
    project.sync()
    with closing(project.database.connect()) as session, ThreadPoolExecutor(1) as pool:
        with session.transaction():
            session.run("INSERT INTO loose VALUES (1); DELETE FROM notes WHERE id = 1")
            syncing = pool.submit(project.sync, "CREATE TABLE fresh (id int PRIMARY KEY)")
            until(lambda: project.database.holds_up_snapshot(session))
        syncing.result()
    project.assert_equal("notes", "loose")


def test_a_column_that_becomes_text_in_a_later_round_of_a_load_is_spelt_as_the_source_spells_it(live, monkeypatch):
    monkeypatch.setattr(postgres_module, "PART_BYTES", 16 * 1024)
    monkeypatch.setattr(capture, "ROUND_SECONDS", 0)
    rows = "SELECT g, CASE g WHEN 700 THEN 'NaN' ELSE 1.5 END FROM generate_series(1, 1200) g"
    project = live(f"CREATE TABLE sums (id int PRIMARY KEY, n numeric); INSERT INTO sums {rows}", connections=1)
    project.sync()
    assert set(project.rows("sums", "n")) == {("1.5",), ("NaN",)}


def test_erased_rows_without_a_key_return_only_by_a_reload_and_the_lake_needs_no_server(live, monkeypatch):
    project = live(
        NOTES, "CREATE TABLE visits (note int REFERENCES notes, page text); INSERT INTO visits VALUES (1, 'p')"
    )
    project.sync()
    project.run("erase", "shop_public.notes", "--key", 1, "--cascade", "--yes")
    said = project.sync("INSERT INTO visits VALUES (2, 'q'); UPDATE notes SET body = 'z'", status=3).output
    assert "lakehouse reload" in said and (project.rows("visits"), project.rows("notes")) == ([], [(2, "z")])
    assert "lakehouse reload" in project.sync("ALTER TABLE visits ADD PRIMARY KEY (page)", status=2).output
    project.source("DELETE FROM visits WHERE note = 1")
    project.run("reload", "shop_public.visits", "--yes")
    project.assert_equal("visits")

    monkeypatch.delenv("SHOP_URL")
    project.run("verify", "--offline")
    project.run("rollback", "shop", "--to", "latest", "--yes")
    assert "SHOP_URL" in project.sync(status=2).output


def test_a_copy_of_the_project_leaves_the_original_its_slot(live, database, tmp_path):
    project = live(NOTES)
    project.sync()
    copy = Live(shutil.copytree(project.root, tmp_path / "copy"), database)
    copy.run("register", "--yes")
    assert "moved or copied" in copy.sync("DELETE FROM notes WHERE id = 1", status=1).output
    copy.run("resync", "shop")
    copy.assert_equal("notes")
    copy.run("detach", "shop", "--yes")
    project.sync()
    project.assert_equal("notes")
