"""Run a source's readers, and decide which of its deliveries must be held.

The readers need a shape, and what they read may change it. So they run again until they teach nothing new, which as a
rule is at once. Their good rows go straight to files of the raw log, unless SQL must see them first.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from typing import TYPE_CHECKING, Any, NamedTuple

import pyarrow as pa

from lakehouse import meters
from lakehouse.config.base import misspelling_of
from lakehouse.errors import LakehouseError
from lakehouse.formats import buffering
from lakehouse.formats.file_report import FileReport
from lakehouse.formats.read_tasks import REPORT, Outcome, Reader, RecordBatches, as_schema, unpack
from lakehouse.formats.shape import Shape
from lakehouse.formats.shape_inference import infer_shape
from lakehouse.iceberg import scan, sql, tasks
from lakehouse.iceberg.arrow.file_writer import WrittenFile
from lakehouse.iceberg.spark.connect import materialize
from lakehouse.iceberg.writers import ArrowWriter
from lakehouse.model import LoggedColumn
from lakehouse.model.definition import Privacy
from lakehouse.replicate.ingest.staging import Stage, Staged
from lakehouse.replicate.logs import Log
from lakehouse.replicate.schema.shapes import masks_of, shape_of
from lakehouse.wording import counted

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


BYTES_PER_UPLOAD = 16 * 2**20
MAX_READS = 12


class Work(NamedTuple):
    """Some of a source's deliveries, and how to read them. It may be run more than once."""

    read: Callable[[Reader, Iterable[pa.RecordBatch]], RecordBatches]
    """Yields each delivery's changes and then its outcome, as `Reader.reported` does."""
    rows: DataFrame | None = None
    """With these, it runs in Spark's tasks, each on its part of them. Without, it runs here, on none."""


@dataclass(frozen=True)
class Changes:
    """What has been read."""

    shape: Shape
    """With what these deliveries have taught."""
    rows: DataFrame | None = None
    """Those of the deliveries that are not held, good and bad, but for the staged ones. None if there are none."""
    reports: Sequence[FileReport] = ()
    """Of the deliveries that are not held."""
    digests: Mapping[str, str] = field(default_factory=dict)
    """Of every delivery that was there to be read."""
    held: Mapping[str, str] = field(default_factory=dict)
    warnings: Mapping[str, str] = field(default_factory=dict)
    staged: Sequence[WrittenFile] = ()
    """Files of the raw log, not yet committed, that hold the good rows."""

    @property
    def bad_rows(self) -> int:
        return sum(report.bad_rows for report in self.reports)

    @property
    def has_rows(self) -> bool:
        return self.rows is not None or bool(self.staged)

    def holding(self, reasons: Mapping[str, str]) -> Changes:
        """Return the changes without these deliveries. None of them may be staged."""
        reports = [report for report in self.reports if report.path not in reasons]
        rows = _of_files(self.rows, reports, reasons)
        return replace(self, rows=rows, reports=reports, held={**self.held, **reasons})


class _Pass(NamedTuple):
    """What one run of the readers gave."""

    rows: DataFrame | None
    outcomes: list[Outcome]
    staged: list[WrittenFile]
    is_whole: bool


