import gzip

import pytest

from lakehouse_tests.support.project import FIRST, HEADER, LOAD, NOTES, PRODUCTS, Project

CLEAN = 'I,1,Toys,"Kite, red",1200,2024-06-13 15:00:00\nI,2,Food,Crème brûlée,7,2024-06-13 15:00:00\n'
NAMED = HEADER + CLEAN
WAYS = {
    "clean": CLEAN,
    "header": NAMED,
    "no op": CLEAN.replace("I,", ""),
    "header without op": NAMED.replace("op,", "").replace("I,", ""),
    "op under another name": NAMED.replace("op,", "change_type,"),
    **{
        f"{name} separated": NAMED.replace(",", mark).replace(f"{mark} ", ", ")
        for name, mark in [("semicolon", ";"), ("tab", "\t"), ("bar", "|")]
    },
    "sep line": "sep=;\n" + CLEAN.replace(",", ";").replace("; ", ", "),
    **{encoding: NAMED.encode(encoding) for encoding in ("utf-8-sig", "cp1252", "utf-16", "utf-16-be", "utf-32")},
    "crlf": NAMED.replace("\n", "\r\n"),
    "cr": NAMED.replace("\n", "\r"),
    "no last line end": CLEAN.strip(),
    "upper case": HEADER.upper().replace("_", " ") + CLEAN.replace("I,", "insert,"),
    "space after commas": NAMED.replace(",", ", ").replace(",  ", ", "),
    "spaces round numbers": CLEAN.replace(",7,", ", 7 ,"),
    "blank rows": "\n" + HEADER + ",,,,,\n" + CLEAN.replace("\n", "\n  \n"),
    "title": "Stock changes,,,,,\nExported today\n\n" + NAMED,
    "trailing commas": NAMED.replace("\n", ",\n"),
    "trailing commas without header": CLEAN.replace("\n", ",\n"),
    "all quoted": '"I","1","Toys","Kite, red","1200","2024-06-13 15:00:00"\n'
    '"I","2","Food","Crème brûlée","7","2024-06-13 15:00:00"\n',
    "reordered": "product_name,last_update_time,op,quantity_available,category,product_id\n"
    '"Kite, red",2024-06-13 15:00:00,I,1200,Toys,1\nCrème brûlée,2024-06-13 15:00:00,I,7,Food,2\n',
    **{
        f"number {n}": CLEAN.replace("1200", n)
        for n in ("1200.0", "1.2E3", "+1200", "1 200", '"1,200.00"', '"1.200,00"')
    },
    **{
        f"time {time}": CLEAN.replace("2024-06-13 15:00:00", time)
        for time in (
            *("2024-06-13T15:00:00Z", "2024-06-13 17:00:00+02:00", "2024/06/13 15:00", "13.06.2024 15:00:00"),
            *("6/13/2024 3:00 PM", "13-Jun-2024 15:00:00", '"June 13, 2024 3:00:00 pm"', "20240613T150000"),
        )
    },
}


@pytest.fixture(scope="module")
def logged(jvm, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("ways"), PRODUCTS)
    files = {f"{way.replace('/', '-').replace(':', '-')}/a.csv": content for way, content in WAYS.items()}
    project.ingest(files | {"gzip/a.csv.gz": gzip.compress(CLEAN.encode())})
    columns = "_cdc_op, product_id, category, product_name, quantity_available, string(last_update_time)"
    rows = project.sql(f"SELECT _cdc_file, {columns} FROM products_raw_cdc ORDER BY product_id")
    assert project.lake.table("products").columns == PRODUCTS["columns"]
    return rows, project.quarantine(), project.held()


@pytest.mark.parametrize("way", [*WAYS, "gzip"])
def test_each_ordinary_way_of_saving_gives_the_clean_rows(logged, way):
    rows, quarantine, held = logged
    folder = way.replace("/", "-").replace(":", "-") + "/"
    assert [row[1:] for row in rows if row[0].startswith(folder)] == [
        ("I", 1, "Toys", "Kite, red", 1200, "2024-06-13 15:00:00"),
        ("I", 2, "Food", "Crème brûlée", 7, "2024-06-13 15:00:00"),
    ], (quarantine, held)
    assert not [row for row in quarantine if row[0].startswith(folder)]


