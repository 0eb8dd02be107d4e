"""List landed files, on disk or on S3: a `Landing` has a table's, and a `Tree` walks a folder lazily and in order."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import accumulate, islice
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from lakehouse.aws import clients
from lakehouse.aws.sdk import aws_errors
from lakehouse.config import Config, Database, Source
from lakehouse.errors import FileMovedError, LakehouseError, UnreadableFileError
from lakehouse.formats import landed_files
from lakehouse.formats.capabilities import FORMATS
from lakehouse.formats.file_names import SCHEMA_PREFIX, TOMBSTONES, TRANSACTIONS, TRANSACTIONS_PREFIX
from lakehouse.formats.landed_files import LandedFile as LandedFile
from lakehouse.formats.landed_files import local_stamp
from lakehouse.urls import bucket_and_key

if TYPE_CHECKING:
    from lakehouse.replicate.state.ledgers import Ledger
    from lakehouse.sources.files.shared_files import SharedFiles


# What a Kafka sink writes beside a file of events.
SIDECAR = re.compile(r"(?P<stem>.*)\.(?P<kind>keys|headers)(?P<ending>(\.\w+)?\.(json|avro|parquet)(\.gz)?)")
LOOK_LASTS_SECONDS = 1
_last_look = [(0.0, set[str]())]

IGNORED_FOLDER = re.compile(r"[._]|awsdms_")
# In a database's folder, `schema/table` may start with an underscore, as Prisma's tables do.
TABLE_FOLDER = re.compile(
    r"([^/]+/)?_(?!_debezium|(temporary|spark_metadata|delta_log|transactions|commands|streams)/)[^/]+/"
)
IGNORED_FILE = re.compile(
    r"(?is)([._~#]|awsdms_|thumbs\.db$|desktop\.ini$|manifest$|readme\b)"
    r"|.*\.(tmp|temp|part|partial|filepart|crdownload|inprogress|swp|bak|crc|done|ok|lock|marker|_copying_"
    r"|(csv|gz|parquet|json)\.[0-9a-f]{8})$|.*~$|.*_\$folder\$$"
)
# S3 lists a folder's files along with its subfolders, and there may be any number of them.
MAX_FOLDER_PAGES = 5


def waited_seconds(files: Iterable[LandedFile]) -> float:
    """The age of the oldest."""
    now = time.time()
    return round(max(0.0, now - min((file.modified for file in files), default=now)), 1)


class Landing:
    """The files that have landed for a table, or for a whole database."""

    def __init__(
        self,
        config: Config,
        source: Source,
        s3: Any = None,
        listed: list[LandedFile] | None = None,
        is_database: bool = False,
    ) -> None:
        """`listed` spares the listing, where that of a whole database has been made already."""
        self._config = config
        self.source = source
        self._s3 = s3
        self._given = listed
        self._is_database = is_database
        self._untaken: tuple[object, list[LandedFile]] = None, []
        self.shared: SharedFiles | None = None
        """For a database's table: what reads the files that it shares with the others."""

    @classmethod
    def of_database(cls, config: Config, database: Database, s3: Any = None) -> Landing:
        """Return the database's whole folder, with the `source` settings that its tables share."""
        shared = database.defaults.get("source", {}) | {"path": database.path}
        return cls(config, Source.model_validate(shared, context={"root": config.file.parent}), s3, is_database=True)

    def part(self, files: list[LandedFile], **settings: object) -> Landing:
        """Return a landing of only these files, with some other `source` settings."""
        return Landing(self._config, self.source.model_copy(update=settings), self._s3, files)

    @property
    def s3(self) -> Any:
        self._s3 = self._s3 or clients.client(self._config, "s3")
        return self._s3

    @property
    def encoding(self) -> str | None:
        return self.source.encoding

    @cached_property
    def tree(self) -> Tree:
        """For listing a part of the folder."""
        return open_tree(self.source.path, lambda: self.s3, self._is_database)

    @cached_property
    def listed(self) -> list[LandedFile]:
        """Listed once, so that all of a step sees the same files."""
        if self._given is not None:
            return self._given
        files = list(self._walk(self.source.path))
        if shared := self.source.transactions_path:
            own = {file.url for file in files}
            files += [
                file._replace(path=TRANSACTIONS_PREFIX + file.path)
                for file in self._walk(shared)
                if TRANSACTIONS.search(file.path) and file.url not in own
            ]
        return files

    @cached_property
    def files(self) -> list[LandedFile]:
        """Those that hold changes."""
        if not FORMATS[self.source.format].has_key_files:
            return self.listed
        of_events = [file for file in self.listed if not SIDECAR.fullmatch(file.path)]
        tombstones = [file for file in self.listed if TOMBSTONES.search(file.path)]
        return [*of_events, *tombstones] if tombstones and not self._has_delete_events(of_events) else of_events

    def untaken(self, ledger: Ledger) -> list[LandedFile]:
        """Return its files that are pending or held. Only a reload undoes a taking, so each call looks at fewer."""
        asked, (last_asked, left) = (id(self.files), ledger.log.uuid, ledger.generation), self._untaken
        self._untaken = asked, (left := ledger.untaken(left if asked == last_asked else self.files))
        return left

    def _has_delete_events(self, files: list[LandedFile]) -> bool:
        """Whether the newest events are of a shape that has deletes, which tombstones then only repeat."""
        from lakehouse.formats.debezium import events  # slow to import

        own = (file for file in files if not file.path.startswith(SCHEMA_PREFIX))
        for file in sorted(own, key=lambda file: file.modified, reverse=True):
            with suppress(UnreadableFileError, FileMovedError, PermissionError), self.open(file) as stream:
                if event := events.first_event(stream, self.encoding):
                    return not event.hides_deletes
        return False

    def key_file(self, file: LandedFile) -> LandedFile | None:
        """Return the file in which a Kafka sink wrote the keys of this one's events."""
        return self._key_files.get(re.sub(r"(\.[a-z]\w*)+$", "", file.path))

    @cached_property
    def _key_files(self) -> dict[str, LandedFile]:
        named = (file for file in self.listed if ".keys." in file.path and not TOMBSTONES.search(file.path))
        sidecars = ((SIDECAR.fullmatch(file.path), file) for file in named)
        return {name["stem"]: file for name, file in sidecars if name and name["kind"] == "keys"}

    def settled(self, files: list[LandedFile], wait: bool) -> list[LandedFile]:
        """Leave out local files that are still being written. An S3 object appears whole or not at all."""
        local = [file for file in files if file.is_local]
        if not local:
            return files
        settle = self.source.settle_seconds
        fresh = {file for file in local if abs(time.time() - file.modified) < settle}
        if fresh and wait:
            time.sleep(max(0, min(settle, max(file.modified for file in fresh) + settle - time.time())))
            fresh = {file for file in fresh if not landed_files.is_unchanged(file)}
        writing = _open_for_writing(local)
        return [file for file in files if file not in fresh and file.url not in writing]

    def open(self, file: LandedFile) -> IO[bytes]:
        return landed_files.open_file(file, lambda: self.s3)

    def digest(self, file: LandedFile) -> str:
        with self.open(file) as stream:
            return landed_files.digest(file, stream)

    def _walk(self, root: str) -> Iterator[LandedFile]:
        return open_tree(root, lambda: self.s3, self._is_database).files()


