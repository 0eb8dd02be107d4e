"""A database in Dagster."""

import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress
from unittest import mock

import dagster as dg
import pytest
from dagster._core.code_pointer import FileCodePointer
from dagster._core.definitions.definitions_load_context import DefinitionsLoadContext, DefinitionsLoadType
from dagster._core.definitions.reconstruct import initialize_repository_def_from_pointer
from pyiceberg.catalog.sql import SqlCatalog

from lakehouse import build_definitions, examples, sync
from lakehouse.defs import local, sensors
from lakehouse.iceberg.catalogs import sqlite
from lakehouse.iceberg.lake import Lake
from lakehouse.sources.files.listing import LocalTree
from lakehouse.sources.files.watching import series, watch
from lakehouse.sources.lookup import Sources
from lakehouse_tests.support.pages import Pages
from lakehouse_tests.support.shop import Shop
from lakehouse_tests.support.stories import Daemon

ORDERS, ITEMS, NEW = "shop_public.orders", "shop_public.items", "shop_new_tables"
LOAD, EARLY, FIRST, SECOND = "LOAD00000001.csv", "20240601-01.csv", "20240612-01.csv", "20240612-02.csv"
TWO_TABLES = [f"public/{table}/{name}" for table in ("orders", "items") for name in (LOAD, FIRST)]


def woken(daemon):
    """Tick, let the run that it asks for succeed without running, and return the tables that it selects."""
    time.sleep(0.02)  # a folder's time is only so fine
    names = set()
    for request in daemon.tick():
        finish(daemon, request, dg.DagsterRunStatus.SUCCESS)
        names = {".".join(key.path) for key in request.asset_selection if key.path[0].startswith("shop")}
        names |= set(request.run_config["ops"]["shop_tables"]["config"]["tables"])
    return names


def finish(daemon, request, status):
    tags = {sensors.RUN_KEY_TAG: request.run_key}
    return daemon.instance.add_run(dg.DagsterRun("shop_sync", tags=tags, status=status))


def watching(shop):
    shop.sync()
    daemon = Daemon(shop, name="shop").has_seen_all()
    assert not woken(daemon) and not woken(daemon)
    return daemon


def a_sweep_later():
    return mock.patch.object(watch, "time", mock.Mock(time=lambda: time.time() + 3601, monotonic=time.monotonic))


@pytest.fixture
def shop(tmp_path):
    shop = Shop(tmp_path)
    shop.land(*TWO_TABLES)
    return shop


@pytest.fixture(params=["local", "s3"])
def anywhere(request, tmp_path):
    return Shop(tmp_path) if request.param == "local" else on_s3(tmp_path, request.getfixturevalue("aws"))


def on_s3(root, aws, **settings):
    shop = Shop(root, {"aws": aws.settings["aws"]}, path=f"s3://{aws.bucket}/dms", **settings)
    shop.land = lambda *names, content="": [
        aws.s3.put_object(Bucket=aws.bucket, Key=f"dms/{name}", Body=content) for name in names
    ]
    return shop


def test_the_definitions_need_only_the_catalog_s_names(jvm, shop):
    dg.Definitions.validate_loadable(build_definitions(shop.file))
    shop.sync()
    report = {"table": ORDERS, "measures": {"orders": "count(*)"}}
    shop = Shop(shop.root, {"reports": {"sales": report}}, schema="${env:UNSET}", exclude=["*.items"])
    with mock.patch.object(LocalTree, "files", side_effect=AssertionError("it listed files")):
        definitions = build_definitions(shop.file)
    dg.Definitions.validate_loadable(definitions)
    specs = definitions.resolve_all_asset_specs()
    log = f"lakehouse_{ORDERS}_raw_cdc"
    assert {".".join(spec.key.path): [".".join(dep.asset_key.path) for dep in spec.deps] for spec in specs} == {
        "shop.landed_files": [],
        NEW: ["shop.landed_files"],
        log: ["shop.landed_files"],
        f"lakehouse_{ORDERS}_quarantine": [log],
        ORDERS: [log],
        "sales": [ORDERS],
        f"lakehouse_{ORDERS}_upkeep": [ORDERS],
        "shop_compaction": [ORDERS],
        "lakehouse_shop.cuts": [ORDERS],
    }
    assert [sensor.name for sensor in definitions.sensors] == ["lakehouse_forget_sensor", "shop_sensor"]
    assert len(definitions.resolve_job_def("shop_sync").nodes) == 1


