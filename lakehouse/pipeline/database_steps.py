"""What a sync does once for a whole database: find its cutoff, record its cut, and save its state."""

import logging
from collections.abc import Callable, Collection, Sequence
from functools import partial

from lakehouse.config import Database
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.spark import failures
from lakehouse.model import Cutoff, Finding, StoreState
from lakehouse.pipeline.idle_tables import IdleTables
from lakehouse.pipeline.results import TableResult
from lakehouse.pipeline.table_steps import Run
from lakehouse.replicate import cuts
from lakehouse.replicate.state.store import Store
from lakehouse.sources import catalogued
from lakehouse.sources.lookup import Sources
from lakehouse.wording import some_of

logger = logging.getLogger(__name__)
CHECK = "cut_advances"


class DatabaseRun:
    """One database's way through a sync."""

    def __init__(
        self,
        sources: Sources,
        database: Database,
        runs: Sequence[Run],
        unreadable: Sequence[TableResult],
        only_checks: bool,
        is_cut_wanted: bool,
    ) -> None:
        """No cut is wanted of a sync that is limited to steps which merge none of the database's tables."""
        self._records_cut = is_cut_wanted and bool(database.cuts_table)
        self._sources, self._lake, self.database = sources, sources.lake, database
        self._runs, self._unreadable, self._only_checks = runs, unreadable, only_checks
        self._store = Store(self._lake, database)
        self.idle = IdleTables(self._lake, database, () if only_checks else runs)
        self._cutoff: Cutoff | None = None
        self._of_source: list[Finding] = []
        self._result = cuts_result(database)
        self.result_for_upkeep: TableResult | None = None
        """Where the upkeep of the database's own tables is reported, once the sync may have written to them."""

    @property
    def results(self) -> list[TableResult]:
        """That of its table of cuts, if it is to record one."""
        return [self._result] if self._records_cut else []

    def begin(self) -> None:
        """Have the source get ready, if any table is to be read. If it cannot, none is opened."""
        due = [run for run in self._runs if run.wants(run.table.raw_log)]
        try:
            if (due or self._unreadable) and not self._only_checks:
                self._sources.source_of(self.database).begin_round()
        except Exception as error:
            for run in due:
                run.result.failed[run.table.raw_log] = error

    def acknowledge(self) -> None:
        """Let the source's log go as far as the raw logs have it, and check how much of it is still kept."""
        source, results = (
            self._sources.source_of(self.database),
            [*(run.result for run in self._runs), *self._unreadable],
        )
        try:
            if not self._only_checks:
                source.acknowledge({result.name: result.errors[0] for result in results if result.errors})
            self._of_source = source.findings() if self._records_cut else []
        except Exception as error:  # the source keeps its log for longer
            if any(result.succeeded for result in results):
                logger.warning("%s: the next sync lets its log go: %s", self.database.name, failures.brief(error))

    def find_cutoff(self) -> None:
        """Let a consistent database's tables be merged up to the last whole transaction. If any log failed, none is."""
        if self._only_checks or not (self._records_cut and self.database.consistent):
            return
        if not self._unreadable and all(run.result.succeeded for run in self._runs):
            try:
                self._cutoff = self._moved_cutoff()
            except Exception as error:
                self._result.failed[self._result.name] = error
        for run in self._runs:
            name = run.table.name
            run.tables.clear()
            run.cutoff = self._cutoff
            if not self._cutoff:
                run.stopped.add(run.table.raw_log)
            elif name in self.idle.records and self.idle.records[name].limit != self._cutoff.limits.get(name):
                del self.idle.records[name]  # a racing sync has logged changes of it
                run.result.done = [run.table.raw_log]

    def record_cut(self) -> None:
        """Record the snapshots that the tables' checks have passed as the database's next cut.

        A table that failed stays as it was in the last one, or holds a consistent database's back.
        """
        database, result = self.database, self._result

        def check() -> None:
            result.checked[result.name] = [check_cut(self._sources, database)]

        if not self._records_cut or result.failed:
            return
        if self._only_checks:
            if database.consistent:
                result.attempt(result.name, check)
            return
        results = [*(run.result for run in self._runs), *self._unreadable]
        checked = {one.name: one.snapshot_id for one in results if one.name in one.done}
        failed = sorted(one.name for one in results if not one.succeeded and one.name not in checked)
        is_held = database.consistent and (failed or not self._cutoff)
        obstacle = f"failed: {some_of(failed, 5)}. Mend that, then sync" if is_held else None
        record_cut(self._lake, database, result, checked, self._cutoff, obstacle, self.idle.records)

    def finish(self) -> None:
        """Tell the source which tables are out of step, and save where all stand, in one commit of the store."""
        if self._of_source:
            self._result.checked[self._result.name] = [
                *self._result.checked.get(self._result.name, ()),
                *self._of_source,
            ]
        logged = [run for run in self._runs if run.table.raw_log in run.result.done]
        if self._only_checks or not (logged or self._result.cut):
            return
        opened = [run for run in logged if run.table.name not in self.idle.records]
        try:
            for run in logged:
                if any(finding.check == "in_step" and not finding.passed for finding in run.result.findings):
                    run.source.doubt(run.table)
            self.idle.save(opened)
        except Exception as error:  # it only costs a look
            logger.warning("%s: the next sync saves its position: %s", self.database.name, failures.brief(error))
        if self._result.cut or any(run.wants(run.table.upkeep_step) for run in opened):
            self.result_for_upkeep = self._result if self._records_cut else logged[0].result

    def _moved_cutoff(self) -> Cutoff:
        store, source = self._store, self._sources.source_of(self.database)
        limits = store.state.cutoff.limits  # a slower run may have put earlier ones back
        is_idle = (
            sum(last.limit == limits.get(name) for name, last in self.idle.records.items()) == len(self._runs)
            and store.state.cutoff.is_at_end
            and not source.has_new_boundaries()
        )
        cuts.require_no_rollback(store if is_idle else store.reload())
        cutoff = last = store.state.cutoff
        finding = Finding.unless(CHECK, None)
        if not is_idle:
            cutoff, finding = source.cutoff([run.table for run in self._runs], last)
            cutoff = cutoff.model_copy(update={"is_at_end": finding.passed and not finding.figures})
        if cutoff != last:  # before any merge, or a rollback after a kill would undo only a part of a transaction
            store.save(StoreState(cutoff=cutoff))
        self._result.checked[self._result.name] = [finding]
        return cutoff


