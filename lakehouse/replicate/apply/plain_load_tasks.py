"""Copy rows from files of the raw log to files of the table, or of its history. Spark's tasks run this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.formats.buffering import prefetched
from lakehouse.iceberg.arrow import file_reader
from lakehouse.iceberg.arrow.file_writer import MAX_OPEN_FILES, Destination, FileWriter, WrittenFile, conformed
from lakehouse.iceberg.arrow.hashes import Hashes, hashes_of
from lakehouse.meters import Tally
from lakehouse.replicate.expressions import Clock


class Copied(NamedTuple):
    files: list[WrittenFile]
    is_whole: bool
    """If not, the rows have so many partitions that it takes Spark's shuffle to avoid tiny files."""
    keys: tuple[Any, Any] | None
    """The first and the last key, if each was above the one before, as a source usually writes them."""
    hashes: Hashes | None = None
    """Otherwise those of all the keys, if they were asked for."""


@dataclass(frozen=True)
class Copier:
    destination: Destination
    schema: pa.Schema
    """The log's fields, under the names that they have in the table."""
    key: str | None
    """The key, if it is one column of integers or text."""
    tally: Tally
    hashed: Sequence[str] = ()
    """The key's columns, if their hashes are wanted."""
    clock: Clock | None = None
    """For a history: when each row's version began."""

    def copy(self, urls: Sequence[str]) -> Copied:
        writer, ends = FileWriter(self.destination), list[tuple[Any, Any] | None]()
        hashes: list[Hashes] = []
        for rows in prefetched(filter(len, chain.from_iterable(map(self._read, urls))), 1):
            if self.clock:
                rows = rows.append_column("_cdc_valid_from", self.clock.evaluate(rows))
                rows = rows.append_column("_cdc_is_current", pa.repeat(True, len(rows)))
            writer.write(conformed(rows, self.destination.schema))
            self.tally.add(len(rows), len(rows))
            if len(writer.partitions) > MAX_OPEN_FILES:
                return Copied(writer.abandon(), False, None)
            ends.append(_rising(rows[self.key]) if self.key else None)
            if self.hashed and not ends[0]:
                hashes.append(hashes_of(rows.select(self.hashed)))
        return Copied(writer.close(), True, joined(ends), np.concatenate(hashes) if hashes else None)

    def _read(self, url: str) -> Iterator[pa.Table]:
        with file_reader.opened(self.destination.store.open, url) as file:
            yield from (file.read(self.schema, [group]) for group in file.groups)


def joined(ranges: Sequence[tuple[Any, Any] | None]) -> tuple[Any, Any] | None:
    """Return the range that these make up, if all are known and each lies above the one before."""
    known = [one for one in ranges if one]
    is_rising = len(known) == len(ranges) and all(one[1] < following[0] for one, following in pairwise(known))
    return (known[0][0], known[-1][1]) if known and is_rising else None


def _rising(keys: pa.ChunkedArray) -> tuple[Any, Any] | None:
    if keys.null_count or pc.any(pc.greater_equal(keys[:-1], keys[1:])).as_py():
        return None
    return keys[0].as_py(), keys[-1].as_py()
