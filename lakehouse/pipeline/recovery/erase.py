"""Physically remove one key's values from everything that the warehouse holds about a table."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lakehouse.config import Table
from lakehouse.errors import ConfigError
from lakehouse.iceberg import sql, writes
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import remember, retrying
from lakehouse.pipeline.derived import history
from lakehouse.pipeline.intake import blanking, quarantine, raw_log
from lakehouse.pipeline.intake import ledger as ledgers
from lakehouse.pipeline.merging import progress
from lakehouse.pipeline.order import keys, ordering
from lakehouse.pipeline.recovery import purging
from lakehouse.pipeline.recovery.purging import Losses
from lakehouse.pipeline.results import TableResult
from lakehouse.pipeline.schema import log as logs
from lakehouse.pipeline.schema import migration
from lakehouse.pipeline.schema.log import Log
from lakehouse.pipeline.schema.shapes import masks_of
from lakehouse.sources.listing import Landing
from lakehouse.state import Commit, TableState

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

PLACE = [*ordering.PLACE, "_cdc_op"]


@dataclass(frozen=True)
class Erasure:
    """What an erase would do, to be shown before it is done."""

    table: Table
    key: Sequence[str]
    changes: int
    earlier_changes: int
    """Those that the row had under other keys."""
    quarantined: int
    is_known: bool
    """Whether anything at all is stored under this key."""
    losses: Losses
    landing_files: list[str]
    """Those that still hold the values. They are the user's to clean."""
    unread_files: list[str]
    """These are held or waiting, so they may hold the values too."""


def plan(lake: Lake, table: Table, landing: Landing, key: Sequence[str]) -> Erasure:
    log = _with_synced_key(lake, table)
    literals = keys.literals(log, key)
    own = log.rows().where(keys.matches(log, literals)).groupBy("_cdc_file").count().collect()
    earlier = _under_earlier_keys(log, literals).groupBy("_cdc_file").count().collect()
    bad = lake.read(table.quarantine).where(_is_quarantined(key, literals)).groupBy("file").count().collect()
    in_table = lake.find(table.name, "table") and not lake.read(table.name).where(keys.matches(log, literals)).isEmpty()
    ledger, holding = ledgers.recover(lake, table), {path for path, _ in [*own, *earlier, *bad]}
    return Erasure(
        table,
        key,
        sum(count for _, count in own),
        sum(count for _, count in earlier),
        sum(count for _, count in bad),
        bool(own or bad or in_table or _command(log, key) in log.stored.state.purging),
        purging.losses(lake, table),
        sorted(file.url for file in landing.files if file.path in holding),
        sorted([*ledger.held(landing.files), *(file.path for file in ledger.pending(landing.files))]),
    )


def erase(lake: Lake, table: Table, key: Sequence[str]) -> TableResult:
    """Erase the key. Every step can be repeated, so an erase that was interrupted is finished by running it again."""
    _with_synced_key(lake, table)
    log = migration.migrate(lake, table)
    literals = keys.literals(log, key)
    command = _command(log, key)
    purging.begin(lake, table, command)
    remember(lake, table.raw_log, TableState(erased=True))

    def mark() -> None:
        row, entry = raw_log.marker(log, "E", literals)
        raw_log.commit(logs.load(lake, table), ledgers.repair(lake, table), row, [entry])

    retrying(lake, table.raw_log, mark)
    earlier = _under_earlier_keys(log, literals).localCheckpoint()
    every_key = keys.as_rows(log, literals).union(earlier.selectExpr(*map(sql.name, log.key))).distinct()
    _blank(log, earlier.select(*PLACE), "D", blanking.value_columns(log, keeps_order=True), is_blanked="true")
    own = log.rows().where(keys.matches(log, literals)).select(*PLACE)
    _blank(log, own, "E", [*blanking.value_columns(log), "_cdc_committed_at"])

    log = logs.load(lake, table)
    gone = _gone_for_good(log, every_key)
    texts = gone.selectExpr(f"{quarantine.key_text([sql.name(column) for column in log.key])} AS key").collect()
    is_theirs = f"{_is_quarantined(key, literals)} OR key IN ({sql.texts([None, *(row.key for row in texts)])})"
    retrying(
        lake, table.quarantine, lambda: lake.spark.sql(f"DELETE FROM {lake.id(table.quarantine)} WHERE {is_theirs}")
    )
    if lake.find(table.name, "table"):
        commit = Commit(action="erase")
        retrying(lake, table.name, lambda: writes.replace_keys(lake, lake.table(table.name), gone, None, commit))
        progress.remember(lake, lake.table(table.name))
    history.rewrite_keys(log, every_key)
    wanted = every_key.toArrow().to_pylist()

    def holds_values(rows: Any) -> bool:
        if not set(log.key) <= set(rows.schema.names):
            return "file_path" not in rows.schema.names  # delete files hold no values; of the rest we cannot tell
        return any(row in wanted for row in rows.select(log.key).to_pylist())

    return purging.finish(lake, table, command, holds_values)


