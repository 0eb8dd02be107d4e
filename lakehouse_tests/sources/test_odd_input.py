"""Each kind of crash or loss that the fuzzer has found, and what the input gives in its place."""

import io
import json
import pickle
import sys
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa
import pytest

from lakehouse.columns import column_types
from lakehouse.errors import ConfigError, UnreadableFileError
from lakehouse.formats import readers
from lakehouse.formats.debezium import transaction_topic
from lakehouse.formats.file_report import FileReport
from lakehouse.formats.masks import Masks
from lakehouse.formats.read_tasks import REPORT, Outcome, Reader
from lakehouse.formats.shape import Column
from lakehouse.formats.shape_inference import infer_shape
from lakehouse.sources.files.discovery import guessing, sampling
from lakehouse.sources.schemas.dump import from_dump
from lakehouse_tests.support import debezium
from lakehouse_tests.support.debezium import INT, avro_file, event, events, pick, sync, table, unscaled
from lakehouse_tests.support.files import parquet
from lakehouse_tests.support.reading import read, shape_of


def learnt_from_parquet(**columns):
    content = parquet(id=[1], note=["a"], **columns)
    return read(content, infer_shape(shape_of(), [read(content, path="a.parquet").report]).shape, "a.parquet")


def test_an_avro_block_that_counts_too_few_records_is_held():
    whole = avro_file("null")
    count_at = whole.index(whole[-16:]) + 16  # after the header's copy of the mark that ends each block
    assert len(debezium.read(whole, table())[0]) == 2
    with pytest.raises(UnreadableFileError, match="not whole Avro"):
        debezium.read(whole[:count_at] + b"\x02" + whole[count_at + 1 :], table())


@pytest.mark.parametrize("names", [["a", ""], ["a", "a"], ["a", "A"]])
def test_a_struct_whose_fields_lack_names_of_their_own_is_json(names):
    struct = pa.StructArray.from_arrays([[1], [2]], names)
    assert learnt_from_parquet(v=struct).rows("v") == [(f'{{"a":1,"{names[1]}":2}}',)]
    field = {"type": "struct", "fields": [{"field": name, **INT} for name in ("b", "B")]}
    assert pick(sync(table(), events([{"b": 1, "B": 2}], field))[0], "v") == [('{"b":1,"B":2}',)]
    assert column_types.common(pa.struct({"a": pa.int32()}), pa.struct({"A": pa.int32()})) == pa.string()


def test_a_parquet_file_s_columns_are_never_taken_for_the_log_s():
    reading = learnt_from_parquet(_cdc_line=["x"], _cdc_position=["9"])
    assert reading.rows("_cdc_line", "_cdc_position", "cdc_line", "cdc_position") == [(1, None, "x", "9")]


def test_a_file_that_needs_a_default_which_does_not_fit_is_held():
    shape = shape_of()
    shape = replace(shape, columns={**shape.columns, "since": Column(pa.date32(), default="epoch")})
    outcome = Outcome(FileReport("a.csv"))
    (last,) = Reader(shape, Masks()).reported(readers.read(io.BytesIO(b"I,1,a\n"), shape, outcome.report), outcome)
    held_because = pickle.loads(last[REPORT][0].as_py())[0].report.held_because
    assert "`since`, whose default in the source does not fit date" in held_because
    with pytest.raises(UnreadableFileError, match="`since`, whose default"):
        debezium.read(event("c", {"id": 1}), replace(table(), columns=shape.columns))


@pytest.mark.parametrize(
    ("number", "scale", "text"),
    [(10**5000 + 5, 1, "1" + "0" * 4999 + ".5"), (-1, -9999, "-1" + "0" * 9999), (0, -2, "0"), (0, 8, "0.00000000")],
    ids=["long", "negative scale", "zero", "zero with a scale"],
)
def test_a_number_of_any_length_is_exact_as_text(number, scale, text):
    content = events([{"scale": scale, "value": unscaled(number)}])
    assert pick(debezium.read(content, table({"v": "string"}))[0], "v") == [(text,)]
    assert debezium.read(content, table({"v": "int"}))[1].bad_rows == (1 if number else 0)