def _open_for_writing(files: Sequence[LandedFile]) -> set[str]:
    """Return the paths that some process is writing. One look serves all the tables whose files are older than it."""
    looked_at, paths = _last_look[0]
    if (
        not max(file.modified for file in files) + LOOK_LASTS_SECONDS
        < looked_at
        <= time.time()
        < looked_at + LOOK_LASTS_SECONDS
    ):
        looked_at, paths = time.time(), set(_written_paths())
        _last_look[0] = looked_at, paths
    # A file that was open then may be closed by now.
    return set(_written_paths()) if any(file.url in paths for file in files) else paths


def _written_paths() -> Iterator[str]:
    """Linux can tell. Elsewhere only the settling time protects."""
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError), os.scandir(process / "fd") as descriptors:
            for descriptor in descriptors:
                with suppress(OSError):
                    if descriptor.stat(follow_symlinks=False).st_mode & 0o200:
                        yield os.readlink(descriptor.path)


def is_ignored(path: str, is_database: bool = False) -> bool:
    *folders, name = path.split("/")
    parents = accumulate(f"{folder}/" for folder in folders)
    return not name or bool(IGNORED_FILE.match(name)) or any(_is_ignored_folder(one, is_database) for one in parents)


def _is_ignored_folder(path: str, is_database: bool) -> bool:
    return bool(IGNORED_FOLDER.match(path.split("/")[-2])) and not (is_database and TABLE_FOLDER.fullmatch(path))


