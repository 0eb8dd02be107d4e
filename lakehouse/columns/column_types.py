"""Column types, as Arrow's type objects: how they are spelt, stored and widened."""

import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

import pyarrow as pa

MAX_COLUMNS, MAX_PRECISION = 2000, 38
MAX_DEPTH = 60
"""Arrow carries no batch that is nested much deeper."""
UNBOUNDED_DECIMAL = pa.decimal128(MAX_PRECISION, 18)
"""For a number without bounds. It has room for any 64-bit integer before the point, and a double's digits after it."""
TIME, TIMESTAMP, TIMESTAMPTZ = pa.time64("us"), pa.timestamp("us"), pa.timestamp("us", "UTC")
UUID = pa.uuid()
TIME_UNITS = ("milliseconds", "microseconds", "nanoseconds")
PRIMITIVES = {
    "boolean": pa.bool_(),
    "int": pa.int32(),
    "bigint": pa.int64(),
    "float": pa.float32(),
    "double": pa.float64(),
    "date": pa.date32(),
    "time": TIME,
    "timestamp": TIMESTAMP,
    "timestamptz": TIMESTAMPTZ,
    "string": pa.string(),
    "uuid": UUID,
    "binary": pa.binary(),
}
ALIASES = {
    **dict.fromkeys(("integer", "tinyint", "smallint", "short", "byte"), "int"),
    "long": "bigint",
    "real": "float",
    "bool": "boolean",
    "timestamp_ntz": "timestamp",
    "timestamp_ltz": "timestamptz",
}
SPARK_NAMES = {"timestamp": "timestamp_ntz", "timestamptz": "timestamp"}
INTEGER_DIGITS = {pa.int32(): 10, pa.int64(): 19}


@lru_cache(maxsize=4096)
def parse(spelling: str) -> pa.DataType:
    """Return the type that a configuration spells, such as `array<decimal(10,2)>`. Raises ValueError."""
    nested = re.fullmatch(r"(?is)\s*(array|map|struct)\s*<(.*)>\s*", spelling)
    if not nested:
        return _parse_primitive(spelling)
    container, members = nested[1].lower(), list(_members(nested[2]))
    if container == "array" and len(members) == 1:
        return pa.list_(parse(members[0]))
    if container == "map" and len(members) == 2:
        return pa.map_(parse(members[0]), parse(members[1]))
    fields = [re.fullmatch(r"(?s)\s*(?:`((?:[^`]|``)+)`|(\w+))\s*[:\s](.*)", member) for member in members]
    if container == "struct" and all(fields):
        return pa.struct([(f[2] or f[1].replace("``", "`"), parse(f[3])) for f in fields if f])
    raise ValueError(f"`{spelling}` is not a column type. Write array<int>, map<string,int> or struct<a:int>.")


def spell(kind: pa.DataType) -> str:
    """Return the one spelling of a type that `parse` reads back."""
    return _spell(kind, {})


def spark_sql(kind: pa.DataType) -> str:
    """Return the Spark SQL type of the column that stores this type."""
    return _spell(stored(kind), SPARK_NAMES)


def stored(kind: pa.DataType) -> pa.DataType:
    """Return the type that holds the values. Spark cannot create Iceberg's time, uuid and fixed."""
    if pa.types.is_nested(kind):
        return with_children(kind, stored)
    if kind in (TIME, UUID):
        return pa.string()
    return pa.binary() if pa.types.is_fixed_size_binary(kind) else kind


