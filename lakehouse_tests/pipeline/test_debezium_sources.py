"""What MariaDB, MongoDB, a topic that is made again, and the sinks' side files do to a table."""

import json
import time

import pytest
from click.testing import CliRunner

from lakehouse import sync
from lakehouse.cli import lakehouse
from lakehouse.iceberg.lake import Lake
from lakehouse_tests.support.note_events import DEBEZIUM, event, sink_file
from lakehouse_tests.support.project import NOTES, Project
from lakehouse_tests.support.shop import Shop

NOON = 1718193600000
REPLACING = NOTES | {"source": {"format": "debezium", "on_reload": "replace", "reload_quiet_seconds": 0}}
KEYLESS = {"key": []}


def change(op, row=None, before=None, /, **source):
    images = {"before": row, "after": None} if op == "d" else {"before": before, "after": row}
    return json.dumps({"op": op, **images, "source": source}) + "\n"


def binlog(op, key, note, pos, second, row=0, **more):
    place = {"file": "bin.000002", "pos": pos, "row": row, "ts_ms": second and NOON + 1000 * second}
    return change(op, key and {"id": key, "note": note}, **place | more)


def test_changes_at_one_binlog_position_go_by_their_offsets_even_if_those_are_not_padded(make_project):
    project = make_project(DEBEZIUM)
    first = "".join(binlog("c", key, "first", 900, 5, row=key) for key in (1, 2, 3))
    project.merge({"shop.app.notes-0-10.gz": binlog("u", 3, "third", 900, 5) + binlog("d", 2, "first", 900, 5)})
    project.merge({"shop.app.notes-0-6.gz": first, "shop.app.notes-0-9.gz": binlog("u", 3, "second", 900, 5)})
    assert project.rows() == [(1, "first"), (3, "third")]


@pytest.mark.parametrize("table", [REPLACING, REPLACING | KEYLESS], ids=["keyed", "keyless"])
@pytest.mark.system
def test_a_snapshot_in_a_topic_that_was_made_again_replaces_the_old_topic_s_changes(make_project, table):
    project = make_project(table)
    old = event("c", 1, "old", 6000, 5) + event("c", 3, "gone", 6100, 6)
    project.merge({"day=12/shop.notes+0+0000000700.json": old})
    # The new server's positions are lower, and one transaction was open during the snapshot.
    snapshot = event("r", 1, "new", 100, 9000, "first") + event("r", 2, "new", 100, 9000, "last")
    project.merge({"day=13/shop.notes+0+0000000000.json": snapshot})
    project.merge({"day=14/shop.notes+0+0000000002.json": event("d", 2, "new", 90, 8999)})
    assert project.rows() == [(1, "new")]


def test_a_far_older_change_that_follows_a_snapshot_in_one_folder_fails_a_check(make_project):
    project = make_project(DEBEZIUM)
    files = {sink_file(700): event("u", 1, "old", 50, 5), sink_file(0): event("r", 1, "new", 100, 9000, "last")}
    assert any("topic was made again" in text for text in project.failed_checks(files).values())


@pytest.mark.parametrize("second", [0, 600], ids=["without a time", "with one"])
@pytest.mark.system
def test_a_snapshot_without_a_position_replaces_what_came_before(make_project, second):
    def snapshot(note, second, *keys):
        marks = zip(keys, ("first", "last"), strict=True)
        return "".join(binlog("r", key, note, 0, second, file="", snapshot=mark) for key, mark in marks)

    project = make_project(REPLACING)
    project.merge({sink_file(0): snapshot("old", second and 1, 1, 2) + binlog("u", 1, "middle", 500, 5)})
    project.merge({sink_file(3): snapshot("new", second, 1, 3) + binlog("u", 3, "later", 700, 601)})
    assert project.rows() == [(1, "new"), (3, "later")]


