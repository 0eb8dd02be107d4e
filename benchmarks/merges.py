"""Loads and batches on a large table, and the long run on a smaller one."""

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
    warm_up, source = Source(folder / "warm-up", rows // 10), Source(folder / "source", rows)
    small_batches = [warm_up.batch(1000) for _ in range(4 + RUNS)]
    sizes = {"1k": 1000, "100k": min(100_000, rows // 100)}
    even = [(name, source.batch(size)) for name, size in sizes.items() for _ in range(RUNS)]
    recent = [(f"{name}-recent", source.batch(size, recent=True)) for name, size in sizes.items() for _ in range(RUNS)]
    by_category = [(f"{name}-category", file) for name, file in even]
    checksums: dict[str, dict[str, str]] = {"bucketed": {}, "category": {}}

    for system in ("lakehouse", "recipe"):
        with Worker(system) as worker:
            table = folder / system
            worker.call("open", table, BUCKETED)
            worker.call("take", warm_up.load)
            for file in small_batches[:-RUNS]:
                worker.call("take", [file])
            for file in small_batches[-RUNS:]:
                yield "1k-tenth", system, *worker.call("take", [file])
            for _ in range(RUNS):
                worker.call("open", table, BUCKETED)
                yield "load", system, *worker.call("take", source.load)
            yield from _batches(worker, system, even + recent)
            checksums["bucketed"][system] = worker.call("checksum")
            worker.call("open", table, BY_CATEGORY)
            worker.call("take", source.load)
            yield from _batches(worker, system, by_category)
            checksums["category"][system] = worker.call("checksum")

    for system, limit in (("delta-rs", None), ("pyiceberg", PYICEBERG_LIMIT_SECONDS)):
        with Worker(system) as worker:
            for _ in range(RUNS):
                worker.call("open", folder / system, BY_CATEGORY)
                yield "load", system, *worker.call("take", source.load)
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
    source = Source(folder / "long-source", rows)
    files = [source.batch(1000) for _ in range(batches)]
    with Worker("lakehouse") as worker:
        for measured in (files[:10], files):  # the first pass only warms the JVM
            worker.call("open", folder / "long-run", BY_CATEGORY)
            worker.call("take", source.load)
            taken = [worker.call("take", [file]) for file in measured]
        yield from (("batch-5", "lakehouse", *sample) for sample in taken[2:7])
        yield from (("batch-200", "lakehouse", *sample) for sample in taken[-5:])
        yield "batch-mean", "lakehouse", *(sum(figures) / len(taken) for figures in zip(*taken, strict=True))
        yield from (("query-after-200", "lakehouse", *worker.call("query")) for _ in range(5))
        worker.call("compact")
        yield from (("query-compacted", "lakehouse", *worker.call("query")) for _ in range(5))


def _batches(worker: Worker, system: str, batches) -> Iterator[Sample]:
    for workload, file in batches:
        yield workload, system, *worker.call("take", [file])
