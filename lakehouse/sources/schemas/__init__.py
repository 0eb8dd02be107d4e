"""What the source database says of its tables, from a schema dump or over a connection."""

import re

from lakehouse.sources.schemas.database import from_database
from lakehouse.sources.schemas.dump import from_dump
from lakehouse.sources.schemas.tables import ForeignKey, SourceColumn, SourceTable, find_table

__all__ = [
    "ForeignKey",
    "SourceColumn",
    "SourceTable",
    "find_table",
    "from_database",
    "from_dump",
    "is_database_url",
    "read_schema",
]


def is_database_url(text: str) -> bool:
    """Whether the text is a URL such as `postgresql://host/shop`, and neither a dump nor the path of one."""
    return bool(re.match(r"(?!s3a?:|file:)[a-z][\w+]*://", text))


def read_schema(text_or_url: str, name: str = "The schema") -> dict[str, SourceTable]:
    """Return the tables of a dump's text, or of the database at a URL. `name` is what errors call the dump."""
    if is_database_url(text_or_url):
        return from_database(text_or_url)
    return from_dump(text_or_url, name)
