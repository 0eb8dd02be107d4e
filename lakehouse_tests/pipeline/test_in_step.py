"""A table that is out of step with its source says so, stays quiet otherwise, and is cured by reading it again."""

import json
import os
import time

import pytest
import yaml

from lakehouse import load_config, sync
from lakehouse_tests.support.commands import run
from lakehouse_tests.support.debezium import decimal, event, timed, unscaled
from lakehouse_tests.support.files import land
from lakehouse_tests.support.note_events import DEBEZIUM, sink_file
from lakehouse_tests.support.note_events import event as note_event
from lakehouse_tests.support.project import FIRST, LOAD, NOTES, SECOND, THIRD, Project

INT, TEXT = {"type": "int32", "optional": False}, {"type": "string", "optional": True}


class Database:
    def __init__(self, root, schema, **top):
        self.root = root
        shop = {"path": "landing", "schema": "schema.sql", "defaults": {"source": {"settle_seconds": 0}}}
        land(root, {"lakehouse.yaml": yaml.safe_dump({"databases": {"shop": shop}, **top}), "schema.sql": schema})

    def sync(self, files, *names, schema=None):
        """Return what each failed check says, by the table's last name."""
        land(
            self.root,
            {f"landing/{name}": text for name, text in files.items()} | ({"schema.sql": schema} if schema else {}),
        )
        results = sync(load_config(self.root), names or None).tables
        assert not [error for result in results.values() for error in result.errors]
        failed = {
            name.partition(".")[2]: [f for f in result.findings if not f.passed] for name, result in results.items()
        }
        return {name: " ".join(f"{f.check}: {f.description}" for f in found) for name, found in failed.items() if found}

    def run(self, *arguments, status=0):
        return run("--config", self.root / "lakehouse.yaml", *arguments, status=status).stdout

    def rows(self, query):
        return [tuple(row.values()) for row in json.loads(self.run("sql", query, "--format", "json"))]


def assert_says(said, **expected):
    assert said.keys() == expected.keys(), said
    for name, words in expected.items():
        assert words in said[name]


def topic(table, offset, schema="public"):
    return f"topics/shop.{schema}.{table}/partition=0/shop.{schema}.{table}+0+{offset:010}.json"


def change(op, at, row, **types):
    """A snapshot has one row. The position and the second of the commit are both `at`."""
    types = {name: INT if name == "id" else TEXT for name in row} | types
    return event(op, row, types, lsn=at, ts_ms=1718193600000 + 1000 * at, snapshot="last" if op == "r" else "false")


def tables(*names, columns="id int PRIMARY KEY, note text"):
    return "".join(f"CREATE TABLE public.{name} ({columns});\n" for name in names)


def test_changes_that_do_not_fit_their_rows(jvm, tmp_path):
    changes = {
        "remade": "I,1,new\n",
        "rekeyed": "U,20,b\n",
        "swapped": "I,1,new\nU,20,b\n",  # the two cancel out in the merge's counts
        "busy": "I,2,older\nU,2,b\nU,3,c\nD,3,c\nD,4,d\n",  # all made during the load
        "again": "I,3,c\nU,3,d\nD,1,a\nI,3,c\nU,3,d\nD,1,a\n",
        "late": "U,3,d\n",
    }
    shop = Database(tmp_path, tables(*changes))
    assert shop.sync({f"public/{name}/{LOAD}": "1,a\n2,b\n" for name in changes}) == {}
    said = shop.sync({f"public/{name}/{SECOND}": text for name, text in changes.items()})
    missing = f"in_step: 1 update or delete found no row, such as in {SECOND}, line 1"
    assert_says(said, remade="1 insert found a live row", rekeyed=missing, swapped="line 2", late=missing)
    assert "have DMS reload it" in said["remade"]

    shop.run("dismiss", "shop_public.swapped", "--yes")
    shop.run("reload", "shop_public.rekeyed", "--yes", status=3)  # the same files give the same table
    (tmp_path / "landing/public/remade" / SECOND).unlink()
    land(tmp_path, {f"landing/public/remade/{LOAD}": "1,new\n"})
    shop.run("reload", "shop_public.remade", "--yes")
    assert_says(shop.sync({f"public/late/{FIRST}": "I,3,c\n", f"public/swapped/{THIRD}": "U,20,c\n"}), rekeyed=missing)


