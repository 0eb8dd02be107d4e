"""Whole commands, timed from outside: freshness under `lakehouse dev`, and a folder with very many files."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.data import Source
from benchmarks.merges import RUNS, Sample
from benchmarks.systems import BUCKETED, Lakehouse
from benchmarks.worker import Worker
from lakehouse_tests.support.environment import free_port, until

COLD_RECIPE = """
import pathlib, sys
from benchmarks.systems import BUCKETED, Recipe
Recipe(pathlib.Path(sys.argv[1]), BUCKETED).take(sys.argv[2:])
"""


def _timed(*command) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, *map(str, command)], check=True, capture_output=True)
    return time.perf_counter() - start


def _command(project: Lakehouse) -> list[str]:
    return ["-m", "lakehouse", "--config", str(project.lake.config.file)]


def freshness(folder: Path, rows: int) -> Iterator[Sample]:
    """From the start of the sensor tick that sees the file to the report's commit, against the recipe as a cold job."""
    import dagster as dg

    source = Source(folder / "files", rows)
    files = [source.batch(1000) for _ in range(2 + RUNS)]
    for system in ("recipe", "lakehouse"):
        with Worker(system) as worker:
            worker.loaded(folder, BUCKETED, source)
    for file in files[:RUNS]:
        yield "freshness", "recipe", _timed("-c", COLD_RECIPE, folder / "recipe", file), None

    project = Lakehouse(folder / "lakehouse", BUCKETED)
    config = project.lake.config
    port = str(free_port())
    command = [sys.executable, *_command(project), "dev", "--port", port]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as dev:
        try:
            until((config.state_folder / "spark-server.json").exists)
            instance = dg.DagsterInstance.from_config(str(config.state_folder / "dagster"))
            for number, file in enumerate(files, 1):
                project.land([file])
                until(lambda: instance.get_runs_count(dg.RunsFilter(statuses=[dg.DagsterRunStatus.SUCCESS])) == number)  # noqa: B023
                tick = instance.schedule_storage.get_tick(int(instance.get_runs(limit=1)[0].tags["dagster/tick"]))
                committed = project.lake.table("inventory_report").current.committed_at.timestamp()
                if number > len(files) - RUNS:
                    yield "freshness", "lakehouse", committed - tick.timestamp, None
        finally:
            dev.terminate()


def many_files(folder: Path, count: int) -> Iterator[Sample]:
    """A sensor tick, an empty sync and `status`, after one file was taken and after very many."""
    import dagster as dg

    from lakehouse import build_definitions
    from lakehouse.pipeline.intake import ledger

    projects = {}
    for name, files in (("new", 1), ("many-files", count)):
        project = projects[name] = Lakehouse(folder / name, BUCKETED)
        # Most are empty, which makes the set-up quick and costs a tick or a sync just the same.
        for number in range(files):
            day = project.landing / f"{number // 1000:03}"
            day.mkdir(exist_ok=True)
            row = "" if number % 1000 else f"I,{number},Toys,Kite,1,2024-06-01 00:00:00\n"
            (day / f"20240601-{number:09}.csv").write_text(row)
        _timed(*_command(project), "sync")
        assert ledger.load(project.lake, project.lake.config.table("products")).in_force.count_files() == files
    for name, project in [*projects.items()] * RUNS:
        yield f"empty-sync-{name}", "lakehouse", _timed(*_command(project), "sync"), 0
        yield f"status-{name}", "lakehouse", _timed(*_command(project), "status"), 0
        definitions = build_definitions(project.lake.config)
        start = time.perf_counter()
        with dg.build_sensor_context(
            instance=dg.DagsterInstance.ephemeral(), resources=definitions.resources, definitions=definitions
        ) as context:
            tick = definitions.resolve_sensor_def("products_sensor").evaluate_tick(context)
        assert tick.skip_message == "Nothing is new."
        yield f"sensor-tick-{name}", "lakehouse", time.perf_counter() - start, 0
