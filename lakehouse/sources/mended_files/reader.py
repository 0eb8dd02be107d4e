"""Decide whether a table must be read from its source, once its files have been taken, and mend it.

A reading is ahead of the files. One that lands later may be older than what the reading has mended, and bring a row
back that the source has lost without a change. So the table is read again until no such file lands any more.
"""

from __future__ import annotations

import time
from collections.abc import Iterator
from datetime import datetime
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.columns.column_types import TIMESTAMP
from lakehouse.formats.file_names import SOURCE_PREFIX
from lakehouse.formats.read_tasks import Heading
from lakehouse.model import Batches, Reason
from lakehouse.model.capture import Followed, Reading, new_id
from lakehouse.replicate.ingest.raw_log import Batch
from lakehouse.replicate.ingest.reading import Changes
from lakehouse.replicate.invariants.changes import IS_WHOLE_LOAD
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order.mends import IS_MEND
from lakehouse.replicate.plan import is_redefined
from lakehouse.replicate.state import table_progress
from lakehouse.sources.files import taken_files
from lakehouse.sources.live.live_tables import is_same_table, names_here, source_key
from lakehouse.sources.live.readings import AlteredError, TableReader
from lakehouse.sources.live.visit import MASKED, MIGRATED, UNREAD
from lakehouse.sources.mended_files import masks
from lakehouse.sources.mended_files.visit import FileVisit

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

LATE = "files have landed that may be older than its last mend"


