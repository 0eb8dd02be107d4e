"""The edits that are refused, because values would be lost or would stay where they must not. Nothing is changed."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pyarrow as pa

from lakehouse.columns.column_types import spell, stored, widens
from lakehouse.columns.log_columns import FILE_AND_LINE, IS_SHUT
from lakehouse.config import Table
from lakehouse.errors import ConfigError
from lakehouse.formats.capabilities import LIVE
from lakehouse.iceberg import casts, ddl, sql
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.model import Definition
from lakehouse.model.definition import Privacy
from lakehouse.replicate.logs import Log

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

SHOWN_ROWS = 5


def check_existing_tables(
    lake: Lake, table: Table, log: Log | None, merged: StoredTable | None, definition: Definition
) -> None:
    """Refuse tables that only have our names, what is left of a dropped raw log, and an adoption that loses values."""
    ddl.check_role(merged, "table")
    if log and log.definition.found_at and log.definition.found_at.format == LIVE != table.source.format:
        raise ConfigError(
            f"{table.name} was taken from its database's `url`, and nothing says where files would go on from that. "
            "Remove `path`, or give the files a database of another name."
        )
    if log is None:
        ddl.check_role(lake.find(table.raw_log), "raw_log")
        ddl.check_role(lake.find(table.quarantine), "quarantine")
        others = filter(None, map(lake.find, (table.quarantine, table.history_table)))
        left = [one.name for one in others if one.role and one.total("records")]
        lake.forget(table.raw_log)  # a racing run may have made them all just now
        if left and not lake.find(table.raw_log):
            raise ConfigError(
                f"{table.raw_log} is gone, and a new one would not fit {' and '.join(left)}. Restore it, or drop what "
                "is left too, so that every file is taken again."
            )
    if merged and not merged.role:
        named = table.known_columns | table.log_only_columns
        declared = {name: kind for name, kind in definition.logged_types.items() if name in named}
        for name in ddl.mistyped(merged, declared):
            kind = spell(next(kind for have, kind in merged.columns.items() if have.lower() == name.lower()))
            raise ConfigError(
                f"{table.name}.{name} is stored as {kind}, and changing it to {spell(declared[name])} could lose "
                f"values. Declare it as {kind}, or add a column under a new name."
            )


def check_edits(before: Log, merged: StoredTable | None, definition: Definition, is_reload: bool) -> list[str]:
    """Refuse a definition that the logged rows do not fit. Returns the columns that lose values in a reload."""
    table, types, lost = before.table, definition.logged_types, []
    _check_privacy(before, definition)
    check_erased_keys(before, definition.privacy)
    for name, kind in before.columns.items():
        wanted = types.get(table.renamed.get(name, name), kind)
        if stored(wanted) != stored(kind) and not widens(stored(kind), stored(wanted)):
            try:
                _check_type(before, merged, name, wanted)
            except ConfigError:
                if not is_reload:
                    raise
                lost.append(name)
    is_rekeyed = {table.renamed.get(name, name) for name in before.key} != set(definition.key)
    if is_rekeyed:
        earlier_names = {new: old for old, new in table.renamed.items() if new not in before.columns}
        _check_key(before, [earlier_names.get(name, name) for name in table.key])
    was, now = before.rules, definition.rules
    is_reordered = table.renamed.get(was.sequence_by or "", was.sequence_by) != now.sequence_by
    if not (is_reload or before.can.is_exact) and (
        (is_rekeyed and not table.database.url) or is_reordered or was.full_loads != now.full_loads
    ):
        _check_whole(before, before.last_generation())
    return lost


def _check_type(log: Log, table: StoredTable | None, column: str, kind: pa.DataType) -> None:
    """Refuse a type that cannot hold one of the column's values, in the log or in a row that only the table has."""
    stored_as = [name for name in (column, *log.former.get(column, ())) if name in log.stored.columns]
    places = [(log.stored, name, FILE_AND_LINE) for name in stored_as]
    if table and column in table.columns and not log.former.get(column):
        places.append((table, column, sql.text(f"a row of {table.name}")))
    for holder, name, place in places:
        value, old = sql.name(name), holder.columns[name]
        losing = log.lake.read(holder.name).where(casts.is_lost(value, old, kind))
        if rows := _named(losing, place):
            raise ConfigError(
                f"{log.table.name}.{column} was {spell(log.columns[column])}, and changing it to {spell(kind)} would "
                f"lose values, such as in {rows}. Choose a type that holds them. If the files do have values of that "
                f"type, run `lakehouse reload {log.table.name}` to read them again."
            )


