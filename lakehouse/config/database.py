"""A database: one entry of `databases:`, or what one entry of `tables:` stands for."""

import re
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import reduce
from typing import Any, Self

from pydantic import Field, PrivateAttr, ValidationError, ValidationInfo, field_validator, model_validator

from lakehouse.config.base import ENVIRONMENT_REFERENCE, Location, Mistake, Section, locate
from lakehouse.config.table import Table, TableSettings
from lakehouse.config.table_id import TableId, owner_of

ONLY_FOR_FILES = (
    "schema",
    "consistent_since",
    "queue_url",
    "max_lag_seconds",
    "source",
    "sequence_by",
    "keep_when_null",
)


class Database(Section):
    url: str | None = None
    """The database, as ${env:SHOP_URL}. Alone, we load it and follow its log. With `path`, it proves and mends."""
    path: Location = ""
    """DMS's schema/table folders, or a Kafka sink's topics."""
    schema_: str | None = Field(default=None, alias="schema")
    """A schema dump, or a database URL such as ${env:SHOP_URL}. It gives the keys and types."""
    include: list[str] = Field(default_factory=lambda: ["*"])
    """Names of the source's tables, or patterns such as `public.*`."""
    exclude: list[str] = Field(default_factory=list)
    not_yet: list[str] = Field(default_factory=list)
    """The names in these settings of tables and private columns that are still to come. Any other must match."""
    consistent: bool = False
    """Publish whole transactions only. With a `url` alone, that is the default."""
    consistent_since: datetime | None = None
    """Transactions that were committed before this time are not waited for. It is UTC unless it says otherwise."""
    stall_seconds: float = Field(default=3600, ge=0)
    """How long a transaction may keep a consistent database waiting before `cut_advances` fails."""
    mask_key: str | None = None
    """The secret for `mask: hash`, as ${env:NAME}."""
    sweep_seconds: float = Field(default=3600, ge=0)
    """How often the sensor lists every file, to find one that landed under an earlier name."""
    queue_url: str | None = None
    """An SQS queue of the bucket's notifications, which the sensor reads between sweeps."""
    publication: str | None = None
    """A PostgreSQL publication that a DBA has made. By default we make our own."""
    connections: int = Field(default=4, ge=1)
    """How many a load or a proof may read over at a time."""
    max_kept_log_gb: float = Field(default=10, gt=0)
    """How much of its log the source may keep for a table that fails. `log_kept` warns at half of it."""
    reread_seconds: float = Field(default=3600, ge=0)
    """The least time between two readings of a large table that is out of step, or that the log does not carry."""
    proof_minutes: float = Field(default=60, gt=0)
    """After this long, the daily audit begins to compare no more tables with the source."""
    max_lag_seconds: float = Field(default=360, ge=0)
    """The longest that a change takes to land in a file. A proof waits this long before it reports a difference."""
    defaults: dict[str, Any] = Field(default_factory=dict)
    """Any settings of a table."""
    tables: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Settings of some tables, by a name or a pattern as in `include`."""

    _name: str = PrivateAttr("")
    _bookkeeping_prefix: str = PrivateAttr("")
    _declared: tuple[str, str] | None = PrivateAttr(None)

    @classmethod
    def of_one_table(cls, name: str, table: Table) -> Self:
        """Return the database that an entry of `tables:` stands for."""
        # Its files may have any names, so only a whole listing is sure to find a new one.
        database = cls.model_construct(path=table.source.path, sweep_seconds=0)
        database._name, database._declared = name, (name, table.source.table or "")
        return database

    @property
    def name(self) -> str:
        """Its name in commands, jobs and sensors. A declared table may have the name of another database."""
        return self._name

    @property
    def id(self) -> str:
        """What tells it from every other database: `shop`, or `tables.products`. It can be a file's name."""
        return f"tables.{self.name}" if self._declared else self.name

    @property
    def is_live(self) -> bool:
        """Whether we take its rows and its changes from the server ourselves."""
        return not self.path

    @property
    def schema_place(self) -> str | None:
        """The dump or the URL that gives its keys and types."""
        return self.schema_ or self.url

    @property
    def declared_table(self) -> TableId | None:
        """Its one table, if the configuration declares that. Otherwise its tables are found in the source."""
        return TableId(self, *self._declared) if self._declared else None

    @property
    def bookkeeping_prefix(self) -> str:
        """What stands before a table's name in those of its bookkeeping, which keeps that in a namespace of its own."""
        return self._bookkeeping_prefix

    @property
    def cuts_table(self) -> str | None:
        """The table that holds its cuts. A database of one declared table needs none."""
        return None if self._declared else f"{self.bookkeeping_prefix}{self.name}.cuts"

    @property
    def state_store(self) -> str:
        """The table that holds what its syncs remember."""
        return f"{self.name}_sync_state" if self._declared else f"{self.bookkeeping_prefix}{self.name}.sync_state"

    @property
    def is_captured_whole(self) -> bool:
        """Whether a table without a load began empty. A declared table's changes may start at any time."""
        return not self._declared

    def has_namespace(self, namespace: str) -> bool:
        """Whether its tables or their bookkeeping may lie there. A declared table lies in the project's namespace."""
        stems = () if self._declared else (self.name, self.bookkeeping_prefix + self.name)
        return any(namespace == stem or namespace.startswith(f"{stem}_") for stem in stems)

    def table_id(self, source_name: str) -> TableId:
        """Return the id of the table that the source calls so."""
        return self.declared_table or TableId(self, self.table_name(source_name), source_name)

    def identify(self, name: str) -> TableId | None:
        """Return the id of the table that a name here stands for, if it can be one of this database's.

        The name is the table's own, or that of its bookkeeping or of a step. It does not show the letter case or the
        signs of the name in the source, which is therefore the likeliest one.
        """
        if declared := self.declared_table:
            return declared if name in declared.names else None
        for own in filter(None, (owner_of(name, self.bookkeeping_prefix), name)):
            if own.count(".") == 1 and own.startswith((f"{self.name}.", f"{self.name}_")):
                written = (one for one in self.tables if not is_pattern(one) and self.table_name(one) == own)
                return TableId(self, own, next(written, own[len(self.name) + 1 :]))
        return None

    def settings_of(self, source_name: str) -> dict[str, Any]:
        """Return a table's settings as written, laid over the defaults."""
        return reduce(overlaid, (self.tables[entry] for entry in self.entries_for(source_name)), self.defaults)

    def entries_for(self, source_name: str) -> list[str]:
        """Return the keys of `tables` that match the table, the most general first."""
        found = (entry for entry in self.tables if self.matches(entry, source_name))
        return sorted(found, key=lambda entry: (not is_pattern(entry), "." in entry))

    def table_name(self, source_name: str) -> str:
        """`public."LoyaltyCard"` of `shop` is `shop_public.loyaltycard`."""
        schema, _, table = (re.sub(r"\W", "_", part.lower()) for part in source_name.rpartition("."))
        return f"{self.name}_{schema}.{table}" if schema else f"{self.name}.{table}"

    def matches(self, written: str, source_name: str) -> bool:
        """Whether a name or a pattern stands for the table: with its schema or without, or as it is called here."""
        written, parts = unquoted(written), source_name.lower().split(".")
        spellings = [".".join(parts[start:]) for start in range(len(parts))]
        here = self.table_name(source_name)
        if not is_pattern(written):
            return written in (*spellings, here, here.partition(".")[2], here[len(self.name) + 1 :])
        # Every name here starts with the database's, so `shop*` must not be tried on them.
        if "." in written and written.startswith(self.name):
            spellings.append(here)
        return any(fnmatchcase(spelling, written) for spelling in spellings)

    def is_wanted(self, source_name: str) -> bool:
        is_included = any(self.matches(name, source_name) for name in self.include)
        return is_included and not any(self.matches(name, source_name) for name in self.exclude)

    @field_validator("consistent_since")
    @classmethod
    def _in_utc(cls, time: datetime | None) -> datetime | None:
        return time.astimezone(UTC).replace(tzinfo=None) if time and time.tzinfo else time

    @field_validator("schema_")
    @classmethod
    def _locate_dump(cls, schema: str | None, info: ValidationInfo) -> str | None:
        if not schema or ENVIRONMENT_REFERENCE.search(schema) or "://" in schema.removeprefix("s3://"):
            return schema
        return locate(schema, info)

    @model_validator(mode="after")
    def _check_settings(self) -> Self:
        if not (self.path or self.url):
            raise Mistake("give the database's `url`, or the `path` of its change files.")
        if self.path and self.url and self.schema_:
            raise Mistake("`url` gives the schema. Remove one of the two.", "schema")
        if self.is_live:
            _refuse_file_settings(self.model_dump(by_alias=True, exclude_unset=True))
            self.consistent |= "consistent" not in self.model_fields_set
        places: dict[tuple[str, ...], dict[str, Any]] = {("defaults",): self.defaults}
        places |= {("tables", name): overlaid(self.defaults, own) for name, own in self.tables.items()}
        for place, settings in places.items():
            if self.is_live:
                _refuse_file_settings(settings, *place)
            try:
                checked = TableSettings.model_validate(overlaid({"source": {"path": self.path}}, settings))
            except ValidationError as error:
                details = error.errors()[0]
                cause = details.get("ctx", {}).get("error")
                keys = (*place, *details["loc"], *getattr(cause, "keys", ()))
                raise Mistake(str(cause or details["msg"].replace("Input", "this") + "."), *keys) from None
            if checked.source.transactions_path:
                cure = "a database finds CDC_TXN files by itself. Remove this, and give a `path` that holds them too."
                raise Mistake(cure, *place, "source", "transactions_path")
            if "hash" in checked.mask.values() and not (checked.mask_key or self.mask_key):
                raise Mistake("a hash needs a secret. Add `mask_key: ${env:NAME}` to the database.", *place)
        return self


def _refuse_file_settings(settings: dict[str, Any], *place: str) -> None:
    for name in (name for name in ONLY_FOR_FILES if settings.get(name)):
        raise Mistake(
            "this is for change files, and with a `url` alone the source itself tells. Remove it.", *place, name
        )


def unquoted(name: str) -> str:
    """Return a name in lower case, without SQL's quotes. Brackets within a word are a pattern's."""
    return re.sub(r'["`]|(?<![^.])\[([^]]*)\](?![^.])', r"\1", name).lower()


def is_pattern(name: str) -> bool:
    return bool(re.search(r"[*?\[]", unquoted(name)))


def overlaid(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of both. Sections and excluded columns are joined, and otherwise `above` wins."""
    joined = dict(below)
    for key, value in above.items():
        is_section = isinstance(value, dict) and isinstance(below.get(key), dict)
        joined[key] = overlaid(below[key], value) if is_section else value
        if key == "exclude_columns" and isinstance(value, list) and isinstance(below.get(key), list):
            joined[key] = [*below[key], *(name for name in value if name not in below[key])]
    return joined
