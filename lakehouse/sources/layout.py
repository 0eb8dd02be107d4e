"""What a reader is: a `Layout` describes some files, and turns them into records and the records into fields."""

from __future__ import annotations

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import quote

from lakehouse.config import Table
from lakehouse.config.table import MAX_COLUMNS
from lakehouse.config.types import widens
from lakehouse.errors import UnreadableFileError
from lakehouse.iceberg import sql
from lakehouse.sources.listing import LandedFile

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, DataFrameReader, SparkSession

OPS = {"I": "I", "U": "U", "D": "D", "INSERT": "I", "UPDATE": "U", "DELETE": "D"}
OP_NAMES = ("op", "operation")
MAX_ROW_BYTES = 16 * 2**20
# A fault that starts with this holds the whole file.
HOLD = "the file is held: "
TOO_LARGE = f"{HOLD}a row is over the limit of {MAX_ROW_BYTES // 2**20} MiB. Look for a quote that is never closed"


def is_op(value: object) -> bool:
    return str(value).strip().upper() in OPS


def simplified(name: str) -> str:
    """`Quantity Available` and `quantity_available` are one name."""
    return re.sub(r"[\W_]+", "", name.casefold())


def column_name(field: str) -> str:
    return re.sub(r"\W+", "_", field.strip().lower()).strip("_")


@dataclass(frozen=True)
class Shape:
    """What files are matched against: a table's declaration, and what its raw log has learnt since."""

    table: Table
    columns: Mapping[str, str]
    """Every source column of the raw log, with its type."""
    layouts: Sequence[Sequence[str]]
    """The orders in which files without names may give the table's columns, newest first."""
    log_only: frozenset[str] = frozenset()

    @property
    def table_columns(self) -> list[str]:
        return [name for name in self.columns if name not in self.log_only]

    @cached_property
    def _names(self) -> dict[str, str]:
        names = {name: name for name in self.columns} | self.table.renamed
        return {simplified(old): new for old, new in names.items()} | {old.lower(): new for old, new in names.items()}

    def extended(self, types: Mapping[str, str]) -> Shape:
        """This shape, with the new and the wider columns among those that a file brings."""
        changed = {n: kind for n, kind in types.items() if n not in self.columns or widens(self.columns[n], kind)}
        return replace(self, columns={**self.columns, **changed}) if changed else self

    def column_for(self, field: str) -> str | None:
        return self._names.get(field.strip().lower()) or self._names.get(simplified(field))

    def match(self, fields: Sequence[str], op_at: int | None = None) -> tuple[str | None, ...]:
        """The column for each named field: a known one, a new one, or None for the op and for blank names."""
        if len(fields) > MAX_COLUMNS:
            raise UnreadableFileError(f"it has {len(fields)} columns, and the limit is {MAX_COLUMNS}")
        columns = tuple(
            None if index == op_at else self.column_for(field) or column_name(field) or None
            for index, field in enumerate(fields)
        )
        if repeated := [name for name, count in Counter(filter(None, columns)).items() if count > 1]:
            raise UnreadableFileError(f"it names the column `{repeated[0]}` twice. Remove or rename one")
        always = [name for name in self.table.columns if all(name in layout for layout in self.layouts)]
        if missing := [name for name in always if name not in columns]:
            raise UnreadableFileError(
                f"it lacks the column `{missing[0]}`; its columns are {', '.join(fields[:30])}. Correct the file, "
                "or declare the change with `renamed` or `source.older_layouts`"
            )
        return columns

    def op_position(self, fields: Sequence[str], starts_with_ops: bool) -> int | None:
        """Which named field is the op. A table may have a column of that name too."""
        named = [index for index, field in enumerate(fields) if simplified(field) in OP_NAMES]
        if len(named) > 1 and simplified(fields[named[0]]) == simplified(fields[named[1]]):
            return named[0]
        unknown = [index for index in named if not self.column_for(fields[index])]
        if unknown:
            return unknown[0]
        return 0 if starts_with_ops and not self.column_for(fields[0]) else None


class Field(NamedTuple):
    sql: str
    type: str = "string"


class Fields(NamedTuple):
    """Records, and the SQL that finds each part of a change in them."""

    records: DataFrame
    columns: Mapping[str, Field]
    types: Mapping[str, str]
    """What the files say each column is, and otherwise `string`."""
    op: str
    """I, U, D or T once trimmed and in upper case, or a word of `OPS`."""
    fault: str = "NULL"
    position: str = "NULL"
    """The place in the source's log, as text that sorts."""
    committed_at: str = "NULL"
    unchanged: str = "NULL"
    """A JSON array of the columns that keep their previous value."""
    point_is_ambiguous: bool = False
    """Whether 1.234 might be a thousand and more."""


@dataclass(frozen=True)
class Layout(ABC):
    """Files with equal layouts are read together.

    A `careful` read copes with anything. The other kind is a single fast pass that may report a fault for any
    record that is not plain; the files are then read again, carefully.
    """

    @abstractmethod
    def records(self, spark: SparkSession, files: Sequence[LandedFile], careful: bool) -> DataFrame:
        """Rows with `_url`, `_line`, `_raw` (the text, for quarantine) and `_fault`."""

    @abstractmethod
    def fields(self, records: DataFrame, shape: Shape) -> Fields:
        """Take the records apart."""

    @property
    def is_plain(self) -> bool:
        """Whether the fast pass is worth trying."""
        return True


# Each file is one task, so the low bits of this id count the file's records.
RECORD_NUMBER = "(monotonically_increasing_id() & 8589934591) + 1"


def spark_url(file: LandedFile) -> str:
    return f"file://{file.url}" if file.is_local else file.url.replace("s3://", "s3a://", 1)


def load(reader: DataFrameReader, files: Sequence[LandedFile]) -> DataFrame:
    """Read exactly these files: a name is no pattern, and a folder such as `a=b` is no column."""
    exactly = {"__globPaths__": "false", "recursiveFileLookup": "true"}
    # Hadoop's usual local file system looks for a checksum file, and fails on a name with a colon.
    unchecked = {"fs.file.impl": "org.apache.hadoop.fs.RawLocalFileSystem", "fs.file.impl.disable.cache": "true"}
    urls = list(map(spark_url, files))
    if sql.is_remote(reader):  # Spark Connect expands patterns regardless
        urls = [re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", url) for url in urls]
    return reader.options(**exactly, **unchecked).load(urls)


def url_of_record(files: Sequence[LandedFile]) -> str:
    """SQL for a record's file, as in `url_key`. Spark escapes it, and decoding each row's is worth avoiding."""
    if all(quote(file.url, safe="/:") == file.url for file in files):
        return "_metadata.file_path"
    return f"url_decode(replace(_metadata.file_path, '+', {sql.text('%2B')}))"


def url_key(file: LandedFile) -> str:
    return f"file:{file.url}" if file.is_local else spark_url(file)