def test_the_daily_runs_hold_no_pool_of_another_table(shop):
    for config, job in [(examples.CONFIG, "lakehouse_audit"), (shop.file, "shop_database_audit")]:
        assert not any(node.definition.pool for node in build_definitions(config).resolve_job_def(job).nodes)
    with local.open_instance(shop.config) as instance:
        assert instance.get_concurrency_config().run_queue_config.tag_concurrency_limits


@pytest.mark.parametrize(
    ("taken", "new"),
    [
        ([f"public/orders/{LOAD}"], [f"public/orders/{FIRST}", "public/orders/LOAD00000002.csv"]),
        (
            [f"public/orders/2024/06/12/{FIRST}"],
            [f"public/orders/2024/06/12/{SECOND}", "public/orders/2025/01/01/20250101-01.csv"],
        ),
        (
            [f"topics/db.public.orders/partition={n}/db.public.orders+{n}+0000000000.json" for n in (0, 1)],
            [f"topics/db.public.orders/partition={n}/db.public.orders+{n}+0000000007.json" for n in (1, 0, 2)],
        ),
        (
            [f"topics/db.public.orders/day=12/db.public.orders+{n}+0000000000.json" for n in (0, 1)],
            [f"topics/db.public.orders/day={d}/db.public.orders+0+00000000{d}.json" for d in (12, 13)],
        ),
    ],
)
def test_a_new_file_wakes_its_table_once_with_no_sweep(jvm, anywhere, taken, new):
    anywhere.land(*taken, f"public/items/{FIRST}")
    daemon = watching(anywhere)
    for name in new:
        anywhere.land(name)
        assert woken(daemon) == {ORDERS}
        anywhere.sync()
        assert not woken(daemon)


def test_a_new_table_is_woken_before_it_has_assets_and_an_excluded_one_never(jvm, anywhere):
    daemon = watching(anywhere)
    anywhere.land(f"public/orders/{LOAD}")
    assert woken(daemon) == {NEW}
    anywhere.sync()
    assert not woken(daemon)
    anywhere.land(f"public/orders/{FIRST}")
    assert woken(daemon) == {NEW, ORDERS}
    for folder in ("public/items", "other/items"):
        anywhere.land(f"{folder}/{LOAD}")
        assert woken(daemon) == {NEW}
        anywhere.sync()
    anywhere.file.write_text(anywhere.file.read_text().replace("    path:", "    exclude: ['*.tmp']\n    path:"))
    anywhere.land(f"public/tmp/{LOAD}")
    assert not woken(daemon)


def test_blank_pages_and_tables_halfway_to_overdue_get_one_sync(jvm, tmp_path):
    shop = Shop(tmp_path, tables={"public.orders": {"freshness_minutes": 60}})
    shop.land(*TWO_TABLES)
    shop.sync()
    assert woken(Daemon(shop, name="shop")) == {ORDERS, ITEMS, NEW}
    for minutes, expected in [(29, set()), (31, {ORDERS}), (361, {ORDERS, ITEMS})]:
        daemon, then = watching(shop), time.time() + 60 * minutes
        with mock.patch.object(sensors, "time", mock.Mock(time=mock.Mock(return_value=then))):
            assert woken(daemon) == expected
            assert not woken(daemon)


def test_an_idle_tick_lists_no_local_file_and_reads_no_catalog(jvm, shop):
    daemon = watching(shop)
    with (
        mock.patch.object(LocalTree, "files", side_effect=AssertionError("it listed files")),
        mock.patch.object(Lake, "find", side_effect=AssertionError("it read the catalog")),
    ):
        assert not woken(daemon) and daemon.skipped == "Nothing is new."


