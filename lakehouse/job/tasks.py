"""The pieces of Dagster's work that need Spark. Each runs in Dagster's own process, or is sent to a job as JSON."""

from collections.abc import Iterator
from datetime import date

import msgspec

from lakehouse.errors import ConfigError
from lakehouse.pipeline import sync
from lakehouse.pipeline.publishing.merge import merge
from lakehouse.pipeline.recovery import database_rollback, timeline
from lakehouse.pipeline.results import TableResult
from lakehouse.pipeline.roster import Roster
from lakehouse.pipeline.upkeep import compaction


class Sync(msgspec.Struct, tag=True):
    """Run the sync's steps, or `only` some."""

    tables: list[str]
    only: list[str] | None = None
    only_checks: bool = False

    def run(self, roster: Roster) -> Iterator[TableResult]:
        present = []
        for name in self.tables:
            try:
                present += [name] if sync.is_derived(roster.lake.config, name) else roster.names([name])
            except ConfigError as error:  # it has left the configuration since the definitions were loaded
                yield TableResult(name, failed={name: error})
        if present:
            yield from sync.each_result(roster, present, self.only, self.only_checks)


class Compact(msgspec.Struct, tag=True):
    """Compact the days from `first` to `last`. One table's trouble stops no other."""

    tables: list[str]
    first: date
    last: date

    def run(self, roster: Roster) -> Iterator[TableResult]:
        for name in self.tables:
            try:
                rewritten = compaction.compact_days(roster.lake, roster.table(name), self.first, self.last)
            except Exception as error:
                yield TableResult(name, failed={name: error})
            else:
                yield TableResult(name, files_rewritten=sum(rewritten.values()))


class Merge(msgspec.Struct, tag=True):
    """Merge what the raw log holds and the table does not yet."""

    table: str

    def run(self, roster: Roster) -> Iterator[TableResult]:
        yield TableResult(self.table, merged=merge(roster.lake, roster.table(self.table)))


class Rollback(msgspec.Struct, tag=True):
    """Roll a table or a database back. `refreshed` has each restored table's new snapshot too."""

    name: str
    to: str

    def run(self, roster: Roster) -> Iterator[TableResult]:
        lake = roster.lake
        if self.name in lake.config.databases and self.name not in lake.config.tables:
            results = database_rollback.rollback(lake, database_rollback.plan(roster, self.name, self.to))
        else:
            results = [timeline.rollback(lake, roster.table(self.name), self.to)[1]]
        for result in results:
            if result.kind == "table":
                result.refreshed = {result.name: lake.table(result.name).current, **result.refreshed}
            yield result


Task = Sync | Compact | Merge | Rollback
CHECKING = "The checks"


def activity(task: Task) -> str:
    """Return what alerts call the task's work, unless that is a sync."""
    if isinstance(task, Compact):
        return "The compaction"
    return CHECKING if isinstance(task, Sync) and task.only_checks else ""
