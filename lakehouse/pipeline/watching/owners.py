"""Whom a landed file wakes, judged by its path and the catalog. The sync judges again, with the source's schema."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from lakehouse.config import Database
from lakehouse.iceberg.lake import Lake
from lakehouse.pipeline import catalogued, databases
from lakehouse.pipeline.intake import backlog
from lakehouse.pipeline.transactions import cutoff
from lakehouse.sources.discovery.places import Place, locate_all, topic_folder
from lakehouse.sources.dms.names import TRANSACTIONS
from lakehouse.sources.listing import LandedFile, Landing

# Besides a table's name, there are these to wake. No table can be called any of them.
EVERY_TABLE, NEW_TABLES, CUT = "*", "+", "|"


class Owners:
    """Make a new one for each tick."""

    def __init__(self, lake: Lake, database: Database, s3: Any = None) -> None:
        self._s3 = s3
        self._lake = lake
        self._database = database

    @cached_property
    def tables(self) -> set[str]:
        """Those that have been synced before."""
        return set(catalogued.names(self._lake, self._database))

    @cached_property
    def has_new_transactions(self) -> bool:
        return not self._lake.metadata.is_readable or cutoff.has_news(self._lake, self._database, self._s3)

    def places(self, paths: Iterable[str]) -> dict[str, Place]:
        return locate_all(paths, lambda name: databases.table_name(self._database, name) in self.tables)

    def of(self, path: str, place: Place | None, is_new_series: bool) -> str | None:
        """Return whom the file wakes, if anyone."""
        if TRANSACTIONS.search(path):
            return EVERY_TABLE
        if place is None and self._database.consistent and (topic_folder(path) or "").endswith(".transaction"):
            return CUT
        if place is None:  # the source's schema may know it, which is worth one try
            return NEW_TABLES if is_new_series else None
        if not databases.is_wanted(self._database, place.source_name):
            return None
        name = databases.table_name(self._database, place.source_name)
        return name if name in self.tables else NEW_TABLES

    def of_untaken(self, files: Sequence[LandedFile], place: Place | None, is_new_series: bool) -> str | None:
        """Return whom these files of one series wake, if the ledger lacks any of them."""
        lake, owner = self._lake, self.of(files[0].path, place, is_new_series)
        if owner == CUT:  # no ledger has these files
            return CUT if self.has_new_transactions else None
        if place is None or owner not in self.tables:
            return owner
        if catalogued.place_of(lake, self._database, owner) != place:
            return EVERY_TABLE  # it has moved, or has a namesake, and only a whole listing tells which
        table = databases.as_last_synced(lake, self._database, place)
        own = [file._replace(path=file.path.removeprefix(f"{place.folder}/")) for file in files]
        return owner if backlog.of(lake, table, Landing(lake.config, table.source, listed=own)).pending else None
