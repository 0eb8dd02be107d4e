"""`verify`, for the command and the job: compare each table with the best that there is, and mend what differs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from lakehouse.config import Table
from lakehouse.model import PROOF, Reason
from lakehouse.operations import proof
from lakehouse.pipeline import after_commands
from lakehouse.pipeline.results import TableResult
from lakehouse.replicate import logs
from lakehouse.replicate.checks import verify
from lakehouse.replicate.state import ledgers
from lakehouse.sources.lookup import Sources
from lakehouse.wording import tallied

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class Verification:
    """A table with a `url` is proven against its source, and any other against its raw log, unless told otherwise."""

    def __init__(
        self, sources: Sources, tables: Sequence[Table], against: verify.Against | None = None, is_offline: bool = False
    ) -> None:
        self._lake, self._tables, self._against = sources.lake, tables, against
        self._live = [table for table in tables if table.database.url and not (is_offline or against)]
        self.proofs: dict[str, proof.Proof] = {}
        self.results: Sequence[TableResult] = []
        """Of the syncs that the last step ran, or of the reports that followed it."""
        self.differences: dict[str, DataFrame] = {}
        self.verdicts: dict[str, str] = {}
        """What `prove` or `repair` has last said, by table."""
        self.wrong: list[Table] = []
        self._counts: dict[str, dict[str, int]] = {}

    def prove(self) -> None:
        """Sync and prove the tables that have a live source."""
        proofs = proof.Proofs(self._lake)
        self._take(proofs.prove(self._live), proofs.results)

    def compare_others(self) -> Iterator[tuple[str, str]]:
        """Yield each table's name and verdict, as soon as it is known."""
        for table in (table for table in self._tables if table not in self._live):
            found = self.differences[table.name] = verify.verify(self._lake, table, self._against).differences
            counts = self._counts[table.name] = verify.counts_of(found)
            if counts:
                self.wrong.append(table)
            else:
                self._clear_check(table)
            yield table.name, tallied(counts) or "no differences"

    def fail_checks(self) -> None:
        """Have the wrong tables without a `url` fail `equals_source`, unless as many differences were dismissed."""
        for table in (table for table in self.wrong if not table.database.url):
            log, counts = logs.load(self._lake, table), self._counts[table.name]
            last, count = log.reasons.get(PROOF), sum(counts.values())
            if not (last and last.is_dismissed and count <= (last.count or 0)):
                text = f"It differs from its raw log: {tallied(counts)}."
                generation = ledgers.load(self._lake, table).generation
                reason = Reason(text=text, check="equals_source", count=count, generation=generation)
                log.set_reasons({PROOF: reason})

    def repair(self) -> None:
        """Undo outside edits, and then read from the source what still differs."""
        wrong, self.wrong, proofs = self.wrong, [], proof.Proofs(self._lake)
        for table in wrong:
            verify.repair(self._lake, table, self._against)
            self._clear_check(table)
        proofs.results = after_commands.follow(self._lake, wrong)
        self.verdicts = {table.name: "repaired" for table in wrong}
        self._take(proofs.mend([table for table in wrong if table in self._live], is_approved=True), proofs.results)

    def _take(self, proofs: Sequence[proof.Proof], results: Sequence[TableResult]) -> None:
        self.results = proof.with_checks(self._lake, results, proofs)
        for one in proofs:
            self.proofs[one.table.name], self.verdicts[one.table.name] = one, str(one)
            if one.differences:
                self.differences[one.table.name] = one.differences
                self.wrong.append(one.table)

    def _clear_check(self, table: Table) -> None:
        if not table.database.url and PROOF in (log := logs.load(self._lake, table)).reasons:
            log.set_reasons({PROOF: None})
