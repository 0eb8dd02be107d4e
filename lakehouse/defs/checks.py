"""What each asset check means, how much a failure matters, and the pipeline's findings as Dagster's results."""

import re
from collections.abc import Iterable, Iterator

import dagster as dg

from lakehouse.pipeline.checks.finding import Finding

# The UI renders a result's description as Markdown, and descriptions quote file names and values.
MARKUP = re.compile(r"[\\`*\[\]<>&~]")
BLOCKING = {
    "keys_unique": "Every row has a key of its own, with no null in it.",
    "row_count": "The rows are those of the snapshot before, plus what the merge inserted, less what it deleted.",
    "snapshot_lineage": "The last merge is in main's lineage, and the snapshot's metadata can be read.",
    "matches_table": "The report equals its query on the snapshot that it records.",
}
ERRORS = {
    "no_held_files": "No landed file is held.",
    "no_drift": "Lake Formation grants what `shares:` says, and no more.",
}
WARNINGS = {
    "landing_not_emptied": "The landing folder has not been emptied, as a truncate would leave it.",
    "is_empty": "No row is in quarantine.",
    "file_health": "Small files and delete files have not piled up.",
    "athena_compatible": "The table stays within what Athena reads.",
}


def specs(asset: str, *names: str) -> list[dg.AssetCheckSpec]:
    described = BLOCKING | ERRORS | WARNINGS
    return [
        dg.AssetCheckSpec(name, asset=asset, description=f"Expected: {described[name]}", blocking=name in BLOCKING)
        for name in names
    ]


def results(
    context: dg.AssetExecutionContext, asset: str, findings: Iterable[Finding]
) -> Iterator[dg.AssetCheckResult]:
    for finding in findings:
        if dg.AssetCheckKey(dg.AssetKey(asset), finding.check) in context.selected_asset_check_keys:
            yield dg.AssetCheckResult(
                asset_key=asset,
                check_name=finding.check,
                passed=finding.passed,
                severity=dg.AssetCheckSeverity.WARN if finding.check in WARNINGS else dg.AssetCheckSeverity.ERROR,
                description=MARKUP.sub(r"\\\g<0>", finding.description),
                metadata=finding.figures,
            )


def as_text(check: dg.AssetCheckEvaluation) -> str:
    description = re.sub(rf"\\({MARKUP.pattern})", r"\1", check.description or "")
    return f"{check.asset_key.to_user_string()}, {check.check_name}: {description}"