class FileReader(TableReader[FileVisit]):
    def __iter__(self) -> Iterator[Batch]:
        visit, name = self._visit, self._name
        if name not in visit.outlines:
            return self._mark_dropped() if name in visit.followed else None
        known = visit.followed[name] = self._after_files(visit.followed[name])
        if not known.is_due:
            return
        if why := self._obstacle(known):
            return self._leave_unread(f"It must be read from the source again, but {why}.")
        if (refusal := self.log.reasons.get(MASKED)) and not known.is_approved:  # it would be read in vain
            return self._leave_unread(refusal.text, MASKED)
        try:
            if visit.may_read(name):
                yield from self._read_again(known)
        except AlteredError:
            visit.stop_reading(name, known.due_again(MIGRATED))
        if visit.is_due(name):
            text = f"It waits to be read from the source again, as {known.cause or 'its changes lack a column'}."
            self.log.set_reasons({UNREAD: Reason(text=text)})

    def _read_again(self, known: Followed) -> Iterator[Batch]:
        """The snapshot follows all that the raw log has, since those changes lose to the mend."""
        visit, outline = self._visit, self._visit.outlines[self._name]
        server, key = visit.server, source_key(self._table, outline.columns)
        with visit.in_use:
            plan = Reading(id=new_id(), parts=server.parts(outline, key, True).parts)
            doubted_at = (known.is_late and known.doubted_at) or server.clock()
            visit.followed[self._name] = known.but(doubted_at=doubted_at, server=visit.identity)
            with server.snapshot():
                batches = self._mend(plan)
                first = next(batches, None)
        if first:
            yield first
            yield from batches

    def _why_private(self, log: Log, read: Changes) -> str | None:
        if not (masked := masks.masked_by_connector(log, self._rows_of_files(log), read)):
            return None
        return (
            f"It is not mended, since its files seem to mask {', '.join(f'`{name}`' for name in masked)}. Add such a "
            "column to `exclude_columns` or `mask`, or declare it in `columns` if the source's values may be stored."
        )

    def _rows_of_files(self, log: Log) -> Iterator[DataFrame]:
        """Yield what files have brought of the table, also under the names that it has had."""
        visit, outline = self._visit, self._visit.outlines[self._name]
        yield log.rows().where(f"_cdc_generation = {self.ledger.generation} AND NOT {IS_MEND}")
        for name, known in list(visit.followed.items()):
            old = visit.database.identify(name) if name != self._name and is_same_table(known, outline) else None
            if old and log.lake.find(old.raw_log, "raw_log"):
                yield log.lake.read(old.raw_log).where(f"NOT {IS_MEND}")

    def _placed(self, heading: Heading) -> Heading:
        """Without a key, all that the reading has seen counts as before it. DMS tells only when it wrote a change."""
        visit, lag = self._visit, 0 if self.log.can.has_log_positions else self._visit.database.max_lag_seconds
        until = visit.followed[self._name].doubted_at if self.log.key else visit.server.clock() + round(lag * 1e6)
        return heading._replace(delivery=heading.delivery._replace(offset=until))

    def _obstacle(self, known: Followed) -> str | None:
        visit = self._visit
        if known.server != visit.identity and not known.is_approved:
            return "`url` leads to another database than before. A `resync` approves that"
        with visit.in_use:
            return visit.why_unreadable(self.log) or visit.server.why_behind()

    def _after_files(self, known: Followed) -> Followed:
        """Return what to remember of the table, now that its raw log has the files."""
        log, ledger = self.log, self.ledger
        now = known.but(is_loaded=True, through=ledger.last_batch, withheld=self._still_withheld(known))
        if known.read_at and not ledger.taken.under(SOURCE_PREFIX):
            return now.due_again("it was built again from its files").but(read_at=0)
        if not known.is_loaded:
            merged = log.lake.find(self._name, "table")
            if merged and merged.current and is_redefined(log, merged, table_progress.of(merged)):
                return now.due_again(MIGRATED)
            if not self._has_load():
                return now.due_again("its files have no full load")
        elif (set(known.withheld) - set(now.withheld)) & known.columns.keys():
            return now.due_again("its files have gained a column")
        new = Batches.between(known.through + 1, ledger.last_batch)
        if known.is_due or not new:
            return now
        if known.doubted_at and self._earliest(new) <= known.doubted_at / 1e6:
            return now.due_again(LATE).but(is_late=True)
        return now.due_again(None).but(is_late=True) if self._lacks_a_column() else now

    def _still_withheld(self, known: Followed) -> list[str]:
        """A column that the files have never had may have been kept out of them on purpose."""
        named = {name for layout in self.log.definition.named for name in layout}
        here = names_here(self._table, known.columns)
        if not named and taken_files.with_rows(self.ledger):  # they name no columns, and so have them all
            return []
        return [name for name in known.withheld if name in known.columns and here[name] not in named]

    def _has_load(self) -> bool:
        rows = self.log.rows().where(f"_cdc_generation = {self.ledger.generation}")
        return bool(self.ledger.last_batch) and not rows.where(IS_WHOLE_LOAD).isEmpty()

    def _lacks_a_column(self) -> bool:
        """Whether only a reading can fill one of the table's columns."""
        lacking = self.log.unlogged_columns - self.log.definition.privacy.unread
        return bool(lacking and lacking - self._visit.left_out(self.log).keys())

    def _earliest(self, batches: Batches) -> float:
        """Return a time before which the source made none of these changes. A load may be of any age."""
        log, stamp = self.log, self._table.source.timestamp_column or ""
        others = ["_cdc_written_at", *[stamp] * pa.types.is_timestamp(log.stored.columns.get(stamp, pa.null()))]
        landed = pc.min(self.ledger.taken.in_batches(batches)["modified"]).as_py() or time.time()
        earliest, lag = time.time(), self._visit.database.max_lag_seconds
        is_new = (pc.field("_cdc_batch") >= batches.root[0][0]) & ~pc.field("_cdc_kind").isin(["mend", "command"])
        shown = ["_cdc_batch", "_cdc_kind", "_cdc_load", "_cdc_committed_at", *others]
        for rows in (part.filter(is_new) for part in log.read(log.files_of(batches), shown)):
            if pc.any(rows["_cdc_load"]).as_py():
                return 0
            earliest = min(earliest, _least(rows["_cdc_committed_at"]))
            if rows["_cdc_committed_at"].null_count:
                earliest = min(earliest, min(landed, *(_least(rows[name]) for name in others)) - lag)
        return earliest


def _least(times: pa.ChunkedArray) -> float:
    least = pc.min(times.cast(TIMESTAMP)).as_py()
    return (least - datetime(1970, 1, 1)).total_seconds() if least else float("inf")
