"""The snapshots that thinning has removed from a table or a report, as its database's state store remembers them.

Each still says what it stood for and when it was current, so `derived/past.py` can work its rows out again.
"""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import pyarrow as pa
from pydantic import TypeAdapter

from lakehouse.config import Config, Database
from lakehouse.iceberg import writers
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.model import Commit
from lakehouse.replicate.state.store import SNAPSHOTS_SCHEMA, Store


class Tenure(NamedTuple):
    """A time in which a snapshot was the table's current one, in milliseconds since 1970."""

    since: int
    until: int
    snapshot: Snapshot


_TENURE = TypeAdapter(Tenure)


@dataclass(frozen=True)
class UnthinnedTable(StoredTable):
    """A table whose snapshots include the thinned ones.

    Only those count that descend from one which is kept. So expiry, and an erase, take them along with that one.
    """

    kept: StoredTable
    tenures: Sequence[Tenure]
    """Oldest first. Iceberg cuts its own log where a snapshot is missing, so they also cover the older kept ones."""

    @cached_property
    def snapshots(self) -> dict[int, Snapshot]:
        known, found = {one.snapshot.id: one.snapshot for one in self.tenures} | self.kept.snapshots, {}
        for one in sorted(known.values(), key=lambda one: one.sequence_number):
            if self.is_kept(one.id) or one.parent_id in found:
                found[one.id] = one
        return found

    def current_at(self, moment: datetime) -> Snapshot | None:
        at = round(moment.timestamp() * 1000)
        place = bisect_right(self.tenures, at, key=lambda one: one.since)
        if place and at < self.tenures[place - 1].until:
            return self.snapshots.get(self.tenures[place - 1].snapshot.id)
        return self.kept.current_at(moment)

    def is_kept(self, snapshot_id: int | None) -> bool:
        """Whether Iceberg can read it. None stands for the table before its first snapshot."""
        return snapshot_id is None or snapshot_id in self.kept.snapshots

    def nearest_kept(self, snapshot_id: int) -> Snapshot:
        """Return the snapshot if it is kept, or else the nearest of its ancestors that is."""
        return next(one for one in self.lineage(snapshot_id) if self.is_kept(one.id))

    def current_since(self, moment: datetime) -> set[int]:
        """Return the snapshots that have been current at that moment or later."""
        at = round(moment.timestamp() * 1000)
        ids = {one.snapshot.id for one in (*self.tenures, *_logged(self.kept)) if one.until > at}
        return {*ids, self.current_id or 0} & self.snapshots.keys()


def load(lake: Lake, stored: StoredTable) -> UnthinnedTable:
    """Return the table with its thinned snapshots. Those are recorded first, so none is missing that it has lost."""
    rows = (store.rows(_owner(stored), SNAPSHOTS_SCHEMA) for store in _stores(lake, stored))
    texts = {text for some in rows for text in some["tenure"].to_pylist()}
    tenures = sorted(map(_TENURE.validate_json, texts), key=lambda one: (one.since, one.until))
    return UnthinnedTable(stored.name, stored.iceberg, stored, tenures)


def record(lake: Lake, stored: StoredTable, going: Collection[int]) -> None:
    """Remember the snapshots that are about to be removed, and the part of Iceberg's log that goes with them."""
    tenures = _logged(stored)
    last = max((place for place, one in enumerate(tenures) if one.snapshot.id in going), default=-1)
    if (lost := tenures[: last + 1]) and (stores := _stores(lake, stored)):
        texts = [_TENURE.dump_json(one).decode() for one in lost]
        stores[0].append(_owner(stored), pa.table([[one.until for one in lost], texts], schema=SNAPSHOTS_SCHEMA))


def forget_expired(lake: Lake, name: str) -> None:
    """Remove the records of the snapshots that the table no longer reaches."""
    table = load(lake, lake.table(name))
    expired = [one.until for one in table.tenures if one.snapshot.id not in table.snapshots]
    keys = pa.table({"owner": [_owner(table)] * len(expired), "newest_ms": expired})
    for store in _stores(lake, table) if expired else ():

        def attempt(store: str = store.name) -> None:
            writers.replace(lake, lake.reloaded(store), None, Commit(action="retention"), keys)

        retrying(lake, store.name, attempt, lake.config.retry.maintenance)


def _logged(stored: StoredTable) -> list[Tenure]:
    """Return the tenures in Iceberg's own log that have ended."""
    return [
        Tenure(entry.timestamp_ms, successor.timestamp_ms, stored.snapshots[entry.snapshot_id])
        for entry, successor in pairwise(stored.iceberg.history())
        if entry.snapshot_id in stored.snapshots
    ]


def _owner(stored: StoredTable) -> str:
    return f"snapshots.{stored.uuid}"


def _stores(lake: Lake, stored: StoredTable) -> list[Store]:
    """Return the stores that may have the records: a report's are in that of a table which it reads."""
    databases = _databases(lake.config, stored.name) if stored.role in ("table", "report") else []
    stores = {database.id: Store(lake, database) for database in databases}
    return [store for store in stores.values() if store.reload().table]


def _databases(config: Config, name: str) -> list[Database]:
    if report := config.reports.get(name):
        return [database for read in report.inputs for database in _databases(config, read)]
    return [table.database for table in config.table_ids(name)]
