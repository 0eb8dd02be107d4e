"""Read the file of Kafka keys that a sink can write beside each file of events, record for record."""

from collections.abc import Iterator
from typing import IO

from lakehouse.errors import UnreadableFileError
from lakehouse.sources.debezium import containers, events, json_values, mongodb
from lakehouse.sources.debezium.events import Row
from lakehouse.sources.debezium.records import Record


class Keys:
    """A key file, read only as far as some delete needs."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.records: Iterator[Record] | None = None

    def at(self, number: int, is_document: bool) -> Row | None:
        """Return the key of the event with this number. Numbers must rise. Raises UnreadableFileError."""
        try:
            self.records = self.records or containers.records(self.stream)
            record = next((record for record in self.records if record.number == number), None)
        except UnreadableFileError as error:
            raise UnreadableFileError(f"its key file cannot be read: {error}") from None
        key = fields_of(record) if record else None
        try:
            return mongodb.key(key) if key and is_document else key
        except ValueError:
            return None


def fields_of(record: Record) -> Row | None:
    """Return a key's fields, or None if it has none."""
    try:
        key = record.payload if record.line is None else events.unwrapped(json_values.parse(record.line))[1]
    except ValueError:
        return None
    return key if isinstance(key, dict) and not record.fault else None
