"""Hash a table's rows in the same way in its source and in Spark, so that only those which may differ are fetched.

A row's hash also chooses its bucket, which needs no key and no collation. A value that the two sides spell otherwise
only has its bucket fetched.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import pyarrow as pa

from lakehouse.iceberg import sql

COLUMNS_AT_A_TIME = 48
"""A function of PostgreSQL's takes 100 arguments."""
TRIMMED = "CASE WHEN instr({0}, '.') > 0 THEN trim(TRAILING '.' FROM trim(TRAILING '0' FROM {0})) ELSE {0} END"
KINDS: dict[str, Callable[[pa.DataType], bool]] = {
    "flag": pa.types.is_boolean,
    "decimal": pa.types.is_decimal,
    "float": pa.types.is_floating,
    "timestamp": pa.types.is_timestamp,
    "binary": pa.types.is_binary,
    "nested": pa.types.is_nested,
}


class Dialect(NamedTuple):
    """Pieces of SQL, in which `{0}` stands for a value."""

    quoted: Callable[[str], str]
    spellings: Mapping[str, str]
    """For those of the `KINDS` whose own text will not do. A fraction has no zeros at its end."""
    text: str
    hash: str
    """The first 60 bits of a text's SHA-256."""

    def row_hash(self, columns: Mapping[str, pa.DataType]) -> str:
        """Return SQL for the hash of these columns, which have their types in the lake."""
        values = [f"{self._spelt(name, kind)}, {self._is_null(name)}" for name, kind in columns.items()]
        starts = range(0, len(values), COLUMNS_AT_A_TIME)
        texts = [_joined(values[start : start + COLUMNS_AT_A_TIME]) for start in starts]
        return self.hash.format(texts[0] if len(texts) == 1 else _joined(texts))

    def _spelt(self, name: str, kind: pa.DataType) -> str:
        spelling = next((self.spellings[one] for one in self.spellings if KINDS[one](kind)), "{0}")
        return self.text.format(spelling.format(self.quoted(name)))

    def _is_null(self, name: str) -> str:
        return f"CASE WHEN {self.quoted(name)} IS NULL THEN 'n' ELSE '' END"


SPARK = Dialect(
    sql.name,
    {
        "flag": "int({0})",
        "decimal": TRIMMED.format("string({0})"),
        "float": TRIMMED.format("string(double({0}))"),
        "binary": "lower(hex({0}))",
        "nested": "to_json({0})",
    },
    "string({0})",
    "bigint(conv(left(sha2({0}, 256), 15), 16, 10))",
)


def totals(rows: str, row_hash: str, buckets: int) -> str:
    """Return a query of how many `rows` each bucket has, and of their hashes' sum."""
    hashes = f"(SELECT {row_hash} AS h FROM {rows} LIMIT {2**63 - 1}) AS hashes"  # so that each is hashed once
    sums = f"mod(h, {buckets}) AS _cdc_bucket, count(*) AS _cdc_size, sum(h >> 24) AS _cdc_sum"
    return f"(SELECT {sums} FROM {hashes} GROUP BY 1) AS t"


def is_among(row_hash: str, buckets: int, chosen: list[int]) -> str:
    """Return SQL for whether a row is in one of the chosen buckets."""
    return f"mod({row_hash}, {buckets}) IN ({', '.join(map(str, chosen))})"


def _joined(values: list[str]) -> str:
    return f"concat_ws('\x1f', {', '.join(values)})"
