"""The `bundle` command."""

from pathlib import Path

import click


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def bundle(folder: Path) -> None:
    """Write job.py, a wheel and requirements.txt, for Glue, EMR Serverless or spark-submit.

    Example: lakehouse bundle job
    """
    from lakehouse.job.bundle import write

    for file in write(folder):
        click.echo(file)


COMMANDS = [bundle]
