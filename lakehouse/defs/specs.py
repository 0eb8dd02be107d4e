"""What Dagster knows of each asset before any run: its place in the graph, its columns, lineage and checks."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import dagster as dg
import pyarrow as pa
import sqlglot
from sqlglot import exp
from sqlglot.lineage import lineage

from lakehouse.columns.column_types import spell
from lakehouse.columns.log_columns import HISTORY_COLUMNS, LOG_COLUMNS, QUARANTINE_COLUMNS
from lakehouse.config import Config, Database, Report, Table
from lakehouse.config.base import Placement
from lakehouse.config.query import Reference, dialect
from lakehouse.defs import naming
from lakehouse.defs.naming import asset_key, named
from lakehouse.iceberg import sql
from lakehouse.model.finding import CHECKS, Asset, checks_on

Spec = dg.AssetSpec | dg.AssetCheckSpec
Columns = Mapping[str, str | pa.DataType]
Lineage = Mapping[str, list[tuple[str, str]]]
"""For each column, the tables and columns that it comes from."""
ROLE_TAG = "lakehouse/role"
KINDS = {
    "table": {"table", "iceberg", "spark"},
    "history": {"table", "iceberg", "spark"},
    "report": {"report", "iceberg", "spark"},
    "shares": {"aws"},
}
"""By role, for what users come for. Every other asset goes into a subgroup, `internal`."""
INTERNAL_KINDS = {"log": {"iceberg"}, "quarantine": {"iceberg"}, "cuts": {"iceberg"}, "upkeep": {"spark"}}


def of_database(config: Config, database: Database, tables: Collection[Table]) -> Iterator[Spec]:
    """Yield the assets and checks that a sync of the database has."""
    for table in tables:
        yield from _of_table(config, table)
    if not database.declared_table:
        about = "Finds and syncs the tables that have no assets yet. They get theirs when the definitions are reloaded."
        yield _spec(config, naming.new_tables(database), [naming.landing(database)], about, "upkeep", database)
    if cuts := database.cuts_table:
        about = "One row per cut and table, with the table's snapshot in that cut. Reports read the latest."
        yield _spec(config, cuts, [one.name for one in tables], about, "cuts", database, metadata=_stored(config, cuts))
        if database.consistent:
            yield from _checks(config, cuts, "consistent_cuts")
        if database.is_live:
            yield from _checks(config, cuts, "live_cuts")


def _of_table(config: Config, table: Table) -> Iterator[Spec]:
    def stored(
        role: str, name: str, after: str, about: str, shown: Columns, lineage: Lineage, **more: Any
    ) -> dg.AssetSpec:
        metadata = _stored(config, name, shown, lineage)
        return _spec(config, name, [after], about, role, table.database, table, metadata=metadata, **more)

    columns, log, freshness = _declared_columns(table), table.raw_log, _freshness(table)
    about = "One row per change, with its file, line and ingest day."
    yield stored("log", log, naming.origin(table.id), about, {**columns, **table.log_only_columns, **LOG_COLUMNS}, {})
    yield from _checks(config, log, "raw_log", table)
    yield stored(
        "quarantine", table.quarantine, log, "One row per change that could not be read.", QUARANTINE_COLUMNS, {}
    )
    yield from _checks(config, table.quarantine, "quarantine", table)

    rows = f"One row per {', '.join(table.key)}" if table.key else "Each row"
    about = table.description or f"{rows}, as the source has it now."
    yield stored("table", table.name, log, about, columns, {c: [(log, c)] for c in columns}, freshness_policy=freshness)
    yield from _checks(config, table.name, "table", table)
    about = "Expected: Every check of the table's raw log and quarantine passes."
    yield dg.AssetCheckSpec(naming.INPUT_CHECK, asset=asset_key(config, table.name), description=about)

    for report in config.reports_on(table):
        yield from of_report(config, report, table)
    if table.history:
        about, sources = (
            "One row per version of a row, with when it was valid.",
            {c: [(table.name, c)] for c in columns},
        )
        shown = {**columns, **HISTORY_COLUMNS}
        yield stored("history", table.history_table, table.name, about, shown, sources, freshness_policy=freshness)
    about = "Rewrites files once too many pile up. Once a day, expires snapshots and removes orphans."
    yield _spec(config, table.upkeep_step, [table.name], about, "upkeep", table.database, table)


def of_report(config: Config, report: Report, table: Table | None = None) -> Iterator[Spec]:
    """Yield a report's asset and check. `table` is the one that it belongs to. A joined report has none."""
    known = {name: _columns_of_input(config, name) for name in report.inputs}
    declared = known[report.inputs[0]] if len(known) == 1 else {}
    shown = dict.fromkeys(report.columns, "unknown")  # until the first refresh gives their types
    shown |= {name: declared[name] for name in report.groups if name in declared}
    yield _spec(
        config,
        report.name,
        report.inputs if table else joined_inputs(config, report),
        report.about,
        "report",
        table.database if table else "reports",
        report,
        table,
        metadata=_stored(config, report.name, shown, report_lineage(config, report, shown, known)),
        freshness_policy=_freshness(table) if table else None,
    )
    yield from _checks(config, report.name, "report")


