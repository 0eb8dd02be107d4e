"""Run a write again, from a fresh look at the table, when another writer got there first."""

import logging
import random
import time
from collections.abc import Callable
from typing import TypeVar

from lakehouse.config import Backoff
from lakehouse.errors import ConflictError, LakehouseError, RetriesExhaustedError
from lakehouse.iceberg import failures
from lakehouse.iceberg.lake import Lake

logger = logging.getLogger(__name__)
T = TypeVar("T")


def wait_seconds(policy: Backoff, attempt: int) -> float:
    wait = min(policy.first_wait_seconds * 2.0 ** (attempt - 1), policy.max_wait_seconds)
    return wait * (1 + random.uniform(0, policy.jitter))


def retrying(lake: Lake, table: str, attempt: Callable[[], T], policy: Backoff | None = None) -> tuple[T, int]:
    """The result of `attempt`, and how many retries it took. Anything but a conflict is raised at once."""
    policy = policy or lake.config.retry.merge
    number = 1
    while True:
        try:
            return attempt(), number - 1
        except Exception as error:
            ours = isinstance(error, LakehouseError)
            if not (isinstance(error, ConflictError) if ours else failures.is_conflict(error)):
                raise
            if number == policy.attempts:
                raise RetriesExhaustedError(
                    f"{table}: gave up after {number} attempts, the last against {_rival(lake, table)}. "
                    f"The work is still pending: run it again, or raise `retry` attempts. ({failures.brief(error)})"
                ) from error
            wait = wait_seconds(policy, number)
            logger.warning("%s: conflict, retrying in %.1f s (%s)", table, wait, failures.brief(error)[:160])
            time.sleep(wait)
            number += 1


def _rival(lake: Lake, table: str) -> str:
    stored = lake.find(table)
    if not (snapshot := stored and stored.current):
        return "another writer"
    writer = snapshot.summary.get("app-id") or snapshot.summary.get("engine-name") or "an unnamed writer"
    action = snapshot.fact("action") or snapshot.operation
    return f"snapshot {snapshot.id} ({action} by {writer} at {snapshot.committed_at:%F %T} UTC)"
