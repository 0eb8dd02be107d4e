"""Cuts: one snapshot for each table of a database."""

import re
from datetime import UTC, datetime
from functools import partial
from unittest import mock

import dagster as dg
import pytest
import yaml

import lakehouse
from lakehouse.defs import local
from lakehouse.iceberg.lake import Lake
from lakehouse.operations import rollback
from lakehouse.pipeline import news
from lakehouse.replicate import cuts
from lakehouse.sources.files.transactions import cutoff
from lakehouse.sources.lookup import Sources
from lakehouse.upkeep import routine
from lakehouse_tests.support.bank import Bank, boundaries, event
from lakehouse_tests.support.project import FIRST, LOAD, QUICK, SECOND, THIRD, Project, ingest
from lakehouse_tests.support.races import at_once
from lakehouse_tests.support.shop import Shop
from lakehouse_tests.support.stories import Daemon

CASH, BANK, CUTS = "shop_public.cash", "shop_public.bank", "lakehouse_shop.cuts"
TOTAL = f"SELECT sum(units) AS total FROM (SELECT units FROM {CASH} UNION ALL SELECT units FROM {BANK})"
REPORTS = {"total": {"sql": TOTAL}, "in_cash": {"table": CASH, "measures": {"total": "sum(units)"}}}


class Accounts(Shop):
    run, json = Project.run, Project.json

    def __init__(self, root):
        shape = {"key": ["id"], "columns": {"id": "int", "units": "int"}, "source": {"settle_seconds": 0}}
        top = {"reports": REPORTS, "retry": {"merge": QUICK | {"attempts": 10}}}
        super().__init__(root, top, defaults=shape)
        self.lake = Lake(self.config)

    def change(self, file, **tables):
        for table, content in tables.items():
            self.land(f"public/{table}/{file}", content=content)

    def total(self, report="total"):
        return self.lake.read(report).collect()[0][0]

    def total_at(self, cut):
        return lakehouse.sql(TOTAL, cut, self.config).collect()[0][0]

    def record(self, choose):
        return cuts.record(self.lake, self.config.databases["shop"], choose)

    @property
    def cut(self):
        return cuts.latest(self.lake, "shop")


@pytest.fixture
def accounts(jvm, tmp_path):
    accounts = Accounts(tmp_path)
    accounts.change(LOAD, cash="I,1,10\n", bank="I,1,100\nI,2,1000\n")
    assert f"{CUTS}: cut 1 recorded" in accounts.run("sync").output
    return accounts


def test_each_sync_that_changes_a_table_records_a_cut_that_anyone_can_read(accounts):
    between = datetime.now(UTC).isoformat()
    accounts.change(FIRST, cash="U,1,20\n")
    result = lakehouse.sync(accounts.config, CASH)
    assert result.others[CUTS].cut == 2 and result.tables[CASH].refreshed["in_cash"] and accounts.total() == 1120
    with mock.patch.object(Lake, "_session", property(lambda _: pytest.fail("it started Spark"))):
        assert lakehouse.sync(accounts.config).succeeded and accounts.cut.number == 2
    with mock.patch.object(Lake, "find", autospec=True, side_effect=Lake.find) as find:
        assert accounts.record(partial(cuts.newest_snapshots, accounts.lake, accounts.cut.snapshots, list)) is None
    assert {call.args[1] for call in find.call_args_list} == {CUTS, "lakehouse_shop.sync_state"}

    accounts.lake.spark.sql(f"INSERT INTO {BANK} VALUES (3, 5)")
    assert [accounts.total_at(cut) for cut in (1, between, "latest", None)] == [1110, 1110, 1120, 1125]
    assert accounts.json("sql", "--cut", 1, TOTAL) == [{"total": 1110}]
    assert {one["table"]: (one["behind"], one["cut"]) for one in accounts.json("status")} == {
        BANK: ([CUTS], 2),
        CASH: ([], 2),
    }
    for cut, query, message in [
        (3, TOTAL, "no cut for 3"),
        ("2020-01-01", TOTAL, "no cut for 2020"),
        ("soon", TOTAL, "is not a cut"),
        (1, "SELECT * FROM total", "reads none of them"),
        (1, f"DELETE FROM {CASH}", "a single SELECT"),
    ]:
        assert message in accounts.run("sql", "--cut", cut, query, status=2).output

    # A table that fails its checks stays as it was in the last cut.
    accounts.lake.spark.sql(f"INSERT INTO {BANK} VALUES (3, 5)")
    accounts.change(SECOND, cash="U,1,30\n")
    accounts.run("sync", status=1)
    assert (accounts.total_at("latest"), accounts.total("in_cash")) == (1130, 30)
    assert [row["cut"] for row in accounts.json("history", "shop")] == [1, 2, 3]


