"""A table, with its `source:` and its other sections: one entry of `tables:`, or one that was found in a database."""

import codecs
import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    ValidationInfo,
    field_validator,
    model_validator,
)

from lakehouse.columns import column_types
from lakehouse.config.base import Location, Mistake, Placement, Section, Text, misspelling_of, require_among
from lakehouse.config.table_id import TableId

if TYPE_CHECKING:
    from lakehouse.config.database import Database

ColumnType = Annotated[str, AfterValidator(lambda spelling: column_types.spell(column_types.parse(spelling)))]
TimeUnit = Literal["milliseconds", "microseconds", "nanoseconds"]
ByteEncoding = Literal["base64", "base64-url-safe", "hex"]
ICEBERG_COLUMNS = ("_deleted", "_file", "_partition", "_pos", "_row_id", "_spec_id")
TIME_TYPES = ("date", "timestamp", "timestamptz")
# YAML reads a bare `null` as nothing.
Mask = Annotated[Literal["hash", "null"], BeforeValidator(lambda mask: mask or "null")]


class Source(Section):
    path: Location
    """A folder or s3://bucket/prefix, searched recursively."""
    format: Literal["dms", "debezium"] = "dms"
    timestamp_column: str | None = None
    """The commit time that DMS writes between the op and the table's columns."""
    extra_columns: dict[str, ColumnType] = Field(default_factory=dict)
    """Columns that follow the table's, or are absent. Only the raw log keeps them."""
    previous_key: list[str] = Field(default_factory=list)
    """The extra columns that hold the key's before-image."""
    table: str | None = None
    """`table` or `schema.table`: whose rows to take from files that several tables share."""
    transactions_path: Location | None = None
    """Where DMS writes CDC_TXN files under PreserveTransactions."""
    older_layouts: list[list[str]] = Field(default_factory=list)
    """Column orders of files from before the first sync."""
    columns_since: str | None = None
    """The name of the first file that has the declared columns, where a file's width does not tell."""
    full_loads: list[str] | None = None
    """Patterns such as `*_full.csv` for the files that are full loads. By default, DMS's LOAD files."""
    on_reload: Literal["ask", "replace"] = "ask"
    """What to do when the source was truncated, reloaded or snapshotted again."""
    reload_quiet_seconds: float = Field(default=900, ge=0)
    """How long no more of a load or snapshot must land before it counts as whole, where its files do not tell."""
    expire_days: float | None = Field(default=None, gt=0)
    """The age at which you remove landed files, so that their going is not taken for a truncate."""
    header: bool | None = None
    """Whether CSV files name their columns, where a line could be either a header or a row."""
    trust_quotes_in: list[str] = Field(default_factory=list)
    """The names of files in which a quoted value truly has a line that starts like a change."""
    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    encoding: str | None = None
    """That of text files without a byte-order mark, if it is not UTF-8."""
    null_value: Text | None = None
    """The text that stands for null in CSV. By default, an empty field."""
    unchanged_value: Text | None = None
    """The text that stands for a value which an update left out: Debezium's placeholder, or DMS's CsvNoSupValue."""
    date_order: Literal["dmy", "mdy"] | None = None
    """How to read 03/04/2022."""
    decimal_mark: Literal[".", ","] | None = None
    """How to read 1,234."""
    time_unit: TimeUnit | None = None
    """The unit of Debezium's numeric times without a schema, in columns whose values leave doubt."""
    decimals: Literal["base64", "text"] | None = None
    """How Debezium's decimals are written in events without a schema."""
    binary: ByteEncoding | None = None
    """How Debezium's bytes are written in events without a schema."""
    encodings: dict[str, Literal[TimeUnit, ByteEncoding, "text"]] = Field(default_factory=dict)
    """Column name: its time unit, or how its bytes or decimals are written, in events without a schema."""
    settle_seconds: float = Field(default=1, ge=0)
    """How long a local file must be left alone before it is taken."""

    @field_validator("delimiter")
    @classmethod
    def _free_character(cls, delimiter: str | None) -> str | None:
        if delimiter in ('"', "\r", "\n", "\0"):
            raise ValueError("a quote, a line break or a zero byte cannot be the delimiter.")
        return delimiter

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            # The wrapper refuses a codec that gives no text, such as hex.
            return codecs.lookup(io.TextIOWrapper(io.BytesIO(), encoding).encoding).name if encoding else None
        except LookupError:
            raise ValueError(f"`{encoding}` is not an encoding. Try utf-8, windows-1252 or shift_jis.") from None


