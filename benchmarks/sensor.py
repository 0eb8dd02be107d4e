"""Loading the definitions and ticking the sensor, for a large old database and for a small new one.

No Spark runs. The landed files are empty and local, and PyIceberg writes each table, its raw log and a ledger that has
all its files. Loading reads only the tables' names, and an idle tick only the folders, so rows would change neither.
"""

import os
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.results import Sample
from lakehouse_tests.support.shop import Shop
from lakehouse_tests.support.stories import Daemon

FILES_PER_TABLE, FEW_TABLES, FEW_FILES = 2000, 10, 100
IDLE_TICKS = 21
# What a code server does before it can answer, from a cold start.
LOAD = """
import sys
from dagster._core.remote_representation.external_data import RepositorySnap
from lakehouse import build_definitions
repository = build_definitions(sys.argv[1]).get_repository_def()
repository.load_all_definitions()
RepositorySnap.from_def(repository, defer_snapshots=True)
assert len(repository.asset_graph.get_all_asset_keys()) > 4 * int(sys.argv[2])
"""


def measure(bench: Bench) -> Iterator[Sample]:
    """The first sweep starts from no cursor. Its longest tick is reported, and the sum of its ticks."""
    daemons, many_files = {}, bench.options.rows // 10
    for tables, files in ((FEW_TABLES, FEW_FILES), (max(1, many_files // FILES_PER_TABLE), many_files)):
        name = f"{tables} tables, {files:,} files"
        shop = _synced(bench.folder / f"{tables}-{files}", tables, files)
        for _ in range(bench.repeats(3)):
            start = time.perf_counter()
            subprocess.run([sys.executable, "-c", LOAD, shop.file, str(tables)], check=True)
            yield Sample("loading the definitions", time.perf_counter() - start, system=name)
        daemon = daemons[name] = Daemon(shop, name="shop").has_seen_all()
        daemon.definitions.resolve_sensor_def("shop_sensor")
        sweep = [_timed_tick(daemon)]
        while daemon.skipped != "Nothing is new.":
            sweep.append(_timed_tick(daemon))
        sweep.append(_timed_tick(daemon))  # the first look at the series that the last piece found
        yield Sample("the longest tick of a sweep", max(sweep), system=name)
        yield Sample("a whole sweep", sum(sweep), system=name)
    for name, daemon in [*daemons.items()] * IDLE_TICKS:
        yield Sample("an idle tick", _timed_tick(daemon), system=name)


def _synced(root: Path, tables: int, files: int) -> Shop:
    shop = Shop(root)
    for table in range(tables):
        folder = shop.path(f"public/table_{table:03}")
        folder.mkdir(parents=True)
        for name in ["LOAD00000001.csv", *(f"20240601-{number:09}.csv" for number in range(1, files // tables))]:
            os.close(os.open(folder / name, os.O_CREAT))
    shop.pretend_synced()
    return shop


def _timed_tick(daemon: Daemon) -> float:
    start = time.perf_counter()
    assert not daemon.tick()
    return time.perf_counter() - start
