"""DMS's CDC_TXN files in a database: its tables are found in them, and each is read once."""

import gzip
import pickle
from collections import Counter
from dataclasses import replace

import pyarrow as pa
import pytest
import yaml

from lakehouse import load_config, sync
from lakehouse.formats import landed_files
from lakehouse.formats.dms import cdc_txn
from lakehouse.formats.masks import Masks
from lakehouse.formats.read_tasks import REPORT, FileInput, Reader
from lakehouse.iceberg.lake import Lake
from lakehouse.replicate.state.store import Store
from lakehouse.sources.lookup import Sources
from lakehouse_tests.support.files import land
from lakehouse_tests.support.reading import shape_of
from lakehouse_tests.support.traces import everything_stored

SCHEMA = """
CREATE TABLE sales.notes (id int PRIMARY KEY, note text);
CREATE TABLE sales.people (id int PRIMARY KEY, email text, age int);
"""
FIRST, SECOND = "cdc/CDC_TXN-20240612100100000.csv", "cdc/CDC_TXN-20240712100200000.csv"
MIXED = (
    'I,notes,sales,1,"two\nlines"\nI,people,sales,1,a@b.c,30\n\nI,tmp_x,sales,1\nU,notes,sales,1,b\nI,notes,hr,9,z\n'
)


class Shop:
    def __init__(self, root, **entry):
        self.root = root
        entry = {"path": "dms", "schema": "schema.sql", "defaults": {"source": {"settle_seconds": 0}}, **entry}
        land(root, {"schema.sql": SCHEMA, "lakehouse.yaml": yaml.safe_dump({"databases": {"shop": entry}})})

    def sources(self, files=None):
        land(self.root / "dms", files or {})
        return Sources(Lake(load_config(self.root)))

    def save_index(self, sources):
        """Store what the sources have learnt of the files, as a sync does."""
        sources.names()
        Store(sources.lake, sources.lake.config.databases["shop"]).append_deferred()


@pytest.fixture
def shop(tmp_path):
    return Shop(tmp_path, exclude=["*.tmp_*", "hr.*"], not_yet=["hr.*"])


@pytest.fixture
def opened(monkeypatch):
    counts, open_file = Counter(), landed_files.open_file

    def counting(file, s3):
        counts[file.path.removeprefix("_transactions/")] += 1
        return open_file(file, s3)

    monkeypatch.setattr(landed_files, "open_file", counting)
    return counts


def files_by_table(sources):
    return {table.name: sorted(file.path for file in sources.landing(table).files) for table in sources.select()}


def notes_reader(masks=None):
    return Reader(shape_of(table="sales.notes", is_private=bool(masks)), masks or Masks())


def read(sources, reader, name="shop_sales.notes"):
    """Return the rows and the reports."""
    landing = sources.landing(sources.table(name))
    return parted(landing.shared.changes([FileInput(file) for file in landing.files], reader))


def parted(batches):
    rows = pa.Table.from_batches(batches).to_pylist()
    outcomes = [outcome for row in rows if row[REPORT] for outcome in pickle.loads(row[REPORT])]
    return [row for row in rows if not row[REPORT]], outcomes


def test_tables_come_from_shared_files_and_get_only_those_with_their_rows(shop):
    sources = shop.sources({FIRST: MIXED, SECOND: "D,people,sales,1,,\n", "sales/notes/LOAD00000001.csv": "1,a\n"})
    assert files_by_table(sources) == {
        "shop_sales.notes": ["LOAD00000001.csv", f"_transactions/{FIRST}"],
        "shop_sales.people": [f"_transactions/{FIRST}", f"_transactions/{SECOND}"],
    }


def test_a_file_is_read_once_in_a_run_and_never_again_to_find_its_tables(jvm, shop, opened):
    sources = shop.sources({FIRST: MIXED})
    people = Reader(shape_of({"id": "int", "email": "string", "age": "int"}, table="sales.people"), Masks())
    assert len(read(sources, notes_reader())[0]) == 2 and len(read(sources, people, "shop_sales.people")[0]) == 1
    assert opened == {FIRST: 1}
    shop.save_index(sources)
    found = files_by_table(shop.sources({SECOND: "D,people,sales,1,,\n"}))
    assert opened == {FIRST: 1, SECOND: 1}
    sources.lake.metadata.unregister("lakehouse_shop", "sync_state")
    assert files_by_table(shop.sources()) == found