class Partition(NamedTuple):
    """One entry of `partition_by`."""

    column: str
    transform: str = "identity"
    width: int | None = None


def _parse_partition(spelling: str) -> Partition:
    if sized := re.fullmatch(r"(?i)\s*(bucket|truncate)\(\s*([1-9]\d*)\s*,\s*(.+?)\s*\)\s*", spelling):
        return Partition(sized[3], sized[1].lower(), int(sized[2]))
    if timed := re.fullmatch(r"(?i)\s*(year|month|day|hour)s?\(\s*(.+?)\s*\)\s*", spelling):
        return Partition(timed[2], timed[1].lower())
    return Partition(spelling)


class Audit(Section):
    rules: dict[str, str] = Field(default_factory=dict)
    """Named SQL predicates that no row written by a batch may make false."""
    max_delete_share: float | None = Field(default=None, ge=0, le=1)
    """The greatest share of the table's rows that one batch may delete."""


class ForeignKey(Section):
    columns: list[str] = Field(min_length=1)
    parent: str
    """The table that they point at."""
    parent_columns: list[str] = Field(default_factory=list)
    """By default its key."""


class Upkeep(Section):
    optimizer: Literal["lakehouse", "glue"] = "lakehouse"
    """Who compacts the table's files."""
    date_column: str | None = None
    """The column that scopes daily compaction. By default `sequence_by`, if that is a date or timestamp."""
    max_new_files: int | None = Field(default=None, ge=1)
    """How many data files, or delete files, may pile up before a rewrite. By default it follows the table's size."""
    max_deleted_share: float = Field(default=0.1, gt=0, le=1)
    """The share of deleted rows at which files are rewritten."""
    budget_seconds: float = Field(default=10, ge=0)
    """How long a sync waits for upkeep, and may go on starting it. The rest waits for the next."""
    snapshot_days: float = Field(default=7, ge=0)
    """How far back time travel reaches."""
    max_snapshots: int = Field(default=300, ge=10)
    """How many snapshots may be kept, tags aside. Beyond that the older ones are thinned out."""
    orphan_days: float = Field(default=3, gt=1)
    """The age at which a file that no snapshot refers to is removed."""
    raw_log_days: int | None = Field(default=None, ge=1)
    """The age at which superseded changes leave the raw log. By default, never."""


@dataclass(frozen=True)
class Cascade:
    """A foreign key through which MySQL deletes or changes rows, and logs nothing of it."""

    columns: tuple[str, ...]
    parent: str
    """Its name here. It need not be replicated."""
    parent_columns: tuple[str, ...]
    on: tuple[str, ...]
    """`delete`, `update` or both."""


@dataclass(frozen=True)
class SourceSchema:
    """What a database's `schema` says of a table, by the columns' names here. Without one, all of it is empty."""

    types: dict[str, str] = field(default_factory=dict)
    """The columns as the source's schema gives them, which may be older or newer than the files."""
    encodings: dict[str, str] = field(default_factory=dict)
    defaults: dict[str, str] = field(default_factory=dict)
    """The constant ones of the NOT NULL columns."""
    all_defaults: dict[str, str | None] = field(default_factory=dict)
    """Every column that has a default. None stands for one that is no constant, such as `now()`."""
    not_null: tuple[str, ...] = ()
    json_columns: tuple[str, ...] = ()
    generated: tuple[str, ...] = ()
    definitions: dict[str, str] = field(default_factory=dict)
    """Each column's type in the source, as in `decimal(10,2)` or `enum('s','l')`."""
    source_names: dict[str, str] = field(default_factory=dict)
    """Each column's name as the source spells it."""
    labels: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """Those of each enum or set, in order."""
    cascades: tuple[Cascade, ...] = ()
    cascades_to: tuple[str, ...] = ()
    """The names here of the tables whose `cascades` point at this one. They need not be replicated."""
    partitions: tuple[str, ...] = ()
    """The source's names of a partitioned table's partitions, at every level."""


