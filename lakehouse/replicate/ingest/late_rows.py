"""Find changes that arrive after an erase and point at one of its rows, as a late order does, or give one another key.

Their own keys were unknown to the erase, so they are stored. A check fails until they are erased too.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from lakehouse.columns.column_types import spark_sql
from lakehouse.columns.log_columns import FILE_AND_LINE, IS_SHUT
from lakehouse.iceberg import sql
from lakehouse.iceberg.retry import remember
from lakehouse.iceberg.spark.connect import materialize
from lakehouse.model import Batches, Reason, TableState
from lakehouse.model.records import ErasedParent
from lakehouse.replicate.ingest import blanking
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order import ordering

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

CHECK = "purge_finished"
TOKEN_CHARACTERS = 8
IS_SHUT_MARKER = f"{blanking.IS_MARKER} AND {IS_SHUT}"
IS_ERASED = "(_cdc_erased_op IS NOT NULL OR _cdc_columns IS NOT NULL)"
MOVED = (
    "An erased row seems to have another key, under which its values are stored. Run that erase again. If this check "
    "still fails, erase the other key too, or run `lakehouse dismiss` if it is someone else's. It is in "
)


def watch(log: Log, columns: list[str], parent: Log, parent_columns: list[str], token: str) -> None:
    """Record that the erase with this token follows a foreign key from the log's table to the parent's key."""
    link = ErasedParent(raw_log=parent.stored.name, columns=columns, parent_columns=parent_columns)
    known = log.lake.table(log.stored.name).state.erased_parents
    same = [one for one in known if one.model_copy(update={"tokens": []}) == link]
    link.tokens = sorted({token[:TOKEN_CHARACTERS]}.union(*(one.tokens for one in same)))
    remember(log.lake, log.stored.name, TableState(erased_parents=[*(one for one in known if one not in same), link]))


def notice(log: Log, batch: int) -> None:
    """Look at a batch that has just been logged."""
    if text := _missed(log, batch):
        log.set_reasons({f"late_rows:{batch}": _reason(batch, text)})


def look_again(log: Log) -> None:
    """Forget the late rows that have been erased since, or whose parent was let in again."""
    batches = {name: reason.since for name, reason in log.reasons.items() if reason.check == CHECK}
    log.set_reasons({name: _reason(batch, _missed(log, batch)) for name, batch in batches.items()})


def _reason(batch: int, text: str | None) -> Reason | None:
    return Reason(text=text, check=CHECK, since=batch) if text else None


def needs_confirmation(text: str) -> bool:
    """Whether only the user can tell that a change is the person's, since the values to compare it with are gone."""
    return text.startswith(MOVED)


def last_pointers(log: Log, keys: DataFrame, pointer: list[str]) -> DataFrame:
    """Return, for each of the keys, its last change in which the foreign key was not null."""
    points = sql.all_of(f"{sql.name(column)} IS NOT NULL" for column in pointer)
    # A delete may be filled with zeros, so it counts only where nothing else does.
    order = f"OVER ({ordering.by_key(log, backwards=True).replace('ORDER BY', f'ORDER BY {ordering.IS_DELETE},')})"
    changes = ordering.sequenced(log, log.rows().where("_cdc_op != 'B'"), keys).where(points)
    return changes.selectExpr("*", f"row_number() {order} AS _cdc_nth").where("_cdc_nth = 1")


def _missed(log: Log, batch: int) -> str | None:
    if place := _first_pointer(log, batch):
        return (
            f"Rows have arrived since an erase that point at an erased row, such as {place}. "
            "Run that erase again, with `--cascade`. If the person has returned, add `--undo`."
        )
    if not (log.stored.state.erased and log.key and (log.rules.previous_key or log.can.splits_moves)):
        return None
    moves = _moves_by_before_image(log, batch) if log.rules.previous_key else _moves_by_position(log, batch)
    return next((f"{MOVED}{row[0]}." for row in moves.selectExpr(FILE_AND_LINE).take(1)), None)


