"""What a reader is told about a table: its columns, and how its files are written.

This and every module that reads a file run in Spark's tasks, so they import neither the configuration nor Spark.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import pyarrow as pa

from lakehouse.columns.column_names import column_name, column_names, signed_name, simplified
from lakehouse.columns.column_types import MAX_COLUMNS
from lakehouse.errors import UnreadableFileError

MAX_ROW_BYTES = 16 * 2**20
OP_NAMES = ("op", "operation")


@dataclass(frozen=True)
class Column:
    """A column's type, and what is known of how the source writes it."""

    type: pa.DataType
    stated: pa.DataType | None = None
    """A type that holds whatever the files' own schemas have said that it is. None if they have not."""
    encoding: str | None = None
    """How events without a schema write it: a time unit, `base64`, `base64-url-safe`, `hex` or `text`."""
    default: str | None = None
    """What rows from before the source had this column hold, as CSV would write it."""
    unknown_default: str | None = None
    """Why that is unknown, although the column has a default."""


@dataclass(frozen=True)
class Settings:
    """The settings of `source:` that say how to read a file, under the same names."""

    format: str = "dms"
    table: str | None = None
    timestamp_column: str | None = None
    extra_columns: tuple[str, ...] = ()
    columns_since: str | None = None
    header: bool | None = None
    trust_quotes_in: Sequence[str] = ()
    delimiter: str | None = None
    encoding: str | None = None
    null_value: str | None = None
    unchanged_value: str | None = None
    date_order: str | None = None
    decimal_mark: str | None = None
    time_unit: str | None = None
    decimals: str | None = None
    binary: str | None = None

    def trusts_quotes(self, path: str) -> bool:
        return path.rpartition("/")[2] in (name.rpartition("/")[2] for name in self.trust_quotes_in)


@dataclass(frozen=True)
class Shape:
    """A table's declaration, with what its files have shown since."""

    name: str
    columns: Mapping[str, Column]
    """Every source column of the raw log."""
    key: Sequence[str]
    """Empty for a table without one. An update is then a delete of its old row and an insert, on one line."""
    layouts: Sequence[Sequence[str]] = ()
    """The orders in which files without names may give the table's columns. The declared one comes first."""
    required: frozenset[str] = frozenset()
    """The columns that a file with a header or a Parquet schema must name."""
    log_only: frozenset[str] = frozenset()
    """The columns that the table does not show."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    settings: Settings = Settings()
    declared: frozenset[str] | None = None
    """For a database's table, the columns whose type the user has set. The others follow their values too."""
    confirmed: frozenset[str] = frozenset()
    """The columns whose encoding the user or the source's schema gives, which odd values do not put in doubt."""
    refuses_changes: bool = False
    """Whether a file that brings a new column, or another type, is held."""
    is_private: bool = False
    """Whether some values must never be stored. Faults and errors then quote none, and keep no raw text."""
    partitions: Sequence[str] = ()
    """The source's names of a partitioned table's partitions, under which shared files have its rows."""
    never_null: Mapping[str, bool] = field(default_factory=dict)
    """The NOT NULL text columns, each with whether it can be so large that an update leaves it out."""
    unsigned: frozenset[str] = frozenset()
    """MySQL's BIGINT UNSIGNED columns, whose upper half Debezium writes as negative numbers by default."""

    @property
    def types(self) -> dict[str, pa.DataType]:
        return {name: column.type for name, column in self.columns.items()}

    @property
    def table_columns(self) -> list[str]:
        return [name for name in self.columns if name not in self.log_only]

    @cached_property
    def _names(self) -> dict[str, str]:
        names = {**{name: name for name in self.columns}, **self.renamed}
        return {simplified(old): new for old, new in names.items()} | {old.lower(): new for old, new in names.items()}

    def column_for(self, field: str) -> str | None:
        """Return the known column that a file's field stands for."""
        names = self._names
        return names.get(field.strip().lower()) or names.get(signed_name(field)) or names.get(simplified(field))

    def columns_for(self, fields: Sequence[str]) -> dict[str, str]:
        """Return the column for each field of one row: a known one, a new one, or "" for a blank name.

        A field takes a column that is spelt otherwise only if no other field may mean it. Raises UnreadableFileError.
        """
        own, known = column_names(fields), {field: self.column_for(field) for field in fields}
        claims = Counter(known.values())
        columns = {}
        for name, column in known.items():
            if column and (claims[column] == 1 or name.strip().lower() in self._names):
                columns[name] = column
            elif self.is_private and own[name] != column_name(name) and own[name] not in self.columns:
                # A privacy setting that means this field has been applied to the other.
                raise UnreadableFileError(
                    "two of its columns differ only in a sign, and the table has private ones. "
                    "Add both to `columns` with the sign in words, as in `discount_percent`"
                )
            else:
                columns[name] = self.renamed.get(own[name], own[name])
        return columns

    def match(self, fields: Sequence[str], op_at: int | None = None) -> tuple[str | None, ...]:
        """Return the column for each named field: a known one, a new one, or None for the op and for blank names."""
        if len(fields) > MAX_COLUMNS + 1 + len(self.log_only):
            raise UnreadableFileError(f"it has {len(fields)} columns, and the limit is {MAX_COLUMNS}")
        named = self.columns_for([field for index, field in enumerate(fields) if index != op_at])
        columns = tuple(None if index == op_at else named[field] or None for index, field in enumerate(fields))
        if repeated := [name for name, count in Counter(filter(None, columns)).items() if count > 1]:
            # What seems to be a header may be a row, so a private file's names are not quoted.
            column = "a column" if self.is_private else f"the column `{repeated[0]}`"
            raise UnreadableFileError(f"it names {column} twice. Remove or rename one")
        if missing := [name for name in self.columns if name in self.required and name not in columns]:
            found = "" if self.is_private else f"; its columns are {', '.join(fields[:30])}"
            raise UnreadableFileError(
                f"it lacks the column `{missing[0]}`{found}. Correct the file, "
                "or declare the change with `renamed` or `source.older_layouts`"
            )
        return columns

    def op_position(self, fields: Sequence[str], starts_with_ops: bool) -> int | None:
        """Return which named field is the op. A table may have a column of that name too."""
        named = [index for index, field in enumerate(fields) if simplified(field) in OP_NAMES]
        if len(named) > 1 and simplified(fields[named[0]]) == simplified(fields[named[1]]):
            return named[0]
        unknown = [index for index in named if not self.column_for(fields[index])]
        if unknown:
            return unknown[0]
        return 0 if starts_with_ops and not self.column_for(fields[0]) else None
