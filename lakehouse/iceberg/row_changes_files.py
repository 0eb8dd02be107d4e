"""Which rows of which data files came or went between two snapshots. Reads manifests and delete files alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow.compute as pc
from pyarrow import parquet
from pyiceberg.io.pyarrow import PyArrowFileIO
from pyiceberg.manifest import DataFileContent, FileFormat, ManifestFile

from lakehouse.iceberg import statistics
from lakehouse.iceberg.snapshots import StoredTable

MAX_ROWS = 200_000
MAX_DELETED_POSITIONS = 10_000_000
THREADS = 8
FILE_PATH_FIELD = 2147483546
Positions = npt.NDArray[np.int64]
NO_POSITIONS: Positions = np.empty(0, np.int64)


class NeedsSparkError(Exception):
    """The driver cannot read these changes. The message says why."""


class File(NamedTuple):
    path: str
    content: DataFileContent
    is_parquet: bool
    rows: int
    sequence_number: int
    added_by: int | None
    deletes_from: str | None
    """The data file of a delete file that has only one."""


class Selection(NamedTuple):
    """Some rows of a data file, in order. The sign is 1 if they came, and -1 if they went."""

    path: str
    positions: Positions
    sign: int


class Files:
    """One table's files, for the length of one question."""

    def __init__(self, stored: StoredTable) -> None:
        self._stored = stored
        self._io = _file_io(tuple(sorted(stored.iceberg.io.properties.items(), key=str)))
        self._deleted: dict[str, dict[str, Positions]] = {}
        self._rows = self._positions = 0

    def open(self, path: str) -> Any:
        return self._io.new_input(path).open()

    def changed(self, before: int | None, after: int | None) -> list[Selection]:
        """Return the rows that came and went. A row that was copied, or that came and went again, is in both."""
        return [found for old, new in _stretches(self._stored, before, after) for found in self._between(old, new)]

    def written_by(self, snapshot_id: int) -> list[File]:
        """Return the data files that a snapshot added."""
        own = (manifest for manifest in self._manifests(snapshot_id) if manifest.added_snapshot_id == snapshot_id)
        return [f for f in self._listed(own) if f.content == DataFileContent.DATA and f.added_by == snapshot_id]

    def added(self, snapshot_id: int) -> list[Selection]:
        """Return the rows that a snapshot wrote, and did not itself delete."""
        written = self.written_by(snapshot_id)
        own = (manifest for manifest in self._manifests(snapshot_id) if manifest.added_snapshot_id == snapshot_id)
        dead = self._dead(written, [file for file in self._listed(own) if file.added_by == snapshot_id])
        return [self._whole(file, dead[file.path], 1) for file in written]

    def _between(self, before: int | None, after: int | None) -> Iterator[Selection]:
        old_manifests, new_manifests = self._manifests(before), self._manifests(after)
        old, new = set(self._listed(old_manifests - new_manifests)), set(self._listed(new_manifests - old_manifests))
        went, came, kept = old - new, new - old, old & new
        then = self._stored.snapshots[before].sequence_number if before else 0
        if not went and all(file.content == DataFileContent.DATA and file.sequence_number > then for file in came):
            # Only appends, to which no earlier delete applies.
            yield from (self._whole(file, NO_POSITIONS, 1) for file in came)
            return
        kept.update(self._listed(old_manifests & new_manifests))
        differing = [file for file in went | came if file.content != DataFileContent.DATA]
        self._load(differing)
        targets = {path for file in differing for path in self._deleted[file.path]}
        # A delete file may outlive its data file, so only those that both snapshots have count.
        touched = [file for file in _data(kept) if file.path in targets]
        dead_before = self._dead([*touched, *_data(went)], kept | went)
        dead_after = self._dead([*touched, *_data(came)], kept | came)
        yield from (self._whole(file, dead_before[file.path], -1) for file in _data(went))
        yield from (self._whole(file, dead_after[file.path], 1) for file in _data(came))
        for file in touched:
            was, now = dead_before[file.path], dead_after[file.path]
            for positions, sign in ((np.setdiff1d(now, was, True), -1), (np.setdiff1d(was, now, True), 1)):
                self._admit(file, len(positions))
                yield Selection(file.path, positions, sign)

    def _whole(self, file: File, dead: Positions, sign: int) -> Selection:
        self._admit(file, file.rows - len(dead))
        return Selection(file.path, np.setdiff1d(np.arange(file.rows), dead, assume_unique=True), sign)

    def _admit(self, file: File, rows: int) -> None:
        self._rows += rows
        if self._rows > MAX_ROWS:
            raise NeedsSparkError(f"more than {MAX_ROWS:,} rows were written or removed")
        if not file.is_parquet:
            raise NeedsSparkError("a data file is not Parquet")

    def _dead(self, data: list[File], among: Iterable[File]) -> dict[str, Positions]:
        """Return the positions that the delete files among these remove from each data file."""
        by_path = {file.path: file for file in data}
        oldest = min((file.sequence_number for file in data), default=None)
        deletes = [
            file
            for file in among
            if file.content != DataFileContent.DATA
            and (oldest is not None and file.sequence_number >= oldest)
            and (file.deletes_from is None or file.deletes_from in by_path)
        ]
        self._load(deletes)
        found = defaultdict(list)
        for file in deletes:
            for path, positions in self._deleted[file.path].items():
                if path in by_path and by_path[path].sequence_number <= file.sequence_number:
                    found[path].append(positions)
        return {path: np.unique(np.concatenate([NO_POSITIONS, *found[path]])) for path in by_path}

    def _load(self, deletes: list[File]) -> None:
        unread = [file for file in deletes if file.path not in self._deleted]
        if any(file.content == DataFileContent.EQUALITY_DELETES or not file.is_parquet for file in unread):
            raise NeedsSparkError("the table has equality deletes, or delete files that are not Parquet")
        self._positions += sum(file.rows for file in unread)
        if self._positions > MAX_DELETED_POSITIONS:
            raise NeedsSparkError(f"the delete files hold more than {MAX_DELETED_POSITIONS:,} rows")
        with ThreadPoolExecutor(THREADS) as pool:
            self._deleted.update(zip((file.path for file in unread), pool.map(self._read_deletes, unread), strict=True))

    def _read_deletes(self, file: File) -> dict[str, Positions]:
        with self.open(file.path) as stream:
            reader = parquet.ParquetFile(stream, read_dictionary=["file_path"])
            rows = reader.read(["pos"] if file.deletes_from else ["file_path", "pos"], use_threads=False)
        if file.deletes_from:
            return {file.deletes_from: rows["pos"].to_numpy()}
        paths = rows["file_path"].unique().to_pylist()
        return {path: rows["pos"].filter(pc.equal(rows["file_path"], path)).to_numpy() for path in paths}

    def _manifests(self, snapshot_id: int | None) -> set[ManifestFile]:
        if snapshot_id is None:
            return set()
        snapshot = self._stored.iceberg.snapshot_by_id(snapshot_id)
        if snapshot is None:
            raise NeedsSparkError(f"snapshot {snapshot_id} has expired")
        return set(statistics.manifests_of(self._io, snapshot))

    def _listed(self, manifests: Iterable[ManifestFile]) -> list[File]:
        return [file for manifest in manifests for file in _live_files(manifest, self._io)]


