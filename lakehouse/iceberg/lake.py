"""The warehouse as the pipeline sees it: a Spark session that starts on first use, and metadata that needs none."""

from __future__ import annotations

import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

from pyiceberg.table import Table as IcebergTable

from lakehouse.config import Config
from lakehouse.errors import ConflictError, LakehouseError
from lakehouse.iceberg import failures, sql
from lakehouse.iceberg.catalogs import metadata
from lakehouse.iceberg.snapshots import PREFIX, Snapshot, StoredTable
from lakehouse.iceberg.spark.session import open_session

if TYPE_CHECKING:
    from pyspark.sql import DataFrame, SparkSession

FORMAT_VERSION = 1
Facts = Mapping[str, object]


class Lake:
    def __init__(self, config: Config, spark: SparkSession | None = None) -> None:
        self.config = config
        self._spark = spark
        if config.aws.profile:
            os.environ["AWS_PROFILE"] = config.aws.profile  # the JVM and PyArrow take it from nowhere else

    @property
    def spark(self) -> SparkSession:
        if self._spark is None:
            self._spark = open_session(self.config)
        return self._spark

    def id(self, table: str, *suffix: str) -> str:
        """The table's full name for SQL. A suffix names a branch or a metadata table."""
        return ".".join(map(sql.name, (self.config.catalog.name, self.config.namespace, table, *suffix)))

    def find(self, table: str) -> StoredTable | None:
        iceberg = self._load(table)
        if iceberg is None:
            return None
        stored = StoredTable(table, iceberg)
        if int(stored.fact("format") or 0) > FORMAT_VERSION:
            raise LakehouseError(
                f"{table} was written by a newer Lakehouse, in format {stored.fact('format')}. Upgrade."
            )
        return stored

    def table(self, table: str) -> StoredTable:
        if stored := self.find(table):
            return stored
        raise LakehouseError(f"{table} does not exist yet. Run `lakehouse sync` first.")

    def read(self, table: str, snapshot_id: int | None = None) -> DataFrame:
        version = f" VERSION AS OF {snapshot_id}" if snapshot_id else ""
        return self.spark.sql(f"SELECT * FROM {self.id(table)}{version}")

    def call(self, procedure: str, table: str, **arguments: object) -> DataFrame:
        """Call one of Iceberg's procedures. The arguments are SQL."""
        listed = "".join(f", {name} => {value}" for name, value in arguments.items())
        system = f"{sql.name(self.config.catalog.name)}.system"
        return self.spark.sql(f"CALL {system}.{procedure}(table => {sql.text(self.id(table))}{listed})")

    def remember(self, table: str, facts: Facts) -> None:
        """Keep facts as table properties, which outlive snapshots."""
        listed = ", ".join(f"{sql.text(PREFIX + key)} = {sql.text(value)}" for key, value in facts.items())
        self.spark.sql(f"ALTER TABLE {self.id(table)} SET TBLPROPERTIES ({listed})")

    def commit(self, table: str, facts: Facts, write: Callable[[], object]) -> Snapshot:
        """Run a write that makes one snapshot, with `facts` in its summary, and return that snapshot."""
        token = uuid.uuid4().hex
        summary = {f"spark.sql.iceberg.snapshot-property.{PREFIX}{key}": value for key, value in facts.items()}
        doubt = None
        try:
            with self.settings(summary | {f"spark.sql.iceberg.snapshot-property.{PREFIX}commit": token}):
                write()
        except Exception as error:
            if not (failures.outcome_is_unknown(error) or failures.is_conflict(error)):
                raise
            doubt = error  # a commit can land and still report failure, so look before repeating it
        for snapshot in reversed(self.table(table).snapshots.values()):
            if snapshot.fact("commit") == token:
                return snapshot
        raise ConflictError(failures.brief(doubt) if doubt else "the new snapshot expired at once") from doubt

    @contextmanager
    def settings(self, settings: Facts) -> Iterator[None]:
        """Change session settings for the length of the block."""
        conf = self.spark.conf
        before = {key: None if "snapshot-property" in key else conf.get(key, None) for key in settings}
        try:
            for key, value in settings.items():
                conf.set(key, str(value))
            yield
        finally:
            for key, old in before.items():
                if old is None:
                    conf.unset(key)
                else:
                    conf.set(key, old)

    def _load(self, table: str) -> IcebergTable | None:
        if not metadata.reads_without_spark(self.config):
            if not self.spark.catalog.tableExists(self.id(table)):
                return None
            newest = self.spark.table(self.id(table, "metadata_log_entries")).tail(1)[0]
            return metadata.from_metadata(self.config, newest["file"])
        try:
            return metadata.load_table(self.config, table)
        except LakehouseError:
            raise
        except Exception as error:
            raise LakehouseError(
                f"Cannot read the metadata of {table} from the {self.config.catalog.type} catalog: "
                f"{failures.brief(error)}. Check the `catalog` settings and access to the warehouse."
            ) from error
