"""What a sync does for each table, and which step stops which."""

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial

from lakehouse import meters
from lakehouse.config import Table
from lakehouse.derived import history, reports
from lakehouse.errors import AuditError
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.model import Cutoff, Delta
from lakehouse.model.finding import checks_on
from lakehouse.pipeline.results import TableResult
from lakehouse.replicate import logs
from lakehouse.replicate.apply import audit
from lakehouse.replicate.apply import merge as merging
from lakehouse.replicate.apply.merge import Merged, Prepared
from lakehouse.replicate.checks import advisories, integrity
from lakehouse.replicate.ingest import raw_log
from lakehouse.replicate.plan import require_whole_log
from lakehouse.replicate.schema import alter
from lakehouse.replicate.state.table_progress import Counts
from lakehouse.sources.source import Source

logger = logging.getLogger(__name__)


@dataclass
class Run:
    """One table's way through a sync."""

    lake: Lake
    table: Table
    source: Source
    result: TableResult
    only_checks: bool = False
    """Write nothing, and check in full: scan the table, and compute each report again."""
    only: Collection[str] | None = None
    """The steps that are wanted. One that is left out stops no other."""
    cutoff: Cutoff | None = None
    stopped: set[str] = field(default_factory=set)
    """Steps that have not failed, and yet stop those after them."""
    tables: dict[str, StoredTable | None] = field(default_factory=dict)
    """The Iceberg tables that its steps have loaded."""
    checked_versions: dict[str, StoredTable] = field(default_factory=dict)
    """Each of them that has nothing left to do, as it was when that was seen. The store's record speaks for these."""
    prepared: Prepared | None = None
    delta: Delta | None = None
    """The rows that its merge changed, for the history and the reports. No result holds them."""

    @cached_property
    def steps(self) -> dict[str, str | None]:
        """Its steps, in order and by the name of what they write, each with the step whose failure stops it."""
        table = self.table
        if not table.knows_key:  # it is logged, and not merged
            return {table.raw_log: None, table.upkeep_step: table.raw_log}
        followers = [table.history_table, table.upkeep_step] if table.history else [table.upkeep_step]
        return {table.raw_log: None, table.name: table.raw_log} | dict.fromkeys(followers, table.name)

    @property
    def unsound_tables(self) -> set[str]:
        """Its Iceberg tables that no report may read after the steps so far."""
        names = {name for name in self.table.iceberg_tables if self.result.stopped_at(name)}
        is_unmerged = self.table.raw_log in names | self.stopped or not self.table.knows_key
        return names | {self.table.name} if is_unmerged else names

    def note_versions(self, *names: str) -> None:
        self.checked_versions |= {name: stored for name in names if (stored := self.lake.find(name))}

    def wants(self, step: str) -> bool:
        return self.only is None or step in self.only

    def is_due(self, step: str) -> bool:
        """Whether the table has this step, and it is wanted, has yet to run, and is stopped by no earlier one."""
        if step not in self.steps or step in (*self.result.done, *self.result.failed) or not self.wants(step):
            return False
        earlier = self.steps[step]
        while earlier and not (earlier in self.stopped or self.result.stopped_at(earlier)):
            earlier = self.steps[earlier]
        return not earlier

    def attempt(self, step: str, work: Callable[[], None]) -> None:
        """Do the step's work if it is due, and record how it ended."""
        if self.is_due(step):
            with self.lake.remembering(self.tables):
                self.result.attempt(step, work)


def for_each(runs: Sequence[Run], step: Callable[[Run], None], label: str) -> None:
    """Take several tables at a time through a step."""

    def counted_step(run: Run) -> None:
        step(run)
        tally.add(1)

    if runs:
        with meters.of_tables(label, len(runs)) as tally:
            runs[0].lake.in_threads(counted_step, runs)


def log(run: Run) -> None:
    """Take the source's new changes into the raw log, and check it."""

    def work() -> None:
        if not run.only_checks:
            require_whole_log(run.lake, run.table)
            applied = alter.apply_settings(run.lake, run.table)
            run.result.taken = raw_log.take(run.lake, run.table, partial(run.source.read, applied))
        check_log(run)

    run.attempt(run.table.raw_log, work)


def merge(runs: Sequence[Run]) -> None:
    """Bring the tables up to date with their raw logs, and check them. One query decides the winners of all."""
    due = [run for run in runs if run.is_due(run.table.name)]
    for_each(due, _prepare, "Planning")
    if prepared := [run.prepared for run in due if run.prepared]:
        try:
            with meters.measuring("Merging"):
                merging.write(due[0].lake, prepared)
        except Exception:
            logger.debug("The tables go on one by one, so that only those at fault fail", exc_info=True)
    for_each(due, lambda run: run.attempt(run.table.name, partial(_commit, run)), "Merging")


def _prepare(run: Run) -> None:
    lake, table = run.lake, run.table
    if not run.only_checks and table.raw_log in run.result.done:  # that step has applied the settings
        with lake.remembering(run.tables), suppress(Exception):  # the merge meets it again, and reports it
            columns = partial(reports.delta_columns, lake.config, table.name)
            run.prepared = merging.prepare(lake, table, run.cutoff, delta_columns=columns)


def _commit(run: Run) -> None:
    refusal, prepared, run.prepared = None, run.prepared, None
    try:
        if run.only_checks:
            refusal = audit.standing_refusal(run.lake, run.table)
        else:
            with meters.measuring(f"{run.table.name}: merging"):
                run.result.merged = merging.merge(run.lake, run.table, cutoff=run.cutoff, prepared=prepared)
            run.delta = prepared.delta if prepared else None
    except AuditError as error:  # the table is as it was, and its other checks still say something
        refusal, run.result.merged = error, Merged(None, Counts(), 0)
    check_table(run, refusal)


def refresh_history(run: Run) -> None:
    """Bring the table's type 2 history up to date, if it has one."""

    def work() -> None:
        if not run.only_checks:
            with meters.measuring(f"{run.table.name}: writing its history"):
                run.result.refreshed[run.table.history_table] = history.refresh(run.lake, run.table, run.delta)
            run.note_versions(run.table.history_table)

    run.attempt(run.table.history_table, work)


def check_log(run: Run) -> None:
    """Add the checks of the raw log and quarantine to the run's result."""
    lake, table, result = run.lake, run.table, run.result
    waiting = run.source.backlog(table)
    result.held = dict(waiting.held)
    if waiting.is_unfinished:
        run.stopped.add(table.raw_log)
    elif not (waiting.pending or waiting.held or run.only_checks) and alter.has_settings(logs.load(lake, table)):
        run.note_versions(table.raw_log, table.quarantine)
    result.checked[table.raw_log] = advisories.check_log(lake, table, waiting.findings)
    result.checked[table.quarantine] = [advisories.check_quarantine(lake, table)]


def check_table(run: Run, refusal: AuditError | None = None) -> None:
    """Add the table's checks to the run's result. `refusal` is why its audit has kept a batch out."""
    lake, table, result = run.lake, run.table, run.result
    result.snapshot_id = lake.table(table.name).current_id
    due = checks_on("table", lake.config, table)
    result.checked[table.name] = [
        *integrity.check(lake, table, run.only_checks, result.merged.snapshot if result.merged else None),
        *([audit.check(lake.table(table.name), refusal)] if "audit_passes" in due else []),
        *advisories.check_merges(lake, table),
        advisories.check_files(lake, table),
        *([advisories.check_athena(lake, table)] if "athena_compatible" in due else []),
    ]
    run.note_versions(table.name)