def _stretches(stored: StoredTable, before: int | None, after: int | None) -> list[tuple[int | None, int | None]]:
    """Return the pairs of snapshots to compare: the way from one to the other, with the compactions left out.

    Any two snapshots can be compared by their files. Only the cost is wrong across a compaction, which moves all rows.
    """
    back = [snapshot.id for snapshot in stored.lineage(before)] if before else []
    forth = [snapshot.id for snapshot in stored.lineage(after)] if after else []
    shared = set(back) & set(forth)
    fork = next((one for one in back if one in shared), None)
    if fork is None:
        return [(before, after)]
    way = back[: back.index(fork)] + forth[forth.index(fork) :: -1]
    stretches: list[tuple[int | None, int | None]] = []
    start = way[0]
    for one, other in pairwise(way):
        child = stored.snapshots[other if stored.snapshots[other].parent_id == one else one]
        if child.keeps_rows:
            stretches.append((start, one))
            start = other
    return [(old, new) for old, new in [*stretches, (start, way[-1])] if old != new]


def _data(files: Iterable[File]) -> list[File]:
    return [file for file in files if file.content == DataFileContent.DATA]


@lru_cache(16)
def _file_io(properties: tuple[tuple[str, Any], ...]) -> PyArrowFileIO:
    """PyArrow's own files are read without the interpreter's lock."""
    return PyArrowFileIO(dict(properties))


def _live_files(manifest: ManifestFile, io: PyArrowFileIO) -> list[File]:
    files = []
    for entry in statistics.entries_of(io, manifest):
        file = entry.data_file
        low, high = ((bounds or {}).get(FILE_PATH_FIELD) for bounds in (file.lower_bounds, file.upper_bounds))
        only = low.decode() if low and low == high else None
        is_parquet, sequence_number = file.file_format == FileFormat.PARQUET, entry.sequence_number or 0
        files.append(
            File(file.file_path, file.content, is_parquet, file.record_count, sequence_number, entry.snapshot_id, only)
        )
    return files
