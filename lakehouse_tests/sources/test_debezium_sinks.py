"""What the readers make of each sink's files, without a JVM."""

import base64
import gzip
import io
import json
from dataclasses import replace
from datetime import date

import fastavro
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lakehouse.errors import UnreadableFileError
from lakehouse.formats.debezium import containers
from lakehouse.formats.debezium.batches import LAYOUT
from lakehouse.formats.debezium.events import key_columns
from lakehouse.formats.shape_inference import infer_shape
from lakehouse_tests.support.debezium import (
    AVRO_SCHEMA,
    INT,
    ROW,
    avro_file,
    event,
    events,
    parquet_file,
    pick,
    read,
    table,
)
from lakehouse_tests.support.reading import read_quarantined


def test_the_last_schema_gives_what_is_required_and_an_enums_labels():
    def mood(allowed, optional):
        return {"type": "string", "name": "io.debezium.data.Enum", "parameters": {"allowed": allowed}} | optional

    row = {"id": 1, "mood": "calm"}
    content = event("c", row, {"id": INT, "mood": mood("calm", {})})
    content += event("u", row, {"id": INT, "mood": mood("calm,sad\\, a bit", {"optional": False})})
    columns = read(content, table())[1].columns
    assert (columns["mood"].is_required, columns["mood"].labels) == (True, ("calm", "sad, a bit"))
    assert (columns["id"].is_required, columns["id"].labels) == (False, None)


def plain_parquet():
    row = pa.struct([pa.field("id", pa.int32(), nullable=False), pa.field("price", pa.int32())])
    content = io.BytesIO()
    pq.write_table(pa.table({"after": pa.array([{"id": 1}], row), "op": ["c"]}), content)
    return content.getvalue()


@pytest.mark.parametrize("file", [avro_file, parquet_file, plain_parquet])
def test_avro_and_parquet_say_what_is_required(file):
    columns = read(file(), table())[1].columns
    assert (columns["id"].is_required, columns["price"].is_required) == (True, False)


NOTES = table({"note": "string"})
TWO = [event("c", {"id": 1, "note": '}{"é'}).strip(), event("d", {"id": 2}).strip()]


@pytest.mark.parametrize(
    "content",
    [
        TWO[0] + "null" + TWO[1],
        "\n".join(f'{{"value":{line},"offset":7}}' for line in (TWO[0], "null", TWO[1])),
        "\n".join(json.dumps({"value": line}) for line in (TWO[0], None, TWO[1])),
        "\n".join(base64.b64encode(line.encode()).decode() for line in (TWO[0], "", TWO[1])),
    ],
    ids=["firehose", "aiven's jsonl", "aiven's jsonl of strings", "aiven's csv"],
)
def test_other_sinks_default_output_is_read(content):
    rows, _ = read(gzip.compress(content.encode()), NOTES)
    assert pick(rows, "_cdc_line", "_cdc_op", "id", "note") == [(1, "I", 1, '}{"é'), (3, "D", 2, None)]


def test_events_without_line_ends_are_read_across_chunks_and_held_if_cut_off():
    content = "".join(event("c", {"id": key, "note": "x" * 5000}).strip() for key in range(1000))
    assert [row["id"] for row in read(content, NOTES)[0]] == list(range(1000))
    with pytest.raises(UnreadableFileError, match="event 1000 is not whole"):
        read(content[:-9], NOTES)


def test_a_parquet_key_file_names_the_row_of_a_delete():
    keys = io.BytesIO()
    pq.write_table(pa.table({"key": [{"id": 7}]}), keys)
    assert pick(read(event("d"), NOTES, keys.getvalue())[0], "_cdc_op", "id") == [("D", 7)]
    assert key_columns(keys, "a.keys.parquet") == ["id"]


def test_older_connectors_infinite_dates_are_the_ends_of_time():
    given = [-622191234, -2147472692, "-5877611-06-21Z", -625821272, -2147472691]
    rows, _ = read(events(given), table({"v": "date"}))
    assert [row["v"] for row in rows] == [date.max] * 3 + [date.min] * 2


@pytest.mark.parametrize("codec", ["null", "deflate", "snappy", "zstandard", "bzip2", "xz"])
def test_an_avro_block_has_the_limit_of_any_row(codec, monkeypatch):
    assert len(read(avro_file(codec), table())[0]) == 2
    monkeypatch.setattr(containers, "MAX_ROW_BYTES", 5000)
    content = io.BytesIO()
    fastavro.writer(content, AVRO_SCHEMA, [{"after": ROW, "op": "c"}] * 1000, codec=codec, sync_interval=2**20)
    with pytest.raises(UnreadableFileError, match="block of it is over the limit"):
        read(content.getvalue(), table())


