"""A source that starts afresh by way of its files, as DMS does, and the new generation of the raw log that follows it.

On a truncate, DMS removes the table's files. On a reload, it writes the full load again under the same names.
A corrected load has a new time and new content too. Only its rows tell it from a newer one.
"""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Collection, Iterator, Sequence
from functools import partial, reduce
from typing import TYPE_CHECKING, Literal

from lakehouse.config import Table
from lakehouse.errors import LakehouseError, UnreadableFileError
from lakehouse.formats.file_names import STREAMS_PREFIX, TRANSACTIONS_PREFIX, file_order, is_full_load
from lakehouse.iceberg import casts, sql
from lakehouse.iceberg.lake import Lake
from lakehouse.model import RELOADED, Batches, Entry, Reason
from lakehouse.replicate import logs
from lakehouse.replicate.ingest import quarantine, raw_log
from lakehouse.replicate.ingest.raw_log import Batch, Taken
from lakehouse.replicate.ingest.reading import Changes
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order import versions
from lakehouse.replicate.schema import alter
from lakehouse.replicate.state import ledgers
from lakehouse.replicate.state.ledgers import Entries, Ledger
from lakehouse.sources.files import intake, moves, taken_files
from lakehouse.sources.files.listing import LandedFile, Landing
from lakehouse.sources.source import Verdict, reload_reason
from lakehouse.wording import counted

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

logger = logging.getLogger(__name__)
UNPROVEN = (
    "its content changed after it was taken, and its rows do not show that it is newer than the changes taken since. "
    "If the source was reloaded, run `lakehouse reload --latest`, which passes over those changes; "
    "if the file was corrected, run `lakehouse reload`, which keeps them"
)
SAMPLED_FILES = 10
DAY_SECONDS = 86400  # also the least age at which S3 expires an object
# DMS starts another file once one is full, so a load that ends in a large file may not have ended.
SURELY_LAST_BYTES = 2**20
# A change file that lands together with a load may get the earlier time of the two.
SAME_MOMENT_SECONDS = 5
# Of each key: `first` is its row in the first load, `known` after the changes taken before the new load was seen,
# `last` after all that would be passed over, and `new` in the new load.
FIGURES = {
    "lost": "NOT last <=> first AND NOT new <=> last",
    "lost_lately": "NOT last <=> known AND NOT new <=> last",
    "shown": "NOT last <=> first AND new <=> last",
    "undone": "NOT last <=> first AND new <=> first",
    "stale": "NOT last <=> first AND new = first",
    "common": "new = first",
    "gone": "first IS NOT NULL AND last IS NOT NULL AND new IS NULL",
    "first_rows": "first IS NOT NULL",
    "new_rows": "new IS NOT NULL",
}
Age = Literal["equal", "newer", "unknown"]
"""With `equal`, the load has the very rows that the changes left, so passing over them loses nothing."""


def notice_truncate(log: Log, ledger: Ledger, landing: Landing) -> None:
    """Record that all the files taken have gone. Once the next is taken, that could no longer be seen."""
    table = log.table
    if log.can.truncates or not is_emptied(table, ledger, landing):
        return
    earlier = log.reasons.get(RELOADED)
    is_automatic = table.source.on_reload == "replace" and not _shares_files(ledger) and _went_young(table, ledger)
    if (earlier and earlier.due_at) or not (landing.files or is_automatic):
        return  # an empty folder fails a check of its own
    due_at = time.time() + table.source.reload_quiet_seconds if is_automatic else None
    log.set_reasons({RELOADED: _truncate_reason(table, ledger, ledger.last_batch, due_at)})


def _truncate_reason(table: Table, ledger: Ledger, through: int, due_at: float | None = None) -> Reason:
    gone = _own(ledger).in_batches(Batches.between(0, through)).count_files()
    text = (
        f"All that was taken ({counted(gone, 'file')}) has gone, as on a truncate, and no rows were deleted. "
        f"If the source was truncated or reloaded, run `lakehouse reload {table.name}`. If you remove old files "
        f"yourself, set `source.expire_days` and run `lakehouse dismiss {table.name}`."
    )
    return reload_reason(ledger, text, due_at, through)


def _after_returns(log: Log, ledger: Ledger, landing: Landing, reason: Reason, through: int) -> Reason | None:
    """A truncate brings no file back. If all are back there was none, and if some are, a person must say."""
    gone = set(_own(ledger).in_batches(Batches.between(1, through)).paths())
    files = [file for file in landing.files if file.path in gone]
    back = len(files) - len(ledger.pending(files)) - len(ledger.held(files))
    if not back:
        return reason
    return None if back == len(gone) else _truncate_reason(log.table, ledger, through)


