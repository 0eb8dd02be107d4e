"""What we ask of a catalog without Spark.

REST goes through PyIceberg's catalog. The other directories look a table's metadata file up themselves, for two things
that PyIceberg lacks: all tables' files in one call, and a load that does not fetch and parse an unchanged file again
(0.06 ms against 3 ms on a local disk, at 50 snapshots; on S3, a request).
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from pyiceberg.table import Table as IcebergTable

from lakehouse.config import Config
from lakehouse.iceberg.catalogs.access import Access


class Directory(ABC):
    def __init__(self, config: Config, access: Access) -> None:
        self.config, self.access = config, access

    def is_reachable(self) -> bool:
        """Whether Python can reach the catalog as it is configured. If not, Spark is asked."""
        return True

    @abstractmethod
    def load(self, namespace: str, name: str) -> IcebergTable | None:
        """Return the table as it is now, if it exists."""

    def names(self, prefix: str) -> list[str]:
        """Return the full names of the tables in each namespace that starts with `prefix`."""
        locations = self.locations(prefix)
        assert locations is not None, "a directory gives either names or locations"
        return list(locations)

    def locations(self, prefix: str) -> dict[str, str] | None:
        """Return the same tables with their metadata files, or None if that would take a call for each table."""
        return None

    def has_namespace(self, namespace: str) -> bool | None:
        """Whether it exists, even without tables. None leaves the question to Spark."""
        return None


class WritableDirectory(Directory):
    """One whose commits can exclude Spark's."""

    def is_writable(self) -> bool:
        """Whether they do, as it is configured."""
        return True

    @abstractmethod
    def swap(self, namespace: str, name: str, replaced: str, table: IcebergTable) -> None:
        """Point the name at the table's metadata file. `replaced` is the one that `load` has just found there.

        Raises CommitFailedException if it no longer is.
        """

    @abstractmethod
    def remove(self, namespace: str, name: str) -> None:
        """Take a table out of the catalog, and leave its files."""


def location_in(parameters: Mapping[str, str]) -> str | None:
    """Return the metadata file that a Hive or Glue table's parameters name, if it is an Iceberg table."""
    return parameters.get("metadata_location") if parameters.get("table_type", "").lower() == "iceberg" else None
