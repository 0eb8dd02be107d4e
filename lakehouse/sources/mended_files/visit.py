"""What a database's catalog says of the tables that its files bring."""

import re
import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace

from lakehouse.config import Table
from lakehouse.formats.deliveries import Delivery
from lakehouse.formats.shape import Shape
from lakehouse.iceberg.lake import Lake
from lakehouse.model import fingerprint
from lakehouse.model.capture import Followed
from lakehouse.replicate import logs
from lakehouse.replicate.logs import Log
from lakehouse.replicate.schema.shapes import shape_of
from lakehouse.sources.live.live_tables import is_same_table, names_here
from lakehouse.sources.live.server import Outline, Server
from lakehouse.sources.live.visit import AWAY, MIGRATED, SCANNED_BYTES, Visit
from lakehouse.sources.schemas import reflection

SAME_TEXT = re.compile(
    r"(\w*text|(var|bp)?char|name|enum|set|jsonb?|xml|uuid|inet\d?|cidr|macaddr8?|ltree|(int[48]|num|date|ts)range)\b"
)
"""The types that are text here, and that files spell as the server does."""
OWN_ENCODING = re.compile(r"(interval|(var)?bit|vector|halfvec)\b")
"""Debezium has one of its own for each of these, but for a single bit."""


class FileVisit(Visit):
    """A table joins it by `meet`, so that a sync of one table need not list the others' files."""

    def __init__(self, lake: Lake, server: Server, catalog: Mapping[str, Outline]) -> None:
        """`catalog` is by the source's names."""
        super().__init__(lake, server, {})
        self._catalog, self._met = catalog, set[str]()

    def begin(self) -> None:
        """Note the tables that have no files yet too, since those may prove older than a migration."""
        self.take_turn()
        address = reflection.parse_url(self.server.url)
        # A copy that was restored elsewhere has the original's identity.
        self.identity = fingerprint(address.host, address.port, address.database, self.server.identity())
        for outline in (one for one in self._catalog.values() if self.database.is_wanted(one.name)):
            self._first_sight(self.database.table_name(outline.name), outline)

    def meet(self, table: Table, outline: Outline | None) -> None:
        """Make the table due if its rows may have changed without the files. The source may not have it at all."""
        with self.in_use:
            name, known = table.name, self.followed.get(table.name)
            if name in self._met:
                return
            if outline:
                self.outlines[name] = outline
                self.followed[name] = self._compared(table, outline, self._first_sight(name, outline))
            elif known:
                self.followed[name] = known.due_again(AWAY).but(definition="")
            self._met.add(name)

    def keep_snapshot(self, holder: ExitStack) -> None:
        """Leave the holder with a snapshot of the source as it is now, for a proof."""
        self.taken_at, self.why_no_snapshot = time.time(), "the source did not answer"
        if not (why := self.server.why_behind()):
            holder.enter_context(self.server.snapshot())
        self.why_no_snapshot = why or ""

    def may_read(self, name: str) -> bool:
        return not is_put_off(self.followed[name], self.server) or self.size(name) <= SCANNED_BYTES

    def delivery(self, batch: int, part: int) -> Delivery:
        return Delivery(is_late=False)

    def is_in_log(self, name: str) -> bool:
        return False

    def columns(self, table: Table) -> dict[str, str]:
        shown = logs.load(self._lake, table).table_columns
        return {there: here for there, here in super().columns(table).items() if here in shown}

    def left_out(self, log: Log) -> dict[str, str]:
        table, known = log.table, self.followed[log.table.name]
        there = {here: name for name, here in names_here(table, known.columns).items()}
        found = {}
        for name in (name for name in log.table_columns if name not in log.definition.privacy.unread):
            if name not in there:  # as one that DMS adds
                found[name] = ""
            elif there[name] in known.withheld and name not in (*table.columns, *log.key):
                found[name] = "no file has had it"
            elif not _is_spelt_alike(table, name):
                found[name] = "files spell its type otherwise than the server"
        return found

    def shape(self, log: Log) -> Shape:
        """The files decide the types, so a value that does not fit its column is a bad row."""
        shape = shape_of(log)
        return replace(shape, declared=frozenset(shape.columns))

    def _first_sight(self, name: str, outline: Outline) -> Followed:
        """Return what is known of the table, which at first is how it is now."""
        known = self.followed.get(name) or Followed(id="", is_due=False)
        if not known.columns:
            earlier = (one.withheld for one in self.followed.values() if one.is_loaded and is_same_table(one, outline))
            self.followed[name] = known.but(
                **_as_it_is(outline), server=self.identity, withheld=next(earlier, list(outline.columns))
            )
        return self.followed[name]

    def _compared(self, table: Table, outline: Outline, known: Followed) -> Followed:
        new, gone = outline.columns.keys() - known.columns, known.columns.keys() - outline.columns
        # A connector that keeps one column out may keep a new one out too.
        is_filtered = known.withheld and (known.is_loaded or gone)
        after = known.with_columns(outline.id, outline.columns).but(
            **_as_it_is(outline),
            key=table.key,
            withheld=[*known.withheld, *sorted(new)] if is_filtered else known.withheld,
            partitions=sorted({*known.partitions, *table.source_schema.partitions}),
        )
        is_rekeyed = known.is_loaded and {table.renamed.get(name, name) for name in known.key} != set(table.key)
        is_migrated = known.id != outline.id or known.has_other_values(outline.columns)
        if is_rekeyed or is_migrated or self.server.may_have_changed(known.facts, outline):
            return after.due_again(MIGRATED)
        return after


def has_news(server: Server, known: Followed, outline: Outline | None) -> bool:
    """Whether a sync would find the table changed in the catalog, or would read it."""
    if not outline:
        return bool(known.definition)
    is_other = (known.id, known.definition) != (outline.id, outline.definition)
    return is_other or server.may_have_changed(known.facts, outline) or (known.is_due and not is_put_off(known, server))


def is_put_off(known: Followed, server: Server) -> bool:
    """Whether a large table waits to be read for its late files: until all should have landed, and then for a while."""
    database, now = server.database, time.time()
    have_landed = known.read_at < known.doubted_at / 1e6 + database.max_lag_seconds <= now
    return known.is_late and not have_landed and now < known.read_at + database.reread_seconds


def _as_it_is(outline: Outline) -> dict[str, object]:
    return {
        "id": outline.id,
        "definition": outline.definition,
        "columns": dict(outline.columns),
        "facts": outline.facts,
    }


def _is_spelt_alike(table: Table, column: str) -> bool:
    kind, definition = table.source_schema.types.get(column, ""), table.source_schema.definitions.get(column, "")
    if kind in ("string", "array<string>"):
        return bool(SAME_TEXT.match(definition))
    return kind == "boolean" or not OWN_ENCODING.match(definition)