def test_racing_runs_claim_different_numbers_and_none_goes_backwards(accounts):
    first = accounts.cut
    at_once(*(partial(accounts.record, lambda last, n=n: {**last.snapshots, f"shop.t{n}": None}) for n in range(4)))
    assert accounts.lake.read(CUTS).groupBy("cut").count().sort("cut").collect() == [(n, n + 1) for n in range(1, 6)]
    accounts.change(FIRST, cash="U,1,20\n")
    with mock.patch.object(routine, "DATABASE_FILES", 5):
        accounts.run("sync")
    assert set(accounts.cut.snapshots) == {CASH, BANK} and accounts.lake.table(CUTS).total("data-files") == 1
    assert [cuts.resolve(accounts.lake, "shop", one) for one in (1, first.recorded_at.isoformat())] == [first, first]
    assert accounts.record(partial(cuts.newest_snapshots, accounts.lake, {CASH: first.snapshots[CASH]}, list)) is None


def test_a_database_rolls_back_to_a_cut_even_if_that_is_interrupted(jvm, tmp_path):
    accounts = Accounts(tmp_path)
    accounts.change(LOAD, cash="I,1,10\n", bank="")
    accounts.run("sync")
    accounts.change(FIRST, cash="U,1,5\n", bank="I,1,7\n", later="I,1,1\n")
    accounts.run("sync")
    restore = rollback.restore

    def only_the_bank(lake, table, target, **options):
        if table.name == CASH:
            raise lakehouse.LakehouseError("killed")
        restore(lake, table, target, **options)

    with mock.patch.object(rollback, "restore", only_the_bank):
        accounts.run("rollback", "shop", "--to", 1, "--yes", status=1)
    assert "run `lakehouse rollback shop --to 1` again" in accounts.run("sync", status=1).output
    assert (accounts.cut.number, accounts.total()) == (2, 12)
    assert "stay as they are: shop_public.later" in accounts.run("rollback", "shop", "--to", 1, "--yes").output
    assert (accounts.cut.number, accounts.total(), accounts.total("in_cash"), accounts.total_at(None)) == (
        3,
        10,
        10,
        10,
    )
    accounts.change(SECOND, bank="I,2,3\n")
    accounts.run("sync")
    assert accounts.total() == 13


@pytest.mark.long
def test_expiry_spares_the_latest_cut_and_an_erase_leaves_one(jvm, tmp_path):
    accounts = Accounts(tmp_path)
    for file, op, units in [(LOAD, "I", 10), (FIRST, "U", 20)]:
        accounts.change(file, cash=f"{op},1,{units}\n", bank=f"{op},1,100\n{op},2,1000\n")
        accounts.run("sync")
    accounts.lake.spark.sql(f"INSERT INTO {CASH} VALUES (2, 1)")
    cash = Sources(accounts.lake).table(CASH)
    cash.upkeep.snapshot_days = 0
    routine.keep_up(accounts.lake, cash, force=True)
    assert accounts.total_at("latest") == 1120
    assert "has expired" in accounts.run("sql", "--cut", 1, TOTAL, status=2).output
    routine.keep_up(accounts.lake, cash.database, force=True, settings=cash.upkeep)
    assert accounts.lake.read(CUTS).select("cut").collect() == [(2,), (2,)] and accounts.cut.number == 2
    accounts.run("erase", BANK, "--key", 2, "--yes")
    assert (accounts.cut.number, accounts.total_at("latest"), accounts.total()) == (3, 120, 120)
    assert len(accounts.lake.table("total").snapshots) == 1


