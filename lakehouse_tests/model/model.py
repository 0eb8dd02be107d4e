"""What the documented rules say that a table, its report, its history and its quarantine hold. No product code."""

from collections import Counter
from copy import deepcopy
from typing import NamedTuple

from lakehouse_tests.model.definition import Definition, Settings
from lakehouse_tests.model.source import FORBIDDEN_KIND, LOAD, Change


class Logged(NamedTuple):
    generation: int
    file: str
    line: int
    change: Change


class State(NamedTuple):
    """What one of the table's snapshots stands for."""

    rows: dict
    live: frozenset
    """The places in the log of the changes that count."""
    rules: tuple


class Batch(NamedTuple):
    """A merge that is planned, or that waits for a decision."""

    planned_on: tuple
    live: frozenset
    through: int
    is_reload: bool


class Model:
    def __init__(self, has_audit):
        self.has_audit = has_audit
        self.settings, self.definition = Settings(), Definition()
        self.landed, self.taken, self.held = {}, set(), set()
        self.log, self.quarantine, self.erased = [], {}, set()
        self.generation = 0  # where in the log the latest reload starts
        self.through = 0  # how much of the log has been merged or discarded
        self.state = State({}, frozenset(), self.definition.rules)
        self.waiting = None
        self.report, self.history = [], []

    @property
    def table(self):
        return self.definition.show(self.state.rows)

    @property
    def table_by_the_log(self):
        return self.definition.show(self._winners(self.state.live))

    @property
    def pending_files(self):
        return [file for name, file in self.landed.items() if name not in self.taken | self.held]

    @property
    def has_unsynced_edits(self):
        return self.settings != self.definition.settings

    @property
    def can_decide(self):
        return self.waiting is not None and self.waiting.planned_on == self._progress()

    # The commands. Those that return something say whether they succeed.

    def sync(self):
        self._migrate()
        for file in self.pending_files:
            self._take(file)
        if not self._merge():
            return False
        self._derive()
        return True

    def replay(self, undone):
        self._migrate()
        for name in sorted(self.held | {name for name, _ in self.quarantine}):
            if name in self.landed:
                self._take(self.landed[name])
        for (name, line), change in list(self.quarantine.items()):
            if name not in self.landed:
                self._take_line(name, line, change)
        return (not undone or self._merge(restores_undone=True)) and self.sync()

    def would_refuse_reload(self):
        definition = deepcopy(self.definition)
        definition.follow(self.settings)
        return any(_is_mostly_bad(file, definition) for file in self.landed.values())

    def reload(self):
        if self.would_refuse_reload():
            return False
        self.generation, self.taken, self.held, self.quarantine = len(self.log), set(), set(), {}
        return self.sync()

    def decide(self, is_approved):
        if not self.can_decide:
            return False
        if is_approved:
            self.state = self._merged(self.waiting)[0]
        self.through, self.waiting = self.waiting.through, None
        return self.sync()

    def rollback(self, then):
        self.state = then
        if then.rules != self.definition.rules:  # the table's own rows are still those that it had then
            self.state = self._rebuilt(then.live)
        self._derive()

    def repair(self):
        if self.table != self.table_by_the_log:
            self.state = self.state._replace(rows=self._winners(self.state.live))
            self._derive()

    def erase(self, key):
        blank = Change("D", key, {})
        self.erased.add(key)
        self.log = [one._replace(change=blank) if one.change.key == key else one for one in self.log]
        self.log.append(Logged(self.generation, LOAD, 0, blank))
        self.quarantine = {place: change for place, change in self.quarantine.items() if change.key != key}
        self.write(key, None)
        self.waiting = None
        self._derive()

    def write(self, key, values):
        """Set or delete one row of the table, and leave the log alone."""
        rows = self.state.rows | {key: values}
        self.state = self.state._replace(rows={key: row for key, row in rows.items() if row is not None})

    # From files to the log.

    def _migrate(self):
        self.definition.follow(deepcopy(self.settings))

    def _take(self, file):
        if file.name not in self.taken and _is_mostly_bad(file, self.definition):
            self.held.add(file.name)
            return
        self.held.discard(file.name)
        self.taken.add(file.name)
        self.definition.learn(file.columns)
        logged = {one.line for one in self.log[self.generation :] if one.file == file.name}
        for line, change in file.lines:
            if line not in logged:
                self._take_line(file.name, line, change)

    def _take_line(self, name, line, change):
        if change.key in self.erased:
            change = Change("D", change.key, {})
        if self.definition.is_bad(change):
            self.quarantine[name, line] = change
        else:
            self.quarantine.pop((name, line), None)
            self.log.append(Logged(self.generation, name, line, change))

    # From the log to the table.

    def _progress(self):
        return self.through, self.state.live, self.state.rules

    def _merge(self, restores_undone=False):
        if self.state.rules != self.definition.rules:
            self.state = self._rebuilt(self.state.live)
        end, is_reload = len(self.log), self.generation >= self.through
        live = self.state.live | frozenset(range(self.through, end))
        if is_reload or restores_undone:
            live = frozenset(range(self.generation, end))
        if (end, live) == (self.through, self.state.live):
            return True
        batch = Batch(self._progress(), live, end, is_reload)
        state, written = self._merged(batch)
        if self.has_audit and any(row["kind"] == FORBIDDEN_KIND for key, row in state.rows.items() if key in written):
            self.waiting = batch
            return False
        self.state, self.through, self.waiting = state, end, None
        return True

    def _merged(self, batch):
        """Return the state after the batch, and the keys that it writes."""
        if batch.is_reload or self.state.live - batch.live:
            state = self._rebuilt(batch.live, keeps_own_rows=not batch.is_reload)
            return state, set(state.rows)
        keys = self._keys(batch.live - self.state.live)
        rows = {key: row for key, row in self.state.rows.items() if key not in keys}
        rows |= {key: row for key, row in self._winners(batch.live).items() if key in keys}
        return State(rows, batch.live, self.definition.rules), keys

    def _rebuilt(self, live, keeps_own_rows=True):
        logged = self._keys(live | self.state.live)
        own = {key: row for key, row in self.state.rows.items() if keeps_own_rows and key not in logged}
        return State(own | self._winners(live), live, self.definition.rules)

    def _keys(self, places):
        return {self.log[place].change.key for place in places}

    def _winners(self, live):
        """Return the rows that these changes add up to, by "Order of changes" in docs/guarantees.md."""
        greatest, ranked = {}, []
        for one in sorted((self.log[place] for place in live), key=lambda one: (one.file, one.line)):
            is_change, scope = one.file != LOAD, (one.generation, one.change.key)
            sequence = greatest.get(scope, -1) if is_change else -1
            if is_change and (text := one.change.values.get(self.definition.settings.sequence_by)):
                sequence = int(text)
                greatest[scope] = max(sequence, greatest.get(scope, -1))
            ranked.append(((one.generation, is_change, sequence, one.file, one.line), one.change))
        last = {change.key: change for _, change in sorted(ranked, key=lambda pair: pair[0])}
        return {key: change.values for key, change in last.items() if change.op != "D"}

    def _derive(self):
        rows, sums = Counter(), Counter()
        for row in self.table:
            rows[row["kind"]] += 1
            sums[row["kind"]] += row["id"] + (row["seq"] or 0)
        self.report = [{"kind": kind, "rows": rows[kind], "checksum": sums[kind]} for kind in sorted(rows)]
        self.history = self.table_by_the_log


def _is_mostly_bad(file, definition):
    return 2 * sum(map(definition.is_bad, file.changes)) > len(file.changes)
