"""The job's own side: the entry point of job.py.

Started by Dagster, it takes one task through Dagster Pipes, and sends back its results and its log. On a schedule, with
no Dagster, it syncs, does each day's compaction and audit, and alerts.
"""

from __future__ import annotations

import argparse
import hashlib
import json
import logging
import os
import sys
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from typing import TYPE_CHECKING, Any

import msgspec

from lakehouse import meters
from lakehouse.aws import clients
from lakehouse.aws.folder import Folder
from lakehouse.aws.sdk import AwsError, aws_errors
from lakehouse.config import Config, load_config
from lakehouse.errors import ConfigError, LakehouseError
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.spark.failures import describe
from lakehouse.job import tasks
from lakehouse.operations import proof, shares
from lakehouse.operations.alerts import Alerter
from lakehouse.pipeline import sync
from lakehouse.pipeline.results import TableResult, exit_status
from lakehouse.sources.lookup import Sources
from lakehouse.upkeep import background
from lakehouse.wording import about

if TYPE_CHECKING:
    from dagster_pipes import PipesContext
    from pyspark.sql import SparkSession

logger = logging.getLogger(__name__)
DAY = timedelta(days=1)
KILLED = "it did not finish. Look in its log for a timeout or lack of memory."
UPLOAD_SECONDS = 2


def main() -> None:
    log = logging.getLogger("lakehouse")
    log.addHandler(logging.StreamHandler(sys.stdout))  # Spark's own log fills stderr
    log.setLevel(logging.INFO)
    log.propagate = False
    with meters.shown():
        status = run(sys.argv[1:])
    background.finish()
    if status:  # Glue takes any SystemExit for a failure
        sys.exit(status)


def run(argv: Sequence[str], spark: SparkSession | None = None) -> int:
    """Do what the arguments ask, on `spark` or in the JVM of spark-submit. Returns the exit status."""
    given = _parser().parse_known_args(argv)[0]  # Glue adds many of its own

    def load() -> Config:
        if given.secret:
            os.environ.update(_read_secret(given.secret))
        return load_config(given.config)

    def open_sources(config: Config) -> Sources:
        from lakehouse.iceberg.spark import submitted

        return Sources(Lake(config, spark or submitted.session(config)))

    if given.dagster_pipes_context:
        return _run_for_dagster(load, open_sources, given.dagster_pipes_context, given.dagster_pipes_messages)
    try:
        config = load()
    except LakehouseError as error:
        outcome = Outcome()
        outcome.add_error(given.job, error)
        return outcome.status
    names = [name.strip() for name in given.tables.split(",") if name.strip()]
    return _run_on_schedule(config, lambda: open_sources(config), names, given.job, given.run_id)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("job.py", description="Sync, keep up and alert.", allow_abbrev=False)
    parser.add_argument("--config", help="A path or an s3:// URL. Default: $LAKEHOUSE_CONFIG, then ./lakehouse.yaml.")
    parser.add_argument("--tables", default="", help="Tables and databases, with commas between. Default: all.")
    parser.add_argument("--secret", help="A secret in Secrets Manager, whose keys become environment variables.")
    parser.add_argument("--JOB_NAME", dest="job", default="job", help=argparse.SUPPRESS)
    parser.add_argument("--JOB_RUN_ID", dest="run_id", default=uuid.uuid4().hex, help=argparse.SUPPRESS)
    parser.add_argument("--dagster-pipes-context", help=argparse.SUPPRESS)
    parser.add_argument("--dagster-pipes-messages", help=argparse.SUPPRESS)
    return parser


def _read_secret(name: str) -> dict[str, str]:
    with aws_errors(f"Reading the secret {name}"):
        text = clients.client(Config(), "secretsmanager").get_secret_value(SecretId=name).get("SecretString", "")
    try:
        values = json.loads(text)
    except ValueError:
        values = None
    if not (isinstance(values, dict) and all(isinstance(value, str) for value in values.values())):
        raise ConfigError(f'The secret {name} is not a JSON object of texts. Store it as {{"MASK_KEY": "…"}}.')
    return values


@dataclass
class Outcome:
    """What a job's results come to: lines for its log, and its exit status."""

    _warned: set[str] = field(default_factory=set)
    _results: list[TableResult] = field(default_factory=list)

    @property
    def status(self) -> int:
        return exit_status(self._results)

    def add_result(self, result: TableResult) -> None:
        self._results.append(result)
        if result.taken and (result.taken.files or result.taken.rows) and result.merged:
            logger.info("%s: %s; %s", result.name, result.taken, result.merged.counts)
        for mend in result.taken.mends if result.taken else ():
            logger.info("%s: %s", result.name, mend)
        for step, error in result.failed.items():
            trace = None if isinstance(error, LakehouseError) else error
            logger.error("%s", about(step, describe(error)), exc_info=trace)
        for name, findings in result.checked.items():
            for finding in findings:
                if not finding.passed:
                    self.add_warning(finding.line(name))

    def add_warning(self, problem: str) -> None:
        if problem not in self._warned:
            self._warned.add(problem)
            logger.warning("%s", problem)

    def add_error(self, step: str, error: Exception) -> None:
        self.add_result(TableResult(step, failed={step: error}))


class Memory(msgspec.Struct):
    """What the job remembers from run to run. Losing it repeats one day's upkeep, and no more."""

    running: str | None = None
    """The run that has begun and not ended."""
    compacted_through: date | None = None
    audited_on: date | None = None


