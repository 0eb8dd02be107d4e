"""Keep Spark Connect's finalizers from hanging the process.

PySpark calls the server when a checkpoint or a session is freed. That call never returns if the garbage collector makes
it in the middle of another (SPARK-55020), or if Python is shutting down. So such calls get a thread of their own.
That replaces two private methods, so it is done only for the versions of PySpark that it was checked against.
"""

import atexit
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from queue import SimpleQueue
from typing import Any
from weakref import WeakSet

CHECKED_VERSIONS = ("4.1.",)
EXIT_WAIT_SECONDS = 5
_due: SimpleQueue[Callable[[], object]] = SimpleQueue()  # the one queue that a finalizer may safely put to
_own_sessions: WeakSet[Any] = WeakSet()


@cache
def defer() -> None:
    """Send the finalizers' calls to a thread, once for the process."""
    import pyspark

    if not pyspark.__version__.startswith(CHECKED_VERSIONS):
        return
    from pyspark.sql.connect.plan import CachedRemoteRelation
    from pyspark.sql.connect.session import SparkSession

    for kind in (CachedRemoteRelation, SparkSession):
        _defer_finalizer(kind)
    threading.Thread(target=_run_due, name="spark-finalizers", daemon=True).start()
    atexit.register(_release_sessions)


def release_at_exit(session: Any) -> None:
    """Release the session when Python exits. Otherwise the server keeps it for an hour."""
    _own_sessions.add(session)


def _defer_finalizer(kind: Any) -> None:
    finalize, put, bind = kind.__del__, _due.put, partial  # globals may be gone when the last object is freed
    kind.__del__ = lambda freed: put(bind(finalize, freed))


def _run_due() -> None:
    while True:
        with suppress(Exception):  # the server may be gone, and then holds nothing
            _due.get()()


def _release_sessions() -> None:
    done = threading.Event()
    for session in _own_sessions:
        _due.put(session.client.release_session)
    _due.put(done.set)
    done.wait(EXIT_WAIT_SECONDS)
