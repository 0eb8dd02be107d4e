"""Concurrent transfers between two tables of a real database, as a sink would land them."""

import random
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from lakehouse_tests.databases.debezium import Connector
from lakehouse_tests.support.environment import until

TABLES = ("checking", "savings")
ACCOUNTS, OPENING = 8, 1000
TOTAL = len(TABLES) * ACCOUNTS * OPENING
CLIENTS, TRANSFERS_EACH = 4, 15


def record(database, engine, seed):
    """Run the transfers, through a restart of the connector. Returns its events, and the final balances."""
    database.reset()
    settings = database.connector_settings | {"provide.transaction.metadata": "true"}
    with closing(database.connect()) as session, tempfile.TemporaryDirectory() as scratch:
        for table in TABLES:
            session.run(f"CREATE TABLE {table} (id int PRIMARY KEY, balance int NOT NULL)")
            session.run(f"INSERT INTO {table} VALUES {', '.join(f'({n}, {OPENING})' for n in range(ACCOUNTS))}")
        session.run("CREATE TABLE marks (name varchar(20) PRIMARY KEY)")  # excluded, and yet in every END's counts
        connector = Connector(engine, Path(scratch), settings)

        def mark(name):
            session.run("INSERT INTO marks VALUES (%s)", (name,))
            connector.wait_for(name)
            until(lambda: b'"END"' in connector.file.read_bytes().rpartition(name.encode())[2])

        with connector.running():
            connector.wait_for('"snapshot":"last"')
            _transfer_at_once(database, f"{seed} before")
            mark("before the crash")
            connector.stop_committing_offsets(after=7)  # so the restart begins within a transaction
            _transfer_at_once(database, f"{seed} during")
            mark("at the crash")
        with connector.running():
            _transfer_at_once(database, f"{seed} after")
            mark("after the crash")
        balances = {table: dict(session.run(f"SELECT id, balance FROM {table}")) for table in TABLES}
        return connector.events(), balances


def _transfer_at_once(database, seed):
    def client(number):
        rng = random.Random(f"{seed} {number}")
        with closing(database.connect()) as session:
            for step in range(TRANSFERS_EACH):
                amount = rng.randint(1, 99) * rng.choice((-1, 1))
                with session.transaction("ROLLBACK" if rng.random() < 0.1 else "COMMIT"):
                    for table, change in zip(TABLES, (-amount, amount), strict=True):  # in one order: no deadlock
                        update = f"UPDATE {table} SET balance = balance + %s WHERE id = %s"
                        session.run(update, (change, rng.randrange(ACCOUNTS)))
                    session.run("INSERT INTO marks VALUES (%s)", (f"{seed} {number} {step}",))

    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(client, range(CLIENTS)))


def waves(events, rng, count):
    """Return the sink's files in waves, each file by its path. Most land in turn, and some a wave or two late."""
    logs, landed = {}, [{} for _ in range(count)]
    for number, event in enumerate(events):
        partition = 0 if event.topic.endswith(".transaction") else event.key_hash % 2
        logs.setdefault((event.topic, partition), []).append((number, event))
    for (topic, partition), log in logs.items():
        offset = 0
        while offset < len(log):
            part = log[offset : offset + rng.randint(5, 30)]
            wave = part[-1][0] * (count - 2) // len(events)
            if offset:  # across Kafka partitions, nothing could show that a part of the snapshot is missing
                wave += rng.choice((0, 0, 0, 0, 0, 1, 1, 2))
            else:
                wave = 0
            name = f"topics/{topic}/partition={partition}/{topic}+{partition}+{offset:010}.json"
            landed[wave][name] = "".join(f"{event.bare}\n" for _, event in part)
            offset += len(part)
    return landed
