"""The warehouse as the pipeline sees it: Spark sessions that start on first use, and metadata that needs none."""

from __future__ import annotations

import copy
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import TYPE_CHECKING, Self, TypeVar

import tenacity
from pyiceberg.exceptions import CommitFailedException
from pyiceberg.table import Table as IcebergTable
from pyiceberg.table.update import AddSnapshotUpdate, SetPropertiesUpdate, TableUpdate

from lakehouse.config import Config
from lakehouse.errors import ConflictError, LakehouseError, OutdatedError
from lakehouse.iceberg import sql
from lakehouse.iceberg.catalogs import commits, ownership
from lakehouse.iceberg.catalogs.features import features_of
from lakehouse.iceberg.catalogs.metadata import Metadata
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.iceberg.spark import connect, failures
from lakehouse.iceberg.spark.session import open_session
from lakehouse.iceberg.spark.settings import tuning
from lakehouse.model import FORMAT, Commit, Role, TableState

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

SNAPSHOT_PROPERTY = "spark.sql.iceberg.snapshot-property."
QUICK_SECONDS = 0.2
READ_IN_ANY_FORMAT = ("table", "history", "report", "cuts")  # what users query
MAX_STEP_BACK_MS = 60_000
"""Java cannot even read metadata whose times step back by more."""
T = TypeVar("T")
R = TypeVar("R")