class MemoryFile:
    """A file under `.lakehouse` beside the configuration, one for each choice of tables."""

    def __init__(self, config: Config, names: Sequence[str]) -> None:
        chosen = hashlib.sha256(repr([config.file.name, config.namespace, sorted(names)]).encode()).hexdigest()[:16]
        self._folder = Folder(config, f"{config.location.rpartition('/')[0]}/{config.state_folder.name}")
        self._name = f"job-{chosen}.json"

    def read(self) -> Memory:
        try:
            return msgspec.json.decode(self._folder.read(self._name) or b"{}", type=Memory)
        except (OSError, AwsError, msgspec.DecodeError) as error:
            logger.warning("Cannot read %s, so the daily work is done again: %s", self._name, error)
            return Memory()

    def write(self, memory: Memory) -> None:
        """Store the memory. Raises AwsError or OSError."""
        self._folder.write(self._name, msgspec.json.encode(memory))


def _run_on_schedule(
    config: Config, open_sources: Callable[[], Sources], names: Sequence[str], job: str, run_id: str
) -> int:
    """Do what is due for the named tables and databases, or for all. Returns the exit status."""
    outcome, file, alerter = Outcome(), MemoryFile(config, names), Alerter(config, job, run_id, names)
    memory, unfinished = file.read(), f"The last run of {alerter.subject}"
    if memory.running:
        outcome.add_warning(f"{unfinished}: {KILLED}")
        alerter.observe(unfinished, KILLED)
        alerter.deliver()  # now, since this run may end as that one did
    memory.running = run_id
    _remember(file, memory, outcome)
    try:
        with alerter:
            sources = open_sources()
            results = list(alerter.watching(sync.sync(sources, names)))
            for result in results:
                outcome.add_result(result)
            tables = {result.name for result in results if result.kind == "table" and result.done}
            today = datetime.now(UTC).date()
            _compact(sources, sorted(tables), memory, today, outcome, alerter)
            _audit(sources, names, memory, today, outcome, alerter)
            alerter.observe(unfinished, None)
    except Exception as error:
        outcome.add_error(job, error)
    memory.running = None
    _remember(file, memory, outcome)
    return outcome.status


def _compact(
    sources: Sources, tables: list[str], memory: Memory, today: date, outcome: Outcome, alerter: Alerter
) -> None:
    """Compact yesterday, and every day that was missed. After a failure, the next run tries again."""
    first = memory.compacted_through + DAY if memory.compacted_through else sources.lake.config.automation.first_day
    if first >= today or not tables:
        return
    logger.info("Compacting the days from %s to %s", first, today - DAY)
    task = tasks.Compact(tables, first, today - DAY)
    results = list(alerter.watching(task.run(sources), tasks.activity(task)))
    for result in results:
        outcome.add_result(result)
    if all(result.succeeded for result in results):
        memory.compacted_through = today - DAY


def _audit(
    sources: Sources, names: Sequence[str], memory: Memory, today: date, outcome: Outcome, alerter: Alerter
) -> None:
    """Prove live tables, and run every check in full, once a day."""
    if memory.audited_on == today:
        return
    for result in alerter.watching(proof.audit(sources, names)):
        outcome.add_result(result)
    logger.info("Running every check in full")
    for result in alerter.watching(sync.sync(sources, names, only_checks=True), tasks.CHECKING):
        outcome.add_result(result)
    memory.audited_on = today
    if sources.lake.config.lake_formation:
        drift = shares.drift(shares.plan(sources.lake))
        outcome.add_result(TableResult("lakehouse_shares", checked={"lakehouse_shares": [drift]}))
        alerter.observe_finding("lakehouse_shares", drift)


def _remember(file: MemoryFile, memory: Memory, outcome: Outcome) -> None:
    try:
        file.write(memory)
    except (OSError, AwsError) as error:
        outcome.add_warning(f"The job cannot keep its state, so every run repeats the daily work. {error}")


def _run_for_dagster(
    load: Callable[[], Config], open_sources: Callable[[Config], Sources], context: str, replies: str
) -> int:
    """Do the task that `context` points to, and return the exit status."""
    outcome, failure = Outcome(), None
    # The job's own credentials, and not the configuration's: Dagster must also hear that the file cannot be read.
    with _opened(clients.client(Config(), "s3"), context, replies) as dagster:
        try:
            config = load()
            request = tasks.decode_request(dagster.get_extra("request"))
            if request.fingerprint != tasks.fingerprint(config):
                raise ConfigError(f"{config.location} is not the configuration that Dagster has. {tasks.REDEPLOY}")
            for result in request.task.run(open_sources(config)):
                outcome.add_result(result)
                dagster.report_custom_message(tasks.encode(tasks.Progress(result)))
        except Exception as error:
            outcome.add_error("The job", error)
            failure = error
        dagster.report_custom_message(tasks.encode(tasks.Finished(failure)))
    return outcome.status


@contextmanager
def _opened(s3: Any, context: str, replies: str) -> Iterator[PipesContext]:
    """Open the pipe, and let this package's log flow into it."""
    import dagster_pipes as pipes  # a job on a schedule does without it

    given = {pipes.DAGSTER_PIPES_CONTEXT_ENV_VAR: context, pipes.DAGSTER_PIPES_MESSAGES_ENV_VAR: replies}
    loader, writer = pipes.PipesS3ContextLoader(s3), pipes.PipesS3MessageWriter(s3, interval=UPLOAD_SECONDS)
    with pipes.PipesContext(pipes.PipesMappingParamsLoader(given), loader, writer) as dagster:
        handler = _Forwarder(dagster.log)
        logging.getLogger("lakehouse").addHandler(handler)
        try:
            yield dagster
        finally:
            logging.getLogger("lakehouse").removeHandler(handler)


class _Forwarder(logging.Handler):
    """Leaves errors to the results that bring them: their text may quote a row, and Dagster prints what is logged."""

    def __init__(self, target: logging.Logger) -> None:
        super().__init__()
        self._target = target

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR:
            self._target.log(record.levelno, "%s", record.getMessage())
