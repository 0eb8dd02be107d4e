"""Find the last transaction of a database that has wholly arrived, along with all before it."""

import time
from collections.abc import Sequence
from datetime import UTC
from typing import Any

from lakehouse.config import Database, Table
from lakehouse.formats.file_names import SOURCE_PREFIX
from lakehouse.iceberg.lake import Lake
from lakehouse.model import Cutoff, Finding
from lakehouse.replicate import logs
from lakehouse.replicate.state.store import Store
from lakehouse.sources.files.listing import Landing
from lakehouse.sources.files.transactions import debezium_cutoff, dms_cutoff, topic, waits
from lakehouse.sources.files.transactions.tails import Tail


def has_news(lake: Lake, database: Database, s3: Any = None) -> bool:
    """Whether a file of the transaction topic, which is no table's, has landed since the cutoff was last found."""
    last = Store(lake, database).state.cutoff
    files = topic.listing(Landing.of_database(lake.config, database, s3), last.topics, last.from_file)
    return topic.digest(files, last.from_file) != last.landed


def find(
    lake: Lake, database: Database, tables: Sequence[Table], last: Cutoff, s3: Any = None
) -> tuple[Cutoff, Finding]:
    """Return how far the last cutoff can move, and what it then waits for. All the tables must have been logged."""
    landing = Landing.of_database(lake.config, database, s3)
    tails = [Tail.of(lake, table, last) for table in tables if logs.is_set_up(lake, table)]
    moved, wait = dms_cutoff.advance(lake, database, landing, last, _in_format("dms", tails))
    if with_events := _in_format("debezium", tails):
        moved, other_wait = debezium_cutoff.advance(database, landing, moved, with_events)
        wait = wait or other_wait
    for tail in tails:
        _decide_on_mends(database, tail, moved, is_at_end=not wait)
    limits = {tail.table.name: tail.moved_limit() for tail in tails}
    return moved.model_copy(update={"limits": last.limits | limits}), waits.finding(database, wait)


def _decide_on_mends(database: Database, tail: Tail, cutoff: Cutoff, is_at_end: bool) -> None:
    """A mend shows the source as it was when it was read, so it waits until the files have come that far."""
    reached = cutoff.committed_at.replace(tzinfo=UTC).timestamp() if cutoff.committed_at else 0
    reached = max(reached, time.time() - database.max_lag_seconds) if is_at_end else reached
    for entry in tail.ledger.entries.under(SOURCE_PREFIX).in_batches(tail.batches):
        tail.decide(entry.batch, entry.file, (entry.modified or 0) <= reached)


def _in_format(name: str, tails: Sequence[Tail]) -> list[Tail]:
    return [tail for tail in tails if tail.table.source.format == name]
