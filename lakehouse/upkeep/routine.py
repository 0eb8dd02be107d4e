"""The one routine that looks after any Iceberg table of ours: compact it, expire what is old, and thin out the rest.

What differs between tables follows from their roles, and is all in this module.
"""

import random
import time
from datetime import UTC, date, datetime, timedelta

from lakehouse.aws import optimizer
from lakehouse.config import Database, Report, Table
from lakehouse.config.table import Upkeep
from lakehouse.errors import ConfigError
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import StoredTable
from lakehouse.model import Role
from lakehouse.replicate import cuts
from lakehouse.replicate.checks.file_health import file_health
from lakehouse.replicate.state import ledgers
from lakehouse.upkeep import compaction, expiry, retention, thinning

Owner = Table | Database | Report
# A database's own tables get a file with each sync. Nobody travels in time through them, so their snapshots are kept
# only for readers under way.
DATABASE_FILES, DATABASE_SNAPSHOTS, DATABASE_KEPT = 64, 150, timedelta(minutes=10)


def keep_up(
    lake: Lake,
    owner: Owner,
    force: bool = False,
    settings: Upkeep | None = None,
    deadline: float | None = None,
    only_thins: bool = False,
) -> dict[str, int]:
    """Do the upkeep that is due of the owner's Iceberg tables, or with `force` all of it.

    After the `deadline`, which is on the monotonic clock and by default the budget away, no more than one step is
    started, besides thinning. `settings` stand in for the owner's own. Returns how many files were rewritten, by table.
    """
    settings, rewritten, has_worked = settings or _settings(owner), dict[str, int](), False
    deadline = None if force else deadline or time.monotonic() + settings.budget_seconds
    # In any order, so that one table that always has work cannot use up every budget.
    for stored in sorted(stored_tables(lake, owner), key=lambda _: 0 if force else random.random()):
        if stored.current and not (only_thins or (has_worked and deadline and time.monotonic() >= deadline)):
            if force or _needs_rewrite(lake, stored, settings):
                has_worked = True
                if _is_ours_to_compact(lake, stored, settings):
                    rewritten[stored.name] = compaction.compact(lake, stored, settings, deadline=deadline)
            if force or _is_past(expiry.due_at(stored, settings)):
                _expire(lake, owner, stored, settings)
                has_worked = True
        if stored.current and thinning.is_due(lake, lake.reloaded(stored.name), settings):
            _thin(lake, owner, stored, settings)
    return rewritten


def is_due(lake: Lake, owner: Owner, settings: Upkeep | None = None, only_thins: bool = False) -> bool:
    """Whether `keep_up` has work now."""
    settings = settings or _settings(owner)
    if only_thins:
        return any(thinning.is_due(lake, stored, settings) for stored in stored_tables(lake, owner))
    return _is_past(next_due(lake, owner, settings))


def name_of(owner: Owner) -> str:
    """Return a name that no other owner has."""
    return owner.state_store if isinstance(owner, Database) else owner.name


def compact_days(lake: Lake, table: Table, first: date, last: date) -> dict[str, int]:
    """Compact the raw log's partitions of these past days, and the table's files that hold rows dated in them."""
    if last >= datetime.now(UTC).date():
        raise ConfigError(
            f"{last} is not over yet in UTC, and compaction leaves today's writes alone. Pick a past day."
        )
    dated_by = {table.raw_log: "_cdc_day", table.name: table.date_column}
    return {
        stored.name: compaction.compact(lake, stored, table.upkeep, days=compaction.Days(column, first, last))
        for stored in stored_tables(lake, table)
        if (column := dated_by.get(stored.name)) and column in stored.columns and stored.total("data-files")
        if _is_ours_to_compact(lake, stored, table.upkeep)
    }


def next_due(lake: Lake, owner: Owner, settings: Upkeep | None = None) -> datetime | None:
    """Return when `keep_up` next has work if nobody writes to the owner's tables, or None if it never has."""
    settings, times = settings or _settings(owner), []
    for stored in stored_tables(lake, owner, only_in_use=True):
        if _needs_rewrite(lake, stored, settings) or thinning.is_due(lake, stored, settings):
            return datetime.now(UTC)
        times.append(expiry.due_at(stored, settings))
    return min(filter(None, times), default=None)