def test_a_schema_that_is_nested_too_deeply_makes_a_bad_row():
    field = INT
    for _ in range(column_types.MAX_DEPTH + 1):
        field = {"type": "array", "items": field}
    assert "not one of Kafka Connect" in debezium.read(events([[]], field), table())[1].first_fault
    assert pick(sync(table(), events([[]], field["items"]))[0], "v") == [([],)]


def test_json_of_any_depth_is_a_bad_row_or_a_held_file():
    outcomes = set()
    for depth in range(sys.getrecursionlimit() - 150, sys.getrecursionlimit()):
        deep = "[" * depth + "]" * depth
        content = event("c", {"id": 1, "v": "DEEP"}).replace('"DEEP"', deep)
        try:
            outcomes.add(debezium.read(content, table({"v": "int"}))[1].bad_rows)
        except UnreadableFileError as error:
            outcomes.add(str(error))
        sample = sampling.sample_events("a.json", io.BytesIO((content + event("c", {"id": 2})).encode()), is_last=True)
        assert list(guessing.guess_from_events([sample], None).columns) == ["id"]
    assert outcomes - {"an event is nested hundreds of levels deep. Correct or remove it"} == {1}


@pytest.mark.parametrize("place", ["op", "ts_ms", "lsn", "snapshot", "table", "id", "optional", "default"])
def test_deep_json_in_any_part_of_an_event_is_no_crash(place):
    def part(**sound):
        return {name: "DEEP" if name == place else value for name, value in sound.items()}

    row = {"field": "after", "fields": [{"field": "k", **INT, **part(optional=True, default=7)}]}
    source, transaction = part(ts_ms=1, lsn=1, snapshot="false", table="t"), part(id="1")
    payload = {"after": {"k": 1}, "source": source, "transaction": transaction, **part(op="c")}
    line = json.dumps(payload if "DEEP" in str(payload) else {"schema": {"fields": [row]}, "payload": payload})
    for depth in (500, *range(sys.getrecursionlimit() - 100, sys.getrecursionlimit())):
        content = line.replace('"DEEP"', "[" * depth + "]" * depth) + "\n" + event("c", {"k": 2})
        with suppress(UnreadableFileError):
            sample = sampling.sample_events("a.json", io.BytesIO(content.encode()), is_last=True)
            assert pickle.loads(pickle.dumps(sample.report)).rows == 2
            assert list(guessing.guess_from_events([sample], None).columns) == ["k"]


def test_a_transaction_s_boundary_that_is_nested_too_deeply_is_refused():
    line = json.dumps({"status": "BEGIN", "id": "1", "more": "DEEP"}).replace('"DEEP"', "[" * 10**5 + "]" * 10**5)
    with pytest.raises(UnreadableFileError, match="record 1 is neither"):
        list(transaction_topic.boundaries(io.BytesIO(line.encode())))


@pytest.mark.parametrize(
    ("dump", "fault"),
    [
        ("CREATE TABLE t (a char(2147483648) DEFAULT 'x');", r"no database has a char\(2147483648\)"),
        (f"CREATE TABLE t (a int DEFAULT {'(' * 2000}1{')' * 2000});", "its parentheses are nested over"),
        (
            "CREATE TABLE p (id int PRIMARY KEY); CREATE TABLE t (a int); ALTER TABLE p ATTACH PARTITION t DEFAULT;",
            "it lacks its parent's key `id`",
        ),
    ],
    ids=["long char", "deep default", "partition"],
)
def test_a_table_that_no_database_has_is_refused_by_its_line(dump, fault):
    with pytest.raises(ConfigError, match=f"schema.sql, line 1: the table t cannot be read: {fault}"):
        from_dump(dump, "schema.sql")
