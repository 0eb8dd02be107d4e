"""Requests and time with the files and the warehouse on S3, and Glue as the catalog.

SeaweedFS is S3 and moto is Glue, behind a proxy that counts every client's requests and can delay each.
"""

from collections.abc import Iterator
from contextlib import ExitStack

from benchmarks.bench import SMALL_CHANGES, Bench
from benchmarks.results import OURS, Sample, Target
from benchmarks.systems import THIRTY_TABLES, Layout
from benchmarks.worker import Project, Worker, require_rows, require_rows_and_report
from lakehouse_tests.support import moto_server
from lakehouse_tests.support.proxy import Proxy, proxying
from lakehouse_tests.system.servers import seaweed_server

DELAY_MS = 25
ONE, WITH_REPORT, EACH = "a small sync of one table", "the same, with a report", "a sync of 30 tables, for each"
LOCAL, UNDELAYED, DELAYED = "30 tables on a local disk", "30 tables on S3", f"30 tables on S3, with {DELAY_MS} ms added"
TARGETS = [
    Target(f"Requests of {ONE}", "at most", 40, ONE),
    Target(f"Requests of {EACH}", "at most", 25, EACH),
    Target(f"{DELAYED} to each request, against their local time", "at most", 2.5, DELAYED, LOCAL),
]


def measure(bench: Bench) -> Iterator[Sample]:
    with ExitStack() as stack:
        (bench.folder / "seaweed").mkdir()
        port = stack.enter_context(seaweed_server(bench.folder / "seaweed"))["s3.port"]
        proxy = stack.enter_context(proxying(f"http://127.0.0.1:{port}", stack.enter_context(moto_server.serving())))
        worker = stack.enter_context(Worker(OURS))  # a JVM gets its catalog's jars only as it starts
        yield from _one_table(bench, worker, proxy)
        yield from _thirty_tables(bench, worker, proxy)


def _one_table(bench: Bench, worker: Worker, proxy: Proxy) -> Iterator[Sample]:
    layouts = {ONE: Layout(partitions=(), reports={}), WITH_REPORT: Layout(partitions=())}
    projects = {
        work: Project(worker, bench.folder / f"one-{number}", _on_s3(layout, proxy))
        for number, (work, layout) in enumerate(layouts.items())
    }
    (source,) = bench.small_tables(["products"])
    for files in (source.load, [source.batch(SMALL_CHANGES)]):
        for project in projects.values():
            project.take(*files)
    for _ in range(bench.repeats(3)):
        files = [source.batch(SMALL_CHANGES)]
        for work, project in projects.items():
            yield Sample(work, _counted(project, files, proxy)[1], "requests")
    require_rows([projects[ONE]], source.table, source.rows())
    require_rows_and_report(projects[WITH_REPORT], source)


def _thirty_tables(bench: Bench, worker: Worker, proxy: Proxy) -> Iterator[Sample]:
    sources = bench.small_tables(THIRTY_TABLES.tables)
    local = bench.project("local", THIRTY_TABLES)
    remote = Project(worker, bench.folder / "remote", _on_s3(THIRTY_TABLES, proxy))

    def batch():
        return [source.batch(SMALL_CHANGES) for source in sources]

    for files in [[file for source in sources for file in source.load], *(batch() for _ in range(bench.repeats(3)))]:
        local.take(*files)
        remote.take(*files)
    for work, delay_ms in [(UNDELAYED, 0), (DELAYED, DELAY_MS)] * bench.repeats(3):
        files = batch()
        yield Sample(LOCAL, local.take(*files))
        seconds, requests = _counted(remote, files, proxy, delay_ms)
        yield Sample(work, seconds)
        yield Sample(EACH, requests / len(sources), "requests")
    for source in sources:
        require_rows([local, remote], source.table, source.rows())


def _on_s3(layout: Layout, proxy: Proxy) -> Layout:
    account = moto_server.Account(proxy.url)
    project = account.warehouse | {"catalog": {"type": "glue"}}
    return layout._replace(project=project, landing=f"s3://{account.bucket}/landing")


def _counted(project: Project, files, proxy: Proxy, delay_ms: int = 0) -> tuple[float, int]:
    """Return the seconds and the requests of the sync that takes these files."""
    project.call("land", files)
    with proxy.counting(delay_ms) as requests:
        seconds = project.seconds("take", files)
    return seconds, len(requests)
