"""Every kind of value, from a file to the table."""

from datetime import datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from pyarrow.parquet import write_table

from lakehouse_tests.support.files import parquet
from lakehouse_tests.support.project import FIRST, LOAD, SECOND


def test_nested_columns_evolve_inside_and_can_be_compared(make_project):
    project = make_project({"key": ["id"], "columns": {"id": "int", "tags": "array<string>"}, "history": True})
    sizes = pa.array([[("a", 1)]], pa.map_(pa.string(), pa.int32()))
    place = pa.array([{"x": 1}], pa.struct({"x": pa.int32()}))
    project.sync({"LOAD00000001.parquet": parquet(id=[1], tags=[["a", None]], sizes=sizes, place=place)})
    sizes = pa.array([[("b", 2**40)]], pa.map_(pa.string(), pa.int64()))
    later = parquet(
        Op=["I"], id=[2], tags=pa.array([[]], pa.list_(pa.string())), sizes=sizes, place=[{"x": 2**40, "y": "z"}]
    )
    project.sync({"20240613-0.parquet": later})
    assert project.columns()["place"] == "struct<x:bigint,y:string>"
    assert project.rows() == [(1, ["a", None], {"a": 1}, (1, None)), (2, [], {"b": 2**40}, (2**40, "z"))]
    project.sql("UPDATE products SET sizes = map('a', 9L) WHERE id = 1")
    assert [row["kind"] for row in project.json("verify", status=1)] == ["different"]


def test_values_that_no_type_holds_are_adjusted_and_counted(make_project):
    project = make_project({"key": ["id"], "columns": {"id": "int", "at": "timestamp"}})
    output = project.sync({LOAD: "1,2024-06-12 10:00:00.1234567\n2,infinity\n3,0000-00-00 00:00:00\n"}).output
    assert project.rows() == [(1, datetime(2024, 6, 12, 10, 0, 0, 123456)), (2, datetime.max), (3, None)]
    assert all(words in output for words in ("1 value cut", "1 value infinite", "1 value with a zero date"))


@pytest.mark.long
def test_a_table_of_2000_columns_takes_later_batches(make_project):
    project = make_project({"key": ["c1999"], "columns": {f"c{number}": "int" for number in range(2000)}})
    project.merge({LOAD: "I" + ",1" * 2000 + "\n"})
    project.merge({FIRST: "U" + ",2" * 1999 + ",1\n"})
    assert project.sql("SELECT c0, c1998, c1999 FROM products") == [(2, 2, 1)]


def test_a_plain_export_proves_a_table_that_debezium_feeds(make_project):
    columns = {"id": "int", "price": "decimal(6,2)", "prefs": "string"}
    project = make_project({"key": ["id"], "columns": columns, "source": {"format": "debezium"}})
    project.merge({"a.json": '{"op":"c","after":{"id":1,"price":1.5,"prefs":"{\\"a\\":1}"},"source":{"lsn":1}}\n'})
    (project.root / "export.csv").write_text('id,price,prefs\n1,1.50,"{""a"": 1}"\n')
    project.run("verify", "products", "--against", project.root / "export.csv")
    write_table(pa.table({"id": [1], "price": [Decimal("1.6")], "prefs": ['{"a":1}']}), project.root / "export.parquet")
    assert (
        "1 different"
        in project.run("verify", "products", "--against", project.root / "export.parquet", status=1).output
    )


def test_a_value_that_dms_left_out_stays(make_project):
    columns = {"id": "int", "note": "string", "size": "int"}
    project = make_project({"key": ["id"], "columns": columns, "source": {"unchanged_value": "<same>"}})
    project.merge({LOAD: "1,a,7\n"})
    project.merge({SECOND: "U,1,b,<same>\n"})
    assert project.rows() == [(1, "b", 7)]
