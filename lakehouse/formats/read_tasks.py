"""What runs in Spark's tasks: each input becomes batches of changes, followed by one row that carries its report."""

import io
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lakehouse.aws.sdk import Address
from lakehouse.columns.log_columns import FILE_FIELDS
from lakehouse.errors import FileMovedError, LakehouseError, UnreadableFileError
from lakehouse.formats import buffering, landed_files, readers, tabular, values
from lakehouse.formats.deliveries import Delivery
from lakehouse.formats.dms import csv
from lakehouse.formats.file_names import is_parquet
from lakehouse.formats.file_report import FileReport, batch_schema
from lakehouse.formats.landed_files import LandedFile
from lakehouse.formats.masks import Masks
from lakehouse.formats.shape import Shape
from lakehouse.meters import Tally

REPORT = "_cdc_report"
CONSTANT_TEXT = pa.dictionary(pa.int32(), pa.string())
"""A text that is the same throughout a delivery is held once, and not for every row."""
RecordBatches = Iterator[pa.RecordBatch]
FILES_TOGETHER, DOWNLOADS = 100, 8


class FileInput(NamedTuple):
    """A file to read, with what its source says of it."""

    file: LandedFile
    is_load: bool = False
    key_file: LandedFile | None = None
    delivery: Delivery = Delivery()

    def report(self) -> FileReport:
        return FileReport(self.file.path, self.is_load, self.delivery)


Bundle = Sequence[FileInput]
"""One file, or several small ones that are quicker to read together."""


class Outcome(NamedTuple):
    """What came of reading one delivery."""

    report: FileReport
    digest: str = ""
    has_moved: bool = False
    """The file went or changed while it was read, so it counts as not there."""
    error: LakehouseError | None = None
    """Trouble that is not the file's own, such as denied access. It fails the run and holds nothing."""

    @property
    def constants(self) -> tuple[Any, ...]:
        """The values of `FILE_FIELDS`."""
        return self.report.path, self.digest, self.report.is_load, *self.report.delivery


class Heading(NamedTuple):
    """What is known of a delivery before it is read."""

    label: str
    digest: str = ""
    is_load: bool = False
    delivery: Delivery = Delivery()

    def outcome(self) -> Outcome:
        return Outcome(FileReport(self.label, self.is_load, self.delivery), self.digest)


