"""A simulated source table that writes DMS files, and knows what any set of them adds up to."""

import random
from collections import Counter

from lakehouse_tests.support.project import LOAD, change

CATEGORIES = ["Toys", "Food", "Garden"]


class Source:
    def __init__(self, seed, keys=12):
        self.random, self.keys, self.clock = random.Random(seed), keys, 0
        self.rows = {key: (self.random.choice(CATEGORIES), key) for key in range(keys // 2)}
        self.changes = {LOAD: list(self.rows.items())}
        # A full load's time is its transfer time, later than changes that must win.
        self.files = {LOAD: "".join(change("I", k, q, 3000, c) for k, (c, q) in self.rows.items())}

    def write_file(self, changes=8):
        name, lines = f"20240612-{len(self.files):09}.csv", []
        self.changes[name] = []
        for _ in range(changes):
            self.clock += self.random.random() < 0.2  # most changes share their second with another
            key = self.random.randrange(self.keys)
            if key in self.rows and self.random.random() < 0.35:
                category, quantity = self.rows.pop(key)
                key_only = self.random.random() < 0.5
                lines.append(f"D,{key},,,,\n" if key_only else change("D", key, quantity, self.clock, category))
            else:
                op, row = (
                    "U" if key in self.rows else "I",
                    (self.random.choice(CATEGORIES), self.random.randrange(1000)),
                )
                self.rows[key] = row
                lines.append(change(op, key, row[1], self.clock, row[0]))
            self.changes[name].append((key, self.rows.get(key)))
        self.files[name] = "".join(lines)
        return name

    def rows_after(self, names):
        last = {key: row for name in list(self.changes) if name in names for key, row in self.changes[name]}
        return sorted((key, *row) for key, row in last.items() if row)


def report_of(rows):
    units = Counter()
    for _, category, quantity in rows:
        units[category] += quantity
    return sorted((category, count, units[category]) for category, count in Counter(row[1] for row in rows).items())
