"""PostgreSQL from its URL, beside the server's own tools. The server shares the cores."""

import os
import statistics
import subprocess
import time
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import closing, contextmanager
from datetime import UTC

import yaml
from pyarrow import csv

from benchmarks.bench import Bench
from benchmarks.results import OURS, Sample, Target
from benchmarks.systems import WITHOUT_REPORT
from benchmarks.worker import Project, Worker, require_rows
from lakehouse import load_config
from lakehouse.iceberg.lake import Lake
from lakehouse_tests.databases.postgres import Postgres
from lakehouse_tests.databases.servers import POSTGRES_PASSWORD
from lakehouse_tests.support.environment import LAKEHOUSE, running, until

SERVER, TABLE = "the server's tool", "shop_public.products"
LOAD, BACKLOG, LATENCY = "the load from a URL", "a backlog of changes", "`stream` under pgbench: from commit to report"
PROOF = "`verify` of the loaded table"
TARGETS = [
    Target("The load, against psql's COPY to a file", "at most", 3, LOAD, (LOAD, SERVER)),
    Target("The proof, against the load", "at most", 1, PROOF, LOAD),
    Target("The backlog, against pg_recvlogical", "at most", 2, BACKLOG, (BACKLOG, SERVER)),
    Target(LATENCY, "at most", 3, LATENCY),
]
ROW = "g, 'Category ' || g % 8, 'Item ' || g, g % 1000, g % 9999 / 100.0, timestamp '2024-01-01' + g * interval '1 s'"
WARM_UP_SECONDS, TIMED_SECONDS = 30, 30


def load_and_backlog(bench: Bench) -> Iterator[Sample]:
    with _server() as (session, url), Worker(OURS) as worker:
        for rows in (bench.options.rows // 20, bench.options.rows):  # the first warms the JVM
            session.run("DROP TABLE IF EXISTS products")
            session.run(
                "CREATE TABLE products (id bigint, category text, name text, quantity int, price numeric(8,2), "
                f"updated timestamp); INSERT INTO products SELECT {ROW} FROM generate_series(1, {rows}) g; "
                "ALTER TABLE products ADD PRIMARY KEY (id)"
            )
            session.run("VACUUM products")
            project = Project(worker, _project(bench.folder / str(rows)), WITHOUT_REPORT)
            copy = ["psql", url, "-c", "COPY products TO STDOUT (FORMAT csv, HEADER)", "-o", bench.folder / "rows.csv"]
            samples = [Sample(LOAD, _seconds(copy), system=SERVER), Sample(LOAD, project.seconds("sync"))]
            samples.append(Sample(PROOF, project.seconds("command", "verify")))
            (publication,), end = session.run("SELECT slot_name FROM pg_replication_slots")[0], rows
            session.run("SELECT pg_create_logical_replication_slot('peer', 'pgoutput')")
            for number in range(bench.repeats(2)):
                end = _change(session, rows, end, number)
                drain = ["pg_recvlogical", "-d", url, "-S", "peer", "--start", "-f", bench.folder / "changes"]
                drain += ["-E", session.run("SELECT pg_current_wal_lsn()")[0][0], "-o", "proto_version=1"]
                samples.append(
                    Sample(BACKLOG, _seconds([*drain, "-o", f"publication_names={publication}"]), system=SERVER)
                )
                start = time.time()
                samples.append(Sample(f"{BACKLOG}, with upkeep", project.seconds("sync")))
                samples.append(Sample(BACKLOG, project.call("last_change", TABLE)[1] - start))
            project.call("command", "detach", "shop", "--yes")
            session.run("SELECT pg_drop_replication_slot('peer')")
        _seconds(copy)
        schema = Lake(load_config(project.folder)).table(TABLE).columns
        require_rows([project], TABLE, csv.read_csv(copy[-1], convert_options=csv.ConvertOptions(column_types=schema)))
        yield from samples


def latency(bench: Bench) -> Iterator[Sample]:
    with _server() as (session, url):
        subprocess.run(["pgbench", "--initialize", "--scale=10", url], check=True, capture_output=True)
        session.run("ALTER TABLE pgbench_history REPLICA IDENTITY FULL")  # as `init` advises
        report = {"sql": "SELECT count(*) AS transfers, sum(delta) AS total FROM shop_public.pgbench_history"}
        folder = _project(bench.folder / "project", reports={"transfers": report})
        with running([*LAKEHOUSE, "stream", "--trigger", "0.25"], cwd=folder):
            lake = Lake(load_config(folder))
            until(lambda: (stored := lake.find("transfers")) and stored.current)
            seconds = WARM_UP_SECONDS + TIMED_SECONDS
            subprocess.run(["pgbench", "-n", "-c2", "-R200", f"-T{seconds}", url], check=True, capture_output=True)
            times = [at.replace(tzinfo=UTC) for (at,) in session.run("SELECT mtime FROM pgbench_history ORDER BY 1")]
            totals = dict(
                zip(
                    ("transfers", "total"),
                    session.run("SELECT count(*), sum(delta) FROM pgbench_history")[0],
                    strict=True,
                )
            )
            until(lambda: lake.table("transfers").iceberg.scan().to_arrow().to_pylist() == [totals])
        stored = lake.table("transfers")
        shown = sorted(
            (stored.iceberg.scan(snapshot_id=one.id).to_arrow()["transfers"][0].as_py(), one.committed_at)
            for one in stored.lineage()
        )
        waits = [(shown[bisect_left(shown, (count,))][1] - at).total_seconds() for count, at in enumerate(times, 1)]
        yield Sample(LATENCY, statistics.median(waits[-200 * TIMED_SECONDS :]))


@contextmanager
def _server():
    with Postgres.server() as port:
        database = Postgres(port)
        database.reset()
        os.environ |= {"SHOP_URL": database.url, "PGPASSWORD": POSTGRES_PASSWORD}
        with closing(database.connect()) as session:
            yield session, f"postgresql://lake@127.0.0.1:{port}/store"


def _project(folder, **top):
    folder.mkdir()
    (folder / "lakehouse.yaml").write_text(yaml.safe_dump({"databases": {"shop": {"url": "${env:SHOP_URL}"}}, **top}))
    return folder


def _change(session, rows: int, end: int, number: int) -> int:
    """Change a twentieth as many rows, all over the table, in transactions of 1,000. Returns the greatest key."""
    for first in range(0, rows, 20_000):
        keys = f"SELECT generate_series({first + 2 * number + 1}, {first + 20_000}, %s)"
        session.run(
            f"UPDATE products SET quantity = quantity + 1 WHERE id = ANY (ARRAY({keys % 25})); "
            f"DELETE FROM products WHERE id = ANY (ARRAY(SELECT 1 + k FROM ({keys % 200}) AS keys(k))); "
            f"INSERT INTO products SELECT {ROW} FROM generate_series({end + 1}, {(end := end + 100)}) g"
        )
    return end


def _seconds(command) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start
