"""The sensors that wake a database's sync, and the joined reports. None starts Spark: the run decides what is new."""

import base64
import logging
import math
import time
import uuid
import zlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import dagster as dg
from pydantic import BaseModel

from lakehouse.config import Config, Database, Table
from lakehouse.defs import alerts, assets, naming
from lakehouse.defs.events import AssetEvents, InputFinding
from lakehouse.defs.failed_runs import failed_steps
from lakehouse.defs.naming import asset_key, asset_name, named
from lakehouse.defs.resources import LakehouseSpark, resource_keys, sources_of, spark_of
from lakehouse.defs.schedules import Days
from lakehouse.derived import report_inputs
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.lake import Lake
from lakehouse.model import Finding
from lakehouse.pipeline import news
from lakehouse.replicate.checks import advisories
from lakehouse.sources import catalogued
from lakehouse.sources.source import CUT, EVERY_TABLE, NEW_TABLES, Backlog

logger = logging.getLogger(__name__)
FIRST_WAIT_SECONDS, MAX_WAIT_SECONDS = 30, 900
RECHECK_EVERY_SECONDS = 60
RUN_KEY_TAG = "dagster/run_key"
# The others fail only in a run. `purge_finished`, for one, would fail whenever an erase is under way.
FAILED_BETWEEN_RUNS = ("no_held_files", "landing_not_emptied", "in_step")
Status = dg.DagsterRunStatus
UNFINISHED = [Status.NOT_STARTED, Status.QUEUED, Status.STARTING, Status.STARTED, Status.CANCELING]
Look = Callable[[dg.SensorEvaluationContext], dg.RunRequest | dg.SkipReason]


class Asked(NamedTuple):
    """Work that runs have been asked to do."""

    work: str
    """Its fingerprint."""
    times: int
    at: float
    """When it was last asked for, or that run ended."""
    is_undone: bool = False

    @property
    def wait_seconds(self) -> float:
        """How long until it may be asked for again: twice as long each time."""
        return float(self.at + min(FIRST_WAIT_SECONDS * 2 ** max(self.times - 1, 0), MAX_WAIT_SECONDS) - time.time())


class Cursor(BaseModel):
    """Losing it loses nothing: the next tick looks at everything."""

    bookmark: dict[str, Any] = {}
    requests: dict[str, Asked] = {}
    """By whom each is for. One is dropped once its work is done."""
    run_key: str = ""
    in_run: list[str] = []
    """Whom the run with that key was to sync, until its outcome has been seen."""
    rechecked_at: float = 0
    """When the tables with a failed check, and the ages of the pages, were last looked at."""

    @classmethod
    def read(cls, text: str | None) -> Self:
        try:
            return cls.model_validate_json(zlib.decompress(base64.b64decode(text or "")))
        except (ValueError, zlib.error):
            return cls()

    def written(self) -> str:
        """Return it compressed, since Dagster stores a copy with every tick."""
        return base64.b64encode(zlib.compress(self.model_dump_json().encode(), level=1)).decode()

    def ask(self, found: Mapping[str, str], sees_all_work: bool = True) -> list[str]:
        """Return whom to run now: those with new work, and those whose work is still undone and has waited its time.

        Unless a tick `sees_all_work`, it sees only what has landed since the last, so undone work is remembered.
        """
        kept = {name: one for name, one in self.requests.items() if one.is_undone and not sees_all_work}
        for name, work in found.items():
            earlier = self.requests.get(name)
            kept[name] = earlier._replace(is_undone=True) if earlier and earlier.work == work else Asked(work, 0, 0)
        self.in_run = sorted(name for name, one in kept.items() if one.wait_seconds <= 0)
        self.requests = kept | {name: Asked(kept[name].work, kept[name].times + 1, time.time()) for name in self.in_run}
        self.run_key = uuid.uuid4().hex if self.in_run else ""
        return self.in_run

    def why_idle(self, swept_through: str | None = None) -> dg.SkipReason:
        if self.requests:
            wait = min(one.wait_seconds for one in self.requests.values())
            return dg.SkipReason(f"The last run left some work undone. Asking again in {wait:.0f} s.")
        if swept_through:
            return dg.SkipReason(f"Nothing is new so far. The sweep has reached {swept_through}.")
        return dg.SkipReason("Nothing is new.")


