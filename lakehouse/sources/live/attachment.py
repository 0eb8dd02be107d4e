"""Our hold on a source's log: its name, making it, and knowing that it still stands."""

import time
from collections.abc import Collection

from lakehouse.config import Database
from lakehouse.config.base import with_environment
from lakehouse.errors import ConfigError, LakehouseError
from lakehouse.iceberg.lake import Lake
from lakehouse.model import Finding, StoreState, fingerprint
from lakehouse.model.capture import Attachment
from lakehouse.replicate.state.store import Store
from lakehouse.sources.live.server import KeptLog, Outline, Server
from lakehouse.sources.schemas import reflection

GB = 10**9


def server_of(lake: Lake, database: Database) -> Server:
    """Return the database's server, not yet connected."""
    url, store = with_environment(database.url or ""), Store(lake, database)
    # Its own name lets other projects follow the same source, and keeps a copy of this one from our slot.
    project = fingerprint(lake.config.warehouse, lake.config.namespace, database.name)[:8]
    name = f"lakehouse_{database.name[:40]}_{project}"
    match reflection.parse_url(url).get_backend_name():
        case "postgresql":
            from lakehouse.sources.live.postgres.server import Postgres

            return Postgres(url, store, name)
        case "mysql" | "mariadb":
            from lakehouse.sources.live.mysql.server import MySQL

            return MySQL(url, store, name)
    other = "" if database.is_live else ". Give any other database's as `schema`."
    raise ConfigError(f"The `url` of {database.name} must start with postgresql://, mysql:// or mariadb://" + other)


def attached(store: Store, server: Server, outlines: Collection[Outline]) -> Attachment:
    """Return the attachment, having made it if this is the first sync. A lost one is never made again unasked."""
    database, attachment = store.database, store.state.attachment
    if attachment and (attachment.position or attachment.is_detached):
        require_log(database, server, attachment)
        return attachment
    if obstacles := server.obstacles(outlines, is_attached=False):
        raise ConfigError(" ".join([f"{database.name} cannot be replicated yet.", *obstacles]))
    if not attachment and server.is_taken():
        raise ConfigError(
            f"The source already has {server.footprint()}, and this warehouse knows nothing of that. If it is left "
            f"from one that was deleted, run `lakehouse detach {database.name}`. If another project uses it, give "
            "this one another `namespace`."
        )
    store.save(StoreState(attachment=(attachment := Attachment(name=server.name, server=server.identity()))))
    server.publish(outlines)
    attachment = attachment.model_copy(update={"position": server.attach(), "taken_at": time.time()})
    store.save(StoreState(attachment=attachment))
    return attachment


def require_log(database: Database, server: Server, attachment: Attachment) -> None:
    """Raise LakehouseError, with the cure, unless the source still has every change that we lack."""
    resync = f"`lakehouse resync {database.name}`"
    if attachment.is_detached:
        raise LakehouseError(f"{database.name} was detached. Remove it from `databases`, or run {resync} to go on.")
    if reason := why_lost(server, attachment):
        raise LakehouseError(
            f"{database.name}: changes are lost to us, as {reason}. If `url` is right, run {resync}, which reads "
            "every table again and logs the differences."
        )


def why_lost(server: Server, attachment: Attachment) -> str | None:
    """Return why the source's log cannot be read from where we stand, as a clause."""
    if server.name != attachment.name and server.footprint():
        return (
            f"this warehouse was moved or copied, and the slot and the publication {attachment.name} may be the "
            "original's. If it was moved, have them dropped"
        )
    if server.identity() != attachment.server:
        return "`url` leads to another server than before, as after a failover"
    return server.why_lost(attachment.position)


def allowed_bytes(database: Database, kept: KeptLog) -> int:
    """Return how much log we may make the source keep."""
    return int(min(database.max_kept_log_gb * GB, (kept.limit or float("inf")) / 2))


def check_kept_log(database: Database, kept: KeptLog) -> Finding:
    """Check that we need less than half of the log that we may."""
    text = f"The source keeps {kept.size / GB:.2f} GB of its log for us."
    if not (is_fine := kept.size <= allowed_bytes(database, kept) / 2):
        text += (
            " Sync more often, mend a table that fails, or end the source's oldest transaction. "
            f"To stop for good, run `lakehouse detach {database.name}`."
        )
    return Finding("log_kept", is_fine, text, {"kept_log_bytes": kept.size})
