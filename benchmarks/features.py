"""The CPU time of each feature, beside the plain case in the same JVM, by turns.

The plain case is the headlines' table with its report, at a fifth of its rows.
"""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks import data
from benchmarks.bench import Bench
from benchmarks.data import Keyless, Source, UuidKeys
from benchmarks.results import OURS, Sample, Target
from benchmarks.systems import BY_CATEGORY, COLUMNS, Layout
from benchmarks.worker import Project, require_rows, require_rows_and_report

PLAIN, CPU = "the plain case", "CPU s"
CHANGES, SMALL_FILES, SHELVES = 1000, 2000, 1000
# Every quantity is the key of a shelf, so that each product has a partner.
JOINED = """
    SELECT s.category, count(*) AS products, sum(s.quantity_available) AS room
    FROM products p JOIN shelves s ON p.quantity_available = s.product_id GROUP BY 1
"""
KEYLESS_LOAD, KEYLESS_DELETE = "no key: the load", "no key: one delete"
INSERTS_BEFORE, INSERTS_AFTER = "no key: 1,000 inserts", "no key: 1,000 inserts after a delete"
MANY_FILES, HISTORY, BOTH_SIDES = "2,000 files of one row", "history: 1,000 changes", "a joined report, both changed"
UUIDS, ONE_FILE = "UUID keys, in the large table: 1,000 changes", "a load that is one file"
ERASE, VERIFY = "`erase` of one key", "`verify`"
TARGETS = [
    *(
        Target(work, "at most", 2, work, (work, PLAIN))
        for work in (KEYLESS_DELETE, KEYLESS_LOAD, MANY_FILES, HISTORY, BOTH_SIDES, UUIDS)
    ),
    Target(f"{INSERTS_AFTER}, against those before", "at most", 2, INSERTS_AFTER, INSERTS_BEFORE),
    # All cores, as far as the same rows in ten files can use them.
    Target(
        f"{ONE_FILE}: cores, against ten files", "at least", 0.9, f"{ONE_FILE}: cores", (f"{ONE_FILE}: cores", PLAIN)
    ),
    *(Target(f"{work}, against the load", "at most", 1, work, (ONE_FILE, PLAIN)) for work in (ERASE, VERIFY)),
]
Files = Sequence[Path]


class Pair:
    """A project with the feature, and a plain one."""

    def __init__(self, bench: Bench, layout: Layout):
        self.bench, self.layouts, self.projects = bench, {OURS: layout, PLAIN: BY_CATEGORY}, dict[str, Project]()

    def load(self, work: str, ours: Files, plain: Files, runs: int = 1) -> Iterator[Sample]:
        for _ in range(self.bench.repeats(runs)):
            self.projects = {case: self.bench.project(case, layout) for case, layout in self.layouts.items()}
            yield from self._take(work, {OURS: ours, PLAIN: plain})

    def batches(self, work: str, make: Callable[[], tuple[Files, Files]], runs: int = 3) -> Iterator[Sample]:
        """Time the files that `make` returns for each of the two. The first round only warms."""
        for number in range(1 + self.bench.repeats(runs)):
            files = list(zip((OURS, PLAIN), make(), strict=True))
            samples = list(self._take(work, dict(reversed(files) if number % 2 else files)))
            yield from samples if number else ()

    def require(self, ours: Source, plain: Source) -> None:
        require_rows_and_report(self.projects[OURS], ours)
        require_rows_and_report(self.projects[PLAIN], plain)

    def _take(self, work: str, files: Mapping[str, Files]) -> Iterator[Sample]:
        for case, its in files.items():
            self.projects[case].call("land", its)
            seconds, cpu_seconds = self.projects[case].cost("take", its)
            yield Sample(work, cpu_seconds, CPU, case)
            if work == ONE_FILE:
                yield Sample(f"{work}: wall time", seconds, system=case)
                yield Sample(f"{work}: cores", cpu_seconds / seconds, f"of {os.cpu_count()}", case)


