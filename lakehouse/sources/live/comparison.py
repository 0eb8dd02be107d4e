"""Compare a table with its live source, which may be written to meanwhile."""

from __future__ import annotations

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import pyarrow as pa

from lakehouse import meters
from lakehouse.errors import LakehouseError
from lakehouse.formats.read_tasks import Heading
from lakehouse.iceberg import sql, tasks
from lakehouse.iceberg.spark.connect import materialize
from lakehouse.model import Batches
from lakehouse.replicate.checks import verify
from lakehouse.replicate.ingest import differences, quarantine, raw_log, reading
from lakehouse.replicate.logs import Log
from lakehouse.replicate.order import ordering, versions
from lakehouse.sources.live import row_hashes
from lakehouse.sources.live.copying import Copy
from lakehouse.sources.live.live_tables import source_key
from lakehouse.sources.live.readings import has_emptied_rows, work_of
from lakehouse.sources.live.visit import Visit
from lakehouse.wording import counted

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

BUCKET_BYTES, MAX_BUCKETS = 8192, 4096
TOTALS = {name: name for name in ("_cdc_bucket", "_cdc_size", "_cdc_sum")}


class Suspects(NamedTuple):
    """The rows of each side that the hashes have not shown to be equal."""

    theirs: DataFrame
    ours: DataFrame
    size: int
    """About how many there are."""
    columns: list[str]
    """Those that are compared."""

    def differences(self, log: Log) -> DataFrame:
        log = self._as_compared(log)
        spelt = {name: sql.column(self.ours, value) for name, value in differences.as_documents(log).items()}
        theirs, ours = (side.withColumns(spelt) if spelt else side for side in (self.theirs, self.ours))
        with tasks.for_few_rows(log.lake, self.size):
            return materialize(verify.differences_of(log, theirs, ours, log.table_columns))

    def without_lag(self, log: Log, later: Batches) -> Suspects:
        """Return those that are not explained by the `later` batches, which reach past the reading of the source.

        Each of the source's rows must be one that the table has had since.
        """
        log = self._as_compared(log).without(log.unlogged_columns)
        changes, key = log.rows(later), list(map(sql.name, log.key))
        if log.last_generation() in later or not changes.where("_cdc_op = 'T'").isEmpty():
            raise LakehouseError("it was emptied or reloaded meanwhile")
        row = f"{differences.identity(log)} AS _cdc_identity"
        theirs, ours = self.theirs.selectExpr("*", row), self.ours.selectExpr("*", row)
        if log.key:
            changed = ordering.per_key(log, changes).selectExpr(*key)
            had = versions.versions(log, log.rows(), changed).where(f"_cdc_batch >= {later.root[0][0]}")
            lagging = theirs.join(had.selectExpr(row), "_cdc_identity", "semi").selectExpr(*key)
            lagging = lagging.union(changed.join(theirs, log.key, "anti"))
        else:
            lagging = changes.selectExpr(row)
        by = log.key or ["_cdc_identity"]
        return self._replace(theirs=theirs.join(lagging, by, "anti"), ours=ours.join(lagging, by, "anti"))

    def _as_compared(self, log: Log) -> Log:
        return log.without(set(log.table_columns) - set(self.columns))


