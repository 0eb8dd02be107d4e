import pytest

from lakehouse.sources.files.discovery.places import Place, locate, locate_all
from lakehouse.sources.files.discovery.survey import guess_files
from lakehouse.sources.files.listing import Landing
from lakehouse_tests.support.shop import Shop

LOAD, CHANGES = "LOAD00000001.csv", "20240612-100100000.csv"


def knows(*names):
    return lambda name: name in names


def sunk(topic, folders="partition=0", ending="json"):
    return f"topics/{topic}/{folders}/{topic}+0+0000000000.{ending}"


@pytest.mark.parametrize(
    ("path", "name", "folder"),
    [
        (f"sales/orders/{LOAD}", "sales.orders", "sales/orders"),
        (f"dms/sales/orders/{LOAD}", "sales.orders", "dms/sales/orders"),
        (f"dms/sales/orders/2024/06/12/{CHANGES}", "sales.orders", "dms/sales/orders"),
        (f"sales/orders/SYS_P12/{LOAD}", "sales.orders", "sales/orders"),
        (f"orders/{CHANGES}", "orders", "orders"),
    ],
)
def test_dms_folders_name_the_table(path, name, folder):
    assert locate(path, knows()) == Place(name, folder, "dms")


@pytest.mark.parametrize(
    ("topic", "folders", "ending", "name"),
    [
        ("shop.public.orders", "partition=3", "json", "public.orders"),
        ("shop.public.transaction", "partition=0", "avro", "public.transaction"),
        ("erp.Sales.dbo.Orders", "year=2024/month=06", "snappy.parquet", "dbo.Orders"),
        ("shop.public.orders", "2024/June/12", "json.gz", "public.orders"),
    ],
)
def test_topics_name_the_table(topic, folders, ending, name):
    assert locate(sunk(topic, folders, ending), knows()) == Place(name, f"topics/{topic}", "debezium")


@pytest.mark.parametrize(
    "path",
    [
        "txn/CDC_TXN-20240612100100.csv",
        f"control/awsdms_status/{LOAD}",
        LOAD,
        *map(sunk, ["shop", "shop.transaction", "__debezium-heartbeat.my.shop", "schema-changes.my.shop"]),
    ],
)
def test_other_files_are_no_table_s(path):
    assert locate(path, knows()) is None


def test_the_schema_decides_what_a_path_cannot():
    assert locate(f"sales/orders/north/{LOAD}", knows("sales.orders")).folder == "sales/orders"
    assert locate(sunk("orders"), knows("orders")).source_name == "orders"


def test_neighbours_decide_what_a_path_cannot():
    paths = [f"sales/orders/north/{LOAD}", f"sales/items/{LOAD}", f"task2/hr/staff/{LOAD}"]
    paths += map(sunk, ["eu.my.shop", "eu.my.shop.transaction", "eu.my.shop.public.transaction"])
    names = [place.source_name for place in locate_all(paths, knows()).values()]
    assert names == ["sales.orders", "sales.items", "hr.staff", "public.transaction"]


def test_events_name_their_table_in_the_database_s_encoding(tmp_path):
    shop = Shop(tmp_path, defaults={"source": {"encoding": "latin-1"}})
    event = '{"op": "c", "after": {"id": 1, "note": "café"}, "source": {"schema": "sales", "table": "notes"}}'
    name = "shop-1-2024-06-12-10-00-00-0a1b2c3d-0000-4000-8000-0a1b2c3d4e5f"
    shop.land(f"2024/06/12/10/{name}", content="")
    next(tmp_path.rglob(name)).write_text(event, "latin-1")
    landing = Landing.of_database(shop.config, shop.config.databases["shop"])
    assert list(guess_files(landing, {})) == ["sales.notes"]
