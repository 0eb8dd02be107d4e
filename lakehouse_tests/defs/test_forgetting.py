"""After an erase, neither Dagster's storage nor Spark's log has the values or the keys."""

import os
import subprocess
import sys

import dagster as dg
import pytest

from lakehouse.defs import local
from lakehouse.defs.failed_runs import failed_steps
from lakehouse_tests.defs.test_operating import operate, started
from lakehouse_tests.support.pages import Pages
from lakehouse_tests.support.project import FIRST, LOAD, SECOND, Project
from lakehouse_tests.support.stories import Daemon

KEY = "777777777777"
PEOPLE = {"key": ["id"], "columns": {"id": "bigint", "name": "string"}, "history": True}
NAMES = {"names": {"table": "products", "group_by": ["name"], "measures": {"top": "max(id)"}}}
ROWS = {LOAD: f"I,{KEY},zSecret\nI,2,Grace\n"}
CHART = (b"elNlY3Jl", b"pTZWNyZX", b"6U2VjcmV0")  # zSecret, at each place that it can have in base64


def holding(*folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return [path.name for path in files if any(one in path.read_bytes() for one in (b"zSecret", KEY.encode(), *CHART))]


def test_a_table_s_rows_and_bad_values_never_reach_dagster(make_project):
    project = make_project(PEOPLE)
    started(project, ROWS | {FIRST: "I,3,x\nI,zSecret,x\n", SECOND: "I,zSecret,x\n"})
    assert holding(project.config.state_folder) == []


@pytest.mark.system
def test_a_command_deletes_the_runs_that_showed_or_quoted_the_row(make_project, capfd):
    failing = {"sql": "SELECT int(name) AS n FROM products WHERE id > 2"}
    project = make_project(PEOPLE, reports=NAMES | {"failing": failing})
    daemon = Daemon(project, local.open_instance(project.config))
    project.land(ROWS)
    failed = daemon.run()
    assert not failed.success and not daemon.run(asset_selection=[dg.AssetKey("failing")]).success
    printed = "".join(capfd.readouterr())  # a server keeps this in log files, which outlive the run
    assert "CAST_INVALID_INPUT" in printed and "zSecret" not in printed
    assert "zSecret" in failed_steps(daemon.instance, failed.dagster_run)[0].cause
    harmless = daemon.run(asset_selection=[dg.AssetKey("products_raw_cdc")])
    (project.config.state_folder / "spark.log").write_text("zSecret")
    assert Pages(daemon).column("names", "name") == ["Grace", "zSecret"]
    project.run("erase", "products", "--key", KEY, "--yes")
    assert holding(project.config.state_folder) == [] and daemon.instance.get_run_by_id(harmless.run_id)
    assert Pages(daemon).column("names", "name") == ["Grace"]
    assert not Daemon(project, daemon.instance, "lakehouse_forget").tick()


@pytest.mark.system
def test_the_job_takes_its_keys_from_a_file(make_project):
    project = make_project(PEOPLE, reports=NAMES)
    daemon, pages = started(project, ROWS)
    assert "does not exist" in operate(daemon, "erase", keys_from="requests.csv")
    (project.root / "requests.csv").write_text(f"{KEY}\n")
    assert "erases 1 row" in operate(daemon, "erase", keys_from="requests.csv")
    assert "FAILED" not in operate(daemon, "erase", keys_from="requests.csv", apply=True)
    assert holding(project.config.state_folder) == [] and pages.column("names", "name") == ["Grace"]
    assert pages.failed_checks() == {} == pages.unevaluated_checks()


@pytest.mark.system
def test_an_instance_elsewhere_follows_a_scrub(make_project, tmp_path_factory):
    project, home = make_project(PEOPLE, reports=NAMES), tmp_path_factory.mktemp("server")
    daemon = Daemon(project, dg.DagsterInstance.local_temp(str(home)))
    project.land(ROWS)
    daemon.follow()
    forgetter = Daemon(project, daemon.instance, "lakehouse_forget")
    assert not forgetter.tick()
    project.edit(where="id < 9")
    project.run("scrub", "products", "--yes")
    assert holding(home) and forgetter.tick() and forgetter.run("lakehouse_forget").success
    assert holding(home) == [] and not forgetter.tick()
    pages = Pages(daemon)
    assert pages.column("names", "name") == ["Grace"] and "names, matches_table" not in pages.unevaluated_checks()


@pytest.mark.system
@pytest.mark.parametrize("level", [None, "error"])
def test_spark_s_log_has_messages_only_if_asked(tmp_path, level):
    project = Project(tmp_path)
    query = "SELECT int(concat('zSecret', id)) AS n FROM range(1)"
    environment = os.environ | ({"LAKEHOUSE_SPARK_LOG": level} if level else {})
    command = [sys.executable, "-m", "lakehouse", "--config", project.file, "sql", query]
    assert subprocess.run(command, env=environment, capture_output=True, check=False).returncode
    logged = (tmp_path / ".lakehouse/spark.log").read_text()
    assert "ERROR Executor" in logged and "SparkNumberFormatException" in logged
    assert ("zSecret" in logged) == bool(level)
