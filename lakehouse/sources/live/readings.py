"""Read a table's rows from its source, and mend its raw log by them."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from typing import Generic, Literal, TypeVar

from lakehouse import meters
from lakehouse.errors import UnreadableFileError
from lakehouse.formats.file_names import SOURCE_PREFIX
from lakehouse.formats.read_tasks import Heading
from lakehouse.iceberg import tasks
from lakehouse.model import Entry, Reason
from lakehouse.model.capture import Reading
from lakehouse.replicate.ingest import differences, quarantine, raw_log, reading
from lakehouse.replicate.ingest.raw_log import Batch
from lakehouse.replicate.ingest.reading import Changes, Work
from lakehouse.replicate.logs import Log
from lakehouse.replicate.schema import alter
from lakehouse.replicate.schema.shapes import evidence_in, shape_of
from lakehouse.replicate.state import ledgers
from lakehouse.sources.live.copying import Copy
from lakehouse.sources.live.live_tables import source_key
from lakehouse.sources.live.visit import DROPPED, MASKED, UNREAD, Visit

V = TypeVar("V", bound=Visit)
RETYPED = "a column became text"
MENDED_CHECKS = ("in_step", "changes_count")
APPROVED_ROWS = 10_000
"""A reading that shrinks a table by more than half, and by more than this, waits for an operator."""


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


class TableReader(Generic[V]):
    """Make a new one for each attempt. What is left to do is told by the ledger, so any attempt may be killed."""

    def __init__(self, visit: V, log: Log) -> None:
        self._visit, self._table, self._name = visit, log.table, log.table.name
        self._reload(log)

    def _mark_dropped(self) -> None:
        if DROPPED not in self.log.reasons:
            text = f"{self._table.id.source_name} was dropped or renamed in the source, and this has its last rows."
            self.log.set_reasons({DROPPED: Reason(text=text)})

    def _mend(self, plan: Reading) -> Iterator[Batch]:
        """Read the whole table again, and log only what differs."""
        visit, known = self._visit, self._visit.followed[self._name]
        if has_emptied_rows(self.log):
            return self._leave_unread(self._erased_rows)
        meters.current().reach(0, len(plan.parts))
        parts = [(part, self._heading(f"{plan.id}/{n}", n, kind="mend")) for n, part in enumerate(plan.parts)]
        read = self._copy(parts, is_staged=False)
        log = alter.apply_files(self.log, evidence_in(read.shape, read.reports))
        if why := self._why_private(log, read):
            return self._leave_unread(why, MASKED)
        rows, counts = differences.between(log, self.ledger, read, self._placed(parts[0][1]), visit.left_out(log))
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
            visit.followed[self._name] = visit.followed[self._name].but(read_in_vain=None)
        # A row that is still bad has just been put there again. A file's bad row waits for its replay.
        quarantine.release_all_but(log.lake, self._table, f"{SOURCE_PREFIX}{plan.id}/", among=SOURCE_PREFIX)
        self._finish()

    def _why_private(self, log: Log, read: Changes) -> str | None:
        """Return why the rows that were read may hold what the table is not meant to have."""
        return None

    def _placed(self, heading: Heading) -> Heading:
        """Return the heading of the differences, once the rows have been read under this one."""
        return heading

    def _leave_unread(self, why: str, reason: str = UNREAD) -> None:
        """It keeps its rows and takes its changes, so that the other tables go on."""
        self.log.set_reasons({reason: Reason(text=why)})
        self._visit.stop_reading(self._name, self._visit.followed[self._name].at_rest())

    def _finish(self) -> None:
        log, known = self.log, self._visit.followed[self._name]
        log.set_reasons({name: None for name, reason in log.reasons.items() if reason.check in MENDED_CHECKS})
        read = known.at_rest().but(is_loaded=True, read_at=time.time())
        is_retyped = known.reading and known.reading.is_retyped
        self._visit.stop_reading(self._name, read.due_again(RETYPED) if is_retyped else read)

    def _copy(
        self,
        parts: Sequence[tuple[str, Heading]],
        op: str = "I",
        position: str | None = None,
        is_reload: bool = False,
        is_staged: bool = True,
    ) -> Changes:
        """Read parts of the table. One table is read at a time, so that `connections` holds for the whole sync."""
        visit, name, outline = self._visit, self._name, self._visit.outlines[self._name]
        with visit.in_use:
            left_out, key = visit.left_out(self.log), source_key(self._table, outline.columns)
            columns = {there: here for there, here in visit.columns(self._table).items() if here not in left_out}
            copy = Copy(visit.server.copier(outline, columns, key, visit.is_in_log(name)), parts, op, position)
            work = work_of(copy, self.log, visit.size(name))
            try:
                changes = self._read(work, [heading for _, heading in parts], is_reload, is_staged)
            except Exception:
                if visit.is_unaltered(name):
                    raise
                raise AlteredError from None
            if not visit.is_unaltered(name):
                raise AlteredError
        return changes

    def _read(
        self, work: Work, headings: Sequence[Heading], is_reload: bool = False, is_staged: bool = True
    ) -> Changes:
        labels = [heading.label for heading in headings]
        stage = raw_log.stage(self.log, self.ledger, labels, is_reload) if is_staged else None
        changes = reading.read(self.log, [work], labels, stage, self._visit.shape(self.log))
        for reason in changes.held.values():
            raise UnreadableFileError(f"{self._name}: the source's rows cannot be taken: {reason}.")
        return changes

    @property
    def _erased_rows(self) -> str:
        return (
            "It must be read from the source again, and its erased rows have no key by which to keep them out. "
            f"Once the source has deleted them too, run `lakehouse reload {self._name}`."
        )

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
        delivery, now = self._visit.delivery(self.ledger.last_batch + 1, part), datetime.now(UTC).replace(tzinfo=None)
        return Heading(SOURCE_PREFIX + label, "", is_load, delivery._replace(kind=kind, written_at=now))

    def _reload(self, log: Log) -> None:
        self.ledger, self.log = ledgers.repair(log.lake, log.table), alter.reloaded(log)
