import os

import pytest

from lakehouse_tests.support.environment import isolate
from lakehouse_tests.support.project import Project

isolate()


@pytest.fixture(scope="session")
def jvm(tmp_path_factory):
    """One JVM for all tests, with every jar that any of them needs."""
    from lakehouse.iceberg.spark import jars
    from lakehouse.iceberg.spark.session import own_session

    spark = {
        "master": "local[6]",  # spare slots, for tests that hold a task while a rival runs
        "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
        "spark.driver.extraClassPath": os.pathsep.join(map(str, jars.resolve([*jars.AWS, jars.DRIVERS["jdbc"]]))),
        "spark.default.parallelism": 2,
    }
    return own_session(Project(tmp_path_factory.mktemp("jvm"), spark=spark).config)


@pytest.fixture
def make_project(jvm, tmp_path):
    return lambda table=None, **top: Project(tmp_path, table, **top)


@pytest.fixture
def project(make_project):
    return make_project()


@pytest.fixture(scope="session")
def moto_server():
    from lakehouse_tests.support.moto_server import serving

    with serving() as url:
        yield url


@pytest.fixture
def aws(moto_server):
    from lakehouse_tests.support.moto_server import Account

    return Account(moto_server)