def _moves_by_before_image(log: Log, batch: int) -> DataFrame:
    """Return the batch's changes that lead from an erased key to a stored one, or the other way."""
    changes = ordering.per_key(log, log.rows(Batches.between(batch, batch)))
    old_keys = changes.where("_cdc_move IS NOT NULL AND _cdc_op = 'D'")
    away = old_keys.where(f"NOT {IS_ERASED}").join(log.rows().where(IS_SHUT_MARKER), log.key, "semi")
    if (into := old_keys.where(IS_ERASED)).isEmpty():
        return away
    stored = log.rows().where("_cdc_op IN ('I', 'U')")
    return away.unionByName(into.join(stored, log.key, "semi").join(log.rows().where(IS_ERASED), log.key, "anti"))


def _moves_by_position(log: Log, batch: int) -> DataFrame:
    """Return each stored delete or insert that the batch has brought together with an erased insert or delete."""
    halves = log.rows().where(f"{ordering.MAY_BE_HALF} AND NOT _cdc_blanked <=> false")
    halves = halves.selectExpr("*", f"{ordering.LOGGED_OP} = 'D' AS _cdc_is_old", f"{IS_ERASED} AS _cdc_is_erased")
    new = halves.where(f"_cdc_batch = {batch}").select("_cdc_position")
    positions = materialize(halves.where(IS_ERASED).select("_cdc_position").join(new, "_cdc_position", "semi"))
    if positions.isEmpty():
        return halves.limit(0)
    # A change that is delivered again brings nothing together.
    same = f"PARTITION BY _cdc_position, _cdc_is_old, _cdc_is_erased, {sql.names(log.key)}"
    halves = halves.join(positions.hint("broadcast"), "_cdc_position", "semi")
    halves = halves.selectExpr("*", f"min(_cdc_batch) OVER ({same}) = {batch} AS _cdc_is_new")
    erased = halves.where("_cdc_is_erased").selectExpr(
        "_cdc_position", "NOT _cdc_is_old AS _cdc_is_old", "_cdc_is_new AS _cdc_meets_new"
    )
    met = halves.where("NOT _cdc_is_erased").join(erased.distinct(), ["_cdc_position", "_cdc_is_old"])
    return met.where("_cdc_is_new OR _cdc_meets_new")


def _first_pointer(log: Log, batch: int) -> str | None:
    """Return the place of a change in the batch that points at an erased row, and has not been blanked."""
    for link in log.stored.state.erased_parents:
        parent = log.lake.find(link.raw_log, "raw_log")
        if not (parent and parent.state.definition):
            continue
        pointer = [log.definition.renamed.get(name, name) for name in link.columns]
        key = [parent.state.definition.renamed.get(name, name) for name in link.parent_columns]
        if not (set(pointer) <= set(log.columns) and set(key) <= set(parent.columns)):
            continue
        is_of_a_cascade = f"left(_cdc_digest, {TOKEN_CHARACTERS}) IN ({sql.texts(link.tokens)})"
        as_pointer = (
            f"try_cast({sql.name(theirs)} AS {spark_sql(log.columns[ours])}) AS {sql.name(ours)}"
            for theirs, ours in zip(key, pointer, strict=True)
        )
        erased = log.lake.read(parent.name).where(f"{IS_SHUT_MARKER} AND {is_of_a_cascade}").selectExpr(*as_pointer)
        changes = log.rows(Batches.between(batch, batch)).where("_cdc_op IN ('I', 'U', 'D') AND _cdc_columns IS NULL")
        found = changes.join(erased.hint("broadcast"), pointer, "semi")
        if log.key and not found.isEmpty():  # an erase leaves a row that has passed to someone else
            theirs = last_pointers(log, found.selectExpr(*map(sql.name, log.key)).distinct(), pointer)
            found = found.join(theirs.join(erased, pointer, "semi"), log.key, "semi")
        for row in found.select("_cdc_file", "_cdc_line").take(1):
            return f"{row[0]}, line {row[1]}"
    return None
