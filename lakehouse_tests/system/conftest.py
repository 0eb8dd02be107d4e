"""Real servers on loopback. `weed`, `mvn`, `chromium` and the programs of PostgreSQL and MySQL must be on PATH."""

import os

import pytest

from lakehouse_tests.databases.servers import POSTGRES_PASSWORD, POSTGRES_USER, postgres_server
from lakehouse_tests.support.environment import free_port, running
from lakehouse_tests.support.moto_server import Account
from lakehouse_tests.system.servers import rest_catalog


@pytest.fixture(scope="session")
def seaweed(tmp_path_factory):
    """Its ports, by service."""
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    options = [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3",
        "-s3.port.iceberg=0",
        "-master.telemetry=false",
        "-volume.max=200",
        "-volume.minFreeSpace=100MiB",  # by default it refuses writes once under 1% of the disk is free
    ]
    options += ["-master.volumeSizeLimitMB=64", f"-dir={tmp_path_factory.mktemp('seaweed')}"]
    with running(["weed", "server", *options, *(f"-{name}={port}" for name, port in ports.items())], ports["s3.port"]):
        yield ports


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
