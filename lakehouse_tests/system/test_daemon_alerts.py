"""Alerts from Dagster's real daemon."""

import pytest

from lakehouse_tests.support.environment import LAKEHOUSE, free_port, running, until
from lakehouse_tests.support.project import Project


@pytest.mark.long
def test_the_daemon_tells_of_a_sensor_that_keeps_failing_and_of_its_recovery(tmp_path, webhook):
    project, port = Project(tmp_path, automation={"webhook": webhook.url, "sensor_seconds": 1}), free_port()
    landing = project.path("")
    landing.parent.mkdir(parents=True, exist_ok=True)
    landing.write_text("a file in the folder's place")

    def is_told(words):
        return any(words in message["text"] for message in webhook.messages)

    with running([*LAKEHOUSE, "--config", project.file, "dev", "--no-warm", "--port", port], port):
        until(lambda: is_told("The sensor products_sensor: it keeps failing."))
        assert is_told("must be a folder")
        landing.unlink()
        landing.mkdir()
        until(lambda: is_told("Cleared: The sensor products_sensor"))
