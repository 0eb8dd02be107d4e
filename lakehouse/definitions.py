"""What workspace.yaml loads, and `build_definitions` for other Dagster projects."""

from pathlib import Path

import dagster as dg

from lakehouse.config import Config, load_config
from lakehouse.defs import resources
from lakehouse.defs.project import definitions


def build_definitions(config: str | Path | Config | None = None) -> dg.Definitions:
    """The assets, checks, jobs, sensors, schedules and resources of a lakehouse.yaml, to merge with your own."""
    if isinstance(config, Config):
        return definitions(config, resources.from_object(config))
    loaded = load_config(config)
    return definitions(loaded, resources.from_file(loaded))


@dg.definitions
def defs() -> dg.Definitions:
    # In one process, so that the steps of a run from the UI share one JVM.
    return dg.Definitions.merge(build_definitions(), dg.Definitions(executor=dg.in_process_executor))
