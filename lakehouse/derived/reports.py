"""Reports: Iceberg tables that equal their query on one recorded snapshot of each input."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, NamedTuple

from lakehouse.config import Config, Report
from lakehouse.derived import input_rows, report_inputs
from lakehouse.derived.report_inputs import Inputs
from lakehouse.errors import ConfigError, ConflictError, LakehouseError
from lakehouse.iceberg import casts, ddl, sql, tasks, writers
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import remember, retrying
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.iceberg.spark import failures
from lakehouse.model import Commit, Delta, Finding, TableState
from lakehouse.replicate.checks import verify
from lakehouse.replicate.cuts import Snapshots, pinned
from lakehouse.wording import counted

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import DataFrame

    from lakehouse.derived.incremental import Incremental

SMALL_INPUT_ROWS = 100_000
"""Up to this many, the query itself is run: it costs little more than working from changed rows, and needs no proof."""
ASKED_FOR = "that was asked for"
# Floating-point sums depend on the order in which Spark happens to add them.
TOLERANCE = 1e-9
# The time that a sensor and its run have to refresh a report which the clock has outdated.
CLOCK_GRACE = timedelta(minutes=30)


class Refresh(NamedTuple):
    snapshot: Snapshot
    how: str
    """For people: "from 12 changed rows", or "in full, because ..."."""


def delta_columns(config: Config, table: str, columns: Iterable[str]) -> list[str]:
    """Return those of the table's columns that its reports need in a merge's delta, to be refreshed from it."""
    readers = [report for report in config.reports.values() if table in report.inputs and not report.query.clock]
    if not readers:
        return []
    from lakehouse.derived import grouped_query  # an idle sync is spared its imports

    named = {name for report in readers for name in grouped_query.names_in(report.query.text)}
    return [name for name in columns if name.lower() in named]


def refresh(
    lake: Lake, report: Report, deltas: Mapping[str, Delta] | None = None, full: bool = False
) -> Refresh | None:
    """Bring the report up to date, or return None if it was.

    `deltas` has what the merges of this sync changed, by table. With `full`, its whole query is run in any case.
    """
    at_hand = deltas or {}

    def attempt() -> Refresh | None:
        inputs = _with_fresh_upstream(lake, report, at_hand)
        stored = inputs.stored(report.name)
        if not full and report.query.clock != "time" and inputs.is_fresh(report):
            return None
        ddl.check_role(stored, "report")
        after = inputs.of(report)
        for name, snapshot_id in after.items():
            if snapshot_id and snapshot_id not in lake.table(name).snapshots:
                raise LakehouseError(
                    f"The report {report.name} reads {name}, whose snapshot in the latest cut has gone. "
                    f"Run `lakehouse sync {name}`, and mend what holds the cut back."
                )
        commit = Commit(action="report", inputs=dict(after), query=report.fingerprint)
        if report.query.clock:
            commit.as_of = datetime.now(UTC)
        start = ASKED_FOR if full else _starting_point(lake, report, stored, after)
        return _write(lake, report, stored, after, start, at_hand, commit)

    return retrying(lake, report.name, attempt)[0]


def _with_fresh_upstream(lake: Lake, report: Report, deltas: Mapping[str, Delta]) -> Inputs:
    """Return inputs that agree: a report that is read must stand for the same cut as a table that is."""
    for is_last_look in (False, True):
        lake.forget()
        inputs = Inputs(lake)
        inputs.stored(report.name)  # before its inputs, so that a racing run cannot take the report backwards
        if not (behind := inputs.stale_upstream(report)):
            return inputs
        for upstream in () if is_last_look else behind:
            refresh(lake, upstream, deltas)
    raise ConflictError(f"{behind[0].name}, which it reads, has fallen behind again")


def _starting_point(lake: Lake, report: Report, stored: StoredTable | None, after: Snapshots) -> Snapshots | str:
    """Return the snapshots from which changed rows could take the report on, or why there are none."""
    if stored is None:
        return "it is new"
    before = report_inputs.recorded(report, stored)
    if before is None:
        return "its query or its rows were changed"
    if report.query.clock:
        return "it reads the clock"
    if _travels_in_time(report):
        return "its query travels in time"
    for name, snapshot_id in before.items():
        table = lake.table(name)
        if snapshot_id and snapshot_id not in table.snapshots:
            return f"the snapshot of {name} that it had read has gone"
        if len({table.snapshots[one].schema_id for one in (snapshot_id, after[name]) if one}) > 1:
            return f"the columns of {name} have changed"
    return before


def _travels_in_time(report: Report) -> bool:
    return any(reference.has_version for reference in report.query.references)


def _write(
    lake: Lake,
    report: Report,
    stored: StoredTable | None,
    after: Snapshots,
    start: Snapshots | str,
    deltas: Mapping[str, Delta],
    commit: Commit,
) -> Refresh:
    """Work the report's rows out in the cheapest way, and commit them."""
    from lakehouse.derived import incremental  # an idle sync is spared its imports

    is_small = sum(lake.table(name).total("records") for name in after) <= SMALL_INPUT_ROWS
    found: Incremental | str = "its inputs are small"
    if not (is_small or start == ASKED_FOR or report.query.clock or _travels_in_time(report)):
        name = lake.config.plain_name
        plain = report.query.with_tables(lambda one: ".".join(map(sql.name, name(one.parts).split("."))))
        found = incremental.refreshed_rows(lake, plain, stored, start, after, deltas)
    if isinstance(found, str):
        is_few = is_small and stored and stored.total("records") <= tasks.FEW_ROWS
        rows, fetched = _run_small(lake, report, after) if is_few else (query(lake, report, after), None)
        snapshot = _replace(lake, report, stored, rows, fetched, commit)
        return Refresh(snapshot, f"in full, because {start if isinstance(start, str) else found}")
    if stored and not isinstance(start, str):
        snapshot = writers.replace(lake, stored, found.rows, commit)
    else:
        snapshot = _replace(lake, report, stored, query(lake, report, after), found.rows, commit)
    found.save_totals(lake.table(report.name))
    return Refresh(snapshot, found.how)


