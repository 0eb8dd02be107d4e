"""One seed of each real database. `python -m lakehouse_tests.databases` runs many."""

from contextlib import closing

import pytest
from click.testing import CliRunner

from lakehouse.cli import lakehouse
from lakehouse_tests.databases.check import check, table_name
from lakehouse_tests.databases.follow import follow
from lakehouse_tests.databases.recorder import KINDS, Recorder

SEED, FORM = 1, "databases"


@pytest.fixture(scope="module")
def recorder():
    with Recorder() as recorder:
        yield recorder


@pytest.mark.parametrize("kind", KINDS)
def test_tables_equal_the_database(kind, recorder, jvm, tmp_path):
    recording = recorder.record(kind, SEED, tmp_path / "recording")
    check(recording, tmp_path / "project", FORM)

    database, config = recorder.database(kind), str(tmp_path / "project" / "lakehouse.yaml")
    verify = ["--config", config, "verify", table_name(recording, "order_lines", FORM), "--against", database.url]
    equal = CliRunner().invoke(lakehouse, verify, catch_exceptions=False)
    assert equal.exit_code == 0, equal.output

    with closing(database.connect()) as session:
        key = session.run("SELECT order_id, sku FROM order_lines")[0]
        session.run("UPDATE order_lines SET remark = 'never captured' WHERE order_id = %s AND sku = %s", key)
    different = CliRunner().invoke(lakehouse, verify, catch_exceptions=False)
    assert different.exit_code == 1, different.output


@pytest.mark.parametrize("kind", [*KINDS, pytest.param("mariadb", marks=pytest.mark.long)])
def test_tables_equal_the_database_from_its_url(kind, recorder, jvm, tmp_path):
    follow(recorder.database(kind), SEED, tmp_path)
