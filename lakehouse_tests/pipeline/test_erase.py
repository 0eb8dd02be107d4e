import hmac
import shutil
from unittest import mock

import pytest

from lakehouse.iceberg import purge, writers
from lakehouse.operations.privacy import erase
from lakehouse_tests.support.project import FIRST, LOAD, NOTES, PRODUCTS, SECOND, THIRD, THREE_ROWS, change
from lakehouse_tests.support.races import before_first
from lakehouse_tests.support.traces import traces


@pytest.mark.system
def test_no_file_holds_an_erased_row_s_values_and_a_late_file_does_not_bring_it_back(make_project):
    project = make_project(PRODUCTS | {"history": True, "partition_by": ["category"]})
    project.sync({LOAD: THREE_ROWS[LOAD] + "I,7,Toys,zSecret one,777777777777,2024-06-12 10:00:00\n"})
    project.run("tag", "products", "opening")
    bad = "U,7,Toys,zSecret bad,many,2024-06-12 10:00:01\nU,7,zSecret short\n"
    others = change("U", 1, 11, 1) + change("U", 2, 21, 1) + change("U", 3, "x")
    project.sync({SECOND: "U,7,zSecret shelf,zSecret two,1,2024-06-12 10:00:02\n" + bad + others}, status=3)
    [(data,)] = project.sql("SELECT _file FROM products WHERE product_id = 7")
    folder = project.root / "warehouse/lakehouse/products/data/category=zSecret+shelf"  # as Spark's writer names it
    folder.mkdir()
    shutil.copy(data, folder / "left-by-a-failed-write.parquet")
    assert traces(project)

    plan = project.run("erase", "products", "--key", "7", status=2).output
    assert "tag opening of products" in plan and str(project.path(LOAD)) in plan and "2 quarantined" in plan
    project.run("erase", "products", "--key", "7", "--yes")
    assert traces(project) == []

    project.sync({FIRST: "U,7,Toys,zSecret late,1,2024-06-12 11:00:00\n", THIRD: change("U", 3, 31, 3, "Food")})
    assert traces(project) == []
    assert project.quantities() == {1: 11, 2: 21, 3: 31}
    assert project.rows("inventory_report") == [("Food", 1, 31), ("Toys", 2, 32)]
    assert len(project.quarantine()) == 1
    project.run("verify")


@pytest.mark.system
def test_an_erase_by_merge_reaches_earlier_keys_kept_snapshots_and_reasons_and_is_noticed_if_killed(make_project):
    source = {"extra_columns": {"old_id": "int"}, "previous_key": ["old_id"]}
    properties = {"history.expire.min-snapshots-to-keep": "10", writers.WRITER: "merge"}
    project = make_project(NOTES | {"source": source, "properties": properties, "history": True})
    project.sync({LOAD: "I,1,zSecret first\nI,5,public\n"})
    moves = "U,2,zSecret second,1\nU,7,zSecret third,2\nI,1,another row,\n"
    project.sync({FIRST: moves, SECOND: "I,zSecret,held\n"}, status=3)
    with mock.patch.object(purge, "purge", side_effect=KeyboardInterrupt):
        project.run("erase", "products", "--key", "7", "--yes", status=1)
    assert "was interrupted" in project.failed_checks()["purge_finished"]
    project.run("erase", "products", "--key", "7", "--yes")
    assert traces(project) == []
    assert list(project.failed_checks()) == ["no_held_files"]
    assert project.rows() == [(1, "another row"), (5, "public")]
    assert project.sql("SELECT note FROM products_history ORDER BY id") == [("another row",), ("public",)]

    assert "nothing is stored" in project.run("erase", "products", "--key", "8", "--yes").output
    project.run("erase", "products", "--key", "7", "--undo", "--yes")
    project.merge({THIRD: "I,7,back,\nI,8,new,\n"})
    assert project.rows()[2:] == [(7, "back"), (8, "new")]


@pytest.mark.system
def test_private_values_are_never_stored_and_a_scrub_removes_those_that_were(make_project, monkeypatch):
    monkeypatch.setenv("MASK_KEY", "a secret")
    columns = {"id": "int", "email": "string", "phone": "bigint", "age": "int", "country": "string"}
    project = make_project({"key": ["id"], "columns": columns, "history": True})
    rows = "1,zSecret,777777777777,30,DE\n2,zSecret,1,31,zSecret land\n3,zSecret,1,old,DE\n"
    project.sync({LOAD: rows}, status=3)
    project.edit(
        exclude_columns=["phone"],
        mask={"email": "hash", "age": None},
        where="country = 'DE'",
        mask_key="${env:MASK_KEY}",
    )
    assert "Run `lakehouse scrub products`" in project.sync(status=2).output
    project.run("scrub", "products", "--yes")
    project.sync(
        {FIRST: "I,4,zSecret,777777777777,32,DE\nI,5,zSecret,1,1,zSecret land\nI,zSecret,x,1,1,DE\n"}, status=3
    )
    assert traces(project) == []
    hashed = hmac.digest(b"a secret", b"zSecret", "sha256").hex()
    assert project.rows() == [(1, hashed, None, "DE"), (4, hashed, None, "DE")]
    assert len(project.rows("products_history")) == 2
    project.merge({SECOND: "U,1,zSecret,1,1,FR\n"})
    assert [row[0] for row in project.rows()] == [4]


@pytest.mark.system
def test_soft_deletes_keep_values_and_an_erase_keeps_none_even_of_a_column_that_came_after_it_began(make_project):
    project = make_project(NOTES | {"soft_delete": "_is_gone", "synced_at": "_synced"})
    project.merge({LOAD: "1,a\n2,b\n"})
    project.merge({FIRST: "D,1,\nD,9,\n"})
    query = "SELECT id, note, _is_gone, dense_rank() OVER (ORDER BY _synced) FROM products ORDER BY 1"
    assert project.sql(query) == [(1, "a", True, 2), (2, "b", False, 1)]
    with before_first(erase, "_mark", lambda: project.merge({SECOND: "Op,id,note,phone\nI,1,,zSecret phone\n"})):
        project.run("erase", "products", "--key", "1", "--yes")
    assert "phone" in project.columns() and traces(project) == []
    project.run("verify")
    assert project.sql(query) == [(2, "b", False, 1)]
