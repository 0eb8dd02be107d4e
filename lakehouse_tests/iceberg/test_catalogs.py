"""Catalogs as Python reads and writes them, without a JVM."""

import shutil

import pytest
from pyiceberg.exceptions import CommitFailedException
from pyiceberg.schema import Schema
from pyiceberg.table.update import AssertTableUUID, SetPropertiesUpdate
from pyiceberg.types import LongType, NestedField

from lakehouse.iceberg.catalogs.metadata import Metadata
from lakehouse_tests.support.project import Project

SCHEMA = Schema(NestedField(1, "id", LongType()))


def create(config, name):
    writer = Metadata(config).writer
    writer.create_namespace_if_not_exists(name.split(".")[0])
    return writer.create_table(name, SCHEMA, location=f"{config.warehouse}/{name}")


@pytest.mark.parametrize("kind", ["sqlite", "glue"])
def test_a_commit_is_seen_and_one_that_was_overtaken_fails(tmp_path, aws, kind, monkeypatch):
    config = Project(tmp_path / "a b?c%20d", catalog={"type": kind}, **aws.warehouse).config
    space, metadata = aws.bucket, Metadata(config)
    assert metadata.locations(space) == {} and metadata.load(space, "t") is None
    table = create(config, f"{space}_x.t")
    create(config, f"x{space}.t")
    table.transaction().set_properties(n="1").commit_transaction()
    assert metadata.locations(space) == {f"{space}_x.t": table.metadata_location}
    assert metadata.load(f"{space}_x", "t").metadata is Metadata(config).at(table.metadata_location).metadata

    write = metadata.writer._write_metadata

    def after_a_rival(**arguments):
        table.transaction().set_properties(n="2").commit_transaction()
        write(**arguments)

    monkeypatch.setattr(metadata.writer, "_write_metadata", after_a_rival)
    with pytest.raises(CommitFailedException):
        same = AssertTableUUID(uuid=table.metadata.table_uuid)
        metadata.writer.commit_table(table, (same,), (SetPropertiesUpdate(updates={"n": "3"}),))
    assert metadata.load(f"{space}_x", "t").properties["n"] == "2"


def test_a_warehouse_that_is_made_again_is_noticed(tmp_path):
    config = Project(tmp_path).config
    metadata = Metadata(config)
    for name in ("a.first", "a.second"):
        create(config, name)
        assert metadata.tables_in("a") == [name]
        shutil.rmtree(config.warehouse)
    assert metadata.tables_in("a") == [] and not (tmp_path / "warehouse").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"catalog": {"type": "glue", "lock_table": "locks"}},
        {"catalog": {"properties": {"s3.sse.type": "kms"}}},
        {"catalog": {"properties": {"io-impl": "org.example.Io"}}},
        {"catalog": {"type": "glue", "properties": {"client.assume-role.arn": "arn:aws:iam::1:role/r"}}},
        {"catalog": {"type": "rest", "uri": "http://127.0.0.1:1"}},
        {"catalog": {"type": "jdbc", "uri": "jdbc:mysql://127.0.0.1:1/x"}},
        {"spark": {"spark.sql.catalog.lake.s3.sse.type": "kms"}},
    ],
)
def test_only_spark_commits_where_python_might_do_it_differently(tmp_path, settings):
    assert Metadata(Project(tmp_path, **settings).config).writer is None
