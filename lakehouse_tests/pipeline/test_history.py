import random

from lakehouse.derived import history
from lakehouse_tests.support.project import FIRST, LOAD, NOTES, SECOND, THIRD, Project

COLUMNS = {"shop": "string", "id": "int", "units": "int", "serial": "int"}
STOCK = {"key": ["shop", "id"], "columns": COLUMNS, "history": True, "source": {"timestamp_column": "at"}}
HEADER = f"op,at,{','.join(COLUMNS)}\n"


def written_by_spark(project):
    """For each snapshot of the history. One that a delta extends needs no Spark, whose commits name its application."""
    return ["app-id" in one.summary for one in project.lake.table("products_history").snapshots.values()]


def test_a_history_that_deltas_extend_equals_one_that_is_built_from_the_log(jvm, tmp_path):
    """The source's clock steps back and repeats, so that new changes cut into versions that have ended."""
    chance, serials, project = random.Random(0), iter(range(1000)), Project(tmp_path, STOCK)
    live = {("a", 1), ("b", 1)}

    def line(key, second):
        op = chance.choice("UUD") if key in live else "I"
        (live.discard if op == "D" else live.add)(key)
        return f"{op},2024-06-12 10:00:{second:02},{key[0]},{key[1]},{chance.randrange(9)},{next(serials)}\n"

    project.sync({LOAD: HEADER + "".join(f"I,2024-06-12 10:00:12,{shop},{n},0,0\n" for shop, n in sorted(live))})
    for batch, count in enumerate((12, 1, 12, 12)):
        keys = [(chance.choice("ab"), chance.randrange(3)) for _ in range(count)]
        lines = [line(key, 5 * batch + chance.randrange(15)) for key in keys]
        project.sync({f"20240612-10{batch:02}00000.csv": HEADER + "".join(lines)})
    assert written_by_spark(project)[-4:] == [False] * 4
    extended = project.rows("products_history")
    project.sql("DROP TABLE products_history")
    project.sync()
    assert extended == project.rows("products_history")


def test_a_slower_run_keeps_the_column_that_a_racing_one_has_added(make_project):
    project = make_project(NOTES | {"history": True})
    project.sync({LOAD: "op,id,note\nI,1,a\n"})
    lake, table, seen = project.lake, project.table, {}
    with lake.remembering(seen):
        lake.table(table.name), lake.table(table.raw_log)
    project.edit(columns=NOTES["columns"] | {"colour": "string"})
    project.sync({FIRST: "op,id,note,colour\nU,1,b,red\n"})
    commits = project.commits()
    with lake.remembering(seen):
        history.refresh(lake, table)
    assert project.commits() == commits
    assert project.sql("SELECT note, colour FROM products_history ORDER BY 1") == [("a", None), ("b", "red")]


def test_deltas_extend_a_history_after_a_reload_and_across_changes_of_key(make_project):
    moving = {"extra_columns": {"old_id": "int"}, "previous_key": ["old_id"]}
    project = make_project(NOTES | {"history": True, "source": moving})
    project.sync({FIRST: "I,1,a,\nI,2,b,\n"})
    project.run("reload", "products", "--yes")
    project.sync({SECOND: "U,3,c,1\nU,2,d,2\n", THIRD: "U,1,e,3\n"})
    assert written_by_spark(project)[-2:] == [True, False]
    shown = "id, note, minute(_cdc_valid_from), minute(_cdc_valid_to)"
    assert project.sql(f"SELECT {shown} FROM products_history ORDER BY note") == [
        (1, "a", 1, 2),
        (2, "b", 1, 2),
        (3, "c", 2, 3),
        (2, "d", 2, None),
        (1, "e", 3, None),
    ]
