"""The systems under test. Each takes files into the tables that their folders name, and computes the same report."""

import json
import os
import shutil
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
MEASURES = {"product_count": "count(*)", "units_available": "sum(quantity_available)"}
REPORT = "SELECT category, count(*) AS product_count, sum(quantity_available) AS units_available FROM {} GROUP BY 1"
INVENTORY = {"inventory_report": {"table": "products", "group_by": ["category"], "measures": MEASURES}}


class Layout(NamedTuple):
    partitions: Sequence[str] = ("category",)
    database: Sequence[str] = ()
    """The tables of a database, which has no report. Without any, there is one table, `products`."""
    settings: Mapping[str, object] = {}
    """More of Lakehouse's settings for that table."""
    reports: Mapping[str, object] = INVENTORY


BY_CATEGORY = Layout()


def by_table(files: Sequence[Path]) -> Iterator[tuple[str, list[Path]]]:
    for table in dict.fromkeys(Path(file).parent.name for file in files):
        yield table, [file for file in files if Path(file).parent.name == table]


class System:
    def land(self, files):
        """A peer is told which files are new."""

    def checksum(self, table, schema):
        return data.checksum(self.rows(table), schema)


class Lakehouse(System):
    """The whole of `lakehouse.sync` with default settings: ingest, merge, checks, report and upkeep."""

    def __init__(self, folder: Path, layout: Layout):
        from lakehouse import load_config

        self.folder, self.prefix = folder, "shop." if layout.database else ""
        if not (folder / "lakehouse.yaml").exists():
            write_project(folder, layout)
        self.config = load_config(folder)

    def land(self, files):
        for file in files:
            (folder := self.folder / "landing" / file.parent.name).mkdir(parents=True, exist_ok=True)
            os.rename(shutil.copy2(file, self.folder / "landing.tmp"), folder / file.name)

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

    def command(self, *arguments):
        """Run a command in this process, which is warm."""
        from lakehouse_tests.support.commands import run

        run("--config", self.config.file, *arguments)

    def query(self):
        self._session.sql(REPORT.format("products")).collect()

    def rows(self, table):
        return self._lake().table(self.prefix + table).iceberg.scan().to_arrow()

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

    def _lake(self):
        from lakehouse.iceberg.lake import Lake

        return Lake(self.config)


def write_project(folder: Path, layout: Layout) -> None:
    (folder / "landing" / "products").mkdir(parents=True, exist_ok=True)
    settings = {"sequence_by": "last_update_time", "partition_by": list(layout.partitions)}
    if layout.database:
        columns = ", ".join(f"{name} {kind}" for name, kind in COLUMNS.items())
        tables = (f"CREATE TABLE {name} ({columns}, PRIMARY KEY (product_id));\n" for name in layout.database)
        (folder / "schema.sql").write_text("".join(tables))
        project = {"databases": {"shop": {"path": "landing", "schema": "schema.sql", "defaults": settings}}}
    else:
        table = {"source": {"path": "landing/products"}, "key": ["product_id"], "columns": COLUMNS, **settings}
        project = {"tables": {"products": table | dict(layout.settings)}, "reports": layout.reports}
    (folder / "lakehouse.yaml").write_text(json.dumps(project))


class Recipe(System):
    """A window maximum and a copy-on-write MERGE for every batch, on Spark's defaults but for a 2 GB driver."""

    def __init__(self, folder: Path, layout: Layout):
        from pyspark.sql import SparkSession

        from lakehouse.iceberg.spark import jars

        self.storage, self.has_report = folder / "warehouse", not layout.database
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
        self.columns = ", ".join(f"{name} {kind}" for name, kind in COLUMNS.items()) + "_ntz"
        partitions = f"PARTITIONED BY ({', '.join(layout.partitions)})" if layout.partitions else ""
        for table in layout.database or ["products"]:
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


SYSTEMS = {"recipe": Recipe, "lakehouse": Lakehouse, "delta-rs": DeltaRs}
