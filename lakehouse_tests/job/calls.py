"""Tell from a signed request who made it, and which IAM actions on which resources it needs."""

import json
import re
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

from lakehouse_tests.job.stack import ACCOUNT, REGION

SAME_ACTION = {"sqs:DeleteMessageBatch": "sqs:DeleteMessage"}
ON_OBJECT = {"GET": "GetObject", "HEAD": "GetObject", "PUT": "PutObject", "POST": "PutObject", "DELETE": "DeleteObject"}
ON_UPLOAD = ON_OBJECT | {"GET": "ListMultipartUploadParts", "DELETE": "AbortMultipartUpload"}


class Call(NamedTuple):
    role: str
    """The request's access key. Tests name theirs after the template's roles."""
    action: str
    resource: str


def signer(headers):
    """Return the access key and the service."""
    found = re.search(r"Credential=([^/]+)/\d+/[^/]+/([^/]+)/", headers.get("Authorization", ""))
    return found.groups() if found else ("nobody", "s3")


def calls_of(method, path, headers, body):
    role, service = signer(headers)
    if service == "s3":
        return [Call(role, f"s3:{action}", f"arn:aws:s3:::{name}") for action, name in _of_s3(method, path, body)]
    operation = headers.get("X-Amz-Target", "").rpartition(".")[2] or path.strip("/")
    action = f"{service}:{operation}"
    request = json.loads(body) if body.startswith(b"{") else {}
    return [Call(role, SAME_ACTION.get(action, action), name) for name in _resources(service, operation, request)]


def _of_s3(method, path, body):
    url = urlsplit(path)
    bucket, _, key = unquote(url.path[1:]).partition("/")
    query = parse_qs(url.query, keep_blank_values=True)
    if key:
        return [((ON_UPLOAD if "uploadId" in query else ON_OBJECT)[method], f"{bucket}/{key}")]
    if "delete" in query:
        return [("DeleteObject", f"{bucket}/{key}") for key in re.findall("<Key>(.*?)</Key>", body.decode())]
    if method not in ("GET", "HEAD"):
        return [(f"{method} on a bucket", bucket)]
    special = {"location": "GetBucketLocation", "uploads": "ListBucketMultipartUploads"}
    return [(next((action for word, action in special.items() if word in query), "ListBucket"), bucket)]


def _resources(service, operation, request):
    arn = f"arn:aws:{service}:{REGION}:{ACCOUNT}:"
    if service == "sqs":
        return [arn + request["QueueUrl"].rpartition("/")[2]]
    if service == "secretsmanager":
        return [request.get("SecretId", "*")]
    if service != "glue":
        return ["*"]
    if "JobName" in request:
        return [f"{arn}job/{request['JobName']}"]
    name = request.get("Name") or request.get("TableInput", request.get("DatabaseInput", {})).get("Name")
    if "DatabaseName" in request:
        database = request["DatabaseName"]
        return [f"{arn}catalog", f"{arn}database/{database}", f"{arn}table/{database}/{name or '*'}"]
    return [f"{arn}catalog", *([f"{arn}database/{name}"] if name else [])]
