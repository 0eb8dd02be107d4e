"""The first rows of a file that no table has been declared for yet."""

import json
import re
from dataclasses import dataclass, field
from typing import IO, Any

from lakehouse.sources import formats
from lakehouse.sources.debezium import encodings
from lakehouse.sources.dms import csv_sniff
from lakehouse.sources.dms.parquet import parquet_fields
from lakehouse.sources.layout import OP_NAMES, OPS, is_op, simplified
from lakehouse.sources.listing import FULL_LOAD, LandedFile
from lakehouse.sources.text import sniff_text

MAX_ROWS = 5000


@dataclass
class FileSample:
    is_load: bool
    names: list[str] | None
    rows: list[list[str | None]]
    ops: list[str] = field(default_factory=list)
    types: dict[str, str] = field(default_factory=dict)
    """For the columns whose type the file states."""
    is_debezium: bool = False


def sample(file: LandedFile, stream: IO[bytes]) -> FileSample:
    is_load = bool(FULL_LOAD.search(file.path))
    if formats.is_parquet(file):
        return _without_ops(_parquet(stream, is_load))
    form, text = sniff_text(file, stream, None)
    if text.lstrip().startswith("{"):
        return _debezium(text)
    rows = [row.cells for row in csv_sniff.samples(text, form, None, MAX_ROWS)[0].rows]
    width = max(map(len, rows), key=[len(row) for row in rows].count, default=0)
    rows = [row for row in rows if len(row) == width]
    names = rows.pop(0) if rows and _is_header(rows) else None
    return _without_ops(FileSample(is_load, names, [[cell or None for cell in row] for row in rows]))


def _is_header(rows: list[list[str]]) -> bool:
    """All its cells are distinct words, and it is headed `Op` or stands above a column of numbers or dates."""
    first, rest = rows[0], rows[1:50]
    if is_op(first[0]) or len(set(first)) < len(first) or not all(re.fullmatch(r"[^\W\d][\w .$#-]*", c) for c in first):
        return False
    numeric = (all(re.fullmatch(r"[\d .:+-]+", row[index]) for row in rest) for index in range(len(first)))
    return simplified(first[0]) in OP_NAMES or (bool(rest) and any(numeric))


def _without_ops(found: FileSample) -> FileSample:
    named = found.names is not None and simplified(found.names[0]) in OP_NAMES
    if named or (found.names is None and found.rows and all(is_op(row[0]) for row in found.rows)):
        found.names = found.names and found.names[1:]
        found.ops = [OPS.get(str(row.pop(0)).strip().upper(), "I") for row in found.rows]
    else:
        found.ops = ["I"] * len(found.rows)
    return found


def _parquet(stream: IO[bytes], is_load: bool) -> FileSample:
    from pyarrow.parquet import ParquetFile

    fields = parquet_fields(stream)
    batch = next(ParquetFile(stream).iter_batches(MAX_ROWS), None)
    rows = [
        [None if value is None else str(value) for value in row.values()]
        for row in (batch.to_pylist() if batch else [])
    ]
    return FileSample(
        is_load, [field.name for field in fields], rows, types={field.name: field.type for field in fields}
    )


def _debezium(text: str) -> FileSample:
    images: list[dict[str, Any]] = []
    found = FileSample(False, None, [], is_debezium=True)
    for line in text.split("\n")[:MAX_ROWS]:
        try:
            event = json.loads(line)
            payload = event.get("payload", event)
            image = dict(payload["before"] if payload["op"] == "d" else payload["after"])
        except (ValueError, AttributeError, KeyError, TypeError):  # tombstones, truncates and damage say nothing
            continue
        images.append(image)
        found.ops.append({"c": "I", "r": "I"}.get(payload["op"], payload["op"].upper()))
        found.types |= {
            name: "string" for name, value in image.items() if isinstance(value, str) and name not in found.types
        }
        for part in (event.get("schema") or {}).get("fields", []):
            if part.get("field") == "after":
                found.types |= {column["field"]: encodings.column_type(json.dumps(column)) for column in part["fields"]}
    found.names = list(dict.fromkeys(name for image in images for name in image))
    found.rows = [[None if image.get(name) is None else str(image[name]) for name in found.names] for image in images]
    return found
