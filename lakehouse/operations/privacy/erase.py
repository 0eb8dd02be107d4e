"""Physically remove a person's values from each raw log, quarantine, table and history that holds them.

Every step can be repeated, so an erase that was interrupted is finished by running it again.
"""

from __future__ import annotations

import json
import shlex
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from lakehouse import meters
from lakehouse.columns.log_columns import FILE_AND_LINE, IS_SHUT, LOG_COLUMNS
from lakehouse.derived import history
from lakehouse.iceberg import ddl, sql, tasks, writers
from lakehouse.iceberg.key_bounds import key_bounds
from lakehouse.iceberg.retry import remember, retrying
from lakehouse.iceberg.spark.connect import materialize
from lakehouse.iceberg.writers import statements
from lakehouse.model import Commit, TableState
from lakehouse.operations.operation import Done, Operation
from lakehouse.operations.privacy import purging, search
from lakehouse.operations.privacy.cascade import Cascade
from lakehouse.operations.privacy.targets import PLACE, Request, Target
from lakehouse.replicate import logs
from lakehouse.replicate.ingest import blanking, late_rows, quarantine, raw_log
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order import ordering, versions
from lakehouse.replicate.schema.shapes import masks_of
from lakehouse.replicate.state import ledgers, table_progress
from lakehouse.sources.lookup import Sources
from lakehouse.wording import counted

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import DataFrame

MAX_KEYS_RECORDED = 20


@meters.measuring("Finding the rows")
def plan(sources: Sources, request: Request) -> Operation:
    """Plan the erase, and name the landed files that it cannot reach."""
    lake, cascade = sources.lake, Cascade(sources, request, "plan")
    targets, steps, files = _with_work(cascade, _command(cascade, request)), [], []
    for target in cascade.targets[::-1]:
        table, landing = target.log.table, sources.landing(target.log.table)
        ledger = ledgers.recover(lake, table)
        unread = sorted([*ledger.held(landing.files), *(file.path for file in ledger.pending(landing.files))])
        if target in targets:
            step, holding = _describe(target)
            steps.append(step)
            urls = sorted(file.url for file in landing.files if file.path in holding)
            files += [f"Still holds the values, and is yours to clean: {url}" for url in urls]
        files += [f"Has not been taken, and may hold the values: {table.name}, {path}" for path in unread]
    if not targets:
        return Operation([f"{request.table}: nothing to erase", *cascade.remarks, *files], None)
    later = "Later changes to these rows will be logged without those values, until `--undo`."
    lost = purging.losses(lake, *(target.log.table for target in targets))
    return Operation(
        [*steps, *cascade.remarks, later, lost, *files, purging.ELSEWHERE], lambda: erase(sources, request)
    )


@meters.measuring("Erasing")
def erase(sources: Sources, request: Request) -> Done:
    """Remove the values and every earlier snapshot, and then search the files for what is left."""
    lake, cascade = sources.lake, Cascade(sources, request, "erase")
    command = _command(cascade, request)
    targets = _with_work(cascade, command)
    tables = [target.log.table for target in targets]
    values = search.telling_values(targets)
    purging.begin(lake, tables, command)
    for link, (child, parent) in cascade.reached_by.items():
        if set(link.parent_columns) == set(parent.key):  # of an erased row, only the key is left to compare
            late_rows.watch(child, list(link.columns), parent, list(link.parent_columns), cascade.token)
    for target in targets:  # all of them first, since a second run finds its rows by these
        _mark(target, cascade.token)
    for target in meters.each_table(targets, "Removing the values"):
        _remove(target)
    followed = purging.purge_all(lake, [(target.log.table, _has_a_key(target)) for target in targets])
    for target in targets:
        search.require_gone(target)
    _look_again(cascade)
    purging.end(lake, tables, command)
    # A cascade's search takes in every table, since a copy is likeliest where no foreign key leads.
    searched = list(cascade.tables.values())
    files, found = search.in_files([*purging.purged_tables(lake, searched), *purging.stores(lake, searched)], values)
    lines = [f"{table.name}: erased" for table in tables[::-1]]
    summary = f"Searched {counted(files, 'file')} for {counted(len(values), 'erased text')}, and found"
    if found:
        lines += [f"{summary} these:", *found, "Erase or blank those too, unless they are someone else's."]
    elif values:
        lines.append(f"{summary} none.")
    return Done(lines, followed, needs_attention=bool(found))


