"""The manual's way from an empty account to a Glue job, with the real bundle under spark-submit."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from lakehouse import build_definitions
from lakehouse.examples import shop
from lakehouse.job import bundle
from lakehouse_tests.job import cloud as clouds
from lakehouse_tests.job import runtime, submitting
from lakehouse_tests.support import moto_server
from lakehouse_tests.support.environment import LAKEHOUSE
from lakehouse_tests.support.jobs import rows
from lakehouse_tests.support.project import NOTES, Project

ROOT = Path(__file__).parents[2]
STEPS = re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs" / "aws.md").read_text())


class Terminal:
    """A shell that keeps its variables and functions from step to step, and has no Java."""

    def __init__(self, folder, cloud):
        self.folder = folder
        (folder / "bin").mkdir(parents=True)
        (folder / "bin" / "aws").symlink_to(runtime.tools() / "aws")
        (folder / "bin" / "java").symlink_to(shutil.which("false"))
        (folder / "state").touch()
        path = os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
        self.env = os.environ | {"PATH": path, "JAVA_HOME": str(folder), "AWS_ENDPOINT_URL": cloud.url, "AWS_PAGER": ""}

    def run(self, step, key="administrator"):
        script = f"set -euo pipefail\n. ./state\n{step}\ndeclare -f > state\n"
        script += "declare -p BUCKET LAKEHOUSE_CONFIG >> state 2> /dev/null || true"
        env = self.env | {"AWS_ACCESS_KEY_ID": key}
        done = subprocess.run(["bash", "-c", script], cwd=self.folder, env=env, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr


def test_from_an_empty_account_to_a_scheduled_job_and_to_dagster_driving_it(tmp_path, monkeypatch):
    create, upload, schedule, status, add_runner, execute = STEPS

    def launch(run):
        return submitting.as_glue_does(cloud, run, tmp_path / run.id)

    with moto_server.serving() as moto, clouds.serving(moto, launch) as cloud:
        monkeypatch.setenv("AWS_ENDPOINT_URL", moto)
        terminal = Terminal(tmp_path / "home", cloud)
        shutil.copytree(ROOT / "deploy", terminal.folder / "deploy")
        (terminal.folder / "schema.sql").write_text(shop.SCHEMA)
        terminal.run(create)
        cloud.put("dms", shop.FULL_LOAD)
        terminal.run(upload)
        terminal.run(schedule)

        run, url = cloud.fire_trigger(), f"s3://{cloud.stack.bucket}/job/lakehouse.yaml"
        assert run.status == 0, run.log
        assert "shop_public.orders: 1 file taken; 2 inserted, 0 updated, 0 deleted" in run.log
        assert "Compacting the days" in run.log and "Running every check in full" in run.log
        assert rows(url, "shop_public.customers") == [(1, "Ada", "555-0101"), (2, "Grace", "555-0102")]
        assert "shop" in terminal.run(status, "PipelineRole")

        terminal.run(add_runner)
        assert "Trigger" not in cloud.stack.resources
        cloud.put("dms", shop.CHANGES)
        output = terminal.run(execute, "PipelineRole")
        assert [run.status for run in cloud.runs] == [0, 0]
        assert "shop_public.orders: 1 file taken; 1 inserted, 1 updated, 0 deleted" in output
        assert "Materialized value shop_public orders" in output and "keys_unique" in output
        totals = [(key, str(total)) for key, _, total in rows(url, "shop_public.orders")]
        assert totals == [(10, "24.90"), (11, "120.00"), (12, "5.10")] and len(rows(url, "shop_public.refunds")) == 1
        assert cloud.forbidden(JobRole="JobRole") == cloud.forbidden(PipelineRole="PipelineRole") == []
        assert {call.role for call in cloud.calls} == {"administrator", "JobRole", "PipelineRole"}


@pytest.mark.long
def test_a_bare_spark_submit_syncs_with_the_wheel_beside_the_script(tmp_path):
    import pyspark

    project = Project(tmp_path, NOTES)
    project.land({"LOAD00000001.csv": "I,1,a\nI,2,b\n", "20240612-100100000.csv": "U,1,c\n"})
    script = bundle.write(tmp_path / "job")[0]
    env = submitting.environment([runtime.installed(bundle.requirements())], Path.home())
    env |= {name: os.environ[name] for name in ("XDG_CACHE_HOME",) if name in os.environ}
    env["SPARK_HOME"] = str(Path(pyspark.__file__).parent)  # it has no Iceberg
    command = submitting.command(env, script, "--config", project.file)
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-3000:]
    assert rows(project.file, "products") == [(1, "c"), (2, "b")]


def test_an_installed_wheel_writes_the_same_bundle_as_a_checkout(tmp_path):
    shutil.copytree(ROOT / "lakehouse", tmp_path / "source" / "lakehouse")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    install = ["pip", "install", "--quiet", "--no-deps", "--python", sys.executable, "--target", "site", "./source"]
    subprocess.run([sys.executable, "-m", "uv", *install], cwd=tmp_path, check=True)
    env = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    subprocess.run([*LAKEHOUSE, "bundle", "installed"], cwd=tmp_path, env=env, check=True)
    for file in bundle.write(tmp_path / "checkout"):
        assert file.read_bytes() == (tmp_path / "installed" / file.name).read_bytes(), file.name


def test_the_compose_file_passes_its_linters_and_needs_only_a_url(tmp_path, monkeypatch):
    subprocess.run([runtime.tools() / "hadolint", ROOT / "deploy" / "Dockerfile"], check=True)
    given = {"SOURCE_URL": "postgresql://lake:dummy@127.0.0.1:1/shop"}
    command = [runtime.tools() / "docker-compose", "--file", ROOT / "deploy" / "compose.yaml", "config"]
    services = yaml.safe_load(subprocess.check_output(command, env=given))["services"]
    build = services["daemon"]["build"]
    copied = re.findall(r"(?m)^COPY (.+) \S+$", Path(build["context"], build["dockerfile"]).read_text())
    assert copied and all(Path(build["context"], name).exists() for line in copied for name in line.split())
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", ())] == ["127.0.0.1"]

    environment = services["daemon"]["environment"]
    (mount,) = [one for one in services["daemon"]["volumes"] if one["target"] == environment["LAKEHOUSE_CONFIG"]]
    monkeypatch.setenv("SOURCE_URL", environment["SOURCE_URL"])
    sensor = build_definitions(shutil.copy(mount["source"], tmp_path)).resolve_sensor_def("source_sensor")
    assert sensor.default_status.name == "RUNNING"
