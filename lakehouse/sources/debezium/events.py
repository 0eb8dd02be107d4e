"""Read Debezium's JSON events, one a line, with or without schemas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING

from lakehouse.config.table import MAX_COLUMNS
from lakehouse.errors import UnreadableFileError
from lakehouse.iceberg import sql
from lakehouse.sources.debezium import encodings
from lakehouse.sources.layout import Field, Fields, Layout, Shape, column_name
from lakehouse.sources.listing import LandedFile
from lakehouse.sources.text import TextForm, sniff_text

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

ENVELOPE = "before: map<string,string>, after: map<string,string>, source: map<string,string>, op: string"
COLUMN_SCHEMA = "struct<field: string, type: string, name: string, parameters: map<string,string>>"
EVENT = (
    f"struct<{ENVELOPE}, payload: struct<{ENVELOPE}>, _malformed: string, "
    f"schema: struct<fields: array<struct<field: string, fields: array<{COLUMN_SCHEMA}>>>>>"
)
# In a binary column the placeholder is base64, like any other value.
PLACEHOLDERS = "'__debezium_unavailable_value', 'X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ=='"
TOMBSTONE = r'\A\s*(null|\{\s*"schema"\s*:\s*null\s*,\s*"payload"\s*:\s*null\s*\})?\s*\z'

# The place in the source's log, as text that sorts: PostgreSQL, MySQL, SQL Server, Oracle.
POSITION = """coalesce(
    lpad(_source.lsn, 20, '0'),
    lpad(regexp_extract(_source.file, '([0-9]+)$'), 12, '0') || lpad(_source.pos, 20, '0')
        || lpad(coalesce(_source.row, '0'), 12, '0'),
    lower(_source.commit_lsn || coalesce(_source.change_lsn, ''))
        || lpad(coalesce(_source.event_serial_no, '0'), 12, '0'),
    lpad(coalesce(_source.commit_scn, _source.scn), 24, '0') || lpad(_source.scn, 24, '0'))"""


@dataclass(frozen=True)
class DebeziumLayout(Layout):
    form: TextForm

    @property
    def is_plain(self) -> bool:
        return False

    def records(self, spark: SparkSession, files: Sequence[LandedFile], careful: bool) -> DataFrame:
        return self.form.lines(spark, files, careful).where(f"NOT _raw RLIKE {sql.text(TOMBSTONE)}")

    def fields(self, records: DataFrame, shape: Shape) -> Fields:
        events = _events(records, shape)
        survey = self._survey(events, shape)
        types = {column: kind for _, column, kind in survey}
        shape = shape.extended(types)
        spellings: dict[str, set[str]] = {}
        for field, column, _ in survey:
            spellings.setdefault(column, set()).add(field)

        def lookup(mapping: str, column: str) -> str:
            return f"coalesce({', '.join(f'{mapping}[{sql.text(field)}]' for field in sorted(spellings[column]))})"

        events = events.selectExpr(
            "*",
            *(f"{lookup('_row', column)} AS _j{index}" for index, column in enumerate(spellings)),
            *(f"{lookup('_types', column)} AS _k{index}" for index, column in enumerate(spellings)),
        )
        columns, faults, unchanged = {}, [], ["CAST(NULL AS string)"]
        for index, column in enumerate(spellings):
            text, fault = encodings.decode(f"_j{index}", f"_k{index}", column, shape)
            columns[column] = Field(f"IF(_j{index} IN ({PLACEHOLDERS}), NULL, {text})")
            faults.append(f"IF(_j{index} IN ({PLACEHOLDERS}), NULL, {fault})")
            unchanged.append(f"IF(_j{index} IN ({PLACEHOLDERS}), {sql.text(column)}, NULL)")
        envelope = (
            "CASE WHEN _op IS NULL THEN 'it is not a Debezium event on one line. Correct the line' "
            "WHEN _op NOT IN ('c', 'r', 'u', 'd', 't') THEN 'its op is not one of c, r, u, d, t and m. Correct it' END"
        )
        return Fields(
            events,
            columns,
            types,
            op="CASE WHEN _op IN ('c', 'r') THEN 'I' ELSE _op END",
            fault=f"coalesce({', '.join([envelope, *faults])})",
            position=POSITION,
            committed_at="timestamp_millis(nullif(try_cast(_source.ts_ms AS bigint), 0) % 253402300800000)",
            unchanged=f"nullif(to_json(array_compact(array({', '.join(unchanged)}))), '[]')",
        )

    def _survey(self, events: DataFrame, shape: Shape) -> list[tuple[str, str, str]]:
        """Each field's name, column and type. Any event may bring a new one."""
        named = events.selectExpr("explode(map_keys(_row)) AS field", "_types")
        described = named.selectExpr("field", "to_json(_types[field]) AS schema").distinct()
        found = described.limit(2 * MAX_COLUMNS).collect()
        if len({row.field for row in found}) > MAX_COLUMNS:
            raise UnreadableFileError(f"its events have over {MAX_COLUMNS} columns, which is the limit")
        survey = [
            (row.field, shape.column_for(row.field) or column_name(row.field), encodings.column_type(row.schema))
            for row in sorted(found, key=lambda row: (row.field, row.schema or ""))
        ]
        return [entry for entry in survey if entry[1]]


def _events(records: DataFrame, shape: Shape) -> DataFrame:
    parsed = records.selectExpr(
        "*", f"from_json(_raw, '{EVENT}', map('columnNameOfCorruptRecord', '_malformed')) AS _e"
    )

    def part(name: str) -> str:
        return f"IF(_e._malformed IS NULL, coalesce(_e.payload.{name}, _e.{name}), NULL)"

    described = "get(filter(_e.schema.fields, image -> image.field = 'after'), 0).fields"
    named = f"filter({described}, c -> c.field IS NOT NULL)"
    events = parsed.selectExpr(
        *records.columns,
        f"lower({part('op')}) AS _op",
        f"IF(lower({part('op')}) = 'd', {part('before')}, {part('after')}) AS _row",
        f"{part('source')} AS _source",
        f"map_from_entries(transform({named}, c -> struct(c.field, c))) AS _types",
    ).where("NOT _op <=> 'm'")
    if not shape.table.source.table:
        return events
    schema, _, table = shape.table.source.table.lower().rpartition(".")
    ours = [f"lower(_source.table) = {sql.text(table)}"]
    if schema:
        ours.append(f"lower(coalesce(_source.schema, _source.db)) = {sql.text(schema)}")
    return events.where(f"coalesce({sql.all_of(ours)}, true)")


def sniff_debezium(file: LandedFile, stream: IO[bytes], shape: Shape) -> DebeziumLayout:
    return DebeziumLayout(sniff_text(file, stream, shape.table.source.encoding)[0])
