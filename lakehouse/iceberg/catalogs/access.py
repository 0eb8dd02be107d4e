"""Reach a catalog's files and services from Python, as whoever Spark reaches them."""

import threading
from contextlib import suppress
from functools import cached_property
from typing import Any

from cachetools import LRUCache
from pyiceberg.catalog.noop import NoopCatalog
from pyiceberg.io import ARROW_FILE_IO, PY_IO_IMPL
from pyiceberg.serializers import FromInputFile, ToOutputFile
from pyiceberg.table import StaticTable
from pyiceberg.table import Table as IcebergTable
from pyiceberg.table.metadata import TableMetadata

from lakehouse.aws import clients, sdk
from lakehouse.config import Config
from lakehouse.iceberg.arrow.file_store import UNIQUE_NAME, FileStore
from lakehouse.iceberg.catalogs.file_io import StoreIO
from lakehouse.iceberg.catalogs.properties import ROLE, access_properties

KEPT_SNAPSHOTS = 50_000  # a parsed file's size goes by its snapshots, at a few kilobytes each
SNAPSHOTS_PER_SCHEMA = 20  # what the rest of the file weighs
_parsed = LRUCache[str, TableMetadata](KEPT_SNAPSHOTS, lambda metadata: len(metadata.snapshots) + SNAPSHOTS_PER_SCHEMA)
_parsed_lock = threading.Lock()


class Access:
    """A catalog's properties and credentials, and the metadata files that they open."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._io: StoreIO | None = None

    @cached_property
    def java(self) -> dict[str, str]:
        """The catalog's properties, as Spark has them."""
        return access_properties(self._config)

    @cached_property
    def session(self) -> Any:
        """A boto3 session, in the role that the catalog assumes if there is one."""
        region = self.java.get(ROLE + "region") or self.java.get("client.region") or clients.region(self._config)
        own = sdk.session(self._config.aws.profile, region)
        if not self.assumes_role:
            return own
        request = {
            "RoleArn": self.java[ROLE + "arn"],
            "RoleSessionName": self.java.get(ROLE + "session-name", "lakehouse"),
            "DurationSeconds": int(self.java.get(ROLE + "timeout-sec", 3600)),
            "ExternalId": self.java.get(ROLE + "external-id"),
            "Tags": [
                {"Key": key.removeprefix(ROLE + "tags."), "Value": value}
                for key, value in self.java.items()
                if key.startswith(ROLE + "tags.")
            ],
        }
        sts = own.client("sts", endpoint_url=clients.endpoint(self._config, "sts"))
        return sdk.role_session(sts, {key: value for key, value in request.items() if value}, region)

    @property
    def assumes_role(self) -> bool:
        return ROLE + "arn" in self.java

    def file_properties(self) -> dict[str, str]:
        """Return how PyIceberg reaches the warehouse's files at present. Credentials among them may expire."""
        config = self._config
        properties = {key: value for key, value in self.java.items() if key.startswith(("s3.", "client."))}
        if config.uses_aws:
            properties["s3.region"] = self.java.get(ROLE + "region") or self.java["client.region"]
        # PyArrow takes a profile only from the environment, which is not ours to change, and no role's external id.
        if (config.aws.profile or self.assumes_role) and "s3.access-key-id" not in properties:
            properties = clients.credentials(self.session) | properties
        return properties | {PY_IO_IMPL: ARROW_FILE_IO}

    @property
    def io(self) -> StoreIO:
        """The access to files. If the catalog says how S3 is reached, PyArrow does that."""
        if self._io and not (self._config.aws.profile or self.assumes_role):  # only their credentials expire
            return self._io
        config, properties, io = self._config, self.file_properties(), self._io
        if io is None or io.properties != properties:
            is_plain = not any(key.startswith(("s3.", "client.")) for key in config.catalog.properties)
            store = FileStore(clients.address(config, "s3") if config.uses_aws and is_plain else None)
            io = self._io = StoreIO(properties, store)
        return io

    def table_at(self, location: str) -> IcebergTable:
        """Return the table that a metadata file describes."""
        with _parsed_lock:
            metadata = _parsed.get(location)
        return self._table(location, metadata or FromInputFile.table_metadata(self.io.new_input(location)))

    def write(self, location: str, metadata: TableMetadata) -> IcebergTable:
        """Write a new metadata file, and return the table that it describes."""
        ToOutputFile.table_metadata(metadata, self.io.new_output(location))
        return self._table(location, metadata)

    def _table(self, location: str, metadata: TableMetadata) -> IcebergTable:
        if UNIQUE_NAME.search(location):
            with _parsed_lock, suppress(ValueError):  # it is too large
                _parsed[location] = metadata
        return StaticTable(("static-table", location), metadata, location, self.io, NoopCatalog("static-table"))
