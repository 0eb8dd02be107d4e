from lakehouse_tests.support.project import FIRST, REPORT, THREE_ROWS


def test_a_report_records_its_snapshot_and_empty_groups_disappear(project):
    project.sync(THREE_ROWS)
    project.sync({FIRST: "D,3,,,,\n"})
    assert project.rows("inventory_report") == [("Toys", 2, 30)]
    assert project.lake.table("inventory_report").current.commit.source_snapshot == project.snapshot()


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


def test_a_wrong_measure_names_the_report_and_the_table_still_merges(make_project):
    project = make_project(reports={"inventory_report": REPORT | {"measures": {"n": "sum(quantity)"}}})
    assert "Correct the report inventory_report" in project.sync(THREE_ROWS, status=2).output
    assert len(project.rows()) == 3
