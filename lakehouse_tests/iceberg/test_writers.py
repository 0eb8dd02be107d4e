"""One suite for both writers. Spark makes each table and reads it back, so Iceberg itself is the judge."""

from datetime import UTC, date, datetime
from decimal import Decimal
from unittest import mock

import pyarrow as pa
import pytest
from pyiceberg.exceptions import CommitFailedException

from lakehouse.errors import ConflictError
from lakehouse.iceberg import maintenance, refs, scan, writers
from lakehouse.iceberg.arrow import file_writer
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.writers import ArrowWriter, MergeWriter
from lakehouse.model import Commit, Progress
from lakehouse_tests.support.project import Project
from lakehouse_tests.support.races import race_write
from lakehouse_tests.support.tables import Scratch

MERGE = Commit(action="merge", progress=Progress(through=1))
EVERY_TYPE = {
    "i int": [-(2**31), 2**31 - 1],
    "l bigint": [-(2**63), 2**63 - 1],
    "`s.s` string": ["", "Zoë's ${x} \U0001f600" + "z" * 5000],
    "d date": [date(1, 1, 1), date(9999, 12, 31)],
    "t timestamp_ntz": [datetime(1969, 12, 31, 23, 59, 59, 500000), datetime(2024, 6, 12)],
    "z timestamp": [datetime(1950, 1, 1, tzinfo=UTC), datetime(2024, 6, 12, tzinfo=UTC)],
    "p decimal(9,2)": [Decimal("-1.50"), Decimal("2.25")],
    "q decimal(38,4)": [Decimal("-1234567890123456789012345678901234.5678"), Decimal("3.0000")],
    "b binary": [b"\x00\xff", b"\xff"],
    "o boolean": [False, True],
}


@pytest.fixture(params=[ArrowWriter, MergeWriter])
def make(request, project):
    return lambda *definition, **options: Scratch(project, request.param, *definition, **options)


def test_an_upsert_updates_inserts_and_deletes(make):
    table = make("id int, note string, own int", "bucket(2, id)")
    table.sql("INSERT INTO {} VALUES (1, 'a', 1), (2, 'b', 2), (3, 'c', 3), (3, 'c', 4), (4, 'd', 5), (NULL, 'n', 6)")
    changes = {"ID": [1, 2, 3, 4, 8, 9, None], "note": [*"ABCDEFN"]}
    flags = {"_cdc_delete": [False, True, False, False, True, None, False], "left_out": [False] * 3 + [True] * 4}
    snapshot = table.writer.upsert(pa.table(changes | flags), ["ID"], MERGE, keep={"note": "left_out"})
    assert table.rows() == {(1, "A", 1), (3, "C", 3), (3, "C", 4), (4, "d", 5), (9, "F", None), (None, "n", 6)}
    assert (snapshot.id, snapshot.commit.progress) == (table.stored.current_id, MERGE.progress)
    table.assert_totals()


def test_an_upsert_that_has_a_key_twice_is_refused(make):
    table = make("id int, n int")
    table.sql("INSERT INTO {} VALUES (1, 0)")
    with pytest.raises(Exception, match=r"two rows for one id|MERGE_CARDINALITY_VIOLATION"):
        table.writer.upsert(pa.table({"id": [1, 1], "n": [1, 2]}), ["id"], MERGE)
    assert table.rows() == {(1, 0)}


def test_an_update_need_not_give_a_column_that_is_not_null(make):
    table = make("id int, note string, own int NOT NULL")
    table.sql("INSERT INTO {} VALUES (1, 'a', 1)")
    table.writer.upsert(pa.table({"id": [1], "note": ["b"]}), ["id"], MERGE)
    assert table.rows() == {(1, "b", 1)}


def test_a_flagged_row_is_written_again_only_if_it_differs(make):
    table = make("id int, weight double, tags map<string,int>")
    table.sql("INSERT INTO {} VALUES (1, double('NaN'), map('a', 1)), (2, NULL, NULL), (3, 1, map()), (4, 1, map())")
    tags = pa.array([[("a", 1)], None, [("b", 2)], [], []], pa.map_(pa.string(), pa.int32()))
    rows = {"id": [1, 2, 3, 4, 5], "weight": [float("nan"), None, 1, 1, 1], "tags": tags}
    flags = {"standing": [True, True, True, False, True]}
    snapshot = table.writer.upsert(pa.table(rows | flags), ["id"], MERGE, unless_equal="standing")
    assert (snapshot.count("added-records"), snapshot.count("added-position-deletes")) == (3, 2)
    assert table.sql("SELECT id FROM {} WHERE tags.b = 2") == [(3,)]