def _check_key(log: Log, key: list[str]) -> None:
    """Refuse a key that some logged change lacks, or that would fold rows of one full load together."""
    name, listed = log.table.name, ", ".join(key)
    latest = f"(SELECT max(_cdc_generation) FROM {log.lake.id(log.stored.name)})"
    counts = "false" if log.table.database.url else f"_cdc_op NOT IN ('T', 'B') AND _cdc_generation = {latest}"
    rows = log.rows().where(f"{counts} OR {IS_SHUT}")  # with a `url`, the source is read again under a new key
    lacks = sql.any_of(f"{sql.name(column)} IS NULL" if column in log.columns else "true" for column in key)
    if found := _named(rows.where(f"{lacks if key else IS_SHUT} AND _cdc_blanked IS NULL"), FILE_AND_LINE):
        raise ConfigError(
            f"{name}: the key cannot become ({listed}), because changes would be lost that have no value for it, such "
            f"as {found}. Choose another key. If those keys were erased, run `lakehouse erase --undo` for them first."
        )
    if key and log.key and set(key) <= set(log.columns):
        loaded = rows.where("_cdc_op = 'I' AND (_cdc_load OR _cdc_snapshot IN ('first', 'true', 'last'))")
        folded = loaded.groupBy("_cdc_position", *map(sql.name, key)).agg(
            sql.column(rows, f"count(DISTINCT {sql.names(log.key)}) AS _cdc_rows"),
            sql.column(rows, f"max({FILE_AND_LINE}) AS _cdc_place"),
        )
        if found := _named(folded.where("_cdc_rows > 1"), "_cdc_place"):
            raise ConfigError(
                f"{name}: the key cannot become ({listed}), because rows of the full load that share it would be "
                f"lost, such as {found}. Choose a key that is unique."
            )


def _check_whole(log: Log, generation: int) -> None:
    """Refuse another key or order for a log from which retention has dropped what lost under the old one."""
    if log.stored.state.pruned_generation == generation:
        raise ConfigError(
            f"{log.table.name}: retention has dropped changes that could win under the new key or order, so the raw "
            f"log cannot give the table. Run `lakehouse reload {log.table.name}` to read the files again."
        )


def _check_privacy(log: Log, after: Definition) -> None:
    """Refuse to go on while the log holds values that the configuration now calls private."""
    new = newly_private(log, after.privacy)
    if new != Privacy():
        columns = [*new.exclude_columns, *new.mask]
        what = f"`{columns[0]}`" if columns else "rows that `where` leaves out"
        raise ConfigError(
            f"{log.table.name}: what is stored still holds {what}. Run `lakehouse scrub {log.table.name}` to remove it."
        )


def check_erased_keys(log: Log, now: Privacy) -> None:
    """Refuse to hash a key in another way while rows are erased, since they are known only by their old hashes."""
    was = log.definition.privacy
    hashed = was.hashed & set(log.key)
    is_rehashed = bool(hashed - now.hashed or (hashed and was.key_digest != now.key_digest))
    if is_rehashed and log.stored.state.erased and not log.rows().where(IS_SHUT).isEmpty():
        raise ConfigError(
            f"{log.table.name}: its erased rows are known by the hash of `{min(hashed)}`, and under these settings "
            "they would return. With the earlier settings, run `lakehouse erase --undo` for them. Then lift the "
            "setting, reload, and erase them again."
        )


def check_still_private(log: Log, now: Privacy) -> None:
    """Refuse settings that would store what the table keeps out, as those of an older process or checkout would."""
    if lifted := no_longer_private(log, now):
        name = log.table.name
        raise ConfigError(
            f"{name} is stored with {', '.join(lifted)}, which these settings lack, so nothing was written. If they "
            f"are out of date, start again with the current ones. If you mean it, run `lakehouse scrub {name} --lift`."
        )


def no_longer_private(log: Log, now: Privacy) -> list[str]:
    """Return each of the table's stored privacy settings that `now` drops or weakens, as a message names it."""
    was, renamed = log.definition.privacy, log.table.renamed
    if not log.stored.current:  # nothing was ever stored under them
        return []
    kept_out = {name: f"`mask: {{{name}: {how}}}`" for name, how in was.mask.items()}
    kept_out |= {name: f"`exclude_columns: [{name}]`" for name in was.exclude_columns}
    lifted = [text for n, text in kept_out.items() if not now.keeps_private(renamed.get(n, n), n in was.hashed)]
    if was.where and not now.where:
        lifted.append("a `where`")
    if now.has_other_key(was):
        lifted.append("another `mask_key`")
    return lifted


def newly_private(log: Log, now: Privacy) -> Privacy:
    """Return those of the settings that have yet to be applied to what is stored."""
    was, renamed = log.definition.privacy, log.table.renamed
    logged = {renamed.get(name, name) for name in log.columns}
    masked = {renamed.get(name, name): how for name, how in was.mask.items()}
    return Privacy(
        exclude_columns=[name for name in now.exclude_columns if name in logged],
        mask={name: how for name, how in now.mask.items() if name in logged and masked.get(name) != how},
        where=now.where if now.where != was.where else None,
    )


def _named(rows: DataFrame, description: str) -> str:
    return "; ".join(dict.fromkeys(row[0] for row in rows.selectExpr(description).take(SHOWN_ROWS)))
