"""moto on loopback, standing in for AWS, with the one check that it lacks and Iceberg's commits depend on."""

import logging
import threading
import uuid
from contextlib import contextmanager
from unittest import mock

import boto3
from moto.core.exceptions import JsonRESTError
from moto.glue.responses import GlueResponse
from moto.server import ThreadedMotoServer

refused_updates = []


@contextmanager
def serving():
    update, lock = GlueResponse.update_table, threading.Lock()

    def update_if_current(response):
        request = response.parameters
        with lock:
            table = response.glue_backend.get_table(request["DatabaseName"], request["TableInput"]["Name"])
            if request.get("VersionId") not in (None, table.as_dict()["VersionId"]):
                refused_updates.append(table.name)
                raise JsonRESTError("ConcurrentModificationException", "The table has a newer version.")
            return update(response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    with mock.patch.object(GlueResponse, "update_table", update_if_current):
        server.start()
        yield f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        server.stop()


class Account:
    """A bucket and a namespace of a test's own, on any S3 server."""

    def __init__(self, url):
        self.url, self.bucket = url, f"b{uuid.uuid4().hex[:12]}"
        self.s3 = self.client("s3")
        self.s3.create_bucket(Bucket=self.bucket)
        self.source = {"path": f"s3://{self.bucket}/dms/products"}
        self.settings = {"aws": {"endpoint_url": url}, "namespace": self.bucket}
        self.warehouse = self.settings | {"warehouse": f"s3://{self.bucket}/warehouse"}

    def client(self, service):
        return boto3.client(service, endpoint_url=self.url)

    def land(self, files):
        for name, content in files.items():
            self.s3.put_object(Bucket=self.bucket, Key=f"dms/products/{name}", Body=content)
