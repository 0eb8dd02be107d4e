"""The names that users' selections, schedules and run history depend on. Add to the list, and take nothing from it."""

from pathlib import Path

import pytest
import yaml

from lakehouse import build_definitions
from lakehouse_tests.support.project import LOAD, PRODUCTS, REPORT
from lakehouse_tests.support.shop import Shop

RELEASED = yaml.safe_load(Path(__file__).with_name("released_names.yaml").read_text())
AUDIT = {"history": True, "audit": {"rules": {"always": "true"}}}
REPORTS = {
    "inventory_report": REPORT,
    "sales": {"table": "shop_public.orders", "measures": {"orders": "count(*)"}},
    "joined": {"sql": "SELECT count(*) AS n FROM products JOIN shop_public.orders ON id = product_id"},
}


def names_of(root, prefix):
    shop = Shop(root)
    shop.land(f"public/orders/{LOAD}")
    shop.sync()
    top = {
        "tables": {"products": PRODUCTS | AUDIT | {"source": {"path": "s3://landing/products"}}},
        "reports": REPORTS,
        "aws": {"endpoint_url": "http://127.0.0.1:1", "region": "us-east-1"},
        "automation": {"webhook": "http://127.0.0.1:1/"},
        "dagster": {"key_prefix": prefix},
    }
    definitions = build_definitions(Shop(root, top, consistent=True, tables={"public.orders": AUDIT}).file)
    graph, repository = definitions.resolve_asset_graph(), definitions.get_repository_def()
    jobs = [job for job in repository.get_all_jobs() if not job.name.startswith("__")]

    def written(keys):
        return sorted(key.to_user_string() for key in keys)

    def asset(node):
        checks = sorted(key.name + "!" * graph.get_check_spec(key).blocking for key in node.check_keys)
        return {"group": node.group_name, "after": written(node.parent_keys), "checks": checks}

    def pools(job):
        return sorted({node.definition.pool for node in job.nodes} - {None})

    return {
        "assets": {node.key.to_user_string(): asset(node) for node in graph.asset_nodes},
        "jobs": {job.name: written(job.asset_layer.executable_asset_keys) for job in jobs},
        "pools": {job.name: pools(job) for job in jobs if pools(job)},
        "ops with settings": sorted(
            {
                node.name
                for job in jobs
                for node in job.nodes
                if getattr(node.definition.config_field.config_type, "fields", None)
            }
        ),
        "sensors": sorted(sensor.name for sensor in repository.sensor_defs),
        "schedules": {schedule.name: schedule.job_name for schedule in repository.schedule_defs},
        "resources": sorted(definitions.resources),
    }


@pytest.mark.parametrize("prefix", [None, "eu"])
def test_every_released_name_is_kept(jvm, tmp_path, prefix):
    assert names_of(tmp_path, prefix) == RELEASED[prefix or "without a prefix"]
