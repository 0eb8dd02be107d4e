"""The job alone, as Glue's schedule starts it. Its real code runs, in a thread and the tests' JVM."""

import json
import logging
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest

from lakehouse import load_config
from lakehouse.iceberg.lake import Lake
from lakehouse.job import main
from lakehouse.job.main import Memory, MemoryFile
from lakehouse.operations import shares
from lakehouse.sources.files.watching import notifications
from lakehouse.upkeep import routine
from lakehouse_tests.job.conftest import TEMPLATE
from lakehouse_tests.support.jobs import NOTES, rows


@pytest.mark.system
def test_the_job_syncs_does_each_day_s_work_once_and_alerts_once(
    cloud, quick_job, configure, webhook, monkeypatch, caplog
):
    roles = {"pipeline_role": cloud.stack.outputs["PipelineRole"], "job_role": cloud.stack.outputs["JobRole"]}
    share = {"table": "notes", "principals": ["111122223333"], "method": "tags"}
    url = configure(
        tables={"notes": NOTES}, automation={"webhook": webhook.url}, lake_formation=roles, shares={"partner": share}
    )
    cloud.put("dms/notes", {"LOAD00000001.csv": "I,1,a\nI,x,bad\n"})
    caplog.set_level(logging.INFO, "lakehouse")

    first = cloud.fire_trigger()
    assert first.status == 3 and rows(url, "notes") == [(1, "a")]
    (alert,) = webhook.messages
    assert alert["run_id"] == first.id and "notes_quarantine, is_empty" in alert["text"]
    assert "lakehouse_shares, no_drift: shares.partner: on cross-account version 1" in alert["text"]
    assert cloud.fire_trigger().status == 0 and len(webhook.messages) == caplog.text.count("Compacting the days") == 1
    assert cloud.forbidden(testing="JobRole") == []

    config = load_config(url)
    plan = shares.plan(Lake(config))
    shares.apply(config, shares.Plan(plan.prepare, plan.remove, plan.add, plan.owned, [], []))
    cloud.calls.clear()
    today = datetime.now(UTC)
    monkeypatch.setattr(main, "datetime", mock.Mock(now=lambda _: today + timedelta(days=3)))
    monkeypatch.setattr(routine, "datetime", main.datetime)
    cloud.fire_trigger()
    assert f"Compacting the days from {today:%F} to {today + timedelta(days=2):%F}" in caplog.text
    assert "lakeformation:GetResourceLFTags" in {call.action for call in cloud.calls}
    assert cloud.forbidden(testing="JobRole") == []


@pytest.fixture
def failing(cloud, configure, webhook):
    """A job whose sync needs no Spark to fail."""
    cloud.launch = lambda run: main.run([*run.argv, "--tables", "nots"], "no Spark is needed")
    return configure(tables={"notes": NOTES}, automation={"webhook": webhook.url})


def test_a_failure_exits_non_zero_and_an_undelivered_alert_is_sent_again(cloud, failing, webhook, caplog):
    webhook.status = 500
    assert cloud.fire_trigger().status == 2
    assert "The alert was not delivered: HTTP Error 500" in caplog.text and "secret-path" not in caplog.text
    webhook.status = 200
    assert [cloud.fire_trigger().status for _ in range(2)] == [2, 2]
    (alert,) = webhook.messages
    assert "`nots` is not a table" in alert["text"]


def test_a_run_that_was_killed_is_reported_by_the_next(cloud, failing, webhook):
    MemoryFile(load_config(failing), ["nots"]).write(Memory(running="jr_killed"))
    cloud.fire_trigger()
    assert ["did not finish" in alert["text"] for alert in webhook.messages] == [True, False]


def test_a_secret_gives_the_environment(cloud, failing, configure, webhook, monkeypatch):
    monkeypatch.setenv("HOOK", "")  # so that it is removed afterwards
    secret = cloud.client("secretsmanager").create_secret(
        Name=cloud.stack.bucket, SecretString=json.dumps({"HOOK": webhook.url})
    )
    cloud.stack.deploy(TEMPLATE.read_text(), cloud.stack.parameters | {"Secret": secret["ARN"]})
    configure(tables={"notes": NOTES}, automation={"webhook": "${env:HOOK}"})
    cloud.fire_trigger()
    assert len(webhook.messages) == 1 and cloud.forbidden(testing="JobRole") == []


def test_the_template_s_queue_tells_of_landed_files_and_no_others(cloud, configure):
    config = load_config(configure())
    cloud.put("dms/public/a", {"LOAD00000001.csv": "1\n"})
    root = f"s3://{cloud.stack.bucket}"
    paths = notifications.changed_paths(config, cloud.stack.outputs["QueueUrl"], root, float("inf"))
    assert paths == {"dms/public/a/LOAD00000001.csv"} and cloud.forbidden(testing="PipelineRole") == []


def test_the_job_s_role_cannot_change_its_code_or_the_landed_files(cloud):
    for key in ("job/job.py", "job/lakehouse.yaml", "dms/a.csv"):
        assert not cloud.stack.allows("JobRole", "s3:PutObject", f"arn:aws:s3:::{cloud.stack.bucket}/{key}")
