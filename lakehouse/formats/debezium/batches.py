"""Turn changes into Arrow batches, a column at a time, and note in the file's report what they show of each column."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain, compress, repeat
from operator import is_not
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.columns import column_types
from lakehouse.columns.column_names import column_name
from lakehouse.columns.column_types import MAX_COLUMNS, UNBOUNDED_DECIMAL, common
from lakehouse.errors import UnreadableFileError
from lakehouse.formats import change_batches, values
from lakehouse.formats.debezium import json_values, scalars
from lakehouse.formats.debezium.connect_schemas import Field, Fields
from lakehouse.formats.debezium.containers import Record
from lakehouse.formats.debezium.decoding import Decoder, Placeholder
from lakehouse.formats.debezium.events import NO_FIELDS, NO_ORIGIN, Origin, Row, Transaction
from lakehouse.formats.debezium.transaction_topic import logged_id
from lakehouse.formats.file_report import ColumnStats, Default, Digits, FileReport
from lakehouse.formats.rendering import as_text
from lakehouse.formats.shape import Column, Settings, Shape
from lakehouse.formats.values import Parsed

BATCH_BYTES = 16 * 2**20
BATCH_ROWS = 8192
LAYOUT = '{"format":"debezium"}'

MAX_LAYOUTS = 100
"""Events that leave out their nulls can have one each."""
# What Debezium gives as the default where the database calls a function, such as nextval() or now().
IS_STAND_IN = re.compile(r"|0(\.0+)?|1970-01-01( 00:00:00)?|00:00:00|0{8}(-0{4}){3}-0{12}").fullmatch


class Change(msgspec.Struct, gc=False):
    """One row of a batch."""

    record: Record
    op: str | None
    row: Row
    origin: Origin = NO_ORIGIN
    fields: Fields = NO_FIELDS
    snapshot: str | None = None
    is_document: bool = False
    transaction: Transaction | None = None
    fault: str | None = None


def batches(found: Iterable[Change], shape: Shape, report: FileReport) -> Iterator[pa.RecordBatch]:
    """Yield the changes in batches, and fill in the report. A batch ends when it is full, or the schema changes."""
    builder, max_rows = Builder(shape, report), min(BATCH_ROWS, change_batches.max_rows(shape))
    pending: list[Change] = []
    fields, size = NO_FIELDS, 0
    for change in found:
        has_other_schema = change.fields is not fields and bool(change.row) and change.fields != fields
        is_due = has_other_schema or size >= BATCH_BYTES or len(pending) >= max_rows
        if is_due and pending and pending[-1].record is not change.record:
            yield builder.batch(pending, fields)
            pending, size = [], 0
        if change.row:
            fields = change.fields
        pending.append(change)
        size += change.record.size
    if pending:
        yield builder.batch(pending, fields)


class Builder:
    """Makes the batches of one file."""

    def __init__(self, shape: Shape, report: FileReport) -> None:
        self.shape, self.report = shape, report
        self.names = Names(shape)
        self.layouts = Layouts(report)
        self.placeholder = Placeholder(shape.settings.unchanged_value)

    def batch(self, pending: list[Change], fields: Fields) -> pa.RecordBatch:
        """Return the batch of changes that share a schema."""
        columns, unchanged = self._columns(pending, fields)
        has_faults = any(column.faults for column in columns.values())
        if has_faults and len(whole := _without_half_updates(pending, columns)) < len(pending):
            return self.batch(whole, fields)
        listed = [json.dumps(names, separators=(",", ":"), ensure_ascii=False) for names in unchanged.values()]
        snapshots = [change.snapshot for change in pending]
        self.report.snapshot_rows += len(snapshots) - snapshots.count(None) - snapshots.count("incremental")
        return change_batches.assemble(
            self.shape,
            self.report,
            ops=pa.array([change.op for change in pending], pa.string()),
            lines=pa.array([change.record.number for change in pending], pa.int64()),
            columns=columns,
            raw=lambda rows: [pending[row].record.text() for row in rows],
            faults={row: change.fault for row, change in enumerate(pending) if change.fault},
            layout=LAYOUT,
            fields={
                **_places(pending),
                "_cdc_snapshot": pa.array(snapshots, pa.string()),
                "_cdc_unchanged": change_batches.spread(listed, list(unchanged), len(pending)),
                **_transactions(pending),
            },
        )

    def _columns(self, pending: list[Change], fields: Fields) -> tuple[dict[str, Parsed], dict[int, list[str]]]:
        """Return the shape's columns, and for each row with placeholders the columns that have one."""
        rows = [change.row for change in pending]
        # Beside its key, a delete may have anything: PostgreSQL fills in zeros.
        deletes = {row for row, change in enumerate(pending) if change.op == "D"} if self.shape.key else set()
        spellings, at = self._spellings(pending), max(_sortable(one.origin) for one in (pending[0], pending[-1]))
        columns: dict[str, Parsed] = {}
        unchanged: dict[int, list[str]] = {}
        for name, spelt in spellings.items():
            self.report.source_names[name] = spelt[0]
            given = _values_of(rows, spelt)
            types = set(map(type, given))
            if left_out := self.placeholder.find(given, types):
                for row in left_out:
                    given[row] = None
                    if name in self.shape.columns and row not in deletes:
                        unchanged.setdefault(row, []).append(name)
                types = set(map(type, given))
            if name in self.shape.unsigned and types <= {int, type(None)}:
                given = [value + 2**64 if value and value < 0 else value for value in given]
            field = next((fields[spelling] for spelling in spelt if spelling in fields), None)
            if column := self._column(name, field, given, types - {type(None)}):
                if column.faults and name not in self.shape.key:
                    column = replace(column, faults={r: why for r, why in column.faults.items() if r not in deletes})
                columns[name] = column
            if field:
                written = (value for value, change in zip(given, pending, strict=True) if change.op != "D")
                _confirm_default(stats := self.report.columns[name], field, written)
                kind = field.type, stats.labels, stats.encoding
                early, late = stats.stated_at.get(kind, (at, at))
                stats.stated_at[kind] = min(early, at), max(late, at)
        for name, known in self.shape.columns.items():
            if known.default is not None:
                lacking = [bool(row) and row.keys().isdisjoint(spellings.get(name, ())) for row in rows]
                if any(lacking):
                    columns[name] = _with_default(columns.get(name), values.default_of(self.shape, name), lacking)
        return columns, unchanged

    def _spellings(self, pending: list[Change]) -> dict[str, list[str]]:
        """Return the fields that each column has in these changes, and note their layouts."""
        layouts = [tuple(change.row) for change in pending]
        distinct = dict.fromkeys(layouts)
        for layout in distinct:
            self.names.meet(layout)
        last_with: dict[tuple[str, ...], Origin] = {}
        for layout, change in zip(reversed(layouts), reversed(pending), strict=True):
            if layout and change.op != "D" and not change.is_document:
                last_with.setdefault(layout, change.origin)
                if len(last_with) == len(distinct):
                    break
        for layout, origin in reversed(last_with.items()):
            self.layouts.note(tuple(self.names.of(layout)), origin)
        return self.names.of(dict.fromkeys(chain.from_iterable(distinct)))

    def _column(self, name: str, field: Field | None, given: list[Any], types: set[type]) -> Parsed | None:
        """Note what the values show, and return them typed if the shape has their column."""
        stats = self.report.columns.setdefault(name, ColumnStats())
        if field:
            _note_schema(stats, field)
        elif self.shape.declared is not None:
            _note_values(stats, given, types)
        _note_digits(stats, field, given, types)
        if name not in self.shape.columns:
            return None
        decoder = Decoder(self.shape.columns[name], field, self.shape.settings)
        column = decoder.read(given, types)
        stats.clues.update(decoder.clues)
        return column