class Lake:
    """Any number of threads may share one. The end of a `with` block releases its sessions."""

    def __init__(self, config: Config, spark: SparkSession | None = None) -> None:
        """`spark` says where to run. It is left as it is: the work is done in sessions of our own beside it."""
        self.config = config
        self.metadata = Metadata(config)
        self.can = features_of(config)
        self.namespaces_in_use: set[str] = set()
        """Those that were seen to have tables, so that making many more need not list them each time."""
        self._parent = spark
        self._opens_older_formats = False
        self._found_current: set[str] = set()
        self._start_afresh()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def release(self) -> None:
        """Release the sessions on a Spark Connect server, with their materialized rows. Later work opens new ones.

        Those in a JVM of this process need no release: they end with this object.
        """
        if remote := [session for session in self._sessions if sql.is_remote(session)]:
            self._pool.shutdown(wait=False, cancel_futures=True)
            self._start_afresh()
            for session in remote:
                connect.release(session)

    def _start_afresh(self) -> None:
        self._sessions: list[SparkSession] = []
        self._local = threading.local()
        self._pool = ThreadPoolExecutor(self.config.threads, thread_name_prefix="lakehouse")

    def another(self) -> Lake:
        """Return the same warehouse on the same Spark, with sessions of its own, for work that may outlast ours."""
        return Lake(self.config, self._parent)

    def opening_older_formats(self) -> Lake:
        """Return the same warehouse and sessions, for the upgrade, and for what reads no ledger and no logged row."""
        lake = copy.copy(self)
        lake._opens_older_formats = True
        return lake

    @property
    def spark(self) -> SparkSession:
        """This thread's session. Spark takes a commit's properties from the session, so none is ever shared."""
        self.forget()  # the caller may write to any table
        return self._session

    @property
    def _session(self) -> SparkSession:
        if not hasattr(self._local, "spark"):
            self.adopt(open_session(self.config, self._parent))
        session: SparkSession = self._local.spark
        return session

    def session_for_users(self) -> SparkSession:
        """Return a new session, untuned. Its SQL may write to any table, so a copied catalog is refused as a whole."""
        files = self.metadata.locations("") if self.config.catalog.type == "sqlite" else None
        own = {name: file for name, file in (files or {}).items() if ownership.is_own_name(self.config, name)}
        for name in {file.rsplit("/", 3)[0]: name for name, file in own.items()}.values():  # one of each folder
            self.opening_older_formats().find(name)
        return open_session(self.config, is_tuned=False)

    def adopt(self, session: SparkSession) -> None:
        """Let this thread work in a session that nobody else uses, such as a micro-batch's."""
        self._local.spark = session
        self._sessions.append(session)

    @contextmanager
    def remembering(self, tables: dict[str, StoredTable | None]) -> Iterator[None]:
        """Let this thread load each table once into `tables`, and again only after a write or a conflict.

        What it plans may then be out of date, as it may always be. Every commit is checked against its plan.
        """
        self._local.tables = tables
        try:
            yield
        finally:
            self._local.tables = None

    def in_threads(self, work: Callable[[T], R], items: Sequence[T]) -> list[R]:
        """Return the result of `work` for each item. The threads last, and so do their Spark sessions."""
        if len(items) <= 1:
            return list(map(work, items))
        # Quick work on a local disk waits for nothing, and threads would only fight over the interpreter.
        started, is_quick = [], self.config.catalog.type == "sqlite" and not self.config.uses_aws
        try:
            for item in items:
                started.append(self._pool.submit(work, item))
                is_quick = is_quick and not wait(started[-1:], QUICK_SECONDS).not_done
                if is_quick and started[-1].exception():
                    break
            return [one.result() for one in started]
        finally:  # after Ctrl-C, or a failure, nothing more is begun
            for one in started:
                one.cancel()

    def forget(self, table: str | None = None) -> None:
        """Have this table, or every table, loaded again when it is next asked for."""
        if remembered := getattr(self._local, "tables", None):
            for name in [table] if table else list(remembered):
                remembered.pop(name, None)

    def reloaded(self, table: str) -> StoredTable:
        """Return the table as the catalog has it now."""
        remembered = getattr(self._local, "tables", None) or {}
        self._remember(table, stored := self._stored(table, remembered.get(table)))
        return stored or self.table(table)

    def id(self, table: str, *suffix: str) -> str:
        """Return the table's full name for SQL. A suffix names a branch or a metadata table."""
        return ".".join(map(sql.name, (self.config.catalog.name, *self.config.locate(table), *suffix)))

    def namespace_id(self, namespace: str) -> str:
        return f"{sql.name(self.config.catalog.name)}.{sql.name(namespace)}"

    def has_namespace(self, namespace: str) -> bool:
        known = self.metadata.has_namespace(namespace)
        return self.spark.catalog.databaseExists(self.namespace_id(namespace)) if known is None else known

    def find(self, table: str, role: Role | None = None) -> StoredTable | None:
        """Return the table if it exists. With a `role`, a namesake that is something else does not count."""
        remembered = getattr(self._local, "tables", None)
        if remembered and table in remembered:
            stored = remembered[table]
        else:
            self._remember(table, stored := self._stored(table))
        if stored and role and stored.is_outdated and not stored.role:  # what it is, is not known until the upgrade
            raise _outdated(stored)
        return stored if stored and role in (None, stored.role) else None

    def table(self, table: str, role: Role | None = None) -> StoredTable:
        if stored := self.find(table, role):
            return stored
        raise LakehouseError(f"{table} does not exist yet. Run `lakehouse sync` first.")

    def tables_in(self, prefix: str) -> list[str]:
        """Return the full names of the tables in each namespace that starts with `prefix`."""
        if self.metadata.is_readable:
            return self.metadata.tables_in(prefix)
        catalog = sql.name(self.config.catalog.name)
        namespaces = [row[0] for row in self.spark.sql(f"SHOW NAMESPACES IN {catalog}").collect()]
        return [
            f"{namespace}.{row.tableName}"
            for namespace in namespaces
            if namespace.startswith(prefix)
            for row in self.spark.sql(f"SHOW TABLES IN {catalog}.{sql.name(namespace)}").collect()
        ]

    def read(self, table: str, snapshot_id: int | None = None) -> DataFrame:
        version = f" VERSION AS OF {snapshot_id}" if snapshot_id else ""
        return self._session.sql(f"SELECT * FROM {self.id(table)}{version}")

    def call(self, procedure: str, table: str, **arguments: object) -> DataFrame:
        """Call one of Iceberg's procedures. The arguments are SQL."""
        listed = "".join(f", {name} => {value}" for name, value in arguments.items())
        system = f"{sql.name(self.config.catalog.name)}.system"
        return self.spark.sql(f"CALL {system}.{procedure}(table => {sql.text(self.id(table))}{listed})")

    def set_properties(
        self, table: str, properties: Mapping[str, str], expected: Mapping[str, str | None] | None = None
    ) -> None:
        """Set the properties. Raises ConflictError unless the table has those that are `expected`.

        Spark's statement takes no condition, so where only Spark can commit, that is checked just before it.
        """

        def plan(now: StoredTable) -> list[TableUpdate]:
            for key, value in (expected or {}).items():
                if now.properties.get(key) != value:
                    raise ConflictError(f"another run has just changed `{key}` of {table}")
            return [SetPropertiesUpdate(updates=dict(properties))]

        if self.metadata.writer:
            self.update(table, plan, (getattr(self._local, "tables", None) or {}).get(table))
            return
        spark = self.spark  # first, since it may take long to start
        if expected:
            plan(self.reloaded(table))
        spark.sql(f"ALTER TABLE {self.id(table)} SET TBLPROPERTIES ({sql.properties(properties)})")
        self.forget(table)

    def update(
        self, table: str, plan: Callable[[StoredTable], Sequence[TableUpdate]], base: StoredTable | None = None
    ) -> StoredTable:
        """Commit what `plan` returns for the table as it is now, without Spark, and return the table after that.

        If another commit comes first, `plan` is asked again. Raises ConflictError if `base` has been dropped.
        """
        policy = self.config.retry.commit

        def attempt() -> StoredTable:
            now = self.reloaded(table)
            if base and now.uuid != base.uuid:
                raise ConflictError(f"{table} was dropped and made again")
            return self._send(now, updates) if (updates := plan(now)) else now

        try:
            return tenacity.Retrying(
                retry=tenacity.retry_if_exception_type(CommitFailedException),
                stop=tenacity.stop_after_attempt(policy.retries + 1),
                wait=tenacity.wait_random_exponential(policy.min_wait_ms / 1000, policy.max_wait_ms / 1000),
                reraise=True,
            )(attempt)
        except CommitFailedException as error:
            raise ConflictError(str(error)) from error

    def _send(self, base: StoredTable, updates: Sequence[TableUpdate]) -> StoredTable:
        name, directory = base.name, self.metadata.writer
        assert directory
        metadata = base.iceberg.metadata
        latest_ms = max([metadata.last_updated_ms, *(entry.timestamp_ms for entry in metadata.snapshot_log[-1:])])
        added = [update.snapshot.timestamp_ms for update in updates if isinstance(update, AddSnapshotUpdate)]
        if min([time.time() * 1000, *added]) < latest_ms - MAX_STEP_BACK_MS:
            raise LakehouseError(f"{name}: {failures.CLOCK_BEHIND}")
        self.forget(name)
        after = StoredTable(name, commits.commit(directory, *self.config.locate(name), base.iceberg, updates))
        if base.role == "raw_log" and ownership.can_fall_behind(self.config):
            ownership.note_commit(self.config, after.iceberg.metadata_location)
        if (remembered := getattr(self._local, "tables", None)) is not None and not after.is_outdated:
            remembered[name] = after
        return after

    def commit(self, table: str, commit: Commit, write: Callable[[], object]) -> Snapshot:
        """Run a write of Spark's that makes one snapshot, with `commit` in its summary, and return that snapshot."""

        def write_with(summary: dict[str, str]) -> None:
            with self.settings({SNAPSHOT_PROPERTY + key: value for key, value in summary.items()}):
                write()

        return self.commit_with(table, commit, write_with)

    def commit_with(
        self, table: str, commit: Commit, write: Callable[[dict[str, str]], StoredTable | None]
    ) -> Snapshot:
        """Run a write that makes one snapshot with the summary that it is given, and return that snapshot.

        The write returns the table as it left it, if it knows that.
        """
        token = uuid.uuid4().hex
        failure = written = None
        try:
            written = write(commit.written() | Commit(commit=token).written())
        except Exception as error:
            is_conflict = isinstance(error, ConflictError) or failures.is_conflict(error)
            if not (is_conflict or failures.outcome_is_unknown(error)):
                raise
            failure = error  # a commit can land and still report failure, so look before repeating it
        for snapshot in reversed((written or self.reloaded(table)).snapshots.values()):
            if snapshot.commit.commit == token:
                return snapshot
        raise ConflictError(failures.brief(failure) if failure else "the new snapshot expired at once") from failure

    @contextmanager
    def settings(self, values: Mapping[str, str]) -> Iterator[None]:
        """Give this thread's session these settings for the length of the block, but for any that the user has set."""
        values = {key: value for key, value in values.items() if key not in self.config.spark}
        conf, outer = self._session.conf, getattr(self._local, "settings", {})
        self._local.settings = {**outer, **values}
        try:
            for key, value in values.items():
                conf.set(key, value)
            yield
        finally:
            self._local.settings = outer
            standing = tuning(self.config) | outer
            for key in values:
                if key in standing:
                    conf.set(key, standing[key])
                else:
                    conf.unset(key)

    def _remember(self, table: str, stored: StoredTable | None) -> None:
        remembered = getattr(self._local, "tables", None)
        if remembered is None:
            return
        is_news, remembered[table] = remembered.get(table) is not stored, stored
        # It may stand for batches that an earlier look at a log lacks.
        if is_news and stored and stored.role in ("table", "history"):
            for name in [name for name, other in remembered.items() if other and other.role == "raw_log"]:
                del remembered[name]

    def _stored(self, table: str, known: StoredTable | None = None) -> StoredTable | None:
        iceberg = self._load(table)
        if iceberg is None:
            return None
        if known and known.iceberg.metadata is iceberg.metadata and known.iceberg.io is iceberg.io:
            return known
        written_in = TableState.format_of(iceberg.properties)
        if written_in > FORMAT:
            raise LakehouseError(f"{table} was written by a newer Lakehouse, in format {written_in}. Upgrade.")
        stored = StoredTable(table, iceberg)
        ownership.require(self.config, stored)
        if stored.is_outdated and not (self._opens_older_formats or stored.role in READ_IN_ANY_FORMAT):
            raise _outdated(stored)
        if stored.role in ("table", "raw_log") and table not in self._found_current:
            self._require_current(stored)
        return stored

    def _require_current(self, stored: StoredTable) -> None:
        """Refuse a catalog that is behind the warehouse, as a file can be that is restored or copied on its own."""
        if ownership.can_fall_behind(self.config) and ownership.is_overtaken(
            self.config, self.metadata, stored.iceberg
        ):
            again = self._load(stored.name)  # a racing run may have made those commits just now
            if again and again.metadata_location == stored.iceberg.metadata_location:
                raise LakehouseError(
                    f"{stored.name} has commits that this catalog does not know, and going on would lose them. If "
                    "the catalog is a backup, run `lakehouse register`. If another one is in use, use only that."
                )
        self._found_current.add(stored.name)

    def _load(self, table: str) -> IcebergTable | None:
        if not self.metadata.is_readable:
            if not self.spark.catalog.tableExists(self.id(table)):
                return None
            newest = self.spark.table(self.id(table, "metadata_log_entries")).tail(1)[0]
            return self.metadata.at(newest["file"])
        try:
            return self.metadata.load(*self.config.locate(table))
        except LakehouseError:
            raise
        except Exception as error:
            is_gone = isinstance(error, FileNotFoundError) and not self.can.places_tables
            cure = ownership.MOVED if is_gone else "Check the `catalog` settings and access to the warehouse."
            raise LakehouseError(
                f"Cannot read the metadata of {table} from the {self.config.catalog.type} catalog: "
                f"{failures.brief(error)}. {cure}"
            ) from error


def _outdated(stored: StoredTable) -> OutdatedError:
    return OutdatedError(
        f"{stored.name} is in storage format {stored.state.format}. Run `lakehouse sync`, which upgrades it."
    )
