"""The checks that block reports: a table's keys, its row count and its lineage.

A merge's own counts prove that it kept a sound table sound, at no cost. A small table's keys are counted as well,
since the writer made those counts. Spark scans a table when that proof fails or does not reach, as when someone else
wrote to it, and in a full audit.
"""

from itertools import takewhile

from lakehouse.config import Table
from lakehouse.iceberg import scan, sql
from lakehouse.iceberg.arrow.file_store import forget_files
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import remember
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.iceberg.spark import failures
from lakehouse.model import Finding, TableState
from lakehouse.replicate import logs
from lakehouse.replicate.state.table_progress import Counts, was_edited
from lakehouse.wording import counted

ALWAYS_COUNTED_ROWS, ALWAYS_COUNTED_FILES = 100_000, 100
STAMPS = ("evolve", "rollback", "discard", "purge")


def check(lake: Lake, table: Table, full: bool = False, written: Snapshot | None = None) -> list[Finding]:
    """Check the table's lineage, keys and row count. With `full`, it is scanned even where the counts prove it.

    `written` is the snapshot that this run has just made, whose own manifests need no looking for.
    """
    stored = lake.table(table.name)
    lineage = _lineage(stored, full, written.id if written else None)
    if not lineage.passed:
        return [
            lineage,
            *(Finding(name, False, "Not checked. " + lineage.description) for name in ("keys_unique", "row_count")),
        ]
    key = logs.load(lake, table).key
    if stored.current is None or (not full and is_proven(stored, stored.current) and _keys_agree(stored, key)):
        how = "by the counts of each merge since the last scan" if stored.current else "because the table is empty"
        return [
            lineage,
            Finding("keys_unique", True, f"Keys are unique {how}."),
            Finding("row_count", True, f"Rows agree {how}."),
        ]
    findings = scan_keys(lake, key, stored, stored.current)
    verdict = TableState(checked="failed", checked_rows=int(findings[-1].figures["rows"]))
    if all(finding.passed for finding in findings):
        verdict.checked = stored.current_id
    if was_edited(stored):
        verdict.edited = True
    if stored.state.checked != verdict.checked:
        remember(lake, table.name, verdict)
    return [lineage, *findings]


def _keys_agree(stored: StoredTable, key: list[str]) -> bool:
    """Whether a small table has as many keys as rows, and as many rows as it should. Any other is taken to."""
    files = stored.total("data-files") + stored.total("delete-files")
    is_small = stored.total("records") <= ALWAYS_COUNTED_ROWS and files <= ALWAYS_COUNTED_FILES
    is_plain = all(name in stored.columns and not stored.columns[name].num_fields for name in key)
    if not (key and is_small and is_plain and scan.is_readable(stored)) or stored.state.checked == stored.current_id:
        return True
    keys = scan.read_live(stored, key).rename_columns([f"key_{place}" for place in range(len(key))])
    distinct = keys.drop_null().group_by(keys.column_names, use_threads=False).aggregate([])
    return len(keys) == len(distinct) and row_count(stored) in (None, len(keys))


def row_count(stored: StoredTable) -> int | None:
    """Return the number of rows, if the last scan and the merges since can tell."""
    growth = 0
    for snapshot in stored.lineage():
        if snapshot.id == stored.state.checked:
            return stored.state.checked_rows + growth
        if not snapshot.count("total-delete-files"):
            return snapshot.count("total-records") + growth
        if not (snapshot.keeps_rows or snapshot.commit.action):
            return None
        growth += Counts.of(snapshot).growth
    return None if stored.current else 0


def scan_keys(lake: Lake, key: list[str], stored: StoredTable, snapshot: Snapshot) -> list[Finding]:
    """Read the snapshot's keys. A table without one has nothing to repeat."""
    rows, keys, nulls = _count(lake, key, stored, snapshot)
    repeats = rows - keys - nulls
    cure = f"Run `lakehouse verify {stored.name} --repair`, or roll back."
    trouble = (
        f"{counted(repeats, 'row repeats', 'rows repeat')} a key and {counted(nulls, 'has', 'have')} a null one. {cure}"
    )
    unique = Finding(
        "keys_unique",
        not (repeats or nulls),
        trouble if repeats or nulls else "Keys are unique.",
        {"repeated_keys": repeats, "null_keys": nulls},
    )
    expected = _expected_rows(lake, stored, snapshot)
    if expected is None:
        return [unique, Finding("row_count", True, "The last write has no counts to compare with.", {"rows": rows})]
    description = (
        "Rows agree."
        if rows == expected
        else f"The table has {counted(rows, 'row')}, and should have {expected}. {cure}"
    )
    return [unique, Finding("row_count", rows == expected, description, {"rows": rows, "expected_rows": expected})]


