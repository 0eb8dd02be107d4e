"""A table's raw log, read as its last sync defined it. Nothing here changes its rows or its definition."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from operator import or_
from threading import Lock
from typing import TYPE_CHECKING

import pyarrow as pa
from cachetools import LRUCache, cached

from lakehouse.columns import column_types
from lakehouse.columns.log_columns import LOG_COLUMNS
from lakehouse.config import Table
from lakehouse.errors import ConfigError, LakehouseError
from lakehouse.formats.capabilities import FORMATS, Capabilities
from lakehouse.iceberg import casts, scan, sql
from lakehouse.iceberg.arrow import file_reader
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.scan import FileStatistics
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.model import Batches, Definition, Reason, Rules, fingerprint
from lakehouse.model.definition import SET_ASIDE, LoggedColumn
from lakehouse.replicate.expressions import InBatches
from lakehouse.replicate.state import ledgers
from lakehouse.replicate.state.store import Store

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

KEPT_DEFINITIONS = 256


@dataclass(frozen=True)
class Log:
    """A table's raw log and its definition, as they were when they were loaded."""

    lake: Lake
    table: Table
    stored: StoredTable
    definition: Definition
    scope: Batches | None = None
    """If set, the log is read as if it had only these batches."""

    def limited_to(self, batches: Batches) -> Log:
        """Return the log as if it had only these batches."""
        if batches not in self._limited:
            self._limited[batches] = replace(self, scope=batches)
            vars(self._limited[batches])["_files"] = self._files  # so that the manifests are decoded once
        return self._limited[batches]

    def without(self, columns: Collection[str]) -> Log:
        """Return the log as if the table did not show these columns."""
        hidden = [*self.definition.log_only, *columns]
        return replace(self, definition=self.definition.model_copy(update={"log_only": hidden})) if columns else self

    @property
    def key(self) -> list[str]:
        return self.definition.key

    @property
    def reasons(self) -> dict[str, Reason]:
        """What stands against the table, by name: not what a reload or an edit has cured since."""
        reasons = Store(self.lake, self.table.database).reasons(self.stored)
        has_generations = any(reason.generation is not None for reason in reasons.values())
        generation = ledgers.load(self.lake, self.table).generation if has_generations else None
        return {
            name: reason
            for name, reason in reasons.items()
            if reason.generation in (None, generation) and (not reason.rules or reason.rules == self.fingerprint)
        }

    def set_reasons(self, reasons: Mapping[str, Reason | None]) -> None:
        """Store each of these, or remove it if it is None. Call it before the commit that they concern."""
        Store(self.lake, self.table.database).set_reasons(self.stored, reasons)

    @property
    def rules(self) -> Rules:
        return self.definition.rules

    @property
    def can(self) -> Capabilities:
        return FORMATS[self.table.source.format]

    @cached_property
    def columns(self) -> dict[str, pa.DataType]:
        """Every source column that the log holds."""
        return self.definition.logged_types

    @cached_property
    def table_columns(self) -> list[str]:
        """The source columns that the table shows."""
        hidden = {*self.definition.log_only, *self.definition.dropped}
        return [name for name in self.columns if name not in hidden]

    @property
    def unlogged_columns(self) -> set[str]:
        """The table's generated columns that its changes lack, as PostgreSQL's do."""
        generated = set(self.table.source_schema.generated) & set(self.table_columns)
        return {name for name in generated if not self.definition.columns[name].is_in_changes}

    @cached_property
    def table_types(self) -> dict[str, pa.DataType]:
        """Every column that a sync writes to the table."""
        added = {self.rules.soft_delete: pa.bool_(), self.rules.synced_at: column_types.TIMESTAMP}
        return {name: self.columns[name] for name in self.table_columns} | {n: kind for n, kind in added.items() if n}

    @cached_property
    def former(self) -> dict[str, list[str]]:
        """For each column that was retyped or joined, the stored columns with its earlier values, the newest first."""
        numbered = [
            (int(found["number"]), found[0]) for found in map(SET_ASIDE.fullmatch, self.stored.columns) if found
        ]
        former: dict[str, list[str]] = {}
        for _, name in sorted(numbered, reverse=True):
            former.setdefault(self.definition.former[name], []).append(name)
        return former

    @cached_property
    def fingerprint(self) -> str:
        """Changes whenever the same log would add up to other rows. It goes by field ids, so a rename does not."""
        ids = {field.name: field.field_id for field in self.stored.iceberg.schema().fields}
        rules = self.rules
        named = [sorted(ids.get(name, 0) for name in names) for names in (self.key, rules.keep_when_null)]
        reread = {
            str(ids.get(name)): (len(self.former.get(name, ())), column.default_before, column.restored)
            for name, column in self.definition.columns.items()
            if name in self.former or column.default_before or column.restored
        }
        moves = [ids.get(name or "") for name in (rules.sequence_by, *rules.previous_key)]
        return fingerprint(named, moves, reread, rules.full_loads, rules.soft_delete, rules.synced_at)

    @cached_property
    def last_batch(self) -> int:
        """The last that brought rows, as far as metadata tells."""
        taken = (one.commit.batch for one in self.stored.lineage() if one.count("added-records"))
        return next(filter(None, taken), 0) or int(max((high for _, (_, high) in self._files), default=0))

    def last_generation(self) -> int:
        """Return the batch of the latest reload, from the rows."""
        rows = self.lake.read(self.stored.name) if self.stored.total("records") else None
        return int(rows.selectExpr("max(_cdc_generation)").collect()[0][0]) if rows else 0

    def rows(self, batches: Batches | None = None, stored_rows: pa.Table | None = None) -> DataFrame:
        """Return the log's rows, or those of some batches, with each column in its present name and type.

        With `stored_rows`, which were read from its files, the log is taken to have no others.
        """
        rows = self.lake.read(self.stored.name) if stored_rows is None else sql.frame(self.lake.spark, stored_rows)
        for chosen in {batches, self.scope}:
            rows = rows if chosen is None else rows.where(in_batches(chosen))
        # Always by name: another run may add a column meanwhile, even between the two sides of one union.
        columns = self.columns | LOG_COLUMNS
        return rows.selectExpr(*(f"{self._value(name, kind)} AS {sql.name(name)}" for name, kind in columns.items()))

    def files_of(self, batches: Batches) -> list[FileStatistics]:
        """Return the data files that may hold rows of these batches."""
        return [file for file, (low, high) in self._files if any(a <= high and low <= b for a, b in batches.root)]

    def count_from_statistics(self, batches: Batches) -> int | None:
        """Return how many rows the batches have, unless they share files with others or are only parts of batches."""
        whole = reduce(or_, (Batches.between(*span) for span in batches.root), Batches())
        files = self.files_of(batches)
        spans = [file.bounds("_cdc_batch") for file in files]
        if batches != whole or self.stored.total("delete-files"):
            return None
        return sum(file.rows for file in files) if all(s and not Batches.between(*s) - whole for s in spans) else None

    def may_have_nulls(self, column: str) -> bool:
        """Whether the statistics allow it. They tell only of a limited log: the whole one grows while it is read."""
        files = None if self.scope is None or not self.is_as_stored(column) else self.files_of(self.scope)
        return files is None or any(file.may_have_nulls(column) for file in files)

    def may_have_values(self, column: str) -> bool:
        files = None if self.scope is None or not self.is_as_stored(column) else self.files_of(self.scope)
        return files is None or any(file.may_have_values(column) for file in files)

    @property
    def may_have_truncates(self) -> bool:
        """Whether the statistics allow one. A truncate has no key, and without a key no op sorts after it."""
        if self.key or not self.can.is_exact:
            return any(map(self.may_have_nulls, self.key))
        return self.scope is None or any(
            (file.bounds("_cdc_op") or "TT")[1] >= "T" for file in self.files_of(self.scope)
        )

    def has_truncates(self, batches: Batches) -> bool:
        """Whether these batches of a table with a key have one. As a rule the statistics tell."""
        log = self.limited_to(batches)
        return log.may_have_truncates and not log.rows().where("_cdc_op = 'T'").isEmpty()

    @property
    def may_have_loads(self) -> bool:
        """Whether they allow rows of a full load or a snapshot, or a truncate, which is an empty one."""
        files = self.files_of(self.scope or Batches())
        are_changes = all(f.has_only("_cdc_load", False) and not f.may_have_values("_cdc_snapshot") for f in files)
        return self.scope is None or not are_changes or self.may_have_truncates

    @cached_property
    def may_have_mends(self) -> bool:
        """Whether they allow a mend among the changes of files. A live source's own order has a place for it."""
        if self.can.is_exact:
            return False
        files = self.files_of(Batches.between(1, sys.maxsize) if self.scope is None else self.scope)
        return any(map(may_have_mends, files))

    def is_as_stored(self, column: str) -> bool:
        """Whether the log's files hold the column just as `rows` gives it, so that their statistics speak for it."""
        kind, known = self.columns.get(column) or LOG_COLUMNS[column], self.definition.columns.get(column)
        if column not in self.stored.columns or self.stored.columns[column] != column_types.stored(kind):
            return False
        former, defaulted = self.former.get(column, ()), Batches.between(1, known.default_before - 1 if known else 0)
        if self.scope is None:
            return not (former or defaulted)
        has_former = any(file.may_have_values(name) for name in former for file in self.files_of(self.scope))
        return not (has_former or (defaulted and self.scope & defaulted))

    def read(self, files: Iterable[FileStatistics], columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yield some columns of each of these files, as they are stored, without Spark."""
        schema, opener = scan.schema(self.stored, columns), scan.opener(self.stored)
        return (file_reader.read(opener, file.file.file_path, schema) for file in files)

    @cached_property
    def _limited(self) -> dict[Batches, Log]:
        """Kept, so that what one of them has asked Spark is not asked again."""
        return {}

    @cached_property
    def _files(self) -> list[tuple[FileStatistics, tuple[float, float]]]:
        return [(file, file.bounds("_cdc_batch") or (0, math.inf)) for file in scan.data_files(self.stored)]

    @cached_property
    def placeholders(self) -> list[tuple[str, str]]:
        """Each op and column for which some change has a placeholder. Statistics spare this most of the log's files."""
        if not (self.can.leaves_columns_out or self.table.source.unchanged_value or self.may_have_mends):
            return []
        files = self.files_of(Batches.between(1, sys.maxsize) if self.scope is None else self.scope)
        shown, found = ["_cdc_op", "_cdc_kind", "_cdc_unchanged"], set[tuple[str, str]]()
        for rows in self.read((file for file in files if file.may_have_values("_cdc_unchanged")), shown):
            distinct = rows.filter(rows["_cdc_unchanged"].is_valid()).group_by(shown, use_threads=False).aggregate([])
            for op, kind, names in zip(*(distinct[name].to_pylist() for name in shown), strict=True):
                found.add(("U" if kind == "mend" else op, names))  # a mend's insert is no change of key
        return sorted({(op, self.definition.renamed.get(n, n)) for op, names in found for n in json.loads(names)})

    def _value(self, name: str, kind: pa.DataType) -> str:
        stored = self.stored.columns
        sources = [source for source in (name, *self.former.get(name, ())) if source in stored]
        values = [casts.converted(sql.name(source), stored[source], kind) for source in sources]
        column = self.definition.columns.get(name)
        if column and column.default_before:
            default = casts.converted(sql.text(column.default), pa.string(), kind)
            values.append(f"IF(_cdc_batch < {column.default_before} AND _cdc_op != 'E', {default}, NULL)")
        if not values:
            return f"CAST(NULL AS {column_types.spark_sql(kind)})"
        return values[0] if len(values) == 1 else f"coalesce({', '.join(values)})"


# Each step of a sync asks again.
@cached(LRUCache(KEPT_DEFINITIONS), key=lambda log: (log.uuid, log.iceberg.metadata_location), lock=Lock())
def definition_of(log: StoredTable) -> Definition:
    """Return the log's definition, completed from its real columns, which a killed or racing run may have changed."""
    recorded = log.state.definition or Definition()
    columns = dict(recorded.columns)
    for name, kind in log.columns.items():
        if name.startswith("_cdc_"):
            continue
        declared = recorded.declared.get(name)
        column = columns.get(name) or LoggedColumn(type=declared or column_types.spell(kind), declared=declared)
        if column_types.stored(column_types.parse(column.type)) != kind and name not in recorded.privacy.hashed:
            column = column.model_copy(update={"type": column_types.spell(kind)})
        columns[name] = column
    set_aside = filter(None, map(SET_ASIDE.fullmatch, log.columns))
    former = {found[0]: recorded.former.get(found[0], found["name"]) for found in set_aside}
    return recorded.model_copy(update={"columns": columns, "former": former})


def find(lake: Lake, table: Table) -> Log | None:
    """Return the table's raw log. Raises ConfigError if the table follows another."""
    merged = lake.find(table.name)  # first, since a racing run makes the log before the table
    stored = lake.find(table.raw_log, "raw_log")
    uuid = stored.uuid if stored else None
    if merged and merged.role == "table" and not (uuid and merged.state.log == uuid):
        raise ConfigError(
            f"{table.name} is built from another raw log than this project's {table.raw_log}, so it was left alone. "
            "If another project writes it, give this one a catalog or a database name of its own. If the raw log was "
            f"dropped, restore it, or drop {table.name} so that it is built again."
        )
    return Log(lake, table, stored, definition_of(stored)) if stored else None


def load(lake: Lake, table: Table) -> Log:
    if log := find(lake, table):
        return log
    raise LakehouseError(f"{table.name} does not exist yet. Run `lakehouse sync` first.")


def in_batches(batches: Batches) -> str:
    """Return SQL that is true for the raw log's rows of these batches."""
    return InBatches(batches.root, batches.parts).as_sql()


def has_only_read_rows(file: FileStatistics) -> bool:
    """Whether a file of the raw log holds only a full load's rows, or only a snapshot's."""
    return file.has_only("_cdc_load", True) or not file.may_have_nulls("_cdc_snapshot")


def may_have_mends(file: FileStatistics) -> bool:
    low, high = file.bounds("_cdc_kind") or ("", "~")
    return file.may_have_values("_cdc_kind") and bool(low <= "mend" <= high)


def is_set_up(lake: Lake, table: Table) -> bool:
    """Whether a sync has made the raw log and quarantine."""
    return lake.find(table.quarantine, "quarantine") is not None  # it is created last
