"""An ordinary database: 50 changes in each of 30 tables of 20,000 rows."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.data import Source
from benchmarks.systems import Layout
from benchmarks.worker import Sample, Worker, require_same_rows

CHANGED_TABLES, ALL_TABLES, ROWS, CHANGES = 30, 500, 20_000, 50
IDLE_ROWS = 100
WARM_UP_ROUNDS, ROUNDS = 3, 3


def thirty_tables(folder: Path, workers: Sequence[Worker], among: Worker | None = None) -> Iterator[Sample]:
    """The worker `among` also takes the same changes into a database that has 470 idle tables beside them."""
    names = [f"table_{number:03}" for number in range(ALL_TABLES)]
    sources = [Source(folder / "files", ROWS, name) for name in names[:CHANGED_TABLES]]
    projects = [("30-tables", w.loaded(folder, Layout((), names[:CHANGED_TABLES]), *sources)) for w in workers]
    if among:
        idle = [Source(folder / "files", IDLE_ROWS, name) for name in names[CHANGED_TABLES:]]
        projects.append(("30-among-500", among.loaded(folder / "among", Layout((), names), *sources, *idle)))
    rounds = [[source.batch(CHANGES) for source in sources] for _ in range(WARM_UP_ROUNDS + ROUNDS)]
    for number, files in enumerate(rounds):
        in_turn = reversed(projects) if number % 2 else projects  # a JVM that is still warming favours the later
        samples = [project.take(workload, *files) for workload, project in in_turn]
        yield from samples if number >= WARM_UP_ROUNDS else ()
    require_same_rows([project for _, project in projects], names[:CHANGED_TABLES])
