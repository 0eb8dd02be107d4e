"""What an operator does about input that a sync set aside or warns of: approve, discard, replay, reload, dismiss."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from functools import partial

from lakehouse.config import Table
from lakehouse.errors import ConfigError
from lakehouse.formats.capabilities import FORMATS
from lakehouse.formats.file_names import STREAMS_PREFIX, delivery_of, file_order, is_full_load
from lakehouse.formats.kafka_records import Span
from lakehouse.formats.read_tasks import Heading, Reader
from lakehouse.iceberg import sql
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import Snapshot
from lakehouse.model import Batches, Entry, Progress, Reason
from lakehouse.operations import live
from lakehouse.operations.operation import Done, Operation
from lakehouse.pipeline import sync
from lakehouse.pipeline.results import TableResult, added_up
from lakehouse.replicate import logs
from lakehouse.replicate.apply import audit, merge
from lakehouse.replicate.apply.merge import Merged
from lakehouse.replicate.checks.advisories import MISSING_COLUMN, kept_columns, missing_columns
from lakehouse.replicate.ingest import late_rows, quarantine, raw_log
from lakehouse.replicate.ingest.raw_log import Batch, Taken
from lakehouse.replicate.ingest.reading import Work
from lakehouse.replicate.logs import Log
from lakehouse.replicate.schema import alter
from lakehouse.replicate.state import ledgers, table_progress
from lakehouse.replicate.state.ledgers import Ledger
from lakehouse.replicate.state.table_progress import Counts
from lakehouse.sources import debezium_snapshots
from lakehouse.sources.files import backlog, intake, moves, reloads, taken_files
from lakehouse.sources.files.listing import LandedFile, Landing
from lakehouse.sources.lookup import Sources
from lakehouse.wording import counted, some_of

WITH_TEXT = "layout IS NOT NULL AND raw IS NOT NULL"


def waiting_batch(sources: Sources, name: str) -> tuple[Snapshot, list[str]]:
    """Return the batch that failed its audit, and what there is to know of it."""
    planned, failed = audit.plan_of(sources.lake, sources.table(name))
    return failed, [
        f"The batch: {Counts.of(failed)}, from {some_of(audit.files_of(planned))}",
        *(f"Failed: {broken}" for broken in audit.violations(planned, failed)),
        f"Look at it with: lakehouse sql \"SELECT * FROM {name} VERSION AS OF '{audit.BRANCH}'\"",
    ]


def approve(sources: Sources, name: str) -> Operation:
    """Plan to publish the batch that failed its audit."""
    failed, lines = waiting_batch(sources, name)

    def run() -> Done:
        published = audit.approve(sources.lake, sources.table(name), failed)
        merged = {name: Merged(published, Counts.of(published), 0)}
        return Done([f"{name}: the batch was published"], _then_sync(sources, [name], merged=merged))

    return Operation([*lines, "This publishes it."], run)


def discard(sources: Sources, name: str) -> Operation:
    """Plan to pass over the batch that failed its audit."""
    failed, lines = waiting_batch(sources, name)

    def run() -> Done:
        audit.discard(sources.lake, sources.table(name), failed)
        return Done([f"{name}: the batch was discarded"], _then_sync(sources, [name]))

    return Operation([*lines, "This passes over all of it."], run)


def replay(sources: Sources, names: Sequence[str], undone: bool) -> Operation:
    """Plan to take held files and quarantined rows again, and with `undone` what was rolled back or discarded."""
    lake, tables, plan = sources.lake, sources.select(names), []
    for table in tables:
        held = backlog.of(lake, table, sources.landing(table)).held
        bad = stored.total("records") if (stored := lake.find(table.quarantine)) else 0
        if held or bad:
            waiting = f"{counted(len(held), 'held file')} and {counted(bad, 'quarantined row')}"
            plan.append(f"This reads {waiting} of {table.name} again.")
    if undone:
        plan.append(f"This brings back every undone change of {', '.join(table.name for table in tables)}.")

    def run() -> Done:
        taken = {
            table.name: take_again(lake, table, sources.landing(table))
            for table in tables
            if not table.database.is_live
        }
        for table in tables:  # the source still has the rows themselves
            if table.database.url and (stored := lake.find(table.quarantine)) and stored.total("records"):
                live.make_due(lake, table.database.name, [table.name], "its quarantine was replayed")
        merged = {table.name: merge.merge(lake, table, restore_undone=True) for table in tables if undone}
        lines = [
            f"{name}: {counted(one.rows, 'row')} replayed, {one.quarantined} still in quarantine"
            for name, one in taken.items()
        ]
        return Done(lines, _then_sync(sources, names, taken, merged))

    return Operation(plan or ["No file is held, and no row is in quarantine."], run)


def reload(sources: Sources, name: str, latest: bool, force: bool) -> Operation:
    """Plan to rebuild the table from the files now present. With `latest`, from its latest load or snapshot on."""
    lake, table = sources.lake, sources.table(name)
    if table.database.is_live:
        return live.resync(sources, [name], replaces=True)
    landing = sources.landing(table)
    if latest and FORMATS[table.source.format].has_log_positions:

        def follow_the_snapshot() -> Done:
            debezium_snapshots.replace_with_latest(lake, table)
            return Done([], _then_sync(sources, [name]))

        return Operation([f"This deletes every row of {name} that its latest snapshot lacks."], follow_the_snapshot)
    outdated: Collection[LandedFile] = ()
    effects: list[str] = []
    if logs.is_set_up(lake, table):
        taken, present = moves.previewed(ledgers.recover(lake, table), landing)
        if (gone := reloads.leftovers(lake, table, taken, present)) and not force:
            raise ConfigError(
                f"{name} was built from {counted(len(gone), 'file')} now gone, such as {gone[0]}, so those that are "
                "left would give only a part of it. Have the source write a full load again, or pass --force."
            )
        outdated = reloads.outdated_files(table, taken, present.files, latest)
        effects = _side_effects(lake, table, taken, [file.path for file in present.files if file not in outdated])
        if not latest:
            effects += _older_changes(lake, table, taken, present, force)
            if dropped := sorted(set(taken_files.landed(taken).paths()) - {file.path for file in present.files}):
                effects.append(f"It drops the changes of {counted(len(dropped), 'file')} now gone: {some_of(dropped)}.")
    files = counted(len(landing.files) - len(outdated), "file")
    plan = [f"This replaces every row of {name} with those of the {files} in {table.source.path}."]
    if outdated:
        last = max((file.path for file in outdated), key=file_order)
        plan.append(f"It passes over {counted(len(outdated), 'change file')} from before the full load, up to {last}.")

    def run() -> Done:
        return Done([], _then_sync(sources, [name], {name: reloads.reload(lake, table, landing, latest)}))

    return Operation([*plan, *effects], run)


def _older_changes(lake: Lake, table: Table, taken: Ledger, landing: Landing, force: bool) -> list[str]:
    """Say that changes from before a rewritten load will beat it. Raises ConfigError if that is plainly wrong."""
    if not (older := reloads.before_a_new_load(table, taken, landing)):
        return []
    files, log = counted(len(older), "change file"), logs.load(lake, table)
    wrong = ("newer",) if log.key else ("newer", "equal")  # without a key, changes that the load has would count twice
    if not force and not taken.pending(older) and reloads.age_of_load(log, taken, landing) in wrong:
        raise ConfigError(
            f"The full load of {table.name} is newer than {files}, which would be applied on top of it. "
            "Pass --latest to leave those out, or --force to apply them."
        )
    return [f"It applies {files} from before the full load was written again. If that is a new load, pass --latest."]


def _side_effects(lake: Lake, table: Table, ledger: Ledger, paths: Sequence[str]) -> list[str]:
    """Say what a reload of these files brings back, and what it drops that no file can bring."""
    stored, lines = lake.find(table.name, "table"), []
    done = table_progress.of(stored) if stored else Progress()
    undone = Batches.between(max(1, ledger.generation), done.through) - done.live - done.waiting
    if back := sorted(set(ledger.entries.of_files(paths).in_batches(undone).paths())):
        lines.append(
            f"It brings back the changes that were rolled back or discarded, from {some_of(back)}. "
            "To keep them out, first remove those files."
        )
    if len(ledger.taken.not_under(STREAMS_PREFIX)) < len(ledger.taken):
        lines.append("It drops the changes that came from a stream. To take them again, give it a new checkpoint.")
    return lines


def _then_sync(
    sources: Sources,
    names: Sequence[str],
    taken: dict[str, Taken] | None = None,
    merged: dict[str, Merged] | None = None,
) -> list[TableResult]:
    """Sync, and count what the operation itself took and merged as that sync's."""
    taken, merged = taken or {}, merged or {}
    own = [TableResult(name, taken.get(name), merged=merged.get(name)) for name in {*taken, *merged}]
    return added_up(own, sync.sync(sources, names))


