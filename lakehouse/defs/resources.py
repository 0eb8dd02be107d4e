"""The PySpark resource, which owns the session and the retry policy, and the S3 resource that lists landed files."""

from typing import Any

import dagster as dg
from dagster_pyspark import LazyPySparkResource
from pydantic import Field, PrivateAttr

from lakehouse.aws import clients
from lakehouse.config import Config, Table, load_config
from lakehouse.iceberg.lake import Lake
from lakehouse.pipeline.merging.merge import Merged, merge
from lakehouse.sources.listing import Landing

SPARK, S3 = "lakehouse_spark", "lakehouse_s3"


class LakehouseSpark(LazyPySparkResource):
    """A Spark session on the project's Iceberg catalog, started on first use, with the retry-aware merge."""

    config_path: str = Field(description="The project's lakehouse.yaml.")
    spark_config: dict[str, Any] = Field(default={}, description="Spark settings that override the file's.")
    _spark_session: Any = PrivateAttr(default=None)
    _lake: Lake | None = PrivateAttr(default=None)

    @property
    def lake(self) -> Lake:
        if self._lake is None:
            config = load_config(self.config_path)
            config.spark |= {key: str(value) for key, value in self.spark_config.items()}
            self._lake = Lake(config)
        return self._lake

    def _init_session(self) -> None:
        self._spark_session = self.lake.spark

    def merge(self, table: str) -> Merged:
        """Merge what the raw log holds and the table does not yet.

        Iceberg retries commit conflicts by itself. After a data conflict the merge is planned again on a fresh
        snapshot, as `retry.merge` says. A commit whose outcome is unknown is looked up first. Other errors are raised.
        """
        return merge(self.lake, self.lake.config.table(table), self.lake.config.retry.merge)


def resources(config: Config) -> dict[str, Any]:
    found: dict[str, Any] = {SPARK: LakehouseSpark(config_path=str(config.file))}
    if config.uses_aws:
        from dagster_aws.s3 import S3Resource  # slow to import

        found[S3] = S3Resource(
            region_name=clients.region(config),
            endpoint_url=clients.endpoint(config, "s3"),
            profile_name=config.aws.profile,
            max_attempts=clients.MAX_ATTEMPTS,
        )
    return found


def resource_keys(config: Config) -> set[str]:
    return {SPARK, S3} if config.uses_aws else {SPARK}


def spark_of(context: dg.AssetExecutionContext | dg.OpExecutionContext | dg.SensorEvaluationContext) -> LakehouseSpark:
    spark: LakehouseSpark = getattr(context.resources, SPARK)
    return spark


def landing_of(context: dg.AssetExecutionContext | dg.SensorEvaluationContext, table: Table) -> Landing:
    config = spark_of(context).lake.config
    return Landing(config, table.source, getattr(context.resources, S3) if config.uses_aws else None)
