"""Thirty small tables and one large one, beside the recipe, DuckDB and delta-rs.

The systems take turns, so that a machine whose speed drifts slows all alike. The small tables warm their JVMs.
"""

import os
import random
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.bench import SMALL_CHANGES, Bench
from benchmarks.data import Debezium, Source
from benchmarks.results import OURS, Figures, Sample, Target
from benchmarks.systems import BY_CATEGORY, THIRTY_TABLES, WITHOUT_REPORT, Layout
from benchmarks.worker import Project, require_rows, require_rows_and_report
from lakehouse_tests.support.environment import LAKEHOUSE, running, until

BARE, RECIPE, DUCKDB, DELTA = "lakehouse, no report", "recipe", "duckdb", "delta-rs"
THIRTY, LOAD, SMALL, LARGE = "50 changes in each of 30 tables", "the load", "1,000 changes", "100,000 changes"
SNAPSHOT = "a Debezium snapshot, of a tenth of the rows"
SETTLED, FRESH = "`stream`: from a settled file to its report", "`stream`: from a fresh local file to its report"
DEBEZIUM = Layout(source={"format": "debezium"}, settings={"sequence_by": None})
TRIGGER_SECONDS = 0.25
TARGETS = [
    *(
        Target(f"Faster than the recipe: {work}", "at least", bound, (work, RECIPE), work)
        for work, bound in {THIRTY: 8, LOAD: 4.2, SMALL: 15, LARGE: 10}.items()
    ),
    Target(f"Faster than delta-rs: {LARGE}", "over", 1, (LARGE, DELTA), LARGE),
    Target(f"Against DuckDB's time: {THIRTY}", "at most", 1.5, THIRTY, (THIRTY, DUCKDB)),
    *(
        Target(f"Against DuckDB's time, without our report: {work}", "at most", bound, (work, BARE), (work, DUCKDB))
        for work, bound in {LOAD: 2, SMALL: 5, LARGE: 4}.items()
    ),
    Target("A Debezium snapshot against the load", "at most", 1, SNAPSHOT, LOAD),
    *(Target(work, "at most", 1.5, work) for work in (SETTLED, FRESH)),
]
Round = tuple[str | None, Sequence[Path]]
"""A workload and its files. One without a name only warms."""


def thirty_tables(bench: Bench) -> Iterator[Sample]:
    sources = bench.small_tables(THIRTY_TABLES.tables)
    projects = {system: bench.project(system, THIRTY_TABLES, system) for system in (OURS, DUCKDB, DELTA, RECIPE)}
    for project in projects.values():
        project.take(*(file for source in sources for file in source.load))
    workloads = [None] * bench.repeats(3) + [THIRTY] * bench.repeats(5)
    yield from _by_turns(projects, [(work, [source.batch(SMALL_CHANGES) for source in sources]) for work in workloads])
    for source in sources:
        require_rows(projects.values(), source.table, source.rows())


def large_table(bench: Bench) -> Iterator[Sample]:
    rows = bench.options.rows
    source, events = Source(bench.folder / "files", rows), Debezium(bench.folder / "events", rows // 10)
    for _ in range(bench.repeats(3)):
        projects = {OURS: bench.project(OURS), BARE: bench.project("bare", WITHOUT_REPORT)}
        projects |= {system: bench.project(system, WITHOUT_REPORT, system) for system in (DUCKDB, DELTA)}
        yield from (Sample(LOAD, project.take(*source.load), system=name) for name, project in projects.items())
        snapshot = bench.project("debezium", DEBEZIUM)
        yield Sample(SNAPSHOT, snapshot.take(*events.load))
    require_rows_and_report(snapshot, events)
    projects[RECIPE] = bench.project(RECIPE, BY_CATEGORY, RECIPE)
    yield Sample(LOAD, projects[RECIPE].take(*source.load), system=RECIPE)

    sizes = {None: 1000, SMALL: 1000, LARGE: rows // 100}
    workloads = [None] * bench.repeats(2) + [SMALL, SMALL, LARGE] * (bench.repeats(3) - 1) + [SMALL, LARGE]
    yield from _by_turns(projects, [(work, [source.batch(sizes[work])]) for work in workloads])
    require_rows(projects.values(), source.table, source.rows())
    yield from _streamed(bench, projects[OURS], source)
    require_rows_and_report(projects[OURS], source)


def _by_turns(projects: Mapping[str, Project], rounds: Sequence[Round]) -> Iterator[Sample]:
    """The recipe is slow and steady. So it is timed on each workload's last round, and takes the others at once."""
    first_timed = min({work: number for number, (work, _) in enumerate(rounds) if work}.values())
    for number, (work, files) in enumerate(rounds):
        if number == first_timed:
            projects[RECIPE].take(*(file for _, earlier in rounds[:number] for file in earlier))
        names = [name for name in projects if name != RECIPE or number >= first_timed]
        for name in reversed(names) if number % 2 else names:  # a JVM that is still warming favours the later
            seconds = projects[name].take(*files)
            if work:
                yield Sample(work, seconds, system=name)


def _streamed(bench: Bench, project: Project, source: Source) -> Iterator[Sample]:
    """1,000 changes under the real command. A fresh local file waits for `settle_seconds`, as none on S3 does."""

    def refreshed_after(moment: float) -> float | None:
        assert stream.poll() is None, "The stream has ended."
        _, committed = project.call("last_change", "inventory_report")
        return committed if committed > moment else None

    with running([*LAKEHOUSE, "stream", "--trigger", TRIGGER_SECONDS], cwd=project.folder) as stream:
        for work in [None] * bench.repeats(5) + [SETTLED, FRESH] * bench.repeats(5):
            file = source.batch(1000)
            time.sleep(1 + random.random() * TRIGGER_SECONDS)  # the last sync ends, and the trigger is at any phase
            if work == FRESH:
                os.utime(file)
            landed = time.time()
            project.call("land", [file])
            committed = until(lambda landed=landed: refreshed_after(landed))
            if work:
                yield Sample(work, committed - landed)
        stream.terminate()
        assert stream.wait(60) == 0


def chart(figures: Figures, file: Path) -> None:
    from matplotlib.figure import Figure

    figure, workloads = Figure(figsize=(8, 3.6), layout="constrained"), [THIRTY, LOAD, SMALL, LARGE]
    axes = figure.subplots()
    for offset, system in enumerate([RECIPE, OURS, DELTA, DUCKDB]):
        samples = [figures.get((work, system)) for work in workloads]
        if shown := [(place + (offset - 1.5) / 5, sample.value) for place, sample in enumerate(samples) if sample]:
            axes.bar_label(axes.bar(*zip(*shown, strict=True), width=0.2, label=system), fmt="%.1f", fontsize=8)
            axes.legend()
    axes.set_xticks(range(len(workloads)), workloads, fontsize=9)
    axes.set_ylabel("seconds (lower is better)")
    figure.savefig(file, dpi=110)
