"""Take held files and quarantined rows again after a fix, at their original positions."""

from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING

from lakehouse.config import Table
from lakehouse.iceberg import sql
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.pipeline import schema
from lakehouse.pipeline.intake import ingest, raw_log, reading
from lakehouse.pipeline.intake import ledger as ledgers
from lakehouse.pipeline.intake.ledger import Entry, Ledger
from lakehouse.pipeline.intake.raw_log import Taken
from lakehouse.pipeline.intake.reading import Batch
from lakehouse.sources import formats
from lakehouse.sources.listing import Landing

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


def replay(lake: Lake, table: Table, landing: Landing) -> Taken:
    def attempt() -> tuple[Taken, Batch, list[str]]:
        shape, ledger = schema.prepare(lake, table), ledgers.recover(lake, table)
        listed = landing.files
        quarantined = lake.read(table.quarantine).select("file", "layout").distinct().collect()
        wanted = {*ledger.held(listed), *(row.file for row in quarantined)}
        sniffed = reading.sniff(landing, landing.settled([f for f in listed if f.path in wanted], wait=True), shape)
        batch = reading.read_carefully(lake, shape, sniffed, trusted=frozenset(ledger.taken))
        edited = [
            s.file.path
            for s in sniffed
            if s.file.path in ledger.taken and not ledger.has_content(s.file.path, s.digest)
        ]
        _hold_rewritten(lake, ledger, batch, [path for path in edited if path not in batch.held])
        entries = ingest.entries_for(sniffed, batch)
        present = {file.path for file in listed}
        for path, layout in quarantined:
            if path not in present and path in ledger.taken and layout:
                entries.append(_add_from_quarantine(lake, batch, ledger.taken[path][-1], layout))
        read = [entry.file for entry in entries if not entry.held_because]
        if batch.parts:
            logged = _logged(lake, ledger, read).select("_cdc_file", "_cdc_line")
            fresh = batch.rows.where(f"_cdc_file IN ({sql.texts([None, *read])})").join(logged, logged.columns, "anti")
            batch.parts = [fresh.localCheckpoint()]
            batch.bad_rows = batch.rows.where("_cdc_fault IS NOT NULL").count()
        return raw_log.commit(lake, ledger, batch, entries, sum(one.file.size for one in sniffed)), batch, read

    taken, batch, read = retrying(lake, table.raw_log, attempt)[0]
    ingest.release_mended(lake, batch, read)  # last, so that a crash leaves a row in both places and never in neither
    return taken


def _logged(lake: Lake, ledger: Ledger, files: Collection[str]) -> DataFrame:
    listed = sql.texts([None, *files])
    return lake.read(ledger.log.name).where(f"_cdc_generation = {ledger.generation} AND _cdc_file IN ({listed})")


def _hold_rewritten(lake: Lake, ledger: Ledger, batch: Batch, edited: list[str]) -> None:
    """An edited file may add to what was taken from it, but must still say what the log says."""
    if not edited:
        return
    logged = _logged(lake, ledger, edited).where("_cdc_op != 'E'")
    if batch.parts:
        shared = [
            sql.name(c) for c in ("_cdc_file", "_cdc_line", "_cdc_op", *batch.shape.columns) if c in logged.columns
        ]
        logged = logged.selectExpr(*shared).exceptAll(batch.rows.where("_cdc_fault IS NULL").selectExpr(*shared))
    for path, line in logged.groupBy("_cdc_file").min("_cdc_line").collect():
        batch.held[path] = (
            f"line {line} differs from what was taken. Restore it (blank a bad line instead of removing it), "
            "or run `lakehouse reload`"
        )


def _add_from_quarantine(lake: Lake, batch: Batch, taken: Entry, layout: str) -> Entry:
    """The file is gone, but quarantine has the text."""
    rows = lake.read(batch.shape.table.quarantine).where(f"file = {sql.text(taken.file)}")
    undecoded = "IF(contains(raw, '\ufffd'), reason, NULL) AS _fault"
    records = rows.selectExpr(
        "line AS _line", "raw AS _raw", undecoded, *reading.file_columns(taken.file, taken.digest)
    )
    reading.add_records(batch, formats.restore(layout), records, frozenset([taken.file]))
    return taken
