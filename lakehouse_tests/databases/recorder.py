"""Record a seeded workload on a real database."""

import random
import tempfile
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

from lakehouse_tests.databases.debezium import TOPIC_PREFIX, Connector, running_engine
from lakehouse_tests.databases.mysql import MariaDB, MySQL
from lakehouse_tests.databases.postgres import Postgres
from lakehouse_tests.databases.recording import DUMP, WITH_SCHEMAS, WITHOUT_SCHEMAS, Recording
from lakehouse_tests.databases.sink import sink_files, write_files
from lakehouse_tests.databases.workload import CREATED_TABLE, DROPPED_TABLE, Workload

KINDS = {"postgres": Postgres, "mysql": MySQL}
LIVE_KINDS = KINDS | {"mariadb": MariaDB}


class Recorder(ExitStack):
    """Starts each server when it is first needed, and keeps it until the `with` block ends."""

    def __init__(self):
        super().__init__()
        self.databases = {}

    @cached_property
    def engine(self):
        return self.enter_context(running_engine())

    def database(self, kind):
        """It holds what the last recording of its kind left."""
        if kind not in self.databases:
            self.databases[kind] = LIVE_KINDS[kind](self.enter_context(LIVE_KINDS[kind].server()))
        return self.databases[kind]

    def record(self, kind, seed, folder):
        """Run the seed's workload, save it in `folder`, and return the recording."""
        database, rng = self.database(kind), random.Random(seed)
        # Cycles of 2, 3 and 5 seeds, so that a short run of seeds meets most combinations.
        dump_from = "end" if seed % 2 else "start"
        partitions = (1, 3, 2)[seed % 3]
        readable_without_schemas = seed % 5 == 4

        database.reset()
        with tempfile.TemporaryDirectory() as scratch:
            connector = Connector(self.engine, Path(scratch), database.connector_settings)
            with closing(Workload(database, connector, rng)) as workload:
                workload.prepare()
                dumps = {"start": database.dump_schema()}
                workload.run(needs_schemas=not readable_without_schemas)
                dumps["end"], tables = database.dump_schema(), workload.final_rows()
            events = connector.events()
        _assert_hard_cases(database, events)

        files = sink_files(events, rng, partitions, keep_tombstones=rng.random() < 0.5)
        # Only the sink's key files can tell the key of the table that the dump lacks.
        undumped = [f"{TOPIC_PREFIX}.{database.schema}.{DROPPED_TABLE if dump_from == 'end' else CREATED_TABLE}"]
        write_files(files, folder / WITH_SCHEMAS, with_schemas=True, topics_with_key_files=undumped)
        if readable_without_schemas:
            write_files(files, folder / WITHOUT_SCHEMAS, with_schemas=False, topics_with_key_files=undumped)
        (folder / DUMP).write_text(dumps[dump_from])
        recording = Recording(
            folder, kind, seed, database.schema, dump_from, partitions, readable_without_schemas, tables
        )
        recording.save()
        return recording


def _assert_hard_cases(database, events):
    """They depend on the connector's behaviour, and without them the recording would prove less than it seems to."""
    payloads = [payload for event in events if (payload := event.payload) and "op" in payload]
    assert {payload["op"] for payload in payloads} == set("rcudt")
    database.assert_overlap(payloads)
    skus = [payload["after"].get("sku", "") for payload in payloads if payload["op"] == "c"]
    marks = [sku for sku in skus if sku.startswith("mark")]
    assert len(marks) > len(set(marks)), "the restart delivered nothing again"
