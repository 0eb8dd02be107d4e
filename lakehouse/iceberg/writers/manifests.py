"""Write the manifests of a snapshot, without Spark: what each new file holds, and which files stay and go.

PyIceberg's own snapshot producers write no delete files. They also copy the table's whole metadata many times, so
that with 300 snapshots an append of theirs takes over three times as long.
"""

import re
import uuid
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import pyarrow as pa
from pyiceberg.conversions import to_bytes
from pyiceberg.manifest import (
    DataFile,
    DataFileContent,
    FileFormat,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
)
from pyiceberg.table.snapshots import Operation, Snapshot, SnapshotSummaryCollector, Summary, update_snapshot_summaries
from pyiceberg.typedef import Record
from pyiceberg.types import LongType, NestedField, StringType
from pyiceberg.utils.truncate import truncate_upper_bound_binary_string, truncate_upper_bound_text_string

from lakehouse.iceberg import scan
from lakehouse.iceberg.arrow.bounds import from_footer
from lakehouse.iceberg.arrow.file_reader import PATH_ID, POSITION_ID
from lakehouse.iceberg.arrow.file_writer import WrittenFile
from lakehouse.iceberg.snapshots import StoredTable, arrow_type
from lakehouse.iceberg.writers.manifest_files import write_list, write_manifest

METRICS = "write.metadata.metrics"
# Iceberg keeps statistics for this many fields, and for any other that is named.
INFERRED_STATISTICS = 100
ALWAYS_MERGED_ENTRIES, MAX_MERGED_ENTRIES = 8, 1000
"""A manifest with more is left as it is, since each commit that took it in would write them all again."""
Measured = Mapping[str, tuple[NestedField, str]]
"""The columns that get statistics, each with Iceberg's metrics mode."""
POSITION_COLUMNS: Measured = {"pos": (NestedField(POSITION_ID, "pos", LongType()), "full")}


def write_snapshot(
    table: StoredTable,
    now: StoredTable,
    parent: Snapshot | None,
    added: Sequence[WrittenFile],
    removed: Collection[str],
    summary: Summary,
) -> Snapshot:
    """Write the manifests of the snapshot that follows `parent`, and return it. The files were written for `table`."""
    metadata, io, locations = now.iceberg.metadata, now.iceberg.io, now.iceberg.location_provider()
    snapshot_id, sequence_number, name = metadata.new_snapshot_id(), metadata.next_sequence_number(), uuid.uuid4()
    # A manifest has files of one kind and one partition spec.
    new = defaultdict[tuple[bool, int], list[DataFile]](list)
    old = defaultdict[tuple[bool, int], list[ManifestFile]](list)
    measured = _measured(table)
    for file in (_described(file, measured, table.iceberg.spec().spec_id) for file in added):
        new[file.content == DataFileContent.DATA, file.spec_id].append(file)
    for manifest in scan.manifests_of(io, parent) if parent else ():
        if manifest.has_added_files() or manifest.has_existing_files():
            old[manifest.content == ManifestContent.DATA, manifest.partition_spec_id].append(manifest)

    totals, manifests, schema = SnapshotSummaryCollector(), list[ManifestFile](), table.iceberg.schema()
    for number, group in enumerate(dict.fromkeys([*new, *old])):
        (_, spec_id), rewritten = group, _to_rewrite(now, old[group], removed, len(new[group]))
        if not (added or removed):  # so that a purge need only stamp: a deleted file's entry keeps its bounds
            rewritten = [manifest for manifest in old[group] if manifest.deleted_files_count]
        if new[group] or rewritten:
            spec = now.iceberg.specs()[spec_id]
            entries = [
                ManifestEntry(ManifestEntryStatus.ADDED, snapshot_id, sequence_number, sequence_number, file)
                for file in new[group]
            ]
            for file in new[group]:
                totals.add_file(file, schema, spec)
            for one in (entry for manifest in rewritten for entry in scan.entries_of(io, manifest)):
                status, made_by = ManifestEntryStatus.EXISTING, one.snapshot_id
                if one.data_file.file_path in removed:
                    status, made_by = ManifestEntryStatus.DELETED, snapshot_id
                    totals.remove_file(one.data_file, schema, spec)
                entries.append(
                    ManifestEntry(status, made_by, one.sequence_number, one.file_sequence_number, one.data_file)
                )
            location = locations.new_metadata_location(f"{name}-m{number}.avro")
            manifests.append(write_manifest(io, location, schema, spec, entries, snapshot_id, sequence_number))
        manifests += [manifest for manifest in old[group] if manifest not in rewritten]

    parent_id = parent.snapshot_id if parent else None
    listing = locations.new_metadata_location(f"snap-{snapshot_id}-0-{name}.avro")
    write_list(io, listing, manifests, snapshot_id, parent_id, sequence_number)
    # PyIceberg adds up the totals of any operation but a compaction.
    counted = Summary(Operation.OVERWRITE, **totals.build(), **summary.additional_properties)
    counted = update_snapshot_summaries(counted, parent.summary if parent else None)
    return Snapshot.model_validate(
        {
            "snapshot-id": snapshot_id,
            "parent-snapshot-id": parent_id,
            "sequence-number": sequence_number,
            "manifest-list": listing,
            "summary": Summary(summary.operation, **counted.additional_properties),
            "schema-id": metadata.current_schema_id,
        }
    )