def joined_inputs(config: Config, report: Report) -> list[str]:
    """Return what a joined report reads, with the cuts at which it does so."""
    databases = [one.database for name in report.inputs for one in config.table_ids(name)[:1]]
    return sorted({*report.inputs, *(database.cuts_table for database in databases if database.cuts_table)})


def of_source(config: Config, database: Database, tables: Iterable[Table]) -> Iterator[dg.AssetSpec]:
    """Yield the first nodes of a database's lineage, which no run can select. Their events say what was taken."""
    first, path = naming.landing(database), database.path
    if database.is_live:
        yield _spec(config, first, [], "The database at `url`.", "source", database, kinds={"sql"})
        for table in tables:
            about = f"The table {table.id.source_name} in the source."
            yield _spec(config, naming.origin(table.id), [first], about, "source", database, table, kinds={"sql"})
    else:
        about, metadata = (
            "The change files that DMS or Debezium writes.",
            {"dagster/uri": path, "path": dg.MetadataValue.path(path)},
        )
        kinds = {"s3" if path.startswith("s3://") else "file"}
        yield _spec(config, first, [], about, "source", database, kinds=kinds, metadata=metadata)


def of_compaction(
    config: Config, database: Database, tables: Iterable[str], days: dg.DailyPartitionsDefinition
) -> dg.AssetSpec:
    about = "One partition per past UTC day: that day's raw log, and the table's files dated in it, rewritten."
    return _spec(config, f"{database.name}_compaction", tables, about, "upkeep", database, partitions_def=days)


def of_shares(config: Config) -> Iterator[Spec]:
    shared = {one.table or naming.new_tables(config.databases[one.database or ""]) for one in config.shares.values()}
    about = "Lake Formation's grants, as `shares:` declares them."
    yield _spec(config, naming.SHARES, sorted(shared), about, "shares", "sharing")
    yield from _checks(config, naming.SHARES, "shares")


def _spec(
    config: Config,
    name: str,
    after: Iterable[str],
    about: str,
    role: str,
    group: Database | str,
    *settings: Placement | None,
    **more: Any,
) -> dg.AssetSpec:
    """Return an asset whose group and owners come from `settings`, or else its database's, or else the project's."""
    if isinstance(group, Database):
        defaults = {key: value for key, value in group.defaults.items() if key in Placement.model_fields}
        declared = config.tables[group.name] if group.declared_table else Placement.model_validate(defaults)
        settings, group = (*settings, declared), group.name
    more.setdefault("kinds", (KINDS | INTERNAL_KINDS).get(role))
    given = [one for one in (*settings, config.dagster) if one]
    group = next((one.group for one in given if one.group), named(config, group))
    return dg.AssetSpec(
        asset_key(config, name),
        deps=[asset_key(config, one) for one in after],
        description=about,
        group_name=group if role in KINDS else f"{group}/internal",
        tags={ROLE_TAG: role},
        owners=next((one.owners for one in given if one.owners), []),
        **more,
    )


