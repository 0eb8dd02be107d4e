"""The warehouse as the pipeline sees it: Spark sessions that start on first use, and metadata that needs none."""

from __future__ import annotations

import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pyiceberg.table import Table as IcebergTable

from lakehouse.config import Config
from lakehouse.errors import ConflictError, LakehouseError
from lakehouse.iceberg import failures, sql
from lakehouse.iceberg.catalogs.metadata import Metadata
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.iceberg.spark.session import open_session
from lakehouse.state import FORMAT, Commit, Role, TableState

if TYPE_CHECKING:
    import pyarrow as pa
    from pyspark.sql import DataFrame, SparkSession

SNAPSHOT_PROPERTY = "spark.sql.iceberg.snapshot-property."


class Lake:
    """Any number of threads may share one."""

    def __init__(self, config: Config, spark: SparkSession | None = None) -> None:
        """`spark` says where to run. It is left as it is: the work is done in sessions of our own beside it."""
        self.config = config
        self.metadata = Metadata(config)
        self.file_indexes: dict[str, tuple[int, pa.Table]] = {}
        """Each index of landed files as of a snapshot, since a sync consults it several times."""
        self._parent = spark
        self._local = threading.local()

    @property
    def spark(self) -> SparkSession:
        """This thread's session. Spark takes a commit's properties from the session, so none is ever shared."""
        if not hasattr(self._local, "spark"):
            self._local.spark = open_session(self.config, self._parent)
        session: SparkSession = self._local.spark
        return session

    def adopt(self, session: SparkSession) -> None:
        """Let this thread work in a session that nobody else uses, such as a micro-batch's."""
        self._local.spark = session

    def locate(self, table: str) -> tuple[str, str]:
        """Return the table's namespace, and its name there."""
        namespace, _, name = table.rpartition(".")
        return namespace or self.config.namespace, name

    def id(self, table: str, *suffix: str) -> str:
        """Return the table's full name for SQL. A suffix names a branch or a metadata table."""
        return ".".join(map(sql.name, (self.config.catalog.name, *self.locate(table), *suffix)))

    def find(self, table: str, role: Role | None = None) -> StoredTable | None:
        """Return the table if it exists. With a `role`, a namesake that is something else does not count."""
        iceberg = self._load(table)
        if iceberg is None:
            return None
        stored = StoredTable(table, iceberg)
        written_in = TableState.format_of(stored.properties)
        if written_in > FORMAT:
            raise LakehouseError(f"{table} was written by a newer Lakehouse, in format {written_in}. Upgrade.")
        return stored if role in (None, stored.role) else None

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
        return self.spark.sql(f"SELECT * FROM {self.id(table)}{version}")

    def call(self, procedure: str, table: str, **arguments: object) -> DataFrame:
        """Call one of Iceberg's procedures. The arguments are SQL."""
        listed = "".join(f", {name} => {value}" for name, value in arguments.items())
        system = f"{sql.name(self.config.catalog.name)}.system"
        return self.spark.sql(f"CALL {system}.{procedure}(table => {sql.text(self.id(table))}{listed})")

    def set_properties(self, table: str, properties: Mapping[str, str]) -> None:
        self.spark.sql(f"ALTER TABLE {self.id(table)} SET TBLPROPERTIES ({sql.properties(properties)})")

    def commit(self, table: str, commit: Commit, write: Callable[[], object]) -> Snapshot:
        """Run a write that makes one snapshot, with `commit` in its summary, and return that snapshot."""
        token = uuid.uuid4().hex
        summary = commit.written() | Commit(commit=token).written()
        doubt = None
        try:
            with self._snapshot_properties(summary):
                write()
        except Exception as error:
            if not (failures.outcome_is_unknown(error) or failures.is_conflict(error)):
                raise
            doubt = error  # a commit can land and still report failure, so look before repeating it
        for snapshot in reversed(self.table(table).snapshots.values()):
            if snapshot.commit.commit == token:
                return snapshot
        raise ConflictError(failures.brief(doubt) if doubt else "the new snapshot expired at once") from doubt

    @contextmanager
    def _snapshot_properties(self, summary: Mapping[str, str]) -> Iterator[None]:
        try:
            for key, value in summary.items():
                self.spark.conf.set(SNAPSHOT_PROPERTY + key, value)
            yield
        finally:
            for key in summary:
                self.spark.conf.unset(SNAPSHOT_PROPERTY + key)

    def _load(self, table: str) -> IcebergTable | None:
        if not self.metadata.is_readable:
            if not self.spark.catalog.tableExists(self.id(table)):
                return None
            newest = self.spark.table(self.id(table, "metadata_log_entries")).tail(1)[0]
            return self.metadata.at(newest["file"])
        try:
            return self.metadata.load(*self.locate(table))
        except LakehouseError:
            raise
        except Exception as error:
            raise LakehouseError(
                f"Cannot read the metadata of {table} from the {self.config.catalog.type} catalog: "
                f"{failures.brief(error)}. Check the `catalog` settings and access to the warehouse."
            ) from error
