"""The place among its table's others that a file's path gives it."""

from datetime import datetime

import pytest

from lakehouse.formats.file_names import delivery_of, sink_name


@pytest.mark.parametrize(
    ("file_format", "paths"),
    [
        ("dms", ["z/a.csv", "a/zz.csv", "b/20240612-090000000.csv", "a/20240612-100000000.csv"]),
        ("dms", ["CDC_TXN-20201117-1303031230.csv", "CDC_TXN-20201118-0000000001.csv"]),
        ("debezium", ["z/a.b+0+9.json", "a.b+0+10.json.gz", "a/a.b+0+0000000011.json", f"a.b+0+{10**20}.json"]),
        ("debezium", ["z/2024-06-12.json", "a/events.json"]),
    ],
)
def test_orders_rise(file_format, paths):
    orders = [delivery_of(path, file_format).order for path in paths]
    assert orders == sorted(set(orders))


@pytest.mark.parametrize(
    ("path", "file_format", "expected"),
    [
        ("day=2/t-1-0000000480.avro", "debezium", {"stream": "t-1", "offset": 480, "epoch": "day=2/", "kind": None}),
        ("tombstone/t+0+0000000003.keys.json", "debezium", {"stream": "t+0", "offset": 3, "kind": "tombstone"}),
        ("_schema/s.t/s+0+0000000000.json", "debezium", {"stream": "s+0", "kind": "statement"}),
        ("a/shop.t.2024-06-12.json", "debezium", {"stream": "", "offset": None, "epoch": ""}),
        (f"t+0+{10**20}.json", "debezium", {"stream": "t+0", "offset": None}),
        ("CDC_TXN-20201117-1303031230.csv", "dms", {"stream": "", "written_at": datetime(2020, 11, 17, 13, 3, 3)}),
        ("20240612-100000/20241399-100000000.csv", "dms", {"written_at": None}),
    ],
)
def test_what_a_path_says(path, file_format, expected):
    assert delivery_of(path, file_format)._asdict().items() >= expected.items()


@pytest.mark.parametrize(
    ("path", "expected_topic", "parts"),
    [
        ("a/my-shop+1+0000000007.snappy.parquet", None, ("my-shop", "my-shop+1", 7, True)),
        ("shop.app.notes-0-10.gz", None, ("shop.app.notes", "shop.app.notes-0", 10, False)),
        ("shop-0-10", "shop", ("shop", "shop-0", 10, False)),
        ("shop-0-10", None, None),
        ("a.b+0+0000000000.json/notes.json", None, None),
    ],
)
def test_the_parts_of_a_sink_s_name(path, expected_topic, parts):
    assert sink_name(path, expected_topic) == parts
