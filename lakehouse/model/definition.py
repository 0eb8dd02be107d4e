"""A table's definition as its last sync applied it, so that an edit can be understood and looking needs none."""

import hashlib
import json
import re
from collections.abc import Iterable
from typing import Self

import pyarrow as pa
from pydantic import BaseModel

from lakehouse.columns.column_types import parse

# A column of the raw log is never rewritten. When it is retyped, or joined to another, it is set aside under this name.
SET_ASIDE = re.compile(r"(?s)_cdc_(?P<why>was|joined)_(?P<number>\d+)_(?P<name>.+)")

Place = tuple[str, bool, str, str]
"""A file's last commit time, and its place in file order."""


class SourceType(BaseModel, frozen=True):
    """A column's type as the source defines it."""

    type: str
    labels: tuple[str, ...] | None = None
    encoding: str | None = None
    spelling: str | None = None
    """As the source's own SQL has it."""


class LoggedColumn(BaseModel):
    """What is known of one of the raw log's source columns. Types are spelt as in the configuration."""

    type: str
    """Its values' type in the source's files. Those of a hashed column are stored as text."""
    declared: str | None = None
    """What the configuration last said."""
    hinted: str | None = None
    """What the source's schema last said."""
    stated: str | None = None
    """What the files' own schemas say."""
    encoding: str | None = None
    """How events without a schema write it."""
    default: str | None = None
    default_before: int = 0
    """Batches before this one are from before the source had the column, and their rows have the default."""
    unknown_default: str | None = None
    """Why rows from before the source had the column may not have null in it."""
    restored: int = 0
    """How often it came back into the table."""
    signed: str | None = None
    """If the source's name for it has signs, that name with the signs in words."""
    in_schema: SourceType | None = None
    in_files: SourceType | None = None
    """What the newest file's own schema says."""
    is_required: bool = False
    """Whether that says that it cannot be null."""
    in_files_since: Place = ("", False, "", "")
    is_in_changes: bool = False
    """Whether anything but a snapshot has had it. PostgreSQL logs no generated column."""
    longest: int = 0
    """The bytes of the largest value that DMS has written, if that is large enough to have been cut."""


class Rules(BaseModel):
    """The settings that decide which rows a log adds up to."""

    sequence_by: str | None = None
    previous_key: list[str] = []
    keep_when_null: list[str] = []
    full_loads: list[str] | None = None
    soft_delete: str | None = None
    synced_at: str | None = None


class Privacy(BaseModel):
    """What has been kept out of the log."""

    exclude_columns: list[str] = []
    mask: dict[str, str] = {}
    key_digest: str | None = None
    """Tells whether `mask_key` is the one that the stored hashes were made with."""
    where: str | None = None

    @property
    def hashed(self) -> set[str]:
        return {name for name, how in self.mask.items() if how == "hash"} - set(self.exclude_columns)

    @property
    def nulled(self) -> set[str]:
        return {name for name, how in self.mask.items() if how == "null"}

    @property
    def unread(self) -> set[str]:
        """The columns whose values are thrown away."""
        return {*self.exclude_columns, *self.mask} - self.hashed

    def keeps_private(self, column: str, was_hashed: bool) -> bool:
        """Whether these settings store no more of a private column than was stored of it."""
        return column in self.unread or (was_hashed and column in self.hashed)

    def has_other_key(self, before: Self) -> bool:
        return bool(before.key_digest and self.key_digest and before.key_digest != self.key_digest)


class FoundAt(BaseModel):
    """Where a database's table was found, so that it is still known when its files have gone."""

    database: str
    source_name: str
    folder: str
    format: str


class Definition(BaseModel):
    """A table's schema, with the settings that shape its rows. `evolution.evolve_schema` gives the next one."""

    version: int = 0
    key: list[str] = []
    declared: dict[str, str] = {}
    layouts: list[list[str]] = []
    """Each order of the declared columns so far, the newest first."""
    log_only: list[str] = []
    dropped: list[str] = []
    columns: dict[str, LoggedColumn] = {}
    renamed: dict[str, str] = {}
    """Every earlier name of a column."""
    former: dict[str, str] = {}
    """The raw log's columns that were set aside, each with the column whose earlier values it holds."""
    rules: Rules = Rules()
    privacy: Privacy = Privacy()
    found_at: FoundAt | None = None
    first_fingerprint: str = ""
    """What an empty `Progress.rules` stands for, since a snapshot's record cannot be completed later."""
    named: list[list[str]] = []
    """Each set of columns that files have named."""
    latest: list[str] = []
    """The set that the newest file names."""
    latest_since: Place = ("", False, "", "")
    earliest: tuple[Place, tuple[str, ...]] | None = None
    """The place of the oldest change, and the set that it names."""
    unwanted: list[str] = []
    """The columns that have left the settings or the source's schema. Each is dropped once the files lack it too."""
    has_upserts: bool = False
    """Whether any change has not said if it inserts or updates."""
    has_zero_dates: bool = False
    """Whether any of MySQL's zero dates has been stored as null."""

    @property
    def logged_types(self) -> dict[str, pa.DataType]:
        """Each source column that the raw log holds, with its type there."""
        hashed, excluded = self.privacy.hashed, self.privacy.exclude_columns
        columns = {name: column for name, column in self.columns.items() if name not in excluded}
        return {name: pa.string() if name in hashed else parse(column.type) for name, column in columns.items()}

    @property
    def vanished(self) -> dict[str, str | None]:
        """Each column that earlier files name and the latest does not, with one that may be its new name."""
        found: dict[str, str | None] = {}
        hidden = {*self.log_only, *self.privacy.exclude_columns}
        for name in self.columns:
            having = [layout for layout in self.named if name in layout]
            if having and name not in self.latest and name not in hidden:
                companions = hidden.union(*having)
                # A rename leaves a column in its place, while a new column comes last.
                kept = [other for other in self.latest if other in companions]
                place = sum(other in kept for other in having[-1][: having[-1].index(name)])
                successors = (
                    other
                    for index, other in enumerate(self.latest)
                    if other not in companions and sum(one in kept for one in self.latest[:index]) == place
                )
                found[name] = next(successors, None)
        return found

    def dropping(self, names: Iterable[str]) -> Self:
        """Return the definition with these columns taken out of the table. The raw log keeps them."""
        dropped = {*self.dropped, *names} - set(self.key)
        unwanted = [name for name in self.unwanted if name not in dropped]
        return self.model_copy(update={"dropped": sorted(dropped), "unwanted": unwanted})

    def next_version(self, **changes: object) -> Self:
        return self.model_copy(update={"version": self.version + 1, **changes})


def fingerprint(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]