def read(
    log: Log,
    work: Sequence[Work],
    trusted: Collection[str] = (),
    stage: Stage | None = None,
    known: Shape | None = None,
    sample: Work | None = None,
) -> Changes:
    """Do the work until the shape that it was read with is the one that it teaches.

    Args:
        trusted: The deliveries that are not held for having many bad rows.
        stage: Where the good rows go, unless a delivery has moved, is held, changes the types or has an erased key.
        known: The shape to start from, if it is not the log's.
        sample: A small part of much work. What it teaches spares the rest a second reading.
    """
    known = known or shape_of(log)
    guess = _guess(log, sample, known) if sample else None
    shape, held, warnings = guess or known, dict[str, str](), dict[str, str]()
    for _ in range(MAX_READS):
        stage = stage if shape.types == known.types else None
        done = _run(log, work, shape, stage)
        moved = {outcome.report.path for outcome in done.outcomes if outcome.has_moved}
        reports = [outcome.report for outcome in done.outcomes if outcome.report.path not in {*held, *moved}]
        inferred = infer_shape(shape, reports)
        newly_held = {r.path: reason for r in reports if (reason := _held_because(r, trusted))} | inferred.held
        newly_held = _exposing_files(log, reports) | newly_held
        if stage and (moved or newly_held or not done.is_whole or _reads_otherwise(shape, inferred.shape)):
            ArrowWriter(log.lake, log.stored).discard(done.staged)
            stage = None if moved or newly_held or not done.is_whole else stage
            if not (done.is_whole and _reads_otherwise(shape, inferred.shape)):
                continue
        if _reads_otherwise(shape, inferred.shape):
            shape, warnings = inferred.shape, warnings | inferred.warnings
            continue
        if guess and shape != known and inferred.held:  # the sample may have misled
            shape, guess = known, None
            continue
        held |= newly_held
        if newly_held and shape != known:  # a held file must not change the table
            shape, guess, warnings = known, None, {}
            continue
        reports = [report for report in reports if report.path not in held]
        inferred = infer_shape(shape, reports) if newly_held else inferred
        is_all_staged = stage and not any(report.bad_rows for report in reports)
        rows = None if is_all_staged else _of_files(done.rows, reports, {*held, *moved})
        digests = {outcome.report.path: outcome.digest for outcome in done.outcomes if not outcome.has_moved}
        warnings |= inferred.warnings
        if added := inferred.shape.columns.keys() - known.columns.keys():
            # A warning about a new column is raised against the shape that did not have it yet.
            warnings |= {c: d for c, d in infer_shape(known, reports).warnings.items() if c in added}
        return Changes(inferred.shape, rows, reports, digests, held, warnings, done.staged)
    raise LakehouseError(f"{log.table.name}: its files do not agree on their columns. Declare them in `columns`.")


def _guess(log: Log, sample: Work, known: Shape) -> Shape | None:
    """Return the shape that the sample teaches, if it reads otherwise than the known one."""
    shape = known
    for _ in range(2):  # a new column's encoding shows only once it has a type
        outcomes: list[Any] = []
        for _ in _without_results(sample.read(_reader(log, shape, is_here=True), ()), outcomes):
            pass
        before, shape = shape, infer_shape(shape, [outcome.report for outcome in _in_order(outcomes)]).shape
        if not _reads_otherwise(before, shape):
            break
    return shape if _reads_otherwise(known, shape) else None


def _run(log: Log, work: Sequence[Work], shape: Shape, stage: Stage | None) -> _Pass:
    """Read everything once. The rows are kept, because what is judged must be what is written."""
    results: list[Any] = []
    parts: list[DataFrame] = []
    meter = meters.current()
    meter.rewind()
    for one in work:
        reader = replace(_reader(log, shape, is_here=one.rows is None), tally=meter.tally())
        task: Callable[..., RecordBatches] = partial(one.read, reader)
        task = partial(stage.run, task) if stage else task
        if one.rows is not None:
            rows = _in_tasks(one.rows, reader, task)
            for (pickled,) in rows.select(REPORT).where(f"{REPORT} IS NOT NULL").collect():
                results += pickle.loads(pickled)
            parts.append(rows.where(f"{REPORT} IS NULL"))
        elif uploads := list(_uploaded(log, _without_results(task(()), results))):
            parts.append(_in_tasks(_union(uploads), reader, unpack))
    outputs = [result for result in results if isinstance(result, Staged)]
    return _Pass(
        _union(parts).drop(REPORT) if parts else None,
        _in_order([result for result in results if isinstance(result, Outcome)]),
        [file for output in outputs for file in output.files],
        all(output.is_whole for output in outputs),
    )


def _reader(log: Log, shape: Shape, is_here: bool) -> Reader:
    store = scan.store(log.lake.config)
    return Reader(shape, masks_of(log), store.s3 if is_here else store.s3_in_tasks)


def _in_tasks(rows: DataFrame, reader: Reader, task: Callable[..., RecordBatches]) -> DataFrame:
    from pyspark import StorageLevel

    mapped = tasks.mapped(rows, partial(as_schema, reader.plain_schema, task), reader.plain_schema)
    return materialize(mapped, eager=False, level=StorageLevel.DISK_ONLY)


def _without_results(batches: RecordBatches, results: list[Any]) -> RecordBatches:
    """Yield the changes, and add what the other rows carry to `results`."""
    for batch in batches:
        if batch[REPORT].null_count:
            yield batch
        elif len(batch):
            results += pickle.loads(batch[REPORT][0].as_py())


