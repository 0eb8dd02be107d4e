"""What an erase is to remove: the request, each table's share of it, and where the log and quarantine hold that."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import islice
from typing import TYPE_CHECKING

from lakehouse.config import Table
from lakehouse.errors import ConfigError
from lakehouse.iceberg import ddl, sql
from lakehouse.iceberg.key_bounds import key_bounds
from lakehouse.iceberg.spark.connect import materialize
from lakehouse.replicate.ingest import quarantine
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order import ordering
from lakehouse.replicate.order.ordering import LOGGED_OP

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

MAX_KEYS = 10_000
PLACE = [*ordering.PLACE, "_cdc_op"]


@dataclass(frozen=True)
class Request:
    table: str
    keys: Sequence[Sequence[str]]
    """Each key's values, as the source has them."""
    cascade: bool = False
    """Whether the rows that point at these go too."""
    blank: Sequence[str] = ()
    """Columns to null, as COLUMN or TABLE.COLUMN. A table that has any keeps its rows."""
    keep: Sequence[str] = ()
    """Tables whose rows the cascade leaves as they are."""

    def __post_init__(self) -> None:
        if not self.keys:
            raise ConfigError("Name the rows to erase, with --key or --keys-from.")
        if len(self.keys) > MAX_KEYS:
            raise ConfigError(f"One erase takes at most {MAX_KEYS:,} keys. Divide them among several.")


def grouped(table: Table, values: Sequence[str]) -> list[Sequence[str]]:
    """Return the keys that a flat list of values spells, one value for each key column in turn."""
    width = len(table.key) or 1
    return [values[start : start + width] for start in range(0, len(values), width)]


def parse_keys(table: Table, content: bytes, path: str) -> list[Sequence[str]]:
    """Return the keys in a CSV file, one to a line.

    A first line that names the key's columns tells which fields they are, and what separates them.
    """
    key = [column.lower() for column in table.key]

    def is_header(fields: Sequence[str]) -> bool:
        return set(key) <= set(map(str.lower, fields))

    try:
        separator = next((one for one in ",;\t" for _, first in _lines(content, one, 1) if is_header(first)), ",")
        lines = _lines(content, separator, MAX_KEYS + 2, strict=True)
    except (UnicodeError, csv.Error) as error:
        raise ConfigError(f"Cannot read the keys in {path}: {error}. Save it as CSV in UTF-8.") from None
    columns = [field.lower() for field in lines.pop(0)[1]] if lines and is_header(lines[0][1]) else key
    for number, fields in lines:
        if len(fields) != len(columns) or is_header(fields):
            raise ConfigError(
                f"{path}, line {number}: the key of {table.name} is ({', '.join(table.key)}). Give one key to a line, "
                "with commas between its values. A first line of column names allows other columns, but no title."
            )
    return [[fields[columns.index(column)] for column in key] for _, fields in lines]


def _lines(content: bytes, separator: str, limit: int, strict: bool = False) -> list[tuple[int, list[str]]]:
    """Return the number and the fields of each line that is not empty."""
    with io.StringIO(content.decode("utf-8-sig"), newline="") as text:
        reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=strict)
        lines = ((reader.line_num, [field.strip() for field in fields]) for fields in reader)
        return list(islice((line for line in lines if any(line[1])), limit))


