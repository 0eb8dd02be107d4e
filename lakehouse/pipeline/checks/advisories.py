"""The checks that block nothing: held files, quarantine and file health. None needs Spark."""

from lakehouse.config import Table
from lakehouse.iceberg.lake import Lake
from lakehouse.pipeline.checks.finding import Finding
from lakehouse.pipeline.intake import quarantine
from lakehouse.pipeline.status import Intake
from lakehouse.pipeline.upkeep.health import file_health

SHOWN_FILES = 10


def check_intake(table: Table, found: Intake) -> list[Finding]:
    listed = " ".join(f"{path}: {reason}." for path, reason in sorted(found.held.items())[:SHOWN_FILES])
    held = f"{len(found.held)} held. {listed} After a fix, run `lakehouse replay {table.name}`."
    emptied = (
        f"{table.source.path} has been emptied, and no rows were deleted. If the source was truncated, "
        f"run `lakehouse reload {table.name}`."
    )
    return [
        Finding(
            "no_held_files", not found.held, held if found.held else "No file is held.", {"held_files": len(found.held)}
        ),
        Finding("landing_not_emptied", not found.is_emptied, emptied if found.is_emptied else "No sign of a truncate."),
    ]


def check_quarantine(lake: Lake, table: Table) -> Finding:
    rows = quarantine.count(lake, table)
    if not rows:
        return Finding("is_empty", True, "No row is in quarantine.", {"rows": 0})
    first = lake.table(table.quarantine).iceberg.scan(selected_fields=("file", "line", "reason"), limit=1).to_arrow()
    example = "{file}, line {line}: {reason}".format(**first.to_pylist()[0])
    cure = f"See them all in {table.quarantine}. After a fix, run `lakehouse replay {table.name}`."
    return Finding("is_empty", False, f"{rows} rows are in quarantine, such as {example}. {cure}", {"rows": rows})


def check_files(lake: Lake, table: Table) -> Finding:
    """Upkeep acts at the limit, so only twice the limit means that it is not keeping up."""
    health = file_health(lake.table(table.name), table)
    passed = health.new_files <= 2 * health.allowed_new_files and not (
        health.needs_rewrite and health.deleted_share > 2 * table.upkeep.max_deleted_share
    )
    description = f"{health.data_files} data files and {health.delete_files} delete files."
    cure = "" if passed else f" They slow readers down. Run `lakehouse compact {table.name}`."
    return Finding(
        "file_health", passed, description + cure, {k: v for k, v in health._asdict().items() if k != "needs_rewrite"}
    )