def stored_tables(lake: Lake, owner: Owner, only_in_use: bool = False) -> list[StoredTable]:
    """Return the owner's Iceberg tables. A namesake that is not ours is left out.

    `only_in_use` spares the look for a history that has been turned off, which no longer grows.
    """
    roles: dict[str, Role]
    if isinstance(owner, Table):
        roles = {
            owner.name: "table",
            owner.raw_log: "raw_log",
            owner.quarantine: "quarantine",
        }
        if owner.history or not only_in_use:
            roles[owner.history_table] = "history"
    elif isinstance(owner, Database):
        roles = {owner.state_store: "state"}
        if owner.cuts_table:
            roles[owner.cuts_table] = "cuts"
    else:
        roles = {owner.name: "report"}
    return [stored for name, role in roles.items() if (stored := lake.find(name, role))]


def _settings(owner: Owner) -> Upkeep:
    if not isinstance(owner, Database):
        return owner.upkeep if isinstance(owner, Table) else Upkeep()
    # Its cuts are kept for as long as any of its tables keeps snapshots.
    of_tables = [owner.defaults, *map(owner.settings_of, owner.tables)]
    days = max(Upkeep.model_validate(one.get("upkeep", {})).snapshot_days for one in of_tables)
    return Upkeep(snapshot_days=days, max_new_files=DATABASE_FILES, max_snapshots=DATABASE_SNAPSHOTS)


def _is_past(moment: datetime | None) -> bool:
    return moment is not None and moment <= datetime.now(UTC)


def _needs_rewrite(lake: Lake, stored: StoredTable, settings: Upkeep) -> bool:
    return _is_ours_to_compact(lake, stored, settings) and file_health(stored, settings).needs_rewrite


def _is_ours_to_compact(lake: Lake, stored: StoredTable, settings: Upkeep) -> bool:
    return not lake.can.does_upkeep and (stored.role != "table" or settings.optimizer == "lakehouse")


def leave_to_others(lake: Lake, owner: Owner) -> None:
    """Enable Glue's optimizer where a table asks for it, and warn of what keeps a catalog from its own upkeep."""
    if isinstance(owner, Table) and owner.upkeep.optimizer == "glue":
        optimizer.enable(lake.config, owner)
    for stored in stored_tables(lake, owner) if lake.can.does_upkeep else ():
        lake.can.warn_of_refs(stored.name, [*stored.refs("tag"), *stored.refs("branch")])


def _expire(lake: Lake, owner: Owner, stored: StoredTable, settings: Upkeep) -> None:
    kept, held = timedelta(days=settings.snapshot_days), set[int]()
    lake.forget()
    if isinstance(owner, Table) and stored.role == "raw_log":
        _index_ledger(lake, owner)
        retention.drop_superseded(lake, owner)
    elif isinstance(owner, Table) and stored.role == "table" and owner.database.cuts_table:
        # A cut may lag behind its tables.
        held = cuts.snapshots_since(lake, owner.database.name, owner.name, datetime.now(UTC) - kept)
    elif stored.role == "cuts":
        retention.drop_old_cuts(lake, stored.name, kept)
    kept = DATABASE_KEPT if isinstance(owner, Database) else kept
    expiry.expire(lake, stored.name, kept, timedelta(days=settings.orphan_days), held)


def _thin(lake: Lake, owner: Owner, stored: StoredTable, settings: Upkeep) -> None:
    held = []
    if isinstance(owner, Table) and stored.role == "raw_log":
        _index_ledger(lake, owner)
    elif isinstance(owner, Table) and stored.role == "table" and owner.database.cuts_table:
        cut = cuts.latest(lake, owner.database.name)  # reports read it, however far it lags
        held = [cut.snapshots.get(owner.name)] if cut else []
    thinning.thin(lake, stored.name, settings, held)


def _index_ledger(lake: Lake, table: Table) -> None:
    """Save the entries that only the raw log's snapshots list, before any of those go."""
    ledgers.index(lake, ledgers.recover(lake, table), table)
