import argparse
import random
import shutil
import sys
import tempfile
import time
import traceback
from pathlib import Path

from lakehouse_tests.soak.harness import Soak
from lakehouse_tests.support.environment import isolate

if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--conflicts", type=int, default=100)
    parser.add_argument("--without", choices=["position-guard", "exactly-once"], help="The harness must then fail.")
    arguments = parser.parse_args()
    isolate()
    start, folder = time.time(), Path(tempfile.mkdtemp(prefix="soak-"))
    soak = Soak(folder, arguments.seed, arguments.without)
    try:
        events = soak.run(arguments.kills, arguments.conflicts)
    except BaseException:
        print(*sorted(soak.events().items()), traceback.format_exc(), sep="\n")
        sys.exit(f"FAILED with --seed {arguments.seed}. The project and its lake are kept in {folder}.")
    shutil.rmtree(folder)
    print(*(f"{count:6} {event}" for event, count in sorted(events.items())), sep="\n")
    print(f"Seed {arguments.seed}, {time.time() - start:.0f} s: no row was lost, duplicated or resurrected.")
