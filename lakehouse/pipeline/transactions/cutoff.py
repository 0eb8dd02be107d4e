"""Find the last transaction of a database that has wholly arrived, along with all before it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lakehouse.config import Database, Table
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.pipeline.checks.finding import Finding
from lakehouse.pipeline.merging import checkpoints, progress
from lakehouse.state.progress import Checkpoint


@dataclass(frozen=True)
class Cutoff:
    value: Checkpoint
    """What `merge` takes as its `cutoff`. Its `transaction` names the last transaction, for people."""
    finding: Finding

    def is_reached_by(self, table: StoredTable) -> bool:
        """Whether the table stands exactly here. One that a racing sync has taken further must not be in this cut."""
        limit, done = self.value.limits.get(table.name), progress.of(table)
        last_batch = max(done.through, limit.through) if limit else 0
        return limit is None or done.pending(last_batch) == limit.beyond(last_batch)


def find(lake: Lake, database: Database, tables: Sequence[Table], s3: Any = None) -> Cutoff:
    """Move the cutoff as far as it can go, and store it. Call it once all the database's tables have been logged."""
    return Cutoff(checkpoints.load(lake, database), Finding("cut_advances", False, "Boundaries are not read yet."))