def test_a_key_and_a_partition_may_be_of_any_type(make):
    table = make(", ".join([*EVERY_TYPE, "n int"]), "i, d, day(t), hour(z), p, truncate(2, `s.s`), bucket(3, q), o")
    key = list(table.stored.columns)[:-1]
    keys = pa.table(list(EVERY_TYPE.values()), schema=scan.schema(table.stored, key))
    table.writer.append(keys.append_column("n", [[1, 2]]), Commit(action="load"))
    for columns in (key, *([name] for name in key[:: 1 if table.kind is ArrowWriter else 3])):
        table.writer.upsert(keys.slice(1).append_column("n", [[len(columns)]]), columns, MERGE)
        found = table.lake.read(table.name).orderBy("i").toArrow()
        assert found.to_pylist() == keys.append_column("n", [[1, len(columns)]]).to_pylist()
    table.assert_totals()


def test_old_files_are_read_in_todays_columns_and_deleted_from_in_their_own_partitions(make):
    nested = "m map<string,struct<x:int>>, s struct<a:int,b:string,l:array<struct<y:float>>>"
    table = make(f"id int, `x.a` int, gone string, price decimal(5,2), {nested}", "bucket(2, id)")
    table.sql(
        "INSERT INTO {} VALUES (1, 7, 'x', 1.5, map('k', struct(1), 'n', NULL), struct(2, 'b', array(struct(0.5F)))), "
        "(2, NULL, NULL, NULL, NULL, NULL), (3, 9, 'z', 2, map(), struct(3, NULL, NULL))"
    )
    for change in (
        *("ALTER COLUMN id TYPE bigint", "RENAME COLUMN id TO key", "ALTER COLUMN price TYPE decimal(20,2)"),
        *("DROP COLUMN gone", "ADD COLUMNS (gone string, note string, s.c int FIRST)", "RENAME COLUMN s.b TO was_b"),
        *("ALTER COLUMN m.value.x TYPE bigint", "ALTER COLUMN s.l.element.y TYPE double"),
        *("DROP PARTITION FIELD bucket(2, key)", "ADD PARTITION FIELD note"),
    ):
        table.sql("ALTER TABLE {} " + change)
    query = "SELECT * EXCEPT (note) FROM {} ORDER BY key"
    before = table.sql(query)
    for note in "ab":
        table.writer.upsert(pa.table({"key": [1, 2, 3], "note": [note] * 3}), ["key"], MERGE)
        assert (table.sql(query), table.sql("SELECT DISTINCT note FROM {}")) == (before, [(note,)])
    table.assert_totals()


def test_deletes_and_manifests_do_not_pile_up(make):
    table = make("id int, n int", properties={"commit.manifest.min-count-to-merge": 3})
    table.sql("INSERT INTO {} SELECT /*+ COALESCE(1) */ id, 0 FROM range(10)")
    table.sql("DELETE FROM {} WHERE id = 9")
    for number in range(4):
        table.writer.upsert(pa.table({"id": [number], "n": [1]}), ["id"], MERGE)
    assert table.sql("SELECT record_count FROM {}.delete_files") == [(5,)]
    assert len(table.sql("SELECT path FROM {}.manifests WHERE content = 0")) < 3
    table.assert_totals()
    table.compact()
    table.writer.upsert(pa.table({"id": [3, 9], "n": [2, 2]}), ["id"], MERGE)
    assert table.rows() == {(n, {0: 1, 1: 1, 2: 1, 3: 2, 9: 2}.get(n, 0)) for n in range(10)}


def test_a_delete_file_for_a_whole_partition_counts_and_stays(make):
    table = make("id int, n int", properties={"write.delete.granularity": "partition"})
    for values in ("(1, 0), (2, 0), (5, 0)", "(3, 0), (4, 0)"):
        table.sql("INSERT INTO {} SELECT /*+ COALESCE(1) */ * FROM VALUES " + values)
    table.sql("DELETE FROM {} WHERE id IN (1, 3)")
    table.writer.upsert(pa.table({"id": [1, 2]}), ["id"], MERGE)
    assert table.rows() == {(1, None), (2, 0), (4, 0), (5, 0)}
    assert table.sql("SELECT sum(record_count) FROM {}.delete_files") == [(3,)]


def test_replace_takes_all_rows_or_those_of_some_keys(make):
    table = make("id int, n int", "id")
    table.writer.append(table.lake.spark.sql("SELECT int(id % 3) AS id, int(id) AS n FROM range(6)"), MERGE)
    table.writer.replace(pa.table({"id": [1, 1, 1], "n": [7, 8, 9]}), MERGE, keys=pa.table({"id": [0, 1]}))
    assert table.rows() == {(1, 7), (1, 8), (1, 9), (2, 2), (2, 5)}
    table.sql("ALTER TABLE {} DROP PARTITION FIELD id")
    table.writer.replace(pa.table({"id": [4]}), MERGE)
    assert table.rows() == {(4, None)}
    table.assert_totals()
    table.writer.replace(pa.table({}), MERGE)
    assert not table.rows()


