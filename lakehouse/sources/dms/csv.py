"""Read DMS's CSV files, and the same as people save them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lakehouse.iceberg import sql
from lakehouse.sources.dms.csv_syntax import Dialect
from lakehouse.sources.layout import Field, Fields, Layout, Shape
from lakehouse.sources.listing import LandedFile
from lakehouse.sources.text import TextForm

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession


@dataclass(frozen=True)
class CsvLayout(Layout):
    form: TextForm
    dialect: Dialect
    slots: tuple[str | None, ...]
    """The column of each field."""
    op_at: int | None
    min_width: int
    """Fields past this many may be absent."""
    header_line: int = 0
    shared: bool = False
    """Rows start with `op,table,schema`, and those of other tables are left for them."""

    @property
    def is_plain(self) -> bool:
        return self.dialect.delimiter != ";"  # where semicolons separate, 1.234 may be a thousand

    def records(self, spark: SparkSession, files: Sequence[LandedFile], careful: bool) -> DataFrame:
        lines = self.form.lines(spark, files, careful).where(f"_line > {self.header_line}")
        records = self.dialect.join_lines(lines, self.form.line_end) if careful else lines
        return records.where(f"NOT {self.dialect.is_blank('_raw')}").selectExpr(
            "_url", "_line", "IF(endswith(_raw, '\r'), rtrim('\r', _raw), _raw) AS _raw", "_fault"
        )

    def fields(self, records: DataFrame, shape: Shape) -> Fields:
        null_value = shape.table.source.null_value
        records = records.selectExpr("*", f"{self.dialect.split('_raw')} AS _fields")
        if self.shared:
            records = records.where(self._is_for(shape.table.source.table or shape.table.name))

        def value(index: int, null_value: str | None = None) -> str:
            return self.dialect.unquote(f"get(_fields, {index})", null_value)

        width = len(self.slots)
        unnamed = [i for i in range(3 * self.shared, width) if self.slots[i] is None and i != self.op_at]
        expected = sql.text(f" fields where {width} are expected. Correct the row")
        columns = {shape.table.renamed.get(s, s): Field(value(i, null_value)) for i, s in enumerate(self.slots) if s}
        return Fields(
            records,
            columns,
            dict.fromkeys(columns, "string"),
            op="'I'" if self.op_at is None else value(self.op_at),
            fault=(
                "CASE WHEN _fields IS NULL THEN 'a quoted value is not closed, or text follows it. Correct the quotes' "
                f"WHEN size(_fields) NOT BETWEEN {self.min_width} AND {width} "
                f"THEN 'it has ' || size(_fields) || {expected} "
                f"WHEN {sql.any_of(f'trim({value(index)}) != {sql.text(str())}' for index in unnamed)} "
                "THEN 'it has a value beyond the named columns. Correct the row' END"
            ),
            point_is_ambiguous=not self.is_plain,
        )

    def _is_for(self, source_table: str) -> str:
        schema, _, table = source_table.lower().rpartition(".")
        wanted = {1: table, 2: schema} if schema else {1: table}
        named = (
            f"lower({self.dialect.unquote(f'get(_fields, {i})', None)}) = {sql.text(v)}" for i, v in wanted.items()
        )
        return f"coalesce({sql.all_of(named)}, true)"  # a row too broken to name its table is quarantined
