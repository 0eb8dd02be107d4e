"""Write a reader's good rows straight to files of the raw log, where they were read. Spark's tasks run this."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from lakehouse.formats.read_tasks import REPORT, RecordBatches, reporting
from lakehouse.iceberg.arrow.file_writer import Destination, FileWriter, Values, WrittenFile

BYTES_PER_FILE = 48 * 2**20
"""In memory. A large input makes several files, so that several cores write them, and later copy them to the table."""
WRITERS = 2


class Staged(NamedTuple):
    """What one task wrote."""

    files: list[WrittenFile]
    is_whole: bool
    """False if it met an erased key, and gave up."""


@dataclass(frozen=True)
class Stage:
    """The files count for nothing until they are committed. Any that a killed run leaves are orphans."""

    destination: Destination
    stamps: Mapping[str, Any]
    """The columns that have one value for the whole batch."""
    partition: Values
    erased: Mapping[str, pa.Array]
    """For a key column, the values that erased keys have in it. A change to such a key must not reach a file."""

    def run(
        self, read: Callable[[Iterable[pa.RecordBatch]], RecordBatches], given: Iterable[pa.RecordBatch]
    ) -> RecordBatches:
        """Yield the bad rows and the reports among what `read` makes, and last a row with what was staged."""
        writing, waiting, size = list[Future[list[WrittenFile]]](), list[pa.RecordBatch](), 0
        is_whole, schema = True, None
        with ThreadPoolExecutor(WRITERS) as pool:
            for batch in read(given):
                schema = batch.schema
                if batch[REPORT].null_count < len(batch):
                    yield batch
                    continue
                if any(pc.is_in(batch[name], values).true_count for name, values in self.erased.items()):
                    is_whole, waiting = False, []
                    break
                if batch["_cdc_fault"].null_count < len(batch):
                    yield batch.filter(batch["_cdc_fault"].is_valid())
                    batch = batch.filter(batch["_cdc_fault"].is_null())
                if size >= BYTES_PER_FILE:
                    if len(writing) >= WRITERS:
                        writing[-WRITERS].result()
                    writing.append(pool.submit(self._write, waiting))
                    waiting, size = [], 0
                waiting.append(batch)
                size += batch.get_total_buffer_size()
            last = self._write(waiting)
        files = [*(file for written in writing for file in written.result()), *last]
        if files or not is_whole:
            yield reporting(schema, Staged(files, is_whole))

    def _write(self, batches: Sequence[pa.RecordBatch]) -> list[WrittenFile]:
        writer, schema = FileWriter(self.destination), self.destination.schema
        longest = max(map(len, batches), default=0)
        fillers = [pa.repeat(pa.scalar(self.stamps.get(field.name), field.type), longest) for field in schema]
        for batch in filter(len, batches):
            columns = zip(batch.schema.names, batch.columns, strict=True)
            own = {name: values for name, values in columns if values.null_count < len(batch)}
            logged = [
                own[field.name].cast(field.type) if field.name in own else filler[: len(batch)]
                for field, filler in zip(schema, fillers, strict=True)
            ]
            writer.write(pa.table(logged, schema=schema), self.partition)
        return writer.close()
