"""Run Engine.java in a child process. Its schema history lies in the database's state store."""

import hashlib
import json
import os
import re
import struct
import subprocess
import tempfile
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.resources import as_file, files
from pathlib import Path
from typing import Any

import pyarrow as pa
from filelock import FileLock

from lakehouse.errors import ConfigError, LakehouseError, SourceUnavailableError
from lakehouse.iceberg.spark import jars
from lakehouse.iceberg.spark.java import find_java
from lakehouse.iceberg.spark.package import writable_cache
from lakehouse.replicate.state.store import HISTORY_SCHEMA, Store
from lakehouse.sources.live.mysql.connections import Address, position_in

SOURCE = files(__package__) / "Engine.java"
STATEMENT, END, ERROR = b"SZE"
JVM_OPTIONS = ["-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-Xmx1g", "-Duser.timezone=UTC", "-Dfile.encoding=UTF-8"]
SETTINGS = {
    "name": "lakehouse",
    "topic.prefix": "lakehouse",
    "snapshot.mode": "no_data",
    "snapshot.locking.mode": "none",
    "skipped.operations": "none",
    "tombstones.on.delete": "false",
    "bigint.unsigned.handling.mode": "precise",
    "converters": "exact",
    "exact.type": "Engine$Exact",
    "event.converting.failure.handling.mode": "fail",
    "errors.max.retries": "0",
    "schema.history.internal": "io.debezium.storage.file.history.FileSchemaHistory",
    "schema.history.internal.store.only.captured.databases.ddl": "true",
    # Only a heartbeat tells that the binlog's end is reached. These have the server send one five times a second.
    "heartbeat.interval.ms": "1",
    "connect.keep.alive": "false",
    "connect.keep.alive.interval.ms": "250",
    "poll.interval.ms": "10",
    "max.queue.size.in.bytes": str(64 * 2**20),
    "record.processing.threads": "1",
}
OF_THE_SCHEMA = re.compile(r"(?i)\s*(CREATE|ALTER|DROP|RENAME)\s+(TABLE|DATABASE|SCHEMA)\b")
LOST_CONNECTION = re.compile(r"Socket|EOF|Connect|Communications")


