"""What went wrong in a run of many tables, kept until the end so that it stops no other table."""

import logging

import dagster as dg

from lakehouse.errors import LakehouseError
from lakehouse.iceberg import failures
from lakehouse.pipeline.results import TableResult

logger = logging.getLogger(__name__)
FAILED_TABLES = "failed_tables"


class Troubles:
    def __init__(self) -> None:
        self._causes: dict[str, list[str]] = {}

    def add_result(self, result: TableResult) -> None:
        for step, error in result.failed.items():
            self.add_error(result.name, step, error)
        for name, findings in result.checked.items():
            for finding in findings:
                if finding.blocks:
                    self._causes.setdefault(result.name, []).append(f"{name}, {finding.check}: {finding.description}")

    def add_error(self, table: str, step: str, error: Exception) -> None:
        if not isinstance(error, LakehouseError):
            logger.error("%s failed", step, exc_info=error)
        cause = failures.describe(error)
        self._causes.setdefault(table, []).append(cause if cause.startswith(step) else f"{step}: {cause}")

    def fail_if_any(self) -> None:
        """Raise one failure that names every cause."""
        if self._causes:
            causes = [cause for _, listed in sorted(self._causes.items()) for cause in listed]
            raise dg.Failure("\n".join(causes), metadata={FAILED_TABLES: dg.MetadataValue.json(sorted(self._causes))})


def failed_tables(instance: dg.DagsterInstance, run: dg.DagsterRun) -> list[str] | None:
    """Return the tables that a run's failure names, or None if it failed in another way."""
    for entry in instance.all_logs(run.run_id, of_type=dg.DagsterEventType.STEP_FAILURE):
        failure = entry.get_dagster_event().step_failure_data.user_failure_data
        if failure and isinstance(named := failure.metadata.get(FAILED_TABLES), dg.JsonMetadataValue):
            return list(named.data or ())
    return None
