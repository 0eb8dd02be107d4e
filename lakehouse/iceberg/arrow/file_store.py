"""Open and save a table's files, on disk or on S3."""

import os
import re
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, cast

import pyarrow as pa
from cachetools import TTLCache

from lakehouse.aws.sdk import TAIL_BYTES, Address, AwsError, S3Object, aws_errors, named

Opener = Callable[[str], IO[bytes]]
"""Gives a seekable stream for a file's URL."""
UNIQUE_NAME = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}[^/]*$")
"""Iceberg never changes a file. But a Hadoop catalog's `v1.metadata.json` comes back when its table is made again."""
KEPT_BYTES, KEPT_SECONDS = 64 * 2**20, 3600
REMOVED_AT_A_TIME = 1000
# S3's small files, as they were read or written. Only in memory, where no erased value outlasts the process.
_kept: TTLCache[str, bytes] = TTLCache(KEPT_BYTES, KEPT_SECONDS, getsizeof=len)
_kept_lock = threading.Lock()


def plain(location: str) -> str:
    """Return a location as the configuration spells one."""
    return re.sub(r"^s3[an]:", "s3:", re.sub(r"^file:(//)?", "", location)).rstrip("/")


@dataclass(frozen=True)
class FileStore:
    s3: Address | None = None

    @property
    def s3_in_tasks(self) -> Address | None:
        """Without the profile. A JVM of ours has it in its environment, and a cluster has its own roles."""
        return self.s3._replace(profile=None) if self.s3 else None

    def __getstate__(self) -> dict[str, Any]:
        return {"s3": self.s3_in_tasks}

    def reaches(self, url: str) -> bool:
        return plain(url).startswith(("/", "s3://") if self.s3 else "/")

    def open(self, url: str) -> IO[bytes]:
        url = plain(url)
        if not url.startswith("s3://"):
            return cast(IO[bytes], pa.OSFile(url))
        with _kept_lock:
            content = _kept.get(url)
        if content is None:
            stream = S3Object(self._client, url)
            if stream.size > TAIL_BYTES:
                return cast(IO[bytes], stream)
            _keep(url, content := stream.readall())
        return cast(IO[bytes], pa.BufferReader(content))

    def exists(self, url: str) -> bool:
        """Ask the storage itself."""
        if not (url := plain(url)).startswith("s3://"):
            return os.path.exists(url)
        try:
            with aws_errors(f"Reading {url}"):
                return bool(self._client.head_object(**named(url)))
        except AwsError as error:
            if error.code != "404":
                raise
            return False

    def write(self, url: str, content: bytes) -> None:
        if not (url := plain(url)).startswith("s3://"):
            Path(self.draft(url)).write_bytes(content)
            return
        with aws_errors(f"Writing {url}"):
            self._client.put_object(**named(url), Body=content)
        _keep(url, content)

    def remove(self, urls: Sequence[str]) -> None:
        """Remove the files, as far as they exist."""
        by_bucket: dict[str, list[dict[str, str]]] = {}
        for url in map(plain, urls):
            if url.startswith("s3://"):
                by_bucket.setdefault((place := named(url)).pop("Bucket"), []).append(place)
            else:
                Path(url).unlink(missing_ok=True)
        for bucket, keys in by_bucket.items():
            for start in range(0, len(keys), REMOVED_AT_A_TIME):
                with aws_errors(f"Removing files from {bucket}"):
                    some = {"Objects": keys[start : start + REMOVED_AT_A_TIME], "Quiet": True}
                    refused = self._client.delete_objects(Bucket=bucket, Delete=some).get("Errors")
                if refused:
                    raise AwsError(f"Removing s3://{bucket}/{refused[0]['Key']} failed: {refused[0]['Code']}.")

    def draft(self, url: str) -> str:
        """Return the local path at which to write a file. Hundreds of uploads at once would fill the memory."""
        if url.startswith("s3://"):
            return os.path.join(tempfile.gettempdir(), os.path.basename(url))
        os.makedirs(os.path.dirname(url), exist_ok=True)
        return url

    def save(self, draft: str, url: str) -> None:
        if draft != url:
            try:
                if os.path.getsize(draft) <= TAIL_BYTES:
                    self.write(url, Path(draft).read_bytes())
                else:
                    with aws_errors(f"Writing {url}"), open(draft, "rb") as content:
                        self._client.upload_fileobj(content, **named(url))
            finally:
                os.remove(draft)

    @property
    def _client(self) -> Any:
        assert self.s3
        return self.s3.client()


def forget_files() -> None:
    """Have every file read from the storage again."""
    with _kept_lock:
        _kept.clear()


def _keep(url: str, content: bytes) -> None:
    """Metadata files are left out: those are kept once they are parsed."""
    if len(content) <= TAIL_BYTES and url.endswith((".parquet", ".avro")) and UNIQUE_NAME.search(url):
        with _kept_lock:
            _kept[url] = content
