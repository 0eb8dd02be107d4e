"""Loads and batches on a large table, and the long run on a smaller one.

The two sides of a ratio take turns, so that a machine whose speed drifts slows both alike.
"""

import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.data import Source
from benchmarks.systems import BUCKETED, BY_CATEGORY
from benchmarks.worker import Table, Worker

RUNS = 3
WARM_UP_ROUNDS = 5
PYICEBERG_LIMIT_SECONDS = 60
Sample = tuple[str, str, float | None, int | None]  # workload, system, seconds, bytes written


def side_by_side(folder: Path, rows: int) -> Iterator[Sample]:
    """Every system takes the same files, and must end with the same rows."""
    tenth, source = Source(folder / "tenth-files", rows // 10), Source(folder / "files", rows)
    small_batches = [tenth.batch(1000) for _ in range(RUNS)]
    sizes = {"1k": 1000, "100k": min(100_000, rows // 100)}
    warm_up = [*small_batches, *(tenth.batch(sizes["100k"]) for _ in range(WARM_UP_ROUNDS))]
    even = [(name, source.batch(size)) for name, size in sizes.items() for _ in range(RUNS)]
    recent = [("1k-recent", source.batch(1000, recent=True)) for _ in range(RUNS)]
    by_category = [(f"{name}-category", file) for name, file in even]

    with Worker("lakehouse") as ours, Worker("recipe") as recipe:
        for worker in (ours, recipe):
            table = worker.loaded(folder / "warm-up", BUCKETED, tenth)
            for file in warm_up:
                table.call("take", [file])
        for _ in range(RUNS):
            tables = [worker.new_table(folder / "bucketed", BUCKETED) for worker in (ours, recipe)]
            yield from (_take("load", table, *source.load) for table in tables)
        small, taken = ours.loaded(folder / "tenth", BUCKETED, tenth), []
        for workload, file in even + recent:
            if workload == "1k":
                yield _take("1k-tenth", small, small_batches.pop(0))
            taken.append([_take(workload, table, file) for table in tables])
            yield from taken[-1]
        yield from (_mean("bucketed-mean", samples) for samples in zip(*taken, strict=True))
        _require_equal({table.worker.system: table.call("checksum") for table in tables})

        tables = [worker.loaded(folder / "category", BY_CATEGORY, source) for worker in (ours, recipe)]
        yield from (_take(workload, table, file) for workload, file in by_category for table in tables)
        checksums = {table.worker.system: table.call("checksum") for table in tables}

    for system, limit in (("delta-rs", None), ("pyiceberg", PYICEBERG_LIMIT_SECONDS)):
        with Worker(system) as worker:
            for _ in range(RUNS):
                table = worker.new_table(folder / "category", BY_CATEGORY)
                yield _take("load", table, *source.load)
            for workload, file in by_category:
                try:
                    yield _take(workload, table, file, limit=limit)
                except (TimeoutError, EOFError):  # too slow, or out of memory
                    yield workload, system, None, None
                    break
            else:
                checksums[system] = table.call("checksum")
    _require_equal(checksums)


def long_run(folder: Path, rows: int, batches: int = 200) -> Iterator[Sample]:
    """Whether upkeep holds the pace. Each figure is of five batches in a row."""
    source, twin = Source(folder / "files", rows), Source(folder / "twin-files", rows)
    files, first_files = [source.batch(1000) for _ in range(batches)], [twin.batch(1000) for _ in range(7)]
    with Worker("lakehouse") as worker:
        old = worker.loaded(folder / "old", BY_CATEGORY, source)
        yield _mean("long-run-mean", [_take("", old, file) for file in files[:-5]])
        # The first batches again, on a new table, now that the JVM is as warm as it is for the last.
        new = worker.loaded(folder / "new", BY_CATEGORY, twin)
        for file in first_files[:2]:
            new.call("take", [file])
        for early, late in zip(first_files[2:], files[-5:], strict=True):
            yield _take("batch-5", new, early)
            yield _take("batch-200", old, late)
        yield from (("query-after-200", "lakehouse", *old.call("query")) for _ in range(5))
        old.call("compact")
        yield from (("query-compacted", "lakehouse", *old.call("query")) for _ in range(5))


def _take(workload: str, table: Table, *files: Path, limit: float | None = None) -> Sample:
    return workload, table.worker.system, *table.call("take", files, limit=limit)


def _mean(workload: str, samples) -> Sample:
    """Unlike a median, this counts the batches after which upkeep ran."""
    _, systems, seconds, written = zip(*samples, strict=True)
    return workload, systems[0], statistics.mean(seconds), round(statistics.mean(written))


def _require_equal(checksums: dict[str, str]) -> None:
    if len(set(checksums.values())) != 1:
        raise SystemExit(f"The systems ended with different rows: {checksums}")