def waking(config: Config, name: str, job: Any, description: str) -> Callable[[Look], dg.SensorDefinition]:
    """Declare a sensor that looks only while no run of its job is under way, and alerts if it keeps failing."""

    def declare(look: Look) -> dg.SensorDefinition:
        ticks = alerts.Ticks(config, named(config, name))

        @dg.sensor(
            name=named(config, name),
            job=job,
            minimum_interval_seconds=config.automation.sensor_seconds,
            default_status=dg.DefaultSensorStatus.RUNNING,
            required_resource_keys=resource_keys(config),
            description=description,
        )
        def sensor(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
            if _is_under_way(context.instance, job.name):
                return dg.SkipReason("A sync is under way.")
            with ticks.watching():
                return look(context)

        return sensor

    return declare


def _is_under_way(instance: dg.DagsterInstance, job: str) -> bool:
    return bool(instance.get_run_records(dg.RunsFilter(job_name=job, statuses=UNFINISHED), limit=1))


def _is_operated_on(instance: dg.DagsterInstance, config: Config, database: Database) -> bool:
    runs = instance.get_run_records(dg.RunsFilter(tags=naming.operator_tags(config), statuses=[Status.STARTED]))
    settings: list[Any] = [run.dagster_run.run_config.get("ops", {}) for run in runs]
    names = [op.get("config", {}).get("table", "") for ops in settings for op in ops.values()]
    return any(name == database.name or database.identify(name) for name in names)


def database_sensor(
    config: Config, database: Database, tables: Mapping[str, Table], synced: dg.AssetsDefinition, job: Any, days: Days
) -> dg.SensorDefinition:
    """Return the sensor that asks for one run of the database's tables that have work."""
    about = "Requests one sync of all that has work: landed files, a new table, or someone else's write to a table."

    @waking(config, f"{database.name}_sensor", job, about)
    def sensor(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        spark, cursor = spark_of(context, config), Cursor.read(context.cursor)
        lake, events = spark.lake, AssetEvents(context.instance, spark.lake)
        current = next((one for one in lake.config.all_databases if one.id == database.id), None)
        if not current:
            raise LakehouseError(f"{database.name} is no longer in {config.file.name}. Reload the definitions.")
        if _is_operated_on(context.instance, config, current):  # its half-done work would look like news
            return dg.SkipReason("An operator's job is under way.")
        _note_outcome(context.instance, spark, current, cursor)
        failing, quiet = set[str](), dict[str, str]()
        if time.time() >= cursor.rechecked_at + RECHECK_EVERY_SECONDS:
            failing = {one.name for name, _ in events.failed_checks if (one := current.identify(name))}
            quiet = dict.fromkeys(_unconfirmed(context.instance, lake, current, tables), "quiet")
            days.pass_over_empty(context.instance)
            if not quiet:
                cursor.rechecked_at = time.time()

        found = news.look(sources_of(context, config), current, cursor.bookmark, failing)
        cursor.bookmark = found.bookmark
        work = found.work | {name: uuid.uuid4().hex for name in found.work.keys() & {EVERY_TABLE, NEW_TABLES, CUT}}
        # If only Spark reads the catalog, the work is the listing, which a sync leaves as it is.
        done = {
            name: asked
            for name, asked in cursor.requests.items()
            if not (lake.metadata.is_readable or asked.is_undone) and asked.work == work.get(name)
        }
        due = cursor.ask(quiet | {name: work[name] for name in work.keys() - done}, bool(current.declared_table))
        reason = cursor.why_idle(found.swept_through)
        cursor.requests |= done

        for table, waiting in found.idle:
            if table.name not in due:
                _refresh_checks(context.instance, spark, events, table, waiting)
        context.update_cursor(cursor.written())
        return _request(config, database, tables, synced, due, cursor.run_key) if due else reason

    return sensor


def _unconfirmed(instance: dg.DagsterInstance, lake: Lake, database: Database, tables: Mapping[str, Table]) -> set[str]:
    """Return the tables that need a sync only for their pages: those that are blank, or halfway to being overdue.

    Dagster counts freshness from the last materialization, and cannot tell a quiet source from a stuck sync.
    """
    names = [naming.new_tables(database), *(table.raw_log for table in tables.values())]
    records = instance.get_asset_records([asset_key(lake.config, name) for name in names])
    latest = {one.asset_entry.asset_key: one.asset_entry.last_materialization for one in records}

    def minutes_since(name: str) -> float:
        last = latest.get(asset_key(lake.config, name))
        return (time.time() - last.timestamp) / 60 if last else math.inf

    ages = {name: minutes_since(table.raw_log) / table.freshness_minutes for name, table in tables.items()}
    is_blank = tables and not database.declared_table and minutes_since(naming.new_tables(database)) == math.inf
    if not (is_blank or any(age >= 1 / 2 for age in ages.values())):
        return set()
    # Those that are nearly due go along, so that many quiet tables come to share one run.
    due = {name for name in catalogued.names(lake, database) if ages.get(name, 0) >= 1 / 4}
    if database.declared_table and math.inf in ages.values():  # unless it has been synced, it waits for its files
        find = lake.opening_older_formats().find
        return {name for name in due if lake.metadata.is_readable and find(tables[name].raw_log)}
    return due | {NEW_TABLES} if is_blank else due


def _note_outcome(instance: dg.DagsterInstance, spark: LakehouseSpark, database: Database, cursor: Cursor) -> None:
    """Note whose work the last run left undone."""
    if not cursor.in_run:
        return
    config, undone = spark.lake.config, set(cursor.in_run)
    last = next(iter(instance.get_run_records(dg.RunsFilter(tags={RUN_KEY_TAG: cursor.run_key}), limit=1)), None)
    if last and last.dagster_run.is_success:
        undone = set()
    elif last and (steps := failed_steps(instance, last.dagster_run)):  # otherwise it was killed, or never started
        ours = [step for step in steps if step.name == naming.sync_op(config, database)]
        failed = {asset_name(config, key) for step in ours for key in step.tables}
        # A failure that names no table, or a database that could not be listed, has left everything undone.
        if not ours or (failed and database.name not in failed):
            known = {name: name for name in catalogued.names(spark.lake, database)} | {database.cuts_table or "": CUT}
            undone = {known.get(name, NEW_TABLES) for name in failed}
    for name in {*cursor.in_run, *undone}:
        asked = cursor.requests.get(name, Asked("", 1, time.time()))
        cursor.requests[name] = asked._replace(
            at=max(asked.at, (last and last.end_time) or 0), is_undone=name in undone
        )


def _request(
    config: Config,
    database: Database,
    tables: Mapping[str, Table],
    synced: dg.AssetsDefinition,
    due: Collection[str],
    run_key: str,
) -> dg.RunRequest:
    chosen = [table for name, table in tables.items() if name in due or EVERY_TABLE in due]
    names = [name for table in chosen for name in naming.asset_names(config, table.id)]
    discover = EVERY_TABLE in due or NEW_TABLES in due
    new = sorted(set(due) - tables.keys() - {CUT, EVERY_TABLE, NEW_TABLES})
    names += filter(None, [naming.new_tables(database) if discover or new else None, database.cuts_table])
    if database.consistent:  # the cut may move any table
        names += [report.name for table in tables.values() for report in config.reports_on(table)]
    keys = [key for name in dict.fromkeys(names) if (key := asset_key(config, name)) in synced.keys]
    downstream = {report.name for report in config.reports_from(names)}
    for report in assets.joined_reports(config, database):
        if database.consistent or discover or new or report.name in downstream:
            keys.append(asset_key(config, report.name))
    settings = {naming.sync_op(config, database): {"config": {"discover": discover, "tables": new}}}
    return dg.RunRequest(run_key, None if database.declared_table else {"ops": settings}, asset_selection=keys)


def _refresh_checks(
    instance: dg.DagsterInstance, spark: LakehouseSpark, events: AssetEvents, table: Table, waiting: Backlog
) -> None:
    """Report each standing check whose outcome has changed with no run, as when a held file is removed."""
    lake = spark.lake
    try:
        with lake.remembering({}):
            found = {
                table.raw_log: advisories.check_log(lake, table, waiting.findings),
                table.name: advisories.check_merges(lake, table),
            }
    except LakehouseError as error:  # the other tables are still watched
        logger.warning("%s: %s", table.name, error)
        return
    changed = [
        (name, finding)
        for name, findings in found.items()
        for finding in findings
        if (finding.passed or finding.check in FAILED_BETWEEN_RUNS) and not events.is_shown(name, finding)
    ]

    def report(name: str, finding: Finding) -> None:
        for evaluation in events.of_findings(name, [finding]):
            instance.report_runless_asset_event(evaluation)

    for name, finding in changed:
        report(name, finding)
        spark.alerter.observe_finding(name, finding)
    if table.raw_log in dict(changed):
        shown = [finding for finding in found[table.raw_log] if (table.raw_log, finding.check) in events.failed_checks]
        report(table.name, InputFinding.of([*shown, advisories.check_quarantine(lake, table)]))


def reports_sensor(config: Config, names: Sequence[str]) -> dg.SensorDefinition:
    """Return the sensor, with its job, for the joined reports that the syncs have left behind."""

    def keys(chosen: Iterable[str]) -> list[dg.AssetKey]:
        return [asset_key(config, name) for name in chosen]

    job = dg.define_asset_job(
        named(config, "lakehouse_reports"),
        keys(names),
        description="Refreshes the joined reports.",
        executor_def=dg.in_process_executor,
    )
    about = "Requests the joined reports that no sync has refreshed since an input changed."

    @waking(config, "lakehouse_reports_sensor", job, about)
    def sensor(context: dg.SensorEvaluationContext) -> dg.RunRequest | dg.SkipReason:
        lake, cursor = spark_of(context, config).lake, Cursor.read(context.cursor)
        if not lake.metadata.is_readable:
            return dg.SkipReason("Only Spark can read this catalog, so reports are refreshed with their tables.")
        work = {}
        for report in report_inputs.stale(lake, [one for one in lake.config.reports.values() if one.name in names]):
            stored = lake.find(report.name)
            work[report.name] = f"{report.fingerprint}@{stored.current_id if stored else None}"
        # A sync that is under way is likely to refresh them, but one that keeps failing must not hold them for ever.
        if work and any(_is_under_way(context.instance, naming.sync_job(config, one)) for one in config.all_databases):
            for name in work:
                if name not in cursor.requests or cursor.requests[name].work != work[name]:
                    cursor.requests[name] = Asked(work[name], 0, time.time())
        due = cursor.ask(work)
        context.update_cursor(cursor.written())
        if not due:
            return cursor.why_idle()
        chosen = {*due, *(report.name for report in config.reports_from(due))}
        return dg.RunRequest(cursor.run_key, asset_selection=keys(name for name in names if name in chosen))

    return sensor
