"""The one query gives each table what Iceberg's MERGE does."""

import json
import random
from dataclasses import replace
from unittest import mock

import pytest
from pyiceberg.schema import Schema
from pyiceberg.types import NestedField, StringType, UUIDType

from lakehouse import sync
from lakehouse.iceberg.writers import ArrowWriter
from lakehouse_tests.support.catalogs import pyiceberg_catalog
from lakehouse_tests.support.debezium import PLACEHOLDER, TEN_MS, event
from lakehouse_tests.support.project import FIRST, LOAD, NOTES, SECOND, THIRD, Project

COLUMNS = {"id": "int", "note": "string", "body": "string", "version": "int"}
MOVING = {"extra_columns": {"old_id": "int"}, "previous_key": ["old_id"]}
KINDS = {
    "plain": {"history": True, "synced_at": "seen"},
    "sequenced": {"sequence_by": "version", "partition_by": ["note"]},
    "sparse": {"keep_when_null": ["body"], "sequence_by": "version"},
    "soft": {"soft_delete": "gone", "keep_when_null": ["body"]},
    "moving": {"source": MOVING, "history": True},
    "events": {"source": {"format": "debezium"}},
}


def random_file(chance, kind, number):
    """Return a file's name and text. Its changes need not fit their rows, or follow those of earlier files."""
    lines, partition = [], chance.randrange(2)
    for line in range(chance.randint(1, 7)):
        op, key, at = chance.choice("IUUD"), 2 * chance.randrange(4) + partition, 10 * number + line
        note, body = chance.choice("ab"), chance.choice([None, f"body {at}"])
        version = chance.choice([at, at, at, at - 25, None])
        if kind == "events":
            row = {"id": key, "note": note, "body": body or (PLACEHOLDER if op == "U" else None), "version": version}
            op = {"I": "c", "U": "u", "D": "d"}[op]
            lines.append(event(op, row, connector="postgresql", lsn=at + 12 * partition + 1, ts_ms=TEN_MS + at))
        else:
            more = [chance.choice([None, key, chance.randrange(8)])] if kind == "moving" else []
            lines.append(
                ",".join("" if one is None else str(one) for one in (op, key, note, body, version, *more)) + "\n"
            )
    return f"t+{partition}+{10 * number:010}.json" if kind == "events" else f"20240612-10{number:02}00000.csv", "".join(
        lines
    )


@pytest.mark.system
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 4))])
def test_both_writers_give_the_same_tables_counts_and_findings(jvm, tmp_path, seed):
    chance, numbers, projects = random.Random(seed), list(range(1, 7)), {}
    for writer in ("arrow", "merge"):
        tables = {
            kind: {"key": ["id"], "columns": COLUMNS, "properties": {"write.lakehouse.writer": writer}, **own}
            | {"source": {"path": f"../landing/{kind}", "settle_seconds": 0, **own.get("source", {})}}
            for kind, own in KINDS.items()
        }
        projects[writer] = project = Project(tmp_path / writer, NOTES)
        project.file.write_text(json.dumps(project.document | {"tables": tables}))
    numbers.insert(4, numbers.pop(chance.randrange(2, 4)))  # one file is late
    for wave in ([], numbers[:2], numbers[2:4], numbers[4:5], numbers[5:]):
        for kind in KINDS:
            load = {LOAD: "I,1,a,loaded,0,\n" if kind == "moving" else "I,1,a,loaded,0\n"}
            if kind == "events":
                load = {
                    "t+1+0000000000.json": event(
                        "r", {"id": 1, "note": "a", "body": "loaded", "version": 0}, ts_ms=TEN_MS
                    )
                }
            (tmp_path / "landing" / kind).mkdir(parents=True, exist_ok=True)
            for name, text in (dict(random_file(chance, kind, number) for number in wave) or load).items():
                (tmp_path / "landing" / kind / name).write_text(text)
        results = {writer: sync(project.config).tables for writer, project in projects.items()}
        for kind in KINDS:
            seen = []
            for writer, project in projects.items():
                result = results[writer][kind]
                assert result.succeeded, (result.failed, result.findings)
                is_merged = any(key.startswith("spark.merge-into") for key in result.merged.snapshot.summary)
                assert is_merged == bool(wave and writer == "merge"), (kind, wave)
                rows = project.sql(f"SELECT * {'EXCEPT (seen)' * (kind == 'plain')} FROM {kind} ORDER BY id")
                history = (
                    project.rows(f"{kind}_history WHERE _cdc_valid_from < '2025'") if "history" in KINDS[kind] else []
                )
                failed = {finding.check: finding.description for finding in result.findings if not finding.passed}
                seen.append((rows, result.merged.counts, failed, [row for row in history if "loaded" not in row]))
            assert seen[0] == seen[1], (kind, wave)
    projects["arrow"].run("verify", *KINDS)