class Names:
    """The column that each field of a file's events stands for."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape
        self.columns: dict[str, str] = {}

    def meet(self, fields: tuple[str, ...]) -> None:
        """Give a column to each new field of one event. Raises UnreadableFileError."""
        new = [field for field in fields if field not in self.columns]
        taken: set[str] = set()
        meant = self.shape.columns_for([field for field in fields if field != json_values.DOCUMENT_ID]) if new else {}
        # A document may have both `_id` and `id`, so a field with a column's very name chooses first.
        new.sort(key=lambda field: field.lower() not in self.shape.columns)
        for field in [*filter(self.columns.__contains__, fields), *new]:
            choices = self._choices(field, meant)
            if not (free := [name for name in choices if name not in taken]):
                name = "a column" if self.shape.is_private else f"the column `{choices[-1]}`"
                raise UnreadableFileError(f"an event names {name} twice. Remove or rename one")
            self.columns[field] = free[0]
            taken.update(filter(None, free[:1]))
        if len(self.columns) > MAX_COLUMNS and len(set(self.columns.values()) - self.shape.log_only) > MAX_COLUMNS:
            raise UnreadableFileError(f"its events have over {MAX_COLUMNS} columns, which is the limit")

    def _choices(self, field: str, meant: dict[str, str]) -> list[str]:
        """Return the columns that a field may stand for, the best first."""
        if field in self.columns:
            return [self.columns[field]]
        if field == json_values.DOCUMENT_ID:
            return [self.shape.column_for(field) or field, field]
        return [meant[field], column_name(field)]

    def of(self, fields: Iterable[str]) -> dict[str, list[str]]:
        """Return the columns of these fields, each with its spellings. A blank name has none."""
        spellings: dict[str, list[str]] = {}
        for field in fields:
            if name := self.columns[field]:
                spellings.setdefault(name, []).append(field)
        return spellings


class Layouts:
    """Keeps a report's sets of columns in the source's order, which events that are delivered again do not follow."""

    def __init__(self, report: FileReport) -> None:
        self._report = report
        self._seen_at: dict[tuple[str, ...], str] = {}

    def note(self, layout: tuple[str, ...], origin: Origin) -> None:
        """Record that the change with this origin has these columns."""
        at = _sortable(origin)
        self._seen_at[layout] = max(self._seen_at.pop(layout, ""), at)
        self._seen_at = dict(sorted(self._seen_at.items(), key=lambda seen: seen[1])[-MAX_LAYOUTS:])
        self._report.layouts[:] = self._seen_at
        self._report.is_mysql = origin.file is not None
        self._report.latest_at = max(self._seen_at.values())
        self._report.first = min(self._report.first or (at, layout), (at, layout))


def _sortable(origin: Origin) -> str:
    """Return a text that sorts in the source's order. MySQL's times are whole seconds."""
    return f"{origin.committed_at() or 0:020} {origin.position() or ''}"


def _places(pending: list[Change]) -> dict[str, pa.Array]:
    """Return each change's table, position and time. The rows of a snapshot share one origin, which is read once."""
    origins = [change.origin for change in pending]
    starts = [True, *map(is_not, origins[1:], origins)]
    distinct, runs = list(compress(origins, starts)), pa.array(np.cumsum(starts) - 1)
    return {
        "_cdc_table": pa.array(map(Origin.name, distinct), pa.string()).take(runs),
        "_cdc_position": pa.array(map(Origin.position, distinct), pa.string()).take(runs),
        "_cdc_committed_at": pa.array(map(Origin.committed_at, distinct), column_types.TIMESTAMP).take(runs),
    }


