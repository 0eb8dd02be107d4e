"""What one table's raw log takes of a round: its changes, and then its load or its differences from the source.

Each delivery's `last_offset` is a position before which the table needs no more of the source's log. Its `offset` is
one up to which that log must be taken before the table is whole. Deliveries sort by the number of their batch.
"""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Literal

import pyarrow as pa

from lakehouse import meters
from lakehouse.errors import ConfigError, UnreadableFileError
from lakehouse.formats import server_text
from lakehouse.formats.deliveries import Delivery
from lakehouse.formats.read_tasks import Heading, Reader, RecordBatches
from lakehouse.iceberg import tasks
from lakehouse.model import Entry, Reason
from lakehouse.model.capture import Reading
from lakehouse.replicate.checks import file_health
from lakehouse.replicate.ingest import differences, quarantine, raw_log, reading
from lakehouse.replicate.ingest.raw_log import Batch
from lakehouse.replicate.ingest.reading import Changes, Work
from lakehouse.replicate.logs import Log
from lakehouse.replicate.schema import alter
from lakehouse.replicate.schema.shapes import evidence_in, shape_of
from lakehouse.replicate.state import ledgers
from lakehouse.sources.live.capture import MIGRATED, Capture
from lakehouse.sources.live.copying import Copy
from lakehouse.sources.live.live_tables import source_key

PREFIX, RETYPED = "_source/", "a column became text"
DROPPED, UNREAD = "dropped", "unread"
"""The reasons for which a sync does not read a table again by itself."""
APPROVED_ROWS = 10_000
"""A reading that shrinks a table by more than half, and by more than this, waits for an operator."""
PARTS_PER_CONNECTION = 2
"""A load commits after this many."""


class AlteredError(Exception):
    """The table was altered while it was read."""


def work_of(copy: Copy, log: Log, size: int) -> Work:
    """Return the work of copying about this many bytes."""
    if tasks.is_small([size]):
        return Work(copy.in_place)
    count = len(copy.parts)
    return Work(copy.in_tasks, log.lake.spark.range(0, count, 1, min(count, log.table.database.connections)))


def has_emptied_rows(log: Log) -> bool:
    """Whether rows were erased while the table had no key, so that nothing tells them in the source."""
    if not log.stored.state.erased:
        return False
    emptied = "_cdc_op = 'B' AND _cdc_columns IS NULL"
    return not log.rows().where(f"{emptied} AND _cdc_generation = {log.last_generation()}").isEmpty()


