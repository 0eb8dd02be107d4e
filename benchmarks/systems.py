"""The systems under test. Each takes files into the tables that their folders name, and computes the same report."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from benchmarks import data

COLUMNS = {
    "product_id": "bigint",
    "category": "string",
    "product_name": "string",
    "quantity_available": "bigint",
    "last_update_time": "timestamp",
}
DDL = ", ".join(f"{name} {kind}" for name, kind in COLUMNS.items())
MEASURES = {"product_count": "count(*)", "units_available": "sum(quantity_available)"}
REPORT = "SELECT category, count(*) AS product_count, sum(quantity_available) AS units_available FROM {} GROUP BY 1"
INVENTORY = {"inventory_report": {"table": "products", "group_by": ["category"], "measures": MEASURES}}


class Layout(NamedTuple):
    tables: Sequence[str] = ("products",)
    is_database: bool = False
    """Whether they are one `databases:` entry."""
    partitions: Sequence[str] = ("category",)
    reports: Mapping[str, object] = INVENTORY
    settings: Mapping[str, object] = {}
    """More of Lakehouse's settings for each table."""
    source: Mapping[str, object] = {}
    """More of those for its `source`."""
    project: Mapping[str, object] = {}
    """More of those at the top level."""
    landing: str = "landing"


BY_CATEGORY, WITHOUT_REPORT = Layout(), Layout(reports={})
THIRTY_TABLES = Layout([f"table_{number:02}" for number in range(30)], is_database=True, partitions=(), reports={})


def by_table(files: Sequence[Path]) -> Iterator[tuple[str, list[Path]]]:
    for table in dict.fromkeys(Path(file).parent.name for file in files):
        yield table, [file for file in files if Path(file).parent.name == table]


class System:
    def land(self, files):
        """A peer is told which files are new."""

    def finish(self):
        """A peer leaves no work under way."""

    def checksum(self, table, schema):
        return data.checksum(self.rows(table), schema)


class Lakehouse(System):
    """The whole of `lakehouse.sync` with default settings: ingest, merge, checks, report and upkeep."""

    def __init__(self, folder: Path, layout: Layout):
        from lakehouse import load_config

        self.folder, self.layout = folder, layout
        if not (folder / "lakehouse.yaml").exists():
            write_project(folder, layout)
        self.config = load_config(folder)

    def land(self, files):
        for file in files:
            path = f"{self.layout.landing}/{file.parent.name}/{file.name}"
            if path.startswith("s3://"):
                self._s3.upload_file(file, *path.removeprefix("s3://").split("/", 1))
            else:
                os.rename(shutil.copy2(file, self.folder / "landing.tmp"), self.folder / path)

    def take(self, files):
        taken = self.sync()
        assert taken == len(files), f"{taken} files of {len(files)} were taken"

    def sync(self) -> int:
        """Return how many files were taken."""
        from lakehouse import sync

        result = sync(self.config)
        results = (result.tables | result.others).values()
        assert result.succeeded, [one.failed or one.findings for one in results if not one.succeeded]
        return sum(table.taken.files for table in result.tables.values() if table.taken)

    def finish(self):
        from lakehouse.upkeep import background

        background.finish()

    def command(self, *arguments):
        """Run a command in this process, which is warm."""
        from click.testing import CliRunner

        from lakehouse.cli import lakehouse
        from lakehouse.errors import DONE, INPUT_SET_ASIDE

        result = CliRunner().invoke(lakehouse, ["--config", str(self.config.file), *arguments], catch_exceptions=False)
        # An erase says that the landed files still hold the key.
        assert result.exit_code in (DONE, INPUT_SET_ASIDE if arguments[0] == "erase" else DONE), result.output

    def python(self, function, *arguments):
        """Call one of the library's functions that return rows."""
        import lakehouse

        getattr(lakehouse, function)(*arguments, config=self.config).collect()

    def job(self, name, op=None, settings=None):
        """Run a Dagster job in this process, on an instance on disk."""
        result = self._daemon.run(name, run_config={"ops": {op: {"config": settings}}} if op else None)
        assert result.success, [event.step_failure_data.error for event in result.get_step_failure_events()]

    def last_change(self, table) -> tuple[int, float]:
        """Return the id and the time of the table's last snapshot that is no compaction."""
        found = next(snapshot for snapshot in self._lake().table(table).lineage() if not snapshot.keeps_rows)
        return found.id, found.committed_at.timestamp()

    def query(self):
        self._session.sql(REPORT.format("products")).collect()

    def rows(self, table):
        return self._lake().table(f"shop.{table}" if self.layout.is_database else table).iceberg.scan().to_arrow()

    def sizes(self) -> dict[str, dict[str, int]]:
        """Return the files, bytes and snapshots of each Iceberg table."""
        lake, sizes = self._lake(), {}
        for name in lake.tables_in(""):
            table, files = lake.table(name).iceberg, []
            for root, _, names in os.walk(table.location().removeprefix("file:")):
                for file in names:
                    with suppress(FileNotFoundError):  # upkeep may be under way
                        files.append(os.stat(f"{root}/{file}").st_size)
            sizes[name] = {"files": len(files), "bytes": sum(files), "snapshots": len(table.snapshots())}
        return sizes

    @cached_property
    def _session(self):
        from lakehouse import spark_session

        return spark_session(self.config)

    @cached_property
    def _daemon(self):
        import dagster as dg

        from lakehouse_tests.support.stories import Daemon

        (home := self.folder / "dagster").mkdir()
        return Daemon(self.config, dg.DagsterInstance.local_temp(str(home)))

    @cached_property
    def _s3(self):
        import boto3

        return boto3.client("s3", endpoint_url=self.config.aws.endpoint_url)

    def _lake(self):
        from lakehouse.iceberg.lake import Lake

        return Lake(self.config)


