"""Prove a database's tables against its server, record what that finds, and mend what differs."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from lakehouse import meters
from lakehouse.config import Database, Table
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.spark import failures
from lakehouse.model import PROOF, Batches, Progress, Reason
from lakehouse.operations import live
from lakehouse.pipeline import sync
from lakehouse.pipeline.results import TableResult, together
from lakehouse.replicate import logs
from lakehouse.replicate.checks import advisories, verify
from lakehouse.replicate.state import table_progress
from lakehouse.sources.live.comparison import Comparison, Suspects
from lakehouse.sources.live.visit import Visit
from lakehouse.sources.lookup import Sources, with_server
from lakehouse.wording import counted, tallied

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

logger = logging.getLogger(__name__)
SNAPSHOT_SECONDS = 300
"""The source cannot vacuum past a snapshot, so no table is begun under an older one."""


@dataclass
class Proof:
    """What came of comparing one table with its source."""

    table: Table
    at: float
    """When the source was as the table has it."""
    differences: DataFrame | None = None
    """As `verify.differences_between` gives them, if there are any."""
    counts: dict[str, int] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    """What could not be compared, and why."""
    suspects: Suspects | None = None
    progress: Progress = field(default_factory=Progress)
    """That of the table's snapshot which was compared."""
    explained_by: Batches = field(default_factory=Batches)
    is_given_up: bool = False

    def judge(self, suspects: Suspects | None, lake: Lake) -> None:
        found = suspects.differences(logs.load(lake, self.table)) if suspects else None
        self.counts = verify.counts_of(found) if found else {}
        self.differences = found if self.counts else None

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """One table's trouble stops no other's proof. The text of an error that is not ours may quote a row."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, LakehouseError):
                logger.warning("%s: %s", self.table.name, failures.describe(error))
            why = str(error) if isinstance(error, LakehouseError) else "the comparison failed. See the log"
            self.differences, self.counts, self.suspects, self.is_given_up = None, {}, None, True
            self.left_out = [f"any row, as {why.rstrip('.')}"]

    def __str__(self) -> str:
        when = datetime.fromtimestamp(self.at, UTC).isoformat(timespec="seconds")
        verdict = f"It differs from the source as of {when}: {tallied(self.counts)}." if self.counts else ""
        if self.left_out:
            return f"{verdict} Not compared with the source: {'; '.join(self.left_out)}.".lstrip()
        return verdict or f"Equal to the source as of {when}."


class Proofs:
    """Each comparison follows a sync, whose `results` are kept for the caller to report."""

    def __init__(self, lake: Lake) -> None:
        self._lake = lake
        self.results: list[TableResult] = []

    def prove(self, tables: Sequence[Table], deadline: float = math.inf, are_mended: bool = False) -> list[Proof]:
        """Compare the tables in this order, and begin none after the deadline, which is on the monotonic clock."""
        proofs = list[Proof]()
        for database in {table.database.id: table.database for table in tables}.values():
            left = [table for table in tables if table.database.id == database.id]
            while left and (not proofs or time.monotonic() < deadline):
                done = self._under_one_snapshot(database, left, min(deadline, time.monotonic() + SNAPSHOT_SECONDS))
                for proof in done:
                    _record(self._lake, proof, are_mended)
                proofs, left = proofs + done, left[len(done) :]
        return proofs

    def mend(self, wrong: Sequence[Table], is_approved: bool) -> list[Proof]:
        """Read the tables from the source again, and return their new proofs."""
        for name in {table.database.name for table in wrong}:
            own = [table.name for table in wrong if table.database.name == name]
            live.make_due(self._lake, name, own, "it differed from the source", is_approved=is_approved)
        return self.prove(wrong, are_mended=True)

    def _under_one_snapshot(self, database: Database, tables: Sequence[Table], deadline: float) -> list[Proof]:
        lake, proofs = self._lake, list[Proof]()
        with ExitStack() as snapshot:
            source = with_server(lake, database, snapshot=snapshot)
            results = self._sync(Sources(lake, streams={database.id: source}), tables)
            visit = source.last_visit
            for table in meters.each_table(tables, "Comparing"):
                proofs.append(proof := Proof(table, visit.taken_at if visit else time.time()))
                with proof.attempt(), meters.measuring(f"{table.name}: comparing"):
                    _compare(lake, visit, results[table.name], proof)
                if time.monotonic() > deadline:
                    break
        if visit and not (database.is_live and visit.server.shares_snapshots):
            self._let_catch_up(proofs, 0 if database.is_live else database.max_lag_seconds)
        return proofs

    def _let_catch_up(self, proofs: Sequence[Proof], patience: float) -> None:
        """The source was ahead of the tables. Sync until the changes explain what differs, or explain no more."""
        fewest, since, is_last = math.inf, time.monotonic(), False
        while not is_last and (unsure := [proof for proof in proofs if proof.counts]):
            if (count := sum(sum(proof.counts.values()) for proof in unsure)) < fewest:
                fewest, since = count, time.monotonic()
                if patience:
                    logger.info("Waiting up to %g s for files that explain %s", patience, counted(count, "difference"))
            waited = time.monotonic() - since
            time.sleep(max(0, min(1 + waited / 10, patience - waited)))
            is_last = time.monotonic() >= since + patience
            results = self._sync(Sources(self._lake), [proof.table for proof in unsure])
            for proof in unsure:
                with proof.attempt():
                    _look_again(self._lake, results[proof.table.name], proof)

    def _sync(self, sources: Sources, tables: Sequence[Table]) -> dict[str, TableResult]:
        results = sync.sync(sources, [table.name for table in tables])
        self.results = together(self.results, results)
        return {result.name: result for result in results}


def audit(sources: Sources, names: Sequence[str]) -> Iterator[TableResult]:
    """Prove and mend those of these tables and databases, or of all, that have a `url`. Yields what was done."""
    lake = sources.lake
    for database in (one for one in lake.config.all_databases if one.url):
        tables = []
        for name in sources.names_in(database):
            with suppress(LakehouseError):  # the audit's other checks say what is wrong with it
                is_wanted = not names or {name, database.name} & set(names)
                tables += [table] if is_wanted and logs.find(lake, table := sources.table(name)) else []
        yield from _audit(lake, database, tables)


def _audit(lake: Lake, database: Database, tables: Sequence[Table]) -> Iterator[TableResult]:
    """Prove tables for `proof_minutes`, those first that have waited longest."""
    deadline = time.monotonic() + 60 * database.proof_minutes
    tried = {table.name: last.at if (last := logs.load(lake, table).reasons.get(PROOF)) else 0 for table in tables}
    proofs = Proofs(lake)
    found = proofs.prove(sorted(tables, key=lambda table: tried[table.name]), deadline)
    verdicts = {one.table.name: logs.load(lake, one.table).reasons[PROOF] for one in found if one.counts}
    wrong = {name for name, verdict in verdicts.items() if not (verdict.is_dismissed or verdict.is_past_mending)}
    try:
        proofs.mend([table for table in tables if table.name in wrong], is_approved=False)
    except LakehouseError as error:
        yield TableResult(database.name, failed={database.name: error})
    yield from with_checks(lake, proofs.results, found)


def with_checks(lake: Lake, results: Sequence[TableResult], proofs: Sequence[Proof]) -> Sequence[TableResult]:
    """Return the results of the syncs, with what the proofs have found since."""
    tables = {proof.table.name: proof.table for proof in proofs}
    for result in (result for result in results if result.name in tables and result.name in result.checked):
        finding = advisories.check_proof(logs.load(lake, tables[result.name]))
        result.checked[result.name] = [finding if f.check == finding.check else f for f in result.checked[result.name]]
    return results


def _compare(lake: Lake, visit: Visit | None, result: TableResult, proof: Proof) -> None:
    """Compare the table as the sync has left it."""
    table = proof.table
    _require_merged(result)
    if not visit or table.name not in visit.outlines:
        raise LakehouseError("the source does not have it")
    if visit.why_no_snapshot:
        raise LakehouseError(visit.why_no_snapshot)
    stored = lake.table(table.name)
    if result.snapshot_id:
        proof.progress = table_progress.at(stored, stored.snapshots[result.snapshot_id]) or Progress()
    comparison = Comparison(visit, logs.load(lake, table), result.snapshot_id)
    proof.suspects, proof.left_out = comparison.suspects(), comparison.left_out
    proof.judge(proof.suspects, lake)
    if proof.counts and visit.may_lag(table):
        raise LakehouseError(f"its changes are not in the log, and it may lag. Run `lakehouse resync {table.name}`")


def _look_again(lake: Lake, result: TableResult, proof: Proof) -> None:
    """Drop the differences that are explained by the changes which the table has taken since it was compared."""
    _require_merged(result)
    later = table_progress.of(lake.table(proof.table.name)).live - proof.progress.live
    if proof.suspects and later and later != proof.explained_by:
        proof.explained_by = later
        proof.judge(proof.suspects.without_lag(logs.load(lake, proof.table), later), lake)


def _require_merged(result: TableResult) -> None:
    if result.errors:
        raise LakehouseError("its sync failed")
    if not result.merged or any(one.check == "audit_passes" and not one.passed for one in result.findings):
        raise LakehouseError("its changes are held back. See `lakehouse status`")


def _record(lake: Lake, proof: Proof, is_mended: bool) -> None:
    """What was dismissed or is past mending stays so until more rows differ. Giving up clears no difference."""
    if not (log := logs.find(lake, proof.table)):
        return
    last = log.reasons.get(PROOF) or Reason(text="", check="equals_source", is_dismissed=True)
    now, count = last.model_copy(update={"at": proof.at}), sum(proof.counts.values())
    if not (proof.is_given_up and last.count):
        is_known = count <= (last.count or 0)
        now.text, now.count, now.is_dismissed = str(proof), count, not count or (is_known and last.is_dismissed)
        now.is_past_mending = bool(count) and (is_mended or (is_known and last.is_past_mending))
        now.equal_at = last.equal_at if count or proof.left_out else proof.at
    log.set_reasons({PROOF: now})
