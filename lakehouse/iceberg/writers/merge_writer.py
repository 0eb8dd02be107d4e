"""The second writer: Iceberg's own, through Spark and MERGE INTO. It serves every catalog, property and mode."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa

from lakehouse.columns.column_types import spark_sql
from lakehouse.errors import LakehouseError
from lakehouse.iceberg import casts, refs, sql
from lakehouse.iceberg.arrow.target import DELETE
from lakehouse.iceberg.catalogs import ownership
from lakehouse.iceberg.key_bounds import key_bounds
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.iceberg.spark.connect import materialize
from lakehouse.iceberg.writers.interface import Rows, Writer
from lakehouse.iceberg.writers.retyping import Retyped
from lakehouse.model import Commit

if TYPE_CHECKING:
    from pyspark.sql import DataFrame


class MergeWriter(Writer):
    def append(self, rows: Rows, commit: Commit, claim: str | None = None) -> Snapshot:
        # Iceberg finds no append in conflict. It does find an overwrite, and only one branch can become main.
        lake, name, frame = self.lake, self.base.name, self._as_stored(rows)
        if claim:
            return self._overwrite(frame, commit, claim)
        if self.branch or not commit.progress:
            return lake.commit(name, commit, frame.writeTo(self._id).append)
        return self._by_way_of_a_branch(lambda writer: writer.append(frame, commit))

    def upsert(
        self,
        rows: Rows,
        key: Sequence[str],
        commit: Commit,
        keep: Mapping[str, str] | None = None,
        unless_equal: str | None = None,
    ) -> Snapshot:
        source, types = self._as_frame(rows), self._types
        given = [name for name in source.columns if name.lower() in types]
        values = {name: f"CAST(s.{sql.name(name)} AS {spark_sql(types[name.lower()])})" for name in given}
        updates = values | {
            name: f"IF(s.{sql.name(flag)}, t.{sql.name(name)}, {values[name]})" for name, flag in (keep or {}).items()
        }
        # Named, so that a NOT NULL column fails only a row that is really inserted, and not the statement.
        lacking = {name: "NULL" for name in self.base.columns if name.lower() not in map(str.lower, given)}
        is_due = "true"
        if unless_equal:
            pairs = ((f"t.{sql.name(name)}", value, types[name.lower()]) for name, value in updates.items())
            same = (f"{casts.comparable(old, kind)} <=> {casts.comparable(new, kind)}" for old, new, kind in pairs)
            is_due = f"NOT (s.{sql.name(unless_equal)} <=> true AND {sql.all_of(same)})"
        is_deleted = f"s.{DELETE} <=> true" if DELETE in source.columns else "false"
        assigned = ", ".join(f"t.{sql.name(name)} = {value}" for name, value in updates.items())
        clauses = [
            f"WHEN MATCHED AND {is_deleted} THEN DELETE",
            f"WHEN MATCHED AND {is_due} THEN UPDATE SET {assigned}",
            f"WHEN NOT MATCHED AND NOT {is_deleted} THEN {_insert(values | lacking)}",
        ]
        return self._merge(source, key, clauses, commit)

    def replace(self, rows: Rows, commit: Commit, keys: Rows | None = None, retyped: Retyped | None = None) -> Snapshot:
        if retyped:
            return self._replace_table(self._as_frame(rows), commit, retyped)
        if keys is None:
            return self._overwrite(self._as_stored(rows), commit, "true")
        if commit.progress and not self.branch:  # Iceberg would not see a rival's rows outside the keys
            return self._by_way_of_a_branch(lambda writer: writer.replace(rows, commit, keys))
        stale, new = self._as_frame(keys), self._as_stored(rows)
        source = stale.distinct().selectExpr("*", f"true AS {DELETE}")
        source = source.unionByName(new.selectExpr("*", f"false AS {DELETE}"), allowMissingColumns=True)
        values = {name: f"s.{sql.name(name)}" for name in new.columns}
        clauses = ["WHEN MATCHED THEN DELETE", f"WHEN NOT MATCHED AND NOT s.{DELETE} THEN {_insert(values)}"]
        return self._merge(source, stale.columns, clauses, commit, f"s.{DELETE}")

    def _by_way_of_a_branch(self, write: Callable[[MergeWriter], Snapshot]) -> Snapshot:
        """Make a write that any other is in conflict with."""
        with refs.scratch_branch(self.lake, self.base.name, self.base.current_id) as scratch:
            snapshot = write(MergeWriter(self.lake, self.base, scratch))
            refs.publish(self.lake, self.base.name, scratch)
        return snapshot

    @property
    def _id(self) -> str:
        return self.lake.id(self.base.name, *([f"branch_{self.branch}"] if self.branch else []))

    @property
    def _types(self) -> dict[str, pa.DataType]:
        return {name.lower(): kind for name, kind in self.base.columns.items()}

    def _as_frame(self, rows: Rows) -> DataFrame:
        return sql.frame(self.lake.spark, rows) if isinstance(rows, pa.Table) else rows

    def _as_stored(self, rows: Rows) -> DataFrame:
        """Return the rows in the table's columns. One that they lack is null."""
        is_empty = isinstance(rows, pa.Table) and not len(rows)
        frame = self.lake.read(self.base.name).limit(0) if is_empty else self._as_frame(rows)
        given = {name.lower() for name in frame.columns}
        return frame.selectExpr(
            *(
                sql.name(name) if name.lower() in given else f"CAST(NULL AS {spark_sql(kind)}) AS {sql.name(name)}"
                for name, kind in self.base.columns.items()
            )
        )

    def _overwrite(self, rows: DataFrame, commit: Commit, where: str) -> Snapshot:
        """Replace the rows that match `where`, unless someone has written such rows since the base."""
        writer = rows.writeTo(self._id).option("isolation-level", "serializable")
        if self.base.current_id:
            writer = writer.option("validate-from-snapshot-id", str(self.base.current_id))
        return self.lake.commit(self.base.name, commit, lambda: writer.overwrite(sql.column(rows, where)))

    def _merge(
        self, source: DataFrame, key: Sequence[str], clauses: Sequence[str], commit: Commit, also: str = "true"
    ) -> Snapshot:
        """MERGE `source`, as `s`, into the table, as `t`."""
        source = materialize(source)  # it is read more than once, and must give the same rows
        # Without the bounds, any other write is a conflict.
        bounds = key_bounds(source, {name: self._types[name.lower()] for name in key}, "t.")
        on = [*(f"t.{sql.name(name)} <=> s.{sql.name(name)}" for name in key), bounds, also]
        with sql.as_view(source) as view:
            statement = (
                f"MERGE INTO {self._id} t USING (SELECT * FROM {view} WHERE {self._unmoved()}) s "
                f"ON {sql.all_of(on)} {' '.join(clauses)}"
            )
            return self.lake.commit(self.base.name, commit, lambda: self.lake.spark.sql(statement))

    def _unmoved(self) -> str:
        """Return a condition that fails the statement if main no longer has the rows of the base.

        Iceberg validates a MERGE from the snapshot that the statement itself read, which may be newer than the one
        we planned against. Spark loads a subquery's table after the target, so this closes that gap.
        """
        if self.branch:
            return "true"
        base, now = self.base, self.lake.reloaded(self.base.name)
        expected = now.current_id if now.has_rows_of(base.current_id) else base.current_id  # compaction changes no plan
        main = f"SELECT snapshot_id FROM {self.lake.id(base.name, 'refs')} WHERE name = 'main'"
        moved = sql.text(f"LAKEHOUSE_TABLE_MOVED: {base.name} changed while the merge was planned")
        return f"IF(({main}) <=> {expected or 'NULL'}, true, raise_error({moved}))"

    def _replace_table(self, rows: DataFrame, commit: Commit, retyped: Retyped) -> Snapshot:
        """REPLACE TABLE takes no condition, so a commit that it overwrites can only be reported."""
        lake, base, rows = self.lake, self.base, materialize(rows)
        for field in retyped.table.iceberg.schema().fields:
            rows = rows.withMetadata(field.name, {"comment": field.doc}) if field.doc else rows
        partitions = f"PARTITIONED BY ({', '.join(map(sql.transform, base.partitions))})" if base.partitions else ""
        with sql.as_view(rows) as view:
            statement = (
                f"REPLACE TABLE {self._id} USING iceberg {partitions} TBLPROPERTIES "
                f"({sql.properties(retyped.properties)}) AS SELECT * FROM {view} WHERE {self._unmoved()}"
            )
            snapshot = lake.commit(base.name, commit, lambda: lake.spark.sql(statement))
        after, sort_order = lake.table(base.name), retyped.table.sort_order
        if order := [f"{sql.transform(by)} {'DESC' if down else 'ASC'} {nulls}" for by, down, nulls in sort_order]:
            lake.spark.sql(f"ALTER TABLE {self._id} WRITE LOCALLY ORDERED BY {', '.join(order)}")
        for version in (after, *self._overwritten(after)):
            for lost in version.snapshots.values():
                is_since = lost.id not in base.snapshots and lost.committed_at <= snapshot.committed_at
                is_gone = is_since or lost.id not in (*base.snapshots, *after.snapshots)
                if is_gone and not (lost.keeps_rows or lost.commit.action):
                    raise LakehouseError(
                        f"{base.name} was written anew, and that undid another engine's commit of "
                        f"{lost.committed_at:%F %T} UTC. Make that change again. It is snapshot {lost.id} in "
                        f"{version.iceberg.metadata_location}."
                    )
        return snapshot

    def _overwritten(self, after: StoredTable) -> Iterator[StoredTable]:
        """Yield the versions of the table that were committed since the base, and that `after` does not log."""
        metadata, base, newest = self.lake.metadata, self.base, after.iceberg.metadata_location
        folder = newest.rpartition("/")[0]
        logged = [*(entry.metadata_file for entry in after.iceberg.metadata.metadata_log), newest]
        numbers = {ownership.version_of(file) for file in logged}
        first = max(ownership.version_of(base.iceberg.metadata_location), min(numbers))
        if skipped := set(range(first, max(numbers))) - numbers:
            for name in metadata.storage().files(folder):
                if ownership.version_of(name) in skipped:
                    version = StoredTable(base.name, metadata.at(f"{folder}/{name}"))
                    if version.uuid == base.uuid:
                        yield version


def _insert(values: Mapping[str, str]) -> str:
    return f"INSERT ({sql.names(values)}) VALUES ({', '.join(values.values())})"
