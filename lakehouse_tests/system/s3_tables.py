"""A stand-in for S3 Tables: Iceberg's own REST catalog, behind a proxy that keeps the limits AWS documents."""

import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, urlsplit

import requests

from lakehouse_tests.support.environment import free_port

ARN = "arn:aws:s3tables:eu-west-1:111122223333:bucket/lake"
PREFIX = quote(ARN, safe="")
SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=(\w+)/\d+/eu-west-1/s3tables/aws4_request")


@contextmanager
def serving(catalog_url):
    """Yield its address, and a set that gains the client and access key of each request."""
    signers = set()

    class Proxy(BaseHTTPRequestHandler):
        def answer(self):
            body, url = self.rfile.read(int(self.headers.get("Content-Length", 0))), urlsplit(self.path)
            if not (signed := SIGNATURE.match(self.headers.get("Authorization", ""))):
                return refusal(403, "The request is not signed for s3tables in the bucket's region.")
            signers.add(("python" if "PyIceberg" in self.headers["User-Agent"] else "java", signed[1]))
            if url.path == "/iceberg/v1/config" and parse_qs(url.query) == {"warehouse": [ARN]}:
                return 200, json.dumps({"defaults": {"prefix": PREFIX}, "overrides": {}}).encode()
            if not url.path.startswith(f"/iceberg/v1/{PREFIX}/") or url.path.endswith("/metrics"):
                return refusal(400, f"There is no {url.path}.")
            if body and (json.loads(body).get("stage-create") or json.loads(body).get("location")):
                return refusal(400, "Neither stage-create nor a location is supported.")
            path = self.path.replace(f"/iceberg/v1/{PREFIX}", "/v1")
            response = requests.request(self.command, catalog_url + path, data=body, timeout=60)
            return response.status_code, response.content

        def serve(self):
            status, content = self.answer()
            self.send_response(status)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        def log_message(self, *_):
            pass

        do_GET = do_POST = do_HEAD = do_DELETE = serve

    with ThreadingHTTPServer(("127.0.0.1", free_port()), Proxy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", signers
        finally:
            server.shutdown()


def refusal(status, message):
    return status, json.dumps({"error": {"message": message, "type": "BadRequestException", "code": status}}).encode()
