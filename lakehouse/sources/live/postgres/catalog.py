"""Outline PostgreSQL's tables from its catalog, and tell from two outlines whether rows have changed unlogged."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from lakehouse.model import fingerprint
from lakehouse.sources.live.postgres.connections import quoted
from lakehouse.sources.live.server import Outline

Query = Callable[..., list[Any]]
INDEXED = """(
    SELECT array_agg(a.attname::text ORDER BY a.attname) FROM pg_index i JOIN pg_attribute a ON a.attrelid = i.indrelid
        AND a.attnum = ANY ((i.indkey::int2[])[0:i.indnkeyatts - 1])
    WHERE i.indrelid = c.oid AND i.indisvalid AND {})"""
RELATIONS = f"""
    SELECT c.oid, coalesce(pg_partition_root(c.oid)::oid, c.oid), n.nspname, c.relname, c.relkind, c.relfilenode,
        c.relpersistence = 'p' AND c.relkind != 'f', c.relreplident = 'f',
        {
    INDEXED.format(
        "CASE c.relreplident WHEN 'i' THEN i.indisreplident WHEN 'd' THEN i.indisprimary AND i.indimmediate END"
    )
},
        {INDEXED.format("i.indisprimary")},
        EXISTS (SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indisprimary AND NOT i.indimmediate),
        ARRAY (SELECT attname::text FROM pg_attribute WHERE attrelid = c.oid AND atthasmissing AND NOT attisdropped),
        pg_has_role(c.relowner, 'USAGE'),
        has_table_privilege(c.oid, 'SELECT') AND has_schema_privilege(n.oid, 'USAGE'), row_security_active(c.oid),
        (SELECT json_agg(json_build_array(attname, attnum, atttypid::int8, atttypmod, attnotnull, attgenerated,
                                          xmin::text) ORDER BY attnum)
         FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped AND NOT c.relispartition)
    FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE (c.relkind IN ('r', 'p') OR c.relispartition AND c.relkind = 'f') AND c.relpersistence != 't'
        AND n.nspname NOT IN ('pg_catalog', 'information_schema')
        AND (%(only)s IS NULL OR c.oid = %(only)s OR c.relispartition AND pg_partition_root(c.oid) = %(only)s::oid)
"""
# Each enum's labels, also under the domains and arrays that are made of it.
LABELS = """
    WITH RECURSIVE made_of(type, enum) AS (
        SELECT oid, oid FROM pg_type WHERE typtype = 'e'
        UNION SELECT t.oid, m.enum FROM made_of m JOIN pg_type t ON m.type IN (t.typelem, t.typbasetype))
    SELECT m.type, array_agg(e.oid || ' ' || e.enumlabel ORDER BY e.oid)
    FROM made_of m JOIN pg_enum e ON e.enumtypid = m.enum GROUP BY 1
"""
# As JSON, since the columns differ between versions.
PUBLICATION = """
    SELECT to_jsonb(p), pg_has_role(p.pubowner, 'USAGE'),
        (SELECT jsonb_object_agg(r.prrelid, to_jsonb(r)) FROM pg_publication_rel r WHERE r.prpubid = p.oid)
    FROM pg_publication p WHERE p.pubname = %s
"""
PUBLISHED_SCHEMAS = """
    SELECT n.nspname, s.oid FROM pg_publication_namespace s JOIN pg_namespace n ON n.oid = s.pnnspid
    WHERE s.pnpubid = %s
"""


class Column(NamedTuple):
    name: str
    number: int
    type: int
    size: int
    not_null: bool
    generated: str
    altered_by: str


class Relation(NamedTuple):
    """A table or a partition."""

    oid: int
    root: int
    schema: str
    name: str
    kind: str
    file: int
    is_logged: bool
    is_full: bool
    identity: list[str] | None
    primary_key: list[str] | None
    is_key_deferrable: bool
    filled: list[str]
    """The columns that were added with a default, which its earlier rows have without having been written."""
    is_owned: bool
    is_readable: bool
    has_policies: bool
    columns: list[list[Any]] | None

    @property
    def sql(self) -> str:
        return f"{quoted(self.schema)}.{quoted(self.name)}"


class Details(NamedTuple):
    root: Relation
    leaves: list[Relation]
    """Those that hold its rows."""
    may_be_published: bool
    """Whether that is possible, and would not make the source refuse its updates."""


class Publication(NamedTuple):
    name: str
    is_ours: bool
    """Whether we create and alter it."""
    settings: Mapping[str, Any]
    """Empty if it does not exist."""
    tables: Mapping[str, Mapping[str, Any]]
    schemas: Mapping[str, int]

    def membership(self, table: Relation) -> str | None:
        """Return what changes if the table leaves it and comes back, or None unless it has all the table's rows."""
        if table.kind == "p" and not self.settings.get("pubviaroot"):
            return None
        if whole := self.settings["oid"] if self.settings.get("puballtables") else self.schemas.get(table.schema):
            return str(whole)
        member = self.tables.get(str(table.oid))
        return str(member["oid"]) if member and not (member.get("prqual") or member.get("prattrs")) else None


