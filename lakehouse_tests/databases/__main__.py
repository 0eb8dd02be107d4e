"""Record the seeds that a folder lacks, and check them all in one JVM."""

import io
import os
import shutil
import sys
import tempfile
import textwrap
import time
import traceback
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path

import click

from lakehouse_tests.databases.check import FORMS, check
from lakehouse_tests.databases.recorder import KINDS, Recorder
from lakehouse_tests.databases.recording import INDEX, Recording
from lakehouse_tests.support.environment import isolate


def parse_seeds(text):
    spans = [part.split("-") for part in text.split(",")]
    return [seed for span in spans for seed in range(int(span[0]), int(span[-1]) + 1)]


@click.command(help=__doc__)
@click.option("--kind", "kinds", type=click.Choice(list(KINDS)), multiple=True, default=list(KINDS))
@click.option("--seeds", type=parse_seeds, default="0-19", metavar="SEEDS", help="Such as 0-19, or 3,7.")
@click.option("--recordings", type=click.Path(path_type=Path), default="build/recordings", show_default=True)
@click.option("--form", type=click.Choice(FORMS), default=FORMS[0], help="How the configuration names the tables.")
@click.option("--record-only", is_flag=True)
def main(kinds, seeds, recordings, form, record_only):
    isolate()
    os.environ.setdefault("SPARK_SUBMIT_OPTS", "-XX:TieredStopAtLevel=1")  # small tables never repay the full compiler
    folders = {(kind, seed): recordings / f"{kind}-{seed}" for kind, seed in product(kinds, seeds)}
    record_missing(folders)
    if not record_only:
        passed = [check_and_report(Recording.load(folder), form) for folder in folders.values()]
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


def check_and_report(recording, form):
    """Return whether it passed. A project that failed is kept, to be looked into."""
    label, started = f"{recording.kind} {recording.seed}", time.monotonic()
    project = Path(tempfile.mkdtemp(prefix=f"{recording.kind}-{recording.seed}-"))
    try:
        warnings = check(recording, project, form)
    except Exception as error:
        details = str(error) if isinstance(error, AssertionError) else traceback.format_exc()
        print(f"{label}: FAILED in {project}\n{textwrap.indent(details, '    ')}", flush=True)
        return False
    shutil.rmtree(project)
    print(f"{label}: equal, in {time.monotonic() - started:.0f} s", *warnings, sep="\n    ", flush=True)
    return True


if __name__ == "__main__":
    main()
