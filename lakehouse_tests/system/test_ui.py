"""The Dagster UI under `lakehouse dev`, in headless Chromium. Screenshots go to build/screenshots."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import dagster as dg
import psutil
import pytest
import yaml
from playwright.sync_api import expect, sync_playwright

from lakehouse import load_config
from lakehouse.examples import land, products
from lakehouse.iceberg.lake import Lake
from lakehouse_tests.support.environment import LAKEHOUSE, free_port, running, until

SHOTS = Path("build/screenshots")
BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
BROWSER_FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
MARKUP = "<img src=x onerror=alert(1)> ![x](/pixel)"
LOCATION = "/locations/lakehouse.definitions"
CHECK = "view=checks&checkDetail="
LINEAGE = "/asset-groups?expanded=global@global:products"
PATIENCE_MS = 90_000
expect.set_options(timeout=PATIENCE_MS)


class Operator:
    """Someone at the UI of a project."""

    def __init__(self, root, page, dev):
        self.root, self.page, self.dev, self.requested = root, page, dev, []
        self.instance = dg.DagsterInstance.from_config(str(root / ".lakehouse/dagster"))
        page.set_default_timeout(PATIENCE_MS)
        page.on("request", lambda request: self.requested.append(request.url))

    def sees(self, *texts, at=None, shot=None):
        if at:
            self.page.goto(at)
        for text in texts:
            expect(self.page.locator("body")).to_contain_text(text, use_inner_text=True)
        if shot:
            self.page.wait_for_timeout(500)
            self.page.screenshot(path=SHOTS / f"{shot}.png")

    def sees_all_green(self, shot):
        self.sees("landed_files", at=f"{LINEAGE},global@global:products/internal")
        expect(self.page.get_by_text("Materialized", exact=True)).to_have_count(6)
        self.sees("100% filled", "6 / 6 Passed", "11 / 11 Passed", shot=shot)
        shown = self.page.inner_text("body")
        assert shown.count("1 / 1 Passed") == 2 and not re.search("Failed|[Mm]issing|Never|Unsynced|Overdue", shown), (
            shown
        )

    def waits_for(self, job, count, succeeded=True):
        """Wait until the job has run that often, and return the last run."""

        def finished():
            runs = self.instance.get_runs(dg.RunsFilter(job_name=job))
            return len(runs) >= count and runs[0].is_finished and runs[0]

        run = until(finished, 400)
        assert run.is_success == succeeded, [entry.message for entry in self.instance.all_logs(run.run_id)][-5:]
        return run

    def launches(self, job, op, **settings):
        """Launch the job from its launchpad, and stay on the run's page until it has succeeded."""
        before = self.instance.get_runs_count(dg.RunsFilter(job_name=job))
        self.page.goto(f"{LOCATION}/jobs/{job}/playground")
        if not before:  # later it opens as it was left
            self.sees(op, "table: ''")
        config = json.dumps({"ops": {op: {"config": {"table": "products", **settings}}}})
        self.page.locator(".CodeMirror").first.evaluate("(editor, text) => editor.CodeMirror.setValue(text)", config)
        self.sees("No errors")
        self.page.get_by_role("button", name=re.compile("Launch Run", re.I)).click()
        run = self.waits_for(job, before + 1)
        self.page.goto(f"/runs/{run.run_id}?levels=info")


@pytest.fixture
def operator(tmp_path):
    """At the example project, cut down to `products`, which is given an audit."""
    subprocess.run([*LAKEHOUSE, "init", tmp_path], check=True)
    example = yaml.safe_load((tmp_path / "lakehouse.yaml").read_text())
    audited = example["tables"]["products"] | {"audit": {"rules": {"in_stock": "quantity_available >= 0"}}}
    config = {
        "tables": {"products": audited},
        "reports": {"inventory_report": example["reports"]["inventory_report"]},
        "spark": {"spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1"},
        "automation": {"sensor_seconds": 3},
    }
    (tmp_path / "lakehouse.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    port = free_port()
    with (
        running([*LAKEHOUSE, "--config", tmp_path, "dev", "--port", port], port) as dev,
        sync_playwright() as playwright,
    ):
        listening = [
            c for p in dev.children(recursive=True) for c in p.net_connections() if c.status == psutil.CONN_LISTEN
        ]
        assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} <= {"127.0.0.1", "::1"}
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_FLAGS)
        page = browser.new_page(base_url=f"http://127.0.0.1:{port}", viewport={"width": 1700, "height": 1000})
        yield Operator(tmp_path, page, dev)
        page.screenshot(path=SHOTS / "last.png")


def row(*cells):
    return re.compile(r"\s+".join(map(str, cells)) + r"\b")


def test_a_day_in_the_ui(operator):
    a_first_start(operator)
    loaded = Lake(load_config(operator.root)).table("products").current_id
    a_bad_row(operator)
    an_audit_is_decided(operator)
    a_rollback(operator, loaded)
    a_command_beside_it(operator)
    a_stop_during_a_run(operator)


