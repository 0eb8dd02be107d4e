"""The runner notices each way in which a case can go wrong, and goes on."""

import os
import time

import pytest

from lakehouse_tests.fuzz.runner import Caps, Runner


def passes(chance):
    pass


def raises(chance):
    raise KeyError


def dies(chance):
    os._exit(1)


def spins(chance):
    while True:
        pass


def hoards(chance):
    hoard = b"x" * 300 * 2**20
    time.sleep(len(hoard))


def kinds(runner, target):
    return [failure.splitlines()[0] for failure, _ in runner.failures(target, [0])]


@pytest.mark.parametrize(
    ("target", "caps", "kind"),
    [
        (raises, Caps(), "KeyError in raises"),
        (spins, Caps(cpu_seconds=0.2), "over the cap on time"),
        (hoards, Caps(memory_bytes=250 * 2**20), "over the cap on memory"),
    ],
)
def test_a_failure_is_named(target, caps, kind):
    with Runner(caps) as runner:
        assert kinds(runner, target) == [kind]


def test_the_case_after_a_death_gets_a_new_process():
    with Runner() as runner:
        assert [kinds(runner, target) for target in (dies, passes)] == [["the process died"], []]
