import shutil

import fastavro
from pyarrow import parquet

from lakehouse_tests.support.project import FIRST, LOAD, PRODUCTS, SECOND, THIRD, THREE_ROWS, change


def everything_stored(project):
    """Every path in the warehouse, and every file decoded."""
    for path in (project.root / "warehouse").rglob("*"):
        yield str(path.relative_to(project.root))
        if path.suffix == ".parquet":
            yield str(parquet.ParquetFile(path).read().to_pylist())
        elif path.suffix == ".avro":
            with path.open("rb") as file:
                yield str(list(fastavro.reader(file)))
        elif path.is_file():
            yield path.read_bytes().decode("latin-1")


def traces(project):
    return [text[:200] for text in everything_stored(project) if "zSecret" in text or "777777777777" in text]


def test_no_file_holds_an_erased_row_s_values_and_a_late_file_does_not_bring_it_back(make_project):
    project = make_project(PRODUCTS | {"history": True, "partition_by": ["category"]})
    project.sync({LOAD: THREE_ROWS[LOAD] + "I,7,Toys,zSecret one,777777777777,2024-06-12 10:00:00\n"})
    project.run("tag", "products", "opening")
    bad = "U,7,Toys,zSecret bad,many,2024-06-12 10:00:01\nU,7,zSecret short\n"
    others = change("U", 1, 11, 1) + change("U", 2, 21, 1) + change("U", 3, "x")
    project.sync({SECOND: "U,7,zSecret shelf,zSecret two,1,2024-06-12 10:00:02\n" + bad + others}, status=3)
    data = next(project.root.glob("warehouse/lakehouse/products/data/*zSecret*/*.parquet"))
    shutil.copy(data, data.with_name("left-by-a-failed-write.parquet"))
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
