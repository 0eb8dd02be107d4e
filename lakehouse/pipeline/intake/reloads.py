"""A source that starts afresh by way of its files, as DMS does, and the new generation of the raw log that follows it.

On a truncate, DMS removes the table's files. On a reload, it writes the full load again under the same names.
"""

import logging
import re
import time
from collections.abc import Sequence
from typing import NamedTuple

from lakehouse.config import Table
from lakehouse.errors import LakehouseError, UnreadableFileError
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.pipeline.intake import ledger as ledgers
from lakehouse.pipeline.intake import notices, quarantine, raw_log, reading
from lakehouse.pipeline.intake.entries import Entries
from lakehouse.pipeline.intake.ledger import Ledger
from lakehouse.pipeline.intake.raw_log import Taken
from lakehouse.pipeline.schema import log as logs
from lakehouse.pipeline.schema import migration
from lakehouse.pipeline.schema.log import Log
from lakehouse.sources.listing import TRANSACTIONS_PREFIX, LandedFile, Landing, file_order, is_full_load
from lakehouse.state import Entry, Notice
from lakehouse.wording import counted

logger = logging.getLogger(__name__)
CHANGED = (
    "its content changed after it was taken. If the source was reloaded, run `lakehouse reload --latest`; "
    "if rows were corrected or added, run `lakehouse replay`"
)
DAY_SECONDS = 86400  # also the least age at which S3 expires an object
# DMS starts another file once one is full, so a load that ends in a large file may not have ended.
SURELY_LAST_BYTES = 2**20
# A change file that lands together with a load may get the earlier time of the two.
SAME_MOMENT_SECONDS = 5


class Verdict(NamedTuple):
    waits_for: str | None = None
    due_at: float | None = None


def notice_truncate(log: Log, ledger: Ledger, landing: Landing) -> None:
    """Record that all the files taken have gone. Once the next is taken, that could no longer be seen."""
    table = log.table
    if log.can.truncates or not is_emptied(table, ledger, landing):
        return
    earlier = notices.current(log, "source_reloaded", ledger.generation)
    is_automatic = table.source.on_reload == "replace" and not _shares_files(ledger) and _went_young(table, ledger)
    if (earlier and earlier.due_at) or not (landing.files or is_automatic):
        return  # an empty folder fails a check of its own
    gone = _own(ledger).count_files()
    text = (
        f"All that was taken ({counted(gone, 'file')}) has gone, as on a truncate, and no rows were deleted. "
        f"If the source was truncated or reloaded, run `lakehouse reload {table.name}`. If you remove old files "
        f"yourself, set `source.expire_days` and run `lakehouse dismiss {table.name}`."
    )
    due_at = time.time() + table.source.reload_quiet_seconds if is_automatic else None
    notices.post(
        log, "source_reloaded", Notice(text=text, generation=ledger.generation, due_at=due_at, is_truncate=True)
    )


def is_emptied(table: Table, ledger: Ledger, landing: Landing) -> bool:
    """Whether every file that was taken has gone, and sooner than `expire_days` explains."""
    taken = _own(ledger)
    if not taken or taken.of_files([file.path for file in landing.files]):
        return False
    return table.source.expire_days is None or _went_young(table, ledger)


def follow(lake: Lake, table: Table, landing: Landing) -> Taken:
    """With `on_reload: replace`, start a new generation once the source's fresh start has wholly landed."""
    if table.source.on_reload != "replace":
        return Taken()
    log, ledger = logs.load(lake, table), ledgers.recover(lake, table)
    notice = notices.current(log, "source_reloaded", ledger.generation)
    loads = [file for file in landing.files if is_full_load(file.path, table.source.full_loads)]
    changed = ledger.landed_among(ledger.held(loads))
    rewritten = [file for file in loads if file.path in changed]
    if not rewritten and not (notice and notice.due_at):
        return Taken()
    if loads:
        verdict = _load_verdict(table, ledger, loads, rewritten)
    elif notice and notice.due_at and not landing.files and time.time() < notice.due_at:
        return Taken()  # a reload also begins by emptying the folder
    else:
        verdict = Verdict()
    if not verdict.waits_for:
        logger.info("%s: the source has started afresh, so the table is replaced", table.name)
        try:
            return reload(lake, table, landing, latest=True)
        except UnreadableFileError as error:
            verdict = Verdict(f"its files to be mended. {error}".rstrip("."))
    text = f"The source was reloaded. Before the table is replaced, it waits for {verdict.waits_for}."
    # After a truncate, this notice is the only record that a new generation is due.
    due_at = verdict.due_at or (None if rewritten else float("inf"))
    notices.post(log, "source_reloaded", Notice(text=text, generation=ledger.generation, due_at=due_at))
    return Taken()


def reload(lake: Lake, table: Table, landing: Landing, latest: bool = False) -> Taken:
    """Start a new generation from the files now present, in one commit. The next merge swaps it in.

    With `latest`, change files from before the full load was written are passed over.
    """

    def attempt() -> Taken:
        log, ledger = migration.migrate(lake, table, is_reload=True), ledgers.repair(lake, table)
        quarantine.number_older_rows(lake, table, ledger.last_batch)
        outdated = outdated_files(table, ledger, landing.files, latest)
        files = [file for file in landing.files if file not in outdated]
        stage = raw_log.stage(log, ledger, is_reload=True)
        batch = reading.read_files(log, landing, landing.settled(files, wait=True), stage=stage)
        if len(batch.digests) < len(files):
            raise LakehouseError(f"{table.name}: files are still being written. Reload once they are whole.")
        for path, reason in batch.held.items():
            raise UnreadableFileError(f"{table.name} was not reloaded, because of {path}: {reason}.")
        entries = raw_log.entries_for(files, batch)
        entries += [Entry(file.path, file.stamp, "", modified=file.modified, is_outdated=True) for file in outdated]
        if not any(report.rows > report.bad_rows for report in batch.reports):
            batch, entry = raw_log.markers(log, "T")
            entries.append(entry)
        return raw_log.commit(log, ledger, batch, entries, is_reload=True)

    taken = retrying(lake, table.raw_log, attempt)[0]
    quarantine.release_stale(lake, table)
    return taken


