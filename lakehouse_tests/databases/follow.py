"""Run a seeded workload while the product follows the database by its URL, and compare every value after each sync."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import lakehouse
from lakehouse.sources.live import attachment
from lakehouse_tests.databases import migrations
from lakehouse_tests.databases.differences import differences
from lakehouse_tests.databases.workload import Workload
from lakehouse_tests.support.live import Live

SYNC_CHANCE = 0.25


def follow(database, seed, folder):
    database.reset()
    project = Live(folder, database)
    run(Follower(project, random.Random(seed), migrations.Migrations(database, seed)), seed)
    project.run("verify", "--offline")
    project.run("detach", "shop", "--yes")


def run(follower, seed):
    project, migrated, database = follower.project, follower.migrated, follower.project.database
    project.source(*(statement for statements in migrated.first for statement in statements))
    with closing(Workload(database, follower, random.Random(seed))) as follower.workload, migrated.written_to():
        follower.workload.prepare()
        follower.workload.run(needs_schemas=True, more=[partial(follower.migrate, one) for one in migrated.own])
        follower.finish()


class Follower:
    """Stands where the workload expects Debezium's connector."""

    def __init__(self, project, rng, migrated):
        self.project, self.rng, self.migrated, self.first = project, rng, migrated, None

    @contextmanager
    def running(self):
        """The first sync runs beside the workload's open transactions."""
        with ThreadPoolExecutor(1) as pool:
            self.first = self.first or pool.submit(self.sync)
            yield

    def has_sent(self, _):
        waits_for_a_lock = self.project.database.schema != "public" and any(
            "metadata lock" in (row[6] or "") for row in self.project.source("SHOW PROCESSLIST")
        )
        return self.first.done() or waits_for_a_lock

    def stop_committing_offsets(self):
        pass

    def wait_for(self, _):
        """Most migrations so come with changes from before and after them."""
        self.first.result()
        if self.rng.random() < SYNC_CHANCE:
            self.sync_and_compare()

    def migrate(self, statements):
        self.first.result()
        for statement in statements:
            self.project.source(statement)
            if self.rng.random() < SYNC_CHANCE:
                self.sync()

    def finish(self):
        self.sync_and_compare()
        self.project.run("verify", *map(self.project.name, self.present()))

    def present(self):
        server = attachment.server_of(self.project.lake, self.project.lake.config.databases["shop"])
        with server.session():
            return [name.partition(".")[2] for name in server.outlines()]

    def sync(self):
        result, present = lakehouse.sync(self.project.config), list(map(self.project.name, self.present()))
        for name, one in (result.tables | result.others).items():
            assert not one.errors, (name, one.errors)
            failed = [f for f in one.findings if not f.passed and (name in present or "dropped" not in f.description)]
            assert not failed and not (one.taken and one.taken.quarantined), (name, failed)
            doubts = [mend for mend in (one.taken.mends if one.taken else ()) if "in_step" in mend]
            assert not doubts or self.is_doubt_expected(name), (name, doubts)

    def is_doubt_expected(self, name):
        return name.endswith(migrations.CASCADE)

    def sync_and_compare(self):
        with self.migrated.paused():
            self.sync()
            self.compare()

    def compare(self):
        self.project.assert_equal(*(name for name in self.present() if name.startswith(migrations.PREFIX)))
        problems = [
            f"{table.name}: {difference}"
            for table in self.workload.final_rows()
            for difference in differences(table, self.project.lake.read(self.project.name(table.name)).toArrow(), False)
        ]
        assert not problems, "\n".join(problems)