def test_any_number_of_partitions_and_row_groups(make, monkeypatch):
    monkeypatch.setattr(file_writer, "MAX_OPEN_FILES", 2)
    monkeypatch.setattr(file_writer, "ROW_GROUP_ROWS", 7)
    table, ids = make("id int, part string, n int", "bucket(5, id)"), range(900)
    table.writer.append(pa.table({"id": ids, "part": [str(n % 2) for n in ids], "n": ids}), MERGE)
    table.writer.upsert(pa.table({"part": ["0"] * 300, "id": ids[::-3], "n": [-1] * 300}), ["part", "id"], MERGE)
    kept = {(n, str(n % 2), n) for n in ids if n % 6 != 2}
    assert table.rows() == kept | {(n, "0", -1) for n in ids[::-3]}


def test_a_branch_leaves_main_and_its_properties_alone(make):
    table = make("id int, n int")
    table.sql("INSERT INTO {} VALUES (1, 0)")
    base = table.stored
    with refs.scratch_branch(table.lake, table.name, base.current_id) as branch:
        snapshot = table.kind(table.lake, base, branch).upsert(pa.table({"id": [1], "n": [1]}), ["id"], MERGE)
        assert (table.rows(), table.stored.state.progress) == ({(1, 0)}, None)
        refs.publish(table.lake, table.name, branch)
    assert (table.rows(), table.stored.current_id) == ({(1, 1)}, snapshot.id)


def two_days(make, isolation="serializable"):
    table = make("id int, day int, n int", "day", {"write.merge.isolation-level": isolation})
    for first in (0, 3):
        table.sql(f"INSERT INTO {{}} SELECT int(id % 3 + {first} + id DIV 3 * 10), int(id DIV 3), 0 FROM range(6)")
    table.sql("DELETE FROM {} WHERE id IN (0, 10)")
    return table


def upsert_against(table, rival):
    rows = pa.table({"id": [11, 20], "day": [1, 1], "n": [1, 1]})
    return race_write(table.project, table.name, "id", lambda: table.writer.upsert(rows, ["id"], MERGE), rival)


@pytest.mark.parametrize(
    "rival",
    [
        "INSERT INTO {} VALUES (20, 0, 5)",
        "UPDATE {} SET n = 5 WHERE id = 11",
        "DELETE FROM {} WHERE id = 11",
        "DELETE FROM {} WHERE day = 1",
        "CALL system.rewrite_data_files(table => '{}', options => map('rewrite-all', 'true'))",
    ],
)
def test_a_rival_that_touches_the_keys_or_their_files_is_a_conflict(make, rival):
    table = two_days(make)
    with pytest.raises(ConflictError):
        upsert_against(table, lambda: table.sql(rival))
    assert not table.sql("SELECT id FROM {} WHERE n = 1")


def test_other_keys_and_a_compaction_of_past_dates_are_no_conflict(make):
    table = two_days(make)

    def rival():
        table.sql("INSERT INTO {} VALUES (17, 1, 5)")
        assert maintenance.rewrite_files(table.lake, table.name, {}, "day = 0")
        if table.kind is ArrowWriter:  # Iceberg's own must plan again once a delete file that it replaces has gone
            maintenance.rewrite_deletes(table.lake, table.name)

    upsert_against(table, rival)
    assert table.sql("SELECT id, n FROM {} WHERE day = 1 ORDER BY id") == [
        *((11, 1), (12, 0), (13, 0), (14, 0), (15, 0), (17, 5), (20, 1))
    ]


def test_snapshot_isolation_lets_an_outside_insert_through(make):
    table = two_days(make, "snapshot")
    upsert_against(table, lambda: table.sql("INSERT INTO {} VALUES (20, 0, 5)"))
    assert table.sql("SELECT n FROM {} WHERE id = 20 ORDER BY n") == [(1,), (5,)]


@pytest.mark.parametrize("write", ["upsert", "append", "claim", "replace"])
def test_of_two_writes_from_one_base_only_the_first_gets_through(make, write):
    table = make("id int", properties={"write.merge.isolation-level": "snapshot"})
    table.sql("INSERT INTO {} VALUES (0)")
    writer, rows = table.writer, pa.table({"id": pa.array([1], pa.int32())})
    act = {
        "upsert": lambda: writer.upsert(rows, ["id"], MERGE),
        "append": lambda: writer.append(rows, MERGE),
        "claim": lambda: writer.append(rows, Commit(action="ingest"), "id >= 1"),
        "replace": lambda: writer.replace(rows, MERGE),
    }[write]
    act()
    with pytest.raises(Exception, match=r"changed while|conflicting|not an ancestor"):
        act()
    assert table.sql("SELECT count(*) FROM {} WHERE id = 1") == [(1,)]


