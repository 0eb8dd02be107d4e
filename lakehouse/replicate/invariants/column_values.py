"""A NOT NULL column has no null, no value is cut off, and no row is older than a rewrite of its values."""

from __future__ import annotations

import json
from collections.abc import Mapping

import pyarrow as pa

from lakehouse.formats.dms import limits
from lakehouse.iceberg import scan, sql, tasks
from lakehouse.model import Reason
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order import versions
from lakehouse.replicate.order.versions import live_rows
from lakehouse.replicate.plan import Plan
from lakehouse.wording import counted

NULL, CUT, AT_LIMIT = "null.", "cut.", "at_limit."


def to_count(plan: Plan) -> dict[str, Reason]:
    """Return the reasons whose rows must be counted once the plan is carried out."""
    log, found = plan.log, dict[str, Reason]()
    reasons, new = log.reasons, log.limited_to(plan.new)
    for name in _json_columns(log):
        is_suspect = log.definition.columns[name].longest >= limits.LEAST_BYTES and CUT + name not in reasons
        if is_suspect and (count := new.rows().where(_is_cut(name)).count()):
            found[CUT + name] = _reason(CUT + name, count).model_copy(update={"since": plan.goal.through})
    rewritten = {name: reason for name, reason in reasons.items() if reason.through and not reason.is_dismissed}
    if rewritten and new.may_have_loads:  # nothing else is likely to mend those rows
        found |= {name: reason.model_copy(update={"count": None}) for name, reason in rewritten.items()}
    return found


def judge(plan: Plan) -> dict[str, Reason | None]:
    """Return what is wrong with the table's values."""
    log = plan.log
    merged = (name for name, reason in log.reasons.items() if reason.since <= plan.done.through)  # not a racing run's
    standing = [name for name in merged if name.startswith((NULL, CUT, AT_LIMIT))]
    required = _required(log)
    files = list(scan.data_files(plan.base)) if required else []
    nullable = [name for name in required if any(file.may_have_nulls(name) for file in files)]
    blanked = _blanked(log) if nullable and log.stored.state.erased else set()
    conditions = {NULL + name: f"{sql.name(name)} IS NULL" for name in nullable if name not in blanked}
    conditions |= {CUT + name: _is_cut(name) for name in _json_columns(log) if CUT + name in standing}
    conditions |= _at_a_limit(log)
    found = {name: _reason(name, count) for name, count in _counted(log, conditions).items() if count}
    return dict.fromkeys(standing) | found


def _required(log: Log) -> list[str]:
    """Return the NOT NULL columns. The events' own schemas are newer than a dump, and so they win."""
    definition = log.definition
    in_events = {n: c.is_required for n, c in definition.columns.items() if c.in_files and log.can.has_log_positions}
    return [
        name
        for name in log.table_columns
        if in_events.get(name, name in log.table.source_schema.not_null)
        and name not in log.key
        and definition.privacy.mask.get(name) != "null"
        and (name in definition.latest or not definition.latest)  # `columns_arrive` speaks of the others
        and not (definition.has_zero_dates and pa.types.is_temporal(log.columns[name]))
    ]


def _blanked(log: Log) -> set[str]:
    listed = log.rows().where("_cdc_columns IS NOT NULL").select("_cdc_columns").distinct().collect()
    return {log.definition.renamed.get(name, name) for (names,) in listed for name in json.loads(names)}


def _json_columns(log: Log) -> list[str]:
    if log.can.has_log_positions:
        return []
    shown = set(log.table_columns) - set(log.definition.privacy.mask)
    return [name for name in log.table.source_schema.json_columns if name in shown and log.columns[name] == pa.string()]


def _is_cut(column: str) -> str:
    value = sql.name(column)
    return f"octet_length({value}) >= {limits.LEAST_BYTES} AND get_json_object({value}, '$') IS NULL"


def _at_a_limit(log: Log) -> dict[str, str]:
    """Return SQL for the values that end at a limit of DMS, in each column whose largest value does."""
    conditions = {}
    for name in set(log.table_columns) - {*log.definition.privacy.mask, *_json_columns(log)}:
        sizes = limits.cut_sizes(log.table.source_schema.definitions.get(name, ""))
        # A larger value, once the limit is raised, does not mend the earlier ones.
        is_suspect = sizes and (log.definition.columns[name].longest in sizes or AT_LIMIT + name in log.reasons)
        if is_suspect and log.columns[name] in (pa.string(), pa.binary()):
            conditions[AT_LIMIT + name] = f"octet_length({sql.name(name)}) IN ({', '.join(map(str, sizes))})"
    return conditions


def _counted(log: Log, conditions: Mapping[str, str]) -> dict[str, int]:
    if not conditions:
        return {}
    rows = live_rows(log, log.lake.read(log.table.name)).where(sql.any_of(conditions.values()))
    with tasks.for_few_rows(log.lake, log.stored.total("records")):
        counts = rows.selectExpr(*(f"count_if({condition})" for condition in conditions.values())).collect()[0]
    return dict(zip(conditions, counts, strict=True))


def _reason(name: str, count: int) -> Reason:
    column, rows = name.partition(".")[2], counted(count, "row")
    if name.startswith(CUT):
        text = f"`{column}` is not whole JSON in {rows}. DMS cuts large values at `LobMaxSize`: raise that."
    elif name.startswith(AT_LIMIT):
        text = (
            f"`{column}` ends just where DMS cuts large values, in {rows}. "
            "Raise `LobMaxSize`, or give a varchar a length."
        )
    else:
        text = (
            f"`{column}` is NOT NULL in the source, and null in {rows}, as when it was added with a default that no "
            "change carries, or a value was left out. If it may be null by now, renew `schema`."
        )
    return Reason(text=text, count=count)


def judge_rewritten(plan: Plan) -> dict[str, Reason | None]:
    """Count the rows that each rewrite in the source still leaves unknown, where that is due."""
    log = plan.log
    due = {
        name: reason
        for name, reason in log.reasons.items()
        if 0 < reason.through <= plan.goal.through and not reason.is_dismissed
        if reason.count is None or _column_of(log, reason) not in (None, *log.table_columns)
    }
    if not due:
        return {}
    changes, file = log.rows(), ["_cdc_file", "_cdc_digest"]
    rows = live_rows(log, versions.table_rows(log, log.rows(plan.goal.live)))
    judged: dict[str, Reason | None] = {}
    for name, reason in due.items():
        column = _column_of(log, reason)
        # By their files, since a reload of the same ones gives the same rows in a later batch.
        unknown = rows.join(changes.where(_is_before(reason)).select(*file), file, "semi")
        if column and reason.only_nulls and column in log.table_columns:
            unknown = unknown.where(f"{sql.name(column)} IS NULL")
        with tasks.for_few_rows(log.lake, log.stored.total("records")):
            count = unknown.count() if column in (None, *log.table_columns) else 0
        judged[name] = reason.model_copy(update={"count": count}) if count else None
    return judged


def _column_of(log: Log, reason: Reason) -> str | None:
    return log.definition.renamed.get(reason.column or "", reason.column)


def _is_before(reason: Reason) -> str:
    is_early = "true"
    if reason.last_file is not None:
        is_early = f"_cdc_load OR _cdc_order <= {sql.text(reason.last_file)}"
    return f"_cdc_batch <= {reason.through} AND (_cdc_batch < {reason.through} OR {is_early})"
