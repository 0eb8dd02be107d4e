from datetime import date
from decimal import Decimal

import dagster as dg
import pytest
from pyarrow import parquet

from lakehouse import build_definitions, sync
from lakehouse.derived import reports
from lakehouse.iceberg import writers
from lakehouse_tests.support.project import (
    FIRST,
    FOURTH,
    LOAD,
    NOTES,
    REPORT,
    SECOND,
    THIRD,
    THREE_ROWS,
    Project,
    change,
)
from lakehouse_tests.support.stories import Daemon

NOTED = """
    WITH products AS (SELECT * FROM products WHERE quantity_available > 0)
    SELECT note, sum(products.quantity_available) AS units, avg(quantity_available / 3) AS third
    FROM products JOIN notes n ON n.id = product_id GROUP BY note -- by note
"""
JOINED = {
    "top": {"sql": "SELECT max(note) AS note, sum(units) AS units FROM noted"},
    "noted": {"sql": NOTED},
    "filtered": REPORT | {"group_by": ["upper(category) AS kind"], "where": "product_id IN (SELECT id FROM notes)"},
}


def with_notes(root, **top):
    project = Project(root, **top)
    project.document["tables"]["notes"] = NOTES | {"source": {"path": "landing/notes", "settle_seconds": 0}}
    project.document["reports"] = JOINED
    project.edit()
    return project


def notes(name, text):
    return {f"../notes/{name}": text}


def refreshed(project, *names):
    result = sync(project.config, names)
    assert result.succeeded, result
    return {name for one in (result.tables | result.others).values() for name in one.refreshed_how}


def test_a_report_records_its_snapshot_and_empty_groups_disappear(project):
    project.sync(THREE_ROWS)
    project.sync({FIRST: "D,3,,,,\n"})
    assert project.rows("inventory_report") == [("Toys", 2, 30)]
    assert project.lake.table("inventory_report").current.commit.inputs == {"products": project.snapshot()}


def test_opening_balances_combine_by_weight_and_ignore_nulls(make_project):
    measures = {"n": "count(*)", "mean": "avg(quantity_available)", "most": "max(quantity_available)"}
    balances = [{"category": "Toys", "n": 8, "mean": 5, "most": 7}, {"category": "It's gone", "n": 1, "mean": 2}]
    project = make_project(reports={"inventory_report": REPORT | {"measures": measures, "opening_balances": balances}})
    project.sync(THREE_ROWS | {FIRST: "I,4,Toys,Unknown,,2024-06-12 10:00:00\n"})
    assert sorted(project.rows("inventory_report")) == [
        ("Food", 1, 30, 30),
        ("It's gone", 1, 2, None),
        ("Toys", 11, 7, 20),
    ]


def test_opening_balances_take_the_types_of_their_columns(make_project):
    price = "CAST(quantity_available / 4 AS decimal(9,2))"
    measures = {"n": "count(*)", "total": f"sum({price})", "mean": f"avg({price})", "least": "min(int(product_id))"}
    report = REPORT | {"group_by": ["to_date(last_update_time) AS day"], "measures": measures}
    balances = [{"day": "2024-06-12", "n": 1, "total": "0.1", "mean": "0.1", "least": 0}]
    project = make_project(reports={"plain": report, "opened": report | {"opening_balances": balances}})
    project.sync(THREE_ROWS)
    assert project.columns("opened") == project.columns("plain")
    assert project.rows("opened") == [(date(2024, 6, 12), 4, Decimal("15.10"), Decimal("3.775"), 0)]


def test_a_delta_has_only_the_columns_that_a_report_can_use(tmp_path):
    listed, timed = "SELECT product_name FROM products", "SELECT max(product_id) AS id, now() AS at FROM products"
    given = {"listed": {"sql": listed}, "timed": {"sql": timed}}
    for more, needed in (({}, []), ({"inventory_report": REPORT}, ["category", "quantity_available"])):
        project = Project(tmp_path, reports=given | more)
        assert reports.delta_columns(project.config, "products", project.table.columns) == needed


def test_a_wrong_measure_names_the_report_and_the_table_still_merges(make_project):
    project = make_project(reports={"inventory_report": REPORT | {"measures": {"n": "sum(quantity)"}}})
    assert "Correct the report inventory_report" in project.sync(THREE_ROWS, status=2).output
    assert len(project.rows()) == 3


