"""Write manifests and manifest lists of format 2, in PyIceberg's schemas.

fastavro encodes them, since PyIceberg's own encoder took a third of a small sync, and makes no delete manifest.
"""

import io
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import fastavro
from pydantic_core import to_json
from pyiceberg.io import FileIO
from pyiceberg.manifest import (
    DATA_FILE_TYPE,
    MANIFEST_LIST_FILE_SCHEMAS,
    PARTITION_FIELD_SUMMARY_TYPE,
    DataFileContent,
    ManifestContent,
    ManifestEntry,
    ManifestEntryStatus,
    ManifestFile,
    construct_partition_summaries,
    data_file_with_partition,
    manifest_entry_schema_with_data_file,
)
from pyiceberg.partitioning import PartitionSpec
from pyiceberg.schema import Schema
from pyiceberg.types import MapType, StructType
from pyiceberg.utils.schema_conversion import AvroSchemaConversion

from lakehouse.iceberg import scan

FILE_FIELDS = [field.name for field in DATA_FILE_TYPE[2].fields]
MAP_FIELDS = [field.name for field in DATA_FILE_TYPE[2].fields if isinstance(field.field_type, MapType)]
ENTRY_FIELDS = ("status", "snapshot_id", "sequence_number", "file_sequence_number")


def write_manifest(
    files: FileIO,
    location: str,
    schema: Schema,
    spec: PartitionSpec,
    entries: Sequence[ManifestEntry],
    snapshot_id: int,
    sequence_number: int,
) -> ManifestFile:
    """Write a manifest of data files, or one of delete files. Each entry must have its sequence numbers."""
    avro, partition_names = _entry_schema(spec.partition_type(schema))
    content = ManifestContent.DATA if entries[0].data_file.content == DataFileContent.DATA else ManifestContent.DELETES
    header = {
        "schema": schema.model_dump_json(),
        "partition-spec": to_json(spec.fields).decode(),
        "partition-spec-id": str(spec.spec_id),
        "content": content.name.lower(),
    }
    length = _write(files, location, avro, (_record(entry, partition_names) for entry in entries), header)

    counts: dict[str, int] = {}
    for status in ManifestEntryStatus:
        rows = [entry.data_file.record_count for entry in entries if entry.status == status]
        counts |= {f"{status.name.lower()}_files_count": len(rows), f"{status.name.lower()}_rows_count": sum(rows)}
    live = [entry for entry in entries if entry.status != ManifestEntryStatus.DELETED]
    scan.remember_entries(location, live)
    return ManifestFile.from_args(
        2,
        manifest_path=location,
        manifest_length=length,
        partition_spec_id=spec.spec_id,
        content=content,
        sequence_number=sequence_number,
        min_sequence_number=min((entry.sequence_number or 0 for entry in live), default=sequence_number),
        added_snapshot_id=snapshot_id,
        partitions=construct_partition_summaries(spec, schema, [entry.data_file.partition for entry in entries]),
        **counts,
    )


def write_list(
    files: FileIO,
    location: str,
    manifests: list[ManifestFile],
    snapshot_id: int,
    parent_id: int | None,
    sequence_number: int,
) -> None:
    """Write a snapshot's manifest list."""

    def record(manifest: ManifestFile) -> dict[str, Any]:
        parts = [_by_name(one, PARTITION_FIELD_SUMMARY_TYPE) for one in manifest.partitions or ()]
        return _by_name(manifest, MANIFEST_LIST_FILE_SCHEMAS[2]) | {
            "partitions": None if manifest.partitions is None else parts
        }

    header = {"snapshot-id": snapshot_id, "parent-snapshot-id": parent_id or "null", "sequence-number": sequence_number}
    _write(files, location, _list_schema(), map(record, manifests), header)
    scan.remember_manifests(location, manifests)


def _record(entry: ManifestEntry, partition_names: Sequence[str]) -> dict[str, Any]:
    file = entry.data_file
    described = {name: getattr(file, name) for name in FILE_FIELDS}
    described["file_format"] = file.file_format.value
    described["partition"] = {name: file.partition[place] for place, name in enumerate(partition_names)}
    for name in MAP_FIELDS:
        if described[name] is not None:
            described[name] = [{"key": key, "value": value} for key, value in described[name].items()]
    return {name: getattr(entry, name) for name in ENTRY_FIELDS} | {"data_file": described}


def _by_name(record: object, kind: Schema | StructType) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in kind.fields}


def _write(files: FileIO, location: str, schema: Any, records: Iterable[Any], header: Mapping[str, object]) -> int:
    """Return the file's size."""
    content, texts = io.BytesIO(), {key: str(value) for key, value in header.items()}
    fastavro.writer(content, schema, records, "deflate", metadata=texts | {"format-version": "2"})
    with files.new_output(location).create(overwrite=True) as stream:
        stream.write(content.getvalue())
    return content.tell()


@lru_cache(maxsize=256)
def _entry_schema(partition: StructType) -> tuple[Any, list[str]]:
    """Return the Avro schema of a manifest's entries, and the partition's fields as Avro spells them."""
    entry = manifest_entry_schema_with_data_file(2, data_file_with_partition(partition, 2))
    avro: Any = AvroSchemaConversion().iceberg_to_avro(entry, "manifest_entry")
    (of_partition,) = (field for field in avro["fields"][-1]["type"]["fields"] if field["name"] == "partition")
    return fastavro.parse_schema(avro), [field["name"] for field in of_partition["type"]["fields"]]


@lru_cache(maxsize=1)
def _list_schema() -> Any:
    avro: Any = AvroSchemaConversion().iceberg_to_avro(MANIFEST_LIST_FILE_SCHEMAS[2], "manifest_file")
    return fastavro.parse_schema(avro)
