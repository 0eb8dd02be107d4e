"""An erase follows a row through its key changes and no further, and one that arrives later fails a check."""

import pytest

from lakehouse_tests.pipeline.test_debezium_sources import binlog
from lakehouse_tests.support.note_events import DEBEZIUM, PLACEHOLDER, event, sink_file
from lakehouse_tests.support.project import FIRST, LOAD, NOTES, SECOND
from lakehouse_tests.support.traces import traces


def erase(project, *keys, status=0):
    return project.run("erase", "products", *(f"--key={key}" for key in keys), "--yes", status=status).output


def late(project, files=None):
    return project.failed_checks(files).get("purge_finished", "")


@pytest.mark.system
def test_a_key_change_that_lands_after_an_erase_fails_a_check(make_project):
    project = make_project(DEBEZIUM)
    # 1 has become 2, but the delete's Kafka partition lags.
    first = event("c", 1, "zSecret one", 10, 1) + event("c", 5, "public", 20, 2)
    project.merge({sink_file(0): first, sink_file(0, 1): event("c", 2, "zSecret two", 30, 3)})
    erase(project, 2)
    assert f"{sink_file(2)}, line 1" in late(project, {sink_file(2): event("d", 1, "", 30, 3)})
    erase(project, 2)
    assert (traces(project), late(project)) == ([], "")

    project.merge({sink_file(3): event("c", 3, "zSecret three", 40, 4)})
    said = late(project, {sink_file(1, 1): event("d", 2, "", 40, 4)})
    assert f"{sink_file(3)}, line 1" in said and "zSecret" not in said
    erase(project, 3)
    assert (traces(project), late(project), project.rows()) == ([], "", [(5, "public")])


@pytest.mark.system
def test_a_before_image_with_an_erased_key_or_on_one_fails_a_check(make_project):
    project = make_project(NOTES | {"source": {"extra_columns": {"old_id": "int"}, "previous_key": ["old_id"]}})
    project.merge({LOAD: "I,1,zSecret one\nI,5,public\n", "20240612-100130000.csv": "U,2,zSecret two,2\n"})
    erase(project, 2)
    assert f"{FIRST}, line 1" in late(project, {FIRST: "U,2,zSecret two,1\n"})
    erase(project, 2)
    assert (traces(project), late(project)) == ([], "")

    assert f"{SECOND}, line 2" in late(project, {SECOND: "U,6,public,5\nU,3,zSecret three,2\n"})
    erase(project, 3)
    assert (traces(project), late(project), project.rows()) == ([], "", [(6, "public")])


@pytest.mark.system
def test_at_a_shared_position_an_erase_takes_only_the_row_s_own_earlier_key(make_project):
    project = make_project(DEBEZIUM | {"history": True})
    rows = binlog("c", 1, "zSecret one", 100, 1) + binlog("c", 5, "unrelated", 200, 2) + binlog("c", 6, "kept", 300, 3)
    shared = binlog("d", 5, "unrelated", 900, 5) + binlog("d", 1, "zSecret one", 900, 5)
    shared += binlog("c", 2, "zSecret one", 900, 5)
    project.sync({sink_file(0): rows + shared})
    assert f"leaves 1 delete at the position of their inserts, as in {sink_file(0)}, line 4" in erase(project, 2)
    erase(project, 2)
    assert traces(project) == []
    assert project.sql("SELECT id, note FROM products_history ORDER BY id") == [(5, "unrelated"), (6, "kept")]

    update = binlog("u", 2, "zSecret two", 950, 6) + binlog("c", 7, "new", 950, 6)
    assert late(project, {sink_file(6): shared + update}).endswith(f"{sink_file(6)}, line 2.")  # the earlier key's
    erase(project, 2)
    assert (traces(project), late(project)) == ([], "")
    assert late(project, {sink_file(11): binlog("d", 2, "zSecret two", 990, 7) + binlog("c", 8, "other", 990, 7)})
    project.run("dismiss", "products", "--yes")
    assert (late(project), project.rows()) == ("", [(6, "kept"), (7, "new"), (8, "other")])


def test_at_a_shared_position_an_insert_takes_no_value_from_an_unrelated_delete(make_project):
    def of(op, key, note, name, pos):
        return binlog(op, key, note, pos, pos).replace('"note"', f'"name": "{name}", "note"')

    project = make_project(DEBEZIUM | {"columns": NOTES["columns"] | {"name": "string"}})
    rows = of("c", 1, "Ann's", "Ann", 1) + of("c", 5, "Bo's", "Bo", 2)
    moves = of("d", 5, PLACEHOLDER, "Bo", 9) + of("d", 1, PLACEHOLDER, "Ann", 9) + of("c", 2, PLACEHOLDER, "Ann", 9)
    project.merge({sink_file(0): rows + moves})
    assert project.rows() == [(2, "Ann's", "Ann")]
