"""Tell a webhook when a run fails, or a check newly does."""

import dagster as dg

from lakehouse.defs import checks
from lakehouse.job import webhook


def alert_sensors(url: str) -> list[dg.SensorDefinition]:
    def alert(context: dg.RunStatusSensorContext) -> None:
        run = context.dagster_run
        if problems := _problems(context.instance, run):
            webhook.send(url, run.job_name, run.run_id, problems)

    return [
        dg.run_status_sensor(status, name=name, default_status=dg.DefaultSensorStatus.RUNNING)(alert)
        for name, status in (
            ("lakehouse_failure_alert", dg.DagsterRunStatus.FAILURE),
            ("lakehouse_check_alert", dg.DagsterRunStatus.SUCCESS),  # a held file fails a check, and not the run
        )
    ]


def _problems(instance: dg.DagsterInstance, run: dg.DagsterRun) -> list[str]:
    problems = []
    kinds = {dg.DagsterEventType.STEP_FAILURE, dg.DagsterEventType.ASSET_CHECK_EVALUATION}
    for entry in instance.all_logs(run.run_id, of_type=kinds):
        event = entry.get_dagster_event()
        if event.is_step_failure:
            problems.append(_failure_message(event) or f"{event.step_key} was stopped by a check.")
        elif not (check := event.asset_check_evaluation_data).passed:
            history = instance.event_log_storage.get_asset_check_execution_history(check.asset_check_key, limit=20)
            before = next((r.evaluation for r in history if r.run_id != run.run_id and r.evaluation), None)
            if getattr(before, "description", None) != check.description:
                problems.append(checks.as_text(check))
    return problems or (["The run failed before any step did."] if run.is_failure else [])


def _failure_message(event: dg.DagsterEvent) -> str | None:
    """Return None where a blocking check stopped the step, since the check says why."""
    failure = event.step_failure_data
    if failure.user_failure_data:
        return failure.user_failure_data.description
    if not failure.error or failure.error.cls_name == "DagsterAssetCheckFailedError":
        return None
    lines = (failure.error.cause or failure.error).message.strip().splitlines()
    return f"{event.step_key}: " + "\n".join(line for line in lines if not line.startswith("\tat "))[:1500]