def _transactions(pending: list[Change]) -> dict[str, pa.Array]:
    """Return the fields that say which transaction each change is of. A snapshot's row is of none."""
    ids: list[str | None] = [None] * len(pending)
    orders: list[int | None] = [None] * len(pending)
    for row, change in enumerate(pending):
        if change.snapshot:
            continue
        block = change.transaction
        if block and block.id is not None and type(block.total_order) is int and 0 < block.total_order < 2**63:
            ids[row], orders[row] = logged_id(str(block.id)), block.total_order
        elif change.op == "T":  # in MySQL, it is a transaction by itself that the topic does not list
            ids[row] = f"truncate {change.origin.position()}"
    return {"_cdc_transaction": pa.array(ids, pa.string()), "_cdc_transaction_order": pa.array(orders, pa.int64())}


def _values_of(rows: list[Row], spellings: list[str]) -> list[Any]:
    """Return a column's values. It has several spellings if it was renamed."""
    first, *others = spellings
    given: list[Any] = list(map(dict.get, rows, repeat(first)))
    for spelling in others:
        given = [row.get(spelling) if value is None else value for row, value in zip(rows, given, strict=True)]
    return given


def _with_default(column: Parsed | None, default: pa.Scalar, lacking: list[bool]) -> Parsed:
    """Return the column with its default in the rows from before the source had it."""
    column = column or Parsed(pa.nulls(len(lacking), default.type))
    return replace(column, values=pc.if_else(pa.array(lacking), default, column.values))