def test_a_delete_of_no_row_is_only_excused_soon_after_the_load(make_project):
    project = make_project(NOTES)
    project.land({LOAD: "1,a\n"})
    os.utime(project.path(LOAD), (time.time() - 86400,) * 2)
    project.merge()
    assert "found no row" in project.failed_checks({FIRST: "D,2,b\n"})["in_step"]


def test_a_merge_that_is_killed_just_after_its_commit_has_been_judged(make_project, monkeypatch):
    project = make_project(NOTES)
    project.merge({LOAD: "1,a\n"})
    with monkeypatch.context() as patch:
        patch.setattr("lakehouse.replicate.invariants.judging.judge_rows", lambda *_: None)
        project.merge({FIRST: "U,2,b\n"})
    assert "in_step" in project.failed_checks()


@pytest.mark.system
def test_what_events_show_of_a_migration(jvm, tmp_path):
    labels = {"type": "string", "name": "io.debezium.data.Enum"}
    old, new = ({**labels, "parameters": {"allowed": allowed}} for allowed in ("s,l", "small,l"))
    one, two = {"id": 1, "note": "a"}, {"id": 2, "note": "b"}
    waves = {
        "rounded": (
            change("r", 1, one | {"note": unscaled(1255)}, note=decimal(9, 3)),
            change("c", 9, two | {"note": unscaled(250)}, note=decimal(9, 2)),
        ),
        "redelivered": (
            change("r", 1, one | {"note": unscaled(125)}, note=decimal(9, 2)),
            change("u", 9, one | {"note": unscaled(2500)}, note=decimal(12, 4))
            + change("c", 8, two | {"note": unscaled(250)}, note=decimal(9, 2)),
        ),
        "undone": (
            "",
            change("r", 1, one | {"note": unscaled(1255)}, note=decimal(9, 3))
            + change("c", 8, two | {"note": unscaled(250)}, note=decimal(9, 2))
            + change("u", 9, two | {"note": unscaled(2500)}, note=decimal(9, 3)),
        ),
        "relabelled": (change("r", 1, one | {"note": "s"}, note=old), change("c", 9, two | {"note": "l"}, note=new)),
        "widened": (
            change("r", 1, one | {"note": 1}, note=timed("Date", "int32")),
            change("c", 9, two | {"note": 1}, note=timed("MicroTimestamp")),
        ),
        "required": (change("r", 1, one), change("c", 9, two | {"plan": "x"}, plan=TEXT | {"optional": False})),
        "replaced": (change("r", 1, one), change("u", 8, one | {"tmp": "A"}) + change("c", 9, two)),
        "flagged": (
            change("r", 1, one | {"note": 5}, note={"type": "int32"}),
            change("c", 9, two | {"note": True}, note={"type": "boolean"}),
        ),
        "keyless": (change("r", 1, one), change("d", 9, one | {"note": "A"})),
        "renamed": ("", change("u", 9, one)),
    }
    schema = tables(*waves.keys() - {"keyless"}) + tables("keyless", columns="id int, note text")
    shop = Database(tmp_path, schema.replace("note text", "note unknown_type"))
    assert shop.sync({topic(name, 0): first for name, (first, _) in waves.items() if first}) == {}
    expected = {
        "rounded": "`note` went from decimal(9,3) to decimal(9,2)",
        "undone": "`note` went from decimal(9,3) to decimal(9,2)",
        "relabelled": "`note` lost or renamed a label",
        "required": "`plan` is NOT NULL in the source, and null in 1 row",
        "replaced": "may have been renamed over `note`",
        "flagged": "`note` went from int to boolean",
        "keyless": "1 delete or update matches no row",
        "renamed": "renamed, or never loaded",
    }
    assert_says(shop.sync({topic(name, int(bool(first))): later for name, (first, later) in waves.items()}), **expected)

    cures = {
        topic("rounded", 2): change("r", 20, one | {"note": unscaled(126)}, note=decimal(9, 2)).replace(
            "last", "incremental"
        ),
        topic("required", 2): change("u", 20, one | {"plan": "y"}, plan=TEXT | {"optional": False}),
        topic("renamed", 1): change("r", 20, one),
    }
    shop.run("dismiss", "shop_public.keyless", "--yes")
    cures[topic("keyless", 2)] = change("d", 20, one)
    assert shop.sync(cures).keys() == {"relabelled", "replaced", "flagged", "undone"}


