"""Erasing a person: many keys, foreign keys, blanked columns, and the search at the end."""

import json
from unittest import mock

import pytest
import yaml

from lakehouse.errors import ConfigError
from lakehouse.iceberg import purge
from lakehouse.operations.privacy.targets import parse_keys
from lakehouse_tests.support.note_events import event, sink_file
from lakehouse_tests.support.project import FIRST, LOAD, NOTES, SECOND, Project
from lakehouse_tests.support.traces import traces

SCHEMA = """
CREATE TABLE public.customers (id int PRIMARY KEY, email text UNIQUE, referred_by int REFERENCES public.customers);
CREATE TABLE public.orders (id int PRIMARY KEY, customer int REFERENCES public.customers, address text, total int);
CREATE TABLE public.items (id int PRIMARY KEY, order_id int REFERENCES public.orders, engraving text);
CREATE TABLE public.visits (email text REFERENCES public.customers (email), page text);
"""
LOADS = {
    "customers": "7,zSecret@example.com,\n8,eight@example.com,7\n",
    "orders": "1,7,zSecret street,10\n2,8,Other street,20\n3,7,zSecret old street,30\n4,7,zSecret lane,40\n5,7,,50\n",
    "items": "1,1,zSecret words\n2,2,other words\n",
    "visits": "zSecret@example.com,/zSecret\neight@example.com,/home\n",
}
# One order is deleted, one loses its link, and one passes to another customer.
ORDER_CHANGES = "D,3,,,\nU,4,,zSecret lane,40\nU,5,8,,50\n"


class Shop(Project):
    def __init__(self, root, loads=LOADS):
        self.root, self.file = root, root / "lakehouse.yaml"
        database = {"path": "landing", "schema": "schema.sql", "defaults": {"source": {"settle_seconds": 0}}}
        reports = {"revenue": {"sql": "SELECT sum(total) AS total FROM shop_public.orders"}}
        self.file.write_text(yaml.safe_dump({"databases": {"shop": database}, "reports": reports}))
        (root / "schema.sql").write_text(SCHEMA)
        self.sync({f"{name}/{LOAD}": rows for name, rows in loads.items()} | {f"orders/{FIRST}": ORDER_CHANGES})

    def path(self, name):
        return self.root / "landing" / "public" / name

    def of(self, table):
        return self.rows(f"shop_public.{table}")

    def erase(self, *options, status=0):
        return self.run("erase", "shop_public.customers", "--key", 7, "--cascade", *options, status=status).output


@pytest.mark.system
def test_a_cascade_erases_what_points_at_the_person_and_is_finished_after_a_kill(jvm, tmp_path):
    shop = Shop(tmp_path)
    plan = shop.erase(status=2)
    assert "In shop_public.orders, this erases 2 rows, 5 logged changes" in plan
    assert "point at another row now: 1 row of shop_public.orders (customer)" in plan
    assert "the link was nulled: 1 row of shop_public.orders (customer)" in plan
    assert "someone else's: shop_public.customers (referred_by)" in plan

    with mock.patch.object(purge, "purge", side_effect=KeyboardInterrupt):
        shop.erase("--yes", status=1)
    assert "An erase or a scrub was interrupted" in shop.sync(status=3).output
    shop.erase("--yes")
    shop.land({f"items/{FIRST}": "U,1,1,zSecret again\n"})
    shop.run("reload", "shop_public.visits", "--yes")
    shop.sync()
    assert traces(shop) == []
    assert shop.of("customers") == [(8, "eight@example.com", 7)]
    assert shop.of("orders") == [(2, 8, "Other street", 20), (5, 8, None, 50)]
    assert (shop.of("items"), shop.of("visits")) == ([(2, 2, "other words")], [("eight@example.com", "/home")])
    assert shop.rows("revenue") == [(70,)]
    shop.run("verify")


