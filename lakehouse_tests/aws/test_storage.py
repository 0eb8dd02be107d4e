import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from lakehouse.errors import LakehouseError
from lakehouse_tests.support.files import parquet
from lakehouse_tests.support.project import NOTES, PRODUCTS, Project
from lakehouse_tests.support.stories import Daemon, inventory_story, racing_writers


@pytest.fixture
def on_glue(make_project, aws):
    return lambda table=PRODUCTS: make_project(
        table | {"source": aws.source}, catalog={"type": "glue"}, **aws.warehouse
    )


@pytest.mark.system
def test_the_inventory_story_on_s3_and_glue(on_glue, aws):
    project = on_glue()
    inventory_story(project, aws.land)
    table = aws.client("glue").get_table(DatabaseName=aws.bucket, Name="products")["Table"]
    assert table["Parameters"]["metadata_location"].startswith(f"s3://{aws.bucket}/warehouse/")
    project.run("compact")
    project.run("erase", "products", "--key", "100", "--yes")
    assert project.quantities() == {102: 27, 104: 48, 105: 45}


@pytest.mark.system
def test_racing_writers_lose_nothing_on_glue(on_glue, aws):
    racing_writers(on_glue(), aws.land)


def test_a_table_beyond_athena_fails_its_check(on_glue, aws):
    project = on_glue({"key": ["id"], "columns": {"id": "bigint", "last seen": "timestamptz"}})
    aws.land({"LOAD00000001.parquet": parquet(id=[1], last_seen=["2024-06-12 10:00:00Z"])})
    (check,) = [check for check in Daemon(project).run().get_asset_check_evaluations() if not check.passed]
    assert check.check_name == "athena_compatible" and "rename last seen" in check.description
    assert len(project.rows()) == 1


def test_throttling_is_retried_and_access_denied_is_an_error(tmp_path):
    answers = [(503, "SlowDown"), (403, "AccessDenied")]

    class S3(BaseHTTPRequestHandler):
        def do_GET(self):
            status, code = answers.pop(0)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode())

    with HTTPServer(("127.0.0.1", 0), S3) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        endpoint = {"endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        project = Project(tmp_path, NOTES | {"source": {"path": "s3://bucket/dms"}}, aws=endpoint)
        with pytest.raises(LakehouseError, match=r"Listing s3://bucket/dms failed: .*AccessDenied.*permissions"):
            list(project.landing.files)
        server.shutdown()
