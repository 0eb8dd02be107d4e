"""Commit a batch to the raw log, exactly once, with its bad rows in quarantine."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, date, datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from lakehouse import meters
from lakehouse.columns.column_types import spark_sql
from lakehouse.columns.log_columns import FAULT_FIELDS, FILE_FIELDS, LOG_COLUMNS
from lakehouse.config import Table
from lakehouse.config.table import Partition
from lakehouse.errors import ConflictError
from lakehouse.formats.file_names import COMMANDS_PREFIX, SOURCE_PREFIX, delivery_of
from lakehouse.formats.file_report import Moment
from lakehouse.formats.read_tasks import Heading, with_constant_texts
from lakehouse.iceberg import casts, sql, writers
from lakehouse.iceberg.arrow.file_writer import Output, WrittenFile
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.iceberg.writers import ArrowWriter
from lakehouse.model import SNAPSHOT_DUE, Batches, Commit, Entry, Reason
from lakehouse.replicate.ingest import blanking, late_rows, quarantine
from lakehouse.replicate.ingest.reading import Changes
from lakehouse.replicate.ingest.staging import Stage
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order.log_order import IS_SNAPSHOT
from lakehouse.replicate.schema import alter
from lakehouse.replicate.schema.shapes import evidence_in, shape_of, types_read
from lakehouse.replicate.state import ledgers
from lakehouse.replicate.state.ledgers import Ledger
from lakehouse.replicate.state.store import Store
from lakehouse.wording import counted

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


MAX_NAMED_FILES = 100


@dataclass(frozen=True)
class Taken:
    """What went into the raw log and quarantine."""

    files: int = 0
    rows: int = 0
    quarantined: int = 0
    retries: int = 0
    lag_seconds: float = 0
    """How long the oldest of the files had been waiting."""
    adjusted: Counter[str] = field(default_factory=Counter)
    """Values that no Iceberg type holds as they are: `cut`, `infinite` and `zero_date`."""
    paths: list[str] = field(default_factory=list)
    """Those of the files, up to `MAX_NAMED_FILES` of each batch."""
    mends: list[str] = field(default_factory=list)
    """For each time that the table was read from its source again: why, and what differed."""

    def __str__(self) -> str:
        return f"{counted(self.rows, 'row') if self.rows and not self.files else counted(self.files, 'file')} taken"

    def __add__(self, other: Taken) -> Taken:
        both = Taken(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))
        return replace(both, lag_seconds=max(self.lag_seconds, other.lag_seconds))


class Batch(NamedTuple):
    """What a source has read for the raw log's next commit."""

    log: Log
    ledger: Ledger
    """As it was when the source chose what to read. The batch takes the number after its last."""
    changes: Changes
    entries: Sequence[Entry]
    """One for each delivery that the batch deals with, also if it is held or brings no rows."""
    is_reload: bool = False
    """Whether it starts a new generation, and so replaces all before it."""
    waited_seconds: float = 0
    mend: str | None = None
    """See `Taken.mends`."""


def take(lake: Lake, table: Table, read: Callable[[], Iterator[Batch]]) -> Taken:
    """Commit each batch that `read` yields. If another run gets in the way, `read` starts again."""
    total, started = Taken(), list[Iterator[Batch]]()

    def attempt() -> Taken | None:
        batches = started.pop() if started else read()
        batch = next(batches, None)
        taken = None if batch is None else commit(batch)
        started.append(batches)
        return taken

    with meters.measuring(f"{table.name}: reading"):
        while True:
            taken, retries = retrying(lake, table.raw_log, attempt)
            total += Taken(retries=retries)
            if taken is None:
                return total
            total += taken


def stage(log: Log, ledger: Ledger, labels: Collection[str], is_reload: bool = False) -> Stage | None:
    """Return where readers may write these deliveries themselves, or None if their rows must first pass through SQL.

    Rows that were read before may be in the log already, or have been erased from it.
    """
    writer, is_erased = writers.choose(log.lake, log.stored), log.stored.state.erased
    if not isinstance(writer, ArrowWriter) or log.definition.privacy.where or not log.columns:
        return None
    was_read = ledger.entries.of_files(labels).in_batches(Batches.between(1, ledger.last_batch))
    needs_sql = is_erased if is_reload else was_read or ledger.taken_among(labels)
    if needs_sql or log.stored.partitions != [Partition("_cdc_day")]:
        return None
    number = ledger.last_batch + 1
    stamps = _stamps(number, number if is_reload else ledger.generation)
    day = (stamps["_cdc_day"] - date(1970, 1, 1)).days
    erased = (
        {log.key[0]: blanking.erased_keys(log).toArrow().column(0).combine_chunks()} if is_erased and log.key else {}
    )
    place = writer.destination
    return Stage(replace(place, schema=with_constant_texts(place.schema)), stamps, (day,), erased)