def test_a_file_that_is_still_open_wakes_its_table_when_it_is_closed(jvm, shop):
    daemon = watching(shop)
    with shop.path(f"public/orders/{SECOND}").open("w"):
        assert not woken(daemon) and not woken(daemon)
    assert woken(daemon) == {ORDERS}


def test_the_sweep_goes_on_over_ticks_and_finds_a_late_name(jvm, anywhere, monkeypatch):
    anywhere.land(*(f"public/{table}/2024/06/{day}/{FIRST}" for table in ("items", "orders") for day in (11, 12)))
    daemon = watching(anywhere)
    anywhere.land(f"public/orders/2024/06/11/{EARLY}")
    assert not woken(daemon)
    monkeypatch.setattr(watch, "SWEEP_SECONDS", 0)
    monkeypatch.setattr(series, "FILES_PER_PIECE", 2)
    with a_sweep_later():
        assert [woken(daemon), woken(daemon)] == [set(), {ORDERS}]


def test_a_lost_cursor_and_a_dropped_table_are_made_up_for(jvm, shop):
    daemon = watching(shop)
    shop.land(f"public/orders/{SECOND}")
    catalog = SqlCatalog(shop.config.catalog.name, uri=f"sqlite:///{sqlite.catalog_file(shop.config)}")
    catalog.drop_table(ITEMS)
    daemon.cursor = "not a cursor"
    assert woken(daemon) == {ORDERS, ITEMS}


def test_runs_do_not_pile_up_and_a_failed_one_is_asked_for_again(jvm, shop):
    daemon = watching(shop)
    shop.land(f"public/orders/{SECOND}")
    run = finish(daemon, daemon.tick()[0], dg.DagsterRunStatus.STARTED)
    assert not daemon.tick() and "under way" in daemon.skipped
    daemon.instance.report_run_failed(run)
    assert not daemon.tick() and "Asking again in 30 s" in daemon.skipped
    with mock.patch.object(sensors, "time", mock.Mock(wraps=time, time=lambda: time.time() + 31)):
        assert woken(daemon) == {ORDERS}
        assert not woken(daemon) and daemon.skipped == "Nothing is new."


def test_the_sweep_sees_an_emptied_folder_on_s3_and_the_check_clears_without_a_run(jvm, tmp_path, aws):
    shop, taken = on_s3(tmp_path, aws), f"public/orders/{FIRST}"
    shop.land(taken, f"public/items/{FIRST}", content="I,1\n")
    shop.sync()
    daemon = Daemon(shop, local.open_instance(shop.config), "shop").has_seen_all()
    assert not woken(daemon) and not woken(daemon)
    aws.s3.delete_object(Bucket=aws.bucket, Key=f"dms/{taken}")
    with a_sweep_later():
        assert not woken(daemon)
    assert Pages(daemon).failed_checks().keys() == {
        "lakehouse_shop_public/orders_raw_cdc, landing_not_emptied",
        "shop_public/orders, input_is_sound",
    }
    shop.land(taken, content="I,1\n")
    with mock.patch.object(sensors, "RECHECK_EVERY_SECONDS", 0):
        assert not woken(daemon)
    assert not Pages(daemon).failed_checks()


def test_notifications_wake_tables_whatever_their_files_are_called(jvm, tmp_path, aws):
    sqs = aws.client("sqs")
    queue = sqs.create_queue(QueueName=aws.bucket)["QueueUrl"]
    arn = sqs.get_queue_attributes(QueueUrl=queue, AttributeNames=["QueueArn"])["Attributes"]["QueueArn"]
    shop = on_s3(tmp_path, aws, queue_url=queue)
    shop.land(*TWO_TABLES)
    daemon = watching(shop)
    notify = {"QueueConfigurations": [{"QueueArn": arn, "Events": ["s3:ObjectCreated:*"]}]}
    aws.s3.put_bucket_notification_configuration(Bucket=aws.bucket, NotificationConfiguration=notify)
    shop.land(f"public/orders/{EARLY}", "public/items/x.tmp")
    assert woken(daemon) == {ORDERS}
    about = {"bucket": {"name": aws.bucket}, "object": {"key": f"dms/public/items/{EARLY}"}}
    for body in ("not JSON", json.dumps({"Message": json.dumps({"detail": about})})):
        sqs.send_message(QueueUrl=queue, MessageBody=body)
    assert [woken(daemon), woken(daemon)] == [{ITEMS}, set()]


