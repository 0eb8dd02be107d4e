"""Debezium's encodings of decimals, times and bytes, turned into the text that `values.py` reads."""

import json

from lakehouse.config.types import family, parameters
from lakehouse.iceberg import sql
from lakehouse.sources.layout import Shape

DIGITS = {"milliseconds": 3, "microseconds": 6, "nanoseconds": 9}
CONNECT_TYPES = {
    **dict.fromkeys(("int8", "int16", "int32"), "int"),
    **dict.fromkeys(("float", "float32"), "float"),
    **dict.fromkeys(("double", "float64"), "double"),
    **{"int64": "bigint", "boolean": "boolean", "bytes": "binary"},
}
BASE64 = sql.text(r"\A([A-Za-z0-9+/]{4})*+([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?\z")
WHOLE = sql.text(r"\A-?\d{1,19}\z")
NUMBER = sql.text(r"\A-?\d+(\.\d+([eE][-+]?\d+)?|[eE]-\d+)?\z")


def column_type(schema_json: str | None) -> str:
    """The column type for a field's schema."""
    schema = json.loads(schema_json or "{}")
    logical = schema.get("name", "").rpartition(".")[2]
    if logical == "Decimal":
        facts = schema.get("parameters", {})
        return f"decimal({min(38, int(facts.get('connect.decimal.precision', 38)))},{facts.get('scale', 0)})"
    for ending, kind in (("Timestamp", "timestamp"), ("Time", "time"), ("Date", "date"), ("Uuid", "uuid")):
        if logical.endswith(ending) and logical != "ZonedTime":
            return kind
    return CONNECT_TYPES.get(schema.get("type"), "string")


def decode(value: str, schema: str, column: str, shape: Shape) -> tuple[str, str]:
    """SQL for the value as text, and for the fault when its encoding cannot be told."""
    kind, source = shape.columns[column], shape.table.source

    def doubt(condition: str, setting: str) -> str:
        cure = sql.text(f" is ambiguous without a schema. Set `source.{setting}`")
        return f"IF({schema} IS NULL AND {condition}, {sql.text(column + ': ')} || {value} || {cure}, NULL)"

    whole = f"IF({value} RLIKE {WHOLE}, try_cast({value} AS bigint), NULL)"
    if kind == "date":
        day = f"IF({whole} BETWEEN -719162 AND 2932896, string(date_from_unix_date(int({whole}))), {value})"
        return day, "NULL"
    if kind in ("time", "timestamp", "timestamptz"):
        # Without a schema the size tells the unit, except where two readings are both everyday values.
        milli, micro, nano = (8.64e7, 8.64e7, 8.64e10) if kind == "time" else (1e13, 2.6e14, 2.6e17)
        size = f"abs(double({whole}))"
        by_size = f"CASE WHEN {size} < {milli} THEN 3 WHEN {size} < {nano} THEN 6 ELSE 9 END"
        digits = (
            f"CASE WHEN {schema}.name LIKE '%.Nano%' THEN 9 WHEN {schema}.name LIKE '%.Micro%' THEN 6 "
            f"WHEN {schema}.name IS NOT NULL THEN 3 "
            f"ELSE {DIGITS[source.time_unit] if source.time_unit else by_size} END"
        )
        unclear = "false" if source.time_unit else f"{size} >= {milli} AND {size} < {micro}"
        return f"coalesce({_clock(whole, digits, kind == 'time')}, {value})", doubt(unclear, "time_unit")
    if family(kind) in ("binary", "fixed"):
        return f"IF({value} RLIKE {BASE64}, hex(unbase64({value})), {value})", "NULL"
    if kind in ("float", "double"):  # Spark hands on a bare NaN or Infinity in quotes
        value = f"""trim(BOTH '"' FROM {value})"""
    described = f"{schema}.name LIKE '%.Decimal'"
    scale, unclear = f"try_cast({schema}.parameters.scale AS int)", "false"
    if family(kind) == "decimal" and source.decimals != "text":
        quoted = f"contains(_raw, '\"' || {value} || '\"')"
        bare = quoted if source.decimals else f"NOT {value} RLIKE {NUMBER}"
        described, scale = (
            f"coalesce({described}, {schema} IS NULL AND {bare})",
            f"coalesce({scale}, {parameters(kind)[1]})",
        )
        if not source.decimals:
            unclear = f"{value} RLIKE {NUMBER} AND {value} RLIKE {BASE64} AND {quoted}"
    variable = f"{schema}.name LIKE '%.VariableScaleDecimal'"
    if family(kind) == "decimal":
        variable = f"startswith({value}, '{{')"
    parts = f"get_json_object({value}, '$.value')", f"try_cast(get_json_object({value}, '$.scale') AS int)"
    decoded = _decimal(
        f"CASE WHEN {variable} THEN {parts[0]} WHEN {described} THEN {value} END",
        f"IF({variable}, {parts[1]}, {scale})",
    )
    return f"coalesce({decoded}, {value})", doubt(unclear, "decimals")


def _clock(count: str, digits: str, time_only: bool) -> str:
    per_second = f"bigint(pow(10, {digits}))"
    seconds = f"(({count} div {per_second}) - IF({count} % {per_second} < 0, 1, 0))"
    low, high = (0, 86399) if time_only else (-62135596800, 253402300799)
    pattern = "HH:mm:ss" if time_only else "yyyy-MM-dd HH:mm:ss"
    fraction = f"lpad(pmod({count}, {per_second}), {digits}, '0')"
    return (
        f"IF({seconds} BETWEEN {low} AND {high}, "
        f"date_format(timestamp_seconds({seconds}), '{pattern}') || '.' || {fraction}, NULL)"
    )


def _decimal(encoded: str, scale: str) -> str:
    """Base64 of a two's complement integer, as plain digits with the point in place."""
    digits = (
        "string(aggregate(regexp_extract_all(hex(unbase64(b.encoded)), '..', 0), "
        "CAST(IF(unbase64(b.encoded) >= X'80', -1, 0) AS decimal(38,0)), "
        "(total, byte) -> try_add(try_multiply(total, 256), int(conv(byte, 16, 10)))))"
    )
    padded = "lpad(ltrim('-', d), greatest(length(ltrim('-', d)), b.scale + 1), '0')"
    pointed = (
        f"IF(startswith(d, '-'), '-', '') || IF(b.scale > 0, left({padded}, length({padded}) - b.scale) || '.' || "
        f"right({padded}, b.scale), ltrim('-', d) || repeat('0', least(-b.scale, 38)))"
    )
    # A one-element transform names a value without computing it twice.
    return (
        f"transform(array(named_struct('encoded', {encoded}, 'scale', {scale})), b -> "
        f"IF(b.encoded != '' AND b.encoded RLIKE {BASE64} AND b.scale < 100, "
        f"transform(array({digits}), d -> {pointed})[0], NULL))[0]"
    )
