"""Sort one stretch of a source's log by table, and keep each table's changes until its turn comes."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.formats import pgoutput
from lakehouse.formats.buffering import Slot, Spool
from lakehouse.formats.pgoutput import BEGIN, COMMIT, DELETE, DOUBT, INSERT, RELATION, TRUNCATE, UPDATE

UNDECODED_BYTES = 4 * 2**20


@dataclass
class TableChanges:
    """One table's. Without `columns` they are only counted."""

    columns: Mapping[str, str] | None = None
    """The name here of each of the source's columns that is wanted."""
    key: Sequence[str] = ()
    known: Collection[str] = ()
    """The source's other columns, now or at the last sync."""
    count: int = 0
    doubted_at: int = 0
    """Where the log has last shown that these changes do not add up to the table."""
    slots: list[Slot] = field(default_factory=list)
    names: list[str | None] | None = None
    """Those here of the columns that the log has now. None if its changes cannot be taken."""
    is_odd: bool = False
    """Whether changes with those columns put the table in doubt."""
    messages: list[bytes] = field(default_factory=list)
    begins: list[bytes] = field(default_factory=list)


class LoggedChanges:
    """Memory stays bounded however many there are."""

    def __init__(self, tables: Mapping[str, TableChanges]) -> None:
        """`tables` are by their `Outline.id`. The changes of any other are dropped."""
        self._tables, self._spool = tables, Spool()

    def take(self, messages: Iterable[bytes], max_bytes: float) -> int | None:
        """Take the messages. After `max_bytes` it stops at a commit, and returns the position."""
        by_oid: dict[bytes, TableChanges | None] = {}
        begin, size, decoded = b"", 0, 0
        for message in messages:
            kind = message[0]
            if kind in (UPDATE, INSERT, DELETE):
                if table := by_oid[message[1:5]]:
                    table.messages.append(message)
                    table.begins.append(begin)
                    size += len(message)
                    if size > decoded + UNDECODED_BYTES:
                        self._decode(*self._tables.values())
                        decoded = size
            elif kind == BEGIN:
                begin = message
            elif kind == COMMIT:
                if size > max_bytes:
                    self._decode(*self._tables.values())
                    return pgoutput.position_after(message)
            elif kind == RELATION:
                relation = pgoutput.relation(message)
                by_oid[relation.oid] = self._describe(relation)
            elif kind == TRUNCATE:
                for table in filter(None, map(by_oid.get, pgoutput.truncated(message))):
                    self._decode(table)
                    table.slots.append(self._spool.put(pgoutput.truncate(begin)))
                    table.count += 1
            elif kind == DOUBT and (table := self._tables.get(message[9:].decode())):
                table.doubted_at = max(table.doubted_at, pgoutput.position_of(message))
        self._decode(*self._tables.values())
        return None

    def since(self, table: TableChanges, position: int) -> Iterator[pa.RecordBatch]:
        """Yield the table's changes from this position on."""
        for batch in map(self._spool.get, table.slots):
            is_new = pc.greater_equal(batch[pgoutput.COMMIT_POSITION], position)
            batch = batch.filter(is_new) if is_new.false_count else batch
            yield batch.append_column("_cdc_transaction", batch[pgoutput.COMMIT_POSITION].cast(pa.string()))

    def _describe(self, relation: pgoutput.Relation) -> TableChanges | None:
        table = self._tables.get(str(int.from_bytes(relation.oid))) or self._tables.get(relation.name)
        if table and table.columns is not None:
            self._decode(table)
            table.names = [table.columns.get(column) for column in relation.columns]
            identity = {table.columns.get(column) for column in relation.identity}
            if not set(table.key or filter(None, table.names)) <= identity:
                table.names = None
            # A column that the catalog has never shown may since have taken another's name.
            table.is_odd = table.names is None or not set(relation.columns) <= {*table.columns, *table.known}
        return table

    def _decode(self, *tables: TableChanges) -> None:
        for table in (table for table in tables if table.messages):
            if table.names is not None:
                batch = pgoutput.changes(table.messages, table.begins, table.names, table.key, table.count)
                table.slots.append(self._spool.put(batch))
            if table.is_odd:
                table.doubted_at = max(table.doubted_at, pgoutput.position_of(table.begins[-1]))
            table.count += len(table.messages)
            table.messages, table.begins = [], []
