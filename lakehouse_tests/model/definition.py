"""A table's columns and rules: what the configuration says, and what the syncs so far have made of that."""

from collections import Counter
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation

FIRST_COLUMNS = {"id": "int", "seq": "int", "kind": "string", "amount": "int", "size": "int"}


@dataclass
class Settings:
    columns: dict = field(default_factory=FIRST_COLUMNS.copy)
    renamed: dict = field(default_factory=dict)
    sequence_by: str | None = "seq"


class Definition:
    def __init__(self):
        self.settings = Settings()
        self.logged = dict(FIRST_COLUMNS)
        self.dropped = set()
        self.corrections = 0

    @property
    def columns(self):
        return {name: kind for name, kind in self.logged.items() if name not in self.dropped}

    @property
    def rules(self):
        """Rows that were made under other rules must be built again from the log."""
        return self.settings.sequence_by, self.corrections

    def is_unclear(self, settings):
        """Whether this edit removes one column and adds another, which is refused."""
        before = {settings.renamed.get(name, name) for name in self.settings.columns}
        return bool(before - set(settings.columns) and set(settings.columns) - before)

    def follow(self, settings):
        def new(name):
            return settings.renamed.get(name, name)

        is_joined = max(Counter(map(new, self.logged)).values()) > 1
        is_restored = any(new(name) in settings.columns for name in self.dropped)
        is_retyped = settings.columns["amount"] not in (self.logged["amount"], "bigint")
        self.corrections += is_joined or is_restored or is_retyped
        self.dropped = set(map(new, [*self.dropped, *self.settings.columns])) - set(settings.columns)
        self.logged = {new(name): kind for name, kind in self.logged.items()} | settings.columns
        self.settings = settings

    def learn(self, names):
        for name in names:
            self.logged.setdefault(self.settings.renamed.get(name, name), "string")

    def is_bad(self, change):
        """Of a delete, only the key must be valid. The source writes no delete with a bad amount."""
        amount, kind = change.values.get("amount", "0"), self.logged["amount"]
        if kind == "string":
            return False
        return not amount.replace(".", "").isdigit() if kind.startswith("decimal") else not amount.isdigit()

    def show(self, rows):
        """Return rows of text, given by key, as the table shows them."""
        shown = []
        for key, values in sorted(rows.items()):
            named = {self.settings.renamed.get(name, name): text for name, text in values.items()} | {"id": key}
            shown.append({name: plain(named.get(name)) for name in self.columns})
        return shown


def plain(value):
    """Make 7, "7" and 7.00 equal. The columns' types are compared apart from their values."""
    try:
        return None if value is None else Decimal(value)
    except InvalidOperation:
        return value
