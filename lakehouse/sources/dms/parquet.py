"""Read DMS's Parquet files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from lakehouse.errors import UnreadableFileError
from lakehouse.iceberg import sql
from lakehouse.sources.layout import RECORD_NUMBER, Field, Fields, Layout, Shape, load, url_of_record
from lakehouse.sources.listing import LandedFile

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

DIGITS = {"s": 0, "ms": 3, "us": 6, "ns": 9}
PLAIN_TYPES = {
    **dict.fromkeys(("int8", "int16", "int32", "uint8", "uint16"), "int"),
    **dict.fromkeys(("int64", "uint32"), "bigint"),
    **dict.fromkeys(("string", "large_string", "extension<arrow.json>"), "string"),
    **dict.fromkeys(("binary", "large_binary", "fixed_size_binary"), "binary"),
    **{"uint64": "decimal(20,0)", "bool": "boolean", "float": "float", "double": "double", "date32": "date"},
}


class ParquetField(NamedTuple):
    name: str
    type: str
    """The column type that holds it."""
    stored: str
    """What Spark reads it as."""
    digits: int | None = None
    """For times that Spark reads as numbers: how many digits of a second they count."""

    def value(self, column: str) -> Field:
        if self.stored == "void":
            return Field("CAST(NULL AS string)")
        if self.type == "uuid":
            groups = sql.text("(.{8})(.{4})(.{4})(.{4})(.{12})")
            return Field(f"regexp_replace(lower(hex({column})), {groups}, '$1-$2-$3-$4-$5')")
        if self.digits is None:
            return Field(column, self.type)
        fraction = f"pmod({column}, {10**self.digits})"
        pattern = "HH:mm:ss" if self.type == "time" else "yyyy-MM-dd HH:mm:ss"
        whole = f"date_format(timestamp_seconds(({column} - {fraction}) div {10**self.digits}), '{pattern}')"
        return Field(f"{whole} || '.' || lpad({fraction}, {self.digits}, '0')")


@dataclass(frozen=True)
class ParquetLayout(Layout):
    stored: tuple[ParquetField, ...]
    slots: tuple[str | None, ...]
    op_at: int | None

    def records(self, spark: SparkSession, files: Sequence[LandedFile], careful: bool) -> DataFrame:
        present = [field for field in self.stored if field.stored != "void"]
        schema = ", ".join(f"{sql.name(field.name)} {field.stored}" for field in present)
        return load(spark.read.format("parquet").schema(schema), files).selectExpr(
            f"{url_of_record(files)} AS _url",
            f"{RECORD_NUMBER} AS _line",
            f"to_json(struct({sql.names(field.name for field in present)})) AS _raw",
            "CAST(NULL AS string) AS _fault",
            *(f"{sql.name(field.name)} AS _p{index}" for index, field in enumerate(self.stored) if field in present),
        )

    def fields(self, records: DataFrame, shape: Shape) -> Fields:
        values = [field.value(f"_p{index}") for index, field in enumerate(self.stored)]
        columns = {slot: value for slot, value in zip(self.slots, values, strict=True) if slot}
        types = {slot: field.type for slot, field in zip(self.slots, self.stored, strict=True) if slot}
        return Fields(records, columns, types, "'I'" if self.op_at is None else values[self.op_at].sql)


def parquet_fields(stream: IO[bytes]) -> tuple[ParquetField, ...]:
    import pyarrow
    from pyarrow.parquet import ParquetFile

    try:
        file = ParquetFile(stream)
    except (pyarrow.ArrowException, OSError) as error:
        raise UnreadableFileError(f"it is not whole Parquet ({error}). Deliver it again") from None
    legacy = {column.name for column in file.schema if column.physical_type == "INT96"}
    return tuple(_field(field.name, field.type, field.name in legacy) for field in file.schema_arrow)


def sniff_parquet(file: LandedFile, stream: IO[bytes], shape: Shape) -> ParquetLayout:
    stored = parquet_fields(stream)
    names = [field.name for field in stored]
    op_at = shape.op_position(names, starts_with_ops=False)
    return ParquetLayout(stored, shape.match(names, op_at), op_at)


def _field(name: str, arrow: Any, is_int96: bool) -> ParquetField:
    kind = str(arrow).partition("[")[0].partition("(")[0]
    if kind.startswith("dictionary"):
        return _field(name, arrow.value_type, is_int96)
    if kind in PLAIN_TYPES:
        return ParquetField(name, PLAIN_TYPES[kind], PLAIN_TYPES[kind])
    if kind.startswith("decimal") and arrow.precision <= 38:
        decimal = f"decimal({arrow.precision},{arrow.scale})"
        return ParquetField(name, decimal, decimal)
    if kind in ("time32", "time64"):
        return ParquetField(name, "time", "int" if kind == "time32" else "bigint", max(3, DIGITS[arrow.unit]))
    if kind == "timestamp" and arrow.unit == "ns" and not is_int96:
        return ParquetField(name, "timestamp", "bigint", 9)
    if kind == "timestamp":
        return ParquetField(name, "timestamp", "timestamp" if arrow.tz or is_int96 else "timestamp_ntz")
    if kind == "extension<arrow.uuid>":
        return ParquetField(name, "uuid", "binary")
    if kind == "null":
        return ParquetField(name, "string", "void")
    raise UnreadableFileError(f"its column `{name}` is {arrow}, which no column type holds. Export it as text")
