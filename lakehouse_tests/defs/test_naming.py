"""Two projects in one code location."""

import dagster as dg

from lakehouse import build_definitions
from lakehouse.defs import naming
from lakehouse_tests.support.project import LOAD, PRODUCTS, REPORT, Project, change
from lakehouse_tests.support.shop import Shop

JOINED = {"sql": "SELECT count(*) AS n FROM products p JOIN inventory_report r USING (category)"}


def merged(*projects):
    definitions = dg.Definitions.merge(*(build_definitions(project.file) for project in projects))
    dg.Definitions.validate_loadable(definitions)
    return definitions


def test_every_name_has_the_prefix_and_groups_and_owners_go_from_the_nearest_setting(jvm, tmp_path):
    reports = {"inventory_report": REPORT | {"owners": ["team:finance"]}, "joined": JOINED}
    hook = {"webhook": "http://127.0.0.1:1/"}
    eu = Project(
        tmp_path / "eu",
        PRODUCTS | {"group": "stock"},
        reports=reports,
        automation=hook,
        dagster={"key_prefix": "eu", "owners": ["data@example.com"]},
    )
    shops = [Shop(tmp_path / name, {"dagster": {"key_prefix": name}}) for name in ("uk", "us")]
    for shop in shops:
        shop.land(f"public/orders/{LOAD}")
        shop.sync()
    definitions = merged(eu, *shops, Project(tmp_path / "plain", reports=reports, automation=hook))
    placed = {s.key.to_user_string(): (s.group_name, s.owners) for s in definitions.resolve_all_asset_specs()}
    assert placed["eu/products"] == ("stock", ["data@example.com"])
    assert placed["eu/products/landed_files"] == ("stock/internal", ["data@example.com"])
    assert placed["eu/inventory_report"] == ("stock", ["team:finance"])
    assert placed["eu/joined"] == ("eu_reports", ["data@example.com"])
    assert placed["us/shop_public/orders"] == ("us_shop", []) and placed["products"] == ("products", [])

    said = "See `lakehouse audit show t`. Then `approve` or `discard` it. Run `lakehouse sync shop_public.orders`."
    jobs = "us_lakehouse_approve or us_lakehouse_discard or us_shop_sync"
    assert naming.with_jobs(shops[1].config, said) == f"{said} In Dagster, launch {jobs}."

    def names(*projects):
        repository = merged(*projects).get_repository_def()
        every = [*repository.get_all_jobs(), *repository.sensor_defs, *repository.schedule_defs]
        return {one.name for one in every if not one.name.startswith("__")}

    assert names(eu) == {f"eu_{name}" for name in names(Project(tmp_path / "plain", reports=reports, automation=hook))}


def test_each_project_s_runs_write_its_own_warehouse(jvm, tmp_path):
    table = PRODUCTS | {"partition_by": []}
    projects = {name: Project(tmp_path / name, table, dagster={"key_prefix": name}) for name in ("eu", "us")}
    for quantity, project in enumerate(projects.values()):
        project.land({LOAD: change("I", 1, quantity)})
    definitions = merged(*projects.values())
    for name in projects:
        result = definitions.resolve_job_def(f"{name}_products_sync").execute_in_process()
        keys = {event.asset_key for event in result.all_events if event.asset_key}
        assert {key.path[0] for key in keys} == {name} and dg.AssetKey([name, "products", "landed_files"]) in keys
    assert [project.rows("inventory_report") for project in projects.values()] == [[("Toys", 1, 0)], [("Toys", 1, 1)]]
