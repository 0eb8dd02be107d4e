"""Land files out of order, kill things, and keep looking."""

import json
import multiprocessing
import random
import sqlite3
import time
from collections import Counter
from contextlib import closing, suppress
from pathlib import Path

import psutil

from lakehouse.errors import LakehouseError
from lakehouse.iceberg.spark import server
from lakehouse_tests.soak import reader, workers
from lakehouse_tests.support.environment import until
from lakehouse_tests.support.project import PRODUCTS, Project
from lakehouse_tests.support.source import Source

ROLES = [workers.sync, workers.sync, workers.sync, workers.maintain]
PRELOADED = [
    "lakehouse_tests.soak.workers",
    "pyspark.sql.connect.session",
    "pyiceberg.catalog.sql",
    "pyiceberg.io.pyarrow",
]
KILLS_PER_JVM_KILL = 60
MAX_SECONDS = 1800


class Soak:
    def __init__(self, root: Path, seed: int, without: str | None = None):
        quick = {"attempts": 20, "first_wait_seconds": 0.05, "max_wait_seconds": 0.5}
        spark = {"master": "local[4]", "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1"}
        table = PRODUCTS | {"partition_by": ["category"]}
        self.project = Project(root, table, spark=spark, retry={"merge": quick, "maintenance": quick})
        self.root, self.without, self.chance = root, without, random.Random(seed)
        self.source, self.waiting = Source(seed, keys=40), []
        self.source.with_bad_row = []
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(PRELOADED)
        self.processes = [None] * len(ROLES)
        (root / "events").touch()

    def events(self) -> Counter:
        return Counter((self.root / "events").read_text().splitlines())

    def count(self, prefix: str) -> int:
        return sum(count for event, count in self.events().items() if event.startswith(prefix))

    def run(self, kills: int, conflicts: int) -> Counter:
        config, deadline = self.project.config, time.time() + MAX_SECONDS
        self.waiting += self.source.files
        with server.kept_warm(config):
            try:
                while self.count("kill") < kills or self.count("conflict: iceberg") < conflicts:
                    assert time.time() < deadline, "the run did not reach its kills and conflicts"
                    self.step()
            finally:
                for process in filter(None, self.processes):
                    process.kill()
            self.land(len(self.waiting))
            until(lambda: server.address(config))
            workers.remove_protection(self.without)
            for _ in range(2):  # a killed client's last statement may still be running on the server
                workers.sync(self.project.lake, self.chance)
            reader.check_end(self.project.lake, self.source)
        until(lambda: not any(child.name() == "java" for child in psutil.Process().children(recursive=True)))
        return self.events() + Counter(
            {"files": len(self.source.files), "changes": sum(map(len, self.source.changes.values()))}
        )

    def step(self):
        until(lambda: server.address(self.project.config))
        for slot, process in enumerate(self.processes):
            if not (process and process.is_alive()):
                arguments = (self.root, ROLES[slot], self.chance.getrandbits(32), self.without)
                self.processes[slot] = self.context.Process(target=workers.work, args=arguments)
                self.processes[slot].start()
        if self.chance.random() < 0.5:
            self.write_file()
            self.land(self.chance.randint(0, 2))
        roll = self.chance.random()
        if self.count("kill") > KILLS_PER_JVM_KILL * (self.count("kill: the JVM") + 1):
            self.kill_jvm()
        elif roll < 0.05:
            self.chance.choice(self.processes).kill()
            workers.note(self.root, "kill: at a random moment")
        elif roll < 0.07:
            self.lock_catalog()
        with suppress(FileNotFoundError, LakehouseError):  # the snapshot expired as we read it
            if reader.check_moment(self.project.lake, self.source):
                workers.note(self.root, "read")
        time.sleep(0.5)

    def write_file(self):
        name = self.source.write_file()
        if self.chance.random() < 0.1:
            self.source.files[name] += "U,not a key,,,,\n"
            self.source.with_bad_row.append(name)
        self.waiting.append(name)

    def land(self, count: int):
        for _ in range(min(count, len(self.waiting))):
            name = self.waiting.pop(self.chance.randrange(len(self.waiting)))
            self.project.land({f"{name}.tmp": self.source.files[name]})
            self.project.path(f"{name}.tmp").rename(self.project.path(name))

    def kill_jvm(self):
        pid = json.loads((self.root / ".lakehouse/spark-server.json").read_text())["pid"]
        for child in psutil.Process(pid).children(recursive=True):
            child.kill()
        workers.note(self.root, "kill: the JVM")
        time.sleep(1)

    def lock_catalog(self):
        with closing(sqlite3.connect(self.root / "warehouse/catalog.db", timeout=60)) as catalog:
            catalog.execute("BEGIN IMMEDIATE")
            time.sleep(self.chance.uniform(0.3, 2))
        workers.note(self.root, "fault: locked catalog")
