"""What a sync did."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from lakehouse.errors import DONE, INPUT_SET_ASIDE, failure_status
from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.model import Finding
from lakehouse.replicate.apply.merge import Merged
from lakehouse.replicate.ingest.raw_log import Taken
from lakehouse.replicate.state.table_progress import Counts


@dataclass
class TableResult:
    """What happened to one table. Steps go by the name of what they write.

    A joined report and a database's table of cuts belong to no other table, so each has a result of its own.
    """

    name: str
    taken: Taken | None = None
    """What went into the raw log and quarantine. None if that step did not finish."""
    held: dict[str, str] = field(default_factory=dict)
    """Why each of these files is held."""
    merged: Merged | None = None
    refreshed: dict[str, Snapshot | None] = field(default_factory=dict)
    """The new snapshot of each report and of the history, or None if it was up to date."""
    files_rewritten: int = 0
    checked: dict[str, list[Finding]] = field(default_factory=dict)
    """What the checks found, by the table that they are about."""
    done: list[str] = field(default_factory=list)
    """The steps that finished with no blocking check failed."""
    failed: dict[str, Exception] = field(default_factory=dict)
    kind: Literal["table", "report", "cuts", "notes", "checks"] = "table"
    snapshot_id: int | None = None
    """The table's snapshot that its checks were about."""
    refreshed_how: dict[str, str] = field(default_factory=dict)
    """For each report that was refreshed: "from 12 changed rows", or "in full, because ..."."""
    cut: int | None = None
    """The number of the cut that this sync recorded, if this is a table of cuts and it recorded one."""
    notes: list[str] = field(default_factory=list)
    """What an operation plans, or has done. A result of that kind has nothing else."""

    def attempt(self, step: str, work: Callable[[], None]) -> None:
        """Do a step's work, and record how it ended."""
        try:
            work()
        except Exception as error:
            self.failed[step] = error
        if not self.stopped_at(step):
            self.done.append(step)

    def stopped_at(self, step: str) -> bool:
        """Whether the step failed, or a blocking check of it did."""
        return step in self.failed or any(finding.blocks for finding in self.checked.get(step, ()))

    def part(self, step: str) -> "TableResult":
        """Return what this says of one joined report or table of cuts, as a result of its own."""
        part = TableResult(step, kind="cuts" if "." in step else "report")
        part.add(self, only=step)
        return part

    def add(self, other: "TableResult", only: str | None = None) -> None:
        """Take in what another result says of its steps, or of `only` one."""
        for name in ("refreshed", "refreshed_how", "checked", "failed"):
            getattr(self, name).update({k: v for k, v in getattr(other, name).items() if only in (None, k)})
        self.done += [step for step in other.done if only in (None, step)]
        self.cut = other.cut or self.cut

    @property
    def findings(self) -> list[Finding]:
        return [finding for found in self.checked.values() for finding in found]

    @property
    def errors(self) -> list[Exception]:
        return list(self.failed.values())

    @property
    def succeeded(self) -> bool:
        return not self.failed and not any(finding.blocks for finding in self.findings)

    @property
    def needs_attention(self) -> bool:
        """Whether this sync quarantined rows, or a check says that the table may not equal its source."""
        has_error = any(not finding.passed and finding.severity == "error" for finding in self.findings)
        return has_error or bool(self.taken and self.taken.quarantined)


def added_up(earlier: Sequence[TableResult], later: Sequence[TableResult]) -> list[TableResult]:
    """Return the later results, each with the work of an earlier round, or of an operation, counted as its own."""
    by_name = {result.name: result for result in earlier}
    for result, before in ((result, by_name[result.name]) for result in later if result.name in by_name):
        if result.taken and before.taken:
            result.taken = before.taken + result.taken
        if result.merged and before.merged:
            counts = Counts(*map(sum, zip(before.merged.counts, result.merged.counts, strict=True)))
            result.merged = replace(
                result.merged, snapshot=result.merged.snapshot or before.merged.snapshot, counts=counts
            )
        result.refreshed = {name: one or before.refreshed.get(name) for name, one in result.refreshed.items()}
        result.refreshed_how = before.refreshed_how | result.refreshed_how
        result.files_rewritten, result.cut = before.files_rewritten + result.files_rewritten, result.cut or before.cut
    return list(later)


def together(earlier: Sequence[TableResult], later: Sequence[TableResult]) -> list[TableResult]:
    """Return the later results `added_up`, with those of the earlier that have no later one."""
    return list({result.name: result for result in (*earlier, *added_up(earlier, later))}.values())


def exit_status(results: Sequence[TableResult]) -> int:
    """Return the exit status of a command or a job that came to these results."""
    if not all(result.succeeded for result in results):
        return failure_status(error for result in results for error in result.errors)
    return INPUT_SET_ASIDE if any(result.needs_attention for result in results) else DONE


@dataclass
class SyncResult:
    """What `lakehouse.sync` returns."""

    tables: dict[str, TableResult] = field(default_factory=dict)
    others: dict[str, TableResult] = field(default_factory=dict)
    """Those of the joined reports, and of each database's table of cuts."""

    @property
    def succeeded(self) -> bool:
        return all(result.succeeded for result in (self.tables | self.others).values())

    @property
    def needs_attention(self) -> bool:
        return any(result.needs_attention for result in (self.tables | self.others).values())
