"""Check seeded workloads in one JVM: from Debezium's files, recorded where a folder lacks them, from a URL, or both."""

import io
import os
import shutil
import sys
import tempfile
import textwrap
import time
import traceback
from contextlib import redirect_stdout
from functools import partial
from itertools import product
from pathlib import Path

import click

from lakehouse_tests.databases.check import FORMS, check
from lakehouse_tests.databases.follow import follow
from lakehouse_tests.databases.mend import mend
from lakehouse_tests.databases.recorder import KINDS, LIVE_KINDS, Recorder
from lakehouse_tests.databases.recording import INDEX, Recording
from lakehouse_tests.support.environment import isolate


def parse_seeds(text):
    spans = [part.split("-") for part in text.split(",")]
    return [seed for span in spans for seed in range(int(span[0]), int(span[-1]) + 1)]


@click.command(help=__doc__)
@click.option("--kind", "kinds", type=click.Choice(list(LIVE_KINDS)), multiple=True)
@click.option("--seeds", type=parse_seeds, default="0-19", metavar="SEEDS", help="Such as 0-19, or 3,7.")
@click.option("--recordings", type=click.Path(path_type=Path), default="build/recordings", show_default=True)
@click.option("--form", type=click.Choice(FORMS), default=FORMS[0], help="How the configuration names the tables.")
@click.option("--record-only", is_flag=True)
@click.option("--from-url", is_flag=True, help="Follow the database itself. This takes MariaDB too.")
@click.option("--mended", type=click.Choice(["advised", "default"]), help="Files with a URL, and Debezium's settings.")
def main(kinds, seeds, recordings, form, record_only, from_url, mended):
    isolate()
    os.environ.setdefault("SPARK_SUBMIT_OPTS", "-XX:TieredStopAtLevel=1")  # small tables never repay the full compiler
    if from_url:
        with Recorder() as servers:
            runs = product(kinds or LIVE_KINDS, seeds)
            passed = [report(kind, seed, partial(follow, servers.database(kind), seed)) for kind, seed in runs]
    elif mended:
        with Recorder() as servers:
            work = partial(mend, has_defaults=mended == "default")
            runs = product(kinds or LIVE_KINDS, seeds)
            passed = [report(k, seed, partial(work, servers.database(k), servers.engine, seed)) for k, seed in runs]
    else:
        folders = {(kind, seed): recordings / f"{kind}-{seed}" for kind, seed in product(kinds or KINDS, seeds)}
        record_missing(folders)
        if record_only:
            return
        passed = [report(*run, partial(check, Recording.load(folder), form=form)) for run, folder in folders.items()]
    print(f"{sum(passed)} of {len(passed)} passed")
    sys.exit(0 if all(passed) else 1)


def record_missing(folders):
    # Servers print their logs as they stop.
    with redirect_stdout(io.StringIO()), Recorder() as recorder:
        for (kind, seed), folder in folders.items():
            if not (folder / INDEX).exists():
                started = time.monotonic()
                shutil.rmtree(folder, ignore_errors=True)  # what an interrupted run left
                recorder.record(kind, seed, folder)
                print(f"{kind} {seed}: recorded in {time.monotonic() - started:.0f} s", file=sys.stderr)


def report(kind, seed, check_in):
    """Return whether it passed. A project that failed is kept, to be looked into."""
    label, started = f"{kind} {seed}", time.monotonic()
    project = Path(tempfile.mkdtemp(prefix=f"{kind}-{seed}-"))
    try:
        warnings = check_in(project) or ()
    except Exception as error:
        details = str(error) if isinstance(error, AssertionError) else traceback.format_exc()
        print(f"{label}: FAILED in {project}\n{textwrap.indent(details, '    ')}", flush=True)
        return False
    shutil.rmtree(project)
    print(f"{label}: equal, in {time.monotonic() - started:.0f} s", *warnings, sep="\n    ", flush=True)
    return True


if __name__ == "__main__":
    main()
