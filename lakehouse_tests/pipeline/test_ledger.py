"""The ledger's answers, from entries alone. None of this needs Spark."""

import random
import tracemalloc

import pyarrow as pa
import pytest

from lakehouse.model import Batches, Entry
from lakehouse.replicate.state import ledgers
from lakehouse.replicate.state.ledgers import Entries, Ledger
from lakehouse.sources.files.listing import LandedFile
from lakehouse.sources.files.taken_files import landed, landed_among

PATHS = ["LOAD1.csv", "a/2.csv", "b/1.csv", "p=0/t+0+1.json", "p=0/t+0+2.json", "t+1+1.json", "é.csv", "_commands/1"]
STAMPS = ["0:a", "5:b", "6:c"]


def random_entry(chance):
    return Entry(
        chance.choice(PATHS),
        chance.choice(STAMPS),
        chance.choice("xy"),
        batch=chance.randrange(6),
        generation=chance.choice([0, 3, 3]),
        held_because=chance.choice([None, None, None, "one", "another"]),
        modified=chance.choice([None, 1.5, 2.5]),
        is_outdated=chance.choice([None, False, True]),
    )


@pytest.mark.parametrize("seed", range(100))
def test_its_answers_are_those_of_plain_lists(seed, monkeypatch):
    monkeypatch.setattr(ledgers, "FILES_PER_LOOK_UP", 5)
    chance = random.Random(seed)
    entries = [random_entry(chance) for _ in range(seed % 25)]
    cut = chance.randint(0, len(entries))
    ledger = Ledger(None, Entries.of(entries[:cut]), entries[cut:], True)
    files = [LandedFile(path, path, 1, chance.choice(STAMPS), 0) for path in PATHS]

    generation = max((entry.generation for entry in entries), default=0)
    counted = [entry for entry in entries if entry.generation == generation and not entry.held_because]
    read = {e.file for e in counted if not e.is_outdated and e.stamp != "0:a"} - {"_commands/1"}
    reasons = {(entry.file, entry.stamp): entry.held_because for entry in entries if entry.held_because}
    untaken = [file for file in files if (file.path, file.stamp) not in {entry[:2] for entry in counted}]

    assert (ledger.generation, ledger.last_batch) == (generation, max((e.batch for e in entries), default=0))
    assert list(ledger.taken) == counted and list(landed(ledger)) == [e for e in counted if e.file in read]
    assert landed_among(ledger, PATHS[1:]) == read - {PATHS[0]} and landed(ledger).count_files() == len(read)
    assert ledger.taken_among(PATHS[:2]).get(PATHS[1], []) == [e for e in counted if e.file == PATHS[1]]
    assert ledger.pending(files) == [file for file in untaken if (file.path, file.stamp) not in reasons]
    assert ledger.held(files) == {f.path: reasons[f.path, f.stamp] for f in untaken if (f.path, f.stamp) in reasons}
    assert ledger.has_digest("x") == any(entry.digest == "x" for entry in entries)
    batches = Batches(((1, 2), (5, 9)))
    assert list(ledger.entries.in_batches(batches)) == [entry for entry in entries if entry.batch in batches]


@pytest.mark.parametrize("reasons", [(ledgers.CHANGED, "judged"), ("judged", ledgers.CHANGED)], ids=["kept", "swapped"])
def test_a_judged_file_stays_so_in_any_order_of_the_store(reasons):
    entries = Entries.of([Entry("LOAD1.csv", "5:b", "x", held_because=reason) for reason in reasons])
    assert Ledger(None, entries, [], True).held([LandedFile("LOAD1.csv", "", 1, "5:b", 0)]) == {"LOAD1.csv": "judged"}


def test_many_entries_never_become_python_objects():
    count = 200_000
    numbers = pa.array(range(count))
    same = {"stamp": pa.repeat("5:a", count), "digest": pa.repeat("x", count), "generation": pa.repeat(0, count)}
    given = pa.table({"file": numbers.cast(pa.string()), "batch": numbers, **same})
    indexed = Entries(pa.concat_tables([Entries.of([]).rows, given], promote_options="permissive"))
    ledger, files = Ledger(None, indexed, [], True), [LandedFile(path, path, 5, "5:a", 0) for path in ("7", "new")]
    tracemalloc.start()
    try:
        assert (ledger.pending(files), ledger.held(files), ledger.last_batch) == (files[1:], {}, count - 1)
        assert landed(ledger).count_files() == count and landed_among(ledger, ["7"]) == {"7"}
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
