"""Fuzz the readers and parsers: python -m lakehouse_tests.fuzz --seed S --seeds N"""

import argparse
import random
import sys
import time
from collections import Counter

from lakehouse_tests.fuzz.runner import Runner
from lakehouse_tests.fuzz.targets import TARGETS


def main(names, seeds):
    """Give each seed to each target, and return the count of each kind of failure. The first of a kind is shown."""
    failures = Counter()
    with Runner() as runner:
        for name in names:
            started = time.monotonic()
            for failure, its in runner.failures(TARGETS[name], seeds):
                kind = name, failure.partition("\n")[0]
                if kind not in failures:
                    print(f"{failure}\nFAILED. To repeat it: --target {name} --seed {its[0]} --seeds {len(its)}\n")
                failures[kind] += 1
            print(f"{name}: seeds {seeds[0]} to {seeds[-1]}, in {time.monotonic() - started:.0f} s")
    return failures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**9), help="the first seed")
    parser.add_argument("--seeds", type=int, default=10_000, help="how many each target gets")
    parser.add_argument("--target", action="append", choices=TARGETS, help="the default is all")
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if failures := main(arguments.target or TARGETS, range(arguments.seed, arguments.seed + arguments.seeds)):
        sys.exit("\n".join(f"{count:6} {name}: {kind}" for (name, kind), count in failures.items()))
    print("No case crashed, passed a cap or lost a row, and no reader refused everything.")