def test_quotes_line_breaks_and_text_stay_as_written(make_project):
    project = make_project(NOTES)
    written = [
        '"a\r\n\r\nI,9,""b"""',
        '12" pipe',
        '""',
        "",
        "NULL",
        " 007 ",
        '"C:\\dir\\"',
        "x'); DROP TABLE t; --${env:HOME}",
    ]
    project.ingest(
        {
            "it's ${env:HOME} [1]+%20{a}.csv": "".join(f"I,{n},{text}\r\n" for n, text in enumerate(written)),
            "b c.csv": "I,8,z\n",
        }
    )
    assert project.sql(
        "SELECT _cdc_line, note FROM products_raw_cdc WHERE _cdc_file LIKE 'it%20{a}.csv' ORDER BY id"
    ) == [
        (1, 'a\r\n\r\nI,9,"b"'),
        *enumerate(['12" pipe', "", None, "NULL", " 007 ", "C:\\dir\\", written[-1]], 4),
    ]


def test_an_unclosed_quote_costs_only_its_own_row(make_project):
    project = make_project(NOTES)
    project.merge({FIRST: 'I,1,a\nI,2,"open\nI,3,c\nI,4,"d"\nI,5,"e\nf"\n'})
    assert project.rows() == [(1, "a"), (3, "c"), (4, "d"), (5, "e\nf")]
    assert [row[:3] for row in project.quarantine()] == [(FIRST, 2, 'I,2,"open')]


def test_a_line_break_and_an_accent_far_into_a_large_file(make_project):
    project = make_project(NOTES)
    plain = "".join(f"{key},plain text\n" for key in range(60_000))
    project.ingest({LOAD: (plain + f'-1,"two\nlines{"." * 200_000}"\n-2,café\n').encode("cp1252")})
    assert project.sql("SELECT _cdc_line, left(note, 9) FROM products_raw_cdc WHERE id < 0 ORDER BY 1") == [
        (60_001, "two\nlines"),
        (60_003, "café"),
    ]


def test_a_damaged_byte_in_a_utf_8_file_is_quarantined_and_not_reinterpreted(make_project):
    project = make_project(NOTES)
    project.merge({FIRST: "I,1,café\nI,2,b\n".encode() + b"I,3,caf\xe9\n"})
    assert project.rows() == [(1, "café"), (2, "b")] and "source.encoding" in project.quarantine()[0][3]


def test_settings_decide_the_encoding_and_the_null_text(make_project):
    project = make_project(NOTES | {"source": {"encoding": "shift_jis", "null_value": "\\N"}})
    project.merge({FIRST: 'I,1,表示\nI,2,\\N\nI,3,\nI,4,"\\N"\n'.encode("shift_jis")})
    assert project.rows() == [(1, "表示"), (2, None), (3, ""), (4, "\\N")]


def test_dms_columns_may_be_present_or_absent(make_project):
    source = {"timestamp_column": "committed", "extra_columns": {"seq": "decimal(38,0)", "old_id": "int"}}
    project = make_project(NOTES | {"source": source})
    when = "2024-06-12 10:00:00.000001"
    project.merge(
        {
            LOAD: f"{when},1,a\n",
            "a.csv": f"I,{when},2,b,{'9' * 35}\n",
            "b.csv": "I,3,c\n",
            "c.csv": f"U,{when},4,d,5,\n",
        }
    )
    assert project.rows() == [(1, "a"), (2, "b"), (3, "c"), (4, "d")]
    assert project.sql("SELECT string(seq), string(committed) FROM products_raw_cdc WHERE id = 2") == [("9" * 35, when)]


def test_a_transactions_file_gives_each_table_its_own_rows(make_project):
    project = make_project(NOTES | {"source": {"transactions_path": "landing/cdc", "table": "shop.Notes"}})
    shared = "I,notes,shop,2,b\nI,orders,shop,1,2,3,4\nI,notes,other,3,c\nU,notes,shop,1,z\n"
    project.merge(
        {
            LOAD: "1,a\n",
            "../cdc/CDC_TXN-20240612100000.csv": shared,
            "../cdc/CDC_TXN-20240612110000.csv": "I,orders,shop,1,2,3,4\n",
        }
    )
    assert (project.rows(), project.quarantine(), project.held()) == ([(1, "z"), (2, "b")], [], {})


def test_a_header_that_lacks_a_column_holds_the_file(project):
    project.ingest({FIRST: NAMED.replace("quantity_available", "quantiti")})
    assert "lacks the column `quantity_available`" in project.held()[FIRST]
