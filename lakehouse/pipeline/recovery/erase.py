"""Physically remove one key's values from everything that the warehouse holds about a table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lakehouse.config import Table
from lakehouse.iceberg import purge, sql, writes
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.pipeline import history, reports, schema
from lakehouse.pipeline.intake import ledger as ledgers
from lakehouse.pipeline.intake import quarantine, raw_log
from lakehouse.pipeline.intake.reading import Batch
from lakehouse.pipeline.merging import progress
from lakehouse.sources.layout import Shape
from lakehouse.sources.listing import Landing


@dataclass(frozen=True)
class Erasure:
    """What an erase would do, to be shown before it is done."""

    shape: Shape
    key: Sequence[str]
    literals: Sequence[str]
    changes: int
    quarantined: int
    lost_snapshots: dict[str, int]
    lost_refs: list[str]
    landing_files: list[str]
    """Those that still hold the values. They are the user's to clean."""
    held_files: list[str]
    """These were never read, so they may hold the values too."""


def plan(lake: Lake, table: Table, landing: Landing, key: Sequence[str]) -> Erasure:
    shape = schema.prepare(lake, table)
    literals = history.key_literals(lake, shape, key)
    logged = lake.read(table.raw_log).where(_is_key(table, literals)).groupBy("_cdc_file").count().collect()
    bad = lake.read(table.quarantine).where(_is_quarantined(key, literals)).groupBy("file").count().collect()
    listed = landing.files
    stored = [found for name in _tables(lake, table) if (found := lake.find(name))]
    return Erasure(
        shape,
        key,
        literals,
        sum(count for _, count in logged),
        sum(count for _, count in bad),
        {found.name: len(found.snapshots) for found in stored if found.snapshots},
        [f"{kind} {ref} of {found.name}" for found in stored for kind in ("tag", "branch") for ref in found.refs(kind)],
        sorted(file.url for file in listed if file.path in {path for path, _ in [*logged, *bad]}),
        sorted(ledgers.recover(lake, table).held(listed)),
    )


def erase(lake: Lake, erasure: Erasure) -> None:
    """Every step can be repeated, so an erase that was interrupted is finished by running it again."""
    shape, table, literals = erasure.shape, erasure.shape.table, erasure.literals
    is_key, one_key = _is_key(table, literals), history.one_key(lake, table, literals)

    def mark() -> None:
        lake.remember(table.raw_log, {"erased": "true"})
        row, entry = raw_log.marker(lake, shape, "E", literals)
        raw_log.commit(lake, ledgers.recover(lake, table), Batch(shape, [row]), [entry])

    def run(name: str, statement: str) -> None:
        retrying(lake, name, lambda: lake.spark.sql(statement))

    def delete_from(name: str) -> None:
        retrying(lake, name, lambda: writes.replace_keys(lake, lake.table(name), one_key, None, {"action": "erase"}))

    retrying(lake, table.raw_log, mark)
    blanks = ", ".join(f"{sql.name(column)} = NULL" for column in raw_log.erasable(shape))
    run(table.raw_log, f"UPDATE {lake.id(table.raw_log)} SET _cdc_op = 'E', {blanks} WHERE {is_key}")
    run(table.quarantine, f"DELETE FROM {lake.id(table.quarantine)} WHERE {_is_quarantined(erasure.key, literals)}")
    for name in (table.name, table.history_table):
        if lake.find(name):
            delete_from(name)
            progress.remember(lake, lake.table(name))
    ledgers.index(lake, ledgers.recover(lake, table), table)
    wanted = one_key.toArrow().to_pylist()[0]

    def holds_values(rows: Any) -> bool:
        if not set(wanted) <= set(rows.schema.names):
            return "file_path" not in rows.schema.names  # delete files hold no values; of the rest we cannot tell
        return wanted in rows.select(list(wanted)).to_pylist()

    on_table = {report.name: report for report in lake.config.reports_on(table)}
    for name in _tables(lake, table):
        if name in on_table:
            reports.refresh(lake, on_table[name])
        if lake.find(name):
            purge.purge(lake, name, {"action": "purge"}, holds_values)
    for report in on_table.values():
        reports.refresh(lake, report)


def _tables(lake: Lake, table: Table) -> list[str]:
    on_table = [report.name for report in lake.config.reports_on(table)]
    return [table.name, table.raw_log, table.quarantine, table.history_table, *on_table]


def _is_key(table: Table, literals: Sequence[str]) -> str:
    return sql.all_of(f"{sql.name(column)} = {literal}" for column, literal in zip(table.key, literals, strict=True))


def _is_quarantined(key: Sequence[str], literals: Sequence[str]) -> str:
    """Where a bad row's key could not be read, it counts if its text has the key's values as whole fields."""
    fields = [rf"(?:\A|[,;|\t:\"]) *{re.escape(value)} *(?:\z|[,;|\t\"}}])" for value in key]
    mentions = sql.all_of(f"raw RLIKE {sql.text(field)}" for field in fields)
    return f"key <=> {quarantine.key_text(literals)} OR key IS NULL AND {mentions}"
