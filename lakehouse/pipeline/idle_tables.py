"""Pass over the tables that are as their last sync left them, without opening them.

Each has a `LastSync` in its database's state store. That holds while the source's position, the settings and the
catalog's locations of the table's metadata stay the same.
"""

import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

from lakehouse.config import Database
from lakehouse.iceberg.lake import Lake
from lakehouse.model import Finding, StoreState, fingerprint
from lakehouse.model.evolution import privacy_of
from lakehouse.model.records import LastSync
from lakehouse.pipeline.table_steps import Run
from lakehouse.replicate.apply.merge import Merged
from lakehouse.replicate.ingest.raw_log import Taken
from lakehouse.replicate.state.store import Store
from lakehouse.replicate.state.table_progress import Counts
from lakehouse.upkeep import routine

LOOK_EVERY_SECONDS = 3600
"""Files can be damaged behind the catalog's back, so even an idle table is opened this often."""


class Locations:
    """Where the catalog says that tables' metadata is. One listing serves all of a sync's databases."""

    def __init__(self, lake: Lake) -> None:
        self._lake, self._listed = lake, cache(lake.metadata.locations)

    def of(self, database: Database, names: Sequence[str]) -> dict[str, str | None]:
        """Return each table's metadata file, or None if it does not exist."""
        lake, found = self._lake, dict[str, str | None]()
        for name in names:
            is_bookkeeping = name.startswith(database.bookkeeping_prefix)
            listed = self._listed(lake.config.namespace if is_bookkeeping else database.name)
            if listed is not None:
                found[name] = listed.get(".".join(lake.config.locate(name)))
            else:  # this catalog takes a call for each table
                found[name] = stored.iceberg.metadata_location if (stored := lake.find(name)) else None
        return found


class IdleTables:
    """Which of a database's tables a sync passes over, and the records that let the next sync do so."""

    def __init__(self, lake: Lake, database: Database, runs: Sequence[Run]) -> None:
        self._lake, self._database, self._runs = lake, database, runs
        self._store, self._began_with = Store(lake, database), StoreState()
        self.records: dict[str, LastSync] = {}
        """Those of the tables that are passed over."""

    def skip(self, locations: Locations) -> None:
        """Give each table that is as its last sync left it the result of that sync, so that no step opens it."""
        with suppress(Exception):  # each table's own steps meet that trouble again, and report it
            self._began_with = self._store.state
            if self._store.table and self._runs:
                self._store.append_deferred()
            for run in self._runs:
                last = self._began_with.last_sync.get(run.table.name)
                if last and self._is_current(run, last, locations):
                    self.records[run.table.name] = last
                    _repeat(last, run)

    def save(self, opened: Sequence[Run]) -> None:
        """Store, in one commit, the record of each of these tables that has nothing left to do."""
        # Where only Spark can commit, a sync that had no work does not start it for this.
        has_worked = any(
            run.result.taken != Taken() or (run.result.merged and run.result.merged.snapshot) for run in opened
        )
        if not (opened and (self._lake.metadata.writer or has_worked)):
            return
        self._store.append_deferred()
        records: dict[str, LastSync | None] = {run.table.name: last for run in opened if (last := self._last_sync(run))}
        if records:
            self._store.save(StoreState(last_sync=records))

    def _last_sync(self, run: Run) -> LastSync | None:
        """Return the record of a table whose steps have all run, and have left it nothing to do."""
        table, result, position = run.table, run.result, run.source.position(run.table)
        is_done = result.succeeded and set(run.steps) <= {*result.done, table.upkeep_step}  # that one's time is below
        if not (is_done and position and run.checked_versions.keys() == set(_own_tables(run))):
            return None
        if table.knows_key and run.checked_versions[table.name].current_id != result.snapshot_id:
            return None
        log, limit = run.checked_versions[table.raw_log].uuid, run.cutoff.limits.get(table.name) if run.cutoff else None
        reasons = self._began_with.reasons_by_log.get(log, {})
        if reasons != self._store.state.reasons_by_log.get(log, {}) or (limit and (limit.waiting or limit.is_unloaded)):
            return None
        with self._lake.remembering(run.tables):
            upkeep = routine.next_due(self._lake, table)
        times = [upkeep.timestamp() if upkeep else None, *(one.due_at for one in reasons.values())]
        if (due_at := min([time.time() + LOOK_EVERY_SECONDS, *filter(None, times)])) <= time.time():
            return None
        locations = {name: stored.iceberg.metadata_location for name, stored in run.checked_versions.items()}
        checked = {
            name: [one.check if one == Finding.unless(one.check, None) else one for one in findings]
            for name, findings in result.checked.items()
            if name in run.checked_versions
        }
        return LastSync(
            log=log,
            log_snapshot=run.checked_versions[table.raw_log].current_id,
            position=position,
            fingerprint=self._fingerprint(run, log, locations),
            due_at=due_at,
            snapshot_id=result.snapshot_id,
            limit=limit,
            checked=checked,
        )

    def _is_current(self, run: Run, last: LastSync, locations: Locations) -> bool:
        return (
            all(map(run.wants, run.steps))
            and 0 < last.due_at - time.time() <= LOOK_EVERY_SECONDS
            and last.position == run.source.position(run.table)
            and last.fingerprint == self._fingerprint(run, last.log, locations.of(self._database, _own_tables(run)))
        )

    def _fingerprint(self, run: Run, log: str, locations: Mapping[str, str | None]) -> str:
        table, reasons = run.table, self._began_with.reasons_by_log.get(log, {})
        settings = [
            _version(),
            self._lake.config.model_dump_json(include={"retry", "catalog"}),
            table.model_dump_json(),
            repr((table.id, table.knows_key, table.source_schema, self._database.consistent)),
            privacy_of(table, ()).key_digest,
        ]
        return fingerprint(settings, {name: one.model_dump_json() for name, one in reasons.items()}, locations)


def _own_tables(run: Run) -> list[str]:
    """Return the Iceberg tables that the table's own steps write."""
    table = run.table
    return table.iceberg_tables if table.knows_key else [table.raw_log, table.quarantine]


def _repeat(last: LastSync, run: Run) -> None:
    """Give the run the result that its steps would come to."""
    table, result = run.table, run.result
    result.done, result.taken, result.snapshot_id = list(run.steps), Taken(), last.snapshot_id
    result.merged = Merged(None, Counts(), 0) if table.name in result.done else None
    result.refreshed = dict.fromkeys({table.history_table} & set(result.done))
    for name, findings in last.checked.items():
        result.checked[name] = [Finding.unless(one, None) if isinstance(one, str) else one for one in findings]


@cache
def _version() -> str:
    try:
        return version("lakehouse")
    except PackageNotFoundError:
        return ""
