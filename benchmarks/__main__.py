"""Measure Lakehouse, and print each figure beside its target. The exit status is 1 if a part fails."""

import argparse
import json
import statistics
import sys
import tempfile
import time
import traceback
from collections import defaultdict
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks import age, features, headlines, interfaces, live, results, s3, sensor
from benchmarks.bench import Bench
from benchmarks.results import Sample
from benchmarks.worker import WrongRowsError
from lakehouse_tests.support.environment import isolate

# Each part has its steps and its targets. A step that fails stops no other.
PARTS = {
    "headlines": ([headlines.thirty_tables, headlines.large_table], headlines.TARGETS),
    "age": ([age.measure], age.TARGETS),
    "s3": ([s3.measure], s3.TARGETS),
    "features": ([interfaces.warm, *features.STEPS], features.TARGETS),
    "live": ([live.load_and_backlog, live.latency], live.TARGETS),
    "cold": ([interfaces.cold], []),
    "sensor": ([sensor.measure], []),
}
DEFAULT = ["headlines", "age", "s3", "features", "live"]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", default=DEFAULT, help=f"{', '.join(PARTS)}. Default: {' '.join(DEFAULT)}")
    add("--rows", type=int, default=10_000_000, help="Those of the large table. The other sizes follow.")
    add("--once", action="store_true", help="Repeat nothing. This tries the benchmark, and its figures mean little.")
    add("--only", nargs="+", metavar="STEP", help="Only these steps of the parts, such as `keyless`.")
    add("--syncs", type=int, default=300, help="How many syncs `age` has made before its timing.")
    add("--rounds", type=int, default=64, help="How many syncs `age` times. With 0 it only makes its syncs.")
    add("--keep", type=Path, metavar="DIR", help="Keep the project of `age` here, and go on from where it stopped.")
    add("--output", type=Path, metavar="DIR", default=Path("build", "benchmark"), help="For each part's figures.")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"There is no part {', '.join(unknown)}.")
    return options


def run(step, bench: Bench) -> tuple[list[Sample], str | None]:
    """Return a step's samples, and why it failed if it did. Wrong rows void the samples."""
    samples = []
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        bench.folder = Path(folder)
        try:
            for sample in step(bench):
                print(f"{sample.workload}, {sample.system}: {sample}", file=sys.stderr)
                samples.append(sample)
        except Exception as error:
            traceback.print_exc()
            bench.close()  # a worker may have died
            reason = traceback.format_exception_only(error)[-1].strip().splitlines()[-1][:300]
            return [] if isinstance(error, WrongRowsError) else samples, f"`{step.__name__}` failed: {reason}"
    return samples, None


def medians(samples: list[Sample]) -> results.Figures:
    runs = defaultdict(list)
    for sample in samples:
        runs[sample.workload, sample.system].append(sample)
    return {name: its[0]._replace(value=statistics.median(one.value for one in its)) for name, its in runs.items()}


def main() -> None:
    options, reports, has_failed = parse(), [], False
    isolate()
    options.output.mkdir(parents=True, exist_ok=True)
    with redirect_stdout(sys.stderr), Bench(options) as bench:  # servers print their logs
        for part in options.parts:
            (steps, targets), start = PARTS[part], time.monotonic()
            outcomes = [run(step, bench) for step in steps if step.__name__ in (options.only or [step.__name__])]
            samples = [sample for its, _ in outcomes for sample in its]
            figures, failures = medians(samples), [failure for _, failure in outcomes if failure]
            has_failed |= bool(failures)
            sections = [f"## {part}, in {time.monotonic() - start:.0f} s", results.figures_table(figures)]
            sections += [results.targets_table(targets, figures)] if targets else []
            reports.append("\n\n".join([*sections, *failures]) + "\n")
            (options.output / f"{part}.md").write_text(reports[-1])
            (options.output / f"{part}.json").write_text(json.dumps([one._asdict() for one in samples], indent=1))
            print(reports[-1])
            if part == "headlines":
                headlines.chart(figures, options.output / "headlines.png")
    print(*reports, sep="\n")
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
