"""The interface between a live source and its server."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Generator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import pyarrow as pa

    from lakehouse.replicate.state.store import Store
    from lakehouse.sources.live.copying import Copier
    from lakehouse.sources.live.row_hashes import Dialect
    from lakehouse.sources.schemas.source_tables import SourceTable

PART_BYTES, MAX_PARTS = 32 * 2**20, 256

IS_REPLICA = "`url` leads to a replica, which may be behind the files. Give the primary's"


@dataclass(frozen=True)
class Outline:
    """What the server's catalog says of one table. Reading it takes no lock on any."""

    name: str
    """With its schema."""
    id: str
    """What the log calls it: a relation's oid in digits, or else its name."""
    columns: Mapping[str, str]
    """In order, each with what tells it from another of that name whose values may differ."""
    definition: str
    """A fingerprint that changes whenever reflection would give other columns, types or keys."""
    facts: Mapping[str, Any]
    """JSON for `Server.may_have_changed`."""
    files: Sequence[str] = ()
    """Where its rows lie. Once one has gone, neither its parts nor an earlier snapshot find them."""
    identity: Sequence[str] | None = None
    """The columns that a delete has in the log. None for all."""
    unlogged: Sequence[str] = ()
    """The columns that the log lacks."""
    why_unfollowed: str | None = None
    """Why the log does not carry its changes, as a clause and then the cure."""
    details: Any = field(default=None, compare=False)
    """The server's own."""

    @property
    def storage(self) -> list[str]:
        """What must last for as long as the table is being read."""
        return [self.id, self.definition, *self.files]


class Parts(NamedTuple):
    """See `Reading`."""

    parts: list[str]
    rest: str | None = None


class KeptLog(NamedTuple):
    size: int
    """The bytes of the server's log that we still need."""
    limit: int | None = None
    """Beyond this the server gives it up."""


class Server(ABC):
    """One database on a server. Errors are LakehouseErrors, and SourceUnavailableError if trying again may help.

    Every method needs an open `session`. The caller lets one thread in at a time.
    """

    dialect: Dialect
    shares_snapshots = True
    """Whether all that is read within one `snapshot` is just as it was at its position."""

    def __init__(self, url: str, store: Store, name: str) -> None:
        """`name` is that of whatever we create there."""
        self.url, self.store, self.database, self.name = url, store, store.database, name

    @abstractmethod
    def session(self) -> AbstractContextManager[None]:
        """Keep a connection for the length of the block. One within another shares it."""

    @abstractmethod
    def lock(self, wait: bool) -> bool:
        """Keep other runs from the log until the session ends. Returns whether that succeeded."""

    # The catalog.

    @abstractmethod
    def outlines(self, only: Outline | None = None) -> dict[str, Outline]:
        """Return every table but the partitions, by name, or `only` that one if it is still there."""

    @abstractmethod
    def adjust(self, table: SourceTable, outline: Outline) -> None:
        """Give a reflected table the types and the key with which its rows are read here."""

    @abstractmethod
    def may_have_changed(self, facts: Mapping[str, Any], outline: Outline) -> bool:
        """Whether rows may have changed without the log since the table had these facts.

        The caller sees to columns that were renamed, replaced or retyped.
        """

    @abstractmethod
    def size(self, outline: Outline) -> int:
        """Return about how many bytes the table has."""

    @abstractmethod
    def content(self, outline: Outline, scans: bool) -> str:
        """Return a text that differs once the table's rows do: soon by statistics, and at once if it `scans`."""

    # The log.

    @abstractmethod
    def obstacles(self, outlines: Collection[Outline], is_attached: bool) -> list[str]:
        """Return each setting or right that keeps these tables from being replicated, with its cure for a DBA."""

    @abstractmethod
    def why_behind(self) -> str | None:
        """Return why its rows may be older than changes that files have brought, as a clause and then the cure."""

    @abstractmethod
    def clock(self) -> int:
        """Return its time, in microseconds since 1970."""

    def footprint(self) -> str | None:
        """Say what we create on the server, if anything, as a noun phrase."""
        return None

    def is_taken(self) -> bool:
        """Whether the server keeps its log under our name."""
        return False

    @abstractmethod
    def identity(self) -> str:
        """Return what tells the server from another whose positions may look the same."""

    def publish(self, outlines: Collection[Outline]) -> bool:
        """Have the log carry the changes of just these tables, where that is safe. Returns whether anything changed."""
        return False

    @abstractmethod
    def attach(self) -> int:
        """Have the log kept from now on, in place of any earlier hold of this name, and return the position."""

    @abstractmethod
    def why_lost(self, position: int) -> str | None:
        """Return why the log cannot be read from this position, as a clause."""

    @abstractmethod
    def position(self) -> int:
        """Return a position after every transaction that has committed. Raises if the session's connection is gone."""

    @abstractmethod
    def follow(self, start: int, end: int) -> Generator[bytes]:
        """Yield the `pgoutput` messages of the transactions from `start` and before `end`. It confirms nothing."""

    @abstractmethod
    def waiting_since(self, start: int, start_time: float) -> float | None:
        """Return about when the first change after `start` was made, or None if there is none. It is quick."""

    def acknowledge(self, position: int) -> None:  # noqa: B027 (not every server keeps its log for us)
        """Let the log before this position go."""

    @abstractmethod
    def kept_log(self, position: int) -> KeptLog:
        """Return how much of the log is needed by one who has taken all before the position."""

    def detach(self) -> None:  # noqa: B027
        """Drop all that we have created."""

    # The rows.

    @abstractmethod
    def parts(self, outline: Outline, key: Sequence[str], is_followed: bool) -> Parts:
        """Divide a table into at most about `MAX_PARTS`. Call it before `snapshot`. The key has the source's names."""

    def row_hash(self, outline: Outline, columns: Mapping[str, pa.DataType]) -> str:
        """Return SQL for the hash of a row's columns, which have the source's names and the lake's types."""
        return self.dialect.row_hash(columns)

    @abstractmethod
    def snapshot(self, patience: float = 0) -> AbstractContextManager[int]:
        """Yield a position that no row is older than which a `copier` gives within the block.

        If it must wait for a transaction for more than `patience` seconds, unless that is 0, it raises TimeoutError.
        Beside files it yields 0, and needs no right to replicate.
        """

    @abstractmethod
    def copier(self, outline: Outline, columns: Mapping[str, str], key: Sequence[str], is_followed: bool) -> Copier:
        """Return what reads parts of the table. `columns` has the name here of each of the source's that is wanted."""