def _run_small(lake: Lake, report: Report, after: Snapshots) -> tuple[DataFrame, pa.Table | None]:
    """Return the query on small inputs, and its rows too if they are few and plain."""
    from lakehouse.derived import grouped_query

    tables, named = {name: lake.table(name) for name in after}, grouped_query.names_in(report.query.text)
    with input_rows.views(lake) as view:
        at_hand = {}
        for name, stored in tables.items() if named else ():  # any other query may read more than it names
            columns = [column for column in stored.columns if column.lower() in named] or [*stored.columns][:1]
            if (read := input_rows.whole(stored, after[name], columns)) is not None:
                at_hand[name] = f"(SELECT /*+ COALESCE(1) */ * FROM {view(read)})"
        try:
            rows = query(lake, report, after, at_hand)
        except ConfigError:  # only the table itself has columns such as `_file`, and a namespace
            rows = query(lake, report, after)
        if not input_rows.are_plain(kind for _, kind in rows.dtypes):
            return query(lake, report, after), None
        with tasks.for_few_rows(lake, sum(stored.total("records") for stored in tables.values())):
            fetched = rows.limit(tasks.FEW_ROWS + 1).toArrow()
    return (rows, fetched) if len(fetched) <= tasks.FEW_ROWS else (query(lake, report, after), None)


def _replace(
    lake: Lake, report: Report, stored: StoredTable | None, rows: DataFrame, fetched: pa.Table | None, commit: Commit
) -> Snapshot:
    """Give the report the query's columns and rows. If those have been `fetched`, the query is not run."""
    state = TableState(report=rows.schema.simpleString())
    if stored and stored.state.report == state.report:
        return writers.replace(lake, stored, rows if fetched is None else fetched, commit)
    rows = rows if fetched is None else sql.frame(lake.spark, fetched)
    return ddl.define(lake, report.name, "report", rows, commit, state, exists=bool(stored))


def query(lake: Lake, report: Report, snapshots: Snapshots, views: Mapping[str, str] | None = None) -> DataFrame:
    """Return the report's query on these snapshots, or on `views` of them. Raises ConfigError if Spark refuses it."""
    try:
        rows = lake.spark.sql(pinned(lake, report.query, snapshots, views))
        names = [name.lower() for name in rows.schema.names]  # Spark Connect analyses on demand
    except Exception as error:
        if not type(error).__name__.endswith(("AnalysisException", "ParseException")):
            raise
        raise ConfigError(f"Correct the report {report.name}: {failures.brief(error)}") from error
    if twice := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"Correct the report {report.name}: two columns are called `{twice[0]}`. Rename one with AS.")
    return rows


def check(lake: Lake, report: Report, recompute: bool) -> Finding:
    """Return whether the report is what its query gave. With `recompute`, the query is run again and compared."""
    stored = lake.table(report.name)
    snapshots = report_inputs.recorded(report, stored)
    cure = f"Run `lakehouse sync {lake.config.table_of(report) or report.name}`."
    if snapshots is None:
        return Finding("matches_table", False, f"The report was edited, or its definition has changed. {cure}")
    if (due := report_inputs.clock_due(report, stored)) and due + CLOCK_GRACE < datetime.now(UTC):
        return Finding("matches_table", False, f"It reads the clock, which has moved on since its refresh. {cure}")
    can_recompute = report.query.is_repeatable and not report.query.clock
    if recompute := recompute and can_recompute:
        for name, snapshot_id in snapshots.items():
            if snapshot_id and snapshot_id not in lake.table(name).snapshots:
                return Finding("matches_table", False, f"Its snapshot {snapshot_id} of {name} has expired. {cure}")
        difference = _difference(lake, report, stored, snapshots)
        if difference or has_failed(stored):
            remember(lake, report.name, TableState(checked="failed" if difference else stored.current_id))
        if difference:
            return Finding("matches_table", False, f"{difference} Drop the report, then sync.", is_in_full=True)
    elif can_recompute and has_failed(stored):
        return Finding("matches_table", False, "It has differed from its query. Drop the report, then sync.")
    how = "equals" if recompute else "was computed by"
    read = ", ".join(f"snapshot {snapshot_id} of {name}" for name, snapshot_id in snapshots.items())
    return Finding("matches_table", True, f"It {how} its query on {read or 'no table'}.", is_in_full=recompute)


def has_failed(stored: StoredTable) -> bool:
    """Whether the report differed from its query when that was last run for a check."""
    return stored.state.checked == "failed"


def _difference(lake: Lake, report: Report, stored: StoredTable, snapshots: Snapshots) -> str | None:
    expected, actual = query(lake, report, snapshots), lake.read(report.name, stored.current_id)
    # Nothing says what its key is, so rows are paired by their place in one order.
    columns, floats = stored.columns, {name for name, kind in actual.dtypes if kind in ("float", "double")}
    order = [casts.comparable(sql.name(name), columns[name]) for name in sorted(columns, key=floats.__contains__)]
    place = f"row_number() OVER (PARTITION BY 0 ORDER BY {', '.join(order)}) AS _cdc_place"
    expected, actual = expected.selectExpr("*", place), actual.selectExpr("*", place)
    count = verify.differences_between(expected, actual, ["_cdc_place"], columns, TOLERANCE).count()
    return f"It differs from its query in {counted(count, 'row')}." if count else None
