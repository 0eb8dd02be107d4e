"""Everything that Lakehouse stores beside rows, as typed models: the storage format. docs/storage.md lists it."""

from lakehouse.model.definition import Definition, LoggedColumn, Rules, fingerprint
from lakehouse.model.delta import Delta
from lakehouse.model.finding import Finding
from lakehouse.model.progress import Batches, Cutoff, Limit, Progress
from lakehouse.model.records import (
    FORMAT,
    PROOF,
    RELOADED,
    SNAPSHOT_DUE,
    Action,
    Commit,
    Entry,
    Reason,
    Role,
    StoreState,
    TableState,
)

__all__ = [
    "FORMAT",
    "PROOF",
    "RELOADED",
    "SNAPSHOT_DUE",
    "Action",
    "Batches",
    "Commit",
    "Cutoff",
    "Definition",
    "Delta",
    "Entry",
    "Finding",
    "Limit",
    "LoggedColumn",
    "Progress",
    "Reason",
    "Role",
    "Rules",
    "StoreState",
    "TableState",
    "fingerprint",
]
