from collections import Counter

import pyarrow as pa
import pytest
from pyarrow import parquet

from lakehouse.iceberg import row_changes, row_changes_files

COLUMNS = (
    "id int, part string, `a.b c` decimal(9,2), at timestamp_ntz, zoned timestamp, blob binary, "
    "tags map<string,array<int>>, point struct<x:float,seen:timestamp_ntz>"
)
ROWS = (
    "SELECT int(id), string(id % 2), id / 4, timestamp_ntz '2024-03-10 02:30', timestamp '2024-01-01 00:00', X'00ff', "
    "IF(id % 3 = 0, NULL, map('k', array(int(id), NULL))), struct(float(id), timestamp_ntz '1500-01-01') FROM range({})"
)


class Outside:
    """A table that only Spark's own statements write."""

    def __init__(self, lake, mode="merge-on-read", granularity="file"):
        self.lake, self.id = lake, lake.id("t")
        modes = ", ".join(f"'write.{verb}.mode' = '{mode}'" for verb in ("update", "delete"))
        lake.spark.sql(f"CREATE NAMESPACE IF NOT EXISTS {lake.config.namespace}")
        self.run(
            f"CREATE TABLE @ ({COLUMNS}) USING iceberg PARTITIONED BY (part) TBLPROPERTIES ({modes}, "
            f"'write.delete.granularity' = '{granularity}', 'write.parquet.row-group-size-bytes' = '100')"
        )

    def run(self, statement):
        self.lake.spark.sql(statement.replace("@", self.id))
        return self.stored.current_id

    @property
    def stored(self):
        return self.lake.table("t")

    def rows(self, snapshot):
        return Counter(repr(tuple(row)) for row in self.lake.read("t", snapshot).collect()) if snapshot else Counter()

    def net(self, before, after):
        found = row_changes.net_changes(self.lake, self.stored, before, after).collect()
        return {repr(tuple(row)[:-1]): row[-1] for row in found}

    def expected(self, before, after):
        counts = self.rows(after)
        counts.subtract(self.rows(before))
        return {row: count for row, count in counts.items() if count}


@pytest.mark.parametrize(
    "how", [("merge-on-read", "file"), ("merge-on-read", "partition"), ("copy-on-write",)], ids=str
)
def test_changes_equal_the_difference_through_compaction_and_rollback(project, how, monkeypatch):
    table = Outside(project.lake, *how)
    table.run(f"INSERT INTO @ {ROWS.format(500)}")
    first = table.run(f"INSERT INTO @ {ROWS.format(4)}")
    updated = table.run("UPDATE @ SET `a.b c` = NULL WHERE id IN (1, 2, 333)")
    table.run("DELETE FROM @ WHERE id IN (2, 499)")
    table.lake.call("rewrite_data_files", "t", options="map('rewrite-all', 'true')").collect()
    last = table.run("UPDATE @ SET part = 'moved' WHERE id = 7")
    table.lake.call("set_current_snapshot", "t", snapshot_id=updated).collect()
    forked = table.run("DELETE FROM @ WHERE part = '0'")

    for pair in [(first, last), (last, forked), (None, updated)]:
        assert not isinstance(row_changes.few_changes(table.stored, *pair), str)
        assert table.net(*pair) == table.expected(*pair) != {}
    if how[0] == "merge-on-read":
        assert len(row_changes.few_changes(table.stored, first, last, ["id"])) < 20
        added = row_changes.added_rows(table.lake, table.stored, table.stored.snapshots[updated])
        assert sorted(row.id for row in added.collect()) == [1, 1, 2, 2, 333]
    if how[-1] == "file":
        monkeypatch.setattr(row_changes_files, "MAX_ROWS", 2)
        assert "more than 2 rows" in row_changes.few_changes(table.stored, first, last)
        assert table.net(first, last) == table.expected(first, last)
        in_spark = row_changes.added_rows(table.lake, table.stored, table.stored.snapshots[updated])
        assert sorted(in_spark.collect(), key=repr) == sorted(added.collect(), key=repr)


def test_columns_are_followed_by_id_and_a_namesake_is_compared(project):
    table = Outside(project.lake)
    first = table.run(f"INSERT INTO @ {ROWS.format(3)}")
    for change in ["RENAME COLUMN id TO n", "ALTER COLUMN n TYPE bigint", "ADD COLUMN id string"]:
        table.run(f"ALTER TABLE @ {change}")
    second = table.run("UPDATE @ SET id = 'new' WHERE n = 1")
    few = row_changes.few_changes(table.stored, first, second, ["n", "id"])
    assert {tuple(row.values()) for row in few.to_pylist()} == {(1, None, -1), (1, "new", 1)}

    for change in ["DROP COLUMN id", "ADD COLUMN id string", "ADD COLUMN point.y int"]:
        table.run(f"ALTER TABLE @ {change}")
    third = table.run("DELETE FROM @ WHERE n = 2")
    found = row_changes.net_changes(table.lake, table.stored, second, third).collect()
    assert {(row.n, row.id, row[-1]) for row in found} == {(1, "new", -1), (1, None, 1), (2, None, -1)}


def test_files_without_field_ids_and_snapshots_without_their_ancestors(project):
    table = Outside(project.lake)
    first = table.run(f"INSERT INTO @ {ROWS.format(6)}")
    table.run("ALTER TABLE @ CREATE TAG first")
    table.run("DELETE FROM @ WHERE id = 1")
    second = table.run("DELETE FROM @ WHERE id = 3")
    table.lake.call("expire_snapshots", "t", older_than="TIMESTAMP '2999-01-01'").collect()
    assert list(table.stored.snapshots) == [first, second]
    assert sorted(row_changes.few_changes(table.stored, first, second)["id"].to_pylist()) == [1, 3]

    folder = project.root / "imported" / "part=old"
    folder.mkdir(parents=True)
    parquet.write_table(pa.table({"id": pa.array([77], pa.int32())}), folder / "rows.parquet")
    table.lake.call("add_files", "t", source_table=f"'`parquet`.`{folder.parent}`'").collect()
    third = table.stored.current_id
    assert "no field ids" in row_changes.few_changes(table.stored, second, third)
    assert table.net(second, third) == {repr((77, "old", *[None] * 6)): 1}
