"""Create a table's Iceberg tables, and alter them as its definition evolves.

The raw log's columns change first, then its definition, then the table. Each step can be repeated, so a run that is
killed half-way is finished by the next. A definition only ever replaces the version that it was evolved from.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from lakehouse.columns.column_names import simplified
from lakehouse.columns.column_types import stored, widens
from lakehouse.columns.log_columns import LOG_COLUMNS, QUARANTINE_COLUMNS
from lakehouse.config import Table
from lakehouse.config.table import Partition
from lakehouse.errors import ConflictError
from lakehouse.formats.capabilities import FORMATS
from lakehouse.formats.file_names import is_full_load
from lakehouse.iceberg import casts, ddl, sql, writers
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.iceberg.writers import statements
from lakehouse.iceberg.writers.manifests import INFERRED_STATISTICS
from lakehouse.model import Commit, Definition, Reason, TableState
from lakehouse.model.evidence import Evidence, Files
from lakehouse.model.evolution import evolve_schema, privacy_of
from lakehouse.model.rewrites import PossibleRewrite
from lakehouse.replicate import logs
from lakehouse.replicate.logs import Log
from lakehouse.replicate.schema import refusals
from lakehouse.replicate.state import store

FILTERED_COLUMNS = (
    *("_cdc_batch", "_cdc_op", "_cdc_load", "_cdc_unchanged", "_cdc_erased_op", "_cdc_columns"),
    *("_cdc_position", "_cdc_committed_at", "_cdc_snapshot", "_cdc_blanked"),
    *("_cdc_order", "_cdc_kind", "_cdc_is_late", "_cdc_offset", "_cdc_written_at"),
)
# For tables that small batches are merged into. A row group is the least that a reader can skip to.
FEW_KEYS_AT_A_TIME = {
    "write.delete.granularity": "file",
    "commit.manifest.min-count-to-merge": "16",
    "write.parquet.row-group-size-bytes": str(4 * 2**20),
}


def apply_settings(lake: Lake, table: Table, is_reload: bool = False, lifts_privacy: bool = False) -> Log:
    """Bring the Iceberg tables in line with the settings and the source's schema, and return the raw log.

    A sync calls this once for a table, and it usually commits nothing. A reload reads every value again, so it may
    change a type that the logged values do not fit. Raises ConfigError for an edit that is refused.
    """

    def attempt() -> Log:
        merged, before = lake.find(table.name), logs.find(lake, table)
        has_rows = any(one and one.total("records") for one in (merged, before and before.stored))
        previous = before.definition if before else Definition()
        definition, rewritten = evolve_schema(previous, _evidence(table, before, has_rows))
        refusals.check_existing_tables(lake, table, before, merged, definition)
        if before and not lifts_privacy:
            refusals.check_still_private(before, definition.privacy)
        if before and before.stored.total("records"):
            for name in refusals.check_edits(before, merged, definition, is_reload):
                _ask_for_reload(before, f"A reload changed the type of `{name}` and did not finish, so it has nulls")
        elif before and merged and definition.privacy != previous.privacy:  # no file has come since it was adopted
            _notice_private_rows(before, merged)
        log = _evolve_log(lake, table, before, definition, rewritten)
        if merged and not merged.role:
            _notice_private_rows(log, merged)
        align_table(log)
        ddl.ensure(lake, ddl.Wanted(table.quarantine, "quarantine", QUARANTINE_COLUMNS))
        return log

    return retrying(lake, table.raw_log, attempt)[0]


def has_settings(log: Log) -> bool:
    """Whether the log's definition is that of this run's settings. A racing run may have stored others."""
    return evolve_schema(log.definition, _evidence(log.table, log, has_rows=True))[0] is log.definition


def apply_files(log: Log, files: Files) -> Log:
    """Return the raw log with the columns that a batch of files needs. If they show nothing new, nothing is altered."""

    def attempt() -> Log:
        before = reloaded(log)
        evidence = replace(_evidence(log.table, before, has_rows=True), files=files)
        definition, rewritten = evolve_schema(before.definition, evidence)
        if definition is before.definition and not rewritten:
            return before
        after = _evolve_log(log.lake, log.table, before, definition, rewritten)
        align_table(after)
        return after

    return retrying(log.lake, log.stored.name, attempt)[0]


def reloaded(log: Log) -> Log:
    """Return the raw log as it is now, for a writer that has applied its settings.

    What another run has stored since stands, because it may have newer settings. Ours are applied again only where
    rows could not be written otherwise: the privacy differs, or that run has altered the columns only in part.
    """
    now = logs.load(log.lake, log.table)
    if now.definition.privacy == privacy_of(log.table, now.definition.columns) and set(now.columns) <= set(
        now.stored.columns
    ):
        return now
    return apply_settings(log.lake, log.table)


def align_table(log: Log) -> None:
    """Create the table, or give it the columns of its raw log's definition.

    A column that needs another type, or values for its earlier rows, is left to the merge's next commit.
    """
    lake, table, definition = log.lake, log.table, log.definition
    if not (table.knows_key and log.table_types and set(log.key) <= set(log.columns)):  # no file has named them yet
        return
    properties = dict(FEW_KEYS_AT_A_TIME)
    for command in ("merge", "update", "delete"):
        properties |= {f"write.{command}.mode": table.write_mode, f"write.{command}.isolation-level": table.isolation}
    renamed = _renames(table, definition)
    wanted = ddl.Wanted(
        table.name,
        "table",
        log.table_types,
        None if table.partition_by is None else table.partitions,
        properties | _plain_encoding(log.key) | table.properties | TableState(log=log.stored.uuid).written(),
        {old: new for old, new in definition.renamed.items() if old not in definition.columns} | renamed,
        [*definition.dropped, *definition.privacy.exclude_columns, *renamed],
    )
    if existing := lake.find(table.name):
        _join_renamed(lake, existing, renamed)
    merged = ddl.ensure(lake, wanted)
    if len(merged.iceberg.schema().field_ids) > INFERRED_STATISTICS:
        key = [name for name in merged.columns if name.lower() in map(str.lower, log.key)]
        merged = ddl.ensure(lake, replace(wanted, properties=statistics(key) | dict(wanted.properties)))
    if merged.has_newer_columns:
        retrying(lake, table.name, lambda: writers.stamp(lake, lake.table(table.name), Commit(action="evolve")))


def table_lags(log: Log, table: StoredTable | None) -> bool:
    """Whether the table is missing, or lacks a column or a widening of its raw log's, and so needs `align_table`."""
    have = {name.lower(): stored(kind) for name, kind in table.columns.items()} if table else {}
    wanted = {name.lower(): stored(kind) for name, kind in log.table_types.items()}
    return any(name not in have or widens(have[name], kind) for name, kind in wanted.items())


