"""The pipeline's results as Dagster's materializations and check results, whichever run, command or sensor has them."""

import hashlib
import math
import re
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import dagster as dg

from lakehouse.config import Report, TableId
from lakehouse.defs import naming, previews, specs
from lakehouse.defs.naming import asset_key, named
from lakehouse.derived import report_inputs, reports
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.model import Finding
from lakehouse.model.finding import CHECKS
from lakehouse.pipeline.results import TableResult
from lakehouse.replicate.checks import integrity
from lakehouse.replicate.ingest.raw_log import Taken
from lakehouse.wording import some_of

Events = Iterator[Any]
SHOWN_FILES = 20
# The UI renders a result's description as Markdown, and descriptions quote file names.
MARKUP = re.compile(r"[\\`*\[\]<>&~]")


def is_idle(result: TableResult) -> bool:
    """Whether the sync found nothing to do for the table, and nothing to say of it."""
    took = result.taken and (result.taken.files or result.taken.rows)
    wrote = (result.merged and result.merged.snapshot) or any(result.refreshed.values()) or result.files_rewritten
    return result.succeeded and not (took or wrote or result.cut or result.needs_attention)


class AssetEvents:
    """Makes one step's events: results for the assets and checks that its run selects, and plain events for others.

    Make it before the work that it is to tell of.
    """

    def __init__(
        self,
        instance: dg.DagsterInstance,
        lake: Lake,
        selected_assets: Collection[dg.AssetKey] = (),
        selected_checks: Collection[dg.AssetCheckKey] = (),
    ) -> None:
        self._instance, self._lake, self._config = instance, lake, lake.config
        self._assets, self._checks = selected_assets, selected_checks
        self._started = time.time()
        self._materialized: set[dg.AssetKey] = set()

    def of_result(self, result: TableResult, is_operation: bool = False) -> Events:
        """Yield the materialization of each step that ran to its end, even if a check then failed, and the checks.

        An operation such as a rollback runs few steps, so after one, each table that has moved is materialized too.
        """
        ids = self._config.table_ids(result.name) if result.kind == "table" else []
        own = naming.asset_names(self._config, ids[0]) if ids else []
        for name in dict.fromkeys([*own, *result.done, *result.refreshed, *result.checked]):
            step = ids[0].raw_log if ids and name == ids[0].quarantine else name
            has_run = step in result.done or step in result.refreshed or result.stopped_at(step)
            is_due = has_run or (is_operation and name in own and self._has_moved(name))
            if is_due and result.kind != "checks" and step not in result.failed:
                yield from self._materializations(name, ids[0] if ids else None, result)
            yield from self.of_findings(name, result.checked.get(name, ()))

    def of_checks(self, result: TableResult) -> Events:
        """Yield only what was checked."""
        for name, findings in result.checked.items():
            yield from self.of_findings(name, findings)

    def of_findings(self, name: str, findings: Iterable[Finding]) -> Events:
        """Yield an asset's check results. A run that selects the asset, or only checks, has just those it selects."""
        key = asset_key(self._config, name)
        is_declared = key in self._assets or bool(self._checks and not self._assets)
        shown = [one for one in findings if not is_declared or dg.AssetCheckKey(key, one.check) in self._checks]
        if shown and not is_declared and key not in self._materialized:
            last = self._instance.get_latest_materialization_event(key)
            if last and last.timestamp > self._started:  # that run's verdicts are newer, and a pass must not hide them
                shown = [one for one in shown if not one.passed]
            if last and shown:  # Dagster shows a verdict only if it is later than the materialization, in whole seconds
                time.sleep(min(1, max(0, math.floor(last.timestamp) + 1.01 - time.time())))
        for finding in shown:
            self._note(name, finding)
            yield (dg.AssetCheckResult if is_declared else dg.AssetCheckEvaluation)(
                asset_key=key,
                check_name=finding.check,
                passed=finding.passed,
                severity=dg.AssetCheckSeverity.WARN if finding.severity == "warning" else dg.AssetCheckSeverity.ERROR,
                description=MARKUP.sub(r"\\\g<0>", finding.redacted),
                metadata=finding.figures,
            )

    def of_untouched_report(self, report: Report) -> Events:
        """Yield the report's check if it still passes. Dagster shows a check that a failed run left out as failed."""
        with suppress(LakehouseError):  # it has never been made
            if (finding := reports.check(self._lake, report, False)).passed:
                yield from self.of_findings(report.name, [finding])

    def _has_moved(self, name: str) -> bool:
        """Whether the table exists, and is at another snapshot than its page shows."""
        if not (stored := self._lake.find(name)):
            return False
        last = self._instance.get_latest_materialization_event(asset_key(self._config, name))
        shown = last.asset_materialization.metadata.get("snapshot_id") if last and last.asset_materialization else None
        return shown is None or shown.value != str(stored.current_id or "")

    def _materializations(self, name: str, table: TableId | None, result: TableResult) -> Events:
        """The UI shows only an asset's last materialization, so each has its figures, even if nothing changed."""
        if table and name == table.upkeep_step:
            yield self.materialized(name, {"files_rewritten": result.files_rewritten})
        elif stored := self._lake.find(name):
            figures = {
                "snapshot_id": str(stored.current_id or ""),  # as text: JavaScript would round it
                "dagster/column_schema": specs.column_schema(stored.columns),
                "dagster/row_count": stored.total("records"),
                "data_files": stored.total("data-files"),
                "delete_files": stored.total("delete-files"),
                **self._figures(stored, table, result),
            }
            if table and name == table.raw_log and result.taken and result.taken.files:
                landing = asset_key(self._config, naming.landing(table.database))
                yield dg.AssetObservation(landing, metadata={"table": table.name, "files": figures["files"]})
            known = {key: value for key, value in figures.items() if value is not None}
            yield self.materialized(name, known, str(stored.current_id))

    def materialized(self, name: str, metadata: dict[str, Any], version: str | None = None) -> Any:
        key = asset_key(self._config, name)
        self._materialized.add(key)
        if key in self._assets:
            data_version = dg.DataVersion(version) if version else None
            return dg.MaterializeResult(asset_key=key, metadata=metadata, data_version=data_version)
        return dg.AssetMaterialization(
            key, metadata=metadata, tags={"dagster/data_version": version} if version else {}
        )

    def _figures(self, stored: StoredTable, table: TableId | None, result: TableResult) -> dict[str, Any]:
        taken = result.taken or Taken()
        if report := self._config.reports.get(stored.name):
            return self._report_figures(report, stored, result)
        if not table or stored.name not in table.names:
            return {"cut_recorded": result.cut}
        if stored.name == table.raw_log:
            return {
                "files": dg.MetadataValue.text(some_of(taken.paths, SHOWN_FILES)),
                "files_taken": taken.files,
                "files_held": len(result.held),
                "rows_inserted": taken.rows,
                "lag_seconds": taken.lag_seconds,
                "retries": taken.retries,
                "mends": dg.MetadataValue.text("\n".join(taken.mends)) if taken.mends else None,
                **{f"values_{what}": count for what, count in taken.adjusted.items()},
            }
        if stored.name == table.quarantine:
            return {"rows_inserted": taken.quarantined}
        figures: dict[str, Any] = {"dagster/row_count": integrity.row_count(stored)}
        if stored.name == table.name:
            logged = self._lake.table(table.raw_log).columns
            sources = {name: [(table.raw_log, name)] for name in stored.columns if name in logged}
            figures["dagster/column_lineage"] = specs.column_lineage(self._config, sources)
            if merged := result.merged:
                figures |= {f"rows_{verb}": count for verb, count in merged.counts._asdict().items()}
                figures["retries"] = merged.retries
        return figures

    def _report_figures(self, report: Report, stored: StoredTable, result: TableResult) -> dict[str, Any]:
        snapshots = report_inputs.recorded(report, stored) or {}
        rows = previews.first_rows(stored, report.groups or list(stored.columns))
        known = {name: found.columns for name in report.inputs if (found := self._lake.find(name))}
        sources = specs.report_lineage(self._config, report, stored.columns, known)
        return {
            "refreshed": result.refreshed_how.get(report.name, "no, it was up to date"),
            "input_snapshot_ids": dg.MetadataValue.json({name: str(one or "") for name, one in snapshots.items()}),
            "source_snapshot_id": str(snapshots[report.inputs[0]] or "") if len(snapshots) == 1 else None,
            **previews.preview(stored, rows, stored.total("records")),
            "chart": previews.chart(rows, report.groups, report.figures[0]) if rows and report.figures else None,
            "dagster/column_lineage": specs.column_lineage(self._config, sources),
        }

    @cached_property
    def failed_checks(self) -> dict[tuple[str, str], str]:
        """The checks that take no step and that Dagster shows as failed, by asset and check, as `_note` stored them.

        Dagster has no public way to read a check's result. Dynamic partitions are its public store that outlives runs.
        """
        stored = self._instance.get_dynamic_partitions(self._failed_checks_name)
        return {(entry.split()[0], entry.split()[1]): entry for entry in stored}

    def is_shown(self, name: str, finding: Finding) -> bool:
        """Whether Dagster shows this outcome of such a check already."""
        return self.failed_checks.get((name, finding.check)) == _entry(name, finding)

    def _note(self, name: str, finding: Finding) -> None:
        if CHECKS[finding.check].found_by != "step" and not self.is_shown(name, finding):
            if earlier := self.failed_checks.pop((name, finding.check), None):
                self._instance.delete_dynamic_partition(self._failed_checks_name, earlier)
            if entry := _entry(name, finding):
                self._instance.add_dynamic_partitions(self._failed_checks_name, [entry])
                self.failed_checks[name, finding.check] = entry

    @property
    def _failed_checks_name(self) -> str:
        return named(self._config, f"lakehouse_failed_checks_{self._config.namespace}")


def _entry(name: str, finding: Finding) -> str | None:
    said = finding.redacted.encode(errors="replace")
    return None if finding.passed else f"{name} {finding.check} {hashlib.sha256(said).hexdigest()[:12]}"
