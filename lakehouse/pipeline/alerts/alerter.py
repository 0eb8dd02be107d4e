"""Turn what a run finds into messages.

Two folders in the warehouse hold all state, so every way of running shares it. `open` has an empty file for each
problem that has been queued. `outbox` has each message until the webhook has taken it. A message is written before its
problem is marked, and removed after it was sent, so a crash or a race can repeat one and cannot lose one.
"""

import hashlib
import logging
import time
import uuid
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import groupby
from typing import Self

import msgspec

from lakehouse.aws.errors import AwsError
from lakehouse.aws.folder import Folder
from lakehouse.config import Config
from lakehouse.errors import LakehouseError
from lakehouse.iceberg import failures
from lakehouse.pipeline.alerts import webhook
from lakehouse.pipeline.checks.finding import Finding
from lakehouse.pipeline.results import TableResult

logger = logging.getLogger(__name__)
MAX_LINE_CHARACTERS, LINES_PER_MESSAGE = 1500, 20
# Where the warehouse cannot be written, this process at least does not repeat itself.
_sent_without_state: set[str] = set()


class Line(msgspec.Struct):
    job: str
    run_id: str
    text: str


class Alerter:
    """Without a webhook it does nothing. As a context manager, it reports what is raised, and then delivers."""

    def __init__(self, config: Config, job: str, run_id: str | None = None) -> None:
        self._config, self._job, self._run_id = config, job, run_id or uuid.uuid4().hex
        folder = f"{config.warehouse}/_alerts/{config.namespace}"
        self._open, self._outbox = Folder(config, f"{folder}/open"), Folder(config, f"{folder}/outbox")
        self._unstored: list[Line] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if error is None or isinstance(error, Exception):
            self.observe(self._job, error and failures.describe(error))
        self.deliver()

    def watching(self, results: Iterable[TableResult], activity: str = "") -> Iterator[TableResult]:
        """Yield the results, having observed each."""
        for result in results:
            self.observe_result(result, activity)
            yield result

    def observe_result(self, result: TableResult, activity: str = "") -> None:
        """`activity` keeps an error in one kind of work, such as compaction, from being cleared by another."""
        if result.kind == "notes":
            return
        databases = [database.name for database in self._config.databases_of(result.name)]
        for step in dict.fromkeys([*databases, result.name, *result.done, *result.checked, *result.failed]):
            error = result.failed.get(step)
            if error or step in result.done or step in result.checked or not result.failed:
                self.observe(f"{activity} of {step}" if activity else step, error and failures.describe(error))
        for name, findings in result.checked.items():
            for finding in findings:
                self.observe_finding(name, finding)

    def observe_finding(self, name: str, finding: Finding) -> None:
        self.observe(f"{name}, {finding.check}", None if finding.passed else finding.description)

    def observe(self, subject: str, problem: str | None) -> None:
        """Note what is wrong with the subject now, if anything, and queue a line if that is news."""
        if not self._config.automation.webhook:
            return
        mark = f"{_digest(subject)}-{_digest(problem)}" if problem else None
        text = f"Cleared: {subject}"
        if problem:
            text = problem if problem.startswith(subject) else f"{subject}: {problem}"
        line = Line(self._job, self._run_id, text[:MAX_LINE_CHARACTERS])
        try:
            marks = self._marks.get(_digest(subject), [])
            if marks == ([mark] if mark else []):
                return
            self._outbox.write(f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json", msgspec.json.encode(line))
            for outdated in marks:
                self._open.remove(outdated)
            if mark:
                self._open.write(mark, b"")
            self._marks[_digest(subject)] = [mark] if mark else []
        except (OSError, AwsError) as error:
            if problem and line.text not in _sent_without_state:
                logger.warning("Cannot record an alert, so it is sent once, and not when it clears: %s", error)
                self._unstored.append(line)

    def deliver(self) -> bool:
        """Send all that waits, oldest first, and return whether it went. What did not is left for the next run."""
        if not (url := self._config.automation.webhook):
            return True
        try:
            for lines in _in_messages({str(number): line for number, line in enumerate(self._unstored)}):
                _send(url, list(lines.values()))
                _sent_without_state.update(line.text for line in lines.values())
            self._unstored = []
            contents = {name: self._outbox.read(name) for name in self._outbox.names()}
            waiting = {name: msgspec.json.decode(content, type=Line) for name, content in contents.items() if content}
            for lines in _in_messages(waiting):
                _send(url, list(lines.values()))
                for name in lines:
                    self._outbox.remove(name)
        except (OSError, LakehouseError) as error:
            logger.warning("%s The next run tries again.", error)
            return False
        return True

    @cached_property
    def _marks(self) -> dict[str, list[str]]:
        """The names in `open`, by subject."""
        return {subject: list(names) for subject, names in groupby(self._open.names(), lambda n: n.partition("-")[0])}


def _in_messages(lines: dict[str, Line]) -> Iterator[dict[str, Line]]:
    for _, of_one_run in groupby(lines.items(), lambda item: (item[1].job, item[1].run_id)):
        listed = list(of_one_run)
        yield from (
            dict(listed[start : start + LINES_PER_MESSAGE]) for start in range(0, len(listed), LINES_PER_MESSAGE)
        )


def _send(url: str, lines: list[Line]) -> None:
    webhook.send(url, lines[0].job, lines[0].run_id, [line.text for line in lines])


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]