def _plain(bench: Bench) -> Source:
    return Source(bench.folder / "files", bench.options.rows // 5)


def one_file_verify_and_erase(bench: Bench) -> Iterator[Sample]:
    source, pair = _plain(bench), Pair(bench, BY_CATEGORY)
    whole = bench.folder / "whole" / source.table / source.load[0].name
    whole.parent.mkdir(parents=True)
    whole.write_bytes(b"".join(file.read_bytes() for file in source.load))
    shutil.copystat(source.load[0], whole)
    yield from pair.load(ONE_FILE, [whole], source.load, runs=3)
    pair.require(source, source)

    project = pair.projects[PLAIN]
    for _ in range(3):
        project.take(source.batch(CHANGES))
    for _ in range(bench.repeats(2)):
        yield Sample(VERIFY, project.cost("command", "verify")[1], CPU)
        yield Sample(ERASE, project.cost("command", "erase", source.table, "--key", source.erase(), "--yes")[1], CPU)
    require_rows_and_report(project, source)


def keyless(bench: Bench) -> Iterator[Sample]:
    sources = Keyless(bench.folder / "keyless-files", bench.options.rows // 5), _plain(bench)
    pair = Pair(bench, Layout(settings={"key": [], "sequence_by": None}))
    yield from pair.load(KEYLESS_LOAD, *(source.load for source in sources), runs=2)
    inserts = {"inserts": CHANGES}
    for work, change in {INSERTS_BEFORE: inserts, KEYLESS_DELETE: {"deletes": 1}, INSERTS_AFTER: inserts}.items():
        yield from pair.batches(work, lambda change=change: [[one.file_of(one.change(**change))] for one in sources])
    pair.require(*sources)


def many_files(bench: Bench) -> Iterator[Sample]:
    """The plain case has the same changes in one file."""
    source, pair = _plain(bench), Pair(bench, BY_CATEGORY)

    def make():
        changes = source.mixed(min(SMALL_FILES, bench.options.rows // 500))
        names = (f"20240601-{source.batches:04}{row:05}.csv" for row in range(len(changes)))
        return [source.write(name, changes.slice(row, 1)) for row, name in enumerate(names)], [source.file_of(changes)]

    pair.projects = {case: bench.loaded(case, BY_CATEGORY, source) for case in pair.layouts}
    yield from pair.batches(MANY_FILES, make)
    pair.require(source, source)


def history(bench: Bench) -> Iterator[Sample]:
    source, pair = _plain(bench), Pair(bench, Layout(settings={"history": True}))
    yield from pair.load("history: the load", source.load, source.load)
    yield from pair.batches(HISTORY, lambda: [[source.batch(CHANGES)]] * 2, runs=5)
    pair.require(source, source)
    written = data.read(sorted(source.folder.iterdir()))
    versions = data.query("SELECT * EXCLUDE (op) FROM written WHERE op != 'D'", written=written)
    require_rows([pair.projects[OURS]], "products_history", versions)


def joined_report(bench: Bench) -> Iterator[Sample]:
    """1,000 changes to the products and ten to their shelves. The plain case has the first, and its own report."""
    source, shelves = _plain(bench), Source(bench.folder / "files", SHELVES, "shelves", load_files=1)
    pair = Pair(bench, Layout(["products", "shelves"], reports={"joined": {"sql": JOINED}}))

    def make():
        changes = source.batch(CHANGES)
        return [changes, shelves.batch(10)], [changes]

    yield from pair.load("a joined report: the load", source.load + shelves.load, source.load)
    yield from pair.batches(BOTH_SIDES, make, runs=5)
    tables = {one.table: one.rows() for one in (source, shelves)}
    for name, rows in (tables | {"joined": data.query(JOINED, **tables)}).items():
        require_rows([pair.projects[OURS]], name, rows)
    require_rows_and_report(pair.projects[PLAIN], source)


def uuid_keys(bench: Bench) -> Iterator[Sample]:
    sources = [kind(bench.folder / kind.__name__, bench.options.rows) for kind in (UuidKeys, Source)]
    pair = Pair(bench, Layout(settings={"columns": COLUMNS | {"product_id": "string"}}))
    yield from pair.load("UUID keys, in the large table: the load", *(source.load for source in sources))
    yield from pair.batches(UUIDS, lambda: [[source.batch(CHANGES)] for source in sources])
    pair.require(*sources)


STEPS = [one_file_verify_and_erase, keyless, many_files, history, joined_report, uuid_keys]
