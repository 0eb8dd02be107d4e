"""Each schedule's tick, and the run that it asks for."""

from datetime import UTC, date, datetime, timedelta

import dagster as dg

from lakehouse import build_definitions, examples, sync
from lakehouse.defs import local
from lakehouse.defs.schedules import RANGE_END, RANGE_START
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import remember
from lakehouse.model import TableState
from lakehouse_tests.support.project import FIRST, LOAD, PRODUCTS, SECOND, change, logged_days_ago
from lakehouse_tests.support.shop import Shop
from lakehouse_tests.support.stories import Daemon


def days_ago(days):
    return datetime.now(UTC).date() - timedelta(days=days)


def due(daemon, name, at=None):
    repository = daemon.definitions.get_repository_def()
    context = dg.build_schedule_context(daemon.instance, at or datetime.now(UTC), repository_def=repository)
    return daemon.definitions.resolve_schedule_def(name).evaluate_tick(context).run_requests


def fire(daemon, name):
    (request,) = due(daemon, name)
    job = daemon.definitions.resolve_schedule_def(name).job_name
    return daemon.run(job, tags=request.tags, run_config=request.run_config)


def days_of(daemon, asset):
    return daemon.definitions.resolve_assets_def(asset).partitions_def.get_partition_keys()


def test_the_example_s_schedules_are_on_and_each_compaction_has_a_day_to_launch():
    definitions = build_definitions(examples.CONFIG)
    schedules = definitions.get_repository_def().schedule_defs
    assert {one.name: one.cron_schedule for one in schedules} == {
        **{f"{name}_compaction_schedule": "30 0 * * *" for name in ("products", "reviews", "shop", "bank")},
        **{f"{name}_audit_schedule": "30 1 * * *" for name in ("lakehouse", "shop_database", "bank_database")},
    }
    assert {(one.default_status.name, one.execution_timezone) for one in schedules} == {("RUNNING", "UTC")}
    partitioned = [spec for spec in definitions.resolve_all_asset_specs() if spec.partitions_def]
    assert [spec.partitions_def.get_partition_keys() for spec in partitioned] == [[str(days_ago(1))]] * 4


def test_a_day_is_due_once_it_is_over_in_utc_and_until_it_is_compacted(jvm, tmp_path):
    """The definitions are loaded once, as by a server that stays up."""
    shop = Shop(tmp_path)
    shop.land(f"public/orders/{LOAD}")
    shop.sync()
    remember(Lake(shop.config), "lakehouse_shop.cuts", TableState(created_on=date(2025, 12, 31)))
    daemon = Daemon(shop, local.open_instance(shop.config), "shop").has_seen_all()

    def asked(at):
        requests = due(daemon, "shop_compaction_schedule", datetime.fromisoformat(at))
        return [(request.tags[RANGE_START], request.tags[RANGE_END]) for request in requests]

    def compacted(day):
        daemon.instance.report_runless_asset_event(dg.AssetMaterialization("shop_compaction", partition=day))

    assert not daemon.tick()
    assert daemon.instance.get_materialized_partitions(dg.AssetKey("shop_compaction")) == {"2025-12-30"}
    assert asked("2025-12-31T23:59:59Z") == asked("2026-01-01T00:30+01:00") == []
    assert asked("2026-01-01T00:30Z") == [("2025-12-31", "2025-12-31")]
    compacted("2025-12-31")
    assert asked("2026-01-01T00:30Z") == []
    assert asked("2026-01-04T00:30Z") == [("2026-01-01", "2026-01-03")]


def test_compaction_catches_up_in_one_run_that_leaves_today_alone(make_project):
    first, yesterday = days_ago(3), days_ago(1)
    project = make_project(PRODUCTS | {"partition_by": []}, automation={"first_day": str(first)})
    with logged_days_ago(1):
        project.merge({FIRST: change("I", 1, 10, day=first)})
        project.merge({SECOND: change("I", 2, 20, day=yesterday)})
    project.merge({"20240613-0.csv": change("I", 3, 30, day=days_ago(0))})
    todays = (
        "SELECT _file FROM products WHERE product_id = 3 UNION ALL "
        "SELECT _file FROM products_raw_cdc WHERE product_id = 3"
    )
    before, daemon = project.sql(todays), Daemon(project, local.open_instance(project.config))
    (request,) = due(daemon, "products_compaction_schedule")
    assert (request.tags[RANGE_START], request.tags[RANGE_END]) == (str(first), str(yesterday))
    made = [e.materialization for e in fire(daemon, "products_compaction_schedule").get_asset_materialization_events()]
    rewritten = {one.partition: one.metadata["files_rewritten"].value for one in made}
    assert rewritten.pop(str(yesterday)) >= 4 and list(rewritten.values()) == [0, 0]  # the total is counted once
    assert not due(daemon, "products_compaction_schedule")
    assert [project.lake.table(name).total("data-files") for name in ("products", "products_raw_cdc")] == [2, 2]
    assert project.sql(todays) == before and project.quantities() == {1: 10, 2: 20, 3: 30}

    project.sync()
    assert fire(daemon, "lakehouse_audit_schedule").success
    project.sql("INSERT INTO products VALUES (1, 'Toys', 'Twin', 1, NULL)")
    audit = fire(daemon, "lakehouse_audit_schedule")
    failed = {check.check_name for check in audit.get_asset_check_evaluations() if not check.passed}
    assert not audit.success and "keys_unique" in failed


def test_a_database_s_days_begin_with_it_and_a_new_table_does_not_move_them(jvm, tmp_path):
    shop = Shop(tmp_path)
    shop.land(f"public/orders/{LOAD}", content="I,1\n")
    assert sync(shop.config).succeeded
    daemon = Daemon(shop, local.open_instance(shop.config), "shop")
    assert days_of(daemon, "shop_compaction") == [str(days_ago(1))] and not due(daemon, "shop_compaction_schedule")

    remember(Lake(shop.config), "lakehouse_shop.cuts", TableState(created_on=days_ago(2)))
    shop.land(f"public/addresses/{LOAD}", content="I,1\n")
    assert sync(shop.config).succeeded
    daemon = Daemon(shop, daemon.instance, "shop")
    days = days_of(daemon, "shop_compaction")
    assert days == [str(days_ago(3)), str(days_ago(2)), str(days_ago(1))]

    # As if the definitions had been loaded a day before the first sync.
    remember(Lake(shop.config), "lakehouse_shop.cuts", TableState(created_on=days_ago(1)))
    assert fire(daemon, "shop_compaction_schedule").success
    assert daemon.instance.get_materialized_partitions(dg.AssetKey("shop_compaction")) == {days[2]}
    audit = fire(daemon, "shop_database_audit_schedule")
    checked = {check.asset_key.path[-1] for check in audit.get_asset_check_evaluations() if check.passed}
    assert audit.success and {"addresses", "orders"} <= checked
