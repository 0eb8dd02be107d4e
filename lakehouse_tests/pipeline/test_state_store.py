"""A database's state store: what it spares a sync, and that nothing depends on it for being right."""

import time
from collections import Counter
from functools import partial
from unittest import mock

import pytest
from pyspark.sql import SparkSession

from lakehouse import sync
from lakehouse.iceberg.catalogs.metadata import Metadata
from lakehouse.iceberg.lake import Lake
from lakehouse.model import FORMAT, Entry, Reason, StoreState
from lakehouse.pipeline import idle_tables, table_steps
from lakehouse.replicate import logs
from lakehouse.replicate.apply import merge
from lakehouse.replicate.ingest import raw_log
from lakehouse.replicate.ingest.quarantine import REASON_REMOVED
from lakehouse.replicate.schema import alter
from lakehouse.replicate.state import ledgers
from lakehouse.replicate.state.ledgers import Entries
from lakehouse.replicate.state.store import LEDGER_SCHEMA, SHARED_FILES_SCHEMA, TRANSACTION_FILES, Store
from lakehouse.upkeep import routine
from lakehouse_tests.support.bank import Bank, boundaries, event
from lakehouse_tests.support.project import FIRST, LOAD, NOTES, QUICK, SECOND, Project
from lakehouse_tests.support.races import at_once, before_first
from lakehouse_tests.support.shop import Shop
from lakehouse_tests.support.traces import everything_stored

STORE = "lakehouse_shop.sync_state"


def test_a_table_is_not_opened_until_it_has_work(jvm, tmp_path):
    shop = Shop(tmp_path)

    def synced(**files):
        for table, (name, text) in files.items():
            shop.land(f"{table}/{name}", content=text)
        before = set(tmp_path.rglob("sync_state/metadata/*.metadata.json"))
        with mock.patch.object(Metadata, "load", autospec=True, side_effect=Metadata.load) as load:
            result = sync(shop.config)
        loads = Counter(call.args[2].partition("_")[0] for call in load.call_args_list)
        return result, loads, len(set(tmp_path.rglob("sync_state/metadata/*.metadata.json")) - before)

    def outcomes(result):
        return [
            (one.done, one.snapshot_id, one.taken, one.merged, [(found.check, found.passed) for found in one.findings])
            for one in result.tables.values()
        ]

    synced(a=(LOAD, "I,1\n"), b=(LOAD, "I,1\n"), c=(LOAD, "I,1\nI,2\nI,x\n"))
    skipped, loads, commits = synced()
    assert (loads, commits) == ({"sync": 1, "cuts": 1}, 0)
    with mock.patch.object(idle_tables, "time") as clock:  # only its own: a commit refuses a clock that went back
        clock.time.return_value = time.time() + idle_tables.LOOK_EVERY_SECONDS
        looked, loads, _ = synced()
    assert loads.keys() >= {"a", "b", "c"} and outcomes(looked) == outcomes(skipped)
    assert [finding.check for finding in skipped.tables["shop.c"].findings if not finding.passed] == ["is_empty"]

    synced()
    _, loads, commits = synced(a=(FIRST, "I,2\n"), b=(FIRST, "I,2\n"))
    assert "c" not in loads and commits == 1
    assert synced()[1].keys() == {"sync", "cuts"}

    Lake(shop.config).spark.sql("INSERT INTO shop.b VALUES (1)")
    with mock.patch.object(Metadata, "locations", return_value=None):  # as on a REST catalog
        result, _, _ = synced(c=(LOAD, "I,7\n"))
    assert [one.succeeded for one in result.tables.values()] == [True, False, True]
    assert list(result.tables["shop.c"].held) == [LOAD]


