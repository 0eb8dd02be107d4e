"""A report's totals: one row for each group, from which Spark's own result follows exactly. Their SQL and their file.

Counts, and sums and averages of exact numbers, are kept as counts and sums, which changed rows adjust. If a report
has any other measure, all are kept as they are, and a group that changes is computed again.

The file lies in the report's folder. It says which query and input snapshots it is for, so it needs no commit: one
that is missing, stale or torn by two writers only costs a full refresh. No snapshot refers to it, so an erase removes
it with the other stray Avro files.
"""

from __future__ import annotations

import hashlib
import io
import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import fastavro
import pyarrow as pa

from lakehouse.columns.column_types import MAX_PRECISION
from lakehouse.derived.grouped_query import Grouped, Measure, key, measure
from lakehouse.iceberg import sql
from lakehouse.iceberg.snapshots import StoredTable

SIGN = "_cdc_sign"
"""1 for a row that was added, and -1 for one that was removed."""
ROWS, KEPT, IS_EXACT = "_cdc_rows", "_cdc_kept", "_cdc_is_exact"
INTEGERS = ("tinyint", "smallint", "int", "bigint")
# Spark's minus sign rounds a decimal to this many digits.
EXACTLY_NEGATED_DIGITS = 34
# Spark averages integers, and decimals of up to this precision, in doubles. Those add exactly up to 2^53.
AVERAGED_IN_DOUBLES = 11
EXACT_IN_DOUBLES = 2**52
# The precision plus the scale, up to which a wider decimal's average can be rounded as Spark does within 38 digits.
MAX_AVERAGED_DIGITS = 29
FILE = "metadata/lakehouse-totals.avro"
FIELDS = {"about": "string", "totals": "bytes", "digest": "string"}
SCHEMA = {"type": "record", "name": "totals", "fields": [{"name": name, "type": kind} for name, kind in FIELDS.items()]}
logger = logging.getLogger(__name__)


class Number(NamedTuple):
    """An exact type. Integers have no precision."""

    precision: int | None
    scale: int

    @property
    def sum_type(self) -> str:
        return f"decimal({min(self.precision + 10, MAX_PRECISION)},{self.scale})" if self.precision else "bigint"

    @property
    def is_averaged_in_doubles(self) -> bool:
        return self.precision is None or self.precision <= AVERAGED_IN_DOUBLES


class Total(NamedTuple):
    name: str
    of_rows: str
    """An aggregate over the input."""
    of_change: str
    """What one changed row contributes, given its SIGN."""
    combined: str


