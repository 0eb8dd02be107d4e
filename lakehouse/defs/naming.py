"""What things are called in Dagster. With `dagster.key_prefix`, two projects can share a code location."""

import re

import dagster as dg

from lakehouse.config import Config, Database, TableId

SHARES = "lakehouse_shares"
INPUT_CHECK = "input_is_sound"
CURE = re.compile(r"`(?:lakehouse )?(approve|discard|dismiss|reload|replay|resync|rollback|verify|sync)\b ?([\w.]*)")
# Marks the daily runs, so that dagster.yaml can keep them from filling the queue's slots.
DAILY = {"lakehouse/daily": "true"}


def asset_key(config: Config, name: str) -> dg.AssetKey:
    """Return the key of a table, a report or a step. A table's namespace comes before its name."""
    return dg.AssetKey([*filter(None, [config.dagster.key_prefix]), *name.split(".")])


def asset_name(config: Config, key: dg.AssetKey) -> str:
    """Return the name that `asset_key` was given."""
    return ".".join(key.path[1:] if config.dagster.key_prefix else key.path)


def asset_names(config: Config, table: TableId) -> list[str]:
    """Return every asset that a sync of the table can have, each after those that it reads."""
    reports = [name for name, report in config.reports.items() if config.table_of(report) == table.name]
    return [table.raw_log, table.quarantine, table.name, *reports, table.history_table, table.upkeep_step]


def landing(database: Database) -> str:
    """Return the name of the asset that stands for the database's landed files, or for its server."""
    return f"{database.name}.{'source' if database.is_live else 'landed_files'}"


def origin(table: TableId) -> str:
    """Return the name of the asset that the table's raw log is taken from."""
    return landing(table.database) + (f".{table.name}" if table.database.is_live else "")


def new_tables(database: Database) -> str:
    """Return the name of the asset that stands for the database's tables that have none of their own yet."""
    return f"{database.name}_new_tables"


def named(config: Config, name: str) -> str:
    """Return the name of a job, op, sensor, schedule, resource or pool."""
    return f"{config.dagster.key_prefix}_{name}" if config.dagster.key_prefix else name


def sync_job(config: Config, database: Database) -> str:
    return named(config, f"{database.name}_sync")


def sync_op(config: Config, database: Database) -> str:
    return named(config, f"{database.name}_tables")


def with_jobs(config: Config, text: str) -> str:
    """Return a message with the jobs that do the same as the commands which it names."""
    jobs = []
    for verb, name in CURE.findall(text):
        if verb != "sync":
            jobs.append(named(config, f"lakehouse_{verb}"))
        else:
            jobs += [sync_job(config, one) for one in config.all_databases if one.name == name or one.identify(name)]
    return f"{text} In Dagster, launch {' or '.join(dict.fromkeys(jobs))}." if jobs else text


def operator_tags(config: Config) -> dict[str, str]:
    """Return the tags of the jobs with which an operator mends this project's tables."""
    return {"lakehouse/operates_on": named(config, "tables")}


def pool(config: Config, database: Database) -> str | None:
    """Return the pool that keeps a declared table's writers from fighting. Correctness never depends on it.

    Many tables have none between them, since one table's compaction or check would hold up the syncs of all.
    """
    return named(config, f"lakehouse_{database.name}") if database.declared_table else None
