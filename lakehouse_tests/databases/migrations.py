"""Migrations that change rows and log none, each on a table of its own that is written to meanwhile."""

import threading
from contextlib import closing, contextmanager, suppress

import psycopg2
import pymysql

PREFIX, CASCADE = "m_", "m_cascade"
ROWS = "(1, 0, 1.25), (2, 0, 2.5), (11, 0, 3.75), (12, 0, 4)"
COLUMNS = "id int PRIMARY KEY, n int, v decimal(6,2)"
PLAIN = f"CREATE TABLE @ ({COLUMNS}); INSERT INTO @ VALUES {ROWS}"
OTHER = f"CREATE TABLE @_next ({COLUMNS}); INSERT INTO @_next VALUES (21, 0, 7), (22, 0, 8)"
ADDED = "ALTER TABLE @ ADD w int"
# Each has the statements that come before the first sync, and then its own. @ stands for the table.
ANYWHERE = {
    "remade": (PLAIN, f"DROP TABLE @; CREATE TABLE @ ({COLUMNS}); INSERT INTO @ VALUES (1, 5, 5), (3, 5, 5)"),
    "renamed": (PLAIN, "ALTER TABLE @ RENAME TO @_now"),
    "swapped": (
        f"{PLAIN}; {OTHER}",
        "ALTER TABLE @ RENAME TO @_old; ALTER TABLE @_next RENAME TO @; ALTER TABLE @_old RENAME TO @_next",
    ),
    "django": (PLAIN, f"{ADDED} NOT NULL DEFAULT 7; ALTER TABLE @ ALTER w DROP DEFAULT"),
    # Both columns are decimals, since with an int for `w` Debezium can stop at an old value of `v`.
    "replaced": (
        PLAIN,
        "ALTER TABLE @ ADD w decimal(8,3); UPDATE @ SET w = 2 * id; "
        "ALTER TABLE @ DROP v; ALTER TABLE @ RENAME COLUMN w TO v",
    ),
    "generated": (PLAIN, f"{ADDED} GENERATED ALWAYS AS (n + id) STORED"),
    "cascade": (
        f"{OTHER}; CREATE TABLE @ ({COLUMNS}, w int, FOREIGN KEY (w) REFERENCES @_next (id) ON DELETE CASCADE); "
        "INSERT INTO @ VALUES (1, 0, 1, 21), (2, 0, 1, 22)",
        "DELETE FROM @_next WHERE id = 21",
    ),
}
IN_POSTGRES = (
    f"CREATE TABLE @ ({COLUMNS}) PARTITION BY RANGE (id); CREATE TABLE @_a PARTITION OF @ FOR VALUES FROM (0) TO (10); "
    f"CREATE TABLE @_b PARTITION OF @ FOR VALUES FROM (10) TO (20); INSERT INTO @ VALUES {ROWS}"
)
IN_MYSQL = (
    f"CREATE TABLE @ ({COLUMNS}) PARTITION BY RANGE (id) (PARTITION a VALUES LESS THAN (10), "
    f"PARTITION b VALUES LESS THAN (20), PARTITION c VALUES LESS THAN (30)); INSERT INTO @ VALUES {ROWS}"
)
POSTGRES = {
    "rekeyed": (PLAIN, "ALTER TABLE @ DROP CONSTRAINT @_pkey, ADD PRIMARY KEY (v); UPDATE @ SET id = 1"),
    "part_dropped": (IN_POSTGRES, "DROP TABLE @_b"),
    "part_emptied": (IN_POSTGRES, "TRUNCATE @_b"),
    "part_detached": (IN_POSTGRES, "ALTER TABLE @ DETACH PARTITION @_b"),
    "part_attached": (IN_POSTGRES, f"{OTHER}; ALTER TABLE @ ATTACH PARTITION @_next FOR VALUES FROM (20) TO (30)"),
    "rounded": (PLAIN, "ALTER TABLE @ ALTER v TYPE decimal(6,1)"),
    "computed": (PLAIN, "ALTER TABLE @ ALTER v TYPE decimal(6,2) USING v * 2"),
    "labelled": (
        f"{PLAIN}; CREATE TYPE @_kind AS ENUM ('a', 'b'); ALTER TABLE @ ADD w @_kind DEFAULT 'a'",
        "ALTER TYPE @_kind RENAME VALUE 'a' TO 'z'",
    ),
    "volatile": (PLAIN, f"{ADDED} DEFAULT random() * 1000"),
}
MYSQL = {
    "rekeyed": (PLAIN, "ALTER TABLE @ DROP PRIMARY KEY, ADD PRIMARY KEY (v); UPDATE @ SET id = 1"),
    "part_dropped": (IN_MYSQL, "ALTER TABLE @ DROP PARTITION b"),
    "part_emptied": (IN_MYSQL, "ALTER TABLE @ TRUNCATE PARTITION b"),
    "part_attached": (IN_MYSQL, f"{OTHER}; ALTER TABLE @ EXCHANGE PARTITION c WITH TABLE @_next"),
    "rounded": (PLAIN, "ALTER TABLE @ MODIFY v decimal(6,1)"),
    "labelled": (f"{PLAIN}; ALTER TABLE @ ADD w enum('a', 'b') DEFAULT 'a'", "ALTER TABLE @ MODIFY w enum('A', 'b')"),
    "volatile": (PLAIN, "ALTER TABLE @ ADD w datetime(6) DEFAULT current_timestamp(6)"),
}
PER_SEED = 3


class Migrations:
    """Consecutive seeds take consecutive ones, so that six seeds meet all."""

    def __init__(self, database, seed):
        self.database, self._writing = database, threading.Lock()
        every = list((ANYWHERE | (POSTGRES if database.schema == "public" else MYSQL)).items())
        chosen = dict(every[(PER_SEED * seed + number) % len(every)] for number in range(PER_SEED))
        self.names = [PREFIX + name for name in chosen]
        self.first, self.own = (
            [both[side].replace("@", PREFIX + name).split("; ") for name, both in chosen.items()] for side in (0, 1)
        )

    @contextmanager
    def written_to(self):
        stopping = threading.Event()

        def write():
            with closing(self.database.connect()) as session:
                while not stopping.wait(0.25):
                    for name in self.names:
                        with self._writing, suppress(psycopg2.ProgrammingError, pymysql.ProgrammingError):  # it is away
                            session.run(f"UPDATE {name} SET n = n + 1 WHERE id = 2")

        writer = threading.Thread(target=write)
        writer.start()
        try:
            yield
        finally:
            stopping.set()
            writer.join()

    def paused(self):
        return self._writing