@dataclass(frozen=True)
class Totals:
    """Writes the SQL that sets a grouped query's totals up, adjusts them, and gives the report's rows."""

    query: Grouped
    types: Sequence[str] | None
    """Spark's type of each measure's argument, if the totals go by delta."""

    @cached_property
    def keys(self) -> list[str]:
        return [key(index) for index in range(len(self.query.keys))]

    @property
    def names(self) -> list[str]:
        return [*self.keys, *(total.name for total in self._totals)]

    def of_rows(self, source: str, where: str = "true") -> str:
        """Return a query for the totals of the input's rows."""
        values = [*self._named_keys, *(f"{total.of_rows} AS {total.name}" for total in self._totals)]
        return f"SELECT {', '.join(values)} {source} WHERE {sql.all_of([self.query.where, where])} {self._group_by}"

    def adjusted(self, earlier: str, sources: Sequence[str], as_one_task: bool) -> str:
        """Return a query for the totals in `earlier`, with the signed rows of `sources` added in."""
        changes = [*self.query.keys, *(total.of_change for total in self._totals)]
        both = f"SELECT {', '.join(self.names)} FROM {earlier}{self._union(changes, sources)}"
        combined = [*self.keys, *(f"{total.combined} AS {total.name}" for total in self._totals)]
        # In one partition, Spark needs no shuffle and so runs one job.
        rows = f"SELECT /*+ COALESCE(1) */ * FROM ({both})" if as_one_task else both
        return f"SELECT {', '.join(combined)} FROM ({rows}) {self._group_by}"

    def touched(self, earlier: str, sources: Sequence[str]) -> str:
        """Return a query for the keys, as text, of the groups that the rows of `sources` are in, and their sizes."""
        keys = ", ".join(self.keys)
        changes = self._union([*self.query.keys, "0", "true"], sources)
        both = f"SELECT {keys}, {ROWS}, false AS is_touched FROM {earlier}{changes}"
        return (
            f"SELECT {', '.join(f'string({name}) AS {name}' for name in self.keys)}, {ROWS} FROM ("
            f"SELECT {keys}, sum({ROWS}) AS {ROWS} FROM (SELECT /*+ COALESCE(1) */ * FROM ({both})) "
            f"{self._group_by} HAVING max(is_touched))"
        )

    def recomputed(self, earlier: str, source: str, values: Mapping[str, tuple[str, set[str | None]]]) -> str:
        """Return a query for the totals, taken afresh for groups with these values, of this type, in each key."""

        def is_touched(expressions: Sequence[str]) -> str:
            return sql.all_of(_is_among(one, *values[name]) for one, name in zip(expressions, self.keys, strict=True))

        return (
            f"SELECT {', '.join(self.names)} FROM {earlier} WHERE ({is_touched(self.keys)}) IS NOT TRUE "
            f"UNION ALL {self.of_rows(source, is_touched(self.query.keys))}"
        )

    def with_results(self, totals: str) -> str:
        """Return a query for the totals and, where KEPT, the report's columns after them."""
        measures = [f"{value} AS {measure(index)}" for index, value in enumerate(self._measures())]
        exact = sql.all_of([f"{ROWS} >= 0", *self._exactness()])
        # A report without groups has its one row even when its input has none.
        present = f"{ROWS} != 0" if self.keys else "true"
        measured = f"SELECT {', '.join(['*', *measures])} FROM ({totals}) WHERE {present}"
        kept = f"SELECT *, ({self.query.having}) IS TRUE AS {KEPT} FROM ({measured})"
        outputs = [f"IF({KEPT}, {value}, NULL) AS _cdc_output_{i}" for i, value in enumerate(self.query.outputs)]
        return f"SELECT {', '.join([*self.names, KEPT, f'{exact} AS {IS_EXACT}', *outputs])} FROM ({kept})"

    def _union(self, values: Sequence[str], sources: Sequence[str]) -> str:
        return "".join(f" UNION ALL SELECT {', '.join(values)} {one} WHERE {self.query.where}" for one in sources)

    @property
    def _named_keys(self) -> list[str]:
        return [f"{value} AS {name}" for value, name in zip(self.query.keys, self.keys, strict=True)]

    @property
    def _group_by(self) -> str:
        return f"GROUP BY {', '.join(str(index + 1) for index in range(len(self.keys)))}" if self.keys else ""

    @cached_property
    def _totals(self) -> list[Total]:
        totals = [Total(ROWS, "count(*)", SIGN, f"coalesce(sum({ROWS}), 0)")]
        if self.types is None:
            return totals + [Total(f"_cdc_value_{i}", one.call, "", "") for i, one in enumerate(self.query.measures)]
        for index, one, number in self._by_delta():
            count, total, largest = _names(index)
            if one.argument != "1" or one.function != "count":
                contribution = f"{SIGN} * int(({one.argument}) IS NOT NULL)"
                totals.append(Total(count, f"count({one.argument})", contribution, f"coalesce(sum({count}), 0)"))
            if number:
                value = f"CAST({one.argument} AS {number.sum_type})"
                signed = f"IF({SIGN} > 0, {value}, {_negated(value, number)})"
                combined = f"CAST(sum({total}) AS {number.sum_type})"
                totals.append(Total(total, f"sum({one.argument})", signed, combined))
            if number and one.function == "avg" and number.is_averaged_in_doubles:
                extreme = f"greatest(double(max({one.argument})), -double(min({one.argument})))"
                totals.append(Total(largest, extreme, f"abs(double({one.argument}))", f"max({largest})"))
        return totals

    def _by_delta(self) -> Iterator[tuple[int, Measure, Number | None]]:
        for index, (one, kind) in enumerate(zip(self.query.measures, self.types or (), strict=False)):
            yield index, one, None if one.function == "count" else _number(kind)

    def _measures(self) -> Iterator[str]:
        if self.types is None:
            yield from (f"_cdc_value_{index}" for index in range(len(self.query.measures)))
        for index, one, number in self._by_delta():
            count, total, _ = _names(index)
            if number is None:
                yield ROWS if one.argument == "1" else count
            else:
                yield f"IF({count} = 0, NULL, {total if one.function == 'sum' else _average(total, count, number)})"

    def _exactness(self) -> Iterator[str]:
        """Yield the conditions on which Spark's sums in doubles are exact, in whatever order it adds."""
        for index, one, number in self._by_delta():
            if number and one.function == "avg" and number.is_averaged_in_doubles:
                count, _, largest = _names(index)
                yield f"coalesce({count} * {largest} * 1e{number.scale}, 0) < {EXACT_IN_DOUBLES}"


