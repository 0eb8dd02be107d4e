"""The pieces of Dagster's work that need Spark. Each runs in Dagster's own process, or is sent to a job.

A task and its results travel as JSON, from which each side builds only the types that are declared here.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator
from datetime import date
from typing import Any, get_args, get_origin

import msgspec
from pydantic import BaseModel

from lakehouse import errors
from lakehouse.config import Config
from lakehouse.errors import ConfigError, LakehouseError
from lakehouse.iceberg.spark import failures
from lakehouse.operations import live, mending, proof, rollback
from lakehouse.operations.operation import Done, Operation, checks_after
from lakehouse.operations.privacy import erase, targets
from lakehouse.operations.verification import Verification
from lakehouse.pipeline import scope, sync
from lakehouse.pipeline.results import TableResult, together
from lakehouse.replicate.apply.merge import merge
from lakehouse.sources.lookup import Sources
from lakehouse.upkeep import routine
from lakehouse.wording import some_of

REDEPLOY = "Run `lakehouse bundle`, and copy its files and lakehouse.yaml to the job's folder on S3."
# What may differ between the two sides: how each reaches AWS and Spark, and where it finds a schema dump.
OWN_SETTINGS: dict[str, Any] = {
    **dict.fromkeys(("aws", "spark", "runner", "automation", "dagster", "shares", "lake_formation"), True),
    "databases": {"__all__": {"schema_", "queue_url", "sweep_seconds"}},
}


class Sync(msgspec.Struct, tag=True):
    """Run the sync's steps, or `only` some."""

    tables: list[str]
    only: list[str] | None = None
    only_checks: bool = False

    def run(self, sources: Sources) -> Iterator[TableResult]:
        present = []
        for name in self.tables:
            try:
                present += [name] if scope.is_derived(sources.lake.config, name) else sources.names([name])
            except ConfigError as error:  # it has left the configuration since the definitions were loaded
                yield TableResult(name, failed={name: error})
        if present:
            yield from sync.sync(sources, present, self.only, self.only_checks)


class Prove(msgspec.Struct, tag=True):
    """Compare the tables of live databases with their source, and mend them."""

    tables: list[str]

    def run(self, sources: Sources) -> Iterator[TableResult]:
        yield from proof.audit(sources, self.tables)


class Compact(msgspec.Struct, tag=True):
    """Compact the days from `first` to `last`. One table's trouble stops no other."""

    tables: list[str]
    first: date
    last: date

    def run(self, sources: Sources) -> Iterator[TableResult]:
        for name in self.tables:
            try:
                rewritten = routine.compact_days(sources.lake, sources.table(name), self.first, self.last)
            except Exception as error:
                yield TableResult(name, failed={name: error})
            else:
                yield TableResult(name, files_rewritten=sum(rewritten.values()), done=[name])


class Merge(msgspec.Struct, tag=True):
    """Merge what the raw log holds and the table does not yet."""

    table: str

    def run(self, sources: Sources) -> Iterator[TableResult]:
        yield TableResult(self.table, merged=merge(sources.lake, sources.table(self.table)))


class Operate(msgspec.Struct, tag=True, kw_only=True):
    """Plan one of an operator's operations, and with `apply` do it. Results of the kind `notes` say what happens."""

    table: str
    apply: bool = False

    def operation(self, sources: Sources) -> Operation:
        raise NotImplementedError

    def left_to_do(self, sources: Sources, done: Done) -> list[str]:
        return [" ".join(done.lines)] if done.needs_attention else []

    def run(self, sources: Sources) -> Iterator[TableResult]:
        plan, run = self.operation(sources)
        yield TableResult(self.table, kind="notes", notes=list(plan))
        if run and self.apply:
            done = run()
            yield TableResult(self.table, kind="notes", notes=list(done.lines))
            yield from done.results
            yield from checks_after(sources, done.results)
            if left := self.left_to_do(sources, done):
                raise LakehouseError(f"{self.table}: something is left to do. {' '.join(left)}".strip())
        elif run:
            yield TableResult(self.table, kind="notes", notes=["Nothing was changed. To do it, set `apply: true`."])


class Rollback(Operate):
    to: str

    def operation(self, sources: Sources) -> Operation:
        return rollback.plan(sources, self.table, self.to)


class Approve(Operate):
    def operation(self, sources: Sources) -> Operation:
        return mending.approve(sources, self.table)


class Discard(Operate):
    def operation(self, sources: Sources) -> Operation:
        return mending.discard(sources, self.table)


class Replay(Operate):
    undone: bool

    def operation(self, sources: Sources) -> Operation:
        return mending.replay(sources, [self.table], self.undone)

    def left_to_do(self, sources: Sources, done: Done) -> list[str]:
        own = sources.names([self.table])  # a consistent database's sync has all its tables
        findings = (finding for result in done.results if result.name in own for finding in result.findings)
        return [one.redacted for one in findings if one.check in ("no_held_files", "is_empty") and not one.passed]


