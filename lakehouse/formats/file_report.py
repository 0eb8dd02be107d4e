"""What a reader gives back: batches of changes, and a report on the file."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from lakehouse.columns import column_types
from lakehouse.columns.log_columns import CHANGE_FIELDS, FAULT_FIELDS
from lakehouse.formats.deliveries import Delivery
from lakehouse.formats.shape import Shape


def batch_schema(shape: Shape) -> pa.Schema:
    """Return the schema of every batch that a reader yields for this shape."""
    types = {name: column_types.stored(kind) for name, kind in shape.types.items()}
    return pa.schema(types | CHANGE_FIELDS | FAULT_FIELDS)


class Clue(NamedTuple):
    """What one value shows of its column's encoding."""

    possible: tuple[str, ...]
    """The encodings that can read it at all."""
    likely: tuple[str, ...]
    """Those that give an everyday value."""
    is_plain: bool = False
    """Whether any other reading would be a surprise."""


class Digits(NamedTuple):
    """The most digits that a column's numbers have before and after the point."""

    whole: int
    scale: int
    allowed_scale: int
    """The most after the point that the source allows."""


class Default(NamedTuple):
    """A column's default in the source."""

    text: str
    """As CSV would write it."""
    is_nullable: bool
    may_be_computed: bool = False
    """Whether it may stand for a function, because no row has been seen to hold it."""


class Moment(NamedTuple):
    """A place in the source's log, with its time in microseconds since 1970."""

    time: int | None = None
    position: str | None = None

    def follows(self, other: "Moment") -> bool:
        """Whether neither its time nor its position is earlier. A blank position says nothing."""
        is_behind = bool((self.position or "").strip("0")) and (self.position or "") < (other.position or "")
        return self.time is not None and self.time >= (other.time or 0) and not is_behind


class Unlogged(NamedTuple):
    """A sign that the table's rows changed in a way that no event gives."""

    reason: str
    text: str
    at: Moment


StatedType = tuple[pa.DataType, tuple[str, ...] | None, str | None]
"""A type, with its labels and its encoding."""


@dataclass
class ColumnStats:
    """What one file shows of one column, whether the shape has it or not."""

    stated: list[pa.DataType] = field(default_factory=list)
    """Each type that the file's own schema gives it, in order of appearance."""
    stated_at: dict[StatedType, tuple[str, str]] = field(default_factory=dict)
    """For events, an early and a late place of each, like `latest_at`. One that comes again has its older type."""
    evident: pa.DataType | None = None
    """Where no schema says, the type that its JSON values have: int, bigint, boolean, or string for any other."""
    digits: Digits | None = None
    """In place of a stated type, for numbers that the source bounds at over 38 digits or not at all."""
    encoding: str | None = None
    """How the file's own schema says that it is written."""
    clues: Counter[Clue] = field(default_factory=Counter)
    """What its values show of that, where no schema says."""
    default: Default | None = None
    is_required: bool = False
    """Whether the file's own schema says, in the last change that has the column, that it cannot be null."""
    longest: int = 0
    """The bytes of its largest text or binary value in a file of DMS, if that is large enough to have been cut."""
    labels: tuple[str, ...] | None = None
    """Those of an enum or a set, in the last change that has the column."""


@dataclass
class FileReport:
    """Filled in as the file is read."""

    path: str
    is_load: bool = False
    delivery: Delivery = field(default_factory=Delivery)
    rows: int = 0
    bad_rows: int = 0
    first_fault: str | None = None
    """As `Line 7: …`."""
    held_because: str | None = None
    """With this set, none of the file's rows count."""
    columns: dict[str, ColumnStats] = field(default_factory=dict)
    """Each column that the file names."""
    source_names: dict[str | None, str] = field(default_factory=dict)
    """How it spells each of them."""
    layouts: list[tuple[str, ...]] = field(default_factory=list)
    """Each set of columns that its inserts and updates name, the latest last. Empty for documents, which vary."""
    latest_at: str = ""
    """The commit time and position of a change with the last of those, as text that sorts, if changes have them."""
    first: tuple[str, tuple[str, ...]] | None = None
    """The same of its earliest change, with that one's columns."""
    is_mysql: bool = False
    snapshot_rows: int = 0
    """Those of a whole snapshot, and not of an incremental one."""
    has_documents: bool = False
    """Whether its rows are MongoDB's, whose values are written as what they are."""
    has_upserts: bool = False
    """Whether some changes do not say if they insert or update."""
    adjusted: Counter[str] = field(default_factory=Counter)
    """Values that no Iceberg type holds as they are, by what was done: `cut`, `infinite` or `zero_date`."""
    snapshot_at: Moment = field(default_factory=Moment)
    """That of its last row of a whole snapshot, or of a statement that empties the table."""
    unlogged: list[Unlogged] = field(default_factory=list)

    @property
    def place(self) -> tuple[bool, str, str]:
        """A key that sorts the reports of one table: loads first, and then in the order of their delivery."""
        return not self.is_load, self.delivery.order, self.path
