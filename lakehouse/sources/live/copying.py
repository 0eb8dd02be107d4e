"""Read parts of a source's table as changes. Spark's tasks run this."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from lakehouse.errors import LakehouseError
from lakehouse.formats import server_text
from lakehouse.formats.read_tasks import Heading, Reader, RecordBatches, reporting


class Copied(NamedTuple):
    """One part's rows, as columns of text."""

    batches: Iterator[pa.RecordBatch]
    position: int | None = None
    """If they may be newer than the snapshot: a position that none is newer than."""
    is_exact: bool = False
    """Whether they are just as the table was there."""


class Copier(ABC):
    """It travels to tasks, and its `repr` must not show the password."""

    @abstractmethod
    def opened(self, part: str) -> AbstractContextManager[Copied]:
        """Read one part over one connection, in bounded memory. Raises LakehouseError."""


@dataclass(frozen=True)
class Copy:
    """Some parts of one table, each a delivery."""

    copier: Copier
    parts: Sequence[tuple[str, Heading]]
    op: str = "I"
    position: str | None = None
    """What the rows get as their `_cdc_position`."""

    def in_tasks(self, reader: Reader, numbers: Iterable[pa.RecordBatch]) -> RecordBatches:
        """Read the parts that the task's rows give the numbers of."""
        for number in (number for batch in numbers for number in batch.column(0).to_pylist()):
            yield from self._read(reader, *self.parts[number])

    def in_place(self, reader: Reader, _: object) -> RecordBatches:
        for part, heading in self.parts:
            yield from self._read(reader, part, heading)

    def _read(self, reader: Reader, part: str, heading: Heading) -> RecordBatches:
        try:
            with self.copier.opened(part) as (batches, position, is_exact):
                if position:
                    last = position if is_exact else heading.delivery.last_offset
                    heading = heading._replace(delivery=heading.delivery._replace(offset=position, last_offset=last))
                if self.position:
                    batches = (
                        one.append_column("_cdc_position", pa.repeat(self.position, len(one))) for one in batches
                    )
                outcome = heading.outcome()
                yield from reader.reported(server_text.read(batches, reader.shape, outcome.report, self.op), outcome)
            reader.tally.add(1)
        except LakehouseError as error:
            yield reporting(reader.schema, heading.outcome()._replace(error=error))
