"""What one table's raw log takes of a round: its changes, and then its load or its differences from the source.

Each delivery's `last_offset` is a position before which the table needs no more of the source's log. Its `offset` is
one up to which that log must be taken before the table is whole. Deliveries sort by the number of their batch.
"""

import time
from collections.abc import Iterator, Sequence

import pyarrow as pa

from lakehouse import meters
from lakehouse.errors import ConfigError
from lakehouse.formats import server_text
from lakehouse.formats.file_names import SOURCE_PREFIX
from lakehouse.formats.read_tasks import Reader, RecordBatches
from lakehouse.model.capture import Reading
from lakehouse.replicate.checks import file_health
from lakehouse.replicate.ingest import quarantine
from lakehouse.replicate.ingest.raw_log import Batch
from lakehouse.replicate.ingest.reading import Changes, Work
from lakehouse.replicate.schema.shapes import shape_of
from lakehouse.sources.live.capture import Capture
from lakehouse.sources.live.readings import RETYPED, AlteredError, TableReader, has_emptied_rows
from lakehouse.sources.live.visit import MIGRATED

PARTS_PER_CONNECTION = 2
"""A load commits after this many."""


class TableBatches(TableReader[Capture]):
    @property
    def is_whole(self) -> bool:
        """Whether the raw log adds up to the table as it was at the round's end."""
        reached = max(self._greatest("first_offset"), self._greatest("last_offset"))
        return not self._visit.is_due(self._name) and reached <= self._visit.end

    def __iter__(self) -> Iterator[Batch]:
        capture, name = self._visit, self._name
        known = capture.followed.get(name)
        if name not in capture.outlines:
            self._mark_dropped()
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
        capture = self._visit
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
        capture, known = self._visit, self._visit.followed[self._name]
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
        quarantine.release_stale(self.log.lake, self._table, lambda _: True)
        self._finish()

    def _load_parts(self, plan: Reading, numbers: Sequence[int]) -> Iterator[Batch]:
        done, table = self._done(plan), self.log.lake.find(self._name)
        replaces = not done and bool(self.ledger.last_batch or (table and table.total("records")))
        if replaces and not self._visit.followed[self._name].is_asked_for and has_emptied_rows(self.log):
            raise ConfigError(f"{self._name}: {self._erased_rows}")
        parts = [(plan.parts[n], self._heading(f"{plan.id}/{n}", n, is_load=True)) for n in numbers]
        # A row may be in two snapshots, which their positions tell from a key that is not unique.
        is_resumed = any(position != self._visit.end for position in done.values())
        changes = self._copy(parts, position=f"{self._visit.end:016X}" if is_resumed else None, is_reload=replaces)
        if replaces and not any(report.rows > report.bad_rows for report in changes.reports):
            yield from self._commit(self._truncate(plan), is_reload=True)  # a batch without rows replaces nothing
            replaces = False
        if done and self._retypes(changes):
            self._note_retype(plan)
        yield from self._commit(changes, is_reload=replaces)

    def _truncate(self, plan: Reading) -> Changes:
        heading = self._heading(f"{plan.id}/start", is_load=True)

        def read(reader: Reader, _: object) -> RecordBatches:
            outcome, rows = heading.outcome(), pa.record_batch({"_cdc_op": ["T"]})
            return reader.reported(server_text.read([rows], reader.shape, outcome.report), outcome)

        return self._read(Work(read), [heading], is_reload=True)

    def _note_retype(self, load: Reading) -> None:
        followed = self._visit.followed
        followed[self._name] = followed[self._name].but(reading=load.model_copy(update={"is_retyped": True}))
        self._visit.save()

    def _retypes(self, changes: Changes) -> bool:
        return changes.shape.types != shape_of(self.log).types

    def _label(self, plan: Reading, part: int | str) -> str:
        return f"{SOURCE_PREFIX}{plan.id}/{part}"

    def _done(self, plan: Reading) -> dict[str, int | None]:
        """Return the label of each part that the raw log has, with the position at which it was read."""
        labels = [self._label(plan, part) for part in (*range(len(plan.parts)), "rest")]
        return {entry.file: entry.first_offset for entry in self.ledger.taken.of_files(labels)}

    def _greatest(self, field: str) -> int:
        return int(self.ledger.of_stream(self._visit.attachment.id).greatest(field))
