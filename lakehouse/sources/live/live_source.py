"""A database's URL as a `Source`."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any, Generic, TypeVar

from lakehouse.config import Database, Table
from lakehouse.errors import LakehouseError, SourceUnavailableError
from lakehouse.iceberg.lake import Lake
from lakehouse.model import Cutoff, Finding, Limit, fingerprint
from lakehouse.replicate.ingest.raw_log import Batch
from lakehouse.replicate.logs import Log
from lakehouse.replicate.state.store import Store
from lakehouse.sources.live import attachment
from lakehouse.sources.live.batches import TableBatches
from lakehouse.sources.live.capture import Capture, compared
from lakehouse.sources.live.live_tables import LiveTables, why_unfollowed
from lakehouse.sources.live.server import Server
from lakehouse.sources.live.visit import SCANNED_BYTES
from lakehouse.sources.source import CUT, EVERY_TABLE, Backlog, News, Source, UndoneWork

logger = logging.getLogger(__name__)
T = TypeVar("T")
QUIET_BYTES, QUIET_SECONDS = 32 * 2**20, 600
"""While the tables are quiet, this much of other tables' log, or any for this long, is worth a sync that lets it go."""
MAX_FRUITLESS_ROUNDS = 5


class Once(Generic[T]):
    """What some work gave or raised, for all the threads that ask. A server is not waited for again with each table."""

    def __init__(self, work: Callable[[], T]) -> None:
        self._work, self._lock = work, threading.Lock()
        self.value: T | None = None
        self.error: Exception | None = None

    def __call__(self) -> T:
        with self._lock:
            if self.value is None and not self.error:
                try:
                    self.value = self._work()
                except Exception as error:
                    self.error = error
        if self.value is None:
            raise self.error or AssertionError
        return self.value


