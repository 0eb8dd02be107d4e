"""Changes that are logged without their values: those to an erased row, and those that the row filter leaves out."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from lakehouse.errors import ConfigError
from lakehouse.iceberg import sql
from lakehouse.iceberg.spark import failures
from lakehouse.replicate.expressions import lists_unchanged
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order.ordering import LOGGED_OP

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

UNDECIDED = "`where` needs a value that this update left out. Filter by another column, or have the source log it"
BLANKED_AND_BAD = "the line is bad. Its text and the reason are left out, because its row has blanked columns"
IS_MARKER = "_cdc_load = true AND _cdc_kind = 'command'"
"""An erase logs a marker for each key, which sorts as a full load. Statistics tell its file from the others."""
KEEPS_OP = {"_cdc_erased_op": LOGGED_OP}
AS_DELETE = KEEPS_OP | {"_cdc_op": "'D'", "_cdc_blanked": "true"}
"""What a change under an erased row's earlier key becomes."""
EMPTIED = {"_cdc_op": "'B'", "_cdc_blanked": "_cdc_op != 'D'", "_cdc_unchanged": "NULL"}
"""What an erased change without a key becomes. It keeps its place in the log, so that no replay takes it again."""


def value_columns(log: Log, keeps_order: bool = False) -> list[str]:
    """Return the log's columns that hold a row's values. A before-image is another row's key, and must stay."""
    kept = {*log.key, *log.rules.previous_key, *([log.rules.sequence_by] if keeps_order else [])}
    return [name for name in log.columns if name not in kept]


def erased_keys(log: Log) -> DataFrame:
    """Return the keys that are erased, or have blanked columns."""
    return _markers(log, "BE").selectExpr(*map(sql.name, log.key))


def without_erased(log: Log, rows: DataFrame) -> DataFrame:
    """Return new changes without the values that an erase has removed from their rows."""
    if not log.stored.state.erased:
        return rows
    rows = _without_keyless(log, rows)
    if not log.key:
        return rows
    erased = _markers(log, "E").selectExpr(*map(sql.name, log.key), "true AS _cdc_erased").distinct()
    blanked = dict.fromkeys([*value_columns(log), "_cdc_committed_at", "_cdc_raw", "_cdc_fault"], "NULL")
    joined = rows.join(erased.hint("broadcast"), log.key, "left")
    rows = _changed(joined, "_cdc_erased", blanked | KEEPS_OP | {"_cdc_op": "'E'"}).drop("_cdc_erased")
    # An erased row's earlier key may belong to another row by now, so its changes are known by their places.
    place, earlier = ["_cdc_file", "_cdc_line", *log.key], log.rows().where("_cdc_blanked = true")
    deleted = earlier.where("_cdc_columns IS NULL").selectExpr(*map(sql.name, place), "true AS _cdc_erased").distinct()
    blanked = dict.fromkeys([*value_columns(log, keeps_order=True), "_cdc_unchanged"], "NULL")
    joined = rows.join(deleted.hint("broadcast"), place, "left")
    rows = _changed(joined, "_cdc_erased", blanked | AS_DELETE).drop("_cdc_erased")
    rows = _without_columns(log, rows, _markers(log, "B"), log.key, {})
    return _without_columns(log, rows, earlier, place, {"_cdc_blanked": "true"})


def _without_keyless(log: Log, rows: DataFrame) -> DataFrame:
    """A change that had no key is known by its file's content, its line, and which half of an update it is."""
    place = ["_cdc_file", "_cdc_digest", "_cdc_line"]
    emptied = log.rows().where("_cdc_op = 'B' AND _cdc_blanked IS NOT NULL")
    emptied = emptied.selectExpr(*place, "_cdc_blanked AS _cdc_adds", "true AS _cdc_erased").distinct()
    rows = rows.selectExpr("*", f"{EMPTIED['_cdc_blanked']} AS _cdc_adds")
    joined = rows.join(emptied.hint("broadcast"), [*place, "_cdc_adds"], "left")
    blanked = dict.fromkeys([*log.columns, "_cdc_raw", "_cdc_fault"], "NULL")
    return _changed(joined, "_cdc_erased", blanked | EMPTIED).drop("_cdc_erased", "_cdc_adds")


def _markers(log: Log, ops: str) -> DataFrame:
    return log.rows().where(f"_cdc_op IN ({sql.texts(ops)}) AND {IS_MARKER}")


def _without_columns(
    log: Log, rows: DataFrame, examples: DataFrame, matched_by: list[str], marks: Mapping[str, str]
) -> DataFrame:
    """In each row that matches one of the log's, null the columns which that one lists as blanked."""
    examples = examples.where("_cdc_columns IS NOT NULL")
    listed = examples.select("_cdc_columns").distinct().collect()
    if not (names := sorted({name for (columns,) in listed for name in json.loads(columns)})):
        return rows
    together = "array_distinct(flatten(collect_list(from_json(_cdc_columns, 'array<string>')))) AS _cdc_names"
    lists = examples.groupBy(*map(sql.name, matched_by)).agg(sql.column(rows, together))
    rows = rows.join(lists.hint("broadcast"), matched_by, "left")
    for name in names:
        column = log.definition.renamed.get(name, name)
        rows = _changed(rows, f"array_contains(_cdc_names, {sql.text(name)})", {column: "NULL"})
    noted = {
        "_cdc_columns": "to_json(_cdc_names)",
        "_cdc_raw": "NULL",
        "_cdc_layout": "NULL",
        "_cdc_fault": f"IF(_cdc_fault IS NULL, NULL, {sql.text(BLANKED_AND_BAD)})",
    }
    is_blanked = "_cdc_names IS NOT NULL AND _cdc_op NOT IN ('E', 'B')"  # a new marker keeps its own list
    return _changed(rows, is_blanked, noted | dict(marks)).drop("_cdc_names")


def filtered(log: Log, rows: DataFrame) -> DataFrame:
    """Turn each change that the filter leaves out into a delete, since its row may have been in the table before."""
    where = log.definition.privacy.where
    if not where:
        return rows
    try:
        rows = rows.selectExpr("*", f"CAST(({where}) AS boolean) AS _cdc_passes")
        rows.schema  # noqa: B018 (Spark Connect analyses on demand)
    except Exception as error:
        raise ConfigError(f"{log.table.name}: correct `where`: {failures.brief(error)}") from error
    is_change = "_cdc_fault IS NULL AND _cdc_op NOT IN ('T', 'E', 'B')"
    if not log.key:
        return rows.where(f"_cdc_passes OR NOT ({is_change})").drop("_cdc_passes")
    used = [name for name in log.columns if re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", where)]
    is_undecided = f"{is_change} AND _cdc_op != 'D' AND {lists_unchanged(['', *used])}"
    rows = _changed(rows, is_undecided, {"_cdc_fault": sql.text(UNDECIDED)})
    blanked = dict.fromkeys([*value_columns(log, keeps_order=True), "_cdc_unchanged"], "NULL")
    return _changed(rows, f"{is_change} AND NOT _cdc_passes <=> true", blanked | {"_cdc_op": "'D'"}).drop("_cdc_passes")


def _changed(rows: DataFrame, condition: str, values: Mapping[str, str]) -> DataFrame:
    changed = {name: f"IF({condition}, {value}, {sql.name(name)})" for name, value in values.items()}
    return rows.selectExpr(*(f"{changed.get(name, sql.name(name))} AS {sql.name(name)}" for name in rows.columns))
