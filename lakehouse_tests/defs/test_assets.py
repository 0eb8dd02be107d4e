from datetime import UTC, datetime, timedelta

import dagster as dg

from lakehouse import build_definitions, examples
from lakehouse.defs import local
from lakehouse.defs.maintenance import RANGE_END, RANGE_START
from lakehouse_tests.support.project import FIRST, PRODUCTS, SECOND, THREE_ROWS, change
from lakehouse_tests.support.stories import Daemon


def test_the_example_s_asset_graph():
    definitions = build_definitions(examples.CONFIG)
    dg.Definitions.validate_loadable(definitions)
    specs = [spec for spec in definitions.resolve_all_asset_specs() if spec.group_name == "products"]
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
    assert list(made)[-1] == "products_upkeep"  # no report waits for it
    table = made["products"]
    figures = [table[f"rows_{verb}"] for verb in ("inserted", "updated", "deleted", "superseded")]
    assert (figures, table["retries"], table["dagster/row_count"]) == ([0, 1, 1, 1], 0, 2)
    assert table["snapshot_id"] == made["inventory_report"]["source_snapshot_id"] == str(project.snapshot())
    assert [column.name for column in table["dagster/column_schema"].columns] == list(PRODUCTS["columns"])
    assert sorted(record.data["quantity_available"] for record in table["preview"].records) == ["11", "30"]


def test_the_schedule_catches_up_in_one_run_that_leaves_today_alone(make_project):
    today = datetime.now(UTC).date()
    first, yesterday = today - timedelta(days=3), today - timedelta(days=1)
    project = make_project(PRODUCTS | {"partition_by": []}, automation={"first_day": str(first)})
    project.merge({FIRST: change("I", 1, 10, day=first)})
    project.merge({SECOND: change("I", 2, 20, day=yesterday)})
    project.merge({"20240613-0.csv": change("I", 3, 30, day=today)})
    for key in (1, 2):
        project.sql(f"UPDATE products_raw_cdc SET _cdc_day = DATE '{yesterday}' WHERE product_id = {key}")
    todays = (
        "SELECT _file FROM products WHERE product_id = 3 UNION ALL "
        "SELECT _file FROM products_raw_cdc WHERE product_id = 3"
    )
    before, daemon = project.sql(todays), Daemon(project, local.open_instance(project.config))
    schedule = daemon.definitions.resolve_schedule_def("products_compaction_schedule")

    def tick():
        context = dg.build_schedule_context(daemon.instance, repository_def=daemon.definitions.get_repository_def())
        return schedule.evaluate_tick(context).run_requests

    (request,) = tick()
    assert (request.tags[RANGE_START], request.tags[RANGE_END]) == (str(first), str(yesterday))
    assert daemon.run("products_compaction_job", tags=request.tags).success
    assert not tick()
    assert [project.lake.table(name).total("data-files") for name in ("products", "products_raw_cdc")] == [2, 2]
    assert project.sql(todays) == before and project.quantities() == {1: 10, 2: 20, 3: 30}
