"""Writes that commit only if the table is still what the caller planned against."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from lakehouse.iceberg import sql
from lakehouse.iceberg.lake import Facts, Lake
from lakehouse.iceberg.snapshots import Snapshot, StoredTable

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

SCRATCH_PREFIX = "lakehouse_scratch_"


def target(lake: Lake, table: str, branch: str | None) -> str:
    return lake.id(table, f"branch_{branch}") if branch else lake.id(table)


def replace(
    lake: Lake,
    base: StoredTable,
    rows: DataFrame,
    facts: Facts,
    where: str = "true",
    branch: str | None = None,
    options: Mapping[str, str] | None = None,
) -> Snapshot:
    """Replace the rows that match `where`, unless someone wrote such rows since `base` was read."""
    writer = (
        rows.writeTo(target(lake, base.name, branch)).options(**options or {}).option("isolation-level", "serializable")
    )
    if base.current_id:
        writer = writer.option("validate-from-snapshot-id", str(base.current_id))
    return lake.commit(base.name, facts, lambda: writer.overwrite(sql.column(rows, where)))


def append(lake: Lake, table: str, rows: DataFrame, facts: Facts, branch: str | None = None) -> Snapshot:
    return lake.commit(table, facts, rows.writeTo(target(lake, table, branch)).append)


def stamp(lake: Lake, table: str, facts: Facts, branch: str | None = None) -> Snapshot:
    """A snapshot that only records facts."""
    return append(lake, table, lake.read(table).limit(0), facts, branch)


def merge(
    lake: Lake,
    base: StoredTable,
    source: DataFrame,
    on: Sequence[str],
    clauses: Sequence[str],
    facts: Facts,
    branch: str | None = None,
) -> Snapshot:
    """MERGE `source`, as `s`, into the table, as `t`. The source must be checkpointed."""
    view = f"source_{uuid.uuid4().hex}"
    guard = "true" if branch else _unmoved(lake, base)
    statement = (
        f"MERGE INTO {target(lake, base.name, branch)} t USING (SELECT * FROM {view} WHERE {guard}) s "
        f"ON {sql.all_of(on)} {' '.join(clauses)}"
    )
    source.createTempView(view)
    try:
        return lake.commit(base.name, facts, lambda: lake.spark.sql(statement))
    finally:
        lake.spark.sql(f"DROP VIEW {view}")


def _unmoved(lake: Lake, base: StoredTable) -> str:
    """A condition that fails the MERGE if main no longer has the rows of `base`.

    Iceberg validates a MERGE from the snapshot that the statement itself read, which may be newer than the one
    we planned against. Spark loads a subquery's table after the target, so this closes that gap.
    """
    now = lake.table(base.name)
    expected = now.current_id if now.has_rows_of(base.current_id) else base.current_id  # compaction changes no plan
    main = f"SELECT snapshot_id FROM {lake.id(base.name, 'refs')} WHERE name = 'main'"
    moved = sql.text(f"LAKEHOUSE_TABLE_MOVED: {base.name} changed while the merge was planned")
    return f"IF(({main}) <=> {expected or 'NULL'}, true, raise_error({moved}))"


@contextmanager
def scratch_branch(lake: Lake, table: str, snapshot_id: int | None) -> Iterator[str]:
    """A branch of our own. One that a killed run leaves behind blocks nothing, and expires in a day."""
    branch = SCRATCH_PREFIX + uuid.uuid4().hex
    start = f"AS OF VERSION {snapshot_id}" if snapshot_id else ""
    lake.spark.sql(f"ALTER TABLE {lake.id(table)} CREATE BRANCH {branch} {start} RETAIN 1 DAYS")
    try:
        yield branch
    finally:
        drop_ref(lake, table, "branch", branch)


def publish(lake: Lake, table: str, branch: str) -> None:
    """Move main to the branch's head. If main has moved, this is a conflict."""
    lake.call("fast_forward", table, branch="'main'", to=sql.text(branch))


def set_ref(lake: Lake, table: str, kind: str, name: str, snapshot_id: int) -> None:
    lake.spark.sql(
        f"ALTER TABLE {lake.id(table)} CREATE OR REPLACE {kind} {sql.name(name)} AS OF VERSION {snapshot_id}"
    )


def drop_ref(lake: Lake, table: str, kind: str, name: str) -> None:
    lake.spark.sql(f"ALTER TABLE {lake.id(table)} DROP {kind} IF EXISTS {sql.name(name)}")


def replace_keys(lake: Lake, base: StoredTable, keys: DataFrame, rows: DataFrame | None, facts: Facts) -> Snapshot:
    """In one commit, delete every row that matches one of `keys`, and add `rows`."""
    source = keys.distinct().selectExpr("*", "true AS _cdc_stale")
    clauses = ["WHEN MATCHED THEN DELETE"]
    if rows is not None:
        source = source.unionByName(rows.selectExpr("*", "false AS _cdc_stale"), allowMissingColumns=True)
        values = ", ".join(f"s.{sql.name(column)}" for column in rows.columns)
        clauses.append(
            f"WHEN NOT MATCHED AND NOT s._cdc_stale THEN INSERT ({sql.names(rows.columns)}) VALUES ({values})"
        )
    on = [f"t.{sql.name(column)} <=> s.{sql.name(column)}" for column in keys.columns]
    return merge(lake, base, source.localCheckpoint(), [*on, "s._cdc_stale"], clauses, facts)
