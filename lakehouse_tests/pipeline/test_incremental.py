import random
from collections import Counter
from decimal import Decimal

import pyarrow as pa
import pytest

from lakehouse.derived import feed, grouped_query, incremental, totals
from lakehouse.derived.grouped_query import NotIncrementalError
from lakehouse.iceberg import ddl, sql
from lakehouse.model.delta import Delta
from lakehouse.operations.rollback import roll_back

COLUMNS = {
    "id": "int",
    "kind": "string",
    "at": "timestamp",
    "units": "int",
    "price": "decimal(9,2)",
    "wide": "decimal(20,4)",
    "huge": "decimal(38,6)",
    "ratio": "double",
}
SALES = {"key": ["id"], "columns": COLUMNS, "partition_by": ["bucket(2, id)"]}
BY_DELTA = {
    "monthly": """
        SELECT date_trunc('month', at) AS month, kind, count(*) AS n, count(units) AS known, sum(units) AS units,
            avg(units) AS mean_units, sum(price * units) AS revenue, avg(price) AS mean_price, avg(wide) AS mean_wide,
            sum(huge) AS huge, round(sum(price) FILTER (WHERE at IS NOT NULL) / count(*), 1) AS share
        FROM products WHERE id % 7 != 0L AND (at IS NULL OR at > DATE '2024-02-01' - INTERVAL 1 DAY)
        GROUP BY month, 2""",
    "busy": "SELECT upper(p.kind) AS k, count_if(units > 0) AS n FROM products p GROUP BY ALL HAVING sum(units) > 0",
    "overall": "SELECT count(*) AS n, sum(price) AS total, avg(price) AS mean FROM products WHERE kind = 'rare'",
    "counted": "SELECT count(*) AS n FROM products",
    "joined": """
        SELECT label, sum(price * rate) AS total FROM products LEFT JOIN kinds k ON k.name = kind GROUP BY label""",
}
BY_GROUP = {
    "extremes": """
        SELECT id % 20 AS part, kind, max(at) AS latest, count(DISTINCT units) AS sizes, sum(ratio) AS ratios
        FROM products GROUP BY id % 20, kind""",
}


def line(op, key, chance):
    def sometimes(value):
        return "" if chance.random() < 0.3 else value

    def decimal(digits, scale):
        return Decimal(f"{chance.randrange(-(10**digits) + 1, 10**digits)}e-{scale}")

    kind = chance.choice(["a", "A", "b", "it's", "", "rare"])
    at = sometimes(f"2024-0{chance.randint(1, 3)}-10 02:30:00")
    numbers = [chance.randint(-2, 3), decimal(9, 2), decimal(20, 4), decimal(36, 6), chance.randint(0, 99) / 4]
    return ",".join(map(str, [op, key, kind, at, *map(sometimes, numbers)])) + "\n"


def without(rows, others):
    """Spark's EXCEPT ALL, but that it tells -0.0 from 0.0."""
    spare, places = Counter(map(repr, others.to_pylist())), []
    for place, row in enumerate(map(repr, rows.to_pylist())):
        spare[row] -= 1
        if spare[row] < 0:
            places.append(place)
    return rows.take(pa.array(places, pa.int64()))


