import json
import os
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from lakehouse_tests.support.environment import isolate
from lakehouse_tests.support.project import Project

isolate()

SYSTEM_TEST_SECONDS = 3600


@pytest.hookimpl(tryfirst=True)  # before `-m` chooses among the tests
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "system" or item.get_closest_marker("long"):
            item.add_marker(pytest.mark.system)
        if item.get_closest_marker("system"):
            item.add_marker(pytest.mark.timeout(SYSTEM_TEST_SECONDS))


@pytest.fixture(scope="session", autouse=True)
def no_row_filters_as_text():
    """PyIceberg's parser can break when two threads first use it, and tables are synced in threads.

    That race is too rare for a test to meet, so any use of the parser fails.
    """

    def refuse(text):
        pytest.fail(f"Build the row filter {text!r} from pyiceberg.expressions: its parser is not safe in threads.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pyiceberg.expressions.parser.parse", refuse)
        yield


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


@pytest.fixture
def webhook():
    """A server with its `url`, the `messages` that it has taken, and the `status` that it answers with."""

    class Hook(BaseHTTPRequestHandler):
        def do_POST(self):
            message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if server.status == 200:
                server.messages.append(message)
            self.send_response_only(server.status)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Hook) as server:
        server.url, server.messages, server.status = f"http://127.0.0.1:{server.server_port}/secret-path", [], 200
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
