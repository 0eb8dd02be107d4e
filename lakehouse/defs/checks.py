"""The pipeline's checks and findings, as Dagster's specs and results."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import AssetCheckEvaluationTargetMaterializationData
from dagster._core.storage.asset_check_execution_record import (
    COMPLETED_ASSET_CHECK_EXECUTION_RECORD_STATUSES as COMPLETED,
)

from lakehouse.config import Config
from lakehouse.defs.naming import asset_key
from lakehouse.pipeline.checks.finding import CHECKS, Finding

OF_LOG = ["no_held_files", "landing_not_emptied", "source_not_reloaded", "columns_arrive", "purge_finished"]
OF_MERGES = ["key_fits_load", "changes_count", "values_known"]
OF_TABLE = ["keys_unique", "row_count", "snapshot_lineage", *OF_MERGES, "file_health"]
# The UI renders a result's description as Markdown, and descriptions quote file names and values.
MARKUP = re.compile(r"[\\`*\[\]<>&~]")


def specs(config: Config, asset: str, *names: str) -> list[dg.AssetCheckSpec]:
    return [
        dg.AssetCheckSpec(
            name,
            asset=asset_key(config, asset),
            description=f"Expected: {CHECKS[name].expects}",
            blocking=CHECKS[name].severity == "blocking",
        )
        for name in names
    ]


def is_ours(spec: dg.AssetCheckSpec) -> bool:
    """Whether `specs` made it. A user's own check may have the same name."""
    return spec.name in CHECKS and CHECKS[spec.name].expects in (spec.description or "")


def results(
    context: dg.AssetExecutionContext, config: Config, asset: str, findings: Iterable[Finding]
) -> Iterator[dg.AssetCheckResult]:
    for finding in findings:
        if dg.AssetCheckKey(asset_key(config, asset), finding.check) in context.selected_asset_check_keys:
            yield dg.AssetCheckResult(**_fields(config, asset, finding), metadata=finding.figures)


def evaluation(config: Config, asset: str, finding: Finding) -> dg.AssetCheckEvaluation:
    """Return a finding as an event, for a step that does not declare the check."""
    return dg.AssetCheckEvaluation(**_fields(config, asset, finding), metadata=finding.figures)


def restated(context: dg.AssetExecutionContext, config: Config, reports: Iterable[str]) -> Iterator[Any]:
    """Yield the last verdict on each of these reports that the run was to check, and will now leave as it is.

    Dagster would otherwise show their checks as failed too.
    """
    planned, storage = context.job_def.asset_layer.asset_graph.asset_check_keys, context.instance.event_log_storage
    for key in planned & {dg.AssetCheckKey(asset_key(config, name), "matches_table") for name in reports}:
        for record in storage.get_asset_check_execution_history(key, 1, status=COMPLETED):
            assert isinstance(record.evaluation, dg.AssetCheckEvaluation)
            yield of_last_materialization(context.instance, record.evaluation)


def of_last_materialization(instance: dg.DagsterInstance, verdict: dg.AssetCheckEvaluation) -> dg.AssetCheckEvaluation:
    """Return the verdict as one on the asset's last materialization, which another run may have made.

    Dagster would otherwise compare their times, which SQLite keeps in whole seconds, and may show it as not evaluated.
    """
    targets = [
        AssetCheckEvaluationTargetMaterializationData(
            storage_id=last.storage_id, run_id=last.run_id, timestamp=last.timestamp
        )
        for last in instance.fetch_materializations(verdict.asset_key, limit=1).records
    ]
    return dg.AssetCheckEvaluation(
        verdict.asset_key,
        verdict.check_name,
        verdict.passed,
        metadata=verdict.metadata,
        target_materialization_data=next(iter(targets), None),
        severity=verdict.severity,
        description=verdict.description,
    )


def _fields(config: Config, asset: str, finding: Finding) -> dict[str, Any]:
    return {
        "asset_key": asset_key(config, asset),
        "check_name": finding.check,
        "passed": finding.passed,
        "severity": dg.AssetCheckSeverity.WARN if finding.severity == "warning" else dg.AssetCheckSeverity.ERROR,
        "description": MARKUP.sub(r"\\\g<0>", finding.description),
    }
