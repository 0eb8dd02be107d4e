"""The `lakehouse` command: parse, call, print. Commands import what they need, so that `--help` is instant."""

import gc
import logging
import os
import sys
import warnings

import click

from lakehouse import meters
from lakehouse.cli import health, inspection, operating, output, projects, running, share
from lakehouse.errors import LakehouseError, failure_status
from lakehouse.iceberg.spark import failures
from lakehouse.upkeep import background


class Commands(click.Group):
    def invoke(self, context: click.Context) -> object:
        try:
            return super().invoke(context)
        except Exception as error:
            expected = isinstance(error, LakehouseError | OSError) or failures.is_from_spark(error)
            if not expected or isinstance(error, BrokenPipeError) or os.environ.get("LAKEHOUSE_DEBUG"):
                raise
            click.echo(f"Error: {failures.brief(error) if failures.is_from_spark(error) else error}", err=True)
            context.exit(failure_status([error]))


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option("--config", metavar="FILE", help="Default: $LAKEHOUSE_CONFIG, then ./lakehouse.yaml.")
@click.version_option(package_name="lakehouse")
@click.pass_context
def lakehouse(context: click.Context, config: str | None) -> None:
    """Keep Iceberg tables equal to a database's change files, and reports equal to the tables.

    Exit status: 0 done, 1 failed, 2 bad usage or configuration, 3 done but some input needs a look.

    Example: lakehouse demo
    """
    context.obj = config


for command in (*projects.COMMANDS, *running.COMMANDS, *inspection.COMMANDS, *health.COMMANDS, *operating.COMMANDS):
    lakehouse.add_command(command)
lakehouse.add_command(share.share)


def main() -> None:
    os.environ.setdefault("DAGSTER_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    warnings.simplefilter("ignore")
    gc.set_threshold(100_000)  # imports and long listings make many objects and no garbage
    terminal = output.Terminal() if sys.stderr.isatty() and os.environ.get("TERM") != "dumb" else None
    log = logging.getLogger("lakehouse")
    log.addHandler(terminal or logging.StreamHandler(sys.stderr))
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        with meters.shown(terminal.show if terminal else None):
            lakehouse(prog_name="lakehouse")
    finally:
        background.finish()
