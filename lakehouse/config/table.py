"""One entry of `tables:`."""

import codecs
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, Field, PrivateAttr, field_validator, model_validator

from lakehouse.config.base import Location, Mistake, Section, Text, require_among
from lakehouse.config.types import Partition, canonical_type, parse_partition

ColumnType = Annotated[str, AfterValidator(canonical_type)]
MAX_COLUMNS = 2000
TIME_TYPES = ("date", "timestamp", "timestamptz")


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
    delimiter: str | None = Field(default=None, min_length=1, max_length=1)
    encoding: str | None = None
    null_value: Text | None = None
    """The text that stands for null in CSV. By default, an empty field."""
    date_order: Literal["dmy", "mdy"] | None = None
    """How to read 03/04/2022."""
    decimal_mark: Literal[".", ","] | None = None
    """How to read 1,234."""
    time_unit: Literal["milliseconds", "microseconds", "nanoseconds"] | None = None
    """The unit of Debezium's numeric times in events without a schema."""
    decimals: Literal["base64", "text"] | None = None
    """How Debezium's decimals are written in events without a schema."""
    settle_seconds: float = Field(default=1, ge=0)
    """How long a local file must be left alone before it is taken."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str | None) -> str | None:
        try:
            return encoding and codecs.lookup(encoding).name
        except LookupError:
            raise ValueError(f"`{encoding}` is not an encoding. Try utf-8, windows-1252 or shift_jis.") from None


class Audit(Section):
    rules: dict[str, str] = Field(default_factory=dict)
    """Named SQL predicates that no row written by a batch may make false."""
    max_delete_share: float | None = Field(default=None, ge=0, le=1)
    """The greatest share of the table's rows that one batch may delete."""


class Upkeep(Section):
    optimizer: Literal["lakehouse", "glue"] = "lakehouse"
    """Who compacts the table's files."""
    date_column: str | None = None
    """The column that scopes daily compaction. By default `sequence_by`, if that is a date or timestamp."""
    max_new_files: int | None = Field(default=None, ge=1)
    """How many data files, or delete files, may pile up before a rewrite. By default it follows the table's size."""
    max_deleted_share: float = Field(default=0.1, gt=0, le=1)
    """The share of deleted rows at which files are rewritten."""
    snapshot_days: float = Field(default=7, ge=0)
    """How far back time travel reaches."""
    orphan_days: float = Field(default=3, gt=1)
    """The age at which a file that no snapshot refers to is removed."""
    raw_log_days: int | None = Field(default=None, ge=1)
    """The age at which superseded changes leave the raw log. By default, never."""


class Table(Section):
    source: Source
    key: list[str] = Field(min_length=1)
    columns: dict[str, ColumnType] = Field(min_length=1, max_length=MAX_COLUMNS)
    """Spark SQL types, in the files' order."""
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

    _name: str = PrivateAttr("")

    @property
    def name(self) -> str:
        return self._name

    @property
    def raw_log(self) -> str:
        return f"{self.name}_raw_cdc"

    @property
    def quarantine(self) -> str:
        return f"{self.name}_quarantine"

    @property
    def file_index(self) -> str:
        return f"{self.name}_files"

    @property
    def history_table(self) -> str:
        return f"{self.name}_history"

    @property
    def iceberg_tables(self) -> list[str]:
        history = [self.history_table] if self.history else []
        return [self.name, self.raw_log, self.quarantine, self.file_index, *history]

    @property
    def log_only_columns(self) -> dict[str, str]:
        committed = {self.source.timestamp_column: "timestamp"} if self.source.timestamp_column else {}
        return {
            name: kind for name, kind in (committed | self.source.extra_columns).items() if name not in self.columns
        }

    @property
    def partitions(self) -> list[Partition]:
        return [parse_partition(spelling) for spelling in self.partition_by or []]

    @property
    def date_column(self) -> str | None:
        timed = self.columns.get(self.sequence_by or "") in TIME_TYPES
        return self.upkeep.date_column or (self.sequence_by if timed else None)

    def former_names(self, column: str) -> list[str]:
        return [old for old, new in self.renamed.items() if new == column]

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
    def _check_references(self) -> Self:
        logged = self.columns | self.log_only_columns
        partitioned = [partition.column for partition in self.partitions]
        for setting, names in (
            ("key", self.key),
            ("keep_when_null", self.keep_when_null),
            ("partition_by", partitioned),
        ):
            for index, name in enumerate(names):
                require_among(name, self.columns, "one of the table's columns", setting, index)
        for old, new in self.renamed.items():
            require_among(new, logged, "one of the table's columns", "renamed", old)
            if old in logged:
                raise Mistake(f"`{old}` was renamed, so no column can have that name.", "renamed", old)
        if self.sequence_by:
            require_among(self.sequence_by, logged, "a column or an extra column", "sequence_by")
        for index, name in enumerate(self.source.previous_key):
            require_among(name, self.source.extra_columns, "an extra column", "source", "previous_key", index)
        if self.source.previous_key and len(self.source.previous_key) != len(self.key):
            raise Mistake("name one before-image column for each key column, in order.", "source", "previous_key")
        if self.upkeep.date_column:
            timed = [name for name, kind in self.columns.items() if kind in TIME_TYPES]
            require_among(self.upkeep.date_column, timed, "a date or timestamp column", "upkeep", "date_column")
        if set(self.keep_when_null) & {*self.key, self.sequence_by}:
            raise Mistake("the key and the sequence cannot be left unchanged. Remove them here.", "keep_when_null")
        if self.history and self.upkeep.raw_log_days:
            raise Mistake("history is built from the whole raw log. Remove one of the two.", "upkeep", "raw_log_days")
        return self
