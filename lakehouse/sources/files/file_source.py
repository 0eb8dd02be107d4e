"""Landed files as a `Source`: each new file goes into the raw log once, and a source that starts afresh is followed."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from lakehouse import meters
from lakehouse.config import Database, Table
from lakehouse.errors import FileMovedError
from lakehouse.formats.file_names import file_order
from lakehouse.iceberg.lake import Lake
from lakehouse.model import Cutoff, Entry, Finding, fingerprint
from lakehouse.replicate.ingest import quarantine, raw_log
from lakehouse.replicate.ingest.raw_log import Batch
from lakehouse.replicate.logs import Log
from lakehouse.replicate.schema import alter
from lakehouse.replicate.state import ledgers
from lakehouse.replicate.state.ledgers import Ledger
from lakehouse.sources import debezium_snapshots
from lakehouse.sources.files import backlog, intake, moves, reloads, taken_files
from lakehouse.sources.files.file_tables import FileTables
from lakehouse.sources.files.listing import LandedFile, Landing, waited_seconds
from lakehouse.sources.files.transactions import cutoff
from lakehouse.sources.files.watching.watch import Watch
from lakehouse.sources.source import Backlog, News, Source, UndoneWork
from lakehouse.wording import counted

logger = logging.getLogger(__name__)
MAX_FILES_PER_BATCH = 2000


class FileSource(FileTables, Source):
    """One database's landed files. `FileTables` finds its tables among them."""

    def __init__(self, lake: Lake, database: Database, s3: Any = None) -> None:
        super().__init__(lake, database, s3)
        self._listings: dict[str, Landing] = {}

    def position(self, table: Table) -> str | None:
        return fingerprint("/".join(sorted([f"{file.stamp}//{file.path}" for file in self._listing(table).listed])))

    def read(self, log: Log) -> Iterator[Batch]:
        lake, table, landing = log.lake, log.table, self._listing(log.table)
        ledger = moves.follow(lake, table, ledgers.repair(lake, table), landing)
        landing = moves.as_logged(ledger, landing)
        reloads.notice_truncate(log, ledger, landing)
        pending = ledger.pending(landing.untaken(ledger))
        files = landing.settled(pending, wait=True)
        if unsettled := len(pending) - len(files):
            logger.info("%s: %s still being written", table.name, counted(unsettled, "file is", "files are"))
        files.sort(key=lambda file: file_order(file.path, table.source.full_loads))
        copies = moves.copies(landing, files)
        yield from _batches(log, landing, [file for file in files if file not in copies])
        if copies:  # each is known for one once its original is taken
            moves.follow(lake, table, ledgers.repair(lake, table), landing)
            yield from _batches(log, landing, list(copies))
        if log.can.has_log_positions:
            yield from debezium_snapshots.follow(lake, table, lambda ledger: bool(ledger.held(landing.untaken(ledger))))
        else:
            yield from reloads.follow(log, landing)

    def backlog(self, table: Table) -> Backlog:
        return backlog.of(self._lake, table, self._listing(table))

    def lag_seconds(self, table: Table, waiting: Backlog) -> float:
        return waited_seconds(
            [*waiting.pending, *(one for one in self._listing(table).files if one.path in waiting.held)]
        )

    def has_news(self, table: Table) -> bool:
        return bool(backlog.waiting_work(self._lake, table, self.landing(table)))

    def watch(self, bookmark: Mapping[str, Any], undone: UndoneWork, recheck: Collection[str]) -> News:
        watch = Watch(self._lake, self._database, bookmark, undone, self._s3)
        return watch.look(recheck, lambda: self.shares_files)

    def cutoff(self, tables: Sequence[Table], last: Cutoff) -> tuple[Cutoff, Finding]:
        return cutoff.find(self._lake, self._database, tables, last, self._s3)

    def has_new_boundaries(self) -> bool:
        return cutoff.has_news(self._lake, self._database, self._s3)

    def _listing(self, table: Table) -> Landing:
        """Return the same listing throughout the run, so that the position is that of what was read."""
        if table.name not in self._listings:
            self._listings[table.name] = self.landing(table)
        return self._listings[table.name]


def _batches(log: Log, landing: Landing, files: Sequence[LandedFile]) -> Iterator[Batch]:
    lake, table, sizes = log.lake, log.table, [file.size for file in files]
    for start in range(0, len(files), MAX_FILES_PER_BATCH):
        some = files[start : start + MAX_FILES_PER_BATCH]
        meters.current().reach(sum(sizes[:start]), sum(sizes))
        ledger, log = ledgers.repair(lake, table), alter.reloaded(log)
        waited = waited_seconds(some)
        to_read, entries = _sorted_out(log, ledger, landing, ledger.pending(some))
        paths = {file.path for file in to_read}
        again, stage = ledger.taken_among(paths), raw_log.stage(log, ledger, paths) if paths else None
        changes = intake.read_files(log, landing, to_read, taken_files.landed_among(ledger, paths), ledger, stage)
        changes = intake.only_new_rows(log, ledger, changes)
        if quarantine.is_ahead(lake, table, ledger.last_batch):
            quarantine.release(lake, table, paths - set(again), changes.rows)
        yield Batch(log, ledger, changes, [*entries, *intake.entries_for(to_read, changes)], waited_seconds=waited)
        if not log.can.extends_files:  # last, so that a crash leaves a mended row in both places and never in neither
            mended = [report.path for report in changes.reports if report.path in again]
            quarantine.release(lake, table, mended, changes.rows)


def _sorted_out(
    log: Log, ledger: Ledger, landing: Landing, files: Sequence[LandedFile]
) -> tuple[list[LandedFile], list[Entry]]:
    """Return the files to read, and an entry for each that is merely touched, or is held unread."""
    to_read, entries, changed = [], [], {}
    taken, untimed = ledger.taken_among([file.path for file in files]), intake.untimed(log, ledger, landing, files)
    for file in files:
        earlier = taken.get(file.path, [])
        if file.path in untimed:
            entries.append(untimed[file.path])
            continue
        if all(entry.stamp.startswith("0:") for entry in earlier):  # one that was empty has given nothing yet
            to_read.append(file)
            continue
        try:
            entry = Entry(file.path, file.stamp, landing.digest(file), modified=file.modified)
        except FileMovedError:
            continue
        if any(one.is_outdated for one in earlier):
            entries.append(entry._replace(is_outdated=True))
        elif any(one.digest == entry.digest for one in earlier):
            entries.append(entry)
        elif log.can.extends_files:
            to_read.append(file)
        else:
            changed[file] = entry._replace(held_because=ledgers.CHANGED, seen_after=ledger.last_batch)
    mended = intake.mended(log, ledger, landing, list(changed)) if changed else set()
    to_read += [file for file in changed if file.path in mended]
    return to_read, [*entries, *(entry for entry in changed.values() if entry.file not in mended)]
