"""What syncs remember of a source's server, in its database's state store. Positions rise with its log."""

import uuid
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, Field


def new_id() -> str:
    return uuid.uuid4().hex[:12]


class Attachment(BaseModel):
    """Our hold on the source's log."""

    name: str
    """That of the slot and the publication."""
    server: str = ""
    """What tells the server from another."""
    id: str = Field(default_factory=new_id)
    """Positions compare only within one attachment. It is the `stream` of the raw logs' deliveries."""
    position: int = 0
    """Every transaction before it is in the raw logs. It is 0 until the source keeps its log for us."""
    taken_at: float = 0
    """When the source was at that position."""
    is_detached: bool = False


class Reading(BaseModel):
    """A plan to read a table from the source. The raw log's ledger tells which of its parts are done."""

    id: str
    parts: list[str]
    """What follows FROM in each part's query."""
    rest: str | None = None
    """The same for the rows that may have moved between parts, if those are read at different positions."""
    storage: list[str] = []
    """The parts cover the table while its outline has all of this."""
    is_retyped: bool = False
    """Whether a column became text on the way, so that earlier parts are not spelt as the source spells them."""


class Followed(BaseModel):
    """One table, as the source's catalog last showed it."""

    id: str
    columns: dict[str, str] = {}
    """By their names in the source, with what tells each from another of that name."""
    gone: list[str] = []
    """The columns that it once had."""
    renamed: dict[str, str] = {}
    """The present name of each of those that was renamed."""
    key: list[str] = []
    facts: dict[str, Any] = {}
    content: str | None = None
    """If the log does not carry its changes: a text that differed whenever its rows did."""
    read_at: float = 0
    read_from: int = 0
    """The position at which its last reading began. That has seen whatever happened before."""
    is_loaded: bool = False
    is_due: bool = True
    """Whether it must be read from the source. Once it is loaded, only the differences are logged."""
    is_asked_for: bool = False
    """Whether an operator has asked for its load, knowing what that brings back."""
    reading: Reading | None = None
    cause: str | None = None
    """Why it is due, as a clause. None for a load, and for a table that is kept current by reading it."""
    is_approved: bool = False
    """Whether the reading may delete most of its rows."""
    read_in_vain: str | None = None
    """A fingerprint of the failed invariants for which it was last read, unless that has mended anything."""

    # Only for a table whose changes come in files.
    server: str | None = None
    """What tells its database from another."""
    definition: str = ""
    partitions: list[str] = []
    """All that it has had."""
    withheld: list[str] = []
    """The columns that it has had from the start, and that no file has named."""
    through: int = 0
    """The last batch that was judged against `doubted_at`."""
    doubted_at: int = 0
    """Until when it may have changed without a trace in the files, in microseconds on the source's clock."""
    is_late: bool = False
    """Whether it is due only for what has landed since its last reading."""

    def with_columns(self, table_id: str, columns: Mapping[str, str]) -> "Followed":
        """Return it as this table with these columns. PostgreSQL's keep their number when they are renamed."""
        new, gone = columns.keys() - self.columns, self.columns.keys() - columns
        by_number = {columns[name].split()[0]: name for name in new if table_id == self.id and table_id.isdigit()}
        found = {old: by_number[number] for old in gone if (number := self.columns[old].split()[0]) in by_number}
        # The raw log still has the values of a column that was dropped.
        found = {old: name for old, name in found.items() if name not in self.gone or self.renamed.get(name) == old}
        renamed = {old: found.get(name, name) for old, name in self.renamed.items()} | found
        return self.but(
            id=table_id,
            columns=dict(columns),
            gone=sorted({*self.gone, *gone} - new),
            renamed={old: name for old, name in sorted(renamed.items()) if old not in columns},
        )

    def has_other_values(self, columns: Mapping[str, str]) -> bool:
        """Whether one of these columns was retyped, or may have taken another's place."""
        new, gone = columns.keys() - self.columns, self.columns.keys() - columns
        is_retyped = any(columns.get(name, kind) != kind for name, kind in self.columns.items())
        return is_retyped or bool(new and (gone or new & set(self.gone)))

    def but(self, **changes: object) -> "Followed":
        return self.model_copy(update=changes)

    def due_again(self, cause: str | None) -> "Followed":
        return self.but(is_due=True, is_late=False, reading=None, cause=cause if self.is_late else self.cause or cause)

    def at_rest(self) -> "Followed":
        return self.but(is_due=False, is_late=False, reading=None, cause=None, is_approved=False, is_asked_for=False)
