"""Run cases in another process, which is ended if one takes too much time or memory."""

import logging
import multiprocessing
import os
import random
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

OURS = str(Path(__file__).parents[2] / "lakehouse")  # and lakehouse_tests
MAX_CASES_PER_READING = 40


class Caps(NamedTuple):
    cpu_seconds: float = 10
    """Unlike the clock, this does not depend on what else the machine does."""
    clock_seconds: float = 300
    memory_bytes: int = 2**30


class Runner:
    def __init__(self, caps=None):
        self._caps, self._pool = caps or Caps(), None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stop()

    def failures(self, target, seeds):
        """Yield what went wrong, and the seeds that repeat it. The first line says the kind."""
        read = 0
        for seed in seeds:
            if isinstance(outcome := self._outcome(target, seed), str):
                yield outcome, [seed]
            read += outcome is True
        if read < len(seeds) // MAX_CASES_PER_READING:
            yield "nearly every input is refused", seeds

    def _outcome(self, target, seed):
        """Run one case, and return what went wrong, or else whether its input was read."""
        if not self._pool:
            self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self._worker = psutil.Process(self._pool.submit(_prepare).result())
        cpu_before, started = self._cpu_seconds(), time.monotonic()
        case = self._pool.submit(_run, target, seed)
        with suppress(BrokenProcessPool, psutil.NoSuchProcess):
            while wait([case], timeout=0.02).not_done:
                if excess := self._excess(self._cpu_seconds() - cpu_before, time.monotonic() - started):
                    self._stop()
                    return excess
            return case.result()
        self._stop()
        return "the process died"

    def _cpu_seconds(self):
        return sum(self._worker.cpu_times()[:2])

    def _excess(self, cpu_seconds, clock_seconds):
        if self._worker.memory_info().rss > self._caps.memory_bytes:
            return "over the cap on memory"
        if cpu_seconds > self._caps.cpu_seconds or clock_seconds > self._caps.clock_seconds:
            return "over the cap on time"
        return None

    def _stop(self):
        if self._pool:
            with suppress(psutil.NoSuchProcess):
                self._worker.kill()
            self._pool.shutdown()
            self._pool = None


def _prepare():
    logging.disable()
    return os.getpid()


def _run(target, seed):
    try:
        return bool(target(random.Random(seed)))
    except Exception as error:
        ours = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename.startswith(OURS)][-1]
        return f"{type(error).__name__} in {ours.name}\n{''.join(traceback.format_exception(error, limit=-8))}"
