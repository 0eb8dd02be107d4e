"""Two simulated databases, which write change files and know what those add up to.

A row is the set of its values that are not null, so that it is the same row before and after a column is added.
"""

import json
import random

from lakehouse_tests.support.bank import START_MS, boundaries
from lakehouse_tests.support.project import LOAD

KEYS, CHANGES_PER_FILE = 30, 8
FILES_PER_NEW_COLUMN = 25


def frozen(rows):
    return sorted(sorted((name, value) for name, value in row.items() if value is not None) for row in rows)


class DmsTable:
    """CSV files with a header. Some have a bad line at their end."""

    def __init__(self, name: str, chance: random.Random):
        self.name, self.chance, self.columns = name, chance, ["id", "amount"]
        self.rows, self.changes, self.bad_lines = {}, {}, []

    def write_file(self) -> dict[str, str]:
        number = len(self.changes)
        name = f"20240612-{number:09}.csv" if number else LOAD
        if number % FILES_PER_NEW_COLUMN == 3:
            self.columns.append(f"note_{number}")
        self.changes[name], lines = [], [",".join(["op", *self.columns])]
        for key in (self.chance.randrange(KEYS) if number else line for line in range(CHANGES_PER_FILE)):
            if key in self.rows and self.chance.random() < 0.35:
                op, shown = "D", self.chance.choice([self.rows.pop(key), {"id": key}])
            else:
                op, shown = "U" if key in self.rows else "I", _row(self.chance, self.columns, key)
                self.rows[key] = shown
            lines.append(",".join([op, *(str(shown.get(column, "")) for column in self.columns)]))
            self.changes[name].append((key, self.rows.get(key)))
        if number and self.chance.random() < 0.1:
            lines.append("U,not a key" + "," * (len(self.columns) - 1))
            self.bad_lines.append((name, len(lines)))
        return {f"erp/public/{self.name}/{name}": "\n".join(lines) + "\n"}

    def lines_of(self, file: str) -> range:
        return range(2, 2 + len(self.changes[file]))

    def after(self, files) -> tuple[list, int]:
        """Return the rows that these files add up to, and how many versions they hold."""
        changes = [change for name, listed in self.changes.items() if name in files for change in listed]
        return frozen(filter(None, dict(changes).values())), sum(row is not None for _, row in changes)


class Topic:
    """A sink's files of one Kafka partition. They end anywhere, also within a transaction."""

    def __init__(self, name: str):
        self.name, self.offset, self.unwritten, self.sizes = name, 0, [], {}

    def write_file(self, count: int) -> dict[str, str]:
        records, self.unwritten = self.unwritten[:count], self.unwritten[count:]
        if not records:
            return {}
        name = f"{self.name}+0+{self.offset:010}.json"
        self.offset, self.sizes[name] = self.offset + len(records), len(records)
        return {f"bank/topics/{self.name}/partition=0/{name}": "".join(f"{json.dumps(one)}\n" for one in records)}

    def lines_of(self, file: str) -> range:
        return range(1, 1 + self.sizes[file.rpartition("/")[2]])


class Bank:
    """Debezium's events of transactions that each change both tables."""

    TABLES = ("accounts", "cards")

    def __init__(self, chance: random.Random):
        self.chance, self.columns = chance, ["id", "amount"]
        self.topics = {table: Topic(f"bank.public.{table}") for table in self.TABLES}
        self.transactions = Topic("bank.transaction")
        self.rows = {table: {} for table in self.TABLES}
        self.states = {table: [([], 0)] for table in self.TABLES}
        """After each transaction: the table's rows, and how many versions there have been."""

    def write_files(self, flush: bool = False) -> dict[str, str]:
        for _ in range(2):
            self._commit()
        files = {}
        for topic in (*self.topics.values(), self.transactions):
            files |= topic.write_file(len(topic.unwritten) - (0 if flush else self.chance.randint(0, 1)))
        return files

    def moments_of(self, table: str, rows: list) -> set[int]:
        """Return the transactions after which the table had these rows."""
        return {number for number, (state, _) in enumerate(self.states[table]) if state == rows}

    def _commit(self):
        number, order, counts = len(self.states["cards"]), 0, {}
        if number % (2 * FILES_PER_NEW_COLUMN) == 7:
            self.columns.append(f"note_{number}")
        for table, rows in self.rows.items():
            counts[table], versions = self.chance.randint(1, 3), self.states[table][-1][1]
            for key in self.chance.choices(range(KEYS), k=counts[table]):
                if key in rows and self.chance.random() < 0.3:
                    event = {"op": "d", "before": {"id": rows.pop(key)["id"]}, "after": None}
                else:
                    event = {"op": "u" if key in rows else "c", "after": _row(self.chance, self.columns, key)}
                    rows[key], versions = event["after"], versions + 1
                order += 1
                lsn = 10 * number + order
                event["source"] = {"schema": "public", "table": table, "lsn": lsn, "ts_ms": START_MS + 1000 * number}
                self.topics[table].unwritten.append(
                    event | {"transaction": {"id": f"{number}:{lsn}", "total_order": order}}
                )
            self.states[table].append((frozen(rows.values()), versions))
        self.transactions.unwritten += boundaries(number, number, **counts)


def _row(chance: random.Random, columns: list[str], key: int) -> dict:
    return {"id": key, "amount": chance.randrange(1000)} | {name: f"n{chance.randrange(99)}" for name in columns[2:]}