@pytest.mark.system
def test_a_joined_report_follows_each_input_and_nothing_else(jvm, tmp_path):
    project = with_notes(tmp_path)
    project.land(THREE_ROWS)
    (tmp_path / "landing" / "notes").mkdir()
    assert not refreshed(project, "products")  # they wait for the first sync of notes
    assert "noted: refreshed in full, because it is new" in project.run("sync", "notes").output
    assert project.rows("top") == [(None, None)]

    project.land(notes(LOAD, "I,1,red\nI,3,secret\n"))
    assert refreshed(project, "notes") == set(JOINED)
    assert project.rows("filtered") == [("FOOD", 1, 30), ("TOYS", 1, 10)] and project.rows("top") == [("secret", 40)]
    before = project.snapshot("notes")
    assert project.lake.table("noted").current.commit.inputs == {"notes": before, "products": project.snapshot()}

    project.sql("INSERT INTO notes VALUES (2, 'red')")
    assert "top" in project.json("status", "notes")[0]["behind"]
    assert refreshed(project, "top") == {"top"} and project.rows("top") == [("secret", 60)]
    assert refreshed(project) == {"filtered"}
    project.sql(
        "CALL lake.system.rewrite_data_files(table => 'lakehouse.notes', options => map('rewrite-all', 'true'))"
    )
    assert project.lake.table("notes").current.keeps_rows and not refreshed(project)
    assert reports.check(project.lake, project.config.reports["noted"], recompute=True).description.startswith(
        "It equals"
    )

    project.run("rollback", "notes", "--to", before, "--yes")
    assert project.rows("top") == [("secret", 40)]
    frozen = {"sql": f"SELECT * FROM noted VERSION AS OF {project.snapshot('noted')}"}
    for name, report in {"frozen": frozen, "renamed": {"sql": "SELECT * FROM notes"}}.items():
        project.document["reports"] = project.document["reports"] | {name: report}
    project.edit()
    project.sync()
    del project.document["reports"]["renamed"]
    project.edit()
    assert "frozen" in project.run("erase", "notes", "--key", 3, "--yes", status=1).stderr
    assert project.rows("frozen") == project.rows("renamed") == []
    assert project.rows("top") == [("red", 10)]
    assert [len(project.lake.table(name).snapshots) for name in JOINED] == [1, 1, 1]
    assert project.json("status", "notes")[0]["behind"] == ["notes", "frozen"]  # its log has the erasure
    files = (tmp_path / "warehouse").rglob("*.parquet")
    assert not [file for file in files if "secret" in str(parquet.read_table(file).to_pydict())]


@pytest.mark.system
def test_a_scrub_reaches_a_report_of_a_report(make_project):
    names = {"sql": "SELECT product_name FROM products"}
    longest = {"sql": "SELECT max(product_name) AS name FROM names"}
    project = make_project(reports={"inventory_report": REPORT, "names": names, "longest": longest})
    project.sync(THREE_ROWS)
    assert project.lake.table("inventory_report").current.commit.query == "e545b4202bdf040d"  # as every release has it
    project.edit(exclude_columns=["product_name"])
    assert "Correct the report names" in project.run("scrub", "products", "--yes", status=2).output
    assert project.rows("longest") == [] and len(project.lake.table("longest").snapshots) == 1


def test_a_small_report_is_its_query_and_a_large_one_goes_by_changed_rows(project, monkeypatch):
    project.sync(THREE_ROWS)
    assert "refreshed in full, because its inputs are small" in project.sync({FIRST: change("U", 1, 11, 1)}).output
    assert project.rows("inventory_report") == [("Food", 1, 30), ("Toys", 2, 31)]
    monkeypatch.setattr(reports, "SMALL_INPUT_ROWS", 0)
    assert "because it had no totals" in project.sync({SECOND: change("U", 2, 5, 1, "Food")}).output
    assert "inventory_report: refreshed from " in project.sync({THIRD: change("U", 2, 6, 2, "Food")}).output
    assert project.rows("inventory_report") == [("Food", 2, 36), ("Toys", 1, 11)]

    project.document["reports"] = {"inventory_report": REPORT | {"measures": {"few": "CAST(count(*) AS tinyint)"}}}
    project.edit()
    assert "because its query or its rows were changed" in project.sync().output
    assert "inventory_report: refreshed from " in project.sync({FOURTH: change("D", 1, 0, 3)}).output
    assert project.rows("inventory_report") == [("Food", 2)]
    assert project.columns("inventory_report") == {"category": "string", "few": "int"}


def test_a_report_on_small_inputs_may_have_any_types_and_any_number_of_rows(make_project):
    plain = """
        SELECT tinyint(product_id) AS id, last_update_time AS at, timestamp(last_update_time) AS zoned,
            quantity_available / 3BD AS third, date(NULL) AS never FROM products"""
    queries = {
        "plain": plain,
        "nested": "SELECT map(category, array(product_id)) AS ids FROM products",
        "many": "SELECT id FROM products JOIN range(30000) ON id < quantity_available AND product_id = 1",
        "grouped": "SELECT last_update_time AS at, count(*) AS n FROM products p GROUP BY p.last_update_time",
        "counted": "SELECT count(*) AS n FROM products",
        "qualified": "SELECT max(lakehouse.products.category) AS last, sum(_spec_id) AS spec FROM lakehouse.products",
        "emptied": "SELECT category FROM products WHERE quantity_available = 10",
    }
    project = make_project(reports={name: {"sql": query} for name, query in queries.items()})
    project.sync(THREE_ROWS)
    project.sync({FIRST: change("U", 1, 25_000, 1)})
    for name, query in queries.items():
        assert project.rows(name) == sorted(project.sql(query), key=repr), name
    assert len(project.rows("many")) == 25_000