class Reports:
    """Refreshes queries as a sync does, and compares each result with Spark's own."""

    def __init__(self, lake, queries):
        self.lake, self.queries, self.before, self.deltas = lake, queries, {}, {}
        for name, query in queries.items():
            lake.spark.sql(f"CREATE TABLE {name} USING iceberg AS SELECT * FROM ({query}) WHERE false")

    def delta(self, table, before, after):
        """What a writer would have had in hand, whoever made the change."""
        if (before, after) not in self.deltas:
            earlier, later = (self.lake.read(table, one).where(str(bool(one))).toArrow() for one in (before, after))
            self.deltas[before, after] = Delta(before, after, without(earlier, later), without(later, earlier))
        return self.deltas[before, after]

    def refresh(self, name):
        query, stored = self.queries[name], self.lake.table(name)
        after = {table: self.lake.table(table).current_id for table in ("products", "kinds") if table in query}
        before = self.before.get(name, after)
        deltas = {one: self.delta(one, before[one], after[one]) for one in after if before[one] != after[one]}
        found = incremental.refreshed_rows(self.lake, query, stored, before, after, deltas)
        self.before[name] = after
        assert not isinstance(found, str), (name, found)
        found.save_totals(stored)
        full = self.lake.spark.sql(query).toArrow()
        assert found.rows.schema.types == full.schema.types
        assert sorted(found.rows.to_pylist(), key=repr) == sorted(full.to_pylist(), key=repr), (name, found.how)
        return found


def rows_at(lake, snapshot):
    return Counter(map(tuple, lake.read("products", snapshot).collect()))


def check_feed(lake, before, after):
    earlier, later = rows_at(lake, before), rows_at(lake, after)
    found = feed.changes(lake, lake.table("products"), ["id"], before, after).collect()
    went = Counter(tuple(row)[:-1] for row in found if row[-1] in ("delete", "update_preimage"))
    came = Counter(tuple(row)[:-1] for row in found if row[-1] in ("insert", "update_postimage"))
    assert (went, came) == (earlier - later, later - earlier)
    in_both = {row[0] for row in earlier} & {row[0] for row in later}
    assert all(row[-1].startswith("update") == (row.id in in_both) for row in found)


@pytest.mark.system
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 6))])
def test_incremental_equals_full_and_the_feed_leads_from_one_snapshot_to_another(make_project, seed):
    chance, project = random.Random(seed), make_project(SALES)
    lake, header = project.lake, f"op,{','.join(COLUMNS)}\n"
    project.merge({"LOAD00000001.csv": header + "".join(line("I", key, chance) for key in range(60))})
    lake.spark.sql("CREATE TABLE kinds USING iceberg AS FROM VALUES ('a', 'x', 2), ('a', 'y', 3) k(name, label, rate)")
    reports, seen = Reports(lake, BY_DELTA | BY_GROUP), [project.snapshot()]
    assert all(reports.refresh(name).how.startswith("in full") for name in reports.queries)

    def change(count):
        lines = [line(chance.choice("UUUID"), chance.randrange(70), chance) for _ in range(count)]
        project.merge({f"20240612-10{len(seen):02}{chance.randrange(10**5):05}.csv": header + "".join(lines)})

    def compact():
        change(2)
        lake.call("rewrite_data_files", "products", options="map('rewrite-all', 'true')").collect()
        change(2)

    steps = [
        lambda: change(12),
        compact,
        lambda: roll_back(lake, [project.table], chance.choice(seen[:-1] or seen)),
        lambda: lake.spark.sql("DELETE FROM products WHERE kind = 'rare'"),
    ]
    hows = []
    for step in [steps[0], *chance.sample(steps[1:] if seed == 0 else steps * 3, 3 if seed == 0 else 12)]:
        step()
        seen.append(project.snapshot())
        for name in BY_DELTA:
            assert reports.refresh(name).how.startswith("from "), name
        hows += [reports.refresh(name).how for name in BY_GROUP]
        check_feed(lake, chance.choice(seen[:-1]), seen[-1])
    assert any(how.startswith("by recomputing") for how in hows), hows
    check_feed(lake, seen[-1], seen[0])