def commit(batch: Batch) -> Taken:
    """Write the batch under the next number. If another run used that number first, this is a conflict."""
    log, ledger, changes = batch.log, batch.ledger, batch.changes
    lake, table, number = log.lake, log.table, ledger.last_batch + 1
    generation = number if batch.is_reload else ledger.generation
    deliveries = {report.path: report.delivery for report in changes.reports}
    entries = [entry._replace(generation=generation) for entry in batch.entries]
    entries = [ledgers.with_offsets(e, deliveries[e.file]) if e.file in deliveries else e for e in entries]
    paths = [e.file for e in entries if (e.stamp or e.file in deliveries) and not (e.held_because or e.is_outdated)]
    paths = [path for path in paths if not path.startswith(SOURCE_PREFIX)]
    taken = Taken(files=len(paths), lag_seconds=batch.waited_seconds, paths=paths[:MAX_NAMED_FILES])
    taken = replace(taken, mends=[batch.mend]) if batch.mend else taken
    _store_unlogged(log, ledger, changes)
    if not changes.has_rows:
        ledgers.index(lake, ledger, table, entries)
        return taken

    # All else comes before the log's commit, so that a crash in between repeats work and loses nothing.
    if changes.reports:
        log = alter.apply_files(log, evidence_in(changes.shape, changes.reports, batch.is_reload))
    _store_reasons(log, ledger, changes, generation)
    rows, bad_rows = None, 0
    if changes.rows is not None:
        rows = as_logged(log, changes, changes.rows)
        bad = rows.where(quarantine.IS_BAD)
        bad_rows = bad.count() if changes.bad_rows or log.definition.privacy.where else 0
        if bad_rows:
            quarantine.put(log, bad, number)

    entries = [entry if entry.held_because or entry.is_outdated else entry._replace(batch=number) for entry in entries]
    adjusted = sum((report.adjusted for report in changes.reports), Counter[str]())
    summary = Commit(action="ingest", batch=number, adjusted=adjusted)
    if len(entries) <= ledgers.MAX_ENTRIES_IN_SUMMARY:
        summary.files = entries
    good = changes.staged if changes.staged or rows is None else _stamped(log, rows, _stamps(number, generation))
    snapshot = write_batch(log, ledger, good, summary)
    Store(lake, table.database).note_own(snapshot)
    if not summary.files or len(ledger.unindexed) >= ledgers.MAX_UNINDEXED:
        ledgers.index(lake, ledger, table, ledgers.numbered(entries, snapshot))
    late_rows.notice(log, number)
    return replace(taken, rows=snapshot.count("added-records"), quarantined=bad_rows, adjusted=adjusted)


def write_batch(log: Log, ledger: Ledger, rows: DataFrame | Sequence[WrittenFile], summary: Commit) -> Snapshot:
    """Add the rows, or the files that have them, and so claim the batch's number."""
    if isinstance(rows, Sequence):
        return ArrowWriter(log.lake, ledger.log).commit(Output(rows), summary)
    base = log.lake.reloaded(ledger.log.name)  # the batch may have brought columns
    if base.uuid != ledger.log.uuid or not base.has_rows_of(ledger.log.current_id):
        raise ConflictError(f"{base.name} changed while the batch was read")
    return writers.append(log.lake, base, rows, summary, claim=f"_cdc_batch >= {summary.batch}")


def markers(log: Log, op: str, keys: DataFrame | None = None, token: str = "") -> tuple[Changes, Entry]:
    """Return a row for each key, or just one, that comes from a command. It sorts as a full load, before all others."""
    entry = command_entry()
    heading = Heading(entry.file, token, True, delivery_of(entry.file, log.table.source.format))
    rows = (log.lake.spark.sql("SELECT 0 AS _cdc_unused") if keys is None else keys).selectExpr(
        "*",
        f"{sql.text(op)} AS _cdc_op",
        "row_number() OVER (PARTITION BY 0 ORDER BY 0) AS _cdc_line",
        *delivered(heading),
    )
    return Changes(shape_of(log), rows), entry


def delivered(heading: Heading) -> list[str]:
    """Return SQL for the columns that make rows those of this delivery."""
    constants = dict(zip(FILE_FIELDS, heading.outcome().constants, strict=True))
    return [f"{value} AS {name}" for name, value in _literals(constants).items()]


