"""Run upkeep beside the syncs of this process, in threads of its own.

A sync waits for it only as long as its budget. What is under way then goes on, and the process ends after it.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from lakehouse.iceberg.lake import Lake

THREADS = 4
R = TypeVar("R")
_pool = ThreadPoolExecutor(THREADS, thread_name_prefix="lakehouse-upkeep")
_started: dict[tuple[str, str], Future[Any]] = {}
"""By the warehouse and the name of what is kept up."""
_lock = threading.Lock()


def start(lake: Lake, name: str, work: Callable[[Lake], R]) -> Future[R] | None:
    """Start the work on a `Lake` of its own, which may outlast the caller's. Returns None if the last is unfinished."""

    def run() -> R:
        with lake.another() as own:
            return work(own)

    with _lock:
        if under_way(lake, [name]):
            return None
        _started[lake.config.warehouse, name] = future = _pool.submit(run)
    return future


def under_way(lake: Lake, names: Iterable[str]) -> list[Future[Any]]:
    """Return the upkeep of these that has yet to end."""
    found = (_started.get((lake.config.warehouse, name)) for name in names)
    return [future for future in found if future and not future.done()]


def finish() -> None:
    """Wait for all that is under way. Call it before Spark is stopped."""
    futures.wait(list(_started.values()))
