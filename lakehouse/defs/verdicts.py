"""Which of a check's verdicts Dagster shows: that of the run planned last, if it is of the last materialization."""

from collections.abc import Iterable, Iterator

import dagster as dg
from dagster._core.definitions.asset_checks.asset_check_evaluation import (
    AssetCheckEvaluationTargetMaterializationData as Target,
)
from dagster._core.storage.asset_check_execution_record import (
    COMPLETED_ASSET_CHECK_EXECUTION_RECORD_STATUSES as COMPLETED,
)
from dagster._core.storage.asset_check_execution_record import (
    AssetCheckExecutionRecord,
)


def last_materialization(instance: dg.DagsterInstance, key: dg.AssetKey) -> Target | None:
    """Return what a verdict is about, which another run may have made.

    Dagster would otherwise compare their times, which SQLite keeps in whole seconds, and may show it as not evaluated.
    """
    records = instance.fetch_materializations(key, limit=1).records
    if not records:
        return None
    (last,) = records
    return Target(storage_id=last.storage_id, run_id=last.run_id, timestamp=last.timestamp)


def last_given(instance: dg.DagsterInstance, key: dg.AssetCheckKey) -> AssetCheckExecutionRecord | None:
    return next(iter(instance.event_log_storage.get_asset_check_execution_history(key, 1, status=COMPLETED)), None)


def repeated(verdict: dg.AssetCheckEvaluation, target: Target | None) -> dg.AssetCheckEvaluation:
    return dg.AssetCheckEvaluation(
        verdict.asset_key,
        verdict.check_name,
        verdict.passed,
        metadata=verdict.metadata,
        target_materialization_data=target,
        severity=verdict.severity,
        description=verdict.description,
    )


def overtaken(
    instance: dg.DagsterInstance, run_id: str, verdicts: list[dg.AssetCheckEvaluation]
) -> Iterator[dg.AssetCheckEvaluation]:
    """Yield this run's verdicts that the page does not show, because a command or another run was planned later.

    A pass gives way to a run that is still to come. A failure does not, since that run may be cancelled.
    """

    def is_still_to_come(record: AssetCheckExecutionRecord) -> bool:
        run = instance.get_run_by_id(record.run_id) if record.status not in COMPLETED else None
        return run is not None and not run.is_finished

    latest = instance.event_log_storage.get_latest_asset_check_execution_by_key(
        [verdict.asset_check_key for verdict in verdicts]
    )
    for verdict in verdicts:
        shown = latest.get(verdict.asset_check_key)
        if shown and shown.run_id != run_id and not (verdict.passed and is_still_to_come(shown)):
            yield verdict


def failures_meanwhile(
    instance: dg.DagsterInstance, run_id: str, verdicts: Iterable[dg.AssetCheckEvaluation]
) -> list[dg.AssetCheckEvaluation]:
    """Return the failures that this run's passes would hide, now about the same materialization as those."""
    return [
        repeated(failure, verdict.target_materialization_data)
        for verdict in verdicts
        if verdict.passed and (failure := _failure_during(instance, run_id, verdict.asset_check_key))
    ]


def without_stale_passes(
    instance: dg.DagsterInstance, run_id: str, verdicts: Iterable[dg.AssetCheckEvaluation]
) -> Iterator[dg.AssetCheckEvaluation]:
    """Leave out each pass that would hide a fault which another run has found since this one started."""
    for verdict in verdicts:
        key = verdict.asset_check_key
        if not (verdict.passed and (_failure_during(instance, run_id, key) or _error_during(instance, run_id, key))):
            yield verdict


def _failure_during(instance: dg.DagsterInstance, run_id: str, key: dg.AssetCheckKey) -> dg.AssetCheckEvaluation | None:
    """Return the check's last verdict, if it is a failure that was found elsewhere since this run started."""
    given = last_given(instance, key)
    if not (given and given.event) or given.run_id == run_id:
        return None
    verdict = given.evaluation
    assert isinstance(verdict, dg.AssetCheckEvaluation)
    return verdict if not verdict.passed and _started_before(instance, run_id, given.event.timestamp) else None


def _error_during(instance: dg.DagsterInstance, run_id: str, key: dg.AssetCheckKey) -> bool:
    """Whether the check's last run has failed since this one started, before it gave a verdict."""
    shown = instance.event_log_storage.get_latest_asset_check_execution_by_key([key]).get(key)
    other = instance.get_run_record_by_id(shown.run_id) if shown and shown.status not in COMPLETED else None
    return bool(other and other.dagster_run.is_failure and _started_before(instance, run_id, other.end_time or 0))


def _started_before(instance: dg.DagsterInstance, run_id: str, time: float) -> bool:
    """Ask this last: a run's record lists all its assets and checks, which for a database are thousands."""
    run = instance.get_run_record_by_id(run_id)  # an asset that a test calls directly has none
    return run is not None and (run.start_time or 0) < time
