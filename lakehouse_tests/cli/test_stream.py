import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from lakehouse_tests.support.environment import until
from lakehouse_tests.support.project import FIRST, LOAD, NOTES


@pytest.mark.system
@pytest.mark.timeout(120)  # only its failure ends the stream
def test_a_stream_says_only_news_and_ends_with_its_cause(make_project, monkeypatch, tmp_path):
    monkeypatch.setattr(signal, "signal", lambda *_: None)  # Ctrl-C stays pytest's
    project = make_project(NOTES)
    project.document["tables"]["quiet"] = NOTES | {"source": {"path": "quiet"}}
    project.edit()
    project.land({LOAD: "1,a\n"})
    quiet, batches, lock = (tmp_path / name for name in ("quiet", "checkpoint/commits", ".lakehouse/dagster/.lock"))
    quiet.touch()

    def wait_for_batches(count):
        last = max((int(file.name) for file in batches.glob("[0-9]*")), default=-1)
        until((batches / str(last + count)).exists, 60)

    def meanwhile():
        try:
            wait_for_batches(3)
            quiet.unlink()  # so it is synced, with nothing to take
            wait_for_batches(3)
        finally:
            lock.unlink(missing_ok=True)
            lock.mkdir()
            project.land({FIRST: "U,1,b\n"})

    with ThreadPoolExecutor(1) as pool:
        steps = pool.submit(meanwhile)
        said = project.run("stream", "--trigger", 0.1, "--checkpoint", batches.parent, status=1)
    steps.result()
    assert project.rows() == [(1, "b")] and project.rows("quiet") == []
    assert said.stdout.splitlines() == [
        "products: 1 file taken; 1 inserted, 0 updated, 0 deleted, 0 superseded",
        "products: 1 file taken; 0 inserted, 1 updated, 0 deleted, 0 superseded",
    ]
    _, passing, fatal = said.stderr.splitlines()
    assert passing.startswith(f"Error: Cannot list {quiet}") and fatal.endswith(f"Is a directory: '{lock}'")
