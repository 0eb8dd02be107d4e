import subprocess
import sys

import dagster as dg

from lakehouse import build_definitions, examples
from lakehouse_tests.support.project import FIRST, PRODUCTS, THREE_ROWS, change
from lakehouse_tests.support.stories import Daemon


def test_the_example_s_asset_graph():
    definitions = build_definitions(examples.CONFIG)
    dg.Definitions.validate_loadable(definitions)
    every = definitions.resolve_all_asset_specs()
    specs = [spec for spec in every if spec.group_name in ("products", "products/internal")]
    assert {spec.key.to_user_string(): [dep.asset_key.to_user_string() for dep in spec.deps] for spec in specs} == {
        "products/landed_files": [],
        "products_raw_cdc": ["products/landed_files"],
        "products_quarantine": ["products_raw_cdc"],
        "products": ["products_raw_cdc"],
        "inventory_report": ["products"],
        "products_upkeep": ["products"],
        "products_compaction": ["products"],
    }
    assert all(spec.description and spec.kinds for spec in specs)
    outside = [spec for spec in every if spec.tags and not spec.group_name.endswith("/internal")]
    assert {spec.key.path[-1]: spec.tags["lakehouse/role"] for spec in outside} == {
        **dict.fromkeys(("products", "reviews"), "table"),
        "reviews_history": "history",
        **dict.fromkeys(("inventory_report", "review_report", "customer_spending", "balances"), "report"),
    }


def test_materializations_carry_the_figures_the_schema_and_a_preview(project):
    project.merge(THREE_ROWS)
    project.land({FIRST: change("U", 1, 0, 1) + change("U", 1, 11, 2) + "D,2,,,,\n"})
    result = Daemon(project).run()
    materializations = [
        event.step_materialization_data.materialization for event in result.get_asset_materialization_events()
    ]
    made = {
        m.asset_key.to_user_string(): {key: entry.value for key, entry in m.metadata.items()} for m in materializations
    }
    assert list(made)[-2:] == ["inventory_report", "products_upkeep"]
    table = made["products"]
    figures = [table[f"rows_{verb}"] for verb in ("inserted", "updated", "deleted", "superseded")]
    assert (figures, table["retries"], table["dagster/row_count"]) == ([0, 1, 1, 1], 0, 2)
    assert table["snapshot_id"] == made["inventory_report"]["source_snapshot_id"] == str(project.snapshot())
    assert [column.name for column in table["dagster/column_schema"].columns] == list(PRODUCTS["columns"])
    assert [record.data["units_available"] for record in made["inventory_report"]["preview"].records] == ["30", "11"]
    assert "preview" not in table


LATE_FINALIZER = """
import logging.config
from pyspark.sql.connect.logging import logger
from lakehouse.iceberg.spark import session
session._quieten()
logging.config.dictConfig({"version": 1, "disable_existing_loggers": False})  # as Dagster does
logger.error("GRPC Error received")
"""


def test_dagster_s_logging_setup_lets_no_grpc_error_through():
    done = subprocess.run([sys.executable, "-c", LATE_FINALIZER], capture_output=True, text=True, check=True)
    assert "GRPC" not in done.stdout + done.stderr
