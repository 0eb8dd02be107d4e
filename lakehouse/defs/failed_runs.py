"""How a step of ours fails, and what a sensor can read back from a run that failed."""

import re
import traceback
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import dagster as dg

from lakehouse.config import Config
from lakehouse.defs.naming import asset_key, with_jobs
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.spark import failures
from lakehouse.job.tasks import JobError
from lakehouse.pipeline.results import TableResult
from lakehouse.wording import about

SPARKS_CONDITION = re.compile(r"\[[A-Z_.]+\]")


class Failures:
    """What goes wrong in a step, kept until its end so that it stops no other table.

    Dagster prints a failure's description into log files that no erase reaches. So the text of an error that is not
    ours, which may quote a row, goes only into the failure's metadata, and is deleted with the run.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._described: list[str] = []
        self._causes: list[str] = []
        self._traces: list[str] = []
        self._is_alerted = True
        self.tables: set[str] = set()

    def add_result(self, result: TableResult) -> None:
        """Note the result's errors and failed blocking checks. Whoever made it has alerted for them."""
        for step, error in result.failed.items():
            self._add_error(step, error)
        for name, findings in result.checked.items():
            for finding in findings:
                if finding.blocks:
                    self._described.append(finding.line(name))
                    self._causes.append(self._described[-1])
        if not result.succeeded:
            self.tables.add(result.name)

    def add_error(self, table: str | None, error: Exception) -> None:
        """Note an error that is in no result, and that the alert sensor must therefore tell of."""
        self._add_error(table or "", error)
        self._is_alerted = False
        self.tables.update(filter(None, [table]))

    def _add_error(self, step: str, error: Exception) -> None:
        cause = described = failures.describe(error)
        is_ours = isinstance(error, LakehouseError) and not isinstance(error, JobError)
        if not (is_ours or cause in failures.DIAGNOSES.values()):
            condition = SPARKS_CONDITION.match(cause)
            described = f"{condition[0] if condition else type(error).__name__}. Its message is under `causes`."
            self._traces += traceback.format_tb(error.__traceback__)
        self._causes.append(about(step, cause))
        self._described.append(about(step, described))

    def raise_if_any(self) -> None:
        """Raise one failure that names every cause."""
        if self._causes:
            keys = sorted(asset_key(self._config, name).to_user_string() for name in self.tables)
            metadata: dict[str, Any] = {"causes": "\n".join(self._causes), "alerted": self._is_alerted}
            metadata["failed_tables"] = dg.MetadataValue.json(keys)
            metadata |= {"traceback": "".join(self._traces)} if self._traces else {}
            raise dg.Failure("\n".join(with_jobs(self._config, line) for line in self._described), metadata)


def collecting_failures(config: Config, body: Callable[[Failures], Iterator[Any]]) -> Iterator[Any]:
    """Yield the events of a step's body, and then fail the step if the body raised an error or noted any."""
    noted = Failures(config)
    try:
        yield from body(noted)
    except Exception as error:
        noted.add_error(None, error)
    noted.raise_if_any()  # outside the handler, or Dagster would print that error too


class FailedStep(NamedTuple):
    name: str
    cause: str
    is_alerted: bool
    tables: list[dg.AssetKey]
    """Those that failed, if the step is ours and got as far as knowing."""


def failed_steps(instance: dg.DagsterInstance, run: dg.DagsterRun) -> list[FailedStep]:
    """Return the run's steps that failed. There are none if it was killed or cancelled."""
    ending = dg.DagsterEvent(dg.DagsterEventType.RUN_FAILURE.value, run.job_name)
    steps = []
    # This context is the one public way to a run's events.
    for event in dg.RunFailureSensorContext(__name__, run, ending, instance).get_step_failure_events():
        data: Any = event.event_specific_data
        raised = data.user_failure_data
        said = {key: entry.value for key, entry in raised.metadata.items()} if raised else {}
        message = (data.error.cause or data.error).message if data.error else ""
        without_trace = "\n".join(line for line in message.strip().splitlines() if not line.startswith("\tat "))
        cause = str(said.get("causes") or (raised and raised.description) or without_trace)
        tables = list(map(dg.AssetKey.from_user_string, said.get("failed_tables", ())))
        steps.append(FailedStep(event.step_key or "", cause, said.get("alerted") is True, tables))
    return steps
