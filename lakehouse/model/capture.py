"""What syncs remember of a live source, in its database's state store. Positions are numbers that rise with its log."""

import uuid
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

    def but(self, **changes: object) -> "Followed":
        return self.model_copy(update=changes)

    def due_again(self, cause: str | None) -> "Followed":
        return self.but(is_due=True, reading=None, cause=self.cause or cause)

    def at_rest(self) -> "Followed":
        return self.but(is_due=False, reading=None, cause=None, is_approved=False, is_asked_for=False)
