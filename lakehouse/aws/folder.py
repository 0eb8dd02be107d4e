"""A folder of small files of our own, on a disk or on S3. Each method raises OSError or AwsError."""

import os
import uuid
from functools import cached_property
from pathlib import Path
from typing import Any

from lakehouse.aws import clients
from lakehouse.aws.sdk import AwsError, aws_errors
from lakehouse.config import Config
from lakehouse.urls import bucket_and_key

UNFINISHED = ".tmp"


class Folder:
    def __init__(self, config: Config, location: str) -> None:
        self.location, self._config = location, config
        self._is_local = not location.startswith("s3://")
        self._bucket, self._prefix = bucket_and_key(f"{location}/")

    def names(self, start: str = "") -> list[str]:
        """Return the files' names, or those that start so, in order."""
        if self._is_local:
            return sorted(path.name for path in Path(self.location).glob(f"{start}*") if path.suffix != UNFINISHED)
        with aws_errors(f"Listing {self.location}"):
            prefix = self._prefix + start
            pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
            return [found["Key"].removeprefix(self._prefix) for page in pages for found in page.get("Contents", ())]

    def read(self, name: str) -> bytes | None:
        """Return the file's content, or None if it is not there."""
        try:
            if self._is_local:
                return Path(self.location, name).read_bytes()
            with aws_errors(f"Reading {self.location}/{name}"):
                return bytes(self._s3.get_object(Bucket=self._bucket, Key=self._prefix + name)["Body"].read())
        except (FileNotFoundError, AwsError) as error:
            if isinstance(error, AwsError) and error.code != "NoSuchKey":
                raise
            return None

    def write(self, name: str, content: bytes) -> None:
        """Replace the file. A reader sees all of it or none."""
        if self._is_local:
            os.makedirs(self.location, exist_ok=True)
            unfinished = Path(self.location, uuid.uuid4().hex + UNFINISHED)
            unfinished.write_bytes(content)
            unfinished.replace(Path(self.location, name))
            return
        with aws_errors(f"Writing {self.location}/{name}"):
            self._s3.put_object(Bucket=self._bucket, Key=self._prefix + name, Body=content)

    def remove(self, name: str) -> None:
        if self._is_local:
            return Path(self.location, name).unlink(missing_ok=True)
        with aws_errors(f"Removing {self.location}/{name}"):
            self._s3.delete_object(Bucket=self._bucket, Key=self._prefix + name)

    def modified(self, name: str) -> float:
        """Return when the file was written, by the storage's clock."""
        if self._is_local:
            return Path(self.location, name).stat().st_mtime
        with aws_errors(f"Reading {self.location}/{name}"):
            return float(self._s3.head_object(Bucket=self._bucket, Key=self._prefix + name)["LastModified"].timestamp())

    @cached_property
    def _s3(self) -> Any:
        return clients.client(self._config, "s3")
