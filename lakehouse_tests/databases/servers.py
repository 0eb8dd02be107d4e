"""Throw-away database servers on loopback. `initdb`, `postgres`, `pg_isready` and `mysqld` must be on PATH."""

import getpass
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from lakehouse_tests.support.environment import free_port, running, until

POSTGRES_USER, POSTGRES_PASSWORD = "lake", "p@ss/word"


@contextmanager
def postgres_server():
    """Yield its port."""
    port = free_port()
    user = {"user": "nobody"} if os.geteuid() == 0 else {}  # the server refuses to run as root
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(POSTGRES_PASSWORD)
        if user:
            shutil.chown(folder, "nobody")
        create = ["initdb", "-U", POSTGRES_USER, "-A", "scram-sha-256", "--pwfile=password", "-E", "UTF8", "--no-sync"]
        subprocess.run([*create, "data"], check=True, capture_output=True, cwd=folder, **user)
        serve = ["postgres", "-D", "data", "-h", "127.0.0.1", "-p", port, "-k", folder]
        with running([*serve, "--wal_level=logical", "--fsync=off", "--timezone=UTC"], port, cwd=folder, **user):
            until(lambda: subprocess.run(["pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)]).returncode == 0)
            yield port


@contextmanager
def mysql_server():
    """Yield its port. `root` has no password."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        mysqld = ["mysqld", "--no-defaults", f"--user={getpass.getuser()}", f"--datadir={folder}/data"]
        mysqld += ["--innodb-buffer-pool-size=32M", "--innodb-flush-log-at-trx-commit=0", "--sync-binlog=0"]
        subprocess.run([*mysqld, "--initialize-insecure"], check=True, capture_output=True)
        listen = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder}/socket", "--mysqlx=OFF"]
        # The default mode, less its ban on zero dates.
        settings = ["--sql-mode=STRICT_TRANS_TABLES", "--default-time-zone=+00:00"]
        with running([*mysqld, *listen, *settings], port):
            yield port
