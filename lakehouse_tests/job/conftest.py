import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import yaml

from lakehouse.defs import runner
from lakehouse.job import main, piped
from lakehouse_tests.job import cloud as clouds

TEMPLATE = Path(__file__).parents[2] / "deploy" / "cloudformation.yaml"


@pytest.fixture
def cloud(moto_server, monkeypatch, tmp_path):
    """The template, deployed under a namespace and a database name of this test's own."""
    monkeypatch.setattr(runner, "POLL_SECONDS", 0.1)
    monkeypatch.setattr(piped, "UPLOAD_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    with clouds.serving(moto_server, None) as cloud:
        name = cloud.stack.bucket
        parameters = {"Namespace": f"lake_{name}", "SourceDatabase": name, "Schedule": "cron(0 * * * ? *)"}
        cloud.stack.deploy(TEMPLATE.read_text(), parameters)
        monkeypatch.setenv("AWS_ENDPOINT_URL", cloud.url)
        yield cloud


@pytest.fixture
def quick_job(cloud, jvm):
    """Let each run of the job work in the tests' own JVM."""
    cloud.launch = lambda run: main.run(run.argv, jvm)


@pytest.fixture
def configure(cloud):
    """Return a function that puts a configuration in the job's folder, and returns its URL."""

    def configure(**settings):
        root, namespace = f"s3://{cloud.stack.bucket}", cloud.stack.parameters["Namespace"]
        document = {"warehouse": f"{root}/warehouse", "namespace": namespace}
        # PyArrow may wait for S3 with the GIL held, and the stand-in is a thread of this process.
        document["catalog"] = {"type": "glue", "properties": {"s3.endpoint": cloud.moto_url}}
        document["runner"] = {"type": "glue", "job": namespace, "bundle": f"{root}/job"}
        cloud.put("job", {"lakehouse.yaml": yaml.safe_dump(document | settings, sort_keys=False)})
        return f"{root}/job/lakehouse.yaml"

    return configure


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
