"""Look over the folder or bucket that DMS or a Kafka sink writes to, for `init`.

`discover` guesses all that a `tables:` entry declares. `survey` finds the little that a database's entry needs.
"""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, NamedTuple, TypeVar

from lakehouse.columns.column_names import column_name
from lakehouse.config import Config, Source
from lakehouse.errors import UnreadableFileError
from lakehouse.formats.debezium.events import key_columns
from lakehouse.formats.dms import cdc_txn, csv_layout
from lakehouse.formats.dms.csv_layout import SHARED_FIELDS
from lakehouse.formats.file_names import FULL_LOAD, TRANSACTIONS, file_order
from lakehouse.sources.files.discovery import contents, guessing, places, sampling
from lakehouse.sources.files.discovery.guessing import Guess
from lakehouse.sources.files.listing import LandedFile, Landing
from lakehouse.sources.schemas.source_tables import SourceTable, find_table, root_of

logger = logging.getLogger(__name__)
SAMPLED_FILES = 20
T = TypeVar("T")

# What DMS's columns are called where the files have no header.
TIMESTAMP_COLUMN, SEQUENCE_COLUMN = "dms_timestamp", "ar_h_change_seq"


class FoundTable(NamedTuple):
    """A table that `discover` has found."""

    name: str
    path: str
    guess: Guess
    source_table: str
    transactions_path: str | None
    load_parts: Sequence[str] = ()
    """Subfolders that only their rows show to be the parts of one parallel load."""


@dataclass
class Surveyed:
    """What `survey` has found of one table of a database."""

    source_name: str
    key: list[str] | None = None
    """None if it is not known, and empty if the source's table has none."""
    key_source: str = ""
    likely_key: list[str] = field(default_factory=list)
    has_column_names: bool = True
    timestamp_column: str | None = None
    extra_columns: dict[str, str] = field(default_factory=dict)
    sequence_by: str | None = None
    previous_key: list[str] = field(default_factory=list)


def discover(config: Config, path: str) -> list[FoundTable]:
    """Return the tables under a path, each with a guess at its columns and key."""
    # The format is not known yet. This one makes the listing set a sink's key files aside.
    source = Source.model_validate({"path": path, "format": "debezium"})
    landing = Landing(config, source)
    files = sorted(landing.files, key=lambda file: file_order(file.path))
    shared = next((_folder(file) for file in files if TRANSACTIONS.search(file.path)), None)
    groups = _by_table([file for file in files if file.size and not TRANSACTIONS.search(file.path)])
    guesses = {}
    for folder, group in sorted(groups.items()):
        logger.info("Sampling %s", _joined(source.path, folder))
        if guess := guess_table(landing, group):
            guesses[folder] = guess
    load_parts = _join_parallel_loads(landing, groups, guesses)

    tables = []
    for folder, guess in sorted(guesses.items()):
        table_path = _joined(source.path, folder)
        transactions = None if shared is None or guess.is_debezium else _joined(source.path, shared)
        source_table = _source_table(table_path, guess)
        tables.append(FoundTable("", table_path, guess, source_table, transactions, load_parts.get(folder, ())))
    tables = list(_named(tables))
    for table in tables:
        for column in table.guess.unknown_scales:
            logger.warning("%s.%s is a decimal whose scale the events do not give. Check it.", table.name, column)
    return tables


def survey(landing: Landing, schema: Mapping[str, SourceTable]) -> list[Surveyed]:
    """Return the tables that have files, or rows in the oldest and newest of the files that all tables share."""
    files = sorted((file for file in landing.files if file.size), key=lambda file: file_order(file.path))
    with_rows = set(files)
    own = {name: [f for f in its if f in with_rows] for name, (_, its) in guess_files(landing, schema).items()}
    own = {name: its for name, its in own.items() if its}
    shared = _shared_samples(landing, [file for file in files if TRANSACTIONS.search(file.path)])

    tables = []
    for name in sorted({*own, *shared}):
        guesses = [guess_table(landing, own[name])] if name in own else []
        if name in shared:
            guesses.append(guessing.guess_from_rows(shared[name]))
        tables.append(_surveyed(name, [guess for guess in guesses if guess], find_table(schema, name)))
    return tables