def test_a_joined_report_goes_by_the_delta_unless_it_has_missed_a_change(jvm, tmp_path, monkeypatch):
    monkeypatch.setattr(reports, "SMALL_INPUT_ROWS", 0)
    project = with_notes(tmp_path)
    query = "SELECT note, sum(quantity_available) AS units FROM products JOIN notes ON id = product_id GROUP BY note"
    project.document["reports"] = {"units": {"sql": query}}
    project.edit()

    def how(files):
        project.land(files)
        return sync(project.config).others["units"].refreshed_how["units"]

    project.sync(THREE_ROWS | notes(LOAD, "I,1,red\nI,2,red\n"))
    both = {FIRST: change("U", 1, 11, 1)} | notes(FIRST, "U,2,blue\n")
    assert how(both) == "from 2 added and 2 removed rows"
    assert project.rows("units") == [("blue", 20), ("red", 11)]
    assert how({SECOND: change("U", 1, 12, 2) + change("D", 2, 0, 2)}) == "from 1 added and 2 removed rows"
    assert project.rows("units") == [("red", 12)]
    project.merge({THIRD: change("I", 2, 5, 3)})
    assert "were not at hand" in how({FOURTH: change("U", 1, 13, 4)})
    assert project.rows("units") == [("blue", 5), ("red", 13)]


def test_a_report_that_is_wrong_or_reads_an_unsound_table_is_caught(jvm, tmp_path):
    project = with_notes(tmp_path)
    project.sync(THREE_ROWS | notes(LOAD, "I,1,red\n"))
    lake, report = project.lake, project.config.reports["noted"]
    stored = lake.table("noted")
    writers.replace(lake, stored, lake.read("noted").replace(10, 11).localCheckpoint(), stored.current.commit)
    assert "differs from its query in 1 row" in reports.check(lake, report, recompute=True).description
    assert not reports.check(lake, report, recompute=False).passed
    assert reports.refresh(lake, report, full=True).how == "in full, because that was asked for"
    project.run("sync", "noted")

    project.sql("INSERT INTO notes VALUES (1, 'twice')")
    assert "keys_unique" in project.run("sync", "notes", status=1).output
    project.land({FIRST: change("U", 1, 11, 1)})
    assert "reads notes, which failed its last check" in project.run("sync", "products", status=1).output
    assert [row[:2] for row in project.rows("noted")] == [("red", 10)]


def test_joined_reports_have_lineage_and_are_in_their_inputs_jobs(tmp_path):
    definitions = build_definitions(with_notes(tmp_path).file)
    dg.Definitions.validate_loadable(definitions)
    spec = next(spec for spec in definitions.resolve_all_asset_specs() if spec.key == dg.AssetKey("noted"))
    assert [dep.asset_key.path[0] for dep in spec.deps] == ["notes", "products"]
    lineage = spec.metadata["dagster/column_lineage"].deps_by_column
    assert {name: [(dep.asset_key.path[0], dep.column_name) for dep in deps] for name, deps in lineage.items()} == {
        "note": [("notes", "note")],
        "units": [("products", "quantity_available")],
        "third": [("products", "quantity_available")],
    }
    for job in ("notes_sync", "products_sync", "lakehouse_reports"):
        assert set(JOINED) <= {node.name for node in definitions.resolve_job_def(job).nodes}


def test_a_report_on_a_table_that_no_database_has_is_an_asset_too(tmp_path):
    targets = {"sql": "SELECT count(*) AS n FROM shop_marts.targets"}
    definitions = build_definitions(Project(tmp_path, databases={"shop": {"path": "dms"}}, reports={"t": targets}).file)
    dg.Definitions.validate_loadable(definitions)
    assert [node.name for node in definitions.resolve_job_def("lakehouse_reports").nodes] == ["t"]


def test_the_sensor_wakes_for_a_stale_joined_report(jvm, tmp_path):
    project = with_notes(tmp_path)
    daemon = Daemon(project, name="lakehouse_reports")
    assert not daemon.tick()
    project.sync(THREE_ROWS | notes(LOAD, "I,1,red\n"))
    assert not daemon.tick()
    project.sql("INSERT INTO notes VALUES (2, 'blue')")
    assert Daemon(project, name="notes").has_seen_all().tick() and not Daemon(project).has_seen_all().tick()
    (request,) = daemon.tick()
    assert not daemon.tick() and "Asking again in 30 s" in daemon.skipped
    run = daemon.run("lakehouse_reports", asset_selection=request.asset_selection)
    assert run.success and project.rows("top") == [("red", 30)]
    shown = run.asset_materializations_for_node("noted")[0].metadata
    assert shown["refreshed"].value.startswith("in full, because") and set(shown["input_snapshot_ids"].value) == {
        "notes",
        "products",
    }
    assert not daemon.tick() and daemon.skipped == "Nothing is new."
    assert daemon.run("lakehouse_audit").success
