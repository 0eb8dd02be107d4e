"""Real servers on loopback. `weed`, `mvn`, `chromium` and the programs of PostgreSQL and MySQL must be on PATH."""

import os

import pytest

from lakehouse_tests.databases.mysql import MariaDB, MySQL
from lakehouse_tests.databases.postgres import Postgres
from lakehouse_tests.databases.servers import POSTGRES_PASSWORD, POSTGRES_USER, postgres_server
from lakehouse_tests.support.moto_server import Account
from lakehouse_tests.system.servers import rest_catalog, seaweed_server


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    """Its ports, by service."""
    with seaweed_server(tmp_path_factory.mktemp("seaweed")) as ports:
        yield ports


@pytest.fixture(scope="module", params=[Postgres, *(pytest.param(k, marks=pytest.mark.long) for k in (MySQL, MariaDB))])
def database(request):
    with request.param.server() as port:
        yield request.param(port)


@pytest.fixture
def account(seaweed):
    return Account(f"http://127.0.0.1:{seaweed['s3.port']}")


@pytest.fixture(scope="session")
def rest(seaweed, tmp_path_factory):
    """A `catalog:` section. SeaweedFS 4.18 has a REST catalog too, but it loses racing commits."""
    with rest_catalog(tmp_path_factory.mktemp("rest"), Account(f"http://127.0.0.1:{seaweed['s3.port']}")) as uri:
        yield {"type": "rest", "uri": uri}


@pytest.fixture(scope="session")
def postgres():
    """A `catalog:` section."""
    os.environ["CATALOG_PASSWORD"] = POSTGRES_PASSWORD
    with postgres_server() as port:
        login = {"jdbc.user": POSTGRES_USER, "jdbc.password": "${env:CATALOG_PASSWORD}"}
        yield {"type": "jdbc", "uri": f"jdbc:postgresql://127.0.0.1:{port}/postgres", "properties": login}
