"""What an operator sees and does in Dagster."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import dagster as dg
import pytest

from lakehouse import LakehouseSpark, build_definitions, sync
from lakehouse.defs import jobs, local
from lakehouse.errors import AuditError
from lakehouse.iceberg.lake import Lake
from lakehouse.pipeline import table_steps
from lakehouse_tests.support.pages import Pages
from lakehouse_tests.support.project import (
    FIRST,
    FOURTH,
    LOAD,
    PRODUCTS,
    REPORT,
    SECOND,
    THIRD,
    THREE_ROWS,
    Project,
    change,
)
from lakehouse_tests.support.shop import Shop
from lakehouse_tests.support.stories import Daemon

AUDITED = PRODUCTS | {"partition_by": [], "audit": {"rules": {"in_stock": "quantity_available >= 0"}}}


def started(project, files=THREE_ROWS):
    daemon = Daemon(project, local.open_instance(project.config))
    project.land(files)
    daemon.follow()
    return daemon, Pages(daemon)


def operate(daemon, verb, **settings):
    """Run the job, and return what its log says."""
    (op,) = daemon.definitions.resolve_job_def(f"lakehouse_{verb}").nodes
    config = {"ops": {op.name: {"config": {"table": "products", **settings}}}}
    result = daemon.run(f"lakehouse_{verb}", run_config=config)
    failures = [event.step_failure_data.error.message for event in result.get_step_failure_events()]
    said = [entry.user_message for entry in daemon.instance.all_logs(result.run_id) if not entry.dagster_event]
    return "\n".join([*said, *(f"FAILED {failure}" for failure in failures)])


def test_a_nightly_audit_does_not_hide_a_failure_that_came_while_it_ran(make_project, monkeypatch):
    project = make_project(AUDITED)
    daemon, pages = started(project)
    check_table = table_steps.check_table

    def then_a_sync_fails(run, refusal=None):
        check_table(run, refusal)
        if run.only_checks:
            project.land({FIRST: change("U", 1, -5, 1)})
            with ThreadPoolExecutor() as elsewhere:
                assert not elsewhere.submit(daemon.run).result().success

    monkeypatch.setattr(table_steps, "check_table", then_a_sync_fails)
    assert daemon.run("lakehouse_audit").success
    assert list(pages.failed_checks()) == ["products, audit_passes"]


def test_a_run_is_one_sync_and_a_user_s_blocking_check_stops_their_asset(make_project):
    joined = {"sql": "SELECT count(*) AS n FROM products JOIN inventory_report USING (category)"}
    project = make_project(AUDITED, reports={"inventory_report": REPORT, "joined": joined})
    daemon = Daemon(project)
    for files in (THREE_ROWS, {FIRST: change("U", 1, 11, 1)}, {SECOND: change("U", 1, 12, 2)}):
        project.land(files)
        daemon.follow()
    pages = Pages(daemon)
    assert pages.column("joined", "n") == ["3"]
    assert pages.of("inventory_report")["refreshed"] == "in full, because its inputs are small"
    assert "up to date" not in pages.of("joined")["refreshed"]  # as a second sync would find it

    project.land({THIRD: change("U", 1, -5, 3)})
    time.sleep(1)  # Dagster compares a run's start with a materialization in whole seconds
    assert not daemon.run().success
    assert list(pages.failed_checks()) == ["products, audit_passes"] and not pages.unevaluated_checks()

    @dg.asset_check(asset="inventory_report", blocking=True)
    def never():
        return dg.AssetCheckResult(passed=False)

    @dg.asset(deps=["inventory_report"])
    def theirs():
        pass

    job = dg.define_asset_job("mine", ["inventory_report", "theirs"], executor_def=dg.in_process_executor)
    daemon.definitions = dg.Definitions.merge(
        daemon.definitions, dg.Definitions([theirs], asset_checks=[never], jobs=[job])
    )
    made = daemon.run("mine").get_asset_materialization_events()
    assert [event.asset_key.to_user_string() for event in made] == ["inventory_report", "joined"]  # and not theirs


@pytest.mark.system
def test_a_failed_audit_is_one_failed_check_and_is_decided_by_jobs(make_project):
    project = make_project(AUDITED)
    daemon, pages = started(project)
    assert pages.failed_checks() == {} == pages.unevaluated_checks()

    project.land({FIRST: change("U", 2, 21, 1) + change("U", 1, -5, 1)})
    (failure,) = daemon.run().get_step_failure_events()
    assert "`in_stock`" in failure.step_failure_data.error.message
    (check, said), *others = pages.failed_checks().items()
    assert (check, others) == ("products, audit_passes", []) and not pages.unevaluated_checks()
    assert "`in_stock`" in said and f"1 row: {FIRST}, line 2" in said
    assert said.endswith("In Dagster, launch lakehouse_approve or lakehouse_discard.")
    assert not daemon.tick()
    assert not daemon.run("lakehouse_audit").success and pages.failed_checks() == {check: said}

    before = project.commits()
    for verb in ("approve", "discard"):
        said = operate(daemon, verb)
        assert FIRST in said and "in_stock" in said and "Nothing was changed" in said
    assert project.commits() == before

    assert "the batch was published" in operate(daemon, "approve", apply=True)
    assert project.quantities() == {1: -5, 2: 21, 3: 30} and pages.of("products")["rows_updated"] == 2
    assert pages.column("inventory_report", "units_available") == ["30", "16"]
    assert pages.failed_checks() == {} == pages.unevaluated_checks()

    project.land({SECOND: change("U", 3, -1, 2)})
    assert not daemon.run().success
    assert "the batch was discarded" in operate(daemon, "discard", apply=True)
    assert project.quantities()[3] == 30 and pages.failed_checks() == {} == pages.unevaluated_checks()
    assert "FAILED" in (said := operate(daemon, "approve", apply=True)) and "No batch of products is waiting" in said


@pytest.mark.long
def test_pages_keep_their_rows_through_idle_runs_rollbacks_replays_reloads_and_erases(make_project):
    reports = {"inventory_report": REPORT, "ids": {"sql": "SELECT product_id, quantity_available FROM products"}}
    project = make_project(PRODUCTS | {"partition_by": []}, reports=reports)
    (project.root / "keys.csv").write_text("2\n")
    daemon, pages = started(project, {LOAD: "".join(change("I", key, key) for key in range(74, 0, -1))})
    loaded = str(project.snapshot())
    assert pages.of("products_raw_cdc")["files"] == LOAD
    project.land({FIRST: change("U", 1, 1001, 1) + change("I", 75, "many", 1)})
    daemon.follow()
    assert daemon.run().success  # it changes nothing
    assert pages.of("ids")["preview_rows"] == "50 of 74"
    assert pages.column("ids", "product_id") == [str(key) for key in range(1, 51)]
    report = pages.of("inventory_report")
    assert [column.type for column in report["dagster/column_schema"].columns] == ["string", "bigint", "bigint"]
    assert "image/svg" in report["chart"] and pages.column("inventory_report", "units_available") == ["3775"]
    assert pages.of("products_quarantine")["dagster/row_count"] == 1

    assert "is in the future" in operate(daemon, "rollback", to="2999-01-01")
    assert "Nothing was changed" in operate(daemon, "rollback", to=loaded, apply=False)
    assert "undid 1 commit (0 inserted, 1 updated, 0 deleted" in (said := operate(daemon, "rollback", to=loaded))
    assert FIRST in said and pages.of("products")["rolled_back_to"] == loaded
    assert pages.column("ids", "quantity_available")[0] == "1" and "chart" in pages.of("inventory_report")
    assert pages.column("inventory_report", "units_available") == ["2775"]
    assert pages.not_green().keys() == {"products_quarantine, is_empty", "products, input_is_sound"}

    project.land({FIRST: change("U", 1, 1001, 1) + change("I", 75, 75, 1)})
    before = project.commits()
    assert "1 quarantined row of products" in operate(daemon, "replay")
    assert "replaces every row" in operate(daemon, "reload")
    assert "Nothing was changed" in operate(daemon, "erase", keys_from="keys.csv")
    assert project.commits() == before
    assert "1 row replayed" in operate(daemon, "replay", apply=True)
    assert (pages.of("products")["rows_inserted"], pages.of("products_raw_cdc")["rows_inserted"]) == (1, 1)
    assert pages.of("products_quarantine")["dagster/row_count"] == 0 and pages.failed_checks() == {}

    assert "FAILED" not in operate(daemon, "reload", apply=True)
    assert pages.column("ids", "quantity_available")[0] == "1001"
    assert "FAILED" not in operate(daemon, "erase", keys_from="keys.csv", apply=True)
    assert pages.column("ids", "product_id")[:2] == ["1", "3"] and 2 not in project.quantities()
    assert pages.not_green() == {}


@pytest.mark.system
def test_a_database_s_audit_and_rollback(jvm, tmp_path):
    both = {"sql": "SELECT id FROM shop_public.orders UNION ALL SELECT id FROM shop_public.items"}
    audited = {"public.orders": {"audit": {"rules": {"small": "id < 10"}}}}
    shop = Shop(tmp_path, {"reports": {"ids": both}}, tables=audited)
    shop.land(f"public/orders/{LOAD}", f"public/items/{LOAD}", content="I,1\n")
    assert sync(shop.config).succeeded
    daemon = Daemon(shop, local.open_instance(shop.config), "shop")
    pages = Pages(daemon)
    assert daemon.run("shop_sync").success
    shop.land(f"public/orders/{FIRST}", f"public/items/{FIRST}", content="I,11\n")
    assert not daemon.run("shop_sync").success
    assert list(pages.failed_checks()) == ["shop_public/orders, audit_passes"]
    assert "FAILED" not in operate(daemon, "approve", table="shop_public.orders", apply=True)
    assert pages.column("ids", "id") == ["1", "1", "11", "11"]
    assert pages.failed_checks() == {} == pages.unevaluated_checks()
    said = operate(daemon, "rollback", table="shop", to="1")
    assert "Undone in shop_public.items: 1 commit" in said and "FAILED" not in said
    assert pages.column("ids", "id") == ["1", "1"] and pages.of("shop_public/orders")["dagster/row_count"] == 1
    assert pages.failed_checks() == {} == pages.unevaluated_checks()


@pytest.mark.system
def test_a_database_stays_green_whoever_changes_which_table(jvm, tmp_path):
    both = {"sql": "SELECT id FROM shop_public.orders UNION ALL SELECT id FROM shop_public.items"}
    shop = Shop(tmp_path, {"reports": {"ids": both}})
    shop.land(*(f"public/{name}/{LOAD}" for name in ("orders", "items", "notes")), content="I,1\n")
    daemon = Daemon(shop, local.open_instance(shop.config), "shop")

    def follow():
        (request,) = daemon.tick()
        options = {"asset_selection": request.asset_selection, "run_config": request.run_config}
        assert daemon.run("shop_sync", tags={"dagster/run_key": request.run_key}, **options).success

    follow()
    daemon.definitions = build_definitions(shop.file)  # the tables get their assets
    pages = Pages(daemon)
    assert pages.not_green() == {}
    shop.land(f"public/notes/{FIRST}", content="I,2\n")
    follow()
    assert pages.not_green() == {} and pages.of("shop/landed_files")["files"] == FIRST
    shop.land(f"public/notes/{SECOND}", content="I,3\n")
    result = sync(shop.config, ["shop_public.notes"])
    local.record(Lake(shop.config), [*result.tables.values(), *result.others.values()])
    assert pages.not_green() == {}
    shop.land(f"public/orders/{FIRST}", content="I,2\n")
    group = dg.AssetSelection.groups("shop", "reports").resolve(daemon.definitions.resolve_asset_graph())
    assert daemon.run("shop_sync", asset_selection=list(group)).success
    assert pages.not_green() == {} and pages.column("ids", "id") == ["1", "1", "2"]


@pytest.mark.system
def test_a_bad_row_shows_on_its_table_until_a_replay_mends_it(make_project):
    project = make_project(PRODUCTS | {"partition_by": []}, reports={})
    daemon, pages = started(project, {LOAD: THREE_ROWS[LOAD] + change("I", 4, "many")})
    said = pages.failed_checks()["products, input_is_sound"]
    assert "1 row is in quarantine" in said and said.endswith("In Dagster, launch lakehouse_replay.")
    assert "FAILED" in (said := operate(daemon, "replay", apply=True)) and "1 row is in quarantine" in said
    project.land({LOAD: THREE_ROWS[LOAD] + change("I", 4, 40)})
    assert "FAILED" not in operate(daemon, "replay", apply=True)
    mended = pages.of("products")
    assert daemon.run().success  # with nothing to do
    assert pages.of("products") == mended and mended["rows_inserted"] == 1 and pages.not_green() == {}


def test_the_verify_job_fails_on_a_difference_until_it_may_mend_it(make_project):
    project = make_project(PRODUCTS | {"partition_by": []}, reports={})
    daemon, pages = started(project)
    project.sql("UPDATE products SET quantity_available = 0 WHERE product_id = 1")
    assert "FAILED" in (said := operate(daemon, "verify")) and "products: 1 different" in said
    assert pages.not_green() == {"products, equals_source": "FAILED"}
    operate(daemon, "dismiss", apply=True)
    assert "FAILED" in operate(daemon, "verify") and pages.not_green() == {}
    assert "FAILED" not in operate(daemon, "verify", apply=True)
    assert project.quantities()[1] == 10 and pages.not_green() == {}


def test_each_launchpad_opens_with_its_settings_and_refuses_a_blank_one(tmp_path):
    daemon = Daemon(Project(tmp_path))
    form = daemon.definitions.resolve_job_def("lakehouse_rollback").run_config
    assert form == {"ops": {"lakehouse_roll_back": {"config": {"table": "", "to": "", "apply": True}}}}
    assert "Fill in `to`" in operate(daemon, "rollback", to="")
    for verb in jobs.JOBS:
        (failure,) = daemon.run(f"lakehouse_{verb}").get_step_failure_events()
        assert "Fill in `table`" in failure.step_failure_data.error.message


def test_the_resource_merges_what_is_logged_and_raises_on_a_failed_audit(make_project):
    project = make_project(AUDITED, reports={})
    resource = LakehouseSpark(config_path=str(project.file))
    project.ingest(THREE_ROWS)
    assert resource.merge("products").counts.inserted == 3
    project.ingest({FIRST: change("U", 1, -5, 1)})
    with pytest.raises(AuditError, match="in_stock"):
        resource.merge("products")
    assert project.quantities() == {1: 10, 2: 20, 3: 30}


def test_commands_show_in_dagster(make_project):
    project = make_project(PRODUCTS | {"partition_by": []}, reports={})
    daemon, pages = started(project)
    loaded = project.snapshot()
    project.sync({THIRD: change("U", 1, 11, 1)})
    assert daemon.instance.get_runs(limit=1)[0].job_name == "lakehouse_command"
    assert pages.of("products")["rows_updated"] == 1
    project.run("rollback", "products", "--to", loaded, "--yes")
    assert pages.of("products")["snapshot_id"] == str(project.snapshot()) and "rows_updated" not in pages.of("products")
    assert pages.not_green() == {}


def test_landing_checks_follow_the_folder_without_a_run(make_project):
    project = make_project(PRODUCTS | {"partition_by": []}, reports={})
    daemon, pages = started(project, THREE_ROWS | {FOURTH: b"\x1f\x8b not gzip"})
    folder, away = project.path(""), project.root / "away"

    def failing():
        assert not daemon.tick()
        failed = {name.partition(", ")[2]: said for name, said in pages.failed_checks().items()}
        assert failed.pop("input_is_sound", "") == "".join(failed.values())  # the table's own page says the same
        return list(failed)

    assert failing() == ["no_held_files"]
    project.path(FOURTH).unlink()
    assert failing() == []
    shutil.move(folder, away)
    assert failing() == failing() == ["landing_not_emptied"]
    shutil.move(away, folder)
    assert failing() == [] and daemon.instance.get_runs_count() == 1
    assert not pages.unevaluated_checks()
    key = dg.AssetCheckKey(dg.AssetKey("products_raw_cdc"), "landing_not_emptied")
    assert len(daemon.instance.event_log_storage.get_asset_check_execution_history(key, 9)) == 3  # only the changes