def outdated_files(table: Table, ledger: Ledger, files: Sequence[LandedFile], latest: bool) -> set[LandedFile]:
    """Return the change files that a later full load has replaced."""
    taken = ledger.taken_among([file.path for file in files])
    outdated = {file for file in files if any(entry.is_outdated for entry in taken.get(file.path, ()))}
    loads = {file for file in files if is_full_load(file.path, table.source.full_loads)}
    if not (latest and loads):
        return outdated
    began = min(file.modified for file in loads)
    # A file that a sync took before the one that met this load is older, however close their times.
    stamps = {file.path: file.stamp for file in loads}
    met_in = min((e.batch for e in ledger.entries.of_files(stamps) if e.stamp == stamps[e.file] and e.batch), default=0)
    for file in set(files) - loads:
        is_close = began - SAME_MOMENT_SECONDS < file.modified <= began
        was_taken = any(0 < entry.batch < (met_in or ledger.last_batch + 1) for entry in taken.get(file.path, ()))
        if file.modified <= began and (was_taken or not is_close):
            outdated.add(file)
    return outdated


def leftovers(lake: Lake, table: Table, ledger: Ledger, landing: Landing) -> list[str]:
    """Return the files that have gone, if those that remain cannot give the whole table, as after an expiry."""
    present, full_loads = {file.path for file in landing.files}, table.source.full_loads
    taken = sorted(dict.fromkeys(ledger.landed.paths()), key=lambda path: file_order(path, full_loads))
    gone = dict.fromkeys(path for path in taken if path not in present)
    loads = [file for file in landing.files if is_full_load(file.path, full_loads)]
    if not gone or ledger.pending(loads) or ledger.held(loads):
        return []
    notice = notices.current(logs.load(lake, table), "source_reloaded", ledger.generation)
    if not _shares_files(ledger) and (is_emptied(table, ledger, landing) or (notice and notice.is_truncate)):
        return []
    # A change file may have been removed because it was wrong. An expiry takes the oldest first.
    first_change = [path for path in taken if not is_full_load(path, full_loads)][:1]
    age = time.time() - ledger.landed.of_files(first_change).greatest("modified")
    has_expired = age >= DAY_SECONDS and any(path in gone for path in first_change)
    has_lost_start = taken[0] in gone or any(is_full_load(path, full_loads) for path in gone)
    return list(gone) if has_expired or has_lost_start else []


def _shares_files(ledger: Ledger) -> bool:
    """The files that tables share outlast a truncate, and nothing in them tells which rows preceded it."""
    return len(_own(ledger).rows) < len(ledger.landed.rows)


def _own(ledger: Ledger) -> Entries:
    """A truncate leaves the files that several tables share."""
    return ledger.landed.not_under(TRANSACTIONS_PREFIX)


def _went_young(table: Table, ledger: Ledger) -> bool:
    """Whether the newest of the files that have gone is too young to have expired."""
    newest = _own(ledger).greatest("modified")
    days = 1 if table.source.expire_days is None else table.source.expire_days
    return time.time() - newest < days * DAY_SECONDS


def _load_verdict(
    table: Table, ledger: Ledger, loads: Sequence[LandedFile], rewritten: Sequence[LandedFile]
) -> Verdict:
    """Say what a new full load may still lack. No file marks its end."""
    if rewritten:
        began = min(file.modified for file in rewritten)
        taken = ledger.taken_among([file.path for file in loads])
        for file in loads:
            first_seen = min((entry.modified or began - 3600 for entry in taken.get(file.path, ())), default=0)
            if file not in rewritten and file.modified <= first_seen < began and file.modified < began - 0.001:
                return Verdict(f"{file.path} to be written again, or removed")
    numbers: dict[str, set[int]] = {}
    for file in loads:
        if numbered := re.fullmatch(r"(?i)(.*load)([0-9a-f]{8})\..*", file.path):
            numbers.setdefault(numbered[1], set()).add(int(numbered[2], 16))
    for series, found in numbers.items():
        # Counted in hexadecimal or not, no number may lack the one before it.
        if missing := [n - 1 for n in found if n > 1 and n - 1 not in found and not (n % 16 == 0 and n - 7 in found)]:
            return Verdict(f"{series}{min(missing):08X}, which is missing")
    earlier = [path for path in ledger.landed.paths() if is_full_load(path, table.source.full_loads)]
    last = max(loads, key=lambda file: file.path)
    is_whole = set(earlier) <= {file.path for file in loads} and len(numbers) <= 1 and 0 < last.size < SURELY_LAST_BYTES
    due_at = max(file.modified for file in loads) + table.source.reload_quiet_seconds
    if is_whole or time.time() >= due_at:
        return Verdict()
    return Verdict(f"no more of the full load to land for {table.source.reload_quiet_seconds:g} s", due_at)
