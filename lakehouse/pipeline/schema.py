"""Create a table's Iceberg tables, and evolve them as the configuration and the files change."""

from collections.abc import Mapping

from pydantic import BaseModel

from lakehouse.config import Table
from lakehouse.config.types import Partition, spark_type, widens
from lakehouse.errors import ConfigError
from lakehouse.iceberg import ddl, writes
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import PREFIX, StoredTable
from lakehouse.sources.layout import Shape

LOG_COLUMNS = {
    "_cdc_op": "string",  # I, U, D, T (truncate) or E (erased)
    "_cdc_file": "string",
    "_cdc_line": "bigint",
    "_cdc_load": "boolean",
    "_cdc_position": "string",
    "_cdc_committed_at": "timestamp",
    "_cdc_unchanged": "string",  # a JSON array of column names
    "_cdc_digest": "string",
    "_cdc_batch": "bigint",
    "_cdc_generation": "bigint",
    "_cdc_ingested_at": "timestamp",
    "_cdc_day": "date",
}
QUARANTINE_COLUMNS = {
    **{"file": "string", "line": "bigint", "raw": "string", "reason": "string"},
    **{"key": "string", "layout": "string", "quarantined_at": "timestamp"},
}
INDEX_COLUMNS = {
    **{"file": "string", "stamp": "string", "digest": "string"},
    **{"batch": "bigint", "generation": "bigint", "held_because": "string"},
}


class Definition(BaseModel):
    """What the configuration said before, kept on the raw log so that an edit can be understood."""

    key: list[str]
    declared: dict[str, str]
    layouts: list[list[str]]
    log_only: list[str]
    dropped: list[str]


def prepare(lake: Lake, table: Table, found: Mapping[str, str] | None = None) -> Shape:
    """Bring the tables in line with the configuration, and with columns `found` in files. Usually a no-op."""
    log, stored = lake.find(table.raw_log), lake.find(table.name)
    definition = _revise(_definition(log), table)
    columns = table.columns | table.log_only_columns
    learnt = {table.renamed.get(name, name): kind for name, kind in (log.columns if log else {}).items()}
    for name, kind in [*learnt.items(), *(found or {}).items()]:
        if name not in LOG_COLUMNS and (name not in columns or widens(columns[name], kind)):
            columns[name] = kind
    hidden = [*definition.log_only, *definition.dropped]
    wanted_log = ddl.Wanted(
        table.raw_log,
        columns | LOG_COLUMNS,
        [Partition("_cdc_day")],
        {
            f"{PREFIX}definition": definition.model_dump_json(),
            "write.distribution-mode": "none",
            # Written once for every change and seldom read, so the log is tuned for writing.
            "write.parquet.compression-codec": "zstd",
            "write.parquet.compression-level": "1",
            "write.parquet.row-group-size-bytes": str(8 * 2**20),  # a row group is the least that a core can read
            "write.parquet.stats-enabled.column._cdc_digest": "false",
            **_plain_encoding(table, "_cdc_line"),
        },
        table.renamed,
    )
    shown = {name: kind for name, kind in columns.items() if name not in hidden}
    wanted = ddl.Wanted(
        table.name,
        shown,
        None if table.partition_by is None else table.partitions,
        _write_properties(table),
        table.renamed,
        definition.dropped,
    )
    if stored:
        ddl.check_types(stored, wanted)  # before the raw log changes, so that a refusal changes nothing
    ddl.ensure(lake, wanted_log)
    stored = ddl.ensure(lake, wanted)
    ddl.ensure(lake, ddl.Wanted(table.quarantine, QUARANTINE_COLUMNS))
    ddl.ensure(lake, ddl.Wanted(table.file_index, INDEX_COLUMNS))
    if stored.current and stored.current.schema_id not in (None, stored.iceberg.metadata.current_schema_id):
        # A snapshot is read with the columns it had, and reports read snapshots.
        retrying(lake, table.name, lambda: writes.stamp(lake, table.name, {"action": "evolve"}))
    older = [[table.renamed.get(name, name) for name in layout] for layout in table.source.older_layouts]
    if unknown := {name for layout in older for name in layout} - set(columns):
        raise ConfigError(f"{table.name}: `source.older_layouts` names `{min(unknown)}`. Add it to `columns`.")
    return Shape(table, columns, [*definition.layouts, *older], frozenset(hidden))


def _write_properties(table: Table) -> dict[str, str]:
    properties = {"write.delete.granularity": "file", "commit.manifest.min-count-to-merge": "16"}
    for command in ("merge", "update", "delete"):
        properties |= {f"write.{command}.mode": table.write_mode, f"write.{command}.isolation-level": table.isolation}
    return properties | _plain_encoding(table) | table.properties


def _plain_encoding(table: Table, *more: str) -> dict[str, str]:
    """A dictionary of values that never repeat only slows writing and reading."""
    distinct = [*(table.key if len(table.key) == 1 else []), *more]
    properties = {f"write.parquet.dict-encoding-enabled.column.{column}": "false" for column in distinct}
    return properties | {"write.parquet.dict-size-bytes": str(128 * 1024)}


def _definition(log: StoredTable | None) -> Definition | None:
    recorded = log and log.fact("definition")
    return Definition.model_validate_json(recorded) if recorded else None


def _revise(before: Definition | None, table: Table) -> Definition:
    before = before or Definition(key=table.key, declared=table.columns, layouts=[], log_only=[], dropped=[])

    def current(names: list[str]) -> list[str]:
        return [table.renamed.get(name, name) for name in names]

    if set(current(before.key)) != set(table.key):
        raise ConfigError(
            f"{table.name}: the key was ({', '.join(before.key)}), and its rows were merged by that. "
            "Restore it, or declare a new table with the new key."
        )
    declared = dict(zip(current(list(before.declared)), before.declared.values(), strict=True))
    for name, old in declared.items():
        new = table.columns.get(name, old)
        if spark_type(old) != spark_type(new) and not widens(old, new):
            raise ConfigError(
                f"{table.name}.{name} was {old}, and changing it to {new} could lose values. "
                "Restore it, or add a column under a new name."
            )
    gone = [name for name in declared if name not in table.columns]
    if gone and (added := [name for name in table.columns if name not in declared]):
        raise ConfigError(
            f"{table.name}: `{gone[0]}` is gone and `{added[0]}` is new. If it was renamed, add "
            f"`renamed: {{{gone[0]}: {added[0]}}}`. If not, make one of the two changes and sync before the other."
        )
    layouts = dict.fromkeys([tuple(table.columns), *(tuple(current(layout)) for layout in before.layouts)])
    return Definition(
        key=table.key,
        declared=table.columns,
        layouts=[list(layout) for layout in layouts],
        log_only=sorted({*current(before.log_only), *table.log_only_columns} - set(table.columns)),
        dropped=sorted({*before.dropped, *gone} - set(table.columns)),
    )