def _uploaded(log: Log, batches: RecordBatches) -> Iterator[DataFrame]:
    """Hand what was read here over to Spark, packed as one row for each batch. It is masked already."""
    waiting, waiting_bytes = list[bytes](), 0

    def upload() -> DataFrame:
        return log.lake.spark.createDataFrame(pa.table({"batch": pa.array(waiting, pa.binary())})).coalesce(1)

    for batch in batches:
        if waiting_bytes >= BYTES_PER_UPLOAD:
            yield materialize(upload())  # so that the driver need not hold it
            waiting, waiting_bytes = [], 0
        waiting.append(buffering.packed(batch))
        waiting_bytes += len(waiting[-1])
    if waiting:
        yield upload()


def _union(parts: Sequence[DataFrame]) -> DataFrame:
    return reduce(lambda some, more: some.union(more), parts)


def _in_order(outcomes: Sequence[Outcome]) -> list[Outcome]:
    if error := next((outcome.error for outcome in outcomes if outcome.error), None):
        raise error
    return sorted(outcomes, key=lambda outcome: outcome.report.place)


def _reads_otherwise(one: Shape, other: Shape) -> bool:
    first, second = (
        {n: replace(c, stated=None, unknown_default=None) for n, c in shape.columns.items()} for shape in (one, other)
    )
    return first != second


def _held_because(report: FileReport, trusted: Collection[str]) -> str | None:
    if not report.held_because and report.bad_rows * 2 > report.rows and report.path not in trusted:
        verb = "is" if report.bad_rows == 1 else "are"
        return f"{report.bad_rows} of its {counted(report.rows, 'row')} {verb} bad. {report.first_fault}"
    return report.held_because


def _of_files(rows: DataFrame | None, reports: Sequence[FileReport], left_out: Collection[str]) -> DataFrame | None:
    if rows is None or not any(report.rows for report in reports):
        return None
    return rows.where(f"_cdc_file NOT IN ({sql.texts(left_out)})") if left_out else rows


def _exposing_files(log: Log, reports: Sequence[FileReport]) -> dict[str, str]:
    """Return why to hold each file that may bring a private column under another name. They come in file order."""
    privacy, held = log.definition.privacy, dict[str, str]()
    private = sorted({*privacy.exclude_columns, *privacy.mask})
    named = [*log.definition.named, *(list(layout) for report in reports for layout in report.layouts)]
    named = list(map(list, dict.fromkeys(map(tuple, named))))
    for report in reports if private else ():
        for layout in report.layouts:
            if reason := next(_suspicions(log, private, named, list(layout)), None):
                held[report.path] = reason
    # A database's settings are checked as its tables are found.
    known = {*log.table.log_only_columns, *(name for one in (*named, *log.definition.layouts) for name in one)}
    for name in (name for name in private if log.table.declares_all_columns and name not in known):
        reason = f"`{name}` is to be kept private, but there is no such column. Correct it, or declare it in `columns`"
        held = {report.path: reason for report in reports if report.rows} | held
    return held


def _suspicions(log: Log, private: list[str], named: list[list[str]], layout: list[str]) -> Iterator[str]:
    unconfirmed = [name for name in layout if name not in private and name not in log.table.columns]
    columns = dict.fromkeys(private, LoggedColumn(type="string"))
    seen = {"columns": columns, "named": named, "latest": layout, "privacy": Privacy()}
    successors = log.definition.model_copy(update=seen).vanished
    for name in private:
        if (other := successors.get(name)) in unconfirmed and not any(other in one for one in log.definition.named):
            yield (
                f"the private column `{name}` is gone, and `{other}` is in its place. If it was renamed, add "
                f"`renamed: {{{name}: {other}}}`. If `{other}` may be stored, declare it in `columns`"
            )
        elif (other := f"bi_{name}") in unconfirmed:
            yield f"`{other}` is DMS's before-image of the private column `{name}`. Add it to `exclude_columns`"
        elif not any(name in one for one in named) and (other := _meant_by(name, unconfirmed)):
            yield (
                f"`{name}` is to be kept private, but the column is called `{other}`. Correct the name. "
                f"If `{other}` may be stored, declare it in `columns`"
            )


def _meant_by(name: str, columns: list[str]) -> str | None:
    """Return the column that a name which matches none may stand for, as `email` may for `email_address`."""
    longer = (column for column in columns if f"_{name}_" in f"_{column}_")
    return misspelling_of(name, columns) or next(longer, None)
