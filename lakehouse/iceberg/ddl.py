"""Create a table, or alter it until it is as wanted. Planning needs no Spark, so an unchanged table costs none."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from lakehouse.config.types import Partition, spark_type, widens
from lakehouse.errors import ConfigError, LakehouseError
from lakehouse.iceberg import failures, sql
from lakehouse.iceberg.lake import FORMAT_VERSION, Lake
from lakehouse.iceberg.snapshots import PREFIX, StoredTable

KEPT_METADATA_FILES = 50


@dataclass(frozen=True)
class Wanted:
    name: str
    columns: Mapping[str, str]
    partitions: Sequence[Partition] | None = None
    """None leaves an existing table's partitioning as it is."""
    properties: Mapping[str, str] = field(default_factory=dict)
    renamed: Mapping[str, str] = field(default_factory=dict)
    dropped: Sequence[str] = ()


def ensure(lake: Lake, wanted: Wanted) -> StoredTable:
    stored = lake.find(wanted.name)
    statement = _next_statement(lake, stored, wanted)
    while statement:
        trouble = _try(lake, statement)
        # A racing run may have done the same step first. What counts is that the table moved on.
        stored = lake.find(wanted.name)
        tried, statement = statement, _next_statement(lake, stored, wanted)
        if statement == tried:
            raise LakehouseError(f"Cannot bring {wanted.name} in line with the configuration: {trouble}")
    assert stored
    return stored


def create(lake: Lake, wanted: Wanted) -> StoredTable:
    """Create the table, unless it exists in whatever form."""
    trouble = _try(lake, _creation(lake, wanted))
    if stored := lake.find(wanted.name):
        return stored
    raise LakehouseError(f"Cannot create {wanted.name}: {trouble}")


def check_types(stored: StoredTable, wanted: Wanted) -> None:
    """Refuse a type that the stored column can neither hold nor be widened to."""
    have = {wanted.renamed.get(name, name).lower(): kind for name, kind in stored.columns.items()}
    for name, kind in wanted.columns.items():
        old = have.get(name.lower(), kind)
        if spark_type(old) != spark_type(kind) and not widens(old, kind) and not widens(kind, old):
            raise ConfigError(
                f"{stored.name}.{name} is stored as {old}, and changing it to {kind} could lose values. "
                f"Declare it as {old}, or add a column under a new name."
            )


def _try(lake: Lake, statement: str) -> str:
    """Run the statement, and return what to say if it turns out not to have worked."""
    namespace = f"{sql.name(lake.config.catalog.name)}.{sql.name(lake.config.namespace)}"
    needed = [f"CREATE NAMESPACE IF NOT EXISTS {namespace}"] if statement.startswith("CREATE") else []
    troubles = []
    for step in [*needed, statement]:  # two first runs can both find the namespace missing, and one then fails
        try:
            lake.spark.sql(step)
        except Exception as error:
            if not failures.is_from_spark(error):
                raise
            troubles.append(failures.brief(error))
    return "; then: ".join(troubles) or "the statement had no effect"


def _creation(lake: Lake, wanted: Wanted) -> str:
    columns = ", ".join(f"{sql.name(name)} {spark_type(kind)}" for name, kind in wanted.columns.items())
    partitions = f"PARTITIONED BY ({', '.join(map(_transform, wanted.partitions))})" if wanted.partitions else ""
    listed = _listed(_properties(lake, wanted) | {"format-version": "2"})
    return f"CREATE TABLE {lake.id(wanted.name)} ({columns}) USING iceberg {partitions} TBLPROPERTIES ({listed})"


def _next_statement(lake: Lake, stored: StoredTable | None, wanted: Wanted) -> str | None:
    if stored is None:
        return _creation(lake, wanted)
    if (version := stored.iceberg.metadata.format_version) != 2:
        raise ConfigError(f"{wanted.name} exists as an Iceberg v{version} table. Only v2 tables can be adopted.")
    check_types(stored, wanted)
    change = next(iter(_changes(stored, wanted, _properties(lake, wanted))), None)
    return change and f"ALTER TABLE {lake.id(wanted.name)} {change}"


def _changes(stored: StoredTable, wanted: Wanted, properties: Mapping[str, str]) -> list[str]:
    have = {name.lower(): kind for name, kind in stored.columns.items()}
    changes = [
        f"RENAME COLUMN {sql.name(old)} TO {sql.name(new)}"
        for old, new in wanted.renamed.items()
        if old in stored.columns and new not in stored.columns
    ]
    for name, kind in wanted.columns.items():
        if name.lower() not in have:
            changes.append(f"ADD COLUMN {sql.name(name)} {spark_type(kind)}")
        elif widens(have[name.lower()], kind):
            changes.append(f"ALTER COLUMN {sql.name(name)} TYPE {spark_type(kind)}")
    if wanted.partitions is not None:
        changes += [f"DROP PARTITION FIELD {_transform(p)}" for p in stored.partitions if p not in wanted.partitions]
        changes += [f"ADD PARTITION FIELD {_transform(p)}" for p in wanted.partitions if p not in stored.partitions]
    changes += [f"DROP COLUMN {sql.name(name)}" for name in wanted.dropped if name.lower() in have]
    if differing := {key: value for key, value in properties.items() if stored.properties.get(key) != value}:
        changes.append(f"SET TBLPROPERTIES ({_listed(differing)})")
    return changes


def _properties(lake: Lake, wanted: Wanted) -> dict[str, str]:
    retry = lake.config.retry.commit
    return {
        f"{PREFIX}format": str(FORMAT_VERSION),
        "commit.retry.num-retries": str(retry.retries),
        "commit.retry.min-wait-ms": str(retry.min_wait_ms),
        "commit.retry.max-wait-ms": str(retry.max_wait_ms),
        "commit.retry.total-timeout-ms": str(retry.total_timeout_ms),
        "write.metadata.delete-after-commit.enabled": "true",
        "write.metadata.previous-versions-max": str(KEPT_METADATA_FILES),
        **wanted.properties,
    }


def _transform(partition: Partition) -> str:
    column = sql.name(partition.column)
    if partition.width:
        return f"{partition.transform}({partition.width}, {column})"
    return column if partition.transform == "identity" else f"{partition.transform}s({column})"


def _listed(properties: Mapping[str, str]) -> str:
    return ", ".join(f"{sql.text(key)} = {sql.text(value)}" for key, value in properties.items())
