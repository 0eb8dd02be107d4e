"""A whole database in `init`, `status` and the report of a sync. None of this needs Spark."""

import json

import pytest

from lakehouse import load_config
from lakehouse.cli import overview
from lakehouse.cli.reporting import report
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.lake import Lake
from lakehouse.model.finding import Finding
from lakehouse.pipeline.results import TableResult
from lakehouse.replicate.ingest.raw_log import Taken
from lakehouse.sources.lookup import Sources
from lakehouse.sources.schemas import dump, reflection
from lakehouse_tests.support.commands import run
from lakehouse_tests.support.files import land
from lakehouse_tests.support.project import FIRST, LOAD

SCHEMA = """
CREATE TABLE sales.orders (id bigint PRIMARY KEY, total numeric(10,2));
CREATE TABLE sales.visits (at timestamp, page text);
CREATE TABLE sales.refunds (order_id bigint, line int, amount numeric(10,2), PRIMARY KEY (order_id, line));
"""
AT, SEQ = "2024-06-12 10:00:00.000000", "20240612100000000000000000000000001"


@pytest.fixture
def init(tmp_path):
    def init(files, schema=tmp_path / "schema.sql", name="shop", status=0):
        land(tmp_path, {"schema.sql": SCHEMA, **{f"dms/{path}": content for path, content in files.items()}})
        options = ["--from", tmp_path / "dms", "--database", name, *(["--schema", schema] if schema else [])]
        return run("init", tmp_path, *options, status=status).output

    return init


def tables_of(folder):
    return {table.name: table for table in Sources(Lake(load_config(folder))).select()}


def test_init_writes_the_short_form_and_says_where_the_keys_came_from(init, tmp_path):
    said = init({f"sales/orders/{LOAD}": "1,9.50\n", f"sales/visits/{LOAD}": f"{AT},home\n"})
    assert "shop_sales.orders: key (id), from the schema" in said and "visits: no key, from the schema" in said
    # The first column of `visits` is a time of its own.
    assert (tmp_path / "lakehouse.yaml").read_text().endswith("  shop:\n    path: dms\n    schema: schema.sql\n")
    assert not (tmp_path / "warehouse").exists()


def test_init_finds_dms_s_columns_and_the_tables_of_shared_files(init, tmp_path):
    said = init(
        {f"sales/orders/{LOAD}": f"{AT},1,9.50,\n", "CDC_TXN-20240612.csv": f"I,refunds,sales,{AT},1,1,2.00,{SEQ}\n"}
    )
    assert "timestamp_column: dms_timestamp" in said and "refunds: key (order_id, line)" in said
    refunds = tables_of(tmp_path)["shop_sales.refunds"]
    assert refunds.log_only_columns == {"dms_timestamp": "timestamp", "ar_h_change_seq": "decimal(38,0)"}
    assert refunds.sequence_by == "ar_h_change_seq"


def test_init_gives_the_line_for_an_unknown_key_and_publishes_no_guess(init, tmp_path):
    said = init(
        {
            f"sales/notes/{FIRST}": "Op,note_id,text\nI,1,a\nI,2,a\n",
            f"sales/orders/{FIRST}": "Op,id,total,BI_id\nU,2,1.00,1\n",
            f"sales/bare/{LOAD}": "1,a\n",
        }
    )
    assert "sales.notes: {key: [note_id]}" in said and "without a header" in said
    tables = tables_of(tmp_path)
    assert not tables["shop_sales.notes"].knows_key
    assert tables["shop_sales.orders"].source.previous_key == ["bi_id"]
    file = tmp_path / "lakehouse.yaml"
    file.write_text(file.read_text().replace("# sales.notes", "sales.notes"))
    assert tables_of(tmp_path)["shop_sales.notes"].key == ["note_id"]


def test_init_takes_keys_from_a_sink_s_key_files(init):
    stem = "topics/db.sales.notes/partition=0/db.sales.notes+0+0000000000"
    event = {"op": "c", "after": {"a": 1, "b": 2}, "source": {"connector": "postgresql", "lsn": 1}}
    said = init({f"{stem}.json": json.dumps(event) + "\n", f"{stem}.keys.json": '{"b": 2}\n'}, schema=None)
    assert "shop_sales.notes: key (b), from the sink's key files" in said


@pytest.mark.parametrize("url", ["postgresql://me:s3cr/et@db.invalid/shop", "mysql://db.invalid/shop?pwd=s3cr"])
def test_init_never_writes_or_prints_a_password(init, tmp_path, monkeypatch, url):
    monkeypatch.setattr(
        reflection, "from_database", lambda given: dump.from_dump(SCHEMA, "dump") if given == url else {}
    )
    said, text = init({f"sales/orders/{LOAD}": "1,9.50\n"}, url), (tmp_path / "lakehouse.yaml").read_text()
    assert "s3cr" not in said + text and "SHOP_URL" in said and "key (id)" in said
    assert load_config(tmp_path).databases["shop"].schema_ == "${env:SHOP_URL}"


def test_init_refuses_what_cannot_work_and_writes_nothing(init, tmp_path):
    assert "No tables were found" in init({}, status=2)
    assert "not a valid name" in init({}, name="My Shop", status=2)
    assert "Cannot read" in init({}, schema=tmp_path / "missing.sql", status=2)
    assert "needs --from" in run("init", tmp_path, "--database", "shop", status=2).stderr
    assert "--database NAME" in run("init", tmp_path, "--from", tmp_path, "--schema", "x", status=2).stderr
    assert not (tmp_path / "lakehouse.yaml").exists()


def test_the_examples_have_a_database_and_status_sums_it_up(tmp_path):
    run("init", tmp_path)
    said = run("--config", tmp_path, "status").stdout
    assert "pending files" in said and "shop: 3 tables, 3 waiting for a sync" in said
    assert "pending files" in run("--config", tmp_path, "status", "shop_public.orders").stdout


def test_status_fits_a_screen_and_one_table_s_error_stops_no_other(init, tmp_path):
    init({f"sales/t{number}/{LOAD}": "1\n" for number in range(60)})
    land(tmp_path / "dms", {f"sales/a-b/{LOAD}": "1\n", f"sales/a_b/{LOAD}": "1\n"})
    lines = run("--config", tmp_path, "status", status=2).stdout.splitlines()
    assert lines[0] == "shop: 61 tables, 1 failed, 60 waiting for a sync" and len(lines) < 24
    assert lines[1].startswith("! shop_sales.a_b: sales/a-b and sales/a_b would both become")
    records = json.loads(run("--config", tmp_path, "status", "--json", status=2).stdout)
    assert len(records) == 61 and [record["table"] for record in records if "error" in record] == ["shop_sales.a_b"]


def test_a_sync_is_summed_up_with_its_trouble_first(init, tmp_path, capsys):
    init({f"sales/orders/{LOAD}": "1,9.50\n"})
    results = [TableResult(f"shop_sales.t{number}", Taken(files=1)) for number in range(200)]
    for result in results[100:130]:
        result.checked = {result.name: [Finding("key_known", False, "Add its key.")]}
    results[-1].failed = {"merge": LakehouseError("It broke.")}
    assert report(Lake(load_config(tmp_path)), results, {"shop": [result.name for result in results]}) == 1
    said = capsys.readouterr()
    lines = said.out.splitlines()
    assert lines[:2] == ["shop: 200 tables, 1 failed, 30 to look at", "! shop_sales.t199: failed"] and len(lines) < 24
    assert "200 files taken" in said.out
    assert said.err.count("Check failed: ") == 30 and "Error: It broke." in said.err
    assert "no tables were found" in next(overview.of_sync("shop", []))
