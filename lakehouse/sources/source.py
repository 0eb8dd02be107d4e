"""The interface between a sync and wherever a database's changes come from.

A new source implements `Source`. It reads its changes with `reading.read`, says in a `Delivery` where each run of them
stands in the order, and yields them as batches. The sync commits those, and knows nothing else of it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lakehouse.config import Table
from lakehouse.errors import ConfigError
from lakehouse.formats.landed_files import LandedFile
from lakehouse.model import Cutoff, Finding, Reason
from lakehouse.replicate.ingest.raw_log import Batch
from lakehouse.replicate.logs import Log
from lakehouse.replicate.state.ledgers import Ledger

# Besides a table, news can be for these. No table can be called any of them.
EVERY_TABLE, NEW_TABLES, CUT = "*", "+", "|"
UndoneWork = Callable[[Table], Sequence[str]]
"""Tells what a sync would do for a table even if its source had nothing new."""


@dataclass(frozen=True)
class Backlog:
    """What a source has for a table that its raw log lacks."""

    pending: list[LandedFile] = field(default_factory=list)
    held: Mapping[str, str] = field(default_factory=dict)
    """Why each of these deliveries cannot be taken."""
    findings: Sequence[Finding] = ()
    """The source's own checks of the table."""
    is_emptied: bool = False
    """Whether all that was taken has gone from the source."""
    is_unfinished: bool = False
    """Whether the raw log lacks a part of the table, which the next round brings. It is not merged until then."""


class News(NamedTuple):
    """What one look at a whole source has found."""

    work: dict[str, str]
    """A fingerprint of what waits for each table, or for EVERY_TABLE, NEW_TABLES or the CUT."""
    idle: Iterator[tuple[Table, Backlog]]
    """Tables without work whose checks may have changed all the same, as when a held file is removed."""
    bookmark: dict[str, Any]
    """Where the next look goes on, as JSON. Losing it loses nothing."""
    swept_through: str | None = None
    """How far a sweep has come that takes more than this look."""


class Verdict(NamedTuple):
    """What a source's fresh start still lacks before it replaces the table, and when to look again."""

    waits_for: str | None = None
    due_at: float | None = None


def reload_reason(ledger: Ledger, text: str, due_at: float | None = None, through: int | None = None) -> Reason:
    """Return the reason that the source has started afresh. `through` is the last batch before a truncate."""
    return Reason(
        text=text, check="source_not_reloaded", generation=ledger.generation, due_at=due_at, truncated_through=through
    )


class Source(ABC):
    """One database's source, as one run sees it. Make a new one for each run. Threads may share it.

    Three methods make a source. The others have defaults, and each saves work or adds a feature.
    """

    @abstractmethod
    def names(self) -> list[str]:
        """Return its tables' names here. Raises the error that keeps the whole database from being read."""

    @abstractmethod
    def table(self, name: str) -> Table | None:
        """Return the table, or None if it has none of that name. Raises the error that keeps it from being synced."""

    @abstractmethod
    def read(self, log: Log) -> Iterator[Batch]:
        """Yield the changes that the raw log has yet to take.

        Each batch is committed before the next is asked for. If another run got there first, this is called again.
        """

    def position(self, table: Table) -> str | None:
        """Return a text that changes whenever the table has news, or None if only reading can tell.

        It is that of what `read` gives in this run. A table whose stored position is current is not opened.
        """
        return None

    def backlog(self, table: Table) -> Backlog:
        """Return what still waits, without Spark. While anything does, the position is not stored."""
        return Backlog()

    def lag_seconds(self, table: Table, waiting: Backlog) -> float:
        """Return how long the oldest change has waited that the raw log lacks, given the table's `backlog`."""
        return 0

    # Only for a source that keeps a log for us.

    def begin_round(self) -> None:  # noqa: B027
        """Get ready to be read, before any table is opened. Raises the error that keeps all from being read."""

    def acknowledge(self, failures: Mapping[str, Exception]) -> None:  # noqa: B027
        """Let go of what is safe in the lake. `failures` has why each of some tables could not take its changes."""

    def findings(self) -> list[Finding]:
        """Return its checks of the database as a whole."""
        return []

    def doubt(self, table: Table) -> None:  # noqa: B027
        """Learn that the table is out of step, so that the next round may read it again."""

    def end_round(self) -> bool:
        """Release what the sync's stages held. Returns whether they must be gone through again, as for a long load."""
        return False

    # Only for a consistent database.

    def cutoff(self, tables: Sequence[Table], last: Cutoff) -> tuple[Cutoff, Finding]:
        """Return how far the logged changes of all its tables make whole transactions, and what the next waits for.

        A check that passes while something is waited for says for how long, in its figures.
        """
        raise ConfigError("This source does not tell where its transactions end. Remove `consistent`.")

    def has_new_boundaries(self) -> bool:
        """Whether a transaction may have ended since the stored cutoff was found, though no table has news."""
        return True

    # Only for what decides whether to start a sync: `stream` and the sensors, by way of `pipeline/news.py`.

    def has_news(self, table: Table) -> bool:
        """Whether `read` may give anything now, without Spark."""
        return True

    def watch(self, bookmark: Mapping[str, Any], undone: UndoneWork, recheck: Collection[str]) -> News:
        """Return which tables have work, without Spark, and at a cost that follows what is new since the bookmark.

        The tables in `recheck` are among the idle ones, unless they have work. Raises if the source cannot be reached.
        """
        raise ConfigError("No sensor can watch this source. Run `lakehouse stream`.")