@pytest.mark.parametrize(
    "content",
    [
        MIXED.encode(),
        gzip.compress(MIXED.replace("\n", "\r\n").encode()),
        MIXED.replace(",", ";").encode("utf-16"),
        (MIXED + 'I,notes,sales,x,a\nX,notes,sales,2,a\nI,notes,sales,3,"a,b",c\n').encode(),
        '"I","notes","sales",1,"é"\nI,people,sales,1,"a,""b""",3\n'.encode(),
        MIXED.encode() * 30_000,
    ],
    ids=["plain", "zipped", "utf-16", "bad rows", "quoted", "several blocks"],
)
def test_a_table_s_part_reads_as_the_whole_file_does(shop, content):
    sources, reader = shop.sources({FIRST: content}), notes_reader()
    (file,) = sources.landing(sources.table("shop_sales.notes")).files
    rows, outcomes = read(sources, reader)
    assert rows and (rows, outcomes) == parted(reader.file(FileInput(file)))


def test_private_values_are_masked_before_they_leave_the_process(jvm, shop):
    sources = shop.sources({FIRST: "I,notes,sales,1,secret\nI,notes,sales,x,secret\n"})
    masks = Masks(masked={"note": "hash"}, key=b"k")
    rows, outcomes = read(sources, notes_reader(masks))
    assert [row["note"] for row in rows] == [masks.hashed("secret")] * 2 and "secret" not in repr((rows, outcomes))
    shop.save_index(sources)
    stored = "".join(everything_stored(shop))  # decoded, since the index is compressed
    assert "sales.notes" in stored and "secret" not in stored


def test_a_row_without_a_table_is_a_fault_of_every_table_and_keeps_no_text(shop):
    sources = shop.sources({FIRST: MIXED, SECOND: "I,people,sales,2,x,1\nsecret\nnot,a,table\n"})
    assert list(files_by_table(sources)) == ["shop_sales.notes", "shop_sales.people"]
    rows, _ = read(sources, notes_reader())
    bad = [(row["_cdc_line"], row["_cdc_raw"], row["_cdc_fault"]) for row in rows if row["_cdc_fault"]]
    assert bad == [(line, None, cdc_txn.NO_TABLE_FAULT) for line in (2, 3)]


@pytest.mark.parametrize("path", ["for the database", "for one table"])
@pytest.mark.parametrize(
    ("content", "said"),
    [
        ('I,notes,sales,1,"a\nI,people,sales,1,secret,3\nI,notes,sales,2,12"\n', "runs over a line"),
        ('I,notes,sales,1,"a\rinsert,people,hr,1,secret,3"\n', "runs over a line"),
        ('I,notes,sales,1,"a\n""I"",""people"",""hr"",secret"\n', "runs over a line"),
        ('I,notes,sales,1,a\nI,people,sales,1,"a"b\nI,notes,sales,2,secret",3\n', "not closed"),
        ("I,notes,sales,1,a\nI,notes,sales,2,bI,people,sales,1,secret,3\n", "has 10 fields"),
        ("I,notes,sales,1,a\nI,people,sales,1,a\nsecret,3\nsecret,notes,sales,4,a\n", "does not start with an op"),
    ],
)
def test_no_value_of_one_table_reaches_another(shop, content, said, path):
    sources, reader = shop.sources({FIRST: MIXED, SECOND: content}), notes_reader()
    file = max(sources.landing(sources.table("shop_sales.notes")).files)
    taken = repr(read(sources, reader) if path == "for the database" else parted(reader.file(FileInput(file))))
    assert said in taken and "secret" not in taken + "".join(everything_stored(shop))


def test_a_value_that_truly_has_a_line_like_a_change_is_taken_once_its_file_is_trusted(tmp_path):
    files = {FIRST: 'I,notes,sales,1,"Sir,\nI, John, of Leeds, agree"\n', SECOND: 'I,notes,sales,2,"A,B,C\nD,E,F"\n'}
    shop = Shop(tmp_path)
    assert [row["id"] for row in read(shop.sources(files), notes_reader())[0]] == [1]
    shop = Shop(tmp_path, defaults={"source": {"settle_seconds": 0, "trust_quotes_in": [SECOND]}})
    assert [row["note"][-5:] for row in read(shop.sources(), notes_reader())[0]] == ["agree", "D,E,F"]


