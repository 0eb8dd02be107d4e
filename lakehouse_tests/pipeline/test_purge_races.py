"""A scrub beside a writer that should have been stopped."""

import hmac

import pytest

from lakehouse import sync
from lakehouse.operations import rollback
from lakehouse.operations.privacy import scrub
from lakehouse_tests.support.project import FIRST, LOAD, NOTES
from lakehouse_tests.support.races import before_first
from lakehouse_tests.support.traces import traces

pytestmark = pytest.mark.long


@pytest.mark.parametrize("step", ["_scrub_table", "_scrub_log"])
def test_a_scrub_reaches_what_a_sync_with_the_earlier_settings_wrote(make_project, monkeypatch, step):
    monkeypatch.setenv("MASK_KEY", "a secret")
    columns = {"id": "int", "note": "string", "email": "string", "address": "string"}
    project = make_project({"key": ["id"], "columns": columns, "history": True})
    project.sync({LOAD: "1,public,zSecret,zSecret\n2,zSecret note,,\n"})
    rows = "I,3,zSecret note,,,zSecret phone\nI,4,public,zSecret,zSecret,zSecret\nI,zSecret bad,,,,\n"
    project.land({FIRST: "Op,id,note,email,address,phone\n" + rows})
    earlier = project.config
    project.edit(
        where="note = 'public'",
        exclude_columns=["address"],
        mask={"email": "hash", "phone": "hash"},
        mask_key="${env:MASK_KEY}",
    )
    with before_first(scrub, step, lambda: sync(earlier)):
        project.run("scrub", "products", "--yes")
    hashed = hmac.digest(b"a secret", b"zSecret", "sha256").hex()
    assert project.rows() == [(1, "public", hashed, None), (4, "public", hashed, hashed)]
    assert traces(project) == []
    project.run("verify")


def test_a_scrub_stops_rather_than_undo_another_engine_s_write(make_project):
    project = make_project(NOTES)
    project.merge({LOAD: "1,public\n2,zSecret note\n"})
    project.edit(where="note = 'public'")
    with before_first(scrub, "_scrub_log", lambda: project.sql("INSERT INTO products VALUES (9, 'public')")):
        assert "was changed while the scrub ran" in project.run("scrub", "products", "--yes", status=1).output
    project.run("scrub", "products", "--yes")
    assert project.rows() == [(1, "public"), (9, "public")]
    assert traces(project) == []


def test_a_scrub_stops_rather_than_undo_a_rollback_that_rebuilt_the_table(make_project, monkeypatch):
    monkeypatch.setenv("MASK_KEY", "a secret")
    project = make_project({"key": ["id"], "columns": {"id": "int", "pin": "int"}})
    project.merge({LOAD: "1,1111\n"})
    earlier, loaded = project.table, project.lake.table("products").current
    project.merge({FIRST: "I,2,2222\n"})
    project.edit(mask={"pin": "hash"}, mask_key="${env:MASK_KEY}")
    with before_first(scrub, "_scrub_log", lambda: rollback.restore(project.lake, earlier, loaded)):
        assert "was changed while the scrub ran" in project.run("scrub", "products", "--yes", status=1).output
    assert [key for key, _ in project.rows()] == [1]


def test_a_scrub_sees_another_engine_s_write_behind_a_rebuild(make_project, monkeypatch):
    monkeypatch.setenv("MASK_KEY", "a secret")
    project = make_project({"key": ["id"], "columns": {"id": "int", "pin": "int"}})
    project.merge({LOAD: "1,1111\n"})
    earlier = project.config
    project.edit(mask={"pin": "hash"}, mask_key="${env:MASK_KEY}")

    def rivals():
        project.sql("INSERT INTO products VALUES (9, NULL)")
        sync(earlier)

    with before_first(scrub, "_scrub_log", rivals):
        assert "was changed while the scrub ran" in project.run("scrub", "products", "--yes", status=1).output
    assert [key for key, _ in project.rows()] == [1, 9]


def test_a_scrub_returns_from_iceberg_s_own_rollback(make_project):
    project = make_project(NOTES)
    project.merge({LOAD: "1,public\n2,zSecret note\n"})
    loaded = project.snapshot()
    project.merge({FIRST: "I,3,public\n"})
    project.edit(where="note = 'public'")
    with before_first(
        scrub, "_scrub_log", lambda: project.lake.call("set_current_snapshot", "products", snapshot_id=loaded)
    ):
        project.run("scrub", "products", "--yes")
    assert project.rows() == [(1, "public"), (3, "public")]
    assert traces(project) == []
