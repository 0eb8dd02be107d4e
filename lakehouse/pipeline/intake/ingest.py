"""Take each new landed file into the raw log, once."""

import logging
from collections.abc import Sequence
from functools import partial

from lakehouse.config import Table
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.pipeline import schema
from lakehouse.pipeline.intake import ledger as ledgers
from lakehouse.pipeline.intake import quarantine, raw_log, reading
from lakehouse.pipeline.intake.ledger import Entry, Ledger
from lakehouse.pipeline.intake.raw_log import Taken
from lakehouse.pipeline.intake.reading import Batch, Sniffed
from lakehouse.sources.layout import Shape
from lakehouse.sources.listing import LandedFile, Landing, file_order, waited_seconds

logger = logging.getLogger(__name__)
MAX_FILES_PER_BATCH = 2000
CHANGED = (
    "its content changed after it was taken. If the source was reloaded, run `lakehouse reload`; "
    "if rows were corrected or added, run `lakehouse replay`"
)


def ingest(lake: Lake, table: Table, landing: Landing) -> Taken:
    shape = schema.prepare(lake, table)
    pending = ledgers.recover(lake, table).pending(landing.files)
    files = sorted(landing.settled(pending, wait=True), key=lambda file: file_order(file.path))
    if len(files) < len(pending):
        logger.info("%s: leaving %d files that are still being written", table.name, len(pending) - len(files))
    total = Taken(lag_seconds=waited_seconds(files))
    for start in range(0, len(files), MAX_FILES_PER_BATCH):
        chunk = files[start : start + MAX_FILES_PER_BATCH]
        logger.info("%s: reading %d of %d new files", table.name, start + len(chunk), len(files))
        taken, retries = retrying(lake, table.raw_log, partial(_take, lake, shape, landing, chunk))
        total += taken + Taken(retries=retries)
    return total


def reload(lake: Lake, table: Table, landing: Landing) -> Taken:
    """Start a new generation from the files now present, in one commit. The next merge swaps it in."""

    def attempt() -> tuple[Taken, Batch]:
        shape, ledger = schema.prepare(lake, table), ledgers.recover(lake, table)
        listed = landing.files
        sniffed = reading.sniff(landing, landing.settled(listed, wait=True), shape)
        if len(sniffed) < len(listed):
            raise LakehouseError(f"{table.name}: files are still being written. Reload once they are whole.")
        batch = reading.read_carefully(lake, shape, sniffed)
        entries = entries_for(sniffed, batch)
        if held := next((entry for entry in entries if entry.held_because), None):
            raise LakehouseError(f"{table.name} was not reloaded, because of {held.file}: {held.held_because}.")
        if not batch.parts:
            truncate, entry = raw_log.marker(lake, shape, "T")
            batch.parts.append(truncate)
            entries.append(entry)
        return raw_log.commit(lake, ledger, batch, entries, _size(sniffed), reload=True), batch

    taken, batch = retrying(lake, table.raw_log, attempt)[0]
    release_mended(lake, batch, None)
    return taken


def _take(lake: Lake, shape: Shape, landing: Landing, files: Sequence[LandedFile]) -> Taken:
    table = shape.table
    ledger = ledgers.recover(lake, table)
    if not set(ledger.log.columns) <= {*shape.columns, *schema.LOG_COLUMNS}:  # a file has added a column since
        shape = schema.prepare(lake, table)
    sniffed = [_judge(one, ledger) for one in reading.sniff(landing, ledger.pending(files), shape)]
    if not sniffed:
        return Taken()
    unfinished = quarantine.is_ahead(lake, table, ledger.last_batch)
    if not unfinished and (batch := reading.read_plainly(lake, shape, sniffed)):
        try:
            return raw_log.commit(lake, ledger, batch, entries_for(sniffed, batch), _size(sniffed))
        except Exception as error:
            if not reading.needs_care(error):
                raise
    batch = reading.read_carefully(lake, shape, sniffed)
    if unfinished:
        release_mended(lake, batch, [one.file.path for one in sniffed if one.file.path not in ledger.taken])
    return raw_log.commit(lake, ledger, batch, entries_for(sniffed, batch), _size(sniffed))


def _judge(sniffed: Sniffed, ledger: Ledger) -> Sniffed:
    """A file that was taken before is not read again: it is either merely touched, or held."""
    earlier = ledger.taken.get(sniffed.file.path, [])
    if ledger.has_content(sniffed.file.path, sniffed.digest):
        return sniffed._replace(layout=None, held_because=None)
    if any(not entry.stamp.startswith("0:") for entry in earlier):  # one that was empty has given nothing yet
        return sniffed._replace(layout=None, held_because=CHANGED)
    return sniffed


def entries_for(sniffed: Sequence[Sniffed], batch: Batch) -> list[Entry]:
    return [
        Entry(file.path, file.stamp, digest, held_because=reason or batch.held.get(file.path))
        for file, digest, _, reason in sniffed
    ]


def release_mended(lake: Lake, batch: Batch, files: Sequence[str] | None) -> None:
    table = batch.shape.table
    still_bad = batch.rows.where("_cdc_fault IS NOT NULL") if batch.bad_rows else None
    retrying(lake, table.quarantine, lambda: quarantine.release(lake, table, files, still_bad))


def _size(sniffed: Sequence[Sniffed]) -> int:
    return sum(one.file.size for one in sniffed if one.layout)
