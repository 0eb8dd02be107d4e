"""Landed files as a `Source`, with their database's server at hand."""

import logging
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from lakehouse.config import Database, Table
from lakehouse.errors import ConfigError, LakehouseError
from lakehouse.iceberg.lake import Lake
from lakehouse.model import fingerprint
from lakehouse.model.capture import Followed
from lakehouse.replicate.ingest.raw_log import Batch
from lakehouse.replicate.logs import Log
from lakehouse.replicate.state.store import Store
from lakehouse.sources.database_schema import DatabaseSchema
from lakehouse.sources.files.file_source import FileSource
from lakehouse.sources.files.file_tables import TableAndFiles
from lakehouse.sources.files.grouping import TableFiles
from lakehouse.sources.live import attachment
from lakehouse.sources.live.live_source import Once
from lakehouse.sources.live.live_tables import (
    is_same_table,
    renamed_columns,
    unconfirmed_columns,
    unprotected_successor,
)
from lakehouse.sources.live.server import Outline
from lakehouse.sources.mended_files.reader import FileReader
from lakehouse.sources.mended_files.visit import FileVisit, has_news
from lakehouse.sources.source import News, UndoneWork

logger = logging.getLogger(__name__)
HELD_SECONDS = 600
"""For this long after a consistent database may let a mend through, that is news."""


