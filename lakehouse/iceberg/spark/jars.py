"""Resolve jars by Maven coordinates, once, into the user's cache."""

import logging
import os
import subprocess
import tempfile
from importlib.util import find_spec
from pathlib import Path
from xml.sax.saxutils import quoteattr

from filelock import FileLock

from lakehouse.config import Config
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.spark.java import find_java

logger = logging.getLogger(__name__)

ICEBERG = "org.apache.iceberg:iceberg-spark-runtime-4.1_2.13:1.12.0"
# Without its native library, Hadoop forks `chmod` for every local file it writes. This file system does not.
LOCAL_FILES = "com.globalmentor:hadoop-bare-naked-local-fs:0.1.0"
DRIVERS = {"sqlite": "org.xerial:sqlite-jdbc:3.53.4.0", "jdbc": "org.postgresql:postgresql:42.7.15"}
AWS = [
    "org.apache.iceberg:iceberg-aws-bundle:1.12.0",
    "org.apache.hadoop:hadoop-aws:3.4.2",  # the Hadoop inside PySpark
    # What hadoop-aws needs beyond Iceberg's bundle, at that bundle's SDK version. The full SDK collides with it.
    "software.amazon.awssdk:s3-transfer-manager:2.54.17",
    "software.amazon.awssdk:apache-client:2.54.17",
]


def coordinates(config: Config) -> list[str]:
    driver = [DRIVERS[config.catalog.type]] if config.catalog.type in DRIVERS else []
    return [ICEBERG, LOCAL_FILES, *driver, *(AWS if config.uses_aws else [])]


def resolve(wanted: list[str]) -> list[Path]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lakehouse", "jars")
    folder = Path(os.environ.get("LAKEHOUSE_JARS") or cache).absolute()
    jars = {coordinate: folder / ("-".join(coordinate.split(":")[1:]) + ".jar") for coordinate in wanted}
    for coordinate, jar in jars.items():
        if not jar.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / ".lock"):
                if not jar.exists():
                    _download(coordinate, jar)
    return list(jars.values())


def _download(coordinate: str, jar: Path) -> None:
    """Fetch with the Ivy that PySpark ships, which verifies checksums."""
    logger.info("Downloading %s (once)", coordinate)
    pyspark = find_spec("pyspark")
    assert pyspark and pyspark.origin
    ivy = next(Path(pyspark.origin).with_name("jars").glob("ivy-*.jar"))
    mirror = os.environ.get("LAKEHOUSE_MAVEN_MIRROR")
    root = f"root={quoteattr(mirror)}" if mirror else ""
    with tempfile.TemporaryDirectory(dir=jar.parent) as scratch:
        Path(scratch, "settings.xml").write_text(
            '<ivysettings><settings defaultResolver="maven"/><resolvers>'
            f'<ibiblio name="maven" m2compatible="true" usepoms="false" {root}/></resolvers></ivysettings>'
        )
        options = ["-settings", "settings.xml", "-cache", "cache", "-notransitive", "-retrieve", "[artifact].[ext]"]
        command = [find_java(), "-jar", str(ivy), *options, "-dependency", *coordinate.split(":")]
        subprocess.run(command, cwd=scratch, capture_output=True)
        fetched = Path(scratch, coordinate.split(":")[1] + ".jar")
        if not fetched.exists():
            raise LakehouseError(
                f"Cannot download {coordinate} from {'your Maven mirror' if mirror else 'Maven Central'}. "
                f"Set LAKEHOUSE_MAVEN_MIRROR to a repository you can reach, or put {jar.name} in {jar.parent}."
            )
        fetched.replace(jar)
