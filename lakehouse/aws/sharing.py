"""The producer's side of sharing: the difference between `shares:` and Lake Formation, and making it so."""

from dataclasses import dataclass

from lakehouse.aws import grants
from lakehouse.aws.errors import aws_errors
from lakehouse.aws.grants import EVERYONE, Piece
from lakehouse.aws.lake_formation import LakeFormation
from lakehouse.config import Config
from lakehouse.errors import ConfigError


@dataclass(frozen=True)
class Plan:
    prepare: list[Piece]
    """First, so that the pipeline never loses access."""
    remove: list[Piece]
    """Before anything is added, so that narrowing never leaves a wider grant behind."""
    add: list[Piece]
    owned: list[Piece]
    """What we will have made, once this is applied."""
    wider: list[Piece]
    """Grants that we did not make, and that let a principal read more than its share. They are left alone."""

    @property
    def changes(self) -> list[str]:
        steps = (("+", self.prepare), ("-", self.remove), ("+", self.add))
        return [f"{sign} {piece}" for sign, pieces in steps for piece in pieces]


def plan(config: Config) -> Plan:
    if not config.lake_formation:
        raise ConfigError("Sharing needs `lake_formation.pipeline_role` and a glue catalog in lakehouse.yaml.")
    with aws_errors("Reading the shared tables (have they been synced?) and Lake Formation"):
        api = LakeFormation(config)
        locations = {share.table: api.location_of(share.table) for share in config.shares.values()}
        wanted, owned = grants.shared(config), api.owned()
        state = api.state(owned)

    # A location is covered by any registered prefix of it.
    registered = tuple(f"{piece.name.rstrip('/')}/" for piece in state if piece.kind == "location")
    prepare = [
        piece
        for piece in grants.foundation(config, locations)
        if not (f"{piece.name}/".startswith(registered) if piece.kind == "location" else grants.is_met(piece, state))
    ]
    guarded = {("table", table) for table in locations} | ({("database", config.namespace)} if locations else set())
    open_to_all = sorted(piece for piece in state if piece.to == EVERYONE and (piece.on, piece.name) in guarded)
    stale = [piece for piece in reversed(owned) if piece not in wanted and grants.overlapping(piece, state)]
    left = state - {found for piece in stale for found in grants.overlapping(piece, state)}
    add = [piece for piece in wanted if not grants.is_met(piece, left)]
    readers = {to for share in config.shares.values() for to in share.principals}
    private = {"*", *(name for table in config.tables.values() for name in table.iceberg_tables[1:])}
    wider = [
        piece
        for piece in sorted(left)
        if piece.kind == "grant"
        and piece.on == "table"
        and piece.to in readers
        and piece.permission in ("SELECT", "ALL")
        and (piece.name in private or any(_exceeds(piece, share) for share in wanted))
    ]
    return Plan(prepare, [*open_to_all, *stale], add, [p for p in wanted if p in owned or p in add], wider)


def apply(config: Config, plan: Plan) -> None:
    with aws_errors("Changing Lake Formation"):
        api = LakeFormation(config)
        owned = api.owned()
        if plan.add:  # recorded first, so that a crash cannot leave a grant that nobody owns
            api.record_owned([*owned, *plan.add])
        api.add(plan.prepare)
        api.remove(plan.remove)
        api.add(plan.add)
        if plan.add or owned != plan.owned:
            api.record_owned(plan.owned)


def _exceeds(grant: Piece, share: Piece) -> bool:
    limited = share.kind == "grant" and share.columns and (share.name, share.to) == (grant.name, grant.to)
    return bool(limited) and not (grant.columns and set(grant.columns) <= set(share.columns))