def is_emptied(table: Table, ledger: Ledger, landing: Landing) -> bool:
    """Whether every file that was taken has gone, and sooner than `expire_days` explains."""
    if _own(ledger, among=[file.path for file in landing.files[:SAMPLED_FILES]]):  # which spares a look at all
        return False
    taken = _own(ledger)
    if not taken or taken.of_files([file.path for file in landing.files]):
        return False
    return table.source.expire_days is None or _went_young(table, ledger)


def follow(log: Log, landing: Landing) -> Iterator[Batch]:
    """With `on_reload: replace`, start a new generation once the source's fresh start has wholly landed."""
    lake, table = log.lake, log.table
    if table.source.on_reload != "replace" and RELOADED not in log.reasons:
        return
    log, ledger = logs.load(lake, table), ledgers.recover(lake, table)
    reason = log.reasons.get(RELOADED)
    if reason and reason.truncated_through is not None:
        reason = _after_returns(log, ledger, landing, reason, reason.truncated_through)
        log.set_reasons({RELOADED: reason})
    if table.source.on_reload != "replace":
        return
    loads = [file for file in landing.files if is_full_load(file.path, table.source.full_loads)]
    held = ledger.held(loads)
    changed = taken_files.landed_among(ledger, held)
    rewritten = [file for file in loads if file.path in changed]
    through = reason.truncated_through if reason else None
    is_truncated = bool(reason and reason.due_at and through is not None)
    # A load that has been judged, or that `replay` took for a correction, is left to a person.
    if not (ledgers.CHANGED in held.values() if rewritten else is_truncated):
        if through is None:
            log.set_reasons({RELOADED: None})
        return
    if loads:
        verdict = _load_verdict(table, ledger, loads, rewritten)
    elif reason and reason.due_at and not landing.files and time.time() < reason.due_at:
        return  # a reload also begins by emptying the folder
    else:
        verdict = Verdict()
    if not verdict.waits_for:
        if rewritten and age_of_load(log, ledger, landing) == "unknown":
            _hold_unproven(log, ledger, rewritten)
            return
        logger.info("%s: the source has started afresh, so the table is replaced", table.name)
        try:
            yield from _new_generation(lake, table, landing, latest=bool(rewritten))
            return
        except UnreadableFileError as error:
            verdict = Verdict(f"its files to be mended. {error}".rstrip("."))
    text = (
        f"The source seems to have been reloaded. Before the table is replaced, it waits for {verdict.waits_for}. "
        f"If you only corrected a file, run `lakehouse reload {table.name}`."
    )
    # After a truncate, this reason is the only record that a new generation is due.
    due_at = verdict.due_at or (float("inf") if is_truncated else None)
    waiting = reload_reason(ledger, text, due_at, through if is_truncated else None)
    log.set_reasons({RELOADED: waiting})


def age_of_load(log: Log, ledger: Ledger, landing: Landing) -> Age | None:
    """Compare the full load with the changes that `latest` would pass over. Returns None if it cannot be read."""
    loads = [file for file in landing.files if is_full_load(file.path, log.table.source.full_loads)]
    load = intake.read_files(log, landing, loads)
    if load.held or len(load.digests) < len(loads):
        return None  # a reload will refuse, and say why
    passed_over = {*loads, *outdated_files(log.table, ledger, landing.files, latest=True)}
    kept = [file.path for file in landing.files if file not in passed_over]
    return _compare_load(log, ledger, load, _seen_after(ledger, loads), kept)


def before_a_new_load(table: Table, ledger: Ledger, landing: Landing) -> set[LandedFile]:
    """Return the change files that landed before a full load which has been written again, and still count."""
    loads = [file for file in landing.files if is_full_load(file.path, table.source.full_loads)]
    if not taken_files.landed_among(ledger, [*ledger.held(loads), *(file.path for file in ledger.pending(loads))]):
        return set()
    return outdated_files(table, ledger, landing.files, True) - outdated_files(table, ledger, landing.files, False)