class LocalTree:
    """Paths are relative to the root. That of a folder ends with a slash, and the root's own is empty."""

    def __init__(self, root: str, is_database: bool = False) -> None:
        self.root, self._is_database = root, is_database

    def files(self, prefix: str = "", after: str = "") -> Iterator[LandedFile]:
        """Yield the files whose paths start with `prefix` and sort after `after`."""
        with _local_errors():
            yield from self._walk(prefix[: prefix.rfind("/") + 1], prefix, after, frozenset())

    def subfolders(self, folder: str) -> list[str]:
        with _local_errors(), suppress(FileNotFoundError), os.scandir(f"{self.root}/{folder}") as entries:
            paths = [f"{folder}{entry.name}/" for entry in entries if entry.is_dir()]
            return [path for path in paths if not _is_ignored_folder(path, self._is_database)]
        return []

    def changed_at(self, folder: str) -> int:
        """Return when a name was last added to the folder or removed from it, or 0 if it is not there."""
        try:
            return os.stat(f"{self.root}/{folder}").st_mtime_ns
        except OSError:
            return 0

    def _walk(self, folder: str, prefix: str, after: str, parents: frozenset[str]) -> Iterator[LandedFile]:
        real = os.path.realpath(f"{self.root}/{folder}")
        if real in parents or not os.path.exists(real):
            return
        with os.scandir(f"{self.root}/{folder}".removesuffix("/") or "/") as listing:
            entries = {folder + entry.name + ("/" if entry.is_dir() else ""): entry for entry in listing}
        for path in sorted(path for path in entries if path.startswith(prefix)):
            entry = entries[path]
            try:
                if path[-1] == "/":
                    if (path > after or after.startswith(path)) and not _is_ignored_folder(path, self._is_database):
                        yield from self._walk(path, prefix, after, parents | {real})
                elif path > after and entry.is_file() and not IGNORED_FILE.match(entry.name):
                    stat = entry.stat()
                    yield LandedFile(path, entry.path, stat.st_size, local_stamp(stat), stat.st_mtime)
            except FileNotFoundError:  # removed since it was listed
                continue


class S3Tree:
    """Its paths are like those of a local tree."""

    def __init__(self, root: str, s3: Any, is_database: bool = False) -> None:
        self.root, self._is_database = root, is_database
        self._bucket, self._top = bucket_and_key(f"{root}/")
        self._s3 = s3

    def files(self, prefix: str = "", after: str = "") -> Iterator[LandedFile]:
        """Yield the files whose paths start with `prefix` and sort after `after`."""
        start = {"StartAfter": self._top + after} if after else {}
        for page in self._pages(prefix, **start):
            for item in page.get("Contents", []):
                path = item["Key"].removeprefix(self._top)
                if not is_ignored(path, self._is_database):
                    stamp = f"{item['Size']}:" + item["ETag"].strip('"')
                    yield LandedFile(path, f"{self.root}/{path}", item["Size"], stamp, item["LastModified"].timestamp())

    def subfolders(self, folder: str) -> list[str]:
        """Return the subfolders, as far as the first few pages of the listing have them."""
        pages = islice(self._pages(folder, Delimiter="/"), MAX_FOLDER_PAGES)
        paths = [item["Prefix"].removeprefix(self._top) for page in pages for item in page.get("CommonPrefixes", [])]
        return [path for path in paths if not _is_ignored_folder(path, self._is_database)]

    def _pages(self, prefix: str, **request: str) -> Iterator[dict[str, Any]]:
        with aws_errors(f"Listing {self.root}"):
            paginator = self._s3.get_paginator("list_objects_v2")
            yield from paginator.paginate(Bucket=self._bucket, Prefix=self._top + prefix, **request)


Tree = LocalTree | S3Tree


def open_tree(root: str, s3: Callable[[], Any], is_database: bool = False) -> Tree:
    return S3Tree(root, s3(), is_database) if root.startswith("s3://") else LocalTree(root, is_database)


@contextmanager
def _local_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LakehouseError(
            f"Cannot list {error.filename}: {error.strerror}. `source.path` must be a folder that you can read."
        ) from None
