"""Resolve jars by Maven coordinates, once, into the user's cache."""

import hashlib
import logging
import os
import subprocess
import tempfile
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path
from xml.sax.saxutils import quoteattr

from filelock import FileLock

from lakehouse.config import Config
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.spark.java import find_java
from lakehouse.iceberg.spark.package import writable_cache

logger = logging.getLogger(__name__)

ICEBERG = "org.apache.iceberg:iceberg-spark-runtime-4.1_2.13:1.12.0"
# Without its native library, Hadoop forks `chmod` for every local file it writes. This file system does not.
LOCAL_FILES = "com.globalmentor:hadoop-bare-naked-local-fs:0.1.0"
DRIVERS = {"sqlite": "org.xerial:sqlite-jdbc:3.53.4.0", "jdbc": "org.postgresql:postgresql:42.7.15"}
AWS = ["org.apache.iceberg:iceberg-aws-bundle:1.12.0"]
KAFKA = [
    "org.apache.spark:spark-sql-kafka-0-10_2.13:4.1.4",
    "org.apache.spark:spark-token-provider-kafka-0-10_2.13:4.1.4",
    "org.apache.kafka:kafka-clients:3.9.1",
    "org.apache.commons:commons-pool2:2.12.1",
]
JAVA_COMPILER = "org.eclipse.jdt:ecj:3.38.0"
# The engine that reads a binlog. MySQL's driver is under the GPL, so it is fetched like the others, and never bundled.
DEBEZIUM = {line[65:]: line[:64] for line in files(__package__).joinpath("debezium.sha256").read_text().splitlines()}
SHA256 = {
    **DEBEZIUM,
    JAVA_COMPILER: "97c566b120009c203a2fc8b291f4a9adbc171cf1ccb70f06f6b4e1828c00ce8e",
    ICEBERG: "3123c3798af642dd537230923548e013ef41cc28b6626e5225808cf5670a0f82",
    LOCAL_FILES: "e0cc30fb0531eb0b59468dc0abf5b257533d2365b5e9f45e795edd707aa78c62",
    DRIVERS["sqlite"]: "bcb1f51e36f940867e83342f9efbf5968ac44a6bef4d397bb4af7b17b45cd2fb",
    DRIVERS["jdbc"]: "9776fca62dfc84f312d5c1aff9791f6f3cf56d518a8eca4a3a8dca7a95ef8881",
    AWS[0]: "dd7e49ffa4ac9b215bed846581991259e3aec9bb2fa08d6cec029c46cd66d957",
    KAFKA[0]: "94f9514f64b319aa31c3b2061bf2fb75700f82e14845fda71337a13696855710",
    KAFKA[1]: "b641257bf720279865206a9cd8d69691c8004bc18e653829c6e1aa1d748c6716",
    KAFKA[2]: "7568b998572d256f0b7bc0afdc1b7a2588b8b08415c62ce314c864a6851ae9d9",
    KAFKA[3]: "5273c8bc8c0dca2211175c0d27efbd7228efae99689aac001a8e1ef8e872e9ef",
}


def coordinates(config: Config) -> list[str]:
    driver = [DRIVERS[config.catalog.type]] if config.catalog.type in DRIVERS else []
    return [ICEBERG, LOCAL_FILES, *driver, *(AWS if config.uses_aws or config.catalog.type == "rest" else [])]


def resolve(wanted: list[str]) -> list[Path]:
    """Return the jar of each coordinate, having downloaded any that is missing."""
    folder = Path(os.environ.get("LAKEHOUSE_JARS") or writable_cache() / "jars").absolute()
    jars = {coordinate: folder / ("-".join(coordinate.split(":")[1:]) + ".jar") for coordinate in wanted}
    for coordinate, jar in jars.items():
        if not jar.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with FileLock(folder / ".lock"):
                if not jar.exists():
                    _download(coordinate, jar)
    return list(jars.values())


def is_pinned_one(coordinate: str, jar: Path) -> bool:
    return hashlib.sha256(jar.read_bytes()).hexdigest() == SHA256[coordinate]


def _download(coordinate: str, jar: Path) -> None:
    """Fetch with the Ivy that PySpark ships, and keep the jar only if it is the one that we pinned."""
    logger.info("Downloading %s (once)", coordinate)
    pyspark = find_spec("pyspark")
    assert pyspark and pyspark.origin
    homes = Path(pyspark.origin).parent, Path(os.environ.get("SPARK_HOME", ""))  # a cluster's PySpark has no jars
    ivy = next(found for home in homes for found in home.glob("jars/ivy-*.jar"))
    mirror = os.environ.get("LAKEHOUSE_MAVEN_MIRROR")
    root = f"root={quoteattr(mirror)}" if mirror else ""
    with tempfile.TemporaryDirectory(dir=jar.parent) as scratch:
        Path(scratch, "settings.xml").write_text(
            '<ivysettings><settings defaultResolver="maven"/><resolvers>'
            f'<ibiblio name="maven" m2compatible="true" usepoms="false" {root}/></resolvers></ivysettings>'
        )
        options = ["-settings", "settings.xml", "-cache", "cache", "-notransitive", "-retrieve", "[artifact].[ext]"]
        command = [
            find_java(),
            "-XX:TieredStopAtLevel=1",
            "-jar",
            str(ivy),
            *options,
            "-dependency",
            *coordinate.split(":"),
        ]
        subprocess.run(command, cwd=scratch, capture_output=True)
        fetched = Path(scratch, coordinate.split(":")[1] + ".jar")
        if not fetched.exists():
            raise LakehouseError(
                f"Cannot download {coordinate} from {'your Maven mirror' if mirror else 'Maven Central'}. "
                f"Set LAKEHOUSE_MAVEN_MIRROR to a repository you can reach, or put {jar.name} in {jar.parent}."
            )
        if not is_pinned_one(coordinate, fetched):
            raise LakehouseError(
                f"The download of {coordinate} does not have its pinned checksum, and was not kept. "
                "Check LAKEHOUSE_MAVEN_MIRROR and any proxy."
            )
        fetched.replace(jar)
