"""Which snapshot of each input a report should read, and which it did read. None of this needs Spark."""

import difflib
from collections.abc import Collection
from datetime import UTC, datetime, time, timedelta

from lakehouse.config import Report
from lakehouse.errors import ConfigError, LakehouseError
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.model import Commit, Progress
from lakehouse.replicate import cuts
from lakehouse.replicate.cuts import Snapshots
from lakehouse.replicate.state import table_progress

CLOCK_INTERVAL = timedelta(minutes=5)
"""How soon a report that reads the time of day asks for a refresh, though no input has changed."""


class NotSyncedError(LakehouseError):
    """An input can be read once its own table or database has been synced."""


class Inputs:
    """The snapshots to read at one moment: a database's tables at its latest cut, and any other as it is now."""

    def __init__(self, lake: Lake) -> None:
        self._lake = lake
        self._cuts: dict[str, cuts.Cut | None] = {}
        self._tables: dict[str, StoredTable | None] = {}

    def of(self, report: Report) -> Snapshots:
        """Return the snapshot of each of the report's inputs. Raises LakehouseError if one cannot be read yet."""
        return {name: self._snapshot(report, name) for name in report.inputs}

    def stored(self, name: str) -> StoredTable | None:
        if name not in self._tables:
            self._tables[name] = self._lake.find(name)
        return self._tables[name]

    def is_fresh(self, report: Report) -> bool:
        """Whether the report was computed from the rows that `of` gives, and the clock has not outdated it."""
        stored = self.stored(report.name)
        before, due = recorded(report, stored), clock_due(report, stored)
        if before is None or (due and due <= datetime.now(UTC)):
            return False
        return all(self._same_rows(name, before[name], now) for name, now in self.of(report).items())

    def stale_upstream(self, report: Report) -> list[Report]:
        """Return the reports that it reads, however indirectly, which are behind these snapshots."""
        read = [self._lake.config.reports[name] for name in report.inputs if name in self._lake.config.reports]
        return [one for one in read if self.stale_upstream(one) or not self.is_fresh(one)]

    def _snapshot(self, report: Report, name: str) -> int | None:
        ids = self._lake.config.table_ids(name)
        databases = [one.database for one in ids if one.name == name and one.database.cuts_table]
        for database in databases:
            if (cut := self._cut(database.name)) and name in cut.snapshots:
                return cut.snapshots[name]
        stored = self.stored(name)
        if stored is None:
            if name in self._lake.config.declared_names or (databases and not self._cuts[databases[0].name]):
                raise NotSyncedError(f"The report {report.name} waits for the first sync of {name}.")
            known = [table for cut in self._cuts.values() if cut for table in cut.snapshots]
            near = "".join(f" Did you mean `{one}`?" for one in difflib.get_close_matches(name, known, n=1))
            raise ConfigError(f"Correct the report {report.name}: it reads {name}, which does not exist.{near}")
        if databases and databases[0].consistent and stored.role == "table":
            raise LakehouseError(
                f"The report {report.name} reads {name}, which is in no cut yet. "
                f"Run `lakehouse sync {databases[0].name}`, and mend what holds the cut back."
            )
        return self._of_history(report, stored) if stored.role == "history" else stored.current_id

    def _of_history(self, report: Report, history: StoredTable) -> int | None:
        """Return the snapshot to read of a history. In a consistent database, it stands for the same as the cut."""
        owner = next((one for one in self._lake.config.table_ids(history.name) if one.database.consistent), None)
        if not (owner and (table := self.stored(owner.name))):
            return history.current_id
        cut = self._cut(owner.database.name)
        if cut and owner.name in cut.snapshots:
            snapshot = table.snapshots.get(cut.snapshots[owner.name] or 0)
            wanted = table_progress.at(table, snapshot) if snapshot else Progress()
            if wanted and table_progress.of(history).live == wanted.live:
                return history.current_id
            for earlier in history.lineage():
                if wanted and (then := table_progress.at(history, earlier)) and then.live == wanted.live:
                    return earlier.id
        raise NotSyncedError(f"The report {report.name} waits for {history.name} and the latest cut to agree.")

    def _cut(self, database: str) -> cuts.Cut | None:
        if database not in self._cuts:
            self._cuts[database] = cuts.latest(self._lake, database)
        return self._cuts[database]

    def _same_rows(self, name: str, earlier: int | None, later: int | None) -> bool:
        if earlier == later:
            return True
        stored = self.stored(name)
        return bool(stored and same_rows(stored, earlier, later))


def same_rows(stored: StoredTable, one: int | None, other: int | None) -> bool:
    """Whether nothing but compaction lies between two snapshots. None stands for the table before its first."""
    return one == other or bool(one and other and (stored.has_rows_of(one, other) or stored.has_rows_of(other, one)))


def require_sound(lake: Lake, report: Report, besides: Collection[str]) -> None:
    """Refuse to read a declared table that failed its last check. A cut never holds such a snapshot."""
    for name in report.inputs:
        if name in lake.config.reports:
            require_sound(lake, lake.config.reports[name], besides)
        elif name in lake.config.tables and name not in besides:
            stored = lake.find(name)
            if stored and stored.state.checked == "failed":
                raise LakehouseError(
                    f"The report {report.name} reads {name}, which failed its last check. See `lakehouse sync {name}`."
                )


def stale(lake: Lake, reports: list[Report]) -> list[Report]:
    """Return those of the reports that a refresh would change. One whose inputs cannot be read yet is left out."""
    inputs = Inputs(lake)

    def is_stale(report: Report) -> bool:
        try:
            inputs.of(report)
            return not inputs.is_fresh(report) or bool(inputs.stale_upstream(report))
        except LakehouseError:
            return False

    return list(filter(is_stale, reports))


def recorded(report: Report, stored: StoredTable | None) -> Snapshots | None:
    """Return what the report's rows were computed from, or None if they are not those of today's query."""
    written = last_write(stored)
    is_current = written and written.query == report.fingerprint and sorted(written.inputs or ()) == report.inputs
    return written.inputs if written and is_current else None


def clock_due(report: Report, stored: StoredTable | None) -> datetime | None:
    """Return when the clock alone outdates the report's rows, or None if it never does."""
    written = last_write(stored)
    if not (written and report.query.clock):
        return None
    if not written.as_of:
        return datetime.fromtimestamp(0, UTC)
    if report.query.clock == "time":
        return written.as_of + CLOCK_INTERVAL
    return datetime.combine(written.as_of.date() + timedelta(days=1), time(), UTC)  # Spark's sessions are in UTC


def last_write(stored: StoredTable | None) -> Commit | None:
    """Return the commit that gave the report its rows."""
    return stored.last_write.commit if stored and stored.last_write else None
