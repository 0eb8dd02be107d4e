"""Which of the raw log's batches a table stands for."""

from __future__ import annotations

from pydantic import BaseModel, RootModel


class Batches(RootModel[tuple[tuple[int, int], ...]], frozen=True):
    """A set of batch numbers, as sorted inclusive ranges."""

    root: tuple[tuple[int, int], ...] = ()

    @staticmethod
    def between(first: int, last: int) -> Batches:
        return Batches(((first, last),) if first <= last else ())

    def __bool__(self) -> bool:
        return bool(self.root)

    def __contains__(self, batch: int) -> bool:
        return any(first <= batch <= last for first, last in self.root)

    def __or__(self, other: Batches) -> Batches:
        joined: list[tuple[int, int]] = []
        for first, last in sorted(self.root + other.root):
            if joined and first <= joined[-1][1] + 1:
                first, last = joined[-1][0], max(last, joined.pop()[1])
            joined.append((first, last))
        return Batches(tuple(joined))

    def __sub__(self, other: Batches) -> Batches:
        left = list(self.root)
        for low, high in other.root:
            below = [(first, min(last, low - 1)) for first, last in left if first < low]
            above = [(max(first, high + 1), last) for first, last in left if last > high]
            left = below + above
        return Batches(tuple(left))

    def __and__(self, other: Batches) -> Batches:
        return self - (self - other)


class Progress(BaseModel, frozen=True):
    through: int = 0
    """Every batch up to this one has been dealt with."""
    live: Batches = Batches()
    """Those among them that count: not rolled back, not discarded, not replaced by a reload."""
    replaced: Batches = Batches()
    """Those that counted until a reload replaced them. History keeps them."""
    rules: str = ""
    """The fingerprint of the definition that the rows were made under. Empty for the table's first."""

    def caught_up(self, last_batch: int, generation: int) -> Progress:
        """Return the progress after merging all that the log holds. `generation` is its latest reload's batch."""
        live = self.live | Batches.between(self.through + 1, last_batch)
        replaced = self.replaced
        if generation > self.through:
            earlier = Batches.between(1, generation - 1)
            live, replaced = live - earlier, replaced | (live & earlier)
        return Progress(through=last_batch, live=live, replaced=replaced, rules=self.rules)

    def but(self, **changes: object) -> Progress:
        return self.model_copy(update=changes)
