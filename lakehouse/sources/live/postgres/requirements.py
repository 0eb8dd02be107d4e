"""What PostgreSQL must be set to, and what our user must be allowed, each with the cure for a DBA."""

from collections.abc import Collection, Iterator

from lakehouse.sources.live.postgres.catalog import Publication, Query
from lakehouse.sources.live.postgres.connections import quoted
from lakehouse.sources.live.server import Outline
from lakehouse.wording import some_of

OLDEST_VERSION = 14
FACTS = """
    SELECT current_setting('wal_level'), pg_is_in_recovery(), current_user, current_database(),
        rolsuper OR rolreplication
            OR EXISTS (SELECT FROM pg_roles g WHERE g.rolname = 'rds_replication' AND pg_has_role(g.oid, 'MEMBER')),
        has_database_privilege(current_database(), 'CREATE'),
        current_setting('max_replication_slots')::int, (SELECT count(*) FROM pg_replication_slots),
        current_setting('max_wal_senders')::int, (SELECT count(*) FROM pg_stat_replication)
    FROM pg_roles WHERE rolname = current_user
"""


def creation(name: str, version: int, outlines: Collection[Outline] = ()) -> str:
    """Return the statement that creates a publication of those tables that may be in one."""
    tables = ", ".join(f"ONLY {one.details.root.sql}" for one in outlines if one.details.may_be_published)
    options = "publish_via_partition_root = true" + (", publish_generated_columns = stored" if version >= 18 else "")
    return f"CREATE PUBLICATION {quoted(name)}{f' FOR TABLE {tables}' if tables else ''} WITH ({options});"


def incomplete(published: Publication) -> str | None:
    """Return the statement that a publication needs if it leaves some kinds of change out."""
    is_whole = all(published.settings.get(f"pub{kind}", True) for kind in ("insert", "update", "delete", "truncate"))
    return (
        None
        if is_whole
        else f"ALTER PUBLICATION {quoted(published.name)} SET (publish = 'insert, update, delete, truncate');"
    )


def unmet(
    query: Query, version: int, published: Publication, outlines: Collection[Outline], new_slots: int
) -> Iterator[str]:
    """Yield each obstacle. A load needs a slot of its own for a moment, beside the lasting one."""
    level, is_standby, user, database, may_replicate, may_create, max_slots, slots, max_senders, senders = query(FACTS)[
        0
    ]
    user = quoted(user)
    if version < OLDEST_VERSION:
        yield f"The server is PostgreSQL {version}, and {OLDEST_VERSION} or later is needed."
    if is_standby:
        yield "The server is a standby. Give the primary's URL."
    if level != "logical":
        yield (
            f"`wal_level` is {level}. Run: ALTER SYSTEM SET wal_level = logical; and restart the server. On RDS and "
            "Aurora, set `rds.logical_replication` to 1 in the parameter group, and on Cloud SQL the flag "
            "`cloudsql.logical_decoding` to on."
        )
    for setting, limit, needed in (
        ("max_replication_slots", max_slots, slots + new_slots),
        ("max_wal_senders", max_senders, senders + 2),
    ):
        if limit < needed:
            yield (
                f"`{setting}` is {limit}. Run: ALTER SYSTEM SET {setting} = {needed}; and restart the server. RDS, "
                "Aurora and Cloud SQL have it under the same name."
            )
    if not may_replicate:
        yield (
            f"The user may not replicate. Run: ALTER ROLE {user} REPLICATION; or on RDS and Aurora: "
            f"GRANT rds_replication TO {user};"
        )
    roots = [one.details.root for one in outlines]
    for schema in sorted({quoted(root.schema) for root in roots if not root.is_readable}):
        yield (
            f"The user may not read every table. Run: GRANT USAGE ON SCHEMA {schema} TO {user}; "
            f"GRANT SELECT ON ALL TABLES IN SCHEMA {schema} TO {user}; or `exclude` the others."
        )
    if hidden := [root.sql for root in roots if root.has_policies]:
        yield f"Row security hides rows of {some_of(hidden)}. Run: ALTER ROLE {user} BYPASSRLS; or `exclude` them."
    may_publish = may_create and all(one.details.root.is_owned for one in outlines if one.details.may_be_published)
    if not (published.settings or (published.is_ours and may_publish)):
        yield (
            f"The user may not publish the tables of {database}. Have their owner run: "
            f"{creation(published.name, version, outlines)} Or name an existing one in `publication`."
        )
    if statement := incomplete(published):
        yield f"The publication leaves some changes out. Run: {statement}"
