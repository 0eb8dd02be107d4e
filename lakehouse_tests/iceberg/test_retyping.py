"""A change of type keeps what others have put in a table, and a commit keeps what they have put in the catalog."""

from unittest import mock

import pyarrow as pa
import pytest

from lakehouse.iceberg.writers import MergeWriter, manifests
from lakehouse_tests.support.catalogs import pyiceberg_catalog
from lakehouse_tests.support.project import FIRST, Project
from lakehouse_tests.support.races import before_first, race

WEIGHTS = {"key": ["id"], "columns": {"id": "int", "weight": "int"}}
OWN = "id int NOT NULL COMMENT 'the key', weight int COMMENT 'in grams', size struct<wide: int COMMENT 'in mm'>"


def adopted(project, partitions=""):
    project.sql(f"CREATE TABLE products ({OWN}) USING iceberg {partitions} COMMENT 'all that we sell'")
    project.sql("ALTER TABLE products WRITE ORDERED BY weight DESC, bucket(4, id)")
    project.sql("INSERT INTO products VALUES (7, 70, named_struct('wide', 1))")
    project.sync({FIRST: "I,1,10\n"})
    project.edit(columns={"id": "int", "weight": "string"})
    return project.lake.table("products").iceberg


def assert_is_retyped(project, before):
    after = project.lake.table("products").iceberg
    assert project.columns()["weight"] == "string"
    assert [field.doc for field in after.schema().fields] == ["the key", "in grams", None]
    assert after.sort_order().fields == before.sort_order().fields
    kept = ("comment", "write.distribution-mode")
    assert [after.properties[key] for key in kept] == [before.properties[key] for key in kept]
    return after


def test_another_engines_commit_and_the_tables_own_settings_outlive_a_change_of_type(make_project):
    project = make_project(WEIGHTS)
    before = adopted(project, "PARTITIONED BY (bucket(2, id))")
    with before_first(manifests, "write_snapshot", lambda: project.sql("INSERT INTO products VALUES (8, 80, NULL)")):
        project.merge()
    after = assert_is_retyped(project, before)
    assert project.sql("SELECT id, weight, size.wide FROM products ORDER BY id") == [
        (1, "10", None),
        (7, "70", 1),
        (8, "80", None),
    ]
    assert project.sql("SELECT weight FROM products WHERE id = 8") == [("80",)]
    assert after.schema().find_field("id").required and after.schema().find_field("size.wide").doc == "in mm"


def test_where_only_spark_commits_an_overwritten_commit_is_reported(make_project):
    project = make_project(WEIGHTS, catalog={"properties": {"s3.sse.type": "none"}})
    before = adopted(project)

    def held(gate):
        guard = MergeWriter._unmoved
        with mock.patch.object(MergeWriter, "_unmoved", lambda *given: f"{guard(*given)} AND {gate('id')}"):
            return project.merge()

    with pytest.raises(Exception, match="undid another engine's commit"):
        race(project, held, lambda: project.sql("INSERT INTO products VALUES (8, 80, NULL)"))
    assert_is_retyped(project, before)


@pytest.mark.long
def test_a_table_with_many_partitions_and_nested_columns_changes_type(make_project):
    columns = {"id": "int", "tags": "array<int>", "at": "timestamptz"}
    project = make_project({"key": ["id"], "columns": columns, "partition_by": ["id"]})
    project.merge({FIRST: 'I,1,"[1,2]",2024-06-12 10:00:00\n'})
    project.sql("INSERT INTO products SELECT int(id), array(int(id)), NULL FROM range(2, 301)")
    project.edit(columns=columns | {"tags": "array<decimal(12,0)>"})
    project.merge()
    assert project.sql("SELECT tags, hour(at) FROM products WHERE id IN (1, 300) ORDER BY id") == [
        ([1, 2], 10),
        ([300], None),
    ]
    assert project.lake.table("products").total("data-files") == 300


def test_a_scrub_of_the_column_that_a_table_is_sorted_by_keeps_the_rest_of_the_order(make_project):
    project = make_project(WEIGHTS)
    before = adopted(project)
    project.edit(**WEIGHTS, exclude_columns=["weight"])
    project.run("scrub", "products", "--yes")
    assert project.lake.table("products").iceberg.sort_order().fields == before.sort_order().fields[1:]
    assert project.sql("SELECT * EXCEPT (size) FROM products ORDER BY id") == [(1,), (7,)]


def test_a_commit_on_glue_keeps_descriptions(tmp_path, aws):
    project, glue = Project(tmp_path, catalog={"type": "glue"}, **aws.warehouse), aws.client("glue")
    writer = pyiceberg_catalog(project.config)
    writer.create_namespace(aws.bucket)
    writer.create_table((aws.bucket, "products"), pa.schema({"id": pa.int32()}), f"s3://{aws.bucket}/theirs")
    table = glue.get_table(DatabaseName=aws.bucket, Name="products")["Table"]
    table["StorageDescriptor"]["Columns"][0]["Comment"] = "the key"
    typed = {key: table[key] for key in ("Name", "TableType", "Parameters", "StorageDescriptor")}
    glue.update_table(DatabaseName=aws.bucket, TableInput=typed | {"Description": "all that we sell"})

    project.lake.set_properties("products", {"n": "1", "lakehouse.note": "long"})
    table = glue.get_table(DatabaseName=aws.bucket, Name="products")["Table"]
    assert project.lake.table("products").properties["n"] == "1"
    assert table["Description"] == "all that we sell" and "lakehouse.note" not in table["Parameters"]
    assert table["StorageDescriptor"]["Columns"][0]["Comment"] == "the key"
