"""Changes that are logged without their values: those to an erased key, and those that the row filter leaves out."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

from lakehouse.errors import ConfigError
from lakehouse.iceberg import failures, sql
from lakehouse.pipeline.schema.log import Log

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

UNDECIDED = "`where` needs a value that this update left out. Filter by another column, or have the source log it"


def value_columns(log: Log, keeps_order: bool = False) -> list[str]:
    """Return the log's columns that hold a row's values. A before-image is another row's key, and must stay."""
    kept = {*log.key, *log.rules.previous_key, *([log.rules.sequence_by] if keeps_order else [])}
    return [name for name in log.columns if name not in kept]


def erased_keys(log: Log) -> DataFrame:
    """Each erase logs a marker, which sorts as a full load. Statistics tell its file from those of changes."""
    markers = log.rows().where("_cdc_op = 'E' AND _cdc_load = true AND _cdc_line = 1")
    return markers.selectExpr(*map(sql.name, log.key))


def without_erased(log: Log, rows: DataFrame) -> DataFrame:
    if not log.stored.state.erased:
        return rows
    erased = erased_keys(log).selectExpr("*", "true AS _cdc_erased").distinct()
    blanked = dict.fromkeys([*value_columns(log), "_cdc_committed_at", "_cdc_raw", "_cdc_fault"], "NULL")
    joined = rows.join(erased.hint("broadcast"), log.key, "left")
    rows = _changed(joined, "_cdc_erased", blanked | {"_cdc_op": "'E'"}).drop("_cdc_erased")
    # An erased row's earlier key may belong to another row by now, so its changes are known by their places.
    place = ["_cdc_file", "_cdc_line", *log.key]
    earlier = (
        log.rows().where("_cdc_blanked = true").selectExpr(*map(sql.name, place), "true AS _cdc_erased").distinct()
    )
    blanked = dict.fromkeys([*value_columns(log, keeps_order=True), "_cdc_unchanged"], "NULL")
    joined = rows.join(earlier.hint("broadcast"), place, "left")
    return _changed(joined, "_cdc_erased", blanked | {"_cdc_op": "'D'", "_cdc_blanked": "true"}).drop("_cdc_erased")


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
    is_change = "_cdc_fault IS NULL AND _cdc_op NOT IN ('T', 'E')"
    if not log.key:
        return rows.where(f"_cdc_passes OR NOT ({is_change})").drop("_cdc_passes")
    used = [name for name in log.columns if re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", where)]
    needs_unchanged = f"arrays_overlap(from_json(_cdc_unchanged, 'array<string>'), array({sql.texts(['', *used])}))"
    is_undecided = f"{is_change} AND _cdc_op != 'D' AND {needs_unchanged}"
    rows = _changed(rows, is_undecided, {"_cdc_fault": sql.text(UNDECIDED)})
    blanked = dict.fromkeys([*value_columns(log, keeps_order=True), "_cdc_unchanged"], "NULL")
    return _changed(rows, f"{is_change} AND NOT _cdc_passes <=> true", blanked | {"_cdc_op": "'D'"}).drop("_cdc_passes")


def _changed(rows: DataFrame, condition: str, values: Mapping[str, str]) -> DataFrame:
    changed = {name: f"IF({condition}, {value}, {sql.name(name)})" for name, value in values.items()}
    return rows.selectExpr(*(f"{changed.get(name, sql.name(name))} AS {sql.name(name)}" for name in rows.columns))