def _checks(config: Config, asset: str, kind: Asset, table: Table | None = None) -> Iterator[dg.AssetCheckSpec]:
    for name in checks_on(kind, config, table):
        about, blocking = f"Expected: {CHECKS[name].expects}", CHECKS[name].severity == "blocking"
        yield dg.AssetCheckSpec(name, asset=asset_key(config, asset), description=about, blocking=blocking)


def _stored(
    config: Config, name: str, columns: Columns | None = None, sources: Lineage | None = None
) -> dict[str, Any]:
    """Return the metadata of an Iceberg table. Columns that no setting gives come with each materialization."""
    in_full = name if "." in name else f"{config.namespace}.{name}"
    metadata: dict[str, Any] = {"dagster/table_name": f"{config.catalog.name}.{in_full}"}
    if columns:
        metadata["dagster/column_schema"] = column_schema(columns)
        metadata["dagster/column_lineage"] = column_lineage(config, sources or {})
    return metadata


def _freshness(table: Table) -> dg.FreshnessPolicy:
    return dg.FreshnessPolicy.time_window(fail_window=timedelta(minutes=table.freshness_minutes))


def _declared_columns(table: Table) -> dict[str, str]:
    return {name: kind for name, kind in table.known_columns.items() if name not in table.exclude_columns}


def _columns_of_input(config: Config, name: str) -> Mapping[str, str]:
    if table := config.tables.get(name):
        return _declared_columns(table)
    report = config.reports.get(name)
    return dict.fromkeys(report.columns, "unknown") if report and "*" not in report.query.columns else {}


def column_schema(columns: Columns) -> dg.TableSchema:
    spelt = {name: kind if isinstance(kind, str) else spell(kind) for name, kind in columns.items()}
    return dg.TableSchema([dg.TableColumn(name, kind) for name, kind in spelt.items()])


def column_lineage(config: Config, sources: Lineage) -> dg.TableColumnLineage:
    return dg.TableColumnLineage(
        {
            column: [dg.TableColumnDep(asset_key(config, asset), origin) for asset, origin in origins]
            for column, origins in sources.items()
        }
    )


def report_lineage(
    config: Config, report: Report, columns: Collection[str], known: Mapping[str, Collection[str]]
) -> Lineage:
    """Return which columns of its inputs these come from. `known` has the inputs' columns, as far as known."""
    stand_ins = {name: f"_input_{index}" for index, name in enumerate(report.inputs)}
    inputs = {stand_in: name for name, stand_in in stand_ins.items()}

    def stand_in(reference: Reference) -> str:
        alias = "" if reference.has_alias or reference.has_version else f" AS {sql.name(reference.parts[-1])}"
        return stand_ins[config.plain_name(reference.parts)] + alias

    schema = {stand_ins[name]: dict.fromkeys(known[name], "string") for name in report.inputs if known.get(name)}
    found: dict[str, list[tuple[str, str]]] = {}
    for column in columns:
        try:
            root = lineage(
                exp.column(column, quoted=True), report.query.with_tables(stand_in), schema, dialect=dialect("spark")
            )
        except sqlglot.errors.SqlglotError:  # Spark says what is wrong with it when the report is refreshed
            continue
        sources = set()
        for node in root.walk():
            if isinstance(node.expression, exp.Table) and (name := inputs.get(node.expression.name)):
                read = exp.to_column(node.name).name
                spelt = {one.lower(): one for one in known.get(name) or [read]}
                if read.lower() in spelt and read != "*":
                    sources.add((name, spelt[read.lower()]))
        found[column] = sorted(sources)
    return found