def undo(sources: Sources, request: Request) -> Operation:
    """Plan to let later changes to erased keys in again. Their values stay erased."""

    def run() -> Done:
        cascade = Cascade(sources, request, "undo")
        opened = {target.log.table.name: _unmark(target) for target in cascade.targets[::-1]}
        _look_again(cascade)
        return Done([f"{name}: {counted(count, 'key')} no longer erased" for name, count in opened.items()])

    plan = "Changes to these rows will be taken again. `lakehouse reload` reads those that were ignored."
    returns = "The next mend brings back those that the live source still has, with their values."
    return Operation([plan, *[returns] * bool(sources.table(request.table).database.url)], run)


def _look_again(cascade: Cascade) -> None:
    for target in cascade.targets:
        late_rows.look_again(logs.load(target.log.lake, target.log.table))


def _with_work(cascade: Cascade, command: str) -> list[Target]:
    def has_work(target: Target) -> bool:
        held = (target.changes, target.rows, target.quarantined)
        return command in target.log.stored.state.purging or not all(rows.isEmpty() for rows in held)

    return list(filter(has_work, cascade.targets))


def _describe(target: Target) -> tuple[str, set[str]]:
    """Return what will become of the rows, and the landed files that they came from."""
    log = target.log
    own, earlier, bad = (
        dict(map(tuple, rows.groupBy(column).count().collect()))
        for rows, column in (
            (target.changes, "_cdc_file"),
            (target.earlier_changes, "_cdc_file"),
            (target.quarantined, "file"),
        )
    )
    parts = [counted(target.rows.count(), "row"), counted(sum(own.values()), "logged change")]
    if earlier:
        parts.append(f"{counted(sum(earlier.values()), 'change')} under earlier keys")
    what = f"blanks {', '.join(target.columns)} in" if target.columns else "erases"
    text = f"In {log.table.name}, this {what} {', '.join(parts)} and {counted(sum(bad.values()), 'quarantined row')}."
    if not log.key:
        text += " It has no key, so a new full load would bring them back."
    elif places := sorted(row[0] for row in target.unpaired_deletes.selectExpr(FILE_AND_LINE).collect()):
        text += (
            f" It leaves {counted(len(places), 'delete')} at the position of their inserts, as in {places[0]}. "
            "If that was the same row under an earlier key, erase that key too."
        )
    return text, {*own, *earlier, *bad}


def _command(cascade: Cascade, request: Request) -> str:
    """Return the command as it is recorded. A masked key is not written out."""
    log = cascade.root.log
    masks, words = masks_of(log), ["lakehouse", "erase", log.table.name]
    if len(request.keys) > MAX_KEYS_RECORDED:
        words += ["--keys-from", f"the list of {len(request.keys)} keys, {cascade.token[:8]}"]
    for key in sorted(map(list, request.keys)) if len(request.keys) <= MAX_KEYS_RECORDED else ():
        for column, value in zip(log.key, key, strict=True):
            words += ["--key", f"the value whose hash is {masks.hashed(value)}" if column in masks.masked else value]
    if request.cascade:
        words.append("--cascade")
    for option, values in (("--blank", request.blank), ("--keep", request.keep)):
        words += [word for value in sorted(values) for word in (option, value)]
    return shlex.join(words)


