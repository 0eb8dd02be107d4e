"""Every check: what it is about, when it applies, how much a failure matters, and what it found."""

from dataclasses import dataclass, field
from functools import partial
from typing import Literal, NamedTuple

from lakehouse.config import Config, Table

Asset = Literal["raw_log", "quarantine", "table", "report", "consistent_cuts", "live_cuts", "shares"]


class Check(NamedTuple):
    on: Asset
    found_by: Literal["source", "state", "step"]
    """What the source or the stored state tells needs no Spark, and can change with no run. The rest takes its step."""
    severity: Literal["blocking", "error", "warning"]
    """A blocking check fails the sync and stops the steps after it. An error makes the sync exit with 3."""
    expects: str


of_source, of_log = partial(Check, "raw_log", "source"), partial(Check, "raw_log", "state")
of_table, of_merges = partial(Check, "table", "step"), partial(Check, "table", "state")
CHECKS = {
    "no_held_files": of_source("error", "No landed file is held."),
    "landing_not_emptied": of_source(
        "warning", "The landing folder has not been emptied, as a truncate would leave it."
    ),
    "is_current": of_source("warning", "Each sync brings the table to the same point in its source as the others."),
    "columns_arrive": of_log("error", "The newest changes have each of the table's columns."),
    "purge_finished": of_log("error", "No erase or scrub was interrupted."),
    "source_not_reloaded": of_log("error", "The source has not started afresh without the table following it."),
    "columns_declared": of_log("warning", "No column that has left the settings is still in the table."),
    "key_known": of_log("error", "The table's key is known, so that it can be published."),
    "is_empty": Check("quarantine", "step", "warning", "No row is in quarantine."),
    "snapshot_lineage": of_table("blocking", "The last merge is in main's lineage, and its metadata can be read."),
    "keys_unique": of_table("blocking", "Every row has a key of its own, with no null in it."),
    "row_count": of_table(
        "blocking", "The rows are those of the snapshot before, plus what the merge inserted, less what it deleted."
    ),
    "audit_passes": of_table("blocking", "Each batch passes the rules of `audit`, or has been decided on."),
    "key_fits_load": of_merges("error", "No two rows of a full load have the same key."),
    "changes_count": of_merges("error", "No file has lost all its changes to the wrong order."),
    "values_known": of_merges("error", "Every value was read and stored under today's settings."),
    "in_step": of_merges("error", "Nothing shows that the source has changed rows without logging it."),
    "equals_source": of_merges("error", "No comparison with the source or the raw log has found a difference."),
    "file_health": of_table("warning", "Small files and delete files have not piled up."),
    "athena_compatible": of_table("warning", "The table stays within what Athena reads."),
    "matches_table": Check(
        "report", "step", "blocking", "The report equals its query on the snapshot that it records."
    ),
    "cut_advances": Check(
        "consistent_cuts", "step", "error", "No transaction keeps a consistent database waiting for long."
    ),
    "log_kept": Check("live_cuts", "step", "warning", "The source keeps little of its log for us."),
    "no_drift": Check("shares", "step", "error", "Lake Formation grants what `shares:` says, and no more."),
}


def checks_on(asset: Asset, config: Config, table: Table | None = None) -> list[str]:
    """Return the checks that apply to an asset. `table` is the one that it belongs to, if any."""
    is_live = table and table.database.is_live
    only_if = {
        **dict.fromkeys(("no_held_files", "landing_not_emptied"), not is_live),
        "is_current": is_live,
        "columns_declared": table and table.declares_all_columns,
        "key_known": table and not table.declares_all_columns,
        "audit_passes": table and table.audit,
        "athena_compatible": config.catalog.type == "glue",
    }
    return [name for name, check in CHECKS.items() if check.on == asset and only_if.get(name, True)]


@dataclass(frozen=True)
class Finding:
    """What one of the `CHECKS` found."""

    check: str
    passed: bool
    description: str
    """For a failure, this says what to do next."""
    figures: dict[str, int | float] = field(default_factory=dict)
    is_in_full: bool = False
    """Whether this is the costly form of a check, whose quick form would not see what it finds."""
    without_values: str | None = None
    """What Dagster and alerts say in place of a description that may quote a row, since no erase reaches them."""

    @property
    def severity(self) -> str:
        return CHECKS[self.check].severity

    @property
    def blocks(self) -> bool:
        return not self.passed and self.severity == "blocking"

    @property
    def redacted(self) -> str:
        """The description, or what stands in for it where no row may be quoted."""
        return self.without_values or self.description

    def line(self, table: str) -> str:
        """Return what a job's log or a failed run says of it."""
        return f"{table}, {self.check}: {self.redacted}"

    @staticmethod
    def unless(check: str, trouble: str | None) -> "Finding":
        """Return a finding that has passed unless there is trouble."""
        return Finding(check, not trouble, trouble or CHECKS[check].expects)
