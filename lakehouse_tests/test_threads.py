"""Tables are synced in threads, so any of them may be the first to use a library while the others run."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import lakehouse
from lakehouse.iceberg.arrow.target import overlapping
from lakehouse.iceberg.lake import Lake
from lakehouse_tests.support.project import Project

QUERY = "SELECT TRY_CAST(a AS INT), CAST(b AS TIMESTAMP_NTZ) FROM t"
READ_WHILE_THE_DIALECT_IS_BUILT = f"""
import threading
from sqlglot.dialects import dialect
from lakehouse.derived.grouped_query import as_written

def read():
    results.append(as_written({QUERY!r}).sql("spark"))

def interrupted(*arguments):
    if "spark" in dialect._Dialect._classes and not second.ident:
        second.start()
        second.join(1)
    return new_trie(*arguments)

results, second, new_trie = [], threading.Thread(target=read), dialect.new_trie
dialect.new_trie = interrupted
read()
second.join()
print(*results, sep="\\n")
"""
CHOOSE_A_ROUTE_TO_SPARK = """
import sys
from lakehouse.iceberg.spark import session

session.remote_address = lambda config: sys.exit(print("pyspark" in sys.modules))
session.open_session(None)
"""


def printed_by(program):
    return subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()


def test_a_query_keeps_its_meaning_while_another_thread_loads_the_dialect():
    assert printed_by(READ_WHILE_THE_DIALECT_IS_BUILT) == [QUERY, QUERY]


def test_pyspark_is_first_imported_at_one_place():
    assert printed_by(CHOOSE_A_ROUTE_TO_SPARK) == ["True"]


def test_the_jvm_gets_its_variables_while_our_own_stay_as_they_are(tmp_path, monkeypatch):
    from lakehouse.iceberg.spark import jvm

    def popen(command, env, **options):
        seen.update(ours=dict(os.environ), theirs=env)
        raise InterruptedError

    for name in ("SPARK_LOCAL_IP", "PYSPARK_PYTHON", "AWS_PROFILE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("pyspark.java_gateway.Popen", popen)
    config = Project(tmp_path, aws={"profile": "shop"}).config
    seen, before = {}, dict(os.environ)
    with pytest.raises(InterruptedError):
        jvm._launch(config, {"spark.driver.extraClassPath": "", "spark.driver.defaultJavaOptions": ""})
    assert seen["ours"] == before
    added = {"SPARK_LOCAL_IP": "127.0.0.1", "PYSPARK_PYTHON": sys.executable, "AWS_PROFILE": "shop"}
    assert (before | added).items() <= seen["theirs"].items()


def test_rows_are_materialized_by_the_one_function_that_suits_spark_connect():
    sources = Path(lakehouse.__file__).parent.rglob("*.py")
    assert [file.name for file in sources if ".localCheckpoint(" in file.read_text()] == ["connect.py"]


def test_two_slow_files_are_worked_on_at_once():
    both = threading.Barrier(2, timeout=10)
    assert overlapping(lambda item: (both.wait(), item)[1], "ab") == ["a", "b"]


def test_no_quick_work_is_begun_after_a_failure(tmp_path, monkeypatch):
    def work(item):
        begun.append(item)
        return 1 / item

    monkeypatch.setattr("lakehouse.iceberg.lake.QUICK_SECONDS", 10)
    begun = []
    with pytest.raises(ZeroDivisionError):
        Lake(Project(tmp_path).config).in_threads(work, [1, 0, 2, 3])
    assert begun == [1, 0]
