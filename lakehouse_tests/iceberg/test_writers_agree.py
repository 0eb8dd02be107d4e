"""Seeded upserts through each writer, while rivals write and compact, must leave the tables that a list would.

Set LAKEHOUSE_WRITER_SEEDS for more seeds than one.
"""

import os
import random
from functools import partial

import pyarrow as pa
import pytest

from lakehouse.config import Backoff
from lakehouse.iceberg import maintenance
from lakehouse.iceberg.retry import retrying
from lakehouse.iceberg.writers import ArrowWriter, MergeWriter
from lakehouse.model import Commit
from lakehouse_tests.support.races import at_once
from lakehouse_tests.support.tables import Scratch

KEY, KEYS = ["id", "kind"], [(number, kind) for number in range(8) for kind in "ab"]
CHANGES = pa.schema(
    {"id": pa.int32(), "kind": pa.string(), "day": pa.int32(), "n": pa.int32()}
    | dict.fromkeys(("_cdc_delete", "keeps_day", "standing"), pa.bool_())
)
PATIENT = Backoff(attempts=30, first_wait_seconds=0.01, max_wait_seconds=0.3)
RIVALS = ["writer", "insert", "update", "delete", "compact a day", "compact all", "rewrite deletes", "nothing"]


def changes(chance, keys=KEYS):
    return [
        (*key, chance.randrange(3), chance.choice([None, 0, 1]), *(chance.random() < 0.3 for _ in range(3)))
        for key in chance.sample(keys, chance.randint(1, 5))
    ]


def upserted(rows, batch):
    for number, kind, day, n, is_delete, keeps_day, _ in batch:
        old = [row for row in rows if row[:2] == (number, kind)]
        new = [(number, kind, row[2] if keeps_day else day, n) for row in old] or [(number, kind, day, n)]
        rows = [row for row in rows if row not in old] + ([] if is_delete else new)
    return rows


def upsert(table, batch, first=None):
    """Try the writer `first`, whose base may be out of date, and after a conflict plan again."""
    rows = pa.Table.from_pylist([dict(zip(CHANGES.names, row, strict=True)) for row in batch], CHANGES)
    planned = [first] if first else []

    def attempt():
        writer = planned.pop() if planned else table.writer
        writer.upsert(rows, KEY, Commit(), {"day": "keeps_day"}, "standing")

    retrying(table.lake, table.name, attempt, PATIENT)


def interfere(table, rows, rival, chance):
    """Let a rival commit, and return the rows after it."""
    (number, kind), day = chance.choice(KEYS), chance.randrange(3)
    if rival == "writer":
        upsert(table, batch := changes(chance), ArrowWriter(table.lake, table.stored))
        return upserted(rows, batch)
    if rival == "insert":
        table.sql(f"INSERT INTO {{}} VALUES ({number}, '{kind}', {day}, 7)")
        return [*rows, (number, kind, day, 7)]
    if rival == "update":
        table.sql(f"UPDATE {{}} SET n = 8, day = {day} WHERE id = {number}")
        return [(*row[:2], day, 8) if row[0] == number else row for row in rows]
    if rival == "delete":
        table.sql(f"DELETE FROM {{}} WHERE id = {number}")
        return [row for row in rows if row[0] != number]
    if rival.startswith("compact"):
        where = f"day = {day}" if rival == "compact a day" else None
        maintenance.rewrite_files(table.lake, table.name, {"rewrite-all": "true"}, where)
    elif rival == "rewrite deletes":
        maintenance.rewrite_deletes(table.lake, table.name)
    return rows


def history(project, kind, seed):
    """Return the table's rows after each step, having compared them with the list's."""
    chance, properties = random.Random(seed), {"commit.manifest.min-count-to-merge": 4}
    table = Scratch(project, kind, "id int, kind string, day int, n int", "day", properties, kind.__name__.lower())
    upsert(table, first := [(*key, key[0] % 3, 0, False, False, False) for key in KEYS[::3] + KEYS[1::3]])
    rows, seen = upserted([], first), []

    def compare():
        seen.append(sorted(table.sql("SELECT * FROM {}"), key=repr))
        assert seen[-1] == sorted(rows, key=repr), (seed, kind, len(seen))

    for rival in chance.sample(RIVALS, len(RIVALS)):
        writer = table.writer
        rows = interfere(table, rows, rival, chance)
        upsert(table, batch := changes(chance), writer)
        rows = upserted(rows, batch)
        compare()
    batches = [changes(chance, KEYS[start::2]) for start in range(2)]  # other keys, in the same files
    at_once(*(partial(upsert, table, batch) for batch in batches), table.compact)
    rows = upserted(rows, batches[0] + batches[1])
    compare()
    table.assert_totals()
    return seen


@pytest.mark.parametrize("seed", range(int(os.environ.get("LAKEHOUSE_WRITER_SEEDS", "1"))))
@pytest.mark.system
def test_both_writers_give_the_same_tables_under_rivals_and_compaction(project, seed):
    assert history(project, ArrowWriter, seed) == history(project, MergeWriter, seed)