class Comparison:
    """Make it while the snapshot lasts that the visit has kept, with the table's snapshot after that round."""

    def __init__(self, visit: Visit, log: Log, snapshot_id: int | None) -> None:
        unread = visit.left_out(log)
        self.left_out = [f"`{name}`, as {why}" for name, why in unread.items() if why]
        """What could not be compared, as noun phrases."""
        if why := visit.why_unreadable(log):
            raise LakehouseError(why)
        self._visit, self._server, self._outline = visit, visit.server, visit.outlines[log.table.name]
        self._columns = {there: here for there, here in visit.columns(log.table).items() if here not in unread}
        self._key, self._log = source_key(log.table, self._outline.columns), log.without(unread)
        rows = log.lake.read(log.table.name, snapshot_id).where("true" if snapshot_id else "false")
        self._ours = versions.live_rows(log, rows).selectExpr(*map(sql.name, self._log.table_columns))

    def suspects(self) -> Suspects | None:
        """Return None if the hashes agree. Raises LakehouseError, with a clause, if the two cannot be compared."""
        with self._server.session():
            self._size = self._server.size(self._outline)
            self._parts = self._server.parts(self._outline, self._key, True).parts
        try:
            return self._narrowed() if self._is_hashable() else self._fetched(self._parts, self._ours, self._size)
        finally:
            with self._server.session():
                if not self._visit.is_unaltered(self._log.table.name):
                    raise LakehouseError("it was altered or emptied in the source meanwhile")

    def _is_hashable(self) -> bool:
        """Whether the table has each row as the source has it."""
        log, privacy = self._log, self._log.definition.privacy
        retyped = (name for name in log.table.columns if not pa.types.is_string(log.columns.get(name, pa.string())))
        unlike = {*privacy.mask, *retyped, *(set(log.table_columns) - {*self._columns.values()})}
        return not (privacy.where or unlike & set(log.table_columns))

    def _narrowed(self) -> Suspects | None:
        log, buckets = self._log, min(MAX_BUCKETS, self._size // BUCKET_BYTES + 1)
        types, there = log.stored.columns, {here: name for name, here in self._columns.items()}
        theirs = self._server.row_hash(self._outline, {there[name]: types[name] for name in log.table_columns})
        ours = row_hashes.SPARK.row_hash({name: types[name] for name in log.table_columns})
        (meter := meters.current()).reach(0, len(self._parts))
        with ThreadPoolExecutor(self._visit.database.connections) as pool:
            queries = (row_hashes.totals(part, theirs, buckets) for part in self._parts)
            of_parts = pool.map(partial(self._totals, meter.tally()), queries)
            hashes = self._ours.selectExpr(f"{ours} AS h").selectExpr(f"h % {buckets} AS bucket", "h >> 24 AS h")
            sums = (sql.column(hashes, one) for one in ("count(*)", "sum(h)"))
            with tasks.for_few_rows(log.lake, log.lake.table(log.table.name).total("records")):
                own = hashes.groupBy("bucket").agg(*sums).collect()
            sizes, totals = Counter[int](), Counter[int]()
            for bucket, size, total in (*((b, -s, -t) for b, s, t in own), *(row for one in of_parts for row in one)):
                sizes[bucket] += size
                totals[bucket] += total
        if not (unequal := [bucket for bucket in sizes if sizes[bucket] or totals[bucket]]):
            return None
        is_theirs, is_ours = (row_hashes.is_among(one, buckets, unequal) for one in (theirs, ours))
        names = ", ".join(map(self._server.dialect.quoted, self._columns))
        parts = [f"(SELECT {names} FROM {part}) AS t WHERE {is_theirs}" for part in self._parts]
        return self._fetched(parts, self._ours.where(is_ours), self._size * len(unequal) // buckets)

    def _totals(self, tally: meters.Tally, query: str) -> list[tuple[int, ...]]:
        with self._server.copier(self._outline, TOTALS, (), False).opened(query) as copied:
            totals = [tuple(map(int, row.values())) for batch in copied.batches for row in batch.to_pylist()]
        tally.add(1, sum(size for _, size, _ in totals))
        return totals

    def _fetched(self, parts: list[str], ours: DataFrame, size: int) -> Suspects:
        log, headed = self._log, [(part, Heading(f"part {number}")) for number, part in enumerate(parts)]
        copy = Copy(self._server.copier(self._outline, self._columns, self._key, False), headed)
        meters.current().reach(0, len(parts))
        labels = [heading.label for _, heading in headed]
        read = reading.read(log, [work_of(copy, log, size)], labels, known=self._visit.shape(log))
        if read.held:  # the reason may quote a row
            raise LakehouseError(f"the source's rows cannot be taken. `lakehouse resync {log.table.name}` says why")
        theirs, ours, left_out = ours.limit(0), materialize(ours), self.left_out
        if read.rows is not None:
            rows = raw_log.as_logged(log, read, read.rows)
            theirs = rows.where("_cdc_fault IS NULL AND _cdc_op = 'I'").selectExpr(*map(sql.name, log.table_columns))
            if read.bad_rows:
                left_out.append(f"{counted(read.bad_rows, 'row')} that the columns' types do not fit")
                ours = ours.join(rows.where(quarantine.IS_BAD), log.key, "anti") if log.key else ours
        if has_emptied_rows(log):
            row = f"{differences.identity(log)} AS _cdc_identity"
            theirs = theirs.selectExpr("*", row).join(ours.selectExpr(row), "_cdc_identity", "semi")
            theirs = theirs.drop("_cdc_identity")
            left_out.append("rows that only the source has, since some were erased without a key")
        fetched = sum(report.rows for report in read.reports)
        return Suspects(theirs, ours, fetched + size // 100, log.table_columns)