def publication(query: Query, version: int, name: str, is_ours: bool) -> Publication:
    for settings, is_owned, tables in query(PUBLICATION, [name]):
        schemas = dict(query(PUBLISHED_SCHEMAS, [settings["oid"]])) if version >= 15 else {}
        return Publication(name, is_ours and is_owned and not settings["puballtables"], settings, tables or {}, schemas)
    return Publication(name, is_ours, {}, {}, {})


def outlines(query: Query, version: int, published: Publication, only: int | None) -> dict[str, Outline]:
    labels, families = dict(query(LABELS)), dict[int, list[Relation]]()
    for relation in map(Relation._make, query(RELATIONS, {"only": only})):
        families.setdefault(relation.root, []).append(relation)
    roots = [one for oid, family in families.items() for one in family if one.oid == oid and one.columns]
    found = (_outline(root, sorted(families[root.oid]), labels, version, published) for root in roots)
    return {outline.name: outline for outline in sorted(found, key=lambda outline: outline.name)}


def _outline(
    root: Relation, family: Sequence[Relation], labels: Mapping[int, list[str]], version: int, published: Publication
) -> Outline:
    columns, leaves = [Column(*one) for one in root.columns or ()], [one for one in family if one.kind != "p"]
    is_full = all(one.is_full for one in family)
    has_stored = version >= 18 and (published.settings.get("pubgencols") == "s" or not published.settings)
    unlogged = [one.name for one in columns if one.generated and not (has_stored and one.generated == "s")]
    why = next(_hazards(root, family, unlogged, version), None)
    # A new partition does not inherit a replica identity, but only a primary key.
    is_fragile = root.kind == "p" and not (root.primary_key and not root.is_key_deferrable)
    details, membership = Details(root, leaves, not (why or is_fragile)), published.membership(root)
    if is_fragile and not (why or (membership and not published.is_ours)):
        why = "its next partition would have no replica identity. Give it a primary key"
    elif published.settings and not (why or membership or (published.is_ours and root.is_owned)):
        add = f"ALTER PUBLICATION {quoted(published.name)} ADD TABLE {root.sql}"
        why = f"the publication lacks it, or has only a part of it. Have its owner run: {add}"
    facts = {
        "log": [membership, is_full, root.identity],
        # Where a publication does not name its tables, one can be unlogged for a while, which only its file shows.
        "altered": fingerprint([one.altered_by for one in columns], str(root.oid) in published.tables or root.file),
        "files": {str(one.oid): one.file for one in leaves},
        "filled": sorted({name for one in leaves for name in one.filled}),
        "labels": sorted({label for one in columns for label in labels.get(one.type, ())}),
    }
    keys = root.identity, root.primary_key, root.is_key_deferrable, is_full
    return Outline(
        name=f"{root.schema}.{root.name}",
        id=str(root.oid),
        columns={one.name: f"{one.number} {one.type}" for one in columns},
        definition=fingerprint([one[:-1] for one in columns], keys),
        facts=facts,
        files=[f"{one.oid} {one.file}" for one in leaves],
        identity=None if is_full else root.identity or root.primary_key or (),
        unlogged=unlogged,
        why_unfollowed=why,
        details=details,
    )


def _hazards(root: Relation, family: Sequence[Relation], unlogged: Sequence[str], version: int) -> Iterator[str]:
    """Yield why the table must not be published. Without a replica identity, the source would refuse its updates."""
    for one in family:
        if not one.is_logged:
            yield f"{one.schema}.{one.name} is unlogged or foreign"
        elif not (one.is_full or (one.identity and one.identity == (root.identity or root.primary_key))):
            cure = f"Give it a primary key, or run: ALTER TABLE {one.sql} REPLICA IDENTITY FULL"
            yield f"{'it' if one is root else one.name} has no replica identity. {cure}"
        elif lacking := [name for name in unlogged if (one.is_full and version >= 18) or name in (one.identity or ())]:
            yield f"its replica identity has the generated column `{lacking[0]}`, which the log lacks"


def may_have_changed(before: Mapping[str, Any], outline: Outline, is_empty: Callable[[str], bool]) -> bool:
    """See `Server`. A table gets a new file in a truncate, which is logged, and in a VACUUM FULL, and in a rewrite."""
    now = outline.facts
    if outline.details.root.kind == "p":  # nothing that happens to a single partition is logged
        is_rewritten = any(now["files"].get(oid) != file for oid, file in before["files"].items())
        is_rewritten = is_rewritten or not all(map(is_empty, now["files"].keys() - before["files"]))
    else:
        is_rewritten = now["files"] != before["files"] and now["altered"] != before["altered"]
    return bool(
        is_rewritten
        or now["log"] != before["log"]
        or {*now["filled"]} - {*before["filled"]}
        or {*before["labels"]} - {*now["labels"]}
    )