def can_go_by_delta(measures: Sequence[Measure], types: Sequence[str]) -> bool:
    def is_exact(function: str | None, number: Number | None) -> bool:
        if function == "avg":
            return number is not None and (number.precision or 0) + number.scale <= MAX_AVERAGED_DIGITS
        return function == "count" or (function == "sum" and number is not None)

    return all(is_exact(one.function, _number(kind)) for one, kind in zip(measures, types, strict=True))


def _number(kind: str) -> Number | None:
    if decimal := re.fullmatch(r"decimal\((\d+),(\d+)\)", kind):
        return Number(int(decimal[1]), int(decimal[2]))
    return Number(None, 0) if kind in INTEGERS else None


def _names(index: int) -> tuple[str, str, str]:
    return f"_cdc_count_{index}", f"_cdc_sum_{index}", f"_cdc_largest_{index}"


def _negated(value: str, number: Number) -> str:
    if (number.precision or 0) <= EXACTLY_NEGATED_DIGITS:
        return f"-{value}"
    return f"CAST(IF({value} < 0, substr(string({value}), 2), '-' || string({value})) AS {number.sum_type})"


def _average(total: str, count: str, number: Number) -> str:
    """Return SQL for the very value that Spark's `avg` gives, to its last digit."""
    if number.precision is None:
        return f"double({total}) / double({count})"
    precision, scale = number.precision + 4, number.scale + 4
    if number.is_averaged_in_doubles:
        unscaled = f"double(bigint({total} * {10**number.scale}BD))"
        return f"CAST({unscaled} / double({count}) / 1e{number.scale} AS decimal({precision},{scale}))"
    # Rounded half up, in whole numbers. A decimal division would round once before that.
    doubled = f"(CAST(abs({total}) * {2 * 10**scale}BD AS decimal({MAX_PRECISION},0)) + {count})"
    units = f"CAST(({doubled} - {doubled} % (2 * {count})) / (2 * {count}) AS decimal({precision},0))"
    return f"CAST(IF({total} < 0, -{units}, {units}) * 0.{1:0{scale}}BD AS decimal({precision},{scale}))"


def _is_among(expression: str, kind: str, texts: set[str | None]) -> str:
    literals = ", ".join(f"CAST({sql.text(text)} AS {kind})" for text in sorted(t for t in texts if t is not None))
    conditions = [f"({expression}) IN ({literals})"] if literals else []
    return sql.any_of([*conditions, f"({expression}) IS NULL"] if None in texts else conditions)


class Saved(NamedTuple):
    fingerprint: str
    """That of the query and the columns that it reads."""
    snapshots: dict[str, int | None]
    types: list[str] | None
    refusal: str | None
    """Why this query has no totals. That is remembered, since it took work to find out."""
    totals: pa.Table


def load(report: StoredTable) -> Saved | None:
    """Return the report's saved totals, unless their file is missing or damaged."""
    try:
        with report.iceberg.io.new_input(_location(report)).open() as stream:
            content = stream.read()
        record: Any = next(fastavro.reader(io.BytesIO(content)))
        if record["digest"] != _digest(record["about"], record["totals"]):
            return None
        fingerprint, snapshots, types, refusal = json.loads(record["about"])
        return Saved(fingerprint, snapshots, types, refusal, pa.ipc.open_stream(record["totals"]).read_all())
    except Exception as error:  # a torn file can fail in any way
        logger.debug("%s has no totals to start from: %r", report.name, error)
        return None


def save(report: StoredTable, saved: Saved) -> None:
    arrow, content = io.BytesIO(), io.BytesIO()
    with pa.ipc.new_stream(arrow, saved.totals.schema) as writer:
        writer.write_table(saved.totals)
    about, totals = json.dumps(saved[:-1]), arrow.getvalue()
    fastavro.writer(content, SCHEMA, [{"about": about, "totals": totals, "digest": _digest(about, totals)}])
    try:
        with report.iceberg.io.new_output(_location(report)).create(overwrite=True) as stream:
            stream.write(content.getvalue())
    except OSError as error:
        logger.warning("Cannot write %s, so %s is refreshed in full: %s", _location(report), report.name, error)


def _location(report: StoredTable) -> str:
    return f"{report.iceberg.location().rstrip('/')}/{FILE}"


def _digest(about: str, totals: bytes) -> str:
    return hashlib.sha256(about.encode() + totals).hexdigest()
