"""RFC 4180 in Spark SQL.

Spark's CSV reader gives neither line numbers nor raw text, and reads a whole file differently once one value has a
line break. So files come through its text reader, and these expressions join and split the lines.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from lakehouse.iceberg import sql
from lakehouse.sources.layout import MAX_ROW_BYTES, TOO_LARGE

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

# Possessive throughout: Java's matcher recurses on anything else, and a long value would overflow its stack.
QUOTED_TEXT = '(?:[^"]++|"")*+'
FILLERS = ' \t\r\x1a"'  # 0x1A ends a file on DOS


@dataclass(frozen=True)
class Dialect:
    delimiter: str = ","
    padded: bool = False
    """Spaces follow every delimiter, so they are layout and not part of the values."""

    @property
    def _separator(self) -> str:
        return f"\\x{{{ord(self.delimiter):x}}}"

    @property
    def _pad(self) -> str:
        return " *+" if self.padded else ""

    @property
    def _field(self) -> str:
        return f'(?:{self._pad}"{QUOTED_TEXT}" *+|(?!{self._pad}")[^{self._separator}]*+)'

    def split(self, record: str) -> str:
        """The record's fields, still quoted; null if its quotes are not in order."""
        each = sql.text(f"({self._field}){self._separator}")
        plain = self.delimiter if self.delimiter in ",;\t" else self._separator  # one character splits fastest
        return (
            f"CASE WHEN NOT contains({record}, '\"') THEN split({record}, {sql.text(plain)}) "
            f"WHEN {self._is_whole(record)} THEN regexp_extract_all({record} || {sql.text(self.delimiter)}, {each}) END"
        )

    def unquote(self, field: str, null_value: str | None) -> str:
        """Quotes tell an empty string from a null."""
        field = f"trim({field})" if self.padded else field
        inner = f"substring(rtrim({field}), 2, length(rtrim({field})) - 2)"
        return (
            f"CASE WHEN startswith({field}, '\"') THEN replace({inner}, '\"\"', '\"') "
            f"WHEN {field} != {sql.text(null_value or '')} THEN {field} END"
        )

    def is_blank(self, record: str) -> str:
        return f"ltrim({sql.text(self.delimiter + FILLERS)}, {record}) = ''"

    def _is_whole(self, record: str) -> str:
        whole = f"\\A{self._field}(?:{self._separator}{self._field})*+\\r?\\z"
        return f"{record} RLIKE {sql.text(whole)}"

    def join_lines(self, lines: DataFrame, line_end: str) -> DataFrame:
        """Join the lines that a quoted value spans. Where the quotes make no sense, the lines stay apart."""
        opens = f'(?:{self._field}{self._separator})*+{self._pad}"{QUOTED_TEXT}\\z'
        stays = f'{QUOTED_TEXT}(?:\\z|" *+{self._separator}{opens})'
        start = "\\A"
        # A line either flips whether we are inside quotes, keeps it, or sets it whatever it was before.
        so_far = "OVER (PARTITION BY _url ORDER BY _line ROWS UNBOUNDED PRECEDING)"
        marked = (
            lines.selectExpr(
                "*",
                f"contains(_raw, '\"') AND _raw RLIKE {sql.text(start + opens)} AS _opens",
                f"NOT contains(_raw, '\"') OR _raw RLIKE {sql.text(start + stays)} AS _stays",
            )
            .selectExpr(
                "*",
                f"count_if(_opens AND NOT _stays) {so_far} AS _flips",
                f"sum(octet_length(_raw) + 1L) {so_far} AS _bytes",
            )
            .selectExpr(
                "*",
                f"(_flips + coalesce(last(IF(_opens = _stays, _flips + int(_opens), NULL), true) {so_far}, 0)) % 2 = 1"
                " AS _open_after",
            )
            .selectExpr("*", "lag(_open_after, 1, false) OVER (PARTITION BY _url ORDER BY _line) AS _open_before")
            .selectExpr(
                "*",
                f"max(IF(_open_before, NULL, _line)) {so_far} AS _first",
                f"_bytes - max(IF(_open_before, NULL, _bytes - octet_length(_raw) - 1)) {so_far} AS _size",
            )
        )
        parts = f"array_sort(collect_list(struct(_line, _raw, _fault)) FILTER (WHERE _size <= {MAX_ROW_BYTES}))"
        fault = f"IF(max(_size) > {MAX_ROW_BYTES}, {sql.text(TOO_LARGE)}, max(_fault))"
        record = "array(struct(_first AS _line, _joined AS _raw, _fault))"
        joined = (
            marked.where("_open_before OR _open_after")
            .groupBy("_url", "_first")
            .agg(sql.column(lines, f"{parts} AS _parts"), sql.column(lines, f"{fault} AS _fault"))
            .selectExpr("*", f"array_join(_parts._raw, {sql.text(line_end)}) AS _joined")
            .selectExpr(
                "_url", f"inline(IF({self._is_whole('_joined')} OR _fault <=> {sql.text(TOO_LARGE)}, {record}, _parts))"
            )
        )
        return marked.where("NOT (_open_before OR _open_after)").select(*lines.columns).unionByName(joined)
