"""Bring what earlier releases stored to today's storage format. No other module knows formats 1 and 2.

A sync upgrades, and nothing else does. Until then `Lake` refuses the older bookkeeping, so no other code meets any.
A database is upgraded as a whole: all of `STEPS` run, and only then are its tables marked, each raw log after its
companions. So a run that is killed is finished by the next, and an earlier release refuses a table once it is marked.

A step must be safe to repeat, and to run late, after a racing run has finished the upgrade and synced.
"""

import json
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from lakehouse.aws.folder import Folder
from lakehouse.columns.log_columns import DELIVERY_FIELDS, LOG_COLUMNS, QUARANTINE_COLUMNS
from lakehouse.config import Database, Source, Table
from lakehouse.errors import LakehouseError
from lakehouse.formats.capabilities import FORMATS
from lakehouse.formats.deliveries import Delivery
from lakehouse.formats.file_names import delivery_of
from lakehouse.formats.kafka_records import Span
from lakehouse.iceberg import ddl, purge, writers
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import remember, retrying
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.iceberg.writers import statements
from lakehouse.model import FORMAT, RELOADED, SNAPSHOT_DUE, Commit, Entry, Reason, Role, Rules, StoreState, TableState
from lakehouse.replicate import logs
from lakehouse.replicate.checks.advisories import MISSING_COLUMN
from lakehouse.replicate.logs import Log
from lakehouse.replicate.schema import alter
from lakehouse.replicate.state import ledgers
from lakehouse.replicate.state.store import EVENT_FILES, LEDGER_SCHEMA, SHARED_FILES_SCHEMA, TRANSACTION_FILES, Store

logger = logging.getLogger(__name__)

# Format 1 recorded no roles. Each of these columns is in one kind of its tables.
FORMAT_1_ROLES: dict[Role, set[str]] = {
    "raw_log": {"_cdc_batch"},
    "history": {"_cdc_valid_from"},
    "quarantine": {"raw", "layout", "quarantined_at"},
    "files": {"digest", "generation", "held_because"},
}
# Format 2 had a property of the raw log for each of these reasons, which fail these checks.
FORMAT_2_NOTICES = {
    RELOADED: "source_not_reloaded",
    "changes_lost": "changes_count",
    "keys_repeated": "key_fits_load",
    "values_unknown": "values_known",
}


@dataclass(frozen=True)
class Outdated:
    """A database, or a `tables:` entry, with those of its tables whose raw logs are in an older format."""

    lake: Lake
    """One that opens older formats."""
    name: str
    tables: Sequence[Table]
    """Those of a database come from the catalog alone, so they have their names and format, and no other settings."""

    @property
    def database(self) -> Database:
        return self.tables[0].database

    def stored(self, names: Iterable[str]) -> list[StoredTable]:
        """Return those of these tables that exist and are in an older format."""
        return [one for one in map(self.lake.find, names) if one and one.is_outdated]


def upgrade(lake: Lake, names: Sequence[str] = ()) -> dict[str, Exception]:
    """Upgrade what is outdated of the databases that these tables, databases and reports belong to, or of all.

    Returns what stopped each database that is still outdated, by its id. That stops no other.
    """
    failed = {}
    for old in _outdated(lake.opening_older_formats(), names):
        logger.warning("%s: upgrading to storage format %d, which earlier releases refuse", old.name, FORMAT)
        try:
            # An earlier release may log changes until the tables are marked.
            for step in (*STEPS, _mark, _record_deliveries, _remove_replaced_state):
                step(old)
        except Exception as error:
            failed[old.database.id] = error
    return failed


def outdated(lake: Lake) -> list[str]:
    """Return the databases and declared tables that `upgrade` has work for. This changes nothing."""
    return [old.name for old in _outdated(lake.opening_older_formats(), ())]


def _record_roles(old: Outdated) -> None:
    names = [name for table in old.tables for name in _iceberg_tables(old.lake, table)]
    for stored in [*_unlisted_reports(old), *old.stored(names)]:
        if not stored.role:
            by_columns = (role for role, marks in FORMAT_1_ROLES.items() if marks <= set(stored.columns))
            role: Role = "report" if stored.state.report else next(by_columns, "table")
            remember(old.lake, stored.name, TableState(role=role))


def _unlisted_reports(old: Outdated) -> Iterator[StoredTable]:
    """Yield format 1's reports that have left the configuration, since they may return after the upgrade."""
    config = old.lake.config
    if not old.lake.table(old.tables[0].raw_log).role:
        listed = {config.plain_name(name.split(".")) for name in old.lake.tables_in(config.namespace)}
        for name in sorted(listed - set(config.declared_names)):
            with suppress(LakehouseError):  # it is another project's
                yield from (stored for stored in old.stored([name]) if stored.state.report)


