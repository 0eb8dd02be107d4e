import gzip
import json

import pyarrow as pa
from click.testing import CliRunner

from lakehouse import load_config, spark_session
from lakehouse.cli import lakehouse
from lakehouse_tests.sources.test_parquet import parquet
from lakehouse_tests.support.project import FIRST, LOAD, SECOND

T = "2024-06-12 10:00:0{}.000000"
SEQ = "2024061210000000000000000000000000{}"
EXPORT = {
    f"shop/customers/{LOAD}": "1,Ann,007,true\n2,Bo,012,false\n",
    f"shop/customers/2024/06/12/{FIRST}": "U,1,Anna,007,true\nD,2,,,\n",
    f"shop/customers/2024/06/13/{SECOND}": "I,3,Cy,100,true,2024-06-13\n",
    f"shop/order_lines/{LOAD}.gz": gzip.compress(
        f"{T.format(0)},1,1,2.50\n{T.format(0)},1,2,3.00\n{T.format(0)},2,1,9.99\n".encode()
    ),
    f"shop/order_lines/{FIRST}.gz": gzip.compress(f"U,{T.format(1)},1,2,3.10\n".encode()),
    f"shop/Products/part_a/{LOAD}": "Op,id,Product Name,AR_H_CHANGE_SEQ,BI_id\nI,1,Kite,,\n",
    f"shop/Products/part_b/{LOAD}": "Op,id,Product Name,AR_H_CHANGE_SEQ,BI_id\nI,2,Ball,,\n",
    f"shop/Products/{FIRST}": f"Op,id,Product Name,AR_H_CHANGE_SEQ,BI_id\nU,5,Kite,{SEQ.format(1)},1\n",
    "shop/stock/LOAD00000001.parquet": parquet(
        DMS_TIMESTAMP=[T.format(0)] * 2, sku=["a", "b"], units=pa.array([1, 1], pa.int32())
    ),
    "shop/stock/20240612-100100000.parquet": parquet(
        Op=["U"], DMS_TIMESTAMP=[T.format(1)], sku=["b"], units=pa.array([4], pa.int32())
    ),
    f"hr/staff/{LOAD}": "I,1,Ann,+1.50000000e+00\nI,2,Ann,NULL\n",
    "kafka/events/partition=0/0.json": json.dumps({"after": {"id": 1, "zip": "123"}, "op": "c", "source": {"lsn": 1}}),
    "awsdms_status/LOAD00000001.csv": "x,y\n",
}
ROWS = {
    "customers": [["1", "Anna", "007", "true", None], ["3", "Cy", "100", "true", "2024-06-13"]],
    "order_lines": [["1", "1", "2.50"], ["1", "2", "3.10"], ["2", "1", "9.99"]],
    "products": [["2", "Ball"], ["5", "Kite"]],
    "stock": [["a", "1"], ["b", "4"]],
    "staff": [["1", "Ann", "1.5"], ["2", "Ann", None]],
    "events": [["1", "123"]],
}


def test_an_export_syncs_to_the_source_s_rows_with_no_edits(jvm, tmp_path):
    for name, content in EXPORT.items():
        (tmp_path / "dms" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "dms" / name).write_bytes(content.encode() if isinstance(content, str) else content)
    file = tmp_path / "project/lakehouse.yaml"
    init = ["init", str(file.parent), "--from", str(tmp_path / "dms")]
    for arguments in (init, ["--config", str(file), "sync"]):
        result = CliRunner().invoke(lakehouse, arguments, catch_exceptions=False)
        assert result.exit_code == 0, result.output + file.read_text()
    assert file.read_text().count("key: [") <= file.read_text().count("]  # GUESS")
    spark = spark_session(file)
    tables = {name: spark.table(name) for name in load_config(file).tables}
    as_text = {
        name: rows.selectExpr(*(f"string({c})" for c in rows.columns)).collect() for name, rows in tables.items()
    }
    assert {name: sorted(map(list, rows)) for name, rows in as_text.items()} == ROWS
    assert CliRunner().invoke(lakehouse, init).exit_code == 2  # never over an existing file
