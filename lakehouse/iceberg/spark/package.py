"""Send this package to Spark's executors, whose tasks run our readers."""

from __future__ import annotations

import hashlib
import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib import resources
from importlib.resources.abc import Traversable
from pathlib import Path
from typing import TYPE_CHECKING

from lakehouse.iceberg import sql

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

PACKAGE = resources.files("lakehouse")
"""A folder, or part of a wheel that a job imports without installing it."""
SHIPPED = "spark.lakehouse.shipped"


def ship(spark: SparkSession) -> None:
    """Make the package importable in the session's tasks. Once for each session is enough."""
    if spark.conf.get(SHIPPED, None):
        return
    if sql.is_remote(spark):
        spark.addArtifacts(str(_archive()), pyfile=True)
    elif not (str(spark.sparkContext.master).startswith("local") and isinstance(PACKAGE, Path)):
        spark.sparkContext.addPyFile(str(_archive()))
    spark.conf.set(SHIPPED, "true")


def user_cache() -> Path:
    """Return our folder in the user's cache."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lakehouse")


def _archive() -> Path:
    """Return a zip of the sources. It is named after their content, so that no executor mixes two versions."""
    sources = dict(sorted(_sources(PACKAGE, "lakehouse")))
    version = hashlib.sha256(repr(sources).encode()).hexdigest()[:16]
    folder = writable_cache()
    archive = folder / f"lakehouse-{version}.zip"
    if not archive.exists():
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with zipfile.ZipFile(Path(scratch, archive.name), "w") as draft:
                for name, content in sources.items():
                    draft.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
            Path(scratch, archive.name).replace(archive)
    return archive


def _sources(folder: Traversable, path: str) -> Iterator[tuple[str, bytes]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _sources(entry, f"{path}/{entry.name}")
        elif entry.name.endswith(".py"):
            yield f"{path}/{entry.name}", entry.read_bytes()


@cache
def writable_cache() -> Path:
    """Return the user's cache, or a temporary folder where a job's user has no home to write in."""
    with suppress(OSError, RuntimeError):
        folder = user_cache()
        folder.mkdir(parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return _temporary_cache()


@cache
def _temporary_cache() -> Path:
    return Path(tempfile.mkdtemp(prefix="lakehouse-"))
