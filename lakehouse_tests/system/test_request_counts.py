"""How many requests a small sync makes to S3 and Glue, counted in front of the servers."""

import random
import re
import subprocess
from collections import Counter

import pytest

from lakehouse import sync
from lakehouse_tests.support.environment import LAKEHOUSE
from lakehouse_tests.support.moto_server import Account
from lakehouse_tests.support.project import LOAD, NOTES, PRODUCTS, change
from lakehouse_tests.support.proxy import proxying

ROWS, CHANGES = 20_000, 50


@pytest.fixture
def proxy(account, moto_server):
    with proxying(account.url, moto_server) as proxy:
        yield proxy


def requests_of_a_sync(proxy, project, *names):
    with proxy.counting() as requests:
        result = sync(project.config, names)
    assert result.succeeded and not result.needs_attention
    return requests


def test_one_table_with_a_report(make_project, proxy):
    aws = Account(proxy.url)
    table = PRODUCTS | {"source": aws.source, "partition_by": []}
    project = make_project(table, catalog={"type": "glue"}, **aws.warehouse)
    aws.land({LOAD: "".join(change("I", key, 0) for key in range(100))})
    requests_of_a_sync(proxy, project)

    def land(number):
        changes = change("U", number, 1, number) + change("I", 100 + number, 1, number)
        aws.land({f"20240612-10{number:02}00000.csv": changes})

    counted = []
    for number in range(1, 14):
        land(number)
        counted.append(requests_of_a_sync(proxy, project))
    most = max(counted[1:], key=len)  # the first reads what Spark wrote
    assert len(most) <= 40, "\n".join(most)

    land(14)
    with proxy.counting() as fresh:
        subprocess.run([*LAKEHOUSE, "--config", project.file, "sync"], check=True)
    # It must also read what the other had in memory: each table's metadata, and a data file for each sync so far.
    assert len(fresh) <= 40 + 16 + 14, "\n".join(fresh)
    assert project.rows("inventory_report") == [("Toys", 114, 28)]


@pytest.mark.long
def test_thirty_tables(make_project, proxy):
    aws, names, chance = Account(proxy.url), [f"t{number}" for number in range(30)], random.Random(0)
    shop = {"path": f"s3://{aws.bucket}/shop", "schema": "schema.sql", "defaults": {"source": {"settle_seconds": 0}}}
    project, database = make_project(NOTES, catalog={"type": "glue"}, **aws.warehouse), f"shop{aws.bucket}"
    (project.root / "schema.sql").write_text("".join(f"CREATE TABLE {n} (id int PRIMARY KEY, v int);" for n in names))
    project.document["databases"] = {database: shop}
    project.edit()

    def requests_after(file, text):
        for name in names:
            aws.s3.put_object(Bucket=aws.bucket, Key=f"shop/{name}/{file}", Body=text)
        return requests_of_a_sync(proxy, project, database)

    requests_after(LOAD, "".join(f"I,{key},0\n" for key in range(ROWS)))
    counted, changed = [], set()
    for number in range(1, 13):
        changed.update(keys := chance.sample(range(ROWS), CHANGES))
        counted.append(requests_after(f"20240612-10{number:02}00000.csv", "".join(f"U,{key},1\n" for key in keys)))
    most = max(counted[1:], key=len)
    assert len(most) <= 25 * len(names), Counter(re.sub(r"/.*/(data|metadata)/.*", r"\1", one) for one in most)
    assert project.sql(f"SELECT count(*), sum(v) FROM {database}.t29") == [(ROWS, len(changed))]
