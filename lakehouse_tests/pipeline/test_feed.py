import sqlite3
from contextlib import closing

import dagster as dg
import pytest

import lakehouse
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import remember
from lakehouse.model import TableState
from lakehouse.sources.lookup import Sources
from lakehouse_tests.support.manual import example_with
from lakehouse_tests.support.project import FIRST, LOAD, NOTES, SECOND, THREE_ROWS, change
from lakehouse_tests.support.shop import Shop


def feed(project, *references, table="products"):
    return sorted(map(tuple, lakehouse.changes(table, *references, config=project.config).collect()), key=repr)


def test_the_command_gives_net_changes_between_tags_times_and_snapshots(project):
    def changes(*options):
        rows = project.json("changes", "products", *options)
        return [(row["product_id"], row["quantity_available"], row["_change_type"]) for row in rows]

    project.sync(THREE_ROWS)
    project.run("tag", "products", "loaded")
    loaded, reported = project.lake.table("products").current, project.snapshot("inventory_report")
    project.merge({FIRST: change("U", 1, 99, 1) + change("U", 3, 31, 1, "Food") + change("I", 5, 1)})
    late = change("U", 1, 666, 2)
    project.sync({SECOND: change("U", 1, 11, 3) + late + change("U", 3, 30, 4, "Food") + "D,2,,,,\nD,5,,,,\n"})

    assert changes("--since", "loaded") == [
        *[(1, 10, "update_preimage"), (1, 11, "update_postimage"), (2, 20, "delete")],
        *[(3, 30, "update_preimage"), (3, 30, "update_postimage")],  # its time has changed
    ]
    everything = changes("--since", "empty", "--until", loaded.committed_at.isoformat())
    assert everything == [(1, 10, "insert"), (2, 20, "insert"), (3, 30, "insert")]
    nothing = project.run("changes", "products", "--since", project.snapshot(), "--format", "json")
    assert nothing.stdout == "[]\n" and f"--since {project.snapshot()}" in nothing.stderr
    assert feed(project, reported, table="inventory_report") == [("Toys", 1, 11, "insert"), ("Toys", 2, 30, "delete")]
    assert "Only a database's tables" in project.run("changes", "products", "--since", "cut:1", status=2).stderr

    remember(project.lake, project.table.raw_log, TableState(purging=["lakehouse erase products --key 2"]))
    for name in ("products", "inventory_report"):
        assert "being removed" in project.run("changes", name, "--since", "empty", status=1).stderr


def test_a_reload_and_a_new_type_show_only_the_rows_that_differ(make_project):
    project = make_project(NOTES | {"columns": {"id": "int", "note": "int"}})
    project.merge({LOAD: "I,1,10\nI,2,20\nI,3,30\n"})
    first = project.snapshot()
    project.land({LOAD: "I,1,10\nI,2,21\nI,4,40\n"})
    project.run("reload", "products", "--yes")
    expected = [(2, 20, "update_preimage"), (2, 21, "update_postimage"), (3, 30, "delete"), (4, 40, "insert")]
    assert feed(project, first) == expected
    project.edit(columns={"id": "int", "note": "string"})
    project.sync()
    assert feed(project, first) == [(key, str(note), kind) for key, note, kind in expected]


def test_a_table_without_a_key_has_a_change_for_each_copy(make_project):
    project = make_project(NOTES | {"key": []})
    project.merge({LOAD: "I,1,a\nI,1,a\nI,1,a\nI,2,b\n"})
    first = project.snapshot()
    project.merge({FIRST: "D,1,a\nD,1,a\nI,2,b\n"})
    assert feed(project, first) == [(1, "a", "delete"), (1, "a", "delete"), (2, "b", "insert")]


def test_changes_between_cuts_and_a_report_that_a_sync_refreshes_from_them(jvm, tmp_path, monkeypatch):
    monkeypatch.setattr("lakehouse.derived.reports.SMALL_INPUT_ROWS", 0)
    report = {"sql": "SELECT id % 2 AS odd, avg(id) AS mean FROM shop_public.orders GROUP BY 1"}
    logged = {"sql": "SELECT id FROM lakehouse_shop_public.orders_raw_cdc"}
    shop = Shop(tmp_path, {"reports": {"means": report, "logged": logged}})
    for name, content in {LOAD: "I,1\nI,2\n", FIRST: "I,3\n", SECOND: "D,2\nI,7\n"}.items():
        shop.land(f"public/orders/{name}", content=content)
        result = lakehouse.sync(shop.config)
        assert result.succeeded, [(table.errors, table.findings) for table in result.tables.values()]
    assert result.tables["shop_public.orders"].refreshed_how["means"] == "from 1 added and 1 removed row"
    assert feed(shop, "empty", table="means") == [(1, 11 / 3, "insert")]
    assert feed(shop, "cut:1", "cut:2", table="shop_public.orders") == [(3, "insert")]
    assert feed(shop, "cut:2", "cut:latest", table="shop_public.orders") == [(2, "delete"), (7, "insert")]

    shop.land(f"public/later/{LOAD}", content="I,1\n")
    lakehouse.sync(shop.config)
    assert feed(shop, "cut:1", table="shop_public.later") == [(1, "insert")]
    with pytest.raises(lakehouse.LakehouseError, match="is not in cut:1"):
        feed(shop, "cut:latest", "cut:1", table="shop_public.later")

    shop = Shop(tmp_path, {"reports": {"means": {"sql": "SELECT id FROM shop_public.later"}, "logged": logged}})
    lake = Lake(shop.config)
    remember(lake, Sources(lake).table("shop_public.orders").raw_log, TableState(purging=["lakehouse scrub"]))
    for name in ("means", "logged"):  # one read the table before it was edited, and the other reads its log
        with pytest.raises(lakehouse.LakehouseError, match="being removed"):
            feed(shop, "empty", table=name)


@pytest.mark.long
def test_the_manual_s_asset_resumes_and_starts_over_after_an_erase(project, monkeypatch):
    monkeypatch.chdir(project.root)
    monkeypatch.setattr("lakehouse.derived.reports.SMALL_INPUT_ROWS", 0)
    example = {}
    exec(example_with("python.md", "def stock_copy"), example)

    def materialize():
        result = dg.materialize([example["stock_copy"]], resources=example["defs"].resources)
        with closing(sqlite3.connect("stock.db")) as db:
            assert dict(db.execute("SELECT * FROM stock")) == project.quantities()
        return result.asset_materializations_for_node("stock_copy")[0].metadata["changes"].value

    project.sync(THREE_ROWS)
    assert materialize() == 3
    project.sync({FIRST: change("U", 1, 11, 1) + "D,2,,,,\n"})
    assert materialize() == 2
    reached, (totals,) = project.snapshot(), project.root.glob("**/lakehouse-totals.avro")
    assert b"Food" in totals.read_bytes()
    project.run("erase", "products", "--key", 3, "--yes")
    with pytest.raises(lakehouse.LakehouseError, match="start over"):
        feed(project, reached)
    assert materialize() == 1
    assert not totals.exists()
