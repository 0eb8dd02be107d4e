"""Dagster with a `runner`. The job's real code runs, in a thread and the tests' JVM."""

import os
import signal
import threading
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import dagster as dg
import pytest

from lakehouse import build_definitions, load_config
from lakehouse.errors import LakehouseError
from lakehouse.iceberg import lake as lakes
from lakehouse.job import main
from lakehouse.job.runner import LakeWithoutSpark
from lakehouse_tests.support.jobs import NOTES, rows
from lakehouse_tests.support.stories import Daemon

COUNT = {"table": "notes", "group_by": ["note"], "measures": {"n": "count(*)"}}
EMR = {"type": "emr_serverless", "application": "00abc", "role": "arn:aws:iam::123456789012:role/JobRole"}


@pytest.fixture(autouse=True)
def no_spark_in_dagster(monkeypatch):
    open_session = lakes.open_session

    def only_in_a_job(config, parent=None):
        assert parent is not None, "Dagster started Spark"
        return open_session(config, parent)

    monkeypatch.setattr(lakes, "open_session", only_in_a_job)


def daemon_of(url, name="notes"):
    return Daemon(SimpleNamespace(file=url), name=name)


def made(result):
    events = [event.materialization for event in result.get_asset_materialization_events()]
    return {one.asset_key.to_user_string(): {k: v.value for k, v in one.metadata.items()} for one in events}


def failure(result):
    (event,) = result.get_step_failure_events()
    return event.step_failure_data.user_failure_data.description


def log(daemon, result):
    return "\n".join(entry.user_message for entry in daemon.instance.all_logs(result.run_id))


@pytest.mark.long
def test_a_table_s_sync_audit_compaction_and_rollback_each_take_one_job(cloud, quick_job, configure):
    yesterday = str(datetime.now(UTC).date() - timedelta(days=1))
    url = configure(tables={"notes": NOTES}, reports={"counts": COUNT}, automation={"first_day": yesterday})
    cloud.put("dms/notes", {"LOAD00000001.csv": "I,1,a\nI,2,a\nI,x,bad\n"})
    daemon = daemon_of(url)
    assert len(daemon.tick()) == 1 and not cloud.runs
    result = daemon.run("notes_sync")
    assert result.success, failure(result)
    assert len(cloud.runs) == 1
    assert rows(url, "notes") == [(1, "a"), (2, "a")] and rows(url, "counts") == [("a", 2)]
    figures = made(result)
    assert figures["notes_raw_cdc"]["files_taken"] == figures["notes_quarantine"]["rows_inserted"] == 1
    assert figures["notes"]["rows_inserted"] == 2 and "notes_upkeep" in figures
    assert [list(record.data.values()) for record in figures["counts"]["preview"].records] == [["a", "2"]]
    checks = {check.check_name: check.passed for check in result.get_asset_check_evaluations()}
    assert checks["keys_unique"] and checks["matches_table"] and not checks["is_empty"]
    assert "notes_quarantine, is_empty" in log(daemon, result)
    assert not daemon.tick()

    cloud.put("dms/notes", {"20240612-100100000.csv": "D,1,\n"})
    assert daemon.run("notes_sync").success and rows(url, "notes") == [(2, "a")]
    config = {"table": "notes", "to": figures["notes"]["snapshot_id"]}
    undone = daemon.run("lakehouse_rollback", run_config={"ops": {"lakehouse_roll_back": {"config": config}}})
    assert made(undone).keys() == {"notes", "counts", "notes_upkeep"} and rows(url, "counts") == [("a", 2)]
    assert made(daemon.run("notes_compaction_job", partition_key=yesterday)).keys() == {"notes_compaction"}
    audit = daemon.run("lakehouse_audit")
    assert audit.success and "keys_unique" in {check.check_name for check in audit.get_asset_check_evaluations()}
    assert len(cloud.runs) == 5 and cloud.keys("job/.lakehouse/") == []
    assert cloud.forbidden(testing="PipelineRole") == []


