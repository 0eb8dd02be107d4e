"""A few seconds of `make fuzz`."""

import pytest

from lakehouse_tests.fuzz.runner import Runner
from lakehouse_tests.fuzz.targets import TARGETS


@pytest.fixture(scope="module")
def runner():
    with Runner() as running:
        yield running


@pytest.mark.parametrize("name", TARGETS)
def test_no_case_crashes_passes_a_cap_or_loses_a_row(runner, name):
    for seed in range(40):
        failure = runner.failure(TARGETS[name], seed)
        assert failure is None, f"Seed {seed}: {failure}"
