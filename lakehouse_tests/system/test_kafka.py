"""The manual's streaming examples on a real broker, through a kill and a lost checkpoint."""

import base64
import json
import random
import shutil
import sys
from decimal import Decimal

import pytest
import yaml

import lakehouse
from lakehouse_tests.support.environment import running, until
from lakehouse_tests.support.manual import example_with
from lakehouse_tests.support.project import Project
from lakehouse_tests.system.servers import kafka_broker

pytestmark = pytest.mark.long
PARTITIONS, TOPIC = 3, "shop.public.products"
PRICE = {"field": "price", "type": "bytes", "name": "org.apache.kafka.connect.data.Decimal"}
FIELDS = [{"field": "id", "type": "int64"}, {"field": "name", "type": "string"}, PRICE | {"parameters": {"scale": "2"}}]


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    with kafka_broker(tmp_path_factory.mktemp("kafka"), PARTITIONS) as address:
        yield address


class Database:
    """Random changes, as Debezium sends them, but with no position or time: only offsets give their order."""

    def __init__(self, spark, broker):
        self.spark, self.broker, self.random = spark, broker, random.Random(1)
        self.rows, self.changes = {}, 0

    def send(self, count):
        records = [record for _ in range(count) for record in self._change(self.random.randrange(20))]
        frame = self.spark.createDataFrame(records, "partition int, key string, value string").coalesce(1)
        frame.write.format("kafka").option("kafka.bootstrap.servers", self.broker).option("topic", TOPIC).save()

    def _change(self, key):
        self.changes += 1
        if key in self.rows and self.random.random() < 0.3:
            del self.rows[key]
            values = [{"op": "d", "before": {"id": key}, "after": None}, None]
        else:
            price = base64.b64encode(self.changes.to_bytes(2, "big")).decode()
            after = {"id": key, "name": f"Né {self.changes}", "price": price}
            values = [{"op": "u" if key in self.rows else "c", "before": None, "after": after}]
            self.rows[key] = (key, after["name"], Decimal(self.changes) / 100)
        schema = {"fields": [{"field": "after", "fields": FIELDS}]}
        for value in values:
            text = json.dumps({"schema": schema, "payload": value | {"source": {}}}) if value else None
            yield key % PARTITIONS, json.dumps({"id": key}), text


def test_a_kill_and_a_lost_checkpoint_repeat_nothing(jvm, broker, tmp_path, monkeypatch):
    project = Project(tmp_path, yaml.safe_load(example_with("python.md", "format: debezium"))["tables"]["products"])
    monkeypatch.chdir(tmp_path)

    def logged():
        log = project.lake.find("products_raw_cdc")
        return log.total("records") if log else 0

    def catch_up(script):
        names = {}
        exec(script.replace("query.awaitTermination()", ""), names)
        try:
            names["query"].processAllAvailable()
        finally:
            names["query"].stop()
        assert project.rows() == sorted(database.rows.values(), key=repr)
        assert logged() == database.changes and not project.quarantine()

    script = example_with("python.md", "localhost:9092").replace("localhost:9092", broker)
    database = Database(lakehouse.spark_session(kafka=True), broker)
    database.send(60)
    with running([sys.executable, "-c", script]) as process:
        until(lambda: logged() or process.poll() is not None)
    # It died with the batch in the raw log, and before Spark had recorded that.
    assert logged() == 60 and not (tmp_path / "checkpoint/commits/0").exists()

    database.send(40)
    catch_up(script)
    shutil.rmtree(tmp_path / "checkpoint")
    database.send(20)
    catch_up(script.replace(".load()", '.option("maxOffsetsPerTrigger", 55).load()'))
    partitions = project.sql("SELECT DISTINCT regexp_extract(_cdc_file, '[+](.)@') FROM products_raw_cdc ORDER BY 1")
    assert partitions == [("0",), ("1",), ("2",)]
    project.run("verify")


def test_records_that_the_user_takes_apart(make_project, broker, monkeypatch):
    project = make_project({"key": ["id"], "columns": {"id": "bigint", "name": "string"}})
    monkeypatch.chdir(project.root)
    options = {"kafka.bootstrap.servers": broker, "startingOffsets": "earliest"}
    changes = [("I", 1, "a"), ("I", 2, "a"), ("U", 1, "b"), ("D", 2, None)]
    rows = lakehouse.spark_session(kafka=True).createDataFrame(changes, "op string, id bigint, name string")
    records = rows.selectExpr("string(id) AS key", "to_json(struct(*)) AS value").coalesce(1)
    records.write.format("kafka").options(**options, topic="products").save()
    names = {"brokers": options}
    exec(example_with("python.md", "**brokers"), names)
    try:
        until(lambda: names["query"].lastProgress or not names["query"].isActive)
    finally:
        names["query"].stop()
    assert project.rows() == [(1, "b")]
