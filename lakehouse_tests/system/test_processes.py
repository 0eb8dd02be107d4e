"""Separate processes, each with a JVM of its own."""

import json
import os
import signal
import subprocess
import sys
from contextlib import nullcontext

import dagster as dg
import psutil
import pytest

from lakehouse.defs import local
from lakehouse.iceberg.spark import server
from lakehouse_tests.support.environment import LAKEHOUSE, is_alive, until
from lakehouse_tests.support.project import FIRST, SECOND, THIRD, THREE_ROWS, Project, change

QUICK_START = {"spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1"}
# Each round has the collector free materialized rows a little later in the next call. The last are freed at exit.
# They are in the thread's second session, and then in sessions that are released, with the collector running often.
COLLECT_DURING_CALLS = """
import gc, sys, time, lakehouse
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.spark.connect import materialize
first, spark = lakehouse.spark_session(sys.argv[1]), lakehouse.spark_session(sys.argv[1])
for allocations in range(1, 200, 2):
    gc.disable()
    cycle = [materialize(spark.range(1), eager=False)]
    cycle.append(cycle)
    del cycle
    time.sleep(0.02)
    gc.set_threshold(gc.get_count()[0] + allocations)
    gc.enable()
    spark.sql("SELECT 1")
last = materialize(spark.range(3))
assert last.join(spark.range(2), "id").count() == 2
lakehouse.iceberg.spark.connect.SESSIONS_PER_SWEEP = 8
for parent in (None, first):
    with Lake(lakehouse.load_config(sys.argv[1]), parent) as lake:
        kept = lake.in_threads(lambda size: materialize(lake.spark.range(size)), range(8))
        assert [rows.count() for rows in kept] == [*range(8)]
    assert all(rows.sparkSession.is_stopped for rows in kept) and last.count() == 3
"""


def start(project, *arguments):
    command = [*LAKEHOUSE, "--config", project.file, *arguments]
    return psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, start_new_session=True)


def finish(process):
    output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    return output


def units(project):
    report = project.lake.find("inventory_report")
    return report and sum(report.iceberg.scan().to_arrow()["units_available"].to_pylist())


def logged(project):
    return project.lake.table("products_raw_cdc").total("records")


@pytest.mark.long
def test_four_syncs_at_once_on_a_new_warehouse(tmp_path):
    project = Project(tmp_path, spark=QUICK_START, retry={})
    project.land(THREE_ROWS | {FIRST: change("U", 1, 11, 1)})
    for process in [start(project, "sync") for _ in range(4)]:
        finish(process)
    assert (logged(project), units(project)) == (4, 61)


@pytest.mark.long
def test_stream_and_sync_take_turns_and_a_kill_leaves_no_jvm(tmp_path):
    project = Project(tmp_path, spark=QUICK_START)
    project.land(THREE_ROWS)
    stream = start(project, "stream", "--trigger", "1")
    until(lambda: units(project) == 60)
    project.land({SECOND: change("U", 1, 12, 2)})
    until(lambda: logged(project) == 4)
    os.killpg(stream.pid, signal.SIGINT)  # as a terminal does, in the middle of a batch
    assert "Traceback" not in finish(stream) and units(project) == 62
    with local.open_instance(project.config) as instance:
        assert instance.get_runs_count(dg.RunsFilter(statuses=[dg.DagsterRunStatus.SUCCESS])) == 2

    project.land({FIRST: change("U", 2, 21, 1)})
    finish(start(project, "sync"))
    project.land({THIRD: change("U", 3, 33, 3)})
    stream = start(project, "stream", "--trigger", "1", "--checkpoint", str(tmp_path / "another"))
    until(lambda: units(project) == 66)
    jvms = stream.children(recursive=True)
    stream.kill()
    assert jvms and logged(project) == 6
    until(lambda: not any(map(is_alive, jvms)), 30)


@pytest.mark.long
def test_the_warm_server_is_restarted_when_it_dies_and_its_clients_never_hang(tmp_path):
    project = Project(tmp_path, spark=QUICK_START)
    record = tmp_path / ".lakehouse/spark-server.json"
    with server.kept_warm(project.config):
        first = until(lambda: server.address(project.config))
        psutil.Process(json.loads(record.read_text())["pid"]).children()[0].kill()
        until(lambda: server.address(project.config) not in (None, first))
        assert "Starting Spark" not in finish(start(project, "sql", "SELECT 1"))
        subprocess.run([sys.executable, "-c", COLLECT_DURING_CALLS, project.file], check=True, timeout=180)
    assert server.address(project.config) is None


@pytest.mark.parametrize(
    ("options", "verdict"),
    [
        (["--kills", "10", "--conflicts", "10"], "no row was lost"),
        pytest.param(["--without", "position-guard"], "is not whole", marks=pytest.mark.long),
        pytest.param(["--without", "exactly-once"], "repeats Counter({", marks=pytest.mark.long),
    ],
)
def test_a_short_soak_passes_and_fails_without_either_protection(options, verdict):
    done = subprocess.run(
        [sys.executable, "-m", "lakehouse_tests.soak", "--seed", "1", *options], capture_output=True, text=True
    )
    assert verdict in done.stdout + done.stderr and bool(done.returncode) == ("--without" in options), done


@pytest.mark.long
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_jvm_that_is_killed_or_runs_out_of_memory_is_named_with_the_setting(tmp_path, webhook, is_warm):
    project = Project(
        tmp_path, spark=QUICK_START | {"spark.driver.memory": "512m"}, automation={"webhook": webhook.url}
    )
    project.land(THREE_ROWS)

    def failure(process):
        output = process.communicate(timeout=200)[0]
        assert process.returncode == 1 and "Traceback" not in output and ("Starting Spark" in output) != is_warm, output
        return output

    with server.kept_warm(project.config) if is_warm else nullcontext():
        until(lambda: not is_warm or server.address(project.config))
        syncing = start(project, "sync")
        until(lambda: project.lake.find("products_raw_cdc"))
        owner = json.loads((tmp_path / ".lakehouse/spark-server.json").read_text())["pid"] if is_warm else syncing.pid
        first = server.address(project.config)
        next(child for child in psutil.Process(owner).children() if child.name() == "java").kill()
        said = failure(syncing)
        assert "Spark died" in said and "`spark.driver.memory`" in said and "Spark died" in str(webhook.messages), said

        until(lambda: not is_warm or server.address(project.config) not in (None, first))
        said = failure(start(project, "sql", "SELECT reverse(sequence(id, id + 900000000))[0] FROM range(1)"))
        assert "Raise `spark.driver.memory`" in said, said
