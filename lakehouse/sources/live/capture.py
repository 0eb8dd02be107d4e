"""One round's visit to a live source: what its catalog says, its changes up to one position, and a snapshot there.

That a table must be read is always stored before the log that tells of it is let go.
"""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing

from lakehouse.config import Table
from lakehouse.errors import ConfigError, UnreadableFileError
from lakehouse.formats.deliveries import Delivery
from lakehouse.iceberg.lake import Lake
from lakehouse.model.capture import Followed, Reading, new_id
from lakehouse.replicate.state import store
from lakehouse.sources.live import attachment
from lakehouse.sources.live.changes import LoggedChanges, TableChanges
from lakehouse.sources.live.live_tables import LiveTables, source_key, why_unfollowed
from lakehouse.sources.live.server import Outline, Server
from lakehouse.sources.live.visit import AWAY, MIGRATED, SCANNED_BYTES, Visit

logger = logging.getLogger(__name__)
LARGE_BYTES = 256 * 2**20
ROUND_BYTES, ROUND_SECONDS = 2**30, 60
"""After this much of the log, or this long a load, the tables that are ready are published."""
SNAPSHOT_SECONDS = 20
UNTOLD = "the source's log does not tell what became of its rows"


class Capture(Visit):
    def __init__(self, lake: Lake, server: Server, tables: LiveTables, snapshot: ExitStack | None) -> None:
        """If it is given a `snapshot`, that is left holding one of the source at the round's end."""
        super().__init__(lake, server, tables.outlines)
        self._snapshot, self._keeps_snapshot = snapshot or ExitStack(), bool(snapshot)
        self._tables = {name: table for name, table in tables.found.items() if isinstance(table, Table)}
        self.changes: dict[str, TableChanges] = {}
        self.outdated: set[str] = set()
        """The tables that have been altered since they were found. They wait for the next round."""
        self.to_read: dict[str, int] = {}
        """The size of each table that this round is still to read."""
        self.put_off: set[str] = set()
        """The large tables that wait for the small ones."""
        self.logged: set[str] = set()
        """The tables whose raw logs have all their changes of this round."""

    def begin(self, is_bounded: bool) -> None:
        """Visit the source, and set `end`, the position before which this round takes every transaction.

        If it `is_bounded`, that may be short of `target`, the source's own.
        """
        server = self.server
        self._release_snapshot(is_outdated=True)
        self.take_turn()
        self.callback(self._release_snapshot)
        for table in list(self._tables.values())[:1]:
            store.for_new_log(self._lake, table)
        self.attachment = attachment.attached(self._store.reload(), server, self.outlines.values())
        self.taken_at, self.end = time.time(), server.position()
        self._look()  # after the position, so that the catalog is no older than any change
        if server.publish(self.outlines.values()):
            self._look()
        self._compare()
        self._choose_readings()
        if has_snapshot := self._take_snapshot():
            self._look(only_compares=True)
            self._read_what_changed_meanwhile()
            for name in (name for name in self.to_read if not self.followed[name].read_from):
                self.followed[name] = self.followed[name].but(read_from=self.end)
        self.target, self.deadline = self.end, time.monotonic() + ROUND_SECONDS
        self._follow(ROUND_BYTES if is_bounded and not has_snapshot else math.inf)
        self.save()

    def delivery(self, batch: int, part: int) -> Delivery:
        return Delivery(f"{batch:012}.{part:06}", self.attachment.id, self.end, self.end)

    def is_in_log(self, name: str) -> bool:
        return self.followed[name].content is None

    def is_due(self, name: str) -> bool:
        return name in self.outdated or super().is_due(name)

    def size(self, name: str) -> int:
        return self.to_read[name] if name in self.to_read else super().size(name)

    def stop_reading(self, name: str, followed: Followed) -> None:
        """Note how far the table has been read. After the last one, the source need keep no snapshot."""
        with self.in_use:
            self.followed[name] = followed
            self.to_read.pop(name, None)
            if not self.to_read:
                self._release_snapshot()

    def may_lag(self, table: Table) -> bool:
        is_scanned = self.server.shares_snapshots and self.size(table.name) <= SCANNED_BYTES
        return not (self.is_in_log(table.name) or is_scanned)

    def acknowledge(self, failures: Mapping[str, Exception]) -> None:
        """Let the source's log go up to `end`, unless a table still needs it, and is worth waiting for."""
        start = self.attachment.position
        behind = [n for n, one in self.changes.items() if (one.count or n in self.outdated) and n not in self.logged]
        if behind:
            kept = self.server.kept_log(start)
            allowed = attachment.allowed_bytes(self.database, kept)
            if all(kept.size > min(allowed, self._patience(name, failures.get(name))) for name in behind):
                for name in behind:
                    logger.warning("%s: the source's log cannot wait for it, so it will be read again", name)
                    self.followed[name] = self.followed[name].due_again("the source's log could not wait for it")
                behind = []
        position = start if behind else self.end
        moved = self.attachment.model_copy(update={"position": position, "taken_at": self.taken_at})
        self.save(moved if position > start else None)
        self.server.acknowledge(position)

    def _take_snapshot(self) -> bool:
        """Every sync waits meanwhile, so one that is only for a proof is soon given up."""
        if not (self.to_read or self._keeps_snapshot):
            return False
        try:
            self.end = self._snapshot.enter_context(self.server.snapshot(0 if self.to_read else SNAPSHOT_SECONDS))
        except TimeoutError as error:
            self.why_no_snapshot = str(error)
        return not self.why_no_snapshot

    def _release_snapshot(self, is_outdated: bool = False) -> None:
        if is_outdated or not self._keeps_snapshot:
            self._snapshot.close()

    def _patience(self, name: str, failure: Exception | None) -> float:
        """Return how much log is worth keeping for a table. If it waits for a person, that is its own size."""
        needs_a_person = isinstance(failure, ConfigError | UnreadableFileError) and name in self.outlines
        return self.server.size(self.outlines[name]) if needs_a_person else math.inf

    def _look(self, only_compares: bool = False) -> None:
        now = self.server.outlines()
        for name, before in self.outlines.items():
            after = now.get(before.name)
            is_same = after and (after.id, after.definition) == (before.id, before.definition)
            if not (after and is_same) or (only_compares and self.server.may_have_changed(before.facts, after)):
                self.outdated.add(name)
            elif not only_compares:
                self.outlines[name] = after

    def _compare(self) -> None:
        for name in self.followed.keys() - self.outlines:  # it is dropped or excluded, and may come back
            self.followed[name] = self.followed[name].due_again(AWAY)
        for name, table in self._tables.items():
            if name in self.outlines and name not in self.outdated:
                self.followed[name] = compared(self.server, table, self.outlines[name], self.followed.get(name))

    def _choose_readings(self) -> None:
        """Plan to read the tables that are due. While small ones have yet to be loaded, the large ones wait."""
        due = [name for name in self._tables if name not in self.outdated and self.is_due(name)]
        sizes = {name: self.server.size(self.outlines[name]) for name in due}
        small = {name: size for name, size in sizes.items() if size < LARGE_BYTES}
        are_new = bool(small.keys() - self._store.state.followed_as(is_live=True))
        self.put_off = sizes.keys() - small if are_new else set()
        for name in sizes.keys() - self.put_off:
            self._plan(name, sizes[name])

    def _plan(self, name: str, size: int) -> None:
        known, outline = self.followed[name], self.outlines[name]
        is_followed, self.to_read[name] = known.content is None, size
        if not (
            is_followed and not known.is_loaded and known.reading and {*known.reading.storage} <= {*outline.storage}
        ):
            parts = self.server.parts(outline, source_key(self._tables[name], outline.columns), is_followed)
            reading = Reading(id=new_id(), storage=outline.storage, **parts._asdict())
            self.followed[name] = known.but(is_due=True, reading=reading, read_from=0)

    def _read_what_changed_meanwhile(self) -> None:
        """A snapshot waits for open transactions, which may have written to tables that the log does not carry.

        Their `content` stays as it was, since the newer one may be ahead of the snapshot.
        """
        for name, table in self._tables.items():
            known = self.followed.get(name)
            if known and known.content and name in self.outlines and not self.is_due(name):
                outline = self.outlines[name]
                if compared(self.server, table, outline, known).content != known.content:
                    self._plan(name, self.server.size(outline))

    def _follow(self, max_bytes: float) -> None:
        for name, known in self.followed.items():
            if known.content is None and (name in self._tables or name in self.outlines):
                self.changes[name] = TableChanges()
                if (table := self._tables.get(name)) and name not in self.outdated:
                    self.changes[name] = TableChanges(self.columns(table), table.key, {*known.columns, *known.gone})
        # A table that was renamed has its id under two names. It is read afresh under the new one.
        by_id = {
            self.followed[name].id: self.changes[name] for name in sorted(self.changes, key=self.outlines.__contains__)
        }
        self.log, start = LoggedChanges(by_id), self.attachment.position
        if start < self.end:
            with closing(self.server.follow(start, self.end)) as messages:
                self.end = min(self.end, self.log.take(messages, max_bytes) or self.end)
        for name, changes in self.changes.items():
            if changes.doubted_at and changes.doubted_at >= self.followed[name].read_from:
                self.stop_reading(name, self.followed[name].due_again(UNTOLD))


def compared(server: Server, table: Table, outline: Outline, known: Followed | None) -> Followed:
    """Return what to remember of the table now, which is due if its rows may have changed without the log."""
    content = None
    if why_unfollowed(table, outline):
        scans = server.size(outline) <= SCANNED_BYTES
        is_recent = known and known.content and time.time() < known.read_at + table.database.reread_seconds
        content = known.content if known and is_recent and not scans else server.content(outline, scans)
    now = {"id": outline.id, "key": table.key, "facts": outline.facts, "content": content}
    if not known:
        return Followed.model_validate(now).with_columns(outline.id, outline.columns)
    after = known.with_columns(outline.id, outline.columns).but(**now)
    if {table.renamed.get(name, name) for name in known.key} != set(table.key):
        return after.due_again(None).but(is_loaded=False)
    is_suspect = (
        (known.id, known.content) != (outline.id, content)
        or known.has_other_values(outline.columns)
        or server.may_have_changed(known.facts, outline)
    )
    return after.due_again(None if content and known.content else MIGRATED) if is_suspect else after