def _to_rewrite(
    now: StoredTable, manifests: Sequence[ManifestFile], removed: Collection[str], added: int
) -> list[ManifestFile]:
    """Return the manifests that lose a file, and those that the new one takes in.

    It takes in each that is no larger than itself. So a reader opens few, and an entry is written only a few times.
    """

    def size(manifest: ManifestFile) -> int:
        return (manifest.added_files_count or 0) + (manifest.existing_files_count or 0)

    def loses_a_file(manifest: ManifestFile) -> bool:
        return any(entry.data_file.file_path in removed for entry in scan.entries_of(now.iceberg.io, manifest))

    merges = added and now.properties.get("commit.manifest-merge.enabled", "true").lower() == "true"
    rewritten, entries = [], added
    for one in sorted(manifests, key=size):
        is_small = size(one) <= min(max(entries, ALWAYS_MERGED_ENTRIES), MAX_MERGED_ENTRIES)
        if (merges and is_small) or (removed and loses_a_file(one)):
            rewritten.append(one)
            entries += size(one)
    return rewritten


def _measured(stored: StoredTable) -> Measured:
    """Return the top-level columns that get statistics, as the table's properties ask."""
    fields = {}
    for place, field in enumerate(stored.iceberg.schema().fields):
        inferred = "truncate(16)" if place < INFERRED_STATISTICS else "none"
        default = stored.properties.get(f"{METRICS}.default", inferred)
        mode = stored.properties.get(f"{METRICS}.column.{field.name}", default).lower()
        if field.field_type.is_primitive and mode != "none":
            fields[field.name] = field, mode
    return fields


def _described(file: WrittenFile, measured: Measured, spec_id: int) -> DataFile:
    """Describe a file from its footer.

    PyIceberg's own function takes a row group without bounds, as Arrow writes for long texts, for one without values.
    """
    footer, data = file.footer, file.deletes_from
    groups = [footer.row_group(number) for number in range(footer.num_row_groups)]
    sizes, values, nulls, lower, upper = {}, {}, {}, {}, {}
    if data:  # equal bounds are how readers know that it is for this one data file
        measured, spec_id = POSITION_COLUMNS, data.spec_id
        lower[PATH_ID] = upper[PATH_ID] = data.url.encode()
    for place in range(footer.num_columns):
        column = footer.schema.column(place)
        if column.path != column.name or column.name not in measured:
            continue
        field, mode = measured[column.name]
        chunks = [group.column(place) for group in groups]
        found = [chunk.statistics for chunk in chunks]
        sizes[field.field_id] = sum(chunk.total_compressed_size for chunk in chunks)
        values[field.field_id] = footer.num_rows
        if not all(one and one.has_null_count for one in found):
            continue
        nulls[field.field_id] = sum(one.null_count for one in found)
        with_values = [one for one, group in zip(found, groups, strict=True) if one.null_count < group.num_rows]
        kind, is_bounded = arrow_type(field.field_type), with_values and all(one.has_min_max for one in with_values)
        # A footer does not count NaN, which sorts above every bound.
        if is_bounded and mode != "counts" and not pa.types.is_floating(kind):
            least = min(from_footer(one.min_raw, kind) for one in with_values)
            greatest = max(from_footer(one.max_raw, kind) for one in with_values)
            if isinstance(field.field_type, StringType):
                least, greatest = least.decode(), greatest.decode()
            least, greatest = _truncated(least, greatest, mode)
            lower[field.field_id] = to_bytes(field.field_type, least)  # type: ignore[arg-type]
            if greatest is not None:
                upper[field.field_id] = to_bytes(field.field_type, greatest)  # type: ignore[arg-type]
    firsts = (group.column(0) for group in groups)
    described = DataFile.from_args(
        content=DataFileContent.POSITION_DELETES if data else DataFileContent.DATA,
        file_path=file.url,
        file_format=FileFormat.PARQUET,
        partition=Record(*file.partition),
        record_count=footer.num_rows,
        file_size_in_bytes=file.size,
        column_sizes=sizes,
        value_counts=values,
        null_value_counts=nulls,
        lower_bounds=lower,
        upper_bounds=upper,
        split_offsets=[
            one.dictionary_page_offset if one.has_dictionary_page else one.data_page_offset for one in firsts
        ],
    )
    described.spec_id = spec_id
    return described


def _truncated(least: Any, greatest: Any, mode: str) -> tuple[Any, Any]:
    width = re.fullmatch(r"truncate\((\d+)\)", mode)
    if not (width and isinstance(least, str | bytes)):
        return least, greatest
    if isinstance(least, bytes):
        return least[: int(width[1])], truncate_upper_bound_binary_string(greatest, int(width[1]))
    above = truncate_upper_bound_text_string(greatest, int(width[1]))
    # One step above U+D7FF is a surrogate, which UTF-8 lacks.
    return least[: int(width[1])], None if above is None or "\ud800" in above else above
