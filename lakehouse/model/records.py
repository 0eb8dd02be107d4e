"""What is recorded in snapshot summaries and table properties. Each field is a key of its own."""

import json
from collections.abc import Mapping
from datetime import date, datetime
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, PlainSerializer

from lakehouse.model.capture import Attachment, Followed
from lakehouse.model.definition import Definition
from lakehouse.model.finding import Finding
from lakehouse.model.progress import Cutoff, Limit, Progress

FORMAT = 3
PREFIX = "lakehouse."
Role = Literal[
    "table", "raw_log", "quarantine", "history", "report", "cuts", "state",
    "files", "cutoff",  # only until they are upgraded
]  # fmt: skip
Action = Literal[
    "ingest", "quarantine", "release", "index", "retention",  # the raw log and its companions
    "load", "extend", "merge", "append", "repair", "erase", "evolve", "rollback", "discard", "purge",  # the table
    "history", "report", "cut",
]  # fmt: skip
FromJson = BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)


RELOADED, SNAPSHOT_DUE = "source_reloaded", "snapshot_due"
"""The reasons that the source has started afresh, and that a Debezium snapshot has yet to be judged for that."""
PROOF = "proof"
"""The reason that has the last comparison with the source. Unless that found differences, it counts as dismissed."""


class Entry(NamedTuple):
    """One delivery, such as a landed file, as the ledger knows it."""

    file: str
    stamp: str
    digest: str
    batch: int = 0
    """The batch that holds its rows; 0 if it brought none."""
    generation: int = 0
    """The batch of the latest reload; 0 before the first."""
    held_because: str | None = None
    modified: float | None = None
    is_outdated: bool | None = None
    """Whether it was passed over, because a later full load has replaced what it says."""
    found_at: str | None = None
    """Where it was moved or copied to. Its rows stay logged under `file`."""
    seen_after: int | None = None
    """For a file that is held because it changed, the last batch before that was seen. For a live source's
    delivery, the last batch that a reading of the table overlaps."""
    stream: str | None = None
    first_offset: int | None = None
    last_offset: int | None = None
    """Only a source that knows by offsets what it has given records this, and `newest_ms`."""
    newest_ms: int | None = None


class Reason(BaseModel, ser_json_inf_nan="constants"):
    """Something that was found wrong with a table or its input, and must outlast the run which found it."""

    text: str
    check: str | None = "in_step"
    """The check that it fails. None if it only tells the next sync what is left to do."""
    generation: int | None = None
    """If a reload is the cure: the generation of the raw log in which it stands."""
    rules: str | None = None
    """If an edit is the cure: the fingerprint of the definition under which it stands."""
    count: int | None = None
    """The rows that it concerns, once they have been counted."""
    is_dismissed: bool = False
    due_at: float | None = None
    """When a sync should look again, because it waits for files. `in_step` does not fail until then."""
    since: int = 0
    """For changes that do not fit their rows: the first batch with one."""
    through: int = 0
    """For rows that the source may have rewritten: the last batch with one."""
    last_file: str | None = None
    """The name of the last such file in that batch, unless all are."""
    column: str | None = None
    only_nulls: bool = False
    unlogged_at: int | None = None
    """For changes that no event gave: their time in microseconds since 1970. A snapshot after it clears the reason."""
    truncated_through: int | None = None
    """If all the files taken had gone, so that those which land later give the whole table: their last batch."""
    at: float = 0
    """For the `PROOF`: when it was last tried."""
    equal_at: float | None = None
    """And when the table was last equal to the source."""
    is_past_mending: bool = False
    """And whether its differences have outlasted a reading of the source, as after a rollback."""


class LastSync(BaseModel):
    """Where a sync left a table with nothing more to do. While all this still holds, no sync need open the table."""

    log: str
    """The UUID of its raw log."""
    log_snapshot: int | None = None
    position: str
    """The source's, up to which everything has been taken."""
    fingerprint: str
    """Of its settings, its reasons, and the catalog's locations of its metadata."""
    due_at: float
    """When time alone may have made work."""
    snapshot_id: int | None = None
    limit: Limit | None = None
    """For a consistent database, its part of the cutoff."""
    checked: dict[str, list[str | Finding]] = {}
    """What the checks found. One that passed with nothing to add is just its name."""


class ErasedParent(BaseModel):
    """A foreign key along which erases have cascaded into a table."""

    raw_log: str
    """That of the table which it points at."""
    columns: list[str]
    parent_columns: list[str]
    tokens: list[str] = []
    """How each of those erases' tokens begins."""


class Settled(NamedTuple):
    """A table's files as its last rewrite left them."""

    snapshot_id: int = 0
    data_files: int = 0
    delete_files: int = 0
    deleted_rows: int = 0


class Record(BaseModel):
    """A model that is stored as Iceberg's text properties, each field under `lakehouse.<name>`."""

    @classmethod
    def read(cls, stored: Mapping[str, str]) -> Self:
        fields: dict[str, Any] = {}
        for key, value in stored.items():
            if key.startswith(PREFIX) and value:
                name, _, member = key.removeprefix(PREFIX).partition(".")
                name = name.replace("-", "_")
                if member:
                    fields.setdefault(name, {})[member] = value
                else:
                    fields[name] = value
        return cls.model_validate(fields)

    def written(self) -> dict[str, str]:
        """Return the fields that were given, as Iceberg stores them. None is stored as nothing."""
        values = self.model_dump(mode="json", include=self.model_fields_set)
        return {PREFIX + name.replace("_", "-"): _as_text(value) for name, value in values.items()}