class TableSettings(Placement):
    """What can be said of any table, whether it is declared or found."""

    source: Source
    key: list[str] = Field(default_factory=list)
    columns: dict[str, ColumnType] = Field(default_factory=dict, max_length=column_types.MAX_COLUMNS)
    sequence_by: str | None = None
    """The column that orders one key's changes."""
    partition_by: list[str] | None = None
    keep_when_null: list[str] = Field(default_factory=list)
    """Columns in which an update's null means "unchanged"."""
    renamed: dict[str, str] = Field(default_factory=dict)
    """Old column name: new column name."""
    schema_changes: Literal["apply", "refuse"] = "apply"
    """What to do when a file brings a new or a wider column."""
    write_mode: Literal["merge-on-read", "copy-on-write"] = "merge-on-read"
    isolation: Literal["serializable", "snapshot"] = "serializable"
    history: bool = False
    """Keep type 2 history in `<table>_history`."""
    audit: Audit | None = None
    """Merge on a branch, and publish only what passes."""
    upkeep: Upkeep = Field(default_factory=Upkeep)
    freshness_minutes: int = Field(default=1440, ge=1)
    """Dagster marks the table and its reports stale after this long without a sync."""
    properties: dict[str, Text] = Field(default_factory=dict)
    """Iceberg table properties."""
    description: str | None = None
    exclude_columns: list[str] = Field(default_factory=list)
    """Columns that are never stored."""
    mask: dict[str, Mask] = Field(default_factory=dict)
    """Column name: what is stored in place of its values."""
    mask_key: str | None = None
    """The secret for `mask: hash`, as ${env:NAME}."""
    where: str | None = None
    """A SQL filter. Of any other row, only the key is stored."""
    foreign_keys: list[ForeignKey] = Field(default_factory=list)
    """What `erase --cascade` follows, beside those of a database's schema."""
    soft_delete: str | None = None
    """The name of a column that marks deleted rows, which then stay."""
    synced_at: str | None = None
    """The name of a column that says when each row's last change was taken."""