def _add_columns(old: Outdated) -> None:
    for table in old.tables:
        wanted: dict[str, Mapping[str, pa.DataType]] = {
            table.raw_log: LOG_COLUMNS,
            table.quarantine: QUARANTINE_COLUMNS,
        }
        for stored in old.stored(wanted):
            assert stored.role
            ddl.ensure(old.lake, ddl.Wanted(stored.name, stored.role, wanted[stored.name]))


def _complete_definitions(old: Outdated) -> None:
    """Store each definition as today's model has it. One that has a version is that already."""

    def attempt(table: Table) -> None:
        log = old.lake.reloaded(table.raw_log)
        stored = json.loads(log.properties["lakehouse.definition"])
        if "version" in stored:
            return
        definition = logs.definition_of(log)
        for name, column in stored.get("columns", {}).items():
            definition.columns[name].unknown_default = column.get("doubt")
        if not stored.get("rules"):  # format 1 kept neither the rules nor the earlier names, and had only these rules
            definition.rules = Rules(
                sequence_by=table.sequence_by,
                previous_key=table.source.previous_key,
                keep_when_null=table.keep_when_null,
            )
            definition.renamed = {was: now for was, now in table.renamed.items() if was not in definition.columns}
        if not definition.first_fingerprint:  # format 1's snapshots do not say which definition they were made under
            definition.first_fingerprint = Log(old.lake, table, log, definition).fingerprint
        time, is_change, _, path = definition.latest_since
        if path:
            definition.latest_since = time, is_change, _delivery(table, path).order, path
        alter.store_definition(old.lake, table, definition.next_version(), replacing=log)

    for table in old.tables:
        retrying(old.lake, table.raw_log, partial(attempt, table))


def _name_raw_logs(old: Outdated) -> None:
    """Let each table say which raw log it follows."""
    for table in old.tables:
        for stored in old.stored([table.name]):
            _set_properties(old.lake, stored.name, TableState(log=old.lake.table(table.raw_log).uuid).written())


def _rename_properties(old: Outdated) -> None:
    for log in old.stored(table.raw_log for table in old.tables):
        if generation := log.properties.get("lakehouse.thinned"):
            _set_properties(old.lake, log.name, TableState(pruned_generation=int(generation)).written())


def _number_quarantined_rows(old: Outdated) -> None:
    """Format 1 left them without a batch, by which a reload tells them from its own."""
    lake = old.lake
    for table in old.tables:
        for bad in old.stored([table.quarantine]):
            if bad.total("records") and not lake.read(bad.name).where("batch IS NULL").isEmpty():
                statements.update(lake, bad.name, {"batch": str(logs.load(lake, table).last_batch)}, "batch IS NULL")


def _record_report_inputs(old: Outdated) -> None:
    """Format 1 recorded the one snapshot that a report had read. Without `inputs`, the report fails its check."""

    def attempt(name: str, table: str) -> None:
        stored = old.lake.reloaded(name)
        written = stored.last_write
        if written and written.commit.inputs is None and (read := written.summary.get("lakehouse.source-snapshot")):
            commit = Commit(action="report", inputs={table: int(read)}, query=written.commit.query)
            writers.replace(old.lake, stored, old.lake.read(name, stored.current_id), commit)

    for table in old.tables:
        for report in old.stored(one.name for one in old.lake.config.reports_on(table)):
            retrying(old.lake, report.name, partial(attempt, report.name, table.name))


def _record_deliveries(old: Outdated) -> None:
    """Give each logged change the order that formats 1 and 2 took from its file's name at every query.

    That writes the raw log anew, and so gives a wide one of format 1 the statistics that it lacked to claim a batch.
    """
    for table in old.tables:
        _set_properties(old.lake, table.raw_log, alter.statistics(alter.FILTERED_COLUMNS))
        retrying(old.lake, table.raw_log, partial(_fill_deliveries, old.lake, table))


def _fill_deliveries(lake: Lake, table: Table) -> None:
    log = lake.table(table.raw_log)
    if not log.total("records"):
        return
    # Not by its snapshot, which would be read with the columns that it had.
    unplaced = lake.read(log.name).where("_cdc_order IS NULL").select("_cdc_file", "_cdc_digest")
    if rows := unplaced.distinct().toArrow().to_pylist():
        rows = [row | _delivery(table, *row.values()).columns for row in rows]
        schema = pa.schema({"_cdc_file": pa.string(), "_cdc_digest": pa.string(), **DELIVERY_FIELDS})
        orders = pa.Table.from_pylist(rows, schema)
        writers.upsert(lake, log, orders, ["_cdc_file", "_cdc_digest"], Commit(action="evolve"))


