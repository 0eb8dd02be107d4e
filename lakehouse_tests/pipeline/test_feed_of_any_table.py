"""The feed goes by Iceberg's own metadata, whoever wrote the table."""

from collections import Counter

import pyarrow as pa
import pytest
from pyarrow import parquet

from lakehouse.derived import feed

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

    def changes(self, before, after):
        return feed.changes(self.lake, self.stored, [], before, after).collect()

    def net(self, before, after):
        counts = Counter()
        for row in self.changes(before, after):
            counts[repr(tuple(row)[:-1])] += 1 if row[-1] == "insert" else -1
        return dict(counts)

    def expected(self, before, after):
        counts = self.rows(after)
        counts.subtract(self.rows(before))
        return {row: count for row, count in counts.items() if count}


@pytest.mark.parametrize(
    "how", [("merge-on-read", "file"), ("merge-on-read", "partition"), ("copy-on-write",)], ids=str
)
def test_changes_equal_the_difference_through_compaction_and_rollback(project, how):
    table = Outside(project.lake, *how)
    table.run(f"INSERT INTO @ {ROWS.format(500)}")
    first = table.run(f"INSERT INTO @ {ROWS.format(4)}")
    updated = table.run("UPDATE @ SET `a.b c` = NULL WHERE id IN (1, 2, 333)")
    table.run("DELETE FROM @ WHERE id IN (2, 499)")
    table.lake.call("rewrite_data_files", "t", options="map('rewrite-all', 'true')").collect()
    last = table.run("UPDATE @ SET part = 'moved' WHERE id = 7")
    table.lake.call("set_current_snapshot", "t", snapshot_id=updated).collect()
    forked = table.run("DELETE FROM @ WHERE part = '0'")

    for pair in [(first, last), (last, forked), (forked, first), (None, updated)]:
        assert table.net(*pair) == table.expected(*pair) != {}
    if how[0] == "merge-on-read":  # the rows that stay are never shuffled
        assert table.lake.spark.sql(feed._signed_rows(table.lake, table.stored, first, updated, {})).count() == 10


def test_columns_are_followed_by_id_and_a_namesake_is_compared(project):
    table = Outside(project.lake)
    first = table.run(f"INSERT INTO @ {ROWS.format(3)}")
    for change in ["RENAME COLUMN id TO n", "ALTER COLUMN n TYPE bigint", "ADD COLUMN id string"]:
        table.run(f"ALTER TABLE @ {change}")
    second = table.run("UPDATE @ SET id = 'new' WHERE n = 1")
    assert {(row.n, row.id, row[-1]) for row in table.changes(first, second)} == {
        (1, None, "delete"),
        (1, "new", "insert"),
    }

    for change in ["DROP COLUMN id", "ADD COLUMN id string", "ADD COLUMN point.y int"]:
        table.run(f"ALTER TABLE @ {change}")
    third = table.run("DELETE FROM @ WHERE n = 2")
    found = {(row.n, row.id, row[-1]) for row in table.changes(second, third)}
    assert found == {(1, "new", "delete"), (1, None, "insert"), (2, None, "delete")}


def test_files_without_field_ids_and_snapshots_without_their_ancestors(project):
    table = Outside(project.lake)
    first = table.run(f"INSERT INTO @ {ROWS.format(6)}")
    table.run("ALTER TABLE @ CREATE TAG first")
    table.run("DELETE FROM @ WHERE id = 1")
    second = table.run("DELETE FROM @ WHERE id = 3")
    table.lake.call("expire_snapshots", "t", older_than="TIMESTAMP '2999-01-01'").collect()
    assert list(table.stored.snapshots) == [first, second]
    assert sorted(row.id for row in table.changes(first, second)) == [1, 3]

    folder = project.root / "imported" / "part=old"
    folder.mkdir(parents=True)
    parquet.write_table(pa.table({"id": pa.array([77], pa.int32())}), folder / "rows.parquet")
    table.lake.call("add_files", "t", source_table=f"'`parquet`.`{folder.parent}`'").collect()
    third = table.stored.current_id
    assert table.net(second, third) == {repr((77, "old", *[None] * 6)): 1}
