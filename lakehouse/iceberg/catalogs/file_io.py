"""PyIceberg's access to files, through the `FileStore` that tasks use.

PyArrow's own takes two requests to read a small file from S3 and four to write one, and keeps nothing.
"""

import io
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import cast

from pyiceberg.io import FileIO, InputFile, InputStream, OutputFile, OutputStream, load_file_io

from lakehouse.aws.sdk import AwsError
from lakehouse.iceberg.arrow.file_store import FileStore


class StoreIO(FileIO):
    """What the store does not reach is left to the FileIO that the properties name."""

    def __init__(self, properties: dict[str, str], store: FileStore) -> None:
        super().__init__(properties)
        self._store = store

    def new_input(self, location: str) -> InputFile:
        return _File(self._store, location) if self._store.reaches(location) else self._other.new_input(location)

    def new_output(self, location: str) -> OutputFile:
        return _File(self._store, location) if self._store.reaches(location) else self._other.new_output(location)

    def delete(self, location: str | InputFile | OutputFile) -> None:
        self.delete_all([location if isinstance(location, str) else location.location])

    def delete_all(self, locations: Collection[str]) -> None:
        """Remove the files, in as few requests as it takes."""
        with _as_os_error():
            self._store.remove(list(filter(self._store.reaches, locations)))
        for location in locations:
            if not self._store.reaches(location):
                self._other.delete(location)

    @cached_property
    def _other(self) -> FileIO:
        return load_file_io(self.properties)


class _File(InputFile, OutputFile):
    def __init__(self, store: FileStore, location: str) -> None:
        super().__init__(location)
        self._store = store

    def __len__(self) -> int:
        with self.open() as stream:
            return stream.seek(0, io.SEEK_END)

    def exists(self) -> bool:
        with _as_os_error():
            return self._store.exists(self.location)

    def open(self, seekable: bool = True) -> InputStream:
        with _as_os_error():
            return cast(InputStream, self._store.open(self.location))

    def create(self, overwrite: bool = False) -> OutputStream:
        """Iceberg's names are unique, so no request is spent on asking whether the file exists."""
        return cast(OutputStream, _Draft(lambda content: self._store.write(self.location, content)))

    def to_input_file(self) -> InputFile:
        return self


class _Draft(io.BytesIO):
    def __init__(self, save: Callable[[bytes], None]) -> None:
        self._save = save

    def close(self) -> None:
        if not self.closed:
            content = self.getvalue()
            super().close()
            with _as_os_error():
                self._save(content)


@contextmanager
def _as_os_error() -> Iterator[None]:
    try:
        yield
    except AwsError as error:
        raise (FileNotFoundError if error.code in ("NoSuchKey", "NoSuchBucket") else OSError)(str(error)) from error
