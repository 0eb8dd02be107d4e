"""Keep tests on this machine, and wait for things that happen elsewhere."""

import os
import random
import socket
import sys
import tempfile
import time
from contextlib import contextmanager, suppress

import psutil

LAKEHOUSE = [sys.executable, "-m", "lakehouse"]


def isolate():
    for name in list(os.environ):
        if name.startswith("AWS_") or name in ("DAGSTER_HOME", "LAKEHOUSE_CONFIG", "PYTHONDONTWRITEBYTECODE"):
            del os.environ[name]
    os.environ.update(
        AWS_ACCESS_KEY_ID="testing",
        AWS_SECRET_ACCESS_KEY="testing",
        AWS_REGION="us-east-1",
        AWS_DEFAULT_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_ENDPOINT_URL="http://127.0.0.1:1",  # a call that names no test server goes nowhere
        DAGSTER_DISABLE_TELEMETRY="1",
        GRPC_VERBOSITY="NONE",
        PYSPARK_PYTHON=sys.executable,
    )


_ports = iter(random.sample(range(20_000, 30_000), 1000))


def free_port():
    """From below the range that the system hands out, so that nobody else is given it before its server starts."""
    return next(port for port in _ports if not is_listening(port))


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def until(condition, seconds=180):
    deadline = time.time() + seconds
    while not (found := condition()):
        assert time.time() < deadline, "timed out"
        time.sleep(0.1)
    return found


@contextmanager
def running(command, *ports, **options):
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(list(map(str, command)), stdout=log, stderr=log, **options)
        try:
            until(lambda: process.poll() is not None or all(map(is_listening, ports)))
            assert process.poll() is None, (log.seek(0), log.read()[-3000:])
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for member in [*process.children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
            process.wait()
            log.seek(0)
            print(log.read()[-3000:])
