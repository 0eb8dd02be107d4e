"""One entry of `shares:`, and the account-wide `lake_formation:` section."""

import re
from typing import Literal

from pydantic import Field, field_validator

from lakehouse.config.base import Section, Text


class Share(Section):
    table: str
    """A table or a report."""
    principals: list[Text] = Field(min_length=1)
    """Account ids, or ARNs of roles, users and organizations."""
    columns: list[str] | None = Field(default=None, min_length=1)
    """By default, all of them."""
    method: Literal["named", "tags"] = "named"
    """Grant on the named resource, or through an LF-tag."""

    @field_validator("principals")
    @classmethod
    def _check_principals(cls, principals: list[str]) -> list[str]:
        for principal in principals:
            if not re.fullmatch(r"\d{12}|arn:[\w-]+:.+", principal):
                raise ValueError(f"`{principal}` is neither an ARN nor a 12-digit account id in quotes.")
        return principals


class LakeFormation(Section):
    pipeline_role: str
    """The ARN of the role that runs the pipeline. It is granted access before anyone else's is revoked."""
    location_role: str | None = None
    """The role with which Lake Formation reads the warehouse. By default, its service-linked role."""