def test_a_name_without_a_schema_does_not_take_two_tables(shop):
    sources = shop.sources({FIRST: MIXED})
    (file,) = sources.landing(sources.table("shop_sales.notes")).files
    _, (outcome,) = parted(Reader(shape_of(), Masks()).file(FileInput(file)))
    assert "both hr.notes and sales.notes" in outcome.report.held_because


def test_an_unreadable_file_is_held_by_every_table(shop):
    sources = shop.sources({FIRST: MIXED, SECOND: gzip.compress(MIXED.encode())[:-12]})
    held = {outcome.report.path: outcome.report.held_because for outcome in read(sources, notes_reader())[1]}
    assert "gzip is damaged" in held[f"_transactions/{SECOND}"]


def test_a_table_still_sees_a_file_that_has_lost_its_rows(jvm, shop):
    shop.save_index(shop.sources({FIRST: MIXED, SECOND: MIXED}))
    assert len(files_by_table(shop.sources({FIRST: "I,people,sales,1,a,1\n"}))["shop_sales.notes"]) == 2


def test_rows_find_a_folder_that_is_spelt_otherwise_and_rivals_are_refused(shop):
    rows = "I,NOTES,SALES,1,a\nI,People,sales,1,a,1\nI,people,sales,1,a,1\n"
    sources = shop.sources({FIRST: rows, "sales/notes/LOAD00000001.csv": "1,a\n"})
    assert len(sources.landing(sources.table("shop_sales.notes")).files) == 2
    with pytest.raises(Exception, match="would both become"):
        sources.table("shop_sales.people")


def test_files_may_be_on_s3(aws, tmp_path, opened):
    aws.land({FIRST: MIXED})
    shop = Shop(tmp_path, path=aws.source["path"], include=["sales.notes"])
    with (tmp_path / "lakehouse.yaml").open("a") as file:
        yaml.safe_dump(aws.warehouse, file)
    sources = shop.sources()
    assert (
        sources.names() == ["shop_sales.notes"] and len(read(sources, notes_reader())[0]) == 2 and opened == {FIRST: 1}
    )


def test_a_partitioned_table_takes_the_rows_under_its_partitions_names(shop):
    parent = "CREATE TABLE sales.notes (id int PRIMARY KEY, note text) PARTITION BY RANGE (id);\n"
    parts = (
        f"CREATE TABLE sales.notes_{n} PARTITION OF sales.notes FOR VALUES FROM ({n}) TO ({n + 1});" for n in (1, 2)
    )
    land(shop.root, {"schema.sql": parent + "\n".join(parts)})
    sources = shop.sources({FIRST: "I,notes_1,sales,1,a\nI,notes_2,sales,2,b\n"})
    assert sources.names() == ["shop_sales.notes"]
    shape = replace(notes_reader().shape, partitions=sources.table("shop_sales.notes").source_schema.partitions)
    assert [row["note"] for row in read(sources, Reader(shape, Masks()))[0]] == ["a", "b"]


def test_a_sync_takes_each_table_s_rows_once(jvm, tmp_path, opened):
    shop = Shop(tmp_path, include=["sales.notes", "sales.people"], tables={"sales.people": {"mask": {"email": None}}})
    files = {"sales/notes/LOAD00000001.csv": "5,old\n", FIRST: MIXED + "I,notes,sales,x,bad\n"}
    lake = shop.sources(files).lake
    assert sync(lake.config).succeeded and opened[FIRST] == 1
    shop.sources({SECOND: "U,people,sales,1,a@b.c,31\n"})
    result = sync(lake.config)
    assert [table.taken.files for table in result.tables.values()] == [0, 1]
    assert (opened[FIRST], opened[SECOND]) == (1, 1)

    def rows(table, *columns):
        return sorted(
            tuple(row.values())
            for row in lake.table(table).iceberg.scan(selected_fields=columns).to_arrow().to_pylist()
        )

    assert rows("shop_sales.notes", "id", "note") == [(1, "b"), (5, "old")]
    assert rows("lakehouse_shop_sales.notes_quarantine", "line", "raw") == [(8, "I,notes,sales,x,bad")]
    assert rows("lakehouse_shop_sales.people_raw_cdc", "email", "age") == [(None, 30), (None, 31)]