def with_children(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Return the array, map or struct with each type directly inside it changed."""
    if pa.types.is_map(kind):
        return pa.map_(change(kind.key_type), change(kind.item_type))
    if pa.types.is_struct(kind):
        return pa.struct([(field.name, change(field.type)) for field in kind])
    return pa.list_(change(kind.value_type))


def struct_or_text(fields: Sequence[tuple[str, pa.DataType]]) -> pa.DataType:
    """Return the struct with these fields, or text where a table cannot have it: each needs a name of its own."""
    names = {name.lower() for name, _ in fields if name}
    return pa.struct(fields) if 0 < len(names) == len(fields) else pa.string()


def depth(kind: pa.DataType) -> int:
    """Return how many levels lie inside a type. A map's entries count as one."""
    return max((1 + depth(kind.field(index).type) for index in range(kind.num_fields)), default=0)


def widens(old: pa.DataType, new: pa.DataType) -> bool:
    """Whether Iceberg can promote a column from `old` to `new` without rewriting it."""
    if old == new:
        return False
    if pa.types.is_decimal(old) and pa.types.is_decimal(new):
        return bool(old.scale == new.scale and old.precision < new.precision)
    if pa.types.is_map(old) and pa.types.is_map(new):
        return old.key_type == new.key_type and widens(old.item_type, new.item_type)
    if pa.types.is_list(old) and pa.types.is_list(new):
        return widens(old.value_type, new.value_type)
    if pa.types.is_struct(old) and pa.types.is_struct(new):
        kept = list(new)[: old.num_fields]  # new fields go last
        return [field.name for field in kept] == old.names and all(
            before.type == after.type or widens(before.type, after.type)
            for before, after in zip(old, kept, strict=True)
        )
    return (old, new) in ((pa.int32(), pa.int64()), (pa.float32(), pa.float64()))


def common(first: pa.DataType, second: pa.DataType) -> pa.DataType:
    """Return the narrowest type that holds every value of both exactly. Text holds anything."""
    if first == second or widens(second, first):
        return first
    if widens(first, second):
        return second
    if pa.types.is_map(first) and pa.types.is_map(second):
        return pa.map_(common(first.key_type, second.key_type), common(first.item_type, second.item_type))
    if pa.types.is_list(first) and pa.types.is_list(second):
        return pa.list_(common(first.value_type, second.value_type))
    if pa.types.is_struct(first) and pa.types.is_struct(second):
        fields = {field.name: field.type for field in first}
        for field in second:
            fields[field.name] = common(fields.get(field.name, field.type), field.type)
        return struct_or_text(list(fields.items()))
    if (one := _digits(first)) and (other := _digits(second)):
        whole, scale = max(one[0], other[0]), max(one[1], other[1])
        return pa.decimal128(whole + scale, scale) if whole + scale <= MAX_PRECISION else pa.string()
    pair = {first, second}
    if pair <= {pa.date32(), TIMESTAMP, TIMESTAMPTZ}:
        return TIMESTAMPTZ if TIMESTAMPTZ in pair else TIMESTAMP
    if pair <= {pa.int32(), pa.float32(), pa.float64()}:
        return pa.float64()
    return pa.binary() if stored(first) == stored(second) == pa.binary() else pa.string()


def are_flags(one: pa.DataType, other: pa.DataType) -> bool:
    """Whether these are a flag's two types. MySQL's `tinyint(1)` is a number in a snapshot, and a boolean later."""
    return {one, other} in ({pa.bool_(), pa.int32()}, {pa.bool_(), pa.int64()})


def _digits(kind: pa.DataType) -> tuple[int, int] | None:
    """The digits before and after the point, for an exact number."""
    if pa.types.is_decimal(kind):
        return kind.precision - kind.scale, kind.scale
    return (INTEGER_DIGITS[kind], 0) if kind in INTEGER_DIGITS else None


def _parse_primitive(spelling: str) -> pa.DataType:
    name = re.sub(r"\s", "", spelling.lower())
    name = ALIASES.get(name, name)
    if name in PRIMITIVES:
        return PRIMITIVES[name]
    if re.fullmatch(r"(var)?char\(\d+\)", name):
        return pa.string()
    if fixed := re.fullmatch(r"fixed[(\[](\d+)[)\]]", name):
        return pa.binary(int(fixed[1]))
    if decimal := re.fullmatch(r"(?:decimal|numeric)\((\d+)(?:,(\d+))?\)", name):
        precision, scale = int(decimal[1]), int(decimal[2] or 0)
        if not scale <= precision <= MAX_PRECISION or precision == 0:
            raise ValueError(f"`{spelling}` needs a precision from 1 to 38, and a scale no greater than that.")
        return pa.decimal128(precision, scale)
    if re.fullmatch(r"decimal\([^)]*|(array|map|struct)<.*[^>]", name):
        raise ValueError('inside {braces}, YAML ends a value at a comma. Quote it: "decimal(10,2)".')
    known = [*PRIMITIVES, "decimal(10,2)", "fixed(16)", "array<string>", "map<string,int>", "struct<a:int>"]
    near = difflib.get_close_matches(name, known, n=1)
    cure = f"Did you mean `{near[0]}`?" if near else f"Choose from: {', '.join(known)}."
    raise ValueError(f"`{spelling}` is not a column type. {cure}")


def _members(text: str) -> Iterator[str]:
    """Split at the commas that are outside all brackets and quoted names."""
    depth = start = 0
    for mark in re.finditer(r"`[^`]*`|[<>(),]", text):
        if mark[0] in "<(":
            depth += 1
        elif mark[0] in ">)":
            depth -= 1
        elif mark[0] == "," and depth == 0:
            yield text[start : mark.start()]
            start = mark.end()
    yield text[start:]


def _spell(kind: pa.DataType, names: dict[str, str]) -> str:
    if pa.types.is_map(kind):
        return f"map<{_spell(kind.key_type, names)},{_spell(kind.item_type, names)}>"
    if pa.types.is_list(kind):
        return f"array<{_spell(kind.value_type, names)}>"
    if pa.types.is_struct(kind):
        return f"struct<{','.join(f'{_quoted(field.name)}:{_spell(field.type, names)}' for field in kind)}>"
    if pa.types.is_decimal(kind):
        return f"decimal({kind.precision},{kind.scale})"
    if pa.types.is_fixed_size_binary(kind):
        return f"fixed({kind.byte_width})"
    name = next(name for name, primitive in PRIMITIVES.items() if primitive == kind)
    return names.get(name, name)


def _quoted(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) else "`" + name.replace("`", "``") + "`"