def _count(lake: Lake, key: list[str], stored: StoredTable, snapshot: Snapshot) -> tuple[int, int, int]:
    """Return the rows, the distinct keys and the rows with a null in theirs."""
    distinct = f"count(DISTINCT {sql.names(key)})" if key else "count(*)"
    has_null = sql.any_of(f"{sql.name(column)} IS NULL" for column in key)
    counted = lake.read(stored.name, snapshot.id).selectExpr("count(*)", distinct, f"count_if({has_null})")
    rows, keys, nulls = counted.collect()[0]
    return rows, keys, nulls


def _expected_rows(lake: Lake, stored: StoredTable, snapshot: Snapshot) -> int | None:
    """Return the rows before the last write that changed any, plus what that write says it did."""
    write = next((s for s in stored.lineage(snapshot.id) if not s.keeps_rows and s.commit.action not in STAMPS), None)
    if write and (write.commit.action == "load" or (write.commit.action == "repair" and not _was_merged(write))):
        return write.count("added-records")
    if write and write.commit.action and write.parent_id in stored.snapshots:
        checked, before = stored.state.checked, stored.state.checked_rows
        if not (isinstance(checked, int) and stored.has_rows_of(checked, write.parent_id)):
            before = lake.read(stored.name, write.parent_id).count()
        return before + Counts.of(write).growth
    return lake.read(stored.name, write.id).count() if write and write != snapshot else None


def _was_merged(write: Snapshot) -> bool:
    return "spark.merge-into.num-target-rows-inserted" in write.summary


def is_proven(stored: StoredTable, head: Snapshot) -> bool:
    """Whether the last scan, and the counts of the merges since, show that the snapshot is sound."""
    checked = stored.state.checked
    if isinstance(checked, int) and stored.has_rows_of(checked, head.id):
        return True
    if checked == "failed":
        return False
    for snapshot in stored.lineage(head.id):
        if snapshot.id == checked:
            return True
        if snapshot.commit.action == "load":
            return snapshot.count("added-records") <= snapshot.commit.upserts and not was_edited(stored)
        if not (
            snapshot.keeps_rows
            or snapshot.commit.action in (*STAMPS, "append", "extend")
            or _merge_adds_up(stored, snapshot)
        ):
            return False
    return False


def _merge_adds_up(stored: StoredTable, merge: Snapshot) -> bool:
    """Whether it saw the rows it was committed onto, wrote each of its keys once, and Iceberg's files agree."""
    if merge.commit.action != "merge" or merge.parent_id is None:
        return False
    unseen = takewhile(lambda snapshot: snapshot.id != merge.commit.base, stored.lineage(merge.parent_id))
    counts, upserts = Counts.of(merge), merge.commit.upserts
    added = merge.count("added-records") - merge.count("deleted-records")
    removed = merge.count("added-position-deletes") - merge.count("removed-position-deletes")
    return (
        all(snapshot.keeps_rows for snapshot in unseen)
        and upserts - merge.commit.standing <= counts.inserted + counts.updated <= upserts
        and added - removed == counts.growth
    )


def _lineage(stored: StoredTable, full: bool, written: int | None) -> Finding:
    merged = stored.snapshots.get(stored.state.progress_snapshot or 0)
    if merged and _was_abandoned(stored, merged):
        cure = f"Run `lakehouse sync {stored.name}` to merge it again, or use `lakehouse rollback` to undo it for good."
        return Finding(
            "snapshot_lineage", False, f"Main was moved away from the last merge, snapshot {merged.id}. {cure}"
        )
    try:
        io, current = stored.iceberg.io, stored.iceberg.current_snapshot()
        if full:
            forget_files()
        if current and current.snapshot_id != written and not io.new_input(current.manifest_list).exists():
            raise FileNotFoundError(current.manifest_list)
        for manifest in (current.manifests(io) if full else scan.manifests_of(io, current)) if current else []:
            if full:
                manifest.fetch_manifest_entry(io)
            elif manifest.added_snapshot_id != written and not io.new_input(manifest.manifest_path).exists():
                raise FileNotFoundError(manifest.manifest_path)
    except Exception as error:
        cure = "Restore the file, or roll back to an earlier snapshot."
        trouble = f"The snapshot's metadata is unreadable: {failures.brief(error)}. {cure}"
        return Finding("snapshot_lineage", False, trouble, is_in_full=full)
    sound = "The last merge is in main's lineage, and the metadata is readable."
    return Finding("snapshot_lineage", True, sound, is_in_full=full)


def _was_abandoned(stored: StoredTable, merged: Snapshot) -> bool:
    """Whether main's lineage reaches back past this merge, yet holds neither it nor a later one."""
    ancestors = list(stored.lineage())
    followed = any(s.commit.progress and s.committed_at >= merged.committed_at for s in ancestors)
    return not followed and any(s.committed_at < merged.committed_at for s in ancestors)