def guess_files(landing: Landing, schema: Mapping[str, SourceTable]) -> dict[str, tuple[str, list[LandedFile]]]:
    """Return each table's format and files, as far as their paths and first events tell.

    That is enough to pick samples. A sync's `Grouping` must miss no row, so it reads on, and needs a warehouse.
    """
    files = sorted((file for file in landing.listed if file.size), key=lambda file: file_order(file.path))
    by_place = places.by_place(files, lambda name: find_table(schema, name) is not None)
    tables: dict[str, tuple[str, list[LandedFile]]] = {}
    for place, own in sorted(by_place.items()):
        name = place.source_name
        if place.format == "debezium" and not find_table(schema, name):
            event = contents.first_event(landing, own)
            named = event.origin.name() if event else None
            name = named if named and places.stands_for(place, own[0].path, named) else name
        if (described := find_table(schema, name)) and described.partition_of:
            name = root_of(schema, described).full_name
        if name:
            tables.setdefault(name, (place.format, []))[1].extend(own)
    return tables


def guess_table(landing: Landing, files: Sequence[LandedFile]) -> Guess | None:
    """Return what the oldest and the newest of a table's files show, or None if they have no rows."""
    chosen = _first_and_last(files)

    def sample(file: LandedFile, stream: IO[bytes]) -> sampling.EventSample | sampling.FileSample:
        if sampling.has_events(file.path, stream):
            return sampling.sample_events(file.path, stream, is_last=file == chosen[-1])
        return sampling.sample_rows(file.path, stream)

    samples = list(_read_each(landing, chosen, sample))
    if of_events := [found for found in samples if isinstance(found, sampling.EventSample) and found.events]:
        key_files = [key_file for file in reversed(chosen) if (key_file := landing.key_file(file))]
        keys = _read_each(landing, key_files, lambda file, stream: key_columns(stream, file.path))
        # A file of nothing but truncates has no keys either.
        return guessing.guess_from_events(of_events, max(keys, key=bool, default=None))
    of_rows = [found for found in samples if isinstance(found, sampling.FileSample) and found.rows and found.rows[0]]
    return guessing.guess_from_rows(of_rows) if of_rows else None


def _by_table(files: Sequence[LandedFile]) -> dict[str, list[LandedFile]]:
    """Return the files by their table's folder, as far as paths tell."""
    located = places.locate_all([file.path for file in files], lambda name: False)
    groups: dict[str, list[LandedFile]] = {}
    for file in files:
        place = located.get(file.path)
        # Without a place its content decides: a table's topic may have been routed to any name, or be the path itself.
        folder = place.folder if place else places.topic_folder(file.path) or _folder(file)
        groups.setdefault(folder, []).append(file)
    if "" in groups and _is_one_parallel_load(groups):
        return {"": list(files)}
    # Stray files above the tables' folders would make a table that contains the others.
    above = {"/".join(folder.split("/")[:end]) for folder in groups if folder for end in range(folder.count("/") + 1)}
    return {folder: group for folder, group in groups.items() if folder not in above}


def _is_one_parallel_load(groups: dict[str, list[LandedFile]]) -> bool:
    """Whether the path is itself a table's folder, with its load in subfolders."""
    below = [file for folder, group in groups.items() if folder for file in group]
    has_changes = any(places.DMS_CHANGES.search(file.path) for file in groups[""])
    return has_changes and all(FULL_LOAD.search(file.path) for file in below)


def _join_parallel_loads(
    landing: Landing, groups: dict[str, list[LandedFile]], guesses: dict[str, Guess]
) -> dict[str, list[str]]:
    """Make one guess of the folders under a `schema/table` that hold loads with the same columns and other keys.

    Returns the subfolders of each table that was joined so.
    """
    children: dict[str, list[str]] = {}
    for folder in guesses:
        children.setdefault(folder.rpartition("/")[0], []).append(folder)
    joined = {}
    for parent, folders in children.items():
        files = [file for folder in folders for file in groups[folder]]
        if "/" not in parent or len(folders) < 2 or not all(FULL_LOAD.search(file.path) for file in files):
            continue
        first = guesses[folders[0]]
        if any(list(guesses[folder].columns) != list(first.columns) for folder in folders):
            continue
        whole = guess_table(landing, files)
        if whole and all(guesses[folder].key == whole.key for folder in folders):
            for folder in folders:
                del guesses[folder]
            guesses[parent] = whole
            joined[parent] = [folder.rpartition("/")[2] for folder in folders]
    return joined


def _first_and_last(files: Sequence[LandedFile]) -> Sequence[LandedFile]:
    half = SAMPLED_FILES // 2
    return files if len(files) <= SAMPLED_FILES else [*files[:half], *files[-half:]]