@dataclass(frozen=True, eq=False)
class Target:
    log: Log
    selectors: Sequence[DataFrame]
    """The rows' keys. A table without a key has the values of each of its foreign keys instead."""
    mentions: Sequence[Sequence[str]]
    """A quarantined row may be the person's if its text has all the values of one of these, as whole fields."""
    columns: Sequence[str] = ()
    """Those to null. Without any, the rows go."""
    is_named: bool = False
    """Whether the user named these rows, and the cascade did not find them."""

    @cached_property
    def keys(self) -> DataFrame:
        return materialize(union(self.selectors).distinct())

    @cached_property
    def _bounds(self) -> str:
        """SQL by which Iceberg skips the files that cannot hold the keys. A column that is being retyped has none."""
        log, table = self.log, self.log.lake.find(self.log.table.name, "table")
        retyped = ddl.mistyped(table, log.columns) if table else ()
        return key_bounds(self.keys, {name: log.columns[name] for name in log.key if name not in retyped})

    def among(self, rows: DataFrame) -> DataFrame:
        """Return those of the table's or the log's rows that are the person's."""
        if self.log.key:
            return rows.where(self._bounds).join(self.keys, self.log.key, "semi")
        found = []
        for values in self.selectors:
            found.append(rows.join(values, values.columns, "semi").selectExpr(*map(sql.name, rows.columns)))
            rows = rows.join(values, values.columns, "anti").selectExpr(*map(sql.name, rows.columns))
        return union(found)

    @property
    def changes(self) -> DataFrame:
        return self.among(self.log.rows().where("_cdc_op != 'B'"))

    @property
    def rows(self) -> DataFrame:
        return self.among(published(self.log))

    @property
    def other_rows(self) -> DataFrame:
        rows = published(self.log)
        for values in self.selectors:
            rows = rows.join(values, values.columns, "anti")
        return rows

    @cached_property
    def earlier_changes(self) -> DataFrame:
        """The rows' changes from before each change of their keys. An old key may have been another row's too."""
        log, rows = self.log, self.log.rows()
        if not log.key:
            return rows.limit(0)
        changes = ordering.per_key(log, rows, every_move=True)
        found, moves, seen = changes.limit(0), self.among(changes), set[str]()
        while links := _links(moves) - seen:
            seen |= links
            # An erase that was interrupted has left no values to pair by.
            link = "coalesce(_cdc_move, IF(_cdc_blanked, _cdc_position, NULL))"
            is_old_half = f"_cdc_op = 'D' AND {LOGGED_OP} = 'D' AND {link} IN ({sql.texts(links)})"
            old_keys = changes.where(is_old_half).selectExpr(*map(sql.name, log.key))
            # Going back from the move, the row began after the first delete that is not this one.
            backwards = f"OVER ({ordering.by_key(log, backwards=True)} ROWS UNBOUNDED PRECEDING)"
            ends_a_row = f"_cdc_op = 'E' OR {LOGGED_OP} IN ('D', 'T')"
            is_ours = f"last(IF({ends_a_row}, coalesce(_cdc_is_old_half, false), NULL), true) {backwards}"
            deliveries = f"OVER (PARTITION BY {sql.names(log.key)}, {LOGGED_OP}, coalesce(_cdc_position, _cdc_move))"
            versions = ordering.sequenced(log, rows, old_keys, every_move=True)
            versions = versions.selectExpr("*", f"bool_or({is_old_half}) {deliveries} AS _cdc_is_old_half")
            versions = versions.selectExpr("*", f"{is_ours} AS _cdc_ours").where("_cdc_ours")
            moves = materialize(versions.selectExpr(*map(sql.name, changes.columns)))
            found = found.unionByName(moves)
        return materialize(found)

    @property
    def unpaired_deletes(self) -> DataFrame:
        """The deletes that share a position with an insert of the rows, and may be of an earlier key or another row."""
        halves = self.log.rows().where(ordering.MAY_BE_HALF)
        if not (self.log.key and self.log.can.splits_moves):
            return halves.limit(0)
        inserts = self.every_change.where(f"{ordering.MAY_BE_HALF} AND {LOGGED_OP} = 'I'").select("_cdc_position")
        deletes = halves.where("_cdc_op = 'D' AND _cdc_blanked IS NULL").join(self.keys, self.log.key, "anti")
        return deletes.join(inserts, "_cdc_position", "semi").join(self.earlier_changes, PLACE, "anti")

    @cached_property
    def every_key(self) -> DataFrame:
        earlier = self.earlier_changes.selectExpr(*map(sql.name, self.log.key))
        return materialize(self.keys.unionByName(earlier).distinct())

    @property
    def every_change(self) -> DataFrame:
        return self.changes.unionByName(self.earlier_changes.drop("_cdc_move"))

    @property
    def quarantined(self) -> DataFrame:
        """The rows in quarantine that have one of the keys, or whose text may be the person's."""
        return self.log.lake.read(self.log.table.quarantine).where(f"{self.is_quarantined()} OR {self.is_mentioned}")

    def is_quarantined(self, more_keys: DataFrame | None = None) -> str:
        """Return SQL for the rows in quarantine that have one of the keys."""
        if not self.log.key:
            return "false"
        keys = self.keys if more_keys is None else self.keys.unionByName(more_keys)
        texts = keys.selectExpr(quarantine.key_text([sql.name(column) for column in self.log.key])).collect()
        return f"coalesce(key IN ({sql.texts([None, *(row[0] for row in texts)])}), false)"

    @property
    def is_mentioned(self) -> str:
        """SQL for the rows in quarantine of which only the text can tell."""
        fields = [[[value, _as_field(value)] for value in values] for values in self.mentions]
        listed = f"from_json({sql.text(json.dumps(fields))}, 'array<array<array<string>>>')"
        found = f"exists({listed}, fields -> forall(fields, field -> contains(raw, field[0]) AND raw RLIKE field[1]))"
        return f"coalesce({'key IS NULL AND ' if self.is_named else ''}{found}, false)"