@dataclass
class Engine:
    """One database's connector."""

    address: Address
    is_mariadb: bool
    name: str
    store: Store
    charsets: Mapping[str, str]
    """Those of the text columns, by `schema.table.column`."""

    def start_history(self) -> int:
        """Store the tables' definitions as they are now, and return the binlog's position."""
        with self._running(None, 0, []) as (messages, history):
            for _ in messages:
                pass
            records = _records_in(history)
        self._remember([(0, record) for record in records], [])
        return _position_of(records[-1])

    def follow(self, file: str, start: int, end: int) -> Generator[bytes]:
        """Yield the changes. `file` is the binlog in which `start` lies."""
        offset, statements = {"file": file, "pos": start & 0xFFFFFFFF}, list[tuple[int, int]]()
        known = self._history()
        # Our own numbers say which records count, so the engine must take each for an earlier one.
        earlier = [json.loads(record) | {"position": offset | {"pos": 0}} for at, _, record in known if at < start]
        with self._running(offset, end, earlier) as (messages, history):
            for message in messages:
                if message[0] == STATEMENT:
                    statements.append(struct.unpack_from(">qq", message, 1))
                else:
                    yield message
            # The engine records any other statement too, whose text may have private values.
            records = _records_in(history)[len(earlier) :]
            records = [one for one in records if one.get("tableChanges") or OF_THE_SCHEMA.match(one.get("ddl", ""))]
        places = ([at for at, recorded in statements if recorded >= _position_of(record)] for record in records)
        self._remember([(found[0], record) for found, record in zip(places, records, strict=True) if found], known)

    def _history(self) -> list[tuple[int, int, str]]:
        """Return each record, with its statement's position and its number among that one's."""
        rows = self.store.rows(self._owner, HISTORY_SCHEMA)
        found = {(at, number): record for at, number, record in zip(*rows.to_pydict().values(), strict=True)}
        return [(*place, record) for place, record in sorted(found.items())]

    def _remember(
        self, records: Sequence[tuple[int, Mapping[str, Any]]], known: Sequence[tuple[int, int, str]]
    ) -> None:
        stored = {at for at, _, _ in known}
        new = [(at, number, json.dumps(record)) for number, (at, record) in enumerate(records) if at not in stored]
        if new:
            self.store.append(self._owner, pa.table(list(map(list, zip(*new, strict=True))), HISTORY_SCHEMA))

    @property
    def _owner(self) -> str:
        attachment = self.store.state.attachment
        assert attachment
        return f"schema_history.{attachment.id}"

    @contextmanager
    def _running(
        self, offset: Mapping[str, Any] | None, end: int, records: Sequence[Mapping[str, Any]]
    ) -> Iterator[tuple[Iterator[bytes], Path]]:
        command = [find_java(), *JVM_OPTIONS, "-cp", os.pathsep.join(map(str, _class_path())), "Engine"]
        with tempfile.TemporaryDirectory() as folder:
            history = Path(folder, "history")
            if records:
                history.write_text("".join(f"{json.dumps(record)}\n" for record in records))
            settings = SETTINGS | self._connection(folder) | {"lakehouse.end": str(end)}
            settings |= {
                "schema.history.internal.file.filename": str(history),
                "offset.storage.file.filename": f"{folder}/offsets",
            }
            settings |= (
                {"lakehouse.offset": json.dumps(offset), "lakehouse.start": str(_position_in(offset))} if offset else {}
            )
            texts = [text.encode() for pair in settings.items() for text in pair]
            with subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
            ) as child:
                assert child.stdin
                child.stdin.write(len(settings).to_bytes(4) + b"".join(len(text).to_bytes(4) + text for text in texts))
                child.stdin.flush()
                yield self._messages(child.stdout), history

    def _messages(self, stream: Any) -> Iterator[bytes]:
        while (size := int.from_bytes(stream.read(4))) and len(message := stream.read(size)) == size:
            if message[0] == END:
                return
            if message[0] == ERROR:
                cause, name = message[1:].decode().splitlines()[0][:300], self.store.database.name
                if LOST_CONNECTION.search(cause.partition(":")[0]):
                    raise SourceUnavailableError(f"Cannot read the binlog of {self.address.shown}: {cause}")
                raise LakehouseError(
                    f"Debezium cannot read the binlog of {self.address.shown}: {cause}. See `lakehouse doctor`. To go "
                    f"on past that, run `lakehouse detach {name}` and then `lakehouse resync {name}`."
                )
            yield message
        raise SourceUnavailableError(f"The reader of the binlog of {self.address.shown} has died. Sync again.")

    def _connection(self, folder: str) -> dict[str, str]:
        given, kind = self.address.parameters, "mariadb.MariaDb" if self.is_mariadb else "mysql.MySql"
        tls = {key.removeprefix("ssl_"): value for key, value in given.items() if key.startswith("ssl_")} | given.get(
            "ssl", {}
        )
        if tls.get("cert") or given.get("unix_socket"):
            raise ConfigError(
                "The binlog cannot be read over a socket, or with a client certificate. Use a host and password."
            )
        settings = {
            "connector.class": f"io.debezium.connector.{kind}Connector",
            "database.hostname": given.get("host", "localhost"),
            "database.port": str(given.get("port", 3306)),
            "database.user": given.get("user", ""),
            "database.password": given.get("password", ""),
            "database.server.id": str(2**20 + zlib.crc32(self.name.encode()) // 4),
            "database.include.list": re.escape(given["database"]),
            "driver.connectionTimeZone": "UTC",
            "gtid.ignore.on.recovery": str(not self.is_mariadb).lower(),  # or MySQL starts at its oldest binlog
            **{f"exact.charset.{column}": charset for column, charset in self.charsets.items()},
        }
        if authorities := tls.get("ca"):
            modes = ("verify-ca", "verify-full") if self.is_mariadb else ("verify_ca", "verify_identity")
            settings["database.ssl.mode"] = modes[bool(tls.get("check_hostname", True))]
            settings["lakehouse.certificates"] = authorities
            settings |= {"database.ssl.truststore": f"{folder}/trusted", "database.ssl.truststore.password": "public"}
        return settings


def _records_in(history: Path) -> list[dict[str, Any]]:
    """The engine may have been stopped in the middle of a line."""
    return list(map(json.loads, history.read_bytes().split(b"\n")[:-1]))


def _position_of(record: Mapping[str, Any]) -> int:
    return _position_in(record["position"])


def _position_in(offset: Mapping[str, Any]) -> int:
    return position_in(offset["file"], offset["pos"])


def _class_path() -> list[Path]:
    """Return Debezium's jars and our class. Eclipse's compiler makes that, once, since a bare runtime has none."""
    libraries = jars.resolve(list(jars.DEBEZIUM))
    folder = writable_cache() / "engines" / hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:16]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.parent / ".lock"), as_file(SOURCE) as source:
        if not folder.exists():
            (compiler,), draft = jars.resolve([jars.JAVA_COMPILER]), tempfile.mkdtemp(dir=folder.parent)
            options = ["-17", "-nowarn", "-proc:none", "-cp", os.pathsep.join(map(str, libraries)), "-d", draft]
            compiled = subprocess.run([find_java(), "-jar", compiler, *options, source], capture_output=True, text=True)
            if compiled.returncode:
                raise LakehouseError(f"Cannot compile {SOURCE.name}: {compiled.stderr[:500]}")
            os.rename(draft, folder)
    return [folder, *libraries]