def test_a_table_that_was_synced_before_is_listed_alone_unless_files_are_shared(jvm, shop):
    shop.sync()

    def lists_the_other_table():
        with mock.patch("os.scandir", wraps=os.scandir) as scandir:
            sources = Sources(Lake(shop.config))
            assert [file.path for file in sources.landing(sources.table(ORDERS)).files] == [FIRST, LOAD]
        return "public/items" in str(scandir.call_args_list)

    assert not lists_the_other_table()
    shop.land("cdc/CDC_TXN-20240612-01.csv")
    assert lists_the_other_table()


def test_dev_reloads_once_the_new_tables_have_settled_however_slow_dagster_is(jvm, shop, monkeypatch):
    monkeypatch.setattr(local, "RELOAD_TIMEOUT_SECONDS", 0.1)
    with socket.socket() as dagster:  # it never answers
        dagster.bind(("127.0.0.1", 0))
        dagster.setblocking(False)
        reloader = local.Reloader(shop.config, dagster.getsockname()[1])

        def reloads():
            reloader.reload_if_due()
            sent = b""
            with suppress(OSError):
                while True:
                    with dagster.accept()[0] as connection, connection.makefile("rb") as request:
                        connection.settimeout(1)
                        sent += request.readline()
            return sent.count(b"POST /graphql")

        shop.sync()
        assert [reloads(), reloads()] == [0, 0]  # it is still starting
        dagster.listen()
        assert [reloads(), reloads()] == [1, 0]
        shop.land(f"public/notes/{LOAD}")
        shop.sync()
        assert [reloads(), reloads(), reloads()] == [0, 1, 0]


def materialized(events):
    return {".".join(event.asset_key.path) for event in events if event.is_step_materialization}


@pytest.mark.system
def test_one_run_takes_a_good_table_and_a_new_one_beside_a_broken_one(jvm, tmp_path):
    shop = Shop(tmp_path)
    shop.land(f"public/orders/{LOAD}", f"public/items/{LOAD}", content="I,1\n")
    assert sync(shop.config).succeeded
    daemon = Daemon(shop, local.open_instance(shop.config), "shop")
    Lake(shop.config).spark.sql(f"INSERT INTO {ITEMS} VALUES (1)")
    shop.land(*(f"public/{table}/{FIRST}" for table in ("orders", "items", "notes")), content="I,2\n")
    (request,) = daemon.tick()
    result = daemon.run(
        "shop_sync",
        asset_selection=request.asset_selection,
        run_config=request.run_config,
        tags={sensors.RUN_KEY_TAG: request.run_key},
    )
    (failure,) = result.get_step_failure_events()
    assert failure.step_failure_data.user_failure_data.description.startswith(f"{ITEMS}, keys_unique")
    made = materialized(result.all_events)
    assert {ORDERS, "shop_public.notes", f"lakehouse_{ORDERS}_upkeep"} <= made
    assert f"lakehouse_{ITEMS}_upkeep" not in made
    assert ("notes", "keys_unique") in {
        (c.asset_key.path[-1], c.check_name) for c in result.get_asset_check_evaluations()
    }
    assert not daemon.tick() and list(sensors.Cursor.read(daemon.cursor).requests) == [ITEMS]

    audit = daemon.run("shop_database_audit")
    checked = {(".".join(check.asset_key.path), check.passed) for check in audit.get_asset_check_evaluations()}
    assert not audit.success and {("shop_public.notes", True), (ITEMS, False)} <= checked
    key = dg.AssetCheckKey(dg.AssetKey(ORDERS.split(".")), "keys_unique")
    assert daemon.instance.event_log_storage.get_asset_check_execution_history(key, 1)[0].run_id == audit.run_id


