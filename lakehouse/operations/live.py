"""What an operator does about a live source: have tables read from it again, or detach from it."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

from lakehouse.config import Database, Table
from lakehouse.config.base import suggest
from lakehouse.errors import ConfigError
from lakehouse.iceberg.lake import Lake
from lakehouse.model import StoreState
from lakehouse.model.capture import Attachment, Followed
from lakehouse.operations.operation import Done, Operation
from lakehouse.pipeline import sync
from lakehouse.replicate.state.store import Store
from lakehouse.sources.live import attachment
from lakehouse.sources.live.live_source import LiveSource
from lakehouse.sources.live.server import Server
from lakehouse.sources.lookup import Sources
from lakehouse.wording import some_of


def obstacles(lake: Lake, database: Database) -> list[str]:
    """Return each of the server's settings, and of our rights, that is in the way. Raises if the log is lost."""
    held = Store(lake, database).state.attachment
    server = attachment.server_of(lake, database)
    with server.session():
        if held and held.position:
            attachment.require_log(database, server, held)
        return server.obstacles([one for one in server.outlines().values() if database.is_wanted(one.name)], bool(held))


def unfollowed(lake: Lake, database: Database) -> list[str]:
    """Say how each table is kept current whose changes the log does not carry."""
    source = LiveSource(lake, database)
    tables = [table for table in source.tables().found.values() if isinstance(table, Table)]
    return [finding.description for finding in map(source.check_current, tables) if finding.figures]


def resync(sources: Sources, names: Sequence[str], replaces: bool = False) -> Operation:
    """Plan to read tables, or whole databases, from the source again. With `replaces`, they are loaded afresh."""
    lake, chosen = sources.lake, dict[str, list[str]]()
    for table in sources.select(names):
        chosen.setdefault(_with_url(lake, table.database.name).name, []).append(table.name)
    tables = some_of([name for members in chosen.values() for name in members])
    effect = "replaces every row" if replaces else "logs what differs"
    warnings = [
        "It brings back what was rolled back, and erased rows that had no key, if the source has them."
    ] * replaces

    def run() -> Done:
        lines = []
        for name, members in chosen.items():
            lines += make_due(lake, name, members, "that was asked for", name in names, replaces, is_approved=True)
        return Done(lines, sync.sync(sources, names))

    return Operation([f"This reads {tables} from the source again, and {effect}.", *warnings], run)


def make_due(
    lake: Lake,
    name: str,
    tables: Collection[str],
    cause: str,
    is_whole: bool = False,
    replaces: bool = False,
    is_approved: bool = False,
) -> list[str]:
    """Store that the tables are due. For a whole database whose log is lost, start on a new one."""
    database = lake.config.databases[name]
    with _locked(lake, database) as (store, server):
        held, followed = store.state.attachment, store.state.followed_as(database.is_live)
        if not database.is_live:  # a table may have been synced before it had a `url`
            followed = {name: Followed(id="", server="") for name in tables} | followed
        is_lost = is_whole and held and held.position and (held.is_detached or attachment.why_lost(server, held))
        due = {
            name: one.due_again(cause).but(is_approved=is_approved or one.is_approved)
            for name, one in followed.items()
            if name in tables or is_lost
        }
        state = StoreState(
            followed={
                name: one.but(is_loaded=False, is_asked_for=True) if replaces and name in tables else one
                for name, one in due.items()
            }
        )
        if is_lost:
            state.attachment = Attachment(name=server.name)
        if due or is_lost:
            store.save(state)
    return [f"{name}: its log is followed afresh from here"] if is_lost else []


def detach(sources: Sources, name: str) -> Operation:
    """Plan to drop what we have created in the source. The tables stay."""
    lake, database = sources.lake, _with_url(sources.lake, name)
    if not database.is_live:
        raise ConfigError(f"{name} comes from files, so we have made nothing in its source.")
    server = attachment.server_of(lake, database)
    with server.session():
        made = server.footprint() or "nothing"

    def run() -> Done:
        with _locked(lake, database) as (store, server):
            if held := store.state.attachment:  # first, so that no sync takes the slot's absence for an accident
                store.save(
                    StoreState(attachment=held.model_copy(update={"is_detached": True, "position": held.position or 1}))
                )
            server.detach()
        return Done([f"{name}: detached"])

    return Operation([f"This stops following {name}, and drops what we made there: {made}. Its tables stay here."], run)


def _with_url(lake: Lake, name: str) -> Database:
    databases = lake.config.databases
    if name not in databases and name not in lake.config.tables:
        raise ConfigError(f"`{name}` is not a database. {suggest(name, databases)}")
    if name not in databases or not databases[name].url:
        raise ConfigError(f"{name} comes from files alone. Give its database a `url`, or see `lakehouse reload`.")
    return databases[name]


@contextmanager
def _locked(lake: Lake, database: Database) -> Iterator[tuple[Store, Server]]:
    server = attachment.server_of(lake, database)
    with server.session():
        server.lock(wait=True)
        yield server.store.reload(), server
