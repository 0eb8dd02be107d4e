"""python -m benchmarks [--rows N] [PART ...]"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import latency, many_tables, merges, results

PARTS = {
    "merges": lambda folder, rows: merges.side_by_side(folder, rows),
    "freshness": lambda folder, rows: latency.freshness(folder, rows),
    "long-run": lambda folder, rows: merges.long_run(folder, rows // 10),
    "many-files": lambda folder, rows: latency.many_files(folder, rows // 100),
    "many-tables": lambda folder, rows: many_tables.measure(folder, rows // 10),
}
OUTPUT = Path("build", "benchmark.json")


def median(figures):
    return None if None in figures else round(statistics.median(figures), 4)


def main():
    parser = argparse.ArgumentParser(description="Figures of parts that are not run are kept from the last run.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--rows", type=int, default=10_000_000)
    arguments = parser.parse_args()
    os.environ["DAGSTER_DISABLE_TELEMETRY"] = "1"
    OUTPUT.parent.mkdir(exist_ok=True)
    kept = json.loads(OUTPUT.read_text()) if arguments.parts and OUTPUT.exists() else []
    figures = {(entry["workload"], entry["system"]): entry for entry in kept}
    for part in arguments.parts or PARTS:
        samples = {}
        with tempfile.TemporaryDirectory() as folder:
            for workload, system, seconds, written in PARTS[part](Path(folder), arguments.rows):
                print(f"\n{workload} {system}: {seconds and round(seconds, 2)} s", file=sys.stderr)
                samples.setdefault((workload, system), []).append((seconds, written))
        for (workload, system), runs in samples.items():
            seconds, written = map(median, zip(*runs, strict=True))
            entry = {
                "workload": workload,
                "system": system,
                "seconds": seconds,
                "bytes_written": written and int(written),
            }
            figures[workload, system] = entry
        OUTPUT.write_text(json.dumps(list(figures.values()), indent=1))
    print(results.table(figures), results.targets(figures), sep="\n\n")
    results.chart(figures, OUTPUT.with_suffix(".png"))


if __name__ == "__main__":
    main()
