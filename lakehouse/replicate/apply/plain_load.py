"""A plain load: inserts with distinct keys, or none. No winner has to be decided, so it is copied from the log."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from lakehouse import meters
from lakehouse.columns.column_types import stored
from lakehouse.iceberg import ddl, scan, tasks, writers
from lakehouse.iceberg.arrow.file_writer import Destination, Output
from lakehouse.iceberg.arrow.hashes import can_hash
from lakehouse.iceberg.scan import FileStatistics
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.model import Batches, Commit
from lakehouse.replicate.apply.plain_load_tasks import Copied, Copier, joined
from lakehouse.replicate.expressions import Clock
from lakehouse.replicate.logs import Log, has_only_read_rows
from lakehouse.replicate.order import key_counts, versions
from lakehouse.replicate.plan import Plan
from lakehouse.replicate.state import table_progress

MAX_HASHED_KEYS = 15_000_000
"""Their hashes come back from the tasks, and Spark Connect takes no result over 128 MB."""


def is_load(plan: Plan) -> bool:
    """Whether the new batches are a load's, for a table that is empty or holds only earlier files of that load."""
    files = plan.log.files_of(plan.new)
    return bool(files) and all(map(_is_loaded, files)) and _has_only_the_load(plan)


def append(plan: Plan, branch: str | None) -> Snapshot | None:
    """Add a load's rows. Returns None, and leaves the table as it is, if they cannot simply be copied."""
    log, files = plan.log, plan.log.files_of(plan.new)
    writer, rows = writers.choose(log.lake, plan.base, branch=branch), sum(file.rows for file in files)
    if not (isinstance(writer, writers.ArrowWriter) and is_load(plan) and _needs_no_conversion(log, plan.base)):
        return None
    # Without a key, only the order of the source's log tells a row that came twice from an equal one.
    if log.count_from_statistics(plan.new) != rows or (log.can.has_log_positions and not log.key):
        return None
    is_hashed = rows <= MAX_HASHED_KEYS and all(can_hash(log.stored.columns[name]) for name in log.key)
    copied = _copied(log, writer.destination, files, log.key if is_hashed and not plan.done.live else ())
    written = [file for part in copied for file in part.files]
    if not (all(part.is_whole for part in copied) and (not log.key or _are_distinct(plan, files, copied))):
        writer.discard(written)
        return None
    return writer.commit(Output(written), plan.commit("extend" if plan.done.live else "load", upserts=rows))


def start_history(log: Log, merged: StoredTable, history: StoredTable, commit: Commit) -> Snapshot | None:
    """Give an empty history a version for each row of a table that is a plain load. None if it is any other."""
    progress, writer, clock = table_progress.of(merged), writers.choose(log.lake, history), versions.clock(log)
    files = log.files_of(progress.live)
    if not (
        isinstance(writer, writers.ArrowWriter)
        and not (history.total("records") or progress.replaced or table_progress.was_edited(merged))
        and progress.rules == log.fingerprint
        and _is_copy(log, merged, progress.live)
        and _needs_no_conversion(log, merged)
        and all(map(log.is_as_stored, clock.columns))
    ):
        return None
    copied = _copied(log, writer.destination, files, (), clock)
    written = [file for part in copied for file in part.files]
    if not all(part.is_whole for part in copied):
        writer.discard(written)
        return None
    return writer.commit(Output(written), commit)


def _are_distinct(plan: Plan, files: Sequence[FileStatistics], copied: Sequence[Copied]) -> bool:
    """Keys that rise, in a range that no earlier file reaches into, are. So are those whose hashes are.

    Of any others, Spark counts them.
    """
    log, rising = plan.log, joined([part.keys for part in copied])
    earlier = [file.bounds(log.key[0]) for file in log.files_of(plan.done.live)]
    if rising and all(bounds and (bounds[1] < rising[0] or rising[1] < bounds[0]) for bounds in earlier):
        return True
    if len(hashes := [part.hashes for part in copied if part.hashes is not None]) == len(copied):
        ordered = np.sort(np.concatenate(hashes))
        if (ordered[1:] != ordered[:-1]).all():
            return True
    return key_counts.are_distinct(log, plan.goal.live, files)


def _is_loaded(file: FileStatistics) -> bool:
    return has_only_read_rows(file) and file.has_only("_cdc_op", "I") and not file.may_have_values("_cdc_unchanged")


def _has_only_the_load(plan: Plan) -> bool:
    log, base = plan.log, plan.base
    if plan.restores or plan.is_redefined or plan.done.live - plan.goal.live:
        return False
    if not plan.done.live:
        return not base.total("records")
    return _is_copy(log, base, plan.done.live)


def _is_copy(log: Log, base: StoredTable, batches: Batches) -> bool:
    """Whether the table has just one row for each change in these batches, which are a load's."""
    return (
        base.last_write is not None
        and base.last_write.commit.action in ("load", "extend")
        and all(map(_is_loaded, log.files_of(batches)))
        and log.count_from_statistics(batches) == base.total("records")
    )


def _needs_no_conversion(log: Log, base: StoredTable) -> bool:
    have = base.columns
    return not (
        log.rules.soft_delete or log.stored.total("delete-files") or ddl.mistyped(base, log.table_types)
    ) and all(log.is_as_stored(name) and have.get(name) == stored(log.columns[name]) for name in log.table_columns)


def _copied(
    log: Log, place: Destination, files: Sequence[FileStatistics], hashed: Sequence[str], clock: Clock | None = None
) -> list[Copied]:
    """Give each task files whose keys follow each other, so that a later upsert can skip most of what it writes."""
    schema = scan.schema(log.stored, dict.fromkeys([*log.table_columns, *(clock.columns if clock else ())]))
    if log.rules.synced_at:
        schema = schema.append(scan.schema(log.stored, ["_cdc_ingested_at"]).field(0).with_name(log.rules.synced_at))
    key = log.key[0] if len(log.key) == 1 and log.columns[log.key[0]] in (pa.int32(), pa.int64(), pa.string()) else None
    if log.key and all(file.bounds(log.key[0]) for file in files):
        files = sorted(files, key=lambda file: file.bounds(log.key[0]) or ())
    urls, sizes = [file.file.file_path for file in files], [file.file.file_size_in_bytes for file in files]
    meter = meters.current()
    meter.reach(0, sum(file.rows for file in files))
    copied = tasks.run(log.lake, Copier(place, schema, key, meter.tally(), hashed, clock).copy, urls, sizes)
    meter.reach(0, 0)  # nothing is known of what follows
    return copied
