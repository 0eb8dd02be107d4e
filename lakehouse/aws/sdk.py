"""boto3 without the configuration, so that Spark's tasks can use it: clients, S3's objects, and errors in our words."""

import io
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from cachetools import TTLCache

from lakehouse.errors import LakehouseError
from lakehouse.urls import bucket_and_key

MAX_ATTEMPTS = 10
MAX_CONNECTIONS = 64
TAIL_BYTES = 2**20
CLIENT_SECONDS = 60
IDENTITY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE")
_clients: TTLCache[object, Any] = TTLCache(32, CLIENT_SECONDS)
_clients_lock = threading.Lock()


class AwsError(LakehouseError):
    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


@contextmanager
def aws_errors(doing: str) -> Iterator[None]:
    """Turn boto3's errors into an AwsError that says what we were doing."""
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except ClientError as error:
        code = error.response["Error"]["Code"]
        cure = " Check the role's permissions." if "Denied" in code or code == "403" else ""
        raise AwsError(f"{doing} failed: {error}.{cure}", code) from error
    except BotoCoreError as error:
        raise AwsError(f"{doing} failed: {error}. Check the AWS credentials, region and endpoint.") from error


class Address(NamedTuple):
    """How to reach a service, in a form that can be sent to Spark's tasks."""

    service: str
    region: str
    endpoint: str | None
    profile: str | None

    def client(self) -> Any:
        """Return a shared client, as making one takes as long as 50 requests. Keys may be rotated, so none lasts."""
        key = (self, os.getpid(), *map(os.environ.get, IDENTITY_VARIABLES))
        with _clients_lock:
            if not (found := _clients.get(key)):
                found = _clients[key] = client(session(self.profile, self.region), self.service, self.endpoint)
        return found


def client(boto_session: Any, service: str, endpoint: str | None) -> Any:
    from botocore.config import Config

    settings = Config(retries={"mode": "standard", "max_attempts": MAX_ATTEMPTS}, max_pool_connections=MAX_CONNECTIONS)
    made = boto_session.client(service, endpoint_url=endpoint, config=settings)
    made.meta.events.register("before-sign.s3.PutObject", _send_at_once)
    return made


def _send_at_once(request: Any, **_: object) -> None:
    """boto3 would wait for leave to send the body, which doubles the time that a small file takes."""
    del request.headers["Expect"]


def session(profile: str | None, region: str | None) -> Any:
    import boto3  # slow to import, and a local project never needs it

    with aws_errors("Reading the AWS profile"):
        return boto3.Session(profile_name=profile, region_name=region)


def role_session(sts: Any, request: dict[str, Any], region: str) -> Any:
    """Return a session that makes this AssumeRole request on first use, and again before its credentials expire."""
    import boto3
    from botocore.credentials import DeferredRefreshableCredentials

    def assume() -> dict[str, str]:
        with aws_errors(f"Assuming the role {request['RoleArn']}"):
            given = sts.assume_role(**request)["Credentials"]
        keys = {"access_key": given["AccessKeyId"], "secret_key": given["SecretAccessKey"]}
        return keys | {"token": given["SessionToken"], "expiry_time": given["Expiration"].isoformat()}

    core = botocore_session(DeferredRefreshableCredentials(assume, "assume-role"))
    return boto3.Session(botocore_session=core, region_name=region)


def botocore_session(credentials: Any) -> Any:
    """Return a botocore session that has these credentials, and looks for no others."""
    from botocore.credentials import CredentialProvider, CredentialResolver
    from botocore.session import Session

    provider, core = CredentialProvider(), Session()
    provider.load = lambda: credentials
    core.register_component("credential_provider", CredentialResolver([provider]))
    return core


class S3Object(io.RawIOBase):
    """A seekable file over ranged reads. With an `etag`, they fail once the object has changed."""

    def __init__(self, client: Any, url: str, size: int | None = None, etag: str = "") -> None:
        self._client, self._url, self._etag = client, url, etag
        self._position, self._tail = 0, b""
        if size is None:  # one request gives the size, a Parquet file's footer, and all of a small file
            self._tail, content_range = self._get(f"-{TAIL_BYTES}")
            size = int(content_range.rpartition("/")[2] or len(self._tail))
        self.size = size

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, end = self._position, min(self._position + len(buffer), self.size)
        if end <= start:
            return 0
        if self.size <= TAIL_BYTES and not self._tail:
            self._tail = self._get(f"0-{self.size - 1}")[0]
        before_tail = self.size - len(self._tail)
        is_held = start >= before_tail
        data = self._tail[start - before_tail : end - before_tail] if is_held else self._get(f"{start}-{end - 1}")[0]
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self._position)) or b""

    def _get(self, span: str) -> tuple[bytes, str]:
        version = {"IfMatch": f'"{self._etag}"'} if self._etag else {}
        with aws_errors(f"Reading {self._url}"):
            answer = self._client.get_object(**named(self._url), Range=f"bytes={span}", **version)
            return answer["Body"].read(), answer.get("ContentRange", "")


def named(url: str) -> dict[str, str]:
    """Return an object's URL as boto3's arguments."""
    bucket, key = bucket_and_key(url)
    return {"Bucket": bucket, "Key": key}