def test_a_dropped_store_takes_no_file_twice_and_says_what_was_lost(make_project, monkeypatch):
    monkeypatch.setattr(ledgers, "MAX_ENTRIES_IN_SUMMARY", 0)
    project = make_project(NOTES | {"key": []})
    project.sync({"one.csv": "I,1,a\n", "two.csv": "I,2,b\n", "three.csv": "I,3,c\n"})
    project.path("old").mkdir()
    project.path("one.csv").rename(project.path("old/one.csv"))
    project.path("two.csv").rename(project.path("renamed.csv"))
    project.sync()
    project.sql("DROP TABLE products_sync_state PURGE")
    assert "was dropped" in project.json("status")[0]["failed_checks"]["in_step"]
    assert "was dropped" in project.failed_checks({"z.csv": "I,2,b\n"})["in_step"]
    assert project.rows() == [(1, "a"), (2, "b"), (2, "b"), (3, "c")] and "in_step" in project.failed_checks()
    project.run("dismiss", "products", "--yes")
    assert not project.failed_checks()


def test_a_table_that_is_dropped_with_its_log_starts_afresh(make_project):
    project = make_project(NOTES)
    assert set(project.failed_checks({LOAD: "I,1,a\nI,1,b\n", SECOND: "junk"})) == {"key_fits_load", "no_held_files"}
    for name in project.table.iceberg_tables:
        project.sql(f"DROP TABLE {name} PURGE")
    project.path(SECOND).unlink()
    assert not project.failed_checks({LOAD: "I,2,a\n"}) and project.rows() == [(2, "a")]


@pytest.fixture
def stores(jvm, tmp_path):
    """Makes the store as a process of its own would see it."""
    config = Shop(tmp_path, {"retry": {"merge": QUICK | {"attempts": 20}}}).config
    Store(Lake(config), config.databases["shop"]).create()
    return lambda: Store(Lake(config), config.databases["shop"])


def test_racing_writers_lose_nothing_of_each_other_s(stores):
    def write(owner):
        stores().save(StoreState(reason={f"{owner}.wrong": Reason(text=owner, due_at=float("inf"))}))
        stores().append(owner, Entries.of([Entry(owner, "1:", "")]).rows)

    at_once(*(partial(write, owner) for owner in "abcd"))
    store = stores()
    assert store.state.reasons_by_log == {one: {"wrong": Reason(text=one, due_at=float("inf"))} for one in "abcd"}
    assert [store.rows(owner, LEDGER_SCHEMA)["file"].to_pylist() for owner in "abcde"] == [*map(list, "abcd"), []]


def test_upkeep_folds_the_store_s_files_and_keeps_each_table_s_rows(stores):
    for number in range(4):
        stores().append("ab"[number % 2], Entries.of([Entry(str(number), "1:", "")]).rows)
    store = stores()
    with Lake(store._lake.config) as lake, mock.patch.object(routine, "DATABASE_FILES", 3):
        assert routine.keep_up(lake, store.database) == {STORE: 4}
    assert [sorted(store.rows(owner, LEDGER_SCHEMA)["file"].to_pylist()) for owner in "ab"] == [["0", "2"], ["1", "3"]]


@pytest.mark.system
def test_an_erase_removes_why_its_table_s_files_are_held_and_no_other_s(jvm, tmp_path):
    shop = Shop(tmp_path)
    shop.land(f"a/{LOAD}", f"b/{LOAD}", content="I,1\n")
    shop.land(f"a/{FIRST}", f"b/{FIRST}", content="junk\n")
    shop.run = partial(Project.run, shop)
    shop.run("sync", status=3)
    shop.run("erase", "shop.a", "--key", 1, "--yes")
    held = {name: one.held[FIRST] for name, one in sync(shop.config).tables.items()}
    assert held["shop.a"] == REASON_REMOVED != held["shop.b"]
    assert len(Lake(shop.config).table(STORE).snapshots) == 1


