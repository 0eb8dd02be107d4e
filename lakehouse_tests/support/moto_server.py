"""moto on loopback, standing in for AWS, with the one check that it lacks and Iceberg's commits depend on."""

import json
import logging
import sys
import threading
import uuid
from collections import defaultdict
from contextlib import contextmanager

import boto3

from lakehouse_tests.support.environment import free_port, running


@contextmanager
def serving():
    port = free_port()
    with running([sys.executable, "-m", __name__, port], port):
        yield f"http://127.0.0.1:{port}"


def _serve(port):
    from moto.core.exceptions import JsonRESTError
    from moto.glue.responses import GlueResponse
    from moto.lakeformation.models import LakeFormationBackend, Permission
    from moto.server import ThreadedMotoServer

    update, start, lock = GlueResponse.update_table, LakeFormationBackend.__init__, threading.Lock()

    def update_if_current(response):
        request = json.loads(response.body)
        with lock:
            table = response.glue_backend.get_table(request["DatabaseName"], request["TableInput"]["Name"])
            if request.get("VersionId") not in (None, table.as_dict()["VersionId"]):
                raise JsonRESTError("ConcurrentModificationException", "The table has a newer version.")
            return update(response)

    def start_untagged(backend, *arguments, **options):
        start(backend, *arguments, **options)
        backend.lf_table_tags, backend.lf_database_tags = defaultdict(list), defaultdict(list)

    GlueResponse.update_table = update_if_current
    # moto crashes when asked for the tags of something untagged, and on revoking a grant that was added to.
    LakeFormationBackend.__init__ = start_untagged
    Permission.__hash__ = lambda permission: hash(str(permission.principal))
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    ThreadedMotoServer("127.0.0.1", port, verbose=False).start()
    threading.Event().wait()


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


if __name__ == "__main__":
    _serve(int(sys.argv[1]))
