import random

import pytest

from lakehouse.derived import reports
from lakehouse.iceberg import key_bounds, writers
from lakehouse.model import Batches
from lakehouse.replicate.state.table_progress import Counts
from lakehouse_tests.support.project import FIRST, FOURTH, LOAD, PRODUCTS, SECOND, THIRD, THREE_ROWS, change
from lakehouse_tests.support.source import Source, report_of

BY_MERGE = {writers.WRITER: "merge"}


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(2, 6))])
def test_any_arrival_order_and_batching_ends_with_the_source_rows(make_project, seed, monkeypatch):
    monkeypatch.setattr(key_bounds, "MAX_LISTED", 200 * (seed % 4 == 3))
    table = PRODUCTS | {"partition_by": ["category"], "write_mode": "copy-on-write" if seed == 5 else "merge-on-read"}
    table |= {"properties": BY_MERGE if seed % 2 else {}}
    project, source = make_project(table | ({"sequence_by": None} if seed % 3 == 2 else {})), Source(seed)
    for _ in range(7):
        source.write_file()
    waiting, landed = source.random.sample(list(source.files), len(source.files)), set()
    while waiting:
        wave = [waiting.pop() for _ in range(min(len(waiting), source.random.randint(1, 2)))]
        landed.update(wave)
        project.merge({name: source.files[name] for name in wave})
        rows = sorted(project.sql("SELECT product_id, category, quantity_available FROM products"))
        assert rows == source.rows_after(landed)
    assert rows == sorted((key, *row) for key, row in source.rows.items())
    reports.refresh(project.lake, project.config.reports["inventory_report"])
    assert project.rows("inventory_report") == report_of(rows)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in (1, 2))])
def test_sequences_that_disagree_with_file_order_follow_the_written_rule(make_project, seed):
    chance, project = random.Random(seed), make_project(PRODUCTS | {"partition_by": []})
    names = [FIRST, SECOND, THIRD, FOURTH]
    logged = {name: [(chance.randrange(25), chance.choice([None, *range(5)])) for _ in range(20)] for name in names}
    if seed:  # a file without key-only deletes lets the merge skip most of the log
        logged[THIRD] = [(key, 3) for key, _ in logged[THIRD]]
    files, greatest, best = dict.fromkeys(names, ""), {}, {}
    for place, (name, key, second) in enumerate((file, *row) for file in names for row in logged[file]):
        files[name] += f"D,{key},,,,\n" if second is None else change("U", key, place, second)
        greatest[key] = max(greatest.get(key, -1), -1 if second is None else second)
        best[key] = max(best.get(key, ()), (greatest[key] if second is None else second, place, second is None))
    for name in chance.sample(names, 4) if seed < 2 else names:
        project.merge({name: files[name]})
    assert project.quantities() == {key: place for key, (_, place, deleted) in best.items() if not deleted}


def test_counts_say_what_a_merge_did_and_nothing_new_commits_nothing(project):
    project.sync(THREE_ROWS)
    merged = project.merge(
        {SECOND: change("U", 1, 11, 5) + change("U", 1, 12, 6) + "D,2,,,,\n" + change("I", 4, 40, 5)}
    )
    assert merged.counts == Counts(inserted=1, updated=1, deleted=1, superseded=1)
    assert project.merge({FIRST: change("U", 1, 99, 1)}).counts == Counts(superseded=1)
    project.sync()
    before = project.commits()
    project.sync()
    assert project.commits() == before


@pytest.mark.parametrize("mode", ["merge-on-read", "copy-on-write"])
def test_a_merge_that_is_narrowed_to_a_range_of_keys_loses_no_match(make_project, mode):
    columns = {"a": "string", "b": "int", "n": "int"}
    project = make_project({"key": ["a", "b"], "columns": columns, "write_mode": mode, "properties": BY_MERGE})
    project.merge({LOAD: "".join(f"I,k'{n % 7},{n},0\n" for n in range(3000))})
    merged = project.merge({FIRST: "".join(f"U,k'{n % 7},{n},1\n" for n in range(0, 3300, 11))})
    assert (merged.counts.updated, merged.counts.inserted) == (273, 27)
    assert project.sql("SELECT count(*), sum(n) FROM products") == [(3027, 300)]


@pytest.mark.parametrize("keys", [(-(2**63), -1, 2**63 - 1), (-1001, -500, -33), (31, 64, 100_001)])
def test_the_bounds_of_keys_keep_their_ends(make_project, keys):
    project = make_project(PRODUCTS | {"partition_by": []})
    project.merge({LOAD: "".join(change("I", key, 0) for key in keys)})
    project.merge({FIRST: change("U", keys[0], 1, 1) + change("U", keys[2], 1, 1)})
    assert project.quantities() == dict(zip(keys, (1, 0, 1), strict=True))


def test_a_full_load_that_repeats_a_key_keeps_the_last(project):
    project.merge({LOAD: change("I", -1, 1) + change("I", 0, 2), "SEGMENT1_LOAD00000001.csv": change("I", -1, 3)})
    assert project.quantities() == {-1: 3, 0: 2}


@pytest.mark.system
def test_unchanged_values_follow_a_chain_of_key_changes_in_any_order(make_project):
    source = {"extra_columns": {"old_id": "int"}, "previous_key": ["old_id"]}
    columns = {"id": "int", "note": "string", "body": "string"}
    project = make_project({"key": ["id"], "columns": columns, "keep_when_null": ["body"], "source": source})
    project.merge({LOAD: "I,1,a,long\nI,8,a,other\n"})
    project.merge({SECOND: "U,2,b,,1\nU,3,c,,2\nI,1,reused,,\nU,8,b,,8\n"})
    assert project.rows() == [(1, "reused", None), (3, "c", "long"), (8, "b", "other")]
    project.merge({FIRST: "U,1,a,late but earlier,\n"})
    assert project.rows() == [(1, "reused", None), (3, "c", "late but earlier"), (8, "b", "other")]
    project.merge({THIRD: "".join(f"U,{key + 1},d,,{key}\n" for key in range(8, 40))})
    assert project.rows()[-1] == (40, "d", "other")


def test_batch_ranges_behave_as_sets():
    chance = random.Random(0)
    batches, numbers = Batches(), set()
    for _ in range(300):
        first, last = chance.randrange(30), chance.randrange(30)
        other, others = Batches.between(first, last), set(range(first, last + 1))
        batches, numbers = (
            (batches | other, numbers | others) if chance.random() < 0.5 else (batches - other, numbers - others)
        )
        assert {number for number in range(30) if number in batches} == numbers
