"""The checks that block nothing: lost columns, stored reasons, quarantine, file health and Athena. None needs Spark."""

import re
import time
from collections.abc import Mapping, Sequence

from pyiceberg.expressions import EqualTo, Reference
from pyiceberg.expressions.literals import literal

from lakehouse.columns.column_types import spell
from lakehouse.config import Table
from lakehouse.iceberg.lake import Lake
from lakehouse.model import PROOF, Finding, Reason
from lakehouse.model.finding import CHECKS, Asset, checks_on
from lakehouse.replicate import logs
from lakehouse.replicate.checks.file_health import file_health
from lakehouse.replicate.ingest import quarantine
from lakehouse.replicate.logs import Log
from lakehouse.wording import counted

SHOWN_REASONS = 10
SAMPLED_ROWS = 5000
MISSING_COLUMN = "missing_column:"
"""With a column's name, the reason that says that the changes have lost it, as the user knows."""


def check_log(lake: Lake, table: Table, of_source: Sequence[Finding]) -> list[Finding]:
    """Return the checks of the raw log, after those that its source has made."""
    return [*of_source, *_from_state(lake, table, "raw_log")]


def check_merges(lake: Lake, table: Table) -> list[Finding]:
    """Return the checks of the table that its stored state answers."""
    return _from_state(lake, table, "table")


def _from_state(lake: Lake, table: Table, asset: Asset) -> list[Finding]:
    log = logs.load(lake, table)
    return [_judged(log, name) for name in checks_on(asset, lake.config, table) if CHECKS[name].found_by == "state"]


def _judged(log: Log, check: str) -> Finding:
    """Most checks fail by a stored reason, and then say what the earliest one does."""
    match check:
        case "in_step":
            return check_in_step(log, {})
        case "equals_source":
            return check_proof(log)
        case "columns_arrive":
            trouble = " ".join(missing_columns(log).values())
        case "columns_declared":
            trouble = " ".join(kept_columns(log).values())
        case "key_known":
            trouble = "" if log.table.knows_key else _unknown_key(log)
        case "purge_finished" if log.stored.state.purging:
            trouble = (  # the command has the erased keys, and a check's result outlives an erase
                "An erase or a scrub was interrupted, so values that should be gone are still stored. Run it again. "
                f"The property `lakehouse.purging` of {log.table.raw_log} has the command."
            )
        case _:
            reasons = [reason for reason in log.reasons.values() if reason.check == check]
            trouble = min(reasons, key=lambda reason: reason.since).text if reasons else ""
    return Finding.unless(check, trouble)


def check_in_step(log: Log, newer: Mapping[str, Reason | None]) -> Finding:
    reasons = [reason for _, reason in sorted({**log.reasons, **newer}.items()) if reason and reason.check == "in_step"]
    texts = [reason.text for reason in reasons if not reason.is_dismissed and (reason.due_at or 0) <= time.time()]
    how = "have Debezium take a new snapshot of it" if log.can.has_log_positions else "have DMS reload it"
    how = f"run `lakehouse resync {log.table.name}`" if log.table.database.url else how
    cure = f"To read the table from the source again, {how}. If it is right, run `lakehouse dismiss {log.table.name}`."
    return Finding.unless("in_step", " ".join([*texts[:SHOWN_REASONS], cure]) if texts else None)


def check_proof(log: Log) -> Finding:
    """Say what the last comparison with the source has found."""
    if not (proof := log.reasons.get(PROOF)):
        return Finding.unless("equals_source", None)
    cure = f" Run `lakehouse verify {log.table.name} --repair`. " + (
        "After a rollback, first run `replay --undone`, or else `dismiss` this."
        if log.table.database.url
        else "That also undoes other engines' writes and drops adopted rows. To keep those, `dismiss` this."
    )
    return Finding("equals_source", proof.is_dismissed, proof.text + cure * (not proof.is_dismissed))


def check_quarantine(lake: Lake, table: Table) -> Finding:
    """Check that no row is in quarantine."""
    rows = quarantine.count(lake, table)
    if not rows:
        return Finding("is_empty", True, "No row is in quarantine.", {"rows": 0})
    first = lake.table(table.quarantine).iceberg.scan(selected_fields=("file", "line"), limit=1).to_arrow()
    example = "{file}, line {line}".format(**first.to_pylist()[0])
    cure = f"{table.quarantine} has each with its reason. After a fix, run `lakehouse replay {table.name}`."
    trouble = f"{counted(rows, 'row is', 'rows are')} in quarantine, such as {example}. {cure}"
    return Finding("is_empty", False, trouble, {"rows": rows})