def test_what_a_newer_schema_shows_of_a_migration_under_dms(jvm, tmp_path):
    before = {"defaulted": "note text", "rounded": "note numeric(9,3)", "dropped": "note text, more text"}
    after = {
        "defaulted": "note text, vip boolean DEFAULT false",
        "rounded": "note numeric(9,2)",
        "dropped": "note text",
    }
    kept = {"cut": "note jsonb", "narrow": "note text, more text"}
    old, new = (
        "".join(tables(name, columns=f"id int PRIMARY KEY, {columns}") for name, columns in (version | kept).items())
        for version in (before, after)
    )
    shop = Database(tmp_path, old)
    loads = {"defaulted": "1,a\n", "rounded": "1,1.255\n", "dropped": "1,a,b\n", "cut": "1,{}\n", "narrow": "1,a,b\n"}
    assert shop.sync({f"public/{name}/{LOAD}": text for name, text in loads.items()}) == {}
    changes = {
        "defaulted": "I,2,b,true\n",
        "dropped": "I,2,b\n",
        "cut": f'I,2,"[{"1," * 600}"\nI,3,"[{"1," * 600}1]"\n',
        "narrow": "op,id,note\nI,2,b\n",
    }
    said = shop.sync({f"public/{name}/{FIRST}": text for name, text in changes.items()}, schema=new)
    assert_says(
        said,
        defaulted="in_step: `vip` was added to the source with a default",
        rounded="in_step: `note` went from decimal(9,3) to decimal(9,2)",
        cut="in_step: `note` is not whole JSON in 1 row",
        narrow="columns_arrive: The newest changes lack `more`",
    )
    both = "SELECT * FROM shop_public.dropped d JOIN shop_public.narrow n USING (id, note) WHERE id = 1"
    assert shop.rows(both) == [(1, "a", "b")]

    shop.run("dismiss", "shop_public.narrow", "--yes")
    shop.run("reload", "shop_public.defaulted", "--yes", status=3)
    assert shop.sync({f"public/cut/{SECOND}": "U,2,[]\n"}).keys() == {"defaulted", "rounded"}
    assert shop.rows(both) == [(1, "a")]


def test_an_empty_field_is_an_empty_text_where_it_cannot_be_null(jvm, tmp_path):
    columns = "id int PRIMARY KEY, short varchar(9) NOT NULL, large text NOT NULL, other text"
    shop = Database(tmp_path, tables("notes", columns=columns))
    assert shop.sync({f"public/notes/{LOAD}": "1,,,\n2,a,b,c\n"}) == {}
    # DMS also leaves a large value empty that did not change.
    assert_says(shop.sync({f"public/notes/{FIRST}": "U,2,,,\n"}), notes="`large` is NOT NULL")
    assert shop.rows("SELECT * FROM shop_public.notes ORDER BY id") == [(1, "", "", None), (2, "", None, None)]


def test_the_orphans_of_a_mysql_cascade(jvm, tmp_path):
    schema = (
        "CREATE TABLE `parents` (`id` int NOT NULL, PRIMARY KEY (`id`)) ENGINE=InnoDB;\n"
        "CREATE TABLE `items` (`id` int NOT NULL, `parent` int, PRIMARY KEY (`id`), CONSTRAINT `fk` FOREIGN KEY "
        "(`parent`) REFERENCES `parents` (`id`) ON DELETE CASCADE) ENGINE=InnoDB;\n"
    )
    shop = Database(tmp_path, schema)
    # The parent of 30 has yet to land.
    assert shop.sync({f"app/parents/{LOAD}": "1\n2\n", f"app/items/{LOAD}": "10,1\n20,2\n30,3\n"}) == {}
    said = shop.sync({f"app/parents/{FIRST}": "D,2\n"}, "shop_app.parents")
    assert_says(said, items="in_step: 1 row points at a row that shop_app.parents has lost")
    assert shop.sync({f"app/items/{FIRST}": "D,20,2\n"}) == {}


def test_redelivered_events_and_a_transaction_open_during_the_snapshot_are_in_step(make_project):
    project = make_project(DEBEZIUM)
    project.merge({sink_file(0): note_event("r", 1, "a", 50, 5, "last")})
    changes = note_event("c", 2, "b", 40, 6) + note_event("u", 2, "c", 60, 7) + note_event("d", 1, None, 70, 8)
    assert project.failed_checks({sink_file(1): changes}) == {}
    assert project.failed_checks({sink_file(4): changes}) == {}
    assert project.rows() == [(2, "c")]


