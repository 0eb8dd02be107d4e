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
    AssetCheckExecutionRecordStatus,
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


def overtaken(instance: dg.DagsterInstance, run_id: str, keys: list[dg.AssetCheckKey]) -> list[dg.AssetCheckKey]:
    """Return the checks on which a command, or another run planned later, has had its say before this run."""

    def is_still_to_come(record: AssetCheckExecutionRecord) -> bool:
        run = instance.get_run_by_id(record.run_id) if record.status not in COMPLETED else None
        return run is not None and not run.is_finished

    shown = instance.event_log_storage.get_latest_asset_check_execution_by_key(keys)
    return [key for key in keys if key in shown and shown[key].run_id != run_id and not is_still_to_come(shown[key])]


def without_stale_passes(
    instance: dg.DagsterInstance, run_id: str, verdicts: Iterable[dg.AssetCheckEvaluation]
) -> Iterator[dg.AssetCheckEvaluation]:
    """Leave out each pass that would hide a fault which another run has found since this one started."""
    run = instance.get_run_record_by_id(run_id)
    started = (run and run.start_time) or 0  # an asset that a test calls directly has no run
    for verdict in verdicts:
        if not (verdict.passed and any(time > started for time in _failure_times(instance, verdict.asset_check_key))):
            yield verdict


def _failure_times(instance: dg.DagsterInstance, key: dg.AssetCheckKey) -> Iterator[float]:
    """Yield when the check's last verdict failed, and when its last run failed before it gave one, if they did."""
    given = last_given(instance, key)
    if given and given.event and given.status == AssetCheckExecutionRecordStatus.FAILED:
        yield given.event.timestamp
    for shown in instance.event_log_storage.get_asset_check_execution_history(key, 1):
        run = instance.get_run_record_by_id(shown.run_id) if shown.status not in COMPLETED else None
        if run and run.end_time and run.dagster_run.is_failure:
            yield run.end_time