def take_again(lake: Lake, table: Table, landing: Landing) -> Taken:
    """Read the table's held files, and those with rows in quarantine, into the raw log at their original positions."""
    log = alter.apply_settings(lake, table)
    landing = moves.as_logged(moves.follow(lake, table, ledgers.repair(lake, table), landing), landing)
    reloads.release_stale(lake, table)
    return raw_log.take(lake, table, partial(_read_again, log, landing))


def _read_again(log: Log, landing: Landing) -> Iterator[Batch]:
    lake, table = log.lake, log.table
    ledger, log = ledgers.repair(lake, table), alter.reloaded(log)
    bad = lake.read(table.quarantine)
    quarantined = bad.selectExpr("file", f"{WITH_TEXT} AS has_text").distinct().collect()
    held, with_bad_rows = ledger.held(landing.files), {row.file for row in quarantined}
    earlier = ledger.taken_among({*held, *with_bad_rows})
    wanted = {*held, *earlier}
    files = landing.settled([file for file in landing.files if file.path in wanted], wait=True)
    untimed = intake.untimed(log, ledger, landing, files)
    files = [file for file in files if file.path not in untimed]
    # Where the file is gone, or there never was one, quarantine has the text.
    absent = wanted - {file.path for file in landing.files}
    gone = {row.file: earlier[row.file] for row in quarantined if row.has_text and row.file in absent}
    headings = {label: _heading(table, entries) for label, entries in gone.items()}
    texts = bad.where(f"file IN ({sql.texts([None, *gone])}) AND {WITH_TEXT}").select("file", "layout", "line", "raw")
    more = [Work(partial(Reader.quarantined, headings=headings), texts)] if gone else []

    changes = intake.only_new_rows(log, ledger, intake.read_files(log, landing, files, earlier, ledger, more=more))
    entries = [*intake.entries_for(files, changes), *untimed.values()]
    entries += [_latest(found) for label, found in gone.items() if label not in changes.held]
    yield Batch(log, ledger, changes, entries)
    # Last, so that a crash leaves a row in both places and never in neither.
    quarantine.release(lake, table, [label for label in changes.digests if label not in changes.held], changes.rows)


