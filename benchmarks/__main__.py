"""python -m benchmarks [--quick] [--rows N] [PART ...]"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

from benchmarks import database, features, large_table, latency, results, sensor
from benchmarks.systems import SYSTEMS
from benchmarks.worker import Sample, Worker

OUTPUT = Path("build", "benchmark.json")
HEADLINES = ["large-table", "database"]


class Bench(ExitStack):
    """Keeps each system's process, so that its JVM is warmed only once."""

    def __init__(self, rows: int, is_quick: bool):
        super().__init__()
        self.rows, self.is_quick = rows, is_quick

    @cached_property
    def workers(self) -> dict[str, Worker]:
        workers = {name: self.enter_context(Worker(name)) for name in SYSTEMS}
        with tempfile.TemporaryDirectory() as folder:
            large_table.warm_up(Path(folder), list(workers.values()), self.rows)
        return workers

    @property
    def all(self) -> list[Worker]:
        return list(self.workers.values())

    @property
    def ours(self) -> Worker:
        return self.workers["lakehouse"]


PARTS = {
    "database": lambda b, folder: database.thirty_tables(folder, b.all, None if b.is_quick else b.ours),
    "large-table": lambda b, folder: large_table.beside_peers(folder, b.all, b.rows),
    "report": lambda b, folder: large_table.report(folder, b.ours, b.rows),
    "other-loads": lambda b, folder: large_table.other_loads(folder, b.ours, b.rows),
    "features": lambda b, folder: features.measure(folder, b.ours, b.rows // 40),
    "tenfold": lambda b, folder: large_table.ten_times_larger(folder, b.ours, b.rows),
    "long-run": lambda b, folder: large_table.long_run(folder, b.ours, b.rows // 10),
    "bucketed": lambda b, folder: large_table.bucketed(folder, b.ours, b.workers["recipe"], b.rows),
    "commands": lambda b, folder: latency.commands(folder),
    "many-files": lambda b, folder: latency.many_files(folder, b.rows // 100),
    "sensor": lambda b, folder: sensor.measure(folder, b.rows // 10),
}


def median(samples: list[Sample]) -> Sample:
    workloads, systems, seconds, written = zip(*samples, strict=True)
    size = None if None in written else int(statistics.median(written))
    return Sample(workloads[0], systems[0], round(statistics.median(seconds), 4), size)


def main():
    parser = argparse.ArgumentParser(description="Figures of parts that are not run are kept from the last run.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--quick", action="store_true", help="Only the four headline ratios.")
    arguments = parser.parse_args()
    os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
    output = OUTPUT.with_stem("benchmark-quick") if arguments.quick else OUTPUT
    output.parent.mkdir(exist_ok=True)
    kept = [Sample(**entry) for entry in json.loads(output.read_text())] if arguments.parts and output.exists() else []
    figures = {(sample.workload, sample.system): sample for sample in kept}
    with Bench(arguments.rows, arguments.quick) as bench:
        for part in arguments.parts or (HEADLINES if arguments.quick else PARTS):
            samples = {}
            with tempfile.TemporaryDirectory() as folder:
                for sample in PARTS[part](bench, Path(folder)):
                    print(f"{sample.workload}, {sample.system}: {sample.seconds:.2f} s", file=sys.stderr)
                    samples.setdefault((sample.workload, sample.system), []).append(sample)
            figures |= {name: median(runs) for name, runs in samples.items()}
            output.write_text(json.dumps([sample._asdict() for sample in figures.values()], indent=1))
    print(results.table(figures), results.ratios(figures), sep="\n\n")
    results.chart(figures, output.with_suffix(".png"))


if __name__ == "__main__":
    main()