@pytest.mark.system
def test_blanked_columns_stay_null_while_revenue_survives(jvm, tmp_path):
    shop = Shop(tmp_path, {name: LOADS[name] for name in ("customers", "orders", "items")})
    assert "cannot be blanked" in shop.erase("--blank", "shop_public.orders.id", status=2)
    said = shop.erase("--blank", "shop_public.orders.address", "--blank", "shop_public.orders.customer", "--yes")
    assert "erased texts, and found none" in said
    assert "shop_public.orders: erased" in said and "shop_public.items: erased" not in said
    assert len(shop.of("items")) == 2  # their orders stay

    late = "U,1,7,zSecret new street,11\nU,1,7,zSecret bad,many\nU,2,8,Other road,20\n"
    shop.sync({f"orders/{SECOND}": late}, status=3)
    expected = [(1, None, None, 11), (2, 8, "Other road", 20), (4, None, None, 40), (5, 8, None, 50)]
    assert (shop.of("orders"), shop.rows("revenue")) == (expected, [(121,)])
    shop.run("reload", "shop_public.orders", "--yes", status=3)
    assert shop.of("orders") == expected
    # The orders no longer say whose they are, but the erase remembers.
    shop.erase("--blank", "shop_public.items.engraving", "--keep", "shop_public.orders", "--yes")
    assert (traces(shop), shop.of("items")) == ([], [(1, 1, None), (2, 2, "other words")])
    shop.run("verify")


@pytest.mark.system
def test_many_keys_go_in_one_pass_and_the_search_finds_a_copy(make_project, tmp_path):
    project = make_project({"key": ["id"], "columns": NOTES["columns"] | {"copy": "string"}, "history": True})
    project.sync({LOAD: "1,zSecret one,\n2,zSecret two,zSecret two\n3,zSecret three,\n4,public,\n"})
    project.edit(columns=NOTES["columns"])  # the table's files keep the values of a dropped column
    project.merge()
    project.run("dismiss", "products", "--yes")
    (tmp_path / "keys.csv").write_text("\ufeffID\r\n2\r\n\r\n")
    erase = ["erase", "products", "--key", 1, "--key", 3, "--key", 9, "--keys-from", tmp_path / "keys.csv", "--yes"]
    said = project.run(*erase, "--blank", "note", status=3).output
    assert "the column `copy` has a value that was in products.note" in said and "zSecret" not in said
    assert "nothing is stored under key number" in said
    project.run(*erase, "--blank", "copy")

    project.run("erase", "products", "--key", 1, "--undo", "--yes")
    project.merge({FIRST: "U,1,welcome back,\nU,3,zSecret,zSecret\nI,9,new,\n"})
    assert project.rows() == [(1, "welcome back"), (2, None), (3, None), (4, "public"), (9, "new")]
    assert traces(project) == []

    with mock.patch("lakehouse.operations.privacy.erase._update"):
        assert "has erased values again" in project.run(*erase, status=1).output
    project.run(*erase)
    assert project.rows() == project.sql("SELECT id, note FROM products_history") == [(4, "public")]