def _read_each(
    landing: Landing, files: Sequence[LandedFile], read: Callable[[LandedFile, IO[bytes]], T]
) -> Iterator[T]:
    """Yield what `read` makes of each file that it can read."""
    for file in files:
        try:
            with landing.open(file) as stream:
                yield read(file, stream)
        except UnreadableFileError as error:
            logger.warning("Passing over %s: %s.", file.url, error)


def _source_table(path: str, guess: Guess) -> str:
    """Return `schema.table`, from the last two folders or from a topic's name."""
    folders = path.split("/")
    is_topic = guess.is_debezium and "." in folders[-1]
    return ".".join((folders[-1].split(".") if is_topic else folders)[-2:])


def _named(tables: Sequence[FoundTable]) -> Iterator[FoundTable]:
    """Yield the tables under their own names, with the schema and then a number where those would clash."""
    short_names = [_table_name(table.source_table.rpartition(".")[2]) for table in tables]
    uses: Counter[str] = Counter()
    for table, short_name in zip(tables, short_names, strict=True):
        name = short_name if short_names.count(short_name) == 1 else _table_name(table.source_table)
        uses[name] += 1
        yield table._replace(name=name if uses[name] == 1 else f"{name}_{uses[name]}")


def _table_name(source_name: str) -> str:
    name = re.sub(r"[^a-z0-9_]", "_", column_name(source_name))
    return name if name[:1].isalpha() else f"t_{name}"


def _folder(file: LandedFile) -> str:
    return "/".join(places.without_dates(file.path.split("/")[:-1]))


def _joined(root: str, folder: str) -> str:
    return f"{root}/{folder}".rstrip("/")


def _shared_samples(landing: Landing, files: Sequence[LandedFile]) -> dict[str, list[sampling.FileSample]]:
    """Return each table's first rows in some of the shared files, without the table's name."""
    samples: dict[str, list[sampling.FileSample]] = {}
    for file in _first_and_last(files):
        seen = set()
        try:
            with landing.open(file) as stream:
                for piece in cdc_txn.split(stream):
                    if piece.has_changes and piece.table not in seen:
                        seen.add(piece.table)
                        if sample := _shared_sample(piece):
                            samples.setdefault(piece.table, []).append(sample)
        except UnreadableFileError as error:
            logger.warning("Passing over %s: %s.", file.url, error)
    return samples


def _shared_sample(piece: cdc_txn.Piece) -> sampling.FileSample | None:
    rows = cdc_txn.first_rows(piece.records, piece.dialect, csv_layout.SAMPLE_ROWS)
    width = csv_layout.usual_width(rows)
    usual = [row.cells for row in rows if len(row.cells) == width]
    values = [[cell or None for cell in cells[SHARED_FIELDS:]] for cells in usual]
    ops = [cells[0].strip().upper()[:1] for cells in usual]
    return sampling.FileSample(False, None, values, ops) if width > SHARED_FIELDS else None


def _surveyed(name: str, guesses: Sequence[Guess], described: SourceTable | None) -> Surveyed:
    table = Surveyed(name)
    if described:
        table.key, table.key_source = [column_name(column) for column in described.key], "the schema"
    elif guesses and guesses[0].is_key_stated:
        table.key, table.key_source = guesses[0].key, "the sink's key files"
    elif guesses:
        table.has_column_names = guesses[0].is_named
        table.likely_key = guesses[0].key if table.has_column_names else []
    for guess in guesses:
        if not guess.is_debezium:
            _add_dms_columns(table, guess, described)
    return table


def _add_dms_columns(table: Surveyed, guess: Guess, described: SourceTable | None) -> None:
    """Note the columns that the files have beside the source's own."""
    own = [column_name(column.name) for column in described.columns if not column.is_generated] if described else []
    if guess.is_named:
        timestamp = guess.timestamp_column if guess.timestamp_column not in own else None
        extra = {name: kind for name, kind in guess.extra_columns.items() if name not in own}
        sequence = guess.sequence_by if guess.sequence_by in extra else None
    else:
        # A table's own first column may be a time too. Then the others are too few without it.
        timestamp = TIMESTAMP_COLUMN if guess.timestamp_column and len(guess.columns) >= len(own) else None
        extra = (
            {SEQUENCE_COLUMN: guess.extra_columns[guess.sequence_by]}
            if guess.sequence_by in guess.extra_columns
            else {}
        )
        sequence = SEQUENCE_COLUMN if extra else None
    table.timestamp_column = table.timestamp_column or timestamp
    table.extra_columns |= extra
    table.sequence_by = sequence or table.sequence_by or timestamp
    if table.key and all(f"bi_{column}" in extra for column in table.key):
        table.previous_key = [f"bi_{column}" for column in table.key]
