"""Create a table, or alter it until it is as wanted. Planning needs no Spark, so an unchanged table costs none."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import pyarrow as pa

from lakehouse.columns.column_types import spark_sql, stored, widens
from lakehouse.config.table import Partition
from lakehouse.errors import ConfigError, ConflictError, LakehouseError
from lakehouse.iceberg import registry, sql
from lakehouse.iceberg.catalogs import ownership
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.iceberg.spark import failures
from lakehouse.model import FORMAT, Commit, Role, TableState

if TYPE_CHECKING:
    from pyspark.sql import DataFrame

KEPT_METADATA_FILES = 50


@dataclass(frozen=True)
class Wanted:
    """A table as `ensure` is to leave it."""

    name: str
    role: Role
    columns: Mapping[str, pa.DataType]
    partitions: Sequence[Partition] | None = None
    """None leaves an existing table's partitioning as it is."""
    properties: Mapping[str, str] = field(default_factory=dict)
    renamed: Mapping[str, str] = field(default_factory=dict)
    dropped: Sequence[str] = ()
    at_creation: Mapping[str, str] = field(default_factory=dict)
    """Properties that a new table gets, and that an existing one keeps as it has them."""


def ensure(lake: Lake, wanted: Wanted) -> StoredTable:
    """Add, widen, rename and drop what differs. A column that cannot be widened to its type is left as it is."""
    table = lake.find(wanted.name)
    statement = _next_statement(lake, table, wanted)
    while statement:
        trouble = _try(lake, wanted, statement)
        # A racing run may have done the same step first. What counts is that the table moved on.
        table = lake.find(wanted.name)
        tried, statement = statement, _next_statement(lake, table, wanted)
        if statement == tried:
            raise LakehouseError(f"Cannot bring {wanted.name} in line with the configuration: {trouble}")
    assert table
    return table


def define(
    lake: Lake, table: str, role: Role, rows: DataFrame, commit: Commit, state: TableState, exists: bool
) -> Snapshot:
    """Create or replace an unpartitioned table, with the columns that Spark gives these rows."""
    writer = rows.writeTo(lake.id(table)).using("iceberg").tableProperty("format-version", "2")
    for key, value in (standard_properties(lake, role) | state.written()).items():
        writer = writer.tableProperty(key, value)
    if not exists and not lake.can.stages_creation:
        ensure(lake, Wanted(table, role, {"placeholder": pa.int32()}))
    if exists or not lake.can.stages_creation:
        return lake.commit(table, commit, writer.replace)
    create_namespace(lake, table)
    try:
        return lake.commit(table, commit, writer.create)
    except Exception as error:
        if failures.is_from_spark(error) and lake.find(table):
            raise ConflictError("another run created the table first") from error
        raise


def check_role(table: StoredTable | None, role: Role) -> None:
    """Refuse a table that only has the name of one of ours. Only the merged table may be adopted."""
    if table and table.role != role and (table.role or role != "table"):
        raise ConfigError(
            f"{table.name} exists, and is not a {role.replace('_', ' ')} table of ours. Rename one of the two."
        )


def mistyped(table: StoredTable, columns: Mapping[str, pa.DataType]) -> list[str]:
    """Return the columns that the table has in a type which can neither hold the given one nor be widened to it."""
    have = {name.lower(): stored(kind) for name, kind in table.columns.items()}
    wanted = {name: stored(kind) for name, kind in columns.items() if name.lower() in have}
    return [name for name, kind in wanted.items() if not are_compatible(have[name.lower()], kind)]


def are_compatible(one: pa.DataType, other: pa.DataType) -> bool:
    return one == other or widens(one, other) or widens(other, one)


def create_namespace(lake: Lake, table: str) -> str | None:
    """Try to create the table's namespace, and return any trouble. Of two first runs that both try, one may fail."""
    namespace = lake.config.locate(table)[0]
    registry.require_registered(lake, namespace)
    return trouble_with(lake, f"CREATE NAMESPACE IF NOT EXISTS {lake.namespace_id(namespace)}")


def _try(lake: Lake, wanted: Wanted, statement: str) -> str:
    """Run the statement, and return what to say if it turns out not to have worked."""
    earlier = create_namespace(lake, wanted.name) if statement.startswith("CREATE") else None
    return "; then: ".join(filter(None, [earlier, trouble_with(lake, statement)])) or "the statement had no effect"


def trouble_with(lake: Lake, statement: str) -> str | None:
    """Run the statement, and return why Spark refused it, if it did."""
    try:
        lake.spark.sql(statement)
    except Exception as error:
        if not failures.is_from_spark(error):
            raise
        return failures.brief(error)
    return None


