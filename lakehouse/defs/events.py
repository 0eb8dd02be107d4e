"""The pipeline's results as Dagster's materializations and check results, whichever run, command or sensor has them."""

import hashlib
import math
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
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
from lakehouse.operations.operation import is_unchecked
from lakehouse.pipeline.results import TableResult
from lakehouse.replicate.checks import integrity
from lakehouse.replicate.ingest.raw_log import Taken
from lakehouse.wording import some_of

Events = Iterator[Any]
SHOWN_FILES = 20
# The UI renders a result's description as Markdown, and descriptions quote file names.
MARKUP = re.compile(r"[\\`*\[\]<>&~]")
# The figures that tell of a change, and not of the table as it is now.
OF_A_CHANGE = re.compile(
    r"(rows|values)_\w+|files(_taken|_rewritten)?|lag_seconds|retries|mends|refreshed|cut_recorded|rolled_back_to|changed_at"
)


def is_idle(result: TableResult) -> bool:
    """Whether the sync found nothing to do for a table, and nothing to say of it."""
    wrote = _has_changes(result) or any(result.refreshed.values()) or result.files_rewritten
    return result.kind == "table" and result.succeeded and not (wrote or result.needs_attention)


def _has_changes(result: TableResult) -> bool:
    took = result.taken and (result.taken.files or result.taken.rows)
    return bool(took or (result.merged and result.merged.snapshot) or result.cut)


