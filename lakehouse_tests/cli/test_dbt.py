import jinja2
import yaml

from lakehouse import build_definitions
from lakehouse_tests.support.commands import run
from lakehouse_tests.support.project import PRODUCTS, REPORT
from lakehouse_tests.support.shop import Shop

DESCRIPTION = "Stock {{ env_var('SECRET') }} {% raw %} {# per day {{{"


def test_sources_have_the_keys_of_our_assets_and_replace_only_our_own_file(jvm, tmp_path):
    shop = Shop(tmp_path)
    shop.land("public/orders/LOAD00000001.csv")
    shop.sync()
    products = PRODUCTS | {"source": {"path": "products"}, "history": True, "description": DESCRIPTION}
    shop = Shop(tmp_path, {"tables": {"products": products}, "reports": {"stock": REPORT}})
    file = tmp_path / "models" / "sources.yml"
    for _ in range(2):
        assert "Wrote 4 tables" in run("--config", shop.file, "dbt-sources", file).output

    sources = yaml.safe_load(file.read_text())["sources"]
    tables = {(source["schema"], table["name"]): table for source in sources for table in source["tables"]}
    keys = {place: table["config"]["meta"]["dagster"]["asset_key"] for place, table in tables.items()}
    assert keys == {
        ("lakehouse", "products"): ["products"],
        ("lakehouse", "products_history"): ["products_history"],
        ("lakehouse", "stock"): ["stock"],
        ("shop_public", "orders"): ["shop_public", "orders"],
    }
    ours = [list(spec.key.path) for spec in build_definitions(shop.file).resolve_all_asset_specs()]
    assert all(key in ours for key in keys.values())
    assert tables["shop_public", "orders"]["columns"] == [{"name": "id", "data_type": "int"}]
    assert jinja2.Template(tables["lakehouse", "products"]["description"]).render() == DESCRIPTION
    assert run("--config", shop.file, "dbt-sources", "-").stdout == file.read_text()

    file.write_text("version: 2\n")
    assert "not written by this command" in run("--config", shop.file, "dbt-sources", file, status=2).output
    assert file.read_text() == "version: 2\n"