@pytest.mark.system
def test_mongodb_s_snapshots_are_told_apart_though_each_row_has_a_time_of_its_own(make_project):
    def snapshot(start, keys):
        place = {"connector": "mongodb", "ord": -1, "snapshot": "true"}
        return "".join(
            change("r", json.dumps({"_id": key}), ts_ms=NOON + 1000 * second, **place)
            for second, key in enumerate(keys, start)
        )

    project = make_project({"key": ["_id"], "columns": {"_id": "string"}, "source": {"format": "debezium"}})
    assert project.failed_checks({sink_file(0): snapshot(0, "bcd")}) == {}
    assert "lacks 1 of" in " ".join(project.failed_checks({sink_file(3): snapshot(600, "abd")}).values())
    project.run("reload", "products", "--latest", "--yes")
    assert project.rows() == [("a",), ("b",), ("d",)]


@pytest.mark.system
def test_tombstone_files_delete_only_where_the_events_have_no_deletes(make_project):
    def flat(op, key, note, lsn):
        return json.dumps({"id": key, "note": note, "__op": op, "__lsn": lsn}) + "\n"

    # By offset: 1, 2 and 3 are inserted, 1 and 2 deleted, 2 inserted again; then 4 is inserted and deleted.
    project = make_project(DEBEZIUM)
    first = flat("c", 1, "gone", 10) + flat("c", 2, "gone", 20) + flat("c", 3, "kept", 30) + flat("c", 2, "again", 60)
    tombstones = {"tombstone/shop.notes+0+0000000003.keys.json": '{"id":1}\n{"id":2}\n'}
    tombstones["tombstone/shop.notes+0+0000000006.keys.json"] = '{"id":9}\n{"id":4}\n'
    project.merge({sink_file(0): first, **tombstones})
    project.merge({sink_file(7): flat("c", 4, "gone", 70)})
    assert project.rows() == [(2, "again"), (3, "kept")]

    # 5 comes in a snapshot and again, 6 is delivered twice, and both are deleted. 7 ties with its tombstone's offset.
    twice = flat("r", 5, "gone", 71) + flat("c", 5, "gone", 72) + flat("c", 6, "gone", None) * 2
    later = {f"year=2024/{sink_file(9)}": twice, f"year=2024/{sink_file(15)}": flat("c", 7, "gone", 75)}
    project.merge({**later, "tombstone/shop.notes+0+0000000013.keys.json": '{"id":5}\n{"id":6}\n{"id":7}\n'})
    assert project.rows() == [(2, "again"), (3, "kept")]

    project.land({f"year=2024/{sink_file(17)}": event("c", 5, "an envelope", 80, 8)})
    assert not [file for file in project.landing.files if "tombstone" in file.path]


@pytest.mark.parametrize("table", [DEBEZIUM, DEBEZIUM | KEYLESS], ids=["keyed", "keyless"])
def test_a_truncate_removes_only_the_rows_of_the_partition_that_it_names(make_project, table):
    def of(partition, op, key, lsn):
        return change(op, key and {"id": key, "note": partition}, schema="public", table=partition, lsn=lsn)

    project = make_project(table)
    moved = of("south", "c", 4, 21) + of("south", "d", 4, 22) + of("north", "c", 4, 23)
    project.merge({sink_file(0): of("north", "c", 1, 10) + of("south", "c", 2, 20) + moved})
    project.merge({sink_file(5): of("south", "t", None, 30) + of("south", "c", 3, 40)})
    assert project.rows() == [(1, "north"), (3, "south"), (4, "north")]


def test_an_update_whose_old_row_has_another_key_moves_the_row(make_project):
    project = make_project(DEBEZIUM)
    project.merge({sink_file(0): event("c", 1, "large", 10, 1) + event("c", 0, "zero", 20, 2)})
    moved = change("u", {"id": 2, "note": "__debezium_unavailable_value"}, {"id": 1, "note": "large"}, lsn=30)
    # With the note as the replica identity, the old row's key is only filled in.
    other_identity = change("u", {"id": 5, "note": "b"}, {"id": 0, "note": "a"}, lsn=40)
    project.merge({sink_file(2): moved + other_identity})
    assert project.rows() == [(0, "zero"), (2, "large"), (5, "b")]


