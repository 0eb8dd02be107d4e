"""The life of a small database, from before its snapshot to after a connector's restart."""

from functools import partial
from itertools import count

from lakehouse_tests.databases import tables, values
from lakehouse_tests.databases.changes import Changes
from lakehouse_tests.databases.recording import TableRows
from lakehouse_tests.databases.tables import Column
from lakehouse_tests.support.environment import until

CREATED_TABLE, DROPPED_TABLE, DROPPED_COLUMN = "coupons", "drafts", "legacy"
SNAPSHOT_ROW = '"op":"r"'


class Workload:
    def __init__(self, database, connector, rng):
        self.database, self.connector, self.rng = database, connector, rng
        self.main, self.rival = Changes(database, rng), Changes(database, rng)
        self.samples, self.documents = tables.samples(database), tables.documents(database)
        self.lines, self.visits, self.drafts = tables.order_lines(), tables.visits(), tables.plain(DROPPED_TABLE)
        self.tables, self.dropped_tables = [], []
        self.marks = count(1000)

    def prepare(self):
        """Create and fill the tables that the snapshot will find."""
        self.create(self.samples, rows=16)
        self.create(self.documents, rows=5)
        self.create(self.lines, rows=14)
        self.create(self.visits, rows=8)
        self.create(self.drafts, rows=3)

    def run(self, needs_schemas, more=()):
        """Run the rest, with `more` steps. With `needs_schemas`, it has DDL that only the events' schemas explain."""
        steps = self.plan(needs_schemas)
        for step in more:
            steps.insert(self.rng.randrange(len(steps)), step)
        third = len(steps) // 3
        self.begin_overlapping(self.main)
        with self.connector.running():
            self.overlap_snapshot()
            self.take(steps[:third])
            self.connector.stop_committing_offsets()
            self.take(steps[third : 2 * third])
        self.transactions()
        with self.connector.running():
            self.take([*steps[2 * third :], self.drop_table, self.move_large_values])

    def plan(self, needs_schemas):
        """Return the steps, in a random order."""
        steps = [
            partial(self.create, tables.plain(CREATED_TABLE), rows=3),
            partial(self.add_column, "gift_note", Column("varchar(80)", values.text)),
            partial(self.change_type, "quantity", Column("bigint", values.signed(64), nullable=False)),
            self.drop_column,
            self.move_large_values,
            self.interleave,
            self.interleave,
        ]
        steps += [partial(self.truncate, t) for t in self.rng.sample([self.documents, self.lines, self.visits], 2)]
        if needs_schemas:
            steps += [
                partial(self.add_column, "priority", Column("int", values.signed(8), nullable=False, default="7")),
                partial(self.change_type, "price", Column("decimal(12,4)", values.decimal(12, 4))),
                partial(self.change_type, "code", Column("varchar(20)", values.one_of("0042", "42", "1.50", "A-7"))),
            ]
        self.rng.shuffle(steps)
        return steps

    def take(self, steps):
        for step in steps:
            self.transactions()
            step()
        self.catch_up()

    def transactions(self):
        for _ in range(4):
            with self.main.session.transaction("ROLLBACK" if self.rng.random() < 0.1 else "COMMIT"):
                for table in self.rng.choices([*self.tables, self.samples], k=self.rng.randint(1, 5)):
                    self.main.any(table)

    def catch_up(self):
        """Insert a row that can be recognised, and wait for its event."""
        number = next(self.marks)
        self.main.insert(self.lines, order_id=number, sku=f"mark {number}")
        self.connector.wait_for(f"mark {number}")

    def overlap_snapshot(self):
        """Commit, after the snapshot, a transaction that wrote before it.

        A new PostgreSQL slot twice waits for the open transactions to end, but not a third time. So two sessions take
        turns, each beginning before the other commits.
        """
        older, newer = self.main, self.rival
        while True:
            until(partial(self.snapshot_waits_or_ran, older.session))
            if self.connector.has_sent(SNAPSHOT_ROW):
                break
            self.begin_overlapping(newer)
            older.session.run("COMMIT")
            older, newer = newer, older
        older.session.run("COMMIT")

    def snapshot_waits_or_ran(self, session):
        return self.connector.has_sent(SNAPSHOT_ROW) or self.database.holds_up_snapshot(session)

    def begin_overlapping(self, changes):
        changes.session.run("BEGIN")
        for change in (partial(changes.set, new={"whole": 1234, "note": "overlaps"}), changes.delete):
            key = changes.pick_row(self.samples)
            self.samples.key_pool.remove(key)  # a later change would hide whether this one won
            change(self.samples, key)
        changes.insert(self.visits)

    def interleave(self):
        """The transaction that begins first commits last."""
        first, second = self.rng.sample([self.samples, self.documents, self.lines], 2)
        with self.main.session.transaction():
            self.main.any(first)
            row = self.rival.pick_row(second)
            self.rival.update(second, row)
            self.main.update(second, row)

    def move_large_values(self):
        """Change a key twice, without ever writing the row's large values again."""
        number = next(self.marks)
        self.main.insert(self.documents, id=number, body=self.rng.randbytes(5_000).hex())
        self.main.set(self.documents, (number,), {"id": -number})
        self.main.set(self.documents, (-number,), {"title": "moved"})
        self.main.set(self.documents, (-number,), {"id": number * 1000})

    def truncate(self, table):
        self.main.session.run(f"TRUNCATE TABLE {table.name}")
        self.fill(table, rows=5)

    def create(self, table, rows):
        self.database.create(self.main.session, table)
        self.tables.append(table)
        self.fill(table, rows)

    def fill(self, table, rows):
        with self.main.session.transaction():
            for _ in range(rows):
                self.main.insert(table)

    def drop_table(self):
        self.catch_up()
        self.dropped_tables.append(TableRows.read(self.main.session, self.drafts))
        self.main.session.run(f"DROP TABLE {self.drafts.name}")
        self.tables.remove(self.drafts)

    def add_column(self, name, column):
        self.alter(f"ADD COLUMN {name} {column.definition}")
        self.lines.columns[name] = column

    def change_type(self, name, column):
        self.alter(self.database.change_type(name, column))
        self.lines.columns[name] = column

    def drop_column(self):
        self.alter(f"DROP COLUMN {DROPPED_COLUMN}")
        del self.lines.columns[DROPPED_COLUMN]

    def alter(self, action):
        # Debezium asks PostgreSQL for the table as it is now, so with a lag the events would depend on timing.
        self.catch_up()
        self.main.session.run(f"ALTER TABLE {self.lines.name} {action}")

    def final_rows(self):
        """No event tells of a dropped table, so its last rows count too."""
        return [TableRows.read(self.main.session, table) for table in self.tables] + self.dropped_tables

    def close(self):
        self.main.close()
        self.rival.close()