def test_dagster_refreshes_a_database_s_reports_after_its_cut(accounts):
    daemon = Daemon(accounts, local.open_instance(accounts.config), "shop").has_seen_all()
    accounts.change(FIRST, cash="U,1,20\n")
    (request,) = daemon.tick()
    run = daemon.run("shop_sync", asset_selection=request.asset_selection, run_config=request.run_config)
    made = [".".join(event.asset_key.path) for event in run.get_asset_materialization_events()]
    assert run.success and made[-2:] == [CUTS, "total"] and "in_cash" in made and accounts.total() == 1120
    lineage = run.asset_materializations_for_node("total")[0].metadata["dagster/column_lineage"].value
    assert [(dep.asset_key.path[1], dep.column_name) for dep in lineage.deps_by_column["total"]] == [
        ("bank", "units"),
        ("cash", "units"),
    ]
    back = {"ops": {"lakehouse_roll_back": {"config": {"table": "shop", "to": "1"}}}}
    assert daemon.run("lakehouse_rollback", run_config=back).success and accounts.total() == 1110
    accounts.change(THIRD, bank="D,2,\n")
    accounts.run("sync")
    recorded = daemon.instance.get_latest_materialization_event(dg.AssetKey("total")).asset_materialization
    assert recorded.metadata["snapshot_id"].value == str(accounts.lake.table("total").current_id)
    assert all(one.is_success for one in daemon.instance.get_runs())


class Transfers(Bank):
    """A consistent database, in which `a` and `b` always hold 100 between them."""

    run, json = Project.run, Project.json

    def __init__(self, root, history=False):
        super().__init__(root)
        self.database["defaults"]["history"] = history
        audited = {"public.b": {"audit": {"rules": {"modest": "amount < 90"}}}}
        document = {"databases": {"bank": self.database | {"tables": audited, "stall_seconds": 0}}}
        query = "SELECT a.amount AS a, b.amount AS b FROM bank_public.a JOIN bank_public.b USING (id)"
        if history:
            query = re.sub(
                r"(bank_public.)(.)", r"(SELECT * FROM lakehouse_\1\2_history WHERE _cdc_is_current) \2", query
            )
        self.file = root / "lakehouse.yaml"
        self.file.write_text(yaml.safe_dump(document | {"reports": {"held": {"sql": query}}}))
        self.lake = Lake(lakehouse.load_config(root))

    def half(self, table, amount, number):
        order, op = "ab".index(table) + 1, "u" if number else "c"
        self.land(table, number, event(table, 1, amount, 10 + number, order, second=number + 1, op=op))

    def end(self, number):
        self.land("transaction", 2 * number, *boundaries(10 + number, number + 1, a=1, b=1))

    def transfer(self, in_b, number):
        self.half("a", 100 - in_b, number)
        self.half("b", in_b, number)
        self.end(number)

    def seen(self):
        return cuts.latest(self.lake, "bank").number, *self.lake.read("held").collect()[0]


@pytest.mark.system
def test_a_consistent_cut_waits_for_whole_transactions_and_for_every_table(jvm, tmp_path):
    bank = Transfers(tmp_path)
    bank.transfer(60, 0)
    bank.run("sync", "bank_public.a")
    assert bank.seen() == (1, 40, 60)

    bank.half("a", 30, 1)
    bank.end(1)
    assert "cut_advances" in bank.run("sync", status=3).output and bank.seen() == (1, 40, 60)
    assert "1 cut held back" in bank.run("status").output
    bank.half("b", 70, 1)
    bank.run("sync", "bank_public.b")
    assert bank.seen() == (2, 30, 70)

    bank.transfer(95, 2)
    assert "as tables failed: bank_public.b" in bank.run("sync", status=1).output
    assert bank.seen() == (2, 30, 70) and bank.lake.read("bank_public.a").collect()[0].amount == 5
    assert "nothing was changed" in bank.run("erase", "bank_public.a", "--key", 1, "--yes", status=1).output
    bank.run("audit", "approve", "bank_public.b", "--yes")
    assert bank.seen() == (3, 5, 95)

    bank.half("a", 50, 3)
    bank.run("sync", status=3)
    bank.run("rollback", "bank", "--to", 1, "--yes")
    assert bank.seen() == (4, 40, 60)
    bank.half("b", 50, 3)
    bank.end(3)
    bank.run("sync")
    assert bank.seen() == (5, 50, 50)