@pytest.mark.system
def test_a_declared_key_of_hashed_columns_is_followed_through_key_changes_and_soft_deletes(make_project, monkeypatch):
    monkeypatch.setenv("MASK_KEY", "a secret")
    secret = {"mask_key": "${env:MASK_KEY}"}
    people = {"key": ["shop", "email"], "columns": {"shop": "int", "email": "string", "name": "string"}}
    project = make_project(people | secret | {"mask": {"email": "hash"}})
    tables, source = project.document["tables"], {"settle_seconds": 0}
    tables["remarks"] = secret | {
        "key": ["id"],
        "columns": NOTES["columns"] | {"shop": "bigint", "author": "string"},
        "mask": {"author": "hash"},
        "soft_delete": "is_gone",
        "foreign_keys": [{"columns": ["shop", "author"], "parent": "products"}],
        "source": source | {"path": "landing/remarks", "format": "debezium"},
    }
    tables["letters"] = NOTES | {"source": source | {"path": "landing/letters"}}
    project.edit()

    def remark(op, key, note, lsn, shop=1):
        return event(op, key, note, lsn, lsn, shop=shop, author="ann@example.com")

    events = remark("c", 10, "zSecret first", 1) + remark("c", 20, "another shop's Ann", 2, shop=2)
    events += remark("d", 10, "zSecret first", 3) + remark("c", 11, "zSecret moved", 3)
    landed = {f"../remarks/{sink_file(0)}": events, f"../letters/{LOAD}": "1,Ann Smith\n"}
    project.sync({LOAD: "1,ann@example.com,Ann Smith\n2,ann@example.com,Ann Jones\n", **landed})
    erase = ["erase", "products", "--key", 1, "--key", "ann@example.com", "--cascade", "--yes"]
    said = project.run(*erase, "--blank", "remarks.note", status=3).output
    assert "letters, 1 file: the column `note` has a value that was in products.name" in said
    query, other = "SELECT id, note, is_gone FROM remarks ORDER BY id", (20, "another shop's Ann", False)
    assert project.sql(query) == [(10, None, True), (11, None, False), other]

    # The row passes to someone else, so a second erase leaves it, and an undo opens it.
    project.sync({f"../remarks/{sink_file(4)}": remark("u", 11, "zSecret late", 4, shop=2)})
    assert "point at another row now: 1 row" in project.run(*erase).output
    assert "remarks: 2 keys no longer erased" in project.run(*erase, "--undo").output
    project.sync({f"../remarks/{sink_file(5)}": remark("u", 11, "open again", 5, shop=2)})
    assert (project.sql(query), traces(project)) == ([(11, "open again", False), other], [])
    project.run("verify")


@pytest.mark.system
def test_erased_rows_without_a_key_stay_away_when_their_file_is_read_again(make_project):
    project = make_project(NOTES)
    project.document["tables"]["visits"] = {
        "key": [],
        "columns": {"who": "int", "page": "string"},
        "foreign_keys": [{"columns": ["who"], "parent": "products"}],
        "source": {"path": "landing/visits", "format": "debezium", "settle_seconds": 0},
    }
    project.edit()
    # Each update has one half that is the person's, and one that is not. The bad row has the file replayed.
    changes = [(None, (1, "zSecret a")), ((1, "zSecret a"), (2, "theirs")), (None, (2, "was"))]
    changes += [((2, "was"), (1, "zSecret b")), (None, (2, "x")), (None, ("bad", "y"))]
    lines = []
    for lsn, rows in enumerate(changes, 1):
        before, after = (dict(zip(("who", "page"), row, strict=True)) if row else None for row in rows)
        source = {"lsn": lsn, "ts_ms": 1718193600000 + lsn}
        lines.append(json.dumps({"op": "u" if before else "c", "before": before, "after": after, "source": source}))
    project.sync({LOAD: "1,a\n2,b\n", "../visits/t+0+0000000000.json": "\n".join(lines) + "\n"}, status=3)
    project.run("erase", "products", "--key", 1, "--cascade", "--yes")
    for command in (["replay", "visits"], ["reload", "visits", "--yes"]):
        project.run(*command, status=3)
        assert (project.rows("visits"), traces(project)) == ([(2, "theirs"), (2, "x")], [])


def test_a_file_of_keys_may_name_its_columns_in_any_order(tmp_path):
    table = Project(tmp_path, {"key": ["shop", "id"], "columns": {"shop": "string", "id": "int"}}).table
    file = tmp_path / "keys.csv"

    def read_keys(table, file):
        return parse_keys(table, file.read_bytes(), str(file))

    file.write_text('id, Shop\n1, "North, East"\n')
    assert read_keys(table, file) == [["North, East", "1"]]
    file.write_text('"name";"shop";"id";\nAnn;North, East;1;\n')
    assert read_keys(table, file) == [["North, East", "1"]]
    for content in ("North,1\nSouth;2\n", "To erase,\nshop,id\nNorth,1\n"):
        file.write_text(content)
        with pytest.raises(ConfigError, match=r"keys.csv, line 2: the key of products is \(shop, id\)"):
            read_keys(table, file)
    file.write_text("North,1\n", encoding="utf-16")
    with pytest.raises(ConfigError, match="Save it as CSV in UTF-8"):
        read_keys(table, file)