def test_a_delete_whose_before_image_has_another_key_removes_both(make_project):
    project = make_project(NOTES | {"source": MOVING})
    project.merge({LOAD: "I,1,a,\nI,2,b,\nI,3,c,\n"})
    project.merge({FIRST: "D,1,a,2\n"})
    assert project.rows() == [(3, "c")]


def test_a_table_whose_task_fails_stops_no_other(make_project, tmp_path):
    project = make_project(NOTES)
    project.document["tables"]["other"] = NOTES | {"source": {"path": "landing/products", "settle_seconds": 0}}
    project.edit()
    project.sync({LOAD: "I,1,a\n"})
    (damaged,) = tmp_path.glob("warehouse/*/other/data/*.parquet")
    damaged.write_bytes(b"")
    project.land({FIRST: "U,1,b\n"})
    results = sync(project.config).tables
    assert (results["products"].succeeded, list(results["other"].failed)) == (True, ["other"])
    assert project.rows() == [(1, "b")]


def test_a_key_that_the_writer_misses_in_a_small_table_blocks_its_reports(make_project):
    project = make_project(NOTES)
    project.sync({LOAD: "I,1,a\n"})
    target = ArrowWriter.target
    with mock.patch.object(ArrowWriter, "target", lambda *given: replace(target(*given), files=[])):
        assert "keys_unique" in project.failed_checks({FIRST: "U,1,b\n"})


def notes(project):
    return sorted(note for (note,) in project.sql("SELECT note FROM products"))


def test_keys_are_told_apart_by_their_values_and_not_their_spelling(make_project):
    key = {"name": "string", "price": "decimal(9,2)", "at": "timestamp"}
    project = make_project({"key": list(key), "columns": key | {"note": "string"}, "synced_at": "seen"})
    day = "2024-06-12 00:00:00"
    project.merge({LOAD: "".join(f"I,a,{n},{day},old\n" for n in range(20))})
    alike = f"U,a,1.0,{day},1\nI,A,1,{day},2\nI,a ,1,{day},3\nI,a,1,{day}.000001,4\nD,a,2.00,{day},\n"
    project.merge({FIRST: alike})
    project.merge({SECOND: f"U,a,3,{day},lost\n", THIRD: f"U,a,03.00,{day}.000,5\n"})
    assert notes(project) == ["1", "2", "3", "4", "5", *["old"] * 17]
    assert project.sql("SELECT count(seen) FROM products") == [(22,)]


def test_both_zeros_are_one_key_and_so_is_nan(make_project):
    project = make_project({"key": ["id"], "columns": {"id": "double", "note": "string"}})
    project.merge({LOAD: "I,1,one\n"})
    project.merge({FIRST: "I,0.0,lost\nU,-0.0,zero\nI,NaN,lost\n"})
    project.merge({SECOND: "U,NaN,nan\n"})
    assert notes(project) == ["nan", "one", "zero"]


def test_an_adopted_table_may_have_a_uuid_key(make_project):
    project = make_project({"key": ["id"], "columns": {"id": "uuid", "note": "string"}})
    project.sql(f"CREATE NAMESPACE {project.config.namespace}")
    schema = Schema(NestedField(1, "id", UUIDType()), NestedField(2, "note", StringType()))
    pyiceberg_catalog(project.config).create_table(project.lake.config.locate("products"), schema)
    one, two = (f"00000000-0000-0000-0000-00000000000{n}" for n in "12")
    project.merge({LOAD: f"I,{one},a\n"})
    project.merge({FIRST: f"U,{one},b\nI,{two},c\n"})
    project.merge({SECOND: f"U,{two},d\n"})
    assert project.rows() == [(one, "b"), (two, "d")]
