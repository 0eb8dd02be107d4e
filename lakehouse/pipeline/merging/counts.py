"""What a commit did to a table's rows, read from its snapshot."""

from __future__ import annotations

from typing import NamedTuple

from lakehouse.iceberg.snapshots import Snapshot


class Counts(NamedTuple):
    inserted: int = 0
    updated: int = 0
    deleted: int = 0
    superseded: int = 0
    """Changes that lost to a later one for the same key."""

    @staticmethod
    def of(snapshot: Snapshot) -> Counts:
        commit = snapshot.commit
        if commit.action in ("load", "extend", "append"):
            return Counts(snapshot.count("added-records"), 0, commit.replaced, commit.superseded)
        inserted, updated, deleted = (
            max(0, snapshot.count(f"spark.merge-into.num-target-rows-{verb}"))
            for verb in ("inserted", "updated", "deleted")
        )
        return Counts(inserted, updated, deleted, commit.superseded)

    @property
    def growth(self) -> int:
        return self.inserted - self.deleted