def test_a_gap_in_the_offsets_is_waited_for_but_not_for_ever(make_project, monkeypatch):
    project = make_project(DEBEZIUM)
    project.merge({sink_file(0): note_event("r", 1, "a", 10, 1, "last")})
    assert project.failed_checks({sink_file(5): note_event("u", 2, "b", 60, 7)}) == {}
    in_two_hours = time.time() + 7200
    monkeypatch.setattr(time, "time", lambda: in_two_hours)
    assert "found no row" in project.json("status")[0]["failed_checks"]["in_step"]


def test_an_old_load_under_an_adopted_table(make_project):
    project = make_project(NOTES)
    project.sql("CREATE NAMESPACE IF NOT EXISTS lakehouse")
    project.sql("CREATE TABLE products USING iceberg AS VALUES (1, 'same'), (2, 'newer') AS t(id, note)")
    said = project.failed_checks({LOAD: "1,same\n2,older\n3,deleted\n"})
    assert "changed or added 2 rows of the adopted table" in said["in_step"]


def test_a_raw_log_that_was_set_back_takes_no_file(make_project):
    project = make_project(NOTES)
    project.merge({LOAD: "1,a\n"})
    loaded = project.snapshot("products_raw_cdc")
    project.merge({FIRST: "U,1,b\n"})
    project.lake.call("rollback_to_snapshot", "products_raw_cdc", snapshot_id=loaded)
    project.land({SECOND: "U,1,c\n"})
    assert "ends at 1" in str(sync(project.config).tables["products"].errors)


def test_a_table_follows_only_its_own_raw_log(jvm, tmp_path):
    production = Database(tmp_path, tables("notes"), namespace="production")
    production.sync({f"public/notes/{LOAD}": "1,a\n"})
    staging = Database(tmp_path, tables("notes"), namespace="staging")
    for command in (["sync"], ["erase", "shop_public.notes", "--key", "1", "--yes"]):
        said = run("--config", tmp_path / "lakehouse.yaml", *command, status=2).output
        assert "built from another raw log" in said
    assert staging.rows("SELECT * FROM shop_public.notes") == [(1, "a")]


def test_a_raw_log_that_was_dropped_is_not_made_again_under_its_table(make_project):
    project = make_project(NOTES)
    project.merge({LOAD: "1,a\nx,b\n"})
    project.sql("DROP TABLE products_raw_cdc")
    assert "built from another raw log" in str(sync(project.config).tables["products"].errors)
    project.sql("DROP TABLE products")
    assert "would not fit products_quarantine" in str(sync(project.config).tables["products"].errors)
    assert not project.lake.find("products_raw_cdc")


def test_older_settings_drop_no_column(jvm, tmp_path):
    newer = NOTES | {"columns": NOTES["columns"] | {"size": "int"}}
    Project(tmp_path, newer).merge({LOAD: "1,a,7\n"})
    older = Project(tmp_path, NOTES)
    assert "`size` has left `columns`" in older.failed_checks({FIRST: "I,2,b,8\n"})["columns_declared"]
    assert older.rows() == [(1, "a", 7), (2, "b", 8)]
    assert Project(tmp_path, newer).failed_checks() == {}
    older = Project(tmp_path, NOTES)
    older.merge()
    older.run("dismiss", "products", "--yes")
    assert older.failed_checks() == {}
    assert older.rows() == [(1, "a"), (2, "b")]


@pytest.mark.parametrize("setting", ["synced_at", "soft_delete"])
def test_an_added_column_overwrites_none_of_the_source_s(make_project, setting):
    project = make_project(NOTES | {setting: "extra"})
    project.land({FIRST: "op,id,note,extra\nI,1,a,theirs\n"})
    assert f"`{setting}` names `extra`" in str(sync(project.config).tables["products"].errors)
    project.edit(**{setting: "_extra"})
    project.merge()
    assert project.sql("SELECT extra FROM products") == [("theirs",)]


def test_a_declared_boolean_stands_over_mysql_s_tinyint(make_project):
    project = make_project(DEBEZIUM | {"columns": {"id": "int", "note": "boolean"}})
    place = {"file": "binlog.000001", "pos": 4}
    project.merge({sink_file(0): event("r", {"id": 1, "note": 1}, {"id": INT, "note": {"type": "int16"}}, **place)})
    logged = event("c", {"id": 2, "note": False}, {"id": INT, "note": {"type": "boolean"}}, **place | {"pos": 9})
    assert project.failed_checks({sink_file(1): logged}) == {}
    assert project.rows() == [(1, True), (2, False)]
