"""The real thing: a project that is driven as a user would, and read with PyIceberg."""

from dataclasses import asdict

from click.testing import CliRunner
from pyiceberg.table import ALWAYS_TRUE

from lakehouse.cli import lakehouse
from lakehouse_tests.model.definition import Settings, plain
from lakehouse_tests.model.source import FORBIDDEN_KIND
from lakehouse_tests.support.project import Project

KEPT_HOURS = 48
SPARK = {
    "spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1",
    "spark.sql.shuffle.partitions": 1,
    "spark.sql.codegen.wholeStage": "false",  # compiling a query takes longer than running it on ten rows
}
REPORT = {
    "table": "products",
    "group_by": ["kind"],
    "measures": {"rows": "count(*)", "checksum": "sum(id + coalesce(seq, 0))"},
}


class Warehouse(Project):
    def __init__(self, root, features):
        table = {"key": ["id"], **asdict(Settings()), "history": "history" in features}
        table["upkeep"] = {"snapshot_days": KEPT_HOURS / 24, "raw_log_days": 1 if "retention" in features else None}
        if "audit" in features:
            table["audit"] = {"rules": {"allowed": f"kind != '{FORBIDDEN_KIND}'"}}
        super().__init__(root, table, reports={"report": REPORT}, spark=SPARK)

    def command(self, *arguments, succeeds=True):
        """Status 3 counts as success: it only says that the input needs a look."""
        arguments = ["--config", str(self.file), *map(str, arguments)]
        result = CliRunner().invoke(lakehouse, arguments, catch_exceptions=False)
        assert result.exit_code in ((0, 3) if succeeds else (1,)), f"exit {result.exit_code}: {result.output}"
        return result.output

    def read(self, table, order, where=ALWAYS_TRUE):
        rows = self.lake.table(table).iceberg.scan(where).to_arrow().to_pylist()
        rows = [{name: plain(value) for name, value in row.items() if not name.startswith("_cdc_")} for row in rows]
        return sorted(rows, key=lambda row: row[order])

    def quarantined(self):
        rows = self.lake.table("products_quarantine").iceberg.scan(selected_fields=("file", "line")).to_arrow()
        return sorted((row["file"], row["line"]) for row in rows.to_pylist())
