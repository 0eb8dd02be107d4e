"""Move the cutoff along DMS's CDC_TXN files, past each one that all its tables have wholly logged."""

from collections.abc import Iterator, Sequence
from datetime import datetime

import pyarrow as pa

from lakehouse.config import Database
from lakehouse.formats import file_names
from lakehouse.formats.file_names import SOURCE_PREFIX, TRANSACTIONS, base_name, is_full_load
from lakehouse.iceberg.lake import Lake
from lakehouse.model import Cutoff, Entry
from lakehouse.replicate.ingest import quarantine
from lakehouse.sources.files import shared_files
from lakehouse.sources.files.discovery.places import Place
from lakehouse.sources.files.listing import LandedFile, Landing
from lakehouse.sources.files.transactions import waits
from lakehouse.sources.files.transactions.tails import Tail, columns_of
from lakehouse.sources.files.transactions.waits import Wait


def advance(
    lake: Lake, database: Database, landing: Landing, cutoff: Cutoff, tails: Sequence[Tail]
) -> tuple[Cutoff, Wait | None]:
    """Decide on each file of the tails. Returns the new cutoff, and what keeps it from going further."""
    logged = [(tail, entry) for tail in tails for entry in _entries(tail)]
    if not logged:
        return cutoff, None
    unmarked = [(base_name(e.file), tail.table.name, e) for tail, e in logged if _lacks_boundaries(database, tail, e)]
    until: str | None  # the name of the first shared file that must wait; empty if the loads must too
    wait: Wait | None
    if unmarked:
        _, table, entry = max(unmarked, key=lambda found: found[:2])
        until, wait = "", waits.for_boundaries("dms", table, entry.file, _written_at(entry.file, entry.modified))
    else:
        unfinished = _unfinished(lake, database, landing, cutoff, tails)
        until, wait = min(unfinished, key=lambda found: found[0], default=(None, None))

    last = cutoff.transaction
    for tail, entry in logged:
        is_shared = bool(TRANSACTIONS.search(entry.file))
        passes = until is None or (base_name(entry.file) < until if is_shared else until != "")
        tail.decide(entry.batch, entry.file, passes)
        tail.lacks_load = until == ""
        if passes and is_shared:
            last = max(last, base_name(entry.file))
    return cutoff.model_copy(update={"transaction": last}), wait


def _entries(tail: Tail) -> list[Entry]:
    entries = tail.ledger.entries.not_under(SOURCE_PREFIX).in_batches(tail.batches)
    return [entry for entry in entries if tail.batches.has(entry.batch, entry.file)]


def _lacks_boundaries(database: Database, tail: Tail, entry: Entry) -> bool:
    return not (
        TRANSACTIONS.search(entry.file)
        or is_full_load(entry.file, tail.table.source.full_loads)
        or entry.stamp.startswith("0:")
        or waits.is_excused(database, _written_at(entry.file, entry.modified))
        or tail.is_merged(entry.batch, entry.file)
    )


def _unfinished(
    lake: Lake, database: Database, landing: Landing, cutoff: Cutoff, tails: Sequence[Tail]
) -> Iterator[tuple[str, Wait]]:
    """Yield the name of each shared file that some table has not wholly logged, and why."""
    by_name = {tail.table.name: tail for tail in tails}
    tables = [tail.table for tail in tails]
    parents = {partition.lower(): one.id.source_name for one in tables for partition in one.source_schema.partitions}
    shared = shared_files.of_database(lake, database, landing, database.is_wanted)
    by_table = shared.by_table(Place(one.id.source_name, one.folder, "dms") for one in tables) if shared else {}
    for place, files in by_table.items():
        name = database.table_name(parents.get(place.source_name.lower(), place.source_name))
        if tail := by_name.get(name):
            reasons = _reasons(tail, files)
        elif database.is_wanted(place.source_name):
            reasons = {file: None for file in files if base_name(file.path) > cutoff.transaction}
        else:
            continue
        for file, reason in reasons.items():
            if not waits.is_excused(database, written_at := _written_at(file.path, file.modified)):
                what = f"{name} to log its changes in {base_name(file.path)}" + (f". {reason}" if reason else "")
                yield base_name(file.path), Wait(what, None if reason else waits.at(file.modified), written_at)


def _reasons(tail: Tail, files: Sequence[LandedFile]) -> dict[LandedFile, str | None]:
    """Return the files that the table lacks rows of, each with the cause if it needs a person."""
    table, with_bad_rows = tail.table, set[str]()
    if quarantine.count(tail.lake, table):
        for rows in columns_of(tail.lake.table(table.quarantine), pa.schema({"file": pa.string()})):
            with_bad_rows.update(rows["file"].unique().to_pylist())
    held = tail.ledger.held(files)
    reasons: dict[LandedFile, str | None] = dict.fromkeys(tail.ledger.pending(files))
    for file in files:
        if file.path in held:
            reasons[file] = f"The file is held: {held[file.path].rstrip('.')}"
        elif file.path in with_bad_rows:
            reasons[file] = f"Some are in quarantine: correct them, and run `lakehouse replay {table.name}`"
    return reasons


def _written_at(path: str, modified: float | None) -> datetime | None:
    """Return the time in a file's name, or else that of its landing."""
    return file_names.written_at(path) or (waits.at(modified) if modified else None)
