"""One entry of `reports:`."""

import re
from typing import NamedTuple, Self

from pydantic import Field, PrivateAttr, model_validator

from lakehouse.config.base import Mistake, Section, Text, require_among


class Aggregate(NamedTuple):
    function: str
    argument: str


def simple_aggregate(measure: str) -> Aggregate | None:
    """The parts of a measure that is one call of count, sum, avg, min or max."""
    call = re.fullmatch(r"(?is)\s*(count|sum|avg|min|max)\s*\((?!\s*distinct\b)(.*)\)\s*", measure)
    if not call:
        return None
    depth = 0
    for character in call[2]:
        depth += (character == "(") - (character == ")")
        if depth < 0:  # as in sum(a) / sum(b)
            return None
    return Aggregate(call[1].lower(), call[2].strip())


class Report(Section):
    table: str
    group_by: list[str] = Field(default_factory=list)
    """Columns of the table."""
    measures: dict[str, str] = Field(min_length=1)
    """Column name: SQL aggregate."""
    where: str | None = None
    opening_balances: list[dict[str, Text | None]] = Field(default_factory=list)
    """Figures from before the table existed: one entry per group."""
    description: str | None = None

    _name: str = PrivateAttr("")

    @property
    def name(self) -> str:
        return self._name

    def weight_of(self, average: str) -> str | None:
        """The count measure that says how many values stand behind an opening average."""
        aggregates = {simple_aggregate(sql): name for name, sql in self.measures.items()}
        averaged = simple_aggregate(self.measures[average])
        arguments = [averaged.argument if averaged else "", "*", "1"]
        return next((name for arg in arguments if (name := aggregates.get(Aggregate("count", arg)))), None)

    @model_validator(mode="after")
    def _check_balances(self) -> Self:
        for name in self.measures:
            if name in self.group_by:
                raise Mistake(f"`{name}` is also in group_by. Give the measure another name.", "measures", name)
            if self.opening_balances and not simple_aggregate(self.measures[name]):
                raise Mistake("with opening balances, a measure is one count, sum, avg, min or max.", "measures", name)
        for index, balance in enumerate(self.opening_balances):
            place = ("opening_balances", index)
            if missing := [column for column in self.group_by if column not in balance]:
                raise Mistake(f"say which `{missing[0]}` this balance belongs to.", *place)
            for name in balance:
                require_among(name, [*self.group_by, *self.measures], "a column of the report", *place, name)
                aggregate = simple_aggregate(self.measures.get(name, ""))
                if aggregate and aggregate.function == "avg" and balance.get(self.weight_of(name) or "") is None:
                    raise Mistake("an average needs a weight. Add a count(*) measure and its balance.", *place, name)
        return self