def test_a_merge_reads_every_batch_that_a_rival_has_added_to_the_store(make_project, monkeypatch):
    monkeypatch.setattr(ledgers, "MAX_ENTRIES_IN_SUMMARY", 0)
    project = make_project(NOTES)
    project.merge({LOAD: "I,1,a\n"})
    lake = Lake(project.config)
    with lake.remembering({}):
        lake.table("products"), lake.table("products_raw_cdc")
        project.ingest({FIRST: "U,1,b\n"})
        merge.merge(lake, project.table)
    assert project.rows() == [(1, "b")]


def test_a_sync_sees_the_reasons_of_a_batch_that_a_rival_logged_after_it_began(make_project):
    project = make_project(NOTES)
    project.sync({LOAD: "I,1,a\n"})
    project.land({FIRST: "I,2,b\n"})

    def rival():
        logs.load(project.lake, project.table).set_reasons({"rewritten": Reason(text="The rival's.")})
        project.ingest()

    with before_first(table_steps, "require_whole_log", rival):
        assert "The rival's." in project.failed_checks()["in_step"]


def test_a_table_that_a_rival_gave_older_settings_is_not_taken_for_idle(make_project):
    project = make_project(NOTES)
    project.sync({LOAD: "I,1,a\n"})
    older = project.table
    project.edit(soft_delete="gone")
    project.land({FIRST: "U,1,b\n"})
    with before_first(raw_log, "write_batch", lambda: alter.apply_settings(project.lake, older)):
        sync(project.config)
    project.sync()
    assert project.sql("SELECT id, gone FROM products") == [(1, False)]


def test_an_idle_consistent_database_opens_no_table(jvm, tmp_path):
    bank = Bank(tmp_path)
    bank.land("a", 0, event("a", 1, 5, 10, 1, op="c"))
    bank.land("transaction", 0, *boundaries(10, 1, a=1))
    sync(bank.lake.config)
    with mock.patch.object(Metadata, "load", autospec=True, side_effect=Metadata.load) as load:
        assert not sync(bank.lake.config).needs_attention
    assert {call.args[2] for call in load.call_args_list} == {"sync_state", "cuts"}
    bank.edit(stall_seconds=0)
    bank.land("transaction", 2, *boundaries(11, 2, a=1))
    assert sync(bank.lake.config).needs_attention and sync(bank.lake.config).needs_attention


def test_a_table_of_files_that_the_upgrade_may_not_drop_is_emptied(make_project, caplog):
    project = make_project(NOTES)
    project.ingest({LOAD: "I,1,a\n"})
    marks = f"'lakehouse.format' = '{FORMAT}', 'lakehouse.role' = 'files'"
    project.sql(f"CREATE TABLE products_files TBLPROPERTIES ({marks}) AS SELECT 'secret' AS held_because")
    execute = SparkSession.sql

    def refusing(session, statement, *arguments):
        return execute(session, statement.replace("DROP TABLE IF EXISTS", "REFUSE"), *arguments)

    with mock.patch.object(SparkSession, "sql", refusing):
        assert sync(project.config).succeeded
    assert "cannot be dropped" in caplog.text and project.lake.table("products_files").role is None
    assert "secret" not in "".join(everything_stored(project))


def test_the_store_works_where_only_spark_can_commit(jvm, tmp_path):
    shop = Shop(tmp_path)
    shop.land("cdc/CDC_TXN-20240612100100000.csv", content="I,a,sales,1\n")
    shop.land(f"sales/b/{LOAD}", content="junk\n")
    with mock.patch.object(Metadata, "writer", None):
        assert list(sync(shop.config).tables["shop_sales.b"].held) == [LOAD]
        with mock.patch.object(Lake, "_session", property(lambda _: pytest.fail("it started Spark"))):
            assert list(sync(shop.config).tables["shop_sales.b"].held) == [LOAD]
    store = Store(Lake(shop.config), shop.config.databases["shop"])
    assert list(store.state.last_sync) == ["shop_sales.a"]
    assert store.rows(TRANSACTION_FILES, SHARED_FILES_SCHEMA)["tables"].to_pylist() == [["sales.a"]]