@pytest.mark.system
def test_averages_round_as_sparks_do_and_totals_that_cannot_be_trusted_are_not_used(project):
    lake = project.lake
    lake.spark.sql(f"CREATE NAMESPACE {lake.config.namespace}")
    # Groups of 32 and 160 rows put many averages exactly halfway between two results.
    values = (
        "SELECT int(IF(id < 6400, id % 200, 200 + id % 40)) AS g, CAST(hash(id) / 1000 AS decimal(11,2)) AS narrow, "
        "CAST(xxhash64(id) / 7 AS decimal(25,4)) AS wide, bigint(hash(id)) AS whole FROM range({})"
    )
    lake.spark.sql(f"CREATE TABLE products USING iceberg AS {values.format(6000)}")
    query = "SELECT g, avg(narrow) AS a, avg(wide) AS b, avg(whole) AS c FROM products GROUP BY g"
    reports = Reports(lake, {"means": query})
    assert reports.refresh("means").how.startswith("in full")
    lake.spark.sql(f"INSERT INTO products {values.format('6000, 12800')}")
    assert reports.refresh("means").how == "from 6,800 added and 0 removed rows"

    reports.before["means"] = {"products": None}
    assert "other snapshots" in reports.refresh("means").how
    file = next(project.root.glob(f"**/means/{totals.FILE}"))
    content = file.read_bytes()
    file.write_bytes(content[:5000] + bytes([content[5000] ^ 1]) + content[5001:])
    assert "no totals" in reports.refresh("means").how

    lake.spark.sql(f"INSERT INTO products VALUES (-1, 0, 0, {2**53}), (-1, 0, 0, 1)")
    assert "too large" in reports.refresh("means").how
    lake.spark.sql(f"DELETE FROM products WHERE whole = {2**53}")
    assert reports.refresh("means").how.startswith("by recomputing")


@pytest.mark.system
def test_joins_follow_changes_to_any_of_their_sides(project):
    lake, run = project.lake, project.sql
    run(f"CREATE NAMESPACE {lake.config.namespace}")
    rows = "SELECT id, id % 5 AS kind, id % 7 AS units, double(id % 2) AS zero, array(id) AS tags FROM range({})"
    # In tables of ours, the rows that a change is joined to are looked up. Spark reads those of `thrice`.
    modes = {f"write.{command}.mode": "merge-on-read" for command in ("merge", "update", "delete")}
    ours = f"USING iceberg TBLPROPERTIES ({sql.properties(ddl.standard_properties(lake, 'table') | modes)})"
    run(f"CREATE TABLE products {ours} AS {rows.format(40)}")
    run(f"CREATE TABLE kinds (name bigint, label string, rate int, note string) {ours}")
    run("INSERT INTO kinds VALUES (0, 'x', 2, ''), (0, 'x', 2, ''), (1, 'y', 3, ''), (2, NULL, NULL, '')")
    measures = "count(*) AS n, sum(units * rate) AS total, avg(rate) AS mean"
    queries = {
        "inner_join": f"SELECT label, {measures} FROM products JOIN kinds ON name = kind GROUP BY label",
        "left_join": f"SELECT label, {measures} FROM products LEFT JOIN kinds ON name = kind GROUP BY label",
        "thrice": """
            SELECT label, sum(a.units * b.tags[0]) AS total
            FROM products a JOIN kinds ON name = a.kind JOIN products b ON b.kind = a.units GROUP BY label""",
        "signs": "SELECT string(zero) AS sign, count(*) AS n FROM products GROUP BY 1",
        "most": "SELECT label, max(units) AS most FROM products JOIN kinds ON name = kind GROUP BY label",
    }
    reports = Reports(lake, queries)

    def in_full(*statements):
        for statement in statements:
            run(statement)
        return {name for name in queries if reports.refresh(name).how.startswith("in full")}

    assert in_full() == set(queries)
    assert not in_full("UPDATE kinds SET note = 'read by no query'")
    assert in_full(
        "UPDATE products SET kind = kind + 1, units = 3, zero = -zero WHERE id % 3 = 0",
        f"INSERT INTO products {rows.format('40, 50')}",
        "DELETE FROM products WHERE id IN (1, 5, 7)",
        "UPDATE kinds SET label = 'z', rate = 5 WHERE name = 0",
        "DELETE FROM kinds WHERE name = 1",
        "INSERT INTO kinds VALUES (4, 'x', 7, ''), (5, 'new', 1, '')",
    ) == {"left_join", "most"}
    assert in_full("DELETE FROM products WHERE kind = 5") <= {"most"}


