"""Read a few rows of a report's input without Spark, and hand them to it.

Spark takes several milliseconds and requests to open each file of a table, which is most of a small refresh.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

import pyarrow as pa

from lakehouse.columns import column_types
from lakehouse.derived.report_inputs import same_rows
from lakehouse.errors import LakehouseError
from lakehouse.iceberg import scan, sql, tasks, writers
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import StoredTable

PLAIN_TYPES = re.compile(r"boolean|(tiny|small|big)?int|float|double|decimal\(.*|string|date|timestamp(_ntz)?")
"""Spark's types whose values come back the same from Arrow and from text."""
MAX_MATCHING_ROWS = 200_000
FILES_AT_A_TIME = 8
UNREADABLE = (LakehouseError, OSError, pa.ArrowException)
"""Spark may still be able to read such a file, or else says why not."""
# Spark makes smaller tables part of its plan, and works through their rows one by one as it optimizes that.
AS_ARROW_BATCHES = {"spark.sql.execution.arrow.localRelationThreshold": "16k"}


def whole(stored: StoredTable, snapshot_id: int | None, columns: Sequence[str]) -> pa.Table | None:
    """Return some columns of all the snapshot's rows, or None if they are for Spark to read."""
    with suppress(*UNREADABLE):
        if stored.total("files-size") <= tasks.BYTES_IN_PLACE and _can_read(stored, snapshot_id, columns):
            return scan.read_live(stored, columns)
    return None


def matching(
    lake: Lake, stored: StoredTable, snapshot_id: int | None, columns: Sequence[str], key: str, values: pa.ChunkedArray
) -> pa.Table | None:
    """Return some columns of the rows that have one of the values in `key`, or None if they are for Spark to read."""
    if not _can_read(stored, snapshot_id, columns):
        return None
    writer, kind = writers.choose(lake, stored, key=[key]), stored.columns[key]
    if not (
        isinstance(writer, writers.ArrowWriter) and (values.type == kind or column_types.widens(values.type, kind))
    ):
        return None
    target, keys = writer.target([key]), pa.table({key: values.drop_null()})
    parts = [target.schema_of(columns).empty_table()]
    for start in range(0, len(target.files), FILES_AT_A_TIME):
        try:
            parts.append(replace(target, files=target.files[start : start + FILES_AT_A_TIME]).find(keys, columns).rows)
        except UNREADABLE:
            return None
        if sum(map(len, parts)) > MAX_MATCHING_ROWS:
            return None
    return pa.concat_tables(parts)


@contextmanager
def views(lake: Lake) -> Iterator[Callable[[pa.Table], str]]:
    """Yield a function that gives rows a name by which SQL can read them, for the length of the block."""
    with lake.settings(AS_ARROW_BATCHES), ExitStack() as stack:
        yield lambda rows: stack.enter_context(sql.as_view(sql.frame(lake.spark, rows.combine_chunks())))


def are_plain(kinds: Iterable[str]) -> bool:
    """Whether Arrow holds values of these types of Spark's just as Spark does."""
    return all(map(PLAIN_TYPES.fullmatch, kinds))


def _can_read(stored: StoredTable, snapshot_id: int | None, columns: Sequence[str]) -> bool:
    """Arrow reads the current snapshot of a table of ours, in today's columns."""
    return (
        stored.role is not None
        and same_rows(stored, snapshot_id, stored.current_id)
        and stored.schema_at(snapshot_id) == stored.iceberg.schema()
        and all(stored.columns[name] == column_types.stored(stored.columns[name]) for name in columns)
        and are_plain(column_types.spark_sql(stored.columns[name]) for name in columns)
        and scan.is_readable(stored)
    )
