"""The `catalog:` and `aws:` sections."""

from typing import Literal, Self

from pydantic import Field, model_validator

from lakehouse.config.base import Mistake, Name, Section, Text
from lakehouse.config.secrets import refuse_secrets


class Catalog(Section):
    type: Literal["sqlite", "jdbc", "glue", "rest", "hive", "custom"] = "sqlite"
    name: Name = "lake"
    uri: str | None = None
    """The address of a jdbc, rest or hive catalog."""
    lock_table: str | None = None
    """A DynamoDB table for Glue to lock with, instead of optimistic locking."""
    properties: dict[str, Text] = Field(default_factory=dict)
    """Iceberg catalog properties, passed through."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.type in ("jdbc", "rest", "hive") and not (self.uri or "uri" in self.properties):
            raise Mistake(f"a {self.type} catalog needs `uri`.", "type")
        if self.type == "custom" and not {"type", "catalog-impl"} & set(self.properties):
            raise Mistake("a custom catalog needs `type` or `catalog-impl` among its properties.", "type")
        if self.lock_table and self.type != "glue":
            raise Mistake("only a glue catalog takes a lock table.", "lock_table")
        refuse_secrets({"uri": self.uri or ""})
        refuse_secrets(self.properties, "properties")
        return self


class Aws(Section):
    """Each of these defaults to the standard AWS environment variables and files."""

    region: str | None = None
    profile: str | None = None
    endpoint_url: str | None = None
    athena_workgroup: str = "primary"