def check_files(lake: Lake, table: Table) -> Finding:
    """Upkeep acts at the limit, so only twice the limit means that it is not keeping up."""
    health = file_health(lake.table(table.name), table.upkeep)
    passed = health.new_files <= 2 * health.allowed_new_files and not (
        health.needs_rewrite and health.deleted_share > 2 * table.upkeep.max_deleted_share
    )
    description = f"{counted(health.data_files, 'data file')} and {counted(health.delete_files, 'delete file')}."
    cure = "" if passed else f" They slow readers down. Run `lakehouse compact {table.name}`."
    return Finding(
        "file_health", passed, description + cure, {k: v for k, v in health._asdict().items() if k != "needs_rewrite"}
    )


def kept_columns(log: Log) -> dict[str, str]:
    """Return each column that the settings have lost and the table has not. They may just be out of date."""
    cure = f"To drop it, run `lakehouse dismiss {log.table.name}`."
    return {
        name: f"`{name}` has left `columns`, and was kept because the files still have it. {cure}"
        for name in (log.definition.unwanted if log.table.declares_all_columns else [])
    }


def missing_columns(log: Log) -> dict[str, str]:
    """Return each column that the newest changes lack, with what may have become of it and the cure."""
    definition, is_all_declared = log.definition, log.table.declares_all_columns
    vanished, dismiss = definition.vanished, f"run `lakehouse dismiss {log.table.name}`"
    troubles, reasons = {}, log.reasons
    schema = log.table.source_schema
    for name in log.columns if definition.latest else ():
        if log.table.database.url and schema.types and (name in schema.generated or name not in schema.types):
            continue  # a mend fills it, or the catalog has told what became of it
        is_declared, is_shown = name in definition.declared, name in log.table_columns
        if name in definition.latest or MISSING_COLUMN + name in reasons or (is_all_declared and not is_shown):
            continue
        cure = "remove it from `columns`" if is_declared else dismiss
        if successor := vanished.get(name):
            troubles[name] = (
                f"`{name}` vanished from the changes as `{successor}` appeared. If it was renamed, add "
                f"`renamed: {{{name}: {successor}}}`. If it was dropped, {cure}."
            )
        elif is_shown and name in schema.generated:
            troubles[name] = (
                f"`{name}` is a generated column that the changes lack, so changed rows have null there. PostgreSQL "
                f"logs one only from version 18, with `publish_generated_columns`. To drop it, {dismiss}."
            )
        elif is_shown and (log.can.has_log_positions or not is_all_declared) and (name in vanished or is_declared):
            others = [other for other in definition.latest if other not in definition.declared]
            example = f"`renamed: {{{others[0] if others else 'its name there'}: {name}}}`"
            troubles[name] = (
                f"The newest changes lack `{name}`, so their rows have null there. If the source has no such column "
                f"any more, {cure}. If it has another name there, add {example}."
            )
    return troubles


def _unknown_key(log: Log) -> str:
    source_name, key = log.table.id.source_name, _likely_key(log)
    line = f"`tables: {{{source_name}: {{key: [{', '.join(key)}]}}}}`"
    likely = f"({', '.join(key)}) is unique in its first rows" if key else "None of its columns seems to be one"
    return (
        f"{source_name} is logged but not published, because its key is unknown. {likely}. If so, add {line} "
        f"to the database {log.table.database.name}, or give it a `schema` that has the table."
    )


def _likely_key(log: Log) -> list[str]:
    """Return the first column, or the fewest leading ones, that the sampled inserts never repeat."""
    columns = [name for name in log.table_columns if name in log.stored.columns and not log.columns[name].num_fields]
    if not columns:
        return []
    is_insert = EqualTo(term=Reference("_cdc_op"), value=literal("I"))
    rows = log.stored.iceberg.scan(is_insert, tuple(columns), limit=SAMPLED_ROWS).to_arrow()
    like_ids = [[name] for name in columns if name == "id" or name.endswith("_id")]
    for key in [*like_ids[:1], *(columns[:count] for count in (1, 2, 3)), *like_ids]:
        if not any(rows[name].null_count for name in key) and len(rows.group_by(key).aggregate([])) == len(rows):
            return key
    return []


def check_athena(lake: Lake, table: Table) -> Finding:
    """Check that a Glue table stays within what Athena reads."""
    stored = lake.table(table.name)
    problems = {
        "it is not Iceberg format v2; recreate it": stored.iceberg.metadata.format_version != 2,
        "a DynamoDB lock does not exclude Athena's writes; remove `catalog.lock_table`": lake.config.catalog.lock_table,
    }
    for name, kind in stored.columns.items():
        spelt = spell(kind)
        problems[f"Athena's DDL refuses the {spelt} column {name}; declare it as string"] = spelt in ("time", "uuid")
        problems[f"Athena needs lower-case names without spaces; rename {name}"] = not re.fullmatch(
            r"[a-z0-9_]{1,255}", name
        )
    found = [problem for problem, applies in problems.items() if applies]
    return Finding(
        "athena_compatible", not found, f"Beyond Athena: {'. '.join(found)}." if found else "Athena reads it."
    )
