"""The pieces of Lake Formation's state that sharing deals in, and which of them a configuration asks for."""

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from lakehouse.aws.clients import account_of
from lakehouse.config import Config

EVERYONE = "IAM_ALLOWED_PRINCIPALS"
TAG_VALUE = "shared"


class Piece(NamedTuple):
    kind: Literal["location", "tag", "tagging", "grant"]
    on: Literal["location", "database", "table", "tag"]
    name: str
    """The location's ARN, or the name of the database, table or tag. A table's is as in commands."""
    columns: tuple[str, ...] = ()
    """None of them means all, present and future."""
    to: str = ""
    """The principal of a grant, or the tag of a tagging."""
    permission: str = ""
    grantable: bool = False

    def __str__(self) -> str:
        what = f"{self.on} {self.name}" + (f" ({', '.join(self.columns)})" if self.columns else "")
        if self.kind == "grant":
            return f"{self.permission} on {what} for {self.to}" + (", grantable" if self.grantable else "")
        return f"tag {self.to} on {what}" if self.kind == "tagging" else what


def locate(config: Config, table: str) -> tuple[str, str]:
    """Return the table's Glue database, and its name there."""
    database, _, name = table.rpartition(".")
    return database or config.namespace, name


def job_role(config: Config) -> str | None:
    assert config.lake_formation
    return config.lake_formation.job_role or (config.runner.role if config.runner else None)


def foundation(config: Config, locations: Mapping[str, str]) -> list[Piece]:
    """What the pipeline needs in order to go on writing the shared tables. It is never taken back."""
    assert config.lake_formation
    roles = [role for role in (config.lake_formation.pipeline_role, job_role(config)) if role]
    pieces = []
    for table, location in locations.items():
        arn = f"arn:{roles[0].split(':')[1]}:s3:::{location.removeprefix('s3://')}"
        pieces.append(Piece("location", "location", arn))
        for role in roles:
            pieces += [
                Piece("grant", "location", arn, to=role, permission="DATA_LOCATION_ACCESS"),
                Piece("grant", "database", locate(config, table)[0], to=role, permission="ALL"),
                Piece("grant", "table", table, to=role, permission="ALL"),
            ]
    return list(dict.fromkeys(pieces))


def shared(config: Config, tables: Mapping[str, Sequence[str]]) -> list[Piece]:
    """Return what the shares ask for, given each one's tables.

    No database is tagged, and none is granted by a wildcard: that would include whatever else is put into it.
    """
    assert config.lake_formation
    own_account = account_of(config.lake_formation.pipeline_role)
    pieces: list[Piece] = []
    readable: dict[tuple[str, str, bool], list[list[str] | None]] = {}
    for name, share in config.shares.items():
        tag = f"lakehouse_{config.namespace}_{name}"
        if share.method == "tags":
            tagged: list[tuple[str, ...]] = [(column,) for column in share.columns or ()] or [()]
            pieces += [Piece("tag", "tag", tag)]
            pieces += [Piece("tagging", "table", table, columns, tag) for table in tables[name] for columns in tagged]
        for to in share.principals:
            # Another account's administrator passes a grant on to that account's users.
            grantable = to != own_account and ":iam:" not in to
            databases = [locate(config, table)[0] for table in tables[name]]
            pieces += [Piece("grant", "database", database, (), to, "DESCRIBE", grantable) for database in databases]
            if share.method == "tags":
                pieces += [
                    Piece("grant", "tag", tag, (), to, permission, grantable) for permission in _reading(share.columns)
                ]
            else:
                for table in tables[name]:
                    readable.setdefault((table, to, grantable), []).append(share.columns)
    for (table, to, grantable), lists in readable.items():
        columns = [] if None in lists else sorted({column for listed in lists for column in listed or ()})
        pieces += [
            Piece("grant", "table", table, tuple(columns), to, permission, grantable)
            for permission in _reading(columns)
        ]
    return list(dict.fromkeys(pieces))


def _reading(columns: list[str] | None) -> list[str]:
    # Lake Formation refuses DESCRIBE beside a SELECT on some columns, since it would show them all.
    return ["SELECT"] if columns else ["SELECT", "DESCRIBE"]


def overlapping(piece: Piece, state: set[Piece]) -> list[Piece]:
    """The state's pieces that give some of this one. Lake Formation may list columns in any grouping."""
    return [
        found
        for found in state
        if found.name == piece.name
        and found._replace(columns=piece.columns, grantable=piece.grantable) == piece
        and (set(found.columns) & set(piece.columns) or not (found.columns or piece.columns))
    ]


def is_met(piece: Piece, state: set[Piece]) -> bool:
    giving = [found for found in overlapping(piece, state) if found.grantable >= piece.grantable]
    return bool(giving) and set(piece.columns) <= {column for found in giving for column in found.columns}
