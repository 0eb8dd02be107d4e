"""How far slow work has come: the figures, where they are shown, and the work that gives them."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import pytest

from lakehouse import meters
from lakehouse.formats import text
from lakehouse.formats.masks import Masks
from lakehouse.formats.read_tasks import FileInput, Reader
from lakehouse.iceberg import tasks
from lakehouse_tests.support.environment import until
from lakehouse_tests.support.meters import readings
from lakehouse_tests.support.project import LOAD, NOTES, Project
from lakehouse_tests.support.reading import shape_of

SLOW_COMMAND = """
import logging, time, click
from lakehouse import cli, meters

@cli.lakehouse.command()
def slow():
    with meters.measuring("orders") as meter:
        meter.reach(1, 2)
        time.sleep(0.3)
        logging.getLogger("lakehouse").info("Meanwhile")
        time.sleep(0.3)
    click.echo("[]")

meters.QUIET_SECONDS, meters.TICK_SECONDS, meters.LOG_SECONDS = 0, 0.01, 0.1
cli.main()
"""


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(meters, "time", clock)
    monkeypatch.setattr(meters, "TICK_SECONDS", 0.01)
    return clock


def test_a_meter_gives_only_what_was_counted(clock):
    with meters.shown(), meters.measuring("orders") as meter:
        meter.reach(200, 1000)  # as a load that goes on after a kill
        clock.now = 10
        assert str(meter) == "orders, 20%, 10 s so far"
        meter.tally().add(100, rows=50_000)
        assert str(meter) == "orders, 30%, 5,000 rows a second, about 70 s left"
        meter.rewind()
        assert str(meter) == "orders, 20%, 5,000 rows a second, about 80 s left"
        clock.now = 200
        meter.reach(1000, 1000)
        assert str(meter) == "orders, 100%, 250 rows a second, 3 min so far"
        meter.reach(0, 1000)
        assert str(meter) == "orders, 3 min so far"


def test_quick_work_is_not_shown_and_tables_give_no_time_left(clock):
    shown = []
    with meters.shown(shown.append):
        for table in meters.each_table("abc", "Looking"):
            if table == "a":
                until(lambda: len(shown) > 2)
                assert not any(shown)
            elif table == "b":
                clock.now = 5
                until(lambda: shown[-1] == ["Looking, 1 of 3 tables done, 5 s so far"], 10)
        assert shown[-1] == []


def test_a_task_on_another_machine_counts_nothing_and_leaves_nothing():
    with meters.shown(), meters.measuring("orders") as meter:
        tally = meter.tally()
    tally.add(1)
    assert not os.path.exists(tally.file)


def test_a_terminal_is_left_clean_and_a_pipe_gets_plain_lines():
    command, env = [sys.executable, "-c", SLOW_COMMAND, "slow"], os.environ | {"TERM": "xterm"}
    piped = subprocess.run(command, capture_output=True, text=True, env=env)
    assert piped.stdout == "[]\n" and set(piped.stderr.splitlines()) == {"orders, 50%, 1 s so far", "Meanwhile"}

    ours, theirs = pty.openpty()
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=env) as process,
        open(ours, "rb", 0) as screen,
    ):
        os.close(theirs)
        drawn = ""
        with suppress(OSError):  # it ends so
            while part := screen.read(4096):
                drawn += part.decode()
        assert process.stdout.read() == b"[]\n"
    assert "orders, 50%" in drawn
    assert re.sub(r"\x1b\[\?7l.*\n\x1b\[F\x1b\[J", "", drawn) == "Meanwhile\r\n"  # each is erased in its turn


def test_one_large_file_is_measured_as_it_is_read(clock, tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1000)
    project = Project(tmp_path, NOTES)
    project.land({LOAD: "".join(f"I,{key},a\n" for key in range(10_000))})
    (file,) = project.landing.files
    with meters.shown(), meters.measuring("notes") as meter:
        meter.reach(0, file.size)
        clock.now = 1
        lines = [str(meter) for _ in Reader(shape_of(), Masks(), tally=meter.tally()).file(FileInput(file))]
    assert re.fullmatch(r"notes, [56]\d%, [45],\d+ rows a second, about 1 s left", lines[len(lines) // 2])
    assert lines[-1] == "notes, 100%, 10,000 rows a second, 1 s so far"


def test_a_load_in_sparks_tasks_and_an_erase_give_their_rates(make_project, monkeypatch):
    monkeypatch.setattr(tasks, "BYTES_IN_PLACE", 0)
    project = make_project(NOTES)
    with readings() as lines:
        project.sync({LOAD: "".join(f"I,{key},zSecret {key}\n" for key in range(1000))})
        project.run("erase", "products", "--key", 7, "--yes")
    for label in ("products: reading", "products: merging", "Searching every file"):
        assert any(re.match(rf"{label}, 100%, [\d,]+ rows a second", line) for line in lines), lines
    assert "zSecret" not in str(lines)