def _without_half_updates(pending: list[Change], columns: dict[str, Parsed]) -> list[Change]:
    """Return the changes with one bad row for each update that has a fault in its old row or its new one.

    Otherwise half of it would be applied now, and again when the other half is replayed.
    """
    faults = {row: (name, why) for name, column in columns.items() for row, why in column.faults.items()}
    kept: list[Change] = []
    for row, change in enumerate(pending):
        is_second_half = row > 0 and pending[row - 1].record is change.record
        if is_second_half and (row in faults or row - 1 in faults):
            kept.pop()
            change.op = "U"
            if row not in faults:
                name, why = faults[row - 1]
                change.fault = f"{name}: the old value {why}"
        kept.append(change)
    return kept


def _note_schema(stats: ColumnStats, field: Field) -> None:
    """Add what an event's schema says of the column."""
    if not field.is_unbounded and field.type not in stats.stated:
        stats.stated.append(field.type)
    stats.encoding = field.encoding or stats.encoding
    stats.is_required, stats.labels = not field.is_nullable, field.labels
    if field.default is not None and stats.default is None:
        stats.default = _default(field)


def _confirm_default(stats: ColumnStats, field: Field, written: Iterable[Any]) -> None:
    """Take a doubtful default for a constant if an insert or update has that very value."""
    if stats.default and stats.default.may_be_computed and field.default is not None and field.default in written:
        stats.default = stats.default._replace(may_be_computed=False)


def _note_values(stats: ColumnStats, given: list[Any], types: set[type]) -> None:
    """Add the type that values without a schema evidently have."""
    if not types:
        return
    evident = pa.bool_() if types == {bool} else pa.string()
    if types == {int}:
        numbers = [value for value in given if value is not None]
        largest = max(~min(numbers), max(numbers))
        evident = pa.int32() if largest < 2**31 else pa.int64() if largest < 2**63 else pa.string()
    stats.evident = common(stats.evident or evident, evident)


def _note_digits(stats: ColumnStats, field: Field | None, given: list[Any], types: set[type]) -> None:
    """Add the size of the column's numbers, if their source sets no bounds that a decimal type has."""
    if field is None and dict in types and all(value is None or scalars.is_variable_decimal(value) for value in given):
        field = Field(UNBOUNDED_DECIMAL, is_unbounded=True)
    if field is None or not field.is_unbounded:
        return
    whole, scale, _ = stats.digits or (0, 0, 0)
    for value in given:
        with suppress(ValueError):  # its row is a bad one
            if value is not None:
                before, _, after = scalars.decimal_text(value, field.scale or 0).lstrip("-0").partition(".")
                if (before + after).isdigit():
                    whole, scale = max(whole, len(before)), max(scale, len(after.rstrip("0")))
    stats.digits = Digits(whole, scale, field.type.scale)


def _default(field: Field) -> Default | None:
    parsed = Decoder(Column(field.type), field, Settings()).read([field.default], {type(field.default)})
    if parsed.faults or parsed.values.null_count:
        return None
    is_binary = parsed.values.type == pa.binary()
    text = parsed.values[0].as_py().hex() if is_binary else as_text(parsed.values)[0].as_py()
    return Default(text, field.is_nullable, may_be_computed=bool(IS_STAND_IN(text)))