def a_first_start(operator):
    operator.waits_for("products_sync", 1)
    operator.sees("products_sensor", "Success", at="/runs")
    operator.page.get_by_text("Hide navigation").click()
    operator.sees_all_green("first-day")
    operator.sees("inventory_report", "internal", "11 / 11 Passed", at=LINEAGE, shot="asset-graph")
    operator.sees(str(operator.root / "landing/products"), "LOAD00000001.csv", at="/assets/products/landed_files")
    operator.page.goto(LINEAGE)
    operator.page.get_by_role("button", name="Materialize all").click()
    operator.page.get_by_role("button", name="Latest").click()
    operator.page.get_by_role("button", name="Launch 1 run").click()
    operator.waits_for("__ASSET_JOB", 1)
    operator.sees(row("Furniture", 3, 105), "3 of 3", at="/assets/inventory_report")  # after a run that changed nothing


def a_bad_row(operator):
    (changes,) = products.FIRST_CHANGES.values()
    lines = f"{changes}I,9,{MARKUP},x,1,2022-03-03 00:00:00\nU,{MARKUP},,,,\n"
    land(operator.root, "products", {"20220303-1.csv": lines})
    operator.waits_for("products_sync", 2)
    operator.sees(row("products", 6, 1), at="/asset-groups?expanded=none", shot="bad-group")  # six green, and one red
    said = "1 row is in quarantine, such as 20220303-1.csv, line 6"
    operator.sees(said, "launch lakehouse_replay", at=f"/assets/products?{CHECK}input_is_sound", shot="bad-row")
    operator.sees(row("Furniture", 3, 103), row("units_available", "bigint"), at="/assets/inventory_report")
    operator.page.get_by_text("Show Markdown").first.click()
    until(lambda: operator.page.get_by_alt_text("chart").evaluate("image => image.naturalWidth"), 20)
    operator.sees(shot="chart")
    assert not [url for url in operator.requested if url.endswith(("/x", "/pixel"))]


def an_audit_is_decided(operator):
    land(operator.root, "products", {"20220304-1.csv": "U,100,Furniture,Oak table,-4,2022-03-04 00:00:00\n"})
    failed = operator.waits_for("products_sync", 3, succeeded=False)
    broken = "is broken by 1 row: 20220304-1.csv, line 1"
    operator.sees(broken, at=f"/runs/{failed.run_id}?logs=type:STEP_FAILURE", shot="failed-run")
    operator.sees("in_stock", broken, at="/assets/products?view=checks", shot="failed-audit")
    expect(operator.page.get_by_text("Succeeded", exact=True)).to_have_count(9)

    operator.launches("lakehouse_approve", "lakehouse_approve_op")
    operator.sees(broken, "Nothing was changed", shot="plan")
    operator.launches("lakehouse_approve", "lakehouse_approve_op", apply=True)
    operator.sees(re.compile(r"rows_updated\s[^\t]*\t[^\t]*\t\s*1\b"), at="/assets/products")
    operator.sees("1 / 1 Passed", at=f"{LOCATION}/asset-groups/products", shot="approved")
    expect(operator.page.get_by_text("Materialized", exact=True)).to_have_count(2)  # neither is still marked as failed


def a_rollback(operator, snapshot):
    operator.launches("lakehouse_rollback", "lakehouse_roll_back", to=str(snapshot))
    operator.sees("which undid 2 commits", "from 20220303-1.csv, 20220304-1.csv", shot="rollback")
    operator.sees("rolled_back_to", str(snapshot), at="/assets/products", shot="table")
    operator.sees(row("Furniture", 3, 105), at="/assets/inventory_report")
    operator.page.get_by_alt_text("chart").scroll_into_view_if_needed()  # a small one is shown in place
    operator.sees(shot="report")


def a_command_beside_it(operator):
    """It uses the warm Spark, and its run shows in the UI."""
    (changes,) = products.FIRST_CHANGES.values()
    lines = f"{changes}I,9,{MARKUP},x,1,2022-03-03 00:00:00\nI,10,Toys,Kite,2,2022-03-03 00:00:00\n"

    def logged():
        return Lake(load_config(operator.root)).table("products_raw_cdc").current_id

    before = logged()
    (operator.root / "landing/products/20220303-1.csv").write_text(lines)
    until(lambda: logged() != before)
    operator.waits_for("products_sync", 1)  # Dagster hides the checks of two runs that overlap
    environment = {name: value for name, value in os.environ.items() if name != "GRPC_VERBOSITY"}
    command = [*LAKEHOUSE, "--config", operator.root, "replay", "products"]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    assert done.returncode == 0 and "grpc" not in done.stderr.lower(), done.stderr
    operator.sees("lakehouse_command", at="/runs", shot="runs")
    operator.sees_all_green("mended")


def a_stop_during_a_run(operator):
    land(operator.root, "products", {"20220305-1.csv": "I,11,Toys,Ball,2,2022-03-05 00:00:00\n"})
    (run,) = until(lambda: operator.instance.get_runs(dg.RunsFilter(statuses=[dg.DagsterRunStatus.STARTED])))
    operator.dev.terminate()
    assert operator.dev.wait(120) == 0 and operator.instance.get_run_by_id(run.run_id).is_finished
    assert "Spark died" not in str(operator.instance.all_logs(run.run_id))
