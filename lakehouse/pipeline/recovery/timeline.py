"""A table's snapshots: list them, name one with a tag, and roll back to one."""

from __future__ import annotations

from datetime import UTC, datetime

from lakehouse.config import Table
from lakehouse.errors import ConfigError
from lakehouse.iceberg import writes
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.pipeline.intake import ledger as ledgers
from lakehouse.pipeline.merging import progress
from lakehouse.pipeline.merging.counts import Counts
from lakehouse.pipeline.merging.progress import Batches, Progress


def snapshots(lake: Lake, table: Table) -> list[dict[str, object]]:
    stored = lake.table(table.name)
    files: dict[int, set[str]] = {}
    for entry in ledgers.load(lake, table).entries:
        files.setdefault(entry.batch, set()).add(entry.file)
    on_main = {snapshot.id for snapshot in stored.lineage()}
    refs = stored.refs("tag") | stored.refs("branch")

    def describe(snapshot: Snapshot) -> dict[str, object]:
        action = snapshot.fact("action") or ("compaction" if snapshot.keeps_rows else f"outside {snapshot.operation}")
        after, before = (Progress.parse(snapshot.fact(k) or str(Progress())) for k in ("progress", "previous"))
        merged = (after.live - before.live).ranges if action in ("merge", "load") else ()
        counts = Counts.of(snapshot)._asdict() if snapshot.fact("action") else dict.fromkeys(Counts._fields)
        return {
            "snapshot_id": snapshot.id,
            "committed_at": f"{snapshot.committed_at:%F %T.%f}"[:-3],
            "action": action,
            **counts,
            "on_main": snapshot.id in on_main,
            "refs": [name for name, target in refs.items() if target == snapshot.id],
            "files": sorted(
                f for first, last in merged for batch in range(first, last + 1) for f in files.get(batch, ())
            ),
        }

    return list(map(describe, stored.snapshots.values()))


def resolve(stored: StoredTable, reference: str) -> Snapshot:
    """The snapshot that a tag, an id or a time (UTC unless it says otherwise) stands for."""
    snapshot_id = stored.refs("tag").get(reference)
    if snapshot_id is None and reference.isdigit() and len(reference) != len("20240612"):
        snapshot_id = int(reference)
    elif snapshot_id is None:
        try:
            moment = datetime.fromisoformat(reference)
        except ValueError:
            raise ConfigError(
                f"`{reference}` is not a tag of {stored.name}, a snapshot id or a time such as 2024-06-12T10:00. "
                f"See `lakehouse history {stored.name}`."
            ) from None
        limit = round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)
        snapshot_id = next((e.snapshot_id for e in reversed(stored.iceberg.history()) if e.timestamp_ms <= limit), None)
    if snapshot_id not in stored.snapshots:
        raise ConfigError(
            f"{stored.name} has no snapshot for {reference}, or it has expired. See `lakehouse history {stored.name}`."
        )
    return stored.snapshots[snapshot_id]


def rollback(lake: Lake, table: Table, reference: str) -> Snapshot:
    """Return to an earlier snapshot's rows, and mark the batches since as undone. No data file is written."""
    target = resolve(lake.table(table.name), reference)

    def attempt() -> Snapshot:
        stored = lake.table(table.name)
        done = progress.of(stored)
        facts = {
            "action": "rollback",
            "progress": Progress(done.through, _live_at(lake, table, stored, target)),
            "previous": done,
        }
        # The rows and the record of what was undone reach main together, in the one commit that moves it.
        with writes.scratch_branch(lake, table.name, target.id) as branch:
            snapshot = writes.stamp(lake, table.name, facts, branch)
            lake.call("set_current_snapshot", table.name, snapshot_id=snapshot.id)
        return snapshot

    snapshot = retrying(lake, table.name, attempt)[0]
    progress.remember(lake, lake.table(table.name))
    return snapshot


def _live_at(lake: Lake, table: Table, stored: StoredTable, target: Snapshot) -> Batches:
    if recorded := progress.recorded_in(stored, target.id):
        return Progress.parse(recorded.fact("progress") or "").live
    lineage = list(stored.lineage())
    if target in lineage:  # the merge before it has expired, but the next one says what it found
        later = (s.fact("previous") for s in reversed(lineage[: lineage.index(target)]))
        found = next(filter(None, later), None)
        return (Progress.parse(found) if found else progress.of(stored)).live
    taken = lake.read(table.raw_log).where(f"_cdc_ingested_at <= TIMESTAMP_NTZ '{target.committed_at:%F %T.%f}'")
    first, last = taken.selectExpr("max(_cdc_generation)", "max(_cdc_batch)").collect()[0]
    return Batches.between(first or 1, last or 0)
