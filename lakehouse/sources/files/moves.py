"""Files that were moved, renamed or copied within the landing folder. Each counts once, under its first path.

Equal content is not enough to tell, since two change files may well say the same. The name or the time of the last
write must have come along too.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from lakehouse.config import Table
from lakehouse.errors import FileMovedError
from lakehouse.formats.file_names import TIMED_NAME, base_name, is_full_load, kafka_place
from lakehouse.formats.landed_files import HASHED_S3_BYTES
from lakehouse.iceberg.lake import Lake
from lakehouse.model import Entry
from lakehouse.replicate.state import ledgers
from lakehouse.replicate.state.ledgers import Ledger
from lakehouse.sources.files import taken_files
from lakehouse.sources.files.listing import LandedFile, Landing

DMS_STEM = re.compile(r"(CDC_TXN-)?\d{8}-\d{9,10}|(SEGMENT\d+_)?LOAD[0-9A-F]{8}")
DMS_ENDINGS = (".csv", ".csv.gz", ".parquet")
ENTRIES_PER_COMMIT = 10_000


def follow(lake: Lake, table: Table, ledger: Ledger, landing: Landing) -> Ledger:
    """Record where files that were taken have turned up again, and return the ledger that knows it."""
    found = find(ledger, landing)
    for start in range(0, len(found), ENTRIES_PER_COMMIT):
        ledgers.index(lake, ledger, table, found[start : start + ENTRIES_PER_COMMIT])
    return ledgers.repair(lake, table) if found else ledger


def find(ledger: Ledger, landing: Landing) -> list[Entry]:
    """Return an entry for each new path that has a file which was taken under another."""
    logged = as_logged(ledger, landing)
    files, pending = logged.files, ledger.pending(logged.untaken(ledger))
    taken = ledger.taken_among([file.path for file in pending])
    new = [file for file in pending if file.size and file.path not in taken]
    if not new:
        return []
    names = {name for file in new for name in _former_names(file.path)}
    alike: dict[str | float | None, list[Entry]] = defaultdict(list)
    for entry in taken_files.named_or_written(ledger, names, {file.modified for file in new}):
        alike[base_name(entry.file)].append(entry)
        alike[entry.modified].append(entry)
    recovered: dict[str, list[Entry]] = defaultdict(list)  # their own times are unknown, so their content must tell
    for entry in ledger.recovered_since(min(file.modified for file in new)):
        recovered[entry.digest].append(entry)
    present = {file.path for file in files} if alike or recovered else set()
    found = []
    for file in landing.settled(new, wait=True) if alike or recovered else ():
        earlier = [entry for name in _former_names(file.path) for entry in alike[name]] + alike[file.modified]
        with suppress(FileMovedError):
            equal = recovered.get(landing.digest(file), []) if recovered else []
            earlier += [entry for entry in equal if entry.stamp > ledgers.RECOVERED_STAMP % file.modified]
            if original := _original(landing, file, earlier, present):
                found.append(original._replace(batch=0, found_at=file.path))
                present.add(original.file)
    return found


def as_logged(ledger: Ledger, landing: Landing) -> Landing:
    """Return the landing with each moved file under the path that the log knows it by. A copy keeps its own."""
    if not ledger.moves:
        return landing
    present, files = {file.path for file in landing.files}, []
    for file in landing.files:
        first = ledger.moves.get(file.path, file.path)
        files.append(file if first in present else file._replace(path=first))
        present.add(first)
    moved = copy.copy(landing)
    moved.files = files
    return moved


def previewed(ledger: Ledger, landing: Landing) -> tuple[Ledger, Landing]:
    """Return both as they will be once the moves are recorded, for a reload.

    A file that was given one of DMS's names, to set its place in the order, goes by that name.
    """
    ledger = replace(ledger, unindexed=[*ledger.unindexed, *find(ledger, landing)])
    moved, listed = copy.copy(as_logged(ledger, landing)), {file.url: file for file in landing.listed}
    moved.files = [
        listed[file.url] if _is_given_once(listed[file.url].path) and not _is_given_once(file.path) else file
        for file in moved.files
    ]
    return ledger, moved


def with_places(entries: Sequence[Entry], landing: Landing, copies: Mapping[LandedFile, LandedFile]) -> list[Entry]:
    """Return a reload's entries with where each file is now, and one more for each copy."""
    listed = {file.url: file.path for file in landing.listed}
    places = {file.path: listed[file.url] for file in landing.files if listed[file.url] != file.path}
    own = {entry.file: entry._replace(found_at=places.get(entry.file)) for entry in entries}
    more = (own[first.path]._replace(stamp=file.stamp, found_at=listed[file.url]) for file, first in copies.items())
    return [*own.values(), *more]


def copies(landing: Landing, files: Sequence[LandedFile]) -> dict[LandedFile, LandedFile]:
    """Return each of these files that is a copy of another among them, with that other."""
    alike: dict[tuple[str, int], list[LandedFile]] = defaultdict(list)
    for file in sorted(files, key=lambda file: len(file.path)):  # as a rule, a copy lies in a folder of its own
        alike[base_name(file.path), file.size].append(file)
    found = {}
    for (name, size), group in alike.items():
        firsts: dict[str, LandedFile] = {}
        for file in group if len(group) > 1 and size and _is_given_once(name) else ():
            with suppress(FileMovedError):
                if (first := firsts.setdefault(landing.digest(file), file)) != file:
                    found[file] = first
    return found


def _original(landing: Landing, file: LandedFile, earlier: Sequence[Entry], present: set[str]) -> Entry | None:
    """Return the entry of the file that this one was. It has this one's stamp, unless the rows must be compared."""
    name = base_name(file.path)
    earlier = [e for e in earlier if e.file not in present or (base_name(e.file) == name and _is_given_once(name))]
    sized = [entry for entry in earlier if entry.stamp.startswith(f"{file.size}:") or entry.stamp.startswith("~")]
    digest = landing.digest(file) if sized else None
    for entry in sized:
        if entry.digest == digest or (entry.is_outdated and base_name(entry.file) == name):  # that one was never read
            return entry._replace(stamp=file.stamp)
    # The file may have been mended on its way. And a copy of a large S3 object may have another ETag.
    is_etag = not file.is_local and file.size > HASHED_S3_BYTES
    for entry in earlier:
        is_namesake = base_name(entry.file) in _former_names(file.path)
        is_timed, may_be_equal = TIMED_NAME.search(entry.file), is_etag and entry in sized
        if is_namesake and entry.file not in present and (is_timed or may_be_equal):
            return entry
        if is_namesake and is_timed and may_be_equal:
            return entry._replace(stamp=file.stamp)
    return None


def _former_names(path: str) -> Iterator[str]:
    """Yield the file's name, and any of DMS's that it has within it."""
    yield base_name(path)
    if stem := DMS_STEM.search(base_name(path)):
        yield from (stem[0] + ending for ending in DMS_ENDINGS)


def _is_given_once(name: str) -> bool:
    """Whether DMS or a Kafka sink chose the name. Neither gives it to two files with the same rows."""
    return bool(TIMED_NAME.search(name) or kafka_place(name)) or is_full_load(name)