def test_a_table_that_was_set_back_is_a_conflict(make):
    table = two_days(make)
    writer, first = table.writer, min(table.stored.snapshots.values(), key=lambda one: one.sequence_number)
    table.lake.call("rollback_to_snapshot", table.name, snapshot_id=first.id)
    with pytest.raises(ConflictError):
        writer.upsert(pa.table({"id": [20]}), ["id"], MERGE)


def test_a_commit_that_lands_and_reports_failure_is_found_by_its_token(make):
    table = make("id int")
    commit_with = Lake.commit_with

    def in_doubt(lake, name, commit, write):
        def unanswered(summary):
            write(summary)
            raise RuntimeError("CommitStateUnknownException")

        return commit_with(lake, name, commit, unanswered)

    with mock.patch.object(Lake, "commit_with", in_doubt):
        snapshot = table.writer.upsert(pa.table({"id": [1]}), ["id"], MERGE)
    assert (list(table.stored.snapshots), table.rows()) == ([snapshot.id], {(1,)})


def test_arrows_commit_is_one_also_when_the_catalog_repeats_the_request(project):
    table = Scratch(project, ArrowWriter, "id int")
    catalog, before = table.lake.metadata.writer, len(table.stored.iceberg.metadata.metadata_log)
    swap = catalog.swap

    def repeated(*request):
        swap(*request)
        raise CommitFailedException("its version has moved")

    with mock.patch.object(catalog, "swap", repeated):
        snapshot = table.writer.upsert(pa.table({"id": [1]}), ["id"], MERGE)
    stored = table.stored
    assert (len(stored.iceberg.metadata.metadata_log), table.rows()) == (before + 1, {(1,)})
    assert (stored.state.progress, stored.state.progress_snapshot) == (MERGE.progress, snapshot.id)


def test_arrow_plans_again_after_a_change_of_columns_and_leaves_no_files(project):
    table = Scratch(project, ArrowWriter, "id int")
    writer = table.writer
    table.sql("ALTER TABLE {} ADD COLUMN n int")
    with pytest.raises(ConflictError, match="columns or partitions"):
        writer.upsert(pa.table({"id": [1]}), ["id"], MERGE)
    assert not list(project.root.rglob("*.parquet"))


def test_arrow_upserts_on_s3(jvm, tmp_path, aws):
    table = Scratch(Project(tmp_path, **aws.warehouse), ArrowWriter, "id int, n int, text string")
    table.sql("INSERT INTO {} SELECT /*+ COALESCE(1) */ int(id), 0, sha2(string(id), 512) FROM range(40000)")
    for number in (0, 39999):
        table.writer.upsert(pa.table({"id": [number], "n": [1]}), ["id"], MERGE)
    assert table.sql("SELECT count(*), sum(n), count_if(text = sha2(string(id), 512)) FROM {}") == [(40000, 2, 40000)]


def test_what_arrow_cannot_take_goes_to_merge(project, monkeypatch):
    table = Scratch(project, ArrowWriter, "id int, weight double, tags array<int>")
    table.sql("INSERT INTO {} VALUES (1, 1, NULL)")

    def chosen(*key, rows=None):
        return type(writers.choose(table.lake, table.stored, rows, key))

    assert chosen() is chosen("ID") is chosen(rows=pa.table({})) is ArrowWriter
    assert chosen("weight") is chosen("tags") is chosen(rows=table.lake.read(table.name)) is MergeWriter
    for name, value in {writers.WRITER: "merge", "write.merge.mode": "copy-on-write", scan.NAME_MAPPING: "[]"}.items():
        table.lake.set_properties(table.name, {name: value})
        assert chosen("id") is MergeWriter
        table.sql(f"ALTER TABLE {{}} UNSET TBLPROPERTIES ('{name}')")
        table.lake.set_properties(table.name, {"write.merge.mode": "merge-on-read"})
    with monkeypatch.context() as patch:
        patch.setattr(writers, "MAX_SEARCHED_ROWS", 0)
        assert (chosen(), chosen("id")) == (ArrowWriter, MergeWriter)
    table.lake.spark.sql("SELECT 2 AS id").writeTo(table.lake.id(table.name)).option("write-format", "avro").append()
    assert (chosen(), chosen("id")) == (ArrowWriter, MergeWriter)
