"""Throw-away database servers on loopback. `initdb`, `postgres`, `mysqld` or `mariadbd` must be on PATH."""

import getpass
import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

from lakehouse_tests.support.environment import free_port, is_alive, running, until

POSTGRES_USER, POSTGRES_PASSWORD = "lake", "p@ss/word"
MYSQL_SETTINGS = ["--sql-mode=STRICT_TRANS_TABLES", "--default-time-zone=+00:00"]  # which allows zero dates


class Port(int):
    """A server's, with a `restart` that kills it and starts it again on the same data."""


@contextmanager
def _serving(command, number, is_ready=("true",), **options):
    with ExitStack() as server:

        def restart():
            if port.process:
                port.process.suspend()  # or it would start new children as the old ones die
                children = port.process.children()
                server.close()
                until(lambda: not any(map(is_alive, children)))
            port.process = server.enter_context(running(command, number, **options))
            until(lambda: subprocess.run(is_ready).returncode == 0)

        port = Port(number)
        port.process, port.restart = None, restart
        restart()
        yield port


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
        serve += ["--wal_level=logical", "--fsync=off", "--timezone=UTC"]
        with _serving(
            serve, port, ["pg_isready", "-q", "-h", "127.0.0.1", "-p", str(port)], cwd=folder, **user
        ) as port:
            yield port


@contextmanager
def mariadb_server():
    """Yield its port. `root` has no password."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        options = ["--no-defaults", f"--user={getpass.getuser()}", f"--datadir={folder}/data"]
        options += ["--innodb-buffer-pool-size=32M", "--innodb-log-file-size=8M"]
        install = ["mariadb-install-db", *options, "--auth-root-authentication-method=normal", "--skip-test-db"]
        subprocess.run(install, check=True, capture_output=True)
        listen = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder}/socket"]
        settings = ["--log-bin=binlog", "--binlog-format=ROW", "--character-set-server=utf8mb4", *MYSQL_SETTINGS]
        with _serving(["mariadbd", *options, *listen, *settings], port) as port:
            yield port


@contextmanager
def mysql_server():
    """Yield its port. `root` has no password."""
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        mysqld = ["mysqld", "--no-defaults", f"--user={getpass.getuser()}", f"--datadir={folder}/data"]
        mysqld += ["--innodb-buffer-pool-size=32M", "--innodb-flush-log-at-trx-commit=2", "--sync-binlog=0"]
        subprocess.run([*mysqld, "--initialize-insecure"], check=True, capture_output=True)
        listen = ["--bind-address=127.0.0.1", f"--port={port}", f"--socket={folder}/socket", "--mysqlx=OFF"]
        with _serving([*mysqld, *listen, *MYSQL_SETTINGS], port) as port:
            yield port
