"""The warm Spark Connect server that `lakehouse dev` keeps, so that runs and commands need not start a JVM."""

import hashlib
import json
import logging
import os
import secrets
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from lakehouse.config import Config, load_config
from lakehouse.iceberg.spark import jars

logger = logging.getLogger(__name__)
RESTART_SECONDS = 2


def address(config: Config) -> str | None:
    """Where the project's server listens, if it is up and was started for these settings."""
    try:
        server = json.loads(_record(config).read_text())
        if server["fingerprint"] != _fingerprint(config) or not psutil.pid_exists(server["pid"]):
            return None
        socket.create_connection(("127.0.0.1", server["port"]), timeout=1).close()
    except (OSError, ValueError):
        return None
    return f"sc://localhost:{server['port']}/;token={server['token']}"


@contextmanager
def kept_warm(config: Config) -> Iterator[None]:
    """Run the server for the length of the block, and start it again whenever it dies."""
    stopping = threading.Event()

    def supervise() -> None:
        command = [sys.executable, "-m", __name__, config.location]
        while not stopping.is_set():
            with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as process:
                while process.poll() is None and not stopping.wait(0.2):
                    pass
            if not stopping.wait(RESTART_SECONDS):
                logger.warning("The warm Spark server stopped. Starting it again.")

    supervisor = threading.Thread(target=supervise, daemon=True)
    supervisor.start()
    try:
        yield
    finally:
        stopping.set()
        supervisor.join()
        _record(config).unlink(missing_ok=True)


def _record(config: Config) -> Path:
    return config.state_folder / "spark-server.json"


def _fingerprint(config: Config) -> str:
    aws = {key: value for key, value in os.environ.items() if key.startswith("AWS_") and config.uses_aws}
    facts = [jars.coordinates(config), config.spark, config.aws.profile, aws]
    return hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()


def _serve(config: Config) -> None:
    from lakehouse.iceberg.spark import jvm

    def leave_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)
        os._exit(0)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    # Other users of this machine can reach loopback too.
    token = os.environ["SPARK_CONNECT_AUTHENTICATE_TOKEN"] = secrets.token_hex(16)
    record = {"token": token, "pid": os.getpid(), "fingerprint": _fingerprint(config)}
    connect = {
        "spark.plugins": "org.apache.spark.sql.connect.SparkConnectPlugin",
        "spark.connect.grpc.binding.address": "127.0.0.1",
        "spark.connect.grpc.binding.port": "0",  # any free one
    }
    jvm.new_session(config, connect).sql("SELECT 1").collect()
    _record(config).touch(mode=0o600)
    _record(config).write_text(json.dumps(record | {"port": jvm.connect_port()}))
    psutil.wait_procs(psutil.Process().children())
    os._exit(1)


if __name__ == "__main__":
    _serve(load_config(sys.argv[1]))
