"""A table or a column that gets another name keeps its privacy settings and its values, or is refused."""

import json

import pytest
from click.testing import CliRunner

from lakehouse import sync
from lakehouse.cli import lakehouse
from lakehouse.errors import ConfigError
from lakehouse.iceberg.lake import Lake
from lakehouse_tests.config.test_finding_tables import make, sunk, tables
from lakehouse_tests.support.project import FIRST, LOAD


@pytest.mark.parametrize(
    "statements",
    [["RENAME TABLE a TO b, `People` TO clients"], ["ALTER TABLE people RENAME TO tmp", "RENAME TABLE tmp TO clients"]],
)
def test_a_private_table_is_refused_under_a_new_name_until_that_has_settings(tmp_path, statements):
    private = {"exclude_columns": ["phone"]}
    shop = make(tmp_path, tables={"people": private})
    for table in ("people", "clients", "b"):
        event = {"op": "c", "after": {"id": 1, "phone": "555"}, "source": {"db": "app", "table": table}}
        shop.land(sunk(f"shop.app.{table}"), content=json.dumps(event))
    for offset, ddl in enumerate(statements):
        shop.land(sunk("shop", offset), content=json.dumps({"source": {}, "databaseName": "app", "ddl": ddl}))
    with pytest.raises(ConfigError, match=r"app\.clients was renamed from app\.people, whose privacy settings"):
        tables(shop)
    for own in (private, {}):
        assert len(tables(make(tmp_path, tables={"people": private, "clients": own}))) == 3


def test_a_new_table_with_a_private_one_s_columns_is_refused(jvm, tmp_path):
    defaults = {"key": ["id"], "columns": {"id": "int"}, "source": {"settle_seconds": 0}}
    shop = make(tmp_path, defaults=defaults, tables={"people": {"exclude_columns": ["phone"]}})
    shop.land(f"public/people/{FIRST}", content="op,id,phone\nI,1,555\n")
    shop.sync()
    shop.land(f"public/shops/{FIRST}", content="op,id,phone,town\nI,1,555,Ayr\n")
    assert len(tables(shop)) == 2
    shop.land(f"public/clients/{FIRST}", content="op,id,phone\nU,1,556\n")
    with pytest.raises(ConfigError, match=r"public\.clients has the columns of public\.people"):
        tables(shop)


@pytest.mark.system
@pytest.mark.parametrize("has_schema", [False, True], ids=["by headers", "by a schema"])
def test_a_column_keeps_its_values_when_another_takes_its_name_without_the_sign(jvm, tmp_path, has_schema):
    def shop_with(columns, **settings):
        dump = f"CREATE TABLE public.items (id int PRIMARY KEY, {columns});" if has_schema else None
        return make(tmp_path, dump, defaults={"key": ["id"], "source": {"settle_seconds": 0}, **settings})

    shop, both = shop_with('"discount %" text'), '"discount %" text, discount text'
    shop.land(f"public/items/{LOAD}", content="op,id,discount %\n" * (not has_schema) + "I,1,ten\n")
    assert not sync(shop.config).tables["shop_public.items"].errors
    shop.land(f"public/items/{FIRST}", content="op,id,discount %,discount\n" * (not has_schema) + "I,2,five,flat\n")
    (error,) = sync(shop_with(both).config).tables["shop_public.items"].errors
    assert "`renamed: {discount: discount_percent}`" in str(error)

    sync(shop_with(both, renamed={"discount": "discount_percent"}).config)
    assert (
        CliRunner().invoke(lakehouse, ["--config", str(shop_with(both).file), "replay", "shop_public.items"]).exit_code
        == 0
    )
    rows = Lake(shop.config).read("shop_public.items").selectExpr("int(id)", "discount_percent", "discount").collect()
    assert sorted(map(tuple, rows)) == [(1, "ten", None), (2, "five", "flat")]
