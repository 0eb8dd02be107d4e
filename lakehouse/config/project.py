"""The top level of lakehouse.yaml."""

from collections.abc import Iterable, Sequence
from datetime import date
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Self

from pydantic import Field, PrivateAttr, ValidationInfo, model_validator

from lakehouse.config.base import (
    Location,
    Mistake,
    Name,
    Placement,
    Section,
    Text,
    refuse_plain_key,
    refuse_secrets,
    require_among,
    suggest,
)
from lakehouse.config.database import Database
from lakehouse.config.report import Report
from lakehouse.config.services import Aws, Catalog, LakeFormation, Runner, Share
from lakehouse.config.table import Table
from lakehouse.config.table_id import TableId, owner_of

STATE_FOLDER = ".lakehouse"
THREADS_ON_S3 = 16
"""There a thread mostly waits for answers."""


class Backoff(Section):
    attempts: int = Field(default=5, ge=1)
    first_wait_seconds: float = Field(default=2, ge=0)
    """Each later wait is twice the one before."""
    max_wait_seconds: float = Field(default=60, ge=0)
    jitter: float = Field(default=0.25, ge=0)
    """Up to this share is added to each wait."""


class MaintenanceBackoff(Backoff):
    first_wait_seconds: float = Field(default=1, ge=0)


class CommitRetry(Section):
    """Iceberg's own `commit.retry.*` table properties."""

    retries: int = Field(default=10, ge=0)
    min_wait_ms: int = Field(default=100, ge=1)
    max_wait_ms: int = Field(default=10_000, ge=1)
    total_timeout_ms: int = Field(default=1_800_000, ge=1)


class Retry(Section):
    merge: Backoff = Field(default_factory=Backoff)
    maintenance: MaintenanceBackoff = Field(default_factory=MaintenanceBackoff)
    commit: CommitRetry = Field(default_factory=CommitRetry)


class Automation(Section):
    sensor_seconds: int = Field(default=15, ge=1)
    """The least time between two looks at a landing folder."""
    first_day: date = date(2025, 1, 1)
    """The first partition of the daily compaction. Unless it is set, that of a new table is its own first day."""
    webhook: str | None = None
    """A URL that is sent a JSON message when a run or a check fails, and when that clears."""


class Dagster(Placement):
    key_prefix: Name | None = None
    """Stands before each asset key, and each name of a job, sensor, schedule, resource and pool."""


