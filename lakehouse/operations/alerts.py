"""Tell `automation.webhook` when a problem appears and when it clears, at least once, from every way of running.

All state is in the warehouse, so every way of running shares it. A line goes to the outbox before its problem is
marked as told, and leaves it after it was sent, so a crash or a race can repeat one and cannot lose one.
"""

import hashlib
import html
import json
import logging
import re
import time
import urllib.request
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from http.client import HTTPException
from itertools import groupby
from typing import Self

import msgspec

from lakehouse.aws.folder import Folder
from lakehouse.aws.sdk import AwsError
from lakehouse.config import Config
from lakehouse.config.base import with_environment
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.spark import failures
from lakehouse.model import Finding
from lakehouse.pipeline.results import TableResult

logger = logging.getLogger(__name__)
WITHHELD = "an erase or a scrub has removed the details. Run `lakehouse status`."
QUIET_SECONDS = 3600
"""A problem's words may hold a count, a time or an id, so new words are news only after this long."""
# Spark quotes the value in each data exception, which is SQL's class 22. No erase reaches a message that was sent.
ABOUT_A_VALUE = re.compile(r"(\[[A-Z_.]+\]) .* SQLSTATE: 22\w+")
MAX_LINE_CHARACTERS, LINES_PER_MESSAGE = 1500, 20
# By webhook and subject. Where the warehouse cannot be written, this process at least does not repeat itself.
_marks_in_memory: dict[tuple[str, str], str] = {}
TIMEOUT_SECONDS = 10


class Line(msgspec.Struct):
    """One line of a message."""

    job: str
    run_id: str
    subject: str
    problem: str | None
    """None if it has cleared."""

    @property
    def text(self) -> str:
        if self.problem is None:
            return f"Cleared: {self.subject}"
        return self.problem if self.problem.startswith(self.subject) else f"{self.subject}: {self.problem}"


def _folder(config: Config, name: str) -> Folder:
    return Folder(config, f"{config.warehouse}/_alerts/{config.namespace}/{name}")


