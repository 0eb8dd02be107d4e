"""Run a seeded workload while the product follows the database by its URL, and compare every value after each sync."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import lakehouse
from lakehouse_tests.databases.differences import differences
from lakehouse_tests.databases.workload import DROPPED_TABLE, Workload
from lakehouse_tests.support.live import Live

SYNC_CHANCE = 0.25


def follow(database, seed, folder):
    database.reset()
    follower = Follower(Live(folder, database), random.Random(seed))
    with closing(Workload(database, follower, random.Random(seed))) as follower.workload:
        follower.workload.prepare()
        follower.workload.run(needs_schemas=True)
        follower.sync_and_compare()
        rows = list(follower.workload.final_rows())
    follower.project.run("verify", "--offline")
    follower.project.run("verify", *(follower.project.name(table.name) for table in rows))
    follower.project.run("detach", "shop", "--yes")


class Follower:
    """Stands where the workload expects Debezium's connector."""

    def __init__(self, project, rng):
        self.project, self.rng, self.first = project, rng, None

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

    def sync(self):
        result = lakehouse.sync(self.project.config)
        for name, one in (result.tables | result.others).items():
            assert not one.errors, (name, one.errors)
            failed = [
                f
                for f in one.findings
                if not f.passed and not (name.endswith(DROPPED_TABLE) and "dropped" in f.description)
            ]
            assert not failed and not (one.taken and one.taken.quarantined), (name, failed)
            assert not [mend for mend in (one.taken.mends if one.taken else ()) if "in_step" in mend], one.taken

    def sync_and_compare(self):
        self.sync()
        problems = [
            f"{table.name}: {difference}"
            for table in self.workload.final_rows()
            for difference in differences(table, self.project.lake.read(self.project.name(table.name)).toArrow(), False)
        ]
        assert not problems, "\n".join(problems)