def _has_a_key(target: Target) -> Callable[[Any], bool]:
    """Return a test of whether a stray file's rows may be the person's."""
    key = target.log.key
    wanted = {tuple(row.values()) for row in target.every_key.toArrow().to_pylist()} if key else set()

    def holds_values(rows: Any) -> bool:
        if not key or not set(key) <= set(rows.schema.names):
            return "file_path" not in rows.schema.names  # delete files hold no values; of the rest we cannot tell
        return any(tuple(row.values()) in wanted for row in rows.select(key).to_pylist())

    return holds_values


def _mark(target: Target, token: str) -> None:
    """Log a marker for each key, so that later changes to it are logged without the values."""
    log, lake, table = target.log, target.log.lake, target.log.table
    if log.key and target.keys.isEmpty():
        return
    remember(lake, table.raw_log, TableState(erased=True))
    if not log.key:
        return
    listed = sql.text(json.dumps(target.columns) if target.columns else None)
    keys = target.keys.selectExpr("*", f"{listed} AS _cdc_columns")

    def attempt() -> None:
        rows, entry = raw_log.markers(log, "B" if target.columns else "E", keys, token)
        raw_log.commit(raw_log.Batch(logs.load(lake, table), ledgers.repair(lake, table), rows, [entry]))

    retrying(lake, table.raw_log, attempt)


def _remove(target: Target) -> None:
    if not target.log.key:
        _delete_without_key(target)
    elif target.columns:
        _blank_columns(target)
    else:
        _erase_rows(target)
    if stored := target.log.lake.find(target.log.table.name, "table"):
        table_progress.remember(target.log.lake, stored)


def _unmark(target: Target) -> int:
    """Let later changes to the keys in again, and return how many of the keys had been shut."""
    log = target.log
    if not log.key:
        return 0
    shut = materialize(target.among(log.rows().where(IS_SHUT)))
    as_deletes = {"_cdc_op": "'D'", "_cdc_blanked": "false", "_cdc_erased_op": "NULL"}
    _update(log, shut.where("_cdc_op = 'E'"), lambda _: [], as_deletes)
    _update(log, shut.where("_cdc_op = 'B'"), lambda _: [], {"_cdc_columns": "NULL"})
    return shut.selectExpr(*map(sql.name, log.key)).distinct().count()


def _erase_rows(target: Target) -> None:
    log, lake, table = target.log, target.log.lake, target.log.table
    every_key, whole = target.every_key, {"_cdc_unchanged": "NULL", "_cdc_columns": "NULL"}
    as_deletes = whole | blanking.AS_DELETE
    _update(log, target.earlier_changes, partial(blanking.value_columns, keeps_order=True), as_deletes)
    as_erased = whole | blanking.KEEPS_OP | {"_cdc_op": "'E'", "_cdc_blanked": "NULL", "_cdc_committed_at": "NULL"}
    _update(log, target.changes, blanking.value_columns, as_erased)

    log = logs.load(lake, table)
    # A truncate has no key, and a key change may be logged under another.
    near = "true" if log.rules.previous_key else key_bounds(every_key, {name: log.columns[name] for name in log.key})
    changes = log.rows().where(f"{near} OR _cdc_op = 'T'")
    last = ordering.last_of_each_key(log, ordering.sequenced(log, changes, every_key))
    gone = materialize(last.where("_cdc_delete").selectExpr(*map(sql.name, log.key)))  # no other row has these
    if quarantine.count(lake, table):
        is_theirs = target.is_quarantined(gone) + (f" OR {target.is_mentioned}" if target.is_named else "")
        statements.delete(lake, table.quarantine, is_theirs)
    if not target.is_named:
        quarantine.remove_text(lake, table, target.is_mentioned)
    _delete_from_table(log, gone)
    history.rewrite_keys(log, every_key)