class LiveSource(Source):
    """A sync takes it in rounds. Each ends at one position, and a load or a backlog may need several."""

    def __init__(self, lake: Lake, database: Database, snapshot: ExitStack | None = None) -> None:
        """A `snapshot` is left holding one of the source, as it was at the end of the `last_visit`."""
        self._snapshot = snapshot
        self.last_visit: Capture | None = None
        self._lake, self._database, self._store = lake, database, Store(lake, database)
        self._target: int | None = None
        self._is_bounded = True
        self._outages, self._fruitless = 0, Counter[str]()
        self._doubted: set[str] = set()
        self._start_round()

    def _start_round(self) -> None:
        self.server = Once(lambda: attachment.server_of(self._lake, self._database))
        self.tables = Once(lambda: LiveTables(self._lake, self._database, self.server))
        self._capture, self._waiting = Once(self._begin), Once(self._look)
        self._limits: dict[str, Limit] = {}
        self._is_cut_off = self._has_doubts = False

    def names(self) -> list[str]:
        return sorted(self.tables().found)

    def table(self, name: str) -> Table | None:
        found = self.tables().found.get(name)
        if isinstance(found, LakehouseError):
            raise found
        return found

    def begin_round(self) -> None:
        self._capture()

    def position(self, table: Table) -> str | None:
        """The position moves with every other table's change, so this only says that nothing is left to take."""
        capture, name = self._capture(), table.name
        has_changes = name in capture.changes and capture.changes[name].count and name not in capture.logged
        if has_changes or capture.is_due(name) or self._is_unfinished(name):
            return None
        return "current" if name in capture.outlines else "dropped"

    def read(self, log: Log) -> Iterator[Batch]:
        capture, name = self._capture(), log.table.name
        batches = TableBatches(capture, log)
        before = batches.ledger.last_batch
        try:
            yield from batches
        except SourceUnavailableError:
            self._is_cut_off = True
            raise
        ledger = batches.ledger
        is_loading = name not in capture.outdated and capture.is_due(name) and capture.followed[name].reading
        if capture.is_due(name) and (ledger.generation > before or not (is_loading or name in capture.put_off)):
            self._fruitless[name] += 1
            if self._fruitless[name] > MAX_FRUITLESS_ROUNDS:
                raise LakehouseError(f"{name} is altered in the source each time that it is read. Sync once that ends.")
        if batches.is_whole:
            del self._fruitless[name]
        self._limits[name] = Limit(
            log=ledger.log.uuid,
            through=ledger.last_batch,
            generation=ledger.generation,
            is_unloaded=not batches.is_whole,
        )

    def backlog(self, table: Table) -> Backlog:
        return Backlog(findings=[self.check_current(table)], is_unfinished=self._is_unfinished(table.name))

    def lag_seconds(self, table: Table, waiting: Backlog) -> float:
        since = self._waiting().get(table.name)
        return round(max(0, time.time() - since), 1) if since else 0

    def cutoff(self, tables: Sequence[Table], last: Cutoff) -> tuple[Cutoff, Finding]:
        """Every raw log ends at the round's position, so there is nothing to wait for."""
        if capture := self._capture.value:
            limits = dict(last.limits)
            for name, limit in self._limits.items():
                kept = limits[name] if name in limits and limits[name].log == limit.log else Limit(log=limit.log)
                limits[name] = kept.model_copy(update={"is_unloaded": True}) if limit.is_unloaded else limit
            last = Cutoff(limits=limits, transaction=f"{capture.end:X}")
        return last, Finding.unless("cut_advances", None)

    def has_new_boundaries(self) -> bool:
        return False

    def acknowledge(self, failures: Mapping[str, Exception]) -> None:
        if capture := self._capture.value:
            capture.acknowledge(failures)

    def findings(self) -> list[Finding]:
        held, server = self._store.state.attachment, self.server()
        with server.session():
            if not (held and held.position):
                return [Finding.unless("log_kept", None)]
            return [attachment.check_kept_log(self._database, server.kept_log(held.position))]

    def doubt(self, table: Table) -> None:
        if (capture := self._capture.value) and table.name not in self._doubted and capture.doubt(table):
            self._doubted.add(table.name)
            self._has_doubts = True

    def end_round(self) -> bool:
        capture, policy = self._capture.value, self._lake.config.retry.merge
        self.last_visit = capture
        errors = self.tables.error, self._capture.error
        is_cut_off = self._is_cut_off or any(isinstance(error, SourceUnavailableError) for error in errors)
        has_tables = self.tables.value and not self.tables.value.outage
        has_answered, goes_on = bool(has_tables or self._target or self._outages), False
        if capture:
            with suppress(LakehouseError):
                capture.close()
            self._target = self._target or capture.target
            self._is_bounded = capture.end in (capture.target, self._acknowledged())  # or it would stop there again
            goes_on = capture.end < self._target or self._has_doubts or any(map(self._is_unfinished, self._limits))
        self._outages = self._outages + 1 if is_cut_off else 0
        goes_on = has_answered and self._outages < policy.attempts if is_cut_off else goes_on
        if is_cut_off and goes_on:
            wait = min(policy.first_wait_seconds * 2 ** (self._outages - 1), policy.max_wait_seconds)
            logger.warning("%s: the source does not answer, trying again in %.1f s", self._database.name, wait)
            time.sleep(wait)
        if goes_on:
            self._start_round()
        else:
            self._capture, self._limits, self._has_doubts = Once(self._begin), {}, False
        return goes_on

    def has_news(self, table: Table) -> bool:
        return bool(self._waiting().keys() & {table.name, CUT})

    def watch(self, bookmark: Mapping[str, Any], undone: UndoneWork, recheck: Collection[str]) -> News:
        if not self._lake.metadata.is_readable:  # only a run can tell what we have taken
            return News({EVERY_TABLE: ""}, iter(()), {})
        tables, waiting = self.tables(), self._waiting()
        state = fingerprint(self._acknowledged(), self._database.model_dump(mode="json"))
        if not self._database.consistent:  # one table may hold the position while the others go on
            with self.server().session():
                state += str(self.server().position())
        work = {name: state for name in tables.found if name in waiting or CUT in waiting}
        swept_at = bookmark.get("swept_at", 0)
        is_sweep = time.time() >= swept_at + self._database.sweep_seconds
        for name, table in tables.found.items():
            if isinstance(table, LakehouseError):
                work[name] = fingerprint(state, str(table))
            elif name not in work and is_sweep and (behind := undone(table)):
                work[name] = fingerprint(behind)
        idle = (table for name, table in tables.found.items() if name in recheck and isinstance(table, Table))
        return News(
            work, ((one, self.backlog(one)) for one in idle), {"swept_at": time.time() if is_sweep else swept_at}
        )

    def _as_they_are(self) -> LiveTables:
        if outage := self.tables().outage:
            raise outage
        return self.tables()

    def _begin(self) -> Capture:
        capture = Capture(self._lake, self.server(), self._as_they_are(), self._snapshot)
        try:
            capture.begin(self._is_bounded)
        except BaseException:
            with suppress(LakehouseError):
                capture.close()
            raise
        return capture

    def _look(self) -> dict[str, float]:
        """Return since when each table may have waited for a sync, and CUT if one should let the log go.

        The log is read only up to its first change, so that makes every table wait.
        """
        server, tables, now = self.server(), self._as_they_are(), time.time()
        with server.session():
            if not server.lock(wait=False):  # a sync is at it, and the next look sees what that leaves
                return {}
            state = self._store.reload().state
            if not (held := state.attachment) or not (held.position or held.is_detached):
                return dict.fromkeys(tables.found, now)
            attachment.require_log(self._database, server, held)
            if since := server.waiting_since(held.position, held.taken_at):
                return dict.fromkeys(tables.found, since)
            waiting = {name: held.taken_at for name in tables.found if self._has_changed(server, name)}
            behind = server.position() - held.position
            is_worth = behind > QUIET_BYTES or (behind > 0 and now > held.taken_at + QUIET_SECONDS)
            return waiting | ({CUT: now} if is_worth else {})

    def _has_changed(self, server: Server, name: str) -> bool:
        tables, known = self.tables(), self._store.state.followed_as(is_live=True).get(name)
        table, outline = tables.found[name], tables.outlines.get(name)
        if not (outline and isinstance(table, Table)):
            return bool(not outline and known and not known.is_due)
        now = compared(server, table, outline, known)
        return not known or now.is_due or now.columns != known.columns

    def check_current(self, table: Table) -> Finding:
        """Check that each sync takes the table's changes. If its log does not carry them, say what does."""
        outline = self.tables().outlines.get(table.name)
        if not (outline and (reason := why_unfollowed(table, outline))):
            return Finding.unless("is_current", None)
        with self._capture.value.in_use if self._capture.value else threading.Lock(), self.server().session():
            is_small = (size := self.server().size(outline)) <= SCANNED_BYTES
        when = "in each sync" if is_small else f"at most every {self._database.reread_seconds:g} s"
        text = f"{outline.name} is read again {when} if it has changed, since {reason}."
        if not (is_in_step := self.server().shares_snapshots):
            text += " It can be ahead of the other tables in a cut."
        return Finding("is_current", is_small and is_in_step, text, {"bytes": size})

    def _is_unfinished(self, name: str) -> bool:
        return name in self._limits and self._limits[name].is_unloaded

    def _acknowledged(self) -> int:
        held = self._store.state.attachment
        return held.position if held else 0
