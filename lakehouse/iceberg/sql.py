"""The only way that users' names and values enter SQL text."""

from collections.abc import Iterable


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
