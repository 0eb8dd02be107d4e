"""Copy data files without some of their rows. Spark's tasks run this."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from lakehouse.iceberg.arrow.file_reader import NO_POSITIONS, PlannedFile, Positions, deleted_positions, opened
from lakehouse.iceberg.arrow.file_writer import Destination, WrittenFile, write_clustered


def copy_without(destination: Destination, files: Sequence[tuple[PlannedFile, Positions]]) -> list[WrittenFile]:
    """Write each file again, without its deleted rows and those at the given positions."""
    return [one for file, gone in files for one in write_clustered(destination, _rows_left(destination, file, gone))]


def copy_together(destination: Destination, files: Sequence[PlannedFile]) -> list[WrittenFile]:
    """Write the live rows of these files, which come one partition after another, as one file for each."""
    return write_clustered(
        destination, (rows for file in files for rows in _rows_left(destination, file, NO_POSITIONS))
    )


def _rows_left(destination: Destination, data: PlannedFile, gone: Positions) -> Iterator[pa.Table]:
    opener = destination.store.open
    with opened(opener, data.url) as file:
        is_left = np.ones(file.starts[-1], bool)
        is_left[gone] = is_left[deleted_positions(opener, data, [*data.own_deletes, *data.shared_deletes])] = False
        for group in file.groups:
            rows, mask = file.read(destination.schema, [group]), is_left[file.starts[group] : file.starts[group + 1]]
            yield rows if mask.all() else rows.filter(mask)
