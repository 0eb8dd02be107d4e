"""Read a few columns of a small table on the driver, in a fraction of the time of a Spark job or a PyIceberg scan."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyiceberg.manifest import DataFile, DataFileContent, FileFormat

from lakehouse.iceberg import statistics
from lakehouse.iceberg.data_files import columns_by_id
from lakehouse.iceberg.snapshots import Snapshot, StoredTable

MAX_FILES = 100


def read(stored: StoredTable, snapshot: Snapshot, columns: Sequence[str]) -> pa.Table | None:
    """Return the snapshot's live rows. Returns None if only Spark can read them, or would be quicker."""
    table, found = stored.iceberg, stored.iceberg.snapshot_by_id(snapshot.id)
    if not found or snapshot.count("total-data-files") + snapshot.count("total-delete-files") > MAX_FILES:
        return None
    manifests = statistics.manifests_of(table.io, found)
    files = [entry.data_file for manifest in manifests for entry in statistics.entries_of(table.io, manifest)]
    return read_files(stored, files, columns)


def read_files(stored: StoredTable, files: Sequence[DataFile], columns: Sequence[str]) -> pa.Table | None:
    """Return the rows of some of the table's data files, less those of the delete files among them."""
    is_plain = all(f.file_format == FileFormat.PARQUET and f.content != DataFileContent.EQUALITY_DELETES for f in files)
    if not (is_plain and all(name in stored.columns and not stored.columns[name].num_fields for name in columns)):
        return None
    try:
        return _live_rows(stored, files, columns)
    except (OSError, pa.ArrowException):  # a file may be open only to Spark, or have been compacted away since
        return None


def _live_rows(stored: StoredTable, files: Sequence[DataFile], columns: Sequence[str]) -> pa.Table | None:
    table, fields = stored.iceberg, {field.name: field.field_id for field in stored.iceberg.schema().fields}
    schema = pa.schema({name: stored.columns[name] for name in columns})
    parts, deletes = [schema.empty_table()], []
    for file in sorted(files, key=lambda file: file.content == DataFileContent.DATA):
        with table.io.new_input(file.file_path).open() as stream:
            parquet = pq.ParquetFile(stream)
            if file.content != DataFileContent.DATA:
                deletes.append(parquet.read(["file_path", "pos"], use_threads=False))
                continue
            by_id = columns_by_id(parquet)
            names = [by_id.get(fields[name]) for name in columns]
            if any(name is None or "." in name for name in names):
                return None
            rows = parquet.read(names, use_threads=False).select(names).rename_columns(list(columns))
        is_live = np.ones(len(rows), bool)
        for deleted in deletes:
            is_live[deleted["pos"].filter(pc.equal(deleted["file_path"], file.file_path)).to_numpy()] = False
        parts.append(rows.filter(is_live).cast(schema))
    return pa.concat_tables(parts)
