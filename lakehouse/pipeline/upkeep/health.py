"""How a table's files stand against what the last rewrite left."""

from typing import NamedTuple

from lakehouse.config import Table
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import StoredTable

TOTALS = ("data-files", "delete-files", "position-deletes")
MIN_DELETED_ROWS = 10_000
# New files tolerated, as a multiple of those that the last rewrite left, and within these bounds.
NEW_FILES_FACTOR, MIN_NEW_FILES, MAX_NEW_FILES = 4, 24, 1000


class FileHealth(NamedTuple):
    data_files: int
    delete_files: int
    new_files: int
    """Data files or delete files, whichever is more, beyond those that the last rewrite left."""
    allowed_new_files: int
    deleted_share: float
    needs_rewrite: bool


def file_health(stored: StoredTable, table: Table) -> FileHealth:
    data_files, delete_files, deleted = map(stored.total, TOTALS)
    settled_data, settled_deletes, settled_deleted = settled(stored)
    allowed = table.upkeep.max_new_files or min(max(NEW_FILES_FACTOR * settled_data, MIN_NEW_FILES), MAX_NEW_FILES)
    new_files = max(data_files - settled_data, delete_files - settled_deletes, 0)
    share = deleted / max(1, stored.total("records"))
    too_many_deletes = share > table.upkeep.max_deleted_share and deleted - settled_deleted >= MIN_DELETED_ROWS
    return FileHealth(
        data_files, delete_files, new_files, allowed, round(share, 4), new_files > allowed or too_many_deletes
    )


def settled(stored: StoredTable) -> tuple[int, ...]:
    """Data files, delete files and deleted rows, as the last rewrite or full load left them."""
    snapshot_id, *totals = map(int, (stored.fact("settled") or "0,0,0,0").split(","))
    for snapshot in stored.lineage():
        if snapshot.id == snapshot_id:
            break
        if snapshot.fact("action") == "load":
            return snapshot.count("total-data-files"), 0, 0
    return tuple(totals)


def record_settled(lake: Lake, stored: StoredTable) -> None:
    totals = ",".join(str(stored.total(what)) for what in TOTALS)
    retrying(lake, stored.name, lambda: lake.remember(stored.name, {"settled": f"{stored.current_id},{totals}"}))