@pytest.mark.system
def test_one_job_on_emr_serves_a_database_and_one_table_s_failure_stops_no_other(cloud, quick_job, configure):
    name, root = cloud.stack.bucket, f"s3://{cloud.stack.bucket}"
    tables = {"public.bad": {"mask": {"note": "hash"}, "mask_key": "${env:UNSET_KEY}"}}
    database = {"path": f"{root}/dms", "schema": "schema.sql", "tables": tables}
    url = configure(databases={name: database}, runner=EMR | {"bundle": f"{root}/job"})
    dump = "".join(f"CREATE TABLE public.{table} (id int PRIMARY KEY, note text);\n" for table in ("a", "b", "bad"))
    cloud.put("job", {"schema.sql": dump})
    cloud.put("dms/public", {f"{table}/LOAD00000001.csv": f"1,{table}\n" for table in ("a", "b", "bad")})
    result = daemon_of(url, name).run(f"{name}_sync")
    assert [run.script for run in cloud.runs] == [f"{root}/job/job.py"] and cloud.runs[0].state == "FAILED"
    assert f"{name}_public.bad" in failure(result) and "UNSET_KEY" in failure(result), failure(result)
    assert {f"{name}_public/a", f"{name}_public/b"} <= made(result).keys()
    assert rows(url, f"{name}_public.b") == [(1, "b")]


@pytest.mark.system
def test_a_database_s_job_also_refreshes_its_joined_reports(cloud, quick_job, configure):
    name = cloud.stack.bucket
    report = {"sql": f"SELECT a.note, b.note AS other FROM {name}_public.a a JOIN {name}_public.b b USING (id)"}
    url = configure(databases={name: {"path": "../dms", "schema": "schema.sql"}}, reports={"both": report})
    cloud.put("job", {"schema.sql": "".join(f"CREATE TABLE public.{t} (id int PRIMARY KEY, note text);" for t in "ab")})
    cloud.put("dms/public", {f"{table}/LOAD00000001.csv": f"1,{table}\n" for table in "ab"})
    result = daemon_of(url, name).run(f"{name}_sync")
    assert result.success, failure(result)
    assert len(cloud.runs) == 1 and "both" in made(result) and rows(url, "both") == [("a", "b")]


def test_a_job_with_another_configuration_does_nothing(cloud, configure):
    cloud.launch = lambda run: main.run(run.argv, "no Spark is needed")
    config = load_config(configure(tables={"notes": NOTES}))
    configure(tables={"notes": NOTES | {"key": ["note"]}})
    result = build_definitions(config).resolve_job_def("notes_sync").execute_in_process(raise_on_error=False)
    assert "is not the configuration that Dagster has. Run `lakehouse bundle`" in failure(result)
    assert cloud.runs[0].status == 2


def test_a_job_that_dies_fails_the_run_with_the_reason(cloud, configure):
    def die(run):
        run.log = "Command failed with exit code 137"
        return 137

    cloud.launch = die
    result = daemon_of(configure(tables={"notes": NOTES})).run("notes_sync")
    assert "ended as FAILED before its work was done: Command failed with exit code 137" in failure(result)
    assert not made(result)


def test_a_job_that_does_not_exist_is_named(cloud, configure):
    runner = {"type": "glue", "job": "other", "bundle": f"s3://{cloud.stack.bucket}/job"}
    result = daemon_of(configure(tables={"notes": NOTES}, runner=runner)).run("notes_sync")
    assert "Starting the Glue job other failed" in failure(result) and cloud.keys("job/.lakehouse/") == []


@pytest.mark.skipif(threading.current_thread() is not threading.main_thread(), reason="signals go to the main thread")
@pytest.mark.parametrize("on_emr", [False, True])
def test_cancelling_the_run_stops_the_job(cloud, configure, on_emr):
    def hang(run):
        while not any(call.resource.endswith("/1.json") for call in [*cloud.calls]):  # until Dagster is watching
            run.stopping.wait(0.05)
        os.kill(os.getpid(), signal.SIGINT)  # as Dagster's launcher cancels a run
        run.stopping.wait(30)

    cloud.launch = hang
    runner = {"runner": EMR | {"bundle": f"s3://{cloud.stack.bucket}/job"}} if on_emr else {}
    daemon = daemon_of(configure(tables={"notes": NOTES}, **runner))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises((dg.DagsterExecutionInterruptedError, AssertionError)):
            assert daemon.run("notes_sync").success
    finally:
        signal.signal(signal.SIGINT, before)
    assert cloud.runs[0].ended.wait(10) and cloud.runs[0].state == "STOPPED"
    assert on_emr or cloud.forbidden(testing="PipelineRole") == []


def test_dagster_refuses_what_would_start_spark(configure):
    with pytest.raises(LakehouseError, match="with a `runner` Dagster starts none"):
        LakeWithoutSpark(load_config(configure())).read("notes")