@pytest.mark.parametrize(
    ("source", "links"),
    [
        ("a JOIN b ON (A.Id = b.units AND a.kind != b.kind)", {"a.id b.units", "b.units a.id"}),
        ("a, b WHERE a.id = b.id AND a.units > 0", {"a.id b.id", "b.id a.id"}),
        ("a LEFT JOIN b USING (id)", {"a.id b.id"}),
        ("a CROSS JOIN b LEFT JOIN c ON a.id = b.id AND c.id = b.units", {"b.units c.id"}),
        ("a JOIN b ON a.id = b.id OR a.units = b.units", set()),
        ("a JOIN b ON NOT a.id = b.id AND a.id <=> b.id AND a.id = b.id + 1 AND a.kind.x = b.kind", set()),
    ],
)
def test_rows_are_looked_up_only_by_an_equality_that_they_must_meet(source, links):
    found = grouped_query.parse(f"SELECT count(*) FROM {source}", lambda name: (name, COLUMNS)).links
    assert {"{}.{} {}.{}".format(*link) for link in found} == links


@pytest.mark.parametrize(
    ("query", "reason"),
    [
        ("SELECT kind, count(*) FROM t WHERE at > current_date GROUP BY 1", "changes by itself"),
        ("SELECT count(*) FROM t WHERE at > current_timestamp", "changes by itself"),
        ("SELECT count(*) FROM t WHERE at > DATE 'today'", "changes by itself"),
        ("SELECT count(*) FROM t WHERE at > now()", "calls now"),
        ("SELECT count(*) FROM t WHERE rand() < 0.5", "calls rand"),
        ("SELECT sum(my_udf(units)) FROM t", "calls my_udf"),
        ("SELECT sum(`my udf`(units)) FROM t", "calls my udf"),
        ("SELECT sum(`1udf`(units)) FROM t", "calls 1udf"),
        ("SELECT sum(mine.abs(units)) FROM t", "calls"),
        ("SELECT kind, first(units) FROM t GROUP BY 1", "calls first"),
        ("SELECT kind, sum(count(*)) OVER () FROM t GROUP BY 1", "window"),
        ("SELECT kind, count(*) FROM t GROUP BY 1 ORDER BY 2 LIMIT 3", "LIMIT"),
        ("SELECT DISTINCT count(*) FROM t GROUP BY kind", "DISTINCT"),
        ("SELECT kind, count(*) FROM t GROUP BY kind WITH ROLLUP", "grouping sets"),
        ("SELECT count(*) FROM t WHERE id IN (SELECT id FROM u)", "subquery"),
        ("SELECT count(*) FROM t FULL JOIN u USING (id)", "neither inner nor left"),
        ("SELECT count(*) FROM t LEFT ANTI JOIN u USING (id)", "neither inner nor left"),
        ("SELECT count(*) FROM t VERSION AS OF 3", "not a plain table"),
        ("SELECT count(*) FROM t TABLESAMPLE (5 PERCENT)", "TABLESAMPLE"),
        ("SELECT _file, count(*) FROM t GROUP BY 1", "not a column"),
        ("SELECT kind COLLATE UTF8_LCASE, count(*) FROM t GROUP BY 1", "COLLATE"),
        ("SELECT kind, sum(units) AS units FROM t GROUP BY 1 HAVING units > 1", "both a column and a result"),
        ("SELECT count(*) FROM eu.t JOIN us.t USING (id)", "go by one name"),
        ("SELECT 1 FROM t", "neither groups nor aggregates"),
    ],
)
def test_what_is_not_provably_equal_is_recomputed(query, reason):
    with pytest.raises(NotIncrementalError, match=reason):
        grouped_query.parse(query, lambda name: (name, COLUMNS))
