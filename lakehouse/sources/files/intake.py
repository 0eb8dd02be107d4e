"""Read landed files for the raw log.

One that is read a second time may add to what was taken from it, but must still say what the log says.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import pyarrow as pa

from lakehouse.formats.file_names import TIMED_NAME, base_name, delivery_of, is_full_load
from lakehouse.formats.read_tasks import Bundle, FileInput, Reader, RecordBatches, bundled
from lakehouse.formats.shape import Shape
from lakehouse.iceberg import casts, sql, tasks
from lakehouse.iceberg.spark.connect import materialize
from lakehouse.model import Entry
from lakehouse.replicate.ingest import reading
from lakehouse.replicate.ingest.reading import Changes, Work
from lakehouse.replicate.ingest.staging import Stage
from lakehouse.replicate.logs import Log
from lakehouse.replicate.schema.shapes import shape_of, types_read
from lakehouse.replicate.state.ledgers import Ledger
from lakehouse.sources.files import taken_files
from lakehouse.sources.files.listing import LandedFile, Landing

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

BYTES_PER_TASK, BYTES_PER_LOCAL_TASK = 32 * 2**20, 512 * 2**20
"""A cluster may have any number of cores. Here, a task beyond one for each core only costs its start."""
PLACE = ["_cdc_file", "_cdc_line"]
UNTIMED = (
    "the other change files are ordered by the times in their names, and its name has none. Start its name with the "
    "time at which it applies, as in 20240612-103000000-fix.csv. If it is a full export, name it in `source.full_loads`"
)


def read_files(
    log: Log,
    landing: Landing,
    files: Sequence[LandedFile],
    trusted: Collection[str] = (),
    ledger: Ledger | None = None,
    stage: Stage | None = None,
    shape: Shape | None = None,
    more: Sequence[Work] = (),
) -> Changes:
    """Read the files, and do any `more` work, as `reading.read` does. Give a `ledger` if they are to be logged."""
    shape, source, shared = shape or shape_of(log), log.table.source, landing.shared
    # A moved file goes by its first path, but its keys lie beside it.
    listed = {file.url: file for file in landing.listed} if log.can.has_key_files and files else {}
    own, of_all = list[FileInput](), list[FileInput]()
    for file in (file for file in files if file.size):
        delivery = delivery_of(file.path, source.format)
        delivery = ledger.with_lateness(delivery) if ledger else delivery
        if shared and shared.can_read(file, shape.settings):
            of_all.append(FileInput(file, delivery=delivery))
        else:
            keys = landing.key_file(listed.get(file.url, file))
            own.append(FileInput(file, is_full_load(file.path, source.full_loads), keys, delivery))

    work, sample, bundles = list(more), None, bundled(own, shape)
    sizes = [sum(one.file.size for one in bundle) for bundle in bundles]
    if tasks.is_small(sizes):
        work.append(Work(partial(_each_bundle, bundles)))
    else:
        task_bytes = BYTES_PER_LOCAL_TASK if log.lake.config.spark_is_local else BYTES_PER_TASK
        groups = tasks.grouped(bundles, sizes, task_bytes)
        work.append(Work(partial(Reader.files, groups=groups), log.lake.spark.range(0, len(groups), 1, len(groups))))
        sample = Work(partial(_first_batches, list(dict.fromkeys([own[0], own[-1]]))))
    if shared and of_all:  # they were split here, once for all tables
        work.append(Work(lambda reader, _: shared.changes(sorted(of_all), reader)))
    changes = reading.read(log, work, trusted, stage, shape, sample)
    return replace(changes, digests={**changes.digests, **{file.path: "" for file in files if not file.size}})


def _each_bundle(bundles: Sequence[Bundle], reader: Reader, _: Iterable[pa.RecordBatch]) -> RecordBatches:
    for bundle in bundles:
        yield from reader.bundle(bundle)


def _first_batches(files: Sequence[FileInput], reader: Reader, _: Iterable[pa.RecordBatch]) -> RecordBatches:
    for file in files:
        yield from reader.file(file, max_batches=1)


def entries_for(files: Sequence[LandedFile], changes: Changes) -> list[Entry]:
    """Return an entry for each of the files that was there to be read."""
    return [
        Entry(f.path, f.stamp, changes.digests[f.path], held_because=changes.held.get(f.path), modified=f.modified)
        for f in files
        if f.path in changes.digests
    ]


def untimed(log: Log, ledger: Ledger, landing: Landing, files: Sequence[LandedFile]) -> dict[str, Entry]:
    """Return the entry that holds each new file that seems to follow DMS's files, and would come before them all."""
    if log.can.has_log_positions or log.rules.sequence_by:
        return {}
    changes = (file.path for file in files if file.size and not is_full_load(file.path, log.table.source.full_loads))
    paths = {path for path in changes if not TIMED_NAME.search(path)}
    if not paths:
        return {}
    landed = (base_name(file.path) for file in landing.files if TIMED_NAME.search(file.path))
    first = min(filter(None, [taken_files.first_timed_name(ledger), *landed]), default=None)
    new = paths - taken_files.landed_among(ledger, paths)
    held = (file for file in files if file.path in new and first and base_name(file.path) > first)
    return {file.path: Entry(file.path, file.stamp, "", held_because=UNTIMED, modified=file.modified) for file in held}


