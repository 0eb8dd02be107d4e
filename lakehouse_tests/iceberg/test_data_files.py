"""Files that Arrow writes must be to Iceberg what Spark's own would be."""

import random

import pyarrow as pa
import pytest

from lakehouse.formats import text
from lakehouse.iceberg import tasks, writers
from lakehouse.iceberg.arrow import file_writer
from lakehouse.iceberg.arrow.hashes import hashes_of
from lakehouse.replicate.apply import plain_load_tasks
from lakehouse.replicate.ingest import staging
from lakehouse_tests.support.debezium import TEN, TEN_MS, event
from lakehouse_tests.support.project import FIRST, LOAD, Project

COLUMNS = {
    **{"id": "bigint", "name": "string", "day": "date", "at": "timestamp", "zoned": "timestamptz", "ok": "boolean"},
    **{"price": "decimal(9,2)", "total": "decimal(30,4)", "weight": "double", "bytes": "binary", "tags": "array<int>"},
}
LONG = "z" * 5000
ROWS = (
    "I,1,Zoë,1969-12-31,1969-12-31 23:59:59.5,1965-03-04 23:59:59.5Z,true,-1.50,-123456789012345678901.5,NaN,00ff,[1]\n"
    f"I,-7,{LONG},2024-02-29,2024-06-12 10:00:00,1950-01-01 00:00:00Z,false,2.25,3,1.5,ab,[]\n"
    "I,3,,,,,,,,,,\n"
)
BOUNDED = ["id", "day", "at", "zoned", "ok", "price", "total", "bytes"]


def described(project):
    """Return each file's partition and statistics, as Spark reads them."""
    metrics = (f"readable_metrics.{c}.{m}" for c in BOUNDED for m in ("null_value_count", "lower_bound", "upper_bound"))
    return sorted(
        project.sql(f"SELECT partition, record_count, {', '.join(metrics)} FROM lakehouse.products.files"), key=repr
    )


@pytest.mark.parametrize(
    "partitions",
    [
        ["bucket(16, id)", "bucket(7, name)", "truncate(2, name)", "month(day)", "hour(at)", "day(zoned)", "ok"],
        ["day", "at", "zoned", "price", "truncate(10, id)", "bucket(5, total)", "truncate(100, total)", "bytes"],
    ],
)
def test_partitions_and_statistics_equal_sparks(jvm, tmp_path, partitions):
    table = {"key": ["id"], "columns": COLUMNS, "partition_by": partitions}
    ours = Project(tmp_path / "ours", table)
    sparks = Project(tmp_path / "sparks", table | {"properties": {writers.WRITER: "merge"}})
    assert "app-id" not in ours.merge({LOAD: ROWS}).snapshot.summary
    assert "app-id" in sparks.merge({LOAD: ROWS}).snapshot.summary
    assert described(ours) == described(sparks)
    assert repr(ours.rows()) == repr(sparks.rows())
    assert ours.sql(f"SELECT id FROM products WHERE name = '{LONG}'") == [(-7,)]
    assert ours.sql("SELECT id FROM products WHERE weight > 2") == [(1,)]


def test_tasks_write_a_load_and_a_text_too_long_for_statistics_is_still_found(make_project, monkeypatch):
    monkeypatch.setattr(tasks, "BYTES_IN_PLACE", 0)
    project = make_project({"key": ["id"], "columns": {"id": "int", "note": "string"}})
    rows = "".join(f"I,{number},a\n" for number in range(2 * file_writer.ROW_GROUP_ROWS + 100_000))
    merged = project.merge({LOAD: rows + f"I,-1,{LONG}\nI,x,bad\n"})
    assert "app-id" not in merged.snapshot.summary and len(project.quarantine()) == 1
    assert project.sql("SELECT id FROM products WHERE note > 'b'") == [(-1,)]
    project.merge({FIRST: "U,5,b\nD,-1,\n"})
    assert project.sql("SELECT count(*), max(note) FROM products") == [(rows.count("\n"), "b")]


def test_one_large_file_makes_several_of_the_log_and_is_still_only_copied(make_project, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 200)
    monkeypatch.setattr(staging, "BYTES_PER_FILE", 2000)
    project = make_project({"key": ["id"], "columns": {"id": "int", "note": "string"}})
    merged = project.merge({LOAD: "".join(f'I,{key},"a\nb"\n' for key in range(300))})
    assert (
        merged.snapshot.commit.action == "load"
        and project.lake.table(project.table.raw_log).current.count("added-data-files") > 3
    )
    assert project.sql("SELECT id, _cdc_line FROM products_raw_cdc ORDER BY 1") == [(k, 2 * k + 1) for k in range(300)]
    assert sorted(project.rows()) == [(key, "a\nb") for key in range(300)]


def test_events_that_only_show_an_encoding_are_logged_without_spark(make_project):
    project = make_project(
        {"key": ["id"], "columns": {"id": "int", "at": "timestamp"}, "source": {"format": "debezium"}}
    )
    project.merge({"a.json": event("r", {"id": 1, "at": TEN_MS * 1000}, lsn=1)})
    assert "app-id" not in project.lake.table(project.table.raw_log).current.summary and project.rows() == [(1, TEN)]
    assert len(list((project.root / "warehouse" / "lakehouse" / "products_raw_cdc").rglob("*.parquet"))) == 1


def test_a_load_into_too_many_partitions_is_left_to_spark(make_project, monkeypatch):
    monkeypatch.setattr(plain_load_tasks, "MAX_OPEN_FILES", 2)
    ids = range(3)
    project = make_project({"key": ["id"], "columns": {"id": "int"}, "partition_by": ["id"]})
    assert "app-id" in project.merge({LOAD: "".join(f"I,{number}\n" for number in ids)}).snapshot.summary
    assert sorted(project.rows()) == [(number,) for number in ids]
    assert len(list((project.root / "warehouse" / "lakehouse" / "products").rglob("*.parquet"))) == len(ids)


def test_equal_keys_have_one_hash_wherever_they_lie_and_others_differ():
    chance = random.Random(0)
    texts = ["".join(chance.choices("aé\0", k=chance.choice([0, 1, 3, 8, 9, 20]))) for _ in range(3000)]
    keys = pa.table({"text": texts, "number": [chance.randrange(-1, 2) for _ in texts]})
    hashes = [one for start in range(0, 3000, 3) for one in hashes_of(keys.slice(start, 3)).tolist()]
    assert hashes == hashes_of(keys).tolist()
    assert len(set(hashes)) == len({tuple(row.values()) for row in keys.to_pylist()})
