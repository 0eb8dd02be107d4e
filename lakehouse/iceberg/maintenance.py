"""Iceberg's maintenance procedures, each under the maintenance retry policy."""

import logging
from collections.abc import Collection, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from lakehouse.iceberg import registry, sql, tasks
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.retry import retrying

logger = logging.getLogger(__name__)
EVERY_FILE_WITH_DELETES = {"delete-file-threshold": 1}


def rewrite_files(lake: Lake, table: str, options: Mapping[str, object], where: str | None = None) -> int:
    """Compact, and say how many data files went. Without partial progress, a failed commit fails the call."""
    listed = _map({"min-input-files": 2, **options})
    scope = {"where": sql.text(where)} if where else {}
    return sum(
        row["rewritten_data_files_count"] for row in _call(lake, "rewrite_data_files", table, options=listed, **scope)
    )


def rewrite_deletes(lake: Lake, table: str) -> None:
    """Drop the deletes that refer to data files which are gone."""
    if lake.table(table).total("delete-files"):
        _call(lake, "rewrite_position_delete_files", table, options=_map({"rewrite-all": "true"}))


def rewrite_manifests(lake: Lake, table: str, specs: Sequence[int] = ()) -> None:
    """Rewrite those of some partition specs, or of all."""
    for spec in specs or lake.table(table).iceberg.specs():
        _call(lake, "rewrite_manifests", table, spec_id=spec)


def expire_snapshots(
    lake: Lake, table: str, before: datetime | None = None, ids: Collection[int] = (), **options: object
) -> None:
    """Remove the snapshots that were made before that moment or have these ids, and the files that only they need."""
    options["older_than"] = _moment(before or datetime.fromtimestamp(0, UTC))
    if ids:
        options["snapshot_ids"] = f"array({', '.join(f'{one}L' for one in ids)})"
    stored = lake.table(table)
    with tasks.for_few_rows(lake, stored.total("data-files") + stored.total("delete-files")):
        _call(lake, "expire_snapshots", table, stream_results="true", **options)


def remove_orphans(lake: Lake, table: str, before: datetime) -> None:
    if other := registry.lodger(lake, lake.table(table)):
        logger.warning("%s: no orphans are removed, since %s lies in the same folder.", table, other)
        return
    _call(lake, "remove_orphan_files", table, older_than=_moment(before), prefix_listing="true", stream_results="true")


def _call(lake: Lake, procedure: str, table: str, **arguments: object) -> list[Any]:
    if lake.can.does_upkeep:
        return []
    policy = lake.config.retry.maintenance
    return retrying(lake, table, lambda: lake.call(procedure, table, **arguments).collect(), policy)[0]


def _map(options: Mapping[str, object]) -> str:
    return f"map({sql.texts(part for pair in options.items() for part in pair)})"


def _moment(moment: datetime) -> str:
    return f"TIMESTAMP '{moment.isoformat()}'"
