"""A small sync and the main commands, through the command, Python and Dagster, on one small table with a report."""

import subprocess
import time
from collections.abc import Iterator

import psutil

from benchmarks.bench import SMALL_CHANGES, Bench
from benchmarks.results import Sample
from benchmarks.systems import BY_CATEGORY, REPORT
from benchmarks.worker import require_rows_and_report
from lakehouse_tests.support.environment import LAKEHOUSE, until

COMMAND, PYTHON, DAGSTER = "command", "Python", "Dagster"
SYNCS = {COMMAND: ("command", "sync"), PYTHON: ("sync",), DAGSTER: ("job", "products_sync")}
ARCHIVE_BUILDER = "lakehouse.iceberg.spark.class_archive"
QUERY = REPORT.format("products")


def warm(bench: Bench) -> Iterator[Sample]:
    """All run in one warm process, so that they differ only by the interface's own work."""
    (source,) = bench.small_tables(["products"])
    project = bench.loaded("project", BY_CATEGORY, source)

    def timed(work: str, calls: dict[str, tuple]) -> list[Sample]:
        return [Sample(work, project.seconds(*call), system=way) for way, call in calls.items()]

    for number in range(1 + bench.repeats(3)):
        since, samples = str(project.call("last_change", "products")[0]), []
        for way, call in SYNCS.items():
            project.call("land", [source.batch(SMALL_CHANGES)])
            samples += timed("a small sync", {way: call})
        samples += timed("an idle sync", SYNCS)
        samples += timed("a query", {COMMAND: ("command", "sql", QUERY), PYTHON: ("python", "sql", QUERY)})
        changes = ("command", "changes", "products", "--since", since, "--format", "csv")
        samples += timed("changes", {COMMAND: changes, PYTHON: ("python", "changes", "products", since)})
        samples += timed("status", {COMMAND: ("command", "status")})
        samples += timed("history", {COMMAND: ("command", "history", "products")})
        yield from samples if number else ()

    def job(verb: str, op: str, **settings) -> tuple:
        return "job", f"lakehouse_{verb}", op, {"table": "products", "apply": True, **settings}

    def command(verb: str, *options: str) -> tuple:
        return "command", verb, "products", *options, "--yes"

    yield from timed("rollback", {COMMAND: command("rollback", "--to", since)})
    yield from timed("replay", {COMMAND: command("replay", "--undone")})
    yield from timed("rollback", {DAGSTER: job("rollback", "lakehouse_roll_back", to=since)})
    yield from timed("replay", {DAGSTER: job("replay", "lakehouse_replay_op", undone=True)})
    yield from timed("verify", {COMMAND: ("command", "verify")})
    yield from timed("compact", {COMMAND: ("command", "compact")})
    (project.folder / "keys.csv").write_text(source.erase())
    erase = job("erase", "lakehouse_erase_op", keys_from="keys.csv")
    yield from timed("erase", {COMMAND: command("erase", "--key", source.erase()), DAGSTER: erase})
    require_rows_and_report(project, source)


def cold(bench: Bench) -> Iterator[Sample]:
    """Each command is a new process, which starts a JVM if it needs one."""
    (source,) = bench.small_tables(["products"])
    project = bench.project("project")

    def timed(work: str, *arguments: str) -> Sample:
        start = time.perf_counter()
        subprocess.run([*LAKEHOUSE, *arguments], cwd=project.folder, check=True, stdout=subprocess.DEVNULL)
        return Sample(work, time.perf_counter() - start)

    for files in (source.load, [source.batch(SMALL_CHANGES)]):
        project.call("land", files)
        timed("", "sync")
    # The first merge is followed by the build of Java's class-data archive.
    until(lambda: not any(ARCHIVE_BUILDER in p.info["cmdline"] for p in psutil.process_iter(["cmdline"], ad_value=())))
    for _ in range(bench.repeats(3)):
        project.call("land", [source.batch(SMALL_CHANGES)])
        yield timed("a small sync", "sync")
        yield timed("an idle sync", "sync")
        yield timed("status", "status")
    require_rows_and_report(project, source)