class Config(Section):
    warehouse: Location = Field(default="warehouse", validate_default=True)
    """A folder or s3://bucket/prefix."""
    namespace: Name = "lakehouse"
    catalog: Catalog = Field(default_factory=Catalog)
    spark: dict[str, Text] = Field(default_factory=dict)
    """`master`, `remote` and any Spark settings."""
    aws: Aws = Field(default_factory=Aws)
    threads: int = Field(default=4, ge=1)
    """How many tables are synced at a time. With a warehouse on S3, the default is 16."""
    retry: Retry = Field(default_factory=Retry)
    automation: Automation = Field(default_factory=Automation)
    dagster: Dagster = Field(default_factory=Dagster)
    databases: dict[Name, Database] = Field(default_factory=dict)
    tables: dict[Name, Table] = Field(default_factory=dict)
    reports: dict[Name, Report] = Field(default_factory=dict)
    shares: dict[Name, Share] = Field(default_factory=dict)
    lake_formation: LakeFormation | None = None
    runner: Runner | None = None

    _file: Path = PrivateAttr(Path("lakehouse.yaml"))
    _url: str | None = PrivateAttr(None)

    @property
    def file(self) -> Path:
        return self._file

    @property
    def location(self) -> str:
        """Where the file was read from. For one on S3, `file` is its namesake in the working folder."""
        return self._url or str(self._file)

    @property
    def state_folder(self) -> Path:
        """Logs, checkpoints and Dagster's storage: nothing that the tables depend on."""
        return self.file.parent / STATE_FOLDER

    @property
    def uses_aws(self) -> bool:
        places = [self.warehouse, *(database.path for database in self.all_databases)]
        places += [table.source.transactions_path or "" for table in self.tables.values()]
        return self.catalog.uses_aws or any(place.startswith("s3://") for place in places)

    @property
    def spark_is_local(self) -> bool:
        return self.spark.get("spark.master", "local").startswith("local") and "spark.remote" not in self.spark

    @property
    def all_databases(self) -> list[Database]:
        """That of each entry of `tables:`, and then those of `databases:`."""
        return [*(table.database for table in self.tables.values()), *self.databases.values()]

    @property
    def declared_names(self) -> list[str]:
        """The Iceberg tables in the project's own namespace: declared tables, their bookkeeping, and reports."""
        return [*(name for table in self.tables.values() for name in table.iceberg_tables), *self.reports]

    def database_named(self, name: str) -> Database | None:
        """Return the database that a command means by this name. A declared table's comes first."""
        return self.tables[name].database if name in self.tables else self.databases.get(name)

    def table_ids(self, name: str) -> list[TableId]:
        """Return the id of the table that a name stands for: its own, or that of its bookkeeping or of a step.

        There is none for a report or a foreign table. There are several, the likeliest first, where the name cannot
        tell: `shop_eu.orders` may be of `shop_eu`, or of the schema `eu` of `shop`. The table need not exist.
        """
        declared = [self.tables[one].database for one in (name, owner_of(name, "")) if one and one in self.tables]
        found = filter(None, (database.identify(name) for database in (*declared, *self.databases.values())))
        return sorted(found, key=lambda one: len(one.database.name), reverse=True)

    def reports_on(self, table: Table) -> list[Report]:
        """Return the table's own reports: those whose one input is the table, or another of them."""
        return [report for report in self.reports.values() if self.table_of(report) == table.name]

    def table_of(self, report: Report) -> str | None:
        """Return the table under which the report's result and asset are filed: the one that it reads, if only one."""
        if len(report.inputs) != 1:
            return None
        (name,) = report.inputs
        if name in self.reports:
            return self.table_of(self.reports[name])
        return name if any(one.name == name for one in self.table_ids(name)) else None

    def reports_from(self, names: Iterable[str]) -> list[Report]:
        """Return every report that reads any of these tables or reports, however indirectly."""
        reached, found = set(names), []
        for report in self.reports.values():
            if reached.intersection(report.inputs):
                reached.add(report.name)
                found.append(report)
        return found

    def locate(self, table: str) -> tuple[str, str]:
        """Return the table's namespace, and its name there."""
        namespace, _, name = table.rpartition(".")
        return namespace or self.namespace, name

    def plain_name(self, parts: Sequence[str]) -> str:
        """Return the name in commands of a table that SQL names with these parts."""
        if len(parts) > 2 and parts[0] == self.catalog.name.lower():
            parts = parts[1:]
        return ".".join(parts[1:] if len(parts) == 2 and parts[0] == self.namespace else parts)

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        taken: dict[str, str] = {}
        for name, table in self.tables.items():
            table._id = Database.of_one_table(name, table).table_id(name)
            if not table.columns:
                raise Mistake("declare at least one column.", "tables", name, "columns")
            refuse_plain_key(table.mask_key, "tables", name)
            for derived in (*table.iceberg_tables, table.database.state_store, f"{name}_compaction", table.upkeep_step):
                if taken.setdefault(derived, name) != name:
                    raise Mistake(f"`{derived}` also belongs to `{taken[derived]}`. Rename one.", "tables", name)
            if f"{self.warehouse}/".startswith(f"{table.source.path}/"):
                raise Mistake("the warehouse lies inside this folder. Move one.", "tables", name, "source", "path")
            if table.upkeep.optimizer == "glue" and not (self.catalog.type == "glue" and self.lake_formation):
                raise Mistake("this needs a glue catalog and `lake_formation.pipeline_role`.", "tables", name, "upkeep")
        for name, database in self.databases.items():
            database._name, database._bookkeeping_prefix = name, f"{self.namespace}_"
            refuse_secrets({"schema": database.schema_ or "", "url": database.url or ""}, "databases", name)
            refuse_plain_key(database.mask_key, "databases", name)
            if database.path and f"{self.warehouse}/".startswith(f"{database.path}/"):
                raise Mistake("the warehouse lies inside this folder. Move one.", "databases", name, "path")
        for name, report in self.reports.items():
            report._name = name
            if name in taken:
                raise Mistake(f"`{name}` belongs to the table `{taken[name]}`. Rename the report.", "reports", name)
        return self

    @model_validator(mode="after")
    def _check_reports(self, info: ValidationInfo) -> Self:
        """Find each report's inputs, and put `reports` in an order in which each comes after those that it reads."""
        root = (info.context or {}).get("root")
        known = self.declared_names
        for name, report in self.reports.items():
            declared = self.tables.get(report.table or "")
            try:
                report.compile(declared.columns if declared else (), Path(root, STATE_FOLDER) if root else None)
            except Mistake as mistake:
                raise Mistake(str(mistake), "reports", name, *mistake.keys) from None
            if report.table and not any(one.name == report.table for one in self.table_ids(report.table)):
                require_among(report.table, [*self.tables, *self.reports], "a table", "reports", name, "table")
            for reference in report.query.references if report.sql else ():
                if len(reference.parts) == 1 and (table := reference.parts[0]) not in known:
                    cure = "Any other table is written with its namespace."
                    problem = f"`{table}` is not a table or a report. {suggest(table, known)} {cure}"
                    raise Mistake(problem, "reports", name, "sql")
            report._inputs = sorted({self.plain_name(reference.parts) for reference in report.query.references})
        try:
            order = list(TopologicalSorter({n: r.inputs for n, r in self.reports.items()}).static_order())
        except CycleError as error:
            cycle = error.args[1][::-1]
            problem = f"reports cannot read each other in a circle: {' reads '.join(cycle)}. Remove one of these."
            raise Mistake(problem, "reports", cycle[0]) from None
        self.reports = {name: self.reports[name] for name in order if name in self.reports}
        return self

    @model_validator(mode="after")
    def _choose_threads(self) -> Self:
        if "threads" not in self.model_fields_set and self.warehouse.startswith("s3://"):
            self.threads = THREADS_ON_S3
        return self

    @model_validator(mode="after")
    def _check_spark(self) -> Self:
        for key in self.spark:
            if "." not in key:
                require_among(key, ("master", "remote"), "a Spark setting", "spark", key)
        refuse_secrets(self.spark, "spark")
        self.spark = {key if key.startswith("spark.") else f"spark.{key}": value for key, value in self.spark.items()}
        return self

    @model_validator(mode="after")
    def _check_shares(self) -> Self:
        if self.shares and not (self.lake_formation and self.catalog.type == "glue"):
            raise Mistake("sharing needs a glue catalog and `lake_formation.pipeline_role`.", "shares")
        shareable = {name: list(table.columns) for name, table in self.tables.items()}
        shareable |= {name: report.columns for name, report in self.reports.items()}
        for name, share in self.shares.items():
            share.check_names(name, shareable, self.databases)
        return self

    @model_validator(mode="after")
    def _check_runner(self) -> Self:
        """Refuse a project that a job on other machines could not reach."""
        if not self.runner:
            return self
        if self.catalog.type == "sqlite":
            cure = "Set `catalog: {type: glue}`, or another type."
            raise Mistake(f"a job cannot reach a sqlite catalog. {cure}", "runner")
        places = {("warehouse",): self.warehouse} if self.catalog.type in ("glue", "jdbc", "hive", "nessie") else {}
        sources = {("tables", name, "source", "path"): table.source.path for name, table in self.tables.items()}
        databases = {("databases", name, "path"): database.path for name, database in self.databases.items()}
        for keys, place in (*places.items(), *sources.items(), *databases.items()):
            if place and not place.startswith("s3://"):
                raise Mistake("the runner's job cannot reach a local folder. Write s3://bucket/prefix.", *keys)
        return self