def _creation(lake: Lake, wanted: Wanted) -> str:
    columns = ", ".join(f"{sql.name(name)} {spark_sql(kind)}" for name, kind in wanted.columns.items())
    partitions = f"PARTITIONED BY ({', '.join(map(sql.transform, wanted.partitions))})" if wanted.partitions else ""
    listed = sql.properties(_properties(lake, wanted) | {**wanted.at_creation, "format-version": "2"})
    return f"CREATE TABLE {lake.id(wanted.name)} ({columns}) USING iceberg {partitions} TBLPROPERTIES ({listed})"


def _next_statement(lake: Lake, table: StoredTable | None, wanted: Wanted) -> str | None:
    if table is None:
        return _creation(lake, wanted)
    check_role(table, wanted.role)
    if (version := table.iceberg.metadata.format_version) != 2:
        raise ConfigError(f"{wanted.name} exists as an Iceberg v{version} table. Only v2 tables can be adopted.")
    properties = _properties(lake, wanted)
    if table.is_outdated:  # only the upgrade may say that it no longer is
        properties |= TableState(format=table.state.format).written()
    change = next(_changes(table, wanted, properties), None)
    return f"ALTER TABLE {lake.id(wanted.name)} {change}" if change else None


def _changes(table: StoredTable, wanted: Wanted, properties: Mapping[str, str]) -> Iterator[str]:
    have = {name.lower(): stored(kind) for name, kind in table.columns.items()}
    for old, new in wanted.renamed.items():
        if old in table.columns and new not in table.columns:
            yield f"RENAME COLUMN {sql.name(old)} TO {sql.name(new)}"
    if added := [f"{sql.name(n)} {spark_sql(kind)}" for n, kind in wanted.columns.items() if n.lower() not in have]:
        yield f"ADD COLUMNS ({', '.join(added)})"
    for name, kind in wanted.columns.items():
        if widens(have[name.lower()], stored(kind)):
            yield from _widenings(sql.name(name), have[name.lower()], stored(kind))
    if wanted.partitions is not None:
        yield from (f"DROP PARTITION FIELD {sql.transform(p)}" for p in table.partitions if p not in wanted.partitions)
        yield from (f"ADD PARTITION FIELD {sql.transform(p)}" for p in wanted.partitions if p not in table.partitions)
    unwanted = have.keys() - {name.lower() for name in wanted.columns}
    yield from (f"DROP COLUMN {sql.name(name)}" for name in wanted.dropped if name.lower() in unwanted)
    if differing := {key: value for key, value in properties.items() if table.properties.get(key) != value}:
        yield f"SET TBLPROPERTIES ({sql.properties(differing)})"


def _widenings(path: str, old: pa.DataType, new: pa.DataType) -> Iterator[str]:
    if pa.types.is_map(old):
        yield from _widenings(f"{path}.value", old.item_type, new.item_type)
    elif pa.types.is_list(old):
        yield from _widenings(f"{path}.element", old.value_type, new.value_type)
    elif pa.types.is_struct(old):
        for member in new:
            if member.name in old.names:
                yield from _widenings(f"{path}.{sql.name(member.name)}", old.field(member.name).type, member.type)
            else:
                yield f"ADD COLUMN {path}.{sql.name(member.name)} {spark_sql(member.type)}"
    elif old != new:
        yield f"ALTER COLUMN {path} TYPE {spark_sql(new)}"


def _properties(lake: Lake, wanted: Wanted) -> dict[str, str]:
    return {**standard_properties(lake, wanted.role), **wanted.properties}


def standard_properties(lake: Lake, role: Role) -> dict[str, str]:
    """Return the properties that every table of ours has."""
    retry = lake.config.retry.commit
    is_read_by_file = role in ("raw_log", "quarantine", "state", "cuts")  # so it must have no delete files
    return {
        **{f"write.{command}.mode": "copy-on-write" for command in ("merge", "update", "delete") if is_read_by_file},
        **TableState(format=FORMAT, role=role).written(),
        **ownership.mark(lake.config).written(),
        "commit.retry.num-retries": str(retry.retries),
        "commit.retry.min-wait-ms": str(retry.min_wait_ms),
        "commit.retry.max-wait-ms": str(retry.max_wait_ms),
        "commit.retry.total-timeout-ms": str(retry.total_timeout_ms),
        "write.metadata.delete-after-commit.enabled": "false" if lake.can.shares_files else "true",
        "write.metadata.previous-versions-max": str(KEPT_METADATA_FILES),
    }
