"""Column types and partition transforms, each in one canonical spelling."""

import re
from typing import NamedTuple

from lakehouse.config.base import suggest

# Spark cannot create Iceberg's time, uuid and fixed. Their values are checked and stored as text or bytes.
SPARK_TYPES = {
    "boolean": "boolean",
    "int": "int",
    "bigint": "bigint",
    "float": "float",
    "double": "double",
    "date": "date",
    "time": "string",
    "timestamp": "timestamp_ntz",
    "timestamptz": "timestamp",
    "string": "string",
    "uuid": "string",
    "binary": "binary",
}
ALIASES = {
    **dict.fromkeys(("integer", "tinyint", "smallint", "short", "byte"), "int"),
    "long": "bigint",
    "real": "float",
    "bool": "boolean",
    "timestamp_ntz": "timestamp",
    "timestamp_ltz": "timestamptz",
}


def canonical_type(spelling: str) -> str:
    name = re.sub(r"\s", "", spelling.lower())
    name = ALIASES.get(name, name)
    if name in SPARK_TYPES:
        return name
    if re.fullmatch(r"(var)?char\(\d+\)", name):
        return "string"
    if fixed := re.fullmatch(r"fixed[(\[](\d+)[)\]]", name):
        return f"fixed({fixed[1]})"
    if decimal := re.fullmatch(r"(?:decimal|numeric)\((\d+)(?:,(\d+))?\)", name):
        precision, scale = int(decimal[1]), int(decimal[2] or 0)
        if not scale <= precision <= 38 or precision == 0:
            raise ValueError(f"`{spelling}` needs a precision from 1 to 38, and a scale no greater than that.")
        return f"decimal({precision},{scale})"
    if name.startswith("decimal(") and not name.endswith(")"):
        raise ValueError('inside {braces}, YAML ends a value at a comma. Quote it: "decimal(10,2)".')
    raise ValueError(
        f"`{spelling}` is not a column type. {suggest(name, [*SPARK_TYPES, 'decimal(10,2)', 'fixed(16)'])}"
    )


def family(column_type: str) -> str:
    return column_type.partition("(")[0]


def parameters(column_type: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", column_type)]


def spark_type(column_type: str) -> str:
    return "binary" if family(column_type) == "fixed" else SPARK_TYPES.get(column_type, column_type)


def widens(old: str, new: str) -> bool:
    """Whether Iceberg can promote a column from `old` to `new` without rewriting it."""
    if family(old) == family(new) == "decimal":
        (old_precision, old_scale), (new_precision, new_scale) = parameters(old), parameters(new)
        return old_scale == new_scale and old_precision < new_precision
    return (old, new) in (("int", "bigint"), ("float", "double"))


class Partition(NamedTuple):
    column: str
    transform: str = "identity"
    width: int | None = None


def parse_partition(spelling: str) -> Partition:
    if sized := re.fullmatch(r"(?i)\s*(bucket|truncate)\(\s*([1-9]\d*)\s*,\s*(.+?)\s*\)\s*", spelling):
        return Partition(sized[3], sized[1].lower(), int(sized[2]))
    if timed := re.fullmatch(r"(?i)\s*(year|month|day|hour)s?\(\s*(.+?)\s*\)\s*", spelling):
        return Partition(timed[2], timed[1].lower())
    return Partition(spelling)