def test_a_null_is_a_delete_only_among_events_that_have_none():
    flat, keys = json.dumps({"id": 1, "__op": "c"}) + "\n", b'{"id":7}\n{"id":1}\n{"id":8}\n'
    assert pick(read(f"null\n{flat}null\n", NOTES, keys)[0], "_cdc_op", "id") == [("D", 7), ("I", 1), ("D", 8)]
    assert pick(read(f"null\n{TWO[1]}\nnull\n", NOTES, keys)[0], "_cdc_op", "id") == [("D", 2)]
    assert "tombstone without its key" in read(f"{flat}null\n", NOTES)[1].first_fault
    wrapped = f'{{"value":{flat.strip()}}}\n{{"key":{{"id":1}},"value":null}}\n'
    assert pick(read(wrapped, NOTES)[0], "_cdc_op", "id") == [("I", 1), ("D", 1)]


def test_a_replayed_tombstone_is_a_delete_or_stays_a_bad_row():
    lines = [(1, "null"), (2, TWO[1]), (3, '{"key":{"id":1},"value":null}'), (4, "{")]
    replayed = read_quarantined(LAYOUT, lines, NOTES)
    assert replayed.rows("_cdc_op", "id") == [("D", 2), ("D", 1)] and replayed.bad("_cdc_line") == [(1,), (4,)]


def test_equal_changes_of_one_mariadb_transaction_are_reported_in_a_table_without_a_key():
    def unlogged(connector):
        twice = event("c", {"note": "a"}, connector=connector, file="bin.000001", pos=9, row=0) * 2
        return [one.reason for one in read(twice, table({"note": "string"}, key=()))[1].unlogged]

    assert (unlogged("mariadb"), unlogged("mysql")) == (["repeated_change"], [])


@pytest.mark.parametrize(
    ("ddl", "effect"),
    [
        ("TRUNCATE notes", "empties"),
        ("/* app */ truncate table `App`.`notes`", "empties"),
        ("DROP TABLE IF EXISTS `other`,`notes` /* generated by server */", "unlogged"),
        ("CREATE OR REPLACE TABLE notes (id int)", "empties"),
        ("DROP DATABASE app", "unlogged"),
        ("CREATE TABLE notes LIKE drafts", "empties"),
        ("CREATE TABLE drafts LIKE notes", None),
        ("CREATE TABLE IF NOT EXISTS notes (id int)", None),
        ("RENAME TABLE notes TO _notes_del", "unlogged"),
        ("rename /* gh-ost */ table `app`.`_notes_gho` to `app`.`notes`", "unlogged"),
        ("ALTER TABLE drafts ADD x int, RENAME TO notes", "unlogged"),
        ("ALTER TABLE notes /*!50100 DROP PARTITION p1 */", "unlogged"),
        ("ALTER TABLE log EXCHANGE PARTITION p1 WITH TABLE notes", "unlogged"),
        ("ALTER TABLE notes RENAME COLUMN a TO b, COMMENT 'drop partition'", None),
        ("ALTER TABLE notes ADD PARTITION (PARTITION p2 VALUES LESS THAN (9))", None),
        ("DROP TEMPORARY TABLE notes", None),
        ("TRUNCATE other.notes", None),
        ("DROP TABLE notes_old", None),
    ],
)
def test_the_schema_change_topic_empties_a_table_or_says_that_it_cannot_tell(ddl, effect):
    def statement(text, snapshot):
        return json.dumps({"source": {"snapshot": snapshot}, "databaseName": "app", "ddl": text}) + "\n"

    content = statement("DROP TABLE IF EXISTS `app`.`notes`", "true") + statement(ddl, "false")
    rows, report = read(content, NOTES, path="_schema/app.notes/shop+0+0000000000.json")
    assert pick(rows, "_cdc_op", "_cdc_line") == ([("T", 2)] if effect == "empties" else [])
    assert len(report.unlogged) == (effect == "unlogged")


def test_a_document_s_new_field_needs_no_schema():
    def warnings(row):
        shape = replace(table(), declared=frozenset({"id"}))
        return list(infer_shape(shape, [read(event("c", row), shape)[1]]).warnings)

    assert (warnings({"id": 1, "age": 7}), warnings('{"id": 1, "age": 7}')) == (["age"], [])