def store_definition(lake: Lake, table: Table, definition: Definition, replacing: StoredTable | None) -> None:
    """Store the definition. Raises ConflictError unless the raw log still has the one that it had in `replacing`."""
    new, old = TableState(definition=definition).written(), replacing.properties if replacing else {}
    lake.set_properties(table.raw_log, new, expected={key: old.get(key) for key in new})


def notice_missing_values(before: Log, definition: Definition) -> None:
    """Fail a check if the new settings let in values that were kept out of the log, since it cannot give them back."""
    was, now, table = before.definition.privacy, definition.privacy, before.table
    private = {table.renamed.get(name, name) for name in (*was.exclude_columns, *was.mask)}
    hashed = {table.renamed.get(name, name) for name in was.hashed}
    opened = sorted(name for name in private if not now.keeps_private(name, name in hashed))
    if before.stored.total("records") and (opened or now.has_other_key(was) or was.where not in (None, now.where)):
        setting = f"`{opened[0]}`" if opened else "`where` or `mask_key`"
        trouble = f"Earlier rows were stored under other settings for {setting}, so they differ from newer ones"
        _ask_for_reload(before, trouble)


def statistics(columns: Sequence[str | None]) -> dict[str, str]:
    """Return the properties that keep these columns' bounds in the manifests. Two orders may differ only at the end."""
    return {
        f"write.metadata.metrics.column.{name}": "full" if name == "_cdc_order" else "truncate(64)" for name in columns
    }


def _evidence(table: Table, log: Log | None, has_rows: bool) -> Evidence:
    next_batch = log.last_batch + 1 if log else 1
    return Evidence(table, FORMATS[table.source.format].has_log_positions, next_batch, has_rows)


def _evolve_log(
    lake: Lake, table: Table, before: Log | None, definition: Definition, rewritten: Sequence[PossibleRewrite]
) -> Log:
    """All that follows from a new definition is done before it is stored, since no later run would know to do it."""
    is_new = not before or definition is not before.definition
    if before and is_new and lake.reloaded(table.raw_log).state.definition != before.stored.state.definition:
        raise ConflictError("another run has just changed the columns")
    if before:
        before.set_reasons({one.name: Reason(through=before.last_batch + 1, **one._asdict()) for one in rewritten})
    if before and is_new:
        definition = _set_columns_aside(before, definition)
        _mark_full_loads(before, definition)
        _forget_quarantined_keys(before, definition)
        notice_missing_values(before, definition)
    at_creation = TableState()
    if not before:
        today = datetime.now(UTC).date()
        at_creation = TableState(definition=definition, created_on=today, store=store.for_new_log(lake, table))
    log = _ensure_log(lake, table, definition, at_creation)
    if is_new and log.state.definition != definition:
        store_definition(lake, table, definition, replacing=before.stored if before else None)
        log = lake.table(table.raw_log)
    return Log(lake, table, log, logs.definition_of(log))


