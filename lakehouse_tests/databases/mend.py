"""Run a seeded workload while the product takes Debezium's files, some of them late, and mends them from the URL."""

import random
from collections import Counter

import lakehouse
from lakehouse.operations import proof
from lakehouse.sources.lookup import Sources
from lakehouse_tests.databases import follow, migrations
from lakehouse_tests.databases.debezium import TOPIC_PREFIX, Connector
from lakehouse_tests.databases.sink import sink_files, write_files
from lakehouse_tests.databases.workload import DROPPED_TABLE
from lakehouse_tests.support.live import Live

LATE_CHANCE, SYNC_CHANCE = 0.3, 0.3


def mend(database, engine, seed, folder, has_defaults=False):
    """If Debezium `has_defaults`, the tables need only be equal after one audit."""
    database.reset()
    (folder / "landing").mkdir(parents=True)
    project = Live(folder, database, path="landing", max_lag_seconds=0, defaults={"source": {"settle_seconds": 0}})
    connector = Connector(engine, folder, database.connector_settings, has_defaults)
    follow.run(Mender(project, seed, connector, has_defaults), seed)


class Mender(follow.Follower):
    """Stands between the workload and the connector, as Kafka and its sink do."""

    def __init__(self, project, seed, connector, has_defaults):
        super().__init__(project, random.Random(seed), migrations.Migrations(project.database, seed))
        self.connector, self.has_defaults, self.partitions = connector, has_defaults, (1, 3, 2)[seed % 3]
        self.is_proved = seed % 5 == 0
        self.sent, self.starts, self.late = 0, Counter(), {}
        self.running, self.wait_for = connector.running, connector.wait_for
        self.stop_committing_offsets = connector.stop_committing_offsets

    def has_sent(self, _):
        """The workload goes on after the whole snapshot, since a truncate within one stops MariaDB's connector."""
        return self.connector.has_sent('"snapshot":"last"')

    def migrate(self, statements):
        """What was migrated before the first sync is left to the audit."""
        self.first = self.first or self.sync_early()
        for statement in statements:
            self.workload.catch_up()  # Debezium stops at a change that does not fit its column as that is now
            self.project.source(statement)
        if self.rng.random() < SYNC_CHANCE:
            self.sync_early()

    def sync_early(self):
        """While files are missing, a check may fail."""
        self.workload.catch_up()
        self.land(LATE_CHANCE)
        result = lakehouse.sync(self.project.config)
        assert not (errors := {name: one.errors for name, one in result.tables.items() if one.errors}), errors
        return True

    def land(self, late_chance):
        events = self.connector.events()[self.sent :]
        self.sent += len(events)
        self.late |= sink_files(events, self.rng, self.partitions, True, self.starts)
        landing = {name: self.late.pop(name) for name in list(self.late) if self.rng.random() >= late_chance}
        dropped = f"{TOPIC_PREFIX}.{self.project.database.schema}.{DROPPED_TABLE}"  # the catalog may never show its key
        write_files(landing, self.project.root / "landing", True, [dropped])

    def finish(self):
        with self.migrated.paused():
            with self.connector.running():
                self.workload.catch_up()
            self.land(0)
            if self.has_defaults:
                lakehouse.sync(self.project.config)
                assert not [one.errors for one in proof.audit(Sources(self.project.lake), []) if one.errors]
            self.sync()
            self.compare()
            if self.is_proved:
                self.project.run("verify", *map(self.project.name, self.present()))
                self.project.run("verify", "--offline")

    def is_doubt_expected(self, name):
        return True