def _as_text(value: Any) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value)


class Commit(Record):
    """A snapshot's summary. Other writers' snapshots have no `action`."""

    action: Action | None = None
    commit: str | None = None
    """A token to find the commit by when its outcome is unknown."""

    batch: int = 0
    files: Annotated[list[Entry], FromJson] = []
    adjusted: Annotated[dict[str, int], FromJson] = {}

    progress: Annotated[Progress | None, FromJson] = None
    previous: Annotated[Progress | None, FromJson] = None
    base: int | None = None
    """The snapshot that a merge was planned against."""
    upserts: int = 0
    standing: int = 0
    """Upserts by a change that an earlier batch brought."""
    superseded: int = 0
    inserted: int = 0
    updated: int = 0
    deleted: int = 0
    """The Arrow writer's counts. MERGE records its own."""
    replaced: int = 0

    query: str | None = None
    inputs: Annotated[dict[str, int | None] | None, FromJson] = None
    """The snapshot of each table that a report was computed from."""
    as_of: datetime | None = None
    """When the query of a report that reads the clock began."""
    cut: int = 0


class TableState(Record):
    """A table's properties, which outlive its snapshots."""

    format: int = 0
    role: Role | None = None
    warehouse: str | None = None
    """That of the project which writes the table, wherever the table's own folder is."""
    catalog_file: str | None = None
    """That project's SQLite catalog, if it lies outside the warehouse."""
    log: str | None = None
    """The UUID of the raw log whose batches its progress counts."""

    progress: Annotated[Progress | None, FromJson] = None
    progress_snapshot: int | None = None
    progress_sequence: int = 0
    kept_progress: Annotated[dict[int, Progress], FromJson] = {}
    """That of tagged snapshots which record none themselves."""
    hashed: Annotated[list[str], FromJson] = []
    """The columns that an unfinished scrub has hashed in this table, and must not hash again."""
    checked: int | Literal["failed"] | None = None
    """The snapshot that the last scan found sound."""
    checked_rows: int = 0
    edited: bool = False
    """Whether a scan has met someone else's write, after which the table's values cannot stand in for the log's."""
    settled: Annotated[
        Settled,
        BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value),
        PlainSerializer(lambda value: ",".join(map(str, value))),
    ] = Settled()
    tidied_at: datetime | None = None

    definition: Annotated[Definition | None, FromJson] = None
    store: str | None = None
    """The UUID of the state store that a raw log's ledger and reasons are in."""
    created_on: date | None = None
    """A raw log's first day, if that is known."""
    erased: bool = False
    """Whether any key was ever erased."""
    purging: Annotated[list[str], FromJson] = []
    """Each erase or scrub that has begun and not finished."""
    erased_parents: Annotated[list[ErasedParent], FromJson] = []
    pruned_generation: int | None = None
    """The last generation from which retention has dropped changes."""

    report: str | None = None
    """A report's columns."""

    @staticmethod
    def format_of(properties: Mapping[str, str]) -> int:
        """Return the format alone, since the rest of a newer one may not be readable."""
        return int(properties.get(f"{PREFIX}format", 0))


class StoreState(Record):
    """The properties of a database's state store. Each member is a key of its own, so racing writers lose none."""

    last_sync: dict[str, Annotated[LastSync | None, FromJson]] = {}
    """By table."""
    reason: dict[str, Annotated[Reason | None, FromJson]] = {}
    """By `<raw log's UUID>.<name>`."""
    cutoff: Annotated[Cutoff, FromJson] = Cutoff()
    """A consistent database's last, which no merge may pass. A slower run may put an earlier one back."""
    rolling_back: int | None = None
    """The cut to which the database's rollback has begun and not finished."""
    attachment: Annotated[Attachment | None, FromJson] = None
    followed: dict[str, Annotated[Followed | None, FromJson]] = {}
    """The tables of a database with a `url`, by name."""

    def followed_as(self, is_live: bool) -> dict[str, Followed]:
        """Return those that were taken in this way: from the `url` alone, or from files."""
        return {name: one for name, one in self.followed.items() if one and (one.server is None) == is_live}

    @cached_property
    def reasons_by_log(self) -> dict[str, dict[str, Reason]]:
        reasons: dict[str, dict[str, Reason]] = {}
        for key, reason in self.reason.items():
            log, _, name = key.partition(".")
            if reason:
                reasons.setdefault(log, {})[name] = reason
        return reasons

    def written(self) -> dict[str, str]:
        whole = self.model_dump(include=self.model_fields_set - {"last_sync", "reason", "followed"}, mode="json")
        keys = {name.replace("_", "-"): _as_text(value) for name, value in whole.items()}
        for kind, members in (("last-sync", self.last_sync), ("reason", self.reason), ("followed", self.followed)):
            for name, one in members.items():
                keys[f"{kind}.{name}"] = one.model_dump_json(exclude_defaults=True) if one else ""
        return {PREFIX + key: value for key, value in keys.items()}