class Resync(Operate):
    def operation(self, sources: Sources) -> Operation:
        return live.resync(sources, [self.table])


class Dismiss(Operate):
    def operation(self, sources: Sources) -> Operation:
        return mending.dismiss(sources, self.table)

    def run(self, sources: Sources) -> Iterator[TableResult]:
        yield from super().run(sources)
        yield from checks_after(sources, [TableResult(self.table)] * self.apply)


class Reload(Operate):
    latest: bool
    force: bool

    def operation(self, sources: Sources) -> Operation:
        return mending.reload(sources, self.table, self.latest, self.force)


class Erase(Operate):
    key: list[str]
    cascade: bool
    blank: list[str]
    keep: list[str]

    def operation(self, sources: Sources) -> Operation:
        keys = targets.grouped(sources.table(self.table), self.key)
        return erase.plan(sources, targets.Request(self.table, keys, self.cascade, self.blank, self.keep))


class Verify(msgspec.Struct, tag=True):
    """Compare tables with their live source or their raw logs, and with `apply` mend them. No row is quoted."""

    table: str
    apply: bool

    def run(self, sources: Sources) -> Iterator[TableResult]:
        tables = [table for table in sources.select([self.table]) if table.knows_key or table.database.url]
        found = Verification(sources, tables)
        found.prove()
        yield self._notes(found.verdicts | dict(found.compare_others()))
        results = list(found.results)
        if found.wrong and self.apply:
            found.repair()
            yield self._notes(found.verdicts)
            results = together(results, found.results)
        yield from results
        found.fail_checks()
        unsynced = {table.name for table in tables if not table.database.url} - {one.name for one in results}
        yield from checks_after(sources, [*results, *map(TableResult, sorted(unsynced))])
        if found.wrong:
            cure = "" if self.apply else " To mend them, set `apply: true`."
            raise LakehouseError(f"Rows differ in {some_of([table.name for table in found.wrong])}.{cure}")
        if given_up := [f"{name}: {one}" for name, one in found.proofs.items() if one.is_given_up]:
            raise LakehouseError(" ".join(given_up))

    def _notes(self, said: dict[str, str]) -> TableResult:
        return TableResult(self.table, kind="notes", notes=[f"{name}: {text}" for name, text in said.items()])


Task = (
    Sync | Prove | Compact | Merge | Rollback | Approve | Discard | Replay | Resync | Dismiss | Reload | Erase | Verify
)
CHECKING = "The checks"


def activity(task: Task) -> str:
    """Return what alerts call the task's work, unless that is a sync."""
    if isinstance(task, Compact):
        return "The compaction"
    return CHECKING if isinstance(task, Sync) and task.only_checks else ""


class JobError(LakehouseError):
    """An error that the job met and did not raise on purpose, so its text may quote a row."""


class Request(msgspec.Struct):
    task: Task
    fingerprint: str
    """That of Dagster's configuration."""


class Progress(msgspec.Struct, tag=True):
    result: TableResult


class Finished(msgspec.Struct, tag=True):
    """The job's last message. Without it, the job was cut short."""

    error: Exception | None = None


Reply = Progress | Finished


def fingerprint(config: Config) -> str:
    """Return a digest of the settings that decide what the tables hold."""
    settings = config.model_dump(mode="json", exclude=OWN_SETTINGS)
    if "warehouse" not in config.model_fields_set:  # the default lies beside the file, wherever that is
        del settings["warehouse"]
    return hashlib.sha256(json.dumps(settings).encode()).hexdigest()


def encode(message: Request | Reply) -> Any:
    return msgspec.to_builtins(message, enc_hook=_plain, str_keys=True)


def decode_request(document: Any) -> Request:
    request: Request = _decode(document, Request)
    return request


def decode_reply(document: Any) -> Reply:
    reply: Reply = _decode(document, Reply)
    return reply


def _decode(document: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(document, kind, dec_hook=_typed, str_keys=True)
    except msgspec.ValidationError as error:
        raise LakehouseError(f"Dagster and the job have different versions of Lakehouse: {error}. {REDEPLOY}") from None


def _plain(value: object) -> Any:
    if isinstance(value, Exception):
        return {
            "kind": type(value).__name__,
            "message": failures.describe(value),
            "is_ours": isinstance(value, LakehouseError),
        }
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    raise NotImplementedError(f"A {type(value).__name__} cannot be sent from a job.")


def _typed(kind: Any, value: Any) -> Any:
    if kind is Exception:
        ours = {one.__name__: one for one in LakehouseError.__subclasses__() if one.__module__ == errors.__name__}
        return ours.get(value["kind"], LakehouseError if value["is_ours"] else JobError)(value["message"])
    if get_origin(kind) is Counter:
        return Counter({msgspec.convert(key, get_args(kind)[0]): int(count) for key, count in value.items()})
    if issubclass(kind, BaseModel):
        return kind.model_validate(value)
    raise NotImplementedError(f"A {kind} cannot be taken from a job.")
