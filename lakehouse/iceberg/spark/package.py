"""Send this package to Spark's executors, whose tasks run our readers."""

from __future__ import annotations

import hashlib
import os
import tempfile
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING

from lakehouse.iceberg import sql

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

PACKAGE = Path(__file__).parents[2]
SHIPPED = "spark.lakehouse.shipped"


def ship(spark: SparkSession) -> None:
    """Make the package importable in the session's tasks. Once for each session is enough."""
    if spark.conf.get(SHIPPED, None):
        return
    if sql.is_remote(spark):
        spark.addArtifacts(str(_archive()), pyfile=True)
    elif not str(spark.sparkContext.master).startswith("local"):
        spark.sparkContext.addPyFile(str(_archive()))
    spark.conf.set(SHIPPED, "true")


def _archive() -> Path:
    """Return a zip of the sources. It is named after their content, so that no executor mixes two versions."""
    sources = {file.relative_to(PACKAGE.parent).as_posix(): file.read_bytes() for file in sorted(PACKAGE.rglob("*.py"))}
    version = hashlib.sha256(repr(sources).encode()).hexdigest()[:16]
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lakehouse")
    archive = folder / f"lakehouse-{version}.zip"
    if not archive.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            with zipfile.ZipFile(Path(scratch, archive.name), "w") as draft:
                for name, content in sources.items():
                    draft.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
            Path(scratch, archive.name).replace(archive)
    return archive