def only_new_rows(log: Log, ledger: Ledger, changes: Changes) -> Changes:
    """Return the changes without the lines that the log has, and holding each file that now says otherwise."""
    again = ledger.taken_among([report.path for report in changes.reports])
    if edited := [path for path, earlier in again.items() if all(e.digest != changes.digests[path] for e in earlier)]:
        changes = changes.holding(_differences(log, ledger, changes, edited))
    if not again or changes.rows is None:
        return changes
    rows = changes.rows.join(_logged(log, ledger, again).select(*PLACE), PLACE, "anti")
    if log.table.upkeep.raw_log_days and (unedited := again.keys() - set(edited)):
        rows = _only_quarantined(log, rows, unedited)
    return replace(changes, rows=rows)


def mended(log: Log, ledger: Ledger, landing: Landing, files: Sequence[LandedFile]) -> set[str]:
    """Return those of these changed files that still have the rows that were taken, and differ only in bad lines."""
    changes = read_files(log, landing, files, trusted={file.path for file in files})
    if changes.shape.types != shape_of(log).types:
        return set()
    changes = only_new_rows(log, ledger, changes)
    paths = {report.path for report in changes.reports}
    if changes.rows is None:
        return paths
    added = changes.rows.join(_quarantined(log), PLACE, "anti").select("_cdc_file").distinct()
    return paths - {row[0] for row in added.collect()}


def _quarantined(log: Log) -> DataFrame:
    lines = "explode(sequence(line, line + coalesce(regexp_count(raw, '\\n'), 0)))"  # a bad record may span several
    return log.lake.read(log.table.quarantine).selectExpr("file AS _cdc_file", f"{lines} AS _cdc_line")


def _only_quarantined(log: Log, rows: DataFrame, files: Collection[str]) -> DataFrame:
    """Keep of these files only the lines in quarantine. Any other that the log lacks was dropped by retention."""
    of_files = f"_cdc_file IN ({sql.texts(files)})"
    # Checkpointed, because quarantine is written before the log is.
    kept = rows.where(of_files).join(materialize(_quarantined(log)), PLACE, "semi")
    return rows.where(f"NOT {of_files}").unionByName(kept)


def _logged(log: Log, ledger: Ledger, files: Collection[str]) -> DataFrame:
    of_files = f"_cdc_generation = {ledger.generation} AND _cdc_file IN ({sql.texts(files)})"
    return log.rows().where(f"{of_files} AND NOT _cdc_snapshot <=> 'start'")


def _differences(log: Log, ledger: Ledger, changes: Changes, edited: list[str]) -> dict[str, str]:
    """Return the reason to hold each file in which a logged line has changed."""
    logged, read = _logged(log, ledger, edited), changes.rows
    types = {name: kind for name, kind in types_read(log, changes.shape).items() if name in log.columns}
    nulled = log.definition.privacy.nulled
    # An erase or a filter may have taken values out of a change, so those compare by key.
    values = [name for name in types if name not in (*log.key, *nulled) and name in named(changes, types)]

    def compared(columns: list[str], old_types: bool) -> list[str]:
        held_as = {
            c: casts.converted(sql.name(c), log.columns[c], types[c]) if old_types else sql.name(c) for c in columns
        }
        return [
            *PLACE,
            "_cdc_position",
            *(f"{casts.comparable(v, types[c])} AS {sql.name(c)}" for c, v in held_as.items()),
        ]

    if read is None:
        differing = logged.select(*PLACE)
    else:
        read = read.where("_cdc_fault IS NULL")
        if log.can.extends_files:  # such a file may also end earlier, and the next one then has the rest
            ends = read.groupBy("_cdc_file").agg(sql.column(read, "max(_cdc_line) AS _cdc_end"))
            logged = logged.join(ends, "_cdc_file").where("_cdc_line <= _cdc_end")
        whole = [*log.key, *values]
        is_delete = "false" if log.definition.privacy.where else "_cdc_op = 'D' AND _cdc_blanked IS NULL"
        is_whole = f"(_cdc_op IN ('I', 'U') OR {is_delete}) AND _cdc_columns IS NULL"
        upserts = logged.where(is_whole).selectExpr("_cdc_op", *compared(whole, True))
        others = logged.where(f"NOT ({is_whole})").selectExpr(*compared(log.key, True))
        differing = upserts.exceptAll(read.selectExpr("_cdc_op", *compared(whole, False))).select(*PLACE)
        differing = differing.union(others.exceptAll(read.selectExpr(*compared(log.key, False))).select(*PLACE))
    cure = "Restore it (blank a bad line instead of removing it), or run `lakehouse reload`"
    if log.can.extends_files:
        cure += ". If the topic was made again, remove the old topic's files first"
    first_lines = differing.groupBy("_cdc_file").min("_cdc_line").collect()
    return {path: f"line {line} differs from what was taken. {cure}" for path, line in first_lines}


def named(changes: Changes, columns: Collection[str]) -> Collection[str]:
    """Return the columns that the files name, or all where a file names none."""
    of_files = [set(report.columns) for report in changes.reports]
    return set().union(*of_files) if of_files and all(of_files) else columns
