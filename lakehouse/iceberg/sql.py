"""The only way that users' names and values enter SQL text."""

import json
from collections.abc import Iterable, Mapping, Sequence


def name(identifier: str) -> str:
    return "`" + identifier.replace("`", "``") + "`"


def names(identifiers: Iterable[str]) -> str:
    return ", ".join(map(name, identifiers))


def text(value: object) -> str:
    if value is None:
        return "CAST(NULL AS string)"
    # Escaping the brace keeps ${env:X} from being substituted, whatever the session's settings.
    return "'" + str(value).replace("\\", "\\\\").replace("'", "\\'").replace("${", "$\\{") + "'"


def texts(values: Iterable[object]) -> str:
    return ", ".join(map(text, values))


def any_of(conditions: Iterable[str]) -> str:
    return _balanced(list(conditions), "OR") or "false"


def all_of(conditions: Iterable[str]) -> str:
    return _balanced(list(conditions), "AND") or "true"


def _balanced(conditions: list[str], operator: str) -> str:
    """A chain of one condition per column of a wide table would overflow Spark's stack."""
    if len(conditions) <= 1:
        return "".join(f"({condition})" for condition in conditions)
    middle = len(conditions) // 2
    return f"({_balanced(conditions[:middle], operator)} {operator} {_balanced(conditions[middle:], operator)})"


def values(columns: Mapping[str, str], rows: Iterable[Sequence[object]]) -> str:
    """A query for a few rows from the driver. Unlike createDataFrame, it starts no Python workers."""
    schema = ", ".join(f"{name(column)}: {kind}" for column, kind in columns.items())
    document = json.dumps([dict(zip(columns, row, strict=True)) for row in rows])
    return f"SELECT inline(from_json({text(document)}, {text(f'array<struct<{schema}>>')}))"