def _latest(entries: Sequence[Entry]) -> Entry:
    return max(entries, key=lambda entry: entry.batch)


def _heading(table: Table, entries: Sequence[Entry]) -> Heading:
    """Return what was known of a delivery when it was taken."""
    latest = _latest(entries)
    label, digest = latest.file, latest.digest
    for entry in (entry for entry in entries if entry.last_offset is not None):
        return Span(*(getattr(entry, name) for name in Span._fields)).heading._replace(label=label, digest=digest)
    return Heading(label, digest, is_full_load(label, table.source.full_loads), delivery_of(label, table.source.format))


def dismiss(sources: Sources, name: str) -> Operation:
    """Plan to clear what the table's checks say of its input, once the user knows that all is well."""
    lake, table = sources.lake, sources.table(name)
    log = logs.load(lake, table)
    reasons = {key: reason for key, reason in log.reasons.items() if _can_be_dismissed(reason)}
    missing = kept_columns(log) | missing_columns(log)
    texts = [*(reason.text for reason in reasons.values()), *missing.values()]
    said = [f"{name}: {len(texts)} cleared"]

    def drop_columns() -> None:
        now = logs.load(lake, table)
        dropped = now.definition.dropping(now.definition.unwanted if table.declares_all_columns else missing)
        alter.store_definition(lake, table, dropped.next_version(), replacing=now.stored)

    def run() -> Done:
        if missing:  # first, so that a column is never both kept and no longer reported
            retrying(lake, table.raw_log, drop_columns)
        # An invariant is judged again and again, so its reason stays, to say how much the user has accepted.
        cleared = {
            key: reason.model_copy(update={"is_dismissed": True})
            if reason.check in ("in_step", "equals_source")
            else None
            for key, reason in reasons.items()
        }
        for column, text in missing.items():
            cleared[MISSING_COLUMN + column] = Reason(text=text, check="columns_arrive", is_dismissed=True)
        log.set_reasons(cleared)
        return Done(said)

    return Operation([f"This clears: {text}" for text in texts], run) if texts else Operation(said, None)


def _can_be_dismissed(reason: Reason) -> bool:
    if reason.check == late_rows.CHECK:
        return late_rows.needs_confirmation(reason.text)
    return reason.check is not None and not reason.is_dismissed
