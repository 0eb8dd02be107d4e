from lakehouse_tests.support.project import FIRST, LOAD, THREE_ROWS, change


def test_planted_differences_are_found_and_mended_in_one_commit(project):
    project.merge(THREE_ROWS | {FIRST: change("I", 4, 40)})
    project.run("verify")
    project.sql("DELETE FROM products WHERE product_id = 1")
    project.sql("UPDATE products SET product_name = NULL WHERE product_id = 2")
    project.sql("INSERT INTO products VALUES (9, 'Toys', 'Extra', 0, NULL), (NULL, 'Toys', 'No key', 0, NULL)")
    project.sql("INSERT INTO products SELECT * FROM products WHERE product_id = 3")
    kinds = sorted(row["kind"] for row in project.json("verify", status=1))
    assert kinds == ["different", "extra", "extra", "missing", "repeated", "repeated"]
    damaged = project.snapshot()
    project.run("verify", "--repair", "--yes")
    assert project.lake.table("products").current.parent_id == damaged
    assert project.quantities() == {1: 10, 2: 20, 3: 30, 4: 40}
    project.run("verify")


def test_a_table_is_proven_against_a_fresh_export(project):
    project.merge(THREE_ROWS)
    export = project.root / "export"
    export.mkdir()
    (export / LOAD).write_text(change("I", 1, 10) + change("I", 2, 21) + change("I", 5, 50))
    found = project.json("verify", "products", "--against", export, status=1)
    assert sorted(row["kind"] for row in found) == ["different", "extra", "missing"]
    project.run("verify", "products", "--against", export / LOAD, "--repair", "--yes")
    assert project.quantities() == {1: 10, 2: 21, 5: 50}
    (export / FIRST).write_text(change("I", 6, 60) + change("I", 7, "x"))
    assert f"{FIRST}: line 2" in project.run("verify", "products", "--against", export, status=1).output
