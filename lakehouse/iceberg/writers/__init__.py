"""Every write of rows: `append`, `upsert` and `replace`, by the writer that `choose` picks.

`interface.py` says what each does. `arrow_writer.py` is the quick one, and `merge_writer.py` takes what that cannot.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import pyarrow as pa

from lakehouse.columns import column_types
from lakehouse.iceberg import scan, sql
from lakehouse.iceberg.lake import Lake
from lakehouse.iceberg.snapshots import Snapshot, StoredTable
from lakehouse.iceberg.writers import retyping
from lakehouse.iceberg.writers.arrow_writer import ArrowWriter, destination, takes_deletes
from lakehouse.iceberg.writers.interface import Rows, Writer
from lakehouse.iceberg.writers.merge_writer import MergeWriter
from lakehouse.iceberg.writers.retyping import Retyped
from lakehouse.model import Commit, TableState

__all__ = ["ArrowWriter", "MergeWriter", "Writer", "append", "choose", "replace", "stamp", "upsert"]

WRITER = "write.lakehouse.writer"
"""A table with `merge` in this property is left to Iceberg's own writer."""
# Only Spark's writer follows these table properties.
SPARKS_SETTINGS = re.compile(
    r"write\.(format|data|location|object-storage|folder-storage|target-file|parquet\.(bloom|page|row-group-limit)"
    r"|delete\.(format|parquet|target-file))"
)
MAX_SEARCHED_ROWS, MAX_SEARCHED_FILES = 100_000_000, 2_000
"""One task looks for an upsert's keys. In a larger table, Spark shares that out."""


def choose(
    lake: Lake,
    base: StoredTable,
    rows: Rows | None = None,
    key: Sequence[str] = (),
    branch: str | None = None,
    retyped: Retyped | None = None,
    may_copy: bool = False,
) -> Writer:
    """Return the writer for these rows, or for rows that tasks will hold. Give a `key` if rows are deleted by it.

    With `may_copy`, the write can remove rows by copying their files, and so needs no position deletes.
    """
    if retyped:  # Spark would overwrite whatever is committed meanwhile, which is worse than any setting ignored
        is_arrows = _can_write(lake, retyped.table)
    else:
        is_arrows = (
            (rows is None or isinstance(rows, pa.Table))
            and _can_write(lake, base)
            and _has_plain_settings(base)
            and _can_rewrite_manifests(base)
            and (not (key or may_copy) or _can_search(lake, base, key))
            and (may_copy or not key or takes_deletes(base))
        )
    return (ArrowWriter if is_arrows else MergeWriter)(lake, base, branch)


def append(
    lake: Lake, base: StoredTable, rows: Rows, commit: Commit, claim: str | None = None, branch: str | None = None
) -> Snapshot:
    """Add rows: see `Writer.append`."""
    return choose(lake, base, rows, branch=branch).append(rows, commit, claim)


def stamp(lake: Lake, base: StoredTable, commit: Commit, branch: str | None = None) -> Snapshot:
    """Make a snapshot that only records `commit`."""
    return append(lake, base, pa.table({}), commit, branch=branch)


def upsert(
    lake: Lake,
    base: StoredTable,
    rows: Rows,
    key: Sequence[str],
    commit: Commit,
    keep: Mapping[str, str] | None = None,
    unless_equal: str | None = None,
    branch: str | None = None,
) -> Snapshot:
    """Update, insert and delete rows by their key: see `Writer.upsert`."""
    return choose(lake, base, rows, key, branch).upsert(rows, key, commit, keep, unless_equal)


def replace(
    lake: Lake,
    base: StoredTable,
    rows: Rows | None,
    commit: Commit,
    keys: Rows | None = None,
    retype: bool = False,
    state: TableState | None = None,
    branch: str | None = None,
) -> Snapshot:
    """Put these rows, or none, in place of all the table's, or of those that match one of `keys`.

    With `retype`, the same commit gives the table the rows' columns, and sets `state`. Its earlier snapshots stay.
    """
    rows, retyped = pa.table({}) if rows is None else rows, None
    if retype:
        frame = sql.frame(lake.spark, rows) if isinstance(rows, pa.Table) else rows
        retyped = retyping.plan(base, frame, (state or TableState(role=base.role)).written())
    if keys is None:
        return choose(lake, base, rows, (), branch, retyped).replace(rows, commit, retyped=retyped)
    in_spark = next((part for part in (rows, keys) if not isinstance(part, pa.Table)), None)
    return choose(lake, base, in_spark, keys.schema.names, branch, may_copy=True).replace(rows, commit, keys)


def _can_write(lake: Lake, stored: StoredTable) -> bool:
    """Whether Arrow can write files that are valid in the table, and PyIceberg can commit them."""
    return (
        lake.metadata.writer is not None
        and stored.iceberg.metadata.format_version == 2
        and not any(key.startswith("encrypt") for key in stored.properties)
        and len(stored.partitions) == len(stored.iceberg.spec().fields)
        and all(part.column in stored.columns for part in stored.partitions)
        and not any(pa.types.is_floating(stored.columns[part.column]) for part in stored.partitions)
        and all(kind == column_types.stored(kind) for kind in stored.columns.values())
        and (place := destination(lake, stored)).store.reaches(place.folder)
    )


def _has_plain_settings(stored: StoredTable) -> bool:
    return (
        stored.properties.get(WRITER) != "merge"
        and not any(map(SPARKS_SETTINGS.match, stored.properties))
        and stored.properties.get("write.parquet.compression-codec", "zstd") == "zstd"
        and stored.iceberg.sort_order().is_unsorted
        and all(field.optional for field in stored.iceberg.schema().fields)
    )


def _can_rewrite_manifests(stored: StoredTable) -> bool:
    """PyIceberg cannot describe the partitions of a file whose partition column has been dropped."""
    specs, fields = stored.iceberg.specs(), stored.iceberg.schema().field_ids
    lost = {number for number, spec in specs.items() if any(field.source_id not in fields for field in spec.fields)}
    return not (lost and any(entry.data_file.spec_id in lost for entry in scan.entries(stored)))


def _can_search(lake: Lake, stored: StoredTable, key: Sequence[str]) -> bool:
    """Whether one task can find the key's rows. Arrow tells 0.0 from -0.0."""
    types, store = {name.lower(): kind for name, kind in stored.columns.items()}, scan.store(lake.config)
    return (
        not any(pa.types.is_floating(types[name.lower()]) or types[name.lower()].num_fields for name in key)
        and stored.total("records") <= MAX_SEARCHED_ROWS
        and stored.total("data-files") <= MAX_SEARCHED_FILES
        and scan.is_readable(stored)
        and all(store.reaches(entry.data_file.file_path) for entry in scan.entries(stored))
    )