def check_cut(sources: Sources, database: Database) -> Finding:
    """Return whether a consistent database's cut can advance, and change nothing."""
    tables = []
    for name in sources.names_in(database):
        try:
            tables.append(sources.table(name))
        except LakehouseError:
            return Finding(CHECK, False, f"No cut of {database.name} is recorded, as {name} cannot be read.")
    return sources.source_of(database).cutoff(tables, Store(sources.lake, database).state.cutoff)[1]


def record_cut(
    lake: Lake,
    database: Database,
    result: TableResult,
    checked: cuts.Snapshots,
    cutoff: Cutoff | None,
    obstacle: str | None,
    idle: Collection[str] = (),
    ends_rollback: bool = False,
) -> None:
    """Record the `checked` snapshots as the next cut, after a sync or a command, and say in `result` how that ended.

    An `obstacle` says which tables hold it back, and fails the check instead.
    """
    if obstacle:
        trouble = f"No cut of {database.name} is recorded, as tables {obstacle}."
        result.checked[result.name] = [Finding.unless(CHECK, trouble)]
        return
    members = partial(catalogued.names, lake, database)
    choose: Callable[[cuts.Cut | None], cuts.Snapshots | None] = partial(cuts.newest_snapshots, lake, checked, members)
    if cutoff:
        choose = partial(cuts.snapshots_at_cutoff, lake, checked, members, cutoff, idle)

    def work() -> None:
        cut = cuts.record(lake, database, choose, cutoff.transaction if cutoff else None, ends_rollback)
        result.cut = cut.number if cut else None

    result.attempt(result.name, work)


def cuts_result(database: Database) -> TableResult:
    return TableResult(database.cuts_table or "", kind="cuts")