def test_a_command_s_sync_is_recorded_and_can_be_rolled_back(jvm, tmp_path):
    shop = Shop(tmp_path)
    shop.land(f"public/orders/{LOAD}", content="I,1\n")
    loaded = sync(shop.config).tables[ORDERS].merged.snapshot.id
    shop.land(f"public/orders/{FIRST}", content="I,2\n")
    lake = Lake(shop.config)
    local.record(lake, list(sync(shop.config, [ORDERS]).tables.values()))
    daemon = Daemon(shop, local.open_instance(shop.config), "shop")
    (run,) = daemon.instance.get_runs()
    events = [entry.dagster_event for entry in daemon.instance.all_logs(run.run_id) if entry.dagster_event]
    assert run.is_success and ORDERS in materialized(events)
    back = {"ops": {"lakehouse_roll_back": {"config": {"table": ORDERS, "to": str(loaded)}}}}
    assert materialized(daemon.run("lakehouse_rollback", run_config=back).all_events) == {
        ORDERS,
        f"lakehouse_{ORDERS}_upkeep",
        "lakehouse_shop.cuts",
    }
    assert lake.read(ORDERS).count() == 1


LOCATION = """
import dagster as dg
from lakehouse import build_definitions

defs = build_definitions({!r})
"""


def test_a_run_loads_the_tables_that_it_was_planned_with(jvm, shop):
    shop.sync()
    (shop.root / "location.py").write_text(LOCATION.format(str(shop.file)))
    pointer = FileCodePointer(str(shop.root / "location.py"), "defs")
    with DefinitionsLoadContext.scoped(DefinitionsLoadContext.get()):
        planned = initialize_repository_def_from_pointer(pointer)
        shop.land(f"public/notes/{LOAD}")
        shop.sync()
        with DefinitionsLoadContext.scoped(
            DefinitionsLoadContext(DefinitionsLoadType.RECONSTRUCTION, planned.repository_load_data)
        ):
            in_the_run = build_definitions(shop.file).resolve_all_asset_keys()
    notes = dg.AssetKey(["shop_public", "notes"])
    assert set(in_the_run) == planned.asset_graph.get_all_asset_keys() and notes not in in_the_run
    assert notes in build_definitions(shop.file).resolve_all_asset_keys()


def test_dev_deletes_a_run_that_was_killed_with_dagster_and_tells_of_it(tmp_path, webhook):
    config = Shop(tmp_path, {"automation": {"webhook": webhook.url}}).config
    instance = local.open_instance(config)
    with subprocess.Popen(["true"]) as ended:
        pass
    for job, pid in (("dead", ended.pid), ("alive", os.getpid())):
        run = instance.add_run(dg.DagsterRun(job))
        instance.report_dagster_event(dg.DagsterEvent("PIPELINE_START", job, pid=pid), run.run_id)
    dead_runs = local.DeadRuns(config, instance)
    for left in (["alive", "dead"], ["alive"]):
        dead_runs.clear()
        assert [run.job_name for run in instance.get_runs()] == left
    (alert,) = webhook.messages
    assert "The job dead: Its process is gone." in alert["text"]


RUN = """
import pathlib, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)
try:
    print(flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(0.2)
    pathlib.Path(sys.argv[1]).touch()
"""


def test_stopping_dev_waits_until_a_run_that_outlives_dagster_has_been_interrupted(tmp_path):
    run = [sys.executable, "-c", RUN, str(tmp_path / "interrupted")]
    command = [sys.executable, "-c", f"import subprocess; subprocess.run({run!r})"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as dagster:
        dagster.stdout.readline()
        local.stop(dagster)
    assert (tmp_path / "interrupted").exists()


def test_an_earlier_release_s_dagster_yaml_still_launches_runs(tmp_path):
    launcher = {"module": "lakehouse.defs.launcher", "class": "WaitingProcessLauncher"}
    with dg.DagsterInstance.local_temp(str(tmp_path), {"run_launcher": launcher}) as instance:
        assert isinstance(instance.run_launcher, dg.DefaultRunLauncher)
