"""What workspace.yaml loads, and `build_definitions` for other Dagster projects."""

from pathlib import Path

import dagster as dg

from lakehouse.config import Config, load_config
from lakehouse.defs.project import definitions


def build_definitions(config: str | Path | Config | None = None) -> dg.Definitions:
    """The assets, checks, jobs, sensors, schedules and resources of a lakehouse.yaml, to merge with your own."""
    return definitions(config if isinstance(config, Config) else load_config(config))


@dg.definitions
def defs() -> dg.Definitions:
    # In one process, so that the steps of a run from the UI share one JVM.
    return dg.Definitions.merge(build_definitions(), dg.Definitions(executor=dg.in_process_executor))