def _delivery(table: Table, path: str, digest: str | None = None) -> Delivery:
    """Format 2 logged Kafka's records as a file with a sink's name, whose digest said which offsets it stood for."""
    named = re.fullmatch(r"_streams/kafka/(.*\+\d+)\+\d+\.json", path)
    if named and (offsets := re.fullmatch(r"(\d+) to (\d+) at (-?\d+)", digest or "")):
        return Span(named[1], *map(int, offsets.groups())).heading.delivery
    return delivery_of(path, table.source.format)


def _record_offsets(old: Outdated) -> None:
    """Add to each ledger the offsets of all that came from Kafka, and of a sink's last file in each partition."""
    for table in old.tables:
        if not FORMATS[table.source.format].has_log_positions:
            continue
        ledger, wanted = ledgers.recover(old.lake, table), dict[object, Entry]()
        entries = (ledgers.with_offsets(e, _delivery(table, e.file, e.digest)) for e in ledger.taken)
        for entry in sorted((e for e in entries if e.first_offset is not None), key=lambda e: e.first_offset or 0):
            wanted[entry.stream if entry.last_offset is None else entry] = entry
        known = set(ledger.entries.of_files([entry.file for entry in wanted.values()]))
        if new := [entry for entry in wanted.values() if entry not in known]:
            ledgers.index(old.lake, ledger, table, new)


def _fill_store(old: Outdated) -> None:
    """Copy the tables of files, the notices, the cutoff and the index of shared files into the state store."""
    lake, store = old.lake, Store(old.lake, old.database)
    uuid, reasons = store.create().uuid, dict[str, Reason | None]()
    for table in old.tables:
        for log in old.stored([table.raw_log]):
            for index in old.stored([_file_index(table)]):
                if len(store.rows(log.uuid, LEDGER_SCHEMA)) < index.total("records"):
                    store.append(log.uuid, _rows_of(index), table.name)
            reasons |= {f"{log.uuid}.{name}": reason for name, reason in _notices(log.properties)}
            _set_properties(lake, log.name, TableState(store=uuid).written())
    found = {key: value for one in old.stored(_database_tables(old.database)) for key, value in one.properties.items()}
    fields = {"cutoff": found.get("lakehouse.checkpoint"), "rolling_back": found.get("lakehouse.rolling-back")}
    state = StoreState.model_validate({"reason": reasons} | {name: value for name, value in fields.items() if value})
    if not state.written().items() <= store.create().properties.items():
        store.save(state)
    for owner, folder in _shared_indexes(old).items():
        for name in () if store.has_rows(owner) else folder.names():
            with suppress(ValueError):  # it only saves work
                rows = _parquet(pa.BufferReader(folder.read(name) or b""))
                rows = rows.append_column("modified", pa.repeat(0.0, len(rows)))
                store.defer(owner, rows.rename_columns(SHARED_FILES_SCHEMA.names).cast(SHARED_FILES_SCHEMA))
    store.append_deferred()


def _notices(properties: Mapping[str, str]) -> Iterator[tuple[str, Reason]]:
    def read(name: str) -> Any:
        return json.loads(properties.get(f"lakehouse.{name.replace('_', '-')}") or "null")

    for name, check in FORMAT_2_NOTICES.items():
        if notice := read(name):
            is_truncate = notice.pop("is_truncate", False) or notice.get("due_at") == float("inf")
            yield name, Reason(**notice, check=check, truncated_through=0 if is_truncate else None)
    if read("snapshot_due"):
        yield SNAPSHOT_DUE, Reason(text="A snapshot has yet to be judged.", check=None)
    for column in read("dismissed_columns") or ():
        yield MISSING_COLUMN + column, Reason(text="", check="columns_arrive", is_dismissed=True)


def _rows_of(index: StoredTable) -> pa.Table:
    """Return a table of files, the oldest first, so that a later reason still wins. Format 1 had fewer columns."""
    parts = []
    for task in reversed(list(index.iceberg.scan().plan_files())):
        with index.iceberg.io.new_input(task.file.file_path).open() as stream:
            parts.append(_parquet(stream))
    return pa.concat_tables(parts, promote_options="permissive")


def _parquet(stream: Any) -> pa.Table:
    from pyarrow.parquet import ParquetFile

    return ParquetFile(stream).read()


def _remove_replaced_state(old: Outdated) -> None:
    """Remove what the state store has replaced. A table of files goes last: while it is there, this is done again."""
    lake, config = old.lake, old.lake.config
    for folder in _shared_indexes(old).values():
        for name in folder.names():
            folder.remove(name)
    if old.database.cuts_table:
        Folder(config, f"{config.warehouse}/_idle_tables/{config.namespace}").remove(f"{old.name}.json")
    for stored in map(lake.find, [*_database_tables(old.database), *map(_file_index, old.tables)]):
        if stored and stored.role in ("files", "cutoff"):
            _drop(lake, stored)


