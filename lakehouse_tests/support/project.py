"""A project in a temporary folder, and the files of the inventory example."""

import json
from datetime import datetime, timedelta
from functools import cached_property, partial
from pathlib import Path
from unittest import mock

import yaml
from click.testing import CliRunner

from lakehouse import load_config, sync
from lakehouse.cli import lakehouse
from lakehouse.columns.column_types import spell
from lakehouse.iceberg.lake import Lake
from lakehouse.replicate.apply import merge
from lakehouse.replicate.ingest import raw_log
from lakehouse.replicate.schema import alter
from lakehouse.sources.files.listing import Landing
from lakehouse.sources.lookup import Sources

PRODUCTS = {
    "key": ["product_id"],
    "sequence_by": "last_update_time",
    "columns": {
        "product_id": "bigint",
        "category": "string",
        "product_name": "string",
        "quantity_available": "bigint",
        "last_update_time": "timestamp",
    },
    "partition_by": ["category", "bucket(16, product_id)"],
}
NOTES = {"key": ["id"], "columns": {"id": "int", "note": "string"}}
REPORT = {
    "table": "products",
    "group_by": ["category"],
    "measures": {"product_count": "count(*)", "units_available": "sum(quantity_available)"},
}
QUICK = {"first_wait_seconds": 0.05, "max_wait_seconds": 0.5}
LOAD = "LOAD00000001.csv"
FIRST, SECOND, THIRD, FOURTH = (f"20240612-10{minute:02}00000.csv" for minute in range(1, 5))
HEADER = "op,product_id,category,product_name,quantity_available,last_update_time\n"


def change(op, key, quantity, second=0, category="Toys", day="2024-06-12"):
    return f"{op},{key},{category},Item {key},{quantity},{day} {timedelta(hours=10, seconds=second)}\n"


THREE_ROWS = {LOAD: change("I", 1, 10) + change("I", 2, 20) + change("I", 3, 30, category="Food")}


def ingest(lake, table):
    """Take a table's new changes into its raw log, as a sync's first step does."""
    source = Sources(lake).source_of(table.database)
    return raw_log.take(lake, table, partial(source.read, alter.apply_settings(lake, table)))


def logged_days_ago(days):
    """A patch under which the raw log takes changes by an earlier clock."""

    class Then(datetime):
        @classmethod
        def now(cls, zone=None):
            return datetime.now(zone) - timedelta(days=days)

    return mock.patch.object(raw_log, "datetime", Then)


class Project:
    """One table, called `products` whatever its columns."""

    def __init__(self, root: Path, table=None, **top):
        root.mkdir(parents=True, exist_ok=True)
        self.root, self.file = root, root / "lakehouse.yaml"
        table = dict(table or PRODUCTS)
        table["source"] = {"path": "landing/products", "settle_seconds": 0, **table.get("source", {})}
        reports = {"inventory_report": REPORT} if "category" in table["columns"] else {}
        retry = {"merge": QUICK, "maintenance": QUICK}
        self.document = {"tables": {"products": table}, "reports": reports, "retry": retry, **top}
        self.edit()

    def edit(self, source=None, **table):
        self.document["tables"]["products"] |= table
        self.document["tables"]["products"]["source"] |= source or {}
        self.file.write_text(yaml.safe_dump(json.loads(json.dumps(self.document)), sort_keys=False))
        vars(self).pop("lake", None)

    @property
    def config(self):
        return load_config(self.file)

    @cached_property
    def lake(self):
        return Lake(self.config)

    @property
    def table(self):
        return self.config.tables["products"]

    @property
    def landing(self):
        return Landing(self.config, self.table.source)

    def path(self, name):
        return self.root / "landing" / "products" / name

    def land(self, files):
        for name, content in files.items():
            self.path(name).parent.mkdir(parents=True, exist_ok=True)
            self.path(name).write_bytes(content.encode() if isinstance(content, str) else content)

    def run(self, *arguments, status=0):
        arguments = ["--config", str(self.file), *map(str, arguments)]
        result = CliRunner().invoke(lakehouse, arguments, catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    def json(self, *arguments, status=0):
        return json.loads(self.run(*arguments, "--format", "json", status=status).stdout)

    def sync(self, files=None, status=0):
        self.land(files or {})
        return self.run("sync", status=status)

    def ingest(self, files=None):
        self.land(files or {})
        return ingest(self.lake, self.table)

    def merge(self, files=None):
        """A sync without Dagster, checks and reports."""
        self.ingest(files)
        return merge.merge(self.lake, self.table)

    def sql(self, query):
        return [tuple(row) for row in self.lake.spark.sql(query).collect()]

    def rows(self, table="products"):
        return sorted(self.sql(f"SELECT * FROM {table}"), key=repr)

    def quantities(self):
        rows = self.sql("SELECT product_id, quantity_available FROM products")
        assert len(rows) == len(dict(rows)), rows
        return dict(rows)

    def columns(self, table="products"):
        return {name: spell(kind) for name, kind in self.lake.table(table).columns.items()}

    def failed_checks(self, files=None):
        """Sync, and return what each failed check says."""
        self.land(files or {})
        result = sync(self.config).tables["products"]
        assert not result.errors, result.errors
        return {finding.check: finding.description for finding in result.findings if not finding.passed}

    def held(self):
        return self.json("status")[0]["held_files"]

    def quarantine(self):
        return self.sql("SELECT file, line, raw, reason FROM products_quarantine ORDER BY 1, 2")

    def snapshot(self, table="products"):
        return self.lake.table(table).current_id

    def commits(self):
        """Changes whenever anything at all is committed to any table."""
        stored = filter(
            None,
            map(self.lake.find, [*self.table.iceberg_tables, self.table.database.state_store, *self.config.reports]),
        )
        return [table.iceberg.metadata_location for table in stored]
