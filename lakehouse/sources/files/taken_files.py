"""What the ledger says of the files that were taken. There may be millions, so their names stay in Arrow."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.formats.file_names import (
    COMMANDS_PREFIX,
    SCHEMA_PREFIX,
    SOURCE_PREFIX,
    STREAMS_PREFIX,
    TIMED_NAME,
    TOMBSTONES,
)
from lakehouse.replicate.state.ledgers import Entries, Ledger


def landed(ledger: Ledger) -> Entries:
    """Return the entries of the files that landed, had content and were read."""
    return _landed(ledger.taken)


def landed_among(ledger: Ledger, paths: Collection[str]) -> set[str]:
    """Return those of these files that landed, had content and were read."""
    return set(_landed(ledger.taken.of_files(paths)).paths())


def first_timed_name(ledger: Ledger) -> str | None:
    """Return the earliest name among the files that are named by their time."""
    paths = ledger.taken["file"]
    name: str | None = pc.min(_base_names(paths.filter(pc.match_substring_regex(paths, TIMED_NAME.pattern)))).as_py()
    return name


def named_or_written(ledger: Ledger, names: Collection[str], times: Collection[float]) -> Entries:
    """Return the entries whose file has one of these base names, or was last written at one of these times."""
    entries = ledger.taken
    is_named = pc.is_in(_base_names(entries["file"]), pa.array(list(names), pa.string()))
    return entries.where(pc.or_(is_named, pc.is_in(entries["modified"], pa.array(list(times), pa.float64()))))


def _landed(taken: Entries) -> Entries:
    files = taken.not_under(COMMANDS_PREFIX).not_under(STREAMS_PREFIX).not_under(SOURCE_PREFIX)
    is_unread = pc.or_(files["is_outdated"].fill_null(False), pc.starts_with(files["stamp"], "0:"))
    # A file counts if any of its entries was read. Few are unread, so only those are looked up.
    unread = files.where(is_unread)["file"].unique()
    read_later = files["file"].filter(pc.and_(pc.is_in(files["file"], unread), pc.invert(is_unread)))
    return files.where(pc.or_(pc.invert(is_unread), pc.is_in(files["file"], read_later.unique())))


def with_rows(ledger: Ledger, among: Collection[str] | None = None) -> Entries:
    """Return the landed files but for those of statements and tombstones, which only remove rows."""
    files = _landed(ledger.taken if among is None else ledger.taken.of_files(among)).not_under(SCHEMA_PREFIX)
    return files.where(pc.invert(pc.match_substring_regex(files["file"], TOMBSTONES.pattern)))


def _base_names(paths: pa.ChunkedArray) -> pa.ChunkedArray:
    led = pc.binary_join_element_wise("", paths, "/")  # so that each has two parts
    return pc.list_element(pc.split_pattern(led, "/", max_splits=1, reverse=True), 1)
