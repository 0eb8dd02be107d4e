"""The Dagster UI under `lakehouse dev`, in headless Chromium. Screenshots go to build/screenshots."""

import json
import re
import shutil
import subprocess
from datetime import UTC, datetime, timedelta
from pathlib import Path

import dagster as dg
import psutil
from playwright.sync_api import expect, sync_playwright

from lakehouse import load_config
from lakehouse.examples import land, products
from lakehouse.iceberg.lake import Lake
from lakehouse_tests.support.environment import LAKEHOUSE, free_port, running, until

SHOTS = Path("build/screenshots")
BROWSER_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
BROWSER_FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
MARKUP = "<img src=x onerror=alert(1)> ![x](/pixel)"
expect.set_options(timeout=40_000)


def test_a_day_in_the_ui(tmp_path):
    subprocess.run([*LAKEHOUSE, "init", tmp_path], check=True)
    shutil.rmtree(tmp_path / "landing/reviews")
    shutil.rmtree(tmp_path / "landing/shop")
    shutil.rmtree(tmp_path / "landing/bank")
    with (tmp_path / "lakehouse.yaml").open("a") as file:
        file.write("spark: {spark.driver.extraJavaOptions: -XX:TieredStopAtLevel=1}\n")
        file.write(f"automation: {{sensor_seconds: 2, first_day: {datetime.now(UTC).date() - timedelta(days=3)}}}\n")
    lake, port = Lake(load_config(tmp_path)), free_port()

    def report():
        stored = lake.find("inventory_report")
        return stored and {
            row["category"]: row["units_available"] for row in stored.iceberg.scan().to_arrow().to_pylist()
        }

    def succeeded(job):
        return instance.get_runs_count(dg.RunsFilter(job_name=job, statuses=[dg.DagsterRunStatus.SUCCESS]))

    def shot(name):
        page.wait_for_timeout(1500)
        page.screenshot(path=SHOTS / f"{name}.png")

    with (
        running([*LAKEHOUSE, "--config", tmp_path, "dev", "--port", port], port) as dev,
        sync_playwright() as playwright,
    ):
        listening = [
            c for p in dev.children(recursive=True) for c in p.net_connections() if c.status == psutil.CONN_LISTEN
        ]
        assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} <= {"127.0.0.1", "::1"}
        instance = dg.DagsterInstance.from_config(str(tmp_path / ".lakehouse/dagster"))
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=BROWSER_FLAGS)
        page = browser.new_page(base_url=f"http://127.0.0.1:{port}", viewport={"width": 1700, "height": 800})
        page.set_default_timeout(40_000)
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        try:
            until(lambda: succeeded("products_sync"))
            loaded = lake.table("products").current_id

            page.goto("/locations/lakehouse.definitions/jobs/products_sync")
            page.get_by_role("button", name="Materialize all").click()
            until(lambda: succeeded("products_sync") == 2)

            land(tmp_path, "products", products.FIRST_CHANGES)
            until(lambda: succeeded("products_sync") == 3)
            assert report()["Furniture"] == 103

            page.goto("/assets/products_compaction")
            page.get_by_role("button", name="Materialize").first.click()
            page.get_by_role("dialog").get_by_role("button", name="All", exact=True).click()
            shot("backfill")
            page.get_by_role("dialog").get_by_role("button", name=re.compile("Launch")).click()
            until(lambda: len(instance.get_materialized_partitions(dg.AssetKey("products_compaction"))) == 3)
            assert instance.get_runs_count() == 4

            page.goto("/locations/lakehouse.definitions/asset-groups/products")
            page.get_by_text("Hide navigation").click()
            expect(page.get_by_text("inventory_report").first).to_be_visible()
            shot("asset-graph")

            land(
                tmp_path, "products", {"a.csv": f"U,{MARKUP},,,,\n", "b.csv": f"I,9,{MARKUP},x,1,2022-03-03 00:00:00\n"}
            )
            until(lambda: succeeded("products_sync") == 4)
            page.goto("/assets/products_raw_cdc?view=checks")
            page.get_by_text("no_held_files").first.click()
            expect(page.get_by_text("lakehouse replay products").first).to_be_visible()
            shot("failed-check")
            page.goto("/assets/inventory_report")
            expect(page.get_by_text("chart").first).to_be_visible()
            shot("report")
            page.get_by_text("Show Markdown").first.click()
            until(lambda: page.get_by_alt_text("chart").evaluate("image => image.naturalWidth"), 20)
            shot("chart")
            assert not [url for url in requested if url.endswith(("/x", "/pixel"))]

            page.goto("/locations/lakehouse.definitions/jobs/lakehouse_rollback/playground")
            page.locator(".CodeMirror").first.wait_for()
            config = {"ops": {"lakehouse_roll_back": {"config": {"table": "products", "to": str(loaded)}}}}
            page.locator(".CodeMirror").first.evaluate(
                "(editor, text) => editor.CodeMirror.setValue(text)", json.dumps(config)
            )
            shot("rollback")
            page.get_by_role("button", name=re.compile("Launch Run", re.I)).click()
            until(lambda: succeeded("lakehouse_rollback"))
            assert report() == {"Cosmetic": 20, "Electronics": 10, "Furniture": 105}
        finally:
            shot("last")