class Table(TableSettings):
    key: list[str]
    """Empty for a table without one."""
    columns: dict[str, ColumnType] = Field(max_length=column_types.MAX_COLUMNS)
    """Spark SQL types, in the files' order."""

    _id: TableId = PrivateAttr()
    _declares_all_columns: bool = PrivateAttr(True)
    _folder: str = PrivateAttr("")
    _knows_key: bool = PrivateAttr(True)
    _source_schema: SourceSchema = PrivateAttr(SourceSchema())

    @classmethod
    def found(
        cls,
        table_id: TableId,
        settings: dict[str, Any],
        root: Path,
        folder: str = "",
        knows_key: bool = True,
        source_schema: SourceSchema | None = None,
    ) -> Self:
        """Return a table that was found in a database. Raises ValidationError if its settings do not fit together."""
        table = cls.model_validate(settings, context={"root": root, "declares_all_columns": False})
        table._id, table._folder, table._knows_key = table_id, folder, knows_key
        table._source_schema = source_schema or SourceSchema()
        return table

    @property
    def id(self) -> TableId:
        return self._id

    @property
    def database(self) -> "Database":
        return self._id.database

    @property
    def declares_all_columns(self) -> bool:
        """Whether `columns` is the whole table, so that the files must have each. If not, it gives some types."""
        return self._declares_all_columns

    @property
    def folder(self) -> str:
        """Where its files lie, below its database's `path`."""
        return self._folder

    @property
    def knows_key(self) -> bool:
        """Without this, the table is logged but not published."""
        return self._knows_key

    @property
    def source_schema(self) -> SourceSchema:
        return self._source_schema

    @property
    def name(self) -> str:
        """Its name in commands and SQL. That of a database's table starts with its namespace."""
        return self._id.name

    @property
    def raw_log(self) -> str:
        return self._id.raw_log

    @property
    def quarantine(self) -> str:
        return self._id.quarantine

    @property
    def history_table(self) -> str:
        return self._id.history_table

    @property
    def upkeep_step(self) -> str:
        return self._id.upkeep_step

    @property
    def iceberg_tables(self) -> list[str]:
        history = [self.history_table] if self.history else []
        return [self.name, self.raw_log, self.quarantine, *history]

    @property
    def log_only_columns(self) -> dict[str, str]:
        committed = {self.source.timestamp_column: "timestamp"} if self.source.timestamp_column else {}
        return {
            name: kind for name, kind in (committed | self.source.extra_columns).items() if name not in self.columns
        }

    @property
    def known_columns(self) -> dict[str, str]:
        """The columns that are known before any file is read."""
        return self.source_schema.types | self.columns

    @property
    def partitions(self) -> list[Partition]:
        return [_parse_partition(spelling) for spelling in self.partition_by or []]

    @property
    def date_column(self) -> str | None:
        timed = self.known_columns.get(self.sequence_by or "") in TIME_TYPES
        return self.upkeep.date_column or (self.sequence_by if timed else None)

    @model_validator(mode="after")
    def _check_column_names(self) -> Self:
        seen: set[str] = set()
        for name in [*self.columns, *self.source.extra_columns]:
            place = ("columns", name) if name in self.columns else ("source", "extra_columns", name)
            if not name.strip() or name.lower().startswith("_cdc_"):
                raise Mistake("a column name cannot be blank or start with `_cdc_`. Rename it.", *place)
            if name.lower() in seen:
                raise Mistake(f"`{name}` is declared twice; letter case does not tell columns apart.", *place)
            seen.add(name.lower())
        return self

    @model_validator(mode="after")
    def _check_references(self, info: ValidationInfo) -> Self:
        self._declares_all_columns = (info.context or {}).get("declares_all_columns", True)
        if not self.declares_all_columns:  # its files may bring any column
            return self
        logged = self.columns | self.log_only_columns
        partitioned = [partition.column for partition in self.partitions]
        for setting, names in (
            ("key", self.key),
            ("keep_when_null", self.keep_when_null),
            ("partition_by", partitioned),
        ):
            for index, name in enumerate(names):
                require_among(name, self.columns, "one of the table's columns", setting, index)
        for index, foreign_key in enumerate(self.foreign_keys):
            for name in foreign_key.columns:
                require_among(name, self.columns, "one of the table's columns", "foreign_keys", index)
        for old, new in self.renamed.items():
            require_among(new, logged, "one of the table's columns", "renamed", old)
            if old in logged:
                raise Mistake(f"`{old}` was renamed, so no column can have that name.", "renamed", old)
        private = {name.lower() for name in (*self.exclude_columns, *self.mask)}
        known = {name.lower() for name in (*logged, *self.renamed)}
        for name in sorted(private - known):
            if meant := misspelling_of(name, known - private):
                raise Mistake(
                    f"there is no column `{name}`, so `{meant}` would be stored as it is. Correct the name. "
                    "If it is another column, add it to `columns`.",
                    "mask" if name in map(str.lower, self.mask) else "exclude_columns",
                )
        if self.sequence_by:
            require_among(self.sequence_by, logged, "a column or an extra column", "sequence_by")
        for index, name in enumerate(self.source.previous_key):
            require_among(name, self.source.extra_columns, "an extra column", "source", "previous_key", index)
        if self.source.previous_key and len(self.source.previous_key) != len(self.key):
            raise Mistake("name one before-image column for each key column, in order.", "source", "previous_key")
        if self.upkeep.date_column:
            timed = [name for name, kind in self.columns.items() if kind in TIME_TYPES]
            require_among(self.upkeep.date_column, timed, "a date or timestamp column", "upkeep", "date_column")
        return self

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        if set(self.keep_when_null) & {*self.key, self.sequence_by}:
            raise Mistake("the key and the sequence cannot be left unchanged. Remove them here.", "keep_when_null")
        if private := {*self.exclude_columns, *self.mask} & {self.sequence_by, *self.source.previous_key}:
            raise Mistake(f"`{min(private)}` orders or moves the rows, so it must be stored as it is.", "source")
        if lost := [name for name in self.key if name in self.exclude_columns or self.mask.get(name) == "null"]:
            raise Mistake(f"`{lost[0]}` is part of the key, so it can only be masked with `hash`.", "key")
        if "hash" in self.mask.values() and not self.mask_key:
            raise Mistake("a hash needs a secret. Add `mask_key: ${env:NAME}`.", "mask")
        for setting, added in (("soft_delete", self.soft_delete), ("synced_at", self.synced_at)):
            if added and (added in self.columns or added.lower().startswith("_cdc_") or added in ICEBERG_COLUMNS):
                raise Mistake(f"`{added}` is taken. Give the column another name.", setting)
        if not self.key and self.declares_all_columns and (self.history or self.soft_delete or self.keep_when_null):
            raise Mistake("`history`, `soft_delete` and `keep_when_null` need a key.", "key")
        if self.history and self.upkeep.raw_log_days:
            raise Mistake("history is built from the whole raw log. Remove one of the two.", "upkeep", "raw_log_days")
        return self
