"""The tables' status in Prometheus's text format."""

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime

from lakehouse.cli.overview import Status


def _seconds(time: str | None) -> float | None:
    return datetime.fromisoformat(time).timestamp() if time else None


GAUGES: dict[str, tuple[str, Callable[[Status], float | None]]] = {
    "healthy": ("Whether `status --check` passes for the table.", lambda one: one["healthy"]),
    "lag_seconds": ("The wait of the oldest landed change that is not in the table.", lambda one: one["lag_seconds"]),
    "source_lag_seconds": ("The lag behind the source's commit time.", lambda one: one["source_lag_seconds"]),
    "merged_timestamp_seconds": ("When the table was last merged.", lambda one: _seconds(one["merged_at"])),
    "source_commit_timestamp_seconds": (
        "When the source committed the table's newest change.",
        lambda one: _seconds(one["source_committed_at"]),
    ),
    "pending_files": ("Landed files that no sync has looked at.", lambda one: one["pending_files"]),
    "held_files": ("Landed files that could not be taken.", lambda one: len(one["held_files"])),
    "quarantined_rows": ("Rows that could not be taken.", lambda one: one["quarantined_rows"]),
    "failed_checks": ("Checks that fail now.", lambda one: len(one["failed_checks"])),
    "audit_waiting": ("Whether a batch has failed its audit.", lambda one: one["audit_waiting"]),
    "data_files": ("The table's data files.", lambda one: (one["file_health"] or {}).get("data_files")),
    "delete_files": ("The table's delete files.", lambda one: (one["file_health"] or {}).get("delete_files")),
    "cut": ("The number of the latest cut of the table's database.", lambda one: one.get("cut")),
}


def prometheus(tables: Sequence[Status]) -> Iterator[str]:
    """Yield the lines. A table that cannot be read has only `healthy`."""
    for name, (meaning, figure) in GAUGES.items():
        yield f"# HELP lakehouse_{name} {meaning}"
        yield f"# TYPE lakehouse_{name} gauge"
        for table in tables:
            if (name == "healthy" or "error" not in table) and (value := figure(table)) is not None:
                label = table["table"].replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
                yield f'lakehouse_{name}{{table="{label}"}} {value + 0}'
