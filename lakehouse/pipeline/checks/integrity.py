"""The checks that block reports: a table's keys, its row count and its lineage.

A merge's own counts prove that it kept a sound table sound, at no cost. The table is scanned when that proof does not
reach (someone else wrote to it), when it is small, and in a full audit.
"""

from itertools import takewhile

from lakehouse.config import Table
from lakehouse.iceberg import failures, sql
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.pipeline.checks.finding import Finding
from lakehouse.pipeline.merging.counts import Counts

ALWAYS_SCANNED_ROWS = 100_000
STAMPS = ("evolve", "rollback", "discard", "purge")


def check(lake: Lake, table: Table, full: bool = False) -> list[Finding]:
    stored = lake.table(table.name)
    lineage = _lineage(stored, full)
    if not lineage.passed:
        return [
            lineage,
            *(Finding(name, False, "Not checked. " + lineage.description) for name in ("keys_unique", "row_count")),
        ]
    if stored.current is None or (not full and _is_proven(stored)):
        how = "by the counts of each merge since the last scan" if stored.current else "because the table is empty"
        return [
            lineage,
            Finding("keys_unique", True, f"Keys are unique {how}."),
            Finding("row_count", True, f"Rows agree {how}."),
        ]
    findings = scan(lake, table, stored, stored.current)
    verdict = str(stored.current_id) if all(finding.passed for finding in findings) else "failed"
    if stored.fact("checked") != verdict:
        facts = {"checked": verdict, "checked-rows": findings[-1].figures["rows"]}
        retrying(lake, table.name, lambda: lake.remember(table.name, facts))
    return [lineage, *findings]


def row_count(stored: StoredTable) -> int | None:
    """The table's rows, if the last scan and the merges since can tell."""
    growth = 0
    for snapshot in stored.lineage():
        if str(snapshot.id) == stored.fact("checked"):
            return int(stored.fact("checked-rows") or 0) + growth
        if not snapshot.count("total-delete-files"):
            return snapshot.count("total-records") + growth
        if not (snapshot.keeps_rows or snapshot.fact("action")):
            return None
        growth += Counts.of(snapshot).growth
    return None if stored.current else 0


def scan(lake: Lake, table: Table, stored: StoredTable, snapshot: Snapshot) -> list[Finding]:
    """Read the snapshot's keys."""
    key = list(map(sql.name, table.key))
    rows, keys, nulls = (
        lake.read(table.name, snapshot.id)
        .selectExpr(
            "count(*)", f"count(DISTINCT {', '.join(key)})", f"count_if({sql.any_of(f'{c} IS NULL' for c in key)})"
        )
        .collect()[0]
    )
    repeats = rows - keys - nulls
    cure = f"Run `lakehouse verify {table.name} --repair`, or roll back."
    unique = Finding(
        "keys_unique",
        not (repeats or nulls),
        f"{repeats} rows repeat a key and {nulls} have a null one. {cure}" if repeats or nulls else "Keys are unique.",
        {"repeated_keys": repeats, "null_keys": nulls},
    )
    expected = _expected_rows(lake, stored, snapshot)
    if expected is None:
        return [unique, Finding("row_count", True, "The last write has no counts to compare with.", {"rows": rows})]
    description = (
        "Rows agree." if rows == expected else f"The table has {rows} rows, and should have {expected}. {cure}"
    )
    return [unique, Finding("row_count", rows == expected, description, {"rows": rows, "expected_rows": expected})]


def _expected_rows(lake: Lake, stored: StoredTable, snapshot: Snapshot) -> int | None:
    """The rows before the last write that changed any, plus what that write says it did."""
    write = next((s for s in stored.lineage(snapshot.id) if not s.keeps_rows and s.fact("action") not in STAMPS), None)
    if write and write.fact("action") == "load":
        return write.count("added-records")
    if write and write.fact("action") and write.parent_id in stored.snapshots:
        return lake.read(stored.name, write.parent_id).count() + Counts.of(write).growth
    return lake.read(stored.name, write.id).count() if write and write != snapshot else None


def _is_proven(stored: StoredTable) -> bool:
    checked = stored.fact("checked") or ""
    if checked.isdigit() and stored.has_rows_of(int(checked)):
        return True
    if checked == "failed" or stored.total("records") <= ALWAYS_SCANNED_ROWS:
        return False
    for snapshot in stored.lineage():
        if str(snapshot.id) == checked:
            return True
        if snapshot.fact("action") == "load":
            return snapshot.count("added-records") <= int(snapshot.fact("upserts") or 0)
        if not (snapshot.keeps_rows or snapshot.fact("action") in STAMPS or _merge_adds_up(stored, snapshot)):
            return False
    return False


def _merge_adds_up(stored: StoredTable, merge: Snapshot) -> bool:
    """It saw the rows it was committed onto, wrote each of its distinct keys once, and Iceberg's files agree."""
    if merge.fact("action") != "merge" or merge.parent_id is None:
        return False
    unseen = takewhile(lambda snapshot: str(snapshot.id) != merge.fact("base"), stored.lineage(merge.parent_id))
    counts, upserts = Counts.of(merge), int(merge.fact("upserts") or 0)
    added = merge.count("added-records") - merge.count("deleted-records")
    removed = merge.count("added-position-deletes") - merge.count("removed-position-deletes")
    return (
        all(snapshot.keeps_rows for snapshot in unseen)
        and upserts - int(merge.fact("standing") or 0) <= counts.inserted + counts.updated <= upserts
        and added - removed == counts.growth
    )


def _lineage(stored: StoredTable, full: bool) -> Finding:
    merged = stored.snapshots.get(int(stored.fact("progress-snapshot") or 0))
    if merged and _was_abandoned(stored, merged):
        cure = f"Run `lakehouse sync {stored.name}` to merge it again, or use `lakehouse rollback` to undo it for good."
        return Finding(
            "snapshot_lineage", False, f"Main was moved away from the last merge, snapshot {merged.id}. {cure}"
        )
    try:
        io, current = stored.iceberg.io, stored.iceberg.current_snapshot()
        for manifest in current.manifests(io) if current else []:
            if full:
                manifest.fetch_manifest_entry(io)
            elif not io.new_input(manifest.manifest_path).exists():
                raise FileNotFoundError(manifest.manifest_path)
    except Exception as error:
        cure = "Restore the file, or roll back to an earlier snapshot."
        return Finding(
            "snapshot_lineage", False, f"The snapshot's metadata is unreadable: {failures.brief(error)}. {cure}"
        )
    return Finding("snapshot_lineage", True, "The last merge is in main's lineage, and the metadata is readable.")


def _was_abandoned(stored: StoredTable, merged: Snapshot) -> bool:
    """Main's lineage reaches back past this merge, yet holds neither it nor a later one."""
    ancestors = list(stored.lineage())
    followed = any(s.fact("progress") and s.committed_at >= merged.committed_at for s in ancestors)
    return not followed and any(s.committed_at < merged.committed_at for s in ancestors)