def command_entry() -> Entry:
    return Entry(f"{COMMANDS_PREFIX}{datetime.now(UTC):%Y%m%d-%H%M%S%f}", "", "")


def _store_reasons(log: Log, ledger: Ledger, changes: Changes, generation: int) -> None:
    if warnings := changes.warnings:
        text = " ".join(f"{warning.rstrip('.')}." for warning in warnings.values())
        log.set_reasons({"values_unknown": Reason(text=text, check="values_known", generation=generation)})
    if log.can.has_log_positions and _may_meet_a_snapshot(log, ledger, changes):
        log.set_reasons({SNAPSHOT_DUE: Reason(text="A snapshot has yet to be judged.", check=None)})


def _may_meet_a_snapshot(log: Log, ledger: Ledger, changes: Changes) -> bool:
    """Whether these have a snapshot's rows, or a late delivery, which may precede a snapshot that was taken."""
    taken = ledger.taken_among([report.path for report in changes.reports])
    new = [report.delivery for report in changes.reports if report.path not in taken]
    if any(report.snapshot_rows for report in changes.reports) or any(delivery.is_late for delivery in new):
        return True
    if not (orders := [delivery.order for delivery in new if delivery.is_late is None]):  # they are of no stream
        return False
    logged = log.files_of(Batches.between(max(1, ledger.generation), ledger.last_batch))
    snapshots = (file.bounds("_cdc_order") for file in logged if file.may_have_values("_cdc_snapshot"))
    return any(not bounds or min(orders) < bounds[1] for bounds in snapshots)


def as_logged(log: Log, changes: Changes, rows: DataFrame) -> DataFrame:
    """Return the rows as the log would store them: in its types, filtered, and without what has been erased."""
    return blanking.without_erased(log, blanking.filtered(log, in_logged_types(log, changes, rows)))


def in_logged_types(log: Log, changes: Changes, rows: DataFrame) -> DataFrame:
    """Return the rows with every column of the log, and no other. A racing run may have added or retyped one."""
    given = types_read(log, changes.shape)
    nulled = log.definition.privacy.nulled
    values = {
        name: casts.converted(sql.name(name), given[name], kind)
        for name, kind in log.columns.items()
        if name in rows.columns and name not in nulled
    }
    values |= {name: name for name in rows.columns if name.startswith("_cdc_")}
    return rows.selectExpr(*casts.selected(values, log.columns | LOG_COLUMNS | FAULT_FIELDS))


def _literals(values: Mapping[str, Any]) -> dict[str, str]:
    return {name: casts.literal(value, LOG_COLUMNS[name]) for name, value in values.items()}


def _stamps(number: int, generation: int) -> dict[str, Any]:
    now = datetime.now(UTC).replace(tzinfo=None)
    return {"_cdc_batch": number, "_cdc_generation": generation, "_cdc_ingested_at": now, "_cdc_day": now.date()}


def _stamped(log: Log, rows: DataFrame, stamps: dict[str, Any]) -> DataFrame:
    values = {name: sql.name(name) for name in rows.columns} | _literals(stamps)
    return rows.where("_cdc_fault IS NULL").selectExpr(
        *(f"{values.get(n, f'CAST(NULL AS {spark_sql(k)})')} AS {sql.name(n)}" for n, k in log.stored.columns.items())
    )


def _store_unlogged(log: Log, ledger: Ledger, changes: Changes) -> None:
    """Put the table out of step if its files tell of changes that they lack, until a snapshot or truncate follows."""
    found = sorted((one for report in changes.reports for one in report.unlogged), key=lambda one: one.at.time or 0)
    snapshots = [report.snapshot_at for report in changes.reports]
    reasons: dict[str, Reason | None] = {
        name: None
        for name, reason in log.reasons.items()
        if reason.unlogged_at is not None and any(at.follows(Moment(reason.unlogged_at)) for at in snapshots)
    }
    if found:
        logged = log.rows().where(f"_cdc_generation = {ledger.generation} AND ({IS_SNAPSHOT} OR _cdc_op = 'T')")
        latest = logged.selectExpr("max(struct(_cdc_committed_at, _cdc_position))").collect()[0][0]
        if latest and latest[0]:
            snapshots.append(Moment((latest[0] - datetime(1970, 1, 1)) // timedelta(microseconds=1), latest[1]))
    for one in found:
        if not any(at.follows(one.at) for at in snapshots):
            reasons[one.reason] = Reason(text=one.text, unlogged_at=one.at.time or 0)
    if reasons:
        log.set_reasons(reasons)