def _blank_columns(target: Target) -> None:
    log, lake, table = target.log, target.log.lake, target.log.table
    every_key, listed = target.every_key, sql.text(json.dumps(target.columns))
    before = "from_json(coalesce(_cdc_columns, '[]'), 'array<string>')"
    noted = {"_cdc_columns": f"to_json(array_union({before}, from_json({listed}, 'array<string>')))"}
    earlier = target.earlier_changes.where("_cdc_blanked IS NULL OR _cdc_columns IS NOT NULL")  # not erased whole
    _update(log, earlier, lambda _: target.columns, noted | {"_cdc_blanked": "true"})
    _update(log, target.changes.where("_cdc_op != 'E'"), lambda _: target.columns, noted)
    quarantine.remove_text(lake, table, f"{target.is_quarantined(every_key)} OR {target.is_mentioned}")
    log = logs.load(lake, table)
    shown = [column for column in target.columns if column in log.table_columns]
    retrying(lake, table.name, lambda: _blank_in_table(log, target.keys, every_key, shown))
    history.rewrite_keys(log, every_key)


def _blank_in_table(log: Log, keys: DataFrame, every_key: DataFrame, columns: Sequence[str]) -> None:
    """Write what the log now gives: null, or the default where a row is older than the column."""
    if not (stored := log.lake.find(log.table.name, "table")):
        return
    logged = versions.table_rows(log, log.rows(table_progress.of(stored).live), every_key)
    # Under an earlier key, the table may have the same row, soft-deleted or not yet moved, or it may have another.
    logged = logged.where("_cdc_columns IS NOT NULL" if not log.rules.soft_delete else "true")
    logged = logged.selectExpr(*map(sql.name, [*log.key, *columns]))
    rows = logged.unionByName(keys.join(logged, log.key, "anti"), allowMissingColumns=True)
    # The rows are written again in any case, since Iceberg leaves a dropped column's values in their files.
    present = rows.join(log.lake.read(stored.name), log.key, "semi")
    writers.upsert(log.lake, stored, present, log.key, Commit(action="erase"))


def _delete_without_key(target: Target) -> None:
    """An insert and its delete go together, so the log still adds up to the table."""
    log = target.log
    _update(log, target.changes, lambda now: list(now.columns), blanking.EMPTIED)
    for values in target.selectors:
        _delete_from_table(log, values)
    quarantine.remove_text(log.lake, log.table, target.is_mentioned)


def _delete_from_table(log: Log, matching: DataFrame) -> None:
    lake, name, commit = log.lake, log.table.name, Commit(action="erase")
    if stored := lake.find(name, "table"):
        keys = matching if ddl.mistyped(stored, log.columns) else _collected(matching)  # only Spark compares two types
        retrying(lake, name, lambda: writers.replace(lake, lake.table(name), None, commit, keys=keys))


def _collected(rows: DataFrame) -> DataFrame | pa.Table:
    """Return a few rows in Arrow, for the quicker writer."""
    found = rows.limit(tasks.FEW_ROWS + 1).toArrow()
    return found if len(found) <= tasks.FEW_ROWS else rows


def _update(log: Log, changes: DataFrame, nulled: Callable[[Log], Sequence[str]], values: Mapping[str, str]) -> None:
    """Give these rows of the log these values, and null in these columns and those that held their earlier values."""
    places = materialize(changes.select(*PLACE).distinct())
    log = logs.load(log.lake, log.table)  # after the rows are chosen: a sync may have added one, with a new column
    stored_as = [name for column in nulled(log) for name in (column, *log.former.get(column, ()))]
    assigned = dict.fromkeys(stored_as, "NULL") | dict(values)

    def attempt() -> None:
        stored = log.lake.table(log.stored.name)
        near = key_bounds(places, {name: LOG_COLUMNS[name] for name in PLACE})
        old = materialize(log.lake.read(stored.name).where(near).join(places, PLACE, "semi"))
        kept = (name for name in stored.columns if assigned.get(name) != "NULL")
        rows = old.selectExpr(*(f"{assigned.get(name, sql.name(name))} AS {sql.name(name)}" for name in kept))
        writers.replace(log.lake, stored, _collected(rows), Commit(action="erase"), _collected(old.select(*PLACE)))

    if not places.isEmpty():
        retrying(log.lake, log.stored.name, attempt)