def undo(lake: Lake, table: Table, key: Sequence[str]) -> int:
    """Let later changes to an erased key in again, and return how many were logged without their values."""
    log = logs.load(lake, table)
    if "_cdc_blanked" not in log.stored.columns:
        log = migration.migrate(lake, table)
    erased = log.rows().where(f"_cdc_op = 'E' AND {keys.matches(log, keys.literals(log, key))}").select(*PLACE)
    count = erased.count()
    _blank(log, erased.localCheckpoint(), "D", [], is_blanked="false")
    return count


def _with_synced_key(lake: Lake, table: Table) -> Log:
    """Return the log, unless the configuration has another key than it has: the same value would name another row."""
    log = logs.load(lake, table)
    if [table.renamed.get(name, name) for name in log.key] != table.key:
        raise ConfigError(f"The key of {table.name} has been edited. Run `lakehouse sync {table.name}` first.")
    return log


def _command(log: Log, key: Sequence[str]) -> str:
    """Return the command as it is recorded. A masked key is not written out."""
    masks, words = masks_of(log), ["lakehouse", "erase", log.table.name]
    for column, value in zip(log.key, key, strict=True):
        words += ["--key", f"the value whose hash is {masks.hashed(value)}" if column in masks.masked else value]
    return shlex.join(words)


def _blank(log: Log, places: DataFrame, op: str, columns: Sequence[str], is_blanked: str = "NULL") -> None:
    """Give these rows of the log another op, and null in these columns and in those that held their earlier values."""
    stored_as = [name for column in columns for name in (column, *log.former.get(column, ()))]
    blanks = [f"t.{sql.name(name)} = NULL" for name in (*stored_as, "_cdc_unchanged") if name in log.stored.columns]
    blanks.append(f"t._cdc_blanked = {is_blanked}")
    clause = f"WHEN MATCHED THEN UPDATE SET {', '.join([f't._cdc_op = {sql.text(op)}', *blanks])}"
    source, on = places.distinct().localCheckpoint(), [f"t.{column} = s.{column}" for column in PLACE]
    lake, name = log.lake, log.stored.name
    if not source.isEmpty():
        retrying(lake, name, lambda: writes.merge(lake, lake.table(name), source, on, [clause], Commit(action="erase")))


def _under_earlier_keys(log: Log, literals: Sequence[str]) -> DataFrame:
    """Return the row's changes from before each change of its key. An old key may have been another row's too."""
    rows = log.rows()
    changes = ordering.per_key(log, rows, every_move=True)
    own = changes.where(keys.matches(log, literals))
    found, moves, seen = changes.limit(0), own, set[str]()
    while links := {row[0] for row in moves.where("_cdc_op != 'D'").select("_cdc_move").collect()} - {None, *seen}:
        seen |= links
        is_old_half = f"_cdc_op = 'D' AND _cdc_move IN ({sql.texts(links)})"
        old_keys = changes.where(is_old_half).selectExpr(*map(sql.name, log.key))
        # Going back from the move, the row began after the first delete that is not this one.
        backwards = f"OVER ({ordering.by_key(log, backwards=True)} ROWS UNBOUNDED PRECEDING)"
        versions = ordering.sequenced(log, rows, old_keys, every_move=True).selectExpr(
            "*", f"last(IF({ordering.IS_DELETE}, coalesce({is_old_half}, false), NULL), true) {backwards} AS _cdc_ours"
        )
        moves = versions.where("_cdc_ours").select(*map(sql.name, changes.columns)).localCheckpoint()
        found = found.unionByName(moves)
    return found


def _gone_for_good(log: Log, every_key: DataFrame) -> DataFrame:
    """Return those of the keys that no other row has now."""
    last = ordering.last_of_each_key(log, ordering.sequenced(log, log.rows(), every_key))
    return last.where("_cdc_delete").selectExpr(*map(sql.name, log.key)).localCheckpoint()


def _is_quarantined(key: Sequence[str], literals: Sequence[str]) -> str:
    """Where a bad row's key could not be read, it counts if its text has the key's values as whole fields."""
    fields = [rf"(?:\A|[,;|\t:\"]) *{re.escape(value)} *(?:\z|[,;|\t\"}}])" for value in key]
    mentions = sql.all_of(f"raw RLIKE {sql.text(field)}" for field in fields)
    return f"key <=> {quarantine.key_text(literals)} OR key IS NULL AND {mentions}"
