"""A project whose one database has only a URL."""

import os
from contextlib import closing
from functools import cached_property

import yaml

import lakehouse
from lakehouse.iceberg.lake import Lake
from lakehouse.replicate.state.store import Store
from lakehouse_tests.databases.comparable import comparable
from lakehouse_tests.support.project import QUICK, Project


class Live:
    """`database` is a `Postgres` or a `MySQL` of `lakehouse_tests.databases`."""

    run, json, sql = Project.run, Project.json, Project.sql

    def __init__(self, root, database, top=None, **settings):
        root.mkdir(parents=True, exist_ok=True)
        self.root, self.file, self.database = root, root / "lakehouse.yaml", database
        self.top, self.settings = {"retry": {"merge": QUICK}, **(top or {})}, {}
        os.environ["SHOP_URL"] = database.url
        self.edit(url="${env:SHOP_URL}", **settings)

    def edit(self, **settings):
        self.settings |= settings
        self.file.write_text(yaml.safe_dump({"databases": {"shop": self.settings}, **self.top}))
        vars(self).pop("lake", None)

    @property
    def config(self):
        return lakehouse.load_config(self.file)

    @cached_property
    def lake(self):
        return Lake(self.config)

    @property
    def state(self):
        return Store(self.lake, self.lake.config.databases["shop"]).state

    def source(self, *statements):
        """Run statements in the source, and return the last one's rows."""
        with closing(self.database.connect()) as session:
            return [session.run(statement) for statement in statements][-1]

    def sync(self, *statements, status=0):
        if statements:
            self.source(*statements)
        return self.run("sync", status=status)

    def name(self, table):
        return f"shop_{self.database.schema}.{table}"

    def log(self, table):
        return f"lakehouse_{self.name(table)}_raw_cdc"

    def rows(self, table, columns="*"):
        return sorted(self.sql(f"SELECT {columns} FROM {self.name(table)}"), key=repr)

    def assert_equal(self, *tables):
        for table in tables:
            ours = self.lake.read(self.name(table)).toArrow()
            theirs = self.source(f"SELECT {', '.join(ours.column_names)} FROM {table}")
            assert all(len(row) == ours.num_columns for row in self.source(f"SELECT * FROM {table} LIMIT 1"))
            assert _sorted(row.values() for row in ours.to_pylist()) == _sorted(theirs), table


def _sorted(rows):
    return sorted(([comparable(value) for value in row] for row in rows), key=repr)
