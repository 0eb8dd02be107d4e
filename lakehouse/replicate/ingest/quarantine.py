"""Rows that could not be taken, each with its file, line, raw text and reason."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import TYPE_CHECKING

from lakehouse.config import Table
from lakehouse.iceberg import sql, writers
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.writers import statements
from lakehouse.model import Commit
from lakehouse.replicate.logs import Log
from lakehouse.replicate.state import ledgers

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

IS_BAD = "_cdc_fault IS NOT NULL"
REASON_REMOVED = "the reason was removed, because it may have quoted a value. Run `lakehouse replay` to see it again"


def count(lake: Lake, table: Table) -> int:
    return lake.table(table.quarantine).total("records")  # exact, because the table is copy-on-write


def key_text(values: Sequence[str]) -> str:
    """Return SQL for a key as quarantine records it: a JSON array, or null where it could not be read."""
    if not values:
        return "CAST(NULL AS string)"
    listed = ", ".join(f"string({value})" for value in values)
    return f"IF({sql.all_of(f'{value} IS NOT NULL' for value in values)}, to_json(array({listed})), NULL)"


def put(log: Log, bad: DataFrame, batch: int) -> None:
    """Add the rows. One that is there already, from an attempt that did not finish, is replaced."""
    rows = bad.selectExpr(
        *("_cdc_file AS file", "_cdc_line AS line", "_cdc_raw AS raw", "_cdc_fault AS reason"),
        f"{key_text([sql.name(column) for column in log.key])} AS key",
        "_cdc_layout AS layout",
        "localtimestamp() AS quarantined_at",
        f"{batch}L AS batch",
        "_cdc_position AS position",
    ).dropDuplicates(["file", "line"])
    stored, commit = log.lake.table(log.table.quarantine), Commit(action="quarantine", batch=batch)
    writers.upsert(log.lake, stored, rows, ["file", "line"], commit)


def remove_text(lake: Lake, table: Table, where: str, keeps_key: bool = True) -> None:
    """Remove what these rows said. They stay, and can still be replayed from their files."""
    removed = dict.fromkeys(["raw", "layout"] if keeps_key else ["raw", "layout", "key"], "NULL")
    if count(lake, table):
        statements.update(lake, table.quarantine, removed | {"reason": sql.text(REASON_REMOVED)}, where)


def is_ahead(lake: Lake, table: Table, last_batch: int) -> bool:
    """Whether an attempt wrote to quarantine and did not reach the raw log."""
    written = lake.table(table.quarantine).last_write
    return written is not None and written.commit.batch > last_batch


def release(lake: Lake, table: Table, files: Collection[str], read_again: DataFrame | None) -> None:
    """Remove the rows of these files that were read again and are bad no longer."""
    if files:
        still_bad = read_again.where(IS_BAD) if read_again is not None else None
        _remove(lake, table, f"file IN ({sql.texts(files)})", still_bad)


def release_stale(lake: Lake, table: Table, comes_again: Callable[[str], bool]) -> None:
    """Remove the rows from before a reload, and those of an overtaken attempt whose delivery `comes_again`."""
    if not count(lake, table):
        return
    ledger = ledgers.recover(lake, table)
    files = [row.file for row in lake.read(table.quarantine).select("file").distinct().collect()]
    taken = ledger.taken_among(files)
    untaken = [path for path in files if path not in taken and comes_again(path)]
    overtaken = f"batch <= {ledger.last_batch} AND file IN ({sql.texts([None, *untaken])})"
    _remove(lake, table, f"batch < {ledger.generation} OR {overtaken}", None)


def release_all_but(lake: Lake, table: Table, prefix: str, among: str) -> None:
    """Remove the rows of the deliveries whose names start with `among`, unless they start with `prefix`."""
    _remove(lake, table, f"startswith(file, {sql.text(among)}) AND NOT startswith(file, {sql.text(prefix)})", None)


def _remove(lake: Lake, table: Table, condition: str, kept: DataFrame | None) -> None:
    def attempt() -> None:
        stored = lake.table(table.quarantine)
        if not stored.total("records"):
            return
        rows = lake.read(table.quarantine).where(condition).select("file", "line")
        if kept is not None:
            rows = rows.join(kept.selectExpr("_cdc_file AS file", "_cdc_line AS line"), ["file", "line"], "anti")
        if not rows.isEmpty():
            writers.replace(lake, stored, None, Commit(action="release"), keys=rows)

    retrying(lake, table.quarantine, attempt)
