"""Measure how far slow work has come. Any layer may count, and an entry point says how that is `shown`.

A meter holds only names and numbers, never a row's values.
"""

import logging
import os
import struct
import tempfile
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import IO, NamedTuple, TypeVar

from lakehouse.wording import counted, duration

logger = logging.getLogger(__name__)
T = TypeVar("T")
Show = Callable[[list[str]], None]
"""Takes a line for each piece of slow work under way. None are left once all have ended."""
QUIET_SECONDS, TICK_SECONDS, LOG_SECONDS = 2.0, 0.5, 30.0
COUNT = struct.Struct("qq")


class Tally(NamedTuple):
    """The end of a meter that travels to Spark's tasks.

    It is a file, since Spark Connect has no accumulators. A task on another machine finds none, and counts nothing.
    """

    file: str | None = None

    def add(self, done: int = 0, rows: int = 0) -> None:
        """Count some of the meter's total as done, and some rows as handled."""
        if self.file:
            with suppress(OSError), open(os.open(self.file, os.O_WRONLY | os.O_APPEND), "wb") as file:
                file.write(COUNT.pack(done, rows))


class Meter:
    """One piece of work. Steps that have a `noun` differ in length, so they tell nothing of the time left."""

    def __init__(self, label: str = "", noun: str | None = None) -> None:
        self._label, self._noun, self._lock = label, noun, threading.RLock()
        self._counts: IO[bytes] | None = None
        self.began = self._since = time.monotonic()
        self._total = self._reached = self._done = self._worked = self._rows = 0

    def reach(self, done: int, total: int) -> None:
        """Say how far the work is, in any unit. If that is no further than last time, a new stage begins."""
        with self._lock:
            self._collect()
            if total != self._total or done <= self._reached:
                self._since, self._worked, self._rows = time.monotonic(), 0, 0
            else:
                self._worked += done - self._done
            self._total, self._reached, self._done = total, done, done

    def rewind(self) -> None:
        """Say that all which was tallied since the last `reach` is to be done again."""
        with self._lock:
            self._collect()
            self._done = self._reached

    def tally(self) -> Tally:
        """Return where the work is counted as it is done."""
        with self._lock, suppress(OSError):  # no work fails for its meter
            if self in _open and not self._counts:
                self._counts = tempfile.NamedTemporaryFile("rb", 0, prefix="lakehouse-")  # noqa: SIM115
        return Tally(self._counts.name if self._counts else None)

    def close(self) -> None:
        with suppress(OSError):
            if self._counts:
                self._counts.close()

    def __str__(self) -> str:
        with self._lock:
            self._collect()
            now, done, total = time.monotonic(), min(self._done, self._total), self._total
            parts, seconds = [self._label], now - self._since
            if total and self._noun:
                parts.append(f"{done} of {counted(total, self._noun)} done")
            elif done:
                parts.append(f"{100 * done // total}%")
            if self._rows:
                parts.append(f"{self._rows / seconds:,.0f} rows a second")
            if self._worked > 0 and done < total and not self._noun:
                return ", ".join([*parts, f"about {duration((total - done) * seconds / self._worked)} left"])
            return ", ".join([*parts, f"{duration(now - self.began)} so far"])

    def _collect(self) -> None:
        for done, rows in COUNT.iter_unpack(self._counts.read() if self._counts else b""):
            self._done, self._worked, self._rows = self._done + done, self._worked + done, self._rows + rows


_current = ContextVar[Meter]("meter")
_open: list[Meter] = []
_shows: list[Show] = []
_lock = threading.RLock()


def current() -> Meter:
    """Return the meter of this thread's work, or one that nobody sees."""
    return _current.get(None) or Meter()


@contextmanager
def measuring(label: str) -> Iterator[Meter]:
    """Give the block a meter, which is the `current` one within it."""
    with _opened(Meter(label)) as meter:
        token = _current.set(meter)
        try:
            yield meter
        finally:
            _current.reset(token)


def each_table(tables: Collection[T], label: str) -> Iterator[T]:
    """Yield what stands for each table, and count those that are done."""
    with of_tables(label, len(tables)) as tally:
        for table in tables:
            yield table
            tally.add(1)


@contextmanager
def of_tables(label: str, count: int) -> Iterator[Tally]:
    """Count tables, for work that has several."""
    if count < 2:
        yield Tally()
        return
    with _opened(Meter(label, "table")) as meter:
        meter.reach(0, count)
        yield meter.tally()


@contextmanager
def shown(show: Show | None = None) -> Iterator[None]:
    """Have the block's slow work shown as it goes, or else logged now and then."""
    has_ended = threading.Event()

    def tick() -> None:
        while not has_ended.wait(TICK_SECONDS):
            _refresh()

    _shows.append(show or _Log())
    threading.Thread(target=tick, daemon=True).start()
    try:
        yield
    finally:
        has_ended.set()
        with _lock:
            _shows.pop()([])


class _Log:
    def __init__(self) -> None:
        self._due: float | None = None

    def __call__(self, lines: list[str]) -> None:
        now = time.monotonic()
        self._due = (self._due or now + LOG_SECONDS) if lines else None
        if self._due and now >= self._due:
            self._due = now + LOG_SECONDS
            for line in lines:
                logger.info("%s", line)


@contextmanager
def _opened(meter: Meter) -> Iterator[Meter]:
    with _lock:
        _open.extend([meter] if _shows else [])
    try:
        yield meter
    finally:
        with _lock:
            if meter in _open:
                _open.remove(meter)
            if _is_slow(meter):  # at once, since the caller may be about to print
                _refresh()
        meter.close()


def _is_slow(meter: Meter) -> bool:
    return time.monotonic() >= meter.began + QUIET_SECONDS


def _refresh() -> None:
    with _lock:
        for show in _shows:
            show([str(meter) for meter in _open if _is_slow(meter)])
