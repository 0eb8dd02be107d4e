"""List a table's landed files, on disk or on S3, and read their first bytes."""

import hashlib
import io
import os
import re
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from lakehouse.aws import clients
from lakehouse.config import Config, Source
from lakehouse.errors import LakehouseError

HEAD_BYTES = 256 * 1024
IGNORED_FOLDER = re.compile(r"[._]|awsdms_")
IGNORED_FILE = re.compile(
    r"(?is)([._~#]|awsdms_|thumbs\.db$|desktop\.ini$|manifest$|readme\b)"
    r"|.*\.(tmp|temp|part|partial|filepart|crdownload|inprogress|swp|bak|crc|done|ok|lock|marker|_copying_"
    r"|(csv|gz|parquet|json)\.[0-9a-f]{8})$|.*~$|.*_\$folder\$$"
)
FULL_LOAD = re.compile(r"(?i)(^|/)(segment\d+_)?load[0-9a-f]*\b[^/]*$|^_commands/")
TRANSACTIONS = re.compile(r"(?i)(^|/)cdc_txn[^/]*$")
# Listings skip folders that start with an underscore, so no other file can have this path.
TRANSACTIONS_PREFIX = "_transactions/"


class LandedFile(NamedTuple):
    path: str
    """Relative to the landing folder. This is the file's identity, wherever the folder moves."""
    url: str
    size: int
    stamp: str
    """Changes whenever the content may have."""
    modified: float

    @property
    def is_local(self) -> bool:
        return not self.url.startswith("s3://")


def file_order(path: str) -> tuple[bool, str, str]:
    return not FULL_LOAD.search(path), path.rpartition("/")[2], path


def waited_seconds(files: Iterable[LandedFile]) -> float:
    """The age of the oldest."""
    now = time.time()
    return round(max(0.0, now - min((file.modified for file in files), default=now)), 1)


class Landing:
    def __init__(self, config: Config, source: Source, s3: Any = None) -> None:
        self._config = config
        self._source = source
        self._s3 = s3

    @property
    def s3(self) -> Any:
        self._s3 = self._s3 or clients.client(self._config, "s3")
        return self._s3

    @cached_property
    def files(self) -> list[LandedFile]:
        """Listed once, so that all of a step sees the same files."""
        files = list(self._walk(self._source.path))
        if shared := self._source.transactions_path:
            own = {file.url for file in files}
            files += [
                file._replace(path=TRANSACTIONS_PREFIX + file.path)
                for file in self._walk(shared)
                if TRANSACTIONS.search(file.path) and file.url not in own
            ]
        return files

    def settled(self, files: list[LandedFile], wait: bool) -> list[LandedFile]:
        """Leave out local files that are still being written. An S3 object appears whole or not at all."""
        local = [file for file in files if file.is_local]
        if not local:
            return files
        settle = self._source.settle_seconds
        fresh = {file for file in local if abs(time.time() - file.modified) < settle}
        if fresh and wait:
            time.sleep(max(0, min(settle, max(file.modified for file in fresh) + settle - time.time())))
            fresh = {file for file in fresh if not self.is_unchanged(file)}
        writing = _open_for_writing({file.url for file in local})
        return [file for file in files if file not in fresh and file.url not in writing]

    def is_unchanged(self, file: LandedFile) -> bool:
        try:
            return not file.is_local or _local_stamp(os.stat(file.url)) == file.stamp
        except FileNotFoundError:
            return False

    def open(self, file: LandedFile) -> IO[bytes]:
        if file.is_local:
            return open(file.url, "rb")
        return io.BufferedReader(_S3Object(self.s3, file), HEAD_BYTES)

    def digest(self, file: LandedFile, stream: IO[bytes]) -> str:
        """The content's identity. A large S3 object is known by its ETag, and is not downloaded for this."""
        if not file.is_local and file.size > HEAD_BYTES:
            return file.stamp.partition(":")[2]
        stream.seek(0)
        return hashlib.file_digest(cast(io.BufferedReader, stream), "sha256").hexdigest()[:16]

    def _walk(self, root: str) -> Iterable[LandedFile]:
        if root.startswith("s3://"):
            return self._walk_s3(root)
        try:
            return list(_walk_local(root, "", frozenset()))
        except OSError as error:
            raise LakehouseError(
                f"Cannot list {error.filename}: {error.strerror}. `source.path` must be a folder that you can read."
            ) from None

    def _walk_s3(self, root: str) -> Iterator[LandedFile]:
        bucket, _, prefix = f"{root}/".removeprefix("s3://").partition("/")
        with clients.aws_errors(f"Listing {root}"):
            for page in self.s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix):
                for item in page.get("Contents", []):
                    path = item["Key"][len(prefix) :]
                    *folders, name = path.split("/")
                    if name and not IGNORED_FILE.match(name) and not any(map(IGNORED_FOLDER.match, folders)):
                        stamp = f"{item['Size']}:" + item["ETag"].strip('"')
                        yield LandedFile(path, f"{root}/{path}", item["Size"], stamp, item["LastModified"].timestamp())


def _walk_local(folder: str, prefix: str, parents: frozenset[str]) -> Iterator[LandedFile]:
    real = os.path.realpath(folder)
    if real in parents or not os.path.exists(folder):
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):  # removed since it was listed
                if entry.is_dir():
                    if not IGNORED_FOLDER.match(entry.name):
                        yield from _walk_local(entry.path, f"{prefix}{entry.name}/", parents | {real})
                elif entry.is_file() and not IGNORED_FILE.match(entry.name):
                    stat = entry.stat()
                    yield LandedFile(prefix + entry.name, entry.path, stat.st_size, _local_stamp(stat), stat.st_mtime)


def _local_stamp(stat: os.stat_result) -> str:
    # The change time too, because a copy can keep the size and the modification time.
    return f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def _open_for_writing(paths: set[str]) -> set[str]:
    """Linux can say so. Elsewhere only the settling time protects."""
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError), os.scandir(process / "fd") as descriptors:
            for descriptor in descriptors:
                with suppress(OSError):
                    path = os.readlink(descriptor.path)
                    if path in paths and descriptor.stat(follow_symlinks=False).st_mode & 0o200:
                        found.add(path)
    return found


class _S3Object(io.RawIOBase):
    """A seekable file over ranged reads."""

    def __init__(self, s3: Any, file: LandedFile) -> None:
        self._s3, self._file, self._position = s3, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        end = min(self._position + len(buffer), self._file.size)
        if end <= self._position:
            return 0
        bucket, _, key = self._file.url.removeprefix("s3://").partition("/")
        with clients.aws_errors(f"Reading {self._file.url}"):
            data = self._s3.get_object(Bucket=bucket, Key=key, Range=f"bytes={self._position}-{end - 1}")["Body"].read()
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
