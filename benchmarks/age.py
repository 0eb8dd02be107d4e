"""A table of 2,000 rows with a report, after very many syncs of six rows, beside a twin that has had 100."""

import json
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.data import Source
from benchmarks.results import Sample, Target
from benchmarks.systems import BY_CATEGORY
from benchmarks.worker import Project, require_rows_and_report

ROWS, CHANGES, TWIN_SYNCS = 2000, 6, 100
SYNCS_BETWEEN_SIZES = 47  # a prime, so that the looks fall on every phase of compaction
SYNCS_BETWEEN_READS = 3
PRUNED = ", with 100 landed files"
MIN_SYNCS_FOR_GROWTH = 2000  # a younger table is still gathering the snapshots that it may keep
TARGETS = [
    *(
        Target(f"Against young: {work}, {age}", "at most", 1.3, f"{work}, {age}", f"{work}, young{age[3:]}")
        for age in ("old", f"old{PRUNED}")
        for work in ("a sync", "the mean sync, with upkeep", "status", "a query")
    ),
    Target("The most snapshots in any table", "at most", 300, "most snapshots"),
    # Steady growth would give 2. The raw log's own rows must still grow.
    *(
        Target(f"The warehouse's {what}", "at most", 1.2, f"most {what}, last quarter", f"most {what}, second quarter")
        for what in ("files", "bytes")
    ),
]


def measure(bench: Bench) -> Iterator[Sample]:
    options = bench.options
    old = Project(bench.worker(), (options.keep or bench.folder).resolve() / "old", BY_CATEGORY)
    source, sizes = Source(bench.folder / "files", ROWS, load_files=1), old.folder / "sizes.jsonl"
    _catch_up(old, source)
    while source.batches < options.syncs:
        old.take(source.batch(CHANGES))
        if source.batches % SYNCS_BETWEEN_SIZES == 0:
            _record_sizes(old, source, sizes)
    yield Sample("syncs before the timing", source.batches, "syncs")
    if options.rounds:
        yield from _beside_a_twin(bench, old, source)
    _record_sizes(old, source, sizes)
    yield from _growth([json.loads(line) for line in sizes.read_text().splitlines()])
    require_rows_and_report(old, source)


def _catch_up(project: Project, source: Source) -> None:
    """Load the project, or bring the source to where an earlier run left it."""
    landing = project.folder / "landing" / source.table
    if not (landing / source.load[0].name).exists():
        project.call("land", source.load)
    for _ in [*landing.glob("2024*.csv"), *project.folder.glob("removed/*.csv")]:
        source.mixed(CHANGES)
    project.call("sync")


def _beside_a_twin(bench: Bench, old: Project, source: Source) -> Iterator[Sample]:
    twin_source = Source(bench.folder / "twin-files", ROWS, load_files=1)
    twin = bench.loaded("young", BY_CATEGORY, twin_source)
    for _ in range(min(TWIN_SYNCS, source.batches)):
        twin.take(twin_source.batch(CHANGES))
    yield from _by_turns(bench, [("old", old, source), ("young", twin, twin_source)])
    # Each sync lists the landing folder, so its size is told apart from the warehouse's age.
    for project in (old, twin):
        (project.folder / "removed").mkdir(exist_ok=True)
        for file in sorted(project.folder.glob("landing/*/2024*.csv"))[:-TWIN_SYNCS]:
            file.rename(project.folder / "removed" / file.name)
    yield from _by_turns(bench, [(f"old{PRUNED}", old, source), (f"young{PRUNED}", twin, twin_source)])
    require_rows_and_report(twin, twin_source)


def _by_turns(bench: Bench, turns: list[tuple[str, Project, Source]]) -> Iterator[Sample]:
    """They take turns, since a machine's speed drifts."""
    syncs = defaultdict(list)
    for _, project, _ in turns:
        project.call("command", "status")
        project.call("query")
    for number in range(bench.options.rounds):
        turns.reverse()
        for age, project, its_source in turns:
            syncs[age].append(project.take(its_source.batch(CHANGES)))
            yield Sample(f"a sync, {age}", syncs[age][-1])
            if number % SYNCS_BETWEEN_READS == 0:
                yield Sample(f"status, {age}", project.seconds("command", "status"))
                yield Sample(f"a query, {age}", project.seconds("query"))
    for age, seconds in syncs.items():
        yield Sample(f"the mean sync, with upkeep, {age}", statistics.mean(seconds))
        yield Sample(f"the longest sync, {age}", max(seconds))


def _record_sizes(project: Project, source: Source, file: Path) -> None:
    look = {"syncs": source.batches, "time": round(time.time()), "tables": project.call("sizes")}
    with file.open("a") as lines:
        print(json.dumps(look), file=lines)
    totals = ", ".join(f"{_total(look, what):,} {what}" for what in ("files", "bytes", "snapshots"))
    print(f"After {source.batches} syncs: {totals}", file=sys.stderr)


def _growth(looks: list[dict]) -> Iterator[Sample]:
    yield Sample("most snapshots", max(t["snapshots"] for look in looks for t in look["tables"].values()), "snapshots")
    for table, size in looks[-1]["tables"].items():
        yield from (Sample(f"{what} of {table} at the end", value, what) for what, value in size.items())
    syncs = looks[-1]["syncs"]
    for name, quarter in (("second", 2), ("last", 4)) if syncs >= MIN_SYNCS_FOR_GROWTH else ():
        within = [look for look in looks if quarter - 1 < 4 * look["syncs"] / syncs <= quarter]
        for what in ("files", "bytes"):
            yield Sample(f"most {what}, {name} quarter", max(_total(look, what) for look in within), what)


def _total(look: dict, what: str) -> int:
    return sum(size[what] for size in look["tables"].values())