def named(log: Log, keys: DataFrame, given: Sequence[Sequence[str]]) -> tuple[Target, list[Sequence[str]]]:
    """Return the rows of the keys that the user typed, and those of the keys under which nothing is stored.

    Such a key is likelier mistyped than still to come, so it is left out, and stays open.
    """
    key = [sql.name(column) for column in log.key]
    as_text, bad = quarantine.key_text(key), log.lake.read(log.table.quarantine)
    texts = [row[0] for row in keys.selectExpr(as_text).collect()]
    every = Target(log, [keys], [*given, *map(json.loads, texts)], is_named=True)
    holders = [every.among(rows.selectExpr(*key)).selectExpr(f"{as_text} AS key") for rows in (log.rows(), every.rows)]
    stored = {row.key for row in union([*holders, bad.select("key")]).distinct().collect()}
    lines = [row.raw for row in bad.where(every.is_mentioned).select("raw").collect()]
    stored |= {
        text
        for text, typed in zip(texts, given, strict=True)
        for values in (typed, json.loads(text))
        if any(all(re.search(_as_field(value), line) for value in values) for line in lines)
    }
    known = keys.where(f"{as_text} IN ({sql.texts([None, *stored.intersection(texts)])})")
    unknown = [typed for text, typed in zip(texts, given, strict=True) if text not in stored]
    return replace(every, selectors=[known]), unknown


def _links(changes: DataFrame) -> set[str]:
    """Return the moves, and the positions, by which these changes' rows may have come from other keys."""
    upserts = changes.where(f"{LOGGED_OP} != 'D'")
    upserts = upserts.selectExpr("_cdc_move", f"IF({ordering.MAY_BE_HALF}, _cdc_position, NULL)")
    return {link for row in upserts.collect() for link in row if link}


def _as_field(value: str) -> str:
    """Return a pattern, for Python and for Java, that finds the value as a whole field of CSV or JSON."""
    return rf'(?:\A|[,;|\t:"]) *{re.escape(value)} *(?:\Z|[,;|\t"}}])'


def published(log: Log) -> DataFrame:
    """Return the table's rows with the log's columns, or none if it has not been published."""
    stored = log.lake.find(log.table.name, "table")
    if not stored:
        return log.rows().limit(0).selectExpr(*map(sql.name, log.columns))
    have = {name.lower() for name in stored.columns}
    values = (f"{sql.name(name) if name.lower() in have else 'NULL'} AS {sql.name(name)}" for name in log.columns)
    return log.lake.read(stored.name).selectExpr(*values)


def union(parts: Sequence[DataFrame]) -> DataFrame:
    return reduce(lambda one, other: one.unionByName(other), parts)
