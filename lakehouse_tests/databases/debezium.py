"""Drive Debezium's embedded engine, which runs in engine/Engine.java. `mvn` and `java` must be on PATH."""

import json
import subprocess
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from lakehouse_tests.support.environment import until

SOURCE = Path(__file__).with_name("engine")
TOPIC_PREFIX = "shop"
# Left alone, Debezium skips truncates, turns large unsigned numbers negative, and writes a column's default for a null.
ADVISED = {
    "skipped.operations": "none",
    "bigint.unsigned.handling.mode": "precise",
    "replace.null.with.default": "false",
}
JVM_OPTIONS = [
    "-XX:TieredStopAtLevel=1",
    "-XX:+UseSerialGC",
    "-Xmx512m",
    "-Duser.timezone=UTC",
    "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
]


@dataclass
class Event:
    """A Kafka record. The key and both forms of the value are JSON, exactly as Kafka Connect wrote it."""

    topic: str
    key_hash: int
    key: str
    with_schema: str
    bare: str

    @property
    def payload(self):
        return json.loads(self.bare)


class Engine:
    """One JVM, which runs one connector at a time."""

    def __init__(self, process, log):
        self.process, self.log = process, log

    def tell(self, command):
        self.assert_running()
        print(command, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline(), self.log.read_text()[-5000:]

    def assert_running(self):
        assert self.process.poll() is None, self.log.read_text()[-5000:]


class Connector:
    """A connector whose offsets and events are kept in `folder`, so that it can be started again."""

    def __init__(self, engine, folder, settings, has_defaults=False):
        self.engine, self.folder, self.file = engine, folder, folder / "events.tsv"
        settings = {
            "name": TOPIC_PREFIX,
            "topic.prefix": TOPIC_PREFIX,
            "offset.storage.file.filename": folder / "offsets",
            "offset.flush.interval.ms": 0,
            "schema.history.internal": "io.debezium.storage.file.history.FileSchemaHistory",
            "schema.history.internal.file.filename": folder / "schema-history",
            "poll.interval.ms": 20,
            "errors.max.retries": 0,
            **({} if has_defaults else ADVISED),
            **settings,
        }
        (folder / "connector.properties").write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        self.file.touch()

    @contextmanager
    def running(self):
        self.engine.tell(f"start {self.folder}")
        try:
            yield
        finally:
            if self.engine.process.poll() is None:
                self.engine.tell("stop")

    def stop_committing_offsets(self, after=0):
        """Whatever follows, but for the first `after` events, is delivered again by the next start."""
        self.engine.tell(f"forget {after}")

    def has_sent(self, text):
        self.engine.assert_running()
        return text.encode() in self.file.read_bytes()

    def wait_for(self, text):
        until(lambda: self.has_sent(text))

    def events(self):
        lines = [line.decode().split("\t") for line in self.file.read_bytes().splitlines()]
        return [Event(topic, int(key_hash), *rest) for topic, key_hash, *rest in lines]


@contextmanager
def running_engine():
    with tempfile.TemporaryDirectory() as folder:
        classpath, log = Path(folder, "classpath"), Path(folder, "log")
        maven = ["mvn", "--quiet", "--batch-mode", "--settings", SOURCE / "settings.xml", "--file", SOURCE]
        subprocess.run([*maven, "dependency:build-classpath", f"-Dmdep.outputFile={classpath}"], check=True)
        java = ["java", *JVM_OPTIONS, "-cp", classpath.read_text(), SOURCE / "Engine.java"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with log.open("w") as errors, subprocess.Popen(java, stderr=errors, **pipes) as process:
            try:
                yield Engine(process, log)
            finally:
                process.kill()
