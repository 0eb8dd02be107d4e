"""Describe Parquet files for a manifest, from their footers.

PyIceberg's own function takes a row group without bounds, as Arrow writes for long texts, for one without values.
"""

import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any

from pyiceberg.conversions import to_bytes
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat
from pyiceberg.typedef import Record
from pyiceberg.types import BinaryType, DecimalType, DoubleType, FloatType, NestedField, StringType
from pyiceberg.utils.truncate import truncate_upper_bound_binary_string, truncate_upper_bound_text_string

from lakehouse.iceberg.data_files import Written
from lakehouse.iceberg.snapshots import StoredTable

METRICS = "write.metadata.metrics"
# Iceberg keeps statistics for this many fields, and for any other that is named.
INFERRED_STATISTICS = 100


def described(stored: StoredTable, files: Sequence[Written]) -> list[DataFile]:
    """Return the files with statistics for their top-level columns, as the table's properties ask."""
    fields = {}
    for place, field in enumerate(stored.iceberg.schema().fields):
        inferred = "truncate(16)" if place < INFERRED_STATISTICS else "none"
        default = stored.properties.get(f"{METRICS}.default", inferred)
        mode = stored.properties.get(f"{METRICS}.column.{field.name}", default).lower()
        if field.field_type.is_primitive and mode != "none":
            fields[field.name] = field, mode
    return [_described(file, fields, stored.iceberg.spec().spec_id) for file in files]


def _described(file: Written, fields: dict[str, tuple[NestedField, str]], spec_id: int) -> DataFile:
    footer = file.footer
    groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
    sizes, values, nulls, lower, upper = {}, {}, {}, {}, {}
    for place in range(footer.num_columns):
        column = footer.schema.column(place)
        if column.path != column.name or column.name not in fields:
            continue
        field, mode = fields[column.name]
        chunks = [group.column(place) for group in groups]
        found = [chunk.statistics for chunk in chunks]
        sizes[field.field_id] = sum(chunk.total_compressed_size for chunk in chunks)
        values[field.field_id] = footer.num_rows
        if not all(one and one.has_null_count for one in found):
            continue
        nulls[field.field_id] = sum(one.null_count for one in found)
        with_values = [one for one, group in zip(found, groups, strict=True) if one.null_count < group.num_rows]
        is_bounded = with_values and all(one.has_min_max for one in with_values)
        # A footer does not count NaN, which sorts above every bound.
        if is_bounded and mode != "counts" and not isinstance(field.field_type, FloatType | DoubleType):
            least = min(_value(field, one.min_raw) for one in with_values)
            greatest = max(_value(field, one.max_raw) for one in with_values)
            least, greatest = _truncated(least, greatest, mode)
            lower[field.field_id] = to_bytes(field.field_type, least)  # type: ignore[arg-type]
            if greatest is not None:
                upper[field.field_id] = to_bytes(field.field_type, greatest)  # type: ignore[arg-type]
    firsts = (group.column(0) for group in groups)
    described = DataFile.from_args(
        content=DataFileContent.DATA,
        file_path=file.url,
        file_format=FileFormat.PARQUET,
        partition=Record(*file.partition),
        record_count=footer.num_rows,
        file_size_in_bytes=file.size,
        column_sizes=sizes,
        value_counts=values,
        null_value_counts=nulls,
        lower_bounds=lower,
        upper_bounds=upper,
        split_offsets=[
            one.dictionary_page_offset if one.has_dictionary_page else one.data_page_offset for one in firsts
        ],
    )
    described.spec_id = spec_id
    return described


def _value(field: NestedField, raw: Any) -> Any:
    kind = field.field_type
    if isinstance(kind, DecimalType):
        unscaled = int.from_bytes(raw, "big", signed=True) if isinstance(raw, bytes) else raw
        return Decimal(f"{unscaled}e-{kind.scale}")
    if isinstance(kind, StringType):
        return raw.decode()
    return bytes(raw) if isinstance(kind, BinaryType) else raw


def _truncated(least: Any, greatest: Any, mode: str) -> tuple[Any, Any]:
    width = re.fullmatch(r"truncate\((\d+)\)", mode)
    if not (width and isinstance(least, str | bytes)):
        return least, greatest
    if isinstance(least, bytes):
        return least[: int(width[1])], truncate_upper_bound_binary_string(greatest, int(width[1]))
    above = truncate_upper_bound_text_string(greatest, int(width[1]))
    # One step above U+D7FF is a surrogate, which UTF-8 lacks.
    return least[: int(width[1])], None if above is None or "\ud800" in above else above