def write_project(folder: Path, layout: Layout) -> None:
    for table in layout.tables:
        (folder / "landing" / table).mkdir(parents=True, exist_ok=True)
    settings = {"sequence_by": "last_update_time", "partition_by": list(layout.partitions), **layout.settings}
    if layout.is_database:
        tables = (f"CREATE TABLE {name} ({DDL}, PRIMARY KEY (product_id));\n" for name in layout.tables)
        (folder / "schema.sql").write_text("".join(tables))
        project = {"databases": {"shop": {"path": layout.landing, "schema": "schema.sql", "defaults": settings}}}
    else:
        table = {"key": ["product_id"], "columns": COLUMNS, **settings}
        sources = {name: {"path": f"{layout.landing}/{name}", **layout.source} for name in layout.tables}
        project = {"tables": {name: {"source": source, **table} for name, source in sources.items()}}
    (folder / "lakehouse.yaml").write_text(json.dumps({**project, "reports": layout.reports, **layout.project}))


class Recipe(System):
    """A window maximum and a copy-on-write MERGE for every batch, on Spark's defaults but for a 2 GB driver."""

    def __init__(self, folder: Path, layout: Layout):
        from pyspark.sql import SparkSession

        from lakehouse.iceberg.spark import jars

        self.storage, self.has_report = folder / "warehouse", bool(layout.reports)
        self.storage.mkdir(parents=True, exist_ok=True)
        os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
        launch = {
            "spark.driver.memory": "2g",
            "spark.ui.enabled": "false",
            "spark.ui.showConsoleProgress": "false",
            "spark.driver.extraClassPath": os.pathsep.join(
                map(str, jars.resolve([jars.ICEBERG, jars.DRIVERS["sqlite"]]))
            ),
            "spark.sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        }
        self.spark = SparkSession.builder.config(map=launch).getOrCreate().newSession()
        self.spark.sparkContext.setLogLevel("ERROR")
        catalog = {"type": "jdbc", "uri": f"jdbc:sqlite:{self.storage}/catalog.db", "warehouse": self.storage}
        self.spark.conf.set("spark.sql.catalog.recipe", "org.apache.iceberg.spark.SparkCatalog")
        for key, value in (catalog | {"jdbc.schema-version": "V1"}).items():
            self.spark.conf.set(f"spark.sql.catalog.recipe.{key}", str(value))
        self.columns = DDL.replace("timestamp", "timestamp_ntz")
        partitions = f"PARTITIONED BY ({', '.join(layout.partitions)})" if layout.partitions else ""
        for table in layout.tables:
            self.spark.sql(
                f"CREATE TABLE IF NOT EXISTS recipe.shop.{table} ({self.columns}) USING iceberg {partitions}"
            )

    def take(self, files):
        for table, its_files in by_table(files):
            self._merge(f"recipe.shop.{table}", its_files)
        if self.has_report:
            self.spark.sql(REPORT.format("recipe.shop.products")).collect()

    def _merge(self, table, files):
        self.spark.read.csv(list(map(str, files)), f"op string, {self.columns}").createOrReplaceTempView("changes")
        self.spark.sql(f"""
            MERGE INTO {table} t
            USING (SELECT * FROM (SELECT *, max(last_update_time) OVER (PARTITION BY product_id) AS latest FROM changes)
                   WHERE last_update_time = latest) s
            ON t.product_id = s.product_id
            WHEN MATCHED AND s.op = 'D' THEN DELETE
            WHEN MATCHED THEN UPDATE
                SET t.quantity_available = s.quantity_available, t.last_update_time = s.last_update_time
            WHEN NOT MATCHED AND s.op != 'D'
                THEN INSERT ({", ".join(COLUMNS)}) VALUES ({", ".join(f"s.{c}" for c in COLUMNS)})""")

    def rows(self, table):
        from pyiceberg.catalog.sql import SqlCatalog

        catalog = SqlCatalog("recipe", uri=f"sqlite:///{self.storage}/catalog.db")
        return catalog.load_table(f"shop.{table}").scan().to_arrow()


class DuckDb(System):
    """A DELETE and an INSERT in one transaction, into Iceberg through a REST catalog. It needs each key only once."""

    def __init__(self, folder: Path, layout: Layout):
        import duckdb
        from duckdb_extensions import import_extension

        self.uri, self.namespace, self.loaded = layout.project["catalog"]["uri"], f"shop_{uuid.uuid4().hex}", set()
        folder.mkdir(parents=True)
        settings = {"autoinstall_known_extensions": False, "extension_directory": str(folder)}
        self.connection = duckdb.connect(config=settings | {"temp_directory": str(folder)})
        for extension in ("avro", "httpfs", "iceberg"):
            import_extension(extension, con=self.connection)
            self.connection.load_extension(extension)
        run = self.connection.execute
        run(f"ATTACH '' AS lake (TYPE iceberg, ENDPOINT '{self.uri}', AUTHORIZATION_TYPE 'none')")
        run(f"CREATE SCHEMA lake.{self.namespace}")
        partitions = f"PARTITIONED BY ({', '.join(layout.partitions)})" if layout.partitions else ""
        for table in layout.tables:
            run(f"CREATE TABLE lake.{self.namespace}.{table} ({DDL}) {partitions}")
            Path(self._table(table).location().removeprefix("file:"), "data").mkdir(exist_ok=True)

    def take(self, files):
        run, columns = self.connection.execute, {"op": "string", **COLUMNS}
        for table, its_files in by_table(files):
            target = f"lake.{self.namespace}.{table}"
            changes = f"read_csv({list(map(str, its_files))}, columns={columns}, header=false, auto_detect=false)"
            run("BEGIN")
            if table in self.loaded:
                run(f"DELETE FROM {target} WHERE product_id IN (SELECT product_id FROM {changes})")
            run(f"INSERT INTO {target} SELECT * EXCLUDE (op) FROM {changes} WHERE op != 'D'")
            run("COMMIT")
            self.loaded.add(table)

    def rows(self, table):
        return self._table(table).scan().to_arrow()

    def _table(self, table):
        from pyiceberg.catalog.rest import RestCatalog

        return RestCatalog("rest", uri=self.uri).load_table((self.namespace, table))


class DeltaRs(System):
    """The bare merge, without a report."""

    def __init__(self, folder: Path, layout: Layout):
        self.storage, self.partitions = folder / "delta", list(layout.partitions)

    def take(self, files):
        from deltalake import DeltaTable, write_deltalake

        values = {column: f"s.{column}" for column in COLUMNS}
        for table, its_files in by_table(files):
            changes, folder = data.read(its_files), self.storage / table
            if not folder.exists():
                write_deltalake(folder, changes.drop_columns("op"), partition_by=self.partitions)
                continue
            merge = DeltaTable(folder).merge(changes, "t.product_id = s.product_id", source_alias="s", target_alias="t")
            merge = merge.when_matched_delete("s.op = 'D'").when_matched_update(values)
            merge.when_not_matched_insert(values).execute()

    def rows(self, table):
        from deltalake import DeltaTable

        return DeltaTable(self.storage / table).to_pyarrow_table()


SYSTEMS = {"recipe": Recipe, "lakehouse": Lakehouse, "duckdb": DuckDb, "delta-rs": DeltaRs}
