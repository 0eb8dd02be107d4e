import hashlib
import re
from unittest import mock

import pytest

from lakehouse.config import Backoff
from lakehouse.errors import LakehouseError
from lakehouse.iceberg import retry
from lakehouse.iceberg.catalogs.properties import catalog_properties
from lakehouse.iceberg.spark import jars, java, settings
from lakehouse_tests.support.project import Project


def test_a_missing_java_gives_the_cure(monkeypatch, tmp_path):
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(LakehouseError, match=r"there is none .* Install Java 17 or 21"):
        java.find_java()


def test_an_old_java_gives_the_cure(monkeypatch, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/java").write_text("#!/bin/sh\necho 'java version \"1.8.0_392\"' >&2\n")
    (tmp_path / "bin/java").chmod(0o755)
    monkeypatch.setenv("JAVA_HOME", str(tmp_path))
    with pytest.raises(LakehouseError, match=r"Java 8\. Install Java 17 or 21"):
        java.find_java()


def test_jars_come_from_a_mirror_and_a_missing_one_gives_the_cure(monkeypatch, tmp_path):
    (tmp_path / "mirror/org/example/thing/1").mkdir(parents=True)
    (tmp_path / "mirror/org/example/thing/1/thing-1.jar").write_text("content")
    monkeypatch.setenv("LAKEHOUSE_MAVEN_MIRROR", (tmp_path / "mirror").as_uri())
    monkeypatch.setenv("LAKEHOUSE_JARS", str(tmp_path / "jars"))
    monkeypatch.setitem(jars.SHA256, "org.example:thing:1", "0" * 64)
    with pytest.raises(LakehouseError, match="does not have its pinned checksum"):
        jars.resolve(["org.example:thing:1"])
    monkeypatch.setitem(jars.SHA256, "org.example:thing:1", hashlib.sha256(b"content").hexdigest())
    assert [jar.read_text() for jar in jars.resolve(["org.example:thing:1"])] == ["content"]
    with pytest.raises(LakehouseError, match=r"Cannot download org.example:other:1 .* put other-1.jar in"):
        jars.resolve(["org.example:other:1"])


def test_aws_jars_are_wanted_only_with_aws(tmp_path):
    assert not set(jars.AWS) & set(jars.coordinates(Project(tmp_path).config))
    assert set(jars.AWS) <= set(jars.coordinates(Project(tmp_path, warehouse="s3://bucket/lake").config))


def test_a_secret_reaches_only_the_catalog_and_is_redacted(monkeypatch, tmp_path):
    monkeypatch.setenv("KEY", "hunter2")
    catalog = {"type": "rest", "uri": "http://127.0.0.1:1", "properties": {"header.X-Key": "${env:KEY}"}}
    config = Project(tmp_path, catalog=catalog).config
    launch = settings.launch_settings(config)
    assert catalog_properties(config)["header.X-Key"] == "hunter2"
    assert "hunter2" not in f"{launch} {config!r}"
    assert r"header\.X\-Key" in launch["spark.redaction.regex"]


def test_the_users_garbage_collector_replaces_ours(tmp_path):
    config = Project(tmp_path, spark={"spark.driver.extraJavaOptions": "-XX:+UseG1GC"}).config
    assert re.findall(r"Use\w+GC", " ".join(settings.launch_settings(config).values())) == ["UseG1GC"]


def test_a_lock_table_turns_on_dynamodb_locking(tmp_path):
    properties = catalog_properties(Project(tmp_path, catalog={"type": "glue", "lock_table": "locks"}).config)
    assert properties["lock-impl"].endswith("DynamoDbLockManager") and properties["lock.table"] == "locks"


@pytest.mark.parametrize(("attempt", "least"), [(1, 2), (2, 4), (4, 16), (9, 60)])
def test_waits_double_up_to_a_minute_with_jitter(attempt, least):
    waits = {retry.waits(Backoff())(mock.Mock(attempt_number=attempt)) for _ in range(50)}
    assert len(waits) > 1 and least <= min(waits) and max(waits) <= least * 1.25


def test_a_dead_remote_is_named_at_once(tmp_path):
    result = Project(tmp_path, spark={"remote": "sc://127.0.0.1:1"}).run("sql", "SELECT 1", status=1)
    assert "No Spark Connect server answers at 127.0.0.1:1" in result.output