class MendedFiles(FileSource):
    """Only tables that have files are replicated, since the connector may leave others out on purpose."""

    def __init__(self, lake: Lake, database: Database, s3: Any = None, snapshot: ExitStack | None = None) -> None:
        """A `snapshot` is left holding one of the source, which follows all that the `last_visit` has taken."""
        super().__init__(lake, database, s3)
        self._snapshot, self._store = snapshot, Store(lake, database)
        self._server = Once(lambda: attachment.server_of(lake, database))
        self._catalog, self._visit, self._changed = Once(self._outlines), Once(self._begin), Once(self._look)
        self._doubted, self._has_doubts = set[str](), False
        self.last_visit: FileVisit | None = None

    def begin_round(self) -> None:
        self._visit()

    def position(self, table: Table) -> str | None:
        visit = self._met(table)
        if visit.is_due(table.name) or (table.name in visit.outlines and not visit.followed[table.name].is_loaded):
            return None
        return fingerprint(super().position(table), table.name in visit.outlines)

    def read(self, log: Log) -> Iterator[Batch]:
        visit = self._met(log.table)
        yield from super().read(log)
        if log.table.knows_key:
            yield from FileReader(visit, log)

    def acknowledge(self, failures: Mapping[str, Exception]) -> None:
        if visit := self._visit.value:
            visit.save()

    def doubt(self, table: Table) -> None:
        if self._visit.value and table.name not in self._doubted and self._met(table).doubt(table):
            self._doubted.add(table.name)
            self._has_doubts = True

    def end_round(self) -> bool:
        goes_on, visit = self._has_doubts, self._visit.value
        self.last_visit, self._visit, self._has_doubts = visit, Once(self._begin), False
        if visit:
            with suppress(LakehouseError), visit:
                if self._snapshot and not goes_on:
                    visit.keep_snapshot(self._snapshot)
        return goes_on

    def has_news(self, table: Table) -> bool:
        return super().has_news(table) or table.name in self._changed()

    def watch(self, bookmark: Mapping[str, Any], undone: UndoneWork, recheck: Collection[str]) -> News:
        news = super().watch(bookmark, undone, recheck)
        try:
            changed = self._changed() if self._lake.metadata.is_readable else {}
        except LakehouseError as error:  # the bookmark must move on, and a sync reports it
            logger.warning("%s: %s", self._database.name, error)
            return news
        work = {name: fingerprint(news.work.get(name), why) for name, why in changed.items()}
        return news._replace(work=news.work | work)

    @cached_property
    def _followed(self) -> dict[str, Followed]:
        return self._store.state.followed_as(is_live=False)

    @cached_property
    def _schema(self) -> DatabaseSchema:
        """The files of a partition that has been dropped stay its table's."""
        catalog = self._catalog()  # first, so that a migration in between is seen by the next sync
        tables = dict(super()._schema.tables)
        for outline in (one for one in catalog.values() if one.name in tables):
            known = self._followed.get(self._database.table_name(outline.name))
            for name in set(known.partitions if known else ()) - tables.keys():
                schema, _, bare = name.partition(".")
                tables[name] = replace(tables[outline.name], schema=schema, name=bare, partition_of=outline.name)
        return DatabaseSchema(tables, renamed=renamed_columns(self._followed, self._by_name_here))

    def _by_name(self) -> dict[str, list[TableFiles]]:
        """A table that was renamed has no files under its new name until it is next written to."""
        found = super()._by_name()
        for old, outline in self._successors.items():
            if old in found:
                place = found[old][0].place.beside(outline.name)
                found.setdefault(self._database.table_name(place.source_name), [TableFiles(place)])
        return found

    def _with_settings(self, own: TableFiles) -> TableAndFiles:
        """Refuse a table from whose source a mend could bring private values."""
        found = super()._with_settings(own)
        table, outline, known = found.table, self._outline(found.table), self._followed.get(found.table.name)
        if outline:
            if known and known.is_loaded:
                mistakes = unconfirmed_columns(table, known, outline)
            else:
                mistakes = unprotected_successor(self._lake, table, outline, self._followed, self._by_name_here)
            for mistake in mistakes:
                raise ConfigError(f"{table.name}: {mistake}")
        return found

    @cached_property
    def _by_name_here(self) -> dict[str, Outline]:
        """The catalog, under both names that a table can get: the files' paths may or may not show its schema."""
        name_of = self._database.table_name
        return {name_of(name): one for full, one in self._catalog().items() for name in (full, full.partition(".")[2])}

    @cached_property
    def _successors(self) -> dict[str, Outline]:
        """What has become of each synced table that was renamed."""
        catalog, logged = self._catalog(), self._grouping.logged
        gone = {name: one for name, one in self._followed.items() if name in logged and name not in self._by_name_here}
        return {name: new for name, one in gone.items() for new in catalog.values() if is_same_table(one, new)}

    def _outline(self, table: Table) -> Outline | None:
        described = self._schema.table(table.id.source_name)
        return self._catalog().get(described.full_name) if described else None

    def _met(self, table: Table) -> FileVisit:
        visit = self._visit()
        visit.meet(table, self._outline(table))
        return visit

    def _outlines(self) -> dict[str, Outline]:
        with self._server().session():
            return self._server().outlines()

    def _begin(self) -> FileVisit:
        with ExitStack() as on_error:
            visit = on_error.enter_context(FileVisit(self._lake, self._server(), self._catalog()))
            visit.begin()
            on_error.pop_all()
        return visit

    def _look(self) -> dict[str, str]:
        """Return a fingerprint of what the catalog gives each table to do."""
        database, server = self._database, self._server()
        limits, work = self._store.state.cutoff.limits, dict[str, str]()
        with server.session():
            for name, known in ((name, one) for name, one in self._followed.items() if one.is_loaded):
                outline, table = self._by_name_here.get(name), database.identify(name)
                if not (table and database.is_wanted(outline.name if outline else table.source_name)):
                    continue
                is_held = known.read_at and name in limits and limits[name].waiting
                is_released = is_held and 0 < time.time() - known.read_at - database.max_lag_seconds < HELD_SECONDS
                if is_released or has_news(server, known, outline):
                    state = outline and (outline.id, outline.definition, outline.facts)
                    work[name] = fingerprint(state, known.model_dump(mode="json"))
        new = (database.table_name(one.name) for one in self._successors.values() if database.is_wanted(one.name))
        return work | {name: fingerprint(name) for name in new if name not in self._grouping.logged}
