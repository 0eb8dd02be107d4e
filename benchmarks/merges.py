"""Loads and batches on a large table, and the long run on a smaller one."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from benchmarks.data import Source
from benchmarks.systems import BUCKETED, BY_CATEGORY
from benchmarks.worker import Worker

RUNS = 3
PYICEBERG_LIMIT_SECONDS = 60
Sample = tuple[str, str, float | None, int | None]  # workload, system, seconds, bytes written


def side_by_side(folder: Path, rows: int) -> Iterator[Sample]:
    """Every system takes the same files, and must end with the same rows."""
    tenth, source = Source(folder / "tenth", rows // 10), Source(folder / "source", rows)
    small_batches = [("1k-tenth", tenth.batch(1000)) for _ in range(RUNS)]
    sizes = {"1k": 1000, "100k": min(100_000, rows // 100)}
    warm_up = [*small_batches, ("", tenth.batch(sizes["100k"]))]
    even = [(name, source.batch(size)) for name, size in sizes.items() for _ in range(RUNS)]
    recent = [("1k-recent", source.batch(1000, recent=True)) for _ in range(RUNS)]
    by_category = [(f"{name}-category", file) for name, file in even]
    checksums: dict[str, dict[str, str]] = {"bucketed": {}, "category": {}}

    for system in ("lakehouse", "recipe"):
        with Worker(system) as worker:
            table = folder / system
            worker.load(table, BUCKETED, tenth)
            list(_batches(worker, warm_up))
            for _ in range(RUNS):
                yield "load", system, *worker.load(table, BUCKETED, source)
            taken = list(_batches(worker, even + recent))
            yield from (*taken, _mean("bucketed-mean", taken))
            checksums["bucketed"][system] = worker.call("checksum")
            worker.load(table, BY_CATEGORY, source)
            yield from _batches(worker, by_category)
            checksums["category"][system] = worker.call("checksum")
            if system == "lakehouse":  # last, so that a colder JVM does not flatter the large table
                worker.load(table, BUCKETED, tenth)
                yield from _batches(worker, small_batches)

    for system, limit in (("delta-rs", None), ("pyiceberg", PYICEBERG_LIMIT_SECONDS)):
        with Worker(system) as worker:
            for _ in range(RUNS):
                yield "load", system, *worker.load(folder / system, BY_CATEGORY, source)
            for workload, file in by_category:
                try:
                    yield workload, system, *worker.call("take", [file], limit=limit)
                except (TimeoutError, EOFError):  # too slow, or out of memory
                    yield workload, system, None, None
                    break
            else:
                checksums["category"][system] = worker.call("checksum")

    for layout, found in checksums.items():
        if len(set(found.values())) != 1:
            raise SystemExit(f"The systems ended with different rows on the {layout} table: {found}")


def long_run(folder: Path, rows: int, batches: int = 200) -> Iterator[Sample]:
    """Whether upkeep holds the pace. Each figure is of five batches in a row, so upkeep's turn is among them."""
    source = Source(folder / "source", rows)
    files = [("", source.batch(1000)) for _ in range(batches)]
    with Worker("lakehouse") as worker:
        worker.load(folder / "long", BY_CATEGORY, source)
        taken = list(_batches(worker, files))
        yield from (("batch-200", *sample[1:]) for sample in taken[-5:])
        yield _mean("long-run-mean", taken)
        yield from (("query-after-200", "lakehouse", *worker.call("query")) for _ in range(5))
        worker.call("compact")
        yield from (("query-compacted", "lakehouse", *worker.call("query")) for _ in range(5))
        # The first batches again, on a new table, now that the JVM is as warm as it was for the last.
        worker.load(folder / "short", BY_CATEGORY, source)
        yield from (("batch-5", *sample[1:]) for sample in list(_batches(worker, files[:7]))[2:])


def _batches(worker: Worker, batches) -> Iterator[Sample]:
    for workload, file in batches:
        yield workload, worker.system, *worker.call("take", [file])


def _mean(workload: str, samples: list[Sample]) -> Sample:
    """Unlike a median, this counts the batches after which upkeep ran."""
    _, systems, seconds, written = zip(*samples, strict=True)
    return workload, systems[0], statistics.mean(seconds), round(statistics.mean(written))
