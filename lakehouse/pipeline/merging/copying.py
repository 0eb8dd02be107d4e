"""Copy rows from files of the raw log to files of the table. Spark's tasks run this."""

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

from lakehouse.iceberg.data_files import Destination, Output, TooManyPartitionsError, Writer, columns_by_id
from lakehouse.sources import storage
from lakehouse.sources.storage import LandedFile

RESULT = "result"


@dataclass(frozen=True)
class Copier:
    destination: Destination
    field_ids: Mapping[str, int]
    """For each of the table's columns that the log has, its id there."""

    def task(
        self, groups: Sequence[Sequence[LandedFile]], numbers: Iterable[pa.RecordBatch]
    ) -> Iterator[pa.RecordBatch]:
        """Copy the groups of files that the task's rows give the numbers of."""
        for batch in numbers:
            for number in batch.column(0).to_pylist():
                yield pa.record_batch({RESULT: [pickle.dumps(self.copy(groups[number]))]})

    def copy(self, files: Sequence[LandedFile]) -> Output:
        writer = Writer(self.destination)
        try:
            for file in files:
                for rows in self._read(file):
                    writer.write(rows)
        except TooManyPartitionsError:
            return Output(writer.abandon(), is_whole=False)
        return Output(writer.close(), is_whole=True)

    def _read(self, file: LandedFile) -> Iterator[pa.Table]:
        schema = self.destination.schema
        with storage.open_file(file, lambda: self.destination.client) as stream:
            parquet = pq.ParquetFile(stream)
            names = columns_by_id(parquet)
            present = {column: names[field_id] for column, field_id in self.field_ids.items() if field_id in names}
            # Arrow takes a name with a dot for a path into a struct.
            chosen = None if any("." in name for name in present.values()) else list(set(present.values()))
            for number in range(parquet.num_row_groups):
                rows = parquet.read_row_group(number, chosen, use_threads=False)
                columns = [
                    rows[present[field.name]].cast(field.type)
                    if field.name in present
                    else pa.nulls(len(rows), field.type)
                    for field in schema
                ]
                yield pa.table(columns, schema=schema)