@dataclass(frozen=True)
class Reader:
    """Reads one table's inputs into masked batches of `schema`. It travels to tasks."""

    shape: Shape
    masks: Masks
    s3: Address | None = None
    tally: Tally = field(default_factory=Tally)
    """Counts the rows, and the bytes of files as done."""

    @cached_property
    def schema(self) -> pa.Schema:
        return with_constant_texts(self.plain_schema)

    @cached_property
    def plain_schema(self) -> pa.Schema:
        """The same without dictionaries, as Spark takes it."""
        read = batch_schema(self.shape)
        masked = [one.with_type(pa.string()) if one.name in self.masks.columns else one for one in read]
        return pa.schema([*masked, *FILE_FIELDS.items(), (REPORT, pa.binary())])

    def files(self, numbers: Iterable[pa.RecordBatch], groups: Sequence[Sequence[Bundle]]) -> RecordBatches:
        """Read the groups of files that the task's rows give the numbers of."""
        for batch in numbers:
            for number in batch.column(0).to_pylist():
                for bundle in groups[number]:
                    yield from self.bundle(bundle)

    def bundle(self, bundle: Bundle) -> RecordBatches:
        """Read the files together if they allow it, and else one by one. Either way gives the same."""
        if len(bundle) == 1:
            yield from self.file(bundle[0])
            return
        with ThreadPoolExecutor(DOWNLOADS) as pool:
            contents = list((map if bundle[0].file.is_local else pool.map)(self._content, bundle))
        if together := self._together(bundle, contents):
            self.tally.add(sum(map(len, contents)))
            yield from together
            return
        for given, content in zip(bundle, contents, strict=True):
            yield from self.file(given, content=content)

    def file(self, given: FileInput, max_batches: int | None = None, content: bytes = b"") -> RecordBatches:
        """Read one file, or only its first batches. With its `content`, it is not opened."""
        file, outcome, place = given.file, Outcome(given.report()), 0
        try:
            with ExitStack() as streams:
                opened = io.BytesIO(content) if content else landed_files.open_file(file, self._s3_client)
                stream = streams.enter_context(opened)
                keys = given.key_file and streams.enter_context(landed_files.open_file(given.key_file, self._s3_client))
                if max_batches is None:
                    outcome = outcome._replace(digest=landed_files.digest(file, stream))
                for count, batch in enumerate(readers.read(stream, self.shape, outcome.report, keys), 1):
                    if not is_parquet(file.path):  # which is not read from its start to its end
                        before, place = place, stream.tell()
                        self.tally.add(place - before)
                    yield self._finished(batch, outcome)
                    if count == max_batches:
                        break
        except UnreadableFileError as error:
            outcome.report.held_because = str(error)
        except PermissionError:
            outcome.report.held_because = "it cannot be opened. Give this user read access"
        except FileMovedError:
            outcome = outcome._replace(has_moved=True)
        except LakehouseError as error:
            outcome = outcome._replace(error=error)
        self.tally.add(file.size - place)
        yield reporting(self.schema, outcome if landed_files.is_unchanged(file) else outcome._replace(has_moved=True))

    def quarantined(self, batches: Iterable[pa.RecordBatch], headings: Mapping[str, Heading]) -> RecordBatches:
        """Read quarantine's rows again: `file`, `layout`, `line` and `raw`."""
        for batch in batches:
            groups: dict[tuple[str, str], list[tuple[int, str]]] = {}
            for row in batch.to_pylist():
                groups.setdefault((row["file"], row["layout"]), []).append((row["line"], row["raw"]))
            for (path, layout), records in groups.items():
                outcome = headings[path].outcome()
                yield from self.reported(readers.read_quarantined(layout, records, self.shape, outcome.report), outcome)

    def rows(self, batches: Iterable[pa.RecordBatch], heading: Heading, default_op: str) -> RecordBatches:
        """Read rows that are already in columns, such as a stream's."""
        outcome = heading.outcome()
        yield from self.reported(tabular.read_batches(batches, self.shape, outcome.report, default_op), outcome)

    def reported(self, batches: RecordBatches, outcome: Outcome) -> RecordBatches:
        """Yield a reader's batches, masked and marked with their file, and then the row with the outcome."""
        try:
            yield from (self._finished(batch, outcome) for batch in batches)
        except UnreadableFileError as error:
            outcome.report.held_because = str(error)
        yield reporting(self.schema, outcome)

    def _content(self, given: FileInput) -> bytes:
        """Return a small file's bytes, or none after any trouble, which `file` then meets and reports."""
        with suppress(OSError, LakehouseError), landed_files.open_file(given.file, self._s3_client) as stream:
            content = stream.read(given.file.size)
            return content if landed_files.is_unchanged(given.file) else b""
        return b""

    def _together(self, bundle: Bundle, contents: Sequence[bytes]) -> list[pa.RecordBatch]:
        """Return the changes of all the files and then their outcomes, or nothing if one needs a closer look."""
        reports = [given.report() for given in bundle]
        with suppress(UnreadableFileError):
            if all(contents) and (changes := csv.read_together(contents, self.shape, reports)):
                digests = map(landed_files.digest, (given.file for given in bundle), map(io.BytesIO, contents))
                outcomes = list(map(Outcome, reports, digests))
                return [self._finished(changes, *outcomes), reporting(self.schema, *outcomes)]
        return []

    def _finished(self, batch: pa.RecordBatch, *outcomes: Outcome) -> pa.RecordBatch:
        """Mask and mark a batch of one delivery, or one that has all the rows of several with the same columns."""
        report, count = outcomes[0].report, len(batch)
        self.tally.add(rows=count)
        counts = [outcome.report.rows for outcome in outcomes] if len(outcomes) > 1 else [count]
        columns = dict(zip(batch.schema.names, self.masks.apply(batch).columns, strict=True))
        for name, column in self.shape.columns.items():
            is_lacking = report.columns and name not in report.columns
            if is_lacking and column.default is not None and name not in self.masks.columns:
                columns[name] = pa.repeat(values.default_of(self.shape, name), count).cast(columns[name].type)
        constants = zip(FILE_FIELDS.values(), *(outcome.constants for outcome in outcomes), strict=True)
        about_file = [_repeated(pa.array(each, kind), counts) for kind, *each in constants]
        return pa.record_batch([*columns.values(), *about_file, pa.nulls(count, pa.binary())], schema=self.schema)

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the client that the driver may have made, which cannot travel to a task."""
        return {name: value for name, value in vars(self).items() if name != "_s3_client"}

    @cached_property
    def _s3_client(self) -> Callable[[], Any]:
        return cache(self.s3.client) if self.s3 else lambda: None


def reporting(schema: pa.Schema, *results: object) -> pa.RecordBatch:
    """Return the row that carries these results, as one pickled tuple."""
    return pa.RecordBatch.from_pylist([{REPORT: pickle.dumps(results)}], schema)


def bundled(files: Iterable[FileInput], shape: Shape) -> list[Bundle]:
    """Return the files in bundles, in their order."""
    bundles: list[Bundle] = []
    for is_small, run in groupby(files, lambda one: readers.is_small_csv(one.file.path, one.file.size, shape)):
        alike, step = list(run), FILES_TOGETHER if is_small else 1
        bundles += [alike[start : start + step] for start in range(0, len(alike), step)]
    return bundles


def with_constant_texts(schema: pa.Schema) -> pa.Schema:
    """Return the schema with `CONSTANT_TEXT` for each text among the `FILE_FIELDS`."""
    return pa.schema(f.with_type(CONSTANT_TEXT) if FILE_FIELDS.get(f.name) == pa.string() else f for f in schema)


def unpack(batches: Iterable[pa.RecordBatch]) -> RecordBatches:
    """Yield the batches that the driver has read and packed, one in each row."""
    for batch in batches:
        yield from map(buffering.unpacked, batch.column(0).to_pylist())


def as_schema(
    schema: pa.Schema, task: Callable[..., RecordBatches], batches: Iterable[pa.RecordBatch]
) -> RecordBatches:
    """Yield what the task makes of the batches, without its dictionaries."""
    for batch in task(batches):
        columns = [one.dictionary_decode() if one.type == CONSTANT_TEXT else one for one in batch.columns]
        yield pa.record_batch(columns, schema=schema)


def _repeated(each: pa.Array, counts: Sequence[int]) -> pa.Array:
    if len(each) > 1:
        coded = each.dictionary_encode() if each.type == pa.string() else each
        return coded.take(np.repeat(np.arange(len(each)), counts))
    if each.type != pa.string():
        return pa.repeat(each[0], counts[0])
    if each.null_count:
        return pa.nulls(counts[0], CONSTANT_TEXT)
    return pa.DictionaryArray.from_arrays(np.zeros(counts[0], np.int32), each, safe=False)
