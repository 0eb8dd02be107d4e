"""A source table that writes change files, some of them late and some with bad rows."""

from typing import NamedTuple

LOAD = "LOAD00000001.csv"
KEYS = range(1, 9)
KINDS = ["a", "b", "c"]
FORBIDDEN_KIND = "forbidden"  # the audit refuses it


class Change(NamedTuple):
    op: str
    key: int
    values: dict
    """As text, by the name that the file gives the column. A key-only delete has none."""


class File(NamedTuple):
    name: str
    columns: list
    changes: list

    @property
    def lines(self):
        return list(enumerate(self.changes, start=2))

    @property
    def text(self):
        rows = [[op, str(key), *(values.get(name, "") for name in self.columns)] for op, key, values in self.changes]
        return "".join(",".join(row) + "\n" for row in [["op", "id", *self.columns], *rows])


class Source:
    def __init__(self, random, has_bare_deletes):
        self.random, self.has_bare_deletes = random, has_bare_deletes
        self.columns = ["seq", "kind", "amount", "size"]
        self.clock = self.files = 0

    def full_load(self):
        # Its sequence value is its transfer time, later than changes that must win.
        changes = [Change("I", key, self._values() | {"seq": "9999"}) for key in KEYS[:5]]
        return File(LOAD, list(self.columns), changes)

    def next_file(self):
        self.files += 1
        changes = [self._change() for _ in range(self.random.randint(1, 4))]
        return File(f"20240612-{self.files:09}.csv", list(self.columns), changes)

    def _change(self):
        self.clock += self.random.randrange(3)
        key, values = self.random.choice(KEYS), self._values()
        oddities = {
            "bare delete": Change("D", key, {} if self.has_bare_deletes else values),
            "delete": Change("D", key, values),
            "earlier": Change("U", key, values | {"seq": str(max(0, self.clock - 15))}),
            "fraction": Change("U", key, values | {"amount": values["amount"] + ".5"}),
            "word": Change("U", key, values | {"amount": "many"}),
            "forbidden": Change("U", key, values | {"kind": FORBIDDEN_KIND}),
        }
        if self.random.random() < 0.35:
            return self.random.choices(list(oddities.values()), [4, 4, 5, 2, 2, 2])[0]
        return Change(self.random.choice("IU"), key, values)

    def _values(self):
        number = self.random.randrange(1, 500)
        values = dict.fromkeys(self.columns, f"text{number}")
        return values | {"seq": str(self.clock), "kind": KINDS[number % 3], "amount": str(number), "size": f"{number}0"}
