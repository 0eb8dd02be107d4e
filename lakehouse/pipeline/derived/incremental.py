"""Refresh a grouped report from the rows that changed."""

from collections.abc import Mapping
from dataclasses import dataclass

import pyarrow as pa

from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import StoredTable


@dataclass(frozen=True)
class Incremental:
    rows: pa.Table
    """All of the report's rows, in the columns that it has now. They replace what it holds."""
    how: str
    """For people: "from 12 changed rows", or "in full, because ..."."""
    is_full: bool = False
    """Whether every input row was read after all, to set up the totals that later refreshes start from."""


def refreshed_rows(
    lake: Lake,
    select_sql: str,
    stored_report: StoredTable,
    before: Mapping[str, int | None],
    after: Mapping[str, int | None],
) -> Incremental | str:
    """Return the rows of a report on the snapshots `after`, or the reason why the caller must run its query.

    `select_sql` is the report's query with no snapshots pinned. It names each table as the keys of `after` do, which
    are names that `lake.table` takes. `before` has the snapshots that `stored_report` was computed from. None stands
    for a table without a snapshot. Nothing is committed, and the caller has nothing to store but the rows.
    """
    return "its query is not one that can be refreshed from changed rows"