def _hold_unproven(log: Log, ledger: Ledger, rewritten: Sequence[LandedFile]) -> None:
    stamps = {file.path: file.stamp for file in rewritten}
    entries = {e.file: e for e in ledger.entries.of_files(stamps) if e.held_because and e.stamp == stamps[e.file]}
    log.set_reasons({RELOADED: None})
    ledgers.index(log.lake, ledger, log.table, [entry._replace(held_because=UNPROVEN) for entry in entries.values()])


def reload(lake: Lake, table: Table, landing: Landing, latest: bool = False) -> Taken:
    """Start a new generation from the files now present, in one commit. The next merge swaps it in.

    With `latest`, change files from before the full load was written are passed over.
    """
    return raw_log.take(lake, table, partial(_new_generation, lake, table, landing, latest))


def _new_generation(lake: Lake, table: Table, landing: Landing, latest: bool) -> Iterator[Batch]:
    log, ledger = alter.apply_settings(lake, table, is_reload=True), ledgers.repair(lake, table)
    ledger, present = moves.previewed(ledger, landing)
    outdated = outdated_files(table, ledger, present.files, latest)
    copies = moves.copies(present, present.files)
    outdated |= {first for copy, first in copies.items() if copy in outdated}
    outdated -= copies.keys()
    files = [file for file in present.files if file not in outdated and file not in copies]
    stage = raw_log.stage(log, ledger, [file.path for file in files], is_reload=True)
    changes = intake.read_files(log, present, present.settled(files, wait=True), ledger=ledger, stage=stage)
    if len(changes.digests) < len(files):
        raise LakehouseError(f"{table.name}: files are still being written. Reload once they are whole.")
    untimed = dict.fromkeys(intake.untimed(log, ledger, present, files), intake.UNTIMED)
    for path, reason in {**changes.held, **untimed}.items():
        raise UnreadableFileError(f"{table.name} was not reloaded, because of {path}: {reason}.")
    entries = intake.entries_for(files, changes)
    entries += [Entry(file.path, file.stamp, "", modified=file.modified, is_outdated=True) for file in outdated]
    entries = moves.with_places(entries, present, copies)
    if not any(report.rows > report.bad_rows for report in changes.reports):
        changes, entry = raw_log.markers(log, "T")
        entries.append(entry)
    yield Batch(log, ledger, changes, entries, is_reload=True)
    release_stale(lake, table)


def release_stale(lake: Lake, table: Table) -> None:
    """Remove from quarantine what no longer counts. A file is read again, and a stream's rows may not be."""
    quarantine.release_stale(lake, table, lambda label: not label.startswith(STREAMS_PREFIX))


def outdated_files(table: Table, ledger: Ledger, files: Sequence[LandedFile], latest: bool) -> set[LandedFile]:
    """Return the change files that a later full load has replaced. With `latest`, the load is taken to be a new one."""
    taken = ledger.taken_among([file.path for file in files])
    outdated = {file for file in files if any(entry.is_outdated for entry in taken.get(file.path, ()))}
    loads = {file for file in files if is_full_load(file.path, table.source.full_loads)}
    if not (latest and loads):
        return outdated
    began, seen_after = min(file.modified for file in loads), _seen_after(ledger, loads)
    for file in set(files) - loads:
        entries = taken.get(file.path, ())
        landed_at = min([file.modified, *(entry.modified for entry in entries if entry.modified)])
        # A file that a sync took before the one that met this load is older, however close their times.
        was_taken = any(0 < entry.batch <= seen_after for entry in entries)
        if landed_at <= began - (0 if was_taken else SAME_MOMENT_SECONDS):
            outdated.add(file)
    return outdated


def _seen_after(ledger: Ledger, loads: Collection[LandedFile]) -> int:
    """Return the last batch that was taken before a sync met these files with the content that they have now."""
    stamps = {file.path: file.stamp for file in loads}
    entries = list(ledger.entries.of_files(stamps))
    digests = {(entry.file, entry.digest) for entry in entries if entry.stamp == stamps[entry.file]}
    current = [entry for entry in entries if (entry.file, entry.digest) in digests]
    seen = [e.seen_after for e in current if e.seen_after is not None and e.generation == ledger.generation]
    return min(seen or [entry.batch - 1 for entry in current if entry.batch], default=ledger.last_batch)


