"""Read a file of Debezium's events as batches of changes.

`containers` splits it into records, `events` takes each apart, and `batches` gives the values their columns' types.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import IO
from uuid import UUID

import msgspec
import pyarrow as pa

from lakehouse.errors import UnreadableFileError
from lakehouse.formats.debezium import containers, events, json_values, schema_changes
from lakehouse.formats.debezium.batches import Change, batches
from lakehouse.formats.debezium.containers import Record
from lakehouse.formats.debezium.decoding import Placeholder
from lakehouse.formats.debezium.events import BadEventError, Event, Keys, Origin, is_tombstone, key_fields
from lakehouse.formats.file_names import SCHEMA_PREFIX, TOMBSTONES
from lakehouse.formats.file_report import FileReport, Moment, Unlogged
from lakehouse.formats.shape import Shape

OPS = {"c": "I", "r": "I", "u": "U", "d": "D", "t": "T"}
FILLERS: list[object] = [None, 0, "", "AA==", b"", [], str(UUID(int=0)), "1970-01-01T00:00:00.000000Z"]
"""What PostgreSQL's connector writes in a NOT NULL column whose old value it was not sent."""
KEYLESS_TOMBSTONE = (
    "it is a tombstone without its key, and the events have no deletes. "
    "Give the transform `delete.tombstone.handling.mode=rewrite`, or set the sink's `store.kafka.keys`"
)


def read(
    stream: IO[bytes], shape: Shape, report: FileReport, keys: IO[bytes] | None = None
) -> Iterator[pa.RecordBatch]:
    """Yield a file's rows, good and bad, and fill in the report. Raises UnreadableFileError.

    `keys` is the sink's key file for it, which gives the key of a delete that has no `before`.
    """
    records = containers.records(stream, shape.settings.encoding)
    if report.path.startswith(SCHEMA_PREFIX):
        found = _truncates(records, report)
    elif TOMBSTONES.search(report.path):
        found = (_tombstone(record, key_fields(record), shape) for record in records if shape.key)
    else:
        found = _changes(records, shape, report, Keys(keys, shape.settings.encoding))
    yield from _batches(found, shape, report)


def read_quarantined(records: Sequence[tuple[int, str]], shape: Shape, report: FileReport) -> Iterator[pa.RecordBatch]:
    """Yield quarantined rows read again, given each one's line and text. An event needs no layout."""
    lines = (Record(number, len(text), text.encode()) for number, text in records)
    if TOMBSTONES.search(report.path):
        yield from _batches((_tombstone(line, key_fields(line), shape) for line in lines), shape, report)
    else:
        yield from _batches(_changes(lines, shape, report, Keys(None, None), is_replay=True), shape, report)


def _batches(found: Iterable[Change], shape: Shape, report: FileReport) -> Iterator[pa.RecordBatch]:
    try:
        yield from batches(found, shape, report)
    except RecursionError:  # a value that could only just be parsed fails wherever it is next looked at
        raise UnreadableFileError("an event is nested hundreds of levels deep. Correct or remove it") from None


def _truncates(records: Iterable[Record], report: FileReport) -> Iterator[Change]:
    """Yield the schema change topic's statements that empty the table, and report those that do anything else."""
    table = schema_changes.table_of(report.path)
    for record, origin, (tables, unlogged, _) in schema_changes.statements(records):
        if not schema_changes.is_among(table, tables):
            continue
        if unlogged:
            path = report.path.removeprefix(f"{SCHEMA_PREFIX}{table}/")
            text = f"The statement in {path}, line {record.number}, {unlogged}. Its rows here are those from before."
            report.unlogged.append(Unlogged("statement", text, _moment(origin)))
        else:
            report.snapshot_at = _moment(origin)
            # The event's own name may be that of several tables.
            yield Change(record, "T", {}, msgspec.structs.replace(origin, table=None))


def _tombstone(record: Record, key: events.Row | None, shape: Shape) -> Change:
    if not key:
        return Change(record, None, {}, fault=KEYLESS_TOMBSTONE)
    if json_values.DOCUMENT_ID in shape.key:
        with suppress(ValueError):
            key = json_values.document_key(key)
    return Change(record, "D", key)