@pytest.mark.long
def test_a_rollback_undoes_both_halves_though_one_was_never_merged_and_history_keeps_to_the_cut(jvm, tmp_path):
    bank = Transfers(tmp_path, history=True)
    bank.transfer(60, 0)
    bank.run("sync")
    planned = rollback.plan(Sources(bank.lake), "bank", "1")
    bank.transfer(95, 1)
    bank.run("sync", status=1)
    assert bank.lake.read("lakehouse_bank_public.a_history").count() == 2 and bank.seen() == (1, 40, 60)
    assert all(result.succeeded for result in planned.run().results)
    bank.run("sync")
    assert bank.seen() == (2, 40, 60) and bank.lake.read("bank_public.b").collect()[0].amount == 60
    bank.transfer(70, 2)
    bank.run("sync")
    assert bank.seen() == (3, 30, 70)


def test_a_slower_sync_records_no_cut_without_a_table_that_a_rival_has_found(tmp_path):
    last = cuts.Cut("bank", 6, datetime.now(UTC), {"a": 1, "b": 1}, "10")
    choose = partial(cuts.snapshots_at_cutoff, Accounts(tmp_path).lake, {"a": 1}, cutoff=None, idle=["a"], last=last)
    assert (choose(lambda: ["a", "b"]), choose(lambda: ["a"])) == (None, {"a": 1})


def test_an_idle_table_is_merged_if_a_racing_sync_logs_its_half_of_a_transaction(jvm, tmp_path):
    bank = Transfers(tmp_path)
    bank.transfer(60, 0)
    for _ in range(2):  # until both tables are known to be idle
        bank.run("sync")
    bank.half("a", 30, 1)
    find = cutoff.find

    def after_a_rival(*arguments):
        bank.half("b", 70, 1)
        bank.end(1)
        ingest(bank.lake, bank.table("b"))
        return find(*arguments)

    with mock.patch.object(cutoff, "find", after_a_rival):
        bank.run("sync")
    assert bank.seen() == (2, 30, 70)


def test_the_transaction_topic_wakes_the_sensor_once(jvm, tmp_path):
    bank = Transfers(tmp_path)
    bank.transfer(60, 0)
    bank.half("a", 30, 1)
    bank.half("b", 70, 1)
    bank.run("sync", status=3)
    daemon = Daemon(bank, name="bank").has_seen_all()
    assert not daemon.tick() and not daemon.tick(), "it spins while the cut is stalled"
    sources = Sources(bank.lake)
    waiting_work = partial(news.has_work, sources, bank.table("a"))
    assert not waiting_work()
    bank.end(1)
    assert waiting_work(), "a stream would not wake"
    (request,) = daemon.tick()
    tags = {"dagster/run_key": request.run_key}
    run = daemon.run("bank_sync", asset_selection=request.asset_selection, run_config=request.run_config, tags=tags)
    assert run.success and bank.seen() == (2, 30, 70)
    assert dg.AssetKey(["bank_public", "a"]) in {one.asset_key for one in run.get_asset_materialization_events()}
    assert ("cut_advances", True) in {(check.check_name, check.passed) for check in run.get_asset_check_evaluations()}
    assert not daemon.tick()
    audit = daemon.run("bank_database_audit")
    assert audit.success and "cut_advances" in {check.check_name for check in audit.get_asset_check_evaluations()}