@dataclass(frozen=True)
class InputFinding(Finding):
    """The checks of a table's raw log and quarantine as one check of the table, which is where people look."""

    is_error: bool = False

    @property
    def severity(self) -> str:
        return "error" if self.is_error else "warning"

    @classmethod
    def of(cls, findings: Iterable[Finding]) -> "InputFinding":
        failed = [one for one in findings if not one.passed]
        said = " ".join(one.redacted for one in failed) or "The checks of its raw log and quarantine pass."
        # With a row in quarantine the table is not its source, and only an error colours an asset and its group.
        is_error = any(one.severity != "warning" or one.check == "is_empty" for one in failed)
        return cls(naming.INPUT_CHECK, not failed, said, is_error=is_error)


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
        self._materialized: set[str] = set()
        self._tables: set[str] = set()

    def of_result(self, result: TableResult, is_operation: bool = False) -> Events:
        """Yield the materialization of each step that ran to its end, even if a check then failed, and the checks.

        An operation such as a rollback runs few steps, so after one, each table that has moved is materialized too.
        """
        table = next(iter(self._config.table_ids(result.name)), None) if result.kind == "table" else None
        own, checked = naming.asset_names(self._config, table) if table else [], self._checked(result)
        self._tables |= {table.name} if table else set()
        for name in dict.fromkeys([*own, *result.done, *result.refreshed, *checked]):
            step = table.raw_log if table and name == table.quarantine else name
            has_run = step in result.done or step in result.refreshed or result.stopped_at(step)
            is_due = has_run or (is_operation and table and name in own and self._is_outdated(table, name, result))
            if is_due and result.kind != "checks" and step not in result.failed:
                wrote = result.files_rewritten if table and name == table.upkeep_step else result.refreshed.get(name)
                has_changed = _has_changes(result) or bool(wrote) or not has_run
                yield from self._materializations(name, table, result, has_changed)
            yield from self.of_findings(name, checked.get(name, ()))

    def of_checks(self, result: TableResult) -> Events:
        """Yield only what was checked."""
        for name, findings in self._checked(result).items():
            yield from self.of_findings(name, findings)

    def _checked(self, result: TableResult) -> Mapping[str, Sequence[Finding]]:
        """Return the result's findings, and for a table whose input was checked, the one that sums that up."""
        checked = result.checked
        for table in self._config.table_ids(result.name):
            if table.raw_log in checked:
                of_input = InputFinding.of([*checked[table.raw_log], *checked.get(table.quarantine, ())])
                return {**checked, table.name: [*checked.get(table.name, ()), of_input]}
        return checked

    def of_findings(self, name: str, findings: Iterable[Finding]) -> Events:
        """Yield an asset's check results. A run that selects the asset, or only checks, has just those it selects."""
        key = asset_key(self._config, name)
        is_declared = key in self._assets or bool(self._checks and not self._assets)
        shown = [one for one in findings if not is_declared or dg.AssetCheckKey(key, one.check) in self._checks]
        if shown and not is_declared and name not in self._materialized:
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
                description=MARKUP.sub(r"\\\g<0>", naming.with_jobs(self._config, finding.redacted)),
                metadata=finding.figures,
            )

    def of_untouched_report(self, report: Report) -> Events:
        """Yield the report's check if it still passes. Dagster shows a check that a failed run left out as failed."""
        with suppress(LakehouseError):  # it has never been made
            if (finding := reports.check(self._lake, report, False)).passed:
                yield from self.of_findings(report.name, [finding])

    def of_report_as_it_is(self, report: Report) -> Events:
        """Yield the materialization and the check of a report that has not been refreshed, if it exists."""
        if self._lake.find(report.name):
            checked = {report.name: [reports.check(self._lake, report, False)]}
            yield from self.of_result(TableResult(report.name, checked=checked, done=[report.name], kind="report"))

    def of_reports_still_current(self, besides: Collection[str] = ()) -> Events:
        """Yield the up-to-date reports that Dagster would now call unsynced, as after a cut for another table."""
        config = self._config
        for name, report in config.reports.items():
            read = report.inputs if config.table_of(report) else specs.joined_inputs(config, report)
            if name not in {*besides, *self._materialized} and self._materialized.intersection(read):
                with suppress(LakehouseError):  # its own refresh says what is wrong
                    report_inputs.Inputs(self._lake).of(report)
                    if not report_inputs.stale(self._lake, [report]):
                        yield from self.of_report_as_it_is(report)

    def _shown(self, name: str) -> Mapping[str, dg.MetadataValue[Any]]:
        """Return the metadata of the asset's last materialization, which is all that its page shows."""
        last = self._instance.get_latest_materialization_event(asset_key(self._config, name))
        return last.asset_materialization.metadata if last and last.asset_materialization else {}

    def _is_outdated(self, table: TableId, name: str, result: TableResult) -> bool:
        """Whether the asset has moved from the snapshot that its page shows, or would be unsynced."""
        after = {table.quarantine: table.raw_log, table.name: table.raw_log, table.upkeep_step: table.name}
        if is_unchecked(result) and after.get(name) in self._materialized:
            return True
        if not (stored := self._lake.find(name)):
            return False
        shown = self._shown(name).get("snapshot_id")
        return shown is None or shown.value != str(stored.current_id or "")

    def _materializations(self, name: str, table: TableId | None, result: TableResult, has_changed: bool) -> Events:
        """The UI shows only an asset's last materialization, so each has its state, and its last change."""
        figures: dict[str, Any]
        if table and name == table.upkeep_step:
            figures, version = {"files_rewritten": result.files_rewritten}, None
        elif stored := self._lake.find(name):
            version = str(stored.current_id)
            figures = {
                "snapshot_id": str(stored.current_id or ""),  # as text: JavaScript would round it
                "dagster/column_schema": specs.column_schema(stored.columns),
                "dagster/row_count": stored.total("records"),
                "data_files": stored.total("data-files"),
                "delete_files": stored.total("delete-files"),
                **self._figures(stored, table, result),
            }
        else:
            return
        if has_changed:
            figures["changed_at"] = dg.MetadataValue.timestamp(time.time())
        elif shown := self._shown(name):
            figures = {key: value for key, value in figures.items() if not OF_A_CHANGE.fullmatch(key)}
            figures |= {key: value for key, value in shown.items() if OF_A_CHANGE.fullmatch(key)}
        figures = {key: value for key, value in figures.items() if value is not None}
        if table and name == table.raw_log:
            yield from self._of_source(table, result.taken or Taken())
        yield self.materialized(name, figures, version)
        # A selected asset records its unselected inputs as they were before the run, and so would be unsynced at once.
        read = self._tables if result.kind == "cuts" else {table.raw_log} if table and name == table.name else set()
        if self._is_selected(name) and not all(map(self._is_selected, read)):
            yield self._plain(name, figures, version)

    def _of_source(self, table: TableId, taken: Taken) -> Events:
        """These have no data version, so that one table's news leaves the raw logs of the others synced."""
        for name in dict.fromkeys([naming.landing(table.database), naming.origin(table)]):
            if ((taken.files or taken.rows) and name == naming.origin(table)) or not self._shown(name):
                files = {"files": dg.MetadataValue.text(some_of(taken.paths, SHOWN_FILES))} if taken.files else {}
                yield self.materialized(name, {"table": table.name, **files})

    def materialized(self, name: str, metadata: dict[str, Any], version: str | None = None) -> Any:
        self._materialized.add(name)
        if not self._is_selected(name):
            return self._plain(name, metadata, version)
        data_version = dg.DataVersion(version) if version else None
        return dg.MaterializeResult(
            asset_key=asset_key(self._config, name), metadata=metadata, data_version=data_version
        )

    def _plain(self, name: str, metadata: dict[str, Any], version: str | None) -> dg.AssetMaterialization:
        tags = {"dagster/data_version": version} if version else {}
        return dg.AssetMaterialization(asset_key(self._config, name), metadata=metadata, tags=tags)

    def _is_selected(self, name: str) -> bool:
        return asset_key(self._config, name) in self._assets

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
        is_standing = finding.check in CHECKS and CHECKS[finding.check].found_by != "step"
        if is_standing and not self.is_shown(name, finding):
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
