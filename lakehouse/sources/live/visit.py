"""One round's visit to a database's server, whether its changes come from there or from files."""

import logging
import re
import threading
import time
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack

from lakehouse.config import Table
from lakehouse.formats.deliveries import Delivery
from lakehouse.formats.shape import Shape
from lakehouse.iceberg.lake import Lake
from lakehouse.model import StoreState, fingerprint
from lakehouse.model.capture import Attachment, Followed
from lakehouse.model.evolution import privacy_of
from lakehouse.replicate import logs
from lakehouse.replicate.checks import advisories
from lakehouse.replicate.logs import Log
from lakehouse.replicate.schema.shapes import shape_of
from lakehouse.replicate.state.store import Store
from lakehouse.sources.live.live_tables import names_here
from lakehouse.sources.live.server import Outline, Server

logger = logging.getLogger(__name__)
SCANNED_BYTES = 16 * 2**20
"""Up to this size, a table may be read again in every sync."""
MIGRATED, AWAY = "it was migrated", "it was away for a while"
DROPPED, UNREAD, MASKED = "dropped", "unread", "masked"
"""The reasons for which a sync does not read a table again by itself."""


class Visit(ExitStack):
    """It holds the source's lock, so that two syncs take turns. Threads hold `in_use` while they use the server."""

    def __init__(self, lake: Lake, server: Server, outlines: Mapping[str, Outline]) -> None:
        super().__init__()
        self.database, self.server, self.in_use = server.database, server, threading.RLock()
        self._lake, self._store = lake, Store(lake, server.database)
        self.outlines = dict(outlines)
        """By the tables' names here."""
        self.followed: dict[str, Followed] = {}
        self.taken_at = time.time()
        self.why_no_snapshot = ""
        """Why a proof got none."""

    @abstractmethod
    def delivery(self, batch: int, part: int) -> Delivery:
        """Return where rows that are read now stand in the raw log."""

    @abstractmethod
    def is_in_log(self, name: str) -> bool:
        """Whether the table's changes are to be taken from the server's log, where its rows then need a position."""

    def take_turn(self) -> None:
        """Connect, wait for any other sync, and learn what the last one has left."""
        self.enter_context(self.server.session())
        if not self.server.lock(wait=False):
            logger.info("%s: waiting for another sync", self.database.name)
            self.server.lock(wait=True)
        self.followed = self._store.reload().state.followed_as(self.database.is_live)

    def columns(self, table: Table) -> dict[str, str]:
        """Return the name here of each of the source's columns whose values are kept."""
        here = names_here(table, self.followed[table.name].columns)
        unread = privacy_of(table, here.values()).unread
        return {column: name for column, name in here.items() if name not in unread}

    def left_out(self, log: Log) -> dict[str, str]:
        """Return each of the table's columns that is not read, and why, as a clause, if the source has it."""
        return {}

    def why_unreadable(self, log: Log) -> str | None:
        """Return why the source's rows cannot be matched with the table's, as a clause."""
        used = {*log.key, *re.findall(r"\w+", (log.table.where or "").lower())}
        needed = (name for name in self.left_out(log) if name in used)
        return next(
            (f"its key or its `where` needs `{name}`, which is not read from the source" for name in needed), None
        )

    def shape(self, log: Log) -> Shape:
        """Return what the source's rows are read as."""
        return shape_of(log)

    def is_due(self, name: str) -> bool:
        """Whether the table has yet to be read from the source. One that was dropped there cannot be."""
        return name in self.outlines and self.followed[name].is_due

    def is_unaltered(self, name: str) -> bool:
        """Whether the rows that were just read count. A snapshot does not see a table that was rewritten since."""
        with self.in_use:
            outline = self.outlines[name]
            now = self.server.outlines(outline).get(outline.name)
            return bool(now and {*outline.storage} <= {*now.storage})

    def size(self, name: str) -> int:
        with self.in_use, self.server.session():
            return self.server.size(self.outlines[name])

    def stop_reading(self, name: str, followed: Followed) -> None:
        """Note how far the table has been read."""
        self.followed[name] = followed

    def may_lag(self, table: Table) -> bool:
        """Whether the table may be behind the source although all its changes have been taken."""
        return False

    def doubt(self, table: Table) -> bool:
        """Make a table due for its failed invariants, unless that was in vain or is too soon. Returns whether it is."""
        name = table.name
        if name not in self.outlines or self.is_due(name):
            return False
        log, known = logs.load(self._lake, table), self.followed[name]
        if not all(log.reasons[one].is_dismissed for one in log.reasons.keys() & {UNREAD, DROPPED, MASKED}):
            return False
        trouble = fingerprint(advisories.check_in_step(log, {}).description)
        is_soon = time.time() < known.read_at + self.database.reread_seconds
        if trouble == known.read_in_vain or (is_soon and self.size(name) > SCANNED_BYTES):
            return False
        self.followed[name] = known.due_again("it failed `in_step`").but(read_in_vain=trouble)
        self.save()
        return True

    def save(self, attachment: Attachment | None = None) -> None:
        """Store what has changed, if the source's lock is still ours."""
        with self.in_use:
            known = self._store.state.followed
            state = StoreState(followed={name: one for name, one in self.followed.items() if one != known.get(name)})
            if attachment:
                state.attachment = attachment
            if state.followed or attachment:
                self.server.lock(wait=True)  # which fails if the connection that held it is gone
                self._store.save(state)
