"""Privacy settings on an adopted table, whose own rows never passed through a reader."""

import hmac

import pytest

from lakehouse_tests.support.project import FIRST, NOTES, Project
from lakehouse_tests.support.traces import traces

pytestmark = pytest.mark.long

PEOPLE = {"key": ["id"], "columns": {"id": "int", "email": "string", "phone": "string", "note": "string"}}
OWN_ROWS = "VALUES (1, 'zSecret', 'zSecret', 'public'), (2, NULL, NULL, 'zSecret note') AS own(id, Email, PHONE, note)"
SETTINGS = {"mask": {"email": "hash"}, "exclude_columns": ["phone"], "where": "note = 'public'"}
HASHED = hmac.digest(b"a secret", b"zSecret", "sha256").hex()


@pytest.fixture
def project(make_project, monkeypatch):
    monkeypatch.setenv("MASK_KEY", "a secret")
    project = make_project(PEOPLE | {"mask_key": "${env:MASK_KEY}"})
    project.sql(f"CREATE TABLE products USING iceberg AS SELECT * FROM {OWN_ROWS}")
    return project


@pytest.mark.parametrize("setting", SETTINGS)
def test_adopting_a_table_with_private_rows_fails_a_check_until_it_is_dismissed(project, setting):
    project.edit(**{setting: SETTINGS[setting]})
    assert "may hold private values" in project.sync(status=3).output
    assert "may hold private values" in project.sync({FIRST: "I,3,,,public\n"}, status=3).output
    assert [row[:2] for row in project.rows()] == [(1, "zSecret"), (2, None), (3, None)]
    project.run("dismiss", "products", "--yes")
    project.sync()


def test_a_setting_that_is_added_before_the_first_file_fails_the_check_too(project):
    project.sync()
    project.edit(mask=SETTINGS["mask"])
    assert "may hold private values" in project.sync(status=3).output
    project.run("dismiss", "products", "--yes")
    project.sync()
    assert project.rows()[0][:2] == (1, "zSecret")


@pytest.mark.parametrize("files", [{}, {FIRST: "I,3,,,public\n"}], ids=["empty log", "after a file"])
def test_a_scrub_reaches_the_table_s_own_rows_however_it_spells_its_columns(project, files):
    project.sync(files)
    project.edit(**SETTINGS)
    project.run("scrub", "products", "--yes")
    project.sync()
    assert project.rows() == [(1, HASHED, "public"), *([(3, None, "public")] if files else [])]
    assert traces(project) == []


def test_a_table_that_lacks_the_private_column_is_adopted_without_a_notice(project):
    project.sql("ALTER TABLE products DROP COLUMN PHONE")
    project.edit(exclude_columns=["phone"])
    project.sync({FIRST: "I,3,,private,public\n"})
    assert project.rows()[2:] == [(3, None, "public")]


@pytest.mark.parametrize("settings", [{"schema": "schema.sql"}, {}], ids=["a dump", "a header"])
def test_a_database_s_table_is_adopted_under_its_defaults(jvm, tmp_path, settings):
    (tmp_path / "schema.sql").write_text("CREATE TABLE people (id text PRIMARY KEY, phone text, note text);")
    defaults = {"key": ["id"], "exclude_columns": ["phone"], "source": {"settle_seconds": 0}}
    project = Project(tmp_path, NOTES, databases={"shop": {"path": "shop", "defaults": defaults, **settings}})
    project.sql("CREATE TABLE shop.people USING iceberg AS SELECT '1' AS id, 'zSecret' AS phone, 'old' AS note")
    project.land({f"../../shop/people/{FIRST}": "Op,id,phone,note\nI,2,zSecret,new\n"})
    assert "may hold private values" in project.run("sync", "shop", status=3).output
    project.run("dismiss", "shop.people", "--yes")
    project.run("sync", "shop")
    assert project.rows("shop.people") == [("1", "old"), ("2", "new")]
