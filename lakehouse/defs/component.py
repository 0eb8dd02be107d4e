"""Lakehouse as a Dagster component."""

import dagster as dg

from lakehouse.config import load_config
from lakehouse.defs import resources
from lakehouse.defs.project import definitions


class LakehouseComponent(dg.Component, dg.Model, dg.Resolvable):
    """The tables and reports of one lakehouse.yaml, with their checks, sensors and schedules."""

    config: str = "lakehouse.yaml"
    """The file's path, from the folder of defs.yaml."""

    def build_defs(self, context: dg.ComponentLoadContext) -> dg.Definitions:
        config = load_config(context.path / self.config)
        return definitions(config, resources.from_file(config))
