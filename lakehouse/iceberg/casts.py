"""SQL that moves a value from one column type to another, or makes two comparable."""

from collections.abc import Mapping

import pyarrow as pa

from lakehouse.columns.column_types import spark_sql, stored
from lakehouse.iceberg import sql

JSON_OPTIONS = (
    "map('timestampFormat', 'yyyy-MM-dd HH:mm:ss.SSSSSSXXX', 'timestampNTZFormat', 'yyyy-MM-dd HH:mm:ss.SSSSSS')"
)


def literal(value: object, kind: pa.DataType) -> str:
    """Return SQL for a value of this type, by way of its text."""
    return f"CAST({sql.text(value)} AS {spark_sql(kind)})"


def selected(values: Mapping[str, str], types: Mapping[str, pa.DataType]) -> list[str]:
    """Return SQL for each of these columns in its type. One without a value is null."""
    return [f"CAST({values.get(n, 'NULL')} AS {spark_sql(kind)}) AS {sql.name(n)}" for n, kind in types.items()]


def converted(value: str, old: pa.DataType, new: pa.DataType) -> str:
    """Return SQL for the value in the new type, or for null where that has none for it."""
    if stored(old) == stored(new):
        return value
    text = as_text(value, old)
    if pa.types.is_nested(new):
        return f"from_json({text}, {sql.text(spark_sql(new))})"
    if pa.types.is_timestamp(new) and pa.types.is_string(old):  # an offset in the text must count
        return f"CAST(try_cast({text} AS timestamp) AS {spark_sql(new)})"
    if pa.types.is_binary(stored(new)):
        return f"try_to_binary({text}, 'hex')"
    if pa.types.is_integer(new):  # by way of a decimal, since Spark reads no `7.0` as a whole number
        return f"try_cast(try_cast({text} AS decimal(38,0)) AS {spark_sql(new)})"
    return f"try_cast({text} AS {spark_sql(new)})"


def is_lost(value: str, old: pa.DataType, new: pa.DataType) -> str:
    """Return SQL that is true where `converted` does not give the same value."""
    result = converted(value, old, new)
    if pa.types.is_string(stored(new)):
        return "false"
    if not pa.types.is_string(old):
        same = f"{comparable(converted(result, new, old), old)} <=> {comparable(value, old)}"
    elif pa.types.is_integer(new) or pa.types.is_decimal(new) or pa.types.is_floating(new):
        # Text has many spellings of one number, but 007 is a code.
        exact = " AND ".join(
            f"try_cast({value} AS {kind}) <=> try_cast(string({result}) AS {kind})"
            for kind in ("double", "decimal(38,18)", "decimal(38,0)")
        )
        same = f"{exact} AND NOT {value} RLIKE '^0[0-9]'"
    elif pa.types.is_date(new):
        same = f"try_cast({value} AS timestamp) <=> CAST({result} AS timestamp)"
    elif pa.types.is_nested(new):  # Spark passes over what it cannot read. The text may have its nulls or not.
        written = (f"to_json({result}, map('ignoreNullFields', '{drops}'))" for drops in ("true", "false"))
        same = sql.any_of(f"to_json(try_parse_json({text})) <=> to_json(try_parse_json({value}))" for text in written)
    else:
        same = "true"
    return f"({value} IS NOT NULL AND ({result} IS NULL OR NOT ({same})))"


def as_text(value: str, kind: pa.DataType) -> str:
    if pa.types.is_nested(kind):
        return f"to_json({value}, {JSON_OPTIONS})"
    return f"hex({value})" if pa.types.is_binary(stored(kind)) else f"string({value})"


def comparable(value: str, kind: pa.DataType) -> str:
    """Return SQL for the value in a form that `<=>` takes. Spark cannot compare maps."""
    if "map<" not in spark_sql(kind):
        return value
    if pa.types.is_map(kind):
        entry = f"struct(e.key AS k, {comparable('e.value', kind.item_type)} AS v)"
        return f"array_sort(transform(map_entries({value}), e -> {entry}))"
    if pa.types.is_list(kind):
        return f"transform({value}, e -> {comparable('e', kind.value_type)})"
    members = (comparable(f"{value}.{sql.name(member.name)}", member.type) for member in kind)
    return f"IF({value} IS NULL, NULL, struct({', '.join(members)}))"
