"""S3, catalogs, Kafka and Trino on loopback. All but S3 are fetched once, with `mvn` or `micromamba`."""

import os
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pyspark
import requests
from filelock import FileLock

from lakehouse_tests.databases.servers import POSTGRES_PASSWORD, POSTGRES_USER
from lakehouse_tests.support.environment import free_port, running, until

HERE = Path(__file__).parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "lakehouse", "test-servers")
MAVEN = ["mvn", "--quiet", "--batch-mode", "--settings", HERE.parent / "databases/engine/settings.xml"]
JAVA = ["java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xmx1g"]
SPARK_JARS = Path(pyspark.__file__).with_name("jars")
NESSIE, TRINO = "0.99.0", "434"


def _fetched(path, command):
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / ".lock"):
        if not path.exists():
            subprocess.run(command, check=True, cwd=CACHE)
    return path


def _from_conda(package, path):
    prefix = CACHE / package.replace("=", "-")
    create = ["micromamba", "create", "--quiet", "--yes", "--prefix", prefix, "-c", "conda-forge", package]
    return _fetched(prefix / path, create)


def _write_properties(file, properties):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
    return file


def _classpath(project, folder):
    goal = ["dependency:build-classpath", f"-Dmdep.outputFile={folder}/classpath"]
    subprocess.run([*MAVEN, "--file", HERE / project, *goal], check=True)
    return (folder / "classpath").read_text()


@contextmanager
def seaweed_server(folder):
    """Yield SeaweedFS's ports, by service."""
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    options = [
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        "-s3",
        "-s3.port.iceberg=0",
        "-master.telemetry=false",
        "-volume.max=200",
        "-volume.minFreeSpace=100MiB",  # by default it refuses writes once under 1% of the disk is free
    ]
    options += ["-master.volumeSizeLimitMB=64", f"-dir={folder}"]
    with running(["weed", "server", *options, *(f"-{name}={port}" for name, port in ports.items())], ports["s3.port"]):
        yield ports


@contextmanager
def rest_catalog(folder, account=None):
    """Yield the address of Iceberg's own REST catalog, with its warehouse in the account's bucket, or in the folder."""
    jars, port = [_classpath("rest_catalog", folder)], free_port()
    warehouse = [account.warehouse["warehouse"], account.url] if account else [folder / "warehouse"]
    if not account:  # Iceberg writes local files through Hadoop
        jars += map(str, SPARK_JARS.glob("hadoop-client-*"))
    java = [*JAVA, "-cp", os.pathsep.join(jars), HERE / "rest_catalog/Server.java"]
    with running([*java, port, folder / "catalog.db", *warehouse], port):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def hive_metastore(folder):
    """Yield its URI. The server and its Derby are among PySpark's own jars."""
    port = free_port()
    settings = {
        "javax.jdo.option.ConnectionURL": "jdbc:derby:memory:metastore;create=true",
        "hive.metastore.warehouse.dir": folder / "default",
        "hive.metastore.schema.verification": "false",
        "datanucleus.schema.autoCreateAll": "true",
        "datanucleus.connectionPoolingType": "DBCP",
    }
    options = [f"-D{key}={value}" for key, value in settings.items()]
    with running([*JAVA, *options, "-cp", f"{SPARK_JARS}/*", HERE / "hive/Metastore.java", port], port, cwd=folder):
        yield f"thrift://127.0.0.1:{port}"


@contextmanager
def nessie_server(folder, s3_url):
    """Yield its address. Its Iceberg REST endpoint keeps a warehouse in the bucket `nessie`."""
    artifact = f"-Dartifact=org.projectnessie.nessie:nessie-quarkus:{NESSIE}:jar:runner"
    fetch = [*MAVEN, "dependency:copy", artifact, f"-DoutputDirectory={CACHE}"]
    jar, port = _fetched(CACHE / f"nessie-quarkus-{NESSIE}-runner.jar", fetch), free_port()
    s3 = "nessie.catalog.service.s3.default-options"
    settings = {
        "quarkus.http.host": "127.0.0.1",
        "quarkus.http.port": port,
        "quarkus.management.host": "127.0.0.1",
        "quarkus.management.port": free_port(),
        "quarkus.otel.sdk.disabled": "true",
        "quarkus.http.access-log.enabled": "false",
        "nessie.catalog.default-warehouse": "lake",
        "nessie.catalog.warehouses.lake.location": "s3://nessie/lake",
        f"{s3}.endpoint": s3_url,
        f"{s3}.region": "us-east-1",
        f"{s3}.path-style-access": "true",
        f"{s3}.auth-type": "APPLICATION_GLOBAL",
    }
    java = [_from_conda("openjdk=21", "bin/java"), *JAVA[1:]]
    with running([*java, *(f"-D{key}={value}" for key, value in settings.items()), "-jar", jar], port, cwd=folder):
        yield f"http://127.0.0.1:{port}"


@contextmanager
def kafka_broker(folder, partitions):
    """Yield its address. A topic is made when it is first written to."""
    java, port, controller = [*JAVA, "-cp", _classpath("kafka", folder)], free_port(), free_port()
    settings = {
        "process.roles": "broker,controller",
        "node.id": 1,
        "controller.quorum.voters": f"1@127.0.0.1:{controller}",
        "controller.listener.names": "CONTROLLER",
        "listeners": f"PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller}",
        "log.dirs": folder / "data",
        "num.partitions": partitions,
        "offsets.topic.replication.factor": 1,
    }
    file = _write_properties(folder / "server.properties", settings)
    subprocess.run([*java, "kafka.tools.StorageTool", "format", "-t", "A" * 21 + "g", "-c", file], check=True)
    with running([*java, "kafka.Kafka", file], port):
        yield f"127.0.0.1:{port}"


@contextmanager
def trino_server(folder, catalog_uri):
    """Yield its port. Its catalog `lake` is the JDBC catalog of that name on a PostgreSQL of ours."""
    home, port = _from_conda(f"trino-server={TRINO}", "opt/trino-server"), free_port()
    (folder / "plugin").mkdir()
    (folder / "plugin/iceberg").symlink_to(home / "plugin/iceberg")
    server = {
        "node.environment": "test",
        "node.bind-ip": "127.0.0.1",
        "node.internal-address": "127.0.0.1",
        "http-server.http.port": port,
        "http-server.log.enabled": "false",
        "discovery.uri": f"http://127.0.0.1:{port}",
    }
    jdbc = {
        "catalog-name": "lake",
        "driver-class": "org.postgresql.Driver",
        "connection-url": catalog_uri,
        "connection-user": POSTGRES_USER,
        "connection-password": POSTGRES_PASSWORD,
        "default-warehouse-dir": folder,
    }
    catalog = {"connector.name": "iceberg", "iceberg.catalog.type": "jdbc"}
    catalog |= {f"iceberg.jdbc-catalog.{key}": value for key, value in jdbc.items()}
    _write_properties(folder / "etc/catalog/lake.properties", catalog)
    options = [f"-Dconfig={_write_properties(folder / 'etc/config.properties', server)}", "-Xmx2g"]
    options.append("-Djdk.attach.allowAttachSelf=true")

    def has_started():
        assert process.poll() is None
        with suppress(requests.RequestException):
            return not requests.get(f"http://127.0.0.1:{port}/v1/info", timeout=10).json()["starting"]

    command = [*JAVA, *options, "-cp", f"{home}/lib/*", "io.trino.server.TrinoServer"]
    with running(command, port, cwd=folder) as process:
        until(has_started)
        yield port