class Outbox:
    """The lines that wait for the webhook, one file each. Each method raises OSError or AwsError."""

    def __init__(self, config: Config) -> None:
        self._folder = _folder(config, "outbox")

    def add(self, line: Line) -> None:
        self.replace(f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json", line)

    def replace(self, name: str, line: Line) -> None:
        self._folder.write(name, msgspec.json.encode(line))

    def remove(self, name: str) -> None:
        self._folder.remove(name)

    def waiting(self) -> dict[str, Line]:
        """Return the lines by their files' names, oldest first."""
        lines = {}
        for name in self._folder.names():
            with suppress(msgspec.DecodeError):  # another run has just sent it, or it is no file of ours
                lines[name] = msgspec.json.decode(self._folder.read(name) or b"", type=Line)
        return lines


def remove_details(config: Config) -> None:
    """Cut each waiting line down to its subject, since a problem may quote a row."""
    outbox = Outbox(config)
    try:
        for name, line in outbox.waiting().items():
            if line.problem:
                outbox.replace(name, msgspec.structs.replace(line, problem=WITHHELD))
    except (OSError, AwsError):
        if config.automation.webhook:  # without one, the folder need not be open to us
            raise


def _mark(subject: str, problem: str) -> str:
    return f"{_digest(subject)}-{_digest(problem)}-{int(time.time())}"


def _covers(known: str, problem: str) -> bool:
    """Whether the subject's mark makes it needless to tell of this problem."""
    _, words, at = known.split("-")
    return words == _digest(problem) or time.time() - int(at) < QUIET_SECONDS


class Marks:
    """Which problems have been told and have not cleared. Each is an empty file, whose name quotes nothing.

    They are listed once, on first use. Each method raises OSError or AwsError.
    """

    def __init__(self, config: Config) -> None:
        self._folder = _folder(config, "open")

    def is_news(self, subject: str, problem: str | None) -> bool:
        known = self._by_subject.get(_digest(subject), [])
        return bool(known) if problem is None else not any(_covers(one, problem) for one in known)

    def record(self, subject: str, problem: str | None) -> None:
        current = [] if problem is None else [_mark(subject, problem)]
        for name in current:
            self._folder.write(name, b"")
        for outdated in self._by_subject.get(_digest(subject), []):
            self._folder.remove(outdated)
        self._by_subject[_digest(subject)] = current

    @cached_property
    def _by_subject(self) -> dict[str, list[str]]:
        return {key: list(names) for key, names in groupby(self._folder.names(), lambda name: name.partition("-")[0])}


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


class Alerter:
    """Turns what a run finds into messages. Without a webhook it does nothing.

    As a context manager, it reports what is raised, and then delivers.
    """

    def __init__(self, config: Config, job: str, run_id: str | None = None, tables: Sequence[str] = ()) -> None:
        """`tables` are those that the job was given, so that a run for others does not clear its failure."""
        self._config, self._job, self._run_id = config, job, run_id or uuid.uuid4().hex
        self.subject = f"{job} ({', '.join(sorted(tables))})" if tables else job
        self._url = config.automation.webhook or ""
        self._marks, self._outbox = Marks(config), Outbox(config)
        self._can_store = True
        self._unstored: list[Line] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        if error is None or isinstance(error, Exception):
            self.observe_error(self.subject, error)
        self.deliver()

    def watching(self, results: Iterable[TableResult], activity: str = "") -> Iterator[TableResult]:
        """Yield the results, having observed each."""
        for result in results:
            self.observe_result(result, activity)
            yield result

    def observe_result(self, result: TableResult, activity: str = "") -> None:
        """`activity` keeps an error in one kind of work, such as compaction, from being cleared by another."""
        for step in dict.fromkeys([*self._implied_by(result), *result.done, *result.checked, *result.failed]):
            self.observe_error(f"{activity} of {step}" if activity else step, result.failed.get(step))
        for name, findings in result.checked.items():
            for finding in findings:
                self.observe_finding(name, finding)

    def observe_error(self, subject: str, error: BaseException | None) -> None:
        self.observe(subject, None if error is None else failures.describe(error))

    def observe_finding(self, name: str, finding: Finding) -> None:
        subject = f"{name}, {finding.check}"
        problem = None if finding.passed else finding.redacted
        if finding.is_in_full:  # the quick form of the check cannot see this, and so must not clear it
            self.observe(f"{subject} in full", problem)
        if finding.passed or not finding.is_in_full:
            self.observe(subject, problem)

    def observe(self, subject: str, problem: str | None) -> None:
        """Note what is wrong with the subject now, if anything, and queue a line if that is news."""
        if not self._url:
            return
        if problem is not None:  # a file's name need not be valid UTF-8
            problem = ABOUT_A_VALUE.sub(r"\1", problem)[:MAX_LINE_CHARACTERS].encode(errors="replace").decode()
        line = Line(self._job, self._run_id, subject, problem)
        in_memory = _marks_in_memory.get((self._url, subject))
        if in_memory and problem is not None and _covers(in_memory, problem):
            return
        if self._can_store:
            try:
                if in_memory or self._marks.is_news(subject, problem):
                    self._outbox.add(line)
                    self._marks.record(subject, problem)
                    _marks_in_memory.pop((self._url, subject), None)
                return
            except (OSError, AwsError) as error:
                logger.warning("Cannot record alerts, so each run may repeat them: %s", error)
                self._can_store = False  # each further try could cost a timeout
        if in_memory or problem is not None:
            self._unstored.append(line)

    @property
    def has_unstored(self) -> bool:
        """Whether a line is only in memory, and so is lost unless `deliver` sends it."""
        return bool(self._unstored)

    def deliver(self) -> bool:
        """Send all that waits, oldest first, and return whether it went. What did not is left for the next run."""
        if not self._url:
            return True
        try:
            self._send_unstored()
            self._send_stored()
        except (OSError, LakehouseError) as error:
            logger.warning("%s The next run tries again.", error)
            return False
        return True

    def _send_unstored(self) -> None:
        while lines := self._unstored[:LINES_PER_MESSAGE]:
            _send(self._url, lines)
            del self._unstored[:LINES_PER_MESSAGE]
            for line in lines:
                if line.problem is None:
                    _marks_in_memory.pop((self._url, line.subject), None)
                else:
                    _marks_in_memory[self._url, line.subject] = _mark(line.subject, line.problem)

    def _send_stored(self) -> None:
        waiting = self._outbox.waiting()
        for _, of_one_run in groupby(waiting, lambda name: (waiting[name].job, waiting[name].run_id)):
            names = list(of_one_run)
            for start in range(0, len(names), LINES_PER_MESSAGE):
                part = names[start : start + LINES_PER_MESSAGE]
                _send(self._url, [waiting[name] for name in part])
                for name in part:
                    self._outbox.remove(name)

    def _implied_by(self, result: TableResult) -> list[str]:
        """Return what the result shows to be working, besides its steps. A step that did not run shows nothing."""
        was_listed = result.kind == "table" and result.done
        ids = self._config.table_ids(result.name)[:1] if was_listed else []
        databases = [one.database.name for one in ids if not one.database.declared_table]
        has_no_merge_step = any(finding.check == "key_known" and not finding.passed for finding in result.findings)
        return [*databases, result.name] if result.merged or has_no_merge_step else databases


def _send(webhook: str, lines: Sequence[Line]) -> None:
    job, run_id = lines[0].job, lines[0].run_id
    text = "\n".join(map(_as_slack_text, [f"Lakehouse, {job}:", *(line.text for line in lines)]))
    message = {"text": text, "mrkdwn": False, "job": job, "run_id": run_id}
    headers = {"Content-Type": "application/json"}
    try:
        request = urllib.request.Request(with_environment(webhook), json.dumps(message).encode(), headers)
        urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS).close()
    except (OSError, ValueError, HTTPException) as error:
        cause = error if isinstance(error, OSError) else "it is not a valid URL"  # the others quote the secret
        raise LakehouseError(f"The alert was not delivered: {cause}. Check `automation.webhook`.") from None


def _as_slack_text(line: str) -> str:
    """Escape Slack's mentions and links, and indent a problem's further lines so that none passes for an alert."""
    return "\n    ".join(html.escape(line, quote=False).splitlines())
