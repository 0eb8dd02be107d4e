"""Database change files to Apache Iceberg. The names below are the whole public Python surface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lakehouse.api import changes, spark_session, sql, stream_changes, sync
    from lakehouse.config import load_config
    from lakehouse.definitions import build_definitions
    from lakehouse.defs.component import LakehouseComponent
    from lakehouse.defs.resources import LakehouseSpark
    from lakehouse.errors import LakehouseError

__all__ = [
    "LakehouseComponent",
    "LakehouseError",
    "LakehouseSpark",
    "build_definitions",
    "changes",
    "load_config",
    "spark_session",
    "sql",
    "stream_changes",
    "sync",
]
# Imported on first use, because Dagster and Spark take seconds and many commands need neither.
_MODULES = {
    "LakehouseComponent": "defs.component",
    "LakehouseError": "errors",
    "LakehouseSpark": "defs.resources",
    "build_definitions": "definitions",
    "changes": "api",
    "load_config": "config",
    "spark_session": "api",
    "sql": "api",
    "stream_changes": "api",
    "sync": "api",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'lakehouse' has no attribute {name!r}")
    return getattr(import_module(f"lakehouse.{_MODULES[name]}"), name)
