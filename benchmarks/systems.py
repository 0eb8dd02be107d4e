"""The systems under test. Each takes files into a table in its own folder, and computes the same report."""

import json
import os
from pathlib import Path

import pyarrow.compute as pc

from benchmarks import data

BUCKETED, BY_CATEGORY = ["category", "bucket(16, product_id)"], ["category"]
COLUMNS = {
    "product_id": "bigint",
    "category": "string",
    "product_name": "string",
    "quantity_available": "bigint",
    "last_update_time": "timestamp",
}
MEASURES = {"product_count": "count(*)", "units_available": "sum(quantity_available)"}
REPORT = "SELECT category, count(*), sum(quantity_available) FROM {} GROUP BY category"


class Lakehouse:
    """The whole of `lakehouse.sync` with default settings: ingest, merge, checks, report and upkeep."""

    def __init__(self, folder: Path, partitions):
        from lakehouse import load_config
        from lakehouse.iceberg.lake import Lake

        self.landing, self.storage = folder / "landing", folder / "warehouse"
        self.landing.mkdir(parents=True, exist_ok=True)
        table = {"source": {"path": "landing"}, "key": ["product_id"], "sequence_by": "last_update_time"}
        project = {
            "tables": {"products": table | {"columns": COLUMNS, "partition_by": partitions}},
            "reports": {"inventory_report": {"table": "products", "group_by": ["category"], "measures": MEASURES}},
        }
        if not (folder / "lakehouse.yaml").exists():
            (folder / "lakehouse.yaml").write_text(json.dumps(project))
        self.lake = Lake(load_config(folder))

    def land(self, files):
        for file in files:
            os.link(file, self.landing / file.name)

    def take(self, files):
        from lakehouse import sync

        self.land(files)
        result = sync(self.lake.config)
        assert result.succeeded, result

    def query(self):
        self.lake.spark.sql(REPORT.format("products")).collect()

    def rows(self):
        return self.lake.table("products").iceberg.scan().to_arrow()


class Recipe:
    """A window maximum and a copy-on-write MERGE for every batch, on Spark's defaults but for a 2 GB driver."""

    def __init__(self, folder: Path, partitions):
        from pyspark.sql import SparkSession

        from lakehouse.iceberg.spark import jars

        self.storage = folder / "warehouse"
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
        catalog = {"type": "jdbc", "uri": f"jdbc:sqlite:{self.storage}/catalog.db", "warehouse": self.storage}
        self.spark.conf.set("spark.sql.catalog.recipe", "org.apache.iceberg.spark.SparkCatalog")
        for key, value in (catalog | {"jdbc.schema-version": "V1"}).items():
            self.spark.conf.set(f"spark.sql.catalog.recipe.{key}", str(value))
        self.columns = ", ".join(f"{name} {kind}" for name, kind in COLUMNS.items()) + "_ntz"
        self.spark.sql(
            f"CREATE TABLE IF NOT EXISTS recipe.shop.products ({self.columns}) USING iceberg "
            f"PARTITIONED BY ({', '.join(partitions)})"
        )

    def take(self, files):
        self.spark.read.csv(list(map(str, files)), f"op string, {self.columns}").createOrReplaceTempView("changes")
        self.spark.sql(f"""
            MERGE INTO recipe.shop.products t
            USING (SELECT * FROM (SELECT *, max(last_update_time) OVER (PARTITION BY product_id) AS latest FROM changes)
                   WHERE last_update_time = latest) s
            ON t.product_id = s.product_id
            WHEN MATCHED AND s.op = 'D' THEN DELETE
            WHEN MATCHED THEN UPDATE
                SET t.quantity_available = s.quantity_available, t.last_update_time = s.last_update_time
            WHEN NOT MATCHED THEN INSERT ({", ".join(COLUMNS)}) VALUES ({", ".join(f"s.{c}" for c in COLUMNS)})""")
        self.spark.sql(REPORT.format("recipe.shop.products")).collect()

    def rows(self):
        from pyiceberg.catalog.sql import SqlCatalog

        return (
            SqlCatalog("recipe", uri=f"sqlite:///{self.storage}/catalog.db")
            .load_table("shop.products")
            .scan()
            .to_arrow()
        )


class DeltaRs:
    """The bare merge, without a report. Delta has no buckets."""

    def __init__(self, folder: Path, partitions):
        self.storage = folder / "delta"

    def take(self, files):
        from deltalake import DeltaTable, write_deltalake

        changes = data.read(files)
        if not self.storage.exists():
            return write_deltalake(self.storage, changes.drop_columns("op"), partition_by=BY_CATEGORY)
        values = {column: f"s.{column}" for column in COLUMNS}
        merge = DeltaTable(self.storage).merge(
            changes, "t.product_id = s.product_id", source_alias="s", target_alias="t"
        )
        merge.when_matched_delete("s.op = 'D'").when_matched_update(values).when_not_matched_insert(values).execute()

    def rows(self):
        from deltalake import DeltaTable

        return DeltaTable(self.storage).to_pyarrow_table()


class PyIceberg:
    """Its upsert and its delete, without a report."""

    def __init__(self, folder: Path, partitions):
        from pyiceberg.catalog.sql import SqlCatalog

        self.storage = folder / "warehouse"
        self.storage.mkdir(parents=True)
        catalog = SqlCatalog("bench", uri=f"sqlite:///{self.storage}/catalog.db", warehouse=self.storage.as_uri())
        catalog.create_namespace("shop")
        self.table = catalog.create_table("shop.products", data.SCHEMA.remove(0))
        self.table.update_spec().add_identity("category").commit()

    def take(self, files):
        from pyiceberg.expressions import In

        changes = data.read(files)
        if not self.table.current_snapshot():
            return self.table.append(changes.drop_columns("op"))
        self.table.upsert(changes.filter(pc.field("op") != "D").drop_columns("op"), join_cols=["product_id"])
        self.table.delete(In("product_id", changes.filter(pc.field("op") == "D")["product_id"].to_pylist()))

    def rows(self):
        return self.table.scan().to_arrow()


SYSTEMS = {"recipe": Recipe, "lakehouse": Lakehouse, "delta-rs": DeltaRs, "pyiceberg": PyIceberg}
