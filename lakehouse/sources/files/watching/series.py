"""Look at only the end of each series of files. A series is the files whose names rise as they land."""

import hashlib
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

from lakehouse.formats.file_names import FULL_LOAD, TRANSACTIONS, SinkName, base_name, sink_name
from lakehouse.sources.files.discovery.places import without_dates
from lakehouse.sources.files.listing import LandedFile, Landing, LocalTree, Tree

MAX_FILES_PER_LOOK = 5000
FILES_PER_PIECE, SERIES_PER_PIECE = 10_000, 10
# Finding out whether a file is still open is slow, so it is not asked of older ones.
MAYBE_OPEN_SECONDS = 600
KAFKA_PARTITION = re.compile(r"_?(kafka_?)?partition=\d+")
# Files by the prefix of their series.
Piece = dict[str, list[LandedFile]]


class Tip(NamedTuple):
    """How far a series has been seen."""

    after: str = ""
    """Where new files begin, relative to the series' prefix."""
    signature: str = ""
    """Changes when the series does. It is empty until the first look."""


class Look(NamedTuple):
    tip: Tip
    files: list[LandedFile]
    """Those beyond the former tip."""
    has_news: bool


def prefix_of(path: str) -> str:
    """Return what the paths of a file's series start with. Each Kafka partition counts its own offsets."""
    *folders, name = path.split("/")
    depth = len(without_dates(folders))
    while depth < len(folders) and KAFKA_PARTITION.fullmatch(folders[depth]):
        depth += 1
    prefix = "".join(f"{folder}/" for folder in folders[:depth])
    if depth < len(folders):
        return prefix
    if TRANSACTIONS.search(name):
        return prefix + name[: len("CDC_TXN")]
    named = _sink_name(name)
    return prefix + name[: len(named.stream) + 1] if named else prefix


def folder_of(prefix: str) -> str:
    return prefix[: prefix.rfind("/") + 1]


def pieces(files: Iterable[LandedFile]) -> Iterator[Piece]:
    """Cut a listing into pieces that are quick to compare with their tables' ledgers."""
    piece: Piece = {}
    count = 0
    for file in files:
        prefix = prefix_of(file.path)
        if count == FILES_PER_PIECE or (prefix not in piece and len(piece) == SERIES_PER_PIECE):
            yield piece
            piece, count = {}, 0
        piece.setdefault(prefix, []).append(file)
        count += 1
    if piece:
        yield piece


def look(landing: Landing, prefix: str, tip: Tip) -> Look | None:
    """Return what has become of a series since its tip, or None if nothing has."""
    tree = landing.tree
    # Before listing, so that a file which lands meanwhile still counts as a change.
    stamps = _folder_stamps(tree, prefix, tip.after)
    if stamps and _digest(stamps) == tip.signature:
        return None
    listed = islice(tree.files(prefix, prefix + tip.after), MAX_FILES_PER_LOOK)
    files = [file for file in listed if prefix_of(file.path) == prefix]
    writing = _being_written(landing, files)
    signature = _digest([*stamps, *writing] if stamps else [(file.path, file.stamp) for file in files])
    if signature == tip.signature:
        return None
    if writing:  # the tip stays, so that these are seen again when they are whole
        has_news = any(file.path not in writing and not FULL_LOAD.search(file.path) for file in files)
        return Look(Tip(tip.after, signature), files, has_news)
    after = advanced(prefix, tip.after, files)
    if not stamps:
        signature = _digest([(file.path, file.stamp) for file in files if file.path > prefix + after])
    elif _folders(prefix, after) != _folders(prefix, tip.after) or len(files) == MAX_FILES_PER_LOOK:
        signature = ""
    return Look(Tip(after, signature), files, True)


def noted(landing: Landing, prefix: str, tip: Tip | None, files: Sequence[LandedFile]) -> Tip:
    """Return the tip of a series of which a sweep has listed these files."""
    tip = tip or Tip()
    after = advanced(prefix, tip.after, files)
    if after == tip.after or _being_written(landing, files):
        return tip
    return Tip(after)


def advanced(prefix: str, after: str, files: Iterable[LandedFile]) -> str:
    """Return where new files begin after these."""
    names = [file.path.removeprefix(prefix) for file in files if _sorts_by_age(file.path)]
    if any(name[:1].isdigit() for name in (after, *names)):  # nor then does a name like `fix.csv`
        names, after = [name for name in names if name[:1].isdigit()], after if after[:1].isdigit() else ""
    newest = max(names, default="")
    dated, slash, name = newest.rpartition("/")
    if slash and _sink_name(name):  # Kafka's partitions may share it, so the whole folder stays in view
        newest = dated + slash
    return max(after, newest)


def _sorts_by_age(path: str) -> bool:
    """`LOAD…` sorts after every date, and an offset that is not padded can sort before a lower one."""
    named = _sink_name(base_name(path))
    return not FULL_LOAD.search(path) and (not named or named.is_padded)


def _sink_name(name: str) -> SinkName | None:
    """A CSV file that merely ends in two numbers belongs to its folder's series."""
    named = sink_name(name)
    return named if named and (named.is_padded or ".csv" not in name) else None


def _being_written(landing: Landing, files: Iterable[LandedFile]) -> list[str]:
    recent = [file for file in files if file.is_local and time.time() - file.modified < MAYBE_OPEN_SECONDS]
    whole = set(landing.settled(recent, wait=False))
    return [file.path for file in recent if file not in whole]


def _folder_stamps(tree: Tree, prefix: str, after: str) -> list[int]:
    """A local folder's own time tells whether a name was added to it. S3 has no such thing."""
    return [tree.changed_at(folder) for folder in _folders(prefix, after)] if isinstance(tree, LocalTree) else []


def _folders(prefix: str, after: str) -> list[str]:
    """Return the series' folder, and its newest year, month and day if it has such folders."""
    return list(accumulate((f"{name}/" for name in after.split("/")[:-1]), initial=folder_of(prefix)))


def _digest(parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:8]
