"""What a sync did."""

from dataclasses import dataclass, field

from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.pipeline.checks.finding import Finding
from lakehouse.pipeline.intake.raw_log import Taken
from lakehouse.pipeline.publishing.merge import Merged


@dataclass
class TableResult:
    """What happened to one table. Steps go by the name of what they write."""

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


@dataclass
class SyncResult:
    tables: dict[str, TableResult] = field(default_factory=dict)

    @property
    def succeeded(self) -> bool:
        return all(table.succeeded for table in self.tables.values())

    @property
    def needs_attention(self) -> bool:
        return any(table.needs_attention for table in self.tables.values())
