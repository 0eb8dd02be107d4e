"""Commands that run the pipeline: sync, stream and dev here, and bundle for a job elsewhere."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext, suppress
from pathlib import Path

import click

from lakehouse.cli.common import load, open_sources, tables_argument
from lakehouse.cli.reporting import Troubles, sync_and_report
from lakehouse.errors import LakehouseError

DEAD_RUN_SECONDS = 15


@click.command()
@tables_argument
def sync(tables: tuple[str, ...]) -> None:
    """Take new files, merge them, check the tables and refresh the reports.

    Example: lakehouse sync products
    """
    sys.exit(sync_and_report(open_sources(), tables))


@click.command()
@tables_argument
@click.option("--trigger", type=click.FloatRange(0.1), default=20, show_default=True, help="Seconds between batches.")
@click.option("--checkpoint", metavar="DIR", help="Default: under .lakehouse. Losing it loses nothing.")
def stream(tables: tuple[str, ...], trigger: float, checkpoint: str | None) -> None:
    """Merge continuously. Ctrl-C finishes the batch under way, then stops.

    Example: lakehouse stream products --trigger 5
    """
    from lakehouse.defs import local
    from lakehouse.iceberg.spark.session import own_session
    from lakehouse.operations import streaming
    from lakehouse.operations.alerts import Alerter
    from lakehouse.pipeline import news
    from lakehouse.sources.lookup import Sources

    first = open_sources()
    lake, config = first.lake, first.lake.config
    first.names(tables)  # so that a wrong name is refused at once
    local.open_instance(config).dispose()  # so that each batch is recorded as a run
    stopping, busy = threading.Event(), threading.Lock()
    troubled = set[str]()  # each is synced once it can be read again, which clears its alert
    said, failures = Troubles(), list[Exception]()

    def new_alerter() -> Alerter:
        return Alerter(config, "lakehouse stream", tables=tables)

    def has_work(sources: Sources, name: str, alerter: Alerter) -> bool:
        try:
            return news.has_work(sources, sources.table(name)) or name in troubled
        except LakehouseError as error:  # the other tables go on, and the next trigger tries again
            said.say(name, "Error", [str(error)])
            troubled.add(name)
            alerter.observe(name, str(error))
            return False

    def batch() -> None:
        with busy, lake:
            if stopping.is_set():
                return
            sources = Sources(lake)
            names = sources.names(tables)
            for name in troubled - set(names):  # it stood for a database that could not be listed
                said.say(name, "Error", [])
            with new_alerter() as alerter:
                due = [name for name in names if has_work(sources, name, alerter)]
            if due and not stopping.is_set():
                troubled.difference_update(due)
                sync_and_report(sources, due, new_alerter(), said)

    def on_trigger() -> None:
        try:
            batch()
        except Exception as error:  # Spark would bury it in one of its own
            failures.append(error)
            stopping.set()

    def stop(*_: object) -> None:
        stopping.set()
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second Ctrl-C does not wait

    folder = os.path.abspath(checkpoint or config.state_folder / "checkpoints" / ("-".join(sorted(tables)) or "all"))
    with new_alerter():  # for whatever ends the stream, such as Spark's death
        query = streaming.every_trigger(own_session(config), on_trigger, folder, trigger)
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        click.echo(f"Streaming every {trigger:g} s. Press Ctrl-C to stop.", err=True)
        while not stopping.is_set() and not query.awaitTermination(1):
            pass
        with busy:  # the batch under way ends. Spark waits for any later one as it stops, so that must not wait for us.
            stopping.set()
        query.stop()
        for failure in failures:
            raise failure


@click.command()
@click.option("--port", default=3000, show_default=True)
@click.option("--warm/--no-warm", default=True, help="Keep a Spark Connect server for runs and commands.")
def dev(port: int, warm: bool) -> None:
    """Open the Dagster UI on loopback, with sensors and schedules on.

    Example: lakehouse dev --port 3000
    """
    from lakehouse.defs import local
    from lakehouse.iceberg.spark import jars, java, server

    config = load()
    needs_spark = "spark.remote" not in config.spark and not config.runner
    warm = warm and needs_spark
    if needs_spark:
        java.find_java()
        jars.resolve(jars.coordinates(config))
    environment = os.environ | {"LAKEHOUSE_CONFIG": config.location, "DAGSTER_HOME": str(local.home(config))}
    command = [sys.executable, "-m", "dagster", "dev", "-m", local.LOCATION, "-h", "127.0.0.1", "-p", str(port)]
    reloader = local.Reloader(config, port)
    # Before Dagster starts: it would inherit the ignored Ctrl-C of a background job, and then ignore SIGTERM too.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    with (
        local.open_instance(config) as instance,
        server.kept_warm(config) if warm else nullcontext(),
        subprocess.Popen(
            [*command, "--log-level", "warning"], env=environment, stdout=sys.stderr, cwd=config.file.parent
        ) as ui,
    ):
        dead_runs = local.DeadRuns(config, instance)
        click.echo(f"Dagster is starting at http://127.0.0.1:{port}. Press Ctrl-C to stop.", err=True)
        try:
            while ui.poll() is None:
                if "DAGSTER_HOME" not in os.environ:  # a shared instance has runs on other machines
                    dead_runs.clear()
                reloader.reload_if_due()
                with suppress(subprocess.TimeoutExpired):
                    ui.wait(DEAD_RUN_SECONDS)
        except KeyboardInterrupt:
            local.stop(ui)
            return
    sys.exit(max(0, ui.returncode))


@click.command()
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
def bundle(folder: Path) -> None:
    """Write job.py, a wheel and requirements.txt, for Glue, EMR Serverless or spark-submit.

    Example: lakehouse bundle job
    """
    from lakehouse.job.bundle import write

    for file in write(folder):
        click.echo(file)


COMMANDS = [sync, stream, dev, bundle]
