"""What things are called in Dagster. With `dagster.key_prefix`, two projects can share a code location."""

from typing import Any

import dagster as dg

from lakehouse.config import Config
from lakehouse.config.base import Placement

LANDED_FILES = "landed_files"


def asset_key(config: Config, table: str) -> dg.AssetKey:
    """A database's table has its namespace in front."""
    return dg.AssetKey([*filter(None, [config.dagster.key_prefix]), *table.split(".")])


def table_of(config: Config, key: dg.AssetKey) -> str:
    return ".".join(key.path[1:] if config.dagster.key_prefix else key.path)


def landing_key(config: Config, table_or_database: str) -> dg.AssetKey:
    return asset_key(config, f"{table_or_database}.{LANDED_FILES}")


def named(config: Config, name: str) -> str:
    """Return the name of a job, op, sensor, schedule, resource or pool."""
    return f"{config.dagster.key_prefix}_{name}" if config.dagster.key_prefix else name


def pool(config: Config, table: str) -> str:
    """One pool per table keeps our own writers from fighting. Correctness never depends on it."""
    return named(config, f"lakehouse_{table}")


def placed(config: Config, default_group: str, *settings: Placement | None) -> dict[str, Any]:
    """Return an asset's group and owners, each from the first of `settings` that has it, or else the project's."""
    given = [one for one in (*settings, config.dagster) if one]
    return {
        "group_name": next((one.group for one in given if one.group), named(config, default_group)),
        "owners": next((one.owners for one in given if one.owners), []),
    }
