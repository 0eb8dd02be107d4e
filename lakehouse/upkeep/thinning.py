"""Keep a busy table's snapshots few, since every commit and every reader pays for each.

The newest stay in an unbroken line. Of the older ones a series stays, whose gaps grow with their age.
"""

import logging
import math
from collections.abc import Collection, Sequence

from lakehouse.config.table import Upkeep
from lakehouse.iceberg import maintenance
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.replicate.state import thinned
from lakehouse.upkeep import expiry
from lakehouse.wording import counted

logger = logging.getLogger(__name__)
# As shares of `max_snapshots`. Syncs go on committing while a table waits to be thinned, so that starts early.
DUE_AT, NEWEST, SERIES, MILESTONES = 4 / 5, 1 / 3, 1 / 10, 1 / 10
ROUTINE_ACTIONS = ("merge", "append", "extend", "ingest", "quarantine", "index", "history", "report", "cut")


def is_due(lake: Lake, stored: StoredTable, settings: Upkeep) -> bool:
    untagged = len(stored.iceberg.metadata.snapshots) - len(set(stored.refs("tag").values()))
    return untagged > DUE_AT * _limit(stored, settings) and stored.allows_expiry and not lake.can.does_upkeep


def thin(lake: Lake, name: str, settings: Upkeep, held: Collection[int | None] = ()) -> None:
    """Remove all snapshots but the newest, a series of older ones, and those that are `held` or have a name."""
    stored = expiry.with_records_saved(lake, name)
    named = {ref.snapshot_id for ref in stored.iceberg.metadata.refs.values()}
    on_main = {one.id for one in stored.lineage()}
    for head in stored.refs("branch").values():  # it can become main only by an unbroken line
        named |= {one.id for one in stored.lineage(head) if one.id not in on_main}
    if going := stored.snapshots.keys() - {*_survivors(stored, _limit(stored, settings)), *named, *held}:
        logger.info("%s: thinning out %s", name, counted(len(going), "snapshot"))
        thinned.record(lake, stored, going)
        maintenance.expire_snapshots(lake, name, ids=going)


def _limit(stored: StoredTable, settings: Upkeep) -> int:
    """Return `max_snapshots`, or more where Iceberg's own property asks for more than the newest that this keeps."""
    least = int(stored.properties.get("history.expire.min-snapshots-to-keep", 1))
    return max(settings.max_snapshots, math.ceil(least / NEWEST))


def _survivors(stored: StoredTable, limit: int) -> list[int]:
    line = list(stored.lineage())
    last_write = next((place for place, one in enumerate(line) if not one.keeps_rows), 0)
    newest = line[: max(int(NEWEST * limit), last_write + 2)]  # a check compares the last write with its parent
    in_line = {one.id for one in newest}
    older = [one for one in stored.snapshots.values() if one.id not in in_line]  # also those that a rollback undid

    def is_milestone(one: Snapshot) -> bool:
        """Whether it may be more than a merge into the snapshot before. Later ones are worked out from it."""
        parent = stored.snapshots.get(one.parent_id or 0)
        is_routine = one.keeps_rows or one.commit.action in ROUTINE_ACTIONS
        return not (is_routine and one.parent_id) or bool(parent and parent.schema_id != one.schema_id)

    milestones = _series(list(filter(is_milestone, older[1:])), line[0], int(MILESTONES * limit))
    return [one.id for one in (*newest, *_series(older, line[0], int(SERIES * limit)), *milestones)]


def _series(oldest_first: Sequence[Snapshot], current: Snapshot, count: int) -> Sequence[Snapshot]:
    """Return at most `count`, among them the oldest, spread evenly over the logarithm of their age."""
    if len(oldest_first) <= count:
        return oldest_first
    ages = [math.log(max((current.committed_at - one.committed_at).total_seconds(), 0.001)) for one in oldest_first]
    greatest, step = max(ages), (max(ages) - min(ages)) / count or 1
    series: dict[int, Snapshot] = {}
    for one, age in zip(oldest_first, ages, strict=True):
        series.setdefault(min(int((greatest - age) / step), count - 1), one)
    return list(series.values())
