"""What a run did, read from its events."""

from dataclasses import dataclass, field
from typing import Any

import dagster as dg

from lakehouse.defs import checks
from lakehouse.errors import ConfigError


@dataclass
class Outcome:
    materialized: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each asset's metadata."""
    failed_checks: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    is_misconfigured: bool = False
    succeeded: bool = True


def outcome_of(result: dg.ExecuteInProcessResult) -> Outcome:
    outcome = Outcome(succeeded=result.success)
    for event in result.get_asset_materialization_events():
        made = event.step_materialization_data.materialization
        outcome.materialized[made.asset_key.to_user_string()] = {
            key: value.value for key, value in made.metadata.items()
        }
    for check in result.get_asset_check_evaluations():
        if not check.passed:
            outcome.failed_checks.append(checks.as_text(check))
    for event in result.get_step_failure_events():
        if message := failure_message(event):
            outcome.errors.append(message)
        if ours := event.step_failure_data.user_failure_data:
            outcome.is_misconfigured |= (
                "error" in ours.metadata and ours.metadata["error"].value == ConfigError.__name__
            )
    return outcome


def failure_message(event: dg.DagsterEvent) -> str | None:
    """None where a blocking check stopped the step, since the check says why."""
    failure = event.step_failure_data
    if failure.user_failure_data:
        return failure.user_failure_data.description
    if not failure.error or failure.error.cls_name == "DagsterAssetCheckFailedError":
        return None
    lines = (failure.error.cause or failure.error).message.strip().splitlines()
    return f"{event.step_key}: " + "\n".join(line for line in lines if not line.startswith("\tat "))[:1500]
