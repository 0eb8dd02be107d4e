"""One entry of `databases:`."""

import re
from datetime import UTC, datetime
from functools import reduce
from typing import Any, Self

from pydantic import Field, PrivateAttr, ValidationError, ValidationInfo, field_validator, model_validator

from lakehouse.config.base import ENVIRONMENT_REFERENCE, Location, Mistake, Section, locate
from lakehouse.config.table import TableSettings


class Database(Section):
    path: Location
    """DMS's schema/table folders, or a Kafka sink's topics."""
    schema_: str | None = Field(default=None, alias="schema")
    """A schema dump, or a database URL such as ${env:SHOP_URL}. It gives the keys and types."""
    include: list[str] = Field(default_factory=lambda: ["*"])
    """Patterns for the source's table names, such as `public.*`."""
    exclude: list[str] = Field(default_factory=list)
    consistent: bool = False
    """Publish whole transactions only."""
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
    defaults: dict[str, Any] = Field(default_factory=dict)
    """Any settings of a table."""
    tables: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Settings of single tables, by the source's name."""

    _name: str = PrivateAttr("")

    @property
    def name(self) -> str:
        return self._name

    def settings_of(self, source_name: str) -> dict[str, Any]:
        """Return a table's settings as written, laid over the defaults."""
        return reduce(overlaid, (self.tables[entry] for entry in self.entries_for(source_name)), self.defaults)

    def entries_for(self, source_name: str) -> list[str]:
        """Return the keys of `tables` that name the table: without its schema, with it, or as it is called here."""
        schema, _, table = source_name.lower().rpartition(".")
        spellings = [table, source_name.lower(), f"{self.name}_{schema}.{table}" if schema else f"{self.name}.{table}"]
        found = (entry for name in spellings for entry in self.tables if unquoted(entry) == name)
        return list(dict.fromkeys(found))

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
        places: dict[tuple[str, ...], dict[str, Any]] = {("defaults",): self.defaults}
        places |= {("tables", name): overlaid(self.defaults, own) for name, own in self.tables.items()}
        for place, settings in places.items():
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


def unquoted(name: str) -> str:
    return re.sub(r'["`\[\]]', "", name).lower()


def overlaid(below: dict[str, Any], above: dict[str, Any]) -> dict[str, Any]:
    """Return the settings of both. Sections and excluded columns are joined, and otherwise `above` wins."""
    joined = dict(below)
    for key, value in above.items():
        is_section = isinstance(value, dict) and isinstance(below.get(key), dict)
        joined[key] = overlaid(below[key], value) if is_section else value
        if key == "exclude_columns" and isinstance(value, list) and isinstance(below.get(key), list):
            joined[key] = [*below[key], *(name for name in value if name not in below[key])]
    return joined