def leftovers(lake: Lake, table: Table, ledger: Ledger, landing: Landing) -> list[str]:
    """Return the files that have gone, if those that remain cannot give the whole table, as after an expiry."""
    present, full_loads = {file.path for file in landing.files}, table.source.full_loads
    taken = sorted(dict.fromkeys(taken_files.with_rows(ledger).paths()), key=lambda path: file_order(path, full_loads))
    gone = dict.fromkeys(path for path in taken if path not in present)
    loads = [file for file in landing.files if is_full_load(file.path, full_loads)]
    if not gone or ledger.pending(loads) or ledger.held(loads):
        return []
    reason = logs.load(lake, table).reasons.get(RELOADED)
    if not _shares_files(ledger) and (
        is_emptied(table, ledger, landing) or (reason and reason.truncated_through is not None)
    ):
        return []
    # A change file may have been removed because it was wrong. An expiry takes the oldest first.
    first_change = [path for path in taken if not is_full_load(path, full_loads)][:1]
    age = time.time() - taken_files.landed(ledger).of_files(first_change).greatest("modified")
    has_expired = age >= DAY_SECONDS and any(path in gone for path in first_change)
    has_lost_start = taken[0] in gone or any(is_full_load(path, full_loads) for path in gone)
    return list(gone) if has_expired or has_lost_start else []


def _shares_files(ledger: Ledger) -> bool:
    """The files that tables share outlast a truncate, and nothing in them tells which rows preceded it."""
    return len(_own(ledger).rows) < len(taken_files.landed(ledger).rows)


def _own(ledger: Ledger, among: Collection[str] | None = None) -> Entries:
    """Return the taken files with rows, but for the CDC_TXN files, which a truncate leaves."""
    return taken_files.with_rows(ledger, among).not_under(TRANSACTIONS_PREFIX)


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
    earlier = [path for path in taken_files.landed(ledger).paths() if is_full_load(path, table.source.full_loads)]
    last = max(loads, key=lambda file: file.path)
    is_whole = set(earlier) <= {file.path for file in loads} and len(numbers) <= 1 and 0 < last.size < SURELY_LAST_BYTES
    due_at = max(file.modified for file in loads) + table.source.reload_quiet_seconds
    if is_whole or time.time() >= due_at:
        return Verdict()
    return Verdict(f"no more of the full load to land for {table.source.reload_quiet_seconds:g} s", due_at)


def _compare_load(log: Log, ledger: Ledger, load: Changes, seen_after: int, kept: Collection[str]) -> Age:
    """Compare the load with all logged changes but those of the `kept` files."""
    logged = log.rows().where(f"_cdc_generation = {ledger.generation} AND _cdc_file NOT IN ({sql.texts(['', *kept])})")
    known, new = f"_cdc_batch <= {seen_after}", logged.limit(0)
    if load.rows is not None:
        new = raw_log.as_logged(log, load, load.rows)
        new = new.where(f"NOT {quarantine.IS_BAD}")
    changes = {
        "first": logged.where(f"{known} AND _cdc_load"),
        "known": logged.where(known),
        "last": logged.where(f"{known} OR NOT _cdc_load"),
        "new": new,
    }
    columns = [name for name in log.table_columns if name in intake.named(load, log.table_columns)]
    rows = reduce(lambda one, other: one.union(other), (_hashed(log, *side, columns) for side in changes.items()))
    # In a table without a key, a row is its own key, and what can change is how often it is there.
    states = (f"max(IF(side = '{side}', row, NULL)) || count_if(side = '{side}') AS {side}" for side in changes)
    keys = rows.groupBy("key").agg(*(sql.column(rows, state) for state in states))
    found = keys.selectExpr(*(f"count_if({figure}) AS {name}" for name, figure in FIGURES.items())).collect()[0]
    if not found.lost or found.lost_lately:
        return "unknown" if found.lost else "equal"
    # Retention drops the first load's changed rows, so those cannot be recognised.
    against = found.lost if log.stored.state.pruned_generation == ledger.generation else found.undone
    is_another_table = found.gone and not found.stale and 2 * found.common < min(found.first_rows, found.new_rows)
    return "newer" if found.shown > against or (log.key and is_another_table) else "unknown"


def _hashed(log: Log, side: str, changes: DataFrame, columns: list[str]) -> DataFrame:
    def digest(names: list[str]) -> str:
        values = (f"{casts.comparable(sql.name(name), log.columns[name])} AS c{i}" for i, name in enumerate(names))
        return f"md5(to_json(struct({', '.join(values)}), {casts.JSON_OPTIONS}))"

    rows = versions.live_rows(log, versions.table_rows(log, changes))
    return rows.selectExpr(f"'{side}' AS side", f"{digest(log.key or columns)} AS key", f"{digest(columns)} AS row")
