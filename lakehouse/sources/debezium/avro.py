"""Read an Avro container as records with a Kafka Connect schema, and with values as Connect would give them."""

import base64
import json
from collections.abc import Iterator
from typing import IO, Any

import fastavro

from lakehouse.errors import UnreadableFileError
from lakehouse.sources.debezium.records import Record

PHYSICAL_TYPES = {"int": "int32", "long": "int64", "fixed": "bytes", "enum": "string", "null": "string"}
# For files whose writer left out Connect's own name.
LOGICAL_NAMES = {
    "decimal": "Decimal",
    "uuid": "Uuid",
    "date": "Date",
    **{"time-millis": "Time", "time-micros": "MicroTime"},
    **{"timestamp-millis": "Timestamp", "timestamp-micros": "MicroTimestamp", "timestamp-nanos": "NanoTimestamp"},
}


def records(stream: IO[bytes]) -> Iterator[Record]:
    """Yield the container's records."""
    blocks: Any = fastavro.block_reader(stream)
    written = json.loads(blocks.metadata["avro.schema"])
    schema = json.dumps(connect_schema(written)).encode()
    # Python's own dates cannot hold `infinity`, so times stay the numbers that they are in JSON too.
    physical = fastavro.parse_schema(_without_logical_types(written), _ignore_default_error=True)
    number = 0
    try:
        for block in blocks:
            for _ in range(block.num_records):
                number, start = number + 1, block.bytes_.tell()
                payload = fastavro.schemaless_reader(block.bytes_, physical)
                yield Record(number, block.bytes_.tell() - start, schema=schema, payload=payload)
            if block.bytes_.read(1):
                raise ValueError("a block has more records than it counts")
    except ValueError as error:
        if "need to install" not in str(error):
            raise
        raise UnreadableFileError(f"{error}. Or set the sink's `avro.codec` to deflate") from None


def connect_schema(schema: Any) -> dict[str, Any]:
    """Return the Kafka Connect schema that an Avro schema was made from."""
    return _translated(schema, {})


def _translated(schema: Any, named: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """Translate one type. `named` gathers the records that later fields may refer to."""
    if isinstance(schema, list):
        members = [_translated(member, named) for member in schema if member != "null"]
        return {**(members[0] if len(members) == 1 else {"type": "string"}), "optional": "null" in schema}
    if isinstance(schema, str):
        return named.get(schema.rpartition(".")[2]) or {"type": PHYSICAL_TYPES.get(schema, schema), "optional": False}
    physical = schema["type"]
    translated = {**_translated(physical, named), "name": _logical_name(schema), "parameters": _parameters(schema)}
    if physical == "record":
        translated |= {"type": "struct", "fields": [_field(field, named) for field in schema["fields"]]}
    elif physical == "array":
        translated["items"] = _translated(schema["items"], named)
    elif physical == "map":
        translated |= {"keys": {"type": "string"}, "values": _translated(schema["values"], named)}
    if "connect.default" in schema:
        translated["default"] = _default(schema["connect.default"], translated["type"])
    if "name" in schema:
        named[schema["name"].rpartition(".")[2]] = translated
    return translated


def _field(field: dict[str, Any], named: dict[str, dict[str, Any]]) -> dict[str, Any]:
    return {**_translated(field["type"], named), "field": field["name"]}


def _logical_name(schema: dict[str, Any]) -> Any:
    if schema["type"] == "record" and schema["name"].endswith("VariableScaleDecimal"):
        return "VariableScaleDecimal"
    return schema.get("connect.name") or LOGICAL_NAMES.get(schema.get("logicalType", "").removeprefix("local-"))


def _parameters(schema: dict[str, Any]) -> Any:
    if schema.get("logicalType") != "decimal":
        return schema.get("connect.parameters")
    own = {"scale": schema.get("scale", 0), "connect.decimal.precision": schema["precision"]}
    return own | schema.get("connect.parameters", {})


def _default(value: Any, physical: str) -> Any:
    """Return a default as JSON events have it. Avro writes a byte as the character with its number."""
    if physical == "bytes" and isinstance(value, str):
        return base64.b64encode(value.encode("latin-1")).decode()
    return value


def _without_logical_types(schema: Any) -> Any:
    if isinstance(schema, list):
        return [_without_logical_types(member) for member in schema]
    if isinstance(schema, dict):
        return {key: _without_logical_types(value) for key, value in schema.items() if key != "logicalType"}
    return schema
