"""The job on a schedule, with no Dagster: a sync, each day's compaction and audit, and alerts."""

import logging
from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, timedelta

from lakehouse.aws.errors import AwsError
from lakehouse.config import Config
from lakehouse.errors import LakehouseError
from lakehouse.job import tasks, webhook
from lakehouse.job.memory import Memory, MemoryFile, digest
from lakehouse.job.outcome import Outcome
from lakehouse.pipeline import shares, sync
from lakehouse.pipeline.roster import Roster

logger = logging.getLogger(__name__)
DAY = timedelta(days=1)


def run(config: Config, open_roster: Callable[[], Roster], names: Sequence[str], job: str, run_id: str) -> int:
    """Do what is due for the named tables and databases, or for all. Returns the exit status."""
    outcome, file = Outcome(), MemoryFile(config, names)
    memory = file.read()
    if memory.running:
        outcome.add_warning("The run before this one did not finish. Look in its log for a timeout or lack of memory.")
    memory.running = run_id
    _remember(file, memory, outcome)
    _alert(config, memory, outcome, job, run_id, is_last=False)  # now, since this run may end as that one did
    try:
        roster = open_roster()
        results = list(sync.each_result(roster, names))
        for result in results:
            outcome.add_result(result)
        tables = {result.name for result in results if result.kind == "table" and result.done}
        today = datetime.now(UTC).date()
        _compact(roster, sorted(tables), memory, today, outcome)
        _audit(roster, names, memory, today, outcome)
    except Exception as error:
        outcome.add_error(job, error)
    _alert(config, memory, outcome, job, run_id, is_last=True)
    memory.running = None
    _remember(file, memory, outcome)
    return outcome.status


def _compact(roster: Roster, tables: list[str], memory: Memory, today: date, outcome: Outcome) -> None:
    """Compact yesterday, and every day that was missed. After a failure, the next run tries again."""
    first = memory.compacted_through + DAY if memory.compacted_through else roster.lake.config.automation.first_day
    if first >= today or not tables:
        return
    logger.info("Compacting the days from %s to %s", first, today - DAY)
    results = list(tasks.Compact(tables, first, today - DAY).run(roster))
    for result in results:
        outcome.add_result(result)
    if all(result.succeeded for result in results):
        memory.compacted_through = today - DAY


def _audit(roster: Roster, names: Sequence[str], memory: Memory, today: date, outcome: Outcome) -> None:
    """Run every check in full, once a day."""
    if memory.audited_on == today:
        return
    logger.info("Running every check in full")
    for result in sync.each_result(roster, names, only_checks=True):
        outcome.add_result(result)
    memory.audited_on = today
    if roster.lake.config.lake_formation:
        outcome.add_finding("lakehouse_shares", shares.drift(shares.plan(roster.lake)))


def _alert(config: Config, memory: Memory, outcome: Outcome, job: str, run_id: str, is_last: bool) -> None:
    """Tell the webhook of the problems that the last run did not have."""
    new = [problem for problem in dict.fromkeys(outcome.problems) if digest(problem) not in memory.alerted]
    if new and config.automation.webhook:
        try:
            webhook.send(config.automation.webhook, job, run_id, new)
        except LakehouseError as error:
            if is_last:
                outcome.add_error(job, error)
            return
    memory.alerted = [*map(digest, outcome.problems), *([] if is_last else memory.alerted)]


def _remember(file: MemoryFile, memory: Memory, outcome: Outcome) -> None:
    try:
        file.write(memory)
    except (OSError, AwsError) as error:
        outcome.add_warning(f"The job cannot keep its state, so every run repeats the daily work and alerts. {error}")
