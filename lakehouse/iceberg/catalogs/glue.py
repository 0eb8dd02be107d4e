"""AWS Glue's Data Catalog."""

import threading
from collections.abc import Iterable
from functools import cached_property
from typing import Any

from pyiceberg.exceptions import CommitFailedException
from pyiceberg.table import Table as IcebergTable
from pyiceberg.table.metadata import TableMetadata
from pyiceberg.types import IcebergType, ListType, MapType, StructType

from lakehouse.aws import sdk
from lakehouse.aws.clients import paged
from lakehouse.config import Config
from lakehouse.errors import LakehouseError
from lakehouse.iceberg.catalogs.access import Access
from lakehouse.iceberg.catalogs.directory import WritableDirectory, location_in

KEPT_FIELDS = ("Name", "Description", "Owner", "TableType")
TYPES = {"long": "bigint", "time": "string", "uuid": "string", "timestamptz": "timestamp", "fixed": "binary"}
"""Those that Glue spells otherwise than Iceberg."""
_session_lock = threading.Lock()  # boto3's clients may be shared by threads, but its sessions may not


class Glue(WritableDirectory):
    def __init__(self, config: Config, access: Access) -> None:
        super().__init__(config, access)
        self._account: dict[str, Any] = {"CatalogId": account} if (account := access.java.get("glue.id")) else {}
        self._loaded = threading.local()

    def load(self, namespace: str, name: str) -> IcebergTable | None:
        try:
            table = self._client.get_table(**self._account, DatabaseName=namespace, Name=name)["Table"]
        except self._client.exceptions.EntityNotFoundException:
            return None
        vars(self._loaded)[f"{namespace}.{name}"] = table
        if location := location_in(table.get("Parameters", {})):
            return self.access.table_at(location)
        raise LakehouseError(f"Glue's {namespace}.{name} is not an Iceberg table. Drop it, or use another name.")

    def locations(self, prefix: str) -> dict[str, str]:
        client, account = self._client, self._account
        databases = [database["Name"] for database in paged(client.get_databases, "DatabaseList", **account)]
        return {
            f"{database}.{table['Name']}": location
            for database in databases
            if database.startswith(prefix)
            for table in paged(client.get_tables, "TableList", **account, DatabaseName=database)
            if (location := location_in(table.get("Parameters", {})))
        }

    def has_namespace(self, namespace: str) -> bool:
        try:
            return bool(self._client.get_database(**self._account, Name=namespace))
        except self._client.exceptions.EntityNotFoundException:
            return False

    def is_writable(self) -> bool:
        return not self.config.catalog.lock_table  # with one, Spark commits without a version, and we take no lock

    def swap(self, namespace: str, name: str, replaced: str, table: IcebergTable) -> None:
        """Update the version that this thread loaded, keeping what people have typed into Glue's console."""
        old, errors = vars(self._loaded).pop(f"{namespace}.{name}", {}), self._client.exceptions
        overtaken = CommitFailedException(f"another commit to {namespace}.{name} came first")
        if location_in(old.get("Parameters", {})) != replaced:
            raise overtaken
        storage = old.get("StorageDescriptor", {})
        columns = _columns(table.metadata, storage.get("Columns", ()))
        pointers = {"metadata_location": table.metadata_location, "previous_metadata_location": replaced}
        new = {key: old[key] for key in KEPT_FIELDS if old.get(key)} | {
            "Parameters": old["Parameters"] | pointers,
            "StorageDescriptor": storage | {"Columns": columns, "Location": table.location()},
        }
        skips = self.access.java.get("glue.skip-archive", "true").lower() == "true"
        try:
            self._client.update_table(
                **self._account, DatabaseName=namespace, TableInput=new, VersionId=old["VersionId"], SkipArchive=skips
            )
        except (errors.ConcurrentModificationException, errors.EntityNotFoundException) as error:
            raise overtaken from error

    def remove(self, namespace: str, name: str) -> None:
        self._client.delete_table(**self._account, DatabaseName=namespace, Name=name)

    @cached_property
    def _client(self) -> Any:
        java = self.access.java
        if not self.access.assumes_role:
            return sdk.Address(
                "glue", java["client.region"], java.get("glue.endpoint"), self.config.aws.profile
            ).client()
        with _session_lock:
            return sdk.client(self.access.session, "glue", java.get("glue.endpoint"))


def _columns(metadata: TableMetadata, described: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return Glue's list of the columns: the current ones and then any earlier, each with what was said of it."""
    before, current = {_field_id(column): column for column in described}, metadata.schema()
    columns: dict[str, dict[str, Any]] = {}
    for schema in (current, *metadata.schemas):
        for field in schema.fields:
            if field.name not in columns:
                old = before.get(str(field.field_id)) or before.get(field.name.lower(), {})
                own = {"id": field.field_id, "optional": field.optional, "current": schema is current}
                notes = old.get("Parameters", {}) | {f"iceberg.field.{key}": str(own[key]).lower() for key in own}
                columns[field.name] = {"Name": field.name, "Type": _type(field.field_type), "Parameters": notes}
                if comment := field.doc or old.get("Comment"):
                    columns[field.name]["Comment"] = comment
    return list(columns.values())


def _type(kind: IcebergType) -> str:
    if isinstance(kind, ListType):
        return f"array<{_type(kind.element_type)}>"
    if isinstance(kind, MapType):
        return f"map<{_type(kind.key_type)},{_type(kind.value_type)}>"
    if isinstance(kind, StructType):
        return f"struct<{','.join(f'{field.name}:{_type(field.field_type)}' for field in kind.fields)}>"
    return TYPES.get(str(kind).partition("[")[0], str(kind).replace(" ", ""))


def _field_id(column: dict[str, Any]) -> str:
    """An edit in the console may have left the column only its name."""
    return str(column.get("Parameters", {}).get("iceberg.field.id", column["Name"].lower()))
