"""What a table's schema is evolved from: its settings with the source's schema, or what a batch of files showed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lakehouse.config import Table
from lakehouse.model.definition import LoggedColumn, Place, SourceType

UNBOUNDED = "decimal(38,38)"
"""What stands for a number without bounds: no other has a greater scale."""


@dataclass(frozen=True)
class FileColumn:
    """What one file shows of one column."""

    types: Mapping[SourceType, tuple[Place, Place]]
    """Each that the file's own schema gives it, with an early and a late place where it was seen, the latest last."""
    is_required: bool
    longest: int
    source_name: str


@dataclass(frozen=True)
class FileSchema:
    """What one file shows of the table's columns."""

    place: Place
    order: str
    """By which its rows are known among those of its batch. Empty for a full load."""
    columns: Mapping[str, FileColumn]
    layouts: Sequence[tuple[str, ...]]
    """Each set of columns that its inserts and updates name, the latest last."""
    first: tuple[Place, tuple[str, ...]]
    """The place of its earliest change, and the set that it names."""
    has_events: bool
    """Whether its rows are events, which may leave out their nulls unless they have a schema."""
    has_snapshot_rows: bool
    has_upserts: bool
    has_zero_dates: bool
    is_mysql: bool

    def lacks(self, column: str) -> bool:
        """Whether any of its changes is without the column."""
        return any(column not in layout for layout in self.layouts)


@dataclass(frozen=True)
class Files:
    """What a batch of files showed."""

    schemas: Sequence[FileSchema]
    read_as: Mapping[str, LoggedColumn]
    """The type, encoding and default with which each column was read in the end."""
    is_reload: bool = False

    @property
    def in_order(self) -> list[FileSchema]:
        """Those that name their columns, the newest last."""
        return sorted((file for file in self.schemas if file.layouts), key=lambda file: file.place)


@dataclass(frozen=True)
class Evidence:
    """All that `evolve_schema` goes by, besides the last definition."""

    table: Table
    """Its settings, and its source's schema."""
    has_log_positions: bool
    """Whether its changes are the events of a database's log, which speak for the source by themselves."""
    next_batch: int = 1
    has_rows: bool = False
    """Whether the raw log or the table has any."""
    files: Files | None = None
    """If given, the definition follows these. If not, it follows `table`."""
