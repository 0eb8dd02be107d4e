"""A few seconds of `make fuzz`."""

from functools import partial
from unittest import mock

import pytest

from lakehouse.errors import UnreadableFileError
from lakehouse.formats import readers
from lakehouse_tests.fuzz.runner import Runner
from lakehouse_tests.fuzz.targets import TARGETS

SEEDS = range(40)
FILE_TARGETS = ["csv_file", "gzip_file", "parquet_file", "json_file", "json_event", "avro_file", "parquet_events"]


@pytest.fixture(scope="module")
def runner():
    with Runner() as running:
        yield running


@pytest.mark.parametrize("name", TARGETS)
def test_no_case_crashes_passes_a_cap_or_loses_a_row(runner, name):
    for failure, seeds in runner.failures(TARGETS[name], SEEDS):
        pytest.fail(f"Seeds {seeds}: {failure}")


def holding_every_file(name, chance):
    with mock.patch.object(readers, "read", side_effect=UnreadableFileError("it is held")):
        return TARGETS[name](chance)


@pytest.mark.parametrize("name", FILE_TARGETS)
def test_a_reader_that_holds_every_file_fails(runner, name):
    *_, (failure, _) = runner.failures(partial(holding_every_file, name), SEEDS)
    assert failure == "nearly every input is refused"