def _ensure_log(lake: Lake, table: Table, definition: Definition, at_creation: TableState) -> StoredTable:
    columns = definition.logged_types | LOG_COLUMNS
    filtered = [name for name in (*FILTERED_COLUMNS, definition.rules.sequence_by, *definition.key) if name in columns]
    properties = {
        "write.distribution-mode": "none",
        # Written once for every change and seldom read, so the log is tuned for writing.
        "write.parquet.compression-codec": "zstd",
        "write.parquet.compression-level": "1",
        "write.parquet.row-group-size-bytes": str(8 * 2**20),  # a row group is the least that a core can read
        "write.parquet.stats-enabled.column._cdc_digest": "false",
        **statistics(filtered),
        **_plain_encoding(definition.key, "_cdc_line"),
    }
    wanted = ddl.Wanted(
        table.raw_log,
        "raw_log",
        columns,
        [Partition("_cdc_day")],
        properties,
        _renames(table, definition),
        definition.privacy.exclude_columns,
        at_creation.written(),
    )
    return ddl.ensure(lake, wanted)


def _renames(table: Table, definition: Definition) -> dict[str, str]:
    """Return the settings' renames, but for any that a run with newer settings has taken back."""
    return {old: new for old, new in table.renamed.items() if new in definition.columns}


def _set_columns_aside(before: Log, definition: Definition) -> Definition:
    """Rename each stored column that cannot become what the definition says. `Log.rows` then reads it in the new."""
    lake, table, have = before.lake, before.table, before.stored.columns
    types, former, renamed = definition.logged_types, dict(definition.former), _renames(table, definition)
    for name in before.columns:
        new = renamed.get(name, name)
        if name not in have or new not in types:
            continue
        is_joined = name != new and new in have
        if is_joined or not (have[name] == stored(types[new]) or widens(have[name], stored(types[new]))):
            aside = f"_cdc_{'joined' if is_joined else 'was'}_{len(former) + 1}_{name}"
            former[aside] = new
            statement = f"ALTER TABLE {lake.id(table.raw_log)} RENAME COLUMN {sql.name(name)} TO {sql.name(aside)}"
            try:
                lake.spark.sql(statement)
            except Exception:
                if aside not in lake.table(table.raw_log).columns:  # otherwise a racing run did it first
                    raise
    return definition.model_copy(update={"former": former})


def _mark_full_loads(before: Log, definition: Definition) -> None:
    """Let the files that were taken follow an edit of `source.full_loads`."""
    lake, name, patterns = before.lake, before.stored.name, definition.rules.full_loads
    if patterns == before.rules.full_loads or not before.stored.total("records"):
        return
    files = lake.read(name).select("_cdc_file", "_cdc_load").distinct().collect()
    for is_load in (True, False):
        if wrong := [path for path, was in files if was != is_load and is_full_load(path, patterns) == is_load]:
            statements.update(lake, name, {"_cdc_load": str(is_load)}, f"_cdc_file IN ({sql.texts(wrong)})")


def _forget_quarantined_keys(before: Log, definition: Definition) -> None:
    """Keys in another form would hide their rows from an erase. Without one, it goes by a row's text."""
    lake, name, types = before.lake, before.table.quarantine, definition.logged_types
    is_same = [before.columns.get(column) for column in before.key] == [types.get(column) for column in definition.key]
    bad = None if is_same and before.key == definition.key else lake.find(name, "quarantine")
    if bad and bad.total("records"):
        statements.update(lake, name, {"key": "NULL"})


def _join_renamed(lake: Lake, merged: StoredTable, renamed: Mapping[str, str]) -> None:
    """Before an old name is dropped, move its values over, since an adopted table has rows that the log lacks."""
    for old, new in renamed.items():
        if {old, new} <= set(merged.columns) and merged.total("records"):
            value = casts.converted(sql.name(old), merged.columns[old], merged.columns[new])
            statements.update(
                lake, merged.name, {new: value}, f"{sql.name(new)} IS NULL AND {sql.name(old)} IS NOT NULL"
            )


def _notice_private_rows(log: Log, adopted: StoredTable) -> None:
    """Only its owner knows whether an adopted table's rows were masked and filtered already, so they are left alone."""
    table = log.table
    private = {simplified(table.renamed.get(name, name)) for name in (*table.exclude_columns, *table.mask)}
    columns = {simplified(table.renamed.get(name, name)) for name in adopted.columns}
    if adopted.total("records") and (table.where or private & columns):
        text = (
            "The table was adopted with rows that were stored without its privacy settings, so it and its earlier "
            "snapshots may hold private values. Remove those, unless the earlier job left them out. "
            f"Then run `lakehouse dismiss {table.name}`."
        )
        _post(log, text)


def _ask_for_reload(log: Log, trouble: str) -> None:
    _post(log, f"{trouble}. Run `lakehouse reload {log.table.name}` to read the files again.")


def _post(log: Log, text: str) -> None:
    log.set_reasons({"values_unknown": Reason(text=text, check="values_known", generation=log.last_generation())})


def _plain_encoding(key: Sequence[str], *more: str) -> dict[str, str]:
    """A dictionary of values that never repeat only slows writing and reading."""
    distinct = [*(key if len(key) == 1 else []), *more]
    properties = {f"write.parquet.dict-encoding-enabled.column.{column}": "false" for column in distinct}
    return properties | {"write.parquet.dict-size-bytes": str(128 * 1024)}
