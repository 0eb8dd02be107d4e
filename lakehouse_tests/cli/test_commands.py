import re
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from lakehouse.cli import lakehouse
from lakehouse_tests.support.project import FIRST, SECOND, THREE_ROWS, change


@pytest.mark.system
def test_the_demo_tells_both_stories(jvm, tmp_path):
    result = CliRunner().invoke(lakehouse, ["demo", str(tmp_path / "demo")], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    assert re.findall(r"Industrial_Supplies +(\d+) +([\d.]+)", result.stdout) == [
        ("95", "4.80168"),
        ("100", "4.75159"),
        ("100", "4.77159"),
        ("100", "4.75159"),
    ]
    assert re.findall(r"(?m)^5 +([\d.]+) *$", result.stdout) == ["3.8", "4.2", "3.8"]
    assert re.search(r"(?m)^Bar stool +30", result.stdout) and re.search(r"superseded +I +R1002 +3", result.stdout)
    assert re.findall(r"(?m)^1 +Ada +([\d.]+) *$", result.stdout) == ["19.90", "30.00"]
    assert re.findall(r"(?m)^1 +(\d+) +(\d+) +1500 *$", result.stdout) == [("500", "1000")] * 2 + [("300", "1200")]
    assert "waits for transaction 741: the log has 0 of its 1 change to public.savings" in result.stdout


def test_the_demo_never_writes_into_someone_s_folder(tmp_path):
    (tmp_path / "mine.txt").touch()
    assert CliRunner().invoke(lakehouse, ["demo", str(tmp_path)]).exit_code == 2
    assert [path.name for path in tmp_path.iterdir()] == ["mine.txt"]


def test_sql_output_is_exact_and_text_stays_text(project):
    query = r"SELECT 12345678901234567.89 AS d, '=1+1' AS f, -5 AS n, NULL AS z, '[red]\u001b[2J${env:HOME}' AS t"
    assert (
        '{"d":12345678901234567.89,"f":"=1+1","n":-5,"z":null,' in project.run("sql", "--format", "json", query).stdout
    )
    assert "12345678901234567.89,'=1+1,-5,," in project.run("sql", "--format", "csv", query).stdout
    assert ",=1+1," in project.run("sql", "--format", "csv", "--verbatim", query).stdout
    assert r"[red]\x1b[2J${env:HOME}" in project.run("sql", query).stdout


def test_sql_reaches_metadata_tables_and_explains_a_mistake(project):
    project.merge(THREE_ROWS)
    rows = project.json("sql", "SELECT count(*) AS n, 'FROM products.files' AS t FROM products.snapshots")
    assert rows == [{"n": 1, "t": "FROM products.files"}]
    output = project.run("sql", "SELECT * FROM prodcts", status=1).output
    assert "prodcts" in output and len(output.splitlines()) == 1
    assert "Did you mean `products`" in project.run("sync", "prodcts", status=2).output


def test_status_needs_neither_spark_nor_dagster(project):
    assert project.json("status")[0]["merged_at"] is None
    project.sync(THREE_ROWS | {FIRST: change("U", 1, 11) + change("U", 2, "x"), "junk.csv": "junk\n"}, status=3)
    project.land({SECOND: change("U", 1, 12, 1)})
    (status,) = project.json("status")
    assert (status["pending_files"], list(status["held_files"]), status["quarantined_rows"]) == (1, ["junk.csv"], 1)
    assert status["file_health"]["data_files"] == len(project.rows("lakehouse.products.files")) and status["merged_at"]
    command = [sys.executable, "-X", "importtime", "-m", "lakehouse", "--config", project.file, "status"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "junk.csv is held" in done.stdout and not re.search(r"\| +(pyspark|dagster)\n", done.stderr)


def test_every_command_has_help_with_an_example():
    def commands(group):
        for command in group.commands.values():
            yield from [command, *(commands(command) if isinstance(command, click.Group) else ())]

    assert [command.name for command in commands(lakehouse) if "Example: lakehouse " not in command.help] == []