class TableBatches:
    """Make a new one for each attempt. What is left to do is told by the ledger, so any attempt may be killed."""

    def __init__(self, capture: Capture, log: Log) -> None:
        self._capture, self._table, self._name = capture, log.table, log.table.name
        self._reload(log)

    @property
    def is_whole(self) -> bool:
        """Whether the raw log adds up to the table as it was at the round's end."""
        reached = max(self._greatest("first_offset"), self._greatest("last_offset"))
        return not self._capture.is_due(self._name) and reached <= self._capture.end

    def __iter__(self) -> Iterator[Batch]:
        capture, name = self._capture, self._name
        known = capture.followed.get(name)
        if name not in capture.outlines and DROPPED not in self.log.reasons:
            text = f"{self._table.id.source_name} was dropped or renamed in the source, and this has its last rows."
            self.log.set_reasons({DROPPED: Reason(text=text)})
        if not known or name in capture.outdated:
            return
        if known.is_loaded and not self._greatest("last_offset") and not known.is_due:  # its raw log is a new one
            capture.stop_reading(name, known := known.due_again(None).but(is_loaded=False))
        if self._greatest("last_offset") and (known.is_loaded or (known.reading and self._done(known.reading))):
            yield from self._changes()
        if name in capture.to_read and known.reading:
            try:
                yield from self._mend(known.reading) if known.is_loaded else self._load(known.reading)
            except AlteredError:
                capture.stop_reading(name, known.due_again(MIGRATED))
        capture.logged.add(name)

    def _changes(self) -> Iterator[Batch]:
        capture = self._capture
        start, own = max(capture.attachment.position, self._greatest("last_offset")), capture.changes.get(self._name)
        if not (own and own.slots and start < capture.end):
            return
        heading = self._heading(f"{capture.attachment.id}/{start:X}-{capture.end:X}")

        def read(reader: Reader, _: object) -> RecordBatches:
            outcome = heading.outcome()
            return reader.reported(
                server_text.read(capture.log.since(own, start), reader.shape, outcome.report), outcome
            )

        changes = self._read(Work(read), [heading])
        if self._retypes(changes):  # its earlier values are not spelt as the source's text is
            known = capture.followed[self._name]
            if known.reading and not known.is_loaded:
                self._note_retype(known.reading)
            elif self._name not in capture.to_read:
                capture.followed[self._name] = known.due_again(RETYPED)
                capture.save()
        if changes.has_rows:
            is_excused = capture.is_due(self._name) or start < self._greatest("first_offset")
            yield from self._commit(changes, is_excused)

    def _load(self, plan: Reading) -> Iterator[Batch]:
        """Load the parts that are left, until the round's time is up. Only the log can join two snapshots, by key."""
        capture, known = self._capture, self._capture.followed[self._name]
        can_resume = bool(self._table.key) and known.content is None
        step = PARTS_PER_CONNECTION * capture.database.connections if can_resume else len(plan.parts)
        done = self._done(plan)
        left = [n for n in range(len(plan.parts)) if self._label(plan, n) not in done]
        while left:
            meters.current().reach(len(plan.parts) - len(left), len(plan.parts))
            yield from self._load_parts(plan, left[:step])
            if (left := left[step:]) and time.monotonic() > capture.deadline:
                return capture.stop_reading(self._name, capture.followed[self._name])
        done = self._done(plan)
        if plan.rest and len(set(done.values())) > 1 and self._label(plan, "rest") not in done:
            heading = self._heading(f"{plan.id}/rest", kind="mend")
            yield from self._commit(self._copy([(plan.rest, heading)], op="U"))
        if len(plan.parts) > 1:  # or upkeep would take them for small files, and write the whole load again
            file_health.record_settled(self.log.lake, self.log.stored)
        self._finish(plan)

    def _load_parts(self, plan: Reading, numbers: Sequence[int]) -> Iterator[Batch]:
        done, table = self._done(plan), self.log.lake.find(self._name)
        replaces = not done and bool(self.ledger.last_batch or (table and table.total("records")))
        if replaces and not self._capture.followed[self._name].is_asked_for and has_emptied_rows(self.log):
            raise ConfigError(f"{self._name}: {self._erased_rows}")
        parts = [(plan.parts[n], self._heading(f"{plan.id}/{n}", n, is_load=True)) for n in numbers]
        # A row may be in two snapshots, which their positions tell from a key that is not unique.
        is_resumed = any(position != self._capture.end for position in done.values())
        changes = self._copy(parts, position=f"{self._capture.end:016X}" if is_resumed else None, is_reload=replaces)
        if replaces and not any(report.rows > report.bad_rows for report in changes.reports):
            yield from self._commit(self._truncate(plan), is_reload=True)  # a batch without rows replaces nothing
            replaces = False
        if done and self._retypes(changes):
            self._note_retype(plan)
        yield from self._commit(changes, is_reload=replaces)

    def _mend(self, plan: Reading) -> Iterator[Batch]:
        """Read the whole table again, and log only what differs."""
        known = self._capture.followed[self._name]
        if not self._table.key and has_emptied_rows(self.log):
            return self._leave_unread(self._erased_rows)
        meters.current().reach(0, len(plan.parts))
        parts = [(part, self._heading(f"{plan.id}/{n}", n, kind="mend")) for n, part in enumerate(plan.parts)]
        read = self._copy(parts, is_staged=False)
        log = alter.apply_files(self.log, evidence_in(read.shape, read.reports))
        rows, counts = differences.between(log, self.ledger, read, parts[0][1])
        left = sum(report.rows for report in read.reports)
        if known.cause and not known.is_approved and -counts.growth > max(left, APPROVED_ROWS):
            return self._leave_unread(
                f"It was read again, as {known.cause}. The source has lost {-counts.growth:,} rows and has {left:,} "
                "left, so that was not taken. A `resync` approves it."
            )
        found = f"{counts.inserted} inserted, {counts.updated} updated, {counts.deleted} deleted"
        mend = known.cause and f"read again, as {known.cause}: {found if any(counts) else 'nothing differed'}"
        yield from self._commit(replace(read, shape=shape_of(log), rows=rows), mend=mend)
        if any(counts):
            self._capture.followed[self._name] = self._capture.followed[self._name].but(read_in_vain=None)
        self._finish(plan)

    def _leave_unread(self, why: str) -> None:
        """It keeps its rows and follows the log, so that the other tables go on."""
        self.log.set_reasons({UNREAD: Reason(text=why)})
        self._capture.stop_reading(self._name, self._capture.followed[self._name].at_rest())

    def _finish(self, plan: Reading) -> None:
        log, known = self.log, self._capture.followed[self._name]
        log.set_reasons({name: None for name, reason in log.reasons.items() if reason.check == "in_step"})
        if known.is_loaded:  # a row that is still bad has just been put there again
            quarantine.release_all_but(log.lake, self._table, f"{PREFIX}{plan.id}/")
        else:
            quarantine.release_stale(log.lake, self._table, lambda _: True)
        read = known.at_rest().but(is_loaded=True, read_at=time.time())
        is_retyped = known.reading and known.reading.is_retyped
        self._capture.stop_reading(self._name, read.due_again(RETYPED) if is_retyped else read)

    def _copy(
        self,
        parts: Sequence[tuple[str, Heading]],
        op: str = "I",
        position: str | None = None,
        is_reload: bool = False,
        is_staged: bool = True,
    ) -> Changes:
        """Read parts of the table. One table is read at a time, so that `connections` holds for the whole sync."""
        capture, outline = self._capture, self._capture.outlines[self._name]
        with capture.in_use:
            key, is_followed = source_key(self._table, outline.columns), capture.followed[self._name].content is None
            copy = Copy(
                capture.server.copier(outline, capture.columns(self._table), key, is_followed), parts, op, position
            )
            work = work_of(copy, self.log, capture.to_read[self._name])
            try:
                changes = self._read(work, [heading for _, heading in parts], is_reload, is_staged)
            except Exception:
                if capture.is_unaltered(self._name):
                    raise
                raise AlteredError from None
            if not capture.is_unaltered(self._name):
                raise AlteredError
        return changes

    def _truncate(self, plan: Reading) -> Changes:
        heading = self._heading(f"{plan.id}/start", is_load=True)

        def read(reader: Reader, _: object) -> RecordBatches:
            outcome, rows = heading.outcome(), pa.record_batch({"_cdc_op": ["T"]})
            return reader.reported(server_text.read([rows], reader.shape, outcome.report), outcome)

        return self._read(Work(read), [heading], is_reload=True)

    def _read(
        self, work: Work, headings: Sequence[Heading], is_reload: bool = False, is_staged: bool = True
    ) -> Changes:
        labels = [heading.label for heading in headings]
        stage = raw_log.stage(self.log, self.ledger, labels, is_reload) if is_staged else None
        changes = reading.read(self.log, [work], labels, stage)
        for reason in changes.held.values():
            raise UnreadableFileError(f"{self._name}: the source's rows cannot be taken: {reason}.")
        return changes

    def _note_retype(self, load: Reading) -> None:
        followed = self._capture.followed
        followed[self._name] = followed[self._name].but(reading=load.model_copy(update={"is_retyped": True}))
        self._capture.save()

    @property
    def _erased_rows(self) -> str:
        return (
            "It must be read from the source again, and its erased rows have no key by which to keep them out. "
            f"Once the source has deleted them too, run `lakehouse reload {self._name}`."
        )

    def _retypes(self, changes: Changes) -> bool:
        return changes.shape.types != shape_of(self.log).types

    def _commit(
        self, changes: Changes, is_excused: bool = True, is_reload: bool = False, mend: str | None = None
    ) -> Iterator[Batch]:
        """Yield the batch. If it `is_excused`, the changes up to it need not fit the rows that they find."""
        seen_after = self.ledger.last_batch + changes.has_rows if is_excused else None
        entries = [Entry(label, "", "", modified=time.time(), seen_after=seen_after) for label in changes.digests]
        yield Batch(self.log, self.ledger, changes, entries, is_reload, mend=mend)
        self._reload(self.log)

    def _heading(
        self, label: str, part: int = 0, is_load: bool = False, kind: Literal["mend"] | None = None
    ) -> Heading:
        end, now = self._capture.end, datetime.now(UTC).replace(tzinfo=None)
        order, stream = f"{self.ledger.last_batch + 1:012}.{part:06}", self._capture.attachment.id
        return Heading(PREFIX + label, "", is_load, Delivery(order, stream, end, end, kind=kind, written_at=now))

    def _label(self, plan: Reading, part: int | str) -> str:
        return f"{PREFIX}{plan.id}/{part}"

    def _done(self, plan: Reading) -> dict[str, int | None]:
        """Return the label of each part that the raw log has, with the position at which it was read."""
        labels = [self._label(plan, part) for part in (*range(len(plan.parts)), "rest")]
        return {entry.file: entry.first_offset for entry in self.ledger.taken.of_files(labels)}

    def _greatest(self, field: str) -> int:
        return int(self.ledger.of_stream(self._capture.attachment.id).greatest(field))

    def _reload(self, log: Log) -> None:
        self.ledger, self.log = ledgers.repair(log.lake, log.table), alter.reloaded(log)