def _changes(
    records: Iterable[Record], shape: Shape, report: FileReport, keys: Keys, is_replay: bool = False
) -> Iterator[Change]:
    table, has_key, memory = shape.settings.table, bool(shape.key), events.Memory()
    old_rows, repeats = OldRows(shape), Repeats(report)
    last_origin, last_op, mark = events.NO_ORIGIN, "", None
    # A tombstone is a delete only where the events have none. Those before the first event wait to be judged by it.
    # One that is replayed was judged so in its file.
    hides_deletes: bool | None = is_replay or None
    tombstones: list[Change] = []
    for record in records:
        try:
            event = events.from_record(record, memory)
            if event is None:
                if hides_deletes is not False and is_tombstone(record):
                    # Among several tables' events, it may be any one's.
                    tombstones.append(_tombstone(record, None if table else keys.of(record), shape))
                continue
            if table and event.origin is not last_origin and not event.origin.is_of(table):
                continue
            if event.op == "d" and not event.before:
                event.before = keys.of(record, event.is_document)
            row = _row(event, has_key)
        except BadEventError as error:
            yield Change(record, None, {}, fault=str(error))
            continue
        hides_deletes = is_replay or event.hides_deletes
        if tombstones:
            yield from tombstones if hides_deletes else ()
            tombstones = []
        op, origin = OPS[event.op], event.origin
        report.has_documents |= event.is_document
        report.has_upserts |= event.is_upsert
        if op == "U" and event.before and old_rows.is_deleted(event, event.before, row):
            yield Change(record, "D", event.before, origin, event.fields, None, event.is_document, event.transaction)
            op = "I"
        if origin is not last_origin or event.op != last_op:
            last_origin, last_op, mark = origin, event.op, origin.snapshot_mark(event.op)
            if mark and mark != "incremental":
                report.snapshot_at = _moment(origin)
        if not (has_key or mark):
            repeats.note(record, event)
        yield Change(record, op, row, origin, event.fields, mark, event.is_document, event.transaction)
    yield from (tombstone for tombstone in tombstones if hides_deletes or not tombstone.fault)


class OldRows:
    """Tells whether an update removes its old row: one that has another key, or any in a table without a key."""

    def __init__(self, shape: Shape) -> None:
        self._shape, self._placeholder = shape, Placeholder(shape.settings.unchanged_value)
        self._key_fields = lru_cache(maxsize=16)(self._find_key_fields)

    def is_deleted(self, event: Event, before: events.Row, after: events.Row) -> bool:
        if not self._shape.key:
            return before.keys() >= after.keys()
        key = self._key_fields(tuple(after))
        if event.is_document or all(before.get(field) == after[field] for field in key):
            return False
        values = [image.get(field) for image in (before, after) for field in key]
        if len(key) != len(self._shape.key) or None in values or self._placeholder.find(values, {list}):
            return False
        # Under another replica identity than the key, PostgreSQL fills in all of the old row but that identity.
        differing = [field for field in key if before[field] != after[field]]
        if event.origin.lsn is None or not all(_may_be_filled_in(event, field, before) for field in differing):
            return True
        known = [field for field in before if not _may_be_filled_in(event, field, before)]
        return not known or any(before[field] == after.get(field) for field in known)

    def _find_key_fields(self, fields: tuple[str, ...]) -> list[str]:
        return [field for field, column in self._shape.columns_for(fields).items() if column in self._shape.key]


def _may_be_filled_in(event: Event, field: str, before: events.Row) -> bool:
    default = event.fields[field].default if field in event.fields else None
    return before[field] == default or before[field] in FILLERS


class Repeats:
    """Reports equal changes at a position that a whole transaction shares. They may be one, delivered twice."""

    def __init__(self, report: FileReport) -> None:
        self._report, self._place = report, (None, None)
        self._seen: dict[str, set[int]] = {}
        self._is_shared = self._has_repeats = False

    def note(self, record: Record, event: Event) -> None:
        """Take in one change of a table without a key."""
        origin = event.origin
        if origin.pos is None or (event.transaction and event.transaction.total_order) or self._report.unlogged:
            return
        if (origin.file, origin.pos) != self._place:
            self._place, self._seen = (origin.file, origin.pos), {}
            self._is_shared, self._has_repeats = origin.connector == "mariadb", False
        change = hash(repr((event.op, event.before, event.after)))
        seen = self._seen.setdefault(str(origin.row), set())
        self._has_repeats |= change in seen
        seen.add(change)
        self._is_shared |= len(seen) > 1
        if self._is_shared and self._has_repeats:
            text = (
                f"The table has no key, and line {record.number} of {self._report.path} repeats a change of its "
                "transaction, which counts once but may have happened twice. With the connector's "
                "`provide.transaction.metadata=true`, events say which."
            )
            self._report.unlogged.append(Unlogged("repeated_change", text, _moment(origin)))


def _moment(origin: Origin) -> Moment:
    return Moment(origin.committed_at(), origin.position())


def _row(event: Event, has_key: bool) -> events.Row:
    """Return the row that an event writes or deletes. Raises BadEventError."""
    if event.op == "t":
        return {}
    if row := event.before if event.op == "d" else event.after:
        return row
    if event.op == "d" and event.is_document:
        raise BadEventError("this MongoDB delete does not name its document. Set the sink's `store.kafka.keys`")
    if event.op == "d" and has_key:
        raise BadEventError(
            "its key is empty, because `before` is. Have the source log its keys, or set the sink's `store.kafka.keys`"
        )
    if event.op == "d":
        raise BadEventError("a delete without a key needs its old row. Set the table's REPLICA IDENTITY to FULL")
    if event.is_document:
        raise BadEventError(
            "a MongoDB update without the full document is not supported. "
            "Set the connector's `capture.mode` to change_streams_update_full"
        )
    raise BadEventError("it has no row in `after`. Correct the line")
