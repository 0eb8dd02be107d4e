"""One episode: random steps on a fresh table, each taken in the model and in the warehouse, which must then agree."""

import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random

from pyiceberg.expressions import EqualTo

from lakehouse_tests.model import steps
from lakehouse_tests.model.clock import Clock
from lakehouse_tests.model.model import Model
from lakehouse_tests.model.source import Source
from lakehouse_tests.model.warehouse import Warehouse

# Retention cannot be combined with history.
FEATURES = [("history", "audit"), ("retention",), ("history",), ("history", "audit"), ("retention", "audit")]


@dataclass
class Tally:
    counts: Counter = field(default_factory=Counter)
    seconds: Counter = field(default_factory=Counter)


class Episode:
    def __init__(self, root, seed):
        self.random, self.features = Random(seed), FEATURES[seed % len(FEATURES)]
        # Retention drops the sequence values that a change without one would inherit, as documented.
        self.keeps_log = "retention" not in self.features
        self.source, self.clock = Source(self.random, has_bare_deletes=self.keeps_log), Clock()
        self.model, self.warehouse = Model("audit" in self.features), Warehouse(root, self.features)
        self.delayed = []
        self.tags = {}
        self.snapshots = {}
        """What each snapshot stands for, and the last hour at which it was current."""
        self.story = []

    def run(self, count, tally):
        opening = [steps.land_full_load, steps.sync]
        with self.clock.installed():
            while len(self.story) < count:
                step = opening.pop(0) if opening else self.random.choices(*zip(*steps.WEIGHTS.items(), strict=True))[0]
                started = time.monotonic()
                with suppress(steps.NotNowError):
                    self._take(step)
                    tally.counts[step.__name__] += 1
                    tally.seconds[step.__name__] += time.monotonic() - started

    def tell(self, detail):
        """Add to the story of the step under way."""
        self.story[-1] += f" {detail}"

    def _take(self, step):
        before = self.warehouse.commits()
        self.story.append(step.__name__)
        try:
            step(self)
        except steps.NotNowError:
            self.story.pop()
            raise
        if step in steps.WRITING:
            self._compare()
        else:
            assert self.warehouse.commits() == before, "something was committed"
        if self.model.through:
            self.snapshots[self.warehouse.snapshot()] = self.model.state, self.clock.hours

    def _compare(self):
        model, warehouse = self.model, self.warehouse
        _same("the columns", warehouse.columns().items(), model.definition.columns.items())
        _same("the table", warehouse.read("products", "id"), model.table)
        _same("the report", warehouse.read("report", "kind"), model.report)
        _same("quarantine", warehouse.quarantined(), model.quarantine)
        if "history" in self.features:
            is_current = EqualTo("_cdc_is_current", True)
            _same("history", warehouse.read("products_history", "id", is_current), model.history)


def _same(what, actual, expected):
    actual, expected = list(actual), list(expected)
    extra, missing = [one for one in actual if one not in expected], [one for one in expected if one not in actual]
    assert not (extra or missing), f"{what} has\n  {extra}\nwhere the model has\n  {missing}"
    assert len(actual) == len(expected), f"{what} repeats a row: {actual}"