def _drop(lake: Lake, stored: StoredTable) -> None:
    """Drop the table. A role that may not, as the Glue job's, empties it, since no erase would reach its rows."""
    trouble = ddl.trouble_with(lake, f"DROP TABLE IF EXISTS {lake.id(stored.name)}{' PURGE' * stored.allows_expiry}")
    if trouble and lake.find(stored.name):  # a racing run may have dropped it
        logger.warning("%s is no longer used, and cannot be dropped. Drop it: %s", stored.name, trouble)
        statements.delete(lake, stored.name)
        if stored.allows_expiry and not lake.can.does_upkeep:
            purge.purge(lake, stored.name, lambda _: True)
        remember(lake, stored.name, TableState(role=None))


def _file_index(table: Table) -> str:
    return f"{table.raw_log.removesuffix('_raw_cdc')}_files"


def _database_tables(database: Database) -> list[str]:
    cuts = database.cuts_table
    return [cuts, f"{cuts.removesuffix('cuts')}cutoff"] if cuts else []


def _shared_indexes(old: Outdated) -> dict[str, Folder]:
    config = old.lake.config
    place = f"{config.warehouse}/_shared_files/{config.namespace}/{old.name}"
    folders = {TRANSACTION_FILES: Folder(config, place), EVENT_FILES: Folder(config, f"{place}.events")}
    return folders if old.database.cuts_table else {}


STEPS: list[Callable[[Outdated], None]] = [
    _record_roles,
    _add_columns,
    _complete_definitions,
    _name_raw_logs,
    _rename_properties,
    _record_report_inputs,
    _record_deliveries,
    _number_quarantined_rows,
    _fill_store,
    _record_offsets,
]


def _mark(old: Outdated) -> None:
    names = _database_tables(old.database)
    for stored in old.stored([*names, *(name for table in old.tables for name in _iceberg_tables(old.lake, table))]):
        remember(old.lake, stored.name, TableState(format=FORMAT))


def _iceberg_tables(lake: Lake, table: Table) -> list[str]:
    """Return all that may have been stored for the table, its raw log last."""
    reports = [report.name for report in lake.config.reports_from([table.name])]
    return [table.name, *reports, table.history_table, table.quarantine, _file_index(table), table.raw_log]


def _outdated(lake: Lake, names: Sequence[str]) -> Iterator[Outdated]:
    config, named = lake.config, set(names)
    for report in reversed(config.reports.values()):
        named.update(report.inputs if report.name in named else ())
    for table in config.tables.values():
        if (not names or table.name in named) and _outdated_log(lake, table.database, table.raw_log):
            yield Outdated(lake, table.name, [table])
    named |= {one.database.name for name in named for one in config.table_ids(name)}
    named |= {name for name, database in config.databases.items() if database.cuts_table in named}
    for name in config.databases:
        if (not names or name in named) and (tables := list(_outdated_tables_of(lake, name))):
            yield Outdated(lake, name, tables)


def _outdated_tables_of(lake: Lake, database: str) -> Iterator[Table]:
    prefix = f"{lake.config.namespace}_"
    for name in sorted(lake.tables_in(prefix + database)):
        log = _outdated_log(lake, lake.config.databases[database], name) if name.endswith("_raw_cdc") else None
        definition = log and log.state.definition
        if definition and (found := definition.found_at) and found.database == database:
            full_loads = definition.rules.full_loads if definition.rules else None
            source = Source.model_construct(path="", format=found.format, full_loads=full_loads)
            table_id = lake.config.databases[database].table_id(found.source_name)
            yield Table.found(
                table_id, {"source": source, "key": [], "columns": {}}, lake.config.file.parent, found.folder
            )


def _outdated_log(lake: Lake, database: Database, name: str) -> StoredTable | None:
    """Return the raw log if its upgrade has not finished. That of a table which today's format has synced has."""
    stem = name.removesuffix("_raw_cdc")
    with suppress(LakehouseError):  # the table's own work meets that again, and reports it
        if stem.removeprefix(database.bookkeeping_prefix) in Store(lake, database).state.last_sync:
            return None
        if (log := lake.find(name)) and (log.is_outdated or lake.find(f"{stem}_files", "files")):
            return log
    return None


def _set_properties(lake: Lake, table: str, properties: Mapping[str, str]) -> None:
    if not properties.items() <= lake.table(table).properties.items():
        retrying(lake, table, lambda: lake.set_properties(table, properties))