def test_mysql_s_schema_topic_puts_a_dropped_table_out_of_step_and_empties_one_that_is_made_again(jvm, tmp_path):
    (tmp_path / "schema.sql").write_text("CREATE TABLE `notes` (`id` bigint unsigned PRIMARY KEY, `note` text);")
    shop = Shop(tmp_path, schema="schema.sql", defaults={"source": {"settle_seconds": 0}})

    def land(topic, offset, content):
        shop.land(f"topics/{topic}/partition=0/{topic}+0+{offset:010}.json", content=content)

    def statement(ddl, pos, second):
        source = {"file": "bin.000002", "pos": pos, "ts_ms": NOON + 1000 * second}
        return json.dumps({"source": source, "databaseName": "app", "ddl": ddl}) + "\n"

    def synced():
        result = sync(shop.config).tables["shop_app.notes"]
        assert not result.errors
        rows = Lake(shop.config).read("shop_app.notes").collect()
        return sorted(int(row.id) for row in rows), [one.check for one in result.findings if not one.passed]

    land("shop", 0, statement("TRUNCATE notes", 10, 1) + statement("RENAME TABLE drafts TO notes", 20, 2))
    land("shop.app.notes", 0, binlog("r", -1, "the largest key", 100, 5, snapshot="last"))
    assert synced() == ([2**64 - 1], [])
    land("shop", 2, statement("DROP TABLE notes", 200, 6))
    assert synced() == ([2**64 - 1], ["in_step"])
    made = statement("CREATE TABLE IF NOT EXISTS notes (id bigint unsigned)", 400, 7)
    land("shop", 3, statement("DROP TABLE IF EXISTS notes", 300, 7) + made)
    land("shop.app.notes", 1, binlog("c", 2, "new", 500, 7))
    assert synced() == ([2], [])

    # The schema topic's files, which are still there, do not stand in for the table's own.
    first, second = sorted(tmp_path.rglob("shop.app.notes+*"))
    first.unlink()
    refusal = CliRunner().invoke(lakehouse, ["--config", str(shop.file), "reload", "shop_app.notes", "--yes"])
    assert "only a part of it" in refusal.output
    second.unlink()
    assert synced() == ([2], ["landing_not_emptied"])


@pytest.mark.system
def test_adopted_rows_go_only_with_a_truncate_of_the_whole_table_that_came_after_them(jvm, tmp_path):
    (tmp_path / "schema.sql").write_text("CREATE TABLE `notes` (`id` int PRIMARY KEY, `note` text);")
    database = {"path": "shop", "schema": "schema.sql", "defaults": {"source": {"settle_seconds": 0}}}
    project = Project(tmp_path, NOTES, databases={"shop": database})
    project.sql("CREATE TABLE shop_app.notes USING iceberg AS SELECT 1 AS id, 'adopted' AS note")

    def synced(topic, offset, content):
        project.land({f"../../shop/topics/{topic}/partition=0/{topic}+0+{offset:010}.json": content})
        findings = sync(project.config, ["shop"]).tables["shop_app.notes"].findings
        return [row[0] for row in project.rows("shop_app.notes")], [one.check for one in findings if not one.passed]

    def truncate(pos, ts_ms):
        source = {"file": "bin.000002", "pos": pos, "ts_ms": ts_ms}
        return json.dumps({"source": source, "databaseName": "app", "ddl": "TRUNCATE notes"}) + "\n"

    project.land({"../../shop/topics/shop/partition=0/shop+0+0000000000.json": truncate(10, NOON)})
    assert synced("shop.app.notes", 0, binlog("c", 2, "new", 100, 5, db="app", table="notes")) == ([1, 2], [])
    assert synced("shop.app.notes", 1, binlog("t", None, None, 200, 6, db="app", table="part")) == ([1, 2], ["in_step"])
    assert synced("shop", 1, truncate(300, int(time.time() * 1000))) == ([], [])
